"""Numbers that may not be amounts. The data cannot say, so the user is asked."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.schema import Extremes, Tally
from causalgraph.errors import DataError, listing
from causalgraph.io.text import binary_words

# The numbers that codebooks use for missing: 7 to 9, 77, 888, 95 to 99, 9998, 999.9, and -1 to -9.
_CODE = re.compile(r"-[1-9]|-?([7-9]|9+[5-9]|9{2,}[0-4]|([5-8])\2+|9{2,}\.9+)|-(1+|10{2,})")
_MOST_CODES = 5  # at one end of a column
_NEIGHBOURS = 10
_PILE = 3
_LAST_CENTURY = 2.5e11  # seconds from 1970 to about the year 9900
_MOST_ARM_CODES = 6
_MANY_LEVELS, _RARE_LEVEL = 20, 5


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
        return f"{self.finding} I{ways[1:]}."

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
    words = binary_words(labels.values()) or {}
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
        are_codes = not are_dates
        for size in range(1, min(_MOST_CODES, len(values) - 2) + 1):
            if values[size - 1] == 0:
                break
            codes, rest = values[:size], values[size:]
            # Any value is suspect if it is repeated, and the others are a speck beside the gap.
            is_remote = abs(rest[0] - codes[-1]) >= 5 * abs(rest[-1] - rest[0])
            are_codes = are_codes and _is_code(codes[-1])
            if (
                (is_remote and min(counts[:size]) >= _PILE and len(rest) >= _NEIGHBOURS)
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
