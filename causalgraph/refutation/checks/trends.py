"""The test of pre-trends: whether the treated and comparison units moved alike before."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from causalgraph.designs.did import DiffInDiffEffect
from causalgraph.display.text import number, p_is
from causalgraph.estimators.effect import Effect
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.verdict import Verdict


@dataclass(frozen=True)
class EarlierTrends(Check):
    """The pre-trends test: a difference in differences should find no effect before treatment.

    It joins the tests of each earlier period, and of their average, by Simes's rule. Unlike a Wald
    test, that needs no covariance matrix, which few treated units could not supply. The statistic
    is the average earlier gap.

    >>> cg.checks.EarlierTrends().name
    'earlier_trends'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (DiffInDiffEffect,)

    def run(self, effect: DiffInDiffEffect, trial: Trial) -> Verdict:
        if (pre_trend := effect.pre_trend) is None:
            return Verdict(
                "inconclusive",
                "Only one period comes before the treatment, so earlier trends cannot be "
                "compared; add earlier periods if there are any.",
            )
        table = effect.events[effect.events.index < -1]
        each = np.sort(table["p_value"])
        simes = (each * len(each) / np.arange(1, len(each) + 1)).min()
        # The average gets half of the error rate: it is what finds a steady drift.
        pair = (simes, pre_trend.p_value)
        p_value, gap = float(min(2 * min(pair), max(pair))), pre_trend.value
        tested = f"joint test of {len(table)} earlier period{'s' * (len(table) > 1)}"
        if p_value < trial.alpha:
            worst = table.index[int(table["p_value"].argmin())]
            message = (
                f"The treated and comparison units already moved apart before treatment ({tested}, "
                f"{p_is(p_value)}; the clearest gap is {number(table['value'][worst])}, at "
                f"period {worst}), so trends may not be parallel; add covariates that drive the "
                "trends, or try synthetic difference in differences."
            )
            return Verdict("failed", message, gap, p_value, table)
        low, high = map(number, pre_trend.ci)
        message = (
            f"The treated and comparison units moved alike before treatment ({tested}, "
            f"{p_is(p_value)}; mean gap {low} to {high}), which supports parallel trends "
            "afterwards but cannot prove them."
        )
        return Verdict("passed", message, gap, p_value, table)
