"""The graph's conditional independencies against the data, and whether a broken one matters.

A link that the graph lacks is explained by an edge, by a hidden common cause, or by a hidden
confounder that opens a collider. It can bias the effect if, with one of those added to the graph,
the same formula no longer identifies it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.prepare import prepare
from causalgraph.display.progress import progress
from causalgraph.errors import CausalGraphError, listing
from causalgraph.estimators.method import Request
from causalgraph.graph import Graph
from causalgraph.graph.dag import Independence
from causalgraph.identification import Estimand
from causalgraph.refutation.check import (
    Check,
    Status,
    Trial,
    Verdict,
    fetch,
    in_memory,
    offers,
    on_frame,
    on_rows,
    positions,
    spare_name,
)
from causalgraph.refutation.independence import Residuals, dependence

_SUGGESTIVE = 0.2  # a second link with a lower p-value bars calling the first harmless

Pair = tuple[str, str]


@dataclass(frozen=True)
class Implications(Check):
    """Test each independence that the graph implies for the treatment and the outcome.

    Those of mediators and instruments count too, where the estimate uses them. It fails on a link
    that can bias the effect, and names any other. The statistic is that link's partial correlation,
    or else the clearest one, and the verdict's table lists every test.

    >>> cg.checks.Implications().name
    'implications'
    """

    share: ClassVar[float] = 4.0

    def applies(self, effect: Any) -> bool:
        return hasattr(effect.estimand, "graph") and effect.estimand.strategy != "longitudinal"

    def run(self, effect: Any, trial: Trial) -> Verdict:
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
        unnamed = replace(request.options, treated=None, control=None)
        given = (
            effect.fit.given
            if offers(effect, "fit.given")
            else prepare(request.source, unnamed, None, None, estimand.treatments)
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
        if (table["p_value"] < trial.alpha).any():
            return _judged(estimand, table, testable, test, trial.alpha, scope)
        count = f"{len(table)} independencies" if len(table) > 1 else "one independence"
        message = (
            f"The data agree with the {count} tested of those that the graph implies{scope}; a "
            "confounder that touches only the treatment and the outcome stays unseen."
        )
        correlation, p = table[["correlation", "p_value"]].iloc[0].tolist()
        return Verdict("passed", message, correlation, p, table)


def _key_nodes(estimand: Estimand) -> list[str]:
    return [*estimand.treatments, estimand.outcome, *estimand.mediators, *estimand.instruments]


def _implied(request: Request, among: frozenset[Any]) -> list[Independence]:
    """The independencies that hold in these rows, whatever the rows were selected on."""
    estimand, subgroup = request.estimand, request.subgroup
    graph = estimand.graph
    fixed = {*graph.marks["selected"], *([subgroup.column] if subgroup else [])}
    fixed |= set(request.options.where or ())
    fixed &= set(graph.nodes)
    return [
        (a, b, given)
        for a, b, given in graph.implications(_key_nodes(estimand), among & graph.measured)
        if not fixed or (fixed.isdisjoint([a, b]) and graph.separated(a, b, fixed.union(given)))
    ]


def _tested(
    request: Request, frame: pd.DataFrame, also: tuple[str, ...], implied: list[Independence]
) -> pd.DataFrame:
    """Each test on its own complete rows, the clearest first, with Holm's correction."""
    request = on_frame(request, frame, missing="drop", treated=None, control=None)
    fitted: dict[tuple[object, ...], Residuals] = {}
    rows = []
    for a, b, given in progress(implied, "Implications"):
        try:
            sample = prepare(request.source, request.options, None, None, [a, b, *given, *also])
            complete = sample.whole("Implications").row
            keys = [(name, given, hash(complete.tobytes())) for name in (a, b)]
            for key, name in zip(keys, (a, b), strict=True):
                if key not in fitted:
                    fitted[key] = Residuals.of(sample, name, given + also)
            found = dependence(sample, fitted[keys[0]], fitted[keys[1]])
        except CausalGraphError:
            continue
        rows.append((a, b, listing(given), *found, sample.n))
    table = pd.DataFrame(rows, columns=["a", "b", "given", "correlation", "p_value", "n"])
    order = np.lexsort([-table["correlation"].abs(), table["p_value"]])
    table = table.iloc[order].reset_index(drop=True)
    table["p_value"] = (table["p_value"] * np.arange(len(table), 0, -1)).cummax().clip(upper=1)
    return table


def _judged(
    estimand: Estimand,
    table: pd.DataFrame,
    given: dict[Pair, tuple[str, ...]],
    test: Callable[[list[Independence]], pd.DataFrame],
    alpha: float,
    scope: str,
) -> Verdict:
    """The verdict on a table with broken independencies: failed if one can bias the effect."""
    broken = _pairs(table[table["p_value"] < alpha])
    links = _direct_links(estimand, table, broken, given, test)
    direct = {pair for pair, p in links.items() if p < alpha}
    meanings = {pair: _meaning(estimand, pair, given[pair], direct) for pair in broken}
    # The first is a link that can bias the effect if there is one, and else a direct one.
    first = min(broken, key=lambda pair: (not meanings[pair][0], pair not in direct))
    can_bias, meaning = meanings[first]
    status: Status = "failed" if can_bias else "passed"
    suggested = {pair for pair, p in links.items() if p < _SUGGESTIVE}
    if not can_bias and first in direct and _meaning(estimand, first, given[first], suggested)[0]:
        weak = listing(f"({x}, {y})" for x, y in sorted(suggested - direct))
        status = "inconclusive"
        meaning = (
            f"alone that is harmless, but {weak} may be related too, which would point to a hidden "
            "confounder, and more rows would tell"
        )
    a, b, held, correlation, p, _ = table.iloc[broken.index(first)]
    others = [f"({x}, {y})" for x, y in broken if (x, y) != first]
    message = (
        f"The graph says that {a} and {b} are unrelated{f' given {held}' if held else ''}, but "
        f"they are related (partial correlation {correlation:.2f})"
        f"{f', as are {listing(others, 3)}' if others else ''}{scope}; {meaning}."
    )
    return Verdict(status, message, float(correlation), float(p), table)


