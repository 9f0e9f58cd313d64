"""From the rows of a panel, or of repeated cross-sections, to checked period-by-unit arrays."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from causalgraph.data.block import Block, Floats, Ints, Mask
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, Tally, in_order, refuse_gaps
from causalgraph.data.source import Source
from causalgraph.errors import DataError, listing
from causalgraph.io.spellings import spelled_dates
from causalgraph.parallel import cached_property

NEVER = 2**31 - 1  # the start of a unit that is never seen treated
_SPARSEST = 20  # unit-periods for each row, past which the units share no calendar
_UNEVEN = 1.5  # the longest step over the shortest; months and years differ by less
_QUARTER = re.compile(r"(?i)(?:q([1-4])[- /]?)?(\d{4})(?(1)|[- /]?q([1-4]))")
# Month names, and times that end in their year, such as 31/01/2020 or Q4 2019.
_CALENDAR = re.compile(r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)|\d\D+\d{4}")


@dataclass(frozen=True, eq=False)
class PanelData:
    """Outcomes by period and unit, and when each unit's treatment starts."""

    units: pd.Index[Any]
    periods: pd.Index[Any]
    y: Floats  # the mean of a unit-period's rows; NaN if it has none
    start: Ints  # the position of each unit's first treated period
    weight: Floats
    cluster: Ints  # each unit's key; its own, if there are no clusters
    sample: Sample
    block: Block  # all of the sample's rows
    row: Ints  # by period and unit, the position in `block` of one of its rows; -1 if none
    leader: Ints | None  # in cross-sections, that position for each row's unit-period
    left_out: tuple[str, ...] = ()  # each completes "leaving out ..."

    @property
    def is_treated(self) -> Mask:
        """Which units are treated within these periods."""
        return self.start < len(self.periods)

    @property
    def is_on(self) -> Mask:
        """Whether the treatment has started, by period and unit."""
        return np.arange(len(self.periods))[:, None] >= self.start

    @property
    def is_two_groups(self) -> bool:
        """Whether these are cross-sections of just two groups, which cannot serve as clusters."""
        return self.leader is not None and len(self.units) == 2

    @cached_property
    def counts(self) -> Ints:
        """The number of rows, by period and unit."""
        return (self.row >= 0) * (1 if self.leader is None else np.bincount(self.leader)[self.row])

    def named(self, units: Mask) -> str:
        """Some units, counted and named for a message."""
        count = int(units.sum())
        names = listing(in_order(self.units[units].tolist()), 3)
        return f"{count:,} unit{'s' * (count != 1)} ({names})"

    def without(self, units: Mask, why: str) -> PanelData:
        """The panel less some units, with the reason on record."""
        if not units.any():
            return self
        kept = np.flatnonzero(~units)
        return replace(
            self,
            units=self.units[kept],
            y=self.y.take(kept, axis=1),
            start=self.start[kept],
            weight=self.weight[kept],
            cluster=self.cluster[kept],
            row=self.row.take(kept, axis=1),
            left_out=(*self.left_out, f"{self.named(units)} {why}"),
        )

    def comparable(self) -> PanelData:
        """The panel up to the last period with an untreated unit; an error if none is treated."""
        untreated = (self.row >= 0) & ~self.is_on
        end = np.flatnonzero(untreated.any(axis=1)).max(initial=-1) + 1
        if not (self.start < end).any():
            after = f", after leaving out {'; '.join(self.left_out)}" if self.left_out else ""
            raise DataError(
                f"No unit's {self.sample.treatment!r} is seen to come on while another unit stays "
                f"untreated{after}. A panel needs periods before the treatment, and untreated "
                "units to compare with. The treatment must be on only in the treated periods. If "
                "each period has different people, the unit is their group, such as the state."
            )
        if end == len(self.y):
            return self
        late = f"the periods from {self.periods[end]} on, which have no untreated unit"
        return replace(
            self,
            periods=self.periods[:end],
            y=self.y[:end],
            row=self.row[:end],
            left_out=(*self.left_out, late),
        )


