"""The doses that were observed, and a regression spline in them.

The spline is undersmoothed: it has more knots than would predict best, and more in a larger
sample, so that its bias stays below its standard error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, Floats, Roles
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError
from causalgraph.models.basis import Basis, Design, Learned, rank, whitener
from causalgraph.models.fitted import Fitted
from causalgraph.parallel import cached_property

_LEAST_ROWS, _GRID_SIZE, _MOST_KNOTS = 10, 21, 30
_KNOT_COST = 3  # of chi-squared: between AIC and BIC
_LEAST_NEAR, _LEAST_SHARED = 5, 10  # draws near a dose, and at one that gets its own mean
_HEAP_DENSITY = 3  # for each standard deviation, where a normal density peaks at 0.4
_HEAP_RATIO = 3  # to the rows at either neighbouring value
_LUMPY_SHARE = 0.1
_SKEWED = 3  # how much wider the gap between the knots is at one end than at the other


class Doses:
    """The doses of a sample's pilot. A cluster whose rows share one dose counts as one draw."""

    def __init__(self, sample: Sample) -> None:
        pilot = sample.pilot
        doses = every = pilot.gather(lambda block: block.t[block.r > 0])
        if len(every) < _LEAST_ROWS or not np.ptp(doses):
            raise DataError(
                f"A dose such as {sample.treatment!r} needs {_LEAST_ROWS} usable rows that differ "
                f"in it, and there are {len(every):,} with {len(set(doses))} values. Add rows; or, "
                "if its numbers are codes, list it in categorical=."
            )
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
        # A heap is a value that far more rows share than the values near it suggest: a list price,
        # or no dose at all. The values of a count are not heaps.
        shares, gaps = self.counts / len(doses), np.minimum(gaps[:-1], gaps[1:]) / self.spread
        beside = np.maximum(np.append(0, shares[:-1]), np.append(shares[1:], 0))
        is_dense = (shares > _HEAP_DENSITY * gaps) | (shares > _HEAP_RATIO * beside) & (gaps < 0.5)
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
            low, high = np.quantile(self.sorted, [0.05, 0.95])
            even = np.unique(np.linspace(low, high, _GRID_SIZE))
            grid = self.heaps if len(self.heaps) > 2 and self.heaped_share > 0.5 else even
        return np.array([dose for dose in grid if self.holds(dose)])


@dataclass(frozen=True, eq=False)
class DoseSpline:
    """A restricted cubic spline in the dose, and an indicator of each heap."""

    basis: Basis  # of the cubic spline alone
    name: str
    heaps: Floats
    is_bent: bool = False  # whether the data show the curve not to be straight

    @staticmethod
    def of(sample: Sample, doses: Doses, outcome: Fitted) -> DoseSpline:
        """The usual spline, or a finer one if that clearly fits the outcome better."""
        name, pilot, repeats = sample.treatment, sample.pilot, doses.rows_per_draw
        size, middle = doses.draws * (1 - doses.heaped_share), np.median(doses.sorted)
        if sample.is_binary:
            risk = pilot.gather(lambda block: block.y[block.r > 0]).mean()
            size *= min(2 * min(risk, 1 - risk) * repeats, 1)
        most = min(_MOST_KNOTS, size / 15 * min(repeats, 2))
        counts = np.minimum(1.6 * size**0.2 * 1.5 ** np.arange(4), most).round().astype(int)
        line = Basis.of([(name,)], sample)
        knots = [{name: k} if len(k := _knots(doses, count, size)) > 2 else {} for count in counts]
        splines = [DoseSpline(replace(line, knots=k), name, doses.heaps) for k in [{}, *knots]]

        def part(block: Block) -> tuple[tuple[Floats, Floats, Floats], ...]:
            weight, held = block.w * block.r, block.with_column(name, np.full(len(block), middle))
            left, noise = (weight * (block.y - outcome.predict(each)) for each in (held, block))
            designs = (each.design(block.afresh()) for each in splines)
            return tuple((d.gram(weight), d.sums(left), d.gram(noise[0] ** 2)) for d in designs)

        explained, ranks, chance = [], [], []
        for gram, score, noise in pilot.sum(part):
            axes = whitener(gram)
            explained.append(((score @ axes) ** 2).sum())
            ranks.append(rank(axes))
            chance.append(repeats * np.trace(axes.T @ noise @ axes) / ranks[-1])
        gains = np.subtract(explained, explained[0]) / max(chance[1], 1e-9 * explained[0], 1e-300)
        best = int(np.argmax((gains - _KNOT_COST * np.array(ranks)).round(6)))
        if not best:
            return splines[1]
        # With a square, the spline's straight tails leave nothing that a corner would seem to fit.
        basis = replace(Basis.of([(name,), (name, name)], sample), knots=knots[best - 1])
        return DoseSpline(basis, name, doses.heaps, is_bent=True)

    def added_to(self, basis: Basis) -> Basis:
        """An outcome model's basis, with this spline in the place of any that it had."""
        name, heaps = self.name, self.heaps
        knots = {column: each for column, each in basis.knots.items() if column != name}
        names = tuple(f"{name}[= {dose:g}]" for dose in heaps)
        learned = (*basis.learned, Learned(names, lambda b: b.columns[name] == heaps[:, None]))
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


def _knots(doses: Doses, count: int, size: float) -> Floats:
    """Quantiles at evenly spaced normal scores, which reach further out in a larger sample."""
    from scipy.special import ndtr, ndtri

    ordered = doses.unheaped
    distinct, rows = np.unique(ordered, return_counts=True)
    if len(distinct) <= (_MOST_KNOTS if (rows >= 2 * _LEAST_SHARED).all() else count):
        return distinct
    end = ndtri(np.clip(0.7 / np.sqrt(max(size, 1)), 0.002, 0.05))
    knots = np.unique(np.quantile(ordered, ndtr(np.linspace(end, -end, count))))
    # A spline is straight beyond its last knot, but at the crowded end of a skewed dose, curves
    # such as the logarithm bend most.
    gaps = np.diff(knots)
    if len(gaps) > 1 and max(gaps[0], gaps[-1]) > _SKEWED * min(gaps[0], gaps[-1]):
        return np.union1d(knots, ordered[0 if gaps[0] < gaps[-1] else -1])
    return knots
