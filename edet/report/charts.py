"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edet.metrics import curves
from edet.report.findings import Findings

# Okabe and Ito's, which any colour blindness tells apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
# Text stays text, so the browser's fonts draw any script.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "edet",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_U_BINS = 24


@dataclass(frozen=True)
class Chart:
    title: str
    explanation: str  # how to read it, or why it is missing
    svg: bytes | None


def colour_of(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def all_charts(models: Sequence[Findings]) -> list[Chart]:
    def chart(
        title: str, axes: tuple[str, str], draw: Callable[[Axes, Findings, str], None], text: str, missing: str
    ) -> Chart:
        with mpl.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.2, 3.4), layout="constrained")
            plot = figure.subplots()
            plot.set(xlabel=axes[0], ylabel=axes[1])
            plot.grid(color="#eee")
            plot.set_axisbelow(True)
            for number, model in enumerate(models):
                draw(plot, model, colour_of(number))
            if not any(np.size(line.get_xdata()) for line in plot.lines):
                return Chart(title, missing, None)
            if plot.get_xscale() == "linear":
                plot.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
            if draw in (_reliability, _coverage, _trade_off):
                plot.axline((0, 0), slope=1, color="#999", linewidth=0.8, linestyle=":", zorder=1)
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        return Chart(title, text, svg.getvalue())

    nothing = "There are no detections."
    return [
        chart(
            "Reliability",
            ("Mean score", "Share that are right"),
            _reliability,
            "On the diagonal, a score is a probability. Below it, the model is overconfident. Larger dots hold more.",
            nothing,
        ),
        chart(
            "Precision and recall",
            ("Recall", "Precision"),
            _precision_recall,
            "Solid: the known classes together. Dashed: the unknown class.",
            nothing,
        ),
        chart(
            "Choosing a least score",
            ("Least score kept", "Precision and recall"),
            _by_least_score,
            "Solid: precision of the known classes. Dashed: their recall.",
            nothing,
        ),
        chart(
            "Uncertainty of known and unknown objects",
            ("u of the object's best detection", "Share of objects"),
            _uncertainties,
            "Solid: known objects. Dashed: unknown ones. The further apart, the better u tells them.",
            "No object is detected.",
        ),
        chart(
            "Choosing an unknown threshold",
            ("Known objects flagged", "Unknown objects flagged"),
            _trade_off,
            "Of the objects with a detection on them, as the threshold on u falls. The diagonal is chance.",
            "This needs detections on both known and unknown objects. data.unknown holds classes out as unknown.",
        ),
        chart(
            "Box intervals",
            ("Level asked for", "Objects with all four edges inside"),
            _coverage,
            "On the diagonal, intervals hold as often as they say. Below it, they are too narrow.",
            "There are no box intervals to judge. edet calibrate gives them to any run.",
        ),
    ]


def _reliability(plot: Axes, model: Findings, colour: str) -> None:
    curve, counts = curves.reliability(*model.judged(unknown=False)[:2])
    plot.plot(*curve, color=colour)
    plot.scatter(*curve, s=6 + 12 * np.log10(counts) ** 1.5, color=colour)


def _precision_recall(plot: Axes, model: Findings, colour: str) -> None:
    for unknown, style in ((False, "-"), (True, "--")):
        plot.plot(*curves.precision_recall(*model.judged(unknown)), style, color=colour)


def _by_least_score(plot: Axes, model: Findings, colour: str) -> None:
    scores, right, objects = model.judged(unknown=False)
    for curve, style in zip(curves.by_least_score(scores, right, objects), ("-", "--"), strict=True):
        if len(scores):
            plot.plot(*curve, style, color=colour)


def _uncertainties(plot: Axes, model: Findings, colour: str) -> None:
    plot.set_xscale("log")
    logs = [np.log10(u.clip(min=1e-30)) for u in model.uncertainties]
    edges = np.histogram_bin_edges(np.concatenate(logs), _U_BINS)
    for values, style in zip(logs, ("-", "--"), strict=True):
        if len(values):
            shares = np.histogram(values, edges)[0] / len(values)
            plot.plot(10 ** ((edges[1:] + edges[:-1]) / 2), shares, style, color=colour)


def _trade_off(plot: Axes, model: Findings, colour: str) -> None:
    plot.plot(*curves.flag_trade_off(*model.uncertainties), color=colour)


def _coverage(plot: Axes, model: Findings, colour: str) -> None:
    plot.plot(*model.coverage(), "o-", markersize=4, color=colour)
