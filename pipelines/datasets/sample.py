"""The built-in sample: generated boards, scanned twice, with defects painted into one scan."""

from pathlib import Path

import cv2
import numpy as np

from pcb_models.inspection.images import write_image
from pcb_models.inspection.runtime import in_parallel
from pcb_models.training.transforms import noisy
from pipelines.datasets.formats.deeppcb import CLASSES
from pipelines.datasets.layout import draw_layout
from pipelines.datasets.manifest import write_manifest
from pipelines.datasets.model import Dataset, Image
from pipelines.datasets.painting import Painter

GREY = np.array([[215], [45]])  # substrate, copper
COLOUR = np.array([[20, 85, 45], [190, 150, 80]])


def write_sample(
    folder: Path,
    boards: int = 80,
    per_board: int = 4,
    size: tuple[int, int] = (320, 384),
    colour: bool = False,
    seed: int = 0,
) -> None:
    """Writes a COCO data set: images/, references/ with one per board, and labels.json."""
    tones = COLOUR if colour else GREY

    def write_board(number: int) -> list[Image]:
        rng = np.random.default_rng([seed, number])
        copper, trace_width = draw_layout(*size, rng)
        board = f"board{number:03}"
        reference = f"references/{board}.jpg"
        write_image(folder / reference, _scan(_nudged(copper, rng), tones, rng))
        images = []
        for index in range(per_board):
            painter = Painter(copper, trace_width, rng)
            clean = rng.random() < 0.1
            for name in rng.permutation(CLASSES)[: 0 if clean else rng.integers(4, 7)].tolist():
                painter.paint(name)
            file = f"images/{board}_{index}.jpg"
            write_image(folder / file, _scan(painter.copper, tones, rng))
            images.append(Image(file, painter.boxes, "", size[1], size[0], reference, board))
        return images

    images = [image for board in in_parallel(write_board, range(boards)) for image in board]
    classes = {name: number for number, name in enumerate(CLASSES, 1)}
    write_manifest(folder / "labels.json", Dataset(classes, images, generated=True))


def _nudged(copper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """No board lies under the camera exactly as the last one did."""
    height, width = copper.shape
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-0.4, 0.4), 1)
    warp[:, 2] = warp[:, 2] + rng.uniform(-3, 3, 2)
    return cv2.warpAffine(
        copper.astype(np.float32), warp, (width, height), borderMode=cv2.BORDER_REPLICATE
    )


def _scan(copper: np.ndarray, tones: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ragged edges, specks of dust, lighting and sensor noise."""
    ragged = cv2.GaussianBlur(rng.standard_normal(copper.shape, np.float32), (0, 0), 1.5)
    soft = cv2.GaussianBlur(copper.astype(np.float32), (0, 0), 1.1) + 0.4 * ragged
    cover = (4 * (soft - rng.uniform(0.44, 0.56)) + 0.5).clip(0, 1)
    dust = rng.random(copper.shape) < 1e-4
    cover = np.where(dust, 1 - cover, cover)[..., None]
    lit = (tones[0] + cover * (tones[1] - tones[0])) * rng.uniform(0.85, 1.12)
    return noisy(lit, 4, rng).squeeze()
