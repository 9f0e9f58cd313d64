"""Checks that refit an effect on changed rows: placebos, random covariates, subsets, new outcomes.

A refit keeps the terms that the effect's models chose, and estimates their coefficients again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sample import Held, Sample
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, Message, MethodError, require_whole
from causalgraph.estimators.aipw import DoublyRobust, outcome_models
from causalgraph.inference.covariance import standard_error
from causalgraph.models.model import Frozen
from causalgraph.refutation.check import (
    MOST_ROWS,
    Check,
    Draws,
    Evidence,
    Trial,
    Verdict,
    at_own_treatment,
    default_estimator,
    fit_as_weighted,
    fit_each,
    in_memory,
    influence_of,
    offers,
    on_rows,
    p_beyond,
    treated_clusters,
    untested,
)

_SUBSET = 0.8
_ORDERS = 10  # see `Refitter.shuffles`
_SHORT_STEP = 0.02  # the mean squared change of a linear predictor; about its square is left


class _TooFewRefits(MethodError):
    """Most of a check's draws could not be fitted."""


class Refitter:
    """An effect's rows and frozen method, ready for many refits.

    The rows stand in an order that follows their values, so that the order of the data changes no
    draw. A unit is what is drawn at random: a cluster, or else a row.
    """

    def __init__(self, effect: Any, given: Sample, most_rows: int, trial: Trial) -> None:
        sample = in_memory(given, most_rows)
        self.effect, self.method, self.alpha = effect, effect.fit.frozen, trial.alpha
        self.block = sample.whole("A check").take(np.argsort(sample.ranks(trial.seed, "A check")))
        self.sample, self.scope = sample.with_rows(self.block), on_rows(sample.n, given.n)
        self.unit, labels = pd.factorize(self.block.cluster)
        self.units, self.rng = len(labels), np.random.default_rng(trial.seed)
        y = self.block.y
        size = 1 if effect.request.options.is_ratio else np.ptp(y) + 1e-4 * np.abs(y).max()
        self.tolerance = float(1e-8 * size) or 1e-8  # what rounding and convergence can leave

    def changed(self, **columns: Any) -> Sample:
        """The sample with another `t` or `y`, and with its design matrices kept."""
        blocks, start = [], 0
        for block in self.sample.sum(lambda block: [block]):
            rows = slice(start, start := start + len(block))
            blocks.append(block.changed(**{name: values[rows] for name, values in columns.items()}))
        return self.counted(replace(self.sample, rows=Held(blocks)))

    def counted(self, draw: Sample) -> Sample:
        """A draw with all the rows, spared the count of its arms where that cannot have changed."""
        may_differ = draw.is_weighted or draw.is_clustered
        return draw if may_differ else draw.counted(self.sample.counts.tolist())

    def solve(self, sample: Sample) -> Any:
        """The method's fit on changed rows."""
        return self.method.solve(sample, self.effect.fit.task)

    def refit(self, sample: Sample) -> float:
        """The method's estimate on changed rows; the logarithm, for a ratio."""
        return float(self.solve(sample).contrast(self.effect.scale)[0])

    def shuffles(self, count: int) -> Iterator[Ints]:
        """Uniformly random orders of so many things, any two of which are independent.

        Each is one permutation after another, which takes far fewer than one new one for each.
        """
        orders = [self.rng.permutation(count) for _ in range(_ORDERS)]
        while True:
            yield from map(self.rng.permutation(count).take, orders)

    def warm_start(self, draw: Sample) -> None:
        """Let the models start from their fit to one draw, which the rest resemble."""
        with suppress(CausalGraphError):
            self.method = self.solve(draw).frozen

    def set_models(self, **options: Any) -> None:
        """Change some options of each frozen model."""
        models = {role: m for role, m in vars(self.method).items() if isinstance(m, Frozen)}
        self.method = replace(self.method, **{r: replace(m, **options) for r, m in models.items()})

    def allow_one_step(self) -> None:
        """Let one short Newton step end a fit, as in the k-step bootstrap (Andrews 2002)."""
        if not getattr(self.method, "trim", None):  # which fits twice, once far from the start
            self.set_models(warm_tolerance=_SHORT_STEP)

    def refits(self, draws: Iterator[Sample], count: int, label: str) -> tuple[Floats, str]:
        """The estimates of the draws that can be fitted, and a phrase that counts them."""

        def attempt(draw: Sample) -> tuple[float, str]:
            try:
                return self.refit(draw), ""
            except CausalGraphError as error:
                return np.nan, f" The last gave this reason. {error}"

        # Only this thread draws random numbers, so the number of threads changes no draw.
        effort = 0.25 if self.method.is_textbook else 1
        attempts = fit_each(attempt, islice(draws, count), count, self.sample, label, effort)
        fitted = np.array([value for value, _ in attempts if np.isfinite(value)])
        if (lost := count - len(fitted)) > min(count / 2, count - 2):
            reason = next((reason for _, reason in reversed(attempts) if reason), "")
            raise _TooFewRefits(
                f"{lost} of {count} draws could not be fitted, so nothing was tested; more rows, "
                f"or a looser method, would allow it.{reason}"
            )
        unfitted = f" ({lost} more could not be fitted)" if lost else ""
        return fitted, f"{len(fitted)} refits{self.scope}{unfitted}"

    def on_scale(self, value: float) -> float:
        """The result of a refit on the effect's own scale."""
        return float(np.exp(value) if self.effect.request.options.is_ratio else value)

    def draws(self, values: Floats, expected: float, label: str) -> Draws:
        """The refits as a verdict holds them."""
        return Draws(tuple(map(self.on_scale, values)), self.on_scale(expected), label)

    def judge(
        self, change: str, values: Floats, counted: str, unchanged: float | None = None
    ) -> Verdict:
        """Whether the refits centre on that of the `unchanged` rows, or else on no effect."""
        effect, expected, spread = self.effect, unchanged or 0.0, values.std(ddof=1)
        shown = number(self.on_scale(expected))
        margin, reference = spread, f"no effect ({shown})"
        if unchanged is not None:
            # A method that picks neighbours or cuts strata jumps, so its estimate is like one draw.
            margin = max(effect.se * np.sqrt(effect.fit.given.n / self.sample.n), 3 * spread)
            reference = f"the estimate itself ({shown})"
            if self.scope or shown != number(effect.value):
                reference = (
                    f"one refit on those rows unchanged ({shown}, where the reported estimate is "
                    f"{number(effect.value)})"
                )
        mean, error = self.on_scale(values.mean()), spread / len(values) ** 0.5
        p = p_beyond(values.mean() - expected, margin + self.tolerance, error, len(values) - 1)
        evidence = Evidence(mean, p, draws=self.draws(values, expected, f"Estimate {change}"))
        found = f"{change.capitalize()}, {counted} averaged {number(mean)}"
        if p < self.alpha:
            return evidence.failed(
                f"{found}, far from {reference}; the method is unreliable here, so use another."
            )
        return evidence.passed(
            f"{found}, close, as they should be, to {reference}; this tests the method's "
            "arithmetic, and cannot show confounding."
        )


