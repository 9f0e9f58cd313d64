"""Synthetic control, and synthetic difference in differences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.panel import PanelData
from causalgraph.designs.panel.common import (
    PanelEffect,
    PanelMethod,
    account,
    event_table,
    panel_of,
)
from causalgraph.designs.panel.donors import Pool
from causalgraph.designs.panel.simplex import closest_mix
from causalgraph.display import plots
from causalgraph.errors import Caveat, DataError, MethodError, listing
from causalgraph.estimators.fit import SolvedFit
from causalgraph.estimators.method import Request
from causalgraph.inference.covariance import Covariance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FEWEST_BEFORE = 2


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SyntheticEffect(PanelEffect):
    """An effect against a weighted average of donors, with the placebos behind its interval."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "paths": "The treated units and their synthetic twin, which should agree before treatment.",
        "placebos": "The gap to the twin, among the gaps that untreated donors show.",
        **PanelEffect.plot_kinds,
    }

    _donors: pd.Series[float]
    _paths: pd.DataFrame
    _placebo_gaps: pd.DataFrame  # on the index of `paths`, a column for each placebo
    _placebos: pd.DataFrame
    misfit: float  # the root mean squared gap before treatment
    pool: Pool
    pool_units: pd.Index[Any]  # the labels of the pool's donors

    @property
    def donors(self) -> pd.Series[float]:
        """The weight of each, the heaviest first."""
        return self._donors.copy()

    @property
    def paths(self) -> pd.DataFrame:
        """`treated` and `synthetic`, by time, or by periods since staggered starts."""
        return self._paths.copy()

    @property
    def placebos(self) -> pd.DataFrame:
        """Each one's `value`, and its `misfit` before treatment."""
        return self._placebos.copy()

    def sections(self) -> list[str | pd.DataFrame]:
        used = self.donors[self.donors > 0]
        heaviest = listing((f"{unit} {weight:.3f}" for unit, weight in used.items()), 6)
        first, second, *rest = super().sections()
        return [first, second, f"  Donors: {heaviest}.", *rest]

    def details(self) -> dict[str, Any]:
        return super().details() | {"donors": self.donors.to_dict(), "misfit": self.misfit}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        start, outcome = int((self.events.index < 0).sum()), self.estimand.outcome
        if kind == "paths":
            return plots.paths(self.paths, start, outcome, ax)
        if kind == "placebos":
            gap = self.paths["treated"] - self.paths["synthetic"]
            return plots.placebo_gaps(gap, self._placebo_gaps, start, outcome, ax)
        return super()._draw(kind, ax)


