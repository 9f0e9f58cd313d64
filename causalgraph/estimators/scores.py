"""The propensity score as methods use it: fitted or known, trimmed, and turned into weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from numbers import Real
from typing import Literal

import numpy as np

from causalgraph.data.block import Block, Floats, Mask, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import (
    Target,
    calibration_caveats,
    chances,
    recalibrated,
    treatment_response,
)
from causalgraph.diagnostics.positivity import support_of
from causalgraph.errors import Caveat, DataError, Message, MethodError, OverlapError
from causalgraph.inference.estimates import FirstStage, Parts
from causalgraph.models import Auto, Logit
from causalgraph.models.fitted import Fitted, Given
from causalgraph.models.model import AnyModel, Model, Plain, fit_models

Trim = float | Literal["optimal"] | None
_NO_CHANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Task:
    """What an adjusting method is asked to fit."""

    target: Target
    seed: int = 0
    arms: int = 2  # how many of the sample's arms, from the first, need a mean
    doses: Floats | None = None  # of a treatment that is an amount; None for its mean slope

    def adjusted_arms(self, sample: Sample) -> list[int]:
        """The arms to adjust: not the target's own, unless some of its outcomes are missing."""
        return [arm for arm in range(self.arms) if arm != self.target.arm or sample.has_gaps]


@dataclass(frozen=True, eq=False)
class Scored:
    """The rows that a method may use, with their propensity scores."""

    sample: Sample
    score: Fitted
    fitted: Fitted  # the same, before any recalibration
    restrictions: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()


def require_trim(trim: object) -> None:
    """Raise unless `trim` is None, "optimal" or a threshold."""
    is_named = isinstance(trim, str | None) and trim in (None, "optimal")
    if not (is_named or (isinstance(trim, Real) and 0 <= float(trim) < 0.5)):
        raise MethodError(
            f"trim must be 'optimal', or a number below 0.5 such as 0.05, not {trim!r}."
        )


def fit_score(
    sample: Sample, model: AnyModel, task: Task, folds: int | None = None, *, finish: bool = True
) -> Fitted:
    """The score alone, from a model or from a column."""
    if not isinstance(model, str):
        response = treatment_response(sample)
        focus, seed = task.target.rows, task.seed
        return fit_models(
            model,
            sample,
            [response],
            "propensity",
            focus=focus,
            folds=folds,
            seed=seed,
            finish=finish,
        )[0]
    if len(sample.arms) > 2:
        raise MethodError(
            f"One column, {model!r}, cannot hold the chances of {len(sample.arms)} levels. "
            "Give a model for the propensity."
        )
    if outside := sample.sum(lambda block: np.count_nonzero(abs(block.columns[model] - 0.5) > 0.5)):
        raise DataError(
            f"{outside:,} scores in {model!r} lie outside 0 to 1. A score is the chance of the "
            "treated level: not a percentage, and not log odds."
        )
    return Given(lambda block: block.columns[model], model)


def scored(
    sample: Sample,
    model: AnyModel,
    task: Task,
    trim: Trim = None,
    folds: int | None = None,
    *,
    finish: bool = True,
) -> Scored:
    """Fit the propensity score; with `trim`, fit it again on the rows that are kept."""
    score = fit_score(sample, model, task, folds, finish=finish or bool(trim))
    restrictions: tuple[str, ...] = ()
    if trim:
        least = _crump(sample, score) if trim == "optimal" else float(trim)
        kept = _within(sample, score, least, task.arms)
        if kept.counts[: task.arms].min() < 2:
            raise no_overlap(sample, score, task, f"trim={trim!r} leaves a group almost no rows")
        trimmed = f"{sample.n - kept.n:,} trimmed"
        restrictions = (f"with a score from {least:.3g} to {1 - least:.3g} ({trimmed})",)
        sample, score = kept, fit_score(kept, model, task, folds)
    found = Scored(sample, score, score, restrictions)
    if isinstance(model, Model):
        return found
    doubts = calibration_caveats(sample, score)
    if doubts and not isinstance(model, str):
        # A learner's noise would otherwise pass for a lack of overlap.
        found = replace(found, score=recalibrated(sample, score, sample.shares[:, None] / 20))
        done = "They were recalibrated by a logit before use"
        text = Message(f"{doubts[0]}\n{done}; see .balance().", f"{doubts[0].prose} {done}.")
        doubts = (Caveat(text, "calibration"),)
    return _without_impossible(replace(found, caveats=doubts), task)


