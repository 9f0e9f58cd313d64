"""An outcome that the treatment cannot affect."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from causalgraph.display.text import number
from causalgraph.errors import MethodError, OverlapError
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import answer
from causalgraph.graph.d_separation import minimal_separator
from causalgraph.identification import Estimand
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.rows import on_rows
from causalgraph.refutation.verdict import Verdict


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


def _answer(effect: Effect, estimand: object) -> Any:
    """The default estimator's answer, unless only the effect's own method can keep its rows."""
    options = replace(
        effect.request.options, scale="difference", missing="drop", by=None, event=None
    )
    source = effect.request.subgroup or effect.request.source
    request = replace(effect.request, estimand=estimand, source=source, options=options)
    trim = getattr(effect.method, "trim", None)
    if isinstance(effect, AdjustedEffect | DoseEffect) and (trim or not effect.fit.restrictions):
        try:
            return answer(replace(request, method=DoublyRobust(trim=trim)))
        except OverlapError:
            pass
    return answer(request)