@dataclass(frozen=True)
class Refitting(Check):
    """A check that refits the effect's own method, with every model, `draws` times."""

    needs = ("fit.frozen", "fit.task", "fit.given")
    share = 0.5
    most_rows: ClassVar[int] = 20_000

    draws: int = 100

    def __post_init__(self) -> None:
        require_whole("draws", self.draws, 2)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        try:
            return self.test(Refitter(effect, self.rows(effect), self.most_rows, trial))
        except _TooFewRefits as error:
            return Evidence().inconclusive(Message(str(error), "This could not be run."))

    def rows(self, effect: Any) -> Any:
        """The sample to change."""
        return effect.fit.given

    def test(self, refitter: Refitter) -> Verdict:
        """Make the draws, and judge them."""
        raise NotImplementedError


class PlaceboTreatment(Refitting):
    """Shuffle the treatment and refit: the estimates should centre on no effect.

    A treatment given by cluster is shuffled among clusters. The statistic is the mean estimate.

    >>> cg.checks.PlaceboTreatment(draws=200).name
    'placebo_treatment'
    """

    def rows(self, effect: Any) -> Any:
        # Shuffled scores all lie near the treated share, which only the kept rows put in range.
        return effect.fit.sample if getattr(effect.method, "trim", None) else effect.fit.given

    def test(self, refitter: Refitter) -> Verdict:
        block, known = refitter.block, getattr(refitter.effect.method, "propensity", None)
        by_cluster = treated_clusters(refitter.sample) > 0
        leaders = np.unique(refitter.unit, return_index=True)[1] if by_cluster else None

        def placebo(order: Ints) -> Sample:
            donor = order if leaders is None else leaders[order][refitter.unit]
            if not isinstance(known, str):
                return refitter.changed(t=block.t[donor])
            # A known score describes a treatment, and so moves with it.
            moved = block.with_column(known, block.columns[known][donor])
            return refitter.sample.with_rows(moved.changed(t=block.t[donor]))

        placebos = map(placebo, refitter.shuffles(refitter.units if by_cluster else len(block)))
        refitter.set_models(starts=())  # the real treatment's fit, and its Hessian, are far off
        refitter.warm_start(next(placebos))
        refitter.allow_one_step()
        change = f"with the treatment shuffled{' among clusters' if by_cluster else ''}"
        return refitter.judge(change, *refitter.refits(placebos, self.draws, "Placebos"))


