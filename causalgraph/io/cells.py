"""The one normaliser: what the cells of a column say, whether a file or a frame holds them.

Text is interpreted through its distinct cells and their counts, so the partitions of a stream can
share one interpretation. Every cell that changes is counted.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from causalgraph.errors import DataError, advised
from causalgraph.io import spellings
from causalgraph.io.spellings import NUMBER, Locate, as_text, matches, narrowest, share

_MOST_ALIASES = 30
# Numbers whose reading changes nothing: with a decimal point, and with a decimal comma.
_PLAIN = [rf"^[-+]?\d*({mark})?([eE][-+]?\d+)?$" for mark in (r"\.\d*", r",\d*|\.(\d\d?|\d{4,})")]


@dataclass(frozen=True)
class Stored:
    """A column as its file or frame holds it, indexed as a user would look its rows up."""

    values: pd.Series[Any]
    is_typed: bool = True  # the format tells numbers from text, so text was meant as text
    decimal: str | None = "."  # the file's decimal mark; None if it shows none, or both
    is_stated: bool = False  # the user named that mark
    labels: Mapping[Any, str] = field(default_factory=dict)  # Stata's or SPSS's value labels
    blanked: Mapping[str, int] = field(default_factory=dict)  # counts of NA and the like in numbers


class Rule(NamedTuple):
    """What the user, or a column's role, says of the column.

    "codes" are levels as they are spelled, "identifiers" keep their letter case too, "amounts" are
    numbers whatever their labels, and "local" times stay on their own clock.
    """

    kind: Literal["any", "codes", "identifiers", "amounts", "local"] = "any"
    missing: tuple[Any, ...] = ()  # the codes that stand for missing
    fill: Any = None  # what a blank stands for


@dataclass
class ColumnInfo:
    """What normalising a column changed, and what its values no longer show."""

    changed: Counter[str] = field(default_factory=Counter)  # the number of cells, by how
    examples: dict[str, str] = field(default_factory=dict)  # by how
    labels: dict[Any, str] = field(default_factory=dict)  # of values that stay numbers
    aliases: dict[Any, Any] = field(default_factory=dict)  # from a code or spelling to its value
    unit: str | None = None
    is_imputed: bool = False  # then its values were asked about before any were drawn

    def count(self, how: str, cells: float, example: str) -> None:
        """Record that some cells were changed."""
        if cells:
            self.changed[how] += int(cells)
            self.examples.setdefault(how, example)

    def __add__(self, other: ColumnInfo) -> ColumnInfo:
        examples = other.examples | self.examples
        return replace(self, changed=self.changed + other.changed, examples=examples)

    def notes(self, name: str) -> list[str]:
        """A sentence for each kind of change."""
        notes: list[str] = []
        for how, count in self.changed.items():
            cells = f"{count:,} cells were" if count > 1 else "1 cell was"
            example = self.examples[how]
            lead = "" if not example else ", such as " if count > 1 else ": "
            notes.append(advised(f"In {name}, {cells} {how}", f"{lead}{example}."))
        return notes


def normalise(
    name: str, stored: Stored, rule: Rule, counts: NDArray[Any] | None = None
) -> tuple[pd.Series[Any], ColumnInfo]:
    """A column as numbers, dates, flags, a category or text, and what that changed.

    It stays text if it has identifiers, or digits that may be codes. With `counts`, each cell
    stands for so many rows.

    >>> values, info = normalise("x", Stored(pd.Series(["1,200.5", "n/a", "3"])), Rule())
    >>> values.tolist(), info.notes("x")[0]
    ([1200.5, nan, 3.0], "In x, 1 cell was read as missing: 'n/a'.")
    """
    info, values = ColumnInfo(), native(stored.values)
    for spelling, cells in stored.blanked.items():
        info.count("read as missing", cells, repr(spelling))
    if is_text(values):
        # Python's objects may be numbers among text, as a workbook's cells may.
        is_mixed = values.dtype == object and pd.api.types.infer_dtype(values) != "string"
        stored = replace(stored, values=values, is_typed=stored.is_typed and not is_mixed)
        values = _from_text(name, stored, rule, counts, info)
    if rule.missing:
        said = {str(code).casefold() for code in rule.missing}
        labelled = [code for code, label in stored.labels.items() if label.casefold() in said]
        values = _without_codes(values, [*rule.missing, *labelled], counts, info)
    if stored.labels and values.dtype.kind in "iuf" and rule.kind != "identifiers":
        values = _labelled(values, stored.labels, rule, info)
    if rule.fill is not None:
        values = _filled(name, stored, values, rule, counts, info)
    return values if values.name == name else values.rename(name), info


def _filled(
    name: str, stored: Stored, values: pd.Series[Any], rule: Rule, counts: Any, info: ColumnInfo
) -> pd.Series[Any]:
    """A normalised column with the rule's `fill` in its blanks. Missing codes stay missing."""
    blank = (normalise(name, stored, Rule("identifiers"))[0] if rule.missing else values).isna()
    if not blank.any():
        return values
    is_category = isinstance(values.dtype, pd.CategoricalDtype)
    known = dict(info.aliases)
    if is_category or is_text(values):
        known |= {level: level for level in values.dropna().unique()}
    levels = {as_text(alias).casefold(): v for alias, v in known.items() if v is not None}
    fill = levels.get(as_text(rule.fill).casefold(), rule.fill)
    if is_category:
        values = values if fill in values.cat.categories else values.cat.add_categories([fill])
    elif is_text(values):
        fill = as_text(fill)
    elif rule.kind in ("codes", "identifiers") and pd.isna(pd.to_numeric(fill, errors="coerce")):
        values = values.map(as_text, "ignore").astype(object)
    else:
        fill = as_value_of(name, values, fill, "fill")
        if values.dtype.kind == "b" and fill in (0, 1):
            fill = bool(fill)
        elif values.dtype.kind in "biu" and (values.dtype.kind != "i" or fill % 1):
            values = values.astype(float)
    info.count(f"blank, and filled with {_shown(fill)}", _rows(blank, counts), "")
    return values.mask(blank, fill)


