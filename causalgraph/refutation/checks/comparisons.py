"""Checks that estimate something else: with another adjustment set, or on a negative control."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, complete_rows
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, MethodError, OverlapError, listing
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import answer, conclude
from causalgraph.estimators.method import Request
from causalgraph.graph.dag import minimal_separator
from causalgraph.identification import Estimand
from causalgraph.identification.criteria import Backdoor
from causalgraph.inference.covariance import standard_error
from causalgraph.refutation.check import (
    Check,
    Trial,
    Verdict,
    default_estimator,
    fetch,
    in_memory,
    influence_of,
    offers,
    on_frame,
    on_rows,
    p_beyond,
    positions,
    spare_name,
)

_MOST_SETS = 4


@dataclass(frozen=True)
class AlternativeAdjustment(Check):
    """Compare the default estimator's answers from up to four other valid sets with this one's.

    The estimates share their rows, and the test allows for their correlation. The
    statistic is the clearest gap.

    >>> cg.checks.AlternativeAdjustment().name
    'alternative_adjustment'
    """

    needs: ClassVar[tuple[str, ...]] = ("fit.task",)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        estimand = effect.estimand
        if estimand.strategy == "network":
            message = (
                "The graph is of one unit, and cannot say which other sets would also block the "
                "paths through its neighbours; run this check on the effect without the network."
            )
            return Verdict("inconclusive", message)
        if not _other_sets(estimand, estimand.graph.measured):
            message = (
                "The graph offers no other adjustment set to compare with; a second way to block "
                "its backdoor paths would give one."
            )
            return Verdict("inconclusive", message)
        sample = in_memory(effect.fit.sample)
        rows, skipped = _comparisons(effect, sample)
        if not rows:
            message = (
                "The graph's other adjustment sets have columns that are absent, unusable or "
                "without overlap, so none was compared; add those columns to test them."
            )
            return Verdict("inconclusive", message)
        table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="adjusting for"))
        table["p_value"] = np.minimum(table["p_value"] * len(table), 1)
        scope = on_rows(sample.n, effect.fit.sample.n)
        scope += f" ({listing(skipped)} could not be estimated)" * bool(skipped)
        return _agreement(table, effect, scope, trial.alpha)


class _Estimate(NamedTuple):
    """An effect, with the influence on it of each row of a frame."""

    effect: Effect
    influence: Floats

    @staticmethod
    def of(request: Request) -> _Estimate:
        effect = answer(request)
        sample = effect.fit.sample
        influence = np.zeros(sample.n_given)
        influence[positions(sample)] = sample.gather(influence_of(effect.fit, effect.scale))
        return _Estimate(effect, influence)


def _comparisons(effect: Any, sample: Sample) -> tuple[dict[str, Any], list[str]]:
    """Each other set against the study's own, on the rows that have both; and those that failed.

    The rows are those that the effect is about, so that no set trims or tilts them in its own way.
    """
    estimand, order = effect.estimand, np.argsort(positions(sample))
    frame = fetch(effect.request, sample, estimand.graph.measured)
    usable = frozenset(name for name in frame if frame[name].count())
    request, on_all = replace(effect.request, method=DoublyRobust()), None
    if effect.target not in request.method.targets:
        request = request.with_options(target="ate")
    elif effect.target == "ato" and (score := getattr(effect.fit, "score", None)):
        weight, target = spare_name("weight", frame), effect.fit.task.target
        frame[weight] = sample.gather(lambda block: target.weight(block, score))[order]
        request = on_frame(request, frame, target="ate", weights=weight)
    elif effect.method == request.method and sample.n == effect.fit.sample.n:
        on_all = _Estimate(effect, sample.gather(influence_of(effect.fit, effect.scale))[order])
    rows, skipped = {}, []
    for other in progress(_other_sets(estimand, usable), "Adjustment sets"):
        label = listing(other, 100) or "nothing"
        try:
            complete = complete_rows({name: Cells(frame[name]) for name in other})
            asked = on_frame(request, frame if complete is None else frame[complete])
            theirs = _Estimate.of(replace(asked, estimand=replace(estimand, adjustment=other)))
            if complete is None:
                own = on_all = on_all or _Estimate.of(asked)
            else:
                own = _Estimate.of(asked)
            rows[label] = _gap(own, theirs)
        except CausalGraphError:
            skipped.append(f"{{{label}}}")
    return rows, skipped


def _other_sets(estimand: Estimand, usable: frozenset[Any]) -> list[tuple[str, ...]]:
    """The minimal sets at both ends, the most precise set, and then further minimal ones."""
    backdoor = Backdoor(estimand.graph, estimand.treatment, estimand.outcome)
    backdoor.allowed &= usable
    nearest = backdoor.minimal(near_treatment=True)
    found = [nearest, backdoor.optimal(), *islice(backdoor.all_minimal(), _MOST_SETS + 1)]
    valid = (each for each in found if each is not None)
    sets = dict.fromkeys(tuple(sorted(each)) for each in valid)
    return [each for each in sets if each != estimand.adjustment][:_MOST_SETS]


def _gap(own: _Estimate, other: _Estimate) -> dict[str, float]:
    """Hausman's contrast of two estimates from the same rows, by their influence functions."""
    gaps, first, second = other.influence - own.influence, own.effect, other.effect
    chance, df = standard_error(second.fit.sample, lambda block: gaps[block.row])
    is_ratio = first.request.options.is_ratio
    gap = np.log(second.value / first.value) if is_ratio else second.value - first.value
    # The gap between nearly equal estimates is mostly of second order, which influences leave out.
    se = np.hypot(chance, first.se / 5 + 1e-9 * abs(first.value))
    found = {"value": second.value, "own": first.value, "gap": gap, "se": se}
    return found | {"p_value": p_beyond(gap, 0, se, df), "n": first.n}