def _direct_links(
    estimand: Estimand,
    table: pd.DataFrame,
    broken: list[Pair],
    given: dict[Pair, tuple[str, ...]],
    test: Callable[[list[Independence]], pd.DataFrame],
) -> dict[Pair, float]:
    """The p-value of each link with the adjustment set and the treatment held fixed.

    The other pairs of a node with a broken one are tested again as well. They are few, so a second
    link that would reveal a hidden confounder pays a small correction for their number.
    """
    suspects = {node for pair in broken for node in pair}.difference(_key_nodes(estimand))
    wider = []
    for pair in _pairs(table):
        if pair in broken or suspects.intersection(pair):
            adjusted = {*given[pair], *estimand.adjustment}.difference(pair)
            options = [adjusted | {*estimand.treatments}.difference(pair), adjusted, {*given[pair]}]
            held = next(each for each in options if estimand.graph.separated(*pair, each))
            wider.append((*pair, tuple(sorted(held))))
    again = test(wider)
    before, after = (
        dict(zip(_pairs(t), t["correlation"].abs(), strict=True)) for t in (table, again)
    )
    undiminished = {pair for pair in broken if after.get(pair, 1) >= before[pair] / 2}
    return dict(zip(after, again["p_value"], strict=True)) | dict.fromkeys(undiminished, 0.0)


def _meaning(
    estimand: Estimand, pair: Pair, given: tuple[str, ...], direct: set[Pair]
) -> tuple[bool, str]:
    """Whether a link can bias the effect, and a clause that says what would explain it."""
    graph, ends, (a, b) = estimand.graph, (estimand.treatments[0], estimand.outcome), pair
    node = b if a in _key_nodes(estimand) else a
    if pair not in direct:
        held = [name for name in (*estimand.adjustment, ends[0]) if name not in (*pair, *given)]
        return False, (
            f"the link goes once {listing(held)} {'are' if len(held) > 1 else 'is'} held fixed, so "
            f"the estimate is not affected, but add the missing edge of {node} to the graph"
        )
    # The arrow follows the graph's order; failing that, it points to the treatment or the
    # outcome from a cause of the outcome, and away from them otherwise.
    upstream = graph.ancestors(estimand.outcome)
    cause, result = sorted(pair, key=lambda each: 1 if each in ends else 2 * (each not in upstream))
    if cause in graph.descendants(result):
        cause, result = result, cause
    repairs = {
        f"the edge {cause} -> {result}": _repaired(graph, edge=(cause, result)),
        f"a hidden cause ({a} <-> {b})": _repaired(graph, confounded=pair),
    }
    # Once the treatment is held fixed, its causes are linked with whatever else moves it.
    confounded = _repaired(graph, confounded=ends)
    if {a, b} != set(ends) and not confounded.separated(a, b, given):
        repairs["a hidden confounder ({} <-> {})".format(*ends)] = confounded
    explains = f"{_any_of(list(repairs))} would explain it"
    if harmful := [name for name, each in repairs.items() if not _is_identified(estimand, each)]:
        which = "in any case" if harmful == list(repairs) else f"if it is {_any_of(harmful)}"
        return True, (
            f"{explains}, and the estimate is affected {which}, so correct the graph and rerun"
        )
    linked = sorted({each for link in direct if node in link for each in link})
    if not _is_identified(estimand, _repaired(graph, confounded=linked)):
        return True, (
            f"{explains}, but one hidden cause of {listing(linked)} would explain all such links, "
            "and then the estimate is affected, so find and measure it"
        )
    unless = ""
    if node in estimand.adjustment:
        unless = f" unless {estimand.treatment} affects {node}"
    elif spared := listing(end for end in ends if end not in linked):
        unless = f" unless that cause also acts on {spared}"
    return False, f"{explains}, and the estimate is not affected{unless}, but add it to the graph"


def _repaired(graph: Graph, edge: Pair | None = None, confounded: Sequence[str] = ()) -> Graph:
    """The graph with one more edge, or with a hidden cause of some nodes."""
    network = graph.to_networkx()
    hidden = spare_name("hidden", network)
    network.add_edges_from([edge] if edge else [(hidden, node) for node in confounded])
    return Graph(network, latent=[] if edge else [hidden])


def _is_identified(estimand: Estimand, graph: Graph) -> bool:
    """Whether the estimand's formula identifies the effect in another graph."""
    return not estimand.in_graph(graph).problem()


def _any_of(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _pairs(table: pd.DataFrame) -> list[Pair]:
    return list(zip(table["a"], table["b"], strict=True))