@dataclass(frozen=True)
class Synthetic(PanelMethod):
    """A method that compares each cohort with a weighted average of units that stay untreated."""

    checks: ClassVar[tuple[str, ...]] = ("fit_before", "placebo_in_time", "leave_one_out")

    def twin(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        """The donors' weights, and the path that the treated units' mean is compared with."""
        raise NotImplementedError

    def fit(self, panel: PanelData, request: Request) -> SolvedFit:
        treated, donors = _in_own_order(panel)
        start, level = panel.start[treated], request.options.level
        end = np.full(len(start), len(panel.y))
        pool = Pool(panel.y[:, treated], start, end, panel.y[:, donors], self.twin)
        fit, placebos = pool.fit(), pool.placebos(request.options.seed)
        values, misfits = np.array([(each.value, each.misfit) for each in placebos]).T
        gaps = np.array([each.actual - each.synthetic for each in placebos]).T
        own = fit.actual - fit.synthetic
        events = [pool.infer(*pair, level) for pair in zip(own, gaps, strict=True)]
        is_staggered = start[0] != start[-1]
        index = (
            pd.Index(pool.lags, name="periods since treatment") if is_staggered else panel.periods
        )
        weights = pd.Series(fit.weights, panel.units[donors], name="weight")
        note = (
            f"The standard error and interval come from {len(placebos)} placebos among "
            f"{len(donors):,} donors, and take the treated to be about as noisy as those."
        )
        caveat = (
            "Before treatment the twin misses the treated by more than twice as much as any "
            "placebo's does, so the later gap may be no effect. See .plot() and cg.refute."
        )
        is_far = fit.misfit > 2 * misfits.max() + pool.rounding
        interval = pool.infer(fit.value, values, level)
        return SolvedFit(
            values=np.array([fit.value]),
            variance=Covariance.of(interval.se, interval.df),
            named=interval,
            **account(panel, panel.y.size, [note], [Caveat(caveat, "bias")] if is_far else []),
            result=partial(
                SyntheticEffect,
                _events=event_table(pool.lags, events, fit.units),
                _donors=weights.sort_values(ascending=False, kind="stable"),
                _paths=pd.DataFrame({"treated": fit.actual, "synthetic": fit.synthetic}, index),
                _placebo_gaps=pd.DataFrame(gaps, index),
                _placebos=pd.DataFrame({"value": values, "misfit": misfits}),
                misfit=fit.misfit,
                pool=pool,
                pool_units=weights.index,
            ),
        )

    def prepare(self, request: Request) -> PanelData:
        name = type(self).__name__
        request.refuse("weights", why="it chooses the units' weights itself")
        if request.options.cluster != request.estimand.unit:
            why = "its placebos are single units; average each cluster into one, or use DiffInDiff"
            request.refuse("cluster", why=why)
        if request.estimand.covariates:
            raise MethodError(
                f"{name} fits the earlier outcomes alone, and takes no covariates. Leave them out "
                "of the Panel, or use DiffInDiff."
            )
        panel = panel_of(request).comparable()
        gappy = np.isnan(panel.y.sum(axis=0))
        if gappy.any() and request.options.missing != "drop":
            raise DataError(
                f"{name} needs every unit in every period, but the panel is unbalanced: there are "
                f"gaps in {panel.named(gappy)}. Fill them in, pass missing='drop' to leave such "
                "units out, or use DiffInDiff."
            )
        panel = panel.without(gappy, "with gaps").comparable()
        if (early := panel.start < FEWEST_BEFORE).any():
            raise DataError(
                f"{name} needs at least {FEWEST_BEFORE} periods before treatment to fit its "
                f"weights, and there is only one for {panel.named(early)}. Use DiffInDiff."
            )
        treated, donors = panel.is_treated.sum(), (~panel.is_treated).sum()
        if donors <= treated:
            raise DataError(
                f"{name} needs more donors than treated units for its placebos, and the panel has "
                f"{donors:,} for {treated:,}. Add untreated units, or use DiffInDiff."
            )
        return panel


@dataclass(frozen=True)
class SyntheticControl(Synthetic):
    """The gap to the weighted average of donors that best follows the treated before treatment.

    >>> y = [2, 3, 9] + [1, 2, 3] + [3, 4, 5] + [7, 5, 9]
    >>> data = pd.DataFrame({"unit": list("aaabbbcccddd"), "year": [1, 2, 3] * 4, "y": y})
    >>> data["law"] = (data.unit == "a") & (data.year == 3)
    >>> effect = cg.estimate(cg.Panel("unit", "year", "law", "y"), data, cg.SyntheticControl())
    >>> round(effect.value, 6), round(float(effect.donors["b"]), 6)
    (5.0, 0.5)
    """

    def describe(self) -> str:
        return (
            "Synthetic control (Abadie, Diamond and Hainmueller 2010): the treated units' mean is "
            "compared with the weighted average of untreated donors that follows it most closely "
            "before treatment. The interval comes from treating donors as placebos."
        )

    def twin(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        weights = closest_mix(donors[:start], treated[:start].mean(axis=1))
        return weights, donors @ weights


@dataclass(frozen=True)
class SyntheticDiD(Synthetic):
    """A difference in differences with weights on both the donors and the earlier periods.

    Its twin need only run parallel to the treated units, so they may lie above or below all donors.

    >>> y = [11, 12, 18] + [1, 2, 3] + [3, 4, 5] + [7, 8, 9]
    >>> data = pd.DataFrame({"unit": list("aaabbbcccddd"), "year": [1, 2, 3] * 4, "y": y})
    >>> data["law"] = (data.unit == "a") & (data.year == 3)
    >>> round(cg.estimate(cg.Panel("unit", "year", "law", "y"), data, cg.SyntheticDiD()).value, 6)
    5.0
    """

    def describe(self) -> str:
        return (
            "Synthetic difference in differences (Arkhangelsky et al. 2021): untreated donors are "
            "weighted to run parallel to the treated units before treatment, and earlier periods "
            "to resemble the later ones. The interval comes from treating donors as placebos."
        )

    def twin(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        before, own, later = donors[:start], treated.mean(axis=1), donors[start:].mean(axis=0)
        steps = np.diff(before, axis=0)
        noise = steps.var(ddof=1) if steps.size > 1 else 0.0
        ridge = np.sqrt(treated[start:].size) * noise * start
        weights = closest_mix(_centred(before), _centred(own[:start]), ridge)
        periods = closest_mix(_centred(before.T), _centred(later))
        path = donors @ weights
        return weights, path + periods @ (own - path)[:start]


def _centred(values: Floats) -> Floats:
    """Columns less their means, which is what a free intercept comes to."""
    return values - values.mean(axis=0)  # type: ignore[no-any-return]


def _in_own_order(panel: PanelData) -> tuple[Ints, Ints]:
    """The treated units and the donors, ordered by their data, so that draws ignore labels."""
    order = np.lexsort([*panel.y, np.minimum(panel.start, len(panel.y))])
    count = panel.is_treated.sum()
    return order[:count], order[count:]
