"""Reading images. Ingest, training and prediction all come through here."""

import os
from pathlib import Path

import cv2
import numpy as np

from pcb_models.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted, without hidden ones and macOS's side files."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(found)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_image(path: Path) -> np.ndarray:
    """Bytes, (H, W) grey or (H, W, 3) RGB, turned as the EXIF tag says, as a viewer shows it."""
    try:
        encoded = np.fromfile(path, np.uint8)
        image = cv2.imdecode(encoded, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except cv2.error:
        image = None
    if image is None:
        raise InputError(f"{path}: broken image (empty, cut short, or not a picture)")
    if image.dtype == np.uint16:
        # Cameras store 12 bits in 16 and do not say so. With finer steps than these, a dim
        # frame would pass for one of fewer bits, and jump in brightness.
        bits = next(bits for bits in (8, 12, 16) if int(image.max()) < 2**bits)
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bits - 1))
    if image.dtype != np.uint8:
        raise InputError(f"{path}: {image.dtype} pixels; save it with 8 or 16 unsigned bits")
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def write_image(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    cv2.imencode(path.suffix, pixels)[1].tofile(path)


def has_colour(image: np.ndarray) -> bool:
    """False also for a grey picture that was saved with three channels."""
    if image.ndim == 2:
        return False
    red, green, blue = cv2.split(image)
    return bool(max(cv2.absdiff(red, green).max(), cv2.absdiff(green, blue).max()) > 8)


def as_grey(image: np.ndarray) -> np.ndarray:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def as_colour(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image


def resized(image: np.ndarray, scale: float) -> np.ndarray:
    if scale == 1:
        return image
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
