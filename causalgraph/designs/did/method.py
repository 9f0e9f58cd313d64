"""The difference-in-differences method, its fit and its effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.panel import NEVER, PanelData
from causalgraph.designs.did.averages import OVERALL, PRE_TREND, Averages, Study, aggregate
from causalgraph.designs.did.cross_sections import adjusted_means
from causalgraph.designs.did.inference import FEWEST_STEPS, Errors, standard_errors
from causalgraph.designs.panel import PanelEffect, PanelFit, PanelMethod
from causalgraph.diagnostics.positivity import WARN_ABOVE, Support, separating_columns
from causalgraph.errors import Caveat, DataError, listing, require_choice
from causalgraph.estimators.method import Options, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, quantile, wald
from causalgraph.parallel import cached_property

_COMPARED_WITH = {"not_yet": "not yet treated", "never": "never treated"}


@dataclass(frozen=True)
class DiffInDiff(PanelMethod):
    """Difference in differences: each cohort's change since its base period, less the untreated's.

    `comparison` is "not_yet" (every unit still untreated) or "never". With the panel's
    covariates, each comparison is doubly robust.

    >>> data = pd.DataFrame({"unit": list("aabbcc"), "year": [1, 2] * 3, "y": [1, 6, 2, 3, 4, 7]})
    >>> data["law"] = (data.unit == "a") & (data.year == 2)
    >>> cg.estimate(cg.Panel("unit", "year", "law", "y"), data, cg.DiffInDiff()).value
    3.0
    """

    checks: ClassVar[tuple[str, ...]] = ("earlier_trends",)

    comparison: Literal["not_yet", "never"] = "not_yet"

    def __post_init__(self) -> None:
        require_choice("comparison", self.comparison, tuple(_COMPARED_WITH))

    def describe(self) -> str:
        return (
            "Difference in differences (Callaway and Sant'Anna 2021): each cohort's change since "
            f"the period before its start is compared with that of units "
            f"{_COMPARED_WITH[self.comparison]}, adjusted for any covariates, and averaged over "
            "the treated unit-periods."
        )

    def fit_panel(self, panel: PanelData, request: Request) -> DiffInDiffFit:
        if self.comparison == "never" and not (panel.start == NEVER).any():
            raise DataError(
                "Every unit is treated in the end, so comparison='never' has nothing to compare "
                "with. Use comparison='not_yet'."
            )
        panel, sampling, of_rows = adjusted_means(panel)
        study = Study(panel, self.comparison == "never")
        found = aggregate(study, sampling)
        errors = standard_errors(study, found)
        # Subgroups are correlated if clusters, or the groups of cross-sections, span them.
        is_shared = panel.sample.is_clustered or panel.leader is not None
        labels = study.keys if panel.sample.is_clustered else panel.units
        by_cluster = pd.Series(found.influence[OVERALL], labels)
        is_shared &= not (panel.is_two_groups or errors.uses_placebos[OVERALL])
        return DiffInDiffFit(
            sample=panel.sample,
            panel=_as_used(panel, found),
            rows=int(panel.counts[found.used].sum()),
            values=found.values[[OVERALL]],
            variance=Covariance.of(
                errors.se[OVERALL], errors.df[OVERALL], by_cluster if is_shared else None
            ),
            caveats=tuple(_caveats(panel, errors)),
            result=DiffInDiffEffect,
            study=study,
            averages=found.values,
            units=found.units,
            errors=errors,
            supports=(of_rows, _support(panel, found)),
            options=request.options,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class DiffInDiffFit(PanelFit):
    """All the averages of the group-time effects, in the order that `study` gives them."""

    study: Study
    averages: Floats
    units: Floats  # the treated unit-periods behind each average
    errors: Errors
    supports: tuple[Support, ...]
    options: Options

    def support(self) -> Sequence[Support]:
        return self.supports

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        if not self.errors.uses_placebos[OVERALL]:
            return interval
        note = (
            "One or two units or clusters carry a side of the comparison, so the standard error "
            "comes from placebos: the same changes in the others."
        )
        return replace(interval, kind="Conley-Taber", notes=(note,))

    def interval(self, row: int) -> Interval:
        """One average with its confidence interval."""
        se, df = self.errors.se[row], self.errors.df[row]
        return wald(self.averages[row], se, self.options.level, df)

    def table(self, rows: Ints) -> pd.DataFrame:
        """Some averages with their confidence intervals."""
        found = [(e.value, e.se, *e.ci, e.p_value) for e in map(self.interval, rows)]
        return pd.DataFrame(found, columns=["value", "se", "low", "high", "p_value"])

    @cached_property
    def _events(self) -> pd.DataFrame:
        is_seen = self.units[self.study.events] > 0
        rows, options = self.study.events[is_seen], self.options
        table = self.table(rows).set_axis(self.study.lags[is_seen])
        level = self.errors.simultaneous_level(rows, options.level, options.seed)
        reach = table["se"] * [quantile(level, df) for df in self.errors.df[rows]]
        table["units"] = self.units[rows].astype(int)
        table["band_low"], table["band_high"] = table["value"] - reach, table["value"] + reach
        base = {"p_value": 1.0, "units": self.panel.is_treated.sum()}
        table = table.reindex(table.index.union([-1]), fill_value=0)
        table.loc[-1, list(base)] = list(base.values())
        return table

    def events(self) -> pd.DataFrame:
        return self._events.copy()


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiffInDiffEffect(PanelEffect):
    """An effect with its cohorts and its event study.

    In `events`, period -1 is the base, and `band_low` and `band_high` cover all periods at once.
    """

    fit: DiffInDiffFit

    @property
    def cohorts(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by first treated period."""
        fit, study = self.fit, self.fit.study
        starts, units = np.unique(fit.panel.start[fit.panel.is_treated], return_counts=True)
        table = fit.table(study.cohorts[study.starts.searchsorted(starts)]).assign(units=units)
        return table.set_axis(fit.panel.periods[starts].rename("cohort"))

    @property
    def pre_trend(self) -> Interval | None:
        """The average of the cells before the base period, if there are any."""
        return self.fit.interval(PRE_TREND) if self.fit.units[PRE_TREND] else None

    def describe(self) -> str:
        cluster = self.request.options.cluster or self.estimand.unit
        errors = f"are clustered by {cluster}"
        if self.fit.study.panel.is_two_groups:
            errors = "treat the rows as independent"
        elif self.fit.errors.uses_placebos[OVERALL]:
            errors += ", and come from placebos (Conley and Taber 2011; Ferman and Pinto 2019)"
        return f"{super().describe()} Standard errors {errors}."

    def sections(self) -> list[str | pd.DataFrame]:
        is_staggered = len(self.fit.study.starts) > 1
        return [*super().sections(), *([self.cohorts] if is_staggered else [])]

    def details(self) -> dict[str, Any]:
        return super().details() | {"cohorts": self.cohorts.reset_index().to_dict("records")}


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


def _caveats(panel: PanelData, errors: Errors) -> Iterator[Caveat]:
    if gaps := np.isnan(panel.y).sum():
        yield Caveat(
            f"The panel is unbalanced: {gaps:,} of {panel.y.size:,} unit-periods are absent. Each "
            "change is taken over the units seen at both of its ends, which is sound unless being "
            "seen depends on the change."
        )
    if panel.is_two_groups:
        yield Caveat(
            "With two groups, the interval counts only the sampling of rows. It leaves out "
            "anything else that moved one whole group in one period; more groups would show that.",
            "interval",
        )
    if errors.uses_placebos[OVERALL] and panel.start.min() <= FEWEST_STEPS:
        yield Caveat(
            f"It takes {FEWEST_STEPS + 1} periods before treatment to measure a unit's own noise, "
            "so the interval takes the treated to be no noisier than others of their size.",
            "interval",
        )
