"""Difference in differences, for treatments that start at one time or at several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.panel import NEVER, PanelData
from causalgraph.designs.panel.averages import AFTER, BEFORE, BY_LAG, Averages, Study
from causalgraph.designs.panel.common import (
    PanelEffect,
    PanelMethod,
    account,
    event_table,
    panel_of,
)
from causalgraph.designs.panel.intervals import widths
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support, separating_columns
from causalgraph.errors import Caveat, DataError, listing, require_choice
from causalgraph.estimators.fit import SolvedFit
from causalgraph.estimators.method import Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, wald

_COMPARED_WITH = {"not_yet": "not yet treated", "never": "never treated"}
_ROUNDING = 1e-14  # of the outcome's size: smaller differences are the arithmetic's own


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiffInDiffEffect(PanelEffect):
    """An effect with its event study, whose period -1 is the base and so exactly 0."""

    earlier: Interval | None  # the average of the cells before the base, if there are any


@dataclass(frozen=True)
class DiffInDiff(PanelMethod):
    """Each cohort's change since just before its start, less that of untreated units.

    `comparison` is "not_yet" (every unit still untreated) or "never". With the panel's
    covariates, each comparison is doubly robust.

    >>> data = pd.DataFrame({"unit": list("aabbcc"), "year": [1, 2] * 3, "y": [1, 6, 2, 3, 4, 7]})
    >>> data["law"] = (data.unit == "a") & (data.year == 2)
    >>> cg.estimate(cg.Panel("unit", "year", "law", "y"), data, cg.DiffInDiff()).value
    3.0
    """

    checks: ClassVar[tuple[str, ...]] = ("earlier_trends",)

    comparison: str = "not_yet"

    def __post_init__(self) -> None:
        require_choice("comparison", self.comparison, tuple(_COMPARED_WITH))

    def describe(self) -> str:
        return (
            "Difference in differences (Callaway and Sant'Anna 2021): each cohort's change since "
            f"the period before its start is compared with that of units "
            f"{_COMPARED_WITH[self.comparison]}, doubly robustly where there are covariates, and "
            "averaged over the treated unit-periods. Errors are clustered by unit or above, and "
            "come from placebos where one or two units carry a side."
        )

    def prepare(self, request: Request) -> PanelData:
        return panel_of(request).comparable()

    def fit(self, panel: PanelData, request: Request) -> SolvedFit:
        never = self.comparison == "never"
        if never and not (panel.start == NEVER).any():
            raise DataError(
                "Every unit is treated in the end, so comparison='never' has nothing to compare "
                "with. Use comparison='not_yet'."
            )
        study = Study(panel, never)
        found = study.averages()
        caveats = []
        width = widths(study, found)
        # With one treated cluster the usual standard error holds none of its noise.
        is_alone = np.count_nonzero(found.treated_load[AFTER]) == 1
        errors = width.se if is_alone else np.linalg.norm(found.influence, axis=1)
        least = _ROUNDING * np.nanmax(np.abs(panel.y))
        inferred = [
            replace(
                wald(value, max(wide, least), request.options.level, df),
                se=float(se),
                kind="placebo",
            )
            for value, se, wide, df in zip(found.values, errors, width.se, width.df, strict=True)
        ]
        inferred[study.row(-1)] = wald(0, 0, request.options.level)  # the base
        units = np.where(found.lags == -1, panel.is_treated.sum(), found.units)
        influence = pd.Series(found.influence[AFTER], study.keys)
        notes = _interval_notes(width.borrowed[AFTER], width.df[AFTER])
        if gaps := np.isnan(panel.y).sum():
            caveats.append(
                Caveat(
                    f"The panel is unbalanced: {gaps:,} of {panel.y.size:,} unit-periods are "
                    "absent. Each change is taken over the units seen at both of its ends, which "
                    "is sound unless being seen depends on the change."
                )
            )
        by_cluster = influence if panel.sample.is_clustered else None
        return _Fit(
            values=found.values[[AFTER]],
            variance=Covariance.of(errors[AFTER], width.df[AFTER], by_cluster),
            named=inferred[AFTER],
            **account(_as_used(panel, found), int(found.used.sum()), notes, caveats),
            cohorts=_support(panel, found),
            result=partial(
                DiffInDiffEffect,
                _events=event_table(found.lags, inferred[BY_LAG], units)[units > 0],
                earlier=inferred[BEFORE] if found.total[BEFORE] else None,
            ),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Fit(SolvedFit):
    cohorts: Support

    def support(self) -> Sequence[Support]:
        return [self.cohorts]


def _as_used(panel: PanelData, found: Averages) -> PanelData:
    """The panel with a record of the treated rows that its gaps left with no comparison."""
    treated = ~np.isnan(panel.y) & (np.arange(len(panel.y))[:, None] >= panel.start)
    if lost := (treated & ~found.used).sum():
        why = f"{lost:,} treated unit-periods in which no comparison unit is seen"
        panel = replace(panel, left_out=(*panel.left_out, why))
    idle = panel.is_treated & ~(treated & found.used).any(axis=0)
    return panel.without(idle, "with no treated period that can be compared")


def _support(panel: PanelData, found: Averages) -> Support:
    batch = found.least_supported
    if batch is None or found.unsupported <= WARN_ABOVE:
        return Support(found.unsupported)
    return Support(
        found.unsupported,
        f"{found.unsupported:.1%} of the treated unit-periods have almost no counterpart among "
        "the comparison units",
        f"That holds above all in the cohort of {panel.periods[batch.start]}, which is separated "
        f"from them most by {listing(separating_columns(batch.sample(panel)))}.",
        "Use fewer covariates, or leave out the treated units that are like no others.",
    )


def _interval_notes(borrowed: float, df: float) -> list[str]:
    if borrowed > 0.1:
        return [
            "Very few units or clusters carry one side of the comparison, so the interval and p "
            "come from placebos: they take those to be about as noisy as the others."
        ]
    if df < 20:
        return [
            "Few units or clusters carry one side of the comparison, so the interval and p allow "
            f"for more than the standard error shows, with {df:.1f} degrees of freedom."
        ]
    return []
