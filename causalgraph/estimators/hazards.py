"""Hazards: Aalen-Johansen curves over exact times, and models of the events and of censoring.

Without competing events the curve is Kaplan and Meier's. Each measure is, at least to first order,
the mean of a `Payoff`: a number that depends on how and when a row's time free of events ends. So
one influence function serves the risk, the restricted mean and the hazard ratio.

The models give augmented IPCW outcomes. A row whose event is seen stands for the rows like it that
were censored first, and a censored row is given what the event models expect of it from then on.
The result has the mean of the uncensored payoff if either the censoring model or the event models
are right (Robins and Rotnitzky 1992; Rubin and van der Laan 2007). The augmentation is summed over
a few intervals, so the work grows with the rows alone; event times stay exact.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support
from causalgraph.errors import MethodError
from causalgraph.estimators.follow_up import CENSORED, COMPETING, EVENT, SLOT, STATUS
from causalgraph.models import Logit
from causalgraph.models.fitted import Fitted, Logistic, Response, Summary
from causalgraph.models.model import AnyModel, Model, fit_models
from causalgraph.parallel import cached_property, in_parallel

ROLES = {EVENT: "event", COMPETING: "competing", CENSORED: "censoring"}
_NAMES = {EVENT: "the event", COMPETING: "a competing event", CENSORED: "censoring"}
_PERIOD, _STRATUM = "(period)", "(arm and period)"
# Limits on the work. The estimate's error is a product of two models' errors, so neither need be
# as precise as the estimate.
_PERIODS, _INTERVALS, _MOST_ROWS_PER_ARM = 4, 10, 12_000
_CASES_PER_PERIOD, _LEAST_CASES = 30, 10
_LEAST_CHANCE = 0.01  # of staying uncensored, as for the chance of a treatment


class Payoff(NamedTuple):
    """`free` for a row with no event by the horizon, plus `of_event` for one with an event."""

    of_event: Floats  # [arm, cause, slot], with the event of interest as the first cause
    free: Floats  # [arm]

    def at_exit(self, block: Block) -> Floats:
        """Each row's payoff, if censoring is counted as a competing event."""
        arm, cause = _arm_of(block), 1 * (block.columns[STATUS] != EVENT)
        return self.free[arm] + self.of_event[arm, cause, block.columns[SLOT]]  # type: ignore[no-any-return]


def risk_by(times: Floats, time: float) -> Payoff:
    """The payoff whose mean is the risk of the event by a time."""
    return Payoff(_of_the_event((times <= time).astype(float)), np.zeros(2))


def time_free(times: Floats, horizon: float) -> Payoff:
    """The payoff whose mean is the restricted mean time free of the event."""
    return Payoff(_of_the_event(np.minimum(times - horizon, 0)), np.full(2, horizon))


def _of_the_event(values: Floats) -> Floats:
    return np.broadcast_to([values, np.zeros_like(values)], (2, 2, len(values)))


@dataclass(frozen=True, eq=False)
class Incidence:
    """The two arms' cumulative incidence curves."""

    times: Floats
    exits: Floats  # [arm, status, slot]: shares of the arm's weight

    @staticmethod
    def of(sample: Sample, times: Floats, weights: ByRow | None = None) -> Incidence:
        """The curves of rows with these weights; by default, their sampling weights."""
        cells = sample.gather(
            lambda b: (3 * b.t + b.columns[STATUS]) * len(times) + b.columns[SLOT]
        )
        exits = np.bincount(cells, sample.gather(weights or (lambda b: b.w)), 6 * len(times))
        exits = exits[: 6 * len(times)].reshape(2, 3, -1)
        return Incidence(times, exits / np.maximum(exits.sum(axis=(1, 2), keepdims=True), 1e-300))

    @cached_property
    def at_risk(self) -> Floats:
        """By arm and slot, the share of the weight that has not left before it."""
        return np.maximum(_from_here_on(self.exits.sum(axis=1)), 1e-300)

    @cached_property
    def hazards(self) -> Floats:
        """By arm, cause and slot, the Nelson-Aalen increments."""
        return self.exits[:, EVENT:] / self.at_risk[:, None]

    @cached_property
    def free(self) -> Floats:
        """By arm and slot, the chance of no event of any kind before it."""
        after = np.cumprod(np.maximum(1 - self.hazards.sum(axis=1), 0), axis=1)
        return np.hstack([np.ones((2, 1)), after[:, :-1]])

    @cached_property
    def masses(self) -> Floats:
        """By arm, cause and slot, the chance that the first event is this one."""
        return self.hazards * self.free[:, None]

    def pseudo_values(self, payoff: Payoff) -> ByRow:
        """The mean payoff of each row's arm, plus that mean's derivative by the row's share.

        Their weighted mean is the estimate itself, and the variance of that is the infinitesimal
        jackknife's, which for a risk is Greenwood's.
        """
        to_come = _from_here_on((self.masses * payoff.of_event).sum(axis=1))
        if_free = np.zeros_like(to_come)  # the mean payoff of those who outlast each slot
        np.divide(to_come[:, 1:], self.free[:, 1:], if_free[:, :-1], where=self.free[:, 1:] > 0)
        jump = (payoff.of_event - if_free[:, None]) * (self.free / self.at_risk)[:, None]
        drift = (payoff.free + to_come[:, 0])[:, None] - (jump * self.hazards).sum(axis=1).cumsum(1)

        def values(block: Block) -> Floats:
            arm, status, slot = _arm_of(block), block.columns[STATUS], block.columns[SLOT]
            return drift[arm, slot] + np.where(status == CENSORED, 0, jump[arm, status - 1, slot])  # type: ignore[no-any-return]

        return values


