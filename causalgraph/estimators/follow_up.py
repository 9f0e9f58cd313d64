"""Reading follow-up: how long each row was watched, and how that ended."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import Any

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Ints, Roles, in_arm
from causalgraph.data.prepare import prepare
from causalgraph.data.roles import Levels, about_codes, refuse_open
from causalgraph.data.sample import Held, Sample
from causalgraph.data.schema import survey
from causalgraph.data.source import Source, Subgroup, streamed_error
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.estimators.method import Request
from causalgraph.io.spellings import binary_words

TIME, STATUS, SLOT = "(time)", "(status)", "(slot)"
CENSORED, EVENT, COMPETING = range(3)
_MOST_LEVELS = 30
_DAY = timedelta(days=1)


@dataclass(frozen=True, eq=False)
class FollowUp(Sample):
    """A sample with the columns `TIME` and `STATUS`, in which nothing happens after the horizon.

    Its outcome is whether the event was seen by the horizon.
    """

    horizon: float = np.inf
    event: str = ""  # in words

    def ranks(self, seed: int, needed_by: str) -> Ints:
        # They follow the follow-up, so that every pseudo-outcome gets the same matches and folds.
        def history(block: Block) -> Block:
            time, status = block.columns[TIME], block.columns[STATUS]
            return block.changed(y=time / self.horizon + np.pi * status)

        return Sample.ranks(self.map(history), seed, needed_by)


def read_follow_up(request: Request, numbers: list[str]) -> FollowUp:
    """The checked rows of a request with a `duration`. The columns in `numbers` ride along."""
    estimand, options = request.estimand, request.options
    outcome, duration = estimand.outcome, str(options.duration)
    for keyword, level in (("event", options.event), ("censored", options.censored)):
        if not isinstance(level, Hashable):
            raise MethodError(
                f"{keyword} must be one level, not {level!r}. Merge levels in the data first."
            )
    if duration in (*estimand.columns, *options.groupings, *(options.where or ())):
        raise MethodError(
            f"duration={duration!r} is the follow-up time, so it cannot also be the treatment, the "
            "outcome, a covariate, by= or where=. The outcome is the column that says how "
            "follow-up ended, such as 1 for death and 0 for censored; keep the time out of the "
            "graph."
        )
    horizon, in_unit = _horizon(request, duration)
    levels = _levels(request.source, outcome)
    if outcome not in options.categorical:
        _refuse_codes(levels, options.event, options.censored)
    status, event, note = _statuses(levels, options.event, options.censored)
    sample = prepare(
        request.source,
        replace(options, categorical=(*options.categorical, outcome)),
        estimand.treatment,
        None,
        estimand.adjustment,
        carried=[outcome],
        numbers=[duration, *numbers],
    )
    codes = np.array([status[level] for level in sample.levels[outcome]])
    roles = Roles(estimand.treatment, outcome)

    def followed(block: Block) -> Block:
        time = block.columns[duration] / in_unit
        time = np.where(np.isclose(time, horizon, 2e-7, 0), horizon, time)  # float32's rounding
        ended = np.where(time > horizon, CENSORED, codes[block.columns[outcome]])
        added = {TIME: np.minimum(time, horizon), STATUS: ended, outcome: 1.0 * (ended == EVENT)}
        return replace(block, columns={**block.columns, **added}, roles=roles)

    sample = replace(
        sample.map(followed),
        outcome=outcome,
        is_binary=True,
        levels={name: each for name, each in sample.levels.items() if name != outcome},
        centres={**sample.centres, outcome: 0.0},
        notes=(*sample.notes, note) if note else sample.notes,
        units={**sample.units, duration: "days"} if in_unit > 1 else sample.units,
    )
    own = {each.name: getattr(sample, each.name) for each in fields(sample)}
    return FollowUp(**own, horizon=horizon, event=event)


def with_slots(sample: FollowUp) -> tuple[FollowUp, Floats]:
    """The times at which rows leave the risk set, and the sample with each row's place in them.

    The last slot, at infinity, holds the rows that reach the horizon free of all events.
    """
    block = sample.whole("A time-to-event outcome")
    is_through = (block.columns[TIME] == sample.horizon) & (block.columns[STATUS] == CENSORED)
    exits = np.append(np.where(is_through, np.inf, block.columns[TIME]), np.inf)
    times, slots = np.unique(exits, return_inverse=True)
    return replace(sample, rows=Held.of(block.with_column(SLOT, slots[:-1]))), times


def require_follow_up(sample: Any, weights: ByRow | None = None) -> None:
    """Raise if the horizon lies past the follow-up of an arm's rows, or of those with a weight."""

    def longest(block: Block) -> Floats:
        is_used = in_arm(block, 2) * (weights(block) > 0 if weights else 1)
        return (is_used * block.columns[TIME]).max(axis=1, keepdims=True)  # type: ignore[no-any-return]

    if (ends := sample.gather(longest).max(axis=1)).min() < sample.horizon:
        raise DataError(
            f"The horizon of {sample.horizon:g} is past the follow-up of the rows used with "
            f"{sample.treatment} = {sample.arms[ends.argmin()]}, which ends at {ends.min():.10g}. "
            "Choose a horizon up to that, in the unit of the durations."
        )


