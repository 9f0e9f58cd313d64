"""Rubin's (1987) rules for estimates from several imputations, which lie along the first axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.inference.intervals import WALD, Interval, quantile, two_sided, wald


def rubin(values: Floats, errors: Floats, df: Floats | float) -> tuple[Floats, Floats, Floats]:
    """The pooled value and standard error, with Barnard and Rubin's (1999) degrees of freedom.

    `df` are those that the estimate would have without blanks.

    >>> np.round(rubin(np.array([1.0, 2.0, 3.0]), np.ones(3), 50), 3).tolist()
    [2.0, 1.528, 4.722]
    """
    count = len(values)
    between = (1 + 1 / count) * values.var(axis=0, ddof=1)
    total = (errors**2).mean(axis=0) + between
    share = between / np.maximum(total, 1e-300)
    observed = df * (1 - 2 / (df + 3)) * np.maximum(1 - share, 1e-9)
    with np.errstate(divide="ignore"):
        pooled = 1 / (share**2 / (count - 1) + 1 / observed)
    return values.mean(axis=0), np.sqrt(total), pooled


def widened(
    ends: Floats, errors: Floats, se: Floats, df: Floats, own: float, level: float
) -> Floats:
    """The mean of intervals of any shape, widened as much as Wald's on `own` df would be.

    `ends` is [imputation, end, ...], and `se` and `df` are pooled from the `errors`.
    """
    from scipy.special import stdtrit

    extra = stdtrit(df, (1 + level) / 2) * se - quantile(level, own) * errors.mean(axis=0)
    return ends.mean(axis=0) + np.multiply.outer([-1, 1], np.maximum(extra, 0))  # type: ignore[no-any-return]


def pooled_interval(intervals: Sequence[Interval], level: float, is_ratio: bool) -> Interval:
    """One interval from several: Wald's, unless some are of a named kind. Ratios pool as logs."""
    numbers = np.array([(each.value, *each.ci) for each in intervals])
    with np.errstate(divide="ignore"):
        numbers = np.log(numbers) if is_ratio else numbers
    errors, own = np.array([(each.se, each.df) for each in intervals]).T
    value, se, df = rubin(numbers[:, 0], errors, own.mean())
    found = wald(float(value), float(se), level, float(df))
    if kinds := [each.kind for each in intervals if each.kind != WALD]:
        low, high = widened(numbers[:, 1:], errors, se, df, own.mean(), level).tolist()
        reach = found.value - low if value > 0 else high - found.value
        p_value = two_sided(quantile(level, found.df) * found.value / max(reach, 1e-300), found.df)
        found = replace(found, ci=(low, high), p_value=p_value, kind=f"pooled {kinds[0]}")
    return found.exp() if is_ratio else found


def pooled_means(
    tables: Sequence[pd.DataFrame], own: float, level: float, are_risks: bool
) -> pd.DataFrame:
    """One table of `value`, `se`, `low` and `high` from several, each on `own` df."""
    numbers = np.array([each[["value", "se", "low", "high"]].T for each in tables], float)
    _, se, df = rubin(numbers[:, 0], numbers[:, 1], own)
    ends = widened(numbers[:, 2:], numbers[:, 1], se, df, own, level)
    table = averaged(tables)
    table["se"], (table["low"], table["high"]) = se, ends.clip(0, 1) if are_risks else ends
    return table


def averaged(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The first table itself, changed to hold the mean of all in each column of fractions."""
    table = tables[0]
    for name in table.select_dtypes(float):
        table[name] = pd.concat([each[name] for each in tables], axis=1).mean(axis=1)
    return table
