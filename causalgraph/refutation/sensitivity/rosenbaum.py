"""Rosenbaum's gamma: how unequal two matched rows' odds of treatment may be.

It bounds Wilcoxon's signed-rank test of the pairs' differences, which for a 0/1 outcome is
McNemar's test (Rosenbaum, Observational Studies, 2002).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.effect import Effect
from causalgraph.inference.intervals import quantile


def gamma(effect: Effect) -> tuple[float | None, list[str]]:
    """Gamma if the effect has pairs, and what there is to say of it."""
    if not isinstance(effect, AdjustedEffect) or "pairs" not in effect.fit.tables:
        return None, []
    if effect.sample.is_clustered or effect.sample.is_weighted or effect.sample.has_gaps:
        return None, ["There is no gamma: its test needs independent pairs of equal weight."]
    try:
        differences, matches = _differences(effect)
    except CausalGraphError as error:
        return None, [f"There is no gamma. {error}"]
    is_positive = effect.value >= (effect.scale != "difference")
    value = largest_gamma(differences if is_positive else -differences, effect.level)
    meaning = (
        "the pairs would still show an effect if one row's odds of treatment were up to that many "
        "times its match's"
        if value > 1
        else "the pairs show no clear effect even without a hidden confounder"
    )
    chosen = ", the closest matches that share no row" * (len(differences) < matches)
    return value, [
        f"Rosenbaum's gamma is {number(value, 3)}: {meaning}. It rests on a one-sided signed-rank "
        f"test at {100 * (1 - effect.level):.3g}% of the uncorrected differences in "
        f"{len(differences):,} pairs{chosen}."
    ]


def largest_gamma(differences: Floats, level: float) -> float:
    """The gamma at which the evidence of positive differences stops being significant.

    >>> round(largest_gamma(np.array([1.0] * 80 + [-1.0] * 20), 0.95), 2)
    2.66
    """
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0
    sizes = np.abs(differences)
    ranks = pd.Series((sizes / sizes.max()).round(12)).rank().to_numpy()
    share = ranks[differences > 0].sum() / ranks.sum()
    # The least chance of a positive sign that leaves this share within reach: a Wilson limit.
    c = quantile(abs(2 * level - 1)) ** 2 * (ranks @ ranks) / ranks.sum() ** 2
    chance = (share + c / 2 - np.sqrt(c * share * (1 - share) + c**2 / 4)) / (1 + c)
    return float(max(chance / max(1 - chance, 1e-15), 1))


def _differences(effect: AdjustedEffect) -> tuple[Floats, int]:
    """Treated less control in pairs that share no row, and the number of all matches."""
    sample, fit, index = effect.sample, effect.fit, effect.sample.index
    if index is None or not index.is_unique:  # then labels cannot tell which rows are meant
        index = pd.RangeIndex(sample.n_given)
        fit = effect.method.solve(replace(sample, index=index), effect.fit.task)
    pairs, block = fit.tables["pairs"](), sample.whole("Gamma")
    labels = index.to_flat_index()[block.row]
    treated, control = (
        labels.get_indexer(pd.Index(pairs[arm], tupleize_cols=False))
        for arm in ("treated", "control")
    )
    ranks = sample.ranks(effect.fit.task.seed, "Gamma")
    order = np.lexsort([ranks[control], ranks[treated], pairs["distance"].to_numpy().round(9)])
    kept = order[_disjoint(treated[order], control[order], len(block))]
    return block.y[treated[kept]] - block.y[control[kept]], len(pairs)


def _disjoint(first: Ints, second: Ints, rows: int) -> list[int]:
    used, kept = bytearray(rows), []
    for at, (a, b) in enumerate(zip(first.tolist(), second.tolist(), strict=True)):
        if not (used[a] or used[b]):
            used[a] = used[b] = True
            kept.append(at)
    return kept
