"""What the rows say of a model of the effect, and the summaries that need no model.

Each fold is predicted by a model from the folds before it, and never from those after. In ordinary
cross-validation every pair of folds meets twice, once in each role, which under an even effect
makes standard errors too small (Wager 2024).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, two_sided, wald
from causalgraph.models.basis import NUMBER, Basis, whitener
from causalgraph.parallel import cached_property
from causalgraph.targeting.learner import EffectModel, Learner
from causalgraph.targeting.scores import FOLDS, Contrast, folds, members

GROUPS = 5
_MOST_BINS = 30


def table(values: Floats, errors: Floats, df: Floats, level: float) -> pd.DataFrame:
    """Estimates with their Wald intervals."""
    from scipy.special import stdtrit

    reach = errors * stdtrit(df, (1 + level) / 2)
    return pd.DataFrame(
        {"value": values, "se": errors, "low": values - reach, "high": values + reach}
    )


def interval(rows: Sample, value: float, influence: Floats, level: float) -> Interval:
    """The interval of an estimate to which each of the rows, in their order, adds its influence."""
    block = rows.whole("").with_column("(influence)", influence)
    estimates = Estimates(
        np.zeros(1), rows.with_rows(block), lambda block: block.columns["(influence)"][None]
    )
    found = sandwich(estimates)
    return wald(value, found.se[0], level, found.df[0])


def mean(rows: Sample, totals: Floats, weights: Floats, level: float) -> Interval:
    """The sum of the rows' `totals` over the sum of their `weights`."""
    if not (size := weights.sum()):
        return Interval(np.nan, np.nan, (np.nan, np.nan), np.nan)
    value = totals.sum() / size
    return interval(rows, value, (totals - value * weights) / size, level)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The rows after the first fold, each with the benefit that earlier folds predict for it."""

    rows: Sample
    contrast: Contrast
    sign: int  # -1 if a lower outcome is better
    drafts: list[EffectModel]  # from the first fold, the first two, and so on

    @staticmethod
    def of(learner: Learner, contrast: Contrast, sign: int) -> HeldOut:
        """Fit a model on each run of folds from the first."""
        sample, block = learner.sample, learner.sample.whole("")
        runs = (sample.with_rows(block.take(folds(block) < k)) for k in range(1, FOLDS))
        drafts = [learner.draft(rows, contrast.response) for rows in runs]
        return HeldOut(sample.with_rows(block.take(folds(block) > 0)), contrast, sign, drafts)

    @cached_property
    def _predictions(self) -> Sequence[tuple[Ints, Floats]]:
        """For each fold, its rows from the least to the most predicted benefit, and the effects."""
        block, found = self.rows.whole(""), []
        for fold, model in enumerate(self.drafts, 1):
            at = np.flatnonzero(folds(block) == fold)
            values = model.values(block.take(at))
            order = np.argsort(np.float32(self.sign * (values - values[0])), kind="stable")
            found.append((at[order], values[order]))
        return found

    @cached_property
    def _percentiles(self) -> Floats:
        """Each row's place in the target, by benefit, in its fold. Ties fall at random."""
        weight = members(self.rows.whole(""))
        found = np.empty(len(weight))
        for at, _ in self._predictions:
            found[at] = (weight[at].cumsum() - weight[at] / 2) / (weight[at].sum() + 1e-300)
        return found

    def p_value(self) -> float:
        """The one-sided test that effects rise with their predictions.

        It is the calibration test of Chernozhukov, Demirer, Duflo and Fernández-Val (2018).
        """
        block, response = self.rows.whole(""), self.contrast.response
        y, weight = response.values(block), response.weight_in_fit(block) + 1e-300
        terms, rounding = np.zeros(len(block)), 1e-14 * self.rows.outcome_variance
        for at, predicted in self._predictions:
            x, left = (v - np.average(v, weights=weight[at]) for v in (predicted, y[at]))
            if (variance := np.average(x**2, weights=weight[at])) > rounding:
                terms[at] = weight[at] * x * left / np.sqrt(variance)
        found = interval(
            self.rows, terms.sum(), terms - block.w * terms.sum() / block.w.sum(), 0.95
        )
        if not found.se:
            return 1.0
        tail = two_sided(found.value / found.se, found.df) / 2
        return tail if found.value > 0 else 1 - tail

    def groups(self, level: float) -> pd.DataFrame:
        """The mean effect in each fifth of the rows, from the least to the most benefit."""
        block = self.rows.whole("")
        score, weight = self.contrast.score(block), members(block)
        group = np.minimum(self._percentiles * GROUPS // 1, GROUPS - 1)
        chosen = (group == each for each in range(GROUPS))
        found = [mean(self.rows, score * rows, weight * rows, level) for rows in chosen]
        return pd.DataFrame(
            [(each.value, each.se, *each.ci) for each in found],
            pd.RangeIndex(1, GROUPS + 1, name="group"),
            ["value", "se", "low", "high"],
        )

    def qini(self, level: float) -> tuple[Interval, pd.DataFrame]:
        """The area between the Qini curve and random targeting, and both curves.

        It is the rank-weighted average treatment effect of Yadlowsky and others (2025).
        """
        block, place = self.rows.whole(""), self._percentiles
        weight = members(block) / members(block).sum()
        gain = self.sign * self.contrast.score(block) / members(block).sum()
        order, excess = np.argsort(-place, kind="stable"), gain - weight * gain.sum()
        area, height = float((place - 0.5) @ excess), np.empty(len(block))
        height[order] = excess[order].cumsum()
        # A row also moves the others' ranks, by the height of the curve where it stands.
        influence = (place - 0.5) * excess + weight * (height - 2 * area)
        shares = pd.Index(np.linspace(0, 1, 101), name="share")
        treated, gained = (np.append(0, each[order].cumsum()) for each in (weight, gain))
        curves = {"targeted": np.interp(shares, treated, gained), "random": shares * gain.sum()}
        return interval(self.rows, area, influence, level), pd.DataFrame(curves, shares)


def best_linear_projection(sample: Sample, contrast: Contrast, level: float) -> pd.DataFrame:
    """The regression of the AIPW scores on the covariates (Semenova and Chernozhukov 2021).

    Each category's first level is the reference, and a term that others determine is NaN.
    """
    features = [
        ((name, code),)
        for name in sample.informative
        for code in (range(1, len(sample.levels[name])) if name in sample.levels else [NUMBER])
    ]
    basis = replace(Basis.of([], sample), features=tuple(features))

    def moments(block: Block) -> tuple[Floats, Floats]:
        design = basis.design(block)
        return design.gram(members(block)), design.sums(contrast.score(block)[None])[0]

    gram, sums = sample.sum(moments)
    inverse = (root := whitener(gram)) @ root.T
    coef, uncentre = inverse @ sums, np.eye(len(gram))
    uncentre[0, 1:] = [-sample.centres[n] if code == NUMBER else 0 for ((n, code),) in features]

    def influence(block: Block) -> Floats:
        design, weight = basis.design(block), members(block)
        residual = contrast.score(block) - weight * design.times(coef[None])[0]
        leverage = np.minimum(weight * design.quadratic(inverse), 0.8)
        return design.times(uncentre @ inverse) * residual / np.sqrt(1 - leverage)  # type: ignore[no-any-return]

    found = sandwich(Estimates(coef, sample, influence))
    result = table(uncentre @ coef, found.se, found.df, level)
    result.loc[np.diag(inverse @ gram) < 1 - 1e-6] = np.nan
    return result.set_axis(pd.Index([name for name, _ in basis.layout(sample)], name="term"))


def profiles(sample: Sample, model: EffectModel, level: float) -> dict[str, pd.DataFrame]:
    """For each covariate, the mean predicted effect by its commonest levels or in its deciles."""
    block, found = sample.pilot.whole(""), {}
    block = block.take(members(block) > 0)
    for name in sample.covariates:
        values = block.columns[name]
        distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        if name not in sample.levels and len(distinct) > 10:
            codes = np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values)
            counts = np.bincount(codes)
        shown = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_BINS, (counts > 0).sum())])
        weights = (codes == shown[:, None]) * members(block)
        if name in sample.levels:
            index = pd.Index([sample.levels[name][code] for code in distinct[shown]])
        else:
            index = pd.Index(weights @ values / weights.sum(axis=1))
            index = pd.to_datetime(index, unit="s") if name in sample.dates else index
        value, se, df = model.averages(block, weights)
        found[name] = table(value, se, df, level).set_axis(index.rename(sample.label(name)))
    return found
