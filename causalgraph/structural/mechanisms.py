"""Mechanisms: how a node's value arises from its parents and from noise of its own.

A counterfactual takes three steps (Pearl 2009, section 7.1): infer each row's noise (abduction),
set the nodes in `do` (action), and evaluate the mechanisms again with that noise (prediction).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from causalgraph.data.block import Array, Floats, Ints, Mask
from causalgraph.data.schema import Cells, in_order
from causalgraph.errors import Caveat, DataError, MethodError, listing, suggestion
from causalgraph.graph import Graph
from causalgraph.structural.calling import Parents, numbers, roles_of
from causalgraph.values import FrozenDict

Formula = float | Callable[..., Any]  # a number, or a function of the node's parents


class Mechanism:
    """A structural equation: a node's value as a function of its parents and of noise."""

    @property
    def assumption(self) -> str:
        """What a counterfactual assumes, as the end of a sentence that names the node."""
        raise NotImplementedError

    def check(self, node: str, graph: Graph) -> None:
        """Raise unless this can be the mechanism of this node of the graph."""

    def read(self, node: str, values: pd.Series[Any]) -> Array:
        """Values of the node that came from the user, checked."""
        raise NotImplementedError

    def caveats(self, node: str, values: Array, is_confounded: bool) -> tuple[Caveat, ...]:
        """What to warn of when the node is set to these values. It may refuse instead."""
        return ()

    def draw(self, parents: Parents, rng: Generator) -> Array:
        """A value for each row. The noise does not depend on the parents."""
        raise NotImplementedError

    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        """The values `after` the parents change, with the noise that gave `values` `before`."""
        raise NotImplementedError


class LocationScale(Mechanism):
    """A number: a mean, plus a spread times noise."""

    @property
    def assumption(self) -> str:
        return "the noise is added to the mean, and a row keeps it, in units of the spread"

    def moments(self, parents: Parents) -> tuple[Floats, Floats]:
        """Each row's mean and spread."""
        raise NotImplementedError

    def draw_noise(self, n: int, rng: Generator) -> Floats:
        """Fresh noise."""
        return rng.normal(size=n)

    def read(self, node: str, values: pd.Series[Any]) -> Array:
        found = Cells(values).numbers()
        if (is_text := np.isnan(found)).any():
            raise DataError(f"{node!r} is a number, and cannot be {values[is_text].iloc[0]!r}.")
        return found

    def draw(self, parents: Parents, rng: Generator) -> Array:
        mean, spread = self.moments(parents)
        return mean + spread * self.draw_noise(parents.n, rng)

    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        (mean, spread), (new_mean, new_spread) = self.moments(before), self.moments(after)
        require_possible(before, values, (spread > 0) | np.isclose(values, mean))
        # A row without spread says nothing of its noise.
        noise = np.divide(values - mean, spread, self.draw_noise(before.n, rng), where=spread > 0)
        return new_mean + new_spread * noise


class GumbelMax(Mechanism):
    """A category under the Gumbel-max model (Oberst and Sontag 2019), which needs no order.

    Each level has an exponential waiting time, with its probability as the rate, and the shortest
    wins.
    """

    assumption = (
        "a row changes level only for one whose chance has risen relative to its own; the noise is "
        "drawn from what the row's level reveals of it"
    )

    @property
    def levels(self) -> tuple[Any, ...]:
        """The possible values."""
        raise NotImplementedError

    def probabilities(self, parents: Parents) -> Floats:
        """Each level's chance in each row, or any multiple of a row's chances."""
        raise NotImplementedError

    def read(self, node: str, values: pd.Series[Any]) -> Array:
        return self._labels(level_codes(node, values, self.levels))

    def draw(self, parents: Parents, rng: Generator) -> Array:
        times = rng.exponential(size=(parents.n, len(self.levels))).T
        return self._labels((self.probabilities(parents) / times).argmax(axis=0))

    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        own = level_codes(before.node, values, self.levels), np.arange(before.n)
        rates = self.probabilities(before)
        require_possible(before, values, rates[own] > 0)
        # Exponential times have no memory: the losers' start afresh at the winner's time.
        fresh = rng.exponential(size=rates.shape)
        winner, fresh[own] = fresh[own], 0
        times = rates / rates.sum(axis=0) * winner + fresh
        return self._labels((self.probabilities(after) / times).argmax(axis=0))

    def _labels(self, codes: Ints) -> Array:
        return pd.Series(self.levels).to_numpy()[codes]


