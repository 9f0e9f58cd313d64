"""An adjusting method on a time-to-event outcome.

Each measure, such as the risk by the horizon, gives every row a pseudo-outcome that is free of
censoring. The method then compares the arms' means of that, as it would any outcome's. A method
with an outcome model takes the pseudo-outcomes from models of the hazards. One that only weights or
matches takes them from its weighted Aalen-Johansen curves, which its means then reproduce.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.targets import TARGETS, in_arm
from causalgraph.errors import Caveat, DataError, MethodError
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.aipw import DoublyRobust, Weighting, aipw, largest_weight, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.method import Request
from causalgraph.estimators.regression import Regression
from causalgraph.estimators.scores import Scored, Task, gauge_for, scored
from causalgraph.estimators.survival.effect import Mean, SurvivalFit
from causalgraph.estimators.survival.follow_up import (
    CENSORED,
    COMPETING,
    EVENT,
    TIME,
    FollowUp,
    read_follow_up,
)
from causalgraph.estimators.survival.hazards import ROLES, Hazards
from causalgraph.estimators.survival.incidence import (
    Incidence,
    Payoff,
    cox,
    risk_by,
    time_free,
    with_slots,
)
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.fitted import Given, Rows
from causalgraph.models.fitting import AnyModel, is_flexible

_FEW_AT_RISK = 10  # with fewer, a curve is usually not drawn (Pocock, Clayton and Altman 2002)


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
        return replace(fit := fit.described(options), notes=tuple(dict.fromkeys(fit.notes)))

    def solve(self, sample: Sample, task: Task) -> SurvivalFit:
        return self._solve(sample, task, partial(self.method.solve, task=task))

    def _solve(self, given: Any, task: Task, run: Callable[[Sample], Any]) -> SurvivalFit:
        """`run` is the method on an ordinary outcome."""
        _require_follow_up(given)
        if not given.sum(lambda block: block.y @ (block.t < 2)):
            raise DataError(
                f"No row has the event ({given.event}) by the horizon of {given.horizon:g}. Check "
                "event= and the horizon's unit, or choose a later horizon."
            )
        sample, times = with_slots(given)
        method, weighing = self.method, None
        if isinstance(method, DoublyRobust | Regression) and sample.informative:
            return self._modelled(sample, times, task)
        if isinstance(method, Weighting):  # one fit of the score serves every pseudo-outcome
            found = scored(sample, method.propensity, task, method.trim)

            def run(rows: Sample) -> ArmFit:
                return weighted(replace(found, sample=rows), task, {})

            weighing = found.sample
        rows = weighing or sample
        first = run(_with_outcome(rows, lambda block: block.y))
        _require_follow_up(first.sample, first.weights)
        curves = Incidence.of(first.sample, times, first.weights)

        def mean(outcome: ByRow) -> Mean:
            return Mean(run(_with_outcome(rows, outcome)), outcome)

        def means(payoffs: Sequence[Payoff]) -> list[Mean]:
            return [mean(curves.pseudo_values(payoff)) for payoff in payoffs]

        measures = self._measures(times, sample.horizon)
        found_means = dict(zip(measures, means(list(measures.values())), strict=True))
        if self.scale == "hazard_ratio":
            found_means[self.scale] = mean(cox(curves.exits[:, EVENT], curves.at_risk).at_exit)
        return self._fit(sample, found_means, curves, means)

    def _modelled(self, sample: FollowUp, times: Floats, task: Task) -> SurvivalFit:
        """AIPW, or g-computation, with models of the events and of censoring."""
        method: Any = self.method
        folds, propensity = getattr(method, "folds", None), method.score_model() or Auto()
        found = scored(sample, propensity, task, getattr(method, "trim", None), folds)
        events = gauge_for(method.outcome) if isinstance(method.outcome, Linear) else method.outcome
        censoring = Auto() if isinstance(propensity, str) else propensity
        models = {EVENT: events, COMPETING: events, CENSORED: censoring, **self.hazard_models}
        hazards = Hazards.fitted(
            found.sample, times, models, found.score, folds=folds, seed=task.seed
        )
        is_orthogonal = is_flexible(method.outcome)
        most = largest_weight(found.sample, task) if is_orthogonal else np.inf

        def averaged(found: Scored, is_orthogonal: bool) -> SurvivalFit:
            def mean(by_row: ByRow) -> Mean:
                rows = _with_outcome(found.sample, outcome := lambda block: by_row(block)[2])
                expected = {arm: Given(partial(_item, by_row, arm)) for arm in (0, 1)}
                scored_rows = replace(found, sample=rows)
                fit = weighted(scored_rows, task, expected, is_orthogonal=is_orthogonal, most=most)
                fit = replace(fit, first_stages=fit.first_stages[2:])  # the hazards count as known
                if isinstance(method, DoublyRobust):
                    return Mean(fit, outcome)
                # As for a learner, AIPW gives g-computation its error, and shows its bias.
                values = aipw(rows, task, expected, None).values
                return Mean(
                    replace(fit, values=values, weights=None, debiased=lambda: fit), outcome
                )

            def means(payoffs: Sequence[Payoff]) -> list[Mean]:
                tables = hazards.outcomes(payoffs, found.sample)
                return [mean(partial(_looked_up, table, places)) for table in tables]

            _require_follow_up(found.sample)
            places = np.zeros(sample.n_given, np.int32)
            places[found.sample.gather(lambda block: block.row)] = np.arange(found.sample.n)
            weights = weighted(found, task, {}, most=most).weights
            curves = Incidence.of(found.sample, times, weights)
            measures = self._measures(times, sample.horizon)
            if self.scale == "hazard_ratio":  # one Newton step from the weighted curves' own
                measures[self.scale] = cox(curves.masses[:, 0], curves.free)
            found_means = dict(zip(measures, means(list(measures.values())), strict=True))
            weight = partial(task.target.weight, score=found.score)
            return replace(
                self._fit(sample, found_means, curves, means),
                nuisance={
                    "propensity": [found.fitted],
                    **{ROLES[cause]: [fit] for cause, fit in hazards.by_cause.items()},
                },
                followed=lambda: [hazards.support(found.sample, weight, sample.horizon)],
            )

        def within(rows: Rows) -> SurvivalFit:
            return averaged(replace(found, sample=found.sample.where(rows)), True)

        return replace(averaged(found, is_orthogonal), subgroup=within)

    def _measures(self, times: Floats, horizon: float) -> dict[str, Payoff]:
        """The arms' own values first. The risks are always there, for the E-value."""
        first = {"rmst": time_free(times, horizon)} if self.scale == "rmst" else {}
        return {**first, "risk": risk_by(times, horizon)}

    def _fit(
        self,
        given: FollowUp,
        means: Mapping[str, Mean],
        curves: Incidence,
        means_of: Callable[[Sequence[Payoff]], list[Mean]],
    ) -> SurvivalFit:
        fit = SurvivalFit.of(means, given, self.method, curves=curves, means_of=means_of)
        crude = TimeToEvent(Weighting(Logit()), self.scale)

        def refit(method: AdjustingMethod, nuisance: Mapping[str, Any]) -> TimeToEvent:
            chosen = {
                c: nuisance[role][0].frozen() for c, role in ROLES.items() if role in nuisance
            }
            return TimeToEvent(method, self.scale, chosen)

        return replace(
            fit,
            refit=refit,
            crude=lambda: crude.solve(replace(fit.sample, covariates=()), Task(TARGETS["ate"])),
            caveats=(*fit.caveats, *_few_at_risk(fit.sample, curves)),
        )


def _with_outcome(sample: Sample, outcome: ByRow) -> Sample:
    return replace(sample.map(lambda block: block.changed(y=outcome(block))), is_binary=False)


def _looked_up(table: Floats, places: Ints, block: Block) -> Floats:
    return table.take(places[block.row], axis=1)


def _item(by_row: ByRow, at: int, block: Block) -> Floats:
    return by_row(block)[at]  # type: ignore[no-any-return]


def _require_follow_up(sample: Any, weights: ByRow | None = None) -> None:
    """Raise if the horizon lies past the follow-up of an arm's rows, or of those with a weight."""

    def longest(block: Block) -> Floats:
        is_used = in_arm(block, 2) * (weights(block) > 0 if weights else 1)
        return (is_used * block.columns[TIME]).max(axis=1, keepdims=True)  # type: ignore[no-any-return]

    if (ends := sample.gather(longest).max(axis=1)).min() < sample.horizon:
        raise DataError(
            f"The horizon of {sample.horizon:g} is past the follow-up of the rows with "
            f"{sample.treatment} = {sample.arms[ends.argmin()]}, which ends at {ends.min():.10g}. "
            "Choose a horizon up to that, in the unit of the durations."
        )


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
