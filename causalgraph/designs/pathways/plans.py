"""The mean outcome under a plan, by the sequentially doubly robust estimator.

Going back from the outcome, each step regresses the next one's pseudo-outcome on the history, and
predicts it with the treatment that the plan gives. Adding the inverse-probability-weighted residual
makes the new pseudo-outcome. The mean of the first is right if, at every step, either of the two
models is (Luedtke and others 2017; Díaz, Williams, Hoffman and Schenck 2023).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.designs.pathways.rules import Treatment, decoded, in_words, is_rule, read_plans
from causalgraph.designs.pathways.weights import (
    Reweighting,
    WeightedEffect,
    WeightedFit,
    capped,
    largest_weight,
    models_of,
)
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support
from causalgraph.errors import MethodError, OverlapError, listing
from causalgraph.estimators.iterated import Step, renumbered, solved, with_treatment
from causalgraph.estimators.method import Options, Request, whose_rows
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, newcombe
from causalgraph.inference.traced import Traced

PLANS = ("control", "treated")
_FEWEST_FOLLOWERS = 5
_WAY_OUT = "Compare plans that are nearer to what was done, such as rules, or over fewer steps."


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PlanEffect(WeightedEffect):
    """The effect of one plan of treatments against another."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        **WeightedEffect.plot_kinds,
        "overlap": "The units' chances to follow each plan's steps.",
    }

    @property
    def means(self) -> dict[Any, float]:
        """The mean outcome under the "control" plan and the "treated" one."""
        return dict(zip(PLANS, self.fit.values.tolist(), strict=True))

    @property
    def treated(self) -> Any:
        """The treated plan, as it was given; None for treating at every step."""
        return self.request.options.treated

    @property
    def control(self) -> Any:
        """The control plan, as it was given; None for treating at no step."""
        return self.request.options.control

    @property
    def followers(self) -> pd.DataFrame:
        """The number of units that have followed each plan, after each step."""
        counts: dict[str, dict[str, int]] = {plan: {} for plan in PLANS}
        for step in self.fit.steps:
            counts[step.label[0]][step.label[1]] = int(np.count_nonzero(step.after))
        return pd.DataFrame(counts)

    def sections(self) -> list[str | pd.DataFrame]:
        return [*super().sections(), "Units that have followed each plan:", self.followers]

    def details(self) -> dict[str, Any]:
        return {"means": self.means, "followers": self.followers.to_dict()}


@dataclass(frozen=True, eq=False, kw_only=True)
class PlanFit(WeightedFit):
    """The mean outcome under the control plan and the treated one."""

    result: Any = PlanEffect
    noun: str = "rows"

    def rows_in_words(self) -> str:
        return f"{self.n:,} {self.noun} used, {self.n_dropped:,} dropped"

    def contrast(self, scale: str) -> tuple[float, Floats]:
        if self.sample.is_binary and scale != "difference":
            y = self.sample.whole("A plan").y
            needed = [y, 1 - y] if scale == "odds_ratio" else [y]
            if not (self.weights @ np.transpose(needed)).all():
                raise MethodError(
                    f"scale={scale!r} has no meaning here: all who followed one of the plans have "
                    f"the same {self.sample.outcome}. Use scale='difference'."
                )
        return super().contrast(scale)

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if not self.sample.is_binary or options.is_ratio:
            return interval
        spread, sizes = covariance.matrix[1:, 1:], covariance.effective_rows
        return newcombe(interval, self.values, spread, sizes, options.level)


@dataclass(frozen=True, eq=False)
class Decision:
    """A step, with the arm or dose that each plan gives to each unit."""

    label: Any
    step: Step
    levels: Sequence[Array]

    @staticmethod
    def of(
        label: Any, step: Step, treatment: Treatment, items: Sequence[Any], last: Array | None
    ) -> Decision:
        """The decision that the plans' settled items make."""
        rows, plans = step.sample.gather(lambda block: block.row), []
        for item in items:
            own = treatment.assigned(item, step.sample, last)
            plans.append(np.full(step.size, own[0], np.int8 if treatment.arms else float))
            plans[-1][rows] = own
        return Decision(label, step, plans)


