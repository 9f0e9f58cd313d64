"""Text cells: stray spaces, spellings of missing, and letter case."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Locate = Callable[[pa.Array], str]  # describes the first cell that a mask marks, for a message

NUMBER = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$"
# The only words whose meaning is inferred, each pair as off and on.
BINARY_WORDS = [
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("control", "treated"),
    ("control", "treatment"),
    ("untreated", "treated"),
]

_MISSING = ["", ".", "#n/a", "#na", "#null!", "<na>", "n.a.", "n/a", "nan", "null"]
# Among words these can be real levels, such as a dose of "None" or a test result of "-".
_DOUBTFUL = ["-", "--", "\N{EN DASH}", "\N{EM DASH}", "..", "?", "missing", "nat", "none"]
MISSING_AMONG_NUMBERS = pa.array([*_MISSING, *_DOUBTFUL, "na"])

_INVISIBLE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0\u200b\ufeff"
_STRAY_SHARE, _STRAY_ROWS = 0.05, 10
_MOST_RESPELLED = 200  # among more names than this, such as villages, near twins may both be real


def as_text(cell: object, decimal: str | None = None) -> str:
    """A cell of a column that may mix types, spelled so that it reads back as it is."""
    if isinstance(cell, float):
        digits = repr(float(cell)).removesuffix(".0")
        # A fourth decimal keeps a stored 1.234 from looking as ambiguous as a typed one.
        return (digits + "0" * (digits[-4:-3] == ".")).replace(".", decimal or ".")
    return str(pd.Timedelta(cell) if isinstance(cell, timedelta) else cell)


def trimmed(cells: pa.Array) -> pa.Array:
    """The cells without stray spaces, in one Unicode form."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is False:
        # Not Arrow's own NFC, which in its older versions splits the accents off.
        distinct = pc.unique(cells).drop_null()
        composed = [unicodedata.normalize("NFC", cell) for cell in distinct.to_pylist()]
        cells = pa.array(composed, cells.type).take(pc.index_in(cells, distinct))
    return pc.utf8_trim(cells, _INVISIBLE)


def spell_missing(levels: pa.Array) -> pa.Array:
    """Which of a column's distinct cells stand for missing. That may depend on the others.

    >>> spell_missing(pa.array(["low", "None", "NA"])).to_pylist()
    [False, False, True]
    >>> spell_missing(pa.array(["FR", "NA"])).to_pylist()
    [False, False]
    """
    lower = pc.utf8_lower(levels)
    possible = pc.is_in(lower, MISSING_AMONG_NUMBERS)
    if not share(possible):
        return possible
    others = levels.filter(pc.invert(possible))
    is_flag = share(pc.is_in(pc.utf8_lower(others), pa.array(["yes", "no", "true", "false"]))) == 1
    if is_flag or share(matches(others, NUMBER + r"|^\d{4}-\d\d-\d\d|^-?\d+ days ")) > 0.5:
        return possible
    # Among codes such as FR or EMEA, NA is Namibia or North America.
    has_codes = share(matches(others, "^[A-Z]{2,5}$")) > 0.5 and share(
        matches(others, "^[A-Z]{2}$")
    )
    return pc.is_in(lower, pa.array(_MISSING if has_codes else [*_MISSING, "na"]))


def usual_spellings(levels: pa.Array, counts: NDArray[Any]) -> pa.Array:
    """Each level in the usual spelling of its column, where it differs only as a slip would.

    A spelling is a slip if only case, spaces or a final period set it off from a commoner one.

    >>> usual_spellings(pa.array(["North", "north", "South"]), np.array([99, 1, 50])).to_pylist()
    ['North', 'North', 'South']
    >>> usual_spellings(pa.array(["AA", "Aa", "aa"]), np.array([990, 9, 1])).to_pylist()
    ['AA', 'Aa', 'aa']
    """
    if len(levels) > _MOST_RESPELLED:
        return levels
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for level, count in zip(given := levels.to_pylist(), counts.tolist(), strict=True):
        if level is not None:
            words = unicodedata.normalize("NFKC", level).casefold().rstrip(".").split()
            spellings[" ".join(words)][level] += count
    is_binary = binary_words(spellings) is not None
    if len(spellings) == 1 and not is_binary:  # case is all that tells the levels apart
        return levels
    usual: dict[str, str] = {}
    for rows in spellings.values():
        commonest = max(sorted(rows), key=rows.__getitem__)
        strays = rows.total() - rows[commonest]
        if is_binary or strays <= max(_STRAY_SHARE * rows.total(), _STRAY_ROWS):
            usual |= dict.fromkeys(rows, commonest)
    return pa.array([usual.get(level, level) for level in given], levels.type)


def binary_words(levels: Collection[Any]) -> dict[Any, int] | None:
    """1 or 0 for each level, if all of them are words of one pair such as no and yes."""
    words = {level: str(level).casefold().rstrip(".") for level in levels}
    for pair in BINARY_WORDS:
        if all(word in pair for word in words.values()):
            return {level: pair.index(word) for level, word in words.items()}
    return None


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    """Whether each cell matches a regular expression; null where it is null."""
    return pc.match_substring_regex(cells, pattern)


def share(mask: pa.Array) -> float:
    """The share of true among the values that are not null, or 0 if there are none."""
    return float(pc.mean(mask).as_py() or 0)
