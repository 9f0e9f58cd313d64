"""The doubly robust effect on compliers, for one instrument of two levels (Tan 2006).

It is the instrument's AIPW effect on the outcome over its AIPW effect on the treatment. Unlike
two-stage least squares with covariates, it counts every complier equally.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Largest, Roles
from causalgraph.data.sample import Sample
from causalgraph.designs.iv.fit import InstrumentFit, unmoved
from causalgraph.diagnostics.chances import TARGETS, chances, in_arm, recalibrated
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import Caveat, OverlapError, advised
from causalgraph.estimators.aipw import fit_outcomes, largest_weight, weighted
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Scored, Task, scored
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import quantile, two_sided
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response
from causalgraph.models.model import AnyModel, Model, fit_models, in_words
from causalgraph.parallel import cached_property

_ROWS_PER_TERM = 5  # that each of the instrument's levels needs, for models of its own


@dataclass(frozen=True)
class _Student:
    """The distribution of a squared t statistic."""

    df: float

    def tail(self, statistic: float, count: int) -> float:
        return two_sided(np.sqrt(statistic), self.df)

    def critical(self, level: float, count: int) -> float:
        return quantile(level, self.df) ** 2


class _InstrumentSupport(Support):
    """The share of rows that could hardly have had one of the instrument's levels."""

    def caveat(self) -> Caveat:
        text = f"Overlap is thin: {self.finding}, so the estimate leans on the models there."
        advice = " target='weighted' gives such rows little weight."
        return Caveat(advised(f"{text} {self.cause}".rstrip(), advice), "positivity")

    def refusal(self, way_out: str = "") -> OverlapError:
        text = f"The effect on all compliers cannot be estimated: {self.finding}."
        return OverlapError(" ".join(filter(None, [text, self.cause, way_out or self.way_out])))


@dataclass(frozen=True, eq=False, kw_only=True)
class DoublyRobustFit(InstrumentFit):
    """A ratio of two AIPW effects. In its sample, the instrument has the treatment's role."""

    reduced_form: ArmFit

    def support(self) -> Sequence[Support]:
        (found,) = self.reduced_form.support()
        finding = (
            f"for {found.unsupported:.1%} of the rows, the covariates all but decide the "
            f"instrument {self.sample.treatment!r}"
        )
        way_out = "Use an instrument that varies between rows that are otherwise alike."
        others = {"target='weighted'": "weighted"}
        return [
            _InstrumentSupport(
                found.unsupported, finding, found.cause, way_out, alternatives=others
            )
        ]

    @cached_property
    def joint_covariance(self) -> Covariance:
        return sandwich(self.joint)

    @property
    def reference(self) -> _Student:
        return _Student(self.joint_covariance.df[0])


def as_arms(sample: Sample, instrument: str) -> Sample | None:
    """The sample with the instrument's two levels as its arms; None if that does not suit it."""
    if not sample.covariates:
        return None
    levels, high = sample.levels.get(instrument), 1.0
    if levels is None:
        ends = sample.sum(
            lambda b: Largest(np.array([-b.columns[instrument].min(), b.columns[instrument].max()]))
        )
        levels = low, high = tuple((ends.value * [-1, 1]).tolist())
        if sample.sum(lambda b: (low < (z := b.columns[instrument])) @ (z < high)):
            return None
    if len(set(levels)) != 2:
        return None
    coded = sample.map(lambda b: b.with_column(instrument, 1 * (b.columns[instrument] == high)))
    coded = replace(coded, levels={**sample.levels, instrument: levels})
    found = coded.with_roles(treatment=instrument)
    terms = 1 + sum(len(sample.levels.get(name, "1")) for name in sample.covariates)
    return found if found.counts.min() >= _ROWS_PER_TERM * terms else None


