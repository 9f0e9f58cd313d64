"""Calling a user's function on whole columns, with the arguments that it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints
from causalgraph.errors import MethodError, listing, suggestion

_ROLES = {
    **dict.fromkeys(["parents", "pa", "p", "d", "df", "data"], "parents"),
    **dict.fromkeys(["noise", "e", "eps"], "noise"),
    **dict.fromkeys(["n", "size"], "n"),
    "rng": "rng",
}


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


def roles_of(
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


def call(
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
        for name, role in roles_of(function, node, list(columns)).items()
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


def numbers(function: Any, parents: Parents, what: str, least: float = -np.inf) -> Floats:
    """As `call`, for something that must be a finite number of at least `least`."""
    values = call(function, parents)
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
