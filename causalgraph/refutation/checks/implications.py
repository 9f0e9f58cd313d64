"""The graph against the data: the independencies that it implies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.prepare import prepare
from causalgraph.display.progress import progress
from causalgraph.errors import CausalGraphError, listing
from causalgraph.estimators.arms import ArmEffect
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Request
from causalgraph.graph.d_separation import Independence
from causalgraph.identification import Estimand
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.independence import Residuals, dependence
from causalgraph.refutation.mending import explanation
from causalgraph.refutation.rows import asked_of, fetch, in_memory, on_rows, positions
from causalgraph.refutation.verdict import Verdict

_SUGGESTIVE = 0.2  # a link with a lower p-value bars calling a failure harmless
Pair = tuple[str, str]

_ARMS = "(the treatment)"


@dataclass(frozen=True)
class Implications(Check):
    """Test each independence that the graph implies for the treatment and the outcome.

    Those of mediators and instruments count too, where the estimate uses them. The statistic is
    the clearest partial correlation, and the verdict's table lists every test.

    >>> cg.checks.Implications().name
    'implications'
    """

    share: ClassVar[float] = 4.0

    def applies(self, effect: Any) -> bool:
        return hasattr(effect.estimand, "graph")

    def run(self, effect: Effect, trial: Trial) -> Verdict:
        # A network's estimand holds that of one unit.
        estimand = getattr(effect.estimand, "estimand", effect.estimand)
        request = replace(effect.request, estimand=estimand)
        if not (implied := _implied(request, estimand.graph.measured)):
            message = (
                f"The graph implies no independence for {estimand.treatment} or "
                f"{estimand.outcome}, so no data can contradict it; add a measured node that "
                "should be unrelated to one of them, such as a side outcome."
            )
            return Verdict("inconclusive", message)
        given = (
            effect.sample
            if isinstance(effect, ArmEffect)
            else prepare(
                request.source, request.options, estimand.treatment, None, (), every_level=True
            )
        )
        rows = in_memory(given)
        frame = fetch(request, rows, estimand.graph.measured)
        usable = frozenset(name for name in frame if frame[name].count())
        # What a network adds about a unit's neighbours is held fixed in every test.
        block, order = rows.whole("Implications"), np.argsort(positions(rows))
        around = {n: block.columns[n][order] for n in rows.covariates if n not in frame}
        test = partial(_tested, request, frame.assign(**around), tuple(around))
        testable = {(a, b): held for a, b, held in _implied(request, usable)}
        table = test([(*pair, held) for pair, held in testable.items()])
        done = set(_pairs(table))
        untested = [f"the pair ({a}, {b})" for a, b, _ in implied if (a, b) not in done]
        lacking = listing(sorted(estimand.graph.measured - usable))
        why = f"the data lack {lacking}" if lacking else "a column is constant, sparse or unusable"
        gaps = f"{listing(untested, 4)} went untested, as {why}"
        if table.empty:
            message = f"Nothing could be tested: {gaps}; supply those values to test the graph."
            return Verdict("inconclusive", message)
        scope = on_rows(rows.n, given.n)
        if (fewest := table["n"].min()) < len(frame):
            scope += f" (with missing values, on as few as {fewest:,} rows)"
        scope += f" ({gaps})" * bool(untested)
        failed = table[table["p_value"] < trial.alpha]
        if not failed.empty:
            indirect = _indirect(estimand, failed, testable, test)
            return _failure(estimand, table, failed, testable, indirect, scope)
        count = f"{len(table)} independencies" if len(table) > 1 else "one independence"
        message = (
            f"The data agree with the {count} tested of those that the graph implies{scope}; a "
            "confounder that touches only the treatment and the outcome stays unseen."
        )
        correlation, p = table[["correlation", "p_value"]].iloc[0].tolist()
        return Verdict("passed", message, correlation, p, table)


def _implied(request: Request, among: frozenset[Any]) -> list[Independence]:
    """The independencies that hold in these rows, whatever the rows were selected on."""
    estimand, subgroup = request.estimand, request.subgroup
    graph = estimand.graph
    fixed = {*graph.marks["selected"], *([subgroup.column] if subgroup else [])}
    fixed &= set(graph.nodes)
    ends = [estimand.treatment, estimand.outcome, *estimand.mediators, *estimand.instruments]
    return [
        (a, b, given)
        for a, b, given in graph.implications(ends, among & graph.measured)
        if not fixed or (fixed.isdisjoint([a, b]) and graph.separated(a, b, fixed.union(given)))
    ]


def _tested(
    request: Request, frame: pd.DataFrame, also: tuple[str, ...], implied: list[Independence]
) -> pd.DataFrame:
    """Each test on its own complete rows, the clearest first, with Holm's correction."""
    # The treatment is a column like any other here, so `prepare` gets a stand-in for it.
    frame = frame.assign(**{_ARMS: np.arange(len(frame)) % 2})
    request = asked_of(request, frame, missing="drop", treated=None, control=None)
    fitted: dict[tuple[object, ...], Residuals] = {}
    rows = []
    for a, b, given in progress(implied, "Implications"):
        try:
            sample = prepare(request.source, request.options, _ARMS, None, [a, b, *given, *also])
            complete = sample.whole("Implications").row
            keys = [(name, given, hash(complete.tobytes())) for name in (a, b)]
            for key, name in zip(keys, (a, b), strict=True):
                if key not in fitted:
                    fitted[key] = Residuals.of(sample, name, given + also)
            found = dependence(sample, fitted[keys[0]], fitted[keys[1]], given + also)
        except CausalGraphError:
            continue
        rows.append((a, b, listing(given), *found, sample.n))
    table = pd.DataFrame(rows, columns=["a", "b", "given", "correlation", "p_value", "n"])
    order = np.lexsort([-table["correlation"].abs(), table["p_value"]])
    table = table.iloc[order].reset_index(drop=True)
    table["p_value"] = (table["p_value"] * np.arange(len(table), 0, -1)).cummax().clip(upper=1)
    return table


