"""Means over seeds, and differences from the baseline paired by seed."""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Summary(NamedTuple):
    mean: float
    spread: float | None  # the sample standard deviation; None with one seed
    difference: float
    margin: float | None  # half of the difference's 95% interval, by Student's t

    @property
    def is_real(self) -> bool:
        return self.margin is not None and abs(self.difference) > self.margin


def summarise(values: list[float], baseline: list[float]) -> Summary:
    differences = np.subtract(values, baseline)
    mean, difference = float(np.mean(values)), float(differences.mean())
    if len(values) < 2:
        return Summary(mean, None, difference, None)
    margin = stats.t.ppf(0.975, len(values) - 1) * differences.std(ddof=1) / len(values) ** 0.5
    return Summary(mean, float(np.std(values, ddof=1)), difference, float(margin))
