"""The fast recipe's samples: small windows at the data's own scale, most of them on a defect."""

import numpy as np

from pcb_models.inspection.tiling import pad_to
from pcb_models.training.recipe import Recipe
from pcb_models.training.shards import Example
from pcb_models.training.transforms import flipped, misaligned, window, zoomed

ON_A_DEFECT = 0.9
ZOOM = 0.3  # as a logarithm: from 0.74 to 1.35
MISALIGNMENT = 0.7  # the reference's, in pixels


class CropSampler:
    """A sample depends only on the seed, the step and its index in the global batch."""

    def __init__(self, examples: list[Example], recipe: Recipe) -> None:
        self.examples = examples
        self.recipe = recipe
        defects = [(example, box) for example in examples for box in example.boxes]
        # Taken in turn, so that every defect is seen about equally often.
        order = np.random.default_rng(recipe.seed).permutation(len(defects))
        self.defects = [defects[i] for i in order]

    def __call__(self, step: int, index: int) -> Example:
        recipe = self.recipe
        rng = np.random.default_rng([recipe.seed, step, index])
        number = step * recipe.batch + index
        # Labels often have a fixed margin and lie a pixel or two to one side. Zooms and flips
        # hide both, so the last steps go without.
        if step >= recipe.steps - recipe.plain_steps:
            return self._window(number, recipe.crop, rng)
        crop = self._window(number, round(recipe.crop * np.exp(rng.uniform(-ZOOM, ZOOM))), rng)
        crop = zoomed(crop, recipe.crop / len(crop.pixels))
        crop = crop._replace(pixels=misaligned(crop.pixels, rng.normal(0, MISALIGNMENT, 2)))
        return flipped(crop, *(rng.random(3) < 0.5))

    def _window(self, number: int, size: int, rng: np.random.Generator) -> Example:
        if self.defects and rng.random() < ON_A_DEFECT:
            example, box = self.defects[number % len(self.defects)]
            # Anywhere from flush with the box's near side to flush with its far side.
            corner = box[:2] + rng.random(2) * (box[2:] - size - box[:2])
        else:
            example = self.examples[rng.integers(len(self.examples))]
            corner = rng.random(2) * np.subtract(example.pixels.shape[1::-1], size)
        room = np.subtract(example.pixels.shape[1::-1], size).clip(min=0)
        left, top = corner.round().clip(0, room).astype(int)
        crop = window(example, left, top, size, size)
        return crop._replace(pixels=pad_to(crop.pixels, size, size))
