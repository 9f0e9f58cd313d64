"""Formulas of conditional probabilities, simplified by a graph's independencies as they are built.

A formula is a product of powers of factors, so equal factors above and below the line cancel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cache

from causalgraph.graph.d_separation import d_connected
from causalgraph.graph.dag import Dag
from causalgraph.parallel import cached_property

_LONGEST_INLINE = 40  # probabilities in a sum; a longer one is named, and spelt out only once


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
        return free_in(self.body) - self.over

    @cached_property
    def size(self) -> int:
        """The number of probabilities in it."""
        return sum(factor.size for factor, _ in self.body)


Factor = Probability | Sum
Formula = frozenset[tuple[Factor, int]]  # factors with their powers


def free_in(formula: Formula) -> frozenset[str]:
    """The variables that a formula depends on."""
    return frozenset().union(*(factor.free for factor, _ in formula))


def product(formulas: Iterable[Formula], over: Formula = frozenset()) -> Formula:
    """The product of some formulas, divided by another."""
    powers = Counter({factor: -power for factor, power in over})
    for formula in formulas:
        powers.update(dict(formula))
    return frozenset((factor, power) for factor, power in powers.items() if power)


class Algebra:
    """Builds formulas on the measured nodes of a graph, which are in causal `order`."""

    def __init__(self, dag: Dag, order: Sequence[str]) -> None:
        self.dag, self.rank = dag, {node: place for place, node in enumerate(order)}
        self._eliminated = cache(self._eliminate)

    def probability(self, node: str, given: Set[str]) -> Formula:
        """P(node | given), less the conditions that make no difference."""
        needed = frozenset(d_connected(self.dag, [node], given) & given)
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
        given = free_in(own) - nodes
        # The factors may be one joint probability by the chain rule, whose margin is then known.
        return self._joint(nodes - {name}, given) if own == self._joint(nodes, given) else None

    def _joint(self, nodes: Set[str], given: Set[str]) -> Formula:
        chain = sorted(nodes, key=self.rank.__getitem__)
        return product(self.probability(n, given | set(chain[:i])) for i, n in enumerate(chain))


def _sum(name: str, body: Formula) -> Formula:
    """The sum over a variable, joined with an inner one unless their variables would clash."""
    inner = [each for each in body if isinstance(each[0], Sum) and each[1] == 1]
    rest, over = body.difference(inner), frozenset([name])
    if len(inner) == 1 and isinstance(only := inner[0][0], Sum) and not only.over & free_in(rest):
        over, body = over | only.over, product([rest, only.body])
    return frozenset([(Sum(over, body), 1)])


def spelled(formula: Formula, outcome: str, fixed: Set[str]) -> str:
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
            inside = " | ".join(filter(None, [names({factor.node}), names(factor.given)]))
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

    text = whole(formula, {node: node for node in free_in(formula) | fixed})
    return "\n  where ".join([text, *definitions])
