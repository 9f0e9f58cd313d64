"""The outcome as a function of the dose and the covariates, read off at other doses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.estimators.dose.curve import at_doses, choose_curve, spline_basis
from causalgraph.models import Auto, Spline
from causalgraph.models.crossfit import DEFAULT_FOLDS, cross_fit
from causalgraph.models.design import Design
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Fitted, Given, HeldAt, Response, Rows
from causalgraph.models.fitting import AnyModel, fit_models
from causalgraph.models.glm import Glm
from causalgraph.models.learners import fit_learner
from causalgraph.models.model import Model
from causalgraph.models.newton import PSEUDO_ROWS, fit_glms
from causalgraph.models.terms import NUMBER

# Half the step of a numerical derivative, in standard deviations of the dose. A learner's
# predictions may be a staircase, which only a wide step sees as a slope.
_SMOOTH_STEP, _ROUGH_STEP = 0.01, 0.2


def fit_surface(
    sample: Sample, model: AnyModel, doses: Floats | None, folds: int | None, seed: int
) -> tuple[Fitted, Fitted]:
    """Each row's predicted outcome at its own dose; and at each of `doses`, or else its slope.

    The sample has the dose among its covariates.
    """
    name, family = sample.treatment, Logistic() if sample.is_binary else Family()
    response = Response("the outcome", family, lambda block: block.y, lambda block: block.r > 0)
    if isinstance(model, Model):
        model = _DoseSpline() if model in (Auto(), Spline()) else model.including(name)
    own_doses = sample.pilot.gather(lambda block: block.t)

    def fit(rows: Sample) -> list[Fitted]:
        if not isinstance(model, Model):
            own = fit_learner(model, rows, response, seed)
            if doses is None:
                return [own, _Slope(own, name, _ROUGH_STEP * own_doses.std())]
            held = [HeldAt(own, name, dose) for dose in doses]
            return [own, Given(lambda block: np.vstack([each.predict(block) for each in held]))]
        (own,) = fit_models(model, rows, [response], "outcome")
        assert isinstance(own, Glm)
        own.require_spare_rows("Give it fewer terms.")
        if doses is None:
            return [own, _Slope(own, name, _SMOOTH_STEP * own_doses.std())]
        if own.basis.learned:
            return [own, _Stacked([HeldAt(own, name, dose) for dose in doses])]
        return [own, _AtDoses.of(own, rows, doses, max(own_doses.max(), 0) + own_doses.std())]

    is_direct = isinstance(model, Model) and folds is None
    own, view = fit(sample) if is_direct else cross_fit(sample, fit, folds or DEFAULT_FOLDS, seed)
    return own, view


@dataclass(frozen=True)
class _DoseSpline(Spline):
    """The default model, with the knots of `choose_curve` for the dose."""

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        (fit,) = super().draft(sample, responses, focus)
        if not fit.basis.knots:  # the sample is too small for any bends
            return [fit]
        knots = {name: k for name, k in fit.basis.knots.items() if name != sample.treatment}
        knots |= choose_curve(sample, fit, fit.weight).basis.knots
        basis = replace(fit.basis, knots=knots)
        return fit_glms(sample.pilot, basis, responses, pseudo_rows=PSEUDO_ROWS, corrects=True)


@dataclass(frozen=True, eq=False)
class _Slope(Fitted):
    """The derivative of a fit's prediction by the dose, at each row's own dose."""

    fit: Fitted
    column: str
    step: float

    def predict(self, block: Block) -> Floats:
        def compute() -> Floats:
            below, above = map(self.fit.predict, self._sides(block))
            return (above - below) / (2 * self.step)

        return block.remembered(self, compute)

    def slope(self, block: Block, derivative: Floats) -> Floats:
        below, above = (self.fit.slope(side, derivative) for side in self._sides(block))
        return (above - below) / (2 * self.step)

    def _sides(self, block: Block) -> list[Block]:
        doses = block.columns[self.column]
        return block.remembered(
            (self, "sides"),
            lambda: [block.with_column(self.column, doses + s) for s in (-self.step, self.step)],
        )


@dataclass(frozen=True, eq=False)
class _Stacked(Fitted):
    """Any fit's predictions at each of several doses."""

    fits: Sequence[Fitted]

    def predict(self, block: Block) -> Floats:
        return np.vstack([fit.predict(block) for fit in self.fits])

    def slope(self, block: Block, derivative: Floats) -> Floats:
        return np.vstack([fit.slope(block, derivative) for fit in self.fits])


@dataclass(frozen=True, eq=False)
class _AtDoses(Fitted):
    """A linear model's predictions had every row got each of several doses.

    Every feature is a function of the dose times one of the covariates. So one design matrix, at
    an `anchor` dose where none of the former is 0, serves all doses once it is rescaled.
    """

    fit: Glm
    column: str
    anchor: float
    scales: Floats  # doses by features

    @staticmethod
    def of(fit: Glm, sample: Sample, doses: Floats, anchor: float) -> _AtDoses:
        name, basis = sample.treatment, fit.basis
        points = np.append(doses, anchor)
        spline = spline_basis(sample, basis.knots.get(name, np.empty(0)))
        bends = spline.design(at_doses(name, points)).dense[2:]
        scales = []
        for _, feature in basis.layout(sample):
            codes = [code for column, code in feature if column == name]
            centre = basis.centres[name] if feature in basis.centred else 0.0
            is_bend = codes and codes[0] < NUMBER
            scale = bends[NUMBER - 1 - codes[0]] if is_bend else (points - centre) ** len(codes)
            scales.append(scale[:-1] / scale[-1])
        return _AtDoses(fit, name, anchor, np.array(scales).T)

    def predict(self, block: Block) -> Floats:
        family, coef = self.fit.response.family, self.fit.coef * self.scales
        return block.remembered(self, lambda: family.predict(self._design(block).times(coef)))

    def slope(self, block: Block, derivative: Floats) -> Floats:
        """As `Fitted.slope`, where each dose's estimate rests on that dose's prediction alone."""
        pulled = self.fit.response.family.pull(self.predict(block)[:, None], derivative)
        pulled = np.broadcast_to(pulled[:, 0], (len(self.scales), len(block)))
        return self._design(block).sums(pulled) * self.scales

    def _design(self, block: Block) -> Design:
        anchored = np.full(len(block), self.anchor)
        return block.remembered(
            (self, "design"),
            lambda: self.fit.basis.design(block.with_column(self.column, anchored)),
        )
