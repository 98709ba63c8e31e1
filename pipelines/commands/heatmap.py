"""`pcb heatmap`."""

from pathlib import Path

from pcb_models.config import ModelConfig
from pcb_models.errors import InputError
from pcb_models.export import load_fused
from pcb_models.heatmap import heat, overlay
from pcb_models.inspection.bundle import WEIGHTS, Bundle
from pcb_models.inspection.examining import Goldens
from pcb_models.inspection.images import read_image, write_image
from pipelines.commands.predict import bundle_folder, pairing

MOST_PIXELS = 4096 * 4096  # it takes one pass, not tiles


def heatmap(model: str, path: Path, reference: Path | None, folder: Path) -> None:
    with bundle_folder(model) as source:
        bundle = Bundle.read(source)
        detector = load_fused(ModelConfig.from_json(bundle.config), source / WEIGHTS)
    image, golden = read_image(path), pairing(reference, bundle.preprocessing.reference)(path)
    if bundle.preprocessing.reference and golden is None:
        raise InputError(f"{path}: has no reference in {reference}")
    planes = bundle.preprocessing.prepare(image, Goldens(bundle.preprocessing)(golden))
    if planes.shape[0] * planes.shape[1] > MOST_PIXELS:
        raise InputError(f"{path}: over 16 megapixels at the model's scale; cut out a part")
    picture = folder / f"{path.name}.heat.png"
    write_image(picture, overlay(image, heat(detector, planes.pixels)))
    print(picture)
