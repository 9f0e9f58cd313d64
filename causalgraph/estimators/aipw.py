"""Augmented inverse probability weighting (AIPW), and IPW as its special case.

An arm's mean is the target's average predicted outcome, plus the arm's weighted average residual
(Robins, Rotnitzky and Zhao 1994). IPW has no predictions, and g-computation has no weights, so
this one formula also serves regression and entropy balancing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, in_arm, is_ones, ones, times
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, Target
from causalgraph.errors import MethodError, require_whole
from causalgraph.estimators.adjustment import PLANNED, AdjustedFit, AdjustingMethod
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Scored, Task, Trim, inverse_weights, score_stage, scored
from causalgraph.inference.estimates import FirstStage, Parts
from causalgraph.models import Auto
from causalgraph.models.basis import holds_treatment
from causalgraph.models.fitted import Family, Fitted, HeldAt, Logistic, Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.model import (
    AnyModel,
    Frozen,
    Model,
    finished,
    fit_models,
    in_words,
    is_flexible,
)


@dataclass(frozen=True)
class DoublyRobust(AdjustingMethod):
    """AIPW, which is right if either of its models is: the default for a backdoor estimand.

    `trim` is as for `Weighting`. `folds` cross-fits both nuisance models; scikit-learn models are
    cross-fitted in any case, with 5 folds unless it says otherwise.

    >>> cg.DoublyRobust(propensity=cg.Logit(), outcome=cg.Linear()).name
    'doubly_robust'
    """

    strategies: ClassVar[tuple[str, ...]] = (*PLANNED, "mediation")
    targets: ClassVar[tuple[str, ...]] = ("ate", "att", "atc", "ato")
    takes_doses: ClassVar[bool] = True

    propensity: AnyModel = Auto()  # noqa: RUF009
    outcome: AnyModel = Auto()  # noqa: RUF009
    trim: Trim = None
    folds: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds is not None:
            require_whole("folds", self.folds, 2)

    def describe(self) -> str:
        return self.describe_for(TARGETS["ate"])

    def describe_for(self, target: Target) -> str:
        return (
            "The estimate is doubly robust (AIPW): in each group, outcomes were predicted by "
            f"{in_words(self.outcome)}, and the predictions were corrected by their weighted "
            f"residuals. {_weights_in_words(self.propensity, target)}"
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        # Both models are drafted on the pilot first, so that they share the passes over all rows.
        found = scored(sample, self.propensity, task, self.trim, self.folds, finish=False)
        drafts = fit_outcomes(
            found.sample, self.outcome, task, folds=self.folds, score=found.score, finish=False
        )
        score, fitted, *fits = finished(found.sample, [found.score, found.fitted, *drafts.values()])
        found = replace(found, score=score, fitted=fitted)
        outcomes = dict(zip(drafts, fits, strict=True))
        is_orthogonal = is_flexible(self.outcome)
        most = largest_weight(found.sample, task) if is_orthogonal else np.inf

        def within(rows: Rows) -> ArmFit:
            # AIPW is orthogonal to its nuisance models, so a subgroup may take them as known.
            subgroup = replace(found, sample=found.sample.where(rows))
            return replace(weighted(subgroup, task, outcomes, most=most), first_stages=())

        fit = weighted(found, task, outcomes, is_orthogonal=is_orthogonal, most=most)
        return replace(fit, subgroup=within)

    def fit_doses(self, sample: Sample, task: Task) -> AdjustedFit:
        from causalgraph.estimators.dose import fit_doses

        return fit_doses(sample, task, self.outcome, self.propensity, self.folds)


@dataclass(frozen=True)
class Weighting(AdjustingMethod):
    """Inverse probability weighting (IPW), with weights scaled to sum to 1 in each arm.

    `trim` keeps the rows with propensity scores from `trim` to `1 - trim`, or finds the threshold
    itself if it is "optimal"; the score is then refitted on those rows.

    >>> cg.Weighting(propensity=cg.Logit(), trim=0.05).name
    'weighting'
    """

    strategies: ClassVar[tuple[str, ...]] = PLANNED
    targets: ClassVar[tuple[str, ...]] = ("ate", "att", "atc", "ato")

    propensity: AnyModel = Auto()  # noqa: RUF009
    trim: Trim = None

    def describe(self) -> str:
        return self.describe_for(TARGETS["ate"])

    def describe_for(self, target: Target) -> str:
        return _weights_in_words(self.propensity, target)

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        fit = weighted(scored(sample, self.propensity, task, self.trim), task, {})
        # A score that was chosen by the treatment alone can miss what matters to the outcome.
        is_chosen = isinstance(self.propensity, Auto)
        return replace(fit, debiased=with_outcome_models) if is_chosen else fit


def _weights_in_words(propensity: AnyModel, target: Target) -> str:
    weights = {
        "ate": "Rows were weighted by the inverse probability of their own treatment",
        "att": "Untreated rows were weighted by their odds of treatment",
        "atc": "Treated rows were weighted by their odds against treatment",
        "ato": "Rows got overlap weights, their probability of the other treatment",
    }[target.name]
    return (
        f"{weights}, normalised within each group, with propensity scores from "
        f"{in_words(propensity)}. The standard error comes from the influence function of the "
        "stacked estimating equations."
    )


def weight_cap(size: float, fewest: int) -> float:
    """The cap that lets no row stand for over 1/sqrt(fewest) of a target of `size` rows.

    It bounds the variance from a score that extrapolates, and its bias vanishes as the rows grow
    (Ionides 2008). The outcome model answers for the weight that is cut.
    """
    return float(size / np.sqrt(max(fewest, 1)))


def largest_weight(sample: Sample, task: Task) -> float:
    """The `weight_cap` for the task's target, by the rows in its smallest arm."""
    share = 1.0 if task.target.arm is None else sample.shares[task.target.arm]
    return weight_cap(share * sample.n, sample.counts[: task.arms].min())


