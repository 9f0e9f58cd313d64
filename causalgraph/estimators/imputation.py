"""Multiple imputation of covariates: from a request with blanks to several without."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.schema import Cells, in_order
from causalgraph.data.source import Completed
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.estimators.method import Fit, Request
from causalgraph.identification import Estimand
from causalgraph.models.chained import MOST_CATEGORIES, Outcome, Variable, imputations
from causalgraph.models.model import Model

_LEAST_IN_ARM = 30  # rows, for an arm to have models of its own
_LEAST_OBSERVED = 5
_MOST_AUXILIARY = 20


def imputable(request: Request) -> list[str]:
    """The columns whose blanks imputation would fill: the covariates, mediators and `by`."""
    estimand = request.estimand
    if not isinstance(estimand, Estimand):
        return []
    fixed = {*estimand.treatments, estimand.outcome, *estimand.instruments}
    return sorted({*estimand.columns, *request.options.groupings} - fixed)


@contextmanager
def offering_imputation(request: Request) -> Iterator[None]:
    """Add imputation to the ways out of an error about blanks, where it would work."""
    try:
        yield
    except DataError as error:
        blank, options = set(error.blank), request.options
        rest = blank.difference(imputable(request))
        if rest == blank or rest - {None if options.duration else request.estimand.outcome}:
            raise
        if request.source.table(error.blank).frame is None:
            raise
        raise DataError(f"{error} Or pass missing='impute' to keep every row.") from None


def completed(request: Request, prepare: Callable[[Request], object]) -> Iterator[Request]:
    """The request on each completed data set; or just once, if no covariate has a blank.

    `prepare` reads the rows as the method will, so that its refusals come before the slow part.
    """
    estimand, options = request.estimand, request.options
    if not isinstance(estimand, Estimand):
        raise MethodError(
            f"missing='impute' has no model for the rows of a {estimand.strategy} design, which "
            "are not alike and independent. Pass missing='drop', or impute the data yourself and "
            "combine the effects with cg.pool."
        )
    covariates = imputable(request)
    roles = [*estimand.columns, options.duration, options.weights, *options.design_columns]
    names = list(dict.fromkeys([*filter(None, roles), *covariates]))
    auxiliary = _auxiliary(estimand, covariates, names)
    frame = request.source.table(names, auxiliary, options.design_columns).frame
    if frame is None:
        raise MethodError(
            "missing='impute' needs all rows at once, and these data are read a part at a time. "
            "Load the study's columns into a pandas frame, or pass missing='drop'."
        )
    weights = Cells(frame[options.weights]).numbers() if options.weights else np.ones(len(frame))
    is_blank = frame[names].isna() & (weights != 0)[:, None]  # the other rows are left out anyway
    gappy = [name for name in names if is_blank[name].any()]
    _require_imputable(request, is_blank[gappy].sum().to_dict(), covariates)
    request = request.with_options(missing="weight" if estimand.outcome in gappy else "error")
    # Any values will do for `prepare`, and for rows with no weight.
    rough = {
        name: frame[name].where(
            is_blank[name] & (name not in covariates), frame[name].ffill().bfill()
        )
        for name in names
        if frame[name].hasnans
    }
    gappy = [name for name in gappy if name in covariates]
    if empty := [name for name in gappy if rough[name].hasnans]:
        raise DataError(f"Every value of {listing(empty)} is missing. Check the column.")
    unimputed = replace(request, source=Completed(request.source, rough))
    if not gappy:
        yield unimputed if rough else request
        return
    prepare(unimputed)
    rows = np.flatnonzero(weights != 0)
    labels = options.labels or {}
    blanks = tuple(f"{labels.get(name, name)} ({is_blank[name].sum():,} blank)" for name in gappy)
    for donors in _donors(request, frame.iloc[rows], gappy):
        columns = dict(rough)
        for name in gappy:
            taken = np.arange(len(frame))
            taken[rows] = rows[donors[name]]
            columns[name] = rough[name].iloc[taken].set_axis(frame.index)
        yield replace(request, source=Completed(request.source, columns, blanks))


def reusable(request: Request, fit: Fit) -> Any:
    """The analysis with the terms that a fit chose, if they can serve other imputations too.

    Held-out predictions cannot, since they belong to the values that they were made from.
    """
    method: Any = request.method
    if request.estimand.strategy != "backdoor" or not hasattr(type(fit), "frozen"):
        return None
    is_built_in = all(isinstance(model, Model) for model in method.models())
    if method.is_textbook or not is_built_in or getattr(method, "folds", None):
        return None
    return fit.frozen  # type: ignore[attr-defined]


def _auxiliary(estimand: Estimand, covariates: list[str], taken: list[str]) -> list[str]:
    """Other measured nodes that tell of the covariates: their Markov blanket in the graph."""
    dag = estimand.graph.dag
    known = [name for name in covariates if name in dag.parents]
    family = {*known, *(child for name in known for child in dag.children[name])}
    blanket = family.union(*(dag.parents[name] for name in family)) & estimand.graph.measured
    return sorted(blanket.difference(taken))[:_MOST_AUXILIARY]


def _require_imputable(request: Request, blanks: Mapping[Any, int], covariates: list[str]) -> None:
    outcome, duration = request.estimand.outcome, request.options.duration
    allowed = covariates if duration else [*covariates, outcome]
    if refused := [f"{name} ({count:,})" for name, count in blanks.items() if name not in allowed]:
        censor = " A row whose fate is unknown is censored when it was last seen."
        raise DataError(
            f"There are missing values in {listing(refused)}, and only covariates are imputed. "
            "Take those rows out of the data, say what a blank stands for with fill=, or pass "
            "missing='drop' to use the complete rows."
            + censor
            * bool(duration and {outcome, duration} & blanks.keys())
        )


def _donors(request: Request, frame: pd.DataFrame, gappy: list[str]) -> Iterator[dict[str, Ints]]:
    """For each imputation and column with blanks, the row whose value each row takes."""
    estimand, options = request.estimand, request.options
    labels = list(filter(None, [options.survey_strata, options.cluster]))
    coded = {*options.categorical, *labels}
    variables = {name: _variable(frame[name], name in coded) for name in sorted(frame.columns)}
    cluster = frame.groupby(labels, observed=True).ngroup().to_numpy() if options.cluster else None
    if options.cluster not in estimand.columns:
        variables.pop(options.cluster or "", None)
    # The draws follow this order, and so not that of the rows.
    keys = [each.values for each in variables.values()]
    order = np.lexsort([*([_variable(frame[labels[-1]], True).values] if labels else []), *keys])
    outcomes = _outcomes(
        variables.pop(estimand.outcome), variables.pop(options.duration or "", None)
    )
    arms = _arms(variables[estimand.treatments[0]].values)
    for name in list(variables):
        if (problem := _problem(name, variables[name], arms)) and name in gappy:
            raise DataError(problem)
        if problem:
            del variables[name]
    known: dict[str, Ints] = {name: np.arange(len(frame)) for name in gappy}
    if cluster is not None:
        variables |= _from_clusters(variables, outcomes, cluster, known)

    rng, chains = np.random.default_rng(options.seed), []
    for arm in np.unique(arms):
        rows = order[arms[order] == arm]
        own = [
            Variable(v[rows], c, None if k is None else k[rows]) for v, c, k in variables.values()
        ]
        ends = [Outcome(y[rows], None if time is None else time[rows]) for y, time in outcomes]
        chains.append((rows, imputations(own, ends, rng)))
    for _ in range(options.imputations):
        donors = {name: np.empty(len(frame), int) for name in gappy}
        for rows, chain in chains:
            for name, drawn in zip(variables, next(chain), strict=True):
                if name in donors:
                    donors[name][rows] = known[name][rows[drawn]]
        yield donors


def _variable(column: pd.Series[Any], is_coded: bool) -> Variable:
    cells = Cells(column)
    if not (cells.is_text or is_coded):
        return Variable(np.where(np.isfinite(numbers := cells.numbers()), numbers, np.nan))
    levels = in_order({*cells.coded()[1]})
    return Variable(
        cells.mapped({level: float(at) for at, level in enumerate(levels)}, np.nan), True
    )


def _outcomes(outcome: Variable, duration: Variable | None) -> list[Outcome]:
    """With a duration, each way in which follow-up ends is an outcome, and so is censoring."""
    if duration is None and not outcome.is_category:
        return [Outcome(outcome.values)]
    values, time = outcome.values, duration and duration.values
    levels = np.unique(values[~np.isnan(values)])
    levels = levels[1:] if duration is None and len(levels) == 2 else levels[:MOST_CATEGORIES]
    return [Outcome(np.where(np.isnan(values), np.nan, values == each), time) for each in levels]


def _arms(treatment: Floats) -> Ints:
    """The groups that are imputed apart. Small arms, or doses, are one, with it as a covariate."""
    _, arms, counts = np.unique(treatment, return_inverse=True, return_counts=True)
    is_small = counts < _LEAST_IN_ARM
    if np.count_nonzero(~is_small) > 8 or 2 * counts[is_small].sum() > len(arms):
        return 0 * arms
    return np.where(is_small[arms], counts.argmax(), arms)


def _problem(name: str, variable: Variable, arms: Ints) -> str:
    """Why a variable's blanks cannot be imputed; nothing if they can."""
    is_seen = ~np.isnan(variable.values)
    if is_seen.all():
        return ""
    if (least := np.bincount(arms, is_seen)[np.unique(arms)].min()) < _LEAST_OBSERVED:
        return (
            f"In one treatment group only {least:.0f} rows have a value of {name!r}, too few to "
            "impute the others from. Say what a blank stands for with fill=, or do without it."
        )
    if variable.is_category and np.nanmax(variable.values) >= MOST_CATEGORIES:
        return (
            f"The column {name!r} has more than {MOST_CATEGORIES} levels, too many to impute. "
            f"Group them, or make a blank a level of its own with fill={ {name: 'unknown'} }."
        )
    return ""


