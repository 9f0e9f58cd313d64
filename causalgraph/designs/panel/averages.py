"""Averages of cells: after treatment, before it, and at each distance from its start."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints, Mask
from causalgraph.data.panel import PanelData
from causalgraph.data.sums import sums_by
from causalgraph.designs.panel.cells import Batch, Compared, basis_of, batches, compare
from causalgraph.errors import DataError

AFTER, BEFORE = 0, 1  # the rows of the first two averages
BY_LAG = slice(2, None)  # one for each of `lags` follows
_MOST_ENTRIES = 100_000_000  # averages times clusters, in each of four arrays


@dataclass(frozen=True, eq=False)
class Averages:
    """Each average, and by average and cluster what lies behind it. Loads are shares of a side."""

    lags: Ints
    values: Floats
    total: Floats  # the treated weight in each average; 0 if it has no cell
    units: Floats  # how many treated units each lag has
    influence: Floats
    treated_load: Floats
    comparison_load: Floats
    leverage: Floats  # summed with the comparison load as its weight
    used: Mask  # by period and unit
    unsupported: float  # the share of treated unit-periods that are like no comparison unit
    least_supported: Batch | None


class Study:
    """A panel's cells, which can be gone through more than once without being held."""

    def __init__(self, panel: PanelData, never: bool) -> None:
        self.panel, self.never, self.basis = panel, never, basis_of(panel)
        self.cluster, self.keys = pd.factorize(panel.cluster)
        starts = panel.start[panel.is_treated]
        self.lags = np.arange(-starts.max(), len(panel.y) - starts.min())
        if len(self.lags) * len(self.keys) > _MOST_ENTRIES:
            raise DataError(
                f"An event study of {len(self.keys):,} units at {len(self.lags):,} distances is "
                f"past the limit of {_MOST_ENTRIES:,} pairs. Use longer periods, or cluster=."
            )

    def row(self, lag: Any) -> Any:
        """Where the average of a lag, or of each of several, lies among the averages."""
        return BY_LAG.start + lag - self.lags[0]

    def cells(self) -> Iterator[tuple[Batch, Compared, Ints, float]]:
        """Each batch, its comparison, the averages of its lags, and its treated weight."""
        for batch in batches(self.panel, self.never):
            rows = self.row(batch.periods - batch.start)
            weight = float(self.panel.weight[batch.units] @ batch.treated)
            yield batch, compare(self.panel, batch, self.basis), rows, weight

    def by_cluster(self, batch: Batch, values: Floats) -> Floats:
        """Sum each row of values for a batch's units within clusters."""
        return sums_by(self.cluster[batch.units], values, len(self.keys))

    def averages(self) -> Averages:
        """Weight each cell by its treated units, and allow for those weights being estimated."""
        count = BY_LAG.start + len(self.lags)
        sums, units = np.zeros((2, count))
        parts = np.zeros((4, count, len(self.keys)))
        influence, treated, compared, leverage = parts
        used = np.zeros(self.panel.y.shape, bool)
        unsupported, worst, least_supported = 0.0, 0.0, None
        for batch, found, rows, weight in self.cells():
            loads = self._loads(batch, found) * weight
            own = self.by_cluster(batch, found.influence)
            for row, period, value, each in zip(
                rows, batch.periods, found.values, own, strict=True
            ):
                influence[row] += weight * each + value * loads[0]
                parts[1:, row] += loads
                used[period, batch.units] = True
            used[batch.start - 1, batch.units] = True
            sums[rows] += weight * found.values
            units[rows] += batch.treated.sum()
            lacking = found.unsupported * weight * (batch.periods >= batch.start).sum()
            unsupported += lacking
            if lacking > worst:
                worst, least_supported = lacking, batch
        for row, lags in ((AFTER, self.lags >= 0), (BEFORE, self.lags < 0)):
            sums[row], parts[:, row] = lags @ sums[BY_LAG], lags @ parts[:, BY_LAG]
        total = treated.sum(axis=1)
        if not total[AFTER]:
            raise DataError(
                "No treated unit is seen both just before its start and after it, in periods when "
                "a comparison unit is seen too. Fill the panel's gaps, or use longer periods."
            )
        divisor = np.where(total > 0, total, 1)
        values = sums / divisor
        parts /= divisor[:, None]
        influence -= values[:, None] * treated
        return Averages(
            lags=self.lags,
            values=values,
            total=total,
            units=units[BY_LAG],
            influence=influence,
            treated_load=treated,
            comparison_load=compared,
            leverage=leverage,
            used=used,
            unsupported=unsupported / total[AFTER],
            least_supported=least_supported,
        )

    def _loads(self, batch: Batch, found: Compared) -> Floats:
        """Each cluster's treated load, its comparison load, and that times its leverage."""
        own = found.shares * batch.treated
        others = np.abs(found.shares - own)
        loads = self.by_cluster(batch, np.array([own, others, others * found.leverage]))
        loads[2] = np.maximum(loads[2], loads[1] * np.minimum(loads[1], 1))
        return loads