def level_codes(node: str, values: Array | pd.Series[Any], levels: Sequence[Any]) -> Ints:
    """Each value's place among a node's levels."""
    column = pd.Series(values)
    codes = Cells(column).mapped({level: code for code, level in enumerate(levels)}, -1)
    if unknown := column[codes < 0].head(1).tolist():
        raise DataError(
            f"{node!r} has no level {unknown[0]!r}.{suggestion(unknown[0], levels)} Its levels are "
            f"{listing(map(repr, levels), 12)}."
        )
    return codes


def require_possible(parents: Parents, values: Array, is_possible: Mask) -> None:
    """Raise unless some noise explains every row."""
    if len(rows := np.flatnonzero(~is_possible)):
        given = [f"{name} = {column[rows[0]]}" for name, column in parents.columns.items()]
        raise DataError(
            f"The mechanism of {parents.node!r} could not have given {len(rows):,} of the rows, "
            f"such as {parents.node} = {values[rows[0]]} where {listing(given)}. Correct the rows, "
            "or give the mechanism noise that allows them."
        )


def _require_formulas(formulas: Sequence[Any], node: str, graph: Graph) -> None:
    for formula in formulas:
        roles = set(roles_of(formula, node, graph.parents(node), graph.nodes).values())
        if roles & {"noise", "rng"} or not (callable(formula) or isinstance(formula, Real)):
            raise MethodError(
                f"The mechanism of {node!r} draws its own noise, so its parts must be numbers, or "
                f"functions of the parents alone; {formula!r} is neither."
            )


@dataclass(frozen=True)
class Additive(LocationScale):
    """`mean` plus normal noise with the standard deviation `sd`; either may be a function.

    >>> model = cg.StructuralModel("x -> y", {"x": 1, "y": cg.Additive(lambda x: 2 * x)})
    >>> model.counterfactual({"x": 1, "y": 2.5}, do={"x": 3})["y"].item()
    6.5
    """

    mean: Formula = 0.0
    sd: Formula = 1.0

    def check(self, node: str, graph: Graph) -> None:
        _require_formulas([self.mean, self.sd], node, graph)

    def moments(self, parents: Parents) -> tuple[Floats, Floats]:
        return numbers(self.mean, parents, "mean"), numbers(self.sd, parents, "sd", 0)


@dataclass(frozen=True)
class Bernoulli(GumbelMax):
    """1 with this `chance`, a number or a function of the parents, and otherwise 0.

    >>> model = cg.StructuralModel("x -> y", {"x": 0.5, "y": cg.Bernoulli(lambda x: x)})
    >>> model.sample(3, do={"x": 1})["y"].tolist()
    [1, 1, 1]
    """

    chance: Formula = 0.5

    @property
    def levels(self) -> tuple[Any, ...]:
        return (0, 1)

    def check(self, node: str, graph: Graph) -> None:
        _require_formulas([self.chance], node, graph)

    def probabilities(self, parents: Parents) -> Floats:
        chance = numbers(self.chance, parents, "chance")
        if (abs(chance - 0.5) > 0.5).any():
            raise MethodError(
                f"The chance of {parents.node!r} runs from {chance.min():g} to {chance.max():g}. "
                "Keep it within 0 to 1, for example with 1 / (1 + np.exp(-score))."
            )
        return np.array([1 - chance, chance])


@dataclass(frozen=True)
class Categorical(GumbelMax):
    """One of several levels, in proportion to their `chances`: numbers, or functions of parents.

    >>> colour = cg.Categorical({"red": 1, "blue": lambda x: x > 0})
    >>> cg.StructuralModel("x -> c", {"x": 0, "c": colour}).sample(2)["c"].tolist()
    ['red', 'red']
    """

    chances: Mapping[Any, Formula]

    def __post_init__(self) -> None:
        if not isinstance(self.chances, Mapping) or not self.chances:
            raise MethodError(
                "Categorical takes each level's chance, as in {'a': 0.2, 'b': 0.8}, not "
                f"{self.chances!r}."
            )
        object.__setattr__(self, "chances", FrozenDict(self.chances))

    @property
    def levels(self) -> tuple[Any, ...]:
        return in_order(self.chances)

    def check(self, node: str, graph: Graph) -> None:
        _require_formulas(list(self.chances.values()), node, graph)

    def probabilities(self, parents: Parents) -> Floats:
        rates = np.array([numbers(self.chances[k], parents, "chance", 0) for k in self.levels])
        if not rates.any(axis=0).all():
            raise MethodError(
                f"In some rows every level of {parents.node!r} has a chance of 0. Give one more."
            )
        return rates
