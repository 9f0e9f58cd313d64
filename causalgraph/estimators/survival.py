"""An adjusting method on a time-to-event outcome, with censoring and competing events.

`follow_up` reads the rows, and `hazards` turns each measure, such as the risk by the horizon, into
a payoff. Every row then gets a pseudo-outcome that is free of censoring, from weighted curves or
from models, and the method compares the arms' means of that as it would any outcome's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS
from causalgraph.diagnostics.positivity import Support
from causalgraph.display import plots
from causalgraph.display.text import capitalised
from causalgraph.errors import Caveat, DataError, MethodError
from causalgraph.estimators.adjustment import AdjustedFit, AdjustingMethod
from causalgraph.estimators.aipw import DoublyRobust, Weighting, aipw, largest_weight, weighted
from causalgraph.estimators.arms import ArmEffect, ArmFit
from causalgraph.estimators.follow_up import (
    CENSORED,
    COMPETING,
    EVENT,
    STATUS,
    TIME,
    FollowUp,
    read_follow_up,
    require_follow_up,
    with_slots,
)
from causalgraph.estimators.hazards import (
    ROLES,
    Hazards,
    Incidence,
    Payoff,
    cox,
    risk_by,
    time_free,
)
from causalgraph.estimators.method import Options, Request
from causalgraph.estimators.regression import Regression
from causalgraph.estimators.scores import Scored, Task, inverse_weights, scored
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, Parts
from causalgraph.inference.intervals import Interval, quantile, wilson
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.fitted import Fitted, Given, Rows
from causalgraph.models.model import AnyModel, in_words, is_flexible
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Greenwood's interval falls short with few rows at risk (Fay, Brittain and Proschan 2013).
_FEW_AT_RISK = 10
_KNOTS = 10  # the times at which a curve is estimated in full
_UNIT = re.compile(r"(?:^|[\W_])(minutes|hours|days|weeks|months|years)$", re.IGNORECASE)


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
        events = _event_model(method)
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

    def _fit(self, given: FollowUp, means: Means) -> SurvivalFit:
        """The arms' own values come first. Their risks are always there, for the E-value."""
        times = means.curves.times
        payoffs = {"rmst": time_free(times, given.horizon)} if self.scale == "rmst" else {}
        payoffs["risk"] = risk_by(times, given.horizon)
        measures = dict(zip(payoffs, means.of(list(payoffs.values())), strict=True))
        if self.scale == "hazard_ratio":
            measures[self.scale] = means.of_hazard_ratio()
        fit = SurvivalFit.of(measures, self, given, means)
        return replace(fit, caveats=(*fit.caveats, *_few_at_risk(fit.sample, means.curves)))


def _event_model(method: Any) -> AnyModel:
    """A hazard is a chance, so a linear model of the outcome gives only its terms."""
    return Logit(method.outcome.terms) if isinstance(method.outcome, Linear) else method.outcome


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


class Mean(NamedTuple):
    """A method's fit of one pseudo-outcome."""

    fit: ArmFit
    outcome: ByRow

    def influence(self, block: Block) -> Floats:
        """Each row's influence on the two means."""
        return self.fit.estimates.influence(block.changed(y=self.outcome(block)))

    def debiased(self) -> Mean | None:
        """The same with flexible outcome models, for a method that can leave a bias."""
        return Mean(fit, self.outcome) if (fit := self.fit.debiased(self.fit)) else None


@dataclass(frozen=True, eq=False)
class WeightedMeans:
    """Means of the pseudo-values of Aalen-Johansen curves with a method's own weights.

    A method that only weights gives back the curves' own values. One that goes on to a regression
    corrects them. Censoring must be independent within an arm.
    """

    sample: Sample
    times: Floats
    method: Callable[[Sample], Any]  # from rows with an ordinary outcome to their `ArmFit`

    @cached_property
    def curves(self) -> Incidence:
        """The weighted curves."""
        fit = self._mean(lambda block: block.y).fit
        require_follow_up(fit.sample, fit.weights)
        return Incidence.of(fit.sample, self.times, fit.weights)

    def of(self, payoffs: Sequence[Payoff]) -> list[Mean]:
        """The means of each payoff."""
        return [self._mean(self.curves.pseudo_values(payoff)) for payoff in payoffs]

    def of_hazard_ratio(self) -> Mean:
        """Means whose difference is the coefficient of a weighted Cox model."""
        return self._mean(cox(self.curves.exits[:, EVENT], self.curves.at_risk).at_exit)

    def support(self) -> Sequence[Support]:
        """The evidence on the positivity of staying uncensored: none without a model."""
        return ()

    def _mean(self, outcome: ByRow) -> Mean:
        return Mean(self.method(_with_outcome(self.sample, outcome)), outcome)


