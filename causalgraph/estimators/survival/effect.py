"""The fit and the effect of a treatment on the time to an event."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.diagnostics.positivity import Support
from causalgraph.diagnostics.targets import in_arm
from causalgraph.display import plots
from causalgraph.display.tables import Captioned
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.arms import ArmEffect, ArmFit
from causalgraph.estimators.options import Options
from causalgraph.estimators.survival.follow_up import EVENT, STATUS, FollowUp
from causalgraph.estimators.survival.incidence import Incidence, Payoff, risk_by
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, quantile, wald, wilson
from causalgraph.inference.stacking import Parts
from causalgraph.models.fitting import in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KNOTS = 10  # the times at which a curve is estimated in full
_UNIT = re.compile(r"(?:^|[\W_])(minutes|hours|days|weeks|months|years)$", re.IGNORECASE)
_CONTRASTS = {
    "difference": "a risk difference",
    "ratio": "a risk ratio",
    "odds_ratio": "an odds ratio",
    "hazard_ratio": "a hazard ratio",
    "rmst": "a difference",
}


class Mean(NamedTuple):
    """A method's fit of one pseudo-outcome."""

    fit: ArmFit
    outcome: ByRow

    def influence(self, block: Block) -> Floats:
        """Each row's influence on the two means."""
        return self.fit.estimates.influence(block.changed(y=self.outcome(block)))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SurvivalEffect(ArmEffect):
    """The effect of one level of a treatment against another on the time to an event.

    >>> data = pd.DataFrame({"t": [0, 1] * 40, "days": range(80), "death": [1, 1, 1, 0] * 20})
    >>> estimand = cg.identify(cg.Graph("t -> death"), "t", "death")
    >>> effect = cg.estimate(estimand, data, duration="days", horizon=40)
    >>> effect.arms["events"].tolist(), round(effect.value, 3)
    ([21, 10], -0.237)
    """

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "curves": "Each group's adjusted risk over time, with pointwise confidence bands.",
        **ArmEffect.plot_kinds,
    }

    fit: SurvivalFit

    @property
    def horizon(self) -> float:
        """The time up to which events count, in the unit of the durations."""
        return self.fit.given.horizon

    @property
    def arms(self) -> pd.DataFrame:
        """By level: rows, events, and the crude and adjusted risk, or under "rmst" the time."""
        fit, is_time = self.fit, self.scale == "rmst"
        values, spread = fit.values[:2], fit.spread(slice(2))
        reach = np.array([quantile(self.level, df) for df in spread.df])
        low, high = (
            values + np.outer([-1, 1], reach * spread.se)
            if is_time
            else wilson(values, spread.se**2, spread.effective_rows, reach).clip(0, 1)
        )
        columns = {
            "n": fit.sample.counts[:2],
            "events": fit.sample.sum(lambda block: in_arm(block, 2) @ block.y).astype(int),
            "crude": self._crude.values[:2],
            "value": values,
            "se": spread.se,
            "low": low,
            "high": high,
        }
        index = pd.Index(fit.sample.arms[:2], name=fit.sample.treatment)
        measure = "mean times free of the event" if is_time else "risks"
        caption = f"crude and value are the {measure} by the horizon, before and after adjustment."
        return Captioned(pd.DataFrame(columns, index), caption)

    @property
    def unadjusted(self) -> Interval:
        """The same contrast of the arms' plain Kaplan-Meier or Aalen-Johansen curves."""
        fit, options = self._crude, self.request.options
        value, gradient = fit.contrast(self.scale)
        spread = fit.covariance(gradient)
        found = fit.refine(wald(value, spread.se[0], self.level, spread.df[0]), spread, options)
        return found.exp() if options.is_ratio else found

    @property
    def curves(self) -> pd.DataFrame:
        """Each arm's adjusted risk, with its pointwise interval, at every time of the event."""
        return self._curves.copy()

    @cached_property
    def _crude(self) -> SurvivalFit:
        return self.fit.crude()

    @cached_property
    def _curves(self) -> pd.DataFrame:
        fit, curves = self.fit, self.fit.curves
        slots = np.flatnonzero(curves.exits[:, EVENT].any(axis=0))
        times = np.unique([0, *curves.times[slots], self.horizon])
        plain = np.hstack([np.zeros((2, 1)), curves.masses[:, 0].cumsum(axis=1)])
        plain = plain[:, np.searchsorted(curves.times, times, "right")]
        shares = np.arange(1, _KNOTS) / _KNOTS
        knots = np.searchsorted(plain.sum(axis=0), shares * plain[:, -1].sum())
        knots = np.unique(np.append(knots, len(times) - 1))
        means = fit.means_of([risk_by(curves.times, time) for time in times[knots]])
        named = {f"risk {at}": mean for at, mean in enumerate(means)}
        at_knots = SurvivalFit.of(
            named, fit.given, fit.method, curves=curves, means_of=fit.means_of
        )
        spread, frames = at_knots.spread(slice(None)), []
        for arm, size in enumerate(spread.effective_rows):
            risks, variances = at_knots.values[arm::2], spread.se[arm::2] ** 2
            # Between the knots, the weighted curve gives the steps, and the variance per unit of
            # binomial variance, which changes slowly, gives the band.
            rising = np.minimum(np.maximum.accumulate(risks), risks[-1])
            risk = np.interp(plain[arm], [0, *plain[arm, knots]], [0, *rising])
            risk = np.where((times == 0) & (plain[arm] == 0), 0, risk)
            binomial = risks * (1 - risks)
            per_unit = np.divide(
                variances, binomial, 0 * risks + 1 / size, where=binomial * size > 0.1
            )
            variance = risk * (1 - risk) * np.interp(times, times[knots], per_unit)
            reach = quantile(self.level, spread.df[arm - 2])
            low, high = wilson(risk, variance, size, reach).clip(0, 1) * ((times > 0) | (risk > 0))
            columns = {"risk": risk, "low": np.minimum(low, risk), "high": np.maximum(high, risk)}
            frames.append(pd.DataFrame({"time": times, "arm": fit.given.arms[arm], **columns}))
        return pd.concat(frames, ignore_index=True)

    def sentence(self) -> str:
        event, (control, treated) = self.fit.given.event, self.fit.values[:2]
        unit, numbers = self._time_unit, np.array([self.value, *self.ci])
        by = f"{self.horizon:,.6g} {unit}" if unit else f"{self._duration} = {self.horizon:,.6g}"
        if self.scale == "difference":
            unit, numbers = "points", 100 * numbers
        elif self.scale != "rmst":
            unit = ""
        # The last digit is the second of the interval's width.
        width = min(abs(numbers[2] - numbers[1]), *numbers[1:2] if "ratio" in self.scale else [9e9])
        digits = max(1 - math.floor(math.log10(width)), 0) if 0 < width < np.inf else 2
        digits = max(digits, {"difference": 1, "rmst": 0}.get(self.scale, 2))
        value, low, high = (f"{round(each, digits) + 0.0:,.{digits}f}" for each in numbers)
        if self.scale == "rmst":
            arms = f"Mean time without {event}, up to {by}: "
            arms += f"{treated:,.{digits}f} against {control:,.{digits}f}"
        else:
            places = max(1, 1 - math.floor(math.log10(100 * max(treated, control, 1e-8))))
            name = event if "=" in event else event[:1].upper() + event[1:]
            arms = f"{name} by {by}: {treated:.{places}%} against {control:.{places}%}"
        return (
            f"{arms}, {_CONTRASTS[self.scale]} of {value}{f' {unit}' if unit else ''} "
            f"({100 * self.level:g}% CI {low} to {high}), comparing {self.comparison} in "
            f"{self.population}."
        )

    def describe(self) -> str:
        method: Any = self.method
        competes = bool(self.fit.curves.hazards[:, 1].any())
        if "event" in self.fit.nuisance:
            score = method.score_model()
            text = (
                f"The hazard of the event{', and that of competing events,' * competes} was "
                f"modelled over a few periods by {in_words(method.outcome)}, with each group's own "
                "baseline, and the predicted curves were averaged over the target"
            )
            text += (
                " (g-computation)."
                if score is None
                else ". They were corrected by inverse probability weights for the treatment and "
                f"for censoring, with propensity scores from {in_words(score)} (doubly robust, "
                "augmented IPTW and IPCW)."
            )
            text += " Censoring was taken as independent given the treatment and the covariates."
        else:
            curve = "Aalen-Johansen" if competes else "Kaplan-Meier"
            text = (
                f"{super().describe()} Risks come from {curve} curves with the method's weights."
                if self.fit.given.informative
                else f"Risks come from each group's {curve} curve."
            )
            text += " Censoring was taken as independent within each group."
        if self.scale == "hazard_ratio":
            text += (
                " The hazard ratio is that of a Cox model with the treatment as its only term: if "
                "the hazards are not proportional, it is an average up to the horizon."
            )
        return text

    def details(self) -> dict[str, Any]:
        return super().details() | {"horizon": self.horizon}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind != "curves":
            return super()._draw(kind, ax)
        given, unit = self.fit.given, self._time_unit
        time = f"Time ({unit})" if unit else self._duration
        return plots.risk_curves(
            self._curves, given.treatment, (time, f"Risk of {given.event}"), ax
        )

    @property
    def _duration(self) -> str:
        return str(self.request.options.duration)

    @property
    def _time_unit(self) -> str:
        """The durations' unit, if their type or their name gives it."""
        named = _UNIT.search(self._duration)
        return self.fit.given.units.get(self._duration) or (named[1].lower() if named else "")


