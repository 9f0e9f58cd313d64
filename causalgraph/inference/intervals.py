"""Confidence intervals and tests.

The rule is Wald's: the estimate plus or minus Student's quantile times its standard error. Every
exception is a named method, and its name is the interval's `kind`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.errors import Caveat

WALD = "Wald"
# Wald's interval for a risk falls short with few events (Brown, Cai and DasGupta 2001).
_FEW_EVENTS, _RARE = 100, 0.2


@dataclass(frozen=True)
class Interval:
    """An estimate with its confidence interval, and the p-value that agrees with it."""

    value: float
    se: float
    ci: tuple[float, float]
    p_value: float
    df: float = np.inf
    kind: str = WALD
    notes: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()

    def bounded_by(self, other: Interval, kind: str) -> Interval:
        """This estimate and standard error, with another's interval and p-value."""
        return replace(self, ci=other.ci, p_value=other.p_value, df=other.df, kind=kind)

    def exp(self) -> Interval:
        """The interval of a ratio, from that of its logarithm, whose `se` it keeps."""
        with np.errstate(over="ignore"):
            value, low, high = np.exp([self.value, *self.ci]).tolist()
        return replace(self, value=value, ci=(low, high))


def quantile(level: float, df: float = np.inf) -> float:
    """How many standard errors a two-sided interval reaches to either side.

    >>> round(quantile(0.95), 3), round(quantile(0.95, df=10), 3)
    (1.96, 2.228)
    """
    from scipy.special import stdtrit

    return float(stdtrit(df, (1 + level) / 2))


def two_sided(z: float, df: float = np.inf) -> float:
    """The two-sided p-value of so many standard errors."""
    from scipy.special import stdtr

    return float(2 * stdtr(df, -abs(z)))


def wald(value: float, se: float, level: float, df: float = np.inf) -> Interval:
    """The interval `value ± t(df) * se`.

    >>> np.round(wald(1, 0.5, 0.95).ci, 2).tolist()
    [0.02, 1.98]
    """
    reach = quantile(level, df) * se
    z = value / se if se else np.inf if value else 0.0
    ci = float(value - reach), float(value + reach)
    return Interval(float(value), float(se), ci, two_sided(z, df), float(df))


def wilson(risks: Floats, variances: Floats, sizes: Floats, z: Floats | float) -> Floats:
    """The ends of Wilson's intervals, which stay within 0 to 1 and do not vanish without events.

    Each risk counts as many rows as its variance implies; with no events, at most its `sizes`.

    >>> wilson(np.zeros(1), np.zeros(1), np.array([100.0]), 1.96).round(3).ravel().tolist()
    [0.0, 0.037]
    """
    spread = risks * (1 - risks)
    has_events = (spread * sizes > 0.1) & (variances > 0)
    without = np.maximum(variances * sizes, 1 / sizes)
    pull = z**2 * np.where(has_events, variances / np.where(has_events, spread, 1), without)
    half = np.sqrt(pull * spread + pull**2 / 4)
    ends: Floats = np.array([risks + pull / 2 - half, risks + pull / 2 + half]) / (1 + pull)
    return ends


def newcombe(
    usual: Interval, means: Floats, covariance: Floats, sizes: Floats, level: float
) -> Interval:
    """The interval of a risk difference, from arms of these effective sizes.

    With few events the standard error shrinks with the estimate, and the `usual` interval misses
    too often. Then each risk gets Wilson's interval, and they are combined as Newcombe (1998) does.
    """
    risks, variances = np.clip(means, 0, 1), np.diag(covariance)
    rarer = np.minimum(risks, 1 - risks)
    # A linear model can put a mean well outside 0 to 1, and then it is no risk.
    is_risk = np.abs(risks - means) < np.minimum(1 / sizes, 0.02)
    if not (is_risk.all() and ((rarer < _RARE) & (rarer * sizes < _FEW_EVENTS)).any()):
        return usual
    has_events = (rarer * sizes > 0.1).all() and variances.all()
    correlation = covariance[0, 1] / np.sqrt(variances.prod()) if has_events else 0.0

    def interval(z: float) -> tuple[float, float]:
        low, high = wilson(risks, variances, sizes, z)
        down, up = risks - low, high - risks
        a, b = np.array([down[1], up[1]]), np.array([up[0], down[0]])
        below, above = np.sqrt(np.maximum(a**2 + b**2 - 2 * correlation * a * b, 0))
        return float(usual.value - below), float(usual.value + above)

    inside, outside = 0.0, 40.0  # bisect for the interval that just reaches 0
    for _ in range(40):
        low, high = interval(z := (inside + outside) / 2)
        inside, outside = (inside, z) if low <= 0 <= high else (z, outside)
    ci, p_value = interval(quantile(level, usual.df)), two_sided(z, usual.df)
    return replace(usual, ci=ci, p_value=p_value, kind="Newcombe")


