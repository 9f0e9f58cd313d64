"""What every estimator returns: a vector of estimates with their influence function.

An estimate's error is, to first order, the sum of its rows' influences. A smooth function of
estimates has the influence function that the delta method gives, so contrasts, ratios and their
standard errors are written once.

Stacking a nuisance model's estimating equations with the estimator's adds one term to each row's
influence: the row moves the model's coefficients, and they move the estimate (Stefanski and Boos
2002).

A row also moves its own propensity score, in the way that shrinks its weight. Counting all of that
understates the variance, and counting none, as the jackknife does, overstates it by as much. So
half is counted, just as HC2 lies halfway between HC0 and the jackknife.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Mask, combinations_of
from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.models.fitted import Fitted


@dataclass(frozen=True, eq=False)
class Estimates:
    """Some estimates, and each row's influence on each of them.

    `weights` gives each row's weight in each of the groups that the estimates average over, such
    as the arms, and `groups` marks the groups that each estimate uses. They tell the covariance
    how many rows or clusters an estimate really rests on. By default there is one group: all rows.
    """

    values: Floats
    sample: Sample
    influence: ByRow  # [estimate, row]
    weights: ByRow = lambda block: block.w[None]  # [group, row], on any scale
    groups: Mask | None = None  # [estimate, group]; by default, every estimate uses all

    def transform(self, values: Floats, jacobian: Floats) -> Estimates:
        """Functions of these estimates, from their values and their derivatives."""
        influence = self.influence
        groups = None if self.groups is None else (jacobian != 0) @ self.groups
        return Estimates(
            values,
            self.sample,
            lambda block: combinations_of(jacobian, influence(block)),
            self.weights,
            groups,
        )

    def led_by(self, value: float, gradient: Floats) -> Estimates:
        """One function of these estimates, such as a contrast, followed by those that it uses."""
        used = gradient != 0
        jacobian = np.vstack([gradient, np.eye(len(gradient))[used]])
        return self.transform(np.append(value, self.values[used]), jacobian)


def contrast(means: Floats, scale: str, is_binary: bool) -> tuple[float, Floats]:
    """The second mean against the first, as a logarithm for ratios, and its gradient.

    >>> contrast(np.array([0.2, 0.5]), "difference", True)
    (0.3, array([-1.,  1.]))
    """
    pair, signs, unused = means[:2], np.array([-1.0, 1.0]), np.zeros(len(means) - 2)
    if scale == "difference":
        return float(signs @ pair), np.append(signs, unused)
    if scale == "odds_ratio" and not is_binary:
        raise MethodError(
            "scale='odds_ratio' needs an outcome coded 0 and 1. Use scale='ratio' or 'difference'."
        )
    rest = 1 - pair if scale == "odds_ratio" else np.ones(2)
    if min(*pair, *rest) <= 1e-9 * max(*pair, 1e-300):
        raise MethodError(
            f"scale={scale!r} has no meaning here: the adjusted means are {pair[1]:.4g} and "
            f"{pair[0]:.4g}, and both must be above 0, and for odds below 1. Use "
            "scale='difference'."
        )
    return float(signs @ np.log(pair / rest)), np.append(signs / (pair * rest), unused)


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
