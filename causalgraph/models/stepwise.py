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
        fits = fit_glms(
            sample, Basis.of(read_terms(self.basic, sample.covariates), sample), responses
        )
        fits = _grow(sample, fits, read_terms(None, sample.informative), self.linear)
        basis = fits[0].basis
        mains = (term[0] for term in basis.terms if len(term) == 1)
        columns = sorted(name for name in mains if len(sample.levels.get(name, ())) <= _MOST_LEVELS)
        return _grow(sample, fits, list(combinations_with_replacement(columns, 2)), self.quadratic)


def _grow(sample: Sample, fits: list[Glm], terms: Sequence[Term], threshold: float) -> list[Glm]:
    if threshold == np.inf:
        return fits
    if len(terms) > MOST_CANDIDATES:
        raise MethodError(
            f"Stepwise would have {len(terms):,} terms to try, and the limit is "
            f"{MOST_CANDIDATES:,}. Raise `linear`, pass quadratic=float('inf'), or use Spline."
        )
    candidates = [term for term in terms if term not in fits[0].basis.terms]
    while candidates:
        ceilings = _ceilings(sample, fits, candidates)
        best, winner, grown = threshold - 1e-9, None, fits
        for at in np.argsort(-ceilings, kind="stable"):
            if ceilings[at] <= best:
                break
            trial = _with_term(sample, fits, candidates[at])
            gain = sum(old.deviance - new.deviance for old, new in zip(fits, trial, strict=True))
            is_new = any(new.rank > old.rank for old, new in zip(fits, trial, strict=True))
            # Of candidates that tie, the first in order wins, whatever the rounding.
            margin = 0 if winner is None else 1e-6 if at > winner else -1e-6
            if is_new and gain > best + margin:
                best, winner, grown = gain, int(at), trial
        if winner is None:
            break
        fits = grown
        del candidates[winner]
    return fits


def _with_term(sample: Sample, fits: list[Glm], term: Term) -> list[Glm]:
    old = fits[0].basis
    basis = Basis.of([*old.terms, term], sample)
    starts = [old.embedded(fit.coef, basis) for fit in fits]
    # A new term can change which products are centred, and with that the coefficients' meaning.
    is_same = basis.centred.intersection(old.features) == old.centred
    is_warm = is_same and not any(fit.is_separated for fit in fits)
    return fit_glms(sample, basis, [fit.response for fit in fits], starts if is_warm else None)


def _ceilings(sample: Sample, fits: list[Glm], terms: list[Term]) -> Floats:
    """The most that each term could gain, from its score test: only possible winners are refitted.

    The test is the gain's quadratic approximation. It is widened by how far the step would move
    the rows, and given up where a few rows dominate the term.
    """
    fit, ceilings = fits[0], np.full(len(terms), np.inf)
    if len(fits) > 1 or type(fit.response.family) is not Logistic:
        return ceilings
    simple = [i for i, term in enumerate(terms) if not sample.levels.keys() & set(term)]
    features = [features_of(terms[i], sample)[0] for i in simple]
    singles = dict.fromkeys((factor,) for feature in features for factor in feature)
    extra = Basis((), tuple(dict.fromkeys([*features, *singles])), fit.basis.centres)

    def part(block: Block) -> tuple[Floats, Floats, Floats, Floats, Largest]:
        values = extra.design(block).dense[1 : 1 + len(features)]
        weighted = values * fit.curvature(block)
        crossed = fit.basis.design(block).sums(weighted)
        squares = np.multiply(weighted, values, out=weighted)
        cubes = np.einsum("ij,ij->i", squares, np.abs(values))
        score = values @ fit.residual(block)[0]
        return score, crossed, squares.sum(axis=1), cubes, Largest(squares.max(axis=1))

    score, crossed, squares, cubes, largest = sample.sum(part)
    left = squares - np.einsum("ij,ij->i", crossed @ fit.inverse, crossed)
    trusted = (left > 1e-4 * squares) & (largest.value < 0.1 * squares)
    step = np.abs(score[trusted] / left[trusted])
    moves = step * cubes[trusted] / squares[trusted]
    ceilings[np.array(simple, int)[trusted]] = step**2 * left[trusted] * (1 + moves) + 0.01
    return ceilings
