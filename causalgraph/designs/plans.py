"""Plans of several treatments: how users write them, and the mean outcome under each.

A plan gives each treatment a level, a function of the history, or a rule, which is a table of plain
values and is never evaluated as code.

Going back from the outcome, each step regresses the next one's pseudo-outcome on the history, and
predicts it with the treatment that the plan gives. Adding the inverse-probability-weighted residual
makes the new pseudo-outcome. The mean of the first is right if, at every step, either of the two
models is (Luedtke and others 2017; Díaz, Williams, Hoffman and Schenck 2023).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Mask, Roles
from causalgraph.data.prepare import prepare
from causalgraph.data.roles import Levels, choose_arms
from causalgraph.data.sample import Sample
from causalgraph.data.schema import survey
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support
from causalgraph.display.progress import progress
from causalgraph.errors import DataError, MethodError, OverlapError, listing, suggestion
from causalgraph.estimators.iterated import (
    Models,
    Reweighting,
    Step,
    WeightedEffect,
    WeightedFit,
    renumbered,
)
from causalgraph.estimators.method import Options, Request, as_doses
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, newcombe
from causalgraph.inference.traced import Traced
from causalgraph.parallel import in_parallel

Pair = tuple[Any, Any]  # what the control plan and the treated plan say of one treatment

PLANS = ("control", "treated")
_TESTS = {"above": np.greater, "below": np.less, "is": np.equal}
_KEYS = ("when", *_TESTS, "then", "otherwise", "once")
_FEWEST_FOLLOWERS = 5
_WAY_OUT = "Compare plans that are nearer to what was done, such as rules, or over fewer steps."


class PlanAnalysis:
    """Several treatments, with one row for each unit."""

    def prepare(self, request: Request) -> Sample:
        """The rows, with every treatment and history."""
        estimand = self._estimand(request)
        return read_units(request, [*estimand.treatments, *estimand.adjustment])

    def fit(self, sample: Sample, request: Request) -> PlanFit:
        """The two plans' mean outcomes."""
        estimand, decisions = self._estimand(request), []
        names, order = estimand.treatments, list(estimand.histories)
        pairs = dict(zip(names, read_plans(request.options, len(names)), strict=True))
        models = Models.of(request, sample.covariates, names)
        for at, (name, history) in enumerate(estimand.histories.items()):
            treatment = Treatment.read(request, name, [pairs[name]])
            step = Step.of(sample, [*history, *order[:at]], models, is_last=name == order[-1])
            previous = order[at - 1] if at else None
            decisions.append(treatment.decided(name, step, pairs[name], previous))
        control, treated = ("; ".join(each.words[plan] for each in decisions) for plan in (0, 1))
        fit = fit_plans(sample, decisions, f"({treated}) against ({control})", request)
        if added := listing(n for n in estimand.adjustment if n not in request.estimand.adjustment):
            return replace(fit, notes=(*fit.notes, f"For the rules, {added} was adjusted for too."))
        return fit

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


def read_units(request: Request, columns: Sequence[str]) -> Sample:
    """The rows with these columns, the treatments among them, as covariates."""
    options = replace(request.options, treated=None, control=None)
    sample = prepare(request.source, options, None, request.estimand.outcome, columns)
    return renumbered(sample, "A plan")


def read_plans(options: Options, count: int) -> list[Pair]:
    """Both plans' items for each of `count` treatments; None stands for the default."""
    plans = []
    for keyword in ("control", "treated"):
        given = getattr(options, keyword)
        items = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * count
        if len(items) != count:
            raise MethodError(
                f"{keyword} has {len(items)} items, and the plan has {count} steps. Give a level "
                "or a rule for each, or one alone for all."
            )
        plans.append([_checked(item) for item in items])
    return list(zip(*plans, strict=True))