def fit_plans(
    units: Sample, decisions: Sequence[Decision], comparison: str, options: Options
) -> PlanFit:
    """Both plans' mean outcomes. The `units` have the outcome, and are numbered from 0."""
    if all(np.array_equal(each.levels[0], each.levels[1]) for each in decisions):
        raise MethodError(f"The plans are the same for all: {comparison}. Change one of them.")
    block, models = units.whole("A plan"), decisions[0].step.models
    doses = listing(
        dict.fromkeys(d.step.sample.treatment for d in decisions if not d.step.sample.arms)
    )
    if doses and models.outcome is None:
        raise MethodError(f"Weighting compares levels, and {doses} is a dose. Use DoublyRobust.")
    for plan in (0, 1):
        _require_followers(decisions, plan)
    ratios, steps = zip(*(_weights(decisions, plan, block.w) for plan in (0, 1)), strict=True)
    outcome = Traced(block.y)
    if models.outcome is None:
        means = [outcome.mean(np.prod(np.array(own, object)) * block.w) for own in ratios]
        estimator = "inverse probability weighting of the units that followed each plan"
    else:
        means = [each.mean(block.w) for each in _pseudo_outcomes(outcome, decisions, ratios)]
        estimator = "sequentially doubly robust" if models.is_weighted else "the iterated g-formula"
    values, influence = solved(means, units.n)
    fit = PlanFit(
        sample=units,
        values=values,
        influence=influence,
        weights=np.array([own[-1].after for own in steps]),
        groups=np.eye(2, dtype=bool),
        comparison=comparison,
        population=f"all {units.n:,} rows{whose_rows(units, options)}",
        notes=(f"A dose gets no weights, so the step for {doses} rests on the outcome model.",)
        * bool(doses),
        models=models,
        steps=[*steps[0], *steps[1]],
        supports=list(map(_support, steps)),
        estimator=estimator,
    )
    return fit.finished(decisions[-1].step.sample.covariates)


def _pseudo_outcomes(
    outcome: Traced, decisions: Sequence[Decision], ratios: Sequence[Sequence[Traced]]
) -> list[Traced]:
    """For each plan, the pseudo-outcome before the first step."""
    carried = [outcome]
    for at, decision in reversed(list(enumerate(decisions))):
        step = decision.step
        arms = np.unique(decision.levels).tolist() if step.sample.arms else []
        means = step.regress(carried, arms, is_outcome=len(carried) == 1)
        carried = []
        for plan, levels in enumerate(decision.levels):
            mean = means[plan % len(means)]
            predicted = mean.at(levels)
            if step.models.is_weighted and step.sample.arms:
                predicted = step.as_known(predicted)
                predicted += ratios[plan][at] * mean.residual(predicted)
            carried.append(predicted)
    return carried


def _weights(
    decisions: Sequence[Decision], plan: int, sampling: Floats
) -> tuple[list[Traced], list[Reweighting]]:
    """Each step's factor of the weight: 0, or one over the chance of following it."""
    ratios, steps = [], []
    before, running = sampling, np.ones(len(sampling))
    for decision in decisions:
        step, levels = decision.step, decision.levels[plan]
        follows = step.follows(levels)
        chance = step.chance(levels) if step.sample.arms else Traced(np.ones(step.size))
        chance *= step.retention(levels)
        # The cap is on the product since a unit last departed from the plan.
        most = largest_weight(step.models, step.size, int(np.count_nonzero(before * follows)))
        ratios.append(ratio := capped(chance**-1 * follows, most / running))
        running, after = np.where(follows, running * ratio.values, 1.0), before * ratio.values
        label = PLANS[plan], decision.label
        steps.append(Reweighting.of(label, step, levels, chance.values, before, after))
        before = after
    return ratios, steps


