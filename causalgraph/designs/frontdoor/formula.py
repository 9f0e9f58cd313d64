"""The front-door formula as two rounds of regression, with each row's influence on it.

The mean outcome under treatment x is the average over rows, each with its own treatment t and
covariates c, of  E[ E[y | m, t, c] | x, c ].  The inner mean is a regression of the outcome. The
outer one regresses its predictions on the covariates, so no density of the mediators is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.models.families import Family, Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.glm import Glm
from causalgraph.models.model import Model
from causalgraph.models.plain import Linear


@dataclass(frozen=True, eq=False)
class Plan:
    """The rows, and what the outcome is regressed on."""

    sample: Sample
    model: Model
    mediators: tuple[str, ...]
    covariates: tuple[str, ...]
    is_exact: bool = False  # the regressions are the means of cells


@dataclass(frozen=True, eq=False)
class View:
    """A regression's predictions at one treatment: `at` gives a block that treatment."""

    fit: Glm
    at: Callable[[Block], Block] = lambda block: block

    def predict(self, block: Block) -> Floats:
        """Each row's prediction."""
        return self.fit.predict(self.at(block))[0]  # type: ignore[no-any-return]

    def slope(self, block: Block, derivative: Floats) -> Floats:
        """How weighted sums of the predictions change with the coefficients."""
        return self.fit.slope(self.at(block), derivative[:, None])


@dataclass(frozen=True, eq=False)
class Formula:
    """Both rounds. `outer[k][x]` is the mean of `inner[k]` with the mediators of treatment x."""

    sample: Sample
    inner: Sequence[View]
    outer: Sequence[Sequence[View]]
    parts: ByRow  # each row's part in each of `inner`; they add up to 1
    weight: ByRow  # each row's weight in the target

    def solve(self) -> tuple[Floats, ByRow]:
        """The two mean outcomes, the control's first, and each row's influence on them."""

        def totals(block: Block) -> tuple[float, Floats, tuple[tuple[Floats, ...], ...]]:
            weight = self.weight(block)
            slopes = tuple(
                tuple(view.slope(block, part[None]) for view in pair)
                for pair, part in zip(self.outer, self.parts(block) * weight, strict=True)
            )
            return weight.sum(), self._expected(block) @ weight, slopes

        size, sums, slopes = self.sample.sum(totals)
        means = sums / size
        outer = [
            [view.fit.influence(slope) for view, slope in zip(*each, strict=True)]
            for each in zip(self.outer, slopes, strict=True)
        ]

        def inner_slopes(block: Block) -> tuple[Floats, ...]:
            return tuple(
                view.slope(
                    block,
                    np.vstack([_pull(v.fit, s, block) for v, s in zip(pair, own, strict=True)]),
                )
                for view, pair, own in zip(self.inner, self.outer, slopes, strict=True)
            )

        inner = [
            view.fit.influence(slope)
            for view, slope in zip(self.inner, self.sample.sum(inner_slopes), strict=True)
        ]

        def influence(block: Block) -> Floats:
            total = (self._expected(block) - means[:, None]) * self.weight(block)
            for first, second in zip(inner, outer, strict=True):
                total += first(block) + np.vstack([of(block) for of in second])
            return total / size

        return means, influence

    def _expected(self, block: Block) -> Floats:
        predictions = np.array([[view.predict(block) for view in pair] for pair in self.outer])
        return np.einsum("kxi,ki->xi", predictions, self.parts(block))  # type: ignore[no-any-return]


def arm_formula(plan: Plan, weight: ByRow) -> Formula:
    """The formula for a treatment with levels. Each level has regressions of its own."""
    sample, count = plan.sample, len(plan.sample.arms)
    family = Logistic() if sample.is_binary and not plan.is_exact else Family()

    def within(arm: int, family: Family, values: ByRow) -> Response:
        name = f"{sample.outcome} where {sample.treatment} = {sample.arms[arm]}"
        return Response(name, family, values, lambda block: block.t == arm)

    responses = [within(arm, family, lambda block: block.y) for arm in range(count)]
    columns = plan.mediators if plan.is_exact else (*plan.mediators, *plan.covariates)
    inner = [View(fit) for fit in _fit(plan, columns, responses)]
    responses = [within(arm, Family(), view.predict) for view in inner for arm in (0, 1)]
    fits = [View(fit) for fit in _fit(plan, plan.covariates, responses)]
    return Formula(
        plan.sample,
        inner,
        [fits[2 * k : 2 * k + 2] for k in range(count)],
        lambda block: (block.t == np.arange(count)[:, None]).astype(float),
        weight,
    )


def dose_formula(plan: Plan, control: ByRow, treated: ByRow) -> Formula:
    """The formula for a dose, between two doses for each row. Only the means' difference holds.

    The model has the dose in its products with the mediators as a straight line. So predictions at
    two doses give those at all others, but for a part that the mediators do not touch.
    """
    name = plan.sample.treatment
    plan = replace(plan, sample=plan.sample.with_column(name, lambda block: block.t))
    doses = plan.sample.whole("Frontdoor").t
    middle, spread = doses.mean(), doses.std()

    def at(fit: Glm, dose: ByRow) -> View:
        return View(fit, lambda b: b.remembered(dose, lambda: b.with_column(name, dose(b))))

    def fixed(dose: float) -> ByRow:
        return lambda block: np.full(len(block), dose)

    outcome = Response(plan.sample.outcome, Family(), lambda block: block.y)
    (fit,) = _fit(plan, [name, *plan.mediators, *plan.covariates], [outcome])
    inner = [at(fit, fixed(middle + side * spread)) for side in (-1, 1)]
    responses = [replace(outcome, values=view.predict) for view in inner]
    fits = _fit(plan, [name, *plan.covariates], responses)
    return Formula(
        plan.sample,
        inner,
        [[at(each, control), at(each, treated)] for each in fits],
        lambda block: 0.5 + np.outer([-0.5, 0.5], (block.t - middle) / spread),
        lambda block: block.w,
    )


def _fit(plan: Plan, columns: Sequence[str], responses: Sequence[Response]) -> list[Glm]:
    sample = replace(plan.sample, covariates=tuple(columns))
    return (plan.model if columns else Linear()).fit(sample, responses)


def _pull(fit: Glm, slope: Floats, block: Block) -> Floats:
    """How far each row's response moves a sum of a least-squares fit's predictions."""
    return fit.basis.design(block).times(slope @ fit.inverse) * fit.weight(block)
