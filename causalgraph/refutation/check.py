"""What every check is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from causalgraph.estimators.effect import Effect
from causalgraph.refutation.verdict import Verdict
from causalgraph.values import snake_case


@dataclass(frozen=True)
class Trial:
    """What `refute` hands to each check."""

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

    takes: ClassVar[tuple[type[Effect], ...]] = (Effect,)  # `refute` refuses other effects
    share: ClassVar[float] = 1.0  # its claim on the run's error rate, against the other checks'

    @property
    def name(self) -> str:
        """The snake-case name, by which its verdict is found."""
        return snake_case(type(self).__name__)

    def applies(self, effect: Any) -> bool:
        """Whether the check has a meaning for this effect."""
        return isinstance(effect, self.takes)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        """Try the effect. With nothing to test, the verdict is inconclusive, never passed."""
        raise NotImplementedError
