"""Adjustment sets, by the generalised adjustment criterion.

Causal nodes lie on a directed path from the treatment to the outcome, and they and their
descendants are forbidden. A set of other measured nodes is valid when it separates the treatment
from the outcome once the causal paths' first arrows are cut (Shpitser, VanderWeele and Robins
2010). The optimal set is that of Henckel, Perković and Maathuis (2022), as Runge (2021) extends it
to hidden nodes.

The sample is conditioned on its selection nodes, so a set is valid when it is valid together with
them, and the effect is then about the selected units.
"""

from collections.abc import Iterator, Set

from causalgraph.errors import listing
from causalgraph.graph import Graph
from causalgraph.graph.d_separation import (
    colliders,
    d_connected,
    minimal_separator,
    minimal_separators,
    open_path,
    reachable,
)
from causalgraph.graph.dag import UNNAMED


class Backdoor:
    """A treatment and an outcome in a graph, and what may be held fixed between them."""

    def __init__(self, graph: Graph, treatment: str, outcome: str) -> None:
        self.graph, self.treatment, self.outcome = graph, treatment, outcome
        self.affected = graph.dag.descendants([treatment])
        self.causal = (self.affected & graph.dag.ancestors([outcome])) - {treatment}
        self.forbidden = graph.dag.descendants(self.causal)
        self.allowed = graph.measured - self.forbidden - {treatment, outcome}
        self.selected = set(graph.marks["selected"])
        self.biasing = self.selected & (self.forbidden | {treatment, outcome})
        self.dag = graph.dag.cut({treatment}, self.causal)

    def open_path(self, given: Set[str]) -> list[str]:
        """A shortest non-causal path that `given` leaves open, or nothing."""
        return open_path(self.dag, {self.treatment}, {self.outcome}, given | self.selected)

    def minimal(self, near_treatment: bool = False) -> set[str] | None:
        """The minimal set nearest the outcome, which tends to be the most precise."""
        near, far = {self.outcome}, {self.treatment}
        near, far = (far, near) if near_treatment else (near, far)
        found = minimal_separator(self.dag, near, far, self.allowed, self.selected)
        return None if self.biasing else found

    def all_minimal(self) -> Iterator[set[str]]:
        """Every minimal set, lazily."""
        if not self.biasing:
            ends = {self.outcome}, {self.treatment}
            yield from minimal_separators(self.dag, *ends, self.allowed, self.selected)

    def optimal(self) -> set[str] | None:
        """The set that tells most about the outcome and least about the treatment.

        It is the parents of the causal nodes; then what shares a hidden cause with those nodes,
        unless holding it fixed would do harm; and the parents of that in turn.
        """
        upstream = self.dag.ancestors([self.treatment, self.outcome]) & self.allowed
        harmless = upstream | (self.allowed - d_connected(self.dag, [self.treatment], upstream))
        found = harmless & reachable(self.dag, self.causal | {self.outcome}, self.allowed, harmless)
        found -= self.selected - self.dag.ancestors([self.outcome])
        if not self.causal:  # the theory needs a causal path
            found -= self.dag.descendants([self.outcome])
        if not self.problem(found):
            return set(found)
        if (valid := self.minimal()) is None:
            return None
        # Selection has opened a path, or there is no causal one and a valid set lies downstream.
        return valid | (found & self.dag.ancestors({self.treatment, self.outcome}))

    def problem(self, given: Set[str]) -> str | None:
        """Why the set is not valid, naming the node and the path; None if it is valid."""
        if barred := self.biasing or given - self.allowed:
            return self.why_barred(min(barred))
        if not (path := self.open_path(given)):
            return None
        text = self.dag.format_path(path)
        if not (opened := colliders(self.dag, path)):
            return f"The path {text} is left open."
        collider, held = opened[0], given | self.selected
        if collider in held:
            return f"Holding fixed {collider}, which is a collider, opens the path {text}."
        return (
            f"Holding fixed {min(self.dag.descendants([collider]) & held)}, which is an effect of "
            f"the collider {collider}, opens the path {text}."
        )

    def why_barred(self, node: str) -> str:
        """Why a node can be in no adjustment set."""
        if node in (self.treatment, self.outcome):
            return f"{node} is the {'treatment' if node == self.treatment else 'outcome'} itself."
        if node not in self.graph.measured and node not in self.biasing:
            return f"{node} is declared unmeasured."
        if node in self.causal:
            path = self._directed(self.treatment, node) + self._directed(node, self.outcome)[1:]
            return (
                f"{node} is a mediator, on the path {' -> '.join(path)}: "
                "holding it fixed would remove part of the effect."
            )
        source = self.outcome if self._directed(self.outcome, node) else None
        source = source or min(self.causal & self.graph.dag.ancestors([node]))
        path = self._directed(self.treatment, source) + self._directed(source, node)[1:]
        role = "the outcome" if source == self.outcome else f"the mediator {source}"
        collider = " and a collider" if len(self.graph.dag.parents[node]) > 1 else ""
        return (
            f"{node} is an effect of {role}{collider} ({' -> '.join(path)}): "
            "holding it fixed would bias the comparison."
        )

    def obstacle(self) -> str:
        """Where no set is valid: a path that stays open, and what measuring would close it."""
        treatment, outcome = self.treatment, self.outcome
        if self.biasing:
            return self.why_barred(min(self.biasing))
        relevant = self.dag.ancestors([treatment, outcome, *self.selected])
        path = self.open_path(relevant & self.allowed)
        stays = f"The path {self.dag.format_path(path)} stays open"
        if colliders(self.dag, path):
            stays += " once the nodes that block other paths are held fixed"
        if treatment in self.dag.children[outcome]:
            return f"{stays}: the graph says that the outcome causes the treatment."
        imaginable = self.dag.parents.keys() - self.forbidden
        named = {node for node in imaginable if not node.startswith(UNNAMED)}
        needed = minimal_separator(
            self.dag, {treatment}, {outcome}, named, self.selected
        ) or minimal_separator(self.dag, {treatment}, {outcome}, imaginable, self.selected)
        wanted = [
            f"the common cause of {listing(self.dag.children[node])}"
            if node.startswith(UNNAMED)
            else node
            for node in sorted((needed or set()) - self.graph.measured)
        ]
        return f"{stays}. Measuring {listing(wanted)} would close it." if wanted else f"{stays}."

    def _directed(self, cause: str, effect: str) -> list[str]:
        """A shortest directed path, or nothing."""
        dag = self.graph.dag
        between = dag.descendants([cause]) & dag.ancestors([effect])
        if not between:
            return []
        return open_path(dag.cut(dag.parents.keys() - between), {cause}, {effect}, set())
