"""The dose-response curve and the average derivative, by g-computation or doubly robustly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, Mask, ones
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import standardised_gaps
from causalgraph.diagnostics.positivity import BINS, Overlap, Support, histogram
from causalgraph.display.tables import BalanceTable
from causalgraph.errors import Caveat, advised
from causalgraph.estimators.adjustment import AdjustedEffect, AdjustedFit
from causalgraph.estimators.dose_support import (
    RULE,
    Doses,
    DoseScore,
    DoseSpline,
    DoseSupport,
    Positivity,
)
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options
from causalgraph.estimators.partially_linear import WEIGHTED, PartiallyLinear
from causalgraph.estimators.scores import Task
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, FirstStage, Parts, stacked
from causalgraph.inference.intervals import Interval
from causalgraph.models import Auto, Linear
from causalgraph.models.basis import Design, Learned, factors_of, whitener
from causalgraph.models.fitted import Family, Fitted, Logistic, Response, Rows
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

_STEEP = 3  # times the other rows' mean slope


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
    is_robust: bool  # whether those weights come from the generalised propensity score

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
        return replace(
            interval, caveats=_steep_end(self, interval.se) if self.doses is None else ()
        )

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
        """Each estimate's support, and the doses expected of rows that got low and high ones."""
        sample, name, mean = self.sample, self.sample.treatment, self.positivity.score.mean
        own = self.weights if self.doses is not None else lambda block: abs(self.weights(block))
        total, squares = sample.sum(lambda b: (own(b).sum(axis=1), (own(b) ** 2).sum(axis=1)))
        shares = self.positivity.unsupported(self.doses)
        index = pd.Index(["one more unit"] if self.doses is None else self.doses, name=name)
        doses, expected, weights = sample.pilot.gather(
            lambda block: np.array([block.t, mean.predict(block)[0], block.w])
        )
        low, span, middle = doses.min(), np.ptp(doses), doses.mean()
        halves = {f"{name} up to {middle:.4g}": doses <= middle, "a higher dose": doses > middle}
        bins = {
            label: histogram(expected[rows], weights[rows] / weights[rows].sum(), low, span)
            for label, rows in halves.items()
        }
        edges = pd.Index(low + span * np.arange(BINS) / BINS, name=f"Expected {name}")
        return Overlap(
            pd.DataFrame({"effective_size": total**2 / squares, "unsupported": shares}, index),
            float(shares.max()),
            pd.DataFrame(bins, edges),
            f"unsupported is a share of all rows. {RULE}",
        )


def _steep_end(fit: DoseFit, se: float) -> tuple[Caveat, ...]:
    """The caveat for an average derivative that hangs on a crowded, steep end of the doses."""
    doses, slopes, weights = fit.sample.pilot.gather(
        lambda block: np.array([block.t, fit.predicted.predict(block)[0], block.w])
    )
    low, high = np.quantile(doses, [0.05, 0.95])

    def is_steep(rows: Mask) -> bool:
        if rows.all() or np.ptp(doses[rows]) >= doses.std() / 4:
            return False
        own, share = np.average(slopes[rows], weights=weights[rows]), weights @ rows / weights.sum()
        return bool(abs(own) > max(_STEEP * abs(slopes[~rows]).mean(), 2 * se / share))

    return tuple(
        Caveat(
            advised(
                f"Much of this effect comes from the rows with the {end} doses, where the curve is "
                "steepest and least known, so it is imprecise.",
                " Compare two doses with treated= and control=, or use the logarithm of the dose.",
            ),
            "interval",
        )
        for end, rows in [("lowest", doses <= low), ("highest", doses >= high)]
        if is_steep(rows)
    )


_MOST_ADDED_VARIANCE = 3  # by a hinge, in multiples of that without it
_STEP = 0.01  # half that of the numerical derivative, in standard deviations of the dose