@dataclass(frozen=True, eq=False, kw_only=True)
class SurvivalFit(ArmFit):
    """A pair of values, the control's first, for each measure in `means`."""

    result: Any = SurvivalEffect

    given: FollowUp = None  # type: ignore[assignment]
    means: Mapping[str, Mean]
    curves: Incidence  # with the method's weights
    means_of: Callable[[Sequence[Payoff]], list[Mean]]
    followed: Callable[[], Sequence[Support]] = tuple  # positivity of staying uncensored
    crude: Callable[[], SurvivalFit] = field(default=None)  # type: ignore[assignment]
    refit: Callable[[AdjustingMethod, Mapping[str, Any]], AdjustingMethod] = field(default=None)  # type: ignore[assignment]

    @staticmethod
    def of(
        means: Mapping[str, Mean], given: FollowUp, method: AdjustingMethod, **own: Any
    ) -> SurvivalFit:
        """One fit from those of several pseudo-outcomes, which share their rows and weights."""
        first = next(iter(means.values())).fit
        bounds = {"rmst": (0, given.horizon), "hazard_ratio": (-np.inf, np.inf)}
        values = [mean.fit.values.clip(*bounds.get(name, (0, 1))) for name, mean in means.items()]
        seen = first.sample.map(
            lambda block: block.changed(y=1.0 * (block.columns[STATUS] == EVENT))
        )

        def parts(block: Block) -> Parts:
            influence = np.vstack([mean.influence(block) for mean in means.values()])
            return Parts(influence, np.zeros((1, 1)))

        def debiased() -> ArmFit | None:
            fits = {name: mean.fit.debiased() for name, mean in means.items()}
            found = {
                name: Mean(fit or means[name].fit, means[name].outcome)
                for name, fit in fits.items()
            }
            return SurvivalFit.of(found, given, method, **own) if any(fits.values()) else None

        shared = {each.name: getattr(first, each.name) for each in fields(ArmFit)}
        shared |= {"sample": replace(seen, is_binary=True), "given": given, "method": method}
        shared |= {"values": np.concatenate(values), "parts": parts, "first_stages": ()}
        shared |= {"result": SurvivalEffect, "debiased": debiased, "subgroup": None}
        return SurvivalFit(**shared, means=means, **own)

    @cached_property
    def estimates(self) -> Estimates:
        def influence(block: Block) -> Floats:
            return self.parts(block).residual

        groups = np.tile(np.eye(2, dtype=bool), (len(self.means), 1))
        return Estimates(self.values, self.sample, influence, self.group_weights(), groups)

    def group_weights(self) -> ByRow:
        return next(iter(self.means.values())).fit.group_weights()

    def spread(self, values: slice) -> Covariance:
        """The covariance of some of the values."""
        picks = np.eye(len(self.values))[values]
        return self.covariance_of(self.estimates.transform(self.values[values], picks))

    def rows_in_words(self) -> str:
        return replace(next(iter(self.means.values())).fit, given=self.given).rows_in_words()

    def support(self) -> Sequence[Support]:
        return [*super().support(), *self.followed()]

    def contrast(self, scale: str) -> tuple[float, Floats]:
        measure = scale if scale in self.means else "risk"
        at, gradient = 2 * list(self.means).index(measure), np.zeros(len(self.values))
        pair = replace(self, values=self.values[at : at + 2])
        value, gradient[at : at + 2] = ArmFit.contrast(
            pair, scale if measure == "risk" else "difference"
        )
        return value, gradient

    def _for_few_events(
        self, usual: Interval, covariance: Covariance, options: Options
    ) -> Interval:
        return (
            usual
            if options.scale == "rmst"
            else super()._for_few_events(usual, covariance, options)
        )

    @cached_property
    def frozen(self) -> AdjustingMethod:
        return self.refit(super().frozen, self.nuisance)
