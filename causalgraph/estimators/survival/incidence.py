"""Weighted Aalen-Johansen curves over exact times, and what is measured on them.

Without competing events the curve is Kaplan and Meier's. Each measure is, at least to first order,
the mean of a `Payoff`: a number that depends on how and when a row's time free of events ends. So
one influence function serves the risk, the restricted mean and the hazard ratio.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Ints
from causalgraph.data.sample import Held, Sample
from causalgraph.errors import MethodError
from causalgraph.estimators.survival.follow_up import CENSORED, EVENT, STATUS, TIME, FollowUp
from causalgraph.parallel import cached_property

SLOT = "(slot)"


def with_slots(sample: FollowUp) -> tuple[FollowUp, Floats]:
    """The times at which rows leave the risk set, and the sample with each row's place in them.

    The last slot, at infinity, holds the rows that reach the horizon free of all events.
    """
    block = sample.whole("A time-to-event outcome")
    is_through = (block.columns[TIME] == sample.horizon) & (block.columns[STATUS] == CENSORED)
    exits = np.append(np.where(is_through, np.inf, block.columns[TIME]), np.inf)
    times, slots = np.unique(exits, return_inverse=True)
    return replace(sample, rows=Held.of(block.with_column(SLOT, slots[:-1]))), times


def arm_of(block: Block) -> Ints:
    """Each row's arm, as an index. Rows of further arms have no weight, so any will do."""
    return np.minimum(block.t, 1)


class Payoff(NamedTuple):
    """`free` for a row with no event by the horizon, plus `of_event` for one with an event."""

    of_event: Floats  # [arm, cause, slot], with the event of interest as the first cause
    free: Floats  # [arm]

    def at_exit(self, block: Block) -> Floats:
        """Each row's payoff, if censoring is counted as a competing event."""
        arm, cause = arm_of(block), 1 * (block.columns[STATUS] != EVENT)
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
            arm, status, slot = arm_of(block), block.columns[STATUS], block.columns[SLOT]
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


def _from_here_on(values: Floats) -> Floats:
    return np.cumsum(values[:, ::-1], axis=1)[:, ::-1]
