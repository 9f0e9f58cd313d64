"""The options of matching: checked, and put into words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Literal

import numpy as np

from causalgraph.errors import MethodError, listing, require_choice, require_whole
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.models import Auto
from causalgraph.models.fitting import AnyModel, in_words
from causalgraph.models.terms import as_names
from causalgraph.values import FrozenDict


@dataclass(frozen=True)
class MatchingOptions(AdjustingMethod):
    """All of `Matching` that needs no data."""

    takes_many_arms: ClassVar[bool] = False
    streams: ClassVar[bool] = False

    distance: Literal["mahalanobis", "scaled", "propensity"] = "mahalanobis"
    k: int = 1
    replace: bool = True
    optimal: bool = False
    caliper: float | Mapping[str, float] | None = None
    exact: Sequence[str] = ()
    bias_correction: bool = True
    propensity: AnyModel = Auto()  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("distance", self.distance, ("mahalanobis", "scaled", "propensity"))
        require_whole("k", self.k, 1)
        if self.optimal and self.replace:
            raise MethodError(
                "optimal=True needs replace=False: with replacement, each row's nearest match is "
                "already the best."
            )
        object.__setattr__(self, "exact", as_names(self.exact, "exact"))
        if isinstance(self.caliper, Mapping):
            as_names(self.caliper, "caliper's columns")
            object.__setattr__(self, "caliper", FrozenDict(self.caliper))
        for width in self.widths.values() if isinstance(self.caliper, Mapping) else [self.caliper]:
            is_width = isinstance(width, Real) and not isinstance(width, bool) and float(width) >= 0
            if not is_width and self.caliper is not None:
                raise MethodError(
                    "caliper must be a number from 0 up, or such a number for each of some "
                    f"columns, as in {{'age': 2}}, not {self.caliper!r}."
                )

    def default_target(self) -> str:
        return "ate" if self.replace else "att"

    def score_model(self) -> AnyModel:
        """The model that gives distances or the greedy order, or that the user gave for overlap."""
        is_needed = self.is_on_score or not (self.replace or self.optimal)
        return self.propensity if is_needed or self.propensity != Auto() else None

    def describe(self) -> str:
        distance = {
            "mahalanobis": "Mahalanobis distance",
            "scaled": "Euclidean distance between standardised covariates",
            "propensity": f"scores from {in_words(self.propensity)}",
        }[self.distance]
        how = (
            "optimally without" if self.optimal else "with" if self.replace else "greedily without"
        )
        return (
            f"Each row of the target was matched {how} replacement to {self.k} of the other "
            f"group{', and any that tied,' * self.replace} by {distance}"
            f"{f', {self.rules}' * bool(self.rules)}."
        ) + " Remaining differences were corrected by linear regression." * self.bias_correction

    @property
    def is_on_score(self) -> bool:
        """Whether the distance is a difference of scores."""
        return self.distance == "propensity"

    @property
    def ruled_columns(self) -> tuple[str, ...]:
        """The columns that `exact` and `caliper` name."""
        return tuple(dict.fromkeys([*self.exact, *self.widths]))

    @property
    def widths(self) -> Mapping[str, float]:
        """The caliper of each column that has one."""
        return self.caliper if isinstance(self.caliper, Mapping) else {}

    @property
    def reach(self) -> float:
        """The largest distance of a match."""
        return np.inf if isinstance(self.caliper, Mapping | None) else float(self.caliper)

    @property
    def rules(self) -> str:
        """What a match must satisfy, in words; empty if any row will do."""
        rules = [f"with the same {listing(self.exact)}"] if self.exact else []
        rules += [f"within {width:g} in {name}" for name, width in self.widths.items()]
        rules += [f"within a distance of {self.reach:g}"] if self.reach < np.inf else []
        return listing(rules)
