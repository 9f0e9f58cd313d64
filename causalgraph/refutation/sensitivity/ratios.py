"""Sensitivity stated as a ratio: the E-value, and Rosenbaum's gamma for matched pairs.

The E-value is the risk ratio that a confounder needs with both the treatment and the outcome to
explain an effect away (VanderWeele and Ding 2017). Gamma is how unequal two matched rows' odds of
treatment may be. It bounds Wilcoxon's signed-rank test of the pairs' differences, which for a 0/1
outcome is McNemar's test (Rosenbaum, Observational Studies, 2002).
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.display.text import number
from causalgraph.errors import CausalGraphError, Message, MethodError
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import conclude
from causalgraph.estimators.pooling import pooled
from causalgraph.inference.intervals import quantile
from causalgraph.refutation.check import offers
from causalgraph.refutation.sensitivity.bounds import holds_no_effect

_LOG_RATIO_PER_DEVIATION = 0.91


class EValue(NamedTuple):
    """The E-value of the estimate, and of its interval's end nearer to no effect."""

    estimate: float
    interval: float
    basis: str  # completes "It rests on ..."


def e_value(effect: Effect, sample: Sample) -> EValue:
    """From the effect's own risk ratio if it has one, and else from an approximate ratio."""
    is_null = holds_no_effect(effect)
    has_risks = len(effect.fit.values) > 1 and not offers(effect, "fit.doses")
    if sample.is_binary and has_risks and effect.scale != "ratio":
        with suppress(MethodError):  # a risk of 0 has no ratio
            each = effect.imputed or [effect]
            as_ratios = [conclude(e.request.with_options(scale="ratio"), e.fit) for e in each]
            effect = pooled(as_ratios) if effect.imputed else as_ratios[0]
    numbers = np.array([effect.value, *effect.ci])
    if effect.scale == "ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)), "the effect's own ratio of means"
    elif effect.scale == "odds_ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)) / 2, "the root of the odds ratio"
    else:
        logs = _LOG_RATIO_PER_DEVIATION * numbers / _deviation(sample)
        basis = "an approximate risk ratio, exp(0.91 times the effect in standard deviations)"
    nearest = 0.0 if is_null else np.clip(0, logs[1], logs[2])
    ratios = np.exp(np.minimum(np.abs([logs[0], nearest]), 300))
    estimate, interval = (ratios + np.sqrt(ratios * (ratios - 1))).tolist()
    return EValue(estimate, interval, basis)


def _deviation(sample: Sample) -> float:
    total, size = sample.sum(lambda block: ((block.w * block.r) @ block.y, block.w @ block.r))
    squares = sample.sum(lambda block: (block.w * block.r) @ (block.y - total / size) ** 2)
    return float(np.sqrt(squares / size))


def gamma(effect: Any) -> tuple[float | None, list[str]]:
    """Gamma if the effect has pairs, and what there is to say of it."""
    if "pairs" not in getattr(effect.fit, "tables", ()) or effect.request.options.duration:
        return None, []
    if effect.imputed:
        return None, ["There is no gamma: each imputation has its own pairs."]
    if effect.sample.is_clustered or effect.sample.is_weighted or effect.sample.has_gaps:
        return None, ["There is no gamma: its test needs independent pairs of equal weight."]
    try:
        differences, matches = _differences(effect)
    except CausalGraphError as error:
        return None, [Message(f"There is no gamma. {error}", "")]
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


def _differences(effect: Any) -> tuple[Floats, int]:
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