@dataclass(frozen=True, eq=False)
class ModelledMeans:
    """AIPW of augmented IPCW outcomes, or else g-computation from the same event models."""

    found: Scored
    task: Task
    hazards: Hazards
    is_augmented: bool
    is_orthogonal: bool  # as for `weighted`
    most: float  # of a row's weight, for its treatment and its censoring together

    @cached_property
    def curves(self) -> Incidence:
        """The curves weighted for the treatment alone, from which the estimates start."""
        require_follow_up(sample := self.found.sample)
        weights = weighted(self.found, self.task, {}, most=self.most).weights
        return Incidence.of(sample, self.hazards.crude.times, weights)

    def of(self, payoffs: Sequence[Payoff]) -> list[Mean]:
        """The means of each payoff."""
        sample, score = self.found.sample, self.found.score
        places = np.zeros(sample.n_given, np.int32)
        places[sample.gather(lambda block: block.row)] = np.arange(sample.n)

        def by_row(values: Floats) -> ByRow:
            return lambda block: values[places[block.row]]

        def most(block: Block) -> Floats:
            return self.most / inverse_weights(score, self.task.target, block)

        tables = self.hazards.outcomes(payoffs, sample, most)
        return [self._mean(*map(by_row, table)) for table in tables]

    def of_hazard_ratio(self) -> Mean:
        """Means whose difference is Cox's coefficient had nobody been censored.

        They take one Newton step from the coefficient of the weighted curves.
        """
        return self.of([cox(self.curves.masses[:, 0], self.curves.free)])[0]

    def support(self) -> Sequence[Support]:
        """The evidence on the positivity of staying uncensored."""
        weight = partial(self.task.target.weight, score=self.found.score)
        return [self.hazards.support(self.found.sample, weight)]

    def _mean(self, control: ByRow, treated: ByRow, outcome: ByRow) -> Mean:
        found = replace(self.found, sample=_with_outcome(self.found.sample, outcome))
        expected = {0: Given(control), 1: Given(treated)}
        fit = weighted(found, self.task, expected, is_orthogonal=self.is_orthogonal, most=self.most)
        nuisance: dict[str, list[Fitted]] = {"propensity": [found.fitted]}
        nuisance |= {ROLES[cause]: [hazard] for cause, hazard in self.hazards.by_cause.items()}
        # The hazards count as known, which leaves only the score's stage.
        fit = replace(fit, first_stages=fit.first_stages[len(expected) :], nuisance=nuisance)
        if self.is_augmented:
            return Mean(fit, outcome)
        # As for a learner, AIPW gives g-computation its standard error, and shows its bias.
        values = aipw(found.sample, self.task, expected, None).values
        return Mean(replace(fit, values=values, weights=None, debiased=lambda _: fit), outcome)


Means = WeightedMeans | ModelledMeans


def _with_outcome(sample: Sample, outcome: ByRow) -> Sample:
    return replace(sample.map(lambda block: block.changed(y=outcome(block))), is_binary=False)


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
        analysis = TimeToEvent(Weighting(Logit()), self.fit.analysis.scale)
        return analysis.solve(self.fit.sample.with_covariates(()), Task(TARGETS["ate"]))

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
            score, model = method.score_model(), _event_model(method)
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


@dataclass(frozen=True, eq=False, kw_only=True)
class SurvivalFit(ArmFit):
    """A pair of values, the control's first, for each of the `measures`."""

    given: FollowUp = None  # type: ignore[assignment]

    measures: Mapping[str, Mean]  # "risk", and "rmst" before it or "hazard_ratio" after it
    means: Means
    analysis: TimeToEvent

    @staticmethod
    def of(
        measures: Mapping[str, Mean], analysis: TimeToEvent, given: FollowUp, means: Means
    ) -> SurvivalFit:
        """One fit from those of several pseudo-outcomes, which share their rows and weights."""
        first = next(iter(measures.values())).fit
        bounds = {"rmst": (0, given.horizon), "hazard_ratio": (-np.inf, np.inf)}
        values = [
            mean.fit.values.clip(*bounds.get(name, (0, 1))) for name, mean in measures.items()
        ]
        seen = first.sample.map(lambda b: b.changed(y=1.0 * (b.columns[STATUS] == EVENT)))

        def parts(block: Block) -> Parts:
            whole = np.vstack([each.influence(block) for each in measures.values()])
            return Parts(whole, np.zeros((1, 1)))

        def debiased(_: ArmFit) -> ArmFit | None:
            found = {name: new for name, each in measures.items() if (new := each.debiased())}
            return SurvivalFit.of({**measures, **found}, analysis, given, means) if found else None

        own = {each.name: getattr(first, each.name) for each in fields(ArmFit)}
        own |= {"sample": replace(seen, is_binary=True), "values": np.concatenate(values)}
        own |= {"parts": parts, "first_stages": (), "debiased": debiased, "subgroup": None}
        own |= {"method": analysis.method, "given": given, "result": SurvivalEffect}
        return SurvivalFit(**own, measures=measures, means=means, analysis=analysis)

    @property
    def _first(self) -> ArmFit:
        return next(iter(self.measures.values())).fit

    @cached_property
    def estimates(self) -> Estimates:
        groups = np.tile(np.eye(2, dtype=bool), (len(self.measures), 1))
        return replace(super().estimates, groups=groups)

    @cached_property
    def frozen(self) -> AdjustingMethod:
        return replace(self.analysis, method=super().frozen)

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
        both = steps.sum(axis=0)
        knots = np.searchsorted(both, np.arange(1, _KNOTS) / _KNOTS * both[-1])
        knots = np.unique(np.append(knots, len(times) - 1))
        means = self.means.of([risk_by(weighted.times, time) for time in times[knots]])
        measures = {f"risk {at}": mean for at, mean in enumerate(means)}
        fit = SurvivalFit.of(measures, self.analysis, self.given, self.means)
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
            rises = np.diff(risk / np.maximum(1 - risk, 1e-9), prepend=0)  # of the odds
            greenwood = (1 - risk) ** 2 * np.cumsum(rises * censoring_weights[arm])
            ratios = np.full(len(knots), 1 / size)
            np.divide(variances, greenwood[knots], ratios, where=greenwood[knots] * size > 0.1)
            variance = greenwood * np.interp(times, times[knots], ratios)
            low, high = wilson(risk, variance, size, reach[arm]) * has_begun
            columns = {"risk": risk, "low": low.clip(0, risk), "high": high.clip(risk, 1)}
            frames.append(pd.DataFrame({"time": times, "arm": self.given.arms[arm], **columns}))
        return pd.concat(frames, ignore_index=True)
