"""The functions of one covariate that a search multiplies into terms.

A number column offers its line and square, its normal score and that score's square, and a step
and two hinges at each of its cuts. A category offers an indicator of each level. None of them
depends on the column's units, origin or direction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.models.basis import Learned
from causalgraph.parallel import in_parallel

LEAST_ROWS = 8  # that a term may set apart
_CUTS = 24  # even, so that none is at the median, where the two sides would tie
_CELLS_PER_KNOT = 16


class Shape(IntEnum):
    """What a factor does to its variable."""

    LINE = 0
    SCORE = 1
    SQUARE = 2
    SQUARED_SCORE = 3
    LEVEL = 4
    STEP = 5
    HINGE = 6


_NUMBER_SHAPES = tuple(shape for shape in Shape if shape is not Shape.LEVEL)


class Factor(NamedTuple):
    """A function of one variable."""

    variable: int  # its place in the list of variables
    shape: Shape
    at: float = 0.0  # a level's code, or a standardised cut
    is_flipped: bool = False  # every other level, or the side below the cut

    def flipped(self) -> Factor:
        """Its mirror image."""
        return Factor(self.variable, self.shape, self.at, not self.is_flipped)


Product = tuple[Factor, ...]  # sorted


class BrokenLine:
    """`np.interp` through some knots, with a table in place of its binary search.

    That search would take most of the time of a prediction. The table's cells widen upwards, as
    suits a variable's long tail.
    """

    def __init__(self, knots: Floats, heights: Floats) -> None:
        self._knots, self._heights, self._ends = knots, heights, np.append(knots[1:], np.inf)
        self._slopes = np.append(np.diff(heights) / np.diff(knots), 0)
        self._density = _CELLS_PER_KNOT * len(knots) / np.sqrt(knots[-1] - knots[0])
        counts = np.bincount(self._cells(knots[1:]))
        # The segment in which each cell starts; -1 if it holds more knots than one.
        self._segments = np.where(counts > 1, -1, counts.cumsum() - counts)

    def __call__(self, values: Floats) -> Floats:
        values = values.clip(self._knots[0], self._knots[-1])
        segment = self._segments.take(self._cells(values), mode="clip")
        crowded = (segment < 0).nonzero()
        segment += values >= self._ends.take(segment, mode="clip")
        segment[crowded] = self._ends.searchsorted(values[crowded])
        values -= self._knots.take(segment, mode="clip")
        values *= self._slopes.take(segment, mode="clip")
        values += self._heights.take(segment, mode="clip")
        return values

    def _cells(self, values: Floats) -> Ints:
        return (np.sqrt(values - self._knots[0]) * self._density).astype(np.intp)  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _quantiles(rows: int) -> tuple[Floats, Floats]:
    """The shares of the rows below each cut, and below each knot of the normal score.

    Both crowd towards the tails, where shapes change most.
    """
    from scipy.special import ndtr, ndtri

    grid, knots = np.linspace(-1, 1, _CUTS), max(13, int(rows**0.5 / 2))
    return (
        ndtr(ndtri(min(LEAST_ROWS / rows, 0.05)) * (grid + grid**3) / 2),
        ndtr(np.linspace(1, -1, knots) * ndtri(0.5 / rows)),
    )


@dataclass(frozen=True, eq=False)
class Variable:
    """A covariate as a search sees it: codes for `labels`, or numbers, standardised.

    Numbers are turned so that their longer tail is the upper one. A column of two values is then
    the same variable whether it holds numbers or labels.
    """

    name: str
    read: Callable[[Block], Array]
    labels: tuple[Any, ...] = ()
    shapes: tuple[Shape, ...] = (Shape.LEVEL,)
    centre: float = 0.0
    scale: float = 1.0  # negative if the column is turned
    distinct: int = 0  # how many values a number has
    cuts: Floats = field(default_factory=lambda: np.empty(0))
    middles: Floats = field(default_factory=lambda: np.empty(0))  # the mean value of each bin
    normal_score: Callable[[Floats], Floats] = np.asarray
    is_arm: bool = False  # it is a treatment with two levels; one with more is any category

    @staticmethod
    def of(
        name: str, read: Callable[[Block], Array], block: Block, labels: tuple[Any, ...] = ()
    ) -> Variable:
        """A variable with its cuts and normal scores from the block's rows."""
        from scipy.special import ndtri

        if len(labels) > 2:
            return Variable(name, read, labels, middles=np.arange(len(labels), dtype=float))
        values, rows = read(block), len(block)
        centred = values - (centre := values.mean())
        squares = centred * centred
        scale = np.sqrt(squares.mean()) or 1.0
        if np.dot(squares, centred) / rows / scale**3 < -1e-9:
            scale = -scale
        distinct, counts = np.unique(centred / scale, return_counts=True)
        below, (at_cuts, at_knots) = counts.cumsum() / rows, _quantiles(rows)
        gaps = np.arange(len(distinct) - 1)
        if len(gaps) > _CUTS:
            gaps = np.unique(np.interp(at_cuts, below[:-1], gaps).round().astype(int))
        cuts, firsts = (distinct[gaps] + distinct[gaps + 1]) / 2, np.append(0, gaps + 1)
        middles = np.add.reduceat(distinct * counts, firsts) / np.add.reduceat(counts, firsts)
        found = Variable(
            name, read, labels, (Shape.STEP,), centre, scale, len(distinct), cuts, middles
        )
        if len(distinct) <= 2:
            return found
        ranks = below - counts / (2 * rows)
        knots = np.unique(np.interp(at_knots, ranks, distinct))
        score = BrokenLine(knots, ndtri(np.interp(knots, distinct, ranks)))
        return replace(found, shapes=_NUMBER_SHAPES, normal_score=score)

    @property
    def is_category(self) -> bool:
        return self.shapes[0] is Shape.LEVEL

    def values(self, block: Block) -> Array:
        """The codes, or the standardised numbers."""
        values = self.read(block)
        return values if self.is_category else (values - self.centre) / self.scale

    def bins(self, block: Block) -> Ints:
        """Each row's code, or how many of the cuts lie below its value."""
        values = self.values(block)
        if self.is_category:
            return values
        return (values > self.cuts[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)  # type: ignore[no-any-return]

    def runs(self) -> Iterator[tuple[Shape, Floats, bool]]:
        """Its factors, in runs that differ only in where they are. A step stands for both sides."""
        for shape in self.shapes:
            if shape is Shape.LEVEL:
                yield shape, self.middles, False
            elif shape < Shape.LEVEL:
                yield shape, np.zeros(1), False
            elif len(self.cuts):
                yield shape, self.cuts, False
                if shape is Shape.HINGE:
                    yield shape, self.cuts, True

    def bounded(self, place: int) -> list[Factor]:
        """The simplest factors that no far value can sway, for the variable at this place."""
        if self.is_category:
            return [Factor(place, Shape.LEVEL, code) for code in range(len(self.labels))]
        if Shape.SCORE in self.shapes:
            return [Factor(place, Shape.SCORE)]
        return [Factor(place, Shape.STEP, cut) for cut in self.cuts]

    def apply(self, shape: Shape, at: Any, is_flipped: bool, values: Array) -> Array:
        """A factor of these values. A column of several `at` gives a row for each."""
        match shape:
            case Shape.LEVEL:
                return values != at if is_flipped else values == at  # type: ignore[no-any-return]
            case Shape.STEP:
                return values <= at if is_flipped else values > at  # type: ignore[no-any-return]
            case Shape.HINGE:
                return (at - values if is_flipped else values - at).clip(0, np.inf)  # type: ignore[no-any-return]
        if shape in (Shape.SCORE, Shape.SQUARED_SCORE):
            values = self.normal_score(values)
        return values if shape in (Shape.LINE, Shape.SCORE) else values * values

    def describe(self, factor: Factor) -> str:
        """A factor as a table shows it, such as `age[> 64.5]`."""
        name, is_above = self.name, factor.is_flipped == (self.scale < 0)
        if factor.shape is Shape.LEVEL:
            return f"{name}[{'not ' if factor.is_flipped else ''}{self.labels[int(factor.at)]}]"
        if self.labels:
            return f"{name}[{self.labels[int(is_above)]}]"
        if factor.shape >= Shape.STEP:
            side = f"{'>' if is_above else '<'} {self.centre + self.scale * factor.at:g}"
            return f"{name}[{side}]" if factor.shape is Shape.STEP else f"hinge({name} {side})"
        if factor.shape in (Shape.SCORE, Shape.SQUARED_SCORE):
            name = f"score({name})"
        return name if factor.shape in (Shape.LINE, Shape.SCORE) else f"{name}*{name}"


def variables_of(sample: Sample, block: Block, names: Sequence[str]) -> list[Variable]:
    """A variable for each of these covariates, with its cuts from the block's rows."""

    def variable(name: str) -> Variable:
        found = Variable.of(name, partial(_column, name), block, sample.levels.get(name, ()))
        if name != sample.treatment:
            return found
        if len(found.shapes) > 1:  # a dose must stay smooth
            return replace(found, shapes=(Shape.LINE, Shape.SQUARE))
        return replace(found, is_arm=len(sample.arms) == 2)

    return list(in_parallel(variable, names, len(block)))


def gaps_of(sample: Sample, block: Block) -> list[Variable]:
    """A variable for the difference between each pair of twins, such as a duration."""
    return [
        Variable.of(f"({name} - {other})", partial(_gap, name, other, slope), block)
        for name, (other, slope) in sample.twins.items()
    ]


def calendar_of(sample: Sample) -> list[Variable]:
    """The weekday, hour and month of each date among the covariates."""
    dates = [name for name in sample.informative if name in sample.dates]
    cycles = {"weekday": ("D", 7), "hour": ("h", 24), "month": ("M", 12)}
    return [
        Variable(f"{part} of {name}", partial(_in_cycle, name, *cycle))
        for name in dates
        for part, cycle in cycles.items()
    ]


def _column(name: str, block: Block) -> Array:
    return block.columns[name]


def _gap(name: str, other: str, slope: float, block: Block) -> Array:
    return block.columns[name] - slope * block.columns[other]


def _in_cycle(name: str, unit: str, length: int, block: Block) -> Array:
    times = block.columns[name].astype(np.int64).astype("M8[s]")
    return times.astype(f"M8[{unit}]").astype(np.int64) % length


def as_features(variables: Sequence[Variable], products: Sequence[Product]) -> Learned:
    """The products, with their names, as features of a basis."""
    names = ("*".join(variables[f.variable].describe(f) for f in each) for each in products)
    return Learned(tuple(names), partial(evaluate, variables, products))


def evaluate(variables: Sequence[Variable], products: Sequence[Product], block: Block) -> Floats:
    """The products' values, with a row for each product."""
    needed = {factor for product in products for factor in product}
    values = {at: variables[at].values(block) for at in {factor.variable for factor in needed}}
    factors = {f: variables[f.variable].apply(*f[1:], values[f.variable]) for f in needed}
    result = np.empty((len(products), len(block)))
    for row, product in zip(result, products, strict=True):
        row[:] = factors[product[0]] if product else 1
        for factor in product[1:]:
            row *= factors[factor]
    return result


@dataclass(frozen=True, eq=False)
class AsCategory:
    """Codes for a variable's distinct values. A new value gets the code of the nearest."""

    variable: Variable
    distinct: Array

    def __call__(self, block: Block) -> Ints:
        middles = (self.distinct[1:] + self.distinct[:-1]) / 2
        return np.searchsorted(middles, self.variable.values(block))
