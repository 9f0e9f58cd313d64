"""The ID algorithm's formula, for effects that no simpler strategy identifies.

A formula is a product of powers of factors, so equal factors above and below the line cancel. It is
simplified by the graph's independencies as it is built.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from causalgraph.errors import NotIdentifiable, listing
from causalgraph.graph import Graph
from causalgraph.graph.dag import d_connected
from causalgraph.identification.criteria import Projection, hedge
from causalgraph.identification.estimand import Estimand, given_that
from causalgraph.identification.question import NO_INTERFERENCE
from causalgraph.parallel import cached_property

_MOST_PRUNED = 300  # nodes; trying the graph without each one takes quadratic time
_LONGEST_INLINE = 40  # probabilities in a sum; a longer one is named, and spelt out only once


class General(Estimand):
    """An effect that the ID algorithm identifies.

    >>> napkin = cg.Graph("w -> z -> t -> y; w <-> t; w <-> y")
    >>> print(cg.identify(napkin, "t", "y", strategy="general").formula)
    E[y | do(t)] = (sum over w of P(w) P(t | w, z) E[y | t, w, z])
        / (sum over w of P(w) P(t | w, z))
    """

    _recorded = *Estimand._recorded, "treatments", "formula"

    @cached_property
    def _projection(self) -> Projection:
        """The graph on as few nodes as identify the effect (after Tikka and Karvanen 2018)."""
        graph, ends = self.graph, {*self.treatments, self.outcome}
        found = Projection(graph, set(self.treatments), self.outcome, graph.measured)
        spare = [node for node in reversed(found.order) if node not in ends]
        spare.sort(key=lambda node: node not in graph.marks["selected"])
        for node in spare if len(spare) <= _MOST_PRUNED else ():
            fewer = found.without(node)
            found = found if fewer.hedge() else fewer
        return found

    @cached_property
    def expression(self) -> Formula:
        """The formula of the outcome's mean under an intervention, as a tree."""
        return _Derivation(self._projection).formula()

    @property
    def arbitrary(self) -> tuple[str, ...]:
        """The nodes at any of whose values the formula holds."""
        return tuple(sorted(_free_in(self.expression) - {*self.treatments, self.outcome}))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.treatments, self.outcome, *self._projection.order]))

    @property
    def formula(self) -> str:
        text = _spelled(self.expression, self.outcome, set(self.treatments))
        return f"{self._interventional_mean} = {text}"

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (
            f"The graph is complete: among {listing(self.columns)} there is no arrow and no hidden "
            "common cause beyond those drawn. The formula rests on each that is absent.",
            "Overlap: every combination of values that the formula conditions on can occur.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        if self.is_null:
            return f"{self._effect} is zero by the graph, which has no causal path between them."
        return f"{self._effect} is identified by a general formula (the ID algorithm)."

    def reasoning(self) -> list[str]:
        words = (
            "split the graph into groups of nodes that share hidden causes, recover how each group "
            "responds to its measured causes, and put the groups together again with "
            f"{self.treatment} set from outside."
        )
        if arbitrary := listing(self.arbitrary):
            words += f" It holds at any value of {arbitrary}, and an estimate pools them."
        return [
            f"Formula:\n  {self.formula}\nIn words: {words}",
            *self._on_selection(),
            "An estimate needs categories or 0/1 values in every column but the outcome.",
        ]

    def problem(self, extra: Set[str] = frozenset()) -> str | None:
        graph = Graph(self.graph, selected=extra)
        other = Projection(graph, set(self.treatments), self.outcome, set(self.columns))
        if problem := self._not_baseline(extra) or other.hedge():
            return problem
        is_same = _Derivation(other).formula() == self.expression
        return None if is_same else "Another formula would be needed."

    def in_graph(self, graph: Graph) -> Self:
        other = replace(self, graph=graph)
        vars(other).update(_projection=self._projection, expression=self.expression)
        return other


def find_general(graph: Graph, treatments: tuple[str, ...], outcome: str) -> General:
    """The estimand, or `NotIdentifiable` with the hedge that rules out every formula."""
    if problem := hedge(graph, set(treatments), outcome):
        raise NotIdentifiable(problem)
    return General(graph, listing(treatments), outcome, "general", several=treatments)


@dataclass(frozen=True)
class Probability:
    """P(node | given). For the outcome it stands for the conditional mean."""

    node: str
    given: frozenset[str]
    size = 1

    @property
    def free(self) -> frozenset[str]:
        """The variables that it depends on."""
        return self.given | {self.node}


@dataclass(frozen=True)
class Sum:
    """A formula summed over the values of some variables."""

    over: frozenset[str]
    body: Formula

    @cached_property
    def free(self) -> frozenset[str]:
        """The variables that it depends on."""
        return _free_in(self.body) - self.over

    @cached_property
    def size(self) -> int:
        """The number of probabilities in it."""
        return sum(factor.size for factor, _ in self.body)


Factor = Probability | Sum
Formula = frozenset[tuple[Factor, int]]  # factors with their powers


def _free_in(formula: Formula) -> frozenset[str]:
    """The variables that a formula depends on."""
    return frozenset().union(*(factor.free for factor, _ in formula))


def product(formulas: Iterable[Formula], over: Formula = frozenset()) -> Formula:
    """The product of some formulas, divided by another."""
    powers = Counter({factor: -power for factor, power in over})
    for formula in formulas:
        powers.update(dict(formula))
    return frozenset((factor, power) for factor, power in powers.items() if power)


class _Derivation:
    """Builds the formula for a projection that has no hedge."""

    def __init__(self, projection: Projection) -> None:
        self.projection, self.order = projection, projection.order
        self.rank = {node: place for place, node in enumerate(self.order)}
        self._eliminated = cache(self._eliminate)

    def formula(self) -> Formula:
        """The outcome's mean under the intervention."""
        projection = self.projection
        factors = (self.q_factor(*sets) for _, sets in projection.descents(set(self.order)))
        return self.summed(projection.relevant - {projection.outcome}, product(factors))

    def q_factor(self, nodes: set[str], *nested: set[str]) -> Formula:
        """The last district's distribution with all other nodes set: Tian and Pearl's Q."""
        factor = product(self.probability(n, set(self.order[: self.rank[n]])) for n in nodes)
        for upstream, district in zip(nested[::2], nested[1::2], strict=True):
            margin, conditionals = self.summed(nodes - upstream, factor), []
            chain = sorted(upstream, key=self.rank.__getitem__)
            for node in reversed(chain):
                # Summed over its first node too, a distribution is 1.
                rest = frozenset() if node == chain[0] else self.summed([node], margin)
                if node in district:
                    conditionals.append(product([margin], over=rest))
                margin = rest
            nodes, factor = district, product(conditionals)
        return factor

    def probability(self, node: str, given: Set[str]) -> Formula:
        """P(node | given), less the conditions that make no difference."""
        needed = frozenset(d_connected(self.projection.dag, [node], given) & given)
        return frozenset([(Probability(node, needed), 1)])

    def summed(self, over: Iterable[str], formula: Formula) -> Formula:
        """The sum over some variables, each taken as far in as it goes."""
        for name in sorted(over, key=self.rank.__getitem__, reverse=True):
            own = frozenset(each for each in formula if name in each[0].free)
            simpler = self._eliminated(name, own)
            formula = product([formula - own, _sum(name, own) if simpler is None else simpler])
        return formula

    def _eliminate(self, name: str, own: Formula) -> Formula | None:
        """The sum of the factors that hold a variable, if it can be written without it."""
        factors = [factor for factor, power in own if power == 1]
        if len(own) == len(factors) == 1 and isinstance(inner := factors[0], Sum):
            part = frozenset(each for each in inner.body if name in each[0].free)
            if (simpler := self._eliminated(name, part)) is None:
                return None
            return self.summed(inner.over, product([inner.body - part, simpler]))
        nodes = {factor.node for factor in factors if isinstance(factor, Probability)}
        if len(nodes) < len(own) or name not in nodes:
            return None
        given = _free_in(own) - nodes
        # The factors may be one joint probability by the chain rule, whose margin is then known.
        return self._joint(nodes - {name}, given) if own == self._joint(nodes, given) else None

    def _joint(self, nodes: Set[str], given: Set[str]) -> Formula:
        chain = sorted(nodes, key=self.rank.__getitem__)
        return product(self.probability(n, given | set(chain[:i])) for i, n in enumerate(chain))


def _sum(name: str, body: Formula) -> Formula:
    """The sum over a variable, joined with an inner one unless their variables would clash."""
    inner = [each for each in body if isinstance(each[0], Sum) and each[1] == 1]
    rest, over = body.difference(inner), frozenset([name])
    if len(inner) == 1 and isinstance(only := inner[0][0], Sum) and not only.over & _free_in(rest):
        over, body = over | only.over, product([rest, only.body])
    return frozenset([(Sum(over, body), 1)])


def _spelled(formula: Formula, outcome: str, fixed: Set[str]) -> str:
    """A formula as text. A sum's variable gets a prime if its name is in use, or `fixed`."""
    named: dict[Sum, str] = {}
    definitions: list[str] = []

    def whole(formula: Formula, primes: dict[str, str]) -> str:
        above, below = (
            [f for f, power in formula for _ in range(sign * power)] for sign in (1, -1)
        )
        if not below:
            return row(above, primes)
        return f"({row(above, primes) or 1}) / ({row(below, primes)})"

    def row(factors: list[Factor], primes: dict[str, str]) -> str:
        keyed = [
            (isinstance(f, Sum), outcome in f.free, len(f.free), one(f, primes)) for f in factors
        ]
        parts = sorted(keyed)
        # A sum reaches to the end of its row, so any other before that is bracketed.
        return " ".join(
            f"({text})" if is_sum and place < len(parts) else text
            for place, (is_sum, _, _, text) in enumerate(parts, 1)
        )

    def one(factor: Factor, primes: dict[str, str]) -> str:
        def names(nodes: Set[str]) -> str:
            return ", ".join(primes.get(node, node) for node in sorted(nodes))

        if isinstance(factor, Probability):
            inside = given_that(names({factor.node}), names(factor.given))
            return f"E[{inside}]" if factor.node == outcome else f"P({inside})"
        if factor.size <= _LONGEST_INLINE:
            return summation(factor, primes)
        if factor not in named:
            named[factor] = f"Q{len(named) + 1}"
            text = summation(factor, {node: node for node in factor.free})
            definitions.append(
                f"{named[factor]}({', '.join(sorted(factor.free - {outcome}))}) = {text}"
            )
        return f"{named[factor]}({names(factor.free - {outcome})})"

    def summation(factor: Sum, primes: dict[str, str]) -> str:
        own = {node: f"{primes[node]}'" if node in primes else node for node in sorted(factor.over)}
        return f"sum over {', '.join(own.values())} of {whole(factor.body, primes | own)}"

    text = whole(formula, {node: node for node in _free_in(formula) | fixed})
    return "\n  where ".join([text, *definitions])
