"""Measured figures beside published ones, in Markdown and LaTeX."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from edet.metrics.boxes import Metrics
from edet.report.table_files import Column, Figure, Row, Table

_MARKUP = re.compile(r"[\\|*`<>\[\]&]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain text
_LATEX = {**{sign: f"\\{sign}" for sign in "&%$#_{}"}, "±": r"$\pm$", "[": "{[}", "*": "{*}"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}


@dataclass(frozen=True)
class Comparison:
    table: Table
    small: bool
    measured: list[dict[Column, dict[int, Metrics]]]  # for each row and column, each seed's metrics
    overrides: tuple[str, ...] = ()  # of every run
    gaps: tuple[str, ...] = ()  # why figures are missing

    def figures(self) -> dict[str, dict[str, dict[int, Metrics]]]:
        """By row, column and seed."""
        return {
            row.name: {column.title: seeds for column, seeds in columns.items()}
            for row, columns in zip(self.table.rows, self.measured, strict=True)
        }

    def markdown(self) -> str:
        def plain(text: str) -> str:
            return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))

        headers = ["Method", "Source", *(f"{column.title} {metric}" for column, metric in self._cells())]
        lines = [[plain(text) for text in line] for line in (headers, *self._lines())]
        alignment = ["left"] * 2 + ["right"] * (len(headers) - 2)
        body = tabulate(lines[1:], lines[0], "pipe", disable_numparse=True, colalign=alignment)
        return "\n\n".join([f"### {plain(self.table.title)}", body, *map(plain, self._notes())])

    def latex(self) -> str:
        """Needs the booktabs package."""

        def plain(text: str) -> str:
            return "".join(_LATEX.get(sign, sign) for sign in " ".join(text.split()))

        cells = self._cells()
        columns = dict.fromkeys(column for column, _ in cells)
        titles = [rf"\multicolumn{{{len(column.metrics)}}}{{c}}{{{plain(column.title)}}}" for column in columns]
        head = [["", "", *titles], ["Method", "Source", *(plain(metric) for _, metric in cells)]]
        return "\n".join(
            [
                r"\begin{table*}",
                r"\centering",
                rf"\caption{{{plain(' '.join([f'{self.table.title}.', *self._notes()]))}}}",
                rf"\begin{{tabular}}{{ll{'r' * len(cells)}}}",
                r"\toprule",
                *(" & ".join(line) + r" \\" for line in head),
                r"\midrule",
                *(" & ".join(map(plain, line)) + r" \\" for line in self._lines()),
                r"\bottomrule",
                r"\end{tabular}",
                r"\end{table*}",
            ]
        )

    def _cells(self) -> list[tuple[Column, str]]:
        return [(column, metric) for column, metric in self.table.cells if column.small or not self.small]

    def _lines(self) -> list[list[str]]:
        lines = []
        for row, measured in zip(self.table.rows, self.measured, strict=True):
            if row.published is not None:
                lines.append([row.name, "paper" if row.experiment else "paper, not rerun", *self._published(row)])
            if row.experiment:
                samples = [[seed[key] for seed in measured.get(column, {}).values()] for column, key in self._cells()]
                seeds = sorted({len(values) for values in samples} - {0})
                source = "ours" if seeds in ([], [1]) else f"ours, {' or '.join(map(str, seeds))} seeds"
                lines.append([row.name, source, *map(self._summary, samples)])
        return lines

    def _published(self, row: Row) -> list[str]:
        figures = dict(zip(self.table.cells, row.published or (), strict=True))
        return ["unavailable" if figures[cell] is None else self._summary([figures[cell]]) for cell in self._cells()]

    def _summary(self, samples: Sequence[Figure]) -> str:
        values = [value for value in samples if value is not None]
        if not values or len(values) < len(samples):
            return "-"
        decimals = 0 if all(isinstance(value, int) for value in values) else self.table.decimals
        spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.{decimals}f}{spread}"

    def _notes(self) -> list[str]:
        notes = [self.table.note]
        if self.small:
            splits = ", ".join(dict.fromkeys(str(column.small) for column, _ in self._cells()))
            notes.append(f"Ours are small recipes scored on {splits}, so they are not comparable with published ones.")
        if self.overrides:
            notes.append(f"Ours were run with {' '.join(self.overrides)}.")
        if any(len(seeds) > 1 for row in self.measured for seeds in row.values()):
            notes.append("± is the sample standard deviation over seeds.")
        return [*filter(None, notes), *self.gaps]
