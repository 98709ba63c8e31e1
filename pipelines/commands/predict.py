"""`pcb predict`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import track

from pcb_models.errors import InputError
from pcb_models.inspection.drawing import draw
from pcb_models.inspection.images import is_image, list_files, read_image, write_image
from pcb_models.inspection.inspector import Inspector, Result
from pcb_models.inspection.references import References, is_reference
from pipelines.commands.results import Results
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


def predict(
    inspector: Inspector, paths: list[Path], reference: Path | None, pictures: Path | None
) -> Results:
    images = find_images(paths, reference)
    pair = pairing(reference, inspector.bundle.preprocessing.reference)
    top = Path(os.path.commonpath([image.absolute().parent for image in images]))
    references, unpaired = {}, {}
    for image in images:
        try:
            references[image] = pair(image)
        except InputError as error:
            references[image], unpaired[image] = None, inspector.undecided(str(error))
    if len(references) == 1:
        found: Iterable[Result] = [inspector.inspect(*item) for item in references.items()]
    else:
        found = inspector.inspect_all(references.items())

    console, results = Console(stderr=True), {}
    bar = track(
        found,
        "Inspecting",
        len(references),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    for image, result in zip(references, bar, strict=True):
        results[image] = unpaired.get(image, result)
        if pictures:
            with contextlib.suppress(InputError):  # its result says why
                picture = draw(read_image(image), result.detections, inspector.bundle.classes)
                write_image(pictures / f"{image.absolute().relative_to(top)}.boxes.png", picture)
    return results


def find_images(paths: list[Path], reference: Path | None) -> list[Path]:
    """Files as given; of folders, the images that are neither references nor our own pictures."""
    images = []
    for path in paths:
        if path.is_dir():
            files = [
                file
                for file in list_files(path)
                if is_image(file) and not file.name.endswith((".boxes.png", ".heat.png"))
            ]
            files = [file for file in files if not is_reference(file.relative_to(path))]
            if reference and not path.resolve().is_relative_to(reference.resolve()):
                files = [
                    file for file in files if not file.resolve().is_relative_to(reference.resolve())
                ]
            if not files:
                raise InputError(f"{path}: holds no image to inspect")
            images += files
        elif path.exists():
            images.append(path)
        else:
            raise InputError(f"{path}: no such file or folder")
    return [Path(os.path.normpath(image)) for image in images]


def pairing(reference: Path | None, needed: bool) -> Callable[[Path], Path | None]:
    """A function from an image to its reference."""
    if not needed:
        return lambda _: None
    if reference is None:
        raise InputError("this model compares each image with a golden one: give --reference PATH")
    if not reference.exists():
        raise InputError(f"{reference}: no such file or folder")
    if not reference.is_dir():
        return lambda _: reference
    references = References(file for file in list_files(reference.resolve()) if is_image(file))
    return lambda image: references.find(image.parent.resolve() / image.name)
