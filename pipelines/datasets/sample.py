"""The built-in sample: generated boards, scanned twice, with defects painted into one scan."""

from pathlib import Path

import numpy as np

from pcb_models.inspection.images import write_image
from pcb_models.inspection.runtime import in_parallel
from pipelines.datasets.formats.deeppcb import CLASSES
from pipelines.datasets.layout import draw_layout
from pipelines.datasets.manifest import write_manifest
from pipelines.datasets.model import Dataset, Image
from pipelines.painting.board import Board
from pipelines.painting.painter import Painter
from pipelines.painting.scanning import scan, scan_as_reference
from pipelines.painting.tones import Tones

GREY = Tones(np.array([45]), np.array([215]), masked=False)
COLOUR = Tones(np.array([190, 150, 80]), np.array([20, 85, 45]), masked=False)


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
        picture = np.where(copper[..., None], tones.copper, tones.substrate).astype(np.uint8)
        board, name = Board(picture, tones), f"board{number:03}"
        reference = f"references/{name}.jpg"
        write_image(folder / reference, scan_as_reference(board, rng).squeeze())
        images = []
        for index in range(per_board):
            painter = Painter(board, trace_width, rng)
            clean = rng.random() < 0.1
            for kind in rng.permutation(CLASSES)[: 0 if clean else rng.integers(4, 7)].tolist():
                painter.paint(kind)
            file = f"images/{name}_{index}.jpg"
            write_image(folder / file, scan(painter.picture, board, rng).squeeze())
            images.append(
                Image(file, painter.boxes, "", size[1], size[0], reference, name, generated=True)
            )
        return images

    images = [image for board in in_parallel(write_board, range(boards)) for image in board]
    classes = {name: number for number, name in enumerate(CLASSES, 1)}
    write_manifest(folder / "labels.json", Dataset(classes, images))
