"""A test that two columns are independent given others, whatever their kinds.

Each is fitted on the others by `Auto`. If they are independent, the product of their residuals
has a mean of zero, even where one of the two fits is wrong: the generalised covariance measure of
Shah and Peters (2020).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError
from causalgraph.inference.covariance import standard_error
from causalgraph.models import Auto
from causalgraph.models.fitted import Family, Fitted, Logistic, Response
from causalgraph.models.model import fit_models
from causalgraph.refutation.check import p_beyond

_MOST_LEVELS = 12
_LEAST_ROWS = 20
_LEAST_FREE = 0.25  # a fit that uses up more of the rows is as good as exact
# A correlation this small is what two imperfect fits leave, and no number of rows makes it count.
_NEGLIGIBLE = 0.01
_ABSOLUTE_SHARE = 0.2  # of the error rate, for links that rise and then fall


class Dependence(NamedTuple):
    """The clearest correlation between two columns' residuals."""

    correlation: float
    p_value: float


@dataclass(frozen=True, eq=False)
class Residuals:
    """A column's residuals on some others, scaled to a variance of 1."""

    linear: list[Floats]  # of a number, or of each of a category's commonest levels
    absolute: list[Floats]  # of the size of a number's residual
    free: float  # the residual degrees of freedom, as a share of the rows

    @staticmethod
    def of(sample: Sample, column: str, given: tuple[str, ...]) -> Residuals:
        block, sample = sample.whole("A test"), replace(sample, covariates=given)
        values = block.columns[column]
        levels, counts = np.unique(values, return_counts=True)
        if len(block) < _LEAST_ROWS:
            raise DataError("too few rows")
        is_number = column not in sample.levels and len(levels) > 2
        common = [1] if len(levels) == 2 else np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        parts = [values - values.mean()] if is_number else [values == levels[i] for i in common]
        responses = [
            _response(sample, 1.0 * part, is_number) for part in parts if np.ptp(1.0 * part)
        ]
        if not responses:
            raise DataError(f"{column} is constant")
        fits = fit_models(Auto(), sample, responses, "outcome")
        linear = _scaled_residuals(sample, fits, responses)
        free = 1 - sample.gather(fits[0].leverage).mean()
        if not linear or free < _LEAST_FREE:
            raise DataError(f"nothing is left of {column}")
        absolute = []
        if is_number:
            size = [_response(sample, np.abs(linear[0]), True)]
            fits = fit_models(fits[0].frozen(), sample, size, "outcome")
            absolute = _scaled_residuals(sample, fits, size)
        return Residuals(linear, absolute, free)


def dependence(sample: Sample, a: Residuals, b: Residuals) -> Dependence:
    """Test each pair of residuals, and correct the smallest p-value for their number."""
    linear = list(product(a.linear, b.linear))
    absolute = [*product(a.linear, b.absolute), *product(a.absolute, b.linear)]
    free, found = min(a.free, b.free), []
    shares = 1 - _ABSOLUTE_SHARE * bool(absolute), _ABSOLUTE_SHARE
    for pairs, share in zip((linear, absolute), shares, strict=True):
        for pair in pairs:
            r, p = _correlated(sample, pair, free)
            found.append(Dependence(r, min(p * len(pairs) / share, 1)))
    return min(found, key=lambda each: (each.p_value, -abs(each.correlation)))


def _correlated(sample: Sample, pair: tuple[Floats, Floats], free: float) -> Dependence:
    weight, products = sample.gather(lambda block: block.w), pair[0] * pair[1]
    weight = weight / weight.sum()
    correlation = float(weight @ products)
    influence = _by_position(sample, weight * (products - correlation))
    se, df = standard_error(sample, lambda block: influence[block.row])
    # Rare levels that happen never to meet show too little variance of their own.
    se = max(se, np.sqrt(weight @ weight)) / np.sqrt(free)
    df = df if sample.is_clustered else sample.n * free
    return Dependence(correlation, p_beyond(correlation, _NEGLIGIBLE, se, df))


def _scaled_residuals(
    sample: Sample, fits: list[Fitted], responses: list[Response]
) -> list[Floats]:
    """The scaled residuals of the fits that leave any."""
    weight, found = sample.gather(lambda block: block.w), []
    for fit, response in zip(fits, responses, strict=True):
        values = sample.gather(response.values)
        residual = values - sample.gather(fit.predict)[0]
        variance = np.average(residual**2, weights=weight)
        if variance > (1e-3 if isinstance(response.family, Logistic) else 1e-12) * values.var():
            found.append(residual / np.sqrt(variance))
    return found


def _response(sample: Sample, values: Floats, is_number: bool) -> Response:
    placed = _by_position(sample, values)
    return Response("a column", Family() if is_number else Logistic(), lambda b: placed[b.row])


def _by_position(sample: Sample, values: Floats) -> Floats:
    placed = np.zeros(sample.n_given)
    placed[sample.gather(lambda block: block.row)] = values
    return placed
