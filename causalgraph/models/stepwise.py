"""Imbens and Rubin's selection of terms by likelihood ratio (Causal Inference, 2015)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from numbers import Real
from typing import Self

import numpy as np

from causalgraph.data.block import Block, Floats, Largest
from causalgraph.data.sample import Sample
from causalgraph.display.progress import working
from causalgraph.errors import MethodError
from causalgraph.models.basis import Basis, Term, as_names, features_of, read_terms
from causalgraph.models.fitted import Logistic, Response, Rows
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.models.model import Model

MOST_CANDIDATES = 1000
_MOST_LEVELS = 12  # of a category that enters products


@dataclass(frozen=True)
class Stepwise(Model):
    """A model whose terms enter one at a time, by their gain in twice the log-likelihood.

    It starts from the `basic` terms. Columns enter while the best gain is at least `linear`; then
    squares and products of the columns in the model, while it is at least `quadratic`. A
    category of more than 12 levels enters no product.

    >>> cg.Stepwise(basic=["age"])
    Stepwise(basic=('age',), linear=1.0, quadratic=2.71)
    """

    basic: Sequence[str] = ()
    linear: float = 1.0
    quadratic: float = 2.71

    def __post_init__(self) -> None:
        object.__setattr__(self, "basic", as_names(self.basic, "basic"))
        for threshold in (self.linear, self.quadratic):
            if not (isinstance(threshold, Real) and threshold >= 0):
                raise MethodError(f"Stepwise's thresholds must be 0 or more, not {threshold!r}.")

    def describe(self) -> str:
        return "a regression with terms chosen stepwise by likelihood ratio (Imbens and Rubin 2015)"

    def including(self, column: str) -> Self:
        return replace(self, basic=(*self.basic, column))

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        basic = Basis.of(read_terms(self.basic, sample.covariates), sample)
        with working("Choosing terms"):
            fits = fit_glms(sample, basic, responses)
            fits = _grow(sample, fits, read_terms(None, sample.informative), self.linear)
            mains = (term[0] for term in fits[0].basis.terms if len(term) == 1)
            columns = sorted(n for n in mains if len(sample.levels.get(n, ())) <= _MOST_LEVELS)
            products = list(combinations_with_replacement(columns, 2))
            return _grow(sample, fits, products, self.quadratic)


def _grow(sample: Sample, fits: list[Glm], terms: Sequence[Term], threshold: float) -> list[Glm]:
    if threshold == np.inf:
        return fits
    if len(terms) > MOST_CANDIDATES:
        raise MethodError(
            f"Stepwise would have {len(terms):,} terms to try, and the limit is "
            f"{MOST_CANDIDATES:,}. Raise `linear`, pass quadratic=float('inf'), or use Spline."
        )
    candidates = [term for term in terms if term not in fits[0].basis.terms]
    # Terms of numbers are one feature each, and their design serves every round.
    numbers = [term for term in candidates if not sample.levels.keys() & set(term)]
    singles = [(name,) for term in numbers for name in term]  # with these, products are centred
    features = [features_of(term, sample)[0] for term in dict.fromkeys([*numbers, *singles])]
    extra = Basis((), tuple(features), fits[0].basis.centres)
    is_logit = len(fits) == 1 and type(fits[0].response.family) is Logistic
    while candidates:
        known = _ceilings(sample, fits[0], extra) if is_logit and numbers else ()
        by_term = dict(zip(numbers, known, strict=False))
        ceilings = np.array([by_term.get(term, np.inf) for term in candidates])
        best, winner, grown, spent = threshold - 1e-9, None, fits, set()
        for at in np.argsort(-ceilings, kind="stable"):
            if ceilings[at] <= best:
                break
            trial = _with_term(sample, fits, candidates[at])
            gain = sum(old.deviance - new.deviance for old, new in zip(fits, trial, strict=True))
            # Of candidates that tie, the first in order wins, whatever the rounding.
            margin = 0 if winner is None else 1e-6 if at > winner else -1e-6
            if all(new.rank <= old.rank for old, new in zip(fits, trial, strict=True)):
                spent.add(int(at))  # it is redundant, and will stay so
            elif gain > best + margin:
                best, winner, grown = gain, int(at), trial
        if winner is None:
            break
        fits = grown
        candidates = [term for at, term in enumerate(candidates) if at not in {winner, *spent}]
    return fits


def _with_term(sample: Sample, fits: list[Glm], term: Term) -> list[Glm]:
    old = fits[0].basis
    basis = Basis.of([*old.terms, term], sample)
    starts = [old.embedded(fit.coef, basis) for fit in fits]
    # A new term can change which products are centred, and with that the coefficients' meaning.
    is_same = basis.centred.intersection(old.features) == old.centred
    is_warm = is_same and not any(fit.is_separated for fit in fits)
    return fit_glms(sample, basis, [fit.response for fit in fits], starts if is_warm else None)


def _ceilings(sample: Sample, fit: Glm, extra: Basis) -> Floats:
    """The most that each feature of `extra` could add to a logit, so that few need a refit.

    One linearised Newton step gives chances that meet the wider model's score equations. If they
    lie between 0 and 1, then by duality their divergence from the fit's own chances bounds the
    gain. That divergence is at most twice the score test, which is bound enough for a weak term.
    """

    def moments(block: Block) -> tuple[Floats, Floats, Floats, Largest, Largest]:
        design, values = fit.basis.design(block), extra.design(block).dense[1:]
        weighted = values * fit.curvature(block)
        return (
            values @ fit.residual(block)[0],
            design.sums(weighted),
            np.vecdot(weighted, values),
            Largest(np.maximum(values.max(axis=1), -values.min(axis=1))),
            Largest(design.quadratic(fit.inverse).max()),
        )

    score, crossed, squares, largest, leverage = sample.sum(moments)
    slopes = crossed @ fit.inverse
    explained = np.abs(np.vecdot(slopes, crossed))
    is_new = squares - explained > 1e-4 * squares
    step = is_new * score / np.where(is_new, squares - explained, 1)
    test = step * score
    # No row's linear predictor moves further than this, and a move of up to 1 leaves a chance.
    reach = np.abs(step) * (largest.value + np.sqrt(explained * leverage.value))
    close = np.flatnonzero(is_new & ((reach > 1) | (2 * test > test.max())))

    def divergence(block: Block) -> Floats:
        (chance,), values = fit.predict(block), extra.design(block).dense[1 + close]
        moves = step[close, None] * (values - fit.basis.design(block).times(slopes[close]))
        weight, rest = fit.weight(block), 1 - chance
        of_ones = _entropy(weight * chance, 1 + rest * moves)
        return of_ones + _entropy(weight * rest, 1 - chance * moves)

    ceilings = np.where(is_new, 2 * test, np.inf)
    ceilings[close] = 2 * sample.sum(divergence)
    return 1.001 * ceilings + 0.01


def _entropy(mass: Floats, ratios: Floats) -> Floats:
    """For each row of `ratios`, the relative entropy of a `mass` that is multiplied by them."""
    positive = ratios.clip(1e-300, np.inf)
    is_possible = (positive - ratios) @ mass < 1e-6  # a separated row's chance is only rounding
    return np.where(is_possible, (positive * np.log(positive)) @ mass, np.inf)