def _agreement(table: pd.DataFrame, effect: Effect, scope: str, alpha: float) -> Verdict:
    worst = table.iloc[int(np.argmin(table["p_value"]))]
    gap, p = float(worst["gap"]), float(worst["p_value"])
    found = (
        f"adjusting for {worst.name} gives {number(worst['value'])} where the study's own set "
        f"gives {number(worst['own'])}"
    )
    if number(worst["own"]) != number(effect.value):
        found += f" (both doubly robust; the reported estimate is {number(effect.value)})"
    if p < alpha:
        message = (
            f"Two sets that the graph calls valid disagree beyond chance{scope}: {found}; the "
            "graph is wrong about at least one of them, so look for an edge that it lacks."
        )
        return Verdict("failed", message, gap, p, table)
    message = (
        f"{len(table)} other valid {'sets agree' if len(table) > 1 else 'set agrees'} within "
        f"chance{scope}: {found}; a confounder that all of them lack stays unseen."
    )
    return Verdict("passed", message, gap, p, table)


@dataclass(frozen=True)
class NegativeControl(Check):
    """Estimate the effect on a `column` that the treatment cannot move, and expect none.

    The best column shares the outcome's hidden causes. The statistic is the apparent effect.

    >>> cg.checks.NegativeControl("weight_before").name
    'negative_control'
    """

    share: ClassVar[float] = 4.0

    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise MethodError(
                f"column must be the name of a column, not a {type(self.column).__name__}. "
                "Put the values in the data first."
            )

    def run(self, effect: Effect, trial: Trial) -> Verdict:
        # A network's estimand holds that of one unit.
        column, estimand = self.column, getattr(effect.estimand, "estimand", effect.estimand)
        if column in (estimand.treatment, estimand.outcome):
            raise MethodError(
                f"The negative control {column!r} is the treatment or the outcome. Name a column "
                "that the treatment cannot affect."
            )
        is_node = isinstance(estimand, Estimand) and column in estimand.graph.nodes
        if is_node and (estimand := _blocking(estimand, column)) is None:
            message = (
                f"The graph itself links {column} with the treatment, so an apparent effect "
                "on it would show nothing; name another column."
            )
            return Verdict("inconclusive", message)
        if column in estimand.columns:
            message = (
                f"The estimate already holds {column} fixed, so it can show no effect; name a "
                "column that the study does not use."
            )
            return Verdict("inconclusive", message)
        control = _effect_on(effect, replace(estimand, outcome=column))
        found = (
            f"The treatment cannot affect {column}, and its apparent effect on it is "
            f"{number(control.value)} ({100 * control.level:g}% interval {number(control.ci[0])} "
            f"to {number(control.ci[1])}){on_rows(control.n, effect.n)}"
        )
        if control.p_value < trial.alpha:
            message = (
                f"{found}, too far from zero for chance; something unadjusted parts the groups, "
                "so find and measure it before trusting the estimate."
            )
            return Verdict("failed", message, control.value, control.p_value)
        message = f"{found}, within chance of zero; a confounder that leaves it alone stays unseen."
        return Verdict("passed", message, control.value, control.p_value)


def _blocking(estimand: Estimand, column: str) -> Estimand | None:
    """The estimand with the graph's own paths to the column blocked too; None if none can be."""
    graph, treatment, held = estimand.graph, estimand.treatment, set(estimand.adjustment)
    affected = graph.descendants(treatment)
    if column in affected:
        raise MethodError(
            f"The graph says that {treatment} affects {column}, so it is no negative control. "
            "Name a column that the treatment cannot affect."
        )
    if (
        estimand.strategy != "backdoor"
        or column in held
        or graph.separated(treatment, column, held)
    ):
        return estimand
    more = minimal_separator(
        graph.dag, {column}, {treatment}, graph.measured - {*affected, estimand.outcome}
    )
    if more is None or not graph.separated(treatment, column, held | more):
        return None
    return replace(estimand, adjustment=tuple(sorted(held | more)))


def _effect_on(effect: Any, estimand: object) -> Any:
    """The same effect for another estimand; on a network, the direct one or the spillover."""
    if effect.estimand.strategy != "network":
        return _answer(effect, estimand)
    direct = _answer(effect, replace(effect.estimand, estimand=estimand))
    return direct if effect.sample.treatment == direct.sample.treatment else direct.spillover


def _answer(effect: Any, estimand: Any) -> Any:
    """The default estimator's answer, unless only the effect's own method can keep its rows."""
    unset = dict.fromkeys(["by", "event", "duration", "horizon", "censored"])
    request = effect.request.with_options(scale="difference", missing="drop", **unset)
    request = replace(request, estimand=estimand, source=request.subgroup or request.source)
    trim, method = getattr(effect.method, "trim", None), DoublyRobust()
    is_adjusted = offers(effect, "fit.frozen", "fit.restrictions")
    if not is_adjusted or effect.target not in method.targets:
        return answer(request)
    if effect.fit.restrictions and not trim:
        return answer(request)
    asked = replace(request, method=replace(method, trim=trim))
    is_alike = estimand.adjustment == effect.estimand.adjustment and not request.subgroup
    try:
        if estimand.strategy != "backdoor" or effect.n_dropped or not is_alike:
            return answer(asked)
        sample = method.prepare(asked)
        if sample.n == effect.n:  # the same rows have the same propensity model
            method = replace(method, propensity=default_estimator(effect).propensity)
        return conclude(asked, replace(method, trim=trim).fit(sample, asked))
    except OverlapError:
        return answer(request)
