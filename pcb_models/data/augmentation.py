"""Augmentation of examples, in which boxes follow the pixels, and the offline copies made of it."""

from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from pcb_models.data.shards import Example
from pcb_models.network import IGNORED

if TYPE_CHECKING:
    from torch import Tensor

AugmentStyle = Literal["fast", "yolo-ums", "yolo-dhgc"]

PAPER_COPIES = {"yolo-ums": 3357 / 1386 - 1, "yolo-dhgc": 5}
ENOUGH_IMAGES, MAX_COPIES, MAX_BYTES = 600, 4, 2e9  # the limits of the fast style
MAX_TURNED_ASPECT = 4  # an image with a longer box turns less


def box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the widths and heights (K, 2) of corners (K, 4)."""
    return boxes[:, 2:] - boxes[:, :2]


def clip_boxes(
    boxes: np.ndarray,
    labels: np.ndarray,
    size: np.ndarray,
    min_length: float,
    min_area: float,
    dtype: type = float,
) -> tuple[np.ndarray, np.ndarray]:
    """Clip boxes to a size, (2,) or (K, 2). Return them all, and a mask of those to keep.

    A box must keep the fraction `min_length` of its width and height, and `min_area` of its area.
    Of an area to ignore, any part is kept.
    """
    clipped: np.ndarray = boxes.clip(0, np.tile(size, 2)).astype(dtype)
    before, after = box_sizes(boxes), box_sizes(clipped)
    long_enough = (after >= min_length * before).all(1)
    large_enough = after.prod(1) >= min_area * before.prod(1)
    return clipped, np.where(labels <= IGNORED, (after > 0).all(1), long_enough & large_enough)


def flip_matrices(flips: np.ndarray) -> np.ndarray:
    """Turn (N, 3) flags, for a horizontal, vertical and diagonal flip, into matrices (N, 2, 2)."""
    axes = np.where(flips[:, 2, None, None], np.eye(2)[::-1], np.eye(2))
    return axes * np.where(flips[:, :2, None], -1, 1)


def flip_boxes(boxes: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """Flip boxes (K, 4) about the origin, by flags (K, 3) or (1, 3)."""
    points = boxes.reshape(-1, 2, 2) @ flip_matrices(flips)
    return np.sort(points, axis=1).reshape(-1, 4)


def _with_visible_boxes(pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> Example:
    size = np.array(pixels.shape[1::-1])
    clipped, keep = clip_boxes(boxes, labels, size, min_length=0, min_area=0.5, dtype=np.float32)
    return Example(pixels, clipped[keep], labels[keep])


def crop_example(example: Example, left: int, top: int, width: int, height: int) -> Example:
    """Return a part of the image, with the boxes that are at least half inside it."""
    pixels = example.pixels[top : top + height, left : left + width]
    return _with_visible_boxes(pixels, example.boxes - [left, top, left, top], example.labels)


def flip_example(example: Example, horizontal: bool, vertical: bool) -> Example:
    pixels = example.pixels[:: -1 if vertical else 1, :: -1 if horizontal else 1]
    boxes = flip_boxes(example.boxes, np.array([[horizontal, vertical, False]]))
    back_inside = np.where([horizontal, vertical], example.size, 0)
    return Example(pixels, boxes + np.tile(back_inside, 2), example.labels)


def zoom_example(example: Example, factor: float) -> Example:
    size = [round(length * factor) for length in example.size]
    pixels = np.atleast_3d(cv2.resize(np.ascontiguousarray(example.pixels), size))
    return Example(pixels, example.boxes * np.tile(size / example.size, 2), example.labels)


def rotate_example(example: Example, degrees: float) -> Example:
    """Rotate about the centre. A box follows its inner ellipse, so that it does not grow."""
    pixels, boxes, labels, *_ = example
    height, width = pixels.shape[:2]
    warp = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    channels = [
        cv2.warpAffine(channel, warp, (width, height), borderMode=cv2.BORDER_REPLICATE)
        for channel in cv2.split(np.ascontiguousarray(pixels))
    ]
    centres = ((boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5) @ warp[:, :2].T + warp[:, 2] + 0.5
    radii = np.sqrt((box_sizes(boxes) / 2) ** 2 @ warp[:, :2].T ** 2)
    rotated = np.hstack([centres - radii, centres + radii])
    return _with_visible_boxes(np.dstack(channels), rotated, labels)


def add_noise(pixels: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    noise = deviation * rng.standard_normal(pixels.shape, np.float32)
    return (pixels + noise + 0.5).clip(0, 255).astype(np.uint8)


# One colour change, with two back ends: OpenCV's tables are fast on large images of bytes, and
# torch serves a batch that is already on the GPU. In both, `hue` is a shift, as a fraction of the
# colour circle, and `saturation` and `value` are factors. Grey has only a value.
def adjust_hsv(pixels: np.ndarray, hue: float, saturation: float, value: float) -> np.ndarray:
    """Change the colours of bytes (H, W, channels)."""
    levels = np.arange(256.0)
    tables = [(levels + hue * 180).round() % 180, levels * saturation, levels * value]
    table = np.dstack(tables).clip(0, 255).round().astype(np.uint8)
    if pixels.shape[2] < 3:
        return np.atleast_3d(cv2.LUT(np.ascontiguousarray(pixels), table[..., 2].copy()))
    adjusted = []
    for rgb in np.dsplit(pixels, pixels.shape[2] // 3):  # the image, then its reference
        hsv = cv2.cvtColor(np.ascontiguousarray(rgb), cv2.COLOR_RGB2HSV)
        adjusted.append(cv2.cvtColor(cv2.LUT(hsv, table), cv2.COLOR_HSV2RGB))
    return np.dstack(adjusted)


def adjust_hsv_batch(pixels: "Tensor", changes: "Tensor") -> "Tensor":
    """Change the colours of floats (N, channels, H, W) by (N, 3): hue, saturation and value."""
    import torch

    hue, saturation, value = changes[..., None, None, None, None].unbind(1)
    if pixels.shape[1] < 3:
        return (pixels * value[:, 0]).clamp(max=255)
    rgb = pixels.unflatten(1, (-1, 3))
    brightest, sector = rgb.max(2, keepdim=True)
    darkest = rgb.amin(2, keepdim=True)
    offset = (rgb.roll(-1, 2) - rgb.roll(1, 2)).gather(2, sector) / (brightest - darkest + 1e-6)
    new_hue = 2 * sector + offset + 6 * hue  # in sixths of the circle
    new_saturation = ((1 - darkest / (brightest + 1e-6)) * saturation).clamp(max=1)
    phase = (new_hue + torch.arange(5, 0, -2, device=new_hue.device)[:, None, None]) % 6
    fraction = 1 - new_saturation * phase.minimum(4 - phase).clamp(0, 1)
    return ((brightest * value).clamp(max=255) * fraction).flatten(1, 2)


def _fast(example: Example, rng: np.random.Generator) -> Example:
    # A long box does not say which way its defect slants, so a turn would give it a false width.
    sizes = box_sizes(example.boxes).clip(min=1)
    thinness = (sizes.min(1) / sizes.max(1)).min(initial=1)
    example = rotate_example(example, rng.uniform(-8, 8) * min(1, MAX_TURNED_ASPECT * thinness))
    hsv = rng.uniform(-0.01, 0.01), *rng.uniform(0.8, 1.2, 2)
    pixels = adjust_hsv(example.pixels, *hsv)
    return example._replace(pixels=add_noise(pixels, rng.uniform(0, 5), rng))


def _yolo_ums(example: Example, rng: np.random.Generator) -> Example:
    example = flip_example(example, rng.random() < 0.5, rng.random() < 0.5)
    hsv = rng.uniform(-0.04, 0.04), *rng.uniform(0.75, 1.25, 2)
    return example._replace(pixels=adjust_hsv(example.pixels, *hsv))


def _yolo_dhgc(example: Example, rng: np.random.Generator) -> Example:
    fraction = rng.uniform(0.75, 1)
    left, top = (rng.random(2) * example.size * (1 - fraction)).astype(int)
    width, height = np.ceil(example.size * fraction).astype(int)
    rotated = rotate_example(example, rng.uniform(-15, 15))
    part = crop_example(rotated, left, top, width, height)
    part = zoom_example(part, example.size.max() / part.size.max())
    pixels = adjust_hsv(part.pixels, 0, 1, rng.uniform(0.7, 1.3))
    return part._replace(pixels=add_noise(pixels, rng.uniform(0, 10), rng))


STYLES = {"fast": _fast, "yolo-ums": _yolo_ums, "yolo-dhgc": _yolo_dhgc}


def usual_copies(style: AugmentStyle, images: int, size: float) -> float:
    """Return the copies per image for `size` bytes of images: a paper's, or enough for training."""
    return PAPER_COPIES.get(style, min(MAX_COPIES, ENOUGH_IMAGES // images, MAX_BYTES // size))


def with_copies(
    example: Example, style: AugmentStyle, copies: float, rng: np.random.Generator
) -> list[Example]:
    """Return the original and its augmented copies. A fraction of a copy is a chance of one."""
    count = int(copies + rng.random())
    return [example, *(STYLES[style](example, rng) for _ in range(count))]