def fit_doses(
    sample: Sample, task: Task, outcome: AnyModel, model: AnyModel = None, folds: int | None = None
) -> AdjustedFit:
    """Everyone's mean outcome at each of the task's doses, or else the average derivative.

    An empty array of doses asks for a grid of those that have support. With a `model` of the dose
    the estimate is doubly robust, and without one it is g-computation.
    """
    doses = Doses(sample)
    is_adaptive = is_flexible(outcome) and not isinstance(outcome, Frozen)
    if task.doses is None and is_adaptive and doses.is_lumpy:
        method = PartiallyLinear(Auto() if model is None else model, outcome)
        return _partially_linear(method, sample, task, doses)
    gauge = _gauge(outcome, sample) if model is None else model
    score = DoseScore.fit(sample, doses, gauge, folds, task.seed)
    positivity = Positivity(sample, doses, score)
    notes: list[str] = []
    if task.doses is not None and not len(task.doses):
        task, notes = _on_grid(task, positivity)
    elif task.doses is not None and not all(map(doses.holds, task.doses)):  # nothing can be fitted
        raise positivity.support(task.doses).refusal()

    dosed = sample.with_treatment()
    own, spline = _fit_outcome(dosed, doses, task, outcome, score, folds)
    # The curve of a flexible model needs the correction's corners, even without its weights.
    is_corrected = model is not None or (spline is not None and is_flexible(outcome))
    averaged = partial(_averaged, is_robust=model is not None, is_corrected=is_corrected)
    fit = averaged(dosed, task, own, spline, positivity)

    def within(rows: Rows) -> DoseFit:
        subgroup = sample.where(rows)
        judge = Positivity(subgroup, Doses(subgroup), score)
        finer = spline and DoseSpline.of(dosed.where(rows), judge.doses, own)
        return averaged(dosed, task, own, finer, judge, rows=rows)

    return replace(fit, notes=tuple(notes), subgroup=None if model is None else within)


