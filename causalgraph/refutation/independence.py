"""A test that two columns are independent given others, whatever their kinds.

Each is fitted on the others by `Auto`. If they are independent, the product of their residuals
has a mean of zero, even where one of the two fits is wrong: the generalised covariance measure of
Shah and Peters (2020).

A shape that both fits miss, such as a step, also correlates a row's two residuals. Unlike a true
link, it correlates each with the other residual of nearby rows, which is how it is removed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError
from causalgraph.inference.covariance import standard_error
from causalgraph.models import Auto
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, Response
from causalgraph.models.fitting import fit_models
from causalgraph.refutation.check import p_beyond

_MOST_LEVELS = 12
_LEAST_ROWS = 20
_LEAST_FREE = 0.25  # a fit that uses up more of the rows is as good as exact
# A correlation this small is what two imperfect fits leave, and no number of rows makes it count.
_NEGLIGIBLE = 0.01
_ABSOLUTE_SHARE = 0.2  # of the error rate, for links that rise and then fall
_NEIGHBOURS = 8
_MOST_NEAR_COLUMNS = 5  # in more, a row has no near neighbours
_MOST_SHAPES = 5
_CLEAR = 2.0  # standard errors

Pair = tuple[Floats, Floats]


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


def dependence(sample: Sample, a: Residuals, b: Residuals, given: tuple[str, ...]) -> Dependence:
    """Test each pair of residuals, and correct the smallest p-value for their number."""
    linear = list(product(a.linear, b.linear))
    absolute = [*product(a.linear, b.absolute), *product(a.absolute, b.linear)]
    free, found = min(a.free, b.free), []
    for pairs, share in [
        (linear, 1 - _ABSOLUTE_SHARE * bool(absolute)),
        (absolute, _ABSOLUTE_SHARE),
    ]:
        for pair in pairs:
            r, p = _correlated(sample, pair, free)
            if p * len(pairs) / share < 0.05:
                local, kept = _without_shared_shapes(sample, pair, given)
                p = max(p, _correlated(sample, local, free * kept).p_value)
            found.append(Dependence(r, min(p * len(pairs) / share, 1)))
    return min(found, key=lambda each: (each.p_value, -abs(each.correlation)))


def _correlated(sample: Sample, pair: Pair, free: float) -> Dependence:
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


def _without_shared_shapes(
    sample: Sample, pair: Pair, given: tuple[str, ...]
) -> tuple[Pair, float]:
    """The residuals without the shapes that they share, and the share of their information kept."""
    (a, b), kept = pair, 1.0
    sign = np.sign(a @ b)
    for _ in range(_MOST_SHAPES):
        found = (
            (_shared(sign * a, b, near), near) for near in _neighbourhoods(sample, pair, given)
        )
        shared, near = max(found, key=lambda each: each[0], default=(0, np.empty(0, int)))
        if not shared:
            break
        a, b, kept = _less_local(a, near), _less_local(b, near), kept / (1 + 2 / _NEIGHBOURS)
    return (a, b), kept


def _shared(a: Floats, b: Floats, near: Ints) -> float:
    """The covariance of each residual with its neighbours' other one; 0 unless clearly positive."""
    products = a * b[near].mean(axis=1) + b * a[near].mean(axis=1)
    # Each product occurs in the terms of two rows, which doubles the variance of their mean.
    is_clear = products.mean() > _CLEAR * products.std() * np.sqrt(2 / len(a))
    return float(products.mean() / 2) if is_clear else 0.0


def _less_local(residual: Floats, near: Ints) -> Floats:
    """Each residual less its neighbours' median, winsorised for the rows beside a step."""
    left = residual - np.median(residual[near], axis=1)
    left = left.clip(*np.quantile(left, [0.1, 0.9]))
    return (left - left.mean()) / (left.std() or 1)  # type: ignore[no-any-return]


def _neighbourhoods(sample: Sample, pair: Pair, given: tuple[str, ...]) -> Iterator[Ints]:
    """Each row's nearest: by each number column, again within the categories, and then by all."""
    columns = {name: sample.whole("A test").columns[name] for name in given}
    numbers = [n for n in given if n not in sample.levels and len(np.unique(columns[n])) > 2]
    if not numbers:
        return
    codes = [_recoded(columns[name], np.abs(pair[0])) for name in given if name not in numbers]
    points = np.array([(columns[n] - columns[n].mean()) / columns[n].std() for n in numbers])
    # Ties are broken at random, in an order that follows the rows' values and not their places.
    order = np.lexsort(np.round([*points, *np.abs(pair)], 6))
    points[:, order] += 1e-5 * np.random.default_rng(0).random(points.shape)
    steps = np.setdiff1d(np.arange(_NEIGHBOURS + 1) - _NEIGHBOURS // 2, 0)
    for within in [[], codes] if codes else [[]]:
        for column in points:
            order = np.lexsort([column, *within])
            yield order.take(np.argsort(order)[:, None] + steps, mode="wrap")
    if 1 < len(points) <= _MOST_NEAR_COLUMNS:
        from scipy.spatial import KDTree

        spots = np.array([*points, *codes]).T
        yield np.asarray(KDTree(spots).query(spots, _NEIGHBOURS + 1)[1])[:, 1:]


def _recoded(column: Floats | Ints, values: Floats) -> Ints:
    """Levels numbered by their mean value, so that their labels decide no row's neighbours."""
    level = np.unique(column, return_inverse=True)[1]
    return np.argsort(np.argsort(np.bincount(level, values) / np.bincount(level)))[level]