def weighted(
    found: Scored,
    task: Task,
    outcomes: Mapping[int, Fitted],
    *,
    is_orthogonal: bool = False,
    most: float = np.inf,
) -> ArmFit:
    """AIPW with a propensity score's weights; IPW if there are no outcome models.

    It `is_orthogonal` to the score if the outcome models are flexible enough to be taken as right.
    No weight exceeds `most`.
    """
    score, target = found.score, task.target

    def reweight(block: Block) -> Floats:
        weights = inverse_weights(score, target, block)
        return weights if most == np.inf else weights.clip(0, most)

    fit = aipw(found.sample, task, outcomes, reweight, score)
    if not is_orthogonal or len(target.tilted) > 1:
        return fit.scored(found, score_stage(score, target, is_orthogonal=is_orthogonal))
    return fit.scored(found)


def aipw(
    sample: Sample,
    task: Task,
    outcomes: Mapping[int, Fitted],
    reweight: ByRow | None,
    score: Fitted | None = None,
) -> ArmFit:
    """The arms' means, from outcome models by arm and from the factor that reweights each row."""

    def terms(block: Block) -> tuple[Floats, Floats, Floats]:
        """Each row's weight in the target; and by arm, its weight and its predicted outcome."""
        own = times(block.w, block.r if reweight is None else times(reweight(block), block.r))
        weight, prediction = in_arm(block, task.arms) * own, np.zeros((task.arms, len(block)))
        for arm, model in outcomes.items():
            prediction[arm] = model.predict(block)[0]
            if reweight is None:
                weight[arm] = 0
        return task.target.weight(block, score), weight, prediction

    def sums(block: Block) -> tuple[float, Floats, Floats, Floats, tuple[Floats, ...]]:
        """The two averages' denominators and numerators, and their slopes by each outcome model."""
        member, weight, prediction = terms(block)
        residual = np.vecdot(weight, block.y - prediction if outcomes else block.y)
        slopes = tuple(
            model.slope(block, np.array([member] + [weight[arm]] * is_weighted)[:, None])
            for arm, model in outcomes.items()
        )
        arm_size = np.dot(weight, ones(len(block))) + 1e-300
        return member.sum(), np.dot(prediction, member), arm_size, residual, slopes

    is_weighted = reweight is not None
    size, predicted, arm_size, residual, slopes = sample.sum(sums)
    predicted, residual = predicted / size, residual / arm_size

    def parts(block: Block) -> Parts:
        member, weight, prediction = terms(block)
        left = block.y - prediction
        left -= residual[:, None]
        for arm, model in outcomes.items():
            if not is_ones(factor := model.hc2_factor(block)):
                left[arm] *= factor
        left *= weight
        left *= 1 / arm_size[:, None]
        prediction -= predicted[:, None]
        prediction *= member * (1 / size)
        return Parts(left, prediction)

    stages = tuple(
        FirstStage(
            model, np.outer(np.eye(task.arms)[arm], own / size - sum(weighed) / arm_size[arm])
        )
        for (arm, model), (own, *weighed) in zip(outcomes.items(), slopes, strict=True)
    )
    return ArmFit(
        sample=sample,
        task=task,
        values=predicted + residual,
        parts=parts,
        first_stages=stages,
        nuisance={"outcome": list(outcomes.values())},
        weights=None if reweight is None else lambda b: times(reweight(b), times(b.w, b.r)),
    )


