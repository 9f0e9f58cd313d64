"""Synthetic control and synthetic difference in differences, with permutation inference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import comb
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.panel import PanelData
from causalgraph.designs.panel import PanelEffect, PanelMethod, panel_fit
from causalgraph.display import plots
from causalgraph.display.progress import progress
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, advised, listing
from causalgraph.estimators.method import Request, SolvedFit
from causalgraph.inference.intervals import Interval
from causalgraph.parallel import cached_property, in_parallel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_TIE = 1e-9  # as a share of a column's squared gap
_MOST_STEPS = 500
FEWEST_BEFORE = 2
_INFERENCE = (
    "The p-value is the rank of the post/pre RMSPE ratio among placebos from the donor pool, and "
    "the interval is a permutation interval."
)
_MOST_PLACEBOS = 200
_ROUNDING = 1e-6  # of the outcome's spread: how closely the weights are solved for

# From the donors' paths, the treated units' paths and the start: the weights and synthetic path.
Synthesis = Callable[[Floats, Floats, int], tuple[Floats, Floats]]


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

    def fit(self, panel: PanelData, request: Request) -> SolvedFit:
        treated, donors = _in_own_order(panel)
        start, end = panel.start[treated], np.full(len(treated), len(panel.y))
        pool = Pool(panel.y[:, treated], start, end, panel.y[:, donors], self.synthesis)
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
        return panel_fit(
            panel,
            Interval(float(gaps.value[0]), se, ci, p_value, df, "permutation"),
            _caveats(test, pool.rounding),
            rows=int(panel.counts.sum()),
            notes=(note,),
            result=partial(
                SyntheticEffect,
                panel=panel,
                pool=pool,
                pool_names=panel.units[donors],
                stand_ins=stand_ins,
                test=test,
            ),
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


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SyntheticEffect(PanelEffect):
    """An effect against a weighted average of donors, with the placebos behind its interval."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "paths": "The treated and their synthetic control, which should agree before treatment.",
        "placebos": "The gap to the synthetic control, among the gaps that untreated donors show.",
        **PanelEffect.plot_kinds,
    }

    pool: Pool
    pool_names: pd.Index[Any]  # of its donors
    stand_ins: list[list[int]]  # the donors of each placebo
    test: RankTest

    @property
    def events(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by periods since treatment."""
        test, pool, gaps = self.test, self.pool, self.test.gaps.by_lag
        rank, reach = test.of_gaps(gaps)
        columns = {"value": gaps[0], "se": gaps[1:].std(axis=0, ddof=1)}
        columns |= {"low": gaps[0] - reach, "high": gaps[0] + reach}
        columns |= {"p_value": rank / (test.placebos + 1), "units": pool.units}
        return pd.DataFrame(columns, pd.Index(pool.lags, name="since"))

    @property
    def donors(self) -> pd.Series[float]:
        """The weight of each donor, the heaviest first."""
        weights = pd.Series(self.pool.own_fit[0], self.pool_names, name="weight")
        return weights.sort_values(ascending=False, kind="stable")

    @property
    def paths(self) -> pd.DataFrame:
        """`treated` and `synthetic`, by time, or by periods since staggered starts."""
        pool = self.pool
        actual, gap, _ = pool.own_fit[1]
        lags = pd.Index(pool.lags, name="periods since treatment")
        index = lags if np.ptp(pool.start) else self.panel.periods
        return pd.DataFrame({"treated": actual, "synthetic": actual - gap}, index)

    @property
    def misfit(self) -> float:
        """The RMSPE (root mean squared gap) before treatment."""
        return float(self.test.gaps.pre_rmspe[0])

    @property
    def rmspe_ratio(self) -> float:
        """The RMSPE after treatment over that before it, whose rank gives the p-value."""
        return float(self.test.ratios[0])

    @property
    def placebos(self) -> pd.DataFrame:
        """`value`, `misfit` and `rmspe_ratio` by the donors' names, the largest ratio first."""
        test, donors = self.test, self.pool_names
        names = [
            donors[each[0]] if len(each) == 1 else " + ".join(map(str, donors[each]))
            for each in self.stand_ins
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
            f"{100 * self.level:g}% interval is unbounded: {self.test.placebos} placebos are "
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
        start, outcome = int(self.pool.start.max()), self.outcome_label
        if kind == "paths":
            return plots.paths(self.paths, start, outcome, ax)
        if kind == "placebos":
            gaps = pd.DataFrame(self.test.gaps.by_lag.T, self.paths.index)
            return plots.placebo_gaps(gaps[0], gaps.iloc[:, 1:], start, outcome, ax)
        return super()._draw(kind, ax)


@dataclass(frozen=True, eq=False)
class Gaps:
    """The gaps between units and their synthetic controls: for the treated, then each placebo."""

    by_lag: Floats  # by unit and period since treatment
    value: Floats  # the mean gap after treatment
    pre_rmspe: Floats  # the root mean squared prediction error, which is that of the gap
    post_rmspe: Floats


@dataclass(frozen=True, eq=False)
class Pool:
    """Treated units and donors, as period-by-unit outcomes, and the way to weight the donors."""

    treated: Floats
    start: Ints  # of each treated unit, ascending
    end: Ints  # the period after each treated unit's last; the same within a cohort
    donors: Floats
    synthesis: Synthesis

    @cached_property
    def lags(self) -> Ints:
        """The periods since treatment that some cohort has."""
        return np.arange(-self.start.max(), (self.end - self.start).max())

    @cached_property
    def units(self) -> Ints:
        """How many treated units are seen at each of the lags."""
        lags = self.lags[:, None]
        return ((lags >= -self.start) & (lags < self.end - self.start)).sum(axis=1)  # type: ignore[no-any-return]

    @cached_property
    def rounding(self) -> float:
        """The size of gap that counts as none."""
        spread = np.median(np.abs(self.donors - np.median(self.donors)))
        return float(_ROUNDING * spread + 1e-14 * np.abs(self.donors).max())

    @cached_property
    def own_fit(self) -> tuple[Floats, Floats]:
        """The `fit` of the treated units themselves."""
        return self.fit(self.treated, self.donors)

    @cached_property
    def _cohorts(self) -> list[list[int]]:
        """Each cohort's start, its first unit and its size."""
        found = np.unique(self.start, return_index=True, return_counts=True)
        return np.column_stack(found).tolist()  # type: ignore[no-any-return]

    def fit(self, treated: Floats, donors: Floats) -> tuple[Floats, Floats]:
        """The donors' weights, and by lag the mean outcome, gap and squared gap.

        Each cohort's mean gets its own weights, and counts by its treated unit-periods.
        """
        sums, weights = np.zeros((3, len(self.lags))), np.zeros(donors.shape[1])
        for start, first, count in self._cohorts:
            end, at = self.end[first], -start - self.lags[0]
            own = treated[:end, first : first + count]
            mix, path = self.synthesis(donors[:end], own, start)
            actual = own.sum(axis=1) / count
            gap = actual - path
            sums[:, at : at + end] += count * np.array([actual, gap, gap**2])
            weights += count * (end - start) * mix
        return weights / weights.sum(), sums / self.units

    def gaps(self, stand_ins: list[list[int]]) -> Gaps:
        """The gaps of the treated, and of some sets of donors that take their place."""

        def placebo(chosen: list[int]) -> Floats:
            return self.fit(self.donors[:, chosen], np.delete(self.donors, chosen, axis=1))[1]

        placebos = in_parallel(placebo, stand_ins, self.donors.size)
        fits = [self.own_fit[1], *progress(placebos, "Placebos", len(stand_ins))]
        _, gaps, squares = np.stack(fits, axis=1)
        post, pre = (self.units * side for side in (self.lags >= 0, self.lags < 0))
        pre_rmspe, post_rmspe = (np.sqrt(squares @ side / side.sum()) for side in (pre, post))
        return Gaps(gaps, gaps @ post / post.sum(), pre_rmspe, post_rmspe)

    def without(self, donor: int) -> Pool:
        """The pool less one donor."""
        return replace(self, donors=np.delete(self.donors, donor, axis=1))

    def stand_ins(self, seed: int) -> Iterator[list[int]]:
        """The sets of donors that serve as placebos: all there are, or a seeded draw."""
        count, donors = len(self.start), self.donors.shape[1]
        if self.start[0] == self.start[-1] and comb(donors, count) <= _MOST_PLACEBOS:
            yield from map(list, combinations(range(donors), count))
            return
        rng, drawn = np.random.default_rng(seed), 0
        while drawn < _MOST_PLACEBOS:  # in rounds, so that every donor is drawn about as often
            order = rng.permutation(donors)[: donors - donors % count].reshape(-1, count)
            yield from order[: _MOST_PLACEBOS - drawn].tolist()
            drawn += len(order)


class RankTest:
    """The permutation test of Abadie, Diamond and Hainmueller (2010), and its inversion.

    Each statistic is divided by its own unit's RMSPE before treatment, so that a noisy unit is
    ranked fairly among quiet ones.
    """

    def __init__(self, gaps: Gaps, rounding: float, level: float) -> None:
        self.gaps, pre = gaps, gaps.pre_rmspe
        # A placebo with no gap at all, as a constant donor among others has, shows no noise.
        self.is_ranked = np.maximum(pre, gaps.post_rmspe)[1:] > rounding
        self.placebos = int(self.is_ranked.sum())
        self.last_rejecting = int((1 - level) * (self.placebos + 1) + 1e-9)  # rank; 0 if none
        # An exact fit has no ratio, so the median of the other fits stands in for its RMSPE.
        is_exact = pre <= rounding
        median = 1.0 if is_exact.all() else np.median(pre[~is_exact])
        self._rmspe = np.where(is_exact, median, pre)
        self.ratios = gaps.post_rmspe / self._rmspe
        # The weights overfit a quiet unit most, so intervals take no RMSPE below the median.
        self._noise = np.maximum(pre, median)

    def of_gaps(self, gaps: Floats) -> tuple[Ints, Floats]:
        """For each column of gaps, the treated's rank and the half-width of its interval."""
        return self._ranked(gaps, self._noise)

    def overall(self) -> tuple[int, tuple[float, float]]:
        """The rank of the post/pre RMSPE ratio, and the interval of the mean gap.

        The interval inverts the rank test of the mean gap, so it holds however the effect varies
        over time. Where the two tests differ about 0, the ratio's decides: the end at issue is the
        least multiple of the observed gaps that it accepts as the effects.
        """
        value, post = float(self.gaps.value[0]), self.gaps.post_rmspe
        (rank,), (accepted,) = self._ranked(post[:, None], self._rmspe)
        _, (reach,) = self.of_gaps(self.gaps.value[:, None])
        near, far = abs(value) - reach, abs(value) + reach
        if (near > 0) != (rejects := rank <= self.last_rejecting):
            near = abs(value) * (1 - accepted / post[0])
            near = near if rejects else min(near, 0)
        low, high = (near, far) if value >= 0 else (-far, -near)
        return int(rank), (float(low), float(high))

    def _ranked(self, statistics: Floats, scale: Floats) -> tuple[Ints, Floats]:
        """By column, the treated's rank, with ties against it, and the largest accepted size."""
        sizes = np.abs(statistics) / scale[:, None]
        others = np.sort(sizes[1:][self.is_ranked], axis=0)
        rank = 1 + (others >= sizes[0] * (1 - 1e-9)).sum(axis=0)
        if not self.last_rejecting:
            return rank, np.full(len(rank), np.inf)
        return rank, others[-self.last_rejecting] * scale[0]


def closest_mix(columns: Floats, target: Floats, ridge: float = 0.0) -> Floats:
    """Minimise the squared gap plus `ridge` times the sum of squared weights.

    Of mixes that fit equally well this gives the most even, so the columns' order never matters.

    >>> closest_mix(np.array([[0.0, 2.0, 2.0]]), np.array([1.0])).round(6).tolist()
    [0.5, 0.25, 0.25]
    """
    from scipy.optimize import lsq_linear, nnls

    gaps = columns - target[:, None]
    if len(gaps) > gaps.shape[1]:
        gaps = np.asarray(np.linalg.qr(gaps, mode="r"))
    # The nearer columns set the scale: far ones get little weight, and may be millions of times so.
    squares = np.einsum("ij,ij->j", gaps, gaps)
    apart = np.sort(squares[squares > 1e-20 * squares.max()])
    size = apart[len(apart) // 4] if len(apart) else 1.0
    gaps /= np.sqrt(size)
    if ridge > _TIE * size:
        return _ridged(gaps, ridge / size)
    (matrix, wanted), steps = _with_sum(gaps), _MOST_STEPS + 10 * len(squares)
    weights: Floats = nnls(matrix, wanted, maxiter=steps)[0]
    # SciPy 1.15's nnls can miss the minimum, so its optimality conditions are checked.
    gradient = (matrix @ weights - wanted) @ matrix / np.linalg.norm(matrix, axis=0)
    if np.where(weights > 0, abs(gradient), -gradient).max() > 1e-9:
        solved = lsq_linear(matrix, wanted, (0, np.inf), "bvls", tol=1e-14, max_iter=steps)
        weights = np.where(solved.active_mask, 0, solved.x)
    weights /= weights.sum()
    left = gaps @ weights
    lengths = np.sqrt(squares / size)
    slack = 1e-11 * (1 + lengths) * (1 + lengths @ weights)
    tied = (weights > 0) | (left @ gaps <= left @ left + slack)
    if tied.sum() > np.count_nonzero(weights):
        weights[tied] = _ridged(gaps[:, tied] - left[:, None], _TIE)
    return weights


def _with_sum(gaps: Floats) -> tuple[Floats, Floats]:
    """The problem with a row that asks for a sum of 1.

    Scaling the weights scales every other term alike, so rescaling its answer is exact.
    """
    wanted = np.zeros(len(gaps) + 1)
    wanted[-1] = 1
    return np.vstack([gaps, np.ones(gaps.shape[1])]), wanted


def _ridged(gaps: Floats, ridge: float) -> Floats:
    """Newton's method on the dual, which has an unknown for each row, however many columns."""
    matrix, wanted = _with_sum(gaps)
    penalty = ridge * np.eye(len(matrix))

    def loss(dual: Floats) -> float:
        weights = np.maximum(dual @ matrix, 0)
        return float((ridge * dual @ dual + weights @ weights) / 2 - dual[-1])

    dual: Floats = np.zeros(len(matrix))
    active, lowest = np.ones(matrix.shape[1], bool), 0.0
    for _ in range(_MOST_STEPS):
        chosen = matrix[:, active]
        trial = np.linalg.solve(chosen @ chosen.T + penalty, wanted).astype(float)
        if is_done := np.array_equal(trial @ matrix > 0, active):
            dual = trial
        else:
            step = trial - dual
            while (found := loss(dual + step)) > lowest:
                step /= 2
            dual, is_done, lowest = dual + step, found == lowest, found
        weights = np.maximum(dual @ matrix, 0)
        if is_done:
            return weights / weights.sum()  # type: ignore[no-any-return]
        active = weights > 0
    raise MethodError(
        "The synthetic weights did not converge. Look for extreme values in the outcome."
    )