def cox(events: Floats, at_risk: Floats) -> Payoff:
    """The payoff whose difference between the arms is the log hazard ratio, with Breslow's ties.

    It is the coefficient plus Lin and Wei's (1989) score residuals over the information. The
    arguments are by arm and slot.
    """
    if not events.any(axis=1).all():
        raise MethodError(
            "scale='hazard_ratio' has no meaning here: one group has no event by the horizon. Use "
            "scale='difference'."
        )
    both, beta = events.sum(axis=0), 0.0
    for _ in range(100):
        exposed = at_risk * [[1], [np.exp(beta)]] + 1e-300
        shares = exposed / exposed.sum(axis=0)
        information = both @ shares.prod(axis=0)
        step = (events[1].sum() - both @ shares[1]) / information
        if abs(step) < 1e-11:
            break
        beta += np.clip(step, -0.5, 0.5)
    jump = shares[::-1] / information
    drift = (jump * np.outer([1, np.exp(beta)], both / exposed.sum(axis=0))).cumsum(axis=1)
    of_event = np.stack([jump, np.zeros_like(jump)], axis=1) + (drift[:, -1:] - drift)[:, None]
    return Payoff(of_event, np.array([0, beta]) - drift[:, -1])


def _arm_of(block: Block) -> Ints:
    """Each row's arm, as an index. Rows of further arms have no weight, so any will do."""
    return np.minimum(block.t, 1)


def _from_here_on(values: Floats) -> Floats:
    return np.cumsum(values[:, ::-1], axis=1)[:, ::-1]


@dataclass(frozen=True, eq=False)
class Hazard(Fitted):
    """One cause's hazard, from a pooled logistic regression over a few periods.

    Each arm has its own level in each period, and within a period follows its own Nelson-Aalen
    curve. So the arms' hazards need not be proportional.
    """

    fit: Fitted
    person_periods: Sample
    clock: Floats  # [arm, slot]: the periods that have passed before it, with their fraction
    has_cases: Floats  # [arm, period]

    def rates(self, block: Block, arm: int) -> Floats:
        """By period and row, the hazard accumulated over the period under this arm."""
        rates = np.zeros((_PERIODS, len(block)))
        for period in np.flatnonzero(self.has_cases[arm]).tolist():
            chance = self.fit.predict(_in_period(block, np.full(len(block), arm), period))[0]
            rates[period] = -np.log1p(-chance.clip(0, 1 - 1e-6))
        return rates

    def elapsed(self, arm: int, slots: Ints) -> Floats:
        """By slot and period, the share of the period's hazard that comes before the slot."""
        return (self.clock[arm, slots, None] - np.arange(_PERIODS)).clip(0, 1)

    def frozen(self) -> Any:
        return self.fit.frozen()

    def summary(self, sample: Sample) -> Summary:
        return self.fit.summary(self.person_periods)


def _in_period(block: Block, arm: Ints, period: int) -> Block:
    added = {
        block.roles.treatment: arm,
        _PERIOD: np.full(len(block), float(period)),
        _STRATUM: arm * _PERIODS + period,
    }
    return replace(block, columns={**block.columns, **added}, memo={})


def _quantiles(slots: Ints, count: int) -> Ints:
    """The edges of up to `count` runs of slots that hold equally many of these, from slot 0."""
    ends = np.quantile(slots, np.arange(1, count + 1) / count, method="inverted_cdf")
    return np.unique(np.append(0, ends + 1))


