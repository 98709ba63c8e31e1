"""What one map cannot align on a panel: each board lies a little off, and laminate stretches."""

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

SHRINK = 4  # so that shifts of several pixels still lie within one soft edge
CELL = 32  # pixels
REACH = 1.2  # cells; wide enough that a defect cannot pull the reference onto itself
ROUNDS, DAMPING = 3, 0.02
MOST_SHIFT = 10  # pixels


def bent_places(reference: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Where each pixel of a window lies in its roughly aligned reference: (H, W, 2).

    Lucas and Kanade's method. Damping keeps it still where there are no edges to go by.
    """
    theirs, ours = (
        cv2.pyrDown(cv2.pyrDown(as_grey(side))).astype("f4") for side in (reference, image)
    )
    cells = [max(1, length // CELL) for length in image.shape[1::-1]]
    grid, shifts = _grid(ours), np.zeros((1, 1, 2), np.float32)
    for _ in range(ROUNDS):
        flow = cv2.resize(shifts, ours.shape[::-1])
        now = cv2.remap(theirs, grid + flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        gx, gy = (slope / 8 for slope in (cv2.Sobel(now, -1, 1, 0), cv2.Sobel(now, -1, 0, 1)))
        wanted = ours - now + gx * flow[..., 0] + gy * flow[..., 1]
        xx, xy, yy, xw, yw = (
            cv2.GaussianBlur(cv2.resize(term, cells, interpolation=cv2.INTER_AREA), (0, 0), REACH)
            for term in (gx * gx, gx * gy, gy * gy, gx * wanted, gy * wanted)
        )
        damping = DAMPING * (xx + yy).mean() + 1
        xx, yy = xx + damping, yy + damping
        shifts = np.dstack([yy * xw - xy * yw, xx * yw - xy * xw]) / (xx * yy - xy * xy)[..., None]
        shifts = shifts.clip(-MOST_SHIFT / SHRINK, MOST_SHIFT / SHRINK)
    return _grid(image) + cv2.resize(SHRINK * shifts, image.shape[1::-1])


def _grid(image: np.ndarray) -> np.ndarray:
    return cv2.merge(np.meshgrid(*(np.arange(n, dtype=np.float32) for n in image.shape[1::-1])))
