"""`pcb predict`."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import track

from pcb_models.errors import InputError
from pcb_models.inspection.drawing import draw
from pcb_models.inspection.inspector import Inspector, Result
from pipelines.commands.outputs import check_picture, write_picture
from pipelines.commands.results import Results
from pipelines.commands.selection import Selection
from pipelines.workspace import Workspace


@contextlib.contextmanager
def bundle_folder(model: str) -> Iterator[Path]:
    """A folder as it is, or a `models:/` URI fetched into a temporary one."""
    if not model.startswith("models:/"):
        yield Path(model)
        return
    from pipelines.services.registry import download_model  # MLflow takes seconds to import

    workspace = Workspace() if os.environ.get("MLFLOW_TRACKING_URI") else Workspace.find()
    with tempfile.TemporaryDirectory() as folder:
        yield download_model(workspace, model, Path(folder))


def predict(inspector: Inspector, selection: Selection, pictures: Path | None) -> Results:
    pairs = {i: r for i, r in selection.pairs.items() if i not in selection.problems}
    targets = _picture_files(list(pairs), pictures) if pictures and pairs else {}
    if len(pairs) == 1:
        found: Iterable[Result] = [inspector.inspect(*item) for item in pairs.items()]
    else:
        found = inspector.inspect_all(pairs.items())

    results = {image: inspector.undecided(why) for image, why in selection.problems.items()}
    console = Console(stderr=True)
    bar = track(
        found,
        "Inspecting",
        len(pairs),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    for image, result in zip(pairs, bar, strict=True):
        results[image] = result
        if targets:
            with contextlib.suppress(InputError):  # its result says why
                pixels = inspector.bundle.preprocessing.read(image)
                picture = draw(pixels, result.detections, inspector.bundle.classes)
                write_picture(targets[image], picture)
    return {image: results[image] for image in selection.pairs}


def _picture_files(images: list[Path], folder: Path) -> dict[Path, Path]:
    """Checked before the work begins."""
    absolute = [os.path.abspath(image) for image in images]
    top = os.path.commonpath(list(map(os.path.dirname, absolute)))
    files = [folder / f"{os.path.relpath(image, top)}.boxes.png" for image in absolute]
    for file in files:
        check_picture(file)
    return dict(zip(images, files, strict=True))
