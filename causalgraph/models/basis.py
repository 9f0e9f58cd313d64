"""From terms as users write them, which are never evaluated, to a block's design matrix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, combinations, groupby, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import (
    Block,
    Floats,
    Ints,
    combinations_of,
    is_ones,
    own_products,
    products,
    sums_by,
    times,
)
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError, listing, suggestion
from causalgraph.parallel import cached_property

Term = tuple[str, ...]  # the columns that are multiplied, sorted
Factor = tuple[str, int]  # a column, and the code of one of its levels or NUMBER
Feature = tuple[Factor, ...]  # one column of a design matrix

NUMBER = -1
MOST_POWER = 6
_POWER = re.compile(r"(.+?)\s*\^\s*([0-9]{1,9})")


def as_names(value: Iterable[str] | str, option: str) -> tuple[str, ...]:
    """An option that lists names, as a tuple. One name alone stands for a list of it."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(name, str) for name in names):
        raise MethodError(f"{option} must be a list of names, such as ['age'], not {value!r}.")
    return names


def read_terms(texts: Sequence[str] | None, covariates: Sequence[str]) -> tuple[Term, ...]:
    """The terms that the texts spell; each covariate once if there are none.

    >>> read_terms(["age", "sex * age", "age:sex", "age^2"], ["age", "sex"])
    (('age',), ('age', 'sex'), ('age', 'age'))
    """
    if texts is None:
        return tuple((name,) for name in covariates)
    terms = [tuple(sorted(factors_of(text, covariates))) for text in texts]
    for text, term in zip(texts, terms, strict=True):
        for name in term:
            if name not in covariates:
                raise MethodError(
                    f"The term {text!r} has a part that is not in the adjustment set "
                    f"({listing(covariates, 12) or 'it is empty'}).{suggestion(name, covariates)} "
                    "A term is one of those columns, a power such as 'age^2', or a product such as "
                    "'age:sex'. Only a model of the outcome may hold the treatment."
                )
    return tuple(dict.fromkeys(terms))


def factors_of(text: str, columns: Sequence[str]) -> list[str]:
    """The names that a term multiplies. A column's own name is never taken apart.

    >>> factors_of("I(age**2):dose", ["age"])
    ['age', 'age', 'dose']
    """
    if text in columns or (text := text.strip()) in columns:
        return [text]
    if is_wrapped := re.fullmatch(r"I\(([^()]*)\)", text):
        text = is_wrapped[1]
    text = text.replace("**", "^")
    for sign in "*:":
        if len(parts := re.split(rf"[{sign}](?![^(]*\))", text)) > 1:
            return [name for part in parts for name in factors_of(part, columns)]
    if not (power := _POWER.fullmatch(text)):
        return [text]
    if not 1 <= int(power[2]) <= MOST_POWER:
        raise MethodError(
            f"The power in {text!r} must be from 1 to {MOST_POWER}. For more bends, use Spline."
        )
    return [power[1]] * int(power[2])


def holds_treatment(text: str, sample: Sample) -> bool:
    """Whether a term is the treatment, or a product with it."""
    return sample.treatment in factors_of(text, (*sample.covariates, sample.treatment))


def features_of(term: Term, sample: Sample) -> list[Feature]:
    """A term's features: one for each combination of the levels of its category columns."""
    choices: list[list[Feature]] = [
        [((name, code),) for code in range(len(sample.levels[name]))]
        if name in sample.levels
        else [((name, NUMBER),) * len(list(repeats))]
        for name, repeats in groupby(term)
    ]
    return [sum(parts, ()) for parts in product(*choices)]


def feature_name(feature: Feature, sample: Sample) -> str:
    """A feature as a table shows it, such as `age*race[black]`."""
    return "*".join(
        sample.label(name) + ("" if code == NUMBER else f"[{sample.levels[name][code]}]")
        for name, code in feature
    )


