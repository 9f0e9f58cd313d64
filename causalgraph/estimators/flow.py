"""The flow of rows from the data to an estimate: which may be chosen, and which were lost."""

from __future__ import annotations

from typing import Any

import pandas as pd

from causalgraph.data.schema import Tally, survey
from causalgraph.data.source import criteria_of
from causalgraph.errors import MethodError
from causalgraph.estimators.method import Fit, Options, Request
from causalgraph.identification import Estimand, adjustment_problem


def require_baseline(estimand: Any, options: Options) -> None:
    """Raise if choosing rows by the columns of `where` or `by` would bias the effect."""
    estimand = getattr(estimand, "estimand", estimand)  # a network's, of one unit
    chosen = list(options.where or ())
    roles = {*getattr(estimand, "treatments", [estimand.treatment]), estimand.outcome}

    def problem(columns: list[str]) -> str | None:
        is_graphical = columns and isinstance(estimand, Estimand)
        # A negative control need not be in the graph.
        is_known = is_graphical and estimand.outcome in estimand.graph.nodes
        return adjustment_problem(estimand, columns) if is_known else None

    if named := [column for column in chosen if column in roles]:
        raise MethodError(
            f"where= names {named[0]!r}, the treatment or the outcome, and rows chosen by those "
            "would bias the effect. To compare two of several levels, pass treated= and control=."
        )
    if why := problem(chosen):
        raise MethodError(
            f"where= would bias the effect: {why} Choose rows by something that was fixed before "
            "the treatment."
        )
    for column in options.groupings:
        if column in roles:
            raise MethodError(
                f"by={column!r} is the treatment or the outcome. Name another column."
            )
        if why := problem([*chosen, column]):
            raise MethodError(
                f"by={column!r} would bias the effects within its levels: {why} "
                "Group by something that was fixed before the treatment."
            )


def not_eligible(request: Request) -> int:
    """How many rows `where` left out. A subgroup counts only its own rows."""
    return 0 if request.subgroup else sum(each.counts[1] for each in criteria_of(request.source))


def flow_of(request: Request, fit: Fit) -> pd.DataFrame:
    """By step: the `rows` that it concerns, and how many are `left` after it."""
    given = getattr(fit, "given", None) or fit.sample
    criteria = [] if request.subgroup else criteria_of(request.source)
    lost = {f"not eligible (needs: {each.words})": each.counts[1] for each in criteria}
    if criteria and (repeats := criteria[-1].counts[0] - fit.n - fit.n_dropped):
        lost["further rows of a unit"] = repeats
    unusable = incomplete = min(given.n_given - given.n, fit.n_dropped)
    if unusable and given.is_weighted:
        is_dropping = request.options.missing == "drop"
        incomplete = min(given.n_given - _tallies(request)[0], unusable) * is_dropping
    rest = "trimmed or unmatched" if getattr(fit, "restrictions", ()) else "not used by the method"
    dropped = {"with missing values": incomplete, "with a weight of 0": unusable - incomplete}
    dropped[rest] = fit.n_dropped - unusable
    lost |= {step: rows for step, rows in dropped.items() if rows}
    steps = {"read": (left := fit.n + sum(lost.values()), left)}
    for step, rows in lost.items():
        left -= rows
        steps[step] = rows, left
    steps["used"] = left, left
    return pd.DataFrame(list(steps.values()), pd.Index(steps, name="step"), ["rows", "left"])


def blanks_of(request: Request) -> pd.Series[int]:
    """The number of missing values in each of the study's columns, among the eligible rows."""
    return pd.Series({name: t.missing for name, t in _tallies(request)[1].items()}, name="missing")


def _tallies(request: Request) -> tuple[int, dict[str, Tally]]:
    options = request.options
    named = [*request.estimand.columns, options.duration, options.weights, *options.design_columns]
    names = list(dict.fromkeys(filter(None, named)))
    table = (request.subgroup or request.source).table(names, identifiers=options.design_columns)
    return survey(table, names, ())[1:]
