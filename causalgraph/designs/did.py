"""Difference in differences, with one start or several (Callaway and Sant'Anna 2021)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints, Mask, sums_by
from causalgraph.data.panel import NEVER, PanelData
from causalgraph.data.sample import Sample
from causalgraph.designs.panel import PanelEffect, PanelFit, PanelMethod
from causalgraph.diagnostics.chances import TARGETS, chances
from causalgraph.diagnostics.positivity import (
    WARN_ABOVE,
    Support,
    separating_columns,
    unsupported_share,
)
from causalgraph.errors import Caveat, DataError, listing, require_choice
from causalgraph.estimators.method import Options, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, quantile, two_sided, wald
from causalgraph.models.basis import Basis, Design, read_terms, whitener
from causalgraph.models.fitted import Logistic, Response
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.parallel import cached_property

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


def adjusted_means(panel: PanelData) -> tuple[PanelData, Floats, Support]:
    """The panel of adjusted means, their sampling errors, and the positivity of the adjustment.

    The errors are those that clustering by group does not show: the slopes' and, if there are only
    two groups, the means' own. They are by period, group and independent error of that period.
    """
    errors, support = np.zeros((*panel.y.shape, 0)), Support(0.0)
    if panel.leader is None:
        return panel, errors, support
    columns, names = panel.block.columns, panel.sample.covariates
    varying = tuple(name for name in names if (columns[name] != columns[name][panel.leader]).any())
    place = np.full(len(panel.block), -1)
    place[panel.row[panel.row >= 0]] = np.flatnonzero(panel.row >= 0)
    place = place[panel.leader]
    block, place = panel.block.take(place >= 0), place[place >= 0]
    share = block.w / np.bincount(place, block.w)[place]
    residual = block.y - panel.y.ravel()[place]
    sample = replace(panel.sample.with_rows(block), covariates=varying)
    if basis := linear_basis(sample):
        design = basis.design(block)
        x = design.times(np.eye(design.width))
        means = sums_by(place, x * share, panel.y.size)
        x[1:] -= means[1:, place]
        y, means = panel.y.copy(), means.T.reshape(*panel.y.shape, -1)
        errors, period = np.zeros(means.shape), place // len(panel.units)
        for each in np.unique(period[block.t == 0]):
            rows = np.flatnonzero(period == each)
            weight = block.w[rows] * (block.t[rows] == 0)
            solver = inverse_gram(Design(x[:, rows]), weight) @ x[:, rows] * weight
            slopes = solver @ residual[rows]
            residual[rows] -= slopes @ x[:, rows]
            y[each] -= means[each] @ slopes
            root = np.asarray(np.linalg.qr((solver * residual[rows]).T, mode="r"))
            errors[each, :, : len(root)] = means[each] @ root.T
        of_groups = tuple(name for name in names if name not in varying)
        panel = replace(panel, y=y, sample=replace(panel.sample, covariates=of_groups))
        if (unsupported := propensity_score(sample, basis)[1]) > WARN_ABOVE:
            support = Support(
                unsupported,
                f"{unsupported:.1%} of the treated rows have almost no untreated counterpart",
                f"They are separated most by {listing(separating_columns(sample))}.",
                "Use fewer covariates, or leave out the treated rows that are like no others.",
            )
    if panel.is_two_groups:
        squares = np.bincount(place, (share * residual) ** 2, panel.y.size).reshape(panel.y.shape)
        se = np.sqrt(squares * panel.counts / np.maximum(panel.counts - 1, 1))
        errors = np.concatenate([errors, se[..., None] * np.eye(2)], axis=2)
    return panel, errors, support


FEWEST_STEPS = 2  # changes before treatment, to show that a cluster is noisier than its peers
_ENOUGH_STEPS = 4  # to show that it is quieter too
_QUIETEST = 0.25  # of the peers' variance, since a count may stay flat for a while by chance
_DOMINANT = 0.4  # a leverage between those of two equal clusters and of three
_TEXTBOOK = 1 / 15  # the mean leverage up to which CR2 would add under 0.7 points of coverage
_ENOUGH_PEERS = 10
_DRAWS = 5000
_ROUNDING = 1e-14  # of the outcome's size: smaller differences are the arithmetic's own


@dataclass(frozen=True, eq=False)
class Errors:
    """The standard error of each average, and the two parts of its variance."""

    se: Floats
    df: Floats
    influence: Floats  # by average, of each cluster that is not dominant and each sampling error
    placebo: Floats  # the variance that the dominant clusters add
    uses_placebos: Mask

    def simultaneous_level(self, rows: Ints, level: float, seed: int) -> float:
        """The pointwise level at which some averages' intervals all cover at once.

        This is the sup-t band of Montiel Olea and Plagborg-Møller (2019). The placebo parts count
        as independent, which can only widen it (Šidák 1967).
        """
        rng, se = np.random.default_rng(seed), np.maximum(self.se[rows], 1e-300)
        axes, sizes, _ = np.linalg.svd(self.influence[rows] / se[:, None], full_matrices=False)
        root, apart = axes * np.copysign(sizes, axes[0]), np.sqrt(self.placebo[rows]) / se
        largest = []
        for _ in range(_DRAWS // 250):
            shared, own = rng.normal(size=(len(sizes), 250)), rng.normal(size=(len(se), 250))
            largest.append(np.abs(root @ shared + apart[:, None] * own).max(axis=0))
        return max(level, 1 - two_sided(float(np.quantile(largest, level))))


def standard_errors(study: Study, found: Averages) -> Errors:
    """The cluster-robust errors. For two groups of cross-sections, those of sampling rows."""
    panel, none = study.panel, np.zeros(study.size)
    if panel.is_two_groups:
        df = np.full(study.size, max(panel.counts[found.used].min() - 1.0, 1))
        return Errors(np.linalg.norm(found.sampling, axis=1), df, found.sampling, none, none > 0)
    clusters = np.count_nonzero(found.treated_share[OVERALL] + found.comparison_share[OVERALL])
    if clusters < 3:
        kind = "clusters" if panel.sample.is_clustered else "units"
        raise DataError(
            f"The comparison rests on {clusters} {kind}, so nothing shows how far trends differ "
            f"by chance. It takes at least 3; add {kind}, or use smaller ones."
        )
    influence, dominant = np.zeros(found.influence.shape), np.zeros(found.influence.shape, bool)
    # Satterthwaite's df is `size**2 / spread`, from variances that are alike but for the shares.
    size, spread, placebo = np.zeros((3, study.size))
    for row in np.flatnonzero(found.total):
        treated, compared = found.treated_share[row], found.comparison_share[row]
        sizes = treated * treated + compared * compared
        hidden = treated * treated * treated + compared * found.leverage[row]
        dominant[row] = hidden > _DOMINANT * sizes
        cr2 = ~dominant[row] / np.maximum(1 - hidden / np.maximum(sizes, 1e-300), 1e-3)
        is_large = hidden.sum() <= _TEXTBOOK * sizes.sum() and not dominant[row].any()
        influence[row] = found.influence[row] * (1 if is_large else np.sqrt(cr2))
        size[row], spread[row] = sizes @ ~dominant[row], (sizes * sizes) @ cr2
    if dominant.any():
        placebo, borrowed, its_spread = _from_placebos(study, found, dominant)
        size, spread = size + borrowed, spread + its_spread
    if found.sampling.size:
        influence = np.hstack([influence, found.sampling])
    se = np.sqrt(np.vecdot(influence, influence) + placebo)
    se = np.maximum(se, _ROUNDING * np.nanmax(np.abs(panel.y)))
    df = np.clip(size**2 / np.maximum(spread, 1e-300), 1, clusters - 2)
    return Errors(se, df, influence, placebo, dominant.sum(axis=1) > 0)


def _from_placebos(study: Study, found: Averages, dominant: Mask) -> tuple[Floats, Floats, Floats]:
    """By average, the dominant clusters' variance, and their two terms in Satterthwaite's df."""
    (rows, cluster), peers = np.nonzero(dominant), _Peers(study, found)
    ratio, steps = peers.noise_ratio(cluster)
    is_scaled = (steps >= _ENOUGH_STEPS) | ((steps >= FEWEST_STEPS) & (ratio > 1))
    # The periods before treatment measure the noise, so they are not scaled by it.
    is_scaled &= ~np.isin(rows, [PRE_TREND, *study.events[study.lags < 0]])
    ratio = np.where(is_scaled, np.maximum(ratio, _QUIETEST), 1)
    sizes = ratio * (found.treated_share[dominant] ** 2 + found.comparison_share[dominant] ** 2)
    parts = [ratio * peers.variances(dominant), sizes, is_scaled * sizes**2 / np.fmax(steps, 1)]
    variance, size, spread = sums_by(rows, np.array(parts), study.size)
    return variance, size, spread + size**2 / peers.df


class _Peers:
    """The clusters that serve as placebos: the untreated, or all if those are the scarce side."""

    def __init__(self, study: Study, found: Averages) -> None:
        self.study, self.found = study, found
        panel, count = study.panel, len(study.keys)
        self.start = np.full(count, len(panel.y))
        np.minimum.at(self.start, study.cluster, panel.start)
        untreated = self.start == len(panel.y)
        suffice = untreated.sum() >= max(2, min(count - untreated.sum(), _ENOUGH_PEERS))
        self.is_peer = untreated | (not suffice)
        residuals, terms = self._residuals()
        self.df = max(self.is_peer.sum() - terms - (not suffice), 1)
        totals = sums_by(study.cluster, ~np.isnan(residuals) * panel.weight, count)
        paths = sums_by(study.cluster, np.nan_to_num(residuals) * panel.weight, count)
        paths /= np.where(totals > 0, totals, np.nan)
        self.scale = self._scale(_mean(np.diff(paths, axis=0).T ** 2))
        self.paths = paths / np.sqrt(self.scale)

    def _residuals(self) -> tuple[Floats, float]:
        """Outcomes less effects, unit means and the peers' trend, and that trend's terms."""
        study, panel = self.study, self.study.panel
        is_peer = self.is_peer[study.cluster]
        lag = np.maximum(np.arange(len(panel.y))[:, None] - panel.start, -1)
        residuals = panel.y - self.found.values[study.events][lag - study.lags[0]]
        for _ in range(3):  # one round is exact without gaps
            residuals -= _mean(residuals.T)
            residuals -= _mean(residuals[:, is_peer])[:, None]
        if study.basis is None:
            return residuals, 1
        first = panel.row[(panel.row >= 0).argmax(axis=0), np.arange(len(is_peer))]
        design = study.basis.design(panel.block.take(first))
        inverse = inverse_gram(design, is_peer * 1.0)
        terms = (is_peer @ design.quadratic(inverse)) * self.is_peer.sum() / is_peer.sum()
        if terms > self.is_peer.sum() / 2:  # the fit would leave too little of the noise
            return residuals, 1
        return residuals - projection(design, inverse, np.nan_to_num(residuals) * is_peer), terms

    def _scale(self, noise: Floats) -> Floats:
        """Each cluster's variance, up to a factor, as `a + b / size` fitted to the peers' noise."""
        from scipy.optimize import nnls

        panel, cluster = self.study.panel, self.study.cluster
        squares = panel.weight**2 / np.maximum(panel.counts.mean(axis=0, where=panel.row >= 0), 1)
        smallness = np.bincount(cluster, squares) / np.bincount(cluster, panel.weight) ** 2
        smallness /= smallness[self.is_peer].mean()
        if smallness[self.is_peer].std() < 0.1:  # sizes so alike cannot tell a from b
            return np.maximum(smallness, 1)
        terms = np.c_[np.ones(len(noise)), smallness]
        fitted = terms @ nnls(terms[self.is_peer], noise[self.is_peer] / (noise.max() or 1))[0]
        return fitted if fitted.all() else np.ones(len(noise))

    def noise_ratio(self, clusters: Ints) -> tuple[Floats, Floats]:
        """Clusters' squared changes before treatment over the peers', and how many they have."""
        squares = np.diff(self.paths, axis=0) ** 2
        before = (np.arange(1, len(self.paths))[:, None] < self.start) & ~np.isnan(squares)
        usual = _mean(squares[:, self.is_peer]) * (self.is_peer.sum() + 1) / self.df
        own, expected = squares.sum(axis=0, where=before), usual @ before
        ratio = np.divide(own, expected, np.ones(len(own)), where=expected > 0)
        return ratio[clusters], before.sum(axis=0)[clusters]

    def variances(self, dominant: Mask) -> Floats:
        """For each dominant cluster of each average, the variance of its contrast in the peers."""
        study, paths = self.study, self.paths[:, self.is_peer]
        pair = np.cumsum(dominant).reshape(dominant.shape) - 1
        placebos = np.zeros((2, dominant.sum(), paths.shape[1]))  # by side, pair and peer
        for batch in batches(study.panel, study.never):
            rows = study.rows(batch)
            place, cluster = np.nonzero(dominant[rows])
            if not len(place):
                continue
            weights = compare(study.panel, batch, study.basis).weights * study.weight(batch)
            sides = study.by_cluster(batch, weights * [batch.treated, ~batch.treated])
            changes = paths[batch.periods] - paths[batch.start - 1]
            seen = np.maximum(np.mean(~np.isnan(changes), axis=1, keepdims=True), 1e-9)
            changes = np.nan_to_num(changes - _mean(changes)[:, None]) / np.sqrt(seen)
            contrasts = study.summed(batch, changes)[place] / self.found.total[rows[place], None]
            placebos[:, pair[rows[place], cluster]] += sides[:, cluster, None] * contrasts
        scale = self.scale[np.nonzero(dominant)[1]]
        return scale * (placebos**2).sum(axis=(0, 2)) / self.df  # type: ignore[no-any-return]


def _mean(values: Floats) -> Floats:
    """Each row's mean over what is seen; 0 if nothing is."""
    return np.nansum(values, axis=1) / np.maximum((~np.isnan(values)).sum(axis=1), 1)  # type: ignore[no-any-return]


