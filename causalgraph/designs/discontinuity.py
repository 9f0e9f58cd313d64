"""Regression discontinuity: from a request to the two sides of its cutoff, and to its effect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.prepare import open_questions, prepare
from causalgraph.data.roles import refuse_open
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, require_numbers, survey
from causalgraph.designs.compliers import (
    USABLE_F,
    ComplierEffect,
    Moments,
    require_difference,
    treatment_amount,
    weak_inference,
)
from causalgraph.designs.local_polynomial import (
    PILOT_FACTORS,
    SIDE_NAMES,
    Jump,
    LocalFit,
    Side,
    Sides,
    Window,
    choose_window,
    jump_at,
    pilot_bandwidth,
)
from causalgraph.display import plots
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, require_choice, require_whole
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Method, Request, SolvedFit, whose_rows
from causalgraph.identification import Discontinuity
from causalgraph.inference.intervals import WALD, Interval, quantile, two_sided

if TYPE_CHECKING:
    from matplotlib.axes import Axes


DAY = pd.Timedelta(days=1)
_SIDE = "[side of the cutoff]"
_NEAREST = 50  # rows on each side that those at the cutoff are compared with
_RULES = {">=": "reaching", ">": "exceeding", "<=": "being at most", "<": "being below"}
_MOST_DEGREE = 4
_FEW_ROWS, _FEW_VALUES = 20, 5  # on a side, below which the interval may be too short
_BANDWIDTHS_SHOWN = 2.5


@dataclass(frozen=True)
class LocalPolynomial(Method):
    """A polynomial on each side of the cutoff: the default for a discontinuity.

    `bandwidth` is how far from the cutoff rows count, in days for dates; by default, the distance
    of least mean squared error. `kernel` is "triangular" or "uniform". `value` and `se` are the
    conventional ones, and `ci` is the robust, bias-corrected interval.

    >>> score, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> data = pd.DataFrame({"score": score, "pay": score + 3 * (score >= 0) + noise})
    >>> effect = cg.estimate(cg.Discontinuity("score", 0, "pay"), data, cg.LocalPolynomial(0.8))
    >>> round(effect.value), effect.bandwidth, effect.target
    (3, 0.8, 'local')
    """

    strategies: ClassVar[tuple[str, ...]] = ("discontinuity",)
    targets: ClassVar[tuple[str, ...]] = ("local",)
    has_own_variance: ClassVar[bool] = True
    checks: ClassVar[tuple[str, ...]] = ("bunching", "placebo_cutoffs", "bandwidth_sensitivity")

    bandwidth: float | None = None
    degree: int = 1
    kernel: Literal["triangular", "uniform"] = "triangular"

    def __post_init__(self) -> None:
        width: object = self.bandwidth
        if isinstance(width, timedelta):
            object.__setattr__(self, "bandwidth", width := width / DAY)
        is_number = isinstance(width, Real) and not isinstance(width, bool)
        if width is not None and not (is_number and 0 < width < np.inf):  # type: ignore[operator]
            raise MethodError(
                f"bandwidth must be a number above 0, not {width!r}. Leave it out to let the data "
                "choose."
            )
        require_choice("kernel", self.kernel, tuple(PILOT_FACTORS))
        require_whole("degree", self.degree, 0)
        if self.degree > _MOST_DEGREE:
            raise MethodError(
                f"degree={self.degree} would swing wildly at the cutoff; the limit is "
                f"{_MOST_DEGREE}. Use 1 or 2."
            )

    def describe(self) -> str:
        width = self.bandwidth
        return (
            f"A polynomial of degree {self.degree} on each side of the cutoff, with a "
            f"{self.kernel} kernel and "
            + (f"a bandwidth of {width:g}" if width else "the bandwidth of least squared error")
            + ". The interval is the robust, bias-corrected one of Calonico, Cattaneo and Titiunik."
        )

    def prepare(self, request: Request) -> Rows:
        require_difference(request)
        request.refuse("categorical", why="it has no covariates")
        if request.estimand.treatment is None:
            why = "a sharp design compares the cutoff's two sides; name a treatment for a fuzzy one"
            request.refuse("treated", "control", why=why)
        return _read_rows(request)

    def fit(self, rows: Rows, request: Request) -> SolvedFit:
        design, options, sides = request.estimand, request.options, rows.sides
        window = self._window(sides)
        jump = jump_at(sides, window)
        whom = f"units at the cutoff, {design.running} = {design.cutoff_in_words}"
        if design.treatment:
            value, gradient, strength = _wald_ratio(jump, sides, design.treatment)
            robust = jump.robust(gradient, options.level, value)
            whom += f", whose {design.treatment} changes on crossing it (the compliers)"
        else:
            gradient, strength = np.array([-1.0 if design.treated_if in ("<", "<=") else 1.0]), None
            value = float(gradient @ jump.fitted)
            robust = jump.robust(gradient, options.level)
            if rows.sample.is_binary:
                robust = jump.of_risks(robust, gradient[0], rows.baseline, options.level)
        influence = gradient @ jump.fitted_influence
        se = float(np.linalg.norm(influence))
        kind = "robust bias-corrected" + ("" if robust.kind == WALD else f" {robust.kind}")
        interval = replace(robust, value=value, se=se, kind=kind)
        caveats = [*rows.caveats, *_caveats(design, sides, window, se)]
        if strength is not None and strength < USABLE_F and se:
            interval, words = _anderson_rubin(interval, jump, options.level)
            text = (
                f"{design.treatment} jumps by only {number(jump.fitted[1], 3)} at the cutoff (F = "
                f"{number(strength or 0, 3)}), too weak for the usual interval. This one is "
                f"{words}."
            )
            caveats.append(Caveat(text, "instrument"))
        return SolvedFit(
            sample=rows.sample,
            values=np.array([value]),
            interval=interval,
            by_cluster=pd.Series(influence, jump.units) if rows.sample.is_clustered else None,
            population=whom + whose_rows(rows.sample, options),
            comparison=rows.comparison,
            notes=(_bandwidth_note(design, sides, window),),
            caveats=tuple(caveats),
            result=partial(
                DiscontinuityEffect,
                first_stage_f=strength,
                window=window,
                sides=sides,
                gradient=gradient,
                baseline=rows.baseline,
            ),
        )

    def _window(self, sides: Sides) -> Window:
        if self.bandwidth is not None:
            return Window(float(self.bandwidth), float(self.bandwidth), self.degree, self.kernel)
        if len(sides[0].values) > 1:
            # The error of a ratio is the jump in outcome - ratio * treatment: choose for that.
            pilot = pilot_bandwidth(sides, self.degree, self.kernel)
            below, above = (LocalFit(side, pilot, self.degree, self.kernel) for side in sides)
            outcome, treatment = above.values @ above.weights(0) - below.values @ below.weights(0)
            gradient = np.array([1, -outcome / treatment if _moves(treatment, sides) else 0])
            sides = sides[0].combined(gradient), sides[1].combined(gradient)
        return choose_window(sides, self.degree, self.kernel)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiscontinuityEffect(ComplierEffect):
    """The effect at the cutoff. `ci` allows for the fit's bias, so is not centred on `value`."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "discontinuity": "Mean outcomes near the cutoff, with the fit on each side.",
        **Effect.plot_kinds,
    }

    first_stage_f: float | None  # None where the treatment is decided outright
    window: Window
    sides: Sides
    gradient: Floats  # of the effect, by the jumps in the outcome and any treatment
    baseline: float  # which the sides' outcomes are measured from

    @property
    def bandwidth(self) -> float:
        """How far from the cutoff rows have weight; in days, for dates."""
        return self.window.bandwidth

    @property
    def bias_bandwidth(self) -> float:
        """The same for the fit that measures the bias."""
        return self.window.bias_bandwidth

    @property
    def n_near(self) -> tuple[int, int]:
        """The rows within the bandwidth: below the cutoff, and above it."""
        return self.window.rows(self.sides)

    def details(self) -> dict[str, Any]:
        names = ("bandwidth", "bias_bandwidth", "n_near")
        return super().details() | {name: getattr(self, name) for name in names}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "effect":
            return super()._draw(kind, ax)
        window, design = self.window, self.estimand
        origin, name = design.cutoff, self.request.options.label(design.running)
        if isinstance(origin, datetime):
            origin, name = 0.0, f"{name}, in days from {design.cutoff_in_words}"
        means, fits = [], []
        for side, sign in zip(self.sides, (-1, 1), strict=True):
            shown = side.up_to(_BANDWIDTHS_SHOWN * self.bandwidth)
            x, y = plots.bin_means(shown.distance, shown.values[0], shown.weight)
            means.append((origin + sign * x, y + self.baseline))
            x = np.linspace(0, min(self.bandwidth, side.distance[-1]))
            y = LocalFit(side, self.bandwidth, window.degree, window.kernel).predict(x)[0]
            fits.append((origin + sign * x, y + self.baseline))
        return plots.discontinuity(means, fits, (name, self.outcome_label), ax)


