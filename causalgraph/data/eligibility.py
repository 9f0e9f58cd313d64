"""Eligibility criteria: which rows a study is about, from their levels or a range of values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Mask
from causalgraph.data.schema import Cells, Tally, require_numbers, survey
from causalgraph.data.source import Source, Subgroup
from causalgraph.data.table import Table
from causalgraph.data.treatment import level_key
from causalgraph.errors import DataError, MethodError, listing, suggestion
from causalgraph.io.cells import ColumnInfo, as_value_of

Keep = Callable[[pd.DataFrame], Mask]
Criteria = Mapping[str, tuple[Any, ...] | Mapping[str, Any]]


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
    everyone = source
    for name, criterion in criteria.items():
        table = everyone.table([name])
        tally = survey(table, [name], {name}, wide=() if isinstance(criterion, Mapping) else [name])
        read = _in_range if isinstance(criterion, Mapping) else _among
        keep, words = read(name, criterion, tally[2][name], table)
        source = Subgroup(source, name, keep, f"{name} is {words}")
        if not source.counts[0]:
            earlier = " among those that meet the earlier criteria" * (source.source != everyone)
            raise DataError(f"There is no row where {source.words}{earlier}. Loosen where=.")
    return source


def _are_values(values: Iterable[Any]) -> bool:
    kinds = str | Real | np.bool_ | date | timedelta | np.datetime64
    return all(isinstance(each, kinds) and not pd.isna(each) for each in values)


def _among(name: str, levels: Any, tally: Tally, table: Table) -> tuple[Keep, str]:
    words = " or ".join(map(str, levels)) if len(levels) <= 6 else f"one of {len(levels):,} levels"
    if tally.kind:
        spans = [_in_range(name, {"min": v, "max": v}, tally, table)[0] for v in levels]
        return lambda frame: np.logical_or.reduce([keep(frame) for keep in spans]), words
    known = _spellings(tally, table.info[name])
    # A whole number may just be absent, as an age may. A word that is absent is likely misspelt.
    for level in levels:
        if isinstance(key := level_key(level), str) and key not in known:
            raise _no_level(name, level, tally)
    # A level's own spelling comes first, since the codes 250.1 and 250.10 differ.
    present = tally.levels or frozenset()
    wanted = {v if v in present else known.get(level_key(v)) for v in levels} - {None}
    keys = {key for key, value in known.items() if value in wanted}

    def keep(frame: pd.DataFrame) -> Mask:
        codes, distinct = Cells(frame[name]).coded()
        is_kept = [v in wanted if v in present else level_key(v) in keys for v in distinct]
        return np.array([*is_kept, False])[codes]

    return keep, words


def _in_range(name: str, bounds: Any, tally: Tally, table: Table) -> tuple[Keep, str]:
    low, high = bounds.get("min"), bounds.get("max")
    words = f"from {low} to {high}"
    if low is None or high is None:
        words = f"at least {low}" if high is None else f"at most {high}"
    if tally.order and tally.word:
        known, levels = _spellings(tally, table.info[name]), tally.ordered_levels()
        for level in bounds.values():
            if level_key(level) not in known:
                raise _no_level(name, level, tally)
        at = {end: levels.index(known[level_key(level)]) for end, level in bounds.items()}
        chosen = levels[at.get("min", 0) : at.get("max", len(levels)) + 1]
        return _among(name, chosen, tally, table)[0], words
    require_numbers(name, tally, " To choose among levels, list them in where=.")

    def keep(frame: pd.DataFrame) -> Mask:
        column = frame[name]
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


def _spellings(tally: Tally, info: ColumnInfo) -> dict[Any, Any]:
    """From the key of each way to name a level, such as its code or label, to the level."""
    levels = tally.levels or frozenset()
    aliases = {level_key(alias): v for alias, v in info.aliases.items() if v in levels}
    return aliases | {level_key(level): level for level in levels}


def _no_level(name: str, level: Any, tally: Tally) -> DataError:
    levels = tally.ordered_levels()
    return DataError(
        f"where= names {level!r}, which is no level of {name!r}.{suggestion(level, levels[:500])} "
        f"Its levels are {listing(map(repr, levels), 12) or 'very many'}."
    )