def no_overlap(sample: Sample, score: Fitted, task: Task, why: str) -> OverlapError:
    """The error for groups that are so far apart that nothing can be computed."""
    support = support_of(sample, score, task.target, task.arms)
    if support.is_lacking and not support.alternatives:
        return support.refusal()
    parts = [f"The groups cannot be compared: {why}.", support.cause]
    return OverlapError(" ".join([*filter(None, parts), "Use DoublyRobust() with target='ato'."]))


def gauge_for(model: AnyModel) -> Model:
    """The score that judges positivity for a method without one, on any terms it was given."""
    return Logit(model.terms) if isinstance(model, Plain) else Auto()


def inverse_weights(score: Fitted, target: Target, block: Block) -> Floats:
    """The factor that makes each row's arm look like the target."""
    chance = chances(score, block)
    return target.tilt(chance) / _own(chance, block)


def score_stage(score: Fitted, target: Target, *, is_orthogonal: bool = False) -> FirstStage:
    """The score as the first stage of means whose weights are, in effect, its inverse.

    If they are orthogonal to it, as AIPW's are with a flexible outcome model, it moves only the
    overlap population, which is defined by it.
    """

    def derivative(block: Block, parts: Parts) -> Floats:
        chance = chances(score, block)
        tilted = np.array([[float(arm in target.tilted)] for arm in range(len(chance))])

        def of_log(powers: Floats) -> Floats:
            """The derivative of the logarithm of a product of powers of the chances."""
            # The model predicts the chances of all arms but the control, which has the rest.
            by_arm = powers / chance
            return by_arm[1:] - by_arm[0]  # type: ignore[no-any-return]

        of_log_weight = of_log(tilted - in_arm(block, len(chance))) * (not is_orthogonal)
        result = parts.residual[:, None] * of_log_weight
        if len(target.tilted) > 1:
            result += parts.covariate[:, None] * of_log(tilted)
        return result

    return FirstStage(score, derivative, is_score=True)


def _own(chance: Floats, block: Block) -> Floats:
    own: Floats = reduce(np.add, chance * in_arm(block, len(chance)))
    return own


def _within(sample: Sample, score: Fitted, least: float, arms: int) -> Sample:
    # The slack keeps a row that lies on the threshold, whatever the rounding.
    return sample.where(
        lambda block: chances(score, block)[:arms].min(axis=0) >= least * (1 - 1e-9)
    )


def _crump(sample: Sample, score: Fitted) -> float:
    """The threshold that leaves the most precise average effect (Crump and others 2009)."""
    if len(sample.arms) > 2:
        raise MethodError("trim='optimal' is for two levels. Give a number, such as trim=0.05.")
    cost, weight = sample.for_quantiles().gather(
        lambda block: np.array([1 / chances(score, block).prod(axis=0), block.w])
    )
    order = np.argsort(cost)
    cost, weight = cost[order], weight[order]
    is_last_tie = np.append(cost[1:] > cost[:-1] * (1 + 1e-12), True)
    allowed = is_last_tie & (cost <= 2 * np.cumsum(cost * weight) / np.cumsum(weight))
    product = 1 / cost[allowed][-1]
    return float(2 * product / (1 + np.sqrt(max(1 - 4 * product, 0)))) * (1 - 1e-7)


def _without_impossible(found: Scored, task: Task) -> Scored:
    """Scores from outside can rule out what a row in fact got."""
    sample, score = found.sample, found.score

    def is_possible(block: Block) -> Mask:
        return _own(chances(score, block), block) > _NO_CHANCE

    if not (impossible := sample.sum(lambda block: np.count_nonzero(~is_possible(block)))):
        return found
    clause = f"less {impossible:,} whose score gave their own treatment no chance"
    caveat = f"{impossible:,} rows are left out: their score gives their own treatment no chance."
    if (kept := sample.where(is_possible)).counts[: task.arms].min() < 2:
        raise no_overlap(sample, score, task, "the scores rule out the treatment that a group got")
    caveats = (*found.caveats, Caveat(caveat, "positivity"))
    return replace(found, sample=kept, restrictions=(*found.restrictions, clause), caveats=caveats)
