"""Precision-recall curves."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plain(text: str) -> str:
    """Keeps matplotlib from reading a user's name as a formula."""
    return text.replace("$", r"\$")


def plot_precision_recall(
    path: Path, curves: dict[str, np.ndarray], classes: list[str], title: str
) -> None:
    """One panel for each split's precision by (101 recalls, class)."""
    figure = Figure(figsize=(5.5 * len(curves), 4.5), layout="constrained")
    figure.suptitle(plain(title))
    for axes, (side, precision) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        present = [
            (name, curve) for name, curve in zip(classes, precision.T, strict=True) if curve[0] >= 0
        ]
        lines = [axes.plot(np.linspace(0, 1, 101), curve)[0] for _, curve in present]
        labels = [f"{plain(name)} {100 * curve.mean():.1f}" for name, curve in present]
        axes.legend(lines, labels, title="AP50", loc="lower left")
        axes.set(
            title=f"{side}, IoU 0.5",
            xlabel="recall",
            ylabel="precision",
            xlim=(0, 1),
            ylim=(0, 1.02),
        )
        axes.grid(alpha=0.3)
    figure.savefig(path)