def _checked(item: Any) -> Any:
    example = "A rule reads as {'when': 'cd4', 'below': 350}."
    if not isinstance(item, Mapping):
        if not (item is None or callable(item) or np.isscalar(item)):
            raise MethodError(f"{item!r:.60} is no level, rule or function. {example}")
        return item
    if unknown := [key for key in item if key not in _KEYS]:
        raise MethodError(
            f"A rule has no key {unknown[0]!r}.{suggestion(unknown[0], _KEYS)} Its keys are "
            f"{listing(_KEYS)}."
        )
    limits = [item[key] for key in ("above", "below") if key in item]
    if not isinstance(item.get("when"), str) or not (limits or "is" in item):
        raise MethodError(f"The rule {item!r} lacks its column or its test. {example}")
    if not all(isinstance(limit, Real) and limit == limit for limit in limits):
        raise MethodError(f"The limit in the rule {item!r} is not a number. {example}")
    if not isinstance(item.get("once", False), bool):
        raise MethodError(f"once must be true or false in the rule {item!r}.")
    return item


def is_rule(item: Any) -> bool:
    """Whether a plan's item depends on the history."""
    return isinstance(item, Mapping) or callable(item)


def decoded(sample: Sample, name: str) -> Array:
    """A column as the user's data hold it."""
    values = sample.whole("A plan").columns[name]
    return pd.Index(sample.levels[name]).to_numpy()[values] if name in sample.levels else values


def with_treatment(sample: Sample, name: str, arms: tuple[object, ...], values: Array) -> Sample:
    """The sample with a column of arms' codes, or of doses, as its treatment."""
    block = sample.whole("A plan").with_column(name, values)
    rows = sample.with_rows(replace(block, roles=Roles(name, sample.outcome)))
    levels = {key: labels for key, labels in sample.levels.items() if key != name}
    return replace(rows, treatment=name, arms=arms, levels=levels)


@dataclass(frozen=True, eq=False)
class Decision:
    """A step, with the arm or dose that each plan gives to each unit, and the same in words."""

    label: Any
    step: Step
    levels: Sequence[Array]
    words: Sequence[str]

    def chances(self) -> list[Traced]:
        """For each plan, the units' chances to follow it here and to stay."""
        return [self.step.chance(each) * self.step.retention(each) for each in self.levels]


@dataclass(frozen=True)
class Treatment:
    """A treatment's arms, none for a dose, and the meaning of a plan's items for it."""

    levels: Levels
    arms: tuple[Any, ...]
    named: Pair  # a level that each plan names, if any does

    @staticmethod
    def read(request: Request, name: str, pairs: list[Pair]) -> Treatment:
        """The treatment in a column, of which the plans say these things."""
        table, options = request.source.table([name]), request.options
        said = name in options.categorical, name in options.amounts
        levels = Levels(name, survey(table, [name], {name})[2][name], table.info[name], *said)
        control, treated = (
            next((item for item in plan if not is_rule(item)), None)
            for plan in zip(*pairs, strict=True)
        )
        return Treatment(levels, choose_arms(levels, None, None, True)[0], (control, treated))

    def decided(self, label: Any, step: Step, pair: Pair, previous: str | None) -> Decision:
        """What the plans decide at a step, whose sample has this column and the `previous` one."""
        name, sample, plans = self.levels.name, step.sample, []
        items, rows = self.settled(pair), sample.gather(lambda block: block.row)
        for item in items:
            own = self._assigned(item, sample, previous)
            plans.append(np.full(step.size, own[0], np.int8 if self.arms else float))
            plans[-1][rows] = own
        treated = with_treatment(sample, name, self.arms, self._codes(decoded(sample, name)))
        words = [in_words(sample.label(name), item) for item in items]
        return Decision(label, replace(step, sample=treated), plans, words)

    def settled(self, pair: Pair) -> list[Any]:
        """Both plans' items, with their defaults filled in."""
        items = []
        for plan, item in enumerate(pair):
            if isinstance(item, Mapping):
                absent = {key: key == "then" for key in ("then", "otherwise") if key not in item}
                item = {**item, **{key: self._default(is_on) for key, is_on in absent.items()}}
            items.append(self._default(plan == 1) if item is None else item)
        return items

    def _default(self, is_treated: bool) -> Any:
        """The level that counts as treated, or as untreated."""
        if len(self.arms) != 2:
            raise DataError(
                f"The treatment {self.levels.name!r} has {self.levels} as its values, so no plan "
                "is the obvious one. Name its value in both treated= and control=, and in a rule's "
                "'then' and 'otherwise'."
            )
        try:
            return choose_arms(self.levels, None, None, False)[0][is_treated]
        except DataError:  # the labels do not tell, but a plan may
            return choose_arms(self.levels, self.named[1], self.named[0], False)[0][is_treated]

    def _codes(self, values: Array) -> Array:
        """The arms' codes of some levels, or the doses themselves."""
        places, distinct = pd.factorize(values, use_na_sentinel=False)
        if not self.arms:
            return as_doses(distinct.tolist(), self.levels.name)[places]
        found = [self.levels.require(level, "treatment") for level in distinct.tolist()]
        return np.array([self.arms.index(level) for level in found])[places]

    def _assigned(self, item: Any, sample: Sample, previous: str | None) -> Array:
        """The arm or dose that a settled item gives to each row, or to all."""
        if isinstance(item, Mapping):
            holds = _holds(item, sample)
            if item.get("once") and previous:
                holds |= decoded(sample, previous) == self.levels.find(item["then"])
            return self._codes(np.array([item["otherwise"], item["then"]], object)).take(1 * holds)
        if not callable(item):
            return self._codes(np.array([item], object))
        name, rows = self.levels.name, sample.gather(lambda block: block.row)
        try:
            given = item(pd.DataFrame({n: decoded(sample, n) for n in sample.covariates}, rows))
        except (KeyError, AttributeError) as error:
            raise MethodError(
                f"The function for {name} failed with {error!r}. It can read only what is known "
                f"before that treatment: {listing(sample.covariates, 20) or 'nothing'}."
            ) from error
        if np.shape(given) not in ((), rows.shape):
            raise MethodError(f"The function for {name} must give a level for each row.")
        return self._codes(np.atleast_1d(given))


