"""The fit of a time-to-event outcome: several pairs of means, and the risk curves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.diagnostics.positivity import Support
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.method import Options
from causalgraph.estimators.survival.follow_up import EVENT, STATUS, FollowUp
from causalgraph.estimators.survival.incidence import risk_by
from causalgraph.estimators.survival.means import Mean, ModelledMeans, WeightedMeans
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, Parts
from causalgraph.inference.intervals import Interval, quantile, wilson
from causalgraph.parallel import cached_property

_KNOTS = 10  # the times at which a curve is estimated in full


@dataclass(frozen=True, eq=False, kw_only=True)
class SurvivalFit(ArmFit):
    """A pair of values, the control's first, for each of the `measures`."""

    given: FollowUp = None  # type: ignore[assignment]
    measures: Mapping[str, Mean]  # "risk", and "rmst" before it or "hazard_ratio" after it
    means: WeightedMeans | ModelledMeans
    analysis: Callable[[AdjustingMethod], AdjustingMethod]  # a method's, with these hazards' terms

    @staticmethod
    def of(measures: Mapping[str, Mean], **own: Any) -> SurvivalFit:
        """One fit from those of several pseudo-outcomes, which share their rows and weights."""
        first = next(iter(measures.values())).fit
        bounds = {"rmst": (0, own["given"].horizon), "hazard_ratio": (-np.inf, np.inf)}
        values = [
            each.fit.values.clip(*bounds.get(name, (0, 1))) for name, each in measures.items()
        ]
        seen = first.sample.map(lambda b: b.changed(y=1.0 * (b.columns[STATUS] == EVENT)))

        def parts(block: Block) -> Parts:
            whole = np.vstack([each.influence(block) for each in measures.values()])
            return Parts(whole, np.zeros((1, 1)))

        def debiased() -> ArmFit | None:
            found = {name: new for name, each in measures.items() if (new := each.debiased())}
            return SurvivalFit.of({**measures, **found}, **own) if found else None

        shared = {each.name: getattr(first, each.name) for each in fields(ArmFit)}
        shared |= {"sample": replace(seen, is_binary=True), "values": np.concatenate(values)}
        shared |= {"parts": parts, "first_stages": (), "debiased": debiased, "subgroup": None}
        return SurvivalFit(**(shared | own), measures=measures)

    @property
    def _first(self) -> ArmFit:
        return next(iter(self.measures.values())).fit

    @cached_property
    def estimates(self) -> Estimates:
        parts, groups = self.parts, np.tile(np.eye(2, dtype=bool), (len(self.measures), 1))
        weights = self.group_weights()
        return Estimates(self.values, self.sample, lambda b: parts(b).residual, weights, groups)

    @cached_property
    def frozen(self) -> AdjustingMethod:
        return self.analysis(super().frozen)

    def group_weights(self) -> ByRow:
        return self._first.group_weights()

    def rows_in_words(self) -> str:
        return replace(self._first, given=self.given).rows_in_words()

    def support(self) -> Sequence[Support]:
        return [*super().support(), *self.means.support()]

    def contrast(self, scale: str) -> tuple[float, Floats]:
        measure, scale = (scale, "difference") if scale in self.measures else ("risk", scale)
        at, gradient = 2 * list(self.measures).index(measure), np.zeros(len(self.values))
        pair = replace(self, values=self.values[at : at + 2])
        value, gradient[at : at + 2] = ArmFit.contrast(pair, scale)
        return value, gradient

    def _for_few_events(
        self, usual: Interval, covariance: Covariance, options: Options
    ) -> Interval:
        is_time = options.scale == "rmst"
        return usual if is_time else super()._for_few_events(usual, covariance, options)

    def curves(self, level: float) -> pd.DataFrame:
        """Each arm's risk and its Wilson interval, at 0, every time of the event, and the horizon.

        The risk and its variance are estimated in full at a few knots. Between those, the weighted
        curve gives the steps, and the variance follows its ratio to Greenwood's.
        """
        weighted = self.means.curves
        times = weighted.times[weighted.exits[:, EVENT].any(axis=0)]
        times = np.unique(np.append(times, [0, self.given.horizon]))
        steps = np.hstack([np.zeros((2, 1)), weighted.masses[:, 0].cumsum(axis=1)])
        steps = steps[:, np.searchsorted(weighted.times, times, "right")]
        knots = np.searchsorted(
            steps.sum(axis=0), np.arange(1, _KNOTS) / _KNOTS * steps[:, -1].sum()
        )
        knots = np.unique(np.append(knots, len(times) - 1))
        means = self.means.of([risk_by(weighted.times, time) for time in times[knots]])
        own = {name: getattr(self, name) for name in ("given", "method", "means", "analysis")}
        fit = SurvivalFit.of({f"risk {at}": mean for at, mean in enumerate(means)}, **own)
        spread, frames = fit.covariance_of(fit.estimates), []
        # Without clusters, a risk's variance follows from the risk itself.
        reach = [quantile(level, df if spread.clusters else np.inf) for df in spread.df[-2:]]
        slots = np.searchsorted(weighted.times, times)
        censoring_weights = (weighted.free / weighted.at_risk)[:, slots]
        for arm, size in enumerate(spread.effective_rows):
            risks, variances = fit.values[arm::2], spread.se[arm::2] ** 2
            rising = np.minimum(np.maximum.accumulate(risks), risks[-1])
            has_begun = (times > 0) | (steps[arm] > 0)
            risk = np.interp(steps[arm], [0, *steps[arm, knots]], [0, *rising]) * has_begun
            odds = risk / np.maximum(1 - risk, 1e-9)
            greenwood = (1 - risk) ** 2 * (
                np.diff(odds, prepend=0) * censoring_weights[arm]
            ).cumsum()
            ratios = np.full(len(knots), 1 / size)
            np.divide(variances, greenwood[knots], ratios, where=greenwood[knots] * size > 0.1)
            variance = greenwood * np.interp(times, times[knots], ratios)
            low, high = wilson(risk, variance, size, reach[arm]) * has_begun
            columns = {"risk": risk, "low": low.clip(0, risk), "high": high.clip(risk, 1)}
            frames.append(pd.DataFrame({"time": times, "arm": self.given.arms[arm], **columns}))
        return pd.concat(frames, ignore_index=True)
