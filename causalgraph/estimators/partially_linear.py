"""The partially linear model: the slope of the outcome's residual on the treatment's.

The estimator is Robinson's (1988). With linear models it is least squares with fixed effects. Where
the effect varies, rows count by the variance that the covariates leave in their treatment.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, ClassVar, Self

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import Target
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import Caveat, DataError, MethodError, advised, listing
from causalgraph.estimators.adjustment import (
    AdjustedEffect,
    AdjustedFit,
    AdjustingMethod,
    weigh_observed,
)
from causalgraph.estimators.method import Options, Request
from causalgraph.estimators.partialling import (
    OUTCOME,
    TREATMENT,
    Decided,
    Nuisance,
    Residuals,
    Slope,
    choose_controls,
    decided_by_a_logit,
    modelled,
    numbered_units,
    partial_out,
)
from causalgraph.estimators.scores import Task
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.estimates import Estimates, FirstStage, Parts
from causalgraph.inference.intervals import Interval, wald
from causalgraph.models import Auto, Logit
from causalgraph.models.model import AnyModel, in_words, is_flexible, require_model

WEIGHTED = Target("weighted", ())
_ROUNDING = 1e-10  # a share of a sum of squares
_ONE_ROW = 1.5  # effective rows, once the controls have had their share


@dataclass(frozen=True)
class PartiallyLinear(AdjustingMethod):
    """The regression of the outcome's residual on the treatment's, for two levels or a dose.

    `treatment` and `outcome` are the models of each given the covariates. With `Linear()` for both
    it is least squares. A category of any number of levels is absorbed as fixed effects. Rows count
    by how much their treatment could vary, so positivity is needed only for some of them.

    >>> unit, year = np.divmod(np.arange(300), 3)
    >>> price = np.random.default_rng(0).normal(unit / 50)
    >>> data = pd.DataFrame({"unit": unit, "price": price, "sold": unit - 2 * price})
    >>> estimand = cg.identify(cg.Graph("unit -> {price sold}; price -> sold"), "price", "sold")
    >>> effect = cg.estimate(estimand, data, cg.PartiallyLinear(), categorical=["unit"])
    >>> round(effect.value, 6), effect.target
    (-2.0, 'weighted')
    """

    strategies: ClassVar[tuple[str, ...]] = ("backdoor",)
    targets: ClassVar[tuple[str, ...]] = ("weighted",)
    absorbs: ClassVar[bool] = True
    takes_doses: ClassVar[bool] = True
    checks: ClassVar[tuple[str, ...]] = (
        *("implications", "alternative_adjustment"),
        *("placebo_treatment", "random_common_cause", "subset"),
    )

    treatment: AnyModel = Auto()  # noqa: RUF009
    outcome: AnyModel = Auto()  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        require_model(self.treatment, "treatment")

    def describe(self) -> str:
        return (
            f"The model was partially linear. The treatment was modelled by "
            f"{in_words(self.treatment)}, and the outcome by {in_words(self.outcome)}. The effect "
            "is the slope between their residuals from the terms of both models and any fixed "
            "effects, with a sandwich standard error."
        )

    def models(self) -> list[AnyModel]:
        return [self.treatment, self.outcome]

    def fit(self, sample: Sample, request: Request) -> PartiallyLinearFit:
        request.refuse("scale", why="it estimates a difference, and not the two means behind it")
        options = request.options
        doses = None if sample.arms else options.doses(sample.treatment)
        return self.solve(sample, Task(WEIGHTED, options.seed, doses=doses)).described(options)

    def solve(self, sample: Sample, task: Task) -> PartiallyLinearFit:
        """The slope, or the change that it implies between the task's two doses."""
        given = sample
        restrictions: tuple[str, ...] = ()
        if len(sample.arms) > 2:
            sample = replace(sample.where(lambda block: block.t < 2), arms=sample.arms[:2])
            restrictions = (f"with {sample.treatment} = {sample.arms[1]} or {sample.arms[0]}",)
        missingness: tuple[FirstStage, ...] = ()
        if sample.has_gaps:
            weighed, stage = weigh_observed(modelled(sample), None, task.seed)
            sample, missingness = replace(weighed, covariates=sample.covariates), (stage,)

        left = self._residuals(sample, task.seed)
        left.require_spare_rows(1)
        if left.products[0, 0] <= _ROUNDING * left.squares[0]:
            raise _decided(sample, left).refusal()
        slope, step = Slope(left), 1.0 if task.doses is None else np.diff(task.doses)[0]
        return PartiallyLinearFit(
            sample=sample,
            given=given,
            method=self,
            task=task,
            values=np.array([slope.value * step]),
            parts=lambda block: Parts(step * slope.influence(block), np.zeros((1, 1))),
            first_stages=missingness,
            nuisance=slope.models() | {"missingness": [stage.model for stage in missingness]},
            restrictions=restrictions,
            notes=left.notes(),
            slope=slope,
        )

    def _residuals(self, sample: Sample, seed: int) -> Residuals:
        t_centre = 0.0 if sample.arms else sample.centres[sample.treatment]
        y_centre = 0.0 if sample.is_binary else sample.centres[sample.outcome]

        def t(block: Block) -> Floats:
            return block.t - t_centre

        def y(block: Block) -> Floats:
            return block.y - y_centre

        nuisances = [
            Nuisance(self.treatment, {TREATMENT: t}, bool(sample.arms)),
            Nuisance(self.outcome, {OUTCOME: y}, sample.is_binary),
        ]
        for model, (name,), is_binary in nuisances:
            if isinstance(model, Logit) and not is_binary:
                raise MethodError(
                    f"Logit cannot be the model of {name}, which is not coded 0 and 1. Use Linear "
                    "or Auto."
                )
        controls = choose_controls(sample, nuisances, seed)
        return partial_out(sample, controls, lambda block: np.array([t(block), y(block)]), 2)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PartiallyLinearEffect(AdjustedEffect):
    """A slope between residuals: one effect, with no adjusted means behind it."""

    has_arms: ClassVar[bool] = True

    fit: PartiallyLinearFit