MOST_FEATURES = 3000
MOST_DENSE_LEVELS = 32  # above this, sums by code are quicker than indicators
_LEARNED = -1000  # codes below NUMBER tell a column's bends apart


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
    centres_products: bool = True
    learned: tuple[Learned, ...] = ()
    coders: Mapping[str, Callable[[Block], Ints]] = field(default_factory=dict)  # of some `wide`
    ridge: Mapping[str, float] = field(default_factory=dict)  # the penalty on a main effect
    searched: int = 0  # how many of the terms a search chose on the same rows
    twins: Mapping[str, tuple[str, float]] = field(default_factory=dict)  # see `untangled`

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

    def untangled(self, sample: Sample) -> Basis:
        """The same model, with each of the sample's twins entering as its gap from the other."""
        twins = {
            name: (other, slope)
            for name, (other, slope) in sample.twins.items()
            if (name,) in self.terms and (other,) in self.terms
        }
        return replace(self, twins=twins) if twins else self

    def plus(self, added: Sequence[Feature]) -> Basis:
        """The basis with more features after its own."""
        terms = dict.fromkeys([*self.terms, *(tuple(name for name, _ in f) for f in added)])
        return replace(self, terms=tuple(terms), features=(*self.features, *added))

    def reading(self, column: str) -> tuple[Basis, Ints]:
        """The part of the basis that may read a column, and the places of its features.

        The rest of a design serves for every value of that column.
        """
        if column not in self._readers:
            names = {column, *(name for name, twin in self.twins.items() if twin[0] == column)}
            own = [at for at, f in enumerate(self.features) if any(n in names for n, _ in f)]
            knots = {name: each for name, each in self.knots.items() if name == column}
            part = replace(self, features=tuple(self.features[at] for at in own), knots=knots)
            vars(part)["centred"] = self.centred
            after = 1 + len(self.features)
            bent = [name for name, mix in self._bends.items() for _ in mix]
            places = [0, *(1 + at for at in own)]
            places += [after + at for at, name in enumerate(bent) if name == column]
            self._readers[column] = part, np.array([*places, *range(after + len(bent), self.width)])
        return self._readers[column]

    @cached_property
    def _readers(self) -> dict[str, tuple[Basis, Ints]]:
        return {}

    def holds(self, other: Basis) -> bool:
        """Whether it has all of another basis's features, and they can be told apart."""
        return len(set(self._keys)) == self.width and set(other._keys) <= set(self._keys)

    def embedded(self, coef: Floats, wider: Basis) -> Floats:
        """Coefficients that predict the same as these, for a basis that `holds` this one."""
        if wider is self:
            return coef
        place = {key: at for at, key in enumerate(self._keys)}
        return np.pad(coef, [(0, 0), (0, 1)])[:, [place.get(key, -1) for key in wider._keys]]

    @cached_property
    def _keys(self) -> list[Feature]:
        bends = [
            ((name, NUMBER - 1 - i),)
            for name, knots in self.knots.items()
            for i in range(len(knots) - 2)
        ]
        learned = [((name, _LEARNED),) for name in self._learned_names]
        levels = [((name, code),) for name, count in self.wide.items() for code in range(count)]
        return [(), *self.features, *bends, *learned, *levels]

    @cached_property
    def width(self) -> int:
        """The number of features, with the intercept."""
        return len(self._keys)

    @cached_property
    def places(self) -> list[slice]:
        """Where each wide category lies among the features."""
        ends = accumulate(self.wide.values(), initial=self.width - sum(self.wide.values()))
        return [slice(*pair) for pair in pairwise(ends)]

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
        return block.remembered(self._recipe, lambda: self._build(block))

    @cached_property
    def _recipe(self) -> object:
        """Equal for plain bases with the same design, so that two models build it only once."""
        if self.knots or self.learned or self.coders:
            return object()
        settings = (tuple(each.items()) for each in (self.centres, self.wide, self.twins))
        return frozenset([(self.features, self.centred, *settings)])  # keeps its hash

    def layout(self, sample: Sample) -> list[tuple[str, Feature]]:
        """The name and factors of every column of the design, in order."""

        def name_of(feature: Feature) -> str:
            name, code = feature[0] if feature else ("Intercept", _LEARNED)
            if code < NUMBER:
                return name if code == _LEARNED else f"{name}[bend {NUMBER - code}]"
            return f"{name}[{code}]" if name in self.coders else feature_name(feature, sample)

        return [(name_of(feature), feature) for feature in self._keys]

    def describe(self) -> str:
        """The terms in words."""
        names = ["*".join(term) for term in self.terms]
        names = [f"spline({name})" if name in self.knots else name for name in names]
        return ", ".join([*names, *self.coders, *self._learned_names]) or "a constant"

    def expansion(self, feature: Feature) -> Iterator[tuple[Feature, float]]:
        """A feature as a sum of multiples of features in the user's own, uncentred units."""
        if twin := self._twin(feature):
            yield ((twin[0], NUMBER),), -twin[1]
            yield (), twin[1] * self.centres[twin[0]]
        if feature not in self.centred:
            yield feature, 1.0
            return
        for kept, dropped in _parts(feature):
            yield kept, prod(-self.centres[name] for name, _ in dropped)

    def _twin(self, feature: Feature) -> tuple[str, float] | None:
        return (
            self.twins.get(feature[0][0]) if len(feature) == 1 and feature[0][1] == NUMBER else None
        )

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

    @cached_property
    def _steps(self) -> list[tuple[list[tuple[str, np.ufunc, float]], tuple[str, float] | None]]:
        """For each feature: each factor's column, what to do to it and with what; and any twin."""

        def step(name: str, code: int, is_centred: bool) -> tuple[str, np.ufunc, float]:
            if code == NUMBER:
                return name, np.subtract, self.centres[name] if is_centred else 0.0
            return name, np.equal, code

        return [
            ([step(*factor, feature in self.centred) for factor in feature], self._twin(feature))
            for feature in self.features
        ]

    def _build(self, block: Block) -> Design:
        start = self.width - sum(self.wide.values())
        dense = np.empty((start, len(block)))
        dense[0] = 1
        for row, (((name, compare, value), *others), twin) in zip(
            dense[1:], self._steps, strict=False
        ):
            compare(block.columns[name], value, out=row)
            for name, compare, value in others:
                row *= compare(block.columns[name], value)
            if twin:
                row -= twin[1] * (block.columns[twin[0]] - self.centres[twin[0]])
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
        codes = (self.coders[n](block) if n in self.coders else block.columns[n] for n in self.wide)
        return Design(dense, tuple(zip(self.places, codes, strict=True)))


