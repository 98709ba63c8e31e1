"""Finding a patch that is out of focus or covered, in an image that is sharp as a whole."""

from collections.abc import Iterable

import cv2
import numpy as np

from pcb_models.inspection.images import as_grey

# All is measured at half size, where there is less noise. These are the sides of windows there.
WINDOW, INNER_WINDOW = 19, 13  # the reference's is smaller, for it may lie a few pixels off
RIM = 8
LEAST_RISE, LEAST_SLOPE = 20, 12  # levels; less is noise or shading
LEAST_SOFTNESS = 2.6  # that of a straight edge which is blurred by about 5 px
NEW_SOFTNESS = 2.0  # enough for a shape that the reference lacks; a blurred speck has about 2.5
LEAST_EDGE_AREA = 0.22  # of the inner window; a line through it has more, and a speck less


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


class Edges:
    """Maps of a picture at half size, in grey levels."""

    def __init__(self, picture: np.ndarray) -> None:
        self.half = as_grey(cv2.pyrDown(picture))
        self.slope = self.rise(3)

    def rise(self, window: int = WINDOW) -> np.ndarray:
        """From the darkest level to the brightest, in the window round each pixel."""
        return cv2.morphologyEx(self.half, cv2.MORPH_GRADIENT, _square(window))

    def steepest(self, window: int = WINDOW) -> np.ndarray:
        return cv2.dilate(self.slope, _square(window))


def softness(picture: np.ndarray) -> float:
    """Of its softest window: 1 if the whole rise takes 4 px, and more if it takes longer."""
    edges = Edges(picture)
    rise = edges.rise()
    return float((rise / edges.steepest().clip(1))[rise > LEAST_RISE].max(initial=0))


def softness_limit(usual: Iterable[float]) -> float:
    """Clearly beyond the `softness` of nearly all training images."""
    return round(max(LEAST_SOFTNESS, 1.2 * float(np.percentile(list(usual), 98))), 2)


def unclear_place(
    image: np.ndarray, reference: np.ndarray | None, most_softness: float | None
) -> tuple[int, int] | None:
    """The (x, y) of a patch in which a defect could hide, if there is one.

    With an aligned reference, that is where its edges are lost or a soft shape has appeared.
    Without one, it is where edges are softer than `most_softness`.
    """
    if (limit := most_softness if reference is None else NEW_SOFTNESS) is None:
        return None
    ours = Edges(image)
    rise, steepest = ours.rise(), ours.steepest()
    unclear = (rise > LEAST_RISE) & (rise > cv2.convertScaleAbs(steepest, alpha=limit))
    if reference is not None:
        theirs = Edges(reference)
        if unclear.any():
            unclear &= theirs.rise() < rise >> 1
        unclear |= _lines(theirs) & (steepest < theirs.steepest(INNER_WINDOW) >> 1)
    if not unclear.any():
        return None
    rows, columns = np.nonzero(unclear)
    return 2 * int(columns[len(rows) // 2]), 2 * int(rows[len(rows) // 2])


def _lines(edges: Edges) -> np.ndarray:
    """Where an edge runs through the inner window."""
    steep = cv2.threshold(edges.slope, LEAST_SLOPE, 255, cv2.THRESH_BINARY)[1]
    # What the reference shows at its very rim may lie just outside the image.
    cv2.rectangle(steep, (0, 0), np.subtract(steep.shape[::-1], 1).tolist(), 0, 2 * RIM - 1)
    return cv2.blur(steep, (INNER_WINDOW, INNER_WINDOW)) > round(255 * LEAST_EDGE_AREA)
