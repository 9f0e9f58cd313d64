"""The default model: each covariate's line, and whatever other terms the data ask for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.models.basis import Basis, Learned
from causalgraph.models.factors import Products, Variable, calendar_of, gaps_of, variables_of
from causalgraph.models.fitted import Family, Fitted, Logistic, Response, Rows, classes
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, fit_glms
from causalgraph.models.model import Frozen, Model
from causalgraph.models.search import Selection, one_against_rest, search
from causalgraph.models.spline import ROWS_PER_FEATURE, groups_of, main_effects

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
            (score,) = Auto().fit(replace(sample.pilot, covariates=others), [response])
        return replace(self, _score=score)

    def fit(
        self, sample: Sample, responses: Sequence[Response], focus: Rows | None = None
    ) -> list[Glm]:
        pilot = sample.pilot
        block = pilot.whole("Auto")
        variables = [*variables_of(sample, block, sample.informative), *gaps_of(sample, block)]
        most = _MOST_UNTESTED * (pilot.n == sample.n)
        bent = _with_ridge(main_effects(sample, responses, None, most), pilot, responses)
        chosen = search(pilot, replace(bent, knots={}), responses, variables, calendar_of(sample))
        base = replace(bent, learned=_slopes_by_arm(variables, responses, pilot, most))
        basis = replace(_by_arm(chosen, base, sample, block), searched=len(chosen.products))
        if self._score is not None:
            score = _score_terms(self._score, sample, by_arm=not base.learned)
            basis = replace(basis, learned=(*basis.learned, score))
        fits = _fit(sample, basis, responses, chosen)
        refit = Frozen(self, basis, sample.covariates, tuple(fits))
        return [replace(each, refit=refit) for each in fits]


def _fit(
    sample: Sample, basis: Basis, responses: Sequence[Response], chosen: Selection
) -> list[Glm]:
    """The fit on all rows: by maximum likelihood, unless some terms can set a class apart."""
    fit, pilot = partial(fit_glms, basis=basis, responses=responses, corrects=True), sample.pilot
    starts, is_plain = chosen.starts(basis), not (chosen.products or chosen.categories)
    if pilot.n == sample.n and is_plain:
        fits = fit(sample, starts=starts)
        if not any(each.is_separated for each in fits):
            return fits
    elif pilot.n < sample.n:
        drafts = fit(pilot, starts=starts, pseudo_rows=PSEUDO_ROWS, tolerance=REFIT_TOLERANCE)
        return fit(sample, drafts=drafts, pseudo_rows=PSEUDO_ROWS)
    return fit(sample, starts=starts, pseudo_rows=PSEUDO_ROWS)


def _slopes_by_arm(
    variables: Sequence[Variable], responses: Sequence[Response], pilot: Sample, most: int
) -> tuple[Learned, ...]:
    """Each covariate's product with the arm, if the arm is a covariate and can afford them.

    A number enters by its normal score, so that a far value is not extrapolated to.
    """
    treatment, block, arms = pilot.treatment, pilot.whole("Auto"), np.arange(len(pilot.arms))
    others = {at: each for at, each in enumerate(variables) if not each.is_arm}
    if len(others) in (0, len(variables)):
        return ()
    count = sum(len(each.labels or "01") - 1 for each in others.values())
    sizes = (
        np.bincount(block.t[rows], minlength=len(arms)) for rows in groups_of(responses, block)
    )
    if count * (len(arms) - 1) > most or min(map(min, sizes)) < ROWS_PER_FEATURE * count:
        return ()
    factors = [(factor,) for at, each in others.items() for factor in each.bounded(at)]
    products, shown = Products(variables, factors), arms[1:] if len(arms) == 2 else arms

    def values(block: Block) -> Floats:
        contrasts = (block.columns[treatment] == shown[:, None, None]) - 1 / len(arms)
        rest = block.apart_from(treatment)
        scores = rest.remembered(products, lambda: products(rest))
        return (scores * contrasts).reshape(-1, len(block))  # type: ignore[no-any-return]

    names = tuple(f"{name}*{treatment}({pilot.arms[a]})" for a in shown for name in products.names)
    return (Learned(names, values),)


def _with_ridge(base: Basis, pilot: Sample, responses: Sequence[Response]) -> Basis:
    """The base with a normal prior on its coefficients, if they could part the classes by chance.

    Shrunk scores bias weights, so it is kept for fits with under half a unit of information for
    each coefficient, where maximum likelihood is about to break down (Candes and Sur 2020).
    """
    names = [name for name in pilot.informative if name != pilot.treatment]
    if not (names and all(isinstance(each.family, Logistic) for each in responses)):
        return base
    block, binary = pilot.whole("Auto"), list(one_against_rest(responses))
    fit = partial(
        fit_glms, pilot, responses=binary, pseudo_rows=PSEUDO_ROWS, tolerance=REFIT_TOLERANCE
    )
    if min(rows.sum() for rows in groups_of(responses, block)) >= ROWS_PER_FEATURE * base.width:
        return base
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
    parts = {each: Products(chosen.variables, ()).without_arm(each) for each in chosen.products}
    varying = dict.fromkeys(part for product, part in parts.items() if part and part != product)
    shared = {
        p: cost for p, cost in chosen.products.items() if parts[p] and parts[p] not in varying
    }
    basis = replace(chosen, products=shared).added_to(base)
    if not varying:
        return basis
    products, treatment = Products(chosen.variables, tuple(varying)), sample.treatment
    values, arms = products(block), np.unique(block.columns[treatment])
    seen = [values[:, block.columns[treatment] == each] for each in arms]
    low, high = (
        np.array([end(each, axis=1) for each in seen])[..., None] for end in (np.min, np.max)
    )
    low, high = low - (high - low) / 2, high + (high - low) / 2

    def copies(block: Block) -> Floats:
        is_in = block.columns[treatment] == arms[:, None, None]
        return (products(block).clip(low, high) * is_in).reshape(-1, len(block))  # type: ignore[no-any-return]

    labels = tuple(f"{n}*{treatment}[{sample.arms[a]}]" for a in arms for n in products.names)
    return replace(basis, learned=(*basis.learned, Learned(labels, copies)))


def _score_terms(score: Fitted, sample: Sample, *, by_arm: bool) -> Learned:
    """The propensity score as terms, with a slope `by_arm` if the arm is a covariate.

    The treatment less its score is uncorrelated with every function of the covariates, so a term
    that the search missed then biases nothing to first order (Robins, Mark and Newey 1992).
    """
    treatment, arms = sample.treatment, np.arange(len(sample.arms))[:, None]
    is_by_arm = by_arm and len(arms) and treatment in sample.covariates
    centre = 0.0 if len(arms) else sample.centres.get(treatment, 0.0)

    def values(block: Block) -> Floats:
        predicted = score.predict(block.apart_from(treatment)) - centre
        if not is_by_arm:
            return predicted
        chances = np.vstack([1 - predicted.sum(axis=0), predicted])
        return np.vstack([predicted, chances * (block.columns[treatment] == arms)])

    names = [f"P({treatment} = {arm})" for arm in sample.arms]
    crossed = [f"{name}*{treatment}[{arm}]" for name, arm in zip(names, sample.arms, strict=True)]
    return Learned((*(names[1:] or [f"E({treatment})"]), *crossed * bool(is_by_arm)), values)
