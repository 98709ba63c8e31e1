"""`pcb predict`."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from pcb_models.errors import InputError
from pcb_models.inspection.drawing import draw
from pcb_models.inspection.images import is_image, list_files, read_image, write_image
from pcb_models.inspection.inspector import Inspector
from pcb_models.inspection.references import References, is_reference
from pcb_models.inspection.runtime import in_parallel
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
        download_model(workspace, model, Path(folder))
        yield Path(folder)


def predict(
    model: str,
    paths: list[Path],
    reference: Path | None,
    min_score: float | None,
    pictures: Path | None,
) -> list[dict[str, Any]]:
    images = find_images(paths, reference)
    with bundle_folder(model) as folder:
        inspector = Inspector(folder, min_score, many=len(images) > 1)
    classes = inspector.bundle.classes
    pair = pairing(reference, inspector.bundle.preprocessing.reference)
    top = Path(os.path.commonpath([image.absolute().parent for image in images]))

    def inspect(path: Path) -> dict[str, Any]:
        try:
            image, golden = read_image(path), pair(path)
            verdict, found, reason = inspector.inspect(
                image, read_image(golden) if golden else None
            )
        except InputError as error:  # one bad file must not stop the line, and must not pass
            return {"image": str(path), "verdict": "review", "detections": [], "reason": str(error)}
        if pictures:
            name = f"{path.absolute().relative_to(top)}.boxes.png"
            write_image(pictures / name, draw(image, found, classes))
        detections = [
            {"label": classes[label], "score": round(float(score), 4), "box": box.round(2).tolist()}
            for box, score, label in zip(found.boxes, found.scores, found.labels, strict=True)
        ]
        return {"image": str(path), "verdict": verdict, "detections": detections, "reason": reason}

    console = Console(stderr=True)
    results = in_parallel(inspect, images)
    return list(
        track(
            results,
            "Inspecting",
            len(images),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
    )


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
    return lambda image: references.find(image.resolve())


def as_text(results: list[dict[str, Any]]) -> str:
    lines = []
    for result in results:
        reason = f"  ({result['reason']})" if result["reason"] else ""
        lines.append(f"{result['verdict']:<7}{result['image']}{reason}")
        for found in result["detections"]:
            box = " ".join(f"{corner:5.0f}" for corner in found["box"])
            lines.append(f"{'':9}{found['label']:<16} {found['score']:.2f}  {box}")
    counts = Counter(result["verdict"] for result in results)
    return "\n".join([*lines, ", ".join(f"{counts[v]} {v}" for v in ("pass", "review", "reject"))])
