"""Checks that refit an effect on changed rows: a placebo, a random covariate and subsets.

A refit keeps the terms that the effect's models chose, and estimates their coefficients again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, Message, MethodError, require_whole
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.refutation.check import (
    Check,
    Draws,
    Trial,
    Verdict,
    in_memory,
    on_rows,
    p_beyond,
    treated_clusters,
)

_SUBSET = 0.8


class _TooFewRefits(MethodError):
    """Most of a check's draws could not be fitted."""


@dataclass(frozen=True, eq=False)
class Refitter:
    """An effect's rows and frozen method, ready for many refits.

    The rows stand in an order that follows their values, so that the order of the data changes no
    draw. A unit is what is drawn at random: a cluster, or else a row.
    """

    effect: Any
    method: AdjustingMethod
    sample: Sample
    block: Block
    unit: Ints  # each row's, counted from 0
    rng: np.random.Generator
    scope: str  # a clause that says if rows were left out to save time

    @staticmethod
    def of(effect: Any, given: Sample, seed: int, most: int) -> Refitter:
        """The refitter on at most about `most` of the given rows."""
        sample = in_memory(given, most)
        block = sample.whole("A check").take(np.argsort(sample.ranks(seed, "A check")))
        unit, rng = pd.factorize(block.cluster)[0], np.random.default_rng(seed)
        scope = on_rows(sample.n, given.n)
        return Refitter(effect, effect.fit.frozen, sample.with_rows(block), block, unit, rng, scope)

    @property
    def units(self) -> int:
        """The number of units."""
        return int(self.unit.max()) + 1

    @property
    def tolerance(self) -> float:
        """A gap between refits that rounding and convergence alone can leave."""
        y = self.block.y
        size = 1 if self.effect.request.options.is_ratio else np.ptp(y) + 1e-4 * np.abs(y).max()
        return float(1e-8 * size) or 1e-8

    def changed(self, **fields: Any) -> Sample:
        """The sample with another `t` or `y`, and with its design matrices kept."""
        start = 0

        def step(block: Block) -> Block:
            nonlocal start
            rows = slice(start, start := start + len(block))
            return block.changed(**{name: values[rows] for name, values in fields.items()})

        return self.sample.map(step)

    def refit(self, sample: Sample) -> float:
        """The method's estimate on changed rows; the logarithm, for a ratio."""
        return self.method.solve(sample, self.effect.fit.task).contrast(self.effect.scale)[0]

    def warmed(self, draw: Sample) -> Refitter:
        """The refitter whose models start from their fit to one draw, which the rest resemble."""
        try:
            return replace(self, method=self.method.solve(draw, self.effect.fit.task).frozen)
        except CausalGraphError:
            return self

    def refits(self, draws: int, draw: Callable[[], Sample], label: str) -> tuple[Floats, str]:
        """The estimates of the draws that can be fitted, and a phrase that counts them."""
        values, reason = [], ""
        for _ in progress(range(draws), label):
            try:
                values.append(self.refit(draw()))
            except CausalGraphError as error:
                reason = f" The last gave this reason. {error}"
        fitted = np.array([value for value in values if np.isfinite(value)])
        if (lost := draws - len(fitted)) > min(draws / 2, draws - 2):
            raise _TooFewRefits(
                f"{lost} of {draws} draws could not be fitted, so nothing was tested; more rows, "
                f"or a looser method, would allow it.{reason}"
            )
        unfitted = f" ({lost} more could not be fitted)" * bool(lost)
        return fitted, f"{len(fitted)} refits{self.scope}{unfitted}"

    def on_scale(self, value: float) -> float:
        """The result of a refit on the effect's own scale."""
        return float(np.exp(value) if self.effect.request.options.is_ratio else value)

    def draws(self, values: Floats, expected: float, label: str) -> Draws:
        """The refits as a verdict holds them."""
        return Draws(tuple(map(self.on_scale, values)), self.on_scale(expected), label)


@dataclass(frozen=True)
class Refitting(Check):
    """A check that refits the effect's own method, with every model, `draws` times."""

    needs: ClassVar[tuple[str, ...]] = ("fit.frozen", "fit.task", "fit.given")
    share: ClassVar[float] = 0.5
    most_rows: ClassVar[int] = 20_000

    draws: int = 100

    def __post_init__(self) -> None:
        require_whole("draws", self.draws, 2)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        refitter = Refitter.of(effect, self.rows(effect), trial.seed, self.most_rows)
        try:
            return self.test(refitter, trial)
        except _TooFewRefits as error:
            return Verdict("inconclusive", Message(str(error), "This could not be run."))

    def rows(self, effect: Any) -> Sample:
        """The rows to change."""
        return effect.fit.given  # type: ignore[no-any-return]

    def test(self, refitter: Refitter, trial: Trial) -> Verdict:
        """Make the draws, and judge them."""
        raise NotImplementedError


