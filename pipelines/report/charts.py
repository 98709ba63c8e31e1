"""The report's charts, as SVG in which all text stays text."""

import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pipelines.training.record import History

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "same ids each time",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def draw_charts(
    history: History, analysis: dict[str, Any], metrics: dict[str, Any], classes: list[str]
) -> dict[str, Markup]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        axes = [Figure((4.6, 3.3), layout="constrained").subplots() for _ in range(3)]
        _learning(axes[0], history)
        _precision_recall(axes[1], np.array(analysis["test"]["precision"]), classes)
        _trade_off(axes[2], analysis, metrics)
        titles = "Learning", "Precision and recall on test, IoU 0.5", "Escapes against false calls"
        return dict(zip(titles, map(_svg, axes), strict=True))


def _learning(axes: Axes, history: History) -> None:
    [loss] = axes.plot([row["step"] for row in history], [row["loss"] for row in history])
    axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))
    scored, scores = [row for row in history if "validation/ap" in row], axes.twinx()
    points = [row["step"] for row in scored], [100 * row["validation/ap"] for row in scored]
    [ap] = scores.plot(*points, "o-", color="C1", clip_on=False)
    scores.set(ylabel="validation AP", ylim=(0, 100))
    scores.grid(False)
    scores.spines.right.set_visible(True)
    axes.legend([loss, ap], ["loss", "AP"], loc="center right")


def _precision_recall(axes: Axes, precision: np.ndarray, classes: list[str]) -> None:
    present = [(name, c) for name, c in zip(classes, precision.T, strict=True) if c[0] >= 0]
    lines = [axes.plot(np.linspace(0, 1, 101), curve)[0] for _, curve in present]
    axes.legend(
        lines, [name[:30] for name, _ in present[:12]] + [""] * (len(lines) - 12), loc="lower left"
    )
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))


def _trade_off(axes: Axes, analysis: dict[str, Any], metrics: dict[str, Any]) -> None:
    keys, highest = ("false_calls_per_image", "escape_rate"), 0.0
    for side, colour in (("validation", "C1"), ("test", "C0")):
        point = metrics[side]["operating_point"]
        axes.plot(
            *([row[k] for row in analysis[side]["trade_off"]] for k in keys), colour, label=side
        )
        axes.plot(*(point[k]["value"] for k in keys), "o", color=colour, clip_on=False)
        highest = max(highest, point["escape_rate"]["high"], point["escape_budget"])
    axes.axhline(point["escape_budget"], color="grey", linestyle="--", label="budget")
    axes.plot([], [], "o", color="grey", label="fitted thresholds")
    axes.set(xlabel="false calls an image", ylabel="escapes", xlim=(0, None))
    axes.set_ylim(0, min(1, 2.5 * highest))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def _svg(axes: Axes) -> Markup:
    assert isinstance(axes.figure, Figure)
    without = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.savefig(text := io.StringIO(), format="svg", metadata=without)
    return Markup("<svg" + text.getvalue().partition("<svg")[2])
