"""Training examples at the scales of `inspection.scales`: each box is learnt where it fits."""

from collections import Counter

import numpy as np

from pcb_models.data.augmentation import box_sizes
from pcb_models.data.shards import Example
from pcb_models.inspection.preprocessing import Preprocessing, Shrink
from pcb_models.inspection.scales import SLACK, is_large_enough, shrinks_for, shrunk_copy
from pcb_models.network import ignored_class

MAX_CROPS_LONG = 2  # no crop holds enough of a longer box to learn it
MIN_BOXES = 3  # a scale costs time in every inspection, so one stray label must not add it


def choose_shrinks(boxes: np.ndarray, crop: int) -> tuple[Shrink, ...]:
    """Return the coarser scales that these boxes need, from fine to coarse."""
    sizes = box_sizes(boxes)
    too_long = sizes.max(1) > MAX_CROPS_LONG * crop
    if too_long.sum() < MIN_BOXES:
        return ()
    counts = Counter(map(tuple, shrinks_for(sizes, crop).tolist()))
    chosen = [shrink for shrink, count in counts.items() if count >= MIN_BOXES]
    left_out = sizes[too_long & ~_fit_any(sizes, chosen, crop)]
    if len(left_out) >= MIN_BOXES:  # each has a rare shape
        chosen += map(tuple, shrinks_for(left_out, crop).tolist())
    return tuple(sorted(set(chosen) - {(1, 1)}, key=lambda shrink: (np.prod(shrink), shrink)))


def at_each_scale(example: Example, settings: Preprocessing) -> list[Example]:
    """Return the example, and its shrunk copies.

    At a scale that does not suit a box, its area is neither right nor wrong for its class.
    """
    if not settings.shrinks:
        return [example]
    sizes, max_side, copies = box_sizes(example.boxes), settings.max_side, []
    has_no_scale = ~_fit_any(sizes, [(1, 1), *settings.shrinks], max_side)
    for shrink in ((1, 1), *settings.shrinks):
        is_full = shrink == (1, 1)
        is_learnt = _fits(sizes, shrink, max_side) | (has_no_scale & is_full)
        labels = np.where(
            is_learnt | (example.labels < 0), example.labels, ignored_class(example.labels)
        )
        pixels = example.pixels if is_full else shrunk_copy(example.pixels, shrink)
        boxes = example.boxes / np.tile(shrink, 2)
        copies.append(Example(pixels, boxes, labels, example.painted, shrunk=not is_full))
    return copies


def _fits(sizes: np.ndarray, shrink: Shrink, max_side: int) -> np.ndarray:
    shrunk = sizes / shrink
    return (shrunk <= SLACK * max_side).all(1) & is_large_enough(shrunk, shrink, max_side)


def _fit_any(sizes: np.ndarray, shrinks: list[Shrink], max_side: int) -> np.ndarray:
    fits = [_fits(sizes, shrink, max_side) for shrink in shrinks]
    return np.any([np.zeros(len(sizes), bool), *fits], axis=0)
