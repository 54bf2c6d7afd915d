"""Tables 1 and 2 of the EOD paper (Wang et al., AAAI 2024), with measured figures beside the published."""

from collections.abc import Sequence

from edet.report.tables import Scores, cell, table

_CLOSED_SET = "voc2007:test"
_COLUMNS = ("WI", "AOSE", "mAP_K", "AP_U")
_METHODS = ("Faster R-CNN", "EOD")
# For each split, the published columns of each of the methods.
_PUBLISHED: dict[str, dict[str, tuple[tuple[float, ...], ...]]] = {
    "Table 1": {
        _CLOSED_SET: ((80.10,), (79.96,)),
        "voc_coco:20": ((18.39, 15118, 58.45, 0.0), (11.57, 8989, 58.97, 16.55)),
        "voc_coco:40": ((22.74, 23391, 55.26, 0.0), (14.05, 13292, 55.71, 11.53)),
        "voc_coco:60": ((18.49, 25472, 55.83, 0.0), (12.08, 16914, 56.29, 4.75)),
    },
    "Table 2": {
        "voc_coco:2500": ((9.25, 6015, 77.97, 0.0), (6.10, 3547, 77.44, 11.50)),
        "voc_coco:5000": ((16.14, 12409, 74.52, 0.0), (10.81, 7357, 74.38, 14.06)),
        "voc_coco:20000": ((32.89, 48618, 63.92, 0.0), (23.06, 28653, 64.29, 16.76)),
    },
}
PAPER_SPLITS = tuple(split for splits in _PUBLISHED.values() for split in splits)


def paper_tables(all_scores: Sequence[Scores], label: str) -> str:
    """`label` names the measured row. A split that was not scored shows dashes."""
    measured = {scores.split: scores.metrics for scores in all_scores}
    tables = []
    for title, splits in _PUBLISHED.items():
        headers, ours = [f"{title}\n"], [label]
        published = [[f"{method} (published)"] for method in _METHODS]
        for split, figures in splits.items():
            columns = ("mAP_K",) if split == _CLOSED_SET else _COLUMNS
            heading = "VOC" if split == _CLOSED_SET else split.replace("voc_coco:", "VC-")
            headers += [f"{heading}\n{column}" for column in columns]
            ours += [cell(measured.get(split, {}).get(column)) for column in columns]
            for row, values in zip(published, figures, strict=True):
                row += map(cell, values)
        tables.append(table(headers, [*published, ours]))
    return "\n\n".join([*tables, "VC-N is VOC-COCO-N, which edet calls voc_coco:N."])
