"""The group-time effects ATT(g, t): a cohort's change since its base period, less its comparison's.

Callaway and Sant'Anna (2021) define these cells. With covariates each is doubly robust, as in
Sant'Anna and Zhao (2020).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from causalgraph.data.block import Floats, Ints, Mask
from causalgraph.data.panel import NEVER, PanelData
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, chances
from causalgraph.diagnostics.positivity import unsupported_share
from causalgraph.models.basis import Basis, Design, read_terms, whitener
from causalgraph.models.fitted import Logistic, Response
from causalgraph.models.glm import Glm, fit_glms

_IN_COHORT = Response("being in the cohort", Logistic(), lambda block: block.t)


@dataclass(frozen=True, eq=False)
class Batch:
    """The cells of one cohort that compare the same units, and so share their nuisance models."""

    start: int
    periods: Ints
    units: Ints
    treated: Mask  # among `units`

    def sample(self, panel: PanelData) -> Sample:
        """These units in the base period, with the cohort as the treated arm."""
        block = panel.block.take(panel.row[self.start - 1, self.units])
        block = block.changed(t=self.treated.astype(int), w=panel.weight[self.units])
        return panel.sample.with_rows(block)


@dataclass(frozen=True, eq=False)
class Cells:
    """A batch's effects, with their influence function."""

    values: Floats  # by period
    influence: Floats  # by period and unit
    weights: Floats  # a value is the sum of the units' changes times these
    leverage: Floats  # of each comparison unit on the trend that is fitted to them
    unsupported: float = 0.0  # the share of the cohort that lacks positivity


def batches(panel: PanelData, never: bool) -> Iterator[Batch]:
    """Every cell that has a treated and a comparison unit, both seen in its two periods."""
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


def linear_basis(sample: Sample) -> Basis | None:
    """Each covariate once; None if there are none."""
    terms = read_terms(None, sample.covariates)
    return Basis.of(terms, sample).untangled(sample) if terms else None


def compare(panel: PanelData, batch: Batch, basis: Basis | None) -> Cells:
    """The cohort's mean change, less that of comparison units with the same covariates."""
    change = panel.y[batch.periods].take(batch.units, axis=1)
    change -= panel.y[batch.start - 1, batch.units]
    weight = panel.weight[batch.units]
    own, others = weight * batch.treated, weight * ~batch.treated
    own, others = own / own.sum(), others / others.sum()
    if basis is None:
        change -= (change @ others)[:, None]
        values, weights = change @ own, own - others
        return Cells(values, change * weights - np.outer(values, own), weights, others)

    sample = batch.sample(panel)
    block = sample.whole("A panel")
    design = basis.design(block)
    score, unsupported = propensity_score(sample, basis)
    ipw = others if score is None else others * np.divide(*chances(score, block)[::-1])
    ipw = ipw / ipw.sum()
    inverse = inverse_gram(design, others)
    change -= projection(design, inverse, change * others)
    treated_mean, comparison_mean = change @ own, change @ ipw
    by_regression = others * projection(design, inverse, (own - ipw)[None])[0]
    centred = (change - comparison_mean[:, None]) * ipw
    influence = (change - treated_mean[:, None]) * own - centred - change * by_regression
    if score is not None:
        influence -= projection(design, score.inverse, centred) * score.residual(block)
    weights, leverage = own - ipw - by_regression, others * design.quadratic(inverse)
    return Cells(treated_mean - comparison_mean, influence, weights, leverage, unsupported)


def propensity_score(sample: Sample, basis: Basis) -> tuple[Glm | None, float]:
    """The logit of being treated, None under separation, and the share that lacks positivity."""
    (score,) = fit_glms(sample, basis, [_IN_COHORT])
    unsupported = unsupported_share(sample, score, TARGETS["att"])
    return (None if unsupported > 1 - 1e-9 else score), unsupported


def inverse_gram(design: Design, weight: Floats) -> Floats:
    """A generalised inverse of X'WX."""
    axes = whitener(design.gram(weight))
    return axes @ axes.T


def projection(design: Design, inverse: Floats, weighted: Floats) -> Floats:
    """The fitted values of least squares, for each row of weighted responses."""
    return design.times(design.sums(weighted) @ inverse)
