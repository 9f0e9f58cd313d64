"""The dose-response curve and the average derivative, by g-computation or doubly robustly.

The outcome model's prediction at each dose, or its derivative at each row's own, is averaged over
the rows. To make that doubly robust, a weighted regression of the residuals is added. For a curve
it is on a spline in the dose, with stabilised weights (Kennedy and others 2017). For the derivative
it is on the dose's residual, weighted by its precision (Hines, Diaz-Ordaz and Vansteelandt 2021).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, Roles, ones
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import standardised_gaps
from causalgraph.diagnostics.positivity import Overlap, Support
from causalgraph.display.tables import BalanceTable
from causalgraph.errors import Caveat, advised
from causalgraph.estimators.adjustment import AdjustedEffect, AdjustedFit
from causalgraph.estimators.dose_support import Doses, DoseScore, Positivity, dose_spline
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options
from causalgraph.estimators.partially_linear import WEIGHTED, PartiallyLinear
from causalgraph.estimators.scores import Task
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, FirstStage, Parts, stacked
from causalgraph.inference.intervals import Interval
from causalgraph.models import Auto, Linear
from causalgraph.models.basis import Basis, Design, Learned, factors_of, whitener
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.learners import cross_fit, is_learner
from causalgraph.models.model import (
    AnyModel,
    Frozen,
    Model,
    Plain,
    fit_models,
    in_words,
    is_flexible,
)
from causalgraph.parallel import cached_property

_MOST_ADDED_VARIANCE = 3  # by a hinge, in multiples of that without it
_STEP = 0.01  # half that of the numerical derivative, in standard deviations of the dose
_STEEP = 3  # times the other rows' mean slope


def fit_doses(
    sample: Sample, task: Task, outcome: AnyModel, model: AnyModel = None, folds: int | None = None
) -> AdjustedFit:
    """Everyone's mean outcome at each of the task's doses, or else the average derivative.

    An empty array of doses asks for a grid of those that have support. With a `model` of the dose
    the estimate is doubly robust, and without one it is g-computation.
    """
    doses = Doses(sample)
    if task.doses is None and _chooses_terms(outcome) and doses.is_lumpy:
        method = PartiallyLinear(Auto() if model is None else model, outcome)
        return _partially_linear(method, sample, task, doses)
    gauge = _gauge(outcome, sample) if model is None else model
    score = DoseScore.fit(sample, doses, gauge, folds, task.seed)
    positivity = Positivity(sample, doses, score)
    notes: tuple[str, ...] = ()
    if task.doses is not None and not len(task.doses):
        grid, notes = positivity.grid()
        task = replace(task, doses=grid)
    elif task.doses is not None and not doses.hold(task.doses).all():  # nothing can be fitted
        raise positivity.support(task.doses).refusal()

    dosed = sample.with_treatment()
    fitted, spline = _fit_outcome(dosed, doses, task, outcome, score, folds)
    # The curve of a flexible model needs the correction's corners, even without its weights.
    is_robust = model is not None
    is_corrected = is_robust or (spline is not None and is_flexible(outcome))
    averaged = partial(
        _averaged, dosed, task, fitted, is_robust=is_robust, is_corrected=is_corrected
    )

    def within(rows: Rows) -> DoseFit:
        subgroup = sample.where(rows)
        own = Positivity(subgroup, Doses(subgroup), score)
        return averaged(own, spline and dose_spline(dosed.where(rows), own.doses, fitted), rows)

    return replace(
        averaged(positivity, spline), notes=notes, subgroup=within if is_robust else None
    )


def _chooses_terms(model: AnyModel) -> bool:
    return is_flexible(model) and not isinstance(model, Frozen)


def _partially_linear(
    method: PartiallyLinear, sample: Sample, task: Task, doses: Doses
) -> AdjustedFit:
    fit = method.solve(sample, replace(task, target=WEIGHTED))
    values = "1 value" if len(doses.heaps) == 1 else f"{len(doses.heaps)} values"
    note = advised(
        f"{doses.heaped_share:.0%} of the rows are heaped on {values} of {sample.treatment}, where "
        "the data show no derivative, so this is the partially linear slope.",
        " To compare two doses, name them with treated= and control=.",
    )
    return replace(fit, notes=(note, *fit.notes))


def _gauge(outcome: AnyModel, sample: Sample) -> Model:
    """The model of the dose that g-computation judges positivity by, on any terms it was given."""
    if not isinstance(outcome, Plain):
        return Auto()
    if outcome.terms is None:
        return Linear()
    name = sample.treatment
    return Linear([t for t in outcome.terms if name not in factors_of(t, [name])])


def _fit_outcome(
    sample: Sample, doses: Doses, task: Task, model: AnyModel, score: DoseScore, folds: int | None
) -> tuple[Fitted, Basis | None]:
    """The outcome model, and the spline for a curve's correction.

    A flexible model chooses terms, to which that spline is added. A learner's predictions may be a
    staircase in the dose, so they are never differentiated: they enter `Auto` as further terms.
    """
    family = Logistic() if sample.is_binary else Family()
    response = Response("the outcome", family, lambda block: block.y, lambda block: block.r > 0)
    chooser = model.including(sample.treatment) if isinstance(model, Model) else Auto()
    is_adaptive = _chooses_terms(chooser)
    rows = sample.pilot if is_adaptive else sample
    (fit,) = fit_models(chooser, rows, [response], "outcome", score=score.mean)
    assert isinstance(fit, Glm)
    spline = dose_spline(sample, doses, fit) if is_adaptive or task.doses is not None else None
    if spline and is_adaptive:
        knots = {name: each for name, each in fit.basis.knots.items() if name != sample.treatment}
        learned = [*fit.basis.learned, *spline.learned]
        if not isinstance(model, Model):
            (learner,) = fit_models(
                model, sample, [response], "outcome", folds=folds, seed=task.seed
            )
            learned.append(_level_and_slope(learner, sample, score, family))
        basis = replace(fit.basis, knots={**knots, **spline.knots}, learned=tuple(learned))
        chooser = Frozen(model, basis, sample.covariates)
        (fit,) = chooser.fit(sample, [fit.response])
    fit.require_spare_rows("Give it fewer terms.")
    if folds and isinstance(model, Model) and not isinstance(model, Frozen):
        response = fit.response
        (crossed,) = cross_fit(sample, lambda rows: chooser.fit(rows, [response]), folds, task.seed)
        fit = replace(crossed, response=response, terms=fit.basis.describe(), refit=fit.refit)
    return fit, None if task.doses is None else spline


def _level_and_slope(learner: Fitted, sample: Sample, score: DoseScore, family: Family) -> Learned:
    """A learner's level and slope across the doses that are usual for each row's covariates."""
    name, rows = sample.treatment, sample.whole("A scikit-learn model")
    expected, spread = score.mean.predict(rows)[0], score.precision.predict(rows)[0] ** -0.5
    low, high = (
        family.link(learner.predict(rows.with_column(name, expected + side * spread)))[0]
        for side in (-1, 1)
    )
    by_row = np.zeros((3, rows.row.max() + 1))
    by_row[:, rows.row] = expected, (high + low) / 2, (high - low) / (2 * spread)

    def values(block: Block) -> Floats:
        expected, level, slope = by_row[:, block.row]
        return np.array([expected, level, slope * (block.columns[name] - expected)])

    return Learned((f"learned E({name})", "learned level", f"learned slope*{name}"), values)


def _averaged(
    sample: Sample,
    task: Task,
    outcome: Fitted,
    positivity: Positivity,
    spline: Basis | None,
    rows: Rows | None = None,
    *,
    is_robust: bool,
    is_corrected: bool,
) -> DoseFit:
    """The estimates for some `rows` of the sample that the models were fitted on, or for all."""
    score, name, at = positivity.score, sample.treatment, task.doses
    step, lowest = _STEP * positivity.doses.spread, positivity.doses.sorted[0]

    def member(block: Block) -> Floats:
        return block.w if rows is None else block.w * rows(block)

    def plain_weight(block: Block) -> Floats:
        return member(block) * block.r

    def robust_weight(block: Block) -> Floats:
        factor = score.weight(block) if spline else score.precision.predict(block)[0]
        return plain_weight(block) * factor

    def regression(weight: ByRow, dose: ByRow) -> _Regression:
        """On the spline, for the means at the doses; or else on a line in `dose`, for its slope."""
        if spline and at is not None:
            readout = spline.design(Block.of({name: at}, len(at), Roles(name))).dense.T
            corners = at if (name, name) in spline.terms else None
            return _Regression.of(sample, outcome, spline.design, weight, readout, corners)

        def line(block: Block) -> Design:
            return Design(np.array([ones(len(block)), dose(block)]))

        return _Regression.of(sample, outcome, line, weight, np.eye(2)[1:])

    def counterfactual(block: Block, of: ByRow) -> Floats:
        """A function of the block at each dose, or its derivative at each row's own."""
        if at is not None:
            return np.vstack([of(block.with_column(name, np.full(len(block), d))) for d in at])
        below, above = (of(block.with_column(name, block.t + side * step)) for side in (-1, 1))
        return (above - below) / (2 * step)

    def predicted(block: Block) -> Floats:
        return block.remembered(counterfactual, lambda: counterfactual(block, outcome.predict))

    def sums(block: Block) -> tuple[float, Floats, Floats]:
        """The weight, and the sums of the predictions and of their gradients by the model."""
        weight = member(block)

        def with_gradient(held: Block) -> Floats:
            return np.hstack([outcome.predict(held), outcome.slope(held, weight[None, None])])

        values, gradient = np.hsplit(counterfactual(block, with_gradient), [len(block)])
        return weight.sum(), block.remembered(counterfactual, lambda: values) @ weight, gradient

    correction = regression(robust_weight if is_robust else plain_weight, score.residual)
    size, totals, gradient = sample.sum(sums)
    means = totals / size

    def parts(block: Block) -> Parts:
        own = correction.influence(block) if is_corrected else np.zeros((len(means), len(block)))
        return Parts(own, np.zeros((1, 1)))

    def by_mean(block: Block, _: Parts) -> Floats:
        pull = correction.weight(block) * correction.residual(block)
        return -float(correction.inverse[1, 1]) * pull[None, None]

    def by_precision(block: Block, parts: Parts) -> Floats:
        return parts.residual[:, None] / score.precision.predict(block)

    # The outcome model moves an estimate through its predictions, and through their residuals.
    stages = [FirstStage(outcome, gradient / size)]
    if is_corrected:
        stages += [FirstStage(outcome, lambda block, _: -correction.weights(block)[:, None])]
    if is_robust and not spline:  # a curve's weights count as known, which widens its band a little
        stages += [FirstStage(score.mean, by_mean), FirstStage(score.precision, by_precision)]
    return DoseFit(
        sample=positivity.sample,
        modelled=sample,
        task=task,
        values=means + correction.values if is_corrected else means,
        parts=parts,
        first_stages=tuple(stages),
        has_hc2=True,
        nuisance={"propensity": [score.mean] if is_robust else [], "outcome": [outcome]},
        positivity=positivity,
        predicted=Given(predicted),
        through_covariates=lambda b: (predicted(b) - means[:, None]) * (member(b) / size),
        weights=correction.weights,
        unadjusted=lambda: regression(plain_weight, lambda block: block.t - lowest).weights,
    )


