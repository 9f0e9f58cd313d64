"""The ID algorithm's formula, with the shares and means of the sample's cells plugged in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, reduce
from math import prod
from operator import mul
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Mask, sums_by
from causalgraph.data.roles import choose_arms
from causalgraph.data.sample import Sample
from causalgraph.designs.plans import (
    PLANS,
    Treatment,
    decoded,
    in_words,
    is_rule,
    read_plans,
    read_units,
    with_treatment,
)
from causalgraph.errors import Caveat, DataError, MethodError, OverlapError, listing
from causalgraph.estimators.iterated import TracedFit
from causalgraph.estimators.method import Method, Request
from causalgraph.identification.general import Factor, Formula, Probability
from causalgraph.inference.traced import Traced

_MOST_NUMBERS = 20  # different ones, in a column that is not declared a category
_MOST_CELLS = 2**22
_FEW_ROWS = 5  # in a cell (Cochran 1954)


@dataclass(frozen=True)
class PlugIn(Method):
    """A general formula, with each probability and mean taken from the cells of the sample.

    It is the default for a general estimand. Every column but the outcome must hold categories.

    >>> data = pd.DataFrame({"t": [0, 1] * 6, "y": range(12)})
    >>> estimand = cg.identify(cg.Graph("t -> y"), "t", "y", strategy="general")
    >>> round(cg.estimate(estimand, data, cg.PlugIn()).value, 6)
    1.0
    """

    strategies: ClassVar[tuple[str, ...]] = ("general",)
    targets: ClassVar[tuple[str, ...]] = ("ate",)
    checks: ClassVar[tuple[str, ...]] = ("implications",)

    def describe(self) -> str:
        return (
            "The formula of the ID algorithm was evaluated with the shares and means of the "
            "sample's cells, and its standard error comes from the delta method."
        )

    def prepare(self, request: Request) -> Sample:
        estimand = request.estimand
        if request.options.missing == "weight":
            request.refuse("missing", why="the formula has no term for it; missing='drop' works")
        return read_units(request, [name for name in estimand.columns if name != estimand.outcome])

    def fit(self, sample: Sample, request: Request) -> TracedFit:
        estimand, cells, plans = request.estimand, _Cells(sample), _levels(request)
        names, table, means, weights = (
            estimand.treatments,
            cells.formula(estimand.expression),
            [],
            [],
        )
        words = [[in_words(*each) for each in plan.items()] for plan in plans]
        for plan, levels in zip(plans, words, strict=True):
            got = np.all([decoded(sample, name) == level for name, level in plan.items()], axis=0)
            if not got.any():
                raise OverlapError(
                    f"No usable row has {listing(levels)}. Compare levels that occur."
                )
            # The formula holds at any value of some nodes. Each counts as often as it occurs here.
            weights.append(cells.block.w * got)
            shares = cells.total([*names, *estimand.arbitrary], weights[-1]) / weights[-1].sum()
            means.append((table * shares).sum(tuple(range(shares.ndim))))
        comparison = f"({'; '.join(words[1])}) against ({'; '.join(words[0])})"
        if len(names) == 1:
            got = decoded(sample, names[0])
            arms = tuple(dict.fromkeys([*(plan[names[0]] for plan in plans), *pd.unique(got)]))
            codes = np.argmax([got == arm for arm in arms], axis=0)
            sample = with_treatment(sample, names[0], arms, codes)
            comparison = sample.comparison()
        fit = TracedFit.of(
            means,
            sample,
            request.options,
            names=sample.arms or PLANS,
            weights=np.array(weights),
            groups=np.eye(2, dtype=bool),
            comparison=comparison,
        )
        if not estimand.is_null:  # working out the influences has shown which cells are needed
            return replace(fit, caveats=tuple(cells.caveats[:1]))
        null = Caveat(f"{estimand.summary()} The data play no part: check its arrows.")
        same = [0, 0]
        return replace(fit, values=fit.values[same], influence=fit.influence[same], caveats=(null,))


def _levels(request: Request) -> list[dict[str, Any]]:
    """The level of each treatment under the control plan, and under the treated one."""
    names = request.estimand.treatments
    plans: list[dict[str, Any]] = [{}, {}]
    for name, pair in zip(names, read_plans(request.options, len(names)), strict=True):
        if any(map(is_rule, pair)):
            raise MethodError("A general formula is for fixed levels, not rules. Name levels.")
        treatment = Treatment.read(request, name, [pair])
        if len(names) == 1 and treatment.arms:  # naming one of two levels then names the other
            pair = choose_arms(treatment.levels, pair[1], pair[0], False)[0][:2] or pair
        for plan, item in zip(plans, treatment.settled(pair), strict=True):
            plan[name] = treatment.levels.require(item, "treatment")
    if plans[0] == plans[1]:
        raise MethodError(f"treated= and control= are both {plans[0]}. Change one of them.")
    return plans


class _Cells:
    """The sample as tables, which have an axis for each column but the outcome."""

    def __init__(self, sample: Sample) -> None:
        self.block, self.names = sample.whole("PlugIn"), sample.covariates
        coded = {name: pd.factorize(decoded(sample, name)) for name in self.names}
        self.codes, self.labels = ({n: each[at] for n, each in coded.items()} for at in (0, 1))
        for name, labels in self.labels.items():
            if name not in sample.levels and len(labels) > _MOST_NUMBERS:
                raise DataError(
                    f"A general formula is estimated on categories, and {name!r} holds "
                    f"{len(labels):,} different numbers. Group them into a few levels."
                )
        if (count := prod(max(len(labels), 2) for labels in self.labels.values())) > _MOST_CELLS:
            raise DataError(
                f"{listing(self.names)} make {count:,} cells, and the limit is {_MOST_CELLS:,}. "
                "Merge levels."
            )
        self.caveats: list[Caveat] = []
        self._factor = cache(self._evaluate)

    def total(self, names: Any, values: Floats) -> Floats:
        """The sum of some values in each cell of these columns."""
        shape = [len(self.labels[name]) if name in names else 1 for name in self.names]
        places = np.ravel_multi_index(self._index(names), shape)
        return sums_by(places, values[None], prod(shape)).reshape(shape)

    def formula(self, formula: Formula) -> Traced:
        """A formula's table."""
        parts, is_undefined = [], np.zeros([1] * len(self.names), bool)
        for factor, power in sorted(formula, key=lambda each: sorted(each[0].free)):
            table = self._factor(factor)
            if power < 0:
                is_undefined = is_undefined | (table.values == 0)
                table += table.values == 0
            parts.append(table**power)
        whole = reduce(mul, parts)

        def checked(derivative: Floats) -> Floats:
            self._require(is_undefined, np.abs(derivative).sum(axis=0) > 0)
            return derivative

        return Traced(whole.values, (whole, checked))

    def _evaluate(self, factor: Factor) -> Traced:
        if not isinstance(factor, Probability):
            return self.formula(factor.body).sum(tuple(map(self.names.index, factor.over)))
        given, w, y = factor.given, self.block.w, self.block.y
        rows, weight = self.total(given, np.ones(len(w))), self.total(given, w)
        is_mean, place = factor.node == self.block.roles.outcome, self._index(given)
        sums = self.total(given, w * y) if is_mean else self.total(factor.free, w)
        # An empty cell gets a stand-in, and is refused if the estimate then depends on it.
        table = np.where(rows > 0, sums / np.where(rows > 0, weight, 1), 1.0)

        def influence(derivative: Floats) -> Floats:
            axes = () if is_mean else (1 + self.names.index(factor.node),)
            is_needed = np.abs(derivative).sum((0, *axes), keepdims=True)[0] > 0
            self._require(rows == 0, is_needed)
            if (cell := self._first(rows < _FEW_ROWS, is_needed)) is not None:
                text = (
                    f"Fewer than {_FEW_ROWS} rows have {cell}, which the formula needs, so the "
                    "interval may be too short. Merge rare levels."
                )
                self.caveats.append(Caveat(text, "positivity"))
            own = derivative[:, *place] * y if is_mean else derivative[:, *self._index(factor.free)]
            mean = (derivative * table).sum(axes, keepdims=True)[:, *place]
            hc2 = np.sqrt(rows / np.maximum(rows - 1, 1))[place]
            return w / weight[place] * (own - mean) * hc2  # type: ignore[no-any-return]

        return Traced(table, own=influence)

    def _require(self, is_undefined: Mask, is_needed: Mask) -> None:
        if (cell := self._first(is_undefined, is_needed)) is not None:
            raise OverlapError(
                f"The formula needs rows with {cell}, and the data have none. Merge a level with a "
                "similar one, or add rows."
            )

    def _first(self, is_faulty: Mask, is_needed: Mask) -> str | None:
        """The first faulty cell that is needed, in words."""
        if not len(found := np.argwhere(is_faulty & is_needed)):
            return None
        places = zip(self.names, found[0], is_faulty.shape, strict=True)
        levels = {name: self.labels[name][at] for name, at, size in places if size > 1}
        return listing(
            f"{n} = {v:g}" if isinstance(v, float) else f"{n} = {v}" for n, v in levels.items()
        )

    def _index(self, names: Any) -> tuple[Any, ...]:
        """Each row's place in a table of these columns."""
        nowhere = np.broadcast_to(0, len(self.block))
        return tuple(self.codes[name] if name in names else nowhere for name in self.names)