def as_value_of(name: str, column: pd.Series[Any], given: Any, keyword: str) -> Any:
    """What a user typed, as a number, date or duration like a column's. A duration is in days."""
    with suppress(ValueError, TypeError):
        if column.dtype.kind == "m":
            is_span = isinstance(given, timedelta)
            return pd.Timedelta(given) if is_span else pd.Timedelta(days=float(given))
        if column.dtype.kind != "M":
            return float({"true": 1, "false": 0}.get(str(given).lower(), given))
        if re.match(r"\d{4}(-|$)", str(given)):
            time, zone = pd.Timestamp(str(given)), column.dt.tz
            return time.tz_convert(zone) if time.tz else time.tz_localize(zone)
    kind = {"M": "dates. Write one as year-month-day", "m": "durations. Give a number of days"}
    numbers = "numbers. Give a number, or list the column in categorical= if they are codes"
    raise DataError(
        f"{keyword}= gives {given!r} for {name!r}, which holds "
        f"{kind.get(column.dtype.kind, numbers)}."
    )


def from_arrow(cells: pa.Array | pa.ChunkedArray, index: pd.Index[Any]) -> pd.Series[Any]:
    """An Arrow column as a series, with every digit of its whole numbers."""
    if pa.types.is_decimal(kind := cells.type):
        cells = cells.cast(pa.float64() if kind.scale else pa.string())
    elif pa.types.is_dictionary(kind):  # older pyarrow cannot convert unsigned codes
        cells = cells.cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    exact = {pa.bool_(): pd.BooleanDtype(), pa.int64(): pd.Int64Dtype()} if cells.null_count else {}
    series: pd.Series[Any] = cells.to_pandas(date_as_object=False, types_mapper=exact.get)
    series.index = index
    return series


def native(column: pd.Series[Any]) -> pd.Series[Any]:
    """The column in a type of pandas' own, where it holds Arrow's dates or Python's objects."""
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "Mm":
        return from_arrow(pa.array(column), column.index).rename(str(column.name))
    if column.dtype != object:
        return column
    kind = pd.api.types.infer_dtype(column)
    if kind in ("date", "datetime"):
        with suppress(ValueError):  # times in several zones are read as their text is
            return pd.to_datetime(column)
    return column.astype("boolean") if kind == "boolean" else column.infer_objects()


