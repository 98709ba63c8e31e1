"""From samples to the tensors of one forward pass."""

import math
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from pcb_models.heads.boxes import Targets
from pcb_models.training.shards import Example


def quilts(crops: list[Example], most_across: int) -> list[Example]:
    """Equal squares laid side by side, in a few equal, squarish images. Repeats fill the gaps.

    Were each crop an image, global attention would learn that a picture has one defect of one
    class, and every cell would lie near a border. Neither holds on a whole board.
    """
    per_image = math.ceil(len(crops) / math.ceil(len(crops) / most_across**2))
    grids = combinations_with_replacement(range(1, most_across + 1), 2)
    rows, columns = min(
        ((rows, columns) for rows, columns in grids if per_image <= rows * columns <= 2 * rows**2),
        key=lambda grid: (grid[0] * grid[1], -grid[0]),
    )
    crops = crops + crops[: -len(crops) % (rows * columns)]
    size, _, planes = crops[0].pixels.shape
    images = []
    for first in range(0, len(crops), rows * columns):
        own = crops[first : first + rows * columns]
        pixels, boxes = np.empty((rows * size, columns * size, planes), np.uint8), []
        for place, crop in enumerate(own):
            top, left = (size * at for at in divmod(place, columns))
            pixels[top : top + size, left : left + size] = crop.pixels
            boxes.append(crop.boxes + np.tile([left, top], 2))
        labels = np.concatenate([crop.labels for crop in own])
        images.append(Example(pixels, np.concatenate(boxes), labels))
    return images


def collate(examples: list[Example], device: torch.device) -> tuple[Tensor, Targets]:
    """Bytes (N, H, W, planes) and their boxes, padded to the image that has most."""
    most = max(1, *(len(example.labels) for example in examples))
    boxes = np.zeros((len(examples), most, 4), np.float32)
    labels = np.full((len(examples), most), -1)
    for row, example in enumerate(examples):
        boxes[row, : len(example.labels)] = example.boxes
        labels[row, : len(example.labels)] = example.labels
    arrays = (np.stack([example.pixels for example in examples]), boxes, labels)
    pixels, *targets = (torch.from_numpy(array).to(device, non_blocking=True) for array in arrays)
    return pixels, Targets(*targets)
