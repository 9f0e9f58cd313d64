"""The influence function of estimates that rest on fitted nuisance models.

Stacking a nuisance model's estimating equations with the estimator's adds one term to each row's
influence: the row moves the model's coefficients, and they move the estimate (Stefanski and Boos
2002).

A row also moves its own propensity score, in the way that shrinks its weight. Counting all of that
understates the variance, and counting none, as the jackknife does, overstates it by as much. So
half is counted, just as HC2 lies halfway between HC0 and the jackknife.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.models.fitted import Fitted


class Parts(NamedTuple):
    """Each row's influence on each estimate, with the nuisance models held fixed."""

    residual: Floats  # through its outcome; proportional to the row's weight in its arm
    covariate: Floats  # through its place in the target population


class FirstStage(NamedTuple):
    """A nuisance model, and the estimates' derivatives by its predictions."""

    model: Fitted
    derivative: Callable[[Block, Parts], Floats]  # [estimate, predictor, row]
    is_score: bool = False


def stacked(
    sample: Sample, parts: Callable[[Block], Parts], first_stages: Sequence[FirstStage]
) -> ByRow:
    """The whole influence function. It takes one pass over the sample if there are first stages."""

    def slopes(block: Block) -> tuple[Floats, ...]:
        own = parts(block)
        return tuple(each.model.slope(block, each.derivative(block, own)) for each in first_stages)

    totals = zip(first_stages, sample.sum(slopes) if first_stages else (), strict=True)
    through = [stage.model.influence(slope) for stage, slope in totals]

    def influence(block: Block) -> Floats:
        own = parts(block)
        total = own.residual + own.covariate
        for (model, derivative, is_score), indirect in zip(first_stages, through, strict=True):
            total += indirect(block)
            if is_score:
                total -= model.self_influence(block, partial(derivative, block, own)) / 2
        return total

    return influence
