"""The base class of the checks, and the test that several of them share."""

from __future__ import annotations

from dataclasses import dataclass
from inspect import getattr_static
from typing import Any, ClassVar

import numpy as np

from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit
from causalgraph.inference.intervals import two_sided
from causalgraph.refutation.verdict import Verdict
from causalgraph.values import snake_case


@dataclass(frozen=True)
class Trial:
    """The seed and the significance level that `refute` gives to one check."""

    seed: int
    alpha: float  # this check's share of the run's error rate: it fails when p < alpha


@dataclass(frozen=True)
class Check:
    """A way to try to break an effect. A subclass is a frozen dataclass of its options.

    >>> class Enough(cg.Check):
    ...     def run(self, effect, trial):
    ...         return cg.Verdict("passed" if effect.n >= 500 else "failed", f"{effect.n} rows.")
    >>> Enough().name
    'enough'
    """

    # `refute` refuses an effect that lacks one of `needs`, or is of none of the classes in `takes`.
    needs: ClassVar[tuple[str, ...]] = ()  # attributes, such as "overlap" or "fit.frozen"
    takes: ClassVar[tuple[type[Effect], ...]] = (Effect,)
    share: ClassVar[float] = 1.0  # its weight when the run's error rate is divided

    @property
    def name(self) -> str:
        """The snake-case name, by which its verdict is found."""
        return snake_case(type(self).__name__)

    def applies(self, effect: Any) -> bool:
        """Whether the check has a meaning for this effect."""
        return isinstance(effect, self.takes) and offers(effect, *self.needs)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        """Test the effect. With nothing to test, the verdict is inconclusive, never passed."""
        raise NotImplementedError


def offers(effect: Effect, *needs: str) -> bool:
    """Whether an effect, or its fit, has these attributes beyond what the base class has."""

    def has(need: str) -> bool:
        name = need.removeprefix("fit.")
        owner, base = (effect, Effect) if name == need else (effect.fit, Fit)
        return getattr_static(owner, name, None) is not getattr_static(base, name, None)

    return all(map(has, needs))


def p_beyond(gap: float, margin: float, se: float, df: float = np.inf) -> float:
    """The p-value of the hypothesis that a true gap lies within `margin` of zero.

    >>> round(p_beyond(1.96, 0, 1), 2), p_beyond(0.5, 1, 0), p_beyond(2, 1, 0)
    (0.05, 1.0, 0.0)
    """
    gap = abs(gap)
    if not se:
        return float(gap <= margin)
    near, far = (two_sided((gap + sign * margin) / se, df) / 2 for sign in (-1, 1))
    return far + (near if gap > margin else 1 - near)
