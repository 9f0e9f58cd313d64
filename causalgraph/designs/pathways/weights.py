"""What mediation and plans share: a method's models, and the weights of each step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import recalibrated
from causalgraph.diagnostics.positivity import (
    BINS,
    WARN_ABOVE,
    Overlap,
    Support,
    histogram,
    least_chance,
    separating_columns,
)
from causalgraph.errors import Caveat, MethodError, advised, listing
from causalgraph.estimators.aipw import weight_cap
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.iterated import Levels, Models, Step, Traceable, TracedFit
from causalgraph.estimators.method import Request
from causalgraph.estimators.scores import gauge_for
from causalgraph.inference.traced import Traced
from causalgraph.models.glm import Glm
from causalgraph.models.model import in_words

_FEW_UNITS = 20  # effective ones


def models_of(request: Request, known: Iterable[str], always: Iterable[str]) -> Models:
    """The models of a `DoublyRobust`, `Regression` or `Weighting` method."""
    method, kind = request.method, f"a {request.estimand.strategy} estimand"
    if request.options.target != "ate":
        raise MethodError(f"target cannot be chosen for {kind}, which is about all. Leave it out.")
    outcome, propensity = getattr(method, "outcome", None), getattr(method, "propensity", None)
    if getattr(method, "trim", None) or isinstance(propensity, str):
        raise MethodError(
            f"trim and known scores are for one propensity score, and {kind} has several. Give a "
            "model as the propensity, and no trim."
        )
    return Models(
        outcome,
        gauge_for(outcome) if propensity is None else propensity,
        is_weighted=propensity is not None,
        pooled=getattr(method, "pooled", False),
        folds=getattr(method, "folds", None),
        seed=request.options.seed,
        known=tuple(known),
        always=tuple(always),
    )


def largest_weight(models: Models, size: int, followers: int) -> float:
    """The cap on a weight, where a flexible outcome model answers for the rest."""
    return weight_cap(size, followers) if models.is_orthogonal else np.inf


def capped(weight: Traced, most: Floats | float) -> Traced:
    """A weight with a cap. Only those that are taken as known ever have one."""
    return weight if weight.depth else Traced(np.minimum(weight.values, most))


@dataclass(frozen=True, eq=False)
class Reweighting:
    """One step's weights: `after` makes the followers stand for those that `before` weighs."""

    label: tuple[str, Any]  # the plan, and the step
    sample: Sample  # the units at risk, with the covariates to balance
    before: Floats
    after: Floats
    chances: Floats  # a histogram of the chances to follow
    unsupported: float  # the share that could hardly have followed

    @staticmethod
    def of(
        label: tuple[str, Any],
        step: Step,
        levels: Levels,
        chance: Floats,
        before: Floats,
        after: Floats,
        usual: float | None = None,
    ) -> Reweighting:
        """The weights of a step, with the share of the units before it that lack positivity.

        A chance counts as too small beside the `usual` one, by default their mean.
        """
        share, sample = before / before.sum(), step.sample
        least = least_chance(np.array(usual or share @ chance))
        if not sample.arms:  # a dose is supported while some unit lay as far from its own mean
            mean = step.spread(lambda block: step.score.predict(block)[0])
            seen = step.treatment - mean
            lacking = share @ (
                (levels - mean < np.nanmin(seen)) | (levels - mean > np.nanmax(seen))
            )
        elif (lacking := share @ (chance < least)) > WARN_ABOVE and isinstance(step.score, Glm):
            # Overfitting must not pass for a lack of overlap.
            honest = Traceable(step, recalibrated(sample.pilot, step.score.held_out(), floor=1e-6))
            again = honest.chance(levels) * step.retention(levels)
            lacking = min(lacking, share @ (again.values < least))
        return Reweighting(label, sample, before, after, histogram(chance, share, 0, 1), lacking)

    @property
    def effective_size(self) -> float:
        """How many equally weighted units the followers are worth."""
        return float(self.after.sum() ** 2 / (self.after @ self.after))

    def cause(self) -> str:
        """A sentence that names the columns which decide this step's treatment."""
        pilot = self.sample.pilot
        columns = listing(separating_columns(pilot)) if pilot.arms else ""
        return f"There, {pilot.treatment} depends most on {columns}." * bool(columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedFit(TracedFit):
    """An iterated regression with the weights of its steps."""

    models: Models
    steps: Sequence[Reweighting]
    supports: Sequence[Support]
    estimator: str  # completes "The estimate is ..."

    def support(self) -> Sequence[Support]:
        return self.supports

    def finished(self, covariates: Iterable[str]) -> Self:
        """The fit with its nuisance models, and any remarks on them and on its weights."""
        fewest, models = min(self.steps, key=lambda step: step.effective_size), self.models
        text = advised(
            f"The weights for {fewest.label[0]} are worth {fewest.effective_size:.0f} units at "
            f"{fewest.label[1]}, so the estimate is unstable.",
            " See .overlap().",
        )
        is_few = fewest.effective_size < min(_FEW_UNITS, self.n / 5)
        sampling = self.sample.gather(lambda block: block.w)
        return replace(
            self,
            weights=self.weights if models.is_weighted else sampling * (self.weights > 0),
            nuisance={
                k: v for k, v in models.fitted.items() if models.is_weighted or k == "outcome"
            },
            notes=self.notes + models.unmodelled(covariates),
            caveats=self.caveats + (Caveat(text, "weights"),) * is_few,
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class WeightedEffect(Effect):
    """An effect from an iterated regression."""

    checks: ClassVar[tuple[str, ...]] = ("implications", "overlap", "step_balance")

    fit: WeightedFit

    def describe(self) -> str:
        models = self.fit.models
        parts = [f"The estimate is {self.fit.estimator}."]
        if models.outcome is not None:
            parts.append(f"Outcomes were predicted by {in_words(models.outcome)}.")
        if models.is_weighted:
            parts.append(f"The weights came from {in_words(models.propensity)}.")
        return " ".join([*parts, "The standard error comes from the influence function."])

    def overlap(self) -> Overlap:
        """At each step, the followers, their effective number, and the unsupported share."""
        steps = self.fit.steps
        table = pd.DataFrame(
            [
                (
                    np.count_nonzero(s.before),
                    np.count_nonzero(s.after),
                    s.effective_size,
                    s.unsupported,
                )
                for s in steps
            ],
            ["{}, at {}".format(*step.label) for step in steps],
            ["reached", "followed", "effective_size", "unsupported"],
        )
        chances = pd.DataFrame([step.chances for step in steps], [step.label[0] for step in steps])
        shares = chances.groupby(level=0, sort=False).mean().T
        shares.index = pd.Index(np.arange(BINS) / BINS, name="Chance to follow a step")
        legend = (
            "reached counts the units that followed all earlier steps. A unit is unsupported when "
            "its chance to follow is below the lesser of 0.01 and a twentieth of the mean chance."
        )
        return Overlap(table, max(each.unsupported for each in self.fit.supports), shares, legend)
