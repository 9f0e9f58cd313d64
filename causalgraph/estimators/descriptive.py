"""What a reader sees before any adjustment: the arms' crude means, and Table 1."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.display.tables import Captioned
from causalgraph.display.text import decimals, fixed
from causalgraph.estimators.method import Fit, Options, for_few_events
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, quantile, wilson
from causalgraph.parallel import cached_property

MOST_LEVELS = 30  # a category with more is only counted, since its levels may name people


@dataclass(frozen=True, eq=False, kw_only=True)
class CrudeFit(Fit):
    """The mean recorded outcome of the control and the treated arm, with sampling weights."""

    totals: Floats  # of each arm's weights

    @staticmethod
    def of(sample: Sample) -> CrudeFit:
        """The crude means of a sample's rows."""
        totals, sums = sample.sum(lambda b: ((w := _recorded(b)).sum(axis=1), w @ b.y))
        return CrudeFit(sample=sample, values=sums / totals, totals=totals)

    @cached_property
    def estimates(self) -> Estimates:
        means, totals = self.values[:, None], self.totals[:, None]

        def influence(block: Block) -> Floats:
            return _recorded(block) * (block.y - means) / totals

        return Estimates(self.values, self.sample, influence, _recorded, np.eye(2, dtype=bool))

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        return for_few_events(self, interval, covariance, options)


def _recorded(block: Block) -> Floats:
    return in_arm(block, 2) * (block.w * (block.r > 0))


def arms_table(
    fit: Fit, crude: Fit, means: Iterable[tuple[int, Covariance, int]], level: float, is_risk: bool
) -> pd.DataFrame:
    """The two arms' counts, with their crude means and the fit's adjusted ones."""
    sample, rows = fit.sample, []
    for arm, (place, spread, at) in enumerate(means):
        value, se = fit.values[place], spread.se[at]
        is_normal = is_risk and not (sample.is_clustered or spread.strata)
        reach = quantile(level, np.inf if is_normal else spread.df[at])
        low, high = value - reach * se, value + reach * se
        if is_risk and 0 <= value <= 1:
            size = spread.effective_rows[min(arm, len(spread.effective_rows) - 1)]
            low, high = wilson(np.array(value), se**2, size, reach).clip(0, 1)
        rows.append((sample.counts[arm], crude.values[arm], value, se, low, high))
    index = pd.Index(sample.arms[:2], name=sample.label(sample.treatment))
    table = pd.DataFrame(rows, index, ["n", "crude", "value", "se", "low", "high"])
    if sample.is_binary:
        events = sample.sum(lambda block: in_arm(block, 2) @ (block.y * (block.r > 0)))
        table.insert(1, "events", events.round().astype(int))
    return table


def table_one(
    before: Sample, after: Sample, weights: ByRow | None, missing: pd.Series[int]
) -> pd.DataFrame:
    """The covariates of `before` by arm, and their balance in the weighted rows of `after`."""
    counts, means, variances = _moments(before, lambda block: block.w)
    adjusted = means * np.nan if weights is None else _moments(after, weights)[1]
    spread = np.sqrt(variances[:, :2].mean(axis=1))
    gaps = np.array([each[:, 1] - each[:, 0] for each in (means, adjusted)])
    with np.errstate(divide="ignore", invalid="ignore"):
        smds = np.where((spread == 0) & (gaps == 0), 0, gaps / spread).round(12).T + 0.0
    names, blank = ["Rows"], [""] * len(before.arms)
    rows: list[list[object]] = [["n", *(f"{n:,}" for n in before.counts), None, np.nan, np.nan]]
    features = iter(zip(counts, means, np.sqrt(variances), smds, strict=True))
    for name in before.covariates:
        label, levels, lacking = before.label(name), before.levels.get(name), missing.get(name, 0)
        if levels is None:
            ones, mean, sd, smd = next(features)
            statistic, cells = _number_cells(before, name, ones, mean + before.centres[name], sd)
            names.append(label)
            rows.append([statistic, *cells, lacking, *smd])
        elif len(levels) > MOST_LEVELS:
            names.append(label)
            rows.append([f"{len(levels):,} levels", *blank, lacking, np.nan, np.nan])
        else:
            for place, level in enumerate(levels):
                count, share, _, smd = next(features)
                names.append(f"{label} = {level}")
                rows.append(["n (%)", *_shares(count, share), None if place else lacking, *smd])
    arms = [f"{before.label(before.treatment)} = {arm}" for arm in before.arms]
    columns = ["statistic", *arms, "missing", "smd_before", "smd_after"]
    table = pd.DataFrame(rows, pd.Index(names, name="covariate"), columns)
    caption = (
        f"An SMD is the standardised difference of {before.arms[1]} against {before.arms[0]}, "
        "before or after adjustment. Missing values are counted among all eligible rows."
        + " Means and percentages use the sampling weights, and counts do not."
        * before.is_weighted
    )
    return Captioned(table.astype({"missing": "Int64"}), caption)


def _moments(sample: Sample, weights: ByRow) -> tuple[Floats, Floats, Floats]:
    """By feature and arm: the count of ones, the centred mean, and the variance.

    A feature is a number column or one level. Its count is NaN unless it holds only 0 and 1.
    """
    count, centres = len(sample.arms), sample.centres
    widths = {name: len(sample.levels.get(name, ())) for name in sample.covariates}

    def part(block: Block) -> tuple[Floats, Floats]:
        arms = in_arm(block, count)
        weight, found = arms * weights(block), [np.empty((3, 0, count))]
        for name, width in widths.items():
            values = block.columns[name]
            if not width:
                is_flag = ((values == 0) | (values == 1)).all()
                ones = np.dot(arms, values) if is_flag else np.full(count, np.nan)
                centred = values - centres[name]
                sums = ones, np.dot(weight, centred), np.dot(weight, centred**2)
                found.append(np.array(sums)[:, None])
            elif width <= MOST_LEVELS:
                cells, own = values.astype(int) * count + block.t, weight.sum(axis=0)
                rows, total = (np.bincount(cells, each, width * count) for each in (None, own))
                found.append(np.reshape([rows, total, total], (3, width, count)))
        return np.hstack(found), np.array([weight.sum(axis=1), np.vecdot(weight, weight)])

    (ones, sums, squares), (total, weight_squares) = sample.sum(part)
    total = np.where(total == 0, np.nan, total)
    means, unbiased = sums / total, np.maximum(1 - weight_squares / total**2, 1e-12)
    variances = squares / total - means**2
    return ones, means, np.where(variances > 1e-13 * means**2, variances, 0) / unbiased


def _number_cells(
    sample: Sample, name: str, ones: Floats, means: Floats, sds: Floats
) -> tuple[str, list[str]]:
    if not np.isnan(ones).any():
        return "n (%) with 1", _shares(ones, means)
    if name in sample.dates:
        dates = pd.to_datetime(np.nan_to_num(means), unit="s").strftime("%Y-%m-%d")
        days = sds / pd.Timedelta(days=1).total_seconds()
        return "mean (SD in days)", [f"{d} ({sd:,.0f})" for d, sd in zip(dates, days, strict=True)]
    places = decimals(np.nanmax(sds), 1)
    pairs = zip(means, sds, strict=True)
    return "mean (SD)", [f"{fixed(mean, places)} ({fixed(sd, places)})" for mean, sd in pairs]


def _shares(counts: Floats, shares: Floats) -> list[str]:
    return [f"{n:,.0f} ({share:z.1%})" for n, share in zip(counts, shares, strict=True)]
