"""The roles of columns: a treatment's arms, an outcome's event, and criteria of eligibility.

Where the data cannot say whether a number is an amount, a `Question` asks the user.
"""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Mask
from causalgraph.data.schema import Cells, Extremes, Tally, require_numbers, survey
from causalgraph.data.source import Keep, Partition, Source, Subgroup
from causalgraph.errors import DataError, MethodError, listing, suggestion
from causalgraph.io.cells import ColumnInfo, as_value_of
from causalgraph.io.spellings import binary_words
from causalgraph.parallel import cached_property

Criteria = Mapping[str, tuple[Any, ...] | Mapping[str, Any]]

MOST_ARMS = 30
MOST_NUMBERED_ARMS = 8  # a number column with more values than this is a dose
_CRITERION = "where= column"

# The numbers that codebooks use for missing: 7 to 9, 77, 888, 95 to 99, 9998, 999.9, and -1 to -9.
_CODE = re.compile(r"-[1-9]|-?([7-9]|9+[5-9]|9{2,}[0-4]|([5-8])\2+|9{2,}\.9+)|-(1+|10{2,})")
_MOST_CODES = 5  # at one end of a column
_NEIGHBOURS = 10
_PILE = 3
_LAST_CENTURY = 2.5e11  # seconds from 1970 to about the year 9900
_MOST_ARM_CODES = 6
_MANY_LEVELS, _RARE_LEVEL = 20, 5


@dataclass(frozen=True)
class Levels:
    """The distinct values of a column, and what the user said of it."""

    name: str
    tally: Tally
    info: ColumnInfo
    are_codes: bool = False
    are_amounts: bool = False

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
        # A level's own spelling comes first, since the codes 250.1 and 250.10 differ.
        exact, loose = self._spellings
        return exact.get(level, loose.get(level_key(level)))

    def require(self, level: object, role: str) -> Any:
        """As `find`, but an error if there is no such value."""
        if (found := self.find(level)) is None:
            raise DataError(
                f"The {role} {self.name!r} has no level {level!r}."
                f"{suggestion(level, self.values[:500])} Its levels are {self}."
            )
        return found

    @cached_property
    def _spellings(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """From each way to name a value to the value: as it is spelled, and by its `level_key`."""
        own = {value: value for value in self.values}
        exact = {alias: value for alias, value in self.info.aliases.items() if value in own} | own
        words = {code: word for word, code in (binary_words(self.values) or {}).items()}
        return exact, words | {level_key(alias): value for alias, value in exact.items()}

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
                + ("" if tally.word else f" If they are amounts, pass amounts={[name]}.")
            )
        way_out = " An outcome of two levels takes event=."
        if any(isinstance(alias, Real) for alias in levels.info.aliases):
            way_out = f" To use the codes behind its other labels, pass amounts={[name]}."
        require_numbers(name, tally, way_out)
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


def as_criteria(where: object) -> Criteria:
    """The `where` keyword, checked: for each column, a tuple of levels or a table of bounds."""

    def criterion(given: Any) -> Any:
        if isinstance(given, Mapping):
            is_valid = given and given.keys() <= {"min", "max"} and _are_values(given.values())
            return dict(given) if is_valid else None
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        levels = tuple(given) if is_list else (given,)
        return levels if _are_values(levels) else None

    found = {n: criterion(each) for n, each in where.items()} if isinstance(where, Mapping) else {}
    if not isinstance(where, Mapping) or not all(found.values()):
        raise MethodError(
            "where must give each column a list of levels, or its min and max, as in "
            f"{{'sex': ['female'], 'age': {{'min': 40, 'max': 65}}}}, not {where!r:.200}."
        )
    return found


def eligible(source: Source, criteria: Criteria) -> Source:
    """The rows that meet every criterion. A blank meets none."""
    if not (names := list(criteria)):
        return source
    table = source.table(names)
    listed = [name for name in names if not isinstance(criteria[name], Mapping)]
    tallies = survey(table, names, names, gappy=names, wide=listed)[2]
    keeps, words = {}, {}
    for name in names:
        levels = Levels(name, tallies[name], table.info[name])
        keeps[name], words[name] = (_among if name in listed else _in_range)(levels, criteria[name])

    def flow(rows: Partition) -> Any:
        """For each criterion in turn, the `counts` of its subgroup."""
        left, counts = np.ones(len(rows), bool), []
        for name, keep in keeps.items():
            kept, blank = left & keep(rows), left & rows[name].isna().to_numpy()
            counts.append([kept.sum(), left.sum() - kept.sum(), blank.sum()])
            left = kept
        return np.array(counts)

    for name, counts in zip(names, table.total(flow).tolist(), strict=True):
        source = Subgroup(source, name, keeps[name], f"{name} is {words[name]}", counts)
        if not counts[0]:
            earlier = "" if name == names[0] else " among those that meet the earlier criteria"
            raise DataError(f"There is no row where {source.words}{earlier}. Loosen where=.")
    return source


