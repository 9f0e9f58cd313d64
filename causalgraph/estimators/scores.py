"""The propensity score as methods use it: fitted or known, trimmed, and held to overlap."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from causalgraph.data.block import Block, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.calibration import calibration_notes
from causalgraph.diagnostics.overlap import overlap_error, require_overlap
from causalgraph.diagnostics.targets import Target, chances, in_arm
from causalgraph.errors import DataError, MethodError
from causalgraph.estimators.armfit import ArmFit, Estimated, Parts, Task
from causalgraph.models import Logit, Spline
from causalgraph.models.basis import Basis
from causalgraph.models.families import classes
from causalgraph.models.fitted import Fitted, Given, Response
from causalgraph.models.fitting import AnyModel, fit_models
from causalgraph.models.model import Model
from causalgraph.models.newton import fit_glms
from causalgraph.models.plain import Plain

Trim = float | str | None
_NO_CHANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Scored:
    """The rows that a method may use, with their scores."""

    sample: Sample
    score: Fitted
    restrictions: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()

    def attached(self, fit: ArmFit) -> ArmFit:
        """A method's fit, with this score and what has to be said about it."""
        return replace(
            fit,
            score=self.score,
            restrictions=self.restrictions + fit.restrictions,
            caveats=self.caveats + fit.caveats,
        )


def require_trim(trim: object) -> None:
    """Raise unless `trim` is None, "optimal" or a threshold."""
    is_named = isinstance(trim, str | None) and trim in (None, "optimal")
    if not (is_named or (isinstance(trim, Real) and 0 <= float(trim) < 0.5)):
        raise MethodError(
            f"trim must be 'optimal', or a number below 0.5 such as 0.05, not {trim!r}."
        )


def fit_score(sample: Sample, model: AnyModel, task: Task, folds: int | None = None) -> Fitted:
    """The score alone, from a model or from a column."""
    if not isinstance(model, str):
        response = _treatment(sample)
        focus, seed = task.target.rows, task.seed
        return fit_models(
            model, sample, [response], "propensity", focus=focus, folds=folds, seed=seed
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
    return Given(lambda block: block.columns[model])


def scored(
    sample: Sample, model: AnyModel, task: Task, trim: Trim = None, folds: int | None = None
) -> Scored:
    """Fit the score, trim and refit it, and apply the overlap rule."""
    score = fit_score(sample, model, task, folds)
    restrictions: tuple[str, ...] = ()
    if trim:
        least = _crump(sample, score) if trim == "optimal" else float(trim)
        kept = _within(sample, score, least, task.arms)
        if kept.counts[: task.arms].min() < 2:
            raise overlap_error(sample, score, task.target, compared=task.arms)
        trimmed = f"{sample.n - kept.n:,} trimmed"
        restrictions = (f"with a score from {least:.3g} to {1 - least:.3g} ({trimmed})",)
        sample, score = kept, fit_score(kept, model, task, folds)
    if isinstance(model, Model):
        return Scored(sample, score, restrictions, overlap_caveats(sample, score, task))
    doubts = calibration_notes(sample, score)
    if doubts and not isinstance(model, str):
        score = _recalibrated(sample, score)
        doubts = (f"{doubts[0]}\nThey were recalibrated by a logit before use; see .balance().",)
    caveats = overlap_caveats(sample, score, task) + doubts
    return _without_impossible(Scored(sample, score, restrictions, caveats))


def _recalibrated(sample: Sample, score: Fitted) -> Fitted:
    """Platt's scaling: a learner's noise would otherwise pass for a lack of overlap."""
    names, floor = (
        [f"odds {arm}" for arm in range(1, len(sample.arms))],
        sample.shares[:, None] / 20,
    )

    def with_odds(block: Block) -> Block:
        logs = np.log(chances(score, block) + floor)
        return replace(
            block,
            columns={**block.columns, **dict(zip(names, logs[1:] - logs[0], strict=True))},
            memo={},
        )

    odds = replace(sample.map(with_odds), levels={}, centres=dict.fromkeys(names, 0.0))
    (fit,) = fit_glms(odds, Basis.of([(name,) for name in names], odds), [_treatment(sample)])
    return Given(lambda block: fit.predict(with_odds(block)))


def _treatment(sample: Sample) -> Response:
    return Response("the treatment", classes(len(sample.arms)), lambda block: block.t)


def overlap_caveats(sample: Sample, score: Fitted, task: Task) -> tuple[str, ...]:
    """Apply the overlap rule, except in the draws of a check, whose study has passed it."""
    return require_overlap(sample, score, task.target, task.arms) if sample.memory is None else ()


def gauged(sample: Sample, model: AnyModel, task: Task) -> Scored:
    """Apply the overlap rule for a method without a score, on its own `model`'s terms if given."""
    if sample.memory is not None:
        return Scored(sample, Given(lambda block: np.full(len(block), 0.5)))
    gauge = Logit(model.terms) if isinstance(model, Plain) else Spline()
    score = fit_score(sample.pilot, gauge, task)
    return Scored(sample, score, (), overlap_caveats(sample, score, task))


def inverse_weights(score: Fitted, target: Target, block: Block) -> Floats:
    """The factor that makes each row's arm look like the target."""
    chance = chances(score, block)
    return target.tilt(chance) / _own(chance, block)


def estimated_score(score: Fitted, target: Target, leaves_out: float = 0.5) -> Estimated:
    """The score as a fitted model behind means whose weights are, in effect, its inverse."""

    def derivative(block: Block, parts: Parts) -> Floats:
        chance = chances(score, block)
        is_tilted = np.isin(np.arange(len(chance)), target.tilted)[:, None]
        of_log_weight = (is_tilted - in_arm(block, len(chance))) / chance
        # The model predicts the chances of all arms but the control, which has the rest.
        result = parts.residual[:, None] * (of_log_weight[1:] - of_log_weight[0])
        if len(target.tilted) > 1:
            of_log_tilt = is_tilted / chance
            result += parts.covariate[:, None] * (of_log_tilt[1:] - of_log_tilt[0])
        return result  # type: ignore[no-any-return]

    return Estimated(score, derivative, leaves_out)


def _own(chance: Floats, block: Block) -> Floats:
    own: Floats = chance.ravel().take(block.t * len(block) + np.arange(len(block)))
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


def _without_impossible(found: Scored) -> Scored:
    """Scores from outside can rule out what a row in fact got."""
    sample, score = found.sample, found.score

    def is_possible(block: Block) -> Mask:
        return _own(chances(score, block), block) > _NO_CHANCE

    if not (impossible := sample.sum(lambda block: np.count_nonzero(~is_possible(block)))):
        return found
    clause = f"less {impossible:,} whose score gave their own treatment no chance"
    caveat = f"{impossible:,} rows are left out: their score gives their own treatment no chance."
    return Scored(
        sample.where(is_possible), score, (*found.restrictions, clause), (*found.caveats, caveat)
    )