def _horizon(request: Request, name: str) -> tuple[float, float]:
    """The horizon, and how many of the checked durations' numbers make one of its units."""
    if (table := request.source.table([name])).frame is None:
        raise streamed_error("A time-to-event outcome")
    durations, horizon = survey(table, [name], ())[2][name], request.options.horizon
    if durations.kind == "M":
        raise DataError(
            f"duration={name!r} holds dates, and must be the length of follow-up. Subtract each "
            "row's start from its end first."
        )
    if isinstance(horizon, timedelta) and durations.kind != "m":
        raise DataError(
            f"The durations in {name!r} are plain numbers, so give horizon= as a number in the "
            "same unit."
        )
    horizon = horizon / _DAY if isinstance(horizon, timedelta) else float(horizon or 0)
    in_unit = _DAY.total_seconds() if durations.kind == "m" else 1.0
    coded = about_codes(name, durations, table.info[name].labels, True)
    if coded and name not in request.options.amounts and coded.codes != (horizon * in_unit,):
        refuse_open([coded])
    if (least := durations.extremes.values.min(initial=0)) < 0:
        raise DataError(
            f"The durations in {name!r} go down to {least / in_unit:g}, and none can be negative. "
            "Correct them, or make them missing and pass missing='drop'."
        )
    return horizon, in_unit


def _levels(source: Source, name: str) -> Levels:
    """A column's levels in all the data: a subgroup may lack one, and the rest mean the same."""
    if isinstance(source, Subgroup):
        return _levels(source.source, name)
    table = source.table([name])
    return Levels(name, survey(table, [name], {name})[2][name], table.info[name], True, False)


def _refuse_codes(levels: Levels, *named: Any) -> None:
    """Ask about a far code, such as 9 for "unknown", which would pass for a competing event."""
    coded = about_codes(levels.name, levels.tally, {}, True)
    if coded and not {*coded.codes} <= {levels.find(each) for each in named if each is not None}:
        answers: dict[str, Any] = {
            "that stands for missing": {"missing_codes": {levels.name: list(coded.codes)}},
            "it is a kind of event": {"categorical": [levels.name]},
        }
        refuse_open([replace(coded, answers=answers)])


def _statuses(levels: Levels, event: Any, censored: Any) -> tuple[dict[Any, int], str, str]:
    """The status that each level of the outcome stands for; the event in words; and a note."""
    name, values = levels.name, levels.values
    if not values or len(values) > _MOST_LEVELS:
        raise DataError(
            f"With duration=, the outcome says how follow-up ended, such as 1 for death and 0 for "
            f"censored, and {name!r} has {'too many' if levels.tally.numbers else 'no usable'} "
            "levels for that. Name such a column as the outcome."
        )
    zero, one = levels.find(0), levels.find(1)
    is_indicator = {*values} <= {zero, one} or bool(binary_words(values))
    if is_given := censored is not None:  # 0 may be absent, and then says that nobody is censored
        censored = zero if censored in (0, "0") else levels.require(censored, "outcome")
    rest = [value for value in values if value != censored]
    if event is not None:
        event = levels.require(event, "outcome")
    elif is_given and len(rest) == 1:
        event = rest[0]
    elif is_indicator and not is_given:
        event = one
    else:
        raise DataError(
            f"The outcome {name!r} has the levels {levels}. Which is the event? Say so with, for "
            f"example, event={values[-1]!r}."
        )
    rest = [value for value in values if value != event]
    if not is_given and rest:
        censored = rest[0] if len(values) <= 2 else zero
    if rest and not is_given and censored is None:
        raise DataError(
            f"The outcome {name!r} has the levels {levels}. Which means that a row was still at "
            f"risk when last seen? Say so with, for example, censored={rest[0]!r}, or censored=0 "
            "if none does. The other levels are then competing events."
        )
    if event is not None and event == censored:
        raise DataError(f"event= and censored= are both {event!r}. Name two of {levels}.")
    status = dict.fromkeys(values, COMPETING) | {censored: CENSORED, event: EVENT}
    competing = [repr(value) for value in values if status[value] == COMPETING]
    if is_indicator and event == one and not competing:
        return status, name, ""
    note = f"The event is {name} = {event}"
    note += "." if censored is None else f", and {censored!r} is censored."
    if competing:
        note += f" Competing events: {listing(competing)}."
    is_word = levels.tally.word and not is_indicator
    return status, str(event) if is_word else f"{name} = {event}", note
