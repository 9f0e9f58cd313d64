"""Difference in differences, with one start or several (Callaway and Sant'Anna 2021).

A cell is a group-time effect ATT(g, t): a cohort's change since its base period, less that of its
comparison units. Every result is an average of cells.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints, Mask, sums_by
from causalgraph.data.panel import NEVER, PanelData
from causalgraph.data.sample import Sample
from causalgraph.designs.panel import PanelEffect, PanelMethod, panel_fit
from causalgraph.diagnostics.chances import TARGETS, chances
from causalgraph.diagnostics.positivity import (
    WARN_ABOVE,
    Support,
    separating_columns,
    unsupported_share,
)
from causalgraph.display.progress import progress
from causalgraph.errors import Caveat, DataError, listing, require_choice
from causalgraph.estimators.method import Request, SolvedFit
from causalgraph.inference.intervals import Interval, two_sided, wald
from causalgraph.models.basis import Basis, Design, read_terms, whitener
from causalgraph.models.fitted import Logistic, Response
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.parallel import cached_property, in_parallel

OVERALL, PRE_TREND = 0, 1  # the first two averages; the event times and the cohorts follow
_COMPARED_WITH = {"not_yet": "not yet treated", "never": "never treated"}
_MOST_ENTRIES = 100_000_000  # averages times clusters, in each of four arrays
_FEWEST_STEPS = 2  # changes before treatment, to show that a cluster is noisier than its peers
_ENOUGH_STEPS = 4  # to show that it is quieter too
_QUIETEST = 0.25  # of the peers' variance, since a count may stay flat for a while by chance
_DOMINANT = 0.4  # a leverage between those of two equal clusters and of three
_TEXTBOOK = 1 / 15  # the mean leverage up to which CR2 would add under 0.7 points of coverage
_ENOUGH_PEERS = 10
_DRAWS = 5000
_ROUNDING = 1e-14  # of the outcome's size: smaller differences are the arithmetic's own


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

    def fit(self, panel: PanelData, request: Request) -> SolvedFit:
        if self.comparison == "never" and not (panel.start == NEVER).any():
            raise DataError(
                "Every unit is treated in the end, so comparison='never' has nothing to compare "
                "with. Use comparison='not_yet'."
            )
        panel, sampling, of_rows = _adjusted_means(panel)
        study = Study(panel, self.comparison == "never")
        found = Averages(study, sampling)
        errors = _standard_errors(study, found)
        se, df = errors.se[OVERALL], errors.df[OVERALL]
        interval, by_cluster = wald(found.values[OVERALL], se, request.options.level, df), None
        if errors.uses_placebos:
            note = (
                "One or two units or clusters carry a side of the comparison, so the standard "
                "error comes from placebos: the same changes in the others."
            )
            interval = replace(interval, kind="Conley-Taber", notes=(note,))
        elif (panel.sample.is_clustered or panel.leader is not None) and not panel.is_two_groups:
            # Subgroups are correlated if clusters, or the groups of cross-sections, span them.
            labels = study.keys if panel.sample.is_clustered else panel.units
            by_cluster = pd.Series(found.influence[OVERALL], labels, copy=True)
        used = _as_used(panel, found.used)
        return panel_fit(
            used,
            interval,
            _caveats(panel, errors),
            rows=int(panel.counts.sum(where=found.used)),
            by_cluster=by_cluster,
            supports=(of_rows, found.support),
            result=partial(
                DiffInDiffEffect,
                panel=used,
                study=study,
                averages=found.values,
                units=found.units,
                errors=errors,
            ),
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiffInDiffEffect(PanelEffect):
    """An effect with its cohorts and its event study."""

    study: Study
    averages: Floats  # of the cells, in the order that `study` gives them
    units: Ints  # the treated unit-periods behind each average
    errors: Errors

    @property
    def events(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by periods since treatment.

        Period -1 is the base, and `band_low` and `band_high` cover all periods at once.
        """
        return self._events.copy()

    @cached_property
    def _events(self) -> pd.DataFrame:
        study = self.study
        units = np.where(study.lags == -1, self.panel.is_treated.sum(), self.units[study.events])
        rows, lags = study.events[units > 0], study.lags[units > 0]
        level = self.errors.sup_t_level(rows[lags != -1], self.level, self.request.options.seed)
        band = np.array([self._interval(row, level).ci for row in rows])
        more = {"units": units[units > 0], "band_low": band[:, 0], "band_high": band[:, 1]}
        return self._table(rows, pd.Index(lags, name="since"), more)

    @property
    def cohorts(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by first treated period."""
        panel, study = self.panel, self.study
        starts, units = np.unique(panel.start[panel.is_treated], return_counts=True)
        rows = study.cohorts[study.starts.searchsorted(starts)]
        return self._table(rows, panel.periods[starts].rename("cohort"), {"units": units})

    @property
    def pre_trend(self) -> Interval | None:
        """The average of the cells before the base period, if there are any."""
        return self._interval(PRE_TREND, self.level) if self.units[PRE_TREND] else None

    def _interval(self, row: int, level: float) -> Interval:
        return wald(self.averages[row], self.errors.se[row], level, self.errors.df[row])

    def _table(self, rows: Ints, index: pd.Index[Any], more: dict[str, Any]) -> pd.DataFrame:
        intervals = (self._interval(row, self.level) for row in rows)
        found = np.array([(each.value, each.se, *each.ci, each.p_value) for each in intervals])
        columns = dict(zip(["value", "se", "low", "high", "p_value"], found.T, strict=True))
        return pd.DataFrame(columns | more, index)

    def describe(self) -> str:
        errors = f"are clustered by {self.request.options.cluster or self.estimand.unit}"
        if self.study.panel.is_two_groups:
            errors = "treat the rows as independent"
        elif self.errors.uses_placebos:
            errors += ", and come from placebos (Conley and Taber 2011; Ferman and Pinto 2019)"
        return f"{super().describe()} Standard errors {errors}."

    def sections(self) -> list[str | pd.DataFrame]:
        is_staggered = len(self.study.starts) > 1
        return [*super().sections(), *([self.cohorts] if is_staggered else [])]

    def details(self) -> dict[str, Any]:
        return super().details() | {"cohorts": self.cohorts.reset_index().to_dict("records")}


class Batch(NamedTuple):
    """The cells of one cohort that compare the same units, and so share their nuisance models."""

    start: int
    periods: Ints
    treated: Mask
    compared: Mask


class Cells(NamedTuple):
    """A batch's effects, each multiplied by the weight of its treated units."""

    batch: Batch
    values: Floats  # by period
    terms: Floats  # by period and cluster: the influence, plus the value times the treated share
    weights: Floats  # a value is the sum of the units' changes times these
    shares: Floats  # by cluster: of the treated, of the comparison, and that times its leverage
    unsupported: float  # the weight of the treated units that lack positivity


class Study:
    """A panel's cells, and the place of each average of them."""

    def __init__(self, panel: PanelData, never: bool) -> None:
        self.panel, self.never, self.basis = panel, never, _linear_basis(panel.sample)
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

    def batches(self) -> Iterator[Batch]:
        """Every cell that has a treated and a comparison unit, both seen in its two periods."""
        seen, starts = self.panel.row >= 0, self.panel.start
        has_gaps, candidates = np.any(~seen, axis=1), np.append(self.starts, len(seen))
        for start in progress(self.starts.tolist(), "Cohorts"):
            alike = defaultdict(list)  # periods, by the first start that may serve as comparison
            later = candidates.searchsorted(np.maximum(np.arange(len(seen)), start), "right")
            for period, first in enumerate(candidates[later].tolist()):
                if period != start - 1:
                    gap = period if has_gaps[period] else None
                    alike[NEVER if self.never else first, gap].append(period)
            for (first, _), periods in alike.items():
                present = seen[start - 1] & seen[periods[0]]
                treated, compared = present & (starts == start), present & (starts >= first)
                if treated.any() and compared.any():
                    yield Batch(start, np.array(periods), treated, compared)

    def rows(self, batch: Batch) -> Ints:
        """The averages that a batch enters: overall, pre-trend, its cohort, its event times."""
        cohort = self.cohorts[self.starts.searchsorted(batch.start)]
        events = self.events[batch.periods - batch.start - self.lags[0]]
        return np.append([OVERALL, PRE_TREND, cohort], events)

    def summed(self, batch: Batch, by_period: Floats) -> list[Floats]:
        """The sum of a batch's cells in each of its `rows`."""
        first = batch.periods.searchsorted(batch.start)
        after = by_period[first:].sum(axis=0)
        return [after, by_period[:first].sum(axis=0), after, *by_period]

    def by_cluster(self, values: Floats) -> Floats:
        """Each row of values for the units, summed within clusters."""
        is_each_alone = len(self.keys) == len(self.cluster)
        return values if is_each_alone else sums_by(self.cluster, values, len(self.keys))

    def at_base(self, batch: Batch) -> tuple[Block, Sample]:
        """All units in the base period, with the cohort as treated; and those in the batch."""
        panel, is_used = self.panel, batch.treated | batch.compared
        block = panel.block.take(panel.row[batch.start - 1])
        block = block.changed(t=batch.treated.astype(int), w=panel.weight * is_used)
        return block, panel.sample.with_rows(block.take(is_used))

    def compare(self, batch: Batch) -> Cells:
        """The cohort's mean change, less that of comparison units with the same covariates.

        With covariates it is doubly robust, as in Sant'Anna and Zhao (2020).
        """
        change = self.panel.y[batch.periods] - self.panel.y[batch.start - 1]
        change[np.isnan(change)] = 0  # such a unit has no weight
        own, others = self.panel.weight * batch.treated, self.panel.weight * batch.compared
        total = own.sum()
        own, others = own / total, others / others.sum()
        if self.basis is None:
            change -= np.dot(change, others)[:, None]
            weights, leverage, unsupported = own - others, others, 0.0
            values, terms = np.dot(change, own), change * weights
        else:
            block, sample = self.at_base(batch)
            score, unsupported = _propensity_score(sample, self.basis)
            ipw = others * np.divide(*chances(score, block)[::-1]) if score else others
            ipw, design = ipw / ipw.sum(), self.basis.design(block)
            inverse = _inverse_gram(design, others)
            change -= _projection(design, inverse, change * others)
            centred = change - np.dot(change, ipw)[:, None]
            # The units also move the regression and the propensity score.
            by_regression = others * _projection(design, inverse, (own - ipw)[None])[0]
            values, terms = np.dot(centred, own), centred * (own - ipw) - change * by_regression
            if score:
                terms -= _projection(design, score.inverse, centred * ipw) * score.residual(block)
            weights, leverage = own - ipw - by_regression, others * design.quadratic(inverse)
        compared = np.abs(weights - own)
        shares = self.by_cluster(np.array([own, compared, compared * leverage]))
        shares[2] = np.maximum(shares[2], shares[1] * np.minimum(shares[1], 1))
        parts = values, self.by_cluster(terms), weights, shares, unsupported
        return Cells(batch, *(total * part for part in parts))


class Averages:
    """Each average of the cells, with its influence function and the clusters' shares in it.

    A cell counts by its treated units, and the influence allows for those weights being estimated.
    `errors` is what each period's independent sampling errors add to each unit's outcome.
    """

    def __init__(self, study: Study, errors: Floats) -> None:
        self.values, self.units = np.zeros(study.size), np.zeros(study.size, int)
        self.influence = np.zeros((study.size, len(study.keys)))
        self.shares = np.zeros((study.size, 3, len(study.keys)))  # as in `Cells`
        self.used = np.zeros(study.panel.y.shape, bool)
        sampling = np.zeros((study.size, len(errors), errors.shape[2]))
        unsupported, worst, least_supported = 0.0, 0.0, None
        for cells in in_parallel(study.compare, study.batches(), len(study.cluster)):
            batch = cells.batch
            rows, ends = study.rows(batch), np.append(batch.periods, batch.start - 1)
            counts = np.array(study.summed(batch, np.ones(len(batch.periods))), int)
            self.values[rows] += study.summed(batch, cells.values)
            self.units[rows] += counts * np.count_nonzero(batch.treated)
            self.used[ends] |= batch.treated | batch.compared
            by_row = zip(rows, counts, study.summed(batch, cells.terms), strict=True)
            for row, count, terms in by_row:
                if count:
                    self.influence[row] += terms
                    self.shares[row] += count * cells.shares
            if errors.size:
                changes = np.c_[np.eye(len(batch.periods)), -np.ones(len(batch.periods))]
                signs = np.array(study.summed(batch, changes))[..., None]
                sampling[np.ix_(rows, ends)] += signs * (cells.weights @ errors[ends])
            unsupported += (lacking := cells.unsupported * counts[OVERALL])
            if lacking > worst:
                worst, least_supported = lacking, batch
        if not self.units[OVERALL]:
            raise DataError(
                "No treated unit is seen both just before its start and after it, in periods when "
                "a comparison unit is seen too. Fill the panel's gaps, or use longer periods."
            )
        self.total = np.where(self.units > 0, self.shares[:, 0].sum(axis=1), 1)
        self.values /= self.total
        for row in np.flatnonzero(self.units):
            self.influence[row] -= self.values[row] * self.shares[row, 0]
            self.influence[row] /= self.total[row]
            self.shares[row] /= self.total[row]
        self.sampling = sampling.reshape(study.size, -1) / self.total[:, None]
        self.support = _support(study, least_supported, unsupported / self.total[OVERALL])


def _linear_basis(sample: Sample) -> Basis | None:
    """Each covariate once; None if there are none."""
    terms = read_terms(None, sample.covariates)
    return Basis.of(terms, sample).untangled(sample) if terms else None


def _propensity_score(sample: Sample, basis: Basis) -> tuple[Glm | None, float]:
    """The logit of being treated, None under separation, and the share that lacks positivity."""
    (score,) = fit_glms(sample, basis, [Response("being in the cohort", Logistic(), lambda b: b.t)])
    unsupported = unsupported_share(sample, score, TARGETS["att"])
    return (None if unsupported > 1 - 1e-9 else score), unsupported


def _inverse_gram(design: Design, weight: Floats) -> Floats:
    """A generalised inverse of X'WX."""
    axes = whitener(design.gram(weight))
    return axes @ axes.T


def _projection(design: Design, inverse: Floats, weighted: Floats) -> Floats:
    """The fitted values of least squares, for each row of weighted responses."""
    return design.times(design.sums(weighted) @ inverse)


def _adjusted_means(panel: PanelData) -> tuple[PanelData, Floats, Support]:
    """For cross-sections: the panel of adjusted means, their sampling errors, and the positivity.

    A covariate that differs between the rows of a group is adjusted for by regression within the
    untreated groups, with slopes for each period (Heckman, Ichimura and Todd 1997). That removes
    both changes in who was sampled and trends that go with the covariate.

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
    if basis := _linear_basis(sample):
        design = basis.design(block)
        x = design.times(np.eye(design.width))
        means = sums_by(place, x * share, panel.y.size)
        x[1:] -= means[1:, place]
        y, means = panel.y.copy(), means.T.reshape(*panel.y.shape, -1)
        errors, period = np.zeros(means.shape), place // len(panel.units)
        for each in pd.unique(period[block.t == 0]):
            rows = np.flatnonzero(period == each)
            own, weight = x.take(rows, axis=1), block.w[rows] * (block.t[rows] == 0)
            solver = _inverse_gram(Design(own), weight) @ own * weight
            slopes = solver @ residual[rows]
            residual[rows] -= slopes @ own
            y[each] -= means[each] @ slopes
            root = np.asarray(np.linalg.qr((solver * residual[rows]).T, mode="r"))
            errors[each, :, : len(root)] = means[each] @ root.T
        of_groups = tuple(name for name in names if name not in varying)
        panel = replace(panel, y=y, sample=replace(panel.sample, covariates=of_groups))
        if (unsupported := _propensity_score(sample.pilot, basis)[1]) > WARN_ABOVE:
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


class Errors(NamedTuple):
    """The standard error of each average, and the two parts of its variance."""

    se: Floats
    df: Floats
    influence: Floats  # by average, of each cluster that is not dominant and each sampling error
    placebo: Floats  # the variance that the dominant clusters add
    uses_placebos: bool  # in the overall average

    def sup_t_level(self, rows: Ints, level: float, seed: int) -> float:
        """The pointwise level at which some averages' intervals all cover at once.

        This is the sup-t band of Montiel Olea and Plagborg-Møller (2019). The placebo parts count
        as independent, which can only widen it (Šidák 1967).
        """
        rng, se = np.random.default_rng(seed), np.maximum(self.se[rows], 1e-300)
        axes, sizes, _ = np.linalg.svd(self.influence[rows] / se[:, None], full_matrices=False)
        apart, largest = np.sqrt(self.placebo[rows]) / se, []
        for _ in range(_DRAWS // 250):
            # The symmetric root of the correlations is unique, which their axes need not be.
            draws = (axes * sizes) @ (axes.T @ rng.normal(size=(len(se), 250)))
            if apart.any():
                draws += apart[:, None] * rng.normal(size=draws.shape)
            largest.append(np.abs(draws).max(axis=0))
        return max(level, 1 - two_sided(float(np.quantile(largest, level))))


def _standard_errors(study: Study, found: Averages) -> Errors:
    """The cluster-robust errors; for two groups of cross-sections, those of sampling rows.

    With many clusters on each side they are the textbook ones. With fewer they are CR2, and the
    degrees of freedom are Satterthwaite's (Bell and McCaffrey 2002). A dominant cluster, one of the
    one or two that carry a side, leaves no residual to go on, so its variance is that of placebos.
    """
    # Satterthwaite's df is `size**2 / spread`, from variances that are alike but for the shares.
    panel, (size, spread, placebo) = study.panel, np.zeros((3, study.size))
    if panel.is_two_groups:
        df = np.full(study.size, max(panel.counts[found.used].min() - 1.0, 1))
        return Errors(np.linalg.norm(found.sampling, axis=1), df, found.sampling, placebo, False)
    clusters = np.count_nonzero(found.shares[OVERALL].any(axis=0))
    if clusters < 3:
        kind = "clusters" if panel.sample.is_clustered else "units"
        raise DataError(
            f"The comparison rests on {clusters} {kind}, so nothing shows how far trends differ "
            f"by chance. It takes at least 3; add {kind}, or use smaller ones."
        )
    influence = np.hstack([found.influence, found.sampling])
    dominant = np.zeros(found.influence.shape, bool)
    for row in np.flatnonzero(found.units):
        treated, compared, leverage = found.shares[row]
        sizes = treated * treated + compared * compared
        hidden = treated * treated * treated + compared * leverage
        dominant[row] = hidden > _DOMINANT * sizes
        cr2 = ~dominant[row] / np.maximum(1 - hidden / np.maximum(sizes, 1e-300), 1e-3)
        if hidden.sum() > _TEXTBOOK * sizes.sum() or dominant[row].any():
            influence[row, : len(cr2)] *= np.sqrt(cr2)
        size[row], spread[row] = sizes @ ~dominant[row], (sizes * sizes) @ cr2
    if dominant.any():
        placebo, borrowed, its_spread = _Placebos(study, found).variance(dominant)
        size, spread = size + borrowed, spread + its_spread
    se = np.sqrt(np.vecdot(influence, influence) + placebo)
    se = np.where(found.units > 0, np.maximum(se, _ROUNDING * np.nanmax(np.abs(panel.y))), 0)
    df = np.clip(size**2 / np.maximum(spread, 1e-300), 1, clusters - 2)
    return Errors(se, df, influence, placebo, bool(dominant[OVERALL].any()))


class _Placebos:
    """A cluster's variance, from the same changes in its peers (Conley and Taber 2011).

    It is scaled to the cluster's size and its own noise (Ferman and Pinto 2019). The peers are the
    untreated clusters, or all if those are the scarce side.
    """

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

    def variance(self, dominant: Mask) -> tuple[Floats, Floats, Floats]:
        """By average, the dominant clusters' variance, and their terms in Satterthwaite's df."""
        study, (rows, cluster) = self.study, np.nonzero(dominant)
        ratio, steps = (each[cluster] for each in self._noise_ratios())
        is_scaled = (steps >= _ENOUGH_STEPS) | ((steps >= _FEWEST_STEPS) & (ratio > 1))
        # The periods before treatment measure the noise, so they are not scaled by it.
        is_scaled &= ~np.isin(rows, [PRE_TREND, *study.events[study.lags < 0]])
        ratio = np.where(is_scaled, np.maximum(ratio, _QUIETEST), 1)
        variances = ratio * self.scale[cluster] * self._squared_contrasts(dominant) / self.df
        sizes = ratio * (self.found.shares[rows, :2, cluster] ** 2).sum(axis=1)
        parts = [variances, sizes, is_scaled * sizes**2 / np.fmax(steps, 1)]
        variance, size, spread = sums_by(rows, np.array(parts), study.size)
        return variance, size, spread + size**2 / self.df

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
        inverse = _inverse_gram(design, is_peer * 1.0)
        terms = (is_peer @ design.quadratic(inverse)) * self.is_peer.sum() / is_peer.sum()
        if terms > self.is_peer.sum() / 2:  # the fit would leave too little of the noise
            return residuals, 1
        return residuals - _projection(design, inverse, np.nan_to_num(residuals) * is_peer), terms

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

    def _noise_ratios(self) -> tuple[Floats, Floats]:
        """Clusters' squared changes before treatment over the peers', and how many they have."""
        squares = np.diff(self.paths, axis=0) ** 2
        before = (np.arange(1, len(self.paths))[:, None] < self.start) & ~np.isnan(squares)
        usual = _mean(squares[:, self.is_peer]) * (self.is_peer.sum() + 1) / self.df
        own, expected = squares.sum(axis=0, where=before), usual @ before
        ratio = np.divide(own, expected, np.ones(len(own)), where=expected > 0)
        return ratio, before.sum(axis=0)

    def _squared_contrasts(self, dominant: Mask) -> Floats:
        """For each dominant cluster of each average, its contrast's sum of squares in the peers."""
        study, paths = self.study, self.paths[:, self.is_peer]
        pair = np.cumsum(dominant).reshape(dominant.shape) - 1
        placebos = np.zeros((2, dominant.sum(), paths.shape[1]))  # by side, pair and peer
        for batch in study.batches():
            rows = study.rows(batch)
            place, cluster = np.nonzero(dominant[rows])
            if not len(place):
                continue
            sides = study.by_cluster(study.compare(batch).weights * [batch.treated, batch.compared])
            changes = paths[batch.periods] - paths[batch.start - 1]
            seen = np.maximum(np.mean(~np.isnan(changes), axis=1, keepdims=True), 1e-9)
            changes = np.nan_to_num(changes - _mean(changes)[:, None]) / np.sqrt(seen)
            contrasts = study.summed(batch, changes) / self.found.total[rows, None]
            placebos[:, pair[rows[place], cluster]] += sides[:, cluster, None] * contrasts[place]
        return np.sum(placebos**2, axis=(0, 2))  # type: ignore[no-any-return]


def _mean(values: Floats) -> Floats:
    """Each row's mean over what is seen; 0 if nothing is."""
    return np.nansum(values, axis=1) / np.maximum((~np.isnan(values)).sum(axis=1), 1)  # type: ignore[no-any-return]


def _as_used(panel: PanelData, used: Mask) -> PanelData:
    """The panel with a record of the treated rows that its gaps left with no comparison."""
    treated = (panel.row >= 0) & panel.is_on
    if lost := (treated & ~used).sum():
        why = f"{lost:,} treated unit-periods in which no comparison unit is seen"
        panel = replace(panel, left_out=(*panel.left_out, why))
    idle = panel.is_treated & ~(treated & used).any(axis=0)
    return panel.without(idle, "with no treated period that can be compared")


def _support(study: Study, worst: Batch | None, unsupported: float) -> Support:
    if worst is None or unsupported <= WARN_ABOVE:
        return Support(unsupported)
    return Support(
        unsupported,
        f"{unsupported:.1%} of the treated unit-periods have almost no counterpart among the "
        "comparison units",
        f"That holds above all in the cohort of {study.panel.periods[worst.start]}, which is "
        f"separated from them most by {listing(separating_columns(study.at_base(worst)[1]))}.",
        "Use fewer covariates, or leave out the treated units that are like no others.",
    )


def _caveats(panel: PanelData, errors: Errors) -> Iterator[Caveat]:
    if gaps := np.count_nonzero(panel.row < 0):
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
    if errors.uses_placebos and panel.start.min() <= _FEWEST_STEPS:
        yield Caveat(
            f"It takes {_FEWEST_STEPS + 1} periods before treatment to measure a unit's own noise, "
            "so the interval takes the treated to be no noisier than others of their size.",
            "interval",
        )
