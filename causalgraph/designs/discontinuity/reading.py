"""From a request to the two sides of its cutoff."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime, time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.prepare import open_questions, prepare
from causalgraph.data.questions import refuse_open
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, require_numbers, survey
from causalgraph.designs.compliers import treatment_amount
from causalgraph.designs.discontinuity.bandwidth import SIDE_NAMES
from causalgraph.designs.discontinuity.sides import Side, Sides
from causalgraph.errors import Caveat, DataError
from causalgraph.estimators.method import Request
from causalgraph.identification import Discontinuity

DAY = pd.Timedelta(days=1)
_SIDE = "[side of the cutoff]"
_NEAREST = 50  # rows on each side that those at the cutoff are compared with
_RULES = {">=": "reaching", ">": "exceeding", "<=": "being at most", "<": "being below"}


class Rows(NamedTuple):
    """A discontinuity's checked rows."""

    sample: Sample
    sides: Sides
    baseline: float  # the outcome next to the cutoff, which the sides' outcomes are measured from
    comparison: str
    caveats: tuple[Caveat, ...]


def read_rows(request: Request) -> Rows:
    """Check the columns, and sort the rows to their sides."""
    design, options = request.estimand, request.options
    running, cutoff = design.running, design.cutoff_in_words
    labels = [name for name in [options.cluster] if name is not None]
    columns = [*design.columns, *filter(None, [options.weights]), *labels]
    # A cutoff that names no zone is on the column's own clock.
    local = [running] if isinstance(design.cutoff, datetime) and not design.cutoff.tzinfo else []
    table = request.source.table(list(dict.fromkeys(columns)), identifiers=labels, local=local)
    frame = table.whole("LocalPolynomial")
    tallies = survey(table, [running], set())[2]
    refuse_open(open_questions(table, tallies, options, None, running, ()))
    if not isinstance(design.cutoff, datetime):
        require_numbers(running, tallies[running])
    x = _from_cutoff(frame[running], design.cutoff)
    _require_both_sides(frame, x, request)
    _require_clear_day(design, x)
    # The running variable may serve as the clusters too, so its own column stays as it is.
    offset = running if running not in (options.cluster, options.weights) else f"{running} - cutoff"
    frame[offset], frame[_SIDE] = x, x > 0
    treatment = design.treatment or _SIDE
    sample = prepare(
        request.source.with_rows(frame), options, treatment, design.outcome, [], numbers=[offset]
    )
    block = sample.whole("LocalPolynomial")
    baseline = float(block.y[np.abs(block.columns[offset]).argmin()])
    values = [block.y - baseline]
    comparison = f"{options.label(running)} {_RULES[design.treated_if or '>=']} {cutoff}"
    if design.treatment:
        amount, comparison = treatment_amount(sample, options)
        values.append(amount(block))
    order = np.argsort(x := block.columns[offset])
    cluster = block.cluster[order] if sample.is_clustered else None
    line = Side(x[order], np.array(values).take(order, axis=1), block.w[order], cluster)
    sides, notes, caveats = _parted(line, design)
    sample = replace(sample, notes=(*sample.notes, *notes))
    return Rows(sample, sides, baseline, comparison, caveats)


def _parted(line: Side, design: Discontinuity) -> tuple[Sides, list[str], tuple[Caveat, ...]]:
    """The sides of the cutoff, with what a reader should know of the rows exactly at it."""
    if not (count := np.count_nonzero(line.distance == 0)):
        return line.split(0.0), [], ()
    leaning, why = _leaning(line), ""
    is_below = design.treated_if in ("<=", ">")
    if design.treated_if is None and design.treatment and leaning[1] > 2:
        is_below, why = True, f", as their {design.treatment} shows"
    note = (
        f"{count:,} row{'s have' if count > 1 else ' has'} {design.running} = "
        f"{design.cutoff_in_words} exactly, counted with those {SIDE_NAMES[not is_below]} the "
        f"cutoff{why}."
    )
    if design.treated_if is None and not design.treatment and leaning[0] > 4:
        doubt = (
            f"{note} But their {design.outcome} is like that of the rows below. Say who is treated "
            "with treated_if='<=', '>', '<' or '>='."
        )
        return line.split(0.0), [], (Caveat(doubt, "bias"),)
    return line.split(0.0, is_below), [note], ()


