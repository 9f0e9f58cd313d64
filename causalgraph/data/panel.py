"""From one row for each unit and period to checked period-by-unit arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Mask
from causalgraph.data.periods import moments
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, Tally, in_order, refuse_gaps
from causalgraph.data.source import Source
from causalgraph.errors import DataError, listing

NEVER = 2**31 - 1  # the start of a unit that is never seen treated
_SPARSEST = 20  # unit-periods for each row, past which the units share no calendar
_UNEVEN = 1.5  # the longest step over the shortest; months and years differ by less


@dataclass(frozen=True, eq=False)
class PanelData:
    """Outcomes by period and unit, and when each unit's treatment starts."""

    units: pd.Index[Any]
    periods: pd.Index[Any]
    y: Floats  # NaN where the unit was not seen
    start: Ints  # the position of each unit's first treated period
    weight: Floats
    cluster: Ints  # each unit's key; its own, if there are no clusters
    sample: Sample
    block: Block  # all of the sample's rows
    row: Ints  # by period and unit, the position in `block`
    is_uneven: bool
    left_out: tuple[str, ...] = ()  # each completes "leaving out ..."

    @property
    def is_treated(self) -> Mask:
        """Which units are treated within these periods."""
        return self.start < len(self.periods)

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
        untreated = ~np.isnan(self.y) & (np.arange(len(self.y))[:, None] < self.start)
        end = np.flatnonzero(untreated.any(axis=1)).max(initial=-1) + 1
        if not (self.start < end).any():
            after = f", after leaving out {'; '.join(self.left_out)}" if self.left_out else ""
            raise DataError(
                f"No unit's {self.sample.treatment!r} is seen to come on while another unit stays "
                f"untreated{after}. A panel needs periods before the treatment, and untreated "
                "units to compare with. The treatment must be on only in the treated periods."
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
    source: Source, reading: Reading, columns: Sequence[str], fixed: Sequence[str] = ()
) -> PanelData:
    """The panel in the unit, time, treatment, outcome and covariate `columns`.

    Weights, clusters and the `fixed` columns may not change within a unit.
    """
    unit, time, treatment, outcome, *covariates = columns
    fixed = [name for name in (reading.weights, reading.cluster, *fixed) if name is not None]
    names = list(dict.fromkeys([*columns, *fixed, *reading.categorical]))
    identifiers = [unit, *filter(None, [reading.cluster])]
    given = source.table(names, identifiers=identifiers).whole("A panel")
    frame, places, periods, units, is_uneven = _placed(given, unit, time, reading.missing == "drop")
    shape = len(periods), len(units)
    sample = prepare(source.with_rows(frame), reading, treatment, outcome, covariates)
    block = dosed = sample.whole("A panel")
    if len(block) < len(frame):  # a row without its outcome still tells when the treatment starts
        alone = replace(reading, weights=None, cluster=None)
        told = prepare(source.with_rows(frame), alone, treatment, None, ())
        dosed = _on_or_off(told)
    _on_or_off(sample)
    for name in fixed:
        _require_fixed(frame[name], places % len(units), units)

    def grid(rows: Block, values: Array, absent: float) -> Array:
        filled = np.full(shape[0] * shape[1], absent)
        filled[places[rows.row]] = values
        return filled.reshape(shape)

    status = grid(dosed, dosed.t, -1)
    start = _starts(status, treatment, periods, units)
    row = grid(block, np.arange(len(block)), -1)
    last = row.max(axis=0)
    panel = PanelData(
        units,
        periods,
        grid(block, block.y, np.nan),
        start,
        block.w[last],
        block.cluster[last] if sample.is_clustered else np.arange(len(units)),
        replace(sample, n_given=len(given)),
        block,
        row,
        is_uneven,
    )
    # Without the period just before, a unit has no base, and its start may be hidden.
    base = row[np.clip(start - 1, 0, len(row) - 1), np.arange(len(units))]
    lacks_base = (start != NEVER) & (base < 0)
    kept = (start > 0) & (last >= 0)
    return (
        panel.without(start == 0, "treated from the start")
        .without(last[start > 0] < 0, "with no usable row")
        .without(lacks_base[kept], "not seen in the period before the first treated one")
    )


