"""Plans of several treatments, by the sequential backdoor criterion (Pearl and Robins 1995).

Each treatment's history must close its back doors to the outcome, in the graph where the later
treatments are set by the plan: they have no causes but the nodes that their rules read (Dawid and
Didelez 2010). If any histories do, all the measured ancestors that come early enough do, so no
search is needed.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from causalgraph.errors import MethodError, NotIdentifiable, listing
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import d_connected, minimal_separator, open_path
from causalgraph.graph.dag import Dag
from causalgraph.identification.estimand import Pathway, still_open, symbols
from causalgraph.identification.question import NO_INTERFERENCE, bulleted

Reads = Mapping[str, Set[str]]  # by treatment, the nodes that its rules read
History = tuple[str, tuple[str, ...]]  # a treatment, and what is adjusted for before it

_MOST_REORDERED = 4  # treatments whose every order is tried

FOLLOWABLE = "Overlap: a unit that has followed a plan so far has a chance to follow its next step."
RULES_FAIL = "The effect of these rules is not identified, though that of fixed levels is."
FEEDBACK = (
    "One regression cannot do this where an earlier treatment affects a confounder of a later one: "
    "leaving the confounder out biases the later effect, and holding it fixed the earlier one."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Sequential(Pathway):
    """The effect of a plan that sets several treatments.

    >>> graph = cg.Graph("a0 -> {l1 a1 y}; l1 -> a1 -> y; l1 <-> y")
    >>> cg.identify(graph, ["a0", "a1"], "y").histories
    {'a0': (), 'a1': ('l1',)}
    """

    steps: tuple[History, ...]

    @property
    def histories(self) -> dict[str, tuple[str, ...]]:
        return dict(self.steps)

    @property
    def formula(self) -> str:
        factors, known = [], list[str]()
        for treatment, history in self.steps:
            if new := symbols(tuple(node for node in history if node not in known), "covariates"):
                factors.append(f"P({new}{' | ' * bool(known)}{symbols(tuple(known), 'the past')})")
            known = list(dict.fromkeys([*known, *history, treatment]))
        over = symbols(self.adjustment, "covariates")
        return (
            f"E[{self.outcome} | do({', '.join(self.treatments)})] = "
            + f"sum over {over} of " * bool(over)
            + " ".join([*factors, f"E[{self.outcome} | {symbols(tuple(known), 'the past')}]"])
        )

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            "No hidden confounding at any step: among units alike in a treatment's history and in "
            f"the earlier treatments, nothing else influences both it and {self.outcome}.",
            FOLLOWABLE,
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The effect of a plan for {self.treatment} on {self.outcome} is identified by "
            "adjusting each treatment for its own history (sequential backdoor criterion)."
        )

    def reasoning(self) -> list[str]:
        lines = [f"{name}: {listing(history, 20) or 'nothing'}" for name, history in self.steps]
        return [
            f"Formula:\n  {self.formula}\nIn words: start at the last treatment, predict "
            f"{self.outcome} with it set by the plan, and carry that prediction back, one "
            f"treatment at a time. {FEEDBACK}",
            bulleted("Adjusted for before each treatment, besides the earlier ones:", lines),
            *self._on_selection(),
        ]

    def with_rules(self, reads: Reads) -> Sequential:
        """The estimand for plans whose rules read these nodes, which may take more adjustment."""
        order = list(self.histories)
        for step, treatment in enumerate(order):
            own, later = (
                self.graph.select(reads[treatment]),
                self.graph.dag.descendants(order[step:]),
            )
            if barred := own & (later | {self.outcome}) or own - self.graph.measured:
                raise MethodError(
                    f"The rule for {treatment} reads {min(barred)}, which is not known before it. "
                    "Name a measured node that neither it nor a later treatment affects."
                )
        kept = {name: {*history, *reads[name]} for name, history in self.steps}
        try:
            steps = tuple(_histories(self.graph, order, self.outcome, reads, kept))
        except NotIdentifiable as error:
            raise NotIdentifiable(f"{RULES_FAIL} {error}") from None
        return replace(self, steps=steps, adjustment=steps[-1][1])

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        order, dag = list(self.histories), self.graph.dag
        for step, (treatment, history) in enumerate(self.steps):
            if late := dag.descendants(order[step:]).intersection([*history, *order[:step]]):
                return f"{min(late)} does not come before {treatment}."
            held = {*history, *order[:step], *extra, *self.graph.marks["selected"]}
            cut = under_plan(dag, order[step:], {})
            if path := open_path(cut, {treatment}, {self.outcome}, held):
                return self._affected(extra) or still_open(cut, path)
        return self._affected(extra)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"histories": {name: list(held) for name, held in self.steps}}


def under_plan(dag: Dag, remaining: Sequence[str], reads: Reads) -> Dag:
    """The graph without the first remaining treatment's effects, and the others set by a plan."""
    causes: dict[str, Any] = {**dag.parents, **{a: sorted(reads.get(a, ())) for a in remaining[1:]}}
    edges = [(cause, node) for node in causes for cause in causes[node] if cause != remaining[0]]
    return Dag.from_edges(causes, edges, ())


