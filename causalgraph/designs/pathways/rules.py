"""Plans as users write them: for each treatment a level, a rule or a function of the history.

A rule is a table of plain values, and is never evaluated as code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Mask
from causalgraph.data.sample import Sample
from causalgraph.data.schema import survey
from causalgraph.data.source import Source
from causalgraph.data.treatment import Levels, choose_arms
from causalgraph.errors import DataError, MethodError, listing, suggestion
from causalgraph.estimators.method import Options, as_doses

Pair = tuple[Any, Any]  # what the control plan and the treated plan say of one treatment

_TESTS = {"above": np.greater, "below": np.less, "is": np.equal}
_KEYS = ("when", *_TESTS, "then", "otherwise", "once")


def read_plans(options: Options, count: int) -> list[Pair]:
    """Both plans' items for each of `count` treatments; None stands for the default."""
    plans = []
    for keyword in ("control", "treated"):
        given = getattr(options, keyword)
        items = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * count
        if len(items) != count:
            raise MethodError(
                f"{keyword} has {len(items)} items, and the plan has {count} steps. Give a level "
                "or a rule for each, or one alone for all."
            )
        plans.append([_checked(item) for item in items])
    return list(zip(*plans, strict=True))


def _checked(item: Any) -> Any:
    example = "A rule reads as {'when': 'cd4', 'below': 350}."
    if not isinstance(item, Mapping):
        if not (item is None or callable(item) or np.isscalar(item)):
            raise MethodError(f"{item!r:.60} is no level, rule or function. {example}")
        return item
    if unknown := [key for key in item if key not in _KEYS]:
        raise MethodError(
            f"A rule has no key {unknown[0]!r}.{suggestion(unknown[0], _KEYS)} Its keys are "
            f"{listing(_KEYS)}."
        )
    limits = [item[key] for key in ("above", "below") if key in item]
    if not isinstance(item.get("when"), str) or not (limits or "is" in item):
        raise MethodError(f"The rule {item!r} lacks its column or its test. {example}")
    if not all(isinstance(limit, Real) and limit == limit for limit in limits):
        raise MethodError(f"The limit in the rule {item!r} is not a number. {example}")
    if not isinstance(item.get("once", False), bool):
        raise MethodError(f"once must be true or false in the rule {item!r}.")
    return item


def is_rule(item: Any) -> bool:
    """Whether a plan's item depends on the history."""
    return isinstance(item, Mapping) or callable(item)


def decoded(sample: Sample, block: Block, name: str) -> Array:
    """A column as the user's data hold it."""
    values = block.columns[name]
    return pd.Index(sample.levels[name]).to_numpy()[values] if name in sample.levels else values


@dataclass(frozen=True)
class Treatment:
    """A treatment's arms, none for a dose, and the meaning of a plan's items for it."""

    levels: Levels
    arms: tuple[Any, ...]
    named: Pair  # a level that each plan names, if any does

    @staticmethod
    def read(source: Source, options: Options, name: str, pairs: list[Pair]) -> Treatment:
        """The treatment in a column, of which the plans say these things."""
        table = source.table([name])
        said = name in options.categorical, name in options.amounts
        levels = Levels(name, survey(table, [name], {name})[2][name], table.info[name], *said)
        control, treated = (
            next((item for item in plan if not is_rule(item)), None)
            for plan in zip(*pairs, strict=True)
        )
        return Treatment(levels, choose_arms(levels, None, None, True)[0], (control, treated))

    def codes(self, values: Array) -> Array:
        """The arms' codes of some levels, or the doses themselves."""
        places, distinct = pd.factorize(values, use_na_sentinel=False)
        if not self.arms:
            return as_doses(distinct.tolist(), self.levels.name)[places]
        found = [self.levels.require(level, "treatment") for level in distinct.tolist()]
        return np.array([self.arms.index(level) for level in found])[places]

    def default(self, is_treated: bool) -> Any:
        """The level that counts as treated, or as untreated."""
        if len(self.arms) != 2:
            raise DataError(
                f"The treatment {self.levels.name!r} has {self.levels} as its values, so no plan "
                "is the obvious one. Name its value in both treated= and control=, and in a rule's "
                "'then' and 'otherwise'."
            )
        try:
            return choose_arms(self.levels, None, None, False)[0][is_treated]
        except DataError:  # the labels do not tell, but a plan may
            return choose_arms(self.levels, self.named[1], self.named[0], False)[0][is_treated]

    def settled(self, item: Any, is_treated: bool) -> Any:
        """An item with its defaults filled in."""
        if not isinstance(item, Mapping):
            return self.default(is_treated) if item is None else item
        absent = {key: key == "then" for key in ("then", "otherwise") if key not in item}
        return {**item, **{key: self.default(is_on) for key, is_on in absent.items()}}

    def assigned(self, item: Any, sample: Sample, last: Array | None) -> Array:
        """The arm or dose that a settled item gives each row, after its `last` treatment."""
        block = sample.whole("A plan")
        if isinstance(item, Mapping):
            holds = _holds(item, sample, block)
            if item.get("once") and last is not None:
                holds |= last == self.levels.find(item["then"])
            return self.codes(np.array([item["otherwise"], item["then"]], object)).take(1 * holds)
        if not callable(item):
            return np.repeat(self.codes(np.array([item], object)), len(block))
        history = pd.DataFrame({n: decoded(sample, block, n) for n in sample.covariates}, block.row)
        try:
            given = item(history)
        except (KeyError, AttributeError) as error:
            raise MethodError(
                f"The function for {self.levels.name} failed with {error!r}. It can read only what "
                f"is known before that treatment: {listing(sample.covariates, 20) or 'nothing'}."
            ) from error
        if np.shape(given) not in ((), (len(block),)):
            raise MethodError(
                f"The function for {self.levels.name} must give a level for each row."
            )
        return self.codes(np.broadcast_to(np.asarray(given), len(block)))


def _holds(rule: Mapping[str, Any], sample: Sample, block: Block) -> Mask:
    """Where a rule's tests hold: nowhere, if its column is from before the first period."""
    name = rule["when"]
    holds = np.full(len(block), name in sample.covariates)
    for key in filter(rule.__contains__, _TESTS if name in sample.covariates else ()):
        values, labels = decoded(sample, block, name), sample.levels.get(name, ())
        if not (
            rule[key] in labels
            if key == "is" and labels
            else values.dtype.kind in "biuf" and isinstance(rule[key], Real)
        ):
            raise DataError(
                f"The rule {dict(rule)!r} does not suit {name!r}, which holds "
                f"{listing(map(repr, labels)) or 'numbers'}. Test a level with 'is', and a number "
                "with 'above' or 'below'."
            )
        holds &= values == rule[key] if key == "is" else _TESTS[key](values, rule[key])
    return holds


def in_words(name: str, item: Any) -> str:
    """A settled item as a phrase.

    >>> in_words("a", {"when": "cd4", "below": 350, "then": 1, "otherwise": 0})
    'a = 1 when cd4 is below 350, else 0'
    """
    if callable(item):
        return f"{name} by the function {getattr(item, '__name__', type(item).__name__)}"
    if not isinstance(item, Mapping):
        return f"{name} = {item}"
    tests = " and ".join(f"{key} {item[key]}".removeprefix("is ") for key in _TESTS if key in item)
    when = "from when" if item.get("once") else "when"
    return f"{name} = {item['then']} {when} {item['when']} is {tests}, else {item['otherwise']}"
