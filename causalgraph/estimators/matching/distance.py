"""The distance between two rows, and the calipers and exact columns that rule a match out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, sums_by
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.basis import MOST_DENSE_LEVELS, Basis, features_of, whitener
from causalgraph.parallel import cached_property

MOST_NUMBERS = 250_000_000  # in any one array: 2 GB
_SAME_SCORE = 1e-13


@dataclass(frozen=True, eq=False)
class Space:
    """Rows as points with a Euclidean distance.

    The indicators of a category with many levels would take a dimension each, so a penalty on
    the distance between different levels stands in for them.
    """

    coordinates: Floats  # [point, axis]
    tolerance: float  # distances closer than this differ only by rounding
    level: Ints | None = None
    penalty: Floats | None = None  # by level: what each end adds to the squared distance
    group: Ints | None = None  # of the exact columns: a match stays within it
    calipers: tuple[tuple[Floats, float], ...] = ()  # a column and its caliper, the tightest first
    caliper: float = np.inf  # on the distance itself

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def is_line(self) -> bool:
        """Whether the points of an exact group differ in one coordinate alone."""
        return self.coordinates.shape[1] == 1 and self.level is None and not self.calipers

    @property
    def is_point(self) -> bool:
        """Whether nothing tells any two points apart."""
        parts = [self.coordinates, self.cell, *(values for values, _ in self.calipers)]
        return all(part is None or np.ptp(part) <= self.tolerance for part in parts)

    @cached_property
    def cell(self) -> Ints | None:
        """The group and the level as one number."""
        if self.level is None or self.penalty is None:
            return self.group
        return self.level + len(self.penalty) * (0 if self.group is None else self.group)

    def take(self, points: Ints) -> Space:
        """Some of the points."""
        return replace(
            self,
            coordinates=self.coordinates.take(points, axis=0),
            level=None if self.level is None else self.level[points],
            group=None if self.group is None else self.group[points],
            calipers=tuple((values[points], width) for values, width in self.calipers),
        )

    def distances(self, own: Ints, other: Space, theirs: Ints) -> Floats:
        """From each of `own` to each of `theirs`, pair by pair; infinite if ruled out."""
        gaps = self.coordinates.take(own, axis=0) - other.coordinates.take(theirs, axis=0)
        squares = np.einsum("...i,...i->...", gaps, gaps) + self.added_squares(own, other, theirs)
        distances: Floats = np.sqrt(squares)
        distances[distances > self.caliper + self.tolerance] = np.inf
        return distances

    def added_squares(self, own: Ints, other: Space, theirs: Ints) -> Floats | float:
        """What level penalties, exact groups and column calipers add to the squared distances."""
        extra: Floats | float = 0.0
        if self.level is not None and other.level is not None and self.penalty is not None:
            here, there = self.level[own], other.level[theirs]
            extra = (self.penalty[here] + self.penalty[there]) * (here != there)
        if self.group is not None and other.group is not None:
            extra = np.where(self.group[own] == other.group[theirs], extra, np.inf)
        for (values, width), (others, _) in zip(self.calipers, other.calipers, strict=True):
            extra = np.where(np.abs(values[own] - others[theirs]) <= width, extra, np.inf)
        return extra

    def restricted(
        self, block: Block, exact: Sequence[str], widths: Mapping[str, float], caliper: float
    ) -> Space:
        """The space with the rules on who may be matched."""
        group = None
        for name in [*exact, *(name for name, width in widths.items() if not width)]:
            codes, distinct = pd.factorize(block.columns[name], sort=True)
            joint = codes if group is None else group * len(distinct) + codes
            group = pd.factorize(joint, sort=True)[0]
        # The slack allows a gap that equals the width, whatever the rounding.
        calipers = [
            (values, width * (1 + 1e-12) + 1e-15 * np.abs(values).max())
            for values, width in ((block.columns[name], width) for name, width in widths.items())
            if width
        ]
        calipers.sort(key=lambda each: -each[0].std() / each[1])
        return replace(self, group=group, calipers=tuple(calipers), caliper=caliper)


def score_space(scores: Floats) -> Space:
    """Rows along their propensity scores."""
    return Space(scores[:, None], 10 * _SAME_SCORE)


def logit_space(scores: Floats) -> Space:
    """Rows along the log odds of their scores, in standard deviations of the log odds."""
    odds = log_odds(scores)
    spread = float(odds.std(ddof=1))
    return Space(odds[:, None] / (spread if spread > 1e-9 else 1), 1e-10)


def log_odds(scores: Floats) -> Floats:
    """The logit, kept finite at scores of 0 and 1."""
    scores = scores.clip(1e-12, 1 - 1e-12)
    return np.log(scores / (1 - scores))


def covariate_space(sample: Sample, block: Block, *, whiten: bool) -> Space:
    """Rows by their covariates, for the Mahalanobis distance or else the scaled one."""
    sizes = {name: len(sample.levels.get(name, "1")) for name in sample.informative}
    widest = max(sizes, key=lambda name: sizes[name], default=None)
    wide = widest if widest is not None and sizes[widest] > MOST_DENSE_LEVELS else None
    features = [f for name in sizes if name != wide for f in features_of((name,), sample)]
    if len(block) * len(features) > MOST_NUMBERS:
        raise MethodError(
            f"Distances between {len(block):,} rows on {len(features):,} columns and levels would "
            "not fit in memory. Use Matching(distance='propensity'), or DoublyRobust."
        )
    basis = Basis(tuple((name,) for name in sizes), tuple(features), sample.centres)
    values = (basis.untangled(sample) if whiten else basis).design(block.afresh()).dense
    weight = block.w / block.w.sum()
    values[1:] -= (values[1:] @ weight)[:, None]
    unbiased = len(block) / (len(block) - 1)
    level = penalty = None
    if wide is not None:
        level = block.columns[wide].astype(np.intp)
        share = np.maximum(np.bincount(level, weight), 1e-30)
        penalty = 1 / (unbiased * share * (1 if whiten else np.maximum(1 - share, 1e-30)))
        if whiten:  # what the level does not predict is uncorrelated with its indicators
            before = values[1:] ** 2 @ weight
            values[1:] -= (sums_by(level, values[1:] * weight, 0) / share)[:, level]
            values[1:][values[1:] ** 2 @ weight < 1e-12 * before] = 0
    gram = (values * weight) @ values.T * unbiased
    axes = (whitener(gram) if whiten else _scaler(gram))[1:, 1:]
    axes = axes[:, axes.any(axis=0)] if axes.any() else np.zeros((len(axes), 1))
    # A column far from 0, such as a timestamp, was rounded more coarsely than its spread shows.
    origin = [
        0 if name in sample.levels else abs(sample.centres[name]) for ((name, _),) in features
    ]
    tolerance = 1e-10 + 1e-15 * float((origin @ np.abs(axes)).max())
    return Space(values[1:].T @ axes, tolerance, level, penalty)


def _scaler(gram: Floats) -> Floats:
    """Divides by the standard deviations. Columns that say the same count as one between them."""
    spread = gram - np.outer(gram[0], gram[0]) / gram[0, 0]
    variance = np.diag(spread)
    varies = variance > 1e-13 * np.diag(gram)
    twins = (spread**2 >= (1 - 1e-10) * np.outer(variance, variance)) @ varies.astype(float)
    return np.diag(varies / np.sqrt(np.where(varies, variance * twins, 1)))


@dataclass(frozen=True, eq=False)
class Pool:
    """Some rows, with those that coincide gathered into one point, so that ties cost nothing."""

    space: Space  # of the points: in order of cell, then along the line or the first caliper column
    rows: Ints  # in order of their points
    point: Ints  # of each of `rows`
    counts: Ints  # each point's rows

    @staticmethod
    def of(space: Space, rows: Ints) -> Pool:
        """The pool of these rows of a space."""
        own = space.take(rows)
        width = own.coordinates.shape[1]
        # Any slanted direction brings equal points side by side.
        order = np.argsort(own.coordinates.dot(np.sqrt(np.arange(width) + np.pi)))
        keys: list[Array] = [values for values, _ in reversed(own.calipers)]
        keys += [] if own.cell is None else [own.cell]
        if keys:
            order = order[np.lexsort([key[order] for key in keys])]
        steps = np.diff(own.coordinates.take(order, axis=0), axis=0)
        is_new = np.ones(len(rows), bool)
        is_new[1:] = np.einsum("ij,ij->i", steps, steps) > _SAME_SCORE**2
        for key in keys:
            is_new[1:] |= np.diff(key[order]) != 0
        starts = np.flatnonzero(is_new)
        counts = np.diff(starts, append=len(rows))
        return Pool(own.take(order[starts]), rows[order], np.cumsum(is_new) - 1, counts)

    def total(self, values: Floats) -> Floats:
        """For each point, the sum over its rows of values that are given for the whole sample."""
        return np.bincount(self.point, values[self.rows], len(self.counts))  # type: ignore[return-value]

    def ranked(self, ranks: Ints) -> Pool:
        """The pool with each point's rows in order of rank."""
        return replace(self, rows=self.rows[np.argsort(self.point * len(ranks) + ranks[self.rows])])


def sort_keys(cell: Ints | None, values: Floats) -> Array:
    """Keys that sort by cell and then by value, as complex numbers do."""
    return values if cell is None else cell + 1j * values


def spans(cells: Ints | None, wanted: Ints | None, size: int, count: int) -> tuple[Ints, Ints]:
    """Where each of `count` wanted cells starts and ends among `size` sorted ones."""
    if cells is None or wanted is None:
        return np.broadcast_to(0, count), np.broadcast_to(size, count)
    return cells.searchsorted(wanted, "left"), cells.searchsorted(wanted, "right")
