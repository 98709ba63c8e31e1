"""Anchor sizes for the anchor-based head."""

import numpy as np

Anchors = tuple[tuple[float, float], ...]

STANDARD: Anchors = (
    *((10, 13), (16, 30), (33, 23)),
    *((30, 61), (62, 45), (59, 119)),
    *((116, 90), (156, 198), (373, 326)),
)
MATCH_RATIO = 4  # a box matches an anchor whose sides are both within this factor of its own


def _closeness(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """For each (width, height), how near its best anchor is: 1 is equal, 1/4 is no match."""
    ratios = sizes[:, None] / anchors
    return np.minimum(ratios, 1 / ratios).min(2).max(1)


def fit_anchors(sizes: np.ndarray, seed: int = 0) -> Anchors:
    """Nine anchors for boxes of (K, 2) sizes: k-means, then mutation."""
    rng = np.random.default_rng(seed)
    sizes = rng.permutation(sizes.clip(min=2))[:4000]
    points = np.log(sizes)
    by_area = points[np.argsort(points.sum(1))]
    centres = by_area[((np.arange(len(STANDARD)) + 0.5) / len(STANDARD) * len(points)).astype(int)]
    for _ in range(30):
        nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
        for index in np.unique(nearest):
            centres[index] = points[nearest == index].mean(0)

    def fitness(anchors: np.ndarray) -> float:
        closeness = _closeness(sizes, anchors)
        return float((closeness * (closeness > 1 / MATCH_RATIO)).mean())

    best = np.exp(centres)
    best_fitness = fitness(best)
    for _ in range(300):
        mutant = best * np.exp(rng.normal(0, 0.05 * rng.random(), best.shape))
        if (mutant_fitness := fitness(mutant)) > best_fitness:
            best, best_fitness = mutant, mutant_fitness
    return tuple((w, h) for w, h in best[np.argsort(best.prod(1))].round(1).tolist())


def matched_share(sizes: np.ndarray, anchors: Anchors) -> float:
    return float((_closeness(sizes, np.array(anchors)) > 1 / MATCH_RATIO).mean())
