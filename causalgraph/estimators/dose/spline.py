"""The doses that were observed, and a regression spline in them that follows corners and heaps.

The spline is undersmoothed: its knots grow in number with the sample, so that its bias stays below
its standard error. A smooth spline would still round off a corner or a jump, so those get terms of
their own, placed by forward selection as free knots are (Friedman 1991).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Roles
from causalgraph.data.sample import Sample
from causalgraph.data.sums import sums_by
from causalgraph.models.basis import Basis, Learned
from causalgraph.models.design import Design

_GRID_SIZE, _MOST_KNOTS, _MOST_BREAKS, _MOST_BINS = 21, 30, 6, 500
_LEAST_NEAR, _LEAST_SHARED = 5, 10  # draws near a dose, and at one that gets its own mean
_HEAP_DENSITY = 3  # for each standard deviation; a normal density peaks at 0.4
_LUMPY_SHARE = 0.1
_SKEWED = 3  # how much wider the gap between the knots is at one end than at the other


class Doses:
    """The doses of a sample's pilot. A cluster whose rows share one dose counts as one draw."""

    def __init__(self, sample: Sample) -> None:
        pilot = sample.pilot
        doses = every = pilot.gather(lambda block: block.t[block.r > 0])
        self.draws = sample.n * len(every) / pilot.n  # in the whole sample
        if sample.treatment in sample.by_cluster:
            clusters = pilot.gather(lambda block: block.cluster[block.r > 0])
            doses = every[np.unique(clusters, return_index=True)[1]]
            self.draws = len(doses)
        self.sorted, self.rows_per_draw = np.sort(doses), len(every) / len(doses)
        self.distinct, self.counts = np.unique(doses, return_counts=True)
        self.spread = float(doses.std())
        gaps = np.diff(self.distinct, prepend=-np.inf, append=np.inf)
        self.least_gap = float(gaps.min())
        # A heap is a value that far more rows share than its distance from the next one suggests:
        # a list price, or no dose at all. The values of a count are not heaps.
        shares = self.counts / len(doses)
        is_dense = shares * self.spread > _HEAP_DENSITY * np.minimum(gaps[:-1], gaps[1:])
        is_heap = is_dense & (shares >= 0.01) & (self.counts >= _LEAST_SHARED)
        self.heaps, self.heaped_share = self.distinct[is_heap], float(shares[is_heap].sum())
        self.unheaped = self.sorted[~np.isin(self.sorted, self.heaps)]

    @property
    def is_lumpy(self) -> bool:
        """Whether so many rows lie on heaps that no derivative at their doses can be measured."""
        return self.heaped_share > _LUMPY_SHARE

    def holds(self, dose: float) -> bool:
        """Whether the dose is a heap, or else has several rows near it and lies in no wide gap."""
        if dose in self.heaps:
            return True
        doses, gap = self.unheaped, self.least_gap * 1.001 * (self.least_gap <= self.spread)
        reach = max(self.spread * max(0.5, 60 / len(self.sorted)), gap)
        if np.count_nonzero(abs(doses - dose) <= reach / 2) < _LEAST_NEAR:
            return False
        # Where doses fill a range, the smallest and the largest fall just short of its ends.
        inner = min(20, len(self.sorted) - 1)
        low, high = self.sorted[[0, -1]]
        slack = np.minimum([self.sorted[inner] - low, high - self.sorted[-1 - inner]], reach / 8)
        below = doses[doses <= dose].max(initial=doses[0])
        above = doses[doses >= dose].min(initial=doses[-1])
        return bool(low - slack[0] <= dose <= high + slack[1] and above - below <= reach)

    def grid(self) -> Floats:
        """All doses if they are few, the heaps if most rows lie on them, or else an even grid."""
        grid = self.distinct
        if len(grid) > _GRID_SIZE:
            even = np.unique(np.linspace(*np.quantile(self.sorted, [0.05, 0.95]), _GRID_SIZE))
            grid = self.heaps if len(self.heaps) > 2 and self.heaped_share > 0.5 else even
        return np.array([dose for dose in grid if self.holds(dose)])


