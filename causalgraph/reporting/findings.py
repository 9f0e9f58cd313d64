"""What a report is made from."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from causalgraph.errors import CausalGraphError, MethodError
from causalgraph.estimators.effect import Effect, adjusted_p_values
from causalgraph.estimators.method import Method
from causalgraph.refutation.check import Verdicts
from causalgraph.refutation.sensitivity import Sensitivity
from causalgraph.targeting.heterogeneity import Heterogeneity
from causalgraph.targeting.policy import Policy

T = TypeVar("T")

# Those that can move a number.
_PACKAGES = ("causalgraph", "numpy", "scipy", "pandas", "pyarrow", "networkx", "scikit-learn")


@dataclass(frozen=True, eq=False)
class Finding:
    """An effect under its name, with whatever was done to test it."""

    name: str
    effect: Effect
    verdicts: Verdicts | None = None
    sensitivity: Sensitivity | None = None
    p_adjusted: float | None = None  # for the number of outcomes
    heterogeneity: Heterogeneity | None = None
    policy: Policy | None = None


@dataclass(frozen=True)
class Origin:
    """The study file behind a report, and the names and hashes of the files that it reads."""

    name: str
    text: str
    files: Sequence[Mapping[str, str | None]]


def gather(
    effects: object,
    verdicts: object,
    sensitivity: object,
    heterogeneity: object = None,
    policy: object = None,
) -> list[Finding]:
    """The findings in the arguments of `report`."""
    names = list(effects) if isinstance(effects, Mapping) else None
    listed = _one_each(effects, Effect, names, "effects")
    if not listed or None in listed:
        raise MethodError("report needs an effect from cg.estimate, or a list or dict of them.")
    tests = [
        _one_each(verdicts, Verdicts, names, "verdicts", len(listed)),
        _one_each(sensitivity, Sensitivity, names, "sensitivity", len(listed)),
        _one_each(heterogeneity, Heterogeneity, names, "heterogeneity", len(listed)),
        _one_each(policy, Policy, names, "policy", len(listed)),
    ]
    given = [None] * len(listed) if names is None else list(map(str, names))
    outcomes = [each.outcome_label for each in listed] if names is None else None
    named = labels([each.method for each in listed], given, outcomes)
    adjusted: Sequence[float | None] = adjusted_p_values(listed) or (None,) * len(listed)
    return list(map(Finding, named, listed, tests[0], tests[1], adjusted, tests[2], tests[3]))


def labels(
    methods: Sequence[Method], given: Sequence[str | None], outcomes: Sequence[str] | None = None
) -> list[str]:
    """The given names, or else the methods'; one that recurs is numbered.

    Several outcomes go before them, or stand alone if the names are all the same.

    >>> labels([cg.DoublyRobust()] * 3, [None, "Main", None])
    ['Doubly robust', 'Main', 'Doubly robust (2)']
    """
    seen: Counter[str] = Counter()
    found, names = [], [name or in_words(m.name) for m, name in zip(methods, given, strict=True)]
    if outcomes and len(set(outcomes)) > 1:
        ends = [f": {name}" * (len(set(names)) > 1) for name in names]
        names = [outcome + end for outcome, end in zip(outcomes, ends, strict=True)]
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return found


def if_any(ask: Callable[[], T]) -> T | None:
    """A detail of an effect, or None if its design or its data cannot give it."""
    try:
        return ask()
    except CausalGraphError:
        return None


def in_words(name: str) -> str:
    """A snake-case name as a heading."""
    return name.replace("_", " ").capitalize().replace(" did", " DiD")


def versions() -> dict[str, str]:
    """The versions of Python and of the installed packages that a result depends on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _one_each(
    given: object, kind: type, names: list[Any] | None, argument: str, count: int | None = None
) -> list[Any]:
    """A value or None for each effect, from a list, a dict by name, or the first effect's alone."""
    if given is None or isinstance(given, kind):
        return [given, *[None] * ((count or 1) - 1)]
    if isinstance(given, Mapping) and names is not None and set(given) <= set(names):
        given = [given.get(name) for name in names]
    values = list(given) if isinstance(given, Iterable) else [given]
    if count not in (None, len(values)) or not all(isinstance(v, kind | None) for v in values):
        raise MethodError(
            f"{argument} must be one {kind.__name__} object, or a list or dict with one for each "
            "effect. A file's name is given as path=, and a curve as dose_response=."
        )
    return values