def _are_values(values: Iterable[Any]) -> bool:
    kinds = str | Real | np.bool_ | date | timedelta | np.datetime64
    return all(isinstance(each, kinds) and not pd.isna(each) for each in values)


def _among(levels: Levels, chosen: Any) -> tuple[Keep, str]:
    """Which rows have one of the chosen levels, and that criterion in words."""
    words = " or ".join(map(str, chosen)) if len(chosen) <= 6 else f"one of {len(chosen):,} levels"
    if levels.tally.kind:
        spans = [_in_range(levels, {"min": time, "max": time})[0] for time in chosen]
        return lambda rows: np.logical_or.reduce([keep(rows) for keep in spans]), words
    # A whole number may just be absent, as an age may. A word that is absent is likely misspelt.
    for level in chosen:
        if isinstance(level_key(level), str):
            levels.require(level, _CRITERION)
    wanted = set(map(levels.find, chosen)) - {None}

    def keep(rows: Partition) -> Mask:
        codes, distinct = Cells(rows[levels.name]).coded()
        return np.array([*(levels.find(value) in wanted for value in distinct), False])[codes]

    return keep, words


def _in_range(levels: Levels, bounds: Any) -> tuple[Keep, str]:
    """Which rows lie within the bounds, and that criterion in words."""
    name, low, high = levels.name, bounds.get("min"), bounds.get("max")
    words = f"from {low} to {high}"
    if low is None or high is None:
        words = f"at least {low}" if high is None else f"at most {high}"
    if levels.tally.order and levels.tally.word:
        at = {end: levels.values.index(levels.require(v, _CRITERION)) for end, v in bounds.items()}
        chosen = levels.values[at.get("min", 0) : at.get("max", len(levels.values)) + 1]
        return _among(levels, chosen)[0], words
    require_numbers(name, levels.tally, " To choose among levels, list them in where=.")

    def keep(rows: Partition) -> Mask:
        column = rows[name]
        values = Cells(column).numbers()
        least = -np.inf if low is None else _span(name, low, column)[0]
        most = np.inf if high is None else _span(name, high, column)[1]
        return (least <= values) & (values <= most)

    return keep, words


def _span(name: str, bound: Any, column: pd.Series[Any]) -> tuple[float, float]:
    """The numbers that a bound stands for: a date is its whole day, and a month its whole month."""
    value = as_value_of(name, column, bound, "where")
    if isinstance(value, pd.Timedelta):
        return value.total_seconds(), value.total_seconds()
    if not isinstance(value, pd.Timestamp):
        stored = float(np.float32(value)) if column.dtype in ("float32", "Float32") else value
        return stored, stored
    end = value
    if not isinstance(bound, datetime) and ":" not in str(bound):
        end = pd.Period(str(bound)).end_time.floor("ms").tz_localize(value.tz)
    return value.timestamp(), end.timestamp()


@dataclass(frozen=True)
class Question:
    """What is unclear about a column, and each reading of it with the keyword that says so."""

    column: str
    finding: str
    answers: Mapping[str, Mapping[str, object]]  # from a condition to keywords
    codes: tuple[Any, ...] = ()  # those that may stand for missing

    def __str__(self) -> str:
        ways = "; ".join(
            f"if {case}, pass {listing(f'{key}={value!r}' for key, value in keywords.items())}"
            for case, keywords in self.answers.items()
        )
        return f"{self.finding} {ways[:1].upper()}{ways[1:]}."

    @property
    def is_of_amounts(self) -> bool:
        """Whether `amounts` is one of the answers."""
        return any("amounts" in keywords for keywords in self.answers.values())

    def about_codes(self) -> Question:
        """The question without the answers that leave a treatment more than two values."""
        answers = {
            case: keywords
            for case, keywords in self.answers.items()
            if "missing_codes" in keywords or not self.is_of_amounts
        }
        return replace(self, answers=answers)

    def for_study_file(self) -> str:
        """The question, with the keys of a study file that answer it."""
        keys = dict.fromkeys(f"`{key}`" for keywords in self.answers.values() for key in keywords)
        return f"{self.finding} Answer with {' or '.join(keys)}."


