"""Influence functions by the chain rule, for estimates that are built in many steps.

A traced array remembers what it was computed from. Going back from an estimate gives its derivative
by every array, and so by every fit or mean, which knows how each row moves it. This is reverse-mode
differentiation, and equals stacking all the estimating equations (Stefanski and Boos 2002).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from causalgraph.data.block import Array, Floats

Back = Callable[[Floats], Floats]  # takes the derivatives by an array, with estimates along axis 0


class Traced:
    """An array with its `inputs`, each with the derivative by it, and the rows' `own` influence."""

    __array_ufunc__ = None  # numpy then leaves `array * traced` to this class

    def __init__(self, values: Any, *inputs: tuple[Traced, Back], own: Back | None = None) -> None:
        self.values: Floats = np.asarray(values)
        self.inputs = [(source, back) for source, back in inputs if not source.is_constant]
        self.own = own
        self.is_constant: bool = not (self.inputs or own)

    def mean(self, weights: Floats | Traced) -> Traced:
        """The weighted mean over the rows."""
        weight = _traced(weights)
        total = weight.values.sum()
        mean = weight.values @ self.values / total

        def by_weight(derivative: Floats) -> Floats:
            return derivative * (self.values - mean) / total  # type: ignore[no-any-return]

        return Traced(
            [mean],
            (self, lambda derivative: derivative * weight.values / total),
            (weight, by_weight),
            own=lambda derivative: by_weight(derivative) * weight.values,
        )

    def sum(self, axes: tuple[int, ...]) -> Traced:
        """The sum along some axes, which stay with a length of 1."""
        total, shape = self.values.sum(axes, keepdims=True), self.values.shape
        return Traced(total, (self, lambda d: np.broadcast_to(d, (len(d), *shape))))

    def __add__(self, other: Traced | Array | float) -> Traced:
        other = _traced(other)
        return Traced(self.values + other.values, self._times(1.0), other._times(1.0))

    def __sub__(self, other: Traced | Array | float) -> Traced:
        other = _traced(other)
        return Traced(self.values - other.values, self._times(1.0), other._times(-1.0))

    def __mul__(self, other: Traced | Array | float) -> Traced:
        other = _traced(other)
        product = self.values * other.values
        return Traced(product, self._times(other.values), other._times(self.values))

    def __truediv__(self, other: Traced) -> Traced:
        return self * other**-1

    def __pow__(self, power: int) -> Traced:
        values = self.values
        return Traced(values**power, (self, lambda d: d * power * values ** (power - 1)))

    def _times(self, factor: Floats | float) -> tuple[Traced, Back]:
        """This array as an input with a given derivative, summed along axes that were broadcast."""
        flat = tuple(axis for axis, length in enumerate(self.values.shape, 1) if length == 1)
        return self, lambda d: (d * factor).sum(flat, keepdims=True) if flat else d * factor


def influences(estimates: Sequence[Traced]) -> Floats:
    """Each row's influence on each of some traced numbers, from one pass back through them all.

    >>> mean = Traced(np.array([1.0, 3.0])).mean(np.ones(2))
    >>> influences([mean, mean * mean]).tolist()
    [[-0.5, 0.5], [-2.0, 2.0]]
    """
    sources, unseen = {}, list(estimates)
    while unseen:
        if (node := unseen.pop()) not in sources:
            sources[node] = [source for source, _ in node.inputs]
            unseen += sources[node]
    seeds = zip(estimates, np.eye(len(estimates)), strict=True)
    derivatives = {each: seed.reshape(-1, *each.values.shape) for each, seed in seeds}
    total = np.zeros((len(estimates), 1))
    for node in reversed(list(TopologicalSorter(sources).static_order())):
        derivative = derivatives.pop(node)
        if node.own:
            total = total + node.own(derivative)
        for source, back in node.inputs:
            derivatives[source] = derivatives.get(source, 0) + back(derivative)
    return total


def _traced(values: Traced | Array | float) -> Traced:
    return values if isinstance(values, Traced) else Traced(values)