def _placed(
    frame: pd.DataFrame, unit: str, time: str, drops: bool
) -> tuple[pd.DataFrame, Ints, pd.Index[Any], pd.Index[Any], bool]:
    """The rows with a unit and a time, each one's place in the grid, and the grid's labels."""
    (who, units), (when, times) = _coded(frame[unit]), _coded(frame[time])
    gaps = {unit: Tally(int((who < 0).sum())), time: Tally(int((when < 0).sum()))}
    refuse_gaps(gaps, list(gaps) if drops else (), "Fill them in, or pass missing='drop'.")
    if any(tally.missing for tally in gaps.values()):
        return _placed(frame[(who >= 0) & (when >= 0)], unit, time, drops)
    if len(units) * len(times) > _SPARSEST * max(len(frame), 1000):
        raise DataError(
            f"{len(units):,} units and {len(times):,} times in {len(frame):,} rows make no panel: "
            f"few units are seen at the same times. Check that {unit!r} names units that are "
            f"followed, and round {time!r} to shared periods such as months."
        )
    line, first, rank = np.unique(
        moments(frame[time], times.tolist()), return_index=True, return_inverse=True
    )
    places = rank[when] * len(units) + who
    periods, counts = times[first], np.bincount(places)
    if (repeated := np.flatnonzero(counts > 1)).size:
        period, label = divmod(int(repeated[0]), len(units))
        raise DataError(
            f"{len(repeated):,} unit-periods are repeated: {unit} = {units[label]} has "
            f"{counts[repeated[0]]} rows for {time} = {periods[period]}. Keep one row for each, "
            "or average them. If rows are parts of a unit, make the parts the units, and name the "
            "whole in cluster=."
        )
    steps = np.diff(line)
    is_uneven = steps.max(initial=0) > _UNEVEN * steps.min(initial=np.inf)
    return frame, places, periods, units, bool(is_uneven)


def _coded(column: pd.Series[Any]) -> tuple[Ints, pd.Index[Any]]:
    """Each cell's code, -1 if it is missing or blank, and the label of each code."""
    codes, distinct = Cells(column).coded()
    labels = pd.Index(distinct, tupleize_cols=False)
    merged, labels = pd.factorize(labels.where(labels != "") if "" in distinct else labels)
    return np.append(merged, -1)[codes], labels.rename(column.name)


def _on_or_off(sample: Sample) -> Block:
    if len(sample.arms) != 2:
        raise DataError(
            f"A panel's treatment is on or off in each row, but {sample.treatment!r} has more than "
            "two values. Make it 1 from each unit's first treated period on, and 0 elsewhere."
        )
    return sample.whole("A panel")


def _require_fixed(column: pd.Series[Any], who: Ints, units: pd.Index[Any]) -> None:
    codes, _ = _coded(column)
    who, codes = who[codes >= 0], codes[codes >= 0]
    own = np.empty(len(units), int)
    own[who] = codes
    if (changing := who[own[who] != codes]).size:
        raise DataError(
            f"The column {column.name!r} changes within {units.name} = {units[changing[0]]}, but "
            "a panel's weights, clusters and groups belong to whole units. Give each unit one "
            "value, such as that of its first period."
        )


def _starts(status: Ints, treatment: str, periods: pd.Index[Any], units: pd.Index[Any]) -> Ints:
    is_on = status == 1
    start = np.where(is_on.any(axis=0), is_on.argmax(axis=0), NEVER)
    off_again = (status == 0) & (np.arange(len(periods))[:, None] > start)
    if off_again.any():
        period, unit = np.argwhere(off_again)[0]
        raise DataError(
            f"The treatment {treatment!r} switches off again in {off_again.any(axis=0).sum():,} "
            f"of the units, first for {units.name} = {units[unit]} at {periods.name} = "
            f"{periods[period]}. These methods need it to stay on. Leave out such units' later "
            "rows, or keep it on to estimate the effect of ever having been treated."
        )
    return start
