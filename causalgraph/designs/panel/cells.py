"""One cohort against its comparison units, from the period before its start to each other one.

Callaway and Sant'Anna (2021) define these cells; with covariates each is doubly robust, as in
Sant'Anna and Zhao (2020). Without covariates the same formulas give a difference of mean changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import Floats, Ints, Mask
from causalgraph.data.panel import NEVER, PanelData
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import unsupported_share
from causalgraph.diagnostics.targets import TARGETS, chances
from causalgraph.models.basis import Basis
from causalgraph.models.design import Design, whitener
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.glm import Glm
from causalgraph.models.newton import fit_glms
from causalgraph.models.terms import read_terms

_IN_COHORT = Response("being in the cohort", Logistic(), lambda block: block.t)


@dataclass(frozen=True, eq=False)
class Batch:
    """The cells of one cohort that compare the same units, and so can share their fits."""

    start: int
    periods: Ints
    units: Ints
    treated: Mask  # among `units`

    def sample(self, panel: PanelData) -> Sample:
        """These units in the base period, with the cohort as the treated arm."""
        block = panel.block.take(panel.row[self.start - 1, self.units])
        return panel.sample.with_rows(block.changed(t=self.treated.astype(int)))


@dataclass(frozen=True, eq=False)
class Compared:
    """A batch's effects, and what each of its units does to them."""

    values: Floats  # by period
    influence: Floats  # by period and unit
    shares: Floats  # a value is the sum of changes times these, which are negative for comparisons
    leverage: Floats  # of each comparison unit on the trend that is fitted to them
    unsupported: float  # the share of the cohort that is like no comparison unit


def batches(panel: PanelData, never: bool) -> Iterator[Batch]:
    """Every cell that has a unit on each side, seen in both of its periods."""
    seen, starts = ~np.isnan(panel.y), np.unique(panel.start)
    has_gaps = seen.sum(axis=1) < len(panel.units)
    for start in starts[starts < len(seen)].tolist():
        alike = defaultdict(list)
        later = starts.searchsorted(np.maximum(np.arange(len(seen)), start), "right")
        for period, cohort in enumerate(later.tolist()):
            if period != start - 1 and cohort < len(starts):
                first = NEVER if never else starts[cohort]
                alike[first, period if has_gaps[period] else -1].append(period)
        in_cohort = panel.start == start
        for (first, _), periods in alike.items():
            present = seen[start - 1] & seen[periods[0]]
            units = np.flatnonzero(present & (in_cohort | (panel.start >= first)))
            treated = in_cohort[units]
            if 0 < treated.sum() < len(units):
                yield Batch(start, np.array(periods), units, treated)


def basis_of(panel: PanelData) -> Basis | None:
    """Each covariate once; None if there are none."""
    sample = panel.sample
    return Basis.of(read_terms(None, sample.covariates), sample) if sample.covariates else None


def compare(panel: PanelData, batch: Batch, basis: Basis | None) -> Compared:
    """The cohort's mean change, less that of comparison units made to resemble it."""
    change = panel.y[batch.periods].take(batch.units, axis=1)
    change -= panel.y[batch.start - 1, batch.units]
    weight = panel.weight[batch.units]
    own, others = weight * batch.treated, weight * ~batch.treated
    own, others = own / own.sum(), others / others.sum()
    if basis is None:
        change -= (change @ others)[:, None]
        values, shares = change @ own, own - others
        return Compared(values, change * shares - np.outer(values, own), shares, others, 0.0)

    sample = batch.sample(panel)
    block = sample.whole("A panel")
    design = basis.design(block)
    score, unsupported = _score(sample, basis)
    alike = others if score is None else others * np.divide(*chances(score, block)[::-1])
    alike = alike / alike.sum()
    axes = whitener(design.gram(others))
    inverse = axes @ axes.T
    change -= _projected(design, inverse, change * others)
    mine, theirs = change @ own, change @ alike
    carried = others * _projected(design, inverse, (own - alike)[None])[0]
    centred = (change - theirs[:, None]) * alike
    influence = (change - mine[:, None]) * own - centred - change * carried
    if score is not None:
        influence -= _projected(design, score.inverse, centred) * score.residual(block)
    leverage = others * design.quadratic(inverse)
    return Compared(mine - theirs, influence, own - alike - carried, leverage, unsupported)


def _score(sample: Sample, basis: Basis) -> tuple[Glm | None, float]:
    """The logit of being in the cohort, unless covariates decide it, and the lack of overlap."""
    (score,) = fit_glms(sample, basis, [_IN_COHORT])
    unsupported = unsupported_share(sample, score, TARGETS["att"])
    return (None if unsupported > 1 - 1e-9 else score), unsupported


def _projected(design: Design, inverse: Floats, values: Floats) -> Floats:
    return design.times(design.sums(values) @ inverse)