@lru_cache(maxsize=MOST_FEATURES)
def _parts(feature: Feature) -> list[tuple[Feature, Feature]]:
    """Every way to split a feature into factors kept and number factors dropped."""
    options = [(True, False) if code == NUMBER else (True,) for _, code in feature]
    return [
        (
            tuple(factor for factor, keep in zip(feature, keeps, strict=True) if keep),
            tuple(factor for factor, keep in zip(feature, keeps, strict=True) if not keep),
        )
        for keeps in product(*options)
    ]


@dataclass(frozen=True, eq=False)
class Design:
    """Features by rows. A category with many levels is kept as codes, not as indicators."""

    dense: Floats  # its first row is the intercept
    wide: tuple[tuple[slice, Ints], ...] = ()  # each category's place among the features

    @property
    def width(self) -> int:
        """The number of features."""
        return int(self.wide[-1][0].stop) if self.wide else len(self.dense)

    def take(self, rows: Ints) -> Design:
        """The design of some rows."""
        wide = tuple((place, codes[rows]) for place, codes in self.wide)
        return Design(self.dense.take(rows, axis=1), wide)

    def powered(self, power: int) -> Design:
        """The design with each feature's size raised to a power."""
        return Design(np.abs(self.dense) ** power, self.wide)

    def times(self, coef: Floats) -> Floats:
        """For each row of coefficients, every data row's linear predictor."""
        result = combinations_of(coef[:, : len(self.dense)], self.dense)
        for place, codes in self.wide:
            result += coef[:, place][:, codes]
        return result

    def sums(self, values: Floats) -> Floats:
        """For each row of `values`, its sum of products with every feature."""
        dense = products(values, self.dense)
        if not self.wide:
            return dense
        return np.hstack([dense, *(sums_by(c, values, p.stop - p.start) for p, c in self.wide)])

    def gram(self, weight: Floats) -> Floats:
        """The weighted sums of products of all pairs of features. No weight may be negative."""
        return assembled(self.gram_parts(weight), [place for place, _ in self.wide])

    def gram_parts(self, weight: Floats) -> tuple[Floats, ...]:
        """The dense features' rows of `gram`, and then a table for each pair of wide categories."""
        top = own_products(self.dense if is_ones(weight) else self.dense * np.sqrt(weight))
        if not self.wide:
            return (top,)
        scaled, sized = times(self.dense, weight), [(p.stop - p.start, c) for p, c in self.wide]
        top = np.hstack([top, *(sums_by(codes, scaled, size) for size, codes in sized)])
        tables = (
            np.bincount(a * width + b, weight, height * width).reshape(height, width)
            for (height, a), (width, b) in combinations([(n, c.astype(int)) for n, c in sized], 2)
        )
        return top, *tables  # type: ignore[arg-type]

    def quadratic(self, matrix: Floats) -> Floats:
        """x' matrix x for every data row x, with a symmetric matrix."""
        count = len(self.dense)
        result: Floats = np.einsum("ij,ij->j", self.times(matrix[:count]), self.dense)
        for place, codes in self.wide:
            result += np.einsum("ji,ij->j", matrix[place, :count][codes], self.dense)
            for other, other_codes in self.wide:
                result += matrix[place, other][codes, other_codes]
        return result