@dataclass(frozen=True, eq=False)
class _Regression:
    """A weighted regression of an outcome model's residuals, evaluated once for each estimate."""

    outcome: Fitted
    design: Callable[[Block], Design]
    weight: ByRow
    inverse: Floats  # of the Gram matrix
    coef: Floats
    values: Floats
    weights: ByRow  # of each row's residual in each of the values

    @staticmethod
    def of(
        sample: Sample,
        outcome: Fitted,
        design: Callable[[Block], Design],
        weight: ByRow,
        readout: Floats,
        corners: Floats | None = None,
    ) -> _Regression:
        """The regression, whose values are the rows of `readout` times its coefficients.

        With `corners`, each value comes from a regression with a hinge at its own dose. A smooth
        spline would round off a corner there, and no test can rule one out.
        """

        def hinges(block: Block) -> Floats:
            if corners is None:
                return np.zeros((1, len(block)))
            return np.maximum(block.t - corners[:, None], 0)

        def sums(block: Block) -> tuple[Floats, ...]:
            x, w, hinge = design(block), weight(block), hinges(block)
            left = w * (block.y - outcome.predict(block))
            return x.gram(w), x.sums(left), x.sums(w * hinge), hinge**2 @ w, hinge @ left[0]

        gram, products, crossed, squares, hinge_products = sample.sum(sums)
        inverse = (axes := whitener(gram)) @ axes.T
        # By Frisch and Waugh, a hinge acts through what the other features leave of it. Where
        # that is next to nothing, as between the values of a count, its variance is capped.
        smoothed = crossed @ inverse
        missed, plain = -np.vecdot(smoothed, readout), readout @ inverse
        least = missed**2 / (_MOST_ADDED_VARIANCE * np.vecdot(plain, readout)) + 1e-9 * squares
        factor = missed / np.maximum(squares - np.vecdot(smoothed, crossed), least + 1e-300)
        mix = plain - factor[:, None] * smoothed

        def weights(block: Block) -> Floats:
            return (design(block).times(mix) + factor[:, None] * hinges(block)) * weight(block)  # type: ignore[no-any-return]

        values = mix @ products[0] + factor * hinge_products
        return _Regression(outcome, design, weight, inverse, products @ inverse, values, weights)

    def residual(self, block: Block) -> Floats:
        """What the regression leaves, restored for the row's leverage (HC2)."""
        design = self.design(block)
        left: Floats = (block.y - self.outcome.predict(block) - design.times(self.coef))[0]
        hat = design.quadratic(self.inverse) * self.weight(block)
        return left / np.sqrt(1 - hat.clip(self.outcome.leverage(block), 0.8))  # type: ignore[no-any-return]

    def influence(self, block: Block) -> Floats:
        """Each row's influence on each of the values."""
        return self.weights(block) * self.residual(block)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DoseEffect(AdjustedEffect):
    """The effect of a treatment that is an amount, on everyone."""

    fit: DoseFit

    @property
    def plot_kinds(self) -> Mapping[str, str]:  # type: ignore[override]
        """What `plot` can draw."""
        balance = {"balance": "Each covariate's link to the dose, before and after adjustment."}
        overlap = {"overlap": "The doses expected of rows that got low and high ones."}
        return {**Effect.plot_kinds, **(balance if self.fit.is_robust else {}), **overlap}

    def describe(self) -> str:
        """A methods paragraph, in place of the method's own, which speaks of two groups."""
        return self.fit.describe()

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """The same comparison with each term in the outcome's place, before and after weighting."""
        if self.fit.doses is None:
            combine = [self.fit.positivity.doses.spread]
            meaning = f"rise with one standard deviation more of {self.sample.treatment}"
        else:
            combine, meaning = [-1, 1], "mean at the treated dose less that at the control dose"
        gaps = self.fit.gaps(terms)
        return BalanceTable(
            pd.DataFrame({column: each.T @ combine for column, each in gaps.items()}),
            f"An SMD is the term's {meaning}, over its standard deviation in all rows.",
        )

    def overlap(self) -> Overlap:
        """The effective sample size, and the share of unsupported rows."""
        return self.fit.overlap()


