"""Synthetic control, and synthetic difference in differences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.panel import PanelData
from causalgraph.designs.panel import PanelEffect, PanelFit, PanelMethod
from causalgraph.designs.synthetic.pool import Pool, RankTest
from causalgraph.designs.synthetic.weights import closest_mix
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, advised, listing
from causalgraph.estimators.method import Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FEWEST_BEFORE = 2
_INFERENCE = (
    "The p-value is the rank of the post/pre RMSPE ratio among placebos from the donor pool, and "
    "the interval is a permutation interval."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class SyntheticFit(PanelFit):
    """The treated units' gap to their synthetic control, among those of the placebos."""

    pool: Pool
    weights: pd.Series[float]  # in the order of the pool's donors
    actual: Floats  # the treated units' mean outcome, by lag
    stand_ins: list[list[int]]  # the donors of each placebo
    test: RankTest

    def events(self) -> pd.DataFrame:
        gaps = self.test.gaps.by_lag
        rank, reach = self.test.of_gaps(gaps)
        columns = {"value": gaps[0], "se": gaps[1:].std(axis=0, ddof=1)}
        columns |= {"low": gaps[0] - reach, "high": gaps[0] + reach}
        columns |= {"p_value": rank / (self.test.placebos + 1), "units": self.pool.units}
        return pd.DataFrame(columns, self.pool.lags)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SyntheticEffect(PanelEffect):
    """An effect against a weighted average of donors, with the placebos behind its interval."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "paths": "The treated and their synthetic control, which should agree before treatment.",
        "placebos": "The gap to the synthetic control, among the gaps that untreated donors show.",
        **PanelEffect.plot_kinds,
    }

    fit: SyntheticFit

    @property
    def donors(self) -> pd.Series[float]:
        """The weight of each donor, the heaviest first."""
        return self.fit.weights.sort_values(ascending=False, kind="stable").copy()

    @property
    def paths(self) -> pd.DataFrame:
        """`treated` and `synthetic`, by time, or by periods since staggered starts."""
        fit, pool = self.fit, self.fit.pool
        lags = pd.Index(pool.lags, name="periods since treatment")
        paths = {"treated": fit.actual, "synthetic": fit.actual - fit.test.gaps.by_lag[0]}
        return pd.DataFrame(paths, lags if np.ptp(pool.start) else fit.panel.periods)

    @property
    def misfit(self) -> float:
        """The RMSPE (root mean squared gap) before treatment."""
        return float(self.fit.test.gaps.pre_rmspe[0])

    @property
    def rmspe_ratio(self) -> float:
        """The RMSPE after treatment over that before it, whose rank gives the p-value."""
        return float(self.fit.test.ratios[0])

    @property
    def placebos(self) -> pd.DataFrame:
        """`value`, `misfit` and `rmspe_ratio` by the donors' names, the largest ratio first."""
        test, donors = self.fit.test, self.fit.weights.index
        names = [
            donors[each[0]] if len(each) == 1 else " + ".join(map(str, donors[each]))
            for each in self.fit.stand_ins
        ]
        columns = {"value": test.gaps.value[1:], "misfit": test.gaps.pre_rmspe[1:]}
        columns["rmspe_ratio"] = np.where(test.is_ranked, test.ratios[1:], np.nan)
        table = pd.DataFrame(columns, pd.Index(names, name=donors.name))
        return table.sort_values("rmspe_ratio", ascending=False, kind="stable")

    def sentence(self) -> str:
        if np.isfinite(self.ci).all():
            return super().sentence()
        return (
            f"The effect of {self.comparison} on {self.outcome_label} is estimated at "
            f"{number(self.value)}{self._unit}, for {self.population}, but the "
            f"{100 * self.level:g}% interval is unbounded: {self.fit.test.placebos} placebos are "
            "too few to rule out any effect at that level."
        )

    def sections(self) -> list[str | pd.DataFrame]:
        used = self.donors[self.donors > 0]
        heaviest = listing((f"{unit} {weight:.3f}" for unit, weight in used.items()), 6)
        first, second, *rest = super().sections()
        return [first, second, f"  Donors: {heaviest}.", *rest]

    def details(self) -> dict[str, Any]:
        placebos = self.placebos.rename_axis("name").reset_index().to_dict("records")
        own = {"misfit": self.misfit, "rmspe_ratio": self.rmspe_ratio, "placebos": placebos}
        return super().details() | {"donors": self.donors.to_dict(), **own}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        start, outcome = int(self.fit.pool.start.max()), self.outcome_label
        if kind == "paths":
            return plots.paths(self.paths, start, outcome, ax)
        if kind == "placebos":
            gaps = pd.DataFrame(self.fit.test.gaps.by_lag.T, self.paths.index)
            return plots.placebo_gaps(gaps[0], gaps.iloc[:, 1:], start, outcome, ax)
        return super()._draw(kind, ax)


