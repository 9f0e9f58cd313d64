"""One more covariate, which is only noise."""

from __future__ import annotations

from dataclasses import dataclass, replace

from causalgraph.data.sample import Sample
from causalgraph.refutation.check import Trial
from causalgraph.refutation.draws import Bench, Refitting, code_verdict
from causalgraph.refutation.verdict import Verdict

_COIN = "(a random coin)"


@dataclass(frozen=True)
class RandomCommonCause(Refitting):
    """Adjust for a tossed coin as well, and refit: the estimate should stay where it is.

    The statistic is the mean estimate.

    >>> cg.checks.RandomCommonCause(draws=200).name
    'random_common_cause'
    """

    def test(self, bench: Bench, trial: Trial) -> Verdict:
        original = bench.refit(bench.sample)
        wider = bench.sample.with_column(_COIN, lambda block: 0 * block.row, ("heads", "tails"))

        def draw() -> Sample:
            coin = bench.rng.integers(2, size=len(bench.block))
            return wider.with_rows(bench.block.with_column(_COIN, coin))

        with_coin = replace(bench, method=bench.method.including([_COIN]))
        refits = with_coin.refits(self.draws, draw, "Random causes")
        return code_verdict(bench, trial, "With a random covariate added", refits, original)
