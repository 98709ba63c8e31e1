"""Painting defects into a copper mask. One is kept only if it changes what its class says."""

import cv2
import numpy as np

from pipelines.datasets.model import Box

MARGIN = 9  # round the changed pixels, as in DeepPCB's boxes
ATTEMPTS = 60
# Whether a class adds copper, and how it changes the nearby numbers of conductors and of gaps.
EFFECTS: dict[str, tuple[bool, int, int | None]] = {
    "open": (False, 1, None),
    "short": (True, -1, None),
    "mousebite": (False, 0, 0),
    "spur": (True, 0, 0),
    "copper": (True, 1, 0),
    "pin-hole": (False, 0, 1),
}


class Painter:
    def __init__(self, copper: np.ndarray, trace_width: int, rng: np.random.Generator) -> None:
        self.copper = copper.copy()
        self.boxes: list[Box] = []
        self.trace, self.rng = trace_width, rng
        self.nets = cv2.connectedComponents(copper)[1]
        inside, outside = (cv2.distanceTransform(m, cv2.DIST_L2, 3) for m in (copper, 1 - copper))
        self.edges = np.argwhere((inside > 0) & (inside < 1.2))[:, ::-1]
        self.deep = np.argwhere(inside > 0.6 * trace_width)[:, ::-1]
        self.bare = np.argwhere(outside > 0.9 * trace_width)[:, ::-1]
        self.slopes = np.gradient(cv2.GaussianBlur(outside - inside, (0, 0), 2))[::-1]

    def paint(self, name: str) -> bool:
        """Adds one defect of a class, unless no place for it is found."""
        places = {"copper": self.bare, "pin-hole": self.deep}.get(name, self.edges)
        for _ in range(ATTEMPTS if len(places) else 0):
            shape = self._propose(name, places[self.rng.integers(len(places))])
            if shape is not None and self._apply(name, shape):
                return True
        return False

    def _propose(self, name: str, place: np.ndarray) -> np.ndarray | None:
        """The outline, (K, 2), of what is to be added or taken away."""
        outwards = np.array([slope[place[1], place[0]] for slope in self.slopes])
        outwards /= np.hypot(*outwards) + 1e-6
        if name in ("open", "short"):
            return self._bridge(place, outwards if name == "short" else -outwards, name == "short")
        radius = (
            self.trace * self.rng.uniform(0.3, 0.5) * (1.3 if name in ("spur", "copper") else 1)
        )
        angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        radii = radius * self.rng.uniform(0.7, 1.3, (9, 1))
        return place + radii * np.column_stack([np.cos(angles), np.sin(angles)])

    def _bridge(self, start: np.ndarray, way: np.ndarray, over_gap: bool) -> np.ndarray | None:
        """A strip from an edge to the next: across a trace, or across a gap to another net."""
        steps = np.arange(3, (3 if over_gap else 1.6) * self.trace)[:, None]
        x, y = (
            (start + steps * way)
            .round()
            .astype(int)
            .clip(0, np.subtract(self.nets.shape[::-1], 1))
            .T
        )
        arrived = np.flatnonzero((self.nets[y, x] > 0) == over_gap)
        if not len(arrived) or self.nets[y, x][arrived[0]] == self.nets[start[1], start[0]]:
            return None
        ends = np.array([start - 2 * way, start + (steps[arrived[0]] + 2) * way])
        widths = self.rng.uniform(1.5, 3.5, (4, 1)) * [way[1], -way[0]]
        return ends[[0, 1, 1, 0]] + widths * [[1], [1], [-1], [-1]]

    def _apply(self, name: str, outline: np.ndarray) -> bool:
        adds, conductors, gaps = EFFECTS[name]
        outline = outline.round().astype(np.int32)
        near, far = outline.min(0) - MARGIN, outline.max(0) + MARGIN + 1
        crowded = any((near < box[2:4]).all() and (far > box[:2]).all() for box in self.boxes)
        if crowded or (near < 0).any() or (far > self.copper.shape[::-1]).any():
            return False
        before = self.copper[near[1] : far[1], near[0] : far[0]]
        after = cv2.fillPoly(before.copy(), [outline - near], int(adds))
        changed = (before != after).astype(np.uint8)
        # Grown by a pixel as well: a hairline of copper or gap would not survive the scan.
        grown = np.where(cv2.dilate(changed, np.ones((3, 3))), np.uint8(adds), before)
        for result in (after, grown):
            change = _topology(result) - _topology(before)
            if changed.sum() < 14 or change[0] != conductors or gaps not in (None, change[1]):
                return False
        x, y, width, height = cv2.boundingRect(changed)
        x, y = int(near[0] + x), int(near[1] + y)
        self.boxes.append(
            Box(x - MARGIN, y - MARGIN, x + width + MARGIN, y + height + MARGIN, name)
        )
        before[:] = after
        return True


def _topology(copper: np.ndarray) -> np.ndarray:
    """The numbers of conductors and of gaps."""
    conductors = cv2.connectedComponents(copper, connectivity=8)[0]
    return np.array([conductors, cv2.connectedComponents(1 - copper, connectivity=4)[0]])
