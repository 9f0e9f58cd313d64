"""A donor pool: the synthetic control of each cohort, its placebos, and their rank test."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from math import comb

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.display.progress import progress
from causalgraph.parallel import cached_property

MOST_PLACEBOS = 200
_ROUNDING = 1e-6  # of the outcome's spread: how closely the weights are solved for

# From the donors' paths, the treated units' paths and the start: the weights and synthetic path.
Synthesis = Callable[[Floats, Floats, int], tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False)
class Gaps:
    """The gaps between units and their synthetic controls: for the treated, then each placebo."""

    by_lag: Floats  # by unit and period since treatment
    value: Floats  # the mean gap after treatment
    pre_rmspe: Floats  # the root mean squared prediction error, which is that of the gap
    post_rmspe: Floats


@dataclass(frozen=True, eq=False)
class Pool:
    """Treated units and donors, as period-by-unit outcomes, and the way to weight the donors."""

    treated: Floats
    start: Ints  # of each treated unit, ascending
    end: Ints  # the period after each treated unit's last; the same within a cohort
    donors: Floats
    synthesis: Synthesis

    @cached_property
    def lags(self) -> Ints:
        """The periods since treatment that some cohort has."""
        return np.arange(-self.start.max(), (self.end - self.start).max())

    @cached_property
    def units(self) -> Ints:
        """How many treated units are seen at each of the lags."""
        lags = self.lags[:, None]
        return ((lags >= -self.start) & (lags < self.end - self.start)).sum(axis=1)  # type: ignore[no-any-return]

    @cached_property
    def rounding(self) -> float:
        """The size of gap that counts as none."""
        spread = np.median(np.abs(self.donors - np.median(self.donors)))
        return float(_ROUNDING * spread + 1e-14 * np.abs(self.donors).max())

    @cached_property
    def _cohorts(self) -> list[tuple[int, int, int]]:
        found = np.unique(self.start, return_index=True, return_counts=True)
        return list(zip(*(each.tolist() for each in found), strict=True))

    def fit(self, treated: Floats, donors: Floats) -> tuple[Floats, Floats]:
        """The donors' weights, and by lag the mean outcome, gap and squared gap.

        Each cohort's mean gets its own weights, and counts by its treated unit-periods.
        """
        sums, weights = np.zeros((3, len(self.lags))), np.zeros(donors.shape[1])
        for start, first, count in self._cohorts:
            end, at = self.end[first], -start - self.lags[0]
            own = treated[:end, first : first + count]
            mix, path = self.synthesis(donors[:end], own, start)
            actual = own.sum(axis=1) / count
            sums[:, at : at + end] += count * np.array(
                [actual, actual - path, (actual - path) ** 2]
            )
            weights += count * (end - start) * mix
        return weights / weights.sum(), sums / self.units

    def gaps(self, stand_ins: list[list[int]]) -> Gaps:
        """The gaps of the treated, and of some sets of donors that take their place."""
        fits = [self.fit(self.treated, self.donors)[1]]
        for chosen in progress(stand_ins, "Placebos"):
            fits.append(self.fit(self.donors[:, chosen], np.delete(self.donors, chosen, axis=1))[1])
        _, gaps, squares = np.stack(fits, axis=1)
        post, pre = (self.units * side for side in (self.lags >= 0, self.lags < 0))
        pre_rmspe, post_rmspe = (np.sqrt(squares @ side / side.sum()) for side in (pre, post))
        return Gaps(gaps, gaps @ post / post.sum(), pre_rmspe, post_rmspe)

    def without(self, donor: int) -> Pool:
        """The pool less one donor."""
        return replace(self, donors=np.delete(self.donors, donor, axis=1))

    def stand_ins(self, seed: int) -> Iterator[list[int]]:
        """The sets of donors that serve as placebos: all there are, or a seeded draw."""
        count, donors = len(self.start), self.donors.shape[1]
        if self.start[0] == self.start[-1] and comb(donors, count) <= MOST_PLACEBOS:
            yield from map(list, combinations(range(donors), count))
            return
        rng, drawn = np.random.default_rng(seed), 0
        while drawn < MOST_PLACEBOS:  # in rounds, so that every donor is drawn about as often
            order = rng.permutation(donors)[: donors - donors % count].reshape(-1, count)
            yield from order[: MOST_PLACEBOS - drawn].tolist()
            drawn += len(order)


class RankTest:
    """The permutation test of Abadie, Diamond and Hainmueller (2010), and its inversion.

    Each statistic is divided by its own unit's RMSPE before treatment, so that a noisy unit is
    ranked fairly among quiet ones.
    """

    def __init__(self, gaps: Gaps, rounding: float, level: float) -> None:
        self.gaps, pre = gaps, gaps.pre_rmspe
        # A placebo with no gap at all, as a constant donor among others has, shows no noise.
        self.is_ranked = np.maximum(pre, gaps.post_rmspe)[1:] > rounding
        self.placebos = int(self.is_ranked.sum())
        self.last_rejecting = int((1 - level) * (self.placebos + 1) + 1e-9)  # rank; 0 if none
        # An exact fit has no ratio, so the median of the other fits stands in for its RMSPE.
        is_exact = pre <= rounding
        median = 1.0 if is_exact.all() else np.median(pre[~is_exact])
        self._rmspe = np.where(is_exact, median, pre)
        self.ratios = gaps.post_rmspe / self._rmspe
        # The weights overfit a quiet unit most, so intervals take no RMSPE below the median.
        self._noise = np.maximum(pre, median)

    def of_gaps(self, gaps: Floats) -> tuple[Ints, Floats]:
        """For each column of gaps, the treated's rank and the half-width of its interval."""
        return self._ranked(gaps, self._noise)

    def overall(self) -> tuple[int, tuple[float, float]]:
        """The rank of the post/pre RMSPE ratio, and the interval of the mean gap.

        The interval inverts the rank test of the mean gap, so it holds however the effect varies
        over time. Where the two tests differ about 0, the ratio's decides: the end at issue is the
        least multiple of the observed gaps that it accepts as the effects.
        """
        value, post = float(self.gaps.value[0]), self.gaps.post_rmspe
        (rank,), (accepted,) = self._ranked(post[:, None], self._rmspe)
        _, (reach,) = self.of_gaps(self.gaps.value[:, None])
        near, far = abs(value) - reach, abs(value) + reach
        if (near > 0) != (rejects := rank <= self.last_rejecting):
            near = abs(value) * (1 - accepted / post[0])
            near = near if rejects else min(near, 0)
        low, high = (near, far) if value >= 0 else (-far, -near)
        return int(rank), (float(low), float(high))

    def _ranked(self, statistics: Floats, scale: Floats) -> tuple[Ints, Floats]:
        """By column, the treated's rank, with ties against it, and the largest accepted size."""
        sizes = np.abs(statistics) / scale[:, None]
        others = np.sort(sizes[1:][self.is_ranked], axis=0)
        rank = 1 + (others >= sizes[0] * (1 - 1e-9)).sum(axis=0)
        if not self.last_rejecting:
            return rank, np.full(len(rank), np.inf)
        return rank, others[-self.last_rejecting] * scale[0]