def identify_sequence(
    graph: Graph, treatments: tuple[str, ...], outcome: str, given: Set[str] | None, minimal: bool
) -> Sequential:
    """The estimand, adjusting for the nodes `given` if they are stated."""
    dag = graph.dag
    if chosen := dag.descendants(treatments).intersection(graph.marks["selected"]):
        raise NotIdentifiable(
            f"The rows were selected on {min(chosen)}, an effect of a treatment. Use rows that "
            "were not."
        )
    after = {name: dag.descendants([name]) - {name} for name in treatments}
    first = list(treatments)
    if not _is_causal(first, after):  # a cause has more descendants than its effect
        first.sort(key=lambda name: -len(after[name]))
    refusals = []
    for order in permutations(first) if len(first) <= _MOST_REORDERED else [tuple(first)]:
        if _is_causal(order, after):
            try:
                steps = tuple(_histories(graph, order, outcome, {}, {}, given, minimal))
            except NotIdentifiable as error:
                refusals.append(error)
                continue
            ends = graph, listing(treatments), outcome
            return Sequential(*ends, "sequential", steps[-1][1], several=treatments, steps=steps)
    raise refusals[0]


def _is_causal(order: Sequence[str], after: Reads) -> bool:
    return all(after[name].isdisjoint(order[:step]) for step, name in enumerate(order))


def _histories(
    graph: Graph,
    order: Sequence[str],
    outcome: str,
    reads: Reads,
    kept: Reads,
    given: Set[str] | None = None,
    minimal: bool = False,
) -> Iterator[History]:
    """Each treatment's history, which holds the one before it and the nodes that are `kept`."""
    selected, history = set(graph.marks["selected"]), set[str]()
    measured = graph.measured - {outcome, *order} - (selected - graph.dag.ancestors([outcome]))
    for step, treatment in enumerate(order):
        dag = under_plan(graph.dag, order[step:], reads)
        history |= set(kept.get(treatment, ())).difference(order)
        fixed = {*history, *order[:step], *selected}
        early = measured - graph.dag.descendants(order[step:])
        usable: Set[str] = early & (
            dag.ancestors({treatment, outcome, *fixed}) if given is None else given
        )
        if path := open_path(dag, {treatment}, {outcome}, fixed | usable):
            raise NotIdentifiable(f"No history serves {treatment}. {still_open(dag, path)}")
        if minimal:
            usable = minimal_separator(dag, {outcome}, {treatment}, usable, fixed) or set()
        elif given is None:
            usable &= d_connected(dag, [outcome], fixed | usable)
        history |= usable
        yield treatment, tuple(sorted(history))
    if given and (unused := given - history - selected):
        raise NotIdentifiable(
            f"{min(unused)} is not a measured covariate from before a treatment. Leave it out of "
            "adjust."
        )