_COMPARED_WITH = {"not_yet": "not yet treated", "never": "never treated"}


@dataclass(frozen=True)
class DiffInDiff(PanelMethod):
    """Difference in differences: each cohort's change since its base period, less the untreated's.

    `comparison` is "not_yet" (every unit still untreated) or "never". With the panel's
    covariates, each comparison is doubly robust.

    >>> data = pd.DataFrame({"unit": list("aabbcc"), "year": [1, 2] * 3, "y": [1, 6, 2, 3, 4, 7]})
    >>> data["law"] = (data.unit == "a") & (data.year == 2)
    >>> cg.estimate(cg.Panel("unit", "year", "law", "y"), data, cg.DiffInDiff()).value
    3.0
    """

    checks: ClassVar[tuple[str, ...]] = ("earlier_trends",)

    comparison: Literal["not_yet", "never"] = "not_yet"

    def __post_init__(self) -> None:
        require_choice("comparison", self.comparison, tuple(_COMPARED_WITH))

    def describe(self) -> str:
        return (
            "Difference in differences (Callaway and Sant'Anna 2021): each cohort's change since "
            f"the period before its start is compared with that of units "
            f"{_COMPARED_WITH[self.comparison]}, adjusted for any covariates, and averaged over "
            "the treated unit-periods."
        )

    def fit_panel(self, panel: PanelData, request: Request) -> DiffInDiffFit:
        if self.comparison == "never" and not (panel.start == NEVER).any():
            raise DataError(
                "Every unit is treated in the end, so comparison='never' has nothing to compare "
                "with. Use comparison='not_yet'."
            )
        panel, sampling, of_rows = adjusted_means(panel)
        study = Study(panel, self.comparison == "never")
        found = aggregate(study, sampling)
        errors = standard_errors(study, found)
        # Subgroups are correlated if clusters, or the groups of cross-sections, span them.
        is_shared = panel.sample.is_clustered or panel.leader is not None
        labels = study.keys if panel.sample.is_clustered else panel.units
        by_cluster = pd.Series(found.influence[OVERALL], labels)
        is_shared &= not (panel.is_two_groups or errors.uses_placebos[OVERALL])
        return DiffInDiffFit(
            sample=panel.sample,
            panel=_as_used(panel, found),
            rows=int(panel.counts[found.used].sum()),
            values=found.values[[OVERALL]],
            variance=Covariance.of(
                errors.se[OVERALL], errors.df[OVERALL], by_cluster if is_shared else None
            ),
            caveats=tuple(_caveats(panel, errors)),
            result=DiffInDiffEffect,
            study=study,
            averages=found.values,
            units=found.units,
            errors=errors,
            supports=(of_rows, _support(panel, found)),
            options=request.options,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DiffInDiffFit(PanelFit):
    """All the averages of the group-time effects, in the order that `study` gives them."""

    study: Study
    averages: Floats
    units: Floats  # the treated unit-periods behind each average
    errors: Errors
    supports: tuple[Support, ...]
    options: Options

    def support(self) -> Sequence[Support]:
        return self.supports

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if not self.errors.uses_placebos[OVERALL]:
            return interval
        note = (
            "One or two units or clusters carry a side of the comparison, so the standard error "
            "comes from placebos: the same changes in the others."
        )
        return replace(interval, kind="Conley-Taber", notes=(note,))

    def interval(self, row: int) -> Interval:
        """One average with its confidence interval."""
        se, df = self.errors.se[row], self.errors.df[row]
        return wald(self.averages[row], se, self.options.level, df)

    def table(self, rows: Ints) -> pd.DataFrame:
        """Some averages with their confidence intervals."""
        found = [(e.value, e.se, *e.ci, e.p_value) for e in map(self.interval, rows)]
        return pd.DataFrame(found, columns=["value", "se", "low", "high", "p_value"])

    @cached_property
    def _events(self) -> pd.DataFrame:
        is_seen = self.units[self.study.events] > 0
        rows, options = self.study.events[is_seen], self.options
        table = self.table(rows).set_axis(self.study.lags[is_seen])
        level = self.errors.simultaneous_level(rows, options.level, options.seed)
        reach = table["se"] * [quantile(level, df) for df in self.errors.df[rows]]
        table["units"] = self.units[rows].astype(int)
        table["band_low"], table["band_high"] = table["value"] - reach, table["value"] + reach
        base = {"p_value": 1.0, "units": self.panel.is_treated.sum()}
        table = table.reindex(table.index.union([-1]), fill_value=0)
        table.loc[-1, list(base)] = list(base.values())
        return table

    def events(self) -> pd.DataFrame:
        return self._events.copy()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiffInDiffEffect(PanelEffect):
    """An effect with its cohorts and its event study.

    In `events`, period -1 is the base, and `band_low` and `band_high` cover all periods at once.
    """

    fit: DiffInDiffFit

    @property
    def cohorts(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by first treated period."""
        fit, study = self.fit, self.fit.study
        starts, units = np.unique(fit.panel.start[fit.panel.is_treated], return_counts=True)
        table = fit.table(study.cohorts[study.starts.searchsorted(starts)]).assign(units=units)
        return table.set_axis(fit.panel.periods[starts].rename("cohort"))

    @property
    def pre_trend(self) -> Interval | None:
        """The average of the cells before the base period, if there are any."""
        return self.fit.interval(PRE_TREND) if self.fit.units[PRE_TREND] else None

    def describe(self) -> str:
        cluster = self.request.options.cluster or self.estimand.unit
        errors = f"are clustered by {cluster}"
        if self.fit.study.panel.is_two_groups:
            errors = "treat the rows as independent"
        elif self.fit.errors.uses_placebos[OVERALL]:
            errors += ", and come from placebos (Conley and Taber 2011; Ferman and Pinto 2019)"
        return f"{super().describe()} Standard errors {errors}."

    def sections(self) -> list[str | pd.DataFrame]:
        is_staggered = len(self.fit.study.starts) > 1
        return [*super().sections(), *([self.cohorts] if is_staggered else [])]

    def details(self) -> dict[str, Any]:
        return super().details() | {"cohorts": self.cohorts.reset_index().to_dict("records")}


def _as_used(panel: PanelData, found: Averages) -> PanelData:
    """The panel with a record of the treated rows that its gaps left with no comparison."""
    treated = ~np.isnan(panel.y) & (np.arange(len(panel.y))[:, None] >= panel.start)
    if lost := (treated & ~found.used).sum():
        why = f"{lost:,} treated unit-periods in which no comparison unit is seen"
        panel = replace(panel, left_out=(*panel.left_out, why))
    idle = panel.is_treated & ~(treated & found.used).any(axis=0)
    return panel.without(idle, "with no treated period that can be compared")


def _support(panel: PanelData, found: Averages) -> Support:
    batch = found.least_supported
    if batch is None or found.unsupported <= WARN_ABOVE:
        return Support(found.unsupported)
    return Support(
        found.unsupported,
        f"{found.unsupported:.1%} of the treated unit-periods have almost no counterpart among "
        "the comparison units",
        f"That holds above all in the cohort of {panel.periods[batch.start]}, which is separated "
        f"from them most by {listing(separating_columns(batch.sample(panel)))}.",
        "Use fewer covariates, or leave out the treated units that are like no others.",
    )


def _caveats(panel: PanelData, errors: Errors) -> Iterator[Caveat]:
    if gaps := np.isnan(panel.y).sum():
        yield Caveat(
            f"The panel is unbalanced: {gaps:,} of {panel.y.size:,} unit-periods are absent. Each "
            "change is taken over the units seen at both of its ends, which is sound unless being "
            "seen depends on the change."
        )
    if panel.is_two_groups:
        yield Caveat(
            "With two groups, the interval counts only the sampling of rows. It leaves out "
            "anything else that moved one whole group in one period; more groups would show that.",
            "interval",
        )
    if errors.uses_placebos[OVERALL] and panel.start.min() <= FEWEST_STEPS:
        yield Caveat(
            f"It takes {FEWEST_STEPS + 1} periods before treatment to measure a unit's own noise, "
            "so the interval takes the treated to be no noisier than others of their size.",
            "interval",
        )
