"""Averages of the group-time effects: overall, before treatment, by event time and by cohort."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints, Mask, sums_by
from causalgraph.data.panel import PanelData
from causalgraph.designs.did.cells import Batch, Cells, batches, compare, linear_basis
from causalgraph.errors import DataError

OVERALL, PRE_TREND = 0, 1  # the first two averages; the event times and the cohorts follow
_MOST_ENTRIES = 100_000_000  # averages times clusters, in each of four arrays


class Study:
    """A panel with its comparison group and its clusters, and the place of each average."""

    def __init__(self, panel: PanelData, never: bool) -> None:
        self.panel, self.never, self.basis = panel, never, linear_basis(panel.sample)
        self.cluster, self.keys = pd.factorize(panel.cluster)
        self.starts = np.unique(panel.start[panel.is_treated])
        self.lags = np.arange(-self.starts[-1], len(panel.y) - self.starts[0])
        self.events = 2 + np.arange(len(self.lags))
        self.cohorts = self.events[-1] + 1 + np.arange(len(self.starts))
        self.size = int(self.cohorts[-1]) + 1
        if self.size * len(self.keys) > _MOST_ENTRIES:
            raise DataError(
                f"An event study of {len(self.keys):,} units at {self.size:,} event times and "
                f"cohorts is past the limit of {_MOST_ENTRIES:,} pairs. Use longer periods, or "
                "cluster=."
            )

    def rows(self, batch: Batch) -> Ints:
        """The averages that a batch enters: overall, pre-trend, its cohort, its event times."""
        cohort = self.cohorts[self.starts.searchsorted(batch.start)]
        events = self.events[batch.periods - batch.start - self.lags[0]]
        return np.append([OVERALL, PRE_TREND, cohort], events)

    def summed(self, batch: Batch, by_period: Floats) -> Floats:
        """The sum of a batch's cells in each of its `rows`."""
        after = batch.periods >= batch.start
        return np.concatenate([np.array([after, ~after, after], float) @ by_period, by_period])

    def weight(self, batch: Batch) -> float:
        """The weight of each of a batch's cells, which is that of its treated units."""
        return float(self.panel.weight[batch.units] @ batch.treated)

    def by_cluster(self, batch: Batch, values: Floats) -> Floats:
        """Each row of values for a batch's units, summed within clusters."""
        return sums_by(self.cluster[batch.units], values, len(self.keys))


@dataclass(frozen=True, eq=False)
class Averages:
    """Each average with its influence function, and each cluster's share of its two sides."""

    values: Floats
    total: Floats  # the weight of its cells; 0 if it has none
    units: Floats  # its treated unit-periods
    influence: Floats  # by average and cluster, as are the next three
    treated_share: Floats
    comparison_share: Floats
    leverage: Floats  # summed with the comparison share as its weight
    sampling: Floats  # by average, the influence of each sampling error in cross-sections
    used: Mask  # by period and unit
    unsupported: float  # the share of the treated unit-periods that lacks positivity
    least_supported: Batch | None


def aggregate(study: Study, errors: Floats) -> Averages:
    """Weight each cell by its treated units, and allow for those weights being estimated.

    `errors` is what each period's independent sampling errors add to each unit's outcome.
    """
    panel = study.panel
    sums, units = np.zeros((2, study.size))
    by_cluster = np.zeros((4, study.size, len(study.keys)))
    sampling = np.zeros((study.size, len(errors), errors.shape[2]))
    used = np.zeros(panel.y.shape, bool)
    unsupported, worst, least_supported = 0.0, 0.0, None
    for batch in batches(panel, study.never):
        cells, rows = compare(panel, batch, study.basis), study.rows(batch)
        weight, ends = study.weight(batch), np.append(batch.periods, batch.start - 1)
        counts, values = study.summed(batch, np.c_[np.ones(len(cells.values)), cells.values]).T
        shares = weight * _shares(study, batch, cells)
        influence = study.summed(batch, study.by_cluster(batch, weight * cells.influence))
        for place in np.flatnonzero(counts):
            by_cluster[0, rows[place]] += influence[place] + values[place] * shares[0]
            by_cluster[1:, rows[place]] += counts[place] * shares
        if errors.size:
            moved = weight * cells.weights @ errors[np.ix_(ends, batch.units)]
            changes = np.c_[np.eye(len(batch.periods)), -np.ones(len(batch.periods))]
            sampling[np.ix_(rows, ends)] += study.summed(batch, changes)[..., None] * moved
        sums[rows] += weight * values
        units[rows] += counts * batch.treated.sum()
        used[ends] |= np.bincount(batch.units, minlength=len(panel.units)) > 0
        unsupported += (lacking := cells.unsupported * weight * counts[OVERALL])
        if lacking > worst:
            worst, least_supported = lacking, batch
    influence, treated, compared, leverage = by_cluster
    total = treated.sum(axis=1)
    if not total[OVERALL]:
        raise DataError(
            "No treated unit is seen both just before its start and after it, in periods when "
            "a comparison unit is seen too. Fill the panel's gaps, or use longer periods."
        )
    divisor = np.where(total > 0, total, 1)
    by_cluster /= divisor[:, None]
    influence -= (sums / divisor)[:, None] * treated
    return Averages(
        values=sums / divisor,
        total=total,
        units=units,
        influence=influence,
        treated_share=treated,
        comparison_share=compared,
        leverage=leverage,
        sampling=sampling.reshape(study.size, -1) / divisor[:, None],
        used=used,
        unsupported=unsupported / total[OVERALL],
        least_supported=least_supported,
    )


def _shares(study: Study, batch: Batch, cells: Cells) -> Floats:
    """Each cluster's treated share, its comparison share, and that times its leverage."""
    own = cells.weights * batch.treated
    others = np.abs(cells.weights - own)
    shares = study.by_cluster(batch, np.array([own, others, others * cells.leverage]))
    shares[2] = np.maximum(shares[2], shares[1] * np.minimum(shares[1], 1))
    return shares
