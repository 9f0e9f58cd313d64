"""The models that find their own terms: `Auto`, which is the default, and `Spline`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import ClassVar, Self

import numpy as np

from causalgraph.data.block import Block, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.models.basis import NUMBER, Basis, Learned, read_terms
from causalgraph.models.factors import (
    Factor,
    Shape,
    Variable,
    as_features,
    calendar_of,
    gaps_of,
    variables_of,
)
from causalgraph.models.fitted import Family, Fitted, Logistic, Response, Rows, classes
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, fit_glms
from causalgraph.models.model import Model, draft_glms
from causalgraph.models.search import Candidates, Selection, one_against_rest, search

# Harrell's quantiles (Regression Modeling Strategies), by the number of knots.
_KNOT_QUANTILES = {
    5: (0.05, 0.275, 0.5, 0.725, 0.95),
    4: (0.05, 0.35, 0.65, 0.95),
    3: (0.1, 0.5, 0.9),
}
ROWS_PER_FEATURE = 6  # of the scarcest class; 5 to 9 suffice (Vittinghoff and McCulloch 2007)
# Weak bends, and weak differences between the arms' slopes, add up to a bias that no search finds
# term by term. So up to this many of each are always fitted, where the rows can afford them and
# are not so many that any which matters is found.
_MOST_UNTESTED = 36
_PRIOR_BREADTH = 4  # the variance of the ridge's prior, over the variance that the data suggest


@dataclass(frozen=True)
class Auto(Model):
    """A logit or linear model that finds its own terms: the default of every method.

    Every covariate enters linearly. Bends, steps, hinges and products of up to four of them are
    added while each gains more than the best of its rivals would by chance, so small or smooth
    data get a small model. An outcome model also holds the propensity score.

    >>> cg.DoublyRobust().outcome
    Auto()
    """

    is_flexible: ClassVar[bool] = True
    shares_arms: ClassVar[bool] = True

    _score: Fitted | None = field(default=None, repr=False, compare=False, kw_only=True)

    def describe(self) -> str:
        return "a regression on adaptively chosen splines, steps and their products"

    def for_outcome(self, sample: Sample, score: Fitted | None) -> Self:
        others = tuple(name for name in sample.covariates if name != sample.treatment)
        if not isinstance(score, Glm) and sample.treatment and others:
            family = classes(len(sample.arms)) if sample.arms else Family()
            response = Response("the treatment", family, lambda block: block.t)
            (score,) = Auto().fit(sample.pilot.with_covariates(others), [response])
        return replace(self, _score=score)

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        pilot = sample.pilot
        block = pilot.whole("Auto")
        variables = [*variables_of(sample, block, sample.informative), *gaps_of(sample, block)]
        candidates = Candidates(variables, calendar_of(sample))
        most = _MOST_UNTESTED if pilot.n == sample.n else 0
        groups = list(_groups(responses, block))
        bent = _main_effects(sample, block, groups, most=most)
        bent = _with_ridge(bent, pilot, responses, groups)
        # Given the joined rows, the search needs no copy of its own.
        chosen = search(pilot.with_rows(block), replace(bent, knots={}), responses, candidates)
        base = replace(bent, learned=_slopes_by_arm(variables, sample, block, groups, most))
        basis = replace(_by_arm(chosen, base, sample, block), searched=len(chosen.products))
        if self._score is not None:
            score = _score_terms(self._score, sample, by_arm=not base.learned)
            basis = replace(basis, learned=(*basis.learned, score))
        starts = chosen.starts(basis)
        # By maximum likelihood, unless some terms can set a class apart.
        if pilot.n < sample.n or not (chosen.products or chosen.categories):
            fits = draft_glms(sample, basis, responses, starts, corrects=True)
            if pilot.n < sample.n or not any(each.is_separated for each in fits):
                return fits
        return fit_glms(pilot, basis, responses, starts, pseudo_rows=PSEUDO_ROWS, corrects=True)


def _slopes_by_arm(
    variables: Sequence[Variable], sample: Sample, block: Block, groups: list[Mask], most: int
) -> tuple[Learned, ...]:
    """Each covariate's product with the arm, if one of two is a covariate and can afford them.

    A number enters by its normal score, so that a far value is not extrapolated to.
    """
    others = {at: each for at, each in enumerate(variables) if not each.is_arm}
    count = sum(max(len(each.labels) - 1, 1) for each in others.values())
    if len(others) == len(variables) or not 0 < count <= most:
        return ()
    fewest = min(np.bincount(block.t[rows], minlength=2).min() for rows in groups)
    if fewest < ROWS_PER_FEATURE * count:
        return ()
    factors = [(factor,) for at, each in others.items() for factor in each.bounded(at)]
    treatment = sample.treatment
    slopes = _apart_from(treatment, as_features(variables, factors))

    def values(block: Block) -> Floats:
        return slopes.values(block) * (block.columns[treatment] - 0.5)

    names = tuple(f"{name}*{treatment}({sample.arms[1]})" for name in slopes.names)
    return (Learned(names, values),)


def _with_ridge(
    base: Basis, pilot: Sample, responses: Sequence[Response], groups: list[Mask]
) -> Basis:
    """The base with a normal prior on its coefficients, if they could part the classes by chance.

    Shrunk scores bias weights, so it is kept for fits with under half a unit of information for
    each coefficient, where maximum likelihood is about to break down (Candes and Sur 2020).
    """
    names = [name for name in pilot.informative if name != pilot.treatment]
    if not (names and all(isinstance(each.family, Logistic) for each in responses)):
        return base
    if min(map(np.count_nonzero, groups)) >= ROWS_PER_FEATURE * base.width:
        return base
    block, binary = pilot.whole("Auto"), list(one_against_rest(responses))
    fit = partial(
        fit_glms, pilot, responses=binary, pseudo_rows=PSEUDO_ROWS, tolerance=REFIT_TOLERANCE
    )
    if all(each.curvature(block).sum() >= each.rank / 2 for each in fit(base)):
        return base

    def spread(name: str) -> float:
        values, weight = block.columns[name], block.w / block.w.sum()
        if name in base.twins:
            return 0.0
        if name in pilot.levels:
            return float(1 - (np.bincount(values, weight) ** 2).sum())
        return float(weight @ (values - weight @ values) ** 2)

    ridge = {name: spread(name) * len(names) / _PRIOR_BREADTH for name in names}
    basis = replace(base, ridge=ridge)
    variance = max(1, *(basis.design(block).times(each.coef).var() for each in fit(basis)))
    return replace(base, ridge={name: value / variance for name, value in ridge.items()})


def _by_arm(chosen: Selection, base: Basis, sample: Sample, block: Block) -> Basis:
    """The basis, with a copy for each arm of every term that differs between arms.

    A copy is held near the range that its arm has seen. A polynomial would otherwise give a far
    row of one arm a wild prediction under another.
    """
    parts = {each: chosen.candidates.without_arm(each) for each in chosen.products}
    varying = dict.fromkeys(part for product, part in parts.items() if part and part != product)
    shared = {
        p: cost for p, cost in chosen.products.items() if parts[p] and parts[p] not in varying
    }
    basis = replace(chosen, products=shared).added_to(base)
    treatment = sample.treatment
    if shared and any(each.is_arm for each in chosen.candidates.variables):
        *others, own = basis.learned
        basis = replace(basis, learned=(*others, _apart_from(treatment, own)))
    if not varying:
        return basis
    products = _apart_from(treatment, as_features(chosen.candidates.variables, tuple(varying)))
    values, arms = products.values(block), np.unique(block.columns[treatment])
    seen = [values[:, block.columns[treatment] == each] for each in arms]
    low, high = (
        np.array([end(each, axis=1) for each in seen])[..., None] for end in (np.min, np.max)
    )
    low, high = low - (high - low) / 2, high + (high - low) / 2

    def copies(block: Block) -> Floats:
        is_in = block.columns[treatment] == arms[:, None, None]
        return (products.values(block).clip(low, high) * is_in).reshape(-1, len(block))  # type: ignore[no-any-return]

    labels = tuple(f"{n}*{treatment}[{sample.arms[a]}]" for a in arms for n in products.names)
    return replace(basis, learned=(*basis.learned, Learned(labels, copies)))


def _apart_from(treatment: str, features: Learned) -> Learned:
    """Features that never read the treatment, and so are computed once for all its values."""

    def values(block: Block) -> Floats:
        rest = block.apart_from(treatment)
        return rest.remembered(features.values, lambda: features.values(rest))

    return Learned(features.names, values)


def _score_terms(score: Fitted, sample: Sample, *, by_arm: bool) -> Learned:
    """The propensity score as terms, with a slope `by_arm` if the arm is a covariate.

    The treatment less its score is uncorrelated with every function of the covariates, so a term
    that the search missed then biases nothing to first order (Robins, Mark and Newey 1992).
    """
    treatment, arms = sample.treatment, sample.arms
    is_by_arm = by_arm and len(arms) and treatment in sample.covariates
    centre = 0.0 if len(arms) else sample.centres.get(treatment, 0.0)

    def values(block: Block) -> Floats:
        predicted = score.predict(block.apart_from(treatment))
        if not is_by_arm:
            return predicted - centre
        terms = np.empty((len(predicted) + len(arms), len(block)))
        terms[: len(predicted)], crossed = predicted, terms[len(predicted) :]
        chances = reduce(np.subtract, predicted, 1.0), *predicted
        for arm, (chance, row) in enumerate(zip(chances, crossed, strict=True)):
            np.multiply(chance, block.columns[treatment] == arm, out=row)
        return terms

    names = [f"P({treatment} = {arm})" for arm in sample.arms]
    crossed = [f"{name}*{treatment}[{arm}]" for name, arm in zip(names, sample.arms, strict=True)]
    plain = names[1:] or [f"E({treatment})"]
    return Learned(tuple(plain + crossed if is_by_arm else plain), values)


@dataclass(frozen=True)
class Spline(Model):
    """A smooth logit or linear model, which follows bends and interactions.

    Each number column gets a restricted cubic spline with up to five knots, fewer in a small
    sample. Squares and products of two columns are chosen as by `Auto`.

    >>> cg.DoublyRobust(outcome=cg.Spline()).outcome
    Spline()
    """

    is_flexible: ClassVar[bool] = True

    def describe(self) -> str:
        return "a regression on restricted cubic splines and the products that the data ask for"

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        pilot = sample.pilot
        block = pilot.whole("Spline")
        groups = list(_groups(responses, block))
        basis = _main_effects(sample, block, groups, focus)
        free = variables_of(sample, block, _free_to_bend(sample, block, groups))
        variables = [replace(each, shapes=each.shapes[:1]) for each in free]
        chosen = search(pilot, basis, responses, Candidates(variables, most_factors=2))
        products = (
            tuple(sorted(_as_column(factor, variables[factor.variable]) for factor in product))
            for product in chosen.products
            if len(product) == 2
        )
        basis = basis.plus(list(dict.fromkeys(products)))
        return draft_glms(sample, basis, responses, chosen.starts(basis), corrects=True)


def _as_column(factor: Factor, variable: Variable) -> tuple[str, int]:
    """The column or level that, beside the main effects, is the same as the factor."""
    code = int(factor.at) if factor.shape is Shape.LEVEL else 1 if variable.labels else NUMBER
    return variable.name, code


def _main_effects(
    sample: Sample,
    block: Block,
    groups: list[Mask],
    focus: Rows | None = None,
    most: float = np.inf,
) -> Basis:
    """Every covariate, with as many bends as the smallest group can afford, up to `most`."""
    basis = Basis.of(read_terms(None, sample.informative), sample).untangled(sample)
    redundant = sum(name in sample.levels for name in sample.informative)
    affordable = min(map(np.count_nonzero, groups)) / ROWS_PER_FEATURE + redundant - basis.width
    if (most := min(most, affordable)) < 1:
        return basis
    rows = slice(None) if focus is None else np.flatnonzero(focus(block))
    ordered = {
        name: np.sort(block.columns[name][rows])
        for name in _free_to_bend(sample, block, groups)
        if name not in sample.levels and name not in basis.twins
    }
    for count in _KNOT_QUANTILES:
        knots = {n: k for n, values in ordered.items() if len(k := _knots(values, count)) > 2}
        if sum(len(each) - 2 for each in knots.values()) <= most:
            return replace(basis, knots=knots)
    return basis


def _knots(ordered: Floats, count: int) -> Floats:
    """Up to `count` knots among sorted values; fewer than 3 allow no bend."""
    distinct: Floats = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if len(distinct) <= count:
        return distinct

    def quantiles(values: Floats, count: int) -> Floats:
        places = np.array(_KNOT_QUANTILES[count]) * (len(values) - 1)
        below = places.astype(int)
        return values[below] + (places - below) * (values[below + 1] - values[below])  # type: ignore[no-any-return]

    if len(knots := np.unique(quantiles(ordered, count))) < count:
        # Common values, such as zero earnings, have swallowed some of the quantiles.
        knots = np.unique(np.append(knots[[0, -1]], quantiles(distinct, count)[1:-1]))
    return knots


def _free_to_bend(sample: Sample, block: Block, groups: list[Mask]) -> list[str]:
    """The columns, less those with one value in each cluster if clusters are too few for more."""
    shared = set(sample.by_cluster) - {sample.treatment}
    if shared:
        clusters = min(len(np.unique(block.cluster[rows])) for rows in groups)
        if clusters < ROWS_PER_FEATURE * (1 + 4 * len(shared)):
            return [name for name in sample.informative if name not in shared]
    return list(sample.informative)


def _groups(responses: Sequence[Response], block: Block) -> Iterator[Mask]:
    """Each response's rows, class by class if it has classes: the smallest limits the model."""
    for response in responses:
        rows = np.ones(len(block), bool) if response.rows is None else response.rows(block)
        if isinstance(response.family, Logistic):
            codes = range(response.family.predictors + 1)
            yield from (rows & (response.values(block) == code) for code in codes)
        else:
            yield rows
