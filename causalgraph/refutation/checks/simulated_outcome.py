"""The method on made-up outcomes, shaped like the real ones, whose effect is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.display.text import number
from causalgraph.estimators.adjustment import AdjustedFit
from causalgraph.estimators.aipw import DoublyRobust, aipw, fit_outcomes, weighted
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.dose.surface import fit_surface
from causalgraph.estimators.scores import scored
from causalgraph.inference.covariance import standard_error
from causalgraph.inference.estimates import contrast
from causalgraph.models import Spline
from causalgraph.refutation.check import Trial
from causalgraph.refutation.draws import Bench, Refitting, beyond
from causalgraph.refutation.rows import MOST_ROWS, influence_of
from causalgraph.refutation.verdict import Verdict


@dataclass(frozen=True)
class SimulatedOutcome(Refitting):
    """Refit on outcomes simulated from a spline fit, whose effect is known.

    It fails on a bias that is both beyond chance and larger than the effect's standard error, as
    a straight model has where confounding bends. The statistic is the bias.

    >>> cg.checks.SimulatedOutcome(draws=200).name
    'simulated_outcome'
    """

    share: ClassVar[float] = 2.0
    most_rows: ClassVar[int] = MOST_ROWS

    def test(self, bench: Bench, trial: Trial) -> Verdict:
        effect = bench.effect
        world = (_of_dose if isinstance(effect, DoseEffect) else _of_arms)(bench)
        truth, outcomes = world.effect, _outcomes(bench, world.mean)
        values, scope = bench.refits(self.draws, lambda: next(outcomes), "Simulated outcomes")
        bias = float(np.nanmean(values) - truth)

        # The spline fit has errors of its own, and the groups differ by chance. Both pass for
        # bias, and both are in the variation of the method's gap from a fully flexible one.
        own, flexible = (influence_of(fit, effect.scale) for fit in (world.own, world.flexible))
        chance, df = standard_error(world.own.sample, lambda block: own(block) - flexible(block))
        p = beyond(bias, bench.rounding, np.hypot(chance, _simulation_error(values)), df)
        size = abs(bias) / max(effect.se, bench.rounding)
        found = (
            f"On outcomes simulated from a flexible fit with a known effect of "
            f"{number(bench.shown(truth))}, {np.isfinite(values).sum()} refits{scope} averaged "
            f"{number(bench.shown(truth + bias))}, a bias of {size:.1f} standard errors"
        )
        draws = bench.drawn(values, truth, "Estimate on simulated outcomes")
        if p < trial.alpha and size > 1:
            message = (
                f"{found}; the method misses how the covariates shape the outcome, so use "
                "DoublyRobust with its default models, or add the terms that are lacking."
            )
            return Verdict("failed", message, bias, p, draws=draws)
        message = (
            f"{found}, which is {'within chance' if size > 1 else 'small'}; this cannot show "
            "hidden confounding, or a shape that splines miss too."
        )
        return Verdict("passed", message, bias, p, draws=draws)


class _World(NamedTuple):
    """A flexible fit of the outcome, taken as the truth."""

    mean: Floats  # each row's expected outcome
    effect: float  # on the rows that the method keeps; the logarithm, for a ratio
    own: AdjustedFit  # the method on the real outcomes
    flexible: AdjustedFit  # and the default method on them


def _of_arms(bench: Bench) -> _World:
    effect, task, block = bench.effect, bench.effect.fit.task, bench.block
    own: Any = bench.method.solve(bench.sample, task)
    kept = own.sample
    models, mean = fit_outcomes(kept, Spline(), task), block.y
    for arm, model in models.items():  # an arm that needs no model keeps its outcomes
        mean = np.where(block.t == arm, model.predict(block)[0], mean)
    means = aipw(kept, task, models, None, own.score).values
    truth = contrast(means, effect.scale, kept.is_binary)[0]
    return _World(mean, truth, own, weighted(scored(kept, Spline(), task), task, models))


def _of_dose(bench: Bench) -> _World:
    effect, sample, doses = bench.effect, bench.sample, bench.effect.fit.doses
    seed = effect.request.options.seed
    own, flexible = (m.solve(sample, effect.fit.task) for m in (bench.method, DoublyRobust()))
    dosed = sample.with_treatment()
    at_own_dose, asked = fit_surface(dosed, Spline(), doses, None, seed)
    means = dosed.gather(asked.predict) @ bench.block.w / bench.block.w.sum()
    truth = means[0] if doses is None else contrast(means, effect.scale, sample.is_binary)[0]
    return _World(dosed.gather(at_own_dose.predict)[0], float(truth), own, flexible)


def _outcomes(bench: Bench, mean: Floats) -> Iterator[Sample]:
    """Samples in pairs with opposite noise, which settles their average in few draws."""
    block = bench.block
    while True:
        if bench.sample.is_binary:
            lots = bench.rng.random(len(block))
            pair = [1.0 * (lots < mean), 1.0 * (1 - lots <= mean)]
        else:
            # Each row keeps the size of its own residual, and a cluster its pattern of them.
            noise = (block.y - mean) * bench.rng.choice([-1, 1], bench.units)[bench.unit]
            pair = [mean + noise, mean - noise]
        yield from (bench.changed(y=y * (block.r > 0)) for y in pair)


def _simulation_error(values: Floats) -> float:
    pairs = (values[:-1:2] + values[1::2]) / 2
    is_paired = len(pairs) > 2 and not len(values) % 2 and np.isfinite(values).all()
    independent = pairs if is_paired else values[np.isfinite(values)]
    return float(independent.std(ddof=1) / np.sqrt(len(independent)))
