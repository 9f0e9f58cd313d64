"""A basis: the recipe that turns any block into a design matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.design import Design
from causalgraph.models.terms import NUMBER, Factor, Feature, Term, feature_name, features_of

MOST_FEATURES = 3000
MOST_DENSE_LEVELS = 32  # above this, sums by code are quicker than indicators
_FIRST_JUMP = -1000  # codes below NUMBER tell a column's bends and jumps apart


class Jump(NamedTuple):
    """An indicator of a number column: that it is at a value, or above it."""

    column: str
    value: float
    is_step: bool


class Learned(NamedTuple):
    """Features that are computed from the covariates, such as another model's predictions."""

    names: tuple[str, ...]
    values: Callable[[Block], Floats]


@dataclass(frozen=True, eq=False)
class Basis:
    """An intercept, `features`, the bends of each column with `knots`, and `wide` categories.

    Every level has its indicator, so that nothing depends on which level sorts first; the fit
    allows for the redundancy.
    """

    terms: tuple[Term, ...]
    features: tuple[Feature, ...]
    centres: Mapping[str, float]
    wide: Mapping[str, int] = field(default_factory=dict)  # the number of levels
    knots: Mapping[str, Floats] = field(default_factory=dict)
    jumps: Mapping[Factor, Jump] = field(default_factory=dict)  # what such factors stand for
    # In a product a column is held within these, lest one far value be squared and extrapolated.
    fences: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    centres_products: bool = True
    learned: tuple[Learned, ...] = ()
    coders: Mapping[str, Callable[[Block], Ints]] = field(default_factory=dict)  # of some `wide`
    ridge: Mapping[str, float] = field(default_factory=dict)  # the penalty on a main effect

    @staticmethod
    def of(terms: Sequence[Term], sample: Sample) -> Basis:
        """The basis of some terms."""
        sizes = [prod(len(sample.levels.get(name, "1")) for name in set(term)) for term in terms]
        if sum(sizes) > MOST_FEATURES:
            raise MethodError(
                f"The model would have {sum(sizes):,} coefficients, {max(sizes):,} of them for "
                f"{'*'.join(terms[sizes.index(max(sizes))])}, and the limit is {MOST_FEATURES:,}. "
                "Group rare levels, or give fewer terms. PartiallyLinear takes a category of any "
                "number of levels, outside products."
            )
        wide = {
            term[0]: size
            for term, size in zip(terms, sizes, strict=True)
            if len(term) == 1 and size > MOST_DENSE_LEVELS
        }
        dense = [term for term in terms if len(term) > 1 or term[0] not in wide]
        features = tuple(feature for term in dense for feature in features_of(term, sample))
        return Basis(tuple(terms), features, sample.centres, wide)

    def plus(self, added: Sequence[Feature | Jump]) -> Basis:
        """The basis with more features after its own."""
        jumps, features = dict(self.jumps), []
        for each in added:
            if isinstance(each, Jump):
                jumps[factor := (each.column, _FIRST_JUMP - len(jumps))] = each
            features.append((factor,) if isinstance(each, Jump) else each)
        terms = dict.fromkeys([*self.terms, *(tuple(name for name, _ in f) for f in features)])
        return replace(self, terms=tuple(terms), features=(*self.features, *features), jumps=jumps)

    def widened(self, coef: Floats, count: int) -> Floats:
        """Coefficients for this basis `plus` so many features, that predict the same."""
        return np.insert(coef, np.full(count, 1 + len(self.features)), 0.0, axis=1)

    @cached_property
    def width(self) -> int:
        """The number of features, with the intercept."""
        bends = sum(len(knots) - 2 for knots in self.knots.values())
        return 1 + len(self.features) + bends + len(self._learned_names) + sum(self.wide.values())

    @property
    def _learned_names(self) -> list[str]:
        return [name for each in self.learned for name in each.names]

    @cached_property
    def penalty(self) -> Floats:
        """The precision of each coefficient's normal prior; 0 where it has none."""
        plain = [self.ridge.get(f[0][0], 0.0) * (len(f) == 1) for f in self.features]
        wide = [
            self.ridge.get(name, 0.0) for name, count in self.wide.items() for _ in range(count)
        ]
        return np.concatenate([[0], plain, np.zeros(self.width - 1 - len(plain + wide)), wide])

    def design(self, block: Block) -> Design:
        """The design matrix of a block."""
        return block.remembered(self, lambda: self._build(block))

    def fenced(self, block: Block, name: str) -> Array:
        """A column as it enters products."""
        values = block.columns[name]
        return values.clip(*self.fences[name]) if name in self.fences else values

    def layout(self, sample: Sample) -> list[tuple[str, Feature]]:
        """The name and factors of every column of the design, in order."""

        def name_of(feature: Feature) -> str:
            if jump := self.jumps.get(feature[0]):
                return f"{jump.column}[{'>' if jump.is_step else '='} {jump.value:g}]"
            if feature[0][0] in self.coders:
                return f"{feature[0][0]}[{feature[0][1]}]"
            return feature_name(feature, sample)

        bends = [
            (f"{name}[bend {i + 1}]", ((name, NUMBER - 1 - i),))
            for name, knots in self.knots.items()
            for i in range(len(knots) - 2)
        ]
        levels = [((name, code),) for name, count in self.wide.items() for code in range(count)]
        plain, wide = ([(name_of(f), f) for f in each] for each in (self.features, levels))
        learned = [(name, ((name, _FIRST_JUMP),)) for name in self._learned_names]
        return [("Intercept", ()), *plain, *bends, *learned, *wide]

    def describe(self) -> str:
        """The terms in words."""
        names = ["*".join(term) for term in self.terms]
        names = [f"spline({name})" if name in self.knots else name for name in names]
        return ", ".join([*names, *self.coders, *self._learned_names]) or "a constant"

    def expansion(self, feature: Feature) -> Iterator[tuple[Feature, float]]:
        """A feature as a sum of multiples of features in the user's own, uncentred units."""
        if feature not in self.centred:
            yield feature, 1.0
            return
        for kept, dropped in _parts(feature):
            yield kept, prod(-self.centres[name] for name, _ in dropped)

    @cached_property
    def centred(self) -> frozenset[Feature]:
        """The features whose number factors are centred, which keeps products well conditioned.

        Centring would change the model unless all the products that it brings in are there.
        """
        levels = [((name, code),) for name, count in self.wide.items() for code in range(count)]
        known = {(), *((*self.features, *levels) if self.centres_products else ())}
        return frozenset(f for f in self.features if all(kept in known for kept, _ in _parts(f)))

    @cached_property
    def _bends(self) -> dict[str, Floats]:
        """For each column, how truncated cubes combine into hinges, each rounded over three knots.

        These second divided differences stay well conditioned where knots crowd together.
        """
        mixes = {}
        for name, knots in self.knots.items():
            gaps = np.diff(knots)
            slopes = np.diff(np.eye(len(knots)), axis=0) / gaps[:, None]
            mixes[name] = np.diff(slopes, axis=0) / (gaps[:-1] + gaps[1:])[:, None]
        return mixes

    def _build(self, block: Block) -> Design:
        start = self.width - sum(self.wide.values())
        dense = np.empty((start, len(block)))
        dense[0] = 1
        for row, feature in zip(dense[1:], self.features, strict=False):
            if jump := self.jumps.get(feature[0]):
                compare = np.greater if jump.is_step else np.equal
                compare(block.columns[jump.column], jump.value, out=row)
                continue
            is_centred = feature in self.centred
            for place, (name, code) in enumerate(feature):
                values = self.fenced(block, name) if len(feature) > 1 else block.columns[name]
                out = None if place else row
                if code == NUMBER:
                    factor = np.subtract(values, self.centres[name] if is_centred else 0.0, out=out)
                else:
                    factor = np.equal(values, code, out=out)
                if place:
                    row *= factor
        at = 1 + len(self.features)
        for name, mix in self._bends.items():
            above = block.columns[name] - self.knots[name][:, None]
            np.maximum(above, np.zeros(len(block)), out=above)  # numpy is slower with a scalar
            above *= above * above
            np.matmul(mix, above, out=dense[at : at + len(mix)])
            at += len(mix)
        for each in self.learned:
            dense[at : at + len(each.names)] = each.values(block)
            at += len(each.names)
        wide = []
        for name, count in self.wide.items():
            codes = self.coders[name](block) if name in self.coders else block.columns[name]
            wide.append((slice(at, at + count), codes))
            at += count
        return Design(dense, tuple(wide))


def _parts(feature: Feature) -> Iterator[tuple[Feature, Feature]]:
    """Every way to split a feature into factors kept and number factors dropped."""
    options = [(True, False) if code == NUMBER else (True,) for _, code in feature]
    for keeps in product(*options):
        yield (
            tuple(factor for factor, keep in zip(feature, keeps, strict=True) if keep),
            tuple(factor for factor, keep in zip(feature, keeps, strict=True) if not keep),
        )
