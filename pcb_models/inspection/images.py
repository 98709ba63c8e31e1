"""Reading images. Ingest, training and prediction all come through here."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np

from pcb_models.errors import InputError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"}
UNCOMPRESSED = (".bmp", ".tif", ".tiff")
AS_STORED = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
MOST_PIXELS = 20_000**2


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted, without hidden ones and macOS's side files."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(found)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def check_size(height: int, width: int, name: object) -> None:
    if height * width > MOST_PIXELS:
        limit = f"{MOST_PIXELS // 10**6} megapixels"
        raise InputError(f"{name}: {width}×{height} pixels are over the limit of {limit}")


def file_size(path: Path) -> int:
    """In pixels, by its header."""
    try:
        with path.open("rb") as file:
            return stated_size(file, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def open_bytes(path: Path) -> bytes:
    """Refuses a picture that is too large before the file is read."""
    file_size(path)
    return path.read_bytes()


def stated_size(file: bytes | BinaryIO, name: object) -> int:
    """The number of pixels that the header claims; 0 if there is none that Pillow knows."""
    # Imported here, because training uses this module without Pillow. `Image.open` would refuse
    # a panel as too large, and its limit is the whole process's.
    from PIL import (
        BmpImagePlugin,
        JpegImagePlugin,
        PngImagePlugin,
        TiffImagePlugin,
        WebPImagePlugin,
    )
    from PIL.Image import DecompressionBombError

    stream = io.BytesIO(file) if isinstance(file, bytes) else file
    for reader in (
        JpegImagePlugin.JpegImageFile,
        PngImagePlugin.PngImageFile,
        BmpImagePlugin.BmpImageFile,
        TiffImagePlugin.TiffImageFile,
        WebPImagePlugin.WebPImageFile,
    ):
        stream.seek(0)
        try:
            return _checked_size(reader(stream), name)
        except DecompressionBombError:  # only WebP's reader has a limit of its own
            raise InputError(f"{name}: too large for WebP; save it as PNG or TIFF") from None
        except (SyntaxError, OSError, ValueError, EOFError):
            continue
    return 0


def _checked_size(header: Any, name: object) -> int:
    size, paged = header.size, header.format == "TIFF" and header.is_animated
    if paged:
        header.seek(1)
    if paged and header.size == size:  # a smaller page is only a preview
        raise InputError(f"{name}: has several pages; save each as a file of its own")
    check_size(size[1], size[0], name)
    return int(size[0] * size[1])


def checked_array(image: object, name: object) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        raise InputError(f"{name}: expected a path, bytes or an array, not {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)):
        raise InputError(
            f"{name}: expected bytes (H, W) or (H, W, 3), not {image.dtype} {image.shape}"
        )
    if not image.size:
        raise InputError(f"{name}: is empty")
    check_size(image.shape[0], image.shape[1], name)
    return np.ascontiguousarray(image[..., 0] if image.shape[2:] == (1,) else image)


def read_image(path: Path) -> np.ndarray:
    # An uncompressed panel is not held in memory as a file too. But of a JPEG that is cut short,
    # imread would give what there is.
    if path.suffix.lower() in UNCOMPRESSED and file_size(path) and path.stat().st_size > 2**28:
        return _as_rgb_bytes(cv2.imread(os.fspath(path), AS_STORED), path)
    return decode_image(open_bytes(path), path)


def decode_image(content: bytes, path: object) -> np.ndarray:
    """Bytes, (H, W) grey or (H, W, 3) RGB, turned as the EXIF tag says, as a viewer shows it."""
    stated_size(content, path)
    try:
        encoded = np.frombuffer(content, np.uint8)
        image = cv2.imdecode(encoded, AS_STORED)
    except cv2.error:
        image = None
    return _as_rgb_bytes(image, path)


def _as_rgb_bytes(image: np.ndarray | None, path: object) -> np.ndarray:
    if image is None:
        raise InputError(f"{path}: broken image (empty, cut short, or not a picture)")
    if image.dtype == np.uint16:
        # Cameras store 12 bits in 16 and do not say so. With finer steps than these, a dim
        # frame would pass for one of fewer bits, and jump in brightness.
        bits = next(bits for bits in (8, 12, 16) if int(image.max()) < 2**bits)
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bits - 1))
    if image.dtype != np.uint8:
        raise InputError(f"{path}: {image.dtype} pixels; save it with 8 or 16 unsigned bits")
    return image if image.ndim == 2 else _swapped(image)


def _swapped(image: np.ndarray) -> np.ndarray:
    """BGR to RGB in place. OpenCV would copy the whole of a panel to do it."""
    for top in range(0, len(image), 1024):
        image[top : top + 1024] = cv2.cvtColor(image[top : top + 1024], cv2.COLOR_BGR2RGB)
    return image


def encode_image(image: np.ndarray, suffix: str, jpeg_quality: int = 95) -> bytes:
    pixels = image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    options = [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality] if suffix.lower() == ".jpg" else []
    return cv2.imencode(suffix, pixels, options)[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(image, path.suffix))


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