def assembled(parts: Sequence[Floats], places: Sequence[slice]) -> Floats:
    """A Gram matrix from its `Design.gram_parts`, with the wide categories at these places."""
    top, *tables = parts
    if not places:
        return top
    gram = np.zeros((top.shape[1], top.shape[1]))
    gram[: len(top)], gram[:, : len(top)] = top, top.T
    for place in places:
        np.fill_diagonal(gram[place, place], top[0, place])
    for (first, second), table in zip(combinations(places, 2), tables, strict=True):
        gram[first, second], gram[second, first] = table, table.T
    return gram


def whitener(gram: Floats) -> Floats:
    """A matrix W such that W W' inverts a Gram matrix whose first feature is the intercept.

    Constant and redundant features get columns of zeros, in a way that depends on neither their
    units nor their order. Leading axes are batches.

    >>> x = np.array([[1, 1, 1], [1, 2, 4], [2, 4, 8]], dtype=float)
    >>> rank(whitener(x @ x.T))
    2
    """
    count = gram[..., :1, :1]
    means = gram[..., :1, 1:] / count
    spread = gram[..., 1:, 1:] - gram[..., 1:, :1] * means
    variance = np.einsum("...ii->...i", spread)
    varies = variance > 1e-12 * np.einsum("...ii->...i", gram)[..., 1:]
    scale = (varies / np.sqrt(np.where(varies, variance, 1)))[..., None]
    values, vectors = np.linalg.eigh(spread * scale * scale.mT)
    kept = values > 1e-11
    slopes = scale * vectors * (kept / np.sqrt(np.where(kept, values, 1)))[..., None, :]
    result = np.zeros_like(gram)
    result[..., :1, :1], result[..., :1, 1:], result[..., 1:, 1:] = (
        count**-0.5,
        -means @ slopes,
        slopes,
    )
    return result


def rank(whitening: Floats) -> int:
    """The number of independent features behind a whitener."""
    return int(whitening.any(axis=0).sum())
