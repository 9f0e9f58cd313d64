"""The keywords of `estimate`, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.prepare import Reading
from causalgraph.errors import DataError, MethodError, require_choice, require_whole

TargetName = Literal["ate", "att", "atc", "ato", "weighted", "late", "local"]
Scale = Literal["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"]
Missing = Literal["error", "drop", "weight", "impute"]

MOST_IMPUTATIONS = 1000


@dataclass(frozen=True)
class Options(Reading):
    """How to read the data, and what to estimate from them."""

    target: str = "ate"
    scale: str = "difference"
    by: str | Sequence[str] | None = None
    level: float = 0.95
    seed: int = 0
    duration: str | None = None
    horizon: float | timedelta | None = None
    censored: Any = None
    imputations: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("scale", self.scale, get_args(Scale))
        require_choice("missing", self.missing, get_args(Missing))
        require_whole("seed", self.seed, 0)
        require_whole("imputations", self.imputations, 2)
        if self.imputations > MOST_IMPUTATIONS:
            raise MethodError(f"imputations can be at most {MOST_IMPUTATIONS:,}.")
        if not (isinstance(self.level, Real) and 0 < self.level < 1):
            raise MethodError(f"level must lie between 0 and 1, as 0.95 does, not {self.level!r}.")
        if isinstance(self.by, list | tuple) and all(isinstance(each, str) for each in self.by):
            object.__setattr__(self, "by", tuple(dict.fromkeys(self.by)) or None)
        for name in ("weights", "cluster", "survey_strata", "by", "duration"):
            column = getattr(self, name)
            is_list = name == "by" and isinstance(column, tuple)
            if not all(isinstance(each, str | None) for each in (column if is_list else [column])):
                raise MethodError(
                    f"{name} must be the name of a column, not a {type(column).__name__}. "
                    "Put the values in the data first."
                )
        self._require_horizon()

    def _require_horizon(self) -> None:
        if self.duration is None:
            given = [name for name in ("horizon", "censored") if getattr(self, name) is not None]
            if given := given + ["scale"] * (self.scale in ("rmst", "hazard_ratio")):
                raise MethodError(
                    f"{given[0]}={getattr(self, given[0])!r} is for the time to an event. Name the "
                    "column of follow-up time with duration=."
                )
            return
        if isinstance(self.horizon, np.timedelta64):  # which would pass for a whole number
            object.__setattr__(self, "horizon", pd.Timedelta(self.horizon))
        time = self.horizon.total_seconds() if isinstance(self.horizon, timedelta) else self.horizon
        if isinstance(time, bool) or not (isinstance(time, Real) and 0 < float(time) < np.inf):
            raise MethodError(
                "duration= needs horizon=, the time by which the risk is taken: a number above 0 "
                f"in the unit of {self.duration!r}, not {self.horizon!r}."
            )

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Options:
        """The options among a public function's arguments."""
        return cls(
            **{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        )

    def as_keywords(self) -> dict[str, Any]:
        """The options as `estimate` takes them."""
        keywords = {each.name: getattr(self, each.name) for each in fields(self)}
        if keywords.pop("second_cluster"):
            keywords["cluster"] = self.clusters
        return keywords

    def doses(self, name: str) -> Floats | None:
        """The control and the treated dose of a treatment; None for one more unit of it."""
        if self.treated is None and self.control is None:
            return None
        if self.treated is None or self.control is None:
            raise DataError(
                f"{name!r} holds more than two numbers, so naming one is not enough. Name both "
                "treated= and control=; or neither, for the effect of one more unit."
            )
        doses = as_doses([self.control, self.treated], name)
        if doses[0] == doses[1]:
            raise DataError(f"treated= and control= are both {self.treated!r}. Name two doses.")
        return doses

    @property
    def groupings(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else tuple(self.by or ())

    @property
    def is_ratio(self) -> bool:
        """Whether the effect is a ratio, whose interval is built on the log scale."""
        return self.scale.endswith("ratio")


def as_doses(values: list[Any], name: str) -> Floats:
    """Doses that the user named, as numbers."""
    for value in values:
        if isinstance(value, bool) or not (isinstance(value, Real) and np.isfinite(float(value))):
            raise DataError(f"{name!r} is a dose, and {value!r} is not a finite number. Name one.")
    return np.array(values, float)