def is_text(column: pd.Series[Any]) -> bool:
    """Whether a column holds text, perhaps among other things, or Python's numbers and times."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.categories.inferred_type == "string"
    if isinstance(column.dtype, pd.ArrowDtype):
        kind = column.dtype.pyarrow_dtype
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())
    if column.dtype == object:
        return all(map(pd.api.types.is_scalar, column[:100]))
    return isinstance(column.dtype, pd.StringDtype)


def distinct_text(column: pd.Series[Any]) -> tuple[NDArray[Any], pa.Array]:
    """The distinct cells of a column as text, and each cell's place among them, or -1."""
    if isinstance(column.dtype, pd.CategoricalDtype) and is_text(column):
        return column.cat.codes.to_numpy(), pa.array(column.cat.categories.tolist(), pa.string())
    if column.dtype == object or not is_text(column):
        codes, distinct = pd.factorize(column)
        return codes, pa.array(map(as_text, distinct), pa.string())
    cells = pa.array(column).dictionary_encode()
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return cells.indices.fill_null(-1).to_numpy(), cells.dictionary.cast(pa.string())


def _from_text(
    name: str, stored: Stored, rule: Rule, weights: NDArray[Any] | None, info: ColumnInfo
) -> pd.Series[Any]:
    column = stored.values
    try:
        codes, given = distinct_text(column)
    except TypeError:  # lists among the cells, which are refused where the column is used
        return column
    counts = np.bincount(np.add(codes, 1, dtype=np.intp), weights, len(given) + 1)[1:]
    is_category = isinstance(column.dtype, pd.CategoricalDtype)

    def locate(mask: pa.Array) -> str:
        first = pc.index(mask, True).as_py()
        row = f", row {column.index[int(np.argmax(codes == first))]}" if weights is None else ""
        return f"{given[first].as_py()!r} (column {name!r}{row})"

    def record(how: str, mask: pa.Array, values: pa.Array | None = None) -> None:
        if len(marked := np.flatnonzero(mask.fill_null(False).to_numpy(False) & (counts > 0))):
            became = "" if values is None else f" as {_shown(values[marked[0]].as_py())}"
            info.count(how, counts[marked].sum(), f"{given[marked[0]].as_py()!r}{became}")

    cells = spellings.trimmed(given)
    named = [f"{code}{end}".lower() for code in rule.missing for end in ("", ".0")]
    is_coded = pc.is_in(pc.utf8_lower(cells), pa.array(named, pa.string())) if named else False
    is_missing = pc.or_(spellings.spell_missing(pc.if_else(is_coded, "", cells)), is_coded)
    record("read as missing", pc.and_(is_missing, pc.not_equal(cells, "")))
    cells = pc.if_else(is_missing, None, cells)
    if is_category and rule.kind in ("any", "local"):
        rule = rule._replace(kind="codes")
    read = _interpreted(cells, stored, rule, locate)
    if read is None or read.type == pa.string():
        if read is None:
            read = cells if rule.kind == "identifiers" else spellings.usual_spellings(cells, counts)
        record("respelled", pc.not_equal(read, given), read)
    elif pa.types.is_temporal(read.type):
        is_usual = pc.and_(matches(cells, r"^\d{4}-\d\d-\d\d|days"), not stored.is_typed)
        record("read as times", pc.invert(is_usual), read)
    elif read.type != pa.bool_():
        is_plain = matches(cells, _PLAIN[stored.decimal == ","])
        record("read as numbers", pc.invert(pc.and_(is_plain, not stored.is_typed)), read)
        info.unit = None if share(is_plain) == 1 else spellings.unit_of(cells)
    if len(given) <= _MOST_ALIASES:
        info.aliases = dict(zip(given.to_pylist(), read.to_pylist(), strict=True))
    is_levels = read.type == pa.string() and rule.kind != "identifiers"
    if is_levels and (rule.kind == "codes" or not share(matches(read, NUMBER))):
        places, levels = pd.factorize(read.to_pandas())
        places = np.append(places, -1).astype(np.min_scalar_type(-len(levels) - 1))
        values = pd.Categorical.from_codes(
            places[codes], levels, is_category and column.cat.ordered
        )
        return pd.Series(values, column.index)
    if read.type == pa.float64() and not read.null_count:
        read = pa.array(narrowest(read.to_numpy()))
    read = pa.concat_arrays([read, pa.nulls(int((codes < 0).any()), read.type)])
    distinct = from_arrow(read, pd.RangeIndex(len(read)))
    return pd.Series(distinct.array[codes], column.index, copy=False)