@dataclass(frozen=True, eq=False)
class DoseSpline:
    """A restricted cubic spline, with a hinge at each corner and indicators of jumps and heaps."""

    basis: Basis  # of the cubic spline alone
    name: str
    breaks: Floats  # [break, (dose, 0 for a corner or 1 for a jump)]
    heaps: Floats

    @staticmethod
    def of(sample: Sample, doses: Doses, partial: ByRow, *, with_jumps: bool) -> DoseSpline:
        """The spline for an outcome of which `partial` is what the covariates leave."""
        size = doses.draws * (1 - doses.heaped_share)
        if sample.is_binary:
            risk = sample.pilot.gather(lambda block: block.y[block.r > 0]).mean()
            size *= min(2 * min(risk, 1 - risk) * doses.rows_per_draw, 1)
        most = min(_MOST_KNOTS, size / 15 * min(doses.rows_per_draw, 2))
        knots, counts = np.unique(doses.unheaped, return_counts=True)
        breaks = np.empty((0, 2))
        if len(knots) > _MOST_KNOTS or (counts < 2 * _LEAST_SHARED).any():  # else one for each dose
            breaks = _breaks(sample, doses, partial, with_jumps, min(_MOST_BREAKS, most / 3))
            count = round(min(1.6 * size**0.2 * (1 + len(breaks) / 4), most))
            knots = knots if len(knots) <= count else _knots(doses.unheaped, count, size)
        name = sample.treatment
        basis = replace(Basis.of([(name,)], sample), knots={name: knots} if len(knots) > 2 else {})
        return DoseSpline(basis, name, breaks, doses.heaps)

    def added_to(self, basis: Basis) -> Basis:
        """An outcome model's basis, with this spline in the place of any that it had."""
        knots = {name: each for name, each in basis.knots.items() if name != self.name}
        names = [f"{'step' if k else 'hinge'}({self.name} > {at:g})" for at, k in self.breaks]
        names += [f"{self.name}[= {at:g}]" for at in self.heaps]
        learned = (*basis.learned, Learned(tuple(names), self._local))
        return replace(basis, knots={**knots, **self.basis.knots}, learned=learned)

    def design(self, block: Block) -> Design:
        """The design matrix of a block."""
        return self._whole.design(block)

    def at(self, doses: Floats) -> Floats:
        """The features at some doses, one dose to a row."""
        return self.design(Block.of({self.name: doses}, len(doses), Roles(self.name))).dense.T

    @cached_property
    def _whole(self) -> Basis:
        return self.added_to(self.basis)

    def _local(self, block: Block) -> Floats:
        doses = block.columns[self.name]
        return np.vstack([_break_terms(self.breaks, doses), doses == self.heaps[:, None]])


def _knots(ordered: Floats, count: int, size: float) -> Floats:
    """Quantiles at evenly spaced normal scores, which reach further out in a larger sample."""
    from scipy.special import ndtr, ndtri

    end = ndtri(np.clip(0.7 / np.sqrt(max(size, 1)), 0.002, 0.05))
    knots = np.unique(np.quantile(ordered, ndtr(np.linspace(end, -end, count))))
    # A spline is straight beyond its last knot, but at the crowded end of a skewed dose, curves
    # such as the logarithm bend most.
    gaps = np.diff(knots)
    if len(gaps) > 1 and max(gaps[0], gaps[-1]) > _SKEWED * min(gaps[0], gaps[-1]):
        return np.union1d(knots, ordered[0 if gaps[0] < gaps[-1] else -1])
    return knots


def _break_terms(breaks: Floats, doses: Floats) -> Floats:
    above = doses - breaks[:, :1]
    return np.where(breaks[:, 1:], above > 0, np.maximum(above, 0))


def _breaks(sample: Sample, doses: Doses, partial: ByRow, with_jumps: bool, most: float) -> Floats:
    """The corners and jumps that improve on a parabola by more than the best would by chance.

    The search runs on the means of narrow bins. After each new break, the others are placed anew.
    """
    distinct, counts = np.unique(doses.unheaped, return_counts=True)
    rank = (np.cumsum(counts) - counts / 2) / counts.sum()
    last = np.flatnonzero(np.diff(np.floor(rank * min(2 * round(doses.draws**0.5), _MOST_BINS))))
    edges, heaps = (distinct[last] + distinct[last + 1]) / 2, doses.heaps
    beyond = np.minimum(np.cumsum(counts)[last], counts.sum() - np.cumsum(counts)[last])
    inner = edges[beyond >= max(_LEAST_SHARED, 0.02 * counts.sum())]
    if len(inner) < 3:
        return np.empty((0, 2))

    def part(block: Block) -> Floats:
        weight, y = block.w * block.r * ~np.isin(block.t, heaps), partial(block)
        values = np.array([weight, weight * block.t, weight * y, (weight * y) ** 2, weight**2 * y])
        return sums_by(edges.searchsorted(block.t), np.vstack([values, weight**2]), len(edges) + 1)

    weight, t, y, y2, y1, y0 = sample.sum(part)
    t, y, root = t / weight, y / weight, np.sqrt(weight)
    within = max((y2 - 2 * y * y1 + y * y * y0).sum(), 1e-12 * y2.sum())
    offered = np.array([(at, kind) for kind in range(1 + with_jumps) for at in inner])
    terms = _break_terms(offered, t) * root
    parabola = np.vander((t - t.mean()) / t.std(), 3).T * root

    def best(beside: list[int]) -> tuple[int, float]:
        axes = np.linalg.qr(np.vstack([parabola, terms[beside]]).T)[0]
        new, left = terms - terms @ axes @ axes.T, y * root - y * root @ axes @ axes.T
        gains = (new @ left) ** 2 / (np.vecdot(new, new) + 1e-9 * np.vecdot(terms, terms))
        at = int(gains.argmax())
        rest = left @ left - gains[at]
        noise = (doses.rows_per_draw * within / weight.sum(), rest / max(len(t) - len(axes.T), 1))
        return at, gains[at] / (noise[0] + noise[1] * (doses.rows_per_draw > 1) + 1e-300)

    chosen: list[int] = []
    # Twice the log of the number of candidates is what the best gains by chance (Foster and
    # George 1994).
    while len(chosen) < int(most) and (found := best(chosen))[1] > 2 * np.log(len(offered)):
        chosen.append(found[0])
        for _ in range(len(chosen) * (len(chosen) > 1)):
            chosen = [*chosen[1:], best(chosen[1:])[0]]
    return offered[chosen]