def read_panel(
    source: Source,
    reading: Reading,
    columns: Sequence[str],
    cross_sections: bool | None = None,
) -> PanelData:
    """The panel in the unit, time, treatment, outcome and covariate `columns`."""
    unit, time, treatment, outcome, *covariates = columns
    others = [*filter(None, [reading.weights]), *reading.clusters, *reading.groupings]
    names = list(dict.fromkeys([*columns, *others, *reading.categorical]))
    given = source.table(names, identifiers=[unit, *reading.clusters]).whole("A panel")
    frame, places, periods, units, notes = placed(given, unit, time, reading.missing == "drop")
    is_grouped = _are_cross_sections(frame[outcome], places, periods, units, cross_sections)
    sample = prepare(
        source.with_rows(frame), reading, treatment, outcome, covariates, on_or_off=True
    )
    block = dosed = _on_or_off(sample)
    if len(block) < len(frame):  # a row without its outcome still tells when the treatment starts
        alone = replace(reading, weights=None, cluster=None)
        dosed = _on_or_off(prepare(source.with_rows(frame), alone, treatment, None, ()))
    for name in reading.clusters if is_grouped else others:
        require_fixed(frame[name], places % len(units), units)
    start = _starts(dosed.t, places[dosed.row], treatment, periods, units)

    shape, places = (len(periods), len(units)), places[block.row]
    row = np.full(shape, -1)
    row.ravel()[places] = np.arange(len(block))
    weight = np.bincount(places, block.w, row.size).reshape(shape)
    total = np.bincount(places, block.w * block.y, row.size).reshape(shape)
    if is_grouped:
        size = len(block) / (row >= 0).sum()
        notes.append(
            f"The data are read as repeated cross-sections, with {size:,.1f} rows for each {unit} "
            f"and {time} on average. Their means are compared."
        )
    panel = PanelData(
        units=units,
        periods=periods,
        y=total / np.where(row >= 0, weight, np.nan),
        start=start,
        weight=weight.sum(axis=0) / np.maximum((row >= 0).sum(axis=0), 1),
        cluster=block.cluster[row.max(axis=0)] if sample.is_clustered else np.arange(len(units)),
        sample=replace(sample, n_given=len(given), notes=(*sample.notes, *notes)),
        block=block,
        row=row,
        leader=row.ravel()[places] if is_grouped else None,
    )
    panel = panel.without(start == 0, "treated from the start")
    panel = panel.without(np.all(panel.row < 0, axis=0), "with no usable row")
    # Without the period just before, a unit has no base, and its start may be hidden.
    base = panel.row[np.minimum(panel.start, len(periods)) - 1, np.arange(len(panel.units))]
    why = "not seen in the period before the first treated one"
    return panel.without(panel.is_treated & (base < 0), why)


def placed(
    frame: pd.DataFrame, unit: str, time: str, drops: bool
) -> tuple[pd.DataFrame, Ints, pd.Index[Any], pd.Index[Any], list[str]]:
    """The rows with a unit and a time, their places in the grid, its labels, and any notes."""
    (who, units), (when, times) = _coded(frame[unit]), _coded(frame[time])
    gaps = {unit: Tally(int((who < 0).sum())), time: Tally(int((when < 0).sum()))}
    refuse_gaps(gaps, list(gaps) if drops else (), "Fill them in, or pass missing='drop'.")
    if any(tally.missing for tally in gaps.values()):
        return placed(frame[(who >= 0) & (when >= 0)], unit, time, drops)
    if len(units) * len(times) > _SPARSEST * max(len(frame), 1000):
        raise DataError(
            f"{len(units):,} units and {len(times):,} times in {len(frame):,} rows make no panel: "
            f"few units are seen at the same times. Check that {unit!r} names units or groups "
            f"that are followed, and round {time!r} to shared periods such as months."
        )
    line, first, rank = np.unique(
        _timeline(frame[time], times.tolist()), return_index=True, return_inverse=True
    )
    steps = np.diff(line)
    is_uneven = steps.max(initial=0) > _UNEVEN * steps.min(initial=np.inf)
    notes = ["The times are unevenly spaced; events count periods, not elapsed time."]
    return frame, rank[when] * len(units) + who, times[first], units, notes if is_uneven else []


def _are_cross_sections(
    outcome: pd.Series[Any],
    places: Ints,
    periods: pd.Index[Any],
    units: pd.Index[Any],
    declared: bool | None,
) -> bool:
    """Whether the unit-periods hold samples of rows. Stray repeats and mere copies are refused."""
    counts = np.bincount(places)
    repeated = np.flatnonzero(counts > 1)
    if not repeated.size or declared:
        return bool(repeated.size)
    is_usual = 2 * len(repeated) > np.count_nonzero(counts)
    if declared is None and is_usual and changing(outcome, places).size:
        return True
    period, label = divmod(int(repeated[0]), len(units))
    raise DataError(
        f"{len(repeated):,} unit-periods are repeated: {units.name} = {units[label]} has "
        f"{counts[repeated[0]]} rows for {periods.name} = {periods[period]}. Keep one row for "
        "each. If the rows are different people or things, give the Panel cross_sections=True."
    )


def _coded(column: pd.Series[Any]) -> tuple[Ints, pd.Index[Any]]:
    """Each cell's code, -1 if it is missing or blank, and the label of each code."""
    if _holds_numbers(column):
        numbered, labels = pd.factorize(column)
        return numbered, labels.rename(column.name)
    codes, distinct = Cells(column).coded()
    labels = pd.Index(distinct, tupleize_cols=False)
    merged, labels = pd.factorize(labels.where(labels != "") if "" in distinct else labels)
    return np.append(merged, -1)[codes], labels.rename(column.name)


def _holds_numbers(column: pd.Series[Any]) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"