def _from_clusters(
    variables: Mapping[str, Variable],
    outcomes: list[Outcome],
    cluster: Ints,
    known: dict[str, Ints],
) -> dict[str, Variable]:
    """What a row's cluster tells of it: the others' means, or the very value that they all share.

    `known` is given, for each blank of a shared value, a row of the cluster that has it.
    """
    found, averaged = {}, [each.values for each in outcomes[:3]]
    for name in known:
        values = variables[name].values
        seen = np.flatnonzero(~np.isnan(values))
        holder = np.full(cluster.max() + 1, -1)
        holder[cluster[seen]] = seen
        has_mates = 2 * np.count_nonzero(holder >= 0) <= len(seen)
        if has_mates and (values[seen] == values[holder[cluster[seen]]]).all():
            known[name] = np.where(holder[cluster] < 0, known[name], holder[cluster])
            found[name] = variables[name]._replace(values=values[known[name]], cluster=cluster)
        elif variables[name].is_category:
            averaged += [np.where(np.isnan(values), np.nan, values == k) for k in range(1, 4)]
        else:
            averaged.append(values)
    for at, values in enumerate(averaged):
        is_seen, centred = ~np.isnan(values), np.nan_to_num(values - np.nanmean(values))
        others = np.bincount(cluster, is_seen)[cluster] - is_seen
        means = (np.bincount(cluster, centred)[cluster] - centred) / (others + 1)
        found[f"(cluster mean {at})"] = Variable((means / (centred.std() or 1)).round(6))
    return found
