"""The weighted regression of the outcome model's residuals that makes an estimate doubly robust.

For a curve it is on a spline in the dose, with weights that make each dose's rows look like
everyone (Kennedy and others 2017), so only what the outcome model missed is smoothed. For the slope
it is on each row's surprise in its dose, weighted by precision, so that rows whose dose varies
widely count for no more than the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, ones
from causalgraph.data.sample import Sample
from causalgraph.estimators.dose.assignment import Assignment
from causalgraph.estimators.dose.curve import at_doses, choose_curve
from causalgraph.models.design import Design, whitener
from causalgraph.models.fitted import Fitted


@dataclass(frozen=True, eq=False)
class Correction:
    """A weighted regression, and the combinations of its coefficients that are wanted."""

    design: Callable[[Block], Design]
    weight: ByRow
    readout: Floats  # estimates by features

    def sums(self, block: Block, values: Floats) -> tuple[Floats, Floats]:
        """The block's part of the Gram matrix, and of the products with each row of `values`."""
        design, weight = self.design(block), self.weight(block)
        return design.gram(weight), design.sums(weight * values)

    def loads(self, inverse: Floats) -> ByRow:
        """Each row's weight in each estimate, given the inverse of the Gram matrix."""
        return lambda block: self.design(block).times(self.readout @ inverse) * self.weight(block)


def inverse_of(gram: Floats) -> Floats:
    """The inverse of a Gram matrix, but for redundant features."""
    axes = whitener(gram)
    return axes @ axes.T


def for_slope(sample: Sample, assignment: Assignment) -> tuple[Correction, Correction]:
    """The correction of the mean slope, and the same regression adjusted for nothing."""
    centre, slope = sample.centres[sample.treatment], np.array([[0.0, 1.0]])
    adjusted = Correction(
        lambda block: Design(np.array([ones(len(block)), assignment.surprise(block)])),
        lambda block: block.w * block.r * assignment.precision.predict(block)[0],
        slope,
    )
    plain = Correction(
        lambda block: Design(np.array([ones(len(block)), block.t - centre])),
        lambda block: block.w,
        slope,
    )
    return adjusted, plain


def for_curve(
    sample: Sample, assignment: Assignment, outcome: Fitted, doses: Floats
) -> tuple[Correction, Correction]:
    """The correction of the means at some doses, and the same regression adjusted for nothing."""

    def weight(block: Block) -> Floats:
        return block.remembered(weight, lambda: block.w * block.r * assignment.weight(block))

    design = choose_curve(sample, outcome, weight).design
    adjusted = Correction(design, weight, design(at_doses(sample.treatment, doses)).dense.T)
    return adjusted, replace(adjusted, weight=lambda block: block.w)
