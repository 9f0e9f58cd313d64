"""A test that two columns are independent given others, whatever their kinds.

Each is fitted on the others by splines. If they are independent, the product of their residuals
has a mean of zero, even where one of the two fits is wrong (Shah and Peters 2020).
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
from causalgraph.models import Spline
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.fitting import fit_models
from causalgraph.models.glm import Glm
from causalgraph.models.newton import PSEUDO_ROWS, fit_glms
from causalgraph.refutation.draws import beyond
from causalgraph.refutation.neighbours import Pair, less_shared_shapes

_MOST_LEVELS = 12
_LEAST_ROWS = 20
_MOST_BENDS = 100
# A correlation this small is what two imperfect fits leave, and no number of rows makes it count.
_NEGLIGIBLE = 0.01
_BENT_SHARE = 0.2  # of the error rate, for links that rise and then fall


class Dependence(NamedTuple):
    """The clearest correlation between two columns' residuals."""

    correlation: float
    p_value: float


@dataclass(frozen=True, eq=False)
class Residuals:
    """What some columns leave unexplained of another, scaled to a variance of 1."""

    straight: list[Floats]  # of a number, or of each of a category's commonest levels
    bent: list[Floats]  # of a number's distance from its fit
    spare: float  # the share of the rows that the fit did not use up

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
        fits = _flexible(sample, responses)
        straight = _left(sample, fits)
        spare = 1 - fits[0].rank / len(block)
        if not straight or spare < 0.2:
            raise DataError(f"nothing is left of {column}")
        distance = [_response(sample, np.abs(straight[0]), True)]
        bent = _left(sample, fit_glms(sample, fits[0].basis, distance)) if is_number else []
        return Residuals(straight, bent, spare)


def dependence(sample: Sample, a: Residuals, b: Residuals, given: tuple[str, ...]) -> Dependence:
    """Test each pair of residuals, and correct the smallest p-value for their number."""
    straight = list(product(a.straight, b.straight))
    bent = [*product(a.straight, b.bent), *product(a.bent, b.straight)]
    spare, found = min(a.spare, b.spare), []
    for pairs, share in [(straight, 1 - _BENT_SHARE * bool(bent)), (bent, _BENT_SHARE)]:
        for pair in pairs:
            r, p = _correlated(sample, pair, spare)
            if p * len(pairs) / share < 0.05:
                local, kept = less_shared_shapes(sample, pair, given)
                p = max(p, _correlated(sample, local, spare * kept).p_value)
            found.append(Dependence(r, min(p * len(pairs) / share, 1)))
    return min(found, key=lambda each: (each.p_value, -abs(each.correlation)))


def _correlated(sample: Sample, pair: Pair, spare: float) -> Dependence:
    weight, products = sample.gather(lambda block: block.w), pair[0] * pair[1]
    weight = weight / weight.sum()
    correlation = float(weight @ products)
    influence = _by_position(sample, weight * (products - correlation))
    se, df = standard_error(sample, lambda block: influence[block.row])
    # Rare levels that happen never to meet show too little variance of their own.
    se = max(se, np.sqrt(weight @ weight)) / np.sqrt(spare)
    df = df if sample.is_clustered else sample.n * spare
    return Dependence(correlation, beyond(correlation, _NEGLIGIBLE, se, df))


def _flexible(sample: Sample, responses: list[Response]) -> list[Glm]:
    fits: list[Glm] = fit_models(Spline(), sample, responses, "outcome")  # type: ignore[assignment]
    basis = fits[0].basis
    # A test can see a shape too slight to matter to an estimate, so it needs more knots.
    bends = min(_MOST_BENDS, sample.n // 40) // max(len(basis.knots), 1)
    if not basis.knots or (count := min(int(sample.n ** (1 / 3)), 2 + bends)) <= 5:
        return fits
    shares, columns = np.linspace(0.01, 0.99, count), sample.whole("A test").columns
    knots = {
        name: max(own, np.unique(np.quantile(columns[name], shares)), key=len)
        for name, own in basis.knots.items()
    }
    return fit_glms(sample, replace(basis, knots=knots), responses, pseudo_rows=PSEUDO_ROWS)


def _left(sample: Sample, fits: list[Glm]) -> list[Floats]:
    """The scaled residuals of the fits that leave any."""
    weight, found = sample.gather(lambda block: block.w), []
    for fit in fits:
        values = sample.gather(fit.response.values)
        residual = values - sample.gather(fit.predict)[0]
        variance = np.average(residual**2, weights=weight)
        if variance > (1e-3 if isinstance(fit.response.family, Logistic) else 1e-12) * values.var():
            found.append(residual / np.sqrt(variance))
    return found


def _response(sample: Sample, values: Floats, is_number: bool) -> Response:
    placed = _by_position(sample, values)
    return Response("a column", Family() if is_number else Logistic(), lambda b: placed[b.row])


def _by_position(sample: Sample, values: Floats) -> Floats:
    placed = np.zeros(sample.n_given)
    placed[sample.gather(lambda block: block.row)] = values
    return placed
