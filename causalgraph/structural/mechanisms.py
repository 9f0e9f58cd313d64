"""Mechanisms: how a node's value arises from its parents and from noise of its own.

A counterfactual takes three steps (Pearl 2009, section 7.1): infer each row's noise (abduction),
set the nodes in `do` (action), and evaluate the mechanisms again with that noise (prediction).
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from causalgraph.data.block import Array, Floats, Ints, Mask
from causalgraph.data.schema import Cells, in_order
from causalgraph.errors import Caveat, DataError, MethodError, listing, suggestion
from causalgraph.graph import Graph
from causalgraph.values import FrozenDict

Formula = float | Callable[..., Any]  # a number, or a function of the node's parents


_ROLES = {
    **dict.fromkeys(["parents", "pa", "p", "d", "df", "data"], "parents"),
    **dict.fromkeys(["noise", "e", "eps"], "noise"),
    **dict.fromkeys(["n", "size"], "n"),
    "rng": "rng",
}
_PROBES = np.linspace(-4, 4, 17)  # where a function must be monotone in its noise
_SECANT_STEPS, _PINNED = 8, 1e-9  # the noise counts as found if it is known to within this
_MOST_DOUBLINGS, _HALVINGS = 40, 56
_TRIES, _ROWS_PER_TRY = 100, 20_000


@dataclass(frozen=True, eq=False)
class Parents:
    """The values of a node's parents in `n` rows."""

    node: str
    columns: Mapping[str, Array]
    n: int

    def take(self, rows: Ints) -> Parents:
        """The chosen rows."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Parents(self.node, columns, len(rows))


class Mechanism(ABC):
    """A structural equation: a node's value as a function of its parents and of noise."""

    assumption = ""  # what a counterfactual assumes, as the end of a sentence that names the node

    def formulas(self) -> Sequence[Formula]:
        """The parts that the user wrote, which may depend on the parents alone."""
        return ()

    @abstractmethod
    def read(self, node: str, values: pd.Series[Any]) -> Array:
        """Values of the node that came from the user, checked."""

    def caveats(self, node: str, values: Array, is_confounded: bool) -> tuple[Caveat, ...]:
        """What to warn of when the node is set to these values. It may refuse instead."""
        return ()

    @abstractmethod
    def draw(self, parents: Parents, rng: Generator) -> Array:
        """A value for each row. The noise does not depend on the parents."""

    @abstractmethod
    def counterfactual(
        self, values: Array, before: Parents, after: Parents, rng: Generator
    ) -> Array:
        """The values `after` the parents change, with the noise that gave `values` `before`."""


class LocationScale(Mechanism):
    """A number: a mean, plus a spread times noise."""

    assumption = "the noise is added to the mean, and a row keeps it, in units of the spread"

    @abstractmethod
    def moments(self, parents: Parents) -> tuple[Floats, Floats]:
        """Each row's mean and spread."""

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
        _require_possible(before, values, (spread > 0) | np.isclose(values, mean))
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

    levels: tuple[Any, ...]  # the possible values

    @abstractmethod
    def probabilities(self, parents: Parents) -> Floats:
        """Each level's chance in each row, or any multiple of a row's chances."""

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
        _require_possible(before, values, rates[own] > 0)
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


