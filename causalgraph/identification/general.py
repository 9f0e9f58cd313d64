"""The estimand of the ID algorithm, for effects that no simpler strategy identifies."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any

from causalgraph.errors import listing
from causalgraph.graph import Graph
from causalgraph.identification.districts import Descent, Projection
from causalgraph.identification.estimand import Pathway
from causalgraph.identification.formula import Algebra, Formula, free_in, product, spelled
from causalgraph.identification.question import NO_INTERFERENCE
from causalgraph.parallel import cached_property

_MOST_PRUNED = 300  # nodes; trying the graph without each one takes quadratic time


@dataclass(frozen=True, repr=False, kw_only=True)
class General(Pathway):
    """An effect that the ID algorithm identifies.

    >>> napkin = cg.Graph("w -> z -> t -> y; w <-> t; w <-> y")
    >>> print(cg.identify(napkin, "t", "y", strategy="general").formula)
    E[y | do(t)] = (sum over w of P(w) P(t | w, z) E[y | t, w, z])
        / (sum over w of P(w) P(t | w, z))
    """

    @cached_property
    def _projection(self) -> Projection:
        """The graph on as few nodes as identify the effect (after Tikka and Karvanen 2018)."""
        graph, ends = self.graph, {*self.treatments, self.outcome}
        found = Projection(graph, set(self.treatments), self.outcome, graph.measured)
        spare = [node for node in reversed(found.order) if node not in ends]
        spare.sort(key=lambda node: node not in graph.marks["selected"])
        for node in spare if len(spare) <= _MOST_PRUNED else ():
            fewer = Projection(graph, found.treatments, self.outcome, set(found.order) - {node})
            found = found if fewer.hedge() else fewer
        return found

    @cached_property
    def expression(self) -> Formula:
        """The formula of the outcome's mean under an intervention, as a tree."""
        return _derived(self._projection)

    @property
    def arbitrary(self) -> tuple[str, ...]:
        """The nodes at any of whose values the formula holds."""
        return tuple(sorted(free_in(self.expression) - {*self.treatments, self.outcome}))

    @property
    def is_null(self) -> bool:
        """Whether the graph has no causal path from a treatment to the outcome."""
        return self.graph.dag.ancestors([self.outcome]).isdisjoint(self.treatments)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.treatments, self.outcome, *self._projection.order]))

    @property
    def formula(self) -> str:
        text = spelled(self.expression, self.outcome, set(self.treatments))
        return f"E[{self.outcome} | do({', '.join(self.treatments)})] = {text}"

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            f"The graph is complete: among {listing(self.columns)} there is no arrow and no hidden "
            "common cause beyond those drawn. The formula rests on each that is absent.",
            "Overlap: every combination of values that the formula conditions on can occur.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        effect = f"The effect of {self.treatment} on {self.outcome}"
        if self.is_null:
            return f"{effect} is zero by the graph, which has no causal path between them."
        return f"{effect} is identified by a general formula (the ID algorithm)."

    def reasoning(self) -> list[str]:
        anywhere = (
            f" It holds at any value of {listing(self.arbitrary)}, and an estimate pools them."
        )
        return [
            f"Formula:\n  {self.formula}\nIn words: split the graph into groups of nodes that "
            "share hidden causes, recover how each group responds to its measured causes, and put "
            f"the groups together again with {self.treatment} set from outside."
            + anywhere
            * bool(self.arbitrary),
            *self._on_selection(),
            "An estimate needs categories or 0/1 values in every column but the outcome.",
        ]

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        if affected := self._affected(extra):
            return affected
        graph = Graph(self.graph, selected=extra)
        other = Projection(graph, set(self.treatments), self.outcome, set(self.columns))
        if hedge := other.hedge():
            return hedge
        return None if _derived(other) == self.expression else "Another formula would be needed."

    def in_graph(self, graph: Graph) -> Pathway:
        other = replace(self, graph=graph)
        vars(other).update(_projection=self._projection, expression=self.expression)
        return other

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"formula": self.formula}


def _derived(projection: Projection) -> Formula:
    algebra = Algebra(projection.dag, projection.order)
    factors = (
        _factor(algebra, projection.order, each)
        for each in projection.descents(set(projection.order))
    )
    return algebra.summed(projection.relevant - {projection.outcome}, product(factors))


def _factor(algebra: Algebra, order: list[str], descent: Descent) -> Formula:
    """A district's distribution with all other nodes set from outside: Tian and Pearl's Q."""
    nodes, *rest = descent.sets
    factor = product(
        algebra.probability(node, set(order[:at])) for at, node in enumerate(order) if node in nodes
    )
    for upstream, district in zip(rest[::2], rest[1::2], strict=True):
        margin, conditionals = algebra.summed(nodes - upstream, factor), []
        for node in filter(upstream.__contains__, reversed(order)):
            joint, margin = margin, algebra.summed([node], margin)
            if node == min(upstream, key=order.index):
                margin = frozenset()  # a whole distribution sums to 1
            if node in district:
                conditionals.append(product([joint], over=margin))
        nodes, factor = district, product(conditionals)
    return factor