def refuse_open(questions: Sequence[Question]) -> None:
    """Raise if there are questions, with all of them in one message."""
    lines = list(map(str, questions))
    if coded := [each for each in questions if each.codes]:
        table = json.dumps(
            {each.column: each.codes for each in coded},
            ensure_ascii=False,
            separators=(", ", " = "),
        )
        flags = [
            f"--missing-code {shlex.quote(f'{each.column}={code}')}"
            for each in coded
            for code in each.codes
        ]
        lines.append(
            f"In a study file that is missing_codes = {{ {table[1:-1]} }}, and on the command line "
            f"{' '.join(flags)}. Add missing='drop' to leave out the rows with missing codes."
        )
    if lines:
        raise DataError("\n".join(lines))


def about_codes(
    name: str, tally: Tally, labels: Mapping[Any, str], is_outcome: bool
) -> Question | None:
    """The question whether some values of a number column stand for missing, if any may."""
    if tally.word or tally.is_category or len(tally.extremes.values) < 2:
        return None
    labelled = _labelled_codes(tally.extremes.values, labels)
    rest, far = tally.extremes.without(labelled), list[float]()
    while found := _far_codes(rest, tally.kind == "M"):
        rest, far = rest.without(found), [*far, *found]
    if not (labelled or far):
        return None
    codes = tuple(_spelled(code, tally) for code in sorted([*labelled, *far]))
    shown = [
        f"{code}" + (f" (labelled {labels[code]!r})" if code in labels else "") for code in codes
    ]
    finding = f"The column {name!r} holds {listing(shown)}"
    if far:
        rows = sum(tally.extremes.counts.tolist()) - sum(rest.counts.tolist())
        ends = rest.values[[0, -1]]
        low, high = (_spelled(end, tally) if tally.kind == "M" else f"{end:.6g}" for end in ends)
        finding += (
            f" in {rows:,} row{'s' * (rows != 1)}, apart from its other values, {low} to {high}"
        )
    answers: dict[str, Any] = {
        "that stands for missing": {"missing_codes": {name: list(codes)}},
        "it is a real amount": {"amounts": [name]},
    }
    if rest.is_complete and not is_outcome:
        answers["the numbers are levels"] = {"categorical": [name]}
    return Question(name, f"{finding}.", answers, codes)


def about_dose(name: str, extremes: Extremes) -> Question | None:
    """The question whether a treatment's few numbers are arms or a dose, if they look like arms."""
    values, counts = extremes.values, np.sort(extremes.counts)[::-1]
    if len(values) < 3 or not extremes.is_complete:
        return None
    shown = [_number(value) for value in values]
    is_run = not (values % 1).any() and np.ptp(values) <= len(values) <= _MOST_ARM_CODES
    is_numbering = is_run and abs(values[0]) <= 1
    has_strays = counts[2:].sum() < min(0.15 * counts.sum(), counts[1] / 2)
    if not (is_numbering or has_strays):
        return None
    usual = sorted(np.argsort(-extremes.counts)[:2]) if has_strays else [0, 1]
    answers: dict[str, Any] = {
        "they are arms, to compare two": {"treated": shown[usual[1]], "control": shown[usual[0]]},
        "they are a dose": {"amounts": [name]},
    }
    strays = [value for at, value in enumerate(shown) if at not in usual and has_strays]
    if strays:
        answers["the rare ones stand for missing"] = {"missing_codes": {name: strays}}
    finding = f"The treatment {name!r} has the values {listing(shown)}."
    return Question(name, finding, answers, tuple(strays))


def about_labels(name: str, codes: list[float], known: Mapping[Any, str]) -> Question | None:
    """The question which of two codes is treated, if their labels may say that the lower is."""
    labels = {code: known[code] for code in codes if code in known}
    words = (labels and binary_words(labels.values())) or {}
    if all(words.get(label) == codes.index(code) for code, label in labels.items()):
        return None
    shown = listing(f"{code:g} for {label!r}" for code, label in labels.items())
    answers = {f"it is {label!r}": {"treated": label} for label in labels.values()}
    if len(labels) == 1:
        answers["it is the other"] = {"control": next(iter(labels.values()))}
    return Question(name, f"The treatment {name!r} is coded {shown}. Which is treated?", answers)


