"""A user's plain function as a mechanism, and the search for the noise behind its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from causalgraph.data.block import Array, Floats, Mask
from causalgraph.errors import MethodError
from causalgraph.graph import Graph
from causalgraph.structural.calling import Parents, call, roles_of
from causalgraph.structural.mechanisms import Categorical, Mechanism, require_possible

_PROBES = np.linspace(-4, 4, 17)  # where the function must be monotone in its noise
_MOST_DOUBLINGS = 40
_HALVINGS = 56
_TRIES, _ROWS_PER_TRY = 100, 20_000


def as_mechanism(given: Any, node: str, graph: Graph) -> Mechanism:
    """The mechanism that the user's function, distribution, chances or constant stands for."""
    from scipy.special import ndtr

    mechanism: Mechanism
    if isinstance(given, Mechanism):
        mechanism = given
    elif isinstance(given, Mapping):
        mechanism = Categorical(given)
    elif hasattr(given, "ppf"):
        mechanism = Equation(lambda noise: given.ppf(ndtr(noise)))
    elif isinstance(given, Real) or (callable(given) and not isinstance(given, type)):
        mechanism = Equation(given)
    else:
        raise MethodError(
            f"{given!r} cannot be the mechanism of {node!r}. Give a function such as lambda x, "
            "noise: 2 * x + noise, a number, a scipy.stats distribution, or Additive(...), "
            "Bernoulli(...) or Categorical(...). Text is never evaluated."
        )
    mechanism.check(node, graph)
    return mechanism


@dataclass(frozen=True)
class Equation(Mechanism):
    """A function of the parents and of standard normal `noise`, or of a generator, or a number."""

    assumption = "the function is true down to how the noise enters, and a row keeps its noise"

    function: Any

    def check(self, node: str, graph: Graph) -> None:
        roles_of(self.function, node, graph.parents(node), graph.nodes)

    def read(self, node: str, values: pd.Series[Any]) -> Array:
        return values.infer_objects().to_numpy()

    def draw(self, parents: Parents, rng: Generator) -> Array:
        noise, own_seed = rng.spawn(1)[0].normal(size=parents.n), rng.integers(2**63)
        values, again = (
            self._finite(parents, noise, np.random.default_rng(own_seed)) for _ in range(2)
        )
        if not np.array_equal(values, again):
            raise MethodError(
                f"The mechanism of {parents.node!r} draws random numbers of its own, which no seed "
                "could repeat. Give it a parameter named noise or rng, and use that."
            )
        return values

    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        if "rng" in roles_of(self.function, before.node, list(before.columns)).values():
            raise MethodError(
                f"The mechanism of {before.node!r} draws from rng, so a row's noise cannot be "
                "recovered. Write it as a function of noise, or as Additive, Bernoulli or "
                "Categorical."
            )
        is_text = call(self.function, before, np.zeros(before.n)).dtype == object
        if not is_text and values.dtype.kind not in "biuf":
            require_possible(before, values, np.array([isinstance(v, Real) for v in values]))
        abduct = self._noise_by_rejection if is_text else self._noise_by_bisection
        return self._finite(after, abduct(values, before, rng), None)

    def _finite(self, parents: Parents, noise: Floats, rng: Generator | None) -> Array:
        values = call(self.function, parents, noise, rng)
        if count := (pd.isna(values) if values.dtype == object else ~np.isfinite(values)).sum():
            raise MethodError(
                f"The mechanism of {parents.node!r} gave {count:,} missing or infinite values. "
                "Make it return a value for every row, whatever its parents and noise."
            )
        return values

    def _noise_by_bisection(self, values: Array, parents: Parents, rng: Generator) -> Floats:
        """The noise that gives each value; a draw from its range, where a range of it does."""
        values = values.astype(float)

        def at(noise: Floats | float) -> Floats:
            return call(self.function, parents, np.broadcast_to(noise, parents.n)).astype(float)

        rises = falls = np.zeros(parents.n, bool)
        for before, after in pairwise(map(at, _PROBES)):
            rises, falls = rises | (after > before), falls | (after < before)
        reach = np.full(parents.n, 8.0)
        for _ in range(_MOST_DOUBLINGS):
            first, last = at(-reach), at(reach)
            is_short = (np.minimum(first, last) > values) | (np.maximum(first, last) < values)
            if not is_short.any():
                break
            reach[is_short] *= 2
        if (rises & falls).any():
            raise MethodError(
                f"The mechanism of {parents.node!r} both rises and falls with its noise, so a "
                "row's value does not tell its noise. Write it to be monotone in the noise."
            )
        sign = np.where(falls | (last < first), -1, 1)
        low = _bisect(lambda noise: sign * (at(noise) - values) >= 0, reach)[1]
        high = _bisect(lambda noise: sign * (at(noise) - values) > 0, reach)[0]
        noise = _truncated_normal(low, np.maximum(low, high), rng)
        slack = 1e-7 * (abs(values) + np.nan_to_num(abs(at(0.0)), posinf=0))
        require_possible(parents, values, abs(at(noise) - values) <= slack)
        return noise

    def _noise_by_rejection(self, values: Array, parents: Parents, rng: Generator) -> Floats:
        """Labels have no order to search in, so noise is drawn until it gives each row's."""
        noise = np.full(parents.n, np.nan)
        for _ in range(_TRIES):
            if not len(rows := np.flatnonzero(np.isnan(noise))):
                break
            rows = np.tile(rows, 1 + max(parents.n, _ROWS_PER_TRY) // len(rows))
            tried = rng.normal(size=len(rows))
            fits = call(self.function, parents.take(rows), tried) == values[rows]
            noise[rows[fits]] = tried[fits]
        require_possible(parents, values, ~np.isnan(noise))
        return noise


def _bisect(is_past: Callable[[Floats], Mask], reach: Floats) -> tuple[Floats, Floats]:
    """By bisection, the noise just before and just after the point where `is_past` turns true."""
    low, step = -reach, 2 * reach
    for _ in range(_HALVINGS):
        step = step / 2
        middle = low + step
        low = np.where(is_past(middle), low, middle)
    return low, np.maximum(low + step, np.nextafter(low, np.inf))


def _truncated_normal(low: Floats, high: Floats, rng: Generator) -> Floats:
    """Standard normal draws, each held to its own range."""
    from scipy.special import ndtr, ndtri

    side = np.where(low > 0, -1, 1)  # the lower tail keeps its precision
    start, end = ndtr(side * low), ndtr(side * high)
    drawn = side * ndtri(start + rng.random(len(low)) * (end - start))
    return drawn.clip(low, high)