def fieller(usual: Interval, terms: Floats, covariance: Floats, level: float) -> Interval:
    """The interval of the ratio of two `terms`: the values that a test accepts (Fieller 1954).

    It has no bounds when the denominator may be zero, as any valid interval must then allow.

    >>> np.round(fieller(wald(0.5, 0.1, 0.95), np.array([1, 2]), np.eye(2) / 25, 0.95).ci, 2)
    array([0.3 , 0.74])
    """
    form = np.outer(terms, terms) - quantile(level, usual.df) ** 2 * covariance
    p_value = wald(terms[0], max(covariance[0, 0], 0) ** 0.5, level, usual.df).p_value
    found = replace(usual, p_value=p_value, kind="Fieller")
    if form[1, 1] <= 0:
        note = "The total effect may be zero, so the data set no bounds on the share of it."
        return replace(found, ci=(-np.inf, np.inf), notes=(note,))
    reach = np.sqrt(max(form[0, 1] ** 2 - form[0, 0] * form[1, 1], 0))
    low, high = (form[0, 1] + reach * np.array([-1, 1])) / form[1, 1]
    return replace(found, ci=(float(low), float(high)))


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values adjusted for their number by Holm's (1979) method. NaN counts as 1.

    >>> holm([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    given = np.nan_to_num(p_values, nan=1.0)
    order = np.argsort(given)
    rising = np.maximum.accumulate(given[order] * np.arange(len(order), 0, -1))
    return rising.clip(0, 1)[np.argsort(order)].tolist()  # type: ignore[no-any-return]


def equality_p_value(
    values: Floats,
    errors: Floats,
    df: Floats,
    by_cluster: Sequence[pd.Series[float]] = (),
    strata: int = 1,
) -> float:
    """The p-value of the test that some estimates are equal.

    It is Welch's (1951) test for independent estimates. Where clusters span them, each cluster's
    influences give their correlation, and the test is Hotelling's.

    >>> round(equality_p_value(np.array([0, 1.96]), np.full(2, 0.5**0.5), np.full(2, np.inf)), 3)
    0.05
    """
    from scipy.special import chdtrc, fdtrc

    count, correlation, is_spanned = len(values), np.eye(len(values)), False
    if by_cluster:
        influence = pd.concat(by_cluster, axis=1).fillna(0).to_numpy()
        is_spanned = bool(np.count_nonzero(influence) > len(influence))
        influence = influence / np.maximum(np.linalg.norm(influence, axis=0), 1e-300)
        correlation = influence.T @ influence
    steps = np.diff(np.eye(count), axis=0)
    covariance, gaps = steps @ (correlation * np.outer(errors, errors)) @ steps.T, steps @ values
    if not (rank := np.linalg.matrix_rank(covariance)):
        return float(np.allclose(gaps, 0))
    statistic = gaps @ np.linalg.pinv(covariance) @ gaps
    precision = 1 / np.maximum(errors / errors.max(), 1e-9) ** 2
    if not (noise := ((1 - precision / precision.sum()) ** 2 / df).sum()):
        return float(chdtrc(rank, statistic))
    spare, factor = (count**2 - 1) / (3 * noise), 1 / (1 + 2 * (count - 2) * noise / (count**2 - 1))
    if is_spanned and (clusters := len(influence) - strata) - rank + 1 < spare:
        spare = max(clusters - rank + 1, 1)
        factor = spare / max(clusters, 1)
    return float(fdtrc(rank, spare, factor * statistic / rank))