class RandomCommonCause(Refitting):
    """Adjust for a tossed coin as well, and refit: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.RandomCommonCause(draws=200).name
    'random_common_cause'
    """

    def test(self, refitter: Refitter) -> Verdict:
        sample, block = refitter.sample, refitter.block
        coin, unchanged = sample.spare_name("a random coin"), refitter.refit(sample)
        wider = sample.with_column(coin, lambda block: 0 * block.row, ("heads", "tails"))

        def tossed() -> Iterator[Sample]:
            while True:
                tosses = refitter.rng.integers(2, size=len(block), dtype=bool).astype(int)
                yield refitter.counted(wider.with_rows(block.with_column(coin, tosses)))

        refitter.method = refitter.method.including([coin])
        refitter.warm_start(next(tossed()))
        refits = refitter.refits(tossed(), self.draws, "Random causes")
        return refitter.judge("with a random covariate added", *refits, unchanged)


class Subset(Refitting):
    """Refit on four fifths of the rows, or of the clusters: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.Subset(draws=200).name
    'subset'
    """

    def test(self, refitter: Refitter) -> Verdict:
        sample, kept = refitter.sample, int(_SUBSET * refitter.units)
        unchanged = refitter.refit(sample)

        def subsets() -> Iterator[Sample]:
            while True:
                lots = refitter.rng.random(refitter.units)
                is_kept = lots < np.partition(lots, kept)[kept]
                rows = is_kept[refitter.unit] if sample.is_clustered else is_kept
                yield sample.with_rows(refitter.block.take(rows))

        refitter.allow_one_step()
        change = f"on a random {_SUBSET:.0%} of the {'clusters' if sample.is_clustered else 'rows'}"
        return refitter.judge(change, *refitter.refits(subsets(), self.draws, "Subsets"), unchanged)


class SimulatedOutcome(Refitting):
    """Refit on outcomes simulated from the default estimator's model, whose effect is known.

    This plasmode simulation fails on a bias that is both beyond chance and larger than the effect's
    standard error, as a linear model has where confounding bends. The statistic is the bias. That
    comes from a refit on the expected outcomes, so the seed moves only the draws.

    >>> cg.checks.SimulatedOutcome(draws=200).name
    'simulated_outcome'
    """

    share = 2.0
    most_rows = MOST_ROWS

    def applies(self, effect: Any) -> bool:
        is_known = effect.target in DoublyRobust.targets and not offers(effect, "horizon")
        return offers(effect, *self.needs, "fit.estimates", "means") and is_known

    def test(self, refitter: Refitter) -> Verdict:
        effect, own = refitter.effect, refitter.solve(refitter.sample)
        flexible = fit_as_weighted(default_estimator(effect), own.sample, effect.fit.task)
        if hasattr(flexible, "residuals"):  # the default fell back on a partially linear slope
            return untested(
                "The doses are heaped, so no flexible fit has a known slope to simulate from",
                advice="; compare the estimate with that of PartiallyLinear.",
            )
        models, rows = outcome_models(flexible, flexible.sample), own.sample.whole("A check")
        predicted = [m.predict(rows) for m in (models if own.sample.arms else [flexible.predicted])]
        weights = own.task.target.weight(rows, getattr(own, "score", None))
        means = np.average(np.vstack(predicted), axis=1, weights=weights)
        truth = replace(own, values=means).contrast(effect.scale)[0]
        expected = at_own_treatment(models, refitter.block)
        bias = refitter.refit(refitter.changed(y=expected * (refitter.block.r > 0))) - truth

        # The flexible fit has errors of its own, and the groups differ by chance. Both pass for
        # bias, and both are in the variance of the method's gap from the default estimator.
        first, second = (influence_of(fit, effect.scale) for fit in (own, flexible))
        se, df = standard_error(own.sample, lambda block: first(block) - second(block))
        p = p_beyond(bias, refitter.tolerance, se, df)
        size = abs(bias) / max(effect.se, refitter.tolerance)
        outcomes = _simulated(refitter, expected)
        values, counted = refitter.refits(outcomes, self.draws, "Simulated outcomes")
        draws = refitter.draws(values, truth, "Estimate on simulated outcomes")
        evidence = Evidence(bias, p, draws=draws)
        found = (
            f"On outcomes simulated from a flexible fit with a known effect of "
            f"{number(refitter.on_scale(truth))}, {counted} scatter around "
            f"{number(refitter.on_scale(truth + bias))}, a bias of {size:.1f} standard errors"
        )
        if p < refitter.alpha and size > 1:
            return evidence.failed(
                f"{found}; the method misses how the covariates shape the outcome",
                ", so use DoublyRobust with its default models, or add the terms that are lacking.",
            )
        return evidence.passed(
            f"{found}, which is {'within chance' if size > 1 else 'small'}; this cannot show "
            "hidden confounding, or a shape that the flexible fit misses too."
        )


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