@dataclass(frozen=True)
class PlaceboTreatment(Refitting):
    """Shuffle the treatment and refit: the estimates should centre on no effect.

    A treatment given by cluster is shuffled among clusters. The statistic is the mean estimate.

    >>> cg.checks.PlaceboTreatment(draws=200).name
    'placebo_treatment'
    """

    def rows(self, effect: Any) -> Sample:
        # Shuffled scores all lie near the treated share, which only the kept rows put in range.
        return effect.fit.sample if getattr(effect.method, "trim", None) else effect.fit.given  # type: ignore[no-any-return]

    def test(self, refitter: Refitter, trial: Trial) -> Verdict:
        block, known = refitter.block, getattr(refitter.effect.method, "propensity", None)
        first = np.unique(refitter.unit, return_index=True)[1]
        by_cluster = treated_clusters(refitter.sample) > 0

        def draw() -> Sample:
            order = refitter.rng.permutation(first if by_cluster else len(block))
            donor = order[refitter.unit] if by_cluster else order
            if not isinstance(known, str):
                return refitter.changed(t=block.t[donor])
            # A known score describes a treatment, and so moves with it.
            moved = block.with_column(known, block.columns[known][donor])
            return refitter.sample.with_rows(moved.changed(t=block.t[donor]))

        change = f"With the treatment shuffled{' among clusters' * by_cluster}"
        refits = refitter.warmed(draw()).refits(self.draws, draw, "Placebos")
        return _centred(refitter, trial, change, refits)


@dataclass(frozen=True)
class RandomCommonCause(Refitting):
    """Adjust for a tossed coin as well, and refit: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.RandomCommonCause(draws=200).name
    'random_common_cause'
    """

    def test(self, refitter: Refitter, trial: Trial) -> Verdict:
        sample, block = refitter.sample, refitter.block
        coin, unchanged = sample.spare_name("a random coin"), refitter.refit(sample)
        wider = sample.with_column(coin, lambda block: 0 * block.row, ("heads", "tails"))

        def draw() -> Sample:
            tosses = refitter.rng.integers(2, size=len(block))
            return wider.with_rows(block.with_column(coin, tosses))

        with_coin = replace(refitter, method=refitter.method.including([coin]))
        refits = with_coin.warmed(draw()).refits(self.draws, draw, "Random causes")
        return _centred(refitter, trial, "With a random covariate added", refits, unchanged)


@dataclass(frozen=True)
class Subset(Refitting):
    """Refit on four fifths of the rows, or of the clusters: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.Subset(draws=200).name
    'subset'
    """

    def test(self, refitter: Refitter, trial: Trial) -> Verdict:
        sample, units = refitter.sample, refitter.units
        unchanged = refitter.refit(sample)

        def draw() -> Sample:
            lots, kept = refitter.rng.random(units), int(_SUBSET * units)
            cut = lots[lots.argpartition(kept)[kept]]
            return sample.with_rows(refitter.block.take((lots < cut)[refitter.unit]))

        change = f"On a random {_SUBSET:.0%} of the {'clusters' if sample.is_clustered else 'rows'}"
        refits = refitter.refits(self.draws, draw, "Subsets")
        return _centred(refitter, trial, change, refits, unchanged)


def _centred(
    refitter: Refitter,
    trial: Trial,
    change: str,
    refits: tuple[Floats, str],
    unchanged: float | None = None,
) -> Verdict:
    """Whether the draws centre on the refit of the `unchanged` rows, or else on no effect."""
    (values, counted), effect, expected = refits, refitter.effect, unchanged or 0.0
    centre, spread = values.mean(), values.std(ddof=1)
    shown = number(refitter.on_scale(expected))
    margin, reference = spread, f"no effect ({shown})"
    if unchanged is not None:
        # A method that picks neighbours or cuts strata jumps, so its estimate is like one draw.
        margin = max(effect.se * np.sqrt(effect.fit.given.n / refitter.sample.n), 3 * spread)
        reference = f"the estimate itself ({shown})"
        if refitter.scope or shown != number(effect.value):
            reference = (
                f"one refit on those rows unchanged ({shown}, where the reported estimate is "
                f"{number(effect.value)})"
            )
    error = spread / len(values) ** 0.5
    p = p_beyond(centre - expected, margin + refitter.tolerance, error, len(values) - 1)
    mean = refitter.on_scale(centre)
    draws = refitter.draws(values, expected, f"Estimate {change[0].lower()}{change[1:]}")
    found = f"{change}, {counted} averaged {number(mean)}"
    if p < trial.alpha:
        message = f"{found}, far from {reference}; the method is unreliable here, so use another."
        return Verdict("failed", message, mean, p, draws=draws)
    message = (
        f"{found}, close, as they should be, to {reference}; this tests the method's arithmetic, "
        "and cannot show confounding."
    )
    return Verdict("passed", message, mean, p, draws=draws)
