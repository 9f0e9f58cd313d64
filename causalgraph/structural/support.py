"""The support of a number column, and a conditional distribution that stays inside it.

Additive noise suits a number that is far from its bounds. Near them, as for counts, costs, shares
and scores, the whole shape of the distribution changes with its mean. `QuantileTable` lets it: it
is a distributional index model (Henzi, Kleger and Ziegel 2023), with the fitted mean as the index.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from causalgraph.data.block import Floats, Ints, Mask

_LEAST_ROWS_PER_BIN = 20
_LEAST_PILE = 5
_TRIES = 50


@dataclass(frozen=True)
class Support:
    """The bounds of a column, and whether it holds whole numbers only."""

    low: float
    high: float
    is_whole: bool

    @classmethod
    def of(cls, values: Floats) -> Support:
        """A bound is an extreme that many rows share; or else 0, 1 or 100 if no row passes it."""
        least, most = float(values.min()), float(values.max())
        pile = max(_LEAST_PILE, len(values) / 100)
        natural = (0, 1, 100) if least >= 0 else (0,)
        low = 0 if least >= 0 else -np.inf
        high = min((bound for bound in natural if most <= bound), default=np.inf)
        return cls(
            least if (values == least).sum() >= pile else low,
            most if (values == most).sum() >= pile else high,
            bool((values == values.round()).all()),
        )

    def including(self, values: Floats) -> Support:
        """The support, widened to hold rows that it was not found from."""
        is_whole = self.is_whole and bool((values == values.round()).all())
        return Support(min(self.low, values.min()), max(self.high, values.max()), is_whole)

    def project(self, values: Floats, rng: Generator) -> Floats:
        """The values within the support. Rounding is random, so that it keeps their mean."""
        if self.is_whole:
            values = np.floor(values + rng.random(len(values)))
        return values.clip(self.low, self.high)


@dataclass(frozen=True, eq=False)
class QuantileTable:
    """The quantiles of a column within bins of its fitted mean, with the bins in order of mean."""

    quantiles: Floats  # bins by ranks
    means: Floats
    support: Support

    @classmethod
    def of(cls, values: Floats, fitted: Floats, support: Support) -> QuantileTable:
        count = max(1, int(min(len(values) ** 0.5, len(values) / _LEAST_ROWS_PER_BIN)))
        # Rows with equal fitted means share a bin, so that their order does not matter.
        fitted = (fitted / values.std()).round(6)
        bins = np.searchsorted(np.quantile(fitted, np.arange(1, count) / count), fitted)
        order = np.lexsort([values, bins])
        groups = np.split(values[order], np.flatnonzero(np.diff(bins[order])) + 1)
        size = max(map(len, groups))
        ranks = (np.arange(size) + 0.5) / size
        rows = [group[(ranks * len(group)).astype(int)] for group in groups]
        rows += [np.full(size, end) for end in (support.low, support.high) if np.isfinite(end)]
        means, chosen = np.unique(np.mean(rows, axis=1), return_index=True)
        return cls(np.array(rows)[chosen], means, support)

    @property
    def size(self) -> int:
        """The number of ranks, each of which is equally likely."""
        return int(self.quantiles.shape[1])

    def at(self, mean: Floats, rank: Ints) -> Floats:
        """The quantile at a rank, interpolated between the bins on either side of each mean."""
        mean = mean.clip(self.support.low, self.support.high)
        place = np.interp(mean, self.means, np.arange(len(self.means)))
        below, above = (self.quantiles[f(place).astype(int), rank] for f in (np.floor, np.ceil))
        values: Floats = below + (above - below) * (place % 1)
        # Past the last bin on a side with no bound, stretch that bin away from the other bound.
        reached = mean.clip(self.means[0], self.means[-1])
        if (is_past := mean != reached).any():
            bound = self.support.low if np.isfinite(self.support.low) else self.support.high
            stretch = (mean[is_past] - bound) / (reached[is_past] - bound)
            values[is_past] = bound + (values[is_past] - bound) * stretch
        return values

    def counterfactual(self, values: Floats, old: Floats, new: Floats, rng: Generator) -> Floats:
        """The values had their means been `new`, with a rank drawn from those that give them."""
        reach = (
            1 - 1e-9 if self.support.is_whole else 0
        )  # from which random rounding can give a value
        first = self._count(old, lambda quantile: quantile < values - reach)
        last = self._count(old, lambda quantile: quantile <= values + reach)
        rank, offset, rows = first.copy(), np.zeros(len(values)), np.arange(len(values))
        for _ in range(_TRIES if self.support.is_whole else 1):
            rank[rows] = first[rows] + rng.random(len(rows)) * (last - first)[rows]
            rank[rows], offset[rows] = rank[rows].clip(max=self.size - 1), rng.random(len(rows))
            rows = rows[np.floor(self.at(old[rows], rank[rows]) + offset[rows]) != values[rows]]
        before, after = self.at(old, rank), self.at(new, rank)
        if self.support.is_whole:
            before, after = np.floor(before + offset), np.floor(after + offset)
        return values + (after - before)

    def _count(self, mean: Floats, holds: Callable[[Floats], Mask]) -> Ints:
        """By bisection, for how many of each row's lowest ranks a condition holds."""
        count = np.zeros(len(mean), int)
        for step in 2 ** np.arange(self.size.bit_length())[::-1]:
            quantile = self.at(mean, np.minimum(count + step, self.size) - 1)
            count += step * ((count + step <= self.size) & holds(quantile))
        return count
