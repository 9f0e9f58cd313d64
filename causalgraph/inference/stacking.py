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
    """A nuisance model, and the estimates' derivatives by its predictions.

    Those are by estimate, predictor and row. An estimator that has already summed them into a
    slope by the model's coefficients gives that instead, which spares a pass.
    """

    model: Fitted
    derivative: Callable[[Block, Parts], Floats] | Floats
    is_score: bool = False


def stacked(
    sample: Sample, parts: Callable[[Block], Parts], first_stages: Sequence[FirstStage]
) -> ByRow:
    """The whole influence function."""
    through = [model.influence(slope) for model, slope, _ in first_stages if not callable(slope)]
    unsummed = [(model, of, is_score) for model, of, is_score in first_stages if callable(of)]

    def slopes(block: Block) -> tuple[Floats, ...]:
        own = parts(block)
        return tuple(
            model.slope(block, derivative(block, own)) for model, derivative, _ in unsummed
        )

    totals = zip(unsummed, sample.sum(slopes) if unsummed else (), strict=True)
    through += [model.influence(slope) for (model, _, _), slope in totals]

    def influence(block: Block) -> Floats:
        own = parts(block)
        total = own.residual + own.covariate
        for indirect in through:
            total += indirect(block)
        for model, derivative, is_score in unsummed:
            if is_score:
                total -= model.self_influence(block, partial(derivative, block, own)) / 2
        return total

    return influence