@dataclass(frozen=True)
class Synthetic(PanelMethod):
    """A method that compares each cohort with a weighted average of units that stay untreated."""

    checks: ClassVar[tuple[str, ...]] = ("fit_before", "placebo_in_time", "leave_one_out")

    def synthesis(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        """The donors' weights, and the path that the treated units' mean is compared with."""
        raise NotImplementedError

    def prepare(self, request: Request) -> PanelData:
        name = type(self).__name__
        request.refuse("weights", why="it chooses the units' weights itself")
        if request.options.cluster != request.estimand.unit:
            why = "its placebos are whole units; make the clusters the units, or use DiffInDiff"
            request.refuse("cluster", why=why)
        if request.estimand.covariates:
            raise MethodError(
                f"{name} fits the earlier outcomes alone, and takes no covariates. Leave them out "
                "of the Panel, or use DiffInDiff."
            )
        panel = super().prepare(request)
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

    def fit_panel(self, panel: PanelData, request: Request) -> SyntheticFit:
        treated, donors = _in_own_order(panel)
        start, end = panel.start[treated], np.full(len(treated), len(panel.y))
        pool = Pool(panel.y[:, treated], start, end, panel.y[:, donors], self.synthesis)
        weights, (actual, _, _) = pool.fit(pool.treated, pool.donors)
        stand_ins = list(pool.stand_ins(request.options.seed))
        gaps = pool.gaps(stand_ins)
        test = RankTest(gaps, pool.rounding, request.options.level)
        rank, ci = test.overall()
        se, df = float(gaps.value[1:].std(ddof=1)), min(len(stand_ins), len(donors)) - 1.0
        note = (
            f"Among the treated and {test.placebos} placebos, the treated rank {rank} of "
            f"{test.placebos + 1} by how much the gap grows after treatment (the post/pre RMSPE "
            f"ratio, {number(test.ratios[0], 3)}). That rank gives p, which is about an effect in "
            "any period."
        )
        p_value = rank / (test.placebos + 1)
        return SyntheticFit(
            sample=panel.sample,
            panel=panel,
            rows=int(panel.counts.sum()),
            values=gaps.value[:1],
            variance=Covariance.of(se, df),
            named=Interval(float(gaps.value[0]), se, ci, p_value, df, "permutation"),
            notes=(note,),
            caveats=tuple(_caveats(test, pool.rounding)),
            result=SyntheticEffect,
            pool=pool,
            weights=pd.Series(weights, panel.units[donors], name="weight"),
            actual=actual,
            stand_ins=stand_ins,
            test=test,
        )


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
            f"before treatment. {_INFERENCE}"
        )

    def synthesis(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        weights = closest_mix(donors[:start], treated[:start].mean(axis=1))
        return weights, donors @ weights


@dataclass(frozen=True)
class SyntheticDiD(Synthetic):
    """A difference in differences with weights on both the donors and the earlier periods.

    The donors need only run parallel to the treated units, which may lie above or below them all.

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
            f"to resemble the later ones. {_INFERENCE}"
        )

    def synthesis(self, donors: Floats, treated: Floats, start: int) -> tuple[Floats, Floats]:
        before, own, later = donors[:start], treated.mean(axis=1), donors[start:].mean(axis=0)
        steps = np.diff(before, axis=0)
        noise = steps.var(ddof=1) if steps.size > 1 else 0.0
        ridge = np.sqrt(treated[start:].size) * noise * start
        weights = closest_mix(_centred(before), _centred(own[:start]), ridge)
        periods = closest_mix(_centred(before.T), _centred(later))
        path = donors @ weights
        return weights, path + periods @ (own - path)[:start]


def _centred(values: Floats) -> Floats:
    """Columns less their means, which gives the fit a free intercept."""
    return values - values.mean(axis=0)  # type: ignore[no-any-return]


def _in_own_order(panel: PanelData) -> tuple[Ints, Ints]:
    """The treated units and the donors, ordered by their data, so that draws ignore labels."""
    order = np.lexsort([*panel.y, np.minimum(panel.start, len(panel.y))])
    count = panel.is_treated.sum()
    return order[:count], order[count:]


def _caveats(test: RankTest, rounding: float) -> Iterator[Caveat]:
    if test.gaps.pre_rmspe[0] > 2 * test.gaps.pre_rmspe[1:].max() + rounding:
        yield Caveat(
            advised(
                "Before treatment the synthetic control misses the treated by more than twice as "
                "much as any placebo's does, so the later gap may be no effect.",
                " See .plot() and cg.refute.",
            ),
            "bias",
        )
    if idle := len(test.is_ranked) - test.placebos:
        yield Caveat(
            f"{idle} of {len(test.is_ranked)} placebos are matched exactly in every period, as "
            "constant or copied donors are. They show nothing of chance, and are not ranked."
        )
    if not test.placebos:
        yield Caveat("No placebo is left, so there is no test. Add donors that vary.", "interval")
    elif not test.last_rejecting:
        highest = 100 * test.placebos // (test.placebos + 1) / 100
        yield Caveat(
            advised(
                f"With {test.placebos} placebos p cannot fall below 1/{test.placebos + 1}, so the "
                "interval is unbounded.",
                f" level={highest:g} or less gives one with ends.",
            ),
            "interval",
        )