def _fit_hazard(
    rows: Sample, crude: Incidence, cause: int, model: AnyModel, score: Fitted, **options: Any
) -> Hazard:
    block = rows.whole("A hazard model")
    slot, is_cause = block.columns[SLOT], _left_by(block, cause, crude)
    edges = _quantiles(slot[is_cause], np.clip(is_cause.sum() // _CASES_PER_PERIOD, 1, _PERIODS))
    edges[-1] = len(crude.times) - 1
    order = 2 * slot + (block.columns[STATUS] == CENSORED)  # at a tie, events come first
    clock, has_cases = np.full((2, len(crude.times)), len(edges) - 1.0), np.zeros((2, _PERIODS))
    parts = []
    for period, (start, stop) in enumerate(pairwise(edges)):
        is_case = is_cause & (slot >= start) & (slot < stop)
        has_cases[:, period] = np.bincount(block.t[is_case], minlength=2) > 0
        # A row that leaves in another way counts if it outlasts half of the period's cases.
        is_exposed = is_case | (order >= np.median(order[is_case]))
        part = block.changed(y=1.0 * is_case).take(is_exposed & (has_cases[block.t, period] > 0))
        parts.append(_in_period(part, part.t, period))
        hazard = crude.exits[:, cause, start:stop] / crude.at_risk[:, start:stop]
        total = np.maximum(hazard.sum(axis=1, keepdims=True), 1e-300)
        clock[:, start:stop] = period + (hazard.cumsum(axis=1) - hazard) / total
    labels = tuple(f"{arm}, {period + 1}" for arm in rows.arms[:2] for period in range(_PERIODS))
    covariates = (*rows.covariates, rows.treatment, _PERIOD, _STRATUM)
    if is_cause.sum() < _LEAST_CASES:
        model, covariates = Logit(), (_STRATUM,)
    elif isinstance(model, Model):
        model = model.including(_STRATUM)
    person_periods = replace(
        rows.with_rows(Block.join(parts)),
        covariates=covariates,
        levels={**rows.levels, rows.treatment: rows.arms, _STRATUM: labels},
        centres={**rows.centres, _PERIOD: 0.0, _STRATUM: 0.0},
    )
    response = Response(f"{_NAMES[cause]} within a period", Logistic(), lambda block: block.y)
    role = "propensity" if cause == CENSORED else "outcome"
    (fit,) = fit_models(model, person_periods, [response], role, score=score, **options)
    return Hazard(fit, person_periods, clock, has_cases)


def _left_by(block: Block, cause: int, crude: Incidence) -> Any:
    return (block.columns[STATUS] == cause) & (block.columns[SLOT] < len(crude.times) - 1)


@dataclass(frozen=True, eq=False)
class Hazards:
    """The hazards of the causes that occur before the horizon."""

    by_cause: Mapping[int, Hazard]
    crude: Incidence
    edges: Ints  # the first slot of each interval, and the last slot of all
    most: float  # of a weight for censoring
    trust: float  # the root of the share of the rows that the models saw

    @staticmethod
    def fitted(
        sample: Sample, times: Floats, models: Mapping[int, AnyModel], score: Fitted, **options: Any
    ) -> Hazards:
        """Fit each cause's model. The `options` are those of `fit_models`."""
        arms = [sample.where(partial(lambda a, block: block.t == a, arm)) for arm in (0, 1)]
        block = Block.join([each.thinned(_MOST_ROWS_PER_ARM).whole("") for each in arms])
        rows, crude = sample.with_rows(block), Incidence.of(sample, times)

        def fit(cause: int) -> Hazard:
            return _fit_hazard(rows, crude, cause, models[cause], score, **options)

        causes = [cause for cause in models if _left_by(block, cause, crude).any()]
        by_cause = dict(zip(causes, in_parallel(fit, causes, rows.n), strict=True))
        slots = sample.gather(lambda block: block.columns[SLOT])
        edges = _quantiles(slots[slots < len(times) - 1], _INTERVALS)
        edges[-1] = len(times) - 1
        # No row stands for more than the root of the number that the model saw (Ionides 2008).
        return Hazards(by_cause, crude, edges, rows.n**0.5, (rows.n / sample.n) ** 0.5)

    def outcomes(self, payoffs: Sequence[Payoff], sample: Sample, most: ByRow) -> Floats:
        """By payoff: each row's expected value under either arm, and its augmented IPCW value.

        No row's weight for censoring exceeds `most`. The event models answer for what is cut.
        """
        summed = partial(np.add.reduceat, indices=self.edges[:-1], axis=2)
        masses = self.crude.masses
        means = np.array([summed(masses * p.of_event) for p in payoffs]) / (summed(masses) + 1e-300)
        return sample.gather(partial(self._outcomes, payoffs, means, most))

    def _outcomes(
        self, payoffs: Sequence[Payoff], means: Floats, most: ByRow, block: Block
    ) -> Floats:
        """`means` holds an event's mean value, by payoff, arm, cause and interval."""
        found = np.zeros((len(payoffs), 3, len(block)))
        for arm in (0, 1):
            rows = np.flatnonzero(block.t == arm)
            own, (free, mass) = block.take(rows), self._distribution(block, arm)
            event_weight, martingale = self._censoring(own, arm, most(block)[rows])
            # Those who are censored in an interval pass their weight on to what lies ahead of them.
            free, ahead = free[:, rows], self._ahead[arm, :, None]
            passed = martingale / (free[1:] + ahead * (free[:-1] - free[1:]) + 1e-300)
            received = mass[:, :, rows] * (passed.cumsum(axis=0) - (1 - ahead) * passed)
            found[:, arm] = np.tensordot(means[:, arm], mass)
            found[:, 2, rows] = np.tensordot(means[:, arm], received)
            for values, payoff in zip(found, payoffs, strict=True):
                base = payoff.free[arm]
                values[arm] += base
                values[2, rows] += base + event_weight * (payoff.at_exit(own) - base)
        return found

    def support(self, sample: Any, target_weight: ByRow) -> Support:
        """The share of the target that is still at risk when it can hardly be followed any more."""

        def part(block: Block) -> tuple[Floats, float]:
            lost = [
                self._distribution(block, arm)[0]
                * (self._cumulative(CENSORED, block, arm) > -np.log(_LEAST_CHANCE))
                for arm in (0, 1)
            ]
            weight = target_weight(block)
            return np.maximum.accumulate(np.maximum(*lost)) @ weight, weight.sum()

        if CENSORED not in self.by_cause:
            return Support(0.0)
        lost, total = sample.thinned(2 * _MOST_ROWS_PER_ARM).sum(part)
        shares = lost / total
        safe = min(self.crude.times[self.edges[shares <= WARN_ABOVE][-1]], sample.horizon)
        advice = f"An earlier horizon, such as {safe:g}, avoids that."
        finding = (
            f"{shares[-1]:.1%} of the target have almost no chance of staying uncensored until the "
            f"horizon of {sample.horizon:g}"
        )
        return Support(float(shares[-1]), finding, advice)

    def _cumulative(self, cause: int, block: Block, arm: int) -> Floats:
        """By edge and row, the cumulative hazard."""
        if (hazard := self.by_cause.get(cause)) is None:
            return np.zeros((len(self.edges), len(block)))
        return hazard.elapsed(arm, self.edges) @ hazard.rates(block, arm)

    def _distribution(self, block: Block, arm: int) -> tuple[Floats, Floats]:
        """Each row's chance of no event before each edge, and of each cause in each interval."""
        cumulative = np.array([self._cumulative(c, block, arm) for c in (EVENT, COMPETING)])
        free, steps = np.exp(-cumulative.sum(axis=0)), np.diff(cumulative, axis=1)
        return free, steps * ((free[:-1] - free[1:]) / (steps.sum(axis=0) + 1e-300))

    def _censoring(self, own: Block, arm: int, most: Floats) -> tuple[Floats, Floats]:
        """The weight of each row's event; and by interval, the weight that it loses or gains."""
        slot, has_event = own.columns[SLOT], own.columns[STATUS] != CENSORED
        if (hazard := self.by_cause.get(CENSORED)) is None:
            at_edges, at_exit = np.ones((1, 1)), np.ones(1)
        else:
            rates, most = hazard.rates(own, arm), np.log((self.trust * most).clip(1, self.most))
            at_edges = np.exp(np.minimum(hazard.elapsed(arm, self.edges) @ rates, most))
            at_exit = np.exp(np.minimum(np.vecdot(hazard.elapsed(arm, slot), rates.T), most))
        is_at_risk, event_weight = slot >= self.edges[:, None], has_event * at_exit
        carried = np.where(is_at_risk, at_edges, event_weight)
        return event_weight, carried[:-1] - carried[1:]

    @cached_property
    def _ahead(self) -> Floats:
        """By arm and interval, the share of its events that follow its average censoring."""
        crude, starts = self.crude, self.edges[:-1]
        events, censored = crude.hazards.sum(axis=1), crude.exits[:, CENSORED, :-1]
        so_far, total = events.cumsum(axis=1)[:, :-1], np.add.reduceat(events, starts, axis=1)
        weight = np.add.reduceat(censored, starts, axis=1)
        ahead = weight * total.cumsum(axis=1) - np.add.reduceat(censored * so_far, starts, axis=1)
        return (ahead / (weight * total + 1e-300)).clip(0, 1)  # type: ignore[no-any-return]