def _holds(rule: Mapping[str, Any], sample: Sample) -> Mask:
    """Where a rule's tests hold: nowhere, if its column is from before the first period."""
    if (name := rule["when"]) not in sample.covariates:
        return np.zeros(sample.n, bool)
    values, labels = decoded(sample, name), sample.levels.get(name, ())
    holds = np.ones(sample.n, bool)
    for key in filter(rule.__contains__, _TESTS):
        are_numbers = values.dtype.kind in "biuf" and isinstance(rule[key], Real)
        if not (rule[key] in labels if key == "is" and labels else are_numbers):
            raise DataError(
                f"The rule {dict(rule)!r} does not suit {name!r}, which holds "
                f"{listing(map(repr, labels)) or 'numbers'}. Test a level with 'is', and a number "
                "with 'above' or 'below'."
            )
        holds &= _TESTS[key](values, rule[key])
    return holds


def in_words(name: str, item: Any) -> str:
    """A settled item as a phrase.

    >>> in_words("a", {"when": "cd4", "below": 350, "then": 1, "otherwise": 0})
    'a = 1 when cd4 is below 350, else 0'
    """
    if callable(item):
        return f"{name} by the function {getattr(item, '__name__', type(item).__name__)}"
    if not isinstance(item, Mapping):
        return f"{name} = {item}"
    tests = " and ".join(f"{key} {item[key]}".removeprefix("is ") for key in _TESTS if key in item)
    when = "from when" if item.get("once") else "when"
    return f"{name} = {item['then']} {when} {item['when']} is {tests}, else {item['otherwise']}"


