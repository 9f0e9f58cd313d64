"""The effect of a treatment on the time to an event: its tables, its plot and its words."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.diagnostics.targets import TARGETS, in_arm
from causalgraph.display import plots
from causalgraph.display.tables import Captioned
from causalgraph.estimators.adjustment import AdjustedFit
from causalgraph.estimators.aipw import Weighting
from causalgraph.estimators.arms import ArmEffect
from causalgraph.estimators.scores import Task
from causalgraph.estimators.survival.fit import SurvivalFit
from causalgraph.estimators.survival.means import ModelledMeans
from causalgraph.inference.intervals import Interval, quantile, wald, wilson
from causalgraph.models import Linear, Logit
from causalgraph.models.fitting import in_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNIT = re.compile(r"(?:^|[\W_])(minutes|hours|days|weeks|months|years)$", re.IGNORECASE)
_CONTRASTS = {
    "difference": "a risk difference",
    "ratio": "a risk ratio",
    "odds_ratio": "an odds ratio",
    "hazard_ratio": "a hazard ratio",
    "rmst": "a difference",
}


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
    def means(self) -> dict[Any, float]:
        """The target's risk under each of the two levels, or under "rmst" its mean time."""
        return dict(zip(self.sample.arms[:2], self.fit.values.tolist(), strict=False))

    @property
    def arms(self) -> pd.DataFrame:
        """By level: rows, events, and the crude and adjusted risk, or under "rmst" the time."""
        fit, is_time = self.fit, self.scale == "rmst"
        values, picks = fit.values[:2], np.eye(2, len(fit.values))
        spread = fit.covariance_of(fit.estimates.transform(values, picks))
        if is_time:
            reach = spread.se * [quantile(self.level, df) for df in spread.df]
            low, high = np.clip([values - reach, values + reach], 0, self.horizon)
        else:
            reach = fit.reach(spread, self.level)
            low, high = wilson(values, spread.se**2, spread.effective_rows, reach).clip(0, 1)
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
    def _crude(self) -> AdjustedFit:
        unadjusted = replace(self.fit.sample, covariates=())
        return self.fit.analysis(Weighting(Logit())).solve(unadjusted, Task(TARGETS["ate"]))

    @cached_property
    def _curves(self) -> pd.DataFrame:
        return self.fit.curves(self.level)

    def sentence(self) -> str:
        event, (control, treated) = self.fit.given.event, self.fit.values[:2]
        time, numbers = f"{self.horizon:,.6g}", np.array([self.value, *self.ci])
        by = f"{time} {self._time_unit}" if self._time_unit else f"{self._duration} = {time}"
        unit = {"difference": " points", "rmst": f" {self._time_unit}".rstrip()}.get(self.scale, "")
        numbers *= 100 if self.scale == "difference" else 1
        least = {"difference": 1, "rmst": 0}.get(self.scale, 2)
        decimals = _decimals(numbers[2] - numbers[1], least)
        value, low, high = (f"{round(each, decimals) + 0.0:,.{decimals}f}" for each in numbers)
        if self.scale == "rmst":
            arms = f"Mean time without {event}, up to {by}: "
            arms += f"{treated:,.{decimals}f} against {control:,.{decimals}f}"
        else:
            decimals = _decimals(100 * max(treated, control), 1)
            name = event if "=" in event else event[:1].upper() + event[1:]
            arms = f"{name} by {by}: {treated:.{decimals}%} against {control:.{decimals}%}"
        return (
            f"{arms}, {_CONTRASTS[self.scale]} of {value}{unit} ({100 * self.level:g}% CI {low} to "
            f"{high}), comparing {self.comparison} in {self.population}."
        )

    def describe(self) -> str:
        method: Any = self.method
        competes = bool(self.fit.means.curves.hazards[:, 1].any())
        if isinstance(self.fit.means, ModelledMeans):
            score, model = method.score_model(), method.outcome
            model = Logit(model.terms) if isinstance(model, Linear) else model
            text = (
                f"The hazard of the event{', and that of competing events,' * competes} was "
                f"modelled over a few periods by {in_words(model)}, with each group's own "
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


def _decimals(size: float, least: int) -> int:
    """How many decimals show two digits of a number of this size."""
    return max(1 - math.floor(math.log10(size)), least) if 0 < size < np.inf else least
