"""The training progress bar; plain lines where the output is not a terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LINE_SECONDS = 60  # at the latest; else after each tenth of the steps


@contextlib.contextmanager
def training_bar(name: str, steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function to call with each report's metrics."""
    bar = Progress(
        TextColumn(name),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        TextColumn("left"),
        refresh_per_second=2,
        speed_estimate_period=120,
    )
    task = bar.add_task("starting", total=steps)
    ap, tenth, printed = "–", 0, time.monotonic()

    def show(metrics: dict[str, float]) -> None:
        nonlocal ap, tenth, printed
        step = int(metrics["step"])
        if "validation/ap" in metrics:
            ap = f"{100 * metrics['validation/ap']:.1f}"
        text = f"loss {metrics['loss']:.3f}  validation AP {ap}"
        bar.update(task, completed=step, description=text)
        due = 10 * step // steps != tenth or time.monotonic() - printed > LINE_SECONDS
        if due and not bar.console.is_terminal:
            tenth, left, printed = 10 * step // steps, bar.tasks[0].time_remaining, time.monotonic()
            print(f"step {step}/{steps}  {text}" + (f"  {left:.0f} s left" if left else ""))

    with bar if bar.console.is_terminal else contextlib.nullcontext():
        yield show
