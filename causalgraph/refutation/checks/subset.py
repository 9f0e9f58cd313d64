"""A random part of the rows."""

from __future__ import annotations

from dataclasses import dataclass

from causalgraph.data.sample import Sample
from causalgraph.refutation.check import Trial
from causalgraph.refutation.draws import Bench, Refitting, code_verdict
from causalgraph.refutation.verdict import Verdict

_KEPT = 0.8


@dataclass(frozen=True)
class Subset(Refitting):
    """Refit on four fifths of the rows, or of the clusters: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.Subset(draws=200).name
    'subset'
    """

    def test(self, bench: Bench, trial: Trial) -> Verdict:
        original, units = bench.refit(bench.sample), bench.units

        def draw() -> Sample:
            lots, kept = bench.rng.random(units), int(_KEPT * units)
            cut = lots[lots.argpartition(kept)[kept]]
            return bench.sample.with_rows(bench.block.take((lots < cut)[bench.unit]))

        change = (
            f"On a random {_KEPT:.0%} of the {'clusters' if bench.sample.is_clustered else 'rows'}"
        )
        refits = bench.refits(self.draws, draw, "Subsets")
        return code_verdict(bench, trial, change, refits, original)
