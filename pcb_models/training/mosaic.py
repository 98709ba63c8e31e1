"""The paper recipe's samples: whole images, with YOLO's standard augmentation."""

from functools import lru_cache

import cv2
import numpy as np

from pcb_models.training.recipe import Recipe
from pcb_models.training.shards import Example
from pcb_models.training.transforms import flipped, recoloured, visible

PADDING_GREY = 114
HSV_GAINS = np.array([0.015, 0.7, 0.4])
SCALE, SHIFT = 0.5, 0.1


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class MosaicSampler:
    def __init__(self, examples: list[Example], recipe: Recipe) -> None:
        self.examples = examples
        self.recipe = recipe

    def __call__(self, step: int, index: int) -> Example:
        recipe, count = self.recipe, len(self.examples)
        rng = np.random.default_rng([recipe.seed, step, index])
        epoch, place = divmod(step * recipe.batch + index, count)
        first = self.examples[_epoch_order(recipe.seed, epoch, count)[place]]
        if step < recipe.steps - recipe.plain_steps:
            canvas = self._mosaic(
                [first, *(self.examples[i] for i in rng.integers(count, size=3))], rng
            )
        else:
            canvas = first
        sample = flipped(self._zoomed(canvas, rng), across=rng.random() < 0.5, down=False)
        hue, saturation, value = rng.uniform(-1, 1, 3) * HSV_GAINS
        return sample._replace(pixels=recoloured(sample.pixels, hue, 1 + saturation, 1 + value))

    def _mosaic(self, four: list[Example], rng: np.random.Generator) -> Example:
        """Four images that meet at a random point of a canvas of twice the size."""
        side = 2 * self.recipe.crop
        canvas = np.full((side, side, four[0].pixels.shape[2]), PADDING_GREY, np.uint8)
        x, y = rng.integers(side // 4, 3 * side // 4, 2)
        boxes = []
        for quarter, (pixels, own, _) in enumerate(four):
            height, width = pixels.shape[:2]
            left, top = x - width * (quarter % 2 == 0), y - height * (quarter < 2)
            part = pixels[max(0, -top) : side - top, max(0, -left) : side - left]
            canvas[max(0, top) :, max(0, left) :][: len(part), : part.shape[1]] = part
            boxes.append(own + [left, top] * 2)
        labels = np.concatenate([example.labels for example in four])
        return visible(Example(canvas, np.concatenate(boxes), labels), 0.1)

    def _zoomed(self, example: Example, rng: np.random.Generator) -> Example:
        side = self.recipe.crop
        scale = rng.uniform(1 - SCALE, 1 + SCALE)
        centre = np.array(example.pixels.shape[1::-1]) / 2
        shift = side * rng.uniform(0.5 - SHIFT, 0.5 + SHIFT, 2) - scale * centre
        # OpenCV counts from pixel centres, boxes from pixel corners.
        warp = np.column_stack([scale * np.eye(2), shift + (scale - 1) / 2])
        planes = [
            cv2.warpAffine(plane, warp, (side, side), borderValue=PADDING_GREY)
            for plane in cv2.split(example.pixels)
        ]
        boxes = example.boxes * scale + np.tile(shift, 2)
        return visible(Example(np.dstack(planes), boxes, example.labels), 0.1)
