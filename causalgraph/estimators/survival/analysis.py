"""An adjusting method on a time-to-event outcome.

`follow_up` reads the rows. `incidence` turns each measure, such as the risk by the horizon, into a
payoff. `means` estimates the arms' mean payoffs, from a method's weights or with the models of
`hazards`, and `fit` hands them to the pipeline.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, in_arm
from causalgraph.errors import Caveat, DataError, MethodError
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.aipw import DoublyRobust, Weighting, largest_weight, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.method import Request
from causalgraph.estimators.regression import Regression
from causalgraph.estimators.scores import Task, gauge_for, scored
from causalgraph.estimators.survival.effect import SurvivalEffect
from causalgraph.estimators.survival.fit import SurvivalFit
from causalgraph.estimators.survival.follow_up import (
    CENSORED,
    COMPETING,
    EVENT,
    TIME,
    FollowUp,
    read_follow_up,
    require_follow_up,
)
from causalgraph.estimators.survival.hazards import Hazards
from causalgraph.estimators.survival.incidence import Incidence, risk_by, time_free, with_slots
from causalgraph.estimators.survival.means import ModelledMeans, WeightedMeans
from causalgraph.models import Auto, Linear
from causalgraph.models.fitted import Rows
from causalgraph.models.model import AnyModel, is_flexible

# Greenwood's interval falls short with few rows at risk (Fay, Brittain and Proschan 2013).
_FEW_AT_RISK = 10


@dataclass(frozen=True)
class TimeToEvent(AdjustingMethod):
    """The analysis that takes a method's place when a request has a `duration`."""

    method: AdjustingMethod
    scale: str
    hazard_models: Mapping[int, AnyModel] = field(default_factory=dict)  # by cause, for a refit

    @staticmethod
    def of(request: Request) -> TimeToEvent:
        """The analysis of a request, if its estimand and method have a meaning for one."""
        method, strategy = request.method, request.estimand.strategy
        if strategy != "backdoor" or not isinstance(method, AdjustingMethod):
            raise MethodError(
                f"duration= is for estimands that adjust for covariates, and this is a {strategy} "
                "one. If every row was followed to the horizon, leave it out for a 0/1 outcome."
            )
        if "ate" not in method.targets:
            raise MethodError(
                f"{type(method).__name__} gives no curve for each group, so it cannot take "
                "duration=. Use DoublyRobust, which with target='ato' needs as little overlap."
            )
        if request.options.missing == "weight":
            raise MethodError(
                "missing='weight' cannot be used with duration=. Record a row whose fate is "
                "unknown as censored when it was last seen, or pass missing='drop'."
            )
        return TimeToEvent(method, request.options.scale)

    @property
    def propensity(self) -> AnyModel:
        """The method's model of the treatment, which a check may borrow."""
        return self.method.propensity  # type: ignore[attr-defined]

    @property
    def outcome(self) -> AnyModel:
        """The method's model of the outcome."""
        return self.method.outcome  # type: ignore[attr-defined]

    def including(self, columns: Sequence[str]) -> Self:
        return replace(self, method=self.method.including(columns))

    def prepare(self, request: Request, *, every_level: bool = False) -> Sample:
        known = self.method.score_model()
        sample = read_follow_up(request, [known] if isinstance(known, str) else [])
        if not sample.arms:
            raise MethodError(
                f"duration= compares two levels, and {sample.treatment!r} is a dose. Group it, or "
                "list it in categorical= and name two levels with treated= and control=."
            )
        return sample

    def fit(self, sample: Sample, request: Request) -> SurvivalFit:
        options = request.options
        task = Task(TARGETS[options.target], options.seed)
        fit = self._solve(sample, task, partial(self.method.fit, request=request))
        # Models that never saw a subgroup's column could miss both its events and its censoring.
        if not {*options.groupings} <= {*sample.covariates}:
            fit = replace(fit, subgroup=None)
        fit = fit.described(options)
        return replace(fit, notes=tuple(dict.fromkeys(fit.notes)))

    def solve(self, sample: Sample, task: Task) -> SurvivalFit:
        return self._solve(sample, task, partial(self.method.solve, task=task))

    def _solve(self, given: Any, task: Task, ordinary: Callable[[Sample], Any]) -> SurvivalFit:
        """`ordinary` is the method on an outcome without censoring."""
        require_follow_up(given)
        if not given.sum(lambda block: block.y @ (block.t < 2)):
            raise DataError(
                f"No row has the event ({given.event}) by the horizon of {given.horizon:g}. Check "
                "event= and the horizon's unit, or choose a later horizon."
            )
        (sample, times), method = with_slots(given), self.method
        if isinstance(method, DoublyRobust | Regression) and sample.informative:
            return self._modelled(sample, times, task)
        if not isinstance(method, Weighting):
            return self._fit(sample, WeightedMeans(sample, times, ordinary))
        # One fit of the score serves every pseudo-outcome.
        found = scored(sample, method.propensity, task, method.trim)

        def weighting(rows: Sample) -> ArmFit:
            return weighted(replace(found, sample=rows), task, {})

        return self._fit(sample, WeightedMeans(found.sample, times, weighting))

    def _modelled(self, sample: FollowUp, times: Floats, task: Task) -> SurvivalFit:
        """The outcome model serves the events, and the propensity model serves censoring too."""
        method: Any = self.method
        is_augmented, is_orthogonal = isinstance(method, DoublyRobust), is_flexible(method.outcome)
        propensity = method.propensity if is_augmented else Auto()
        trim, folds = (method.trim, method.folds) if is_augmented else (None, None)
        found = scored(sample, propensity, task, trim, folds)
        events = gauge_for(method.outcome) if isinstance(method.outcome, Linear) else method.outcome
        censoring = Auto() if isinstance(propensity, str) else propensity
        models = {EVENT: events, COMPETING: events, CENSORED: censoring, **self.hazard_models}
        hazards = Hazards.fitted(
            found.sample, times, models, found.score, folds=folds, seed=task.seed
        )
        most = largest_weight(found.sample, task) if is_orthogonal else np.inf
        means = ModelledMeans(found, task, hazards, is_augmented, is_orthogonal, most)
        chosen = {cause: hazard.frozen() for cause, hazard in hazards.by_cause.items()}
        frozen = replace(self, hazard_models=chosen)

        def within(rows: Rows) -> SurvivalFit:
            subgroup = replace(found, sample=found.sample.where(rows))
            return frozen._fit(sample, replace(means, found=subgroup, is_orthogonal=True))

        return replace(frozen._fit(sample, means), subgroup=within if is_augmented else None)

    def _fit(self, given: FollowUp, means: WeightedMeans | ModelledMeans) -> SurvivalFit:
        """The arms' own values come first. Their risks are always there, for the E-value."""
        times = means.curves.times
        payoffs = {"rmst": time_free(times, given.horizon)} if self.scale == "rmst" else {}
        payoffs["risk"] = risk_by(times, given.horizon)
        measures = dict(zip(payoffs, means.of(list(payoffs.values())), strict=True))
        if self.scale == "hazard_ratio":
            measures[self.scale] = means.of_hazard_ratio()
        fit = SurvivalFit.of(
            measures,
            given=given,
            method=self.method,
            means=means,
            result=SurvivalEffect,
            analysis=partial(TimeToEvent, scale=self.scale, hazard_models=self.hazard_models),
        )
        return replace(fit, caveats=(*fit.caveats, *_few_at_risk(fit.sample, means.curves)))


def _few_at_risk(sample: Any, curves: Incidence) -> list[Caveat]:
    """A caveat if censoring leaves few rows to carry the end of an arm's curve."""
    left = sample.sum(lambda block: in_arm(block, 2) @ (block.columns[TIME] == sample.horizon))
    last = np.searchsorted(curves.times, sample.horizon)
    is_thin = (left < _FEW_AT_RISK) & (2 * curves.at_risk[:, last] < curves.free[:, last])
    return [
        Caveat(
            f"Only {left[arm]:.0f} of the rows with {sample.treatment} = {sample.arms[arm]} are "
            "still at risk at the horizon, so the interval may be too narrow. Choose an earlier "
            "horizon.",
            "positivity",
        )
        for arm in np.flatnonzero(is_thin)
    ]
