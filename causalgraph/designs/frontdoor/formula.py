"""The front-door formula as an iterated regression.

The mean outcome under treatment x is the average over rows, each with its own treatment t and
covariates c, of  E[ E[y | m, t, c] | x, c ].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.estimators.iterated import Levels, Models, Step
from causalgraph.inference.traced import Traced
from causalgraph.models.model import Model


@dataclass(frozen=True, eq=False)
class Plan:
    """The rows, numbered from 0, and what the outcome is regressed on."""

    sample: Sample
    model: Model
    mediators: tuple[str, ...]
    covariates: tuple[str, ...]
    is_exact: bool = False  # the regressions are the means of cells

    def means(self, compared: Sequence[Levels], weight: Floats) -> list[Traced]:
        """The weighted mean outcome under each treatment. For doses only their difference holds.

        The model has a dose in its products with the mediators as a straight line. So predictions
        at two doses give those at all others, but for a part that the mediators do not touch.
        """
        is_binary = self.sample.is_binary and bool(self.sample.arms) and not self.is_exact
        sample, models = replace(self.sample, is_binary=is_binary), Models(self.model)
        block, arms = sample.whole("Frontdoor"), range(len(sample.arms))
        if arms:
            parts = {float(arm): block.t == arm for arm in arms}
        else:
            middle, spread = block.t.mean(), block.t.std()
            parts = {
                middle + s * spread: (1 + s * (block.t - middle) / spread) / 2 for s in (-1, 1)
            }
        columns = self.mediators if self.is_exact else (*self.mediators, *self.covariates)
        inner, outer = (Step.of(sample, each, models) for each in (columns, self.covariates))
        (outcome,) = inner.regress([Traced(block.y)], arms, is_outcome=True)
        averaged = list(
            zip(outer.regress([outcome.at(t) for t in parts], (0, 1)), parts.values(), strict=True)
        )
        return [
            reduce(add, (mean.at(x) * part for mean, part in averaged)).mean(weight)
            for x in compared
        ]
