"""The effect of a treatment on the time to an event: its tables, its plot and its words."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from causalgraph.diagnostics.chances import TARGETS
from causalgraph.display import plots
from causalgraph.display.text import capitalised
from causalgraph.estimators.adjustment import AdjustedFit
from causalgraph.estimators.aipw import Weighting
from causalgraph.estimators.arms import ArmEffect
from causalgraph.estimators.scores import Task
from causalgraph.estimators.survival.fit import SurvivalFit
from causalgraph.estimators.survival.means import ModelledMeans
from causalgraph.models import Linear, Logit
from causalgraph.models.model import in_words
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_UNIT = re.compile(r"(?:^|[\W_])(minutes|hours|days|weeks|months|years)$", re.IGNORECASE)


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
    def assumptions(self) -> tuple[str, ...]:
        """The estimand's, and that censoring is independent."""
        is_modelled = isinstance(self.fit.means, ModelledMeans)
        alike = "the treatment and the covariates" if is_modelled else "the treatment"
        return (
            *super().assumptions,
            f"Independent censoring: among rows alike in {alike}, those whose follow-up ends "
            "early have the same later risk as those who stay.",
        )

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

    @property
    def _event(self) -> str:
        name, event = self.estimand.outcome, self.fit.given.event
        is_plain = event in (name, f"{name} = {self.request.options.event}")
        return self.outcome_label if is_plain and self.outcome_label != name else event

    @property
    def measure(self) -> str:
        """The risk or the mean time, and its horizon."""
        time = f"{self.horizon:,.6g}"
        by = f"{time} {self._time_unit}" if self._time_unit else f"{self._duration} = {time}"
        if self.scale == "rmst":
            return f"Mean time without {self._event}, up to {by}"
        is_label = self._event != self.fit.given.event
        return f"{self._event if is_label else capitalised(self._event)} by {by}"

    @property
    def _mean_bounds(self) -> tuple[float, float]:
        return 0, self.horizon if self.scale == "rmst" else 1

    @property
    def _unit(self) -> str:
        return f" {self._time_unit}".rstrip() if self.scale == "rmst" else ""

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
            self._curves, given.label(given.treatment), (time, f"Risk of {self._event}"), ax
        )

    @property
    def _duration(self) -> str:
        return self.request.options.label(str(self.request.options.duration))

    @property
    def _time_unit(self) -> str:
        """The durations' unit, if their type or their name gives it."""
        column = str(self.request.options.duration)
        named = _UNIT.search(column) or _UNIT.search(self._duration.rstrip(")"))
        return self.fit.given.units.get(column) or (named[1].lower() if named else "")
