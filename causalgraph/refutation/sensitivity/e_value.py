"""The E-value (VanderWeele and Ding 2017).

It is the risk ratio that a confounder needs with both treatment and outcome to explain an effect
away.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from causalgraph.data.sample import Sample
from causalgraph.errors import MethodError
from causalgraph.estimators.arms import ArmEffect
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import conclude

_LOG_RATIO_PER_DEVIATION = 0.91


class EValue(NamedTuple):
    """The E-value of the estimate, and of its interval's end nearer to no effect."""

    estimate: float
    interval: float
    basis: str  # completes "It rests on ..."


def e_value(effect: Effect, sample: Sample) -> EValue:
    """From the effect's own risk ratio if it has one, and else from an approximate ratio."""
    if sample.is_binary and isinstance(effect, ArmEffect) and effect.scale != "ratio":
        with suppress(MethodError):  # a risk of 0 has no ratio
            effect = conclude(effect.request.with_options(scale="ratio"), effect.fit)
    numbers = np.array([effect.value, *effect.ci])
    if effect.scale == "ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)), "the effect's own ratio of means"
    elif effect.scale == "odds_ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)) / 2, "the root of the odds ratio"
    else:
        logs = _LOG_RATIO_PER_DEVIATION * numbers / _deviation(sample)
        basis = "an approximate risk ratio, exp(0.91 times the effect in standard deviations)"
    nearest = np.clip(0, logs[1], logs[2])
    ratios = np.exp(np.minimum(np.abs([logs[0], nearest]), 300))
    estimate, interval = (ratios + np.sqrt(ratios * (ratios - 1))).tolist()
    return EValue(estimate, interval, basis)


def _deviation(sample: Sample) -> float:
    total, size = sample.sum(lambda block: ((block.w * block.r) @ block.y, block.w @ block.r))
    squares = sample.sum(lambda block: (block.w * block.r) @ (block.y - total / size) ** 2)
    return float(np.sqrt(squares / size))