def fit_plans(
    units: Sample, decisions: Sequence[Decision], comparison: str, request: Request
) -> PlanFit:
    """Both plans' mean outcomes. The `units` have the outcome, and are numbered from 0."""
    if all(np.array_equal(each.levels[0], each.levels[1]) for each in decisions):
        raise MethodError(f"The plans are the same for all: {comparison}. Change one of them.")
    block, steps = units.whole("A plan"), [each.step for each in decisions]
    models, outcome, notes = steps[0].models, Traced(block.y), []
    if doses := listing(dict.fromkeys(s.sample.treatment for s in steps if not s.sample.arms)):
        if models.outcome is None:
            raise MethodError(
                f"Weighting compares levels, and {doses} is a dose. Use DoublyRobust."
            )
        notes.append(f"A dose gets no weights, so the step for {doses} rests on the outcome model.")
    for plan in (0, 1):
        _require_followers(decisions, plan)
    fitting = in_parallel(Decision.chances, decisions, units.n)
    chances = list(progress(fitting, "Propensity models", len(decisions)))
    weighted = (_weights(decisions, chances, plan, block.w) for plan in (0, 1))
    ratios, reweightings = zip(*weighted, strict=True)
    if models.outcome is None:
        means = [outcome.mean(np.prod(np.array(own, object)) * block.w) for own in ratios]
        estimator = "inverse probability weighting of the units that followed each plan"
    else:
        means = [each.mean(block.w) for each in _pseudo_outcomes(outcome, decisions, ratios)]
        estimator = "sequentially doubly robust" if models.is_weighted else "the iterated g-formula"
    return PlanFit.of(
        means,
        units,
        request.options,
        names=PLANS,
        weights=np.array([own[-1].after for own in reweightings]),
        groups=np.eye(2, dtype=bool),
        comparison=comparison,
        notes=tuple(notes),
        models=models,
        steps=[*reweightings[0], *reweightings[1]],
        supports=list(map(_support, reweightings)),
        estimator=estimator,
    ).finished(request, steps, steps[-1].sample.covariates)


def _pseudo_outcomes(
    outcome: Traced, decisions: Sequence[Decision], ratios: Sequence[Sequence[Traced]]
) -> list[Traced]:
    """For each plan, the pseudo-outcome before the first step."""
    carried = [outcome]
    for at in progress(range(len(decisions))[::-1], "Outcome models"):
        step, plans = decisions[at].step, decisions[at].levels
        arms = np.unique(plans).tolist() if step.sample.arms else []
        means = step.regress(carried, arms, is_outcome=len(carried) == 1)
        carried = []
        for plan, mean in enumerate([means[0], means[-1]]):
            predicted = mean.at(plans[plan])
            if step.models.is_weighted and step.sample.arms:
                predicted = step.as_known(predicted)
                predicted += ratios[plan][at] * mean.residual(predicted)
            carried.append(predicted)
    return carried


def _weights(
    decisions: Sequence[Decision], chances: Sequence[list[Traced]], plan: int, sampling: Floats
) -> tuple[list[Traced], list[Reweighting]]:
    """Each step's factor of the weight: 0, or one over the chance of following it."""
    ratios, reweightings = [], []
    before, running = sampling, np.ones(len(sampling))
    for decision, by_plan in zip(decisions, chances, strict=True):
        step, levels, chance = decision.step, decision.levels[plan], by_plan[plan]
        follows, label = step.follows(levels), (PLANS[plan], decision.label)
        # The cap is on the product since a unit last departed from the plan.
        ratio = step.capped(chance**-1 * follows, int(np.count_nonzero(before * follows)), running)
        running, after = np.where(follows, running * ratio.values, 1.0), before * ratio.values
        ratios.append(ratio)
        reweightings.append(Reweighting.of(label, step, levels, chance.values, before, after))
        before = after
    return ratios, reweightings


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
    counts = listing((f"{step.followers:,}" for step in steps), 60)
    finding = f"{share:.1%} of the units have almost no chance to follow the {worst.label[0]} plan"
    cause = f"Step by step, {counts} follow it, and the worst step is {worst.label[1]}."
    return Support(share, finding, f"{cause} {worst.cause()}".strip(), _WAY_OUT)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PlanEffect(WeightedEffect):
    """The effect of one plan of treatments against another."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        **WeightedEffect.plot_kinds,
        "overlap": "The units' chances to follow each plan's steps.",
    }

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
            counts[step.label[0]][step.label[1]] = step.followers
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

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if not self.sample.is_binary or options.is_ratio:
            return interval
        spread, sizes = covariance.matrix[1:, 1:], covariance.effective_rows
        return newcombe(interval, self.values, spread, sizes, options.level)
