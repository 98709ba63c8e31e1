"""Defects that are larger than a crop: they are sought in shrunk copies of the image.

Each axis shrinks on its own, so a long scratch keeps its width.
"""

from itertools import product

import cv2
import numpy as np

from pcb_models.inspection.postprocessing import (
    MIN_THRESHOLD,
    Detections,
    areas,
    concatenate,
    nms,
    pairwise_overlap,
)
from pcb_models.inspection.preprocessing import Preprocessing, Shrink
from pcb_models.inspection.tiling import Map, Windows, detect
from pcb_models.network import Network

STEP = 4  # from one scale of an axis to the next
SLACK = 1.25  # by which the sizes that two scales take overlap
BLOCK = 1024  # pixels on a side at a time, so that a panel is never held twice
FRAGMENT_INSIDE = 0.6  # of its area, in the box of the whole defect
FRAGMENT_SCORE = 0.5  # of its score; a whole defect that scores less does not take it in
REACH = 8  # shrunk pixels, by which a large box may end too early


def shrinks_for(sizes: np.ndarray, max_side: int) -> np.ndarray:
    """Return by how much (K, 2) to shrink each width and height, to fit `max_side`."""
    powers = np.ceil(np.log((sizes / max_side).clip(min=1)) / np.log(STEP))
    return STEP ** powers.astype(int)


def is_large_enough(sizes: np.ndarray, shrink: Shrink, max_side: int) -> np.ndarray:
    """Tell for shrunk sizes (K, 2) whether no finer scale would suit them clearly better."""
    return ((sizes >= max_side / STEP / SLACK) | np.equal(shrink, 1)).all(1)


def shrunk_copy(pixels: Windows, shrink: Shrink) -> np.ndarray:
    """Return the mean of each cell of this width and height. The last cells may be smaller."""
    across, down = shrink
    height, width = pixels.shape[:2]
    rows: dict[int, list[np.ndarray]] = {}
    for top, left in product(range(0, height, BLOCK), range(0, width, BLOCK)):
        block = pixels[top : top + BLOCK, left : left + BLOCK]
        padding = (0, -block.shape[0] % down), (0, -block.shape[1] % across), (0, 0)
        block = np.pad(block, padding, "edge")
        size = block.shape[1] // across, block.shape[0] // down
        # One channel at a time: OpenCV's area filter takes at most four.
        planes = [cv2.resize(c, size, interpolation=cv2.INTER_AREA) for c in cv2.split(block)]
        rows.setdefault(top, []).append(np.dstack(planes))
    return np.vstack([np.hstack(row) for row in rows.values()])


def add_large_defects(
    found: Detections, network: Network, pixels: Windows, settings: Preprocessing, tiles: Map = map
) -> Detections:
    """Add what the coarser scales show to the candidates of the full one."""
    limits = np.tile(pixels.shape[1::-1], 2).astype(np.float32)
    for shrink in settings.shrinks:
        large = detect(network, shrunk_copy(pixels, shrink), settings, tiles)
        sizes = large.boxes[:, 2:] - large.boxes[:, :2]
        large = large.select(is_large_enough(sizes, shrink, settings.max_side))
        boxes = (large.boxes * np.tile(shrink, 2).astype(np.float32)).clip(max=limits)
        found = _merge(found, large._replace(boxes=boxes), shrink)
    return found


def _merge(finer: Detections, large: Detections, shrink: Shrink) -> Detections:
    """Let each defect take in its fragments, and their best score, so that no verdict is lost."""
    is_shrunk = np.greater(shrink, 1)
    reach = REACH * np.multiply(shrink, is_shrunk)
    overlaps = pairwise_overlap(finer.boxes, large.boxes + np.hstack([-reach, reach]))
    is_inside = overlaps > FRAGMENT_INSIDE * areas(finer.boxes)[:, None]
    is_sure = large.scores >= (FRAGMENT_SCORE * finer.scores[:, None]).clip(min=MIN_THRESHOLD)
    is_part = is_inside & is_sure & (finer.labels[:, None] == large.labels)
    boxes, scores = large.boxes.copy(), large.scores.copy()
    for fragment in np.flatnonzero(is_part.any(1)):
        whole, box = is_part[fragment].argmax(), finer.boxes[fragment]  # the best comes first
        if finer.scores[fragment] >= FRAGMENT_SCORE * large.scores[whole]:  # it shows the end
            np.minimum(boxes[whole, :2], box[:2], out=boxes[whole, :2], where=is_shrunk)
            np.maximum(boxes[whole, 2:], box[2:], out=boxes[whole, 2:], where=is_shrunk)
        scores[whole] = max(scores[whole], finer.scores[fragment])
    both = concatenate([finer.select(~is_part.any(1)), large._replace(boxes=boxes, scores=scores)])
    return both.select(nms(both.boxes, both.scores, both.labels))
