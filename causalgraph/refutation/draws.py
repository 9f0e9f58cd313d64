"""What the checks that refit an effect on changed rows share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, MethodError, require_whole
from causalgraph.estimators.adjustment import AdjustedEffect, AdjustingMethod
from causalgraph.inference.intervals import two_sided
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.rows import in_memory, on_rows
from causalgraph.refutation.verdict import Draws, Verdict


@dataclass(frozen=True, eq=False)
class Bench:
    """An effect's rows, ready to be changed and refitted many times.

    They stand in an order that follows their values, so that the order of the data changes no
    draw. A unit is what is drawn at random: a cluster, or else a row.
    """

    effect: Any
    method: AdjustingMethod  # the effect's, with the terms that its models chose
    sample: Sample
    block: Block
    unit: Ints  # each row's, counted from 0
    rng: np.random.Generator
    scope: str  # a clause that says if rows were left out to save time

    @staticmethod
    def of(effect: Any, given: Sample, seed: int, most: int) -> Bench:
        sample = in_memory(given, most)
        block = sample.whole("A check")
        block = block.take(np.argsort(sample.ranks(seed, "A check")))
        sample = sample.with_rows(block)
        rng, scope = np.random.default_rng(seed), on_rows(sample.n, given.n)
        return Bench(
            effect, effect.fit.frozen, sample, block, pd.factorize(block.cluster)[0], rng, scope
        )

    @property
    def units(self) -> int:
        return int(self.unit.max()) + 1

    @property
    def rounding(self) -> float:
        """A gap between refits that rounding and convergence alone can leave."""
        y = self.block.y
        size = np.ptp(y) + 1e-4 * np.abs(y).max() if self.effect.scale == "difference" else 1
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

    def refits(self, draws: int, draw: Callable[[], Sample], label: str) -> tuple[Floats, str]:
        """The estimate in each draw, NaN if it has none; and a clause on what they rest on."""
        values, reason = np.full(draws, np.nan), ""
        for i in progress(range(draws), label):
            try:
                values[i] = self.refit(draw())
            except CausalGraphError as error:
                reason = str(error).split(". ")[0].rstrip(".")
        lost = np.count_nonzero(~np.isfinite(values))
        if lost > min(draws / 2, draws - 2):
            raise Unfitted(
                f"{lost} of {draws} draws could not be fitted, so nothing was tested; more rows, "
                f"or a looser method, would allow it (the last: {reason})."
            )
        return values, self.scope + f" ({lost} more could not be fitted)" * bool(lost)

    def shown(self, value: float) -> float:
        """The result of a refit on the effect's own scale."""
        return float(value if self.effect.scale == "difference" else np.exp(value))

    def drawn(self, values: Floats, expected: float, label: str) -> Draws:
        """The fitted draws as a verdict holds them."""
        fitted = tuple(map(self.shown, values[np.isfinite(values)]))
        return Draws(fitted, self.shown(expected), label)


class Unfitted(MethodError):
    """Too few of a check's draws could be fitted."""


@dataclass(frozen=True)
class Refitting(Check):
    """A check that refits the effect's own method, with every model, `draws` times."""

    share: ClassVar[float] = 0.5
    most_rows: ClassVar[int] = 20_000

    draws: int = 100

    def __post_init__(self) -> None:
        require_whole("draws", self.draws, 2)

    def applies(self, effect: Any) -> bool:
        return isinstance(effect, AdjustedEffect)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        try:
            return self.test(Bench.of(effect, self.rows(effect), trial.seed, self.most_rows), trial)
        except Unfitted as error:
            return Verdict("inconclusive", str(error))

    def rows(self, effect: Any) -> Sample:
        """The rows to change."""
        return effect.sample  # type: ignore[no-any-return]

    def test(self, bench: Bench, trial: Trial) -> Verdict:
        """Make the draws, and judge them."""
        raise NotImplementedError


def beyond(gap: float, allowed: float, se: float, df: float = np.inf) -> float:
    """The p-value of a gap, if the true gap were as large as is `allowed`.

    >>> round(beyond(1.96, 0, 1), 2), beyond(0.5, 1, 0), beyond(2, 1, 0)
    (0.05, 1.0, 0.0)
    """
    gap = abs(gap)
    if not se:
        return float(gap <= allowed)
    near, far = (two_sided((gap + sign * allowed) / se, df) / 2 for sign in (-1, 1))
    return far + (near if gap > allowed else 1 - near)


def code_verdict(
    bench: Bench, trial: Trial, change: str, refits: tuple[Floats, str], expected: float | None
) -> Verdict:
    """Whether the draws centre where they should: on `expected`, or on no effect if it is None."""
    values, scope = refits
    values = values[np.isfinite(values)]
    centre, spread = values.mean(), values.std(ddof=1)
    if expected is None:
        expected, allowed, should = 0.0, spread, "no effect"
    else:
        # A method that picks neighbours or cuts strata jumps, so its estimate is like one draw.
        se = bench.effect.se * np.sqrt(bench.effect.sample.n / bench.sample.n)
        allowed, should = max(se, 3 * spread), "the estimate itself"
    p = beyond(
        centre - expected, allowed + bench.rounding, spread / len(values) ** 0.5, len(values) - 1
    )
    found = (
        f"{change}, {len(values)} refits{scope} averaged {number(bench.shown(centre))}, "
        f"{'far from' if p < trial.alpha else 'close, as they should be, to'} {should} "
        f"({number(bench.shown(expected))})"
    )
    draws = bench.drawn(values, expected, f"Estimate {change[0].lower()}{change[1:]}")
    if p < trial.alpha:
        message = f"{found}; the method is unreliable on these data, so use another."
        return Verdict("failed", message, bench.shown(centre), p, draws=draws)
    message = f"{found}; this tests the method's arithmetic, and cannot show confounding."
    return Verdict("passed", message, bench.shown(centre), p, draws=draws)
