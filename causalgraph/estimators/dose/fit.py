"""Mean outcomes at some doses, or the mean slope: a prediction, corrected by its residuals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.errors import DataError
from causalgraph.estimators.dose import support
from causalgraph.estimators.dose.assignment import Assignment, fit_assignment, fit_mean
from causalgraph.estimators.dose.correction import for_curve, for_slope, inverse_of
from causalgraph.estimators.dose.effect import DoseFit
from causalgraph.estimators.dose.surface import fit_surface
from causalgraph.estimators.scores import Task
from causalgraph.inference.stacking import FirstStage, Parts
from causalgraph.models import Auto, Linear, Spline
from causalgraph.models.fitted import Fitted
from causalgraph.models.fitting import AnyModel
from causalgraph.models.model import Model
from causalgraph.models.plain import Plain

_LEAST_ROWS = 10


def fit_doses(
    sample: Sample, task: Task, outcome: AnyModel, model: AnyModel = None, folds: int | None = None
) -> DoseFit:
    """The mean outcome had everyone got each of the task's doses; with none, the mean slope.

    With a `model` of the dose it is doubly robust, and without one it is g-computation.
    """
    if task.doses is not None:
        support.Observed(sample).require(task.doses)
    assignment = assign(sample, outcome, model, folds, task.seed)
    return _fit(sample, task, outcome, assignment, folds, is_robust=model is not None)


def assign(
    sample: Sample, outcome: AnyModel, model: AnyModel, folds: int | None, seed: int
) -> Assignment:
    """Fit the dose's distribution. G-computation needs it for positivity, on its own terms."""
    if (recorded := sample.sum(lambda block: np.count_nonzero(block.r))) < _LEAST_ROWS:
        raise DataError(
            f"Only {recorded} rows are usable, and a dose such as {sample.treatment!r} needs "
            f"{_LEAST_ROWS}. Add rows; or, if its numbers are codes, list it in categorical=."
        )
    model = Spline() if model == Auto() else model
    mean = fit_mean(sample, _gauge(outcome, sample) if model is None else model, folds, seed)
    support.require_variation(sample, mean)
    return fit_assignment(sample, mean)


def _gauge(outcome: AnyModel, sample: Sample) -> Model:
    if not isinstance(outcome, Plain):
        return Spline()
    if outcome.terms is None:
        return Linear()
    name = sample.treatment
    return Linear([t for t in outcome.terms if name not in [t, *map(str.strip, t.split("*"))]])


def _fit(
    sample: Sample,
    task: Task,
    model: AnyModel,
    assignment: Assignment,
    folds: int | None,
    *,
    is_robust: bool,
) -> DoseFit:
    covariates, doses, sample = sample.covariates, task.doses, sample.with_treatment()
    own, view = fit_surface(sample, model, doses, folds, task.seed)
    correction, plain = (
        for_slope(sample, assignment)
        if doses is None
        else for_curve(sample, assignment, own, doses)
    )

    def sums(block: Block) -> tuple[float, Floats, Floats, Floats]:
        left = block.y - own.predict(block)
        return block.w.sum(), view.predict(block) @ block.w, *correction.sums(block, left)

    size, predicted, gram, products = sample.sum(sums)
    predicted, inverse = predicted / size, inverse_of(gram)
    coef, loads = products @ inverse, correction.loads(inverse)
    shift = correction.readout @ coef[0]
    # A learner has no estimating equation, and its smoothing biases the average. Under Regression
    # the correction then gives the standard error, and is applied.
    is_corrected = is_robust or not isinstance(model, Model)

    def left(block: Block) -> Floats:
        design = correction.design(block)
        leverage = design.quadratic(inverse) * correction.weight(block)
        residual = (block.y - own.predict(block) - design.times(coef))[0]
        return residual / np.sqrt(1 - own.leverage(block)) / (1 - np.minimum(leverage, 0.8))  # type: ignore[no-any-return]

    def parts(block: Block) -> Parts:
        covariate = (view.predict(block) - predicted[:, None]) * (block.w / size)
        return Parts(loads(block) * left(block) if is_corrected else 0 * covariate, covariate)

    def by_outcome(block: Block, _: Parts) -> Floats:
        return -is_corrected * loads(block)[:, None]

    def by_mean(block: Block, _: Parts) -> Floats:
        return -float(inverse[1, 1]) * (correction.weight(block) * left(block))[None, None]

    def by_precision(block: Block, parts: Parts) -> Floats:
        return parts.residual[:, None] / assignment.precision.predict(block)

    estimated = [FirstStage(_Averaged(own, view, size), by_outcome)]
    # A curve's weights count as known. That can only widen its band, and by little.
    if is_corrected and doses is None:
        estimated += [FirstStage(assignment.mean, by_mean)]
        estimated += [FirstStage(assignment.precision, by_precision)]
    return DoseFit(
        sample=replace(sample, covariates=covariates),
        task=task,
        values=predicted + is_corrected * shift,
        has_hc2=True,
        nuisance={"propensity": [assignment.mean] * is_robust, "outcome": [own]},
        parts=parts,
        first_stages=tuple(estimated),
        assignment=assignment,
        predicted=view,
        loads=loads,
        is_weighted=is_robust,
        plain=plain,
    )


@dataclass(frozen=True, eq=False)
class _Averaged(Fitted):
    """The outcome model, whose coefficients also reach the estimates through `view`'s average."""

    own: Fitted
    view: Fitted
    size: float

    def slope(self, block: Block, derivative: Floats) -> Floats:
        averaged = self.view.slope(block, (block.w / self.size)[None, None])
        return self.own.slope(block, derivative) + averaged

    def influence(self, slope: Floats) -> Callable[[Block], Floats | float]:
        return self.own.influence(slope)
