"""The fast recipe's samples: small windows at the data's own scale, most of them on a defect."""

import numpy as np

from pcb_models.inspection.tiling import pad_to
from pcb_models.training.recipe import Recipe
from pcb_models.training.shards import Example
from pcb_models.training.transforms import flipped, window

ON_A_DEFECT = 0.8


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
        rng = np.random.default_rng([self.recipe.seed, step, index])
        size = self.recipe.crop
        if self.defects and rng.random() < ON_A_DEFECT:
            example, box = self.defects[(step * self.recipe.batch + index) % len(self.defects)]
            # Anywhere from flush with the box's near side to flush with its far side.
            corner = box[:2] + rng.random(2) * (box[2:] - size - box[:2])
        else:
            example = self.examples[rng.integers(len(self.examples))]
            corner = rng.random(2) * np.subtract(example.pixels.shape[1::-1], size)
        room = np.subtract(example.pixels.shape[1::-1], size).clip(min=0)
        left, top = corner.round().clip(0, room).astype(int)
        crop = window(example, left, top, size, size)
        # Labels tend to lie a pixel or two to one side, which flipped crops cannot teach.
        if step < self.recipe.steps - self.recipe.plain_steps:
            crop = flipped(crop, *(rng.random(3) < 0.5))
        return crop._replace(pixels=pad_to(crop.pixels, size, size))
