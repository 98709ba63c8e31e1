"""What every network takes and gives, whichever back end runs it."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

INPUT = "pixels"  # the name of an exported network's input
STRIDES = (8, 16, 32)
IGNORED = -2  # the label of an area that is neither a defect nor background

Padding = Literal["edge", "symmetric"]


class Outputs[Array](NamedTuple):
    """A network's decoded outputs. An exported network uses the same names."""

    boxes: Array  # (N, P, 4): pixel corners of P candidates
    scores: Array  # (N, P, classes): probabilities


# Takes bytes (N, H, W, channels), where the coarsest stride divides H and W.
Network = Callable[[np.ndarray], Outputs[np.ndarray]]


def ignored_class[Labels: (int, np.ndarray)](label: Labels) -> Labels:
    """Return the label of an area that is ignored for this class alone. It is below IGNORED."""
    return IGNORED - 1 - label


def channel_count(colour: bool, reference: bool) -> int:
    """Count the input's channels: the image's, then the reference's."""
    return (3 if colour else 1) * (2 if reference else 1)


def round_up_to_stride(length: float) -> int:
    """Return the next length that every stride divides."""
    return math.ceil(length / STRIDES[-1]) * STRIDES[-1]


def pad_to(pixels: np.ndarray, height: int, width: int, mode: Padding = "edge") -> np.ndarray:
    """Pad (H, W, channels) below and to the right, by repeating the edge or by mirroring."""
    below, right = height - pixels.shape[0], width - pixels.shape[1]
    return np.pad(pixels, ((0, below), (0, right), (0, 0)), mode) if below or right else pixels


def pad_to_stride(pixels: np.ndarray, mode: Padding = "edge") -> np.ndarray:
    """Turn (H, W, channels) into a network's input: a padded batch of one."""
    height, width = map(round_up_to_stride, pixels.shape[:2])
    return np.ascontiguousarray(pad_to(pixels, height, width, mode)[None])