def _moves(jump: float, sides: Sides) -> bool:
    """Whether a jump in the treatment is more than rounding."""
    return bool(abs(jump) > 1e-9 * max(np.abs(side.values[1]).max() for side in sides))


def _wald_ratio(jump: Jump, sides: Sides, treatment: str) -> tuple[float, Floats, float]:
    """A fuzzy design's effect, its gradient by the two jumps, and the first stage's F."""
    outcome, moved = jump.fitted.tolist()
    if not _moves(moved, sides):
        raise DataError(
            f"{treatment!r} does not jump at all at the cutoff, so its effect cannot be estimated "
            "there. Check the cutoff, or leave the treatment out for the effect of crossing it."
        )
    variance = float(jump.fitted_influence[1] @ jump.fitted_influence[1])
    strength = moved**2 / variance if variance > 1e-20 * moved**2 else np.inf
    return outcome / moved, np.array([1, -outcome / moved]) / moved, strength


def _anderson_rubin(usual: Interval, jump: Jump, level: float) -> tuple[Interval, str]:
    """Test each effect by the corrected jump in outcome - effect * treatment (Noack and Rothe)."""
    gradient = np.array([[1, -usual.value], [0, 1]])
    residual, treatment = gradient @ jump.corrected[:, None]
    influence = gradient @ jump.corrected_influence
    moments = Moments(usual.value, residual, treatment, influence @ influence.T)
    critical = quantile(level, jump.df) ** 2
    return weak_inference(usual, moments, critical, lambda s: two_sided(s**0.5, jump.df))