def fit_outcomes(
    sample: Sample,
    model: AnyModel,
    task: Task,
    *,
    folds: int | None = None,
    pooled: bool = False,
    score: Fitted | None = None,
    finish: bool = True,
) -> dict[int, Fitted]:
    """An outcome model for each arm that needs one. An arm that is itself the target does not.

    A `pooled` model needs a sample `with_treatment`. A model that `shares_arms` is always pooled.
    """
    family = Logistic() if sample.is_binary else Family()
    arms = list(range(task.arms)) if pooled else task.adjusted_arms(sample)
    held_at = None
    is_shared = isinstance(model, Model) and model.shares_arms and sample.covariates
    if not pooled and (is_shared or has_treatment_term(model, sample)):
        sample, pooled = sample.with_treatment(), True
    if pooled:
        model = model.including(sample.treatment) if isinstance(model, Model) else model
        responses = [
            # One effect serves all rows, so it matters which rows each outcome stands for.
            Response("the outcome", family, lambda b: b.y, lambda b: b.r > 0, _represented)
        ]
        held_at = (sample.treatment, arms)
    else:
        responses = [outcome_in_arm(sample, arm, family) for arm in arms]
    fits = fit_models(
        model,
        sample,
        responses,
        "outcome",
        focus=task.target.rows,
        folds=folds,
        seed=task.seed,
        held_at=held_at,
        score=score,
        finish=finish,
    )
    for fit in fits:
        if isinstance(fit, Glm):
            fit.require_spare_rows("Give it fewer terms, or use Regression(pooled=True).")
        elif isinstance(fit, HeldAt) and isinstance(fit.fit, Glm):
            fit.fit.require_spare_rows("Add rows, or give it fewer terms with Linear or Logit.")
    return dict(zip(arms, fits, strict=True))


def outcome_models(
    fit: AdjustedFit, sample: Sample, arms: int = 2, model: AnyModel = None, **options: Any
) -> Sequence[Fitted]:
    """A fit's outcome model for each of the first `arms`, even the target's own; or for a dose.

    If it lacks any, they are fitted on the sample: by `model`, with the options of `fit_outcomes`,
    or else on the terms that the fit chose.
    """
    own = fit.nuisance.get("outcome", ())
    if not sample.arms or len(own) == fit.task.arms >= arms:
        return own[:arms]
    if own and isinstance(own[0], HeldAt):  # one model, with the arm as a covariate
        return [replace(own[0], value=arm) for arm in range(arms)]
    model = own[0].frozen() if model is None else model
    everyone = replace(fit.task, target=TARGETS["ate"], arms=arms)
    return list(fit_outcomes(sample, model, everyone, **options).values())


def _represented(block: Block) -> Floats:
    """The weight of the rows that each outcome stands for."""
    return times(block.w, block.r)


def has_treatment_term(model: AnyModel, sample: Sample) -> bool:
    """Whether the user's terms hold the treatment, and so spell one equation for all arms."""
    model = model.source if isinstance(model, Frozen) else model
    terms = getattr(model, "terms", None) or getattr(model, "basic", ())
    return isinstance(model, Model) and any(holds_treatment(text, sample) for text in terms)


def outcome_in_arm(sample: Sample, arm: int, family: Family) -> Response:
    """The outcome of one arm's rows, where it is observed."""
    return Response(
        f"the outcome where {sample.treatment} = {sample.arms[arm]}",
        family,
        lambda block: block.y,
        lambda block: block.t == arm if is_ones(block.r) else (block.t == arm) & (block.r > 0),
    )


def with_outcome_models(fit: ArmFit) -> ArmFit | None:
    """AIPW with a fit's own weights and `Auto` outcome models, which removes what bends leave."""
    sample, weights = fit.sample, fit.weights
    if weights is None or not sample.informative:
        return None
    try:
        outcomes = fit_outcomes(sample, Auto(), fit.task, score=fit.scores[0])
    except MethodError:  # too few rows to tell
        return None
    return aipw(sample, fit.task, outcomes, lambda b: weights(b) / np.maximum(b.w * b.r, 1e-300))
