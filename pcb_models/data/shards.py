"""Prepared images in a few large files, memory-mapped, so workers on a node share one copy."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcb_models.files import Format

FORMAT = Format(lambda content: content)  # version 2 may have labels below 0, and shrunk images
SHARD_BYTES = 2**28


class Example(NamedTuple):
    """A prepared image with its defects."""

    pixels: np.ndarray  # (H, W, channels) bytes: the image's channels, then the reference's
    boxes: np.ndarray  # (K, 4) pixel corners
    labels: np.ndarray  # (K,): classes, IGNORED, or an `ignored_class`
    painted: bool = False  # whether any of its defects is painted, not real
    shrunk: bool = False  # whether it is a copy for large defects; see scales.py

    @property
    def size(self) -> np.ndarray:
        return np.array(self.pixels.shape[1::-1])  # width and height

    def without_ignored(self) -> "Example":
        is_defect = self.labels >= 0
        return self._replace(boxes=self.boxes[is_defect], labels=self.labels[is_defect])


def write_shards(folder: Path, examples: Iterable[Example]) -> str:
    """Write the examples into a new folder, and return a digest of its content."""
    folder.mkdir(parents=True)
    index, shard, offset = [], 0, 0
    digest = hashlib.sha256()
    for pixels, boxes, labels, painted, shrunk in examples:
        if offset and offset + pixels.size > SHARD_BYTES:
            shard, offset = shard + 1, 0
        name, content = f"pixels-{shard:04}.bin", np.ascontiguousarray(pixels).data
        with (folder / name).open("ab") as file:
            file.write(content)
        digest.update(content)
        place = {"file": name, "offset": offset, "shape": pixels.shape}
        kind = {"painted": painted, "shrunk": shrunk}
        index.append(place | kind | {"boxes": boxes.tolist(), "labels": labels.tolist()})
        offset += pixels.size
    text = json.dumps(FORMAT.stamped({"images": index}))
    (folder / "index.json").write_text(text)
    digest.update(text.encode())
    return digest.hexdigest()


def read_shards(folder: Path, pixels: bool = True) -> list[Example]:
    """Read the examples. Without `pixels`, only the index is needed and each image is black."""
    index = FORMAT.read(folder / "index.json")["images"]
    names = {entry["file"] for entry in index} if pixels else set()
    files = {name: np.memmap(folder / name, mode="r") for name in names}
    examples = []
    for entry in index:
        image = np.broadcast_to(np.uint8(0), entry["shape"])  # takes no memory
        if pixels:
            image = np.ndarray(entry["shape"], np.uint8, files[entry["file"]], entry["offset"])
        boxes = np.array(entry["boxes"], np.float32).reshape(-1, 4)
        labels = np.array(entry["labels"], np.int64)
        examples.append(Example(image, boxes, labels, entry["painted"], entry.get("shrunk", False)))
    return examples
