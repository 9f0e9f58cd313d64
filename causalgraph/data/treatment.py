"""The levels that a study singles out: a treatment's arms, and an outcome's event."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from causalgraph.data.schema import Tally, require_numbers
from causalgraph.errors import DataError, listing, suggestion
from causalgraph.io.cells import ColumnInfo
from causalgraph.io.text import binary_words
from causalgraph.parallel import cached_property

MOST_ARMS = 30
MOST_NUMBERED_ARMS = 8  # a number column with more values than this is a dose


@dataclass(frozen=True)
class Levels:
    """The distinct values of a treatment or outcome, and what the user said of the column."""

    name: str
    tally: Tally
    info: ColumnInfo
    are_codes: bool
    are_amounts: bool

    @cached_property
    def values(self) -> tuple[Any, ...]:
        """The values in order; none if they are very many."""
        return self.tally.ordered_levels()

    @property
    def are_numbers(self) -> bool:
        """Whether the values could be amounts."""
        is_category = self.tally.is_category and not self.are_amounts
        return not (self.are_codes or is_category or self.tally.word)

    def are_named(self, named: Sequence[object]) -> bool:
        """Whether the values are few enough to be arms, and these name some of them."""
        return len(self.values) <= MOST_NUMBERED_ARMS and None not in map(self.find, named)

    def find(self, level: object) -> Any:
        """The value that a user means: by any letter case, its label or code, or 1 for yes."""
        known = {alias: v for alias, v in self.info.aliases.items() if v in self.values}
        known |= {value: value for value in self.values}
        words = binary_words(self.values) or {}
        loose = {code: word for word, code in words.items()} | {
            level_key(k): known[k] for k in known
        }
        return known.get(level, loose.get(level_key(level)))

    def require(self, level: object, role: str) -> Any:
        """As `find`, but an error if there is no such value."""
        if (found := self.find(level)) is None:
            raise DataError(
                f"The {role} {self.name!r} has no level {level!r}.{suggestion(level, self.values)} "
                f"Its levels are {self}."
            )
        return found

    def __str__(self) -> str:
        return listing(map(repr, self.values)) or "very many"


def choose_arms(
    levels: Levels, treated: object, control: object, every: bool
) -> tuple[tuple[Any, ...], dict[Any, int]]:
    """The treatment's arms and the code of each; none for a dose.

    The control comes first and the treated next, unless `every` says that none is singled out.
    """
    name, tally, arms = levels.name, levels.tally, list(levels.values)
    count = MOST_ARMS + 1 if tally.levels is None else len(arms)
    if count < 2:
        raise DataError(
            f"The treatment {name!r} has only one level, {levels}, so there is nothing to compare. "
            "Use data that hold treated and untreated rows."
        )
    if levels.are_amounts:
        require_numbers(name, tally)
    if levels.are_numbers and count > 2:
        are_arms = levels.are_named([] if every else [treated, control])
        if levels.are_amounts or tally.levels is None or not are_arms:
            return (), {}
    if count > MOST_ARMS:
        example = f", such as {tally.word[0]!r} in row {tally.word[1]}" if tally.word else ""
        raise DataError(
            f"The treatment {name!r} has more than {MOST_ARMS} levels{example}. Group them, or, "
            "if it is a dose, make every cell a number."
        )
    if not every:
        pair = _pair(levels, treated, control)
        arms = [*pair, *(arm for arm in arms if arm not in pair)]
    return tuple(arms), {arm: code for code, arm in enumerate(arms)}


def event_codes(levels: Levels, event: object, needed: bool) -> tuple[dict[Any, int], str]:
    """1 for the outcome's event and 0 for its other levels, and a note; none if it is a number.

    `needed` says that two numbers other than 0 and 1 cannot be taken for amounts unasked.
    """
    name, tally, values = levels.name, levels.tally, levels.values
    if event is None:
        if tally.word and values and (words := binary_words(values)):
            return words, ""
        is_unclear = tally.word or (needed and not levels.are_amounts)
        if is_unclear and len(values) == 2 and {*map(level_key, values)} != {0, 1}:
            raise DataError(
                f"The outcome {name!r} has the levels {levels}. Which is the event? Say so with, "
                f"for example, event={values[-1]!r}."
                + f" If they are amounts, pass amounts={[name]}."
                * (not tally.word)
            )
        are_labels = any(isinstance(alias, Real) for alias in levels.info.aliases)
        way_out = f" To use the codes behind its other labels, pass amounts={[name]}." * are_labels
        require_numbers(name, tally, way_out or " An outcome of two levels takes event=.")
        if not tally.numbers:
            raise DataError(f"Every value of the outcome {name!r} is missing. Check the column.")
        label = set(tally.extremes.values) <= {0, 1} and levels.info.labels.get(1)
        return {}, f"The event is {name} = 1, labelled {label!r}." if label else ""
    found = levels.require(event, "outcome")
    if len(values) > 2 and not levels.are_codes:
        raise DataError(
            f"event= needs an outcome of two levels, and {name!r} has {levels}. Name any that "
            f"stand for missing in missing_codes; or pass categorical={[name]} to count all but "
            f"{found!r} as no event."
        )
    return {value: int(value == found) for value in values}, f"The event is {name} = {found}."


def _pair(levels: Levels, treated: object, control: object) -> list[Any]:
    off, on = (None if v is None else levels.require(v, "treatment") for v in (control, treated))
    rest = [value for value in levels.values if value not in (off, on)]
    if off is not None and on is not None:
        if off == on:
            raise DataError(f"treated= and control= are both {treated!r}. Name two of {levels}.")
        return [off, on]
    if len(levels.values) > 2:
        raise DataError(
            f"The treatment {levels.name!r} has the levels {levels}. Name the two to compare with "
            "treated= and control=, or use dose_response for all of them."
        )
    if len(rest) == 1:
        return [off, rest[0]] if on is None else [rest[0], on]
    if all(isinstance(level_key(value), Real) for value in rest):
        return sorted(rest, key=level_key)
    if words := binary_words(rest):
        return sorted(rest, key=words.__getitem__)
    raise DataError(
        f"The treatment {levels.name!r} has the levels {levels}. Which is treated? "
        f"Say so with, for example, treated={rest[-1]!r}."
    )


def level_key(level: Any) -> Any:
    """The same for every way to type a level: `Yes` and `yes `, or `1`, `"1"` and `1.0`."""
    if isinstance(level, str):
        text = level.strip().casefold()
        is_number = text.removeprefix("-").replace(".", "", 1).isdecimal()
        level = float(text) if is_number else {"true": 1, "false": 0}.get(text, text)
    return float(np.float32(level)) if isinstance(level, float) and level % 1 else level