def _leaning(line: Side) -> Floats:
    """By how many standard errors the rows at the cutoff are nearer to those below than above."""
    sides = line.split(0.0)[0], line.split(0.0, True)[1]
    below, above = (s.up_to(s.distance[:_NEAREST][-1]).values for s in sides)
    at = line.values[:, line.distance == 0]
    variance = (below.var(axis=1) + above.var(axis=1)) / 2
    se = np.sqrt(variance * (1 / at.shape[1] + 1 / min(below.shape[1], above.shape[1])))
    to_below, to_above = (np.abs(at.mean(axis=1) - each.mean(axis=1)) for each in (below, above))
    return (to_above - to_below) / np.maximum(se, 1e-12 * np.abs(line.values).max(axis=1) + 1e-300)  # type: ignore[no-any-return]


def _require_both_sides(frame: pd.DataFrame, x: Floats, request: Request) -> None:
    design, dropping = request.estimand, request.options.missing == "drop"
    known = x[frame.notna().all(axis=1).to_numpy()] if dropping else x
    if ((known < 0).any() and (known > 0).any()) or not len(x):
        return
    values, found = frame[design.running], "it is missing in every row"
    if not np.isnan(x).all():
        ends = values.iloc[np.nanargmin(x)], values.iloc[np.nanargmax(x)]
        found = f"its values run from {ends[0]} to {ends[1]}"
    raise DataError(
        f"No {'complete ' * dropping}row has {design.running} "
        f"{SIDE_NAMES[int((known < 0).any())]} the cutoff of {design.cutoff_in_words}: {found}. "
        "Check the cutoff and its units."
    )


def _require_clear_day(design: Discontinuity, days: Floats) -> None:
    """Raise if a rule such as "up to 31 March" could mean that day's start or its end."""
    start, strict = design.cutoff, {"<=": "<", ">": ">="}.get(design.treated_if or "")
    if not (strict and isinstance(start, datetime) and start.time() == time()):
        return
    if count := np.count_nonzero((days > 0) & (days < 1)):
        raise DataError(
            f"{design.running!r} has times of day, and {count:,} of them fall on {start.date()}, "
            f"so treated_if={design.treated_if!r} could put them on either side. Pass "
            f"treated_if={strict!r}, with '{(start + DAY).date()}' as the cutoff if that whole day "
            "comes before it."
        )


def _from_cutoff(column: pd.Series[Any], cutoff: float | datetime) -> Floats:
    """The running variable less the cutoff; in days, for dates and durations."""
    if isinstance(cutoff, datetime):
        dates, start = _dates(column), pd.Timestamp(cutoff)
        if start.tz is None or dates.dt.tz is None:  # then both are read as the same wall clock
            dates, start = dates.dt.tz_localize(None), start.tz_localize(None)
        return Cells(dates - start).numbers() / DAY.total_seconds()
    if column.dtype.kind == "M":
        raise DataError(
            f"The column {column.name!r} holds dates, and the cutoff is the number {cutoff:g}. "
            "Give a date as the cutoff, such as '2020-03-01'."
        )
    if column.dtype.kind == "m":
        return Cells(column).numbers() / DAY.total_seconds() - cutoff
    values = Cells(column).numbers()
    # Values that were ever stored as float32 hold 3.1 as 3.0999999, which is still the cutoff.
    with np.errstate(over="ignore"):
        if cutoff % 1 and np.array_equal(values, values.astype(np.float32), equal_nan=True):
            cutoff = float(np.float32(cutoff))
    return values - cutoff


def _dates(column: pd.Series[Any]) -> pd.Series[Any]:
    way_out = "Store dates, or text such as 2020-03-01; or give a number as the cutoff."
    if column.dtype.kind in "biufm":
        raise DataError(f"The cutoff is a date, and {column.name!r} holds numbers. {way_out}")
    try:
        return pd.to_datetime(column, format="ISO8601")
    except (TypeError, ValueError) as error:
        raise DataError(f"{column.name!r} should hold dates. {way_out}") from error
