"""A plasmode simulation: the method on outcomes drawn from a flexible fit of the real ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.display.text import number
from causalgraph.errors import advised
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.inference.covariance import standard_error
from causalgraph.refutation.check import (
    MOST_ROWS,
    Trial,
    Verdict,
    at_own_treatment,
    default_estimator,
    influence_of,
    offers,
    outcome_models,
    p_beyond,
)
from causalgraph.refutation.checks.refits import Refitter, Refitting


@dataclass(frozen=True)
class SimulatedOutcome(Refitting):
    """Refit on outcomes simulated from the default estimator's model, whose effect is known.

    It fails on a bias that is both beyond chance and larger than the effect's standard error, as
    a linear model has where confounding bends. The statistic is the bias. That comes from a refit
    on the expected outcomes, so the seed moves only the draws.

    >>> cg.checks.SimulatedOutcome(draws=200).name
    'simulated_outcome'
    """

    needs: ClassVar[tuple[str, ...]] = (*Refitting.needs, "fit.estimates", "means")
    share: ClassVar[float] = 2.0
    most_rows: ClassVar[int] = MOST_ROWS

    def applies(self, effect: Any) -> bool:
        is_known = effect.target in DoublyRobust.targets and not offers(effect, "horizon")
        return super().applies(effect) and is_known

    def test(self, refitter: Refitter, trial: Trial) -> Verdict:
        effect, task = refitter.effect, refitter.effect.fit.task
        own = refitter.method.solve(refitter.sample, task)
        default = default_estimator(effect)
        flexible = (default.fit_arms if own.sample.arms else default.fit_doses)(own.sample, task)
        if hasattr(flexible, "residuals"):  # the default fell back on a partially linear slope
            message: str = advised(
                "The doses are heaped, so no flexible fit has a known slope to simulate from",
                "; compare the estimate with that of PartiallyLinear.",
            )
            return Verdict("inconclusive", message)
        expected, truth = _truth(refitter, own, flexible)
        noiseless = refitter.changed(y=expected * (refitter.block.r > 0))
        bias = refitter.refit(noiseless) - truth

        # The flexible fit has errors of its own, and the groups differ by chance. Both pass for
        # bias, and both are in the variance of the method's gap from the default estimator.
        first, second = (influence_of(fit, effect.scale) for fit in (own, flexible))
        se, df = standard_error(own.sample, lambda block: first(block) - second(block))
        p = p_beyond(bias, refitter.tolerance, se, df)
        size = abs(bias) / max(effect.se, refitter.tolerance)
        outcomes = _simulated(refitter, expected)
        values, counted = refitter.refits(self.draws, lambda: next(outcomes), "Simulated outcomes")
        found = (
            f"On outcomes simulated from a flexible fit with a known effect of "
            f"{number(refitter.on_scale(truth))}, {counted} scatter around "
            f"{number(refitter.on_scale(truth + bias))}, a bias of {size:.1f} standard errors"
        )
        draws = refitter.draws(values, truth, "Estimate on simulated outcomes")
        if p < trial.alpha and size > 1:
            message = advised(
                f"{found}; the method misses how the covariates shape the outcome",
                ", so use DoublyRobust with its default models, or add the terms that are lacking.",
            )
            return Verdict("failed", message, bias, p, draws=draws)
        message = (
            f"{found}, which is {'within chance' if size > 1 else 'small'}; this cannot show "
            "hidden confounding, or a shape that the flexible fit misses too."
        )
        return Verdict("passed", message, bias, p, draws=draws)


def _truth(refitter: Refitter, own: Any, flexible: Any) -> tuple[Floats, float]:
    """Each row's expected outcome under the flexible fit, and the effect on `own`'s population."""
    kept, models = own.sample, outcome_models(flexible)
    rows = kept.whole("A check")
    potential = [each.predict(rows) for each in (models if kept.arms else [flexible.predicted])]
    weights = own.task.target.weight(rows, getattr(own, "score", None))
    truth = np.average(np.vstack(potential), axis=1, weights=weights)
    effect = replace(own, values=truth).contrast(refitter.effect.scale)[0]
    return at_own_treatment(models, refitter.block), effect


def _simulated(refitter: Refitter, expected: Floats) -> Iterator[Sample]:
    """Samples with outcomes drawn around the expected ones, in antithetic pairs."""
    block, rng = refitter.block, refitter.rng
    while True:
        if refitter.sample.is_binary:
            lots = rng.random(len(block))
            pair = [1.0 * (lots < expected), 1.0 * (1 - lots <= expected)]
        else:
            # A wild bootstrap: each row keeps the size of its residual, a cluster their pattern.
            noise = (block.y - expected) * rng.choice([-1, 1], refitter.units)[refitter.unit]
            pair = [expected + noise, expected - noise]
        yield from (refitter.changed(y=y * (block.r > 0)) for y in pair)