def _require_possible(parents: Parents, values: Array, is_possible: Mask) -> None:
    """Raise unless some noise explains every row."""
    if len(rows := np.flatnonzero(~is_possible)):
        given = [f"{name} = {column[rows[0]]}" for name, column in parents.columns.items()]
        raise DataError(
            f"The mechanism of {parents.node!r} could not have given {len(rows):,} of the rows, "
            f"such as {parents.node} = {values[rows[0]]} where {listing(given)}. Correct the rows, "
            "or give the mechanism noise that allows them."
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

    def formulas(self) -> Sequence[Formula]:
        return self.mean, self.sd

    def moments(self, parents: Parents) -> tuple[Floats, Floats]:
        return _numbers(self.mean, parents, "mean"), _numbers(self.sd, parents, "sd", 0)


@dataclass(frozen=True)
class Bernoulli(GumbelMax):
    """1 with this `chance`, a number or a function of the parents, and otherwise 0.

    >>> model = cg.StructuralModel("x -> y", {"x": 0.5, "y": cg.Bernoulli(lambda x: x)})
    >>> model.sample(3, do={"x": 1})["y"].tolist()
    [1, 1, 1]
    """

    chance: Formula = 0.5
    levels = (0, 1)

    def formulas(self) -> Sequence[Formula]:
        return [self.chance]

    def probabilities(self, parents: Parents) -> Floats:
        chance = _numbers(self.chance, parents, "chance")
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
        vars(self).update(chances=FrozenDict(self.chances), levels=in_order(self.chances))

    def formulas(self) -> Sequence[Formula]:
        return list(self.chances.values())

    def probabilities(self, parents: Parents) -> Floats:
        rates = np.array([_numbers(self.chances[k], parents, "chance", 0) for k in self.levels])
        if not rates.any(axis=0).all():
            raise MethodError(
                f"In some rows every level of {parents.node!r} has a chance of 0. Give one more."
            )
        return rates


def as_mechanism(given: Any, node: str, graph: Graph) -> Mechanism:
    """The mechanism that the user's function, distribution, chances or constant stands for."""
    mechanism: Mechanism
    if isinstance(given, Mechanism):
        mechanism = given
    elif isinstance(given, Mapping):
        mechanism = Categorical(given)
    elif hasattr(given, "ppf"):
        from scipy.special import ndtr

        mechanism = Equation(lambda noise: given.ppf(ndtr(noise)))
    elif isinstance(given, Real) or (callable(given) and not isinstance(given, type)):
        mechanism = Equation(given)
    else:
        raise MethodError(
            f"{given!r} cannot be the mechanism of {node!r}. Give a function such as lambda x, "
            "noise: 2 * x + noise, a number, a scipy.stats distribution, or Additive(...), "
            "Bernoulli(...) or Categorical(...). Text is never evaluated."
        )
    parents = graph.parents(node)
    if isinstance(mechanism, Equation):
        _roles_of(mechanism.function, node, parents, graph.nodes)
    for formula in mechanism.formulas():
        roles = set(_roles_of(formula, node, parents, graph.nodes).values())
        if roles & {"noise", "rng"} or not (callable(formula) or isinstance(formula, Real)):
            raise MethodError(
                f"The mechanism of {node!r} draws its own noise, so its parts must be numbers, or "
                f"functions of the parents alone; {formula!r} is neither."
            )
    return mechanism


@dataclass(frozen=True)
class Equation(Mechanism):
    """A function of the parents and of standard normal `noise`, or of a generator, or a number."""

    assumption = "the function is true down to how the noise enters, and a row keeps its noise"

    function: Any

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
        if "rng" in _roles_of(self.function, before.node, list(before.columns)).values():
            raise MethodError(
                f"The mechanism of {before.node!r} draws from rng, so a row's noise cannot be "
                "recovered. Write it as a function of noise, or as Additive, Bernoulli or "
                "Categorical."
            )
        is_text = _call(self.function, before, np.zeros(before.n)).dtype == object
        if not is_text and values.dtype.kind not in "biuf":
            _require_possible(before, values, np.array([isinstance(v, Real) for v in values]))
        abduct = self._noise_by_rejection if is_text else self._noise_by_search
        return self._finite(after, abduct(values, before, rng), None)

    def _finite(self, parents: Parents, noise: Floats, rng: Generator | None) -> Array:
        values = _call(self.function, parents, noise, rng)
        if count := (pd.isna(values) if values.dtype == object else ~np.isfinite(values)).sum():
            raise MethodError(
                f"The mechanism of {parents.node!r} gave {count:,} missing or infinite values. "
                "Make it return a value for every row, whatever its parents and noise."
            )
        return values

    def _excess(self, values: Floats, parents: Parents, noise: Floats | float) -> Floats:
        """How far the function is above each row's value, with this noise."""
        found = _call(self.function, parents, np.broadcast_to(noise, parents.n))
        excess: Floats = found.astype(float, copy=False) - values
        return excess

    def _noise_by_search(self, values: Array, parents: Parents, rng: Generator) -> Floats:
        """The noise that gives each value; a draw from its range, where a range of it does."""
        values = values.astype(float)
        excess = partial(self._excess, values, parents)
        rises = falls = np.zeros(parents.n, bool)
        start = np.zeros(parents.n)
        for probe, (before, after) in zip(_PROBES, pairwise(map(excess, _PROBES)), strict=False):
            rises, falls = rises | (after > before), falls | (after < before)
            start[(before > 0) != (after > 0)] = probe
        if (rises & falls).any():
            raise MethodError(
                f"The mechanism of {parents.node!r} both rises and falls with its noise, so a "
                "row's value does not tell its noise. Write it to be monotone in the noise."
            )
        low = _secant(excess, start, start + _PROBES[1] - _PROBES[0])
        high = low.copy()
        # The secant method is quick, but only bisection finds the ends of a flat stretch.
        is_pinned = np.sign(excess(low - _PINNED)) * np.sign(excess(low + _PINNED)) < 0
        if len(rows := np.flatnonzero(~is_pinned)):
            rest = partial(self._excess, values[rows], parents.take(rows))
            low[rows], high[rows] = _zeros_by_bisection(rest, falls[rows])
        noise = _truncated_normal(low, high, rng)
        slack = 1e-7 * (abs(values) + np.nan_to_num(abs(excess(0.0) + values), posinf=0))
        _require_possible(parents, values, abs(excess(noise)) <= slack)
        return noise

    def _noise_by_rejection(self, values: Array, parents: Parents, rng: Generator) -> Floats:
        """Labels have no order to search in, so noise is drawn until it gives each row's."""
        noise = np.full(parents.n, np.nan)
        for _ in range(_TRIES):
            if not len(rows := np.flatnonzero(np.isnan(noise))):
                break
            rows = np.tile(rows, 1 + max(parents.n, _ROWS_PER_TRY) // len(rows))
            tried = rng.normal(size=len(rows))
            fits = _call(self.function, parents.take(rows), tried) == values[rows]
            noise[rows[fits]] = tried[fits]
        _require_possible(parents, values, ~np.isnan(noise))
        return noise


def _secant(excess: Callable[[Floats], Floats], last: Floats, now: Floats) -> Floats:
    """Where the secant method leads in each row, which is a zero if the function is smooth."""
    before = excess(last)
    for _ in range(_SECANT_STEPS):
        after = excess(now)
        with np.errstate(all="ignore"):
            step = after * (now - last) / (after - before)
        step = np.where(np.isfinite(step), step, 0).clip(-1, 1)
        last, before, now = now, after, now - step
        if abs(step).max() < _PINNED:
            break
    return now


def _zeros_by_bisection(excess: Callable[[Floats], Floats], falls: Mask) -> tuple[Floats, Floats]:
    """The least and the greatest noise at which a monotone function is zero, in each row."""
    reach = np.full(len(falls), 8.0)
    for _ in range(_MOST_DOUBLINGS):
        first, last = excess(-reach), excess(reach)
        if not (is_short := np.sign(first) * np.sign(last) > 0).any():
            break
        reach[is_short] *= 2
    sign = np.where(falls | (last < first), -1, 1)

    def crossing(is_past: np.ufunc) -> tuple[Floats, Floats]:
        before, step = -reach, 2 * reach
        for _ in range(_HALVINGS):
            step = step / 2
            middle = before + step
            before = np.where(is_past(sign * excess(middle), 0), before, middle)
        return before, np.maximum(before + step, np.nextafter(before, np.inf))

    low = crossing(np.greater_equal)[1]
    return low, np.maximum(low, crossing(np.greater)[0])


def _truncated_normal(low: Floats, high: Floats, rng: Generator) -> Floats:
    """Standard normal draws, each held to its own range."""
    from scipy.special import ndtr, ndtri

    side = np.where(low > 0, -1, 1)  # the lower tail keeps its precision
    start, end = ndtr(side * low), ndtr(side * high)
    drawn = side * ndtri(start + rng.random(len(low)) * (end - start))
    return drawn.clip(low, high)


def _roles_of(
    function: Any, node: str, parents: Sequence[str], nodes: Sequence[str] = ()
) -> dict[str, str]:
    """What each parameter of a function is given: a "parent", or one of the values of `_ROLES`.

    A name such as `e` that is among the graph's `nodes` means that node, and so must be a parent.
    """
    if not callable(function):
        return {}
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = None
    if parameters is None or any(
        each.kind in (each.VAR_POSITIONAL, each.POSITIONAL_ONLY) for each in parameters
    ):
        raise MethodError(
            f"The mechanism of {node!r} has no named parameters. Wrap it in a function whose "
            "parameters are named for the node's parents, such as lambda x, noise: x + noise."
        )
    roles: dict[str, str] = {}
    for each in parameters:
        name, is_needed = each.name, each.default is each.empty
        if each.kind == each.VAR_KEYWORD:
            roles |= dict.fromkeys(parents, "parent")
        elif name in parents:
            roles[name] = "parent"
        elif name in _ROLES and name not in nodes and (is_needed or name in ("noise", "rng")):
            roles[name] = _ROLES[name]
        elif is_needed:
            raise MethodError(
                f"The mechanism of {node!r} takes {name!r}, which is not one of its parents "
                f"({listing(parents, 12) or 'it has none'}).{suggestion(name, parents)} Add the "
                "edge to the graph, or call the parameter noise, rng, n or parents."
            )
    return roles


def _call(
    function: Any,
    parents: Parents,
    noise: Floats | None = None,
    rng: np.random.Generator | None = None,
) -> Array:
    """A function's value, or a constant, for every row."""
    node, n, columns = parents.node, parents.n, parents.columns
    # Copies, since a function such as `x += noise` would otherwise change another node.
    supply: dict[str, Callable[[], Any]] = {
        "parents": lambda: pd.DataFrame(columns, pd.RangeIndex(n)),
        "noise": lambda: np.array(noise),
        "n": lambda: n,
        "rng": lambda: _RowwiseGenerator(rng, n),
    }
    arguments = {
        name: columns[name].copy() if role == "parent" else supply[role]()
        for name, role in _roles_of(function, node, list(columns)).items()
    }
    try:
        with np.errstate(all="ignore"):
            values = np.asarray(function(**arguments) if callable(function) else function)
    except Exception as error:  # the user's own code can raise anything
        raise MethodError(
            f"The mechanism of {node!r} failed with {type(error).__name__}: {error} It is given "
            "whole columns as numpy arrays, so use numpy's functions, and np.where in place of if."
        ) from error
    if values.shape not in [(), (n,)]:
        raise MethodError(
            f"The mechanism of {node!r} gave an array of shape {values.shape} for {n:,} rows. It "
            "must give one value for each row."
        )
    return np.broadcast_to(values, n).astype(object if values.dtype.kind == "U" else values.dtype)


def _numbers(function: Any, parents: Parents, what: str, least: float = -np.inf) -> Floats:
    """As `_call`, for something that must be a finite number of at least `least`."""
    values = _call(function, parents)
    if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values >= least)).all():
        bound = f" of at least {least:g}" if least > -np.inf else ""
        raise MethodError(
            f"The {what} of {parents.node!r} must be a finite number{bound} in every row. "
            "Correct its mechanism."
        )
    return values.astype(float)


@dataclass(frozen=True)
class _RowwiseGenerator:
    """A generator whose single draws become one for each row, lest all rows share them."""

    rng: np.random.Generator | None
    n: int

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self.rng, name)

        def draw(*args: Any, **options: Any) -> Any:
            values = method(*args, **options)
            is_single = values is not None and np.ndim(values) == 0
            return method(*args, **options | {"size": self.n}) if is_single else values

        return draw
