"""95 % bootstrap intervals that resample whole patients, since one patient's tiles are alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from vstain.colour import Floats

Interval = list[float] | None
RESAMPLES = 2000
_FEWEST_FOR_PERCENTILES = 6
"""With fewer patients, even the whole range of the resamples is too narrow."""


class Bootstrap:
    """Resamples `groups`, which gives each image's patient. Every call sees the same draws."""

    def __init__(self, groups: Sequence[str], seed: int = 0) -> None:
        self.members = np.unique(groups, return_inverse=True)[1]
        self.count, self.seed = int(self.members.max()) + 1, seed

    def _draws(self, resamples: int) -> Iterator[NDArray[np.intp]]:
        """How often each patient is drawn."""
        generator = np.random.default_rng(self.seed)
        for _ in range(resamples):
            yield np.bincount(generator.integers(self.count, size=self.count), minlength=self.count)

    def means(self, values: Floats) -> Floats:
        """(N, K) values to the (RESAMPLES, K) means of their columns."""
        sums = np.zeros((self.count, values.shape[1] + 1))
        np.add.at(sums, self.members, np.column_stack([values, np.ones(len(values))]))
        totals = np.array([times @ sums for times in self._draws(RESAMPLES)])
        return totals[:, :-1] / totals[:, -1:]

    def statistics(self, statistic: Callable[[NDArray[Any]], float], resamples: int) -> Floats:
        """`statistic` of the indexes of each resample's images."""
        images = np.arange(len(self.members))
        return np.array([statistic(images.repeat(t[self.members])) for t in self._draws(resamples)])


def _reach(patients: int) -> float:
    """Standard errors on either side. With few patients, the usual 1.96 is too few."""
    return float(stdtrit(patients - 1, 0.975) * (patients / (patients - 1)) ** 0.5)


def percentile_interval(draws: Floats, patients: int) -> Interval:
    """Hesterberg's expanded percentile interval."""
    defined = draws[np.isfinite(draws)]
    if patients < _FEWEST_FOR_PERCENTILES or len(defined) < len(draws) / 2:
        return None
    tail = ndtr(-_reach(patients))
    return np.quantile(defined, [tail, 1 - tail]).tolist()


def centred_interval(estimate: float, draws: Floats, patients: int) -> Interval:
    """The estimate ± t standard errors: only the draws' spread is used."""
    defined = draws[np.isfinite(draws)]
    if patients < 2 or len(defined) < len(draws) / 2:
        return None
    reach = _reach(patients) * float(defined.std(ddof=1))
    return [estimate - reach, estimate + reach]


def welch_interval(estimate: float, parts: Sequence[tuple[float, int]]) -> Interval:
    """From independent (variance, degrees of freedom) parts, pooled by Satterthwaite's rule."""
    variance = sum(part for part, _ in parts)
    if not variance:
        return [estimate, estimate]
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    reach = float(stdtrit(freedom, 0.975) * variance**0.5)
    return [estimate - reach, estimate + reach]
