"""Which values of the treatment are compared, and which of them counts as treated."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from causalgraph.data.schema import Tally, in_order
from causalgraph.errors import DataError, listing, suggestion

MOST_ARMS = 30
MOST_NUMBERED_ARMS = 8  # a number column with more values than this is a dose
_OFF_ON = [
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("control", "treated"),
    ("control", "treatment"),
    ("untreated", "treated"),
]


@dataclass(frozen=True)
class Arms:
    """The levels of a treatment: the control, the treated, then any others."""

    labels: tuple[Any, ...]
    code_of: dict[Any, int]  # from every spelling in the data


def choose_arms(
    name: str, tally: Tally, treated: object, control: object, *, coded: bool, every: bool
) -> Arms | None:
    """The treatment's arms, or None if it is a dose.

    `coded` says that its numbers are codes; `every`, that no two levels are singled out.
    """
    is_number = not (coded or tally.is_category or tally.word)
    spellings = _spellings(tally.levels or ())
    count = len(spellings) if tally.levels is not None else MOST_ARMS + 1
    named = [_key(level) for level in (control, treated) if level is not None]
    if count < 2:
        raise DataError(
            f"The treatment {name!r} has only one level, {listing(map(repr, tally.levels or ()))}, "
            "so there is nothing to compare. Use data that hold treated and untreated rows."
        )
    if is_number and count > 2:
        listed = every or (len(named) == 2 and set(named) <= set(spellings))
        if count > MOST_NUMBERED_ARMS or not listed:
            return None
    if count > MOST_ARMS:
        example = f", such as {tally.word[0]!r} in row {tally.word[1]}" if tally.word else ""
        raise DataError(
            f"The treatment {name!r} has more than {MOST_ARMS} levels{example}. Group them, or, "
            "if it is a dose, make every cell a number."
        )
    keys = list(in_order(spellings))
    if not every:
        pair = _pair(name, spellings, treated, control)
        keys = [*pair, *(key for key in keys if key not in pair)]
    code_of = {value: code for code, key in enumerate(keys) for value in spellings[key]}
    return Arms(tuple(spellings[key][0] for key in keys), code_of)


def yes_or_no(levels: Collection[Any]) -> dict[Any, float] | None:
    """1 or 0 for each level, if all of them are words such as yes and no."""
    for pair in _OFF_ON:
        if all(_key(level) in pair for level in levels):
            return {level: float(pair.index(_key(level))) for level in levels}
    return None


def _pair(
    name: str, spellings: dict[Any, list[Any]], treated: object, control: object
) -> list[Any]:
    labels = [values[0] for values in spellings.values()]
    shown = listing(map(repr, labels))

    def find(level: object) -> Any:
        key = _key(level)
        aliases = [key, {"true": 1, "false": 0}.get(key)]
        aliases += [pair[int(key)] for pair in _OFF_ON if key in (0, 1)]
        for alias in aliases:
            if alias in spellings:
                return alias
        raise DataError(
            f"The treatment {name!r} has no level {level!r}.{suggestion(level, labels)} "
            f"Its levels are {shown}."
        )

    off, on = (None if level is None else find(level) for level in (control, treated))
    rest = [key for key in spellings if key not in (off, on)]
    if off is not None and on is not None:
        if off == on:
            raise DataError(f"treated= and control= are both {treated!r}. Name two of {shown}.")
        return [off, on]
    if len(spellings) > 2:
        raise DataError(
            f"The treatment {name!r} has the levels {shown}. Name the two to compare with "
            "treated= and control=, or use dose_response for all of them."
        )
    if len(rest) == 1:
        return [off, rest[0]] if on is None else [rest[0], on]
    if all(isinstance(key, int | float) for key in rest):
        return sorted(rest)
    for pair in _OFF_ON:
        if set(pair) == set(rest):
            return list(pair)
    raise DataError(
        f"The treatment {name!r} has the levels {shown}. Which is treated? "
        f"Say so with, for example, treated={labels[-1]!r}."
    )


def _spellings(levels: Collection[Any]) -> dict[Any, list[Any]]:
    found: dict[Any, list[Any]] = {}
    for level in in_order(levels):
        found.setdefault(_key(level), []).append(level)
    return found


def _key(level: Any) -> Any:
    """The same for every spelling of a level: `Yes` and `yes `, or `1`, `"1"` and `1.0`."""
    if not isinstance(level, str):
        return level
    text = level.strip().casefold()
    return float(text) if text.removeprefix("-").replace(".", "", 1).isdecimal() else text