def about_digits(name: str, tally: Tally) -> Question | None:
    """The question whether numbers stored as text are amounts, if the answer matters.

    It does if whole numbers would make rare levels, or if fractions would merge two spellings.
    """
    if not tally.is_text or tally.is_category or tally.word:
        return None
    answers = {"they are amounts": {"amounts": [name]}, "they are codes": {"categorical": [name]}}
    if tally.has_amounts:
        spellings = sorted((float(each), each) for each in tally.levels or () if type(each) is str)
        for (one, first), (other, second) in pairwise(spellings):
            if one == other:
                finding = (
                    f"The column {name!r} holds both {first!r} and {second!r}, stored as text."
                )
                return Question(name, finding, answers)
        return None
    is_padded = any(re.match(r"0\d", str(level)) for level in tally.levels or ())
    counts = tally.extremes.counts
    if is_padded or len(counts) <= _MANY_LEVELS or (counts < _RARE_LEVEL).sum() < _PILE:
        return None
    finding = f"The column {name!r} holds many different whole numbers, stored as text."
    return Question(name, finding, answers)


def _labelled_codes(values: Floats, labels: Mapping[Any, str]) -> list[float]:
    """The labelled values of a number column, less those that their place shows to be amounts."""
    if not labels or set(values) in ({0, 1}, {1, 2}):
        return []
    plain = [value for value in values if value not in labels] or list(values)
    low, high = plain[0] - 1, plain[-1] + 1
    is_scale = low in labels and high in labels and low != -1 and high - low <= 10

    def is_amount(code: float, label: str) -> bool:
        if (is_scale and low <= code <= high) or (code == 0 and plain[0] <= max(1, high / 10)):
            return True
        # "90 or older" repeats its number, in any language.
        numbers = re.findall(r"\d+", re.sub(r"(?<=\d)[ ,.](?=\d{3})", "", label))
        return f"{code:.15g}" in numbers and (code == high < 10 or not _is_code(code))

    return [code for code, label in labels.items() if not is_amount(code, label)]


def _far_codes(extremes: Extremes, are_dates: bool) -> list[float]:
    """The fewest values at either end of a column that stand apart as codes do.

    Zero is never one, and nor is a pile that the other values run up to, as a top code is.
    """
    for step in (1, -1):
        values, counts = extremes.values[::step].tolist(), extremes.counts[::step].tolist()
        are_piles, are_codes = True, not are_dates
        for size in range(1, min(_MOST_CODES, len(values) - 2) + 1):
            # Any value is suspect if it is repeated, and the others are a speck beside the gap.
            are_piles = are_piles and counts[size - 1] >= _PILE
            are_codes = are_codes and _is_code(values[size - 1])
            if values[size - 1] == 0 or not (are_piles or are_codes or are_dates):
                break
            codes, rest = values[:size], values[size:]
            is_remote = abs(rest[0] - codes[-1]) >= 5 * abs(rest[-1] - rest[0])
            if (
                (are_piles and is_remote and len(rest) >= _NEIGHBOURS)
                or (are_dates and min(codes) > _LAST_CENTURY)
                or (are_codes and _stand_apart(codes, rest, counts))
            ):
                return list(codes)
    return []


def _stand_apart(codes: list[float], rest: list[float], counts: list[int]) -> bool:
    """Whether usual codes at one end of a column are set apart from the rest, nearest first."""
    size = len(codes)
    gap, span, rows = abs(rest[0] - codes[-1]), abs(rest[-1] - rest[0]), sum(counts[:size])
    is_pile, is_flag = rows >= _PILE + size - 1, sorted(rest) == [0, 1]
    if gap >= 2 * span and (is_pile or is_flag or not 0 < min(codes) < 10):
        return True
    # Below a top code, the steps of the gap would hold about as many rows as those before them.
    steps = [abs(b - a) for a, b in pairwise(rest[: _NEIGHBOURS + 1])]
    skipped = gap / max(steps) - 1
    if is_pile and skipped >= 2 and skipped * min(counts[size : size + 3]) >= 4:
        return True
    # Negative codes can lie close to a column that is otherwise never negative.
    if not max(codes) < 0 <= min(rest) or not (is_pile or max(codes) < -9):
        return False
    if is_flag:
        return rows < min(sum(counts) / 10, counts[-1] / 2)
    return not math.isclose(gap, steps[0]) and (rest[0] > 0 or len(rest) >= _NEIGHBOURS)


def _is_code(value: float) -> bool:
    return bool(_CODE.fullmatch(f"{value:.7g}" if value % 1 else str(int(value))))


def _number(value: float) -> float:
    """A value as it was typed, without the noise that float32 adds."""
    if value % 1 == 0:
        return int(value)
    return float(str(np.float32(value)) if float(np.float32(value)) == value else value)


def _spelled(value: float, tally: Tally) -> object:
    return str(np.datetime64(int(value), "s"))[:10] if tally.kind == "M" else _number(value)