def _indirect(
    estimand: Estimand,
    failed: pd.DataFrame,
    held: dict[Pair, tuple[str, ...]],
    test: Callable[[list[Independence]], pd.DataFrame],
) -> dict[Pair, list[str]]:
    """The links that go once the rest of the adjustment set is held fixed, with those columns."""
    sizes = dict(zip(_pairs(failed), failed["correlation"].abs(), strict=True))
    rest = {pair: sorted(set(estimand.adjustment) - {*pair, *held[pair]}) for pair in sizes}
    wider = [(a, b, (*held[a, b], *more)) for (a, b), more in rest.items() if more]
    again = test([each for each in wider if estimand.graph.separated(*each)])
    return {
        pair: rest[pair]
        for pair, size, p in zip(
            _pairs(again), again["correlation"].abs(), again["p_value"], strict=True
        )
        if size < sizes[pair] / 2 and p > 0.05
    }


def _failure(
    estimand: Estimand,
    table: pd.DataFrame,
    failed: pd.DataFrame,
    held: dict[Pair, tuple[str, ...]],
    indirect: dict[Pair, list[str]],
    scope: str,
) -> Verdict:
    pairs = _pairs(failed)
    first = min(pairs, key=lambda pair: pair in indirect)
    a, b, given, correlation, p, _ = failed.iloc[pairs.index(first)]
    if first in indirect:
        node = b if a in (estimand.treatment, estimand.outcome) else a
        meaning = (
            f"the link goes once the adjustment set is held fixed, so an edge between {node} and "
            f"a covariate ({listing(indirect[first])}) would explain it, and the estimate is not "
            "affected, but add that edge to the graph"
        )
    else:
        suggested = set(_pairs(table[table["p_value"] < _SUGGESTIVE])) - set(indirect)
        involved = {node for pair in suggested for node in pair}
        meaning = explanation(estimand, a, b, held[first], involved)
    others = [f"({x}, {y})" for x, y in pairs if (x, y) != first]
    message = (
        f"The graph says that {a} and {b} are unrelated{f' given {given}' if given else ''}, but "
        f"they are related (partial correlation {correlation:.2f})"
        f"{f', as are {listing(others, 3)}' if others else ''}{scope}; {meaning}."
    )
    return Verdict("failed", message, float(correlation), float(p), table)


def _pairs(table: pd.DataFrame) -> list[Pair]:
    return list(zip(table["a"], table["b"], strict=True))
