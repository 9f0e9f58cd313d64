"""The front-door method, from a request to its effect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.designs.compliers import dose_step, refuse_weighted_gaps
from causalgraph.designs.frontdoor.formula import Plan
from causalgraph.designs.frontdoor.support import choose_plan, require_own_variation, supports
from causalgraph.diagnostics.chances import TARGETS, in_arm
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import DataError, OverlapError, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.iterated import Levels, TracedFit, renumbered, solved
from causalgraph.estimators.method import Method, Request, whose_rows
from causalgraph.estimators.scores import Task
from causalgraph.inference.covariance import Covariance, sandwich

_NUDGE = 1e-3  # of a dose's standard deviation, to either side, for a slope
_FEWEST_ROWS = 10  # in an arm, for a model


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FrontdoorEffect(Effect):
    """An effect traced through mediators."""

    has_arms: ClassVar[bool] = True
    mean_places: ClassVar[tuple[int, int] | None] = (0, 1)

    @property
    def means(self) -> Mapping[Any, float]:
        """The target's mean outcome under each level; empty for a dose."""
        return dict(zip(self.fit.sample.arms, self.fit.values.tolist(), strict=False))

    def details(self) -> dict[str, Any]:
        return {"means": self.means}


@dataclass(frozen=True, eq=False, kw_only=True)
class FrontdoorFit(TracedFit):
    """The two mean outcomes; for a dose, their difference alone."""

    result: Any = FrontdoorEffect

    plan: Plan
    task: Task

    def covariance(self, gradient: Floats) -> Covariance:
        is_textbook = self.plan.is_exact and not self.sample.is_clustered
        return sandwich(self.estimates.led_by(0.0, gradient), corrected=not is_textbook)

    def support(self) -> Sequence[Support]:
        return supports(self.plan, self.task)


@dataclass(frozen=True)
class Frontdoor(Method):
    """The front-door formula: the default for a front-door estimand.

    It uses exact cells where the mediators and covariates have few values, and `Auto`
    regressions otherwise. The mediators' effect may differ with the treatment.

    >>> cells = pd.DataFrame({"t": [0, 0, 1, 1], "m": [0, 1, 0, 1], "y": [0, 4, 1, 5]})
    >>> data = cells.loc[cells.index.repeat([30, 10, 10, 30])]
    >>> estimand = cg.identify(cg.Graph("t -> m -> y; t <-> y"), "t", "y")
    >>> round(cg.estimate(estimand, data).value, 6)
    2.0
    """

    strategies: ClassVar[tuple[str, ...]] = ("frontdoor",)
    checks: ClassVar[tuple[str, ...]] = ("implications",)

    def describe(self) -> str:
        return (
            "The front-door formula, from exact cells where the mediators and covariates have few "
            "values and from spline regressions otherwise, with a delta-method standard error."
        )

    def fit(self, sample: Sample, request: Request) -> FrontdoorFit:
        refuse_weighted_gaps(request)
        estimand, options = request.estimand, request.options
        task = Task(TARGETS[options.target], options.seed)
        sample = renumbered(sample, "Frontdoor")
        plan = choose_plan(sample, estimand.mediators, estimand.adjustment)
        _require_rows(plan)
        if not plan.is_exact:
            require_own_variation(plan)
        block = sample.whole("Frontdoor")
        if sample.arms:
            means, weights = (
                plan.means((0, 1), task.target.weight(block)),
                in_arm(block, 2) * block.w,
            )
            comparison = sample.comparison()
        else:
            doses, factor, comparison = _doses(request, block.t)
            low, high = plan.means(doses, block.w)
            means, weights = [(high - low) * factor], block.w[None]
        values, influence = solved(means, sample.n)
        fitted = "the means of exact cells" if plan.is_exact else "spline regressions"
        return FrontdoorFit(
            sample=sample,
            values=values,
            influence=influence,
            weights=weights,
            comparison=comparison,
            population=task.target.in_words(sample) + whose_rows(sample, options),
            notes=(f"Traced through {listing(estimand.mediators)}, by {fitted}.",),
            plan=plan,
            task=task,
        )


def _doses(request: Request, doses: Floats) -> tuple[Sequence[Levels], float, str]:
    """The doses to compare, the factor from their difference to the effect, and its name."""
    request.refuse("scale", "target", why="a dose has no two groups of rows to compare")
    name, options = request.estimand.treatment, request.options
    _, comparison = dose_step(name, options)
    if options.treated is None:
        nudge = _NUDGE * float(doses.std())
        return (doses - nudge, doses + nudge), 0.5 / nudge, comparison
    low, high = float(options.control), float(options.treated)
    if min(low, high) < doses.min() or max(low, high) > doses.max():
        raise OverlapError(
            f"{name} runs from {doses.min():g} to {doses.max():g}, so the data say nothing of "
            f"{comparison}. Compare doses within that range."
        )
    return (low, high), 1.0, comparison


def _require_rows(plan: Plan) -> None:
    sample, columns = plan.sample, len(plan.mediators) + len(plan.covariates)
    needed = 4 if plan.is_exact else _FEWEST_ROWS + 2 * columns
    if (rows := sample.counts.min()) < needed:
        where = (
            f" have {sample.treatment} = {sample.arms[sample.counts.argmin()]}"
            if sample.arms
            else " are there"
        )
        raise DataError(
            f"Only {rows} usable rows{where}, and the front door's regressions take {needed} to "
            "measure an error. Add rows."
        )