def _interpreted(cells: pa.Array, stored: Stored, rule: Rule, locate: Locate) -> pa.Array | None:
    """The distinct cells as flags, numbers or times; None if they are levels or identifiers."""
    if rule.kind == "identifiers":
        return None if stored.is_typed else _exact_numbers(cells, None)
    if not stored.is_typed and share(matches(cells, "(?i)^(true|false)$")) == 1:
        return cells.cast(pa.bool_())
    if rule.kind == "codes":
        return None if stored.is_typed else _exact_numbers(cells, stored.decimal)
    if share(matches(cells, r"[0-9\x{ff10}-\x{ff19}]")) <= 0.5:
        return None
    # Whole numbers may be codes if they have leading zeros, or could have been stored as numbers.
    may_be_codes = stored.is_typed or spellings.has_leading_zeros(cells)
    if may_be_codes and rule.kind != "amounts" and share(matches(cells, r"^-?\d+(\.0)?$")) == 1:
        return None
    numbers = spellings.plain_numbers(cells, stored.decimal, stored.is_stated)
    if numbers and stored.is_typed and len(pc.unique(numbers)) < len(pc.unique(cells)):
        return None  # such as the months 2020.1 and 2020.10
    read = (
        numbers
        or spellings.spelled_durations(cells)
        or spellings.spelled_dates(cells, locate, rule.kind == "local")
        or spellings.spelled_numbers(cells, stored.decimal, stored.is_stated, locate)
    )
    if read is None:
        spellings.refuse_measures(cells, locate)
    return read


def _exact_numbers(cells: pa.Array, decimal: str | None) -> pa.Array | None:
    """Codes as numbers, if they spell back as they were, with or without `.0` on all of them."""
    digits = pc.replace_substring(cells, ",", ".") if decimal == "," else cells
    bare = pc.replace_substring_regex(digits, r"\.0$", "")
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            bare[:16].cast(kind)  # A cast that fails is slow, so fail on a few cells.
            numbers = bare.cast(kind)
            is_distinct = len(pc.unique(numbers)) == len(pc.unique(cells))
            if is_distinct and numbers.cast(pa.string()).equals(bare):
                return numbers
    return None


def _without_codes(
    values: pd.Series[Any], codes: Iterable[Any], weights: NDArray[Any] | None, info: ColumnInfo
) -> pd.Series[Any]:
    for code in codes:
        is_code = _equal(values, code).to_numpy(bool, na_value=False)
        if is_code.any():
            info.count("read as missing", _rows(is_code, weights), _shown(code))
            values = values.mask(is_code)
    return values


def _equal(values: pd.Series[Any], code: Any) -> pd.Series[bool]:
    with suppress(ValueError):
        if values.dtype.kind == "M" and isinstance(code, str | date):
            days: pd.Series[Any] = values.dt.tz_localize(None).dt.normalize()
            return days == pd.Timestamp(code).normalize()
        if values.dtype.kind in "iuf" and isinstance(code, str | Real):
            # A column that was once float32 holds 999.9 as the nearest float32.
            number = float(code)
            return values.isin([number, float(np.float32(number)) if number % 1 else number])
    return values.isin([code])


def _labelled(
    codes: pd.Series[Any], labels: Mapping[Any, str], rule: Rule, info: ColumnInfo
) -> pd.Series[Any]:
    """Labels in place of the codes if every code has one, unless the codes are 0 and 1."""
    seen = np.sort(codes.dropna().unique()).tolist()
    names = {code: labels[code].strip() for code in seen if labels.get(code, "").strip()}
    is_named = 0 < len(names) == len(seen) and rule.kind != "amounts"
    if is_named and (numbers := spellings.plain_numbers(pa.array(names.values()), ".")):
        return codes.map(dict(zip(seen, narrowest(numbers.to_numpy()), strict=True)))
    words = spellings.binary_words(names.values()) or {}
    is_flag = names.keys() <= {0, 1} and all(words.get(v, k) == k for k, v in names.items())
    if is_flag or not is_named:
        info.labels, info.aliases = names, {label: code for code, label in names.items()}
        return codes
    uses = Counter(name.casefold() for name in names.values())
    levels = [f"{n} ({code:.15g})" if uses[n.casefold()] > 1 else n for code, n in names.items()]
    info.aliases = dict(zip(seen, levels, strict=True))
    places = pd.Index(seen).get_indexer(pd.Index(codes))
    return pd.Series(pd.Categorical.from_codes(places, pd.Index(levels), True), codes.index)


def _rows(marked: Any, counts: NDArray[Any] | None) -> float:
    """How many rows the marked cells stand for."""
    return float(marked.sum() if counts is None else counts[marked].sum())


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    return repr(value) if isinstance(value, str) else str(value).removesuffix(" 00:00:00")