def doubly_robust(
    sample: Sample, offered: Sample, amount: ByRow, model: AnyModel, seed: int
) -> DoublyRobustFit:
    """The fit, from the sample and from what `as_arms` made of it."""
    task, name = Task(TARGETS["ate"], seed), sample.spare_name("the treatment")
    roles, is_binary = Roles(sample.treatment, sample.outcome), len(sample.arms) == 2

    def with_amount(block: Block) -> Block:
        own = replace(block, roles=roles)
        return block.with_column(name, 1.0 * own.t if is_binary else amount(own))

    def as_outcome(block: Block) -> Block:
        return replace(block, roles=Roles(block.roles.treatment, name))

    found = _scored(offered.map(with_amount), model, task)
    offered = found.sample
    taken = replace(offered.map(as_outcome), outcome=name, is_binary=is_binary)
    taken = replace(taken, centres={**taken.centres, name: 0.0})
    outcomes = fit_outcomes(offered, model, task, score=found.score)
    uptakes = _fit_uptakes(taken, model, found.score, seed)
    most = largest_weight(offered, task)
    reduced = weighted(found, task, outcomes, is_orthogonal=True, most=most)
    first = weighted(replace(found, sample=taken), task, uptakes, is_orthogonal=True, most=most)
    (moved,), (gained,) = np.diff(first.values), np.diff(reduced.values)
    if moved**2 <= 1e-18 * taken.outcome_variance:
        raise unmoved(sample, (offered.treatment,))
    value, of_outcome, of_uptake = gained / moved, reduced.estimates, first.estimates
    on_outcome, on_uptake = of_outcome.influence, of_uptake.influence

    def influence(block: Block) -> Floats:
        (y,), (t,) = np.diff([on_outcome(block), on_uptake(as_outcome(block))], axis=1)
        return np.array([(y - value * t) / moved, y - value * t, t, t])

    score = found.score

    def residuals(block: Block) -> Floats:
        chance = chances(score, block)
        y, t = (
            values - sum(chance[arm] * fit.predict(block)[0] for arm, fit in fits.items())
            for values, fits in [(block.y, outcomes), (block.columns[name], uptakes)]
        )
        return np.array([y, t, (block.t - chance[1]) * moved])

    values = np.array([value, 0, moved, moved])
    return DoublyRobustFit(
        sample=offered,
        values=values[:1],
        joint=Estimates(values, offered, influence, of_outcome.weights),
        residuals=residuals,
        reduced_form=reduced,
        nuisance={
            "instrument": [found.fitted],
            "treatment": [fit for fit in uptakes.values() if not isinstance(fit, Given)],
            "outcome": list(outcomes.values()),
        },
        caveats=found.caveats,
        description="The estimate is doubly robust: the instrument's AIPW effect on the outcome, "
        f"over its AIPW effect on the treatment. Each nuisance model was {in_words(model)}.",
    )


def _scored(sample: Sample, model: AnyModel, task: Task) -> Scored:
    """The instrument's propensity score. A regressor's predictions are turned into chances."""
    if isinstance(model, Model) or hasattr(model, "predict_proba"):
        return scored(sample, model, task)
    response = Response("the instrument", Family(), lambda block: block.t)
    (fit,) = fit_models(model, sample, [response], "propensity", seed=task.seed)
    clipped = Given(lambda block: fit.predict(block).clip(0, 1))
    return Scored(sample, recalibrated(sample, clipped, sample.shares[:, None] / 20), fit)


def _fit_uptakes(sample: Sample, model: AnyModel, score: Fitted, seed: int) -> dict[int, Fitted]:
    """The treatment's model at each level of the instrument.

    Under one-sided compliance the treatment never varies at one level, which then needs no model.
    """
    name = sample.outcome

    def ends(block: Block) -> Largest:
        signed = np.array([-block.y, block.y])[:, None]
        return Largest(np.where(in_arm(block, 2), signed, -np.inf).max(axis=2))

    def constant(value: float) -> Fitted:
        return Given(lambda block: np.full(len(block), value))

    def response(arm: int) -> Response:
        label = f"the treatment where {sample.treatment} = {sample.arms[arm]}"
        family = Logistic() if sample.is_binary else Family()
        return Response(label, family, lambda block: block.columns[name], lambda b: b.t == arm)

    low, high = sample.sum(ends).value * [[-1], [1]]
    fits = {arm: constant(high[arm]) for arm in range(2)}
    if varying := [arm for arm in range(2) if low[arm] < high[arm]]:
        found = fit_models(
            model, sample, [*map(response, varying)], "outcome", seed=seed, score=score
        )
        fits |= dict(zip(varying, found, strict=True))
    return fits
