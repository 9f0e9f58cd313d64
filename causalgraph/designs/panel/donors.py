"""Fitting a synthetic twin for each cohort, and for donors that stand in for it as placebos."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import comb

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.display.progress import progress
from causalgraph.inference.intervals import Interval, wald

MOST_PLACEBOS = 200
_ROUNDING = 1e-6  # of the outcome's spread: how closely the weights are solved for

# From the donors' paths, the treated units' paths and the start: the weights, and the twin's path.
Twin = Callable[[Floats, Floats, int], tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False)
class Fit:
    """The cohorts' averages by period since treatment, and over their treated periods."""

    value: float
    misfit: float  # the root mean squared gap before treatment
    weights: Floats
    actual: Floats
    synthetic: Floats
    units: Floats


@dataclass(frozen=True, eq=False)
class Pool:
    """Treated units and donors, as period-by-unit outcomes, and the way to fit a twin."""

    treated: Floats
    start: Ints  # of each treated unit, ascending
    end: Ints  # the period after each treated unit's last; the same within a cohort
    donors: Floats
    twin: Twin

    @property
    def lags(self) -> Ints:
        """The periods since treatment that some cohort has."""
        return np.arange(-self.start.max(), (self.end - self.start).max())

    @cached_property
    def rounding(self) -> float:
        """The size of gap that says nothing."""
        spread = np.median(np.abs(self.donors - np.median(self.donors)))
        return float(_ROUNDING * spread + 1e-14 * np.abs(self.donors).max())

    def fit(self) -> Fit:
        """Fit each cohort's mean, and weight the cohorts by their treated unit-periods."""
        lags = self.lags
        sums, weights = np.zeros((4, len(lags))), np.zeros(self.donors.shape[1])
        cohorts = np.unique(self.start, return_index=True, return_counts=True)
        for start, first, count in zip(*cohorts, strict=True):
            end = self.end[first]
            own = self.treated[:end, first : first + count]
            mix, path = self.twin(self.donors[:end], own, start)
            actual, at = own.mean(axis=1), -start - lags[0]
            sums[:, at : at + end] += count * np.array(
                [np.ones(end), actual, path, (actual - path) ** 2]
            )
            weights += count * (end - start) * mix
        units, actual, path, squares = sums
        after = lags >= 0
        value = float((actual - path) @ after / (units @ after))
        misfit = float(np.sqrt(squares @ ~after / (units @ ~after)))
        return Fit(value, misfit, weights / weights.sum(), actual / units, path / units, units)

    def placebos(self, seed: int) -> list[Fit]:
        """The fits when donors take the treated units' places, and those are left out."""
        fits = []
        for chosen in progress(list(self._stand_ins(seed)), "Placebos"):
            rest = np.delete(self.donors, chosen, axis=1)
            fits.append(replace(self, treated=self.donors[:, chosen], donors=rest).fit())
        return fits

    def _stand_ins(self, seed: int) -> Iterator[list[int]]:
        count, donors = len(self.start), self.donors.shape[1]
        if self.start[0] == self.start[-1] and comb(donors, count) <= MOST_PLACEBOS:
            yield from map(list, combinations(range(donors), count))
            return
        rng, drawn = np.random.default_rng(seed), 0
        while drawn < MOST_PLACEBOS:  # in rounds, so that every donor is drawn about as often
            order = rng.permutation(donors)[: donors - donors % count].reshape(-1, count)
            yield from order[: MOST_PLACEBOS - drawn].tolist()
            drawn += len(order)

    def infer(self, value: float, placebos: Floats, level: float) -> Interval:
        """The interval in which one more placebo would fall, moved to the estimate."""
        se = float(placebos.std(ddof=1))
        count = min(len(placebos), self.donors.shape[1])
        wide = max(np.sqrt(se**2 + placebos.mean() ** 2), self.rounding)
        return replace(wald(value, wide, level, count - 1), se=se, kind="placebo")