def _partially_linear(
    method: PartiallyLinear, sample: Sample, task: Task, doses: Doses
) -> AdjustedFit:
    fit, count = method.solve(sample, replace(task, target=WEIGHTED)), len(doses.heaps)
    note = advised(
        f"{doses.heaped_share:.0%} of the rows are heaped on {count} value{'s' * (count > 1)} of "
        f"{sample.treatment}, where the data show no derivative, so this is the partially linear "
        "slope.",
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


def _on_grid(task: Task, positivity: Positivity) -> tuple[Task, list[str]]:
    grid = positivity.doses.grid()
    if len(kept := positivity.supported(grid)) < 2:
        if len(grid) and (support := positivity.support(grid)).is_lacking:
            raise support.refusal()
        finding = f"no two values of {positivity.sample.treatment!r} have enough rows near them"
        raise DoseSupport(1, finding, "", positivity.way_out()).refusal()
    cut = len(grid) - len(kept)
    note = f"{cut} doses are left out: too many rows have almost no counterpart near them."
    return replace(task, doses=kept), [note] * bool(cut)


def _fit_outcome(
    sample: Sample, doses: Doses, task: Task, model: AnyModel, score: DoseScore, folds: int | None
) -> tuple[Fitted, DoseSpline | None]:
    """The outcome model, and the spline for a curve's correction.

    A flexible model chooses terms, to which that spline is added. A learner's predictions may be a
    staircase in the dose, so they are never differentiated: they enter `Auto` as further terms.
    """
    family = Logistic() if sample.is_binary else Family()
    response = Response("the outcome", family, lambda block: block.y, lambda block: block.r > 0)
    chooser = model.including(sample.treatment) if isinstance(model, Model) else Auto()
    is_adaptive = chooser.is_flexible and not isinstance(chooser, Frozen)
    rows = sample.pilot if is_adaptive else sample
    (fit,) = fit_models(chooser, rows, [response], "outcome", score=score.mean)
    assert isinstance(fit, Glm)
    needs_spline = is_adaptive or task.doses is not None
    spline = DoseSpline.of(sample, doses, fit) if needs_spline else None
    if spline and is_adaptive:
        basis = spline.added_to(fit.basis)
        if not isinstance(model, Model):
            (learner,) = fit_models(
                model, sample, [response], "outcome", folds=folds, seed=task.seed
            )
            basis = replace(basis, learned=(*basis.learned, _terms(learner, sample, score, family)))
        chooser = Frozen(model, basis, sample.covariates)
        (fit,) = chooser.fit(sample, [fit.response])
    fit.require_spare_rows("Give it fewer terms.")
    if folds and isinstance(model, Model) and not isinstance(model, Frozen):
        response = fit.response
        (crossed,) = cross_fit(sample, lambda rows: chooser.fit(rows, [response]), folds, task.seed)
        fit = replace(crossed, response=response, terms=fit.basis.describe(), refit=fit.refit)
    return fit, None if task.doses is None else spline


def _terms(learner: Fitted, sample: Sample, score: DoseScore, family: Family) -> Learned:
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


@dataclass(frozen=True, eq=False)
class _Counterfactual(Fitted):
    """An outcome model's predictions at each of some doses, or its derivative at a row's own.

    As a first stage it carries both ways in which the coefficients move an estimate: through these
    predictions, averaged with each row's `share`, and through the residuals.
    """

    fit: Fitted
    name: str
    doses: Floats | None
    step: float
    share: ByRow

    def predict(self, block: Block) -> Floats:
        return block.remembered(self, lambda: self._each(block, self.fit.predict))

    def slope(self, block: Block, derivative: Floats) -> Floats:
        averaged = partial(self.fit.slope, derivative=self.share(block)[None, None])
        return self.fit.slope(block, derivative) + self._each(block, averaged)

    def influence(self, slope: Floats) -> Callable[[Block], Floats | float]:
        return self.fit.influence(slope)

    def _each(self, block: Block, of: ByRow) -> Floats:
        if self.doses is not None:
            held = (np.full(len(block), dose) for dose in self.doses)
            return np.vstack([of(block.with_column(self.name, each)) for each in held])
        below, above = (of(block.with_column(self.name, block.t + s * self.step)) for s in (-1, 1))
        return (above - below) / (2 * self.step)


@dataclass(frozen=True, eq=False)
class _Regression:
    """A weighted regression of the outcome's residuals, read off once for each estimate."""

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
        """The regression. With `corners`, each value comes from one that has a hinge at its own.

        A smooth spline would round off a corner at that dose, and no test can rule one out.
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
        return _Regression(design, weight, inverse, products @ inverse, values, weights)


def _averaged(
    sample: Sample,
    task: Task,
    outcome: Fitted,
    spline: DoseSpline | None,
    positivity: Positivity,
    *,
    is_robust: bool,
    is_corrected: bool,
    rows: Rows | None = None,
) -> DoseFit:
    """The estimates for some `rows` of the sample that the models were fitted on, or for all."""
    score, doses = positivity.score, positivity.doses
    size = positivity.sample.sum(lambda block: block.w.sum())

    def share(block: Block) -> Floats:
        return block.w / size if rows is None else block.w / size * rows(block)  # type: ignore[no-any-return]

    def regression(*, is_weighted: bool, is_adjusted: bool = True) -> _Regression:
        def weight(block: Block) -> Floats:
            if not is_weighted:
                return share(block) * block.r
            factor = score.weight(block) if spline else score.precision.predict(block)[0]
            return share(block) * block.r * factor

        def line(block: Block) -> Design:
            dose = score.residual(block) if is_adjusted else block.t - doses.sorted[0]
            return Design(np.array([ones(len(block)), dose]))

        if spline is None or task.doses is None:
            return _Regression.of(sample, outcome, line, weight, np.eye(2)[1:])
        corners = task.doses if spline.is_bent else None
        return _Regression.of(
            sample, outcome, spline.design, weight, spline.at(task.doses), corners
        )

    predicted = _Counterfactual(outcome, sample.treatment, task.doses, _STEP * doses.spread, share)
    means = sample.sum(lambda block: predicted.predict(block) @ share(block))
    correction = regression(is_weighted=is_robust)

    def residual(block: Block) -> Floats:
        """What the correction leaves, restored for the row's leverage (HC2)."""
        design = correction.design(block)
        left: Floats = (block.y - outcome.predict(block) - design.times(correction.coef))[0]
        hat = design.quadratic(correction.inverse) * correction.weight(block)
        return left / np.sqrt(1 - hat.clip(outcome.leverage(block), 0.8))  # type: ignore[no-any-return]

    def parts(block: Block) -> Parts:
        own = is_corrected * correction.weights(block) * residual(block)
        return Parts(own, np.zeros((1, 1)))

    def by_outcome(block: Block, _: Parts) -> Floats:
        return -float(is_corrected) * correction.weights(block)[:, None]

    def by_mean(block: Block, _: Parts) -> Floats:
        return (
            -float(correction.inverse[1, 1])
            * (correction.weight(block) * residual(block))[None, None]
        )

    def by_precision(block: Block, parts: Parts) -> Floats:
        return parts.residual[:, None] / score.precision.predict(block)

    stages = [FirstStage(predicted, by_outcome)]
    # A curve's weights count as known. That can only widen its band, and by little.
    if is_robust and not spline:
        stages += [FirstStage(score.mean, by_mean), FirstStage(score.precision, by_precision)]
    return DoseFit(
        sample=positivity.sample,
        modelled=sample,
        task=task,
        values=means + is_corrected * correction.values,
        parts=parts,
        first_stages=tuple(stages),
        has_hc2=True,
        nuisance={"propensity": [score.mean] * is_robust, "outcome": [outcome]},
        positivity=positivity,
        predicted=predicted,
        through_covariates=lambda block: (predicted.predict(block) - means[:, None]) * share(block),
        weights=correction.weights,
        unadjusted=lambda: regression(is_weighted=False, is_adjusted=False).weights,
        is_robust=is_robust,
    )