def _bandwidth_note(design: Discontinuity, sides: Sides, window: Window) -> str:
    unit = " days" if isinstance(design.cutoff, datetime) else ""
    below, above = window.rows(sides)
    return (
        f"The bandwidth is {number(window.bandwidth)}{unit}, with {below:,} rows "
        f"below the cutoff and {above:,} above it. The interval allows for the fit's bias, so it "
        "is not centred on the estimate."
    )


def _caveats(design: Discontinuity, sides: Sides, window: Window, se: float) -> Iterator[Caveat]:
    near = window.rows(sides)
    values = min(side.distinct(rows) for side, rows in zip(sides, near, strict=True))
    if min(near) < _FEW_ROWS or values < _FEW_VALUES:
        yield Caveat(
            f"One side has only {min(near):,} rows at {values:,} distinct values of "
            f"{design.running} within the bandwidth, so the result leans on the polynomial's shape "
            "and the interval may be too short.",
            "interval",
        )
    if not se:
        yield Caveat(
            f"{design.outcome} does not vary on either side within the bandwidth, so no error can "
            "be measured; if it is a rare event, the data say little about it.",
            "interval",
        )


class Rows(NamedTuple):
    """A discontinuity's checked rows."""

    sample: Sample
    sides: Sides
    baseline: float  # the outcome next to the cutoff, which the sides' outcomes are measured from
    comparison: str
    caveats: tuple[Caveat, ...]


def _read_rows(request: Request) -> Rows:
    """Check the columns, and sort the rows to their sides."""
    design, options = request.estimand, request.options
    running, cutoff = design.running, design.cutoff_in_words
    columns = dict.fromkeys([*design.columns, *filter(None, [options.weights]), *options.clusters])
    # A cutoff that names no zone is on the column's own clock.
    local = [running] if isinstance(design.cutoff, datetime) and not design.cutoff.tzinfo else []
    table = request.source.table(list(columns), identifiers=options.clusters, local=local)
    frame = table.whole("LocalPolynomial")
    tallies = survey(table, [running], set())[2]
    refuse_open(open_questions(table, tallies, options, None, running, ()))
    if not isinstance(design.cutoff, datetime):
        require_numbers(running, tallies[running])
    x = _from_cutoff(frame[running], design.cutoff)
    _require_both_sides(frame, x, request)
    _require_clear_day(design, x)
    # The running variable may serve as the clusters too, so its own column stays as it is.
    offset = running if running not in (options.cluster, options.weights) else f"{running} - cutoff"
    frame[offset], frame[_SIDE] = x, x > 0
    treatment = design.treatment or _SIDE
    sample = prepare(
        request.source.with_rows(frame), options, treatment, design.outcome, [], numbers=[offset]
    )
    block = sample.whole("LocalPolynomial")
    baseline = float(block.y[np.abs(block.columns[offset]).argmin()])
    values = [block.y - baseline]
    comparison = f"{options.label(running)} {_RULES[design.treated_if or '>=']} {cutoff}"
    if design.treatment:
        amount, comparison = treatment_amount(sample, options)
        values.append(amount(block))
    order = np.argsort(x := block.columns[offset])
    cluster = block.cluster[order] if sample.is_clustered else None
    line = Side(x[order], np.array(values).take(order, axis=1), block.w[order], cluster)
    sides, notes, caveats = _parted(line, design)
    sample = replace(sample, notes=(*sample.notes, *notes))
    return Rows(sample, sides, baseline, comparison, caveats)


