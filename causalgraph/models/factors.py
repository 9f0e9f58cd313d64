"""The functions of one covariate that a search multiplies into terms.

A number column offers its line and square, its normal score and that score's square, and a step
and two hinges at each of its cuts. A category offers an indicator of each level. None of them
depends on the column's units, origin or direction.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample

LEAST_ROWS = 8  # that a term may set apart
_CUTS = 24  # even, so that none is at the median, where the two sides would tie


class Shape(IntEnum):
    """What a factor does to its variable."""

    LINE = 0
    SCORE = 1
    SQUARE = 2
    SQUARED_SCORE = 3
    LEVEL = 4
    STEP = 5
    HINGE = 6


class Factor(NamedTuple):
    """A function of one variable."""

    variable: int  # its place in the list of variables
    shape: Shape
    at: float = 0.0  # a level's code, or a standardised cut
    is_flipped: bool = False  # every other level, or the side below the cut


Product = tuple[Factor, ...]  # sorted


@dataclass(frozen=True, eq=False)
class Variable:
    """A covariate as a search sees it: codes for `labels`, or numbers, standardised.

    Numbers are turned so that their longer tail is the upper one. A column of two values is then
    the same variable whether it holds numbers or labels.
    """

    name: str
    read: Callable[[Block], Array]
    labels: tuple[Any, ...] = ()
    centre: float = 0.0
    scale: float = 1.0  # negative if the column is turned
    cuts: Floats = field(default_factory=lambda: np.empty(0))
    scores: Floats = field(default_factory=lambda: np.empty((2, 0)))  # values, and their scores
    shapes: tuple[Shape, ...] = (Shape.LEVEL,)
    distinct: int = 0  # how many values a number has
    is_arm: bool = False  # it is a treatment with levels

    @staticmethod
    def of(name: str, read: Callable[[Block], Array], block: Block) -> Variable:
        """A number variable, with its cuts and normal scores from the block's rows."""
        from scipy.special import ndtr, ndtri

        values = read(block)
        centred = values - (centre := values.mean())
        scale = centred.std() or 1.0
        scale *= -1 if np.mean(centred * centred * centred) / scale**3 < -1e-9 else 1
        distinct, counts = np.unique(centred / scale, return_counts=True)
        rows, below = len(values), np.cumsum(counts) / len(values)
        gaps = np.arange(len(distinct) - 1)
        if len(gaps) > _CUTS:  # quantiles that crowd towards the tails, where shapes change most
            grid = np.linspace(-1, 1, _CUTS)
            shares = ndtr(ndtri(min(LEAST_ROWS / rows, 0.05)) * (grid + grid**3) / 2)
            gaps = np.unique(np.interp(shares, below[:-1], gaps).round().astype(int))
        ranks = below - counts / rows / 2
        shares = ndtr(np.linspace(1, -1, max(13, int(rows**0.5 / 2))) * ndtri(0.5 / rows))
        knots = np.unique(np.interp(shares, ranks, distinct))
        scores = np.array([knots, ndtri(np.interp(knots, distinct, ranks))])
        cuts = (distinct[gaps] + distinct[gaps + 1]) / 2
        shapes = tuple(set(Shape) - {Shape.LEVEL}) if len(distinct) > 2 else (Shape.STEP,)
        return Variable(
            name, read, (), centre, scale, cuts, scores, tuple(sorted(shapes)), len(distinct)
        )

    @property
    def is_category(self) -> bool:
        return self.shapes == (Shape.LEVEL,)

    def bounded(self, place: int) -> list[Factor]:
        """The simplest factors that no far value can sway, for the variable at this place."""
        if self.is_category:
            return [Factor(place, Shape.LEVEL, code) for code in range(len(self.labels))]
        if Shape.SCORE in self.shapes:
            return [Factor(place, Shape.SCORE)]
        return [Factor(place, Shape.STEP, cut) for cut in self.cuts]

    def values(self, block: Block) -> Array:
        """The codes, or the standardised numbers."""
        values = self.read(block)
        return values if self.is_category else (values - self.centre) / self.scale

    def apply(self, shape: Shape, at: Any, is_flipped: bool, values: Array) -> Array:
        """A factor of these values. A column of several `at` gives a row for each."""
        match shape:
            case Shape.LEVEL:
                return values != at if is_flipped else values == at  # type: ignore[no-any-return]
            case Shape.STEP:
                return values <= at if is_flipped else values > at  # type: ignore[no-any-return]
            case Shape.HINGE:
                return np.maximum(at - values if is_flipped else values - at, 0.0)  # type: ignore[no-any-return]
        if shape in (Shape.SCORE, Shape.SQUARED_SCORE):
            values = np.interp(values, *self.scores)
        return values if shape in (Shape.LINE, Shape.SCORE) else values * values

    def describe(self, factor: Factor) -> str:
        """A factor as a table shows it, such as `age[> 64.5]`."""
        name, at = self.name, self.centre + self.scale * factor.at
        is_above = factor.is_flipped == (self.scale < 0)
        if factor.shape is Shape.LEVEL:
            return f"{name}[{'not ' * factor.is_flipped}{self.labels[int(factor.at)]}]"
        if self.labels:
            return f"{name}[{self.labels[int(is_above)]}]"
        return {
            Shape.LINE: name,
            Shape.SQUARE: f"{name}*{name}",
            Shape.SCORE: f"score({name})",
            Shape.SQUARED_SCORE: f"score({name})*score({name})",
            Shape.STEP: f"{name}[{'>' if is_above else '<'} {at:g}]",
            Shape.HINGE: f"hinge({name} {'>' if is_above else '<'} {at:g})",
        }[factor.shape]


def variables_of(sample: Sample, block: Block, names: Sequence[str]) -> list[Variable]:
    """A variable for each of these covariates, with its cuts from the block's rows."""
    found = []
    for name in names:
        labels, read = sample.levels.get(name, ()), partial(_column, name)
        if len(labels) > 2:
            found.append(Variable(name, read, labels))
            continue
        variable = replace(Variable.of(name, read, block), labels=labels)
        if name == sample.treatment and len(variable.shapes) > 1:  # a dose must stay smooth
            variable = replace(variable, shapes=(Shape.LINE, Shape.SQUARE))
        found.append(replace(variable, is_arm=name == sample.treatment and bool(sample.arms)))
    return found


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


@dataclass(frozen=True, eq=False)
class Products:
    """Products of factors, as features of a basis."""

    variables: Sequence[Variable]
    products: Sequence[Product]

    def without_arm(self, product: Product) -> Product:
        """The product's factors of covariates."""
        return tuple(factor for factor in product if not self.variables[factor.variable].is_arm)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            "*".join(self.variables[factor.variable].describe(factor) for factor in product)
            for product in self.products
        )

    def __call__(self, block: Block) -> Floats:
        values = cache(lambda variable: self.variables[variable].values(block))

        @cache
        def of(factor: Factor) -> Array:
            return self.variables[factor.variable].apply(*factor[1:], values(factor.variable))

        result = np.empty((len(self.products), len(block)))
        for row, product in zip(result, self.products, strict=True):
            row[:] = of(product[0]) if product else 1
            for factor in product[1:]:
                row *= of(factor)
        return result


@dataclass(frozen=True, eq=False)
class AsCategory:
    """Codes for a variable's distinct values. A new value gets the code of the nearest."""

    variable: Variable
    distinct: Array

    def __call__(self, block: Block) -> Ints:
        middles = (self.distinct[1:] + self.distinct[:-1]) / 2
        return np.searchsorted(middles, self.variable.values(block))