@dataclass(frozen=True, eq=False, kw_only=True)
class DoseFit(AdjustedFit):
    """The mean outcomes at the task's doses; without doses, the average derivative."""

    result: Any = DoseEffect

    modelled: Sample  # the rows that the models were fitted on: more than those of a subgroup
    positivity: Positivity
    predicted: Fitted  # each row's outcome at those doses, or its derivative
    through_covariates: ByRow  # its influence through those: no first stage needs this slow part
    weights: ByRow  # of each row's residual in each estimate's correction
    unadjusted: Callable[[], ByRow]  # works out the same for a regression on the dose alone

    @property
    def is_robust(self) -> bool:
        """Whether the `weights` come from the generalised propensity score."""
        return bool(self.nuisance["propensity"])

    @property
    def doses(self) -> Floats | None:
        """The doses of the values; None for the average derivative."""
        return self.task.doses

    @cached_property
    def estimates(self) -> Estimates:
        rest, own = stacked(self.modelled, self.parts, self.first_stages), self.through_covariates
        own_group = np.eye(len(self.values), dtype=bool)
        return Estimates(
            self.values, self.modelled, lambda b: rest(b) + own(b), self.weights, own_group
        )

    def covariance(self, gradient: Floats) -> Covariance:
        # Two doses share rows, so their contrast rests on the difference of their weights.
        mix = np.vstack([gradient, np.eye(len(gradient))[gradient != 0]])
        found = replace(
            self.estimates.led_by(0.0, gradient),
            weights=lambda block: mix @ self.weights(block),
            groups=np.eye(len(mix), dtype=bool),
        )
        return self.covariance_of(found)

    def support(self) -> Sequence[Support]:
        return [self.positivity.support(self.doses)]

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if self.doses is not None:
            return interval
        return replace(interval, caveats=tuple(_steep_ends(self, interval.se)))

    def gaps(self, terms: list[str] | None) -> dict[str, pd.DataFrame]:
        """How far each value's rows are from everyone, before and after weighting."""
        after = self.weights if self.is_robust else None
        return standardised_gaps(self.sample, self.unadjusted(), after, terms)

    def describe(self) -> str:
        """What the method does with a dose, for a methods paragraph."""
        method, doses = self.method, self.doses
        averaged = (
            "derivative at each row's own dose" if doses is None else "prediction at each dose"
        )
        text = (
            "The outcome was modelled on the dose and the covariates by "
            f"{in_words(method.models()[-1])}, and the model's {averaged} was averaged over all "
            "rows."
        )
        if is_learner(method.models()[-1]):
            text += " The learner's predictions entered as terms of a model smooth in the dose."
        if (model := method.score_model()) is not None:
            on = "the dose's residuals" if doses is None else "a spline in the dose"
            text += (
                f" To make that doubly robust, it was corrected by a weighted regression of its "
                f"residuals on {on}, with the dose modelled by {in_words(model)}."
            )
        return f"{text} The standard error comes from the stacked estimating equations."

    def overlap(self) -> Overlap:
        """Each value's effective sample size and share of unsupported rows."""
        return self.positivity.overlap(self.doses, self.weights)


def _steep_ends(fit: DoseFit, se: float) -> Iterator[Caveat]:
    """A caveat for each crowded, steep end of the doses that an average derivative hangs on."""
    pilot = fit.sample.pilot
    doses, weights = pilot.gather(lambda block: np.array([block.t, block.w]))
    low, high = np.quantile(doses, [0.05, 0.95])
    for end, rows in {"lowest": doses <= low, "highest": doses >= high}.items():
        if rows.all() or np.ptp(doses[rows]) >= doses.std() / 4:
            continue
        slopes, share = pilot.gather(fit.predicted.predict)[0], weights @ rows / weights.sum()
        own = np.average(slopes[rows], weights=weights[rows])
        if abs(own) > max(_STEEP * abs(slopes[~rows]).mean(), 2 * se / share):
            text = advised(
                f"Much of this effect comes from the rows with the {end} doses, where the curve is "
                "steepest and least known, so it is imprecise.",
                " Compare two doses with treated= and control=, or use the logarithm of the dose.",
            )
            yield Caveat(text, "interval")