def _on_or_off(sample: Sample) -> Block:
    if len(sample.arms) != 2:
        raise DataError(
            f"A panel's treatment is on or off in each row, but {sample.treatment!r} has more than "
            "two values. Make it 1 from each unit's first treated period on, and 0 elsewhere."
        )
    return sample.whole("A panel")


def changing(column: pd.Series[Any], keys: Ints) -> Ints:
    """The keys within which a column takes more than one value, some of them several times."""
    if _holds_numbers(column):
        values, is_seen = column.to_numpy(), column.notna().to_numpy()
    else:
        is_seen = (values := _coded(column)[0]) >= 0
    own = np.empty(keys.max() + 1, values.dtype)
    keys, values = keys[is_seen], values[is_seen]
    own[keys] = values
    return keys.compress(own[keys] != values)


def require_fixed(column: pd.Series[Any], who: Ints, units: pd.Index[Any]) -> None:
    """Raise if a column takes several values within a unit."""
    if (varying := changing(column, who)).size:
        raise DataError(
            f"The column {column.name!r} changes within {units.name} = {units[varying[0]]}, but "
            "it must belong to whole units. Give each unit one value, such as that of its first "
            "period, or leave the keyword out."
        )


def _starts(
    arms: Ints, places: Ints, treatment: str, periods: pd.Index[Any], units: pd.Index[Any]
) -> Ints:
    """Each unit's first treated period, from which on all of its rows must be treated."""
    status = np.zeros((2, len(periods) * len(units)), bool)
    status[arms.astype(int), places] = True
    is_off, is_on = status.reshape(2, len(periods), len(units))
    start = np.where(is_on.any(axis=0), is_on.argmax(axis=0), NEVER)
    off_again = is_off & (np.arange(len(periods))[:, None] >= start)
    if not off_again.any():
        return start
    period, unit = np.argwhere(off_again)[0]
    where = f"{units.name} = {units[unit]} at {periods.name} = {periods[period]}"
    if is_on[period, unit]:
        raise DataError(
            f"The treatment {treatment!r} differs between the rows of {where}, and must apply to "
            "a whole unit. Make the rows that it applies to a unit of their own in every period, "
            "or let it say whether the policy is in force there."
        )
    raise DataError(
        f"The treatment {treatment!r} switches off again in {off_again.any(axis=0).sum():,} of "
        f"the units, first for {where}. These methods need it to stay on. Leave out such units' "
        "later rows, or keep it on to estimate the effect of ever having been treated."
    )


def _timeline(column: pd.Series[Any], times: Sequence[Any]) -> Floats:
    """Where each of a column's distinct times lies on a line, never by the order of text.

    >>> _timeline(pd.Series(name="when"), ["2020Q1", "Q4 2019"]).tolist()
    [2020.0, 2019.75]
    """
    if all(isinstance(time, pd.Period) for time in times):
        times = [time.start_time for time in times]
    if all(isinstance(time, date) for time in times):
        times = list(pd.to_datetime(list(times), utc=True) - pd.Timestamp(0, tz="UTC"))
    if all(isinstance(time, timedelta) for time in times):
        return np.array([time.total_seconds() for time in times])
    texts = [str(time) for time in times]
    if (declared := _declared(column)) is not None:
        return np.array([declared[text] for text in texts], dtype=float)
    numbers = pd.to_numeric(pd.Series(times, dtype=object), errors="coerce").to_numpy(float)
    # As numbers, the months 2020.1 and 2020.10 would be one.
    if np.isfinite(numbers).all() and len(set(numbers)) == len(set(texts)):
        return numbers
    quarters = [match for text in texts if (match := _QUARTER.fullmatch(text))]
    if len(quarters) == len(texts):
        return np.array([int(match[2]) + (int(match[1] or match[3]) - 1) / 4 for match in quarters])
    if (dates := _dates(str(column.name), texts)) is not None:
        return _timeline(column, dates)
    odd = [text for text, number in zip(texts, numbers, strict=True) if not np.isfinite(number)]
    raise DataError(
        f"The times in {column.name!r}, such as {listing(map(repr, sorted(odd or texts)[:3]))}, "
        "have no sure order. Give numbers or dates, or state the order with "
        "pd.Categorical(times, categories=[first, second, ...], ordered=True)."
    )


def _declared(column: pd.Series[Any]) -> dict[str, int] | None:
    """Each level's place in an ordered category, unless pandas may have just sorted the text."""
    if not (isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered):
        return None
    levels = [str(level).strip() for level in column.cat.categories]
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), level) for level in levels]
    is_doubtful = padded != sorted(padded) or any(map(_CALENDAR.search, levels))
    if is_doubtful and levels == sorted(levels):
        return None
    return {level: place for place, level in enumerate(levels)}


def _dates(name: str, texts: list[str]) -> list[date] | None:
    cells = pa.array(texts)
    dates = spelled_dates(cells, lambda mask: f"{cells.filter(mask)[0].as_py()!r} in {name!r}")
    return None if dates is None else list(dates.to_pandas())