def _require_followers(decisions: Sequence[Decision], plan: int) -> None:
    followers, counts = np.ones(decisions[0].step.size, bool), []
    for decision in decisions:
        followers &= decision.step.follows(decision.levels[plan])
        counts.append(f"{followers.sum():,}")
        if followers.sum() < _FEWEST_FOLLOWERS:
            raise OverlapError(
                f"Of {len(followers):,} units, {counts[-1]} follow the {PLANS[plan]} plan "
                f"through {decision.label}, and {_FEWEST_FOLLOWERS} are needed. Step by step, "
                f"{listing(counts, 60)} follow it. {_WAY_OUT}"
            )


def _support(steps: Sequence[Reweighting]) -> Support:
    """The share of the units that would come to a step of the plan which they could not follow."""
    share = float(1 - np.prod([1 - step.unsupported for step in steps]))
    if share <= WARN_ABOVE:
        return Support(share)
    worst = max(steps, key=lambda step: step.unsupported)
    counts = listing((f"{np.count_nonzero(step.after):,}" for step in steps), 60)
    finding = f"{share:.1%} of the units have almost no chance to follow the {worst.label[0]} plan"
    cause = f"Step by step, {counts} follow it, and the worst step is {worst.label[1]}."
    return Support(share, finding, f"{cause} {worst.cause()}".strip(), _WAY_OUT)


def read_units(request: Request, columns: Sequence[str]) -> Sample:
    """The rows with these columns, the treatments among them, as covariates."""
    options = replace(request.options, treated=None, control=None)
    sample = prepare(request.source, options, None, request.estimand.outcome, columns)
    return renumbered(sample, "A plan")


class PlanAnalysis:
    """Several treatments, with one row for each unit."""

    def prepare(self, request: Request) -> Sample:
        """The rows, with every treatment and history."""
        estimand = self._estimand(request)
        return read_units(request, [*estimand.treatments, *estimand.adjustment])

    def fit(self, sample: Sample, request: Request) -> PlanFit:
        """The two plans' mean outcomes."""
        estimand, options, block = self._estimand(request), request.options, sample.whole("A plan")
        pairs = dict(
            zip(estimand.treatments, read_plans(options, len(estimand.treatments)), strict=True)
        )
        models, order = (
            models_of(request, sample.covariates, estimand.treatments),
            list(estimand.histories),
        )
        decisions, words, last = [], [], None
        for at, (name, history) in enumerate(estimand.histories.items()):
            treatment = Treatment.read(request.source, options, name, [pairs[name]])
            items = [treatment.settled(item, bool(plan)) for plan, item in enumerate(pairs[name])]
            got = decoded(sample, block, name)
            rows = with_treatment(sample, name, treatment.arms, treatment.codes(got))
            step = Step.of(rows, [*history, *order[:at]], models, is_last=name == order[-1])
            decisions.append(Decision.of(name, step, treatment, items, last))
            words.append([in_words(options.label(name), item) for item in items])
            last = got
        control, treated = ("; ".join(plan) for plan in zip(*words, strict=True))
        fit = fit_plans(sample, decisions, f"({treated}) against ({control})", options)
        added = listing(
            name for name in estimand.adjustment if name not in request.estimand.adjustment
        )
        return replace(
            fit, notes=fit.notes + (f"For the rules, {added} was adjusted for too.",) * bool(added)
        )

    def _estimand(self, request: Request) -> Any:
        """The estimand, with histories that hold what the rules read."""
        estimand, reads = request.estimand, {}
        graph, order = estimand.graph, list(estimand.histories)
        pairs = read_plans(request.options, len(order))
        for name, pair in zip(estimand.treatments, pairs, strict=True):
            at, rules = order.index(name), list(filter(is_rule, pair))
            reads[name] = {rule["when"] for rule in rules if not callable(rule)}
            if any(map(callable, rules)):
                causes = graph.measured.intersection(graph.parents(name)) - {estimand.outcome}
                reads[name] |= {*estimand.histories[name], *causes}
            reads[name].update(order[:at] if rules else ())
        return estimand.with_rules(reads) if any(reads.values()) else estimand
