"""Tables 1 and 2 of the EOD paper (Wang et al., AAAI 2024), with one run's figures beside the published."""

from collections.abc import Sequence

from edet.report.table_files import load_table
from edet.report.tables import Scores, cell, table

_TABLES = {"Table 1": load_table("eod_1"), "Table 2": load_table("eod_2")}
_METHODS = ("Faster R-CNN", "EOD")
PAPER_SPLITS = tuple(column.data for paper in _TABLES.values() for column in paper.columns)


def paper_tables(all_scores: Sequence[Scores], label: str) -> str:
    """`label` names the measured row. A split that was not scored shows dashes."""
    measured = {scores.split: scores.metrics for scores in all_scores}
    tables = []
    for title, paper in _TABLES.items():
        headers = [f"{column.title.replace('VOC-COCO', 'VC')}\n{metric}" for column, metric in paper.cells]
        rows = [
            [f"{row.name} (published)", *map(cell, row.published or ())] for row in paper.rows if row.name in _METHODS
        ]
        ours = [cell(measured.get(column.data, {}).get(metric)) for column, metric in paper.cells]
        tables.append(table([f"{title}\n", *headers], [*rows, [label, *ours]]))
    return "\n\n".join([*tables, "VC-N is VOC-COCO-N, which edet calls voc_coco:N."])