@dataclass(frozen=True, eq=False, kw_only=True)
class PartiallyLinearFit(AdjustedFit):
    """The slope, times the gap between two doses if they were named."""

    result: Any = PartiallyLinearEffect
    slope: Slope

    @property
    def residuals(self) -> Residuals:
        """The treatment and the outcome, net of the covariates."""
        return self.slope.residuals

    def whom(self) -> str:
        rows = " ".join([f"the {self.n:,} rows", *self.restrictions])
        return f"{rows}, each counted by how much its {self.sample.treatment} could vary"

    def described(self, options: Options) -> Self:
        caveats = self.caveats + _staggered_timing(self.sample)
        if self.method.is_textbook:
            caveats += numbered_units(self.sample, options)
        return replace(super().described(options), caveats=caveats)

    def group_weights(self) -> ByRow:
        return self.slope.leverage

    def support(self) -> Sequence[Support]:
        decided = self.slope.decided if is_flexible(*self.method.models()) else 0.0
        if self.sample.arms:
            decided = max(decided, decided_by_a_logit(self.sample))
        return [_decided(self.sample, self.residuals, decided)]

    def covariance(self, gradient: Floats) -> Covariance:
        found = self.covariance_of(self.estimates)
        factor = self.residuals.small_sample_factor(1, self.sample)
        if not found.clusters and found.effective_rows[0] < _ONE_ROW * factor:
            raise DataError(
                f"All the variation in {self.sample.treatment!r} comes from one row or one change, "
                "so no error can be measured. Add rows in which it varies."
            )
        return found

    def covariance_of(self, estimates: Estimates) -> Covariance:
        return self.slope.covariance(estimates, corrected=not self.method.is_textbook)

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        left = self.residuals
        if left.products[1, 1] <= 1e-14 * left.squares[1]:  # the covariates decide the outcome
            return wald(0.0, 0.0, options.level)
        if self.method.is_textbook:
            return self.slope.for_few_units(interval, self.estimates, options.level)
        return interval


def _decided(sample: Sample, left: Residuals, share: float = 1.0) -> Support:
    name = sample.treatment
    way_out = f"Use data in which {name} differs between rows that are otherwise alike"
    if left.controls.absorbed and left.within[0, 0] <= _ROUNDING * left.squares[0]:
        way_out += f": it is fixed by {listing(left.controls.absorbed)}"
    elif sample.arms:
        way_out += ", or, if a threshold decides it, a Discontinuity design"
    elif share < 1:
        way_out += ", or, if straight lines are known to be right, Linear() for both models"
    return Decided.of(share, sample, [name], f"{way_out}.")


def _staggered_timing(sample: Sample) -> tuple[Caveat, ...]:
    """A caveat if the units of one category start at differing levels of another, and stay on."""
    names = [name for name in sample.covariates if len(sample.levels.get(name, ())) > 2]
    if not sample.arms or len(names) < 2:
        return ()
    block = sample.pilot.whole("The check of timing")
    on, off = block.take(block.t == 1), block.take(block.t == 0)
    for unit, period in permutations(names, 2):
        first_on = np.full(len(sample.levels[unit]), np.inf)
        last_off = -first_on
        np.minimum.at(first_on, on.columns[unit], on.columns[period].astype(float))
        np.maximum.at(last_off, off.columns[unit], off.columns[period].astype(float))
        switches = np.isfinite(first_on) & np.isfinite(last_off)
        first_on, last_off = first_on[switches], last_off[switches]
        if switches.any() and (last_off < first_on).all() and first_on.min() <= last_off.max():
            panel = ", ".join(map(repr, [unit, period, sample.treatment, sample.outcome]))
            text = advised(
                f"Each {unit} that starts {sample.treatment} stays on it, and they start in "
                f"different levels of {period}. Fixed effects then compare late starters with "
                "those already treated, which misleads if the effect changes over time.",
                f" DiffInDiff does not: estimate cg.Panel({panel}).",
            )
            return (Caveat(text, "bias"),)
    return ()
