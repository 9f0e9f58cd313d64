"""The checks of an instrument: its strength, its covariates' shape, and that several agree."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from causalgraph.designs.compliers import USABLE_F, treatment_amount
from causalgraph.designs.iv import InstrumentEffect, least_squares
from causalgraph.display.text import number, p_is
from causalgraph.errors import DataError, advised, listing
from causalgraph.estimators.effect import Effect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.intervals import wald
from causalgraph.models import Auto, Linear
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.verdict import Verdict

_LARGE = 0.5  # standard errors


@dataclass(frozen=True)
class FirstStage(Check):
    """Fails when the instruments barely move the treatment: a robust or effective F below 10.

    >>> cg.checks.FirstStage().name
    'first_stage'
    """

    share: ClassVar[float] = 0
    takes: ClassVar[tuple[type[Effect], ...]] = (InstrumentEffect,)

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        strength = min(effect.first_stage_f, effect.effective_f)
        found = (
            f"The first stage of {effect.estimand.treatment} on "
            f"{listing(effect.estimand.instruments)} has an F of {number(strength, 3)}"
        )
        if strength < USABLE_F:
            message = (
                f"{found}, below {USABLE_F}, so the instruments are weak and the estimate leans "
                "towards the confounded one; report the interval, which allows for that, or find "
                "a stronger instrument."
            )
            return Verdict("failed", message, effect.first_stage_f)
        if math.isinf(effect.ci[1] - effect.ci[0]):
            message = (
                f"{found}, but it rests on too few rows or clusters to bound the effect; use data "
                "in which the instruments vary more widely."
            )
            return Verdict("inconclusive", message, effect.first_stage_f)
        allowed = ", and the interval allows for the weakness that remains" * effect.is_weak
        message = (
            f"{found}, above the {USABLE_F} that marks a weak instrument{allowed}; strength does "
            "not show that an instrument is valid."
        )
        return Verdict("passed", message, effect.first_stage_f)


@dataclass(frozen=True)
class OverIdentification(Check):
    """Fails when the instruments point to different effects, by Hansen's J test.

    >>> cg.checks.OverIdentification().name
    'over_identification'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (InstrumentEffect,)

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        names, outcome = listing(effect.estimand.instruments), effect.estimand.outcome
        spare = len(effect.fit.moments.residual) - 1
        if not spare:
            return Verdict(
                "inconclusive",
                f"With one instrument there is no second to compare it with, so that {names} "
                f"reaches {outcome} only through the treatment must be argued, not tested.",
            )
        statistic = effect.fit.moments.disagreement() if effect.se else 0.0
        p_value = effect.fit.reference.tail(statistic, spare)
        if p_value < trial.alpha:
            message = (
                f"The instruments ({names}) point to different effects ({p_is(p_value)}), so one "
                f"of them reaches {outcome} by another path or they move people whose effects "
                "differ; estimate with each alone, and reconsider the graph."
            )
            return Verdict("failed", message, statistic, p_value)
        if effect.effective_f < USABLE_F:
            message = (
                f"The instruments ({names}) do not disagree ({p_is(p_value)}), but are too weak "
                "for that to say much; argue for each one's validity, or find stronger ones."
            )
            return Verdict("inconclusive", message, statistic, p_value)
        message = (
            f"The instruments ({names}) point to the same effect within chance "
            f"({p_is(p_value)}), though a flaw that they all share would not show."
        )
        return Verdict("passed", message, statistic, p_value)


@dataclass(frozen=True)
class StraightCovariates(Check):
    """Fails when letting the covariates bend and interact clearly moves the estimate.

    It is for `TwoStage(Linear())`, which holds them fixed along straight lines. If the instruments
    follow them in another way, part of the confounding remains. The statistic is the estimate
    with bends.

    >>> cg.checks.StraightCovariates().name
    'straight_covariates'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (InstrumentEffect,)

    def applies(self, effect: Any) -> bool:
        return (
            super().applies(effect)
            and bool(effect.estimand.adjustment)
            and isinstance(effect.method.covariates, Linear)
        )

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        estimand, options, sample = effect.estimand, effect.request.options, effect.sample
        names, straight = listing(estimand.adjustment), effect.fit.estimates
        amount, _ = treatment_amount(sample, options)
        try:
            bent = least_squares(sample, estimand.instruments, amount, Auto(), options.seed)
        except DataError:
            bent = None
        if bent is None or any(support.is_lacking for support in bent.support()):
            return Verdict(
                "inconclusive",
                f"Once {names} may bend, the instruments have no variation of their own left, so "
                "the estimate rests on straight lines alone; look for an instrument that has.",
            )
        value, with_bends, without = (
            float(bent.values[0]),
            bent.estimates.influence,
            straight.influence,
        )
        move = value - effect.value
        gap = sandwich(
            replace(straight, influence=lambda block: with_bends(block) - without(block)),
            by_leverage=True,
        )
        se = max(gap.se[0], 1e-6 * effect.se, 1e-9 * abs(effect.value))  # more than rounding
        p_value = wald(move, se, effect.level, gap.df[0]).p_value
        found = (
            f"With bends and products of {names}, the estimate is {number(value)} against "
            f"{number(effect.value)} ({p_is(p_value)})"
        )
        if p_value < trial.alpha and abs(move) > _LARGE * effect.se:
            message: str = advised(
                f"{found}, so straight lines do not hold them fixed",
                "; use TwoStage() with its default model of the covariates.",
            )
            return Verdict("failed", message, value, p_value)
        message = f"{found}, so straight lines do no clear harm, though a hidden cause still could."
        return Verdict("passed", message, value, p_value)
