"""The effect within each level of a column, for any method, and the test that they differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.prepare import survey
from causalgraph.data.schema import Cells, in_order, refuse_gaps
from causalgraph.data.source import Subgroup
from causalgraph.display.progress import progress
from causalgraph.errors import CausalGraphError, DataError, MethodError
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.inference import quantile
from causalgraph.estimators.request import Request
from causalgraph.identification import Estimand, adjustment_problem

MOST_GROUPS = 100


def with_groups(request: Request, column: str) -> Effect:
    """The whole effect, with the effect in each level of the column in its `groups`."""
    _require_fixed(request, column)
    _, _, tallies = survey(request.source.table([column]), [column], {column})
    dropping = [column] if request.options.missing == "drop" else []
    refuse_gaps(tallies, dropping, "Fill them in, or pass missing='drop' to put them in no group.")
    levels, missing = tallies[column].levels, tallies[column].missing
    if levels is None or not 2 <= len(levels) <= MOST_GROUPS:
        count = "very many" if levels is None else len(levels)
        raise DataError(
            f"by={column!r} needs from 2 to {MOST_GROUPS} levels, and the column has {count}. "
            "Choose another, or group its values first."
        )
    whole = request.answer()
    groups = {
        level: _within(whole, column, level) for level in progress(in_order(levels), "Groups")
    }
    caveats = [f"Where {column} = {level}: {c}" for level, e in groups.items() for c in e.caveats]
    notes = [f"{missing:,} rows lack {column}, and are in no group."] if missing else []
    return replace(
        whole,
        groups=MappingProxyType(groups),
        groups_p_value=equality_p_value(list(groups.values())),
        caveats=(*whole.caveats, *caveats),
        notes=(*whole.notes, *notes),
    )


def _require_fixed(request: Request, column: str) -> None:
    estimand = request.estimand
    if column in (estimand.treatment, estimand.outcome):
        raise MethodError(f"by={column!r} is the treatment or the outcome. Name another column.")
    if isinstance(estimand, Estimand) and (problem := adjustment_problem(estimand, [column])):
        raise MethodError(
            f"by={column!r} would bias the effects within its levels: {problem} "
            "Group by something that was fixed before the treatment."
        )


def _within(whole: Effect, column: str, level: Any) -> Effect:
    request = whole.request
    source = Subgroup(
        request.source, column, lambda f: Cells(f[column]).mapped({level: True}, False)
    )
    try:
        effect = replace(request, source=source, options=replace(request.options, by=None)).answer()
    except CausalGraphError as error:
        raise type(error)(
            f"Where {column} = {level}: {error} Or merge that level, or leave its rows out."
        ) from error
    if effect.comparison.lower() != whole.comparison.lower():
        raise DataError(
            f"Where {column} = {level}, the data compare {effect.comparison}, not "
            f"{whole.comparison}. Merge that level with another, or leave its rows out."
        )
    return replace(effect, population=f"{effect.population}, where {column} = {level}")


def equality_p_value(effects: Sequence[Effect]) -> float:
    """The p-value of Wald's test that the effects are equal. Clusters may span the groups."""
    from scipy.special import chdtrc

    # The intervals know of few rows, few clusters and weak instruments, and `se` does not.
    ends = np.array([(effect.value, *effect.ci) for effect in effects])
    with np.errstate(divide="ignore"):
        ends = ends if effects[0].scale == "difference" else np.log(ends)
    is_bounded = np.isfinite(ends).all(axis=1)
    if is_bounded.sum() < 2:
        return 1.0
    effects, (values, low, high) = list(compress(effects, is_bounded)), ends[is_bounded].T
    errors = (high - low) / (2 * quantile(effects[0].level))
    correlation, clusters = np.eye(len(effects)), 0
    shared = [effect.by_cluster for effect in effects if effect.by_cluster is not None]
    if len(shared) == len(effects):
        influence = pd.concat(shared, axis=1).fillna(0).to_numpy()
        influence = influence / np.maximum(np.linalg.norm(influence, axis=0), 1e-300)
        correlation, clusters = influence.T @ influence, len(influence)
    steps = np.diff(np.eye(len(effects)), axis=0)
    covariance, gaps = steps @ (correlation * np.outer(errors, errors)) @ steps.T, steps @ values
    if not (df := np.linalg.matrix_rank(covariance)):
        return float(np.allclose(gaps, 0))
    statistic = gaps @ np.linalg.pinv(covariance) @ gaps
    if clusters:  # Hotelling's correction: a covariance from few clusters inflates the statistic
        statistic *= max(clusters - df, 1) / max(clusters - 1, 1)
    return float(chdtrc(df, statistic))