def _parted(line: Side, design: Discontinuity) -> tuple[Sides, list[str], tuple[Caveat, ...]]:
    """The sides of the cutoff, with what a reader should know of the rows exactly at it."""
    if not (count := np.count_nonzero(line.distance == 0)):
        return line.split(0.0), [], ()
    leaning, why = _leaning(line), ""
    is_below = design.treated_if in ("<=", ">")
    if design.treated_if is None and design.treatment and leaning[1] > 2:
        is_below, why = True, f", as their {design.treatment} shows"
    note = (
        f"{count:,} row{'s have' if count > 1 else ' has'} {design.running} = "
        f"{design.cutoff_in_words} exactly, counted with those {SIDE_NAMES[not is_below]} the "
        f"cutoff{why}."
    )
    if design.treated_if is None and not design.treatment and leaning[0] > 4:
        doubt = (
            f"{note} But their {design.outcome} is like that of the rows below. Say who is treated "
            "with treated_if='<=', '>', '<' or '>='."
        )
        return line.split(0.0), [], (Caveat(doubt, "bias"),)
    return line.split(0.0, is_below), [note], ()


def _leaning(line: Side) -> Floats:
    """By how many standard errors the rows at the cutoff are nearer to those below than above."""
    sides = line.split(0.0)[0], line.split(0.0, True)[1]
    below, above = (s.up_to(s.distance[:_NEAREST][-1]).values for s in sides)
    at = line.values[:, line.distance == 0]
    variance = (below.var(axis=1) + above.var(axis=1)) / 2
    se = np.sqrt(variance * (1 / at.shape[1] + 1 / min(below.shape[1], above.shape[1])))
    to_below, to_above = (np.abs(at.mean(axis=1) - each.mean(axis=1)) for each in (below, above))
    return (to_above - to_below) / np.maximum(se, 1e-12 * np.abs(line.values).max(axis=1) + 1e-300)  # type: ignore[no-any-return]


def _require_both_sides(frame: pd.DataFrame, x: Floats, request: Request) -> None:
    design, dropping = request.estimand, request.options.missing == "drop"
    known = x[frame.notna().all(axis=1).to_numpy()] if dropping else x
    if ((known < 0).any() and (known > 0).any()) or not len(x):
        return
    values, found = frame[design.running], "it is missing in every row"
    if not np.isnan(x).all():
        ends = values.iloc[np.nanargmin(x)], values.iloc[np.nanargmax(x)]
        found = f"its values run from {ends[0]} to {ends[1]}"
    raise DataError(
        f"No {'complete ' * dropping}row has {design.running} "
        f"{SIDE_NAMES[int((known < 0).any())]} the cutoff of {design.cutoff_in_words}: {found}. "
        "Check the cutoff and its units."
    )


def _require_clear_day(design: Discontinuity, days: Floats) -> None:
    """Raise if a rule such as "up to 31 March" could mean that day's start or its end."""
    start, strict = design.cutoff, {"<=": "<", ">": ">="}.get(design.treated_if or "")
    if not (strict and isinstance(start, datetime) and start.time() == time()):
        return
    if count := np.count_nonzero((days > 0) & (days < 1)):
        raise DataError(
            f"{design.running!r} has times of day, and {count:,} of them fall on {start.date()}, "
            f"so treated_if={design.treated_if!r} could put them on either side. Pass "
            f"treated_if={strict!r}, with '{(start + DAY).date()}' as the cutoff if that whole day "
            "comes before it."
        )


def _from_cutoff(column: pd.Series[Any], cutoff: float | datetime) -> Floats:
    """The running variable less the cutoff; in days, for dates and durations."""
    if isinstance(cutoff, datetime):
        dates, start = _dates(column), pd.Timestamp(cutoff)
        if start.tz is None or dates.dt.tz is None:  # then both are read as the same wall clock
            dates, start = dates.dt.tz_localize(None), start.tz_localize(None)
        return Cells(dates - start).numbers() / DAY.total_seconds()
    if column.dtype.kind == "M":
        raise DataError(
            f"The column {column.name!r} holds dates, and the cutoff is the number {cutoff:g}. "
            "Give a date as the cutoff, such as '2020-03-01'."
        )
    if column.dtype.kind == "m":
        return Cells(column).numbers() / DAY.total_seconds() - cutoff
    values = Cells(column).numbers()
    # Values that were ever stored as float32 hold 3.1 as 3.0999999, which is still the cutoff.
    with np.errstate(over="ignore"):
        if cutoff % 1 and np.array_equal(values, values.astype(np.float32), equal_nan=True):
            cutoff = float(np.float32(cutoff))
    return values - cutoff


def _dates(column: pd.Series[Any]) -> pd.Series[Any]:
    way_out = "Store dates, or text such as 2020-03-01; or give a number as the cutoff."
    if column.dtype.kind in "biufm":
        raise DataError(f"The cutoff is a date, and {column.name!r} holds numbers. {way_out}")
    try:
        return pd.to_datetime(column, format="ISO8601")
    except (TypeError, ValueError) as error:
        raise DataError(f"{column.name!r} should hold dates. {way_out}") from error
