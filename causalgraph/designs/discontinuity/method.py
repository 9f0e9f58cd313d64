"""The local polynomial method, from a request to its effect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from numbers import Real
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.designs.compliers import (
    USABLE_F,
    Moments,
    Pieces,
    require_difference,
    weak_inference,
)
from causalgraph.designs.discontinuity.bandwidth import (
    PILOT_FACTORS,
    Window,
    choose_window,
    pilot_bandwidth,
)
from causalgraph.designs.discontinuity.effect import DiscontinuityEffect
from causalgraph.designs.discontinuity.jump import Jump, jump_at
from causalgraph.designs.discontinuity.reading import DAY, Rows, read_rows
from causalgraph.designs.discontinuity.sides import LocalFit, Sides
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, MethodError, require_choice, require_whole
from causalgraph.estimators.method import Method, Request, SolvedFit, whose_rows
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import WALD, Interval, quantile, two_sided

_MOST_DEGREE = 4
_FEW_ROWS = 20
_FEW_VALUES = 5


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
        _refuse_keywords(request)
        return read_rows(request)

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
        pieces: Pieces = (interval.ci,)
        caveats = [*rows.caveats, *_thin(sides, window, design.running)]
        if not se:
            caveats.append(_flat(design.outcome))
        if is_weak := strength is not None and strength < USABLE_F and bool(se):
            interval, pieces, words = _anderson_rubin(interval, jump, options.level)
            text = (
                f"{design.treatment} jumps by only {number(jump.fitted[1], 3)} at the cutoff (F = "
                f"{number(strength or 0, 3)}), too weak for the usual interval. This one is "
                f"{words}."
            )
            caveats.append(Caveat(text, "instrument"))
        by_cluster = pd.Series(influence, jump.units) if rows.sample.is_clustered else None
        return SolvedFit(
            sample=rows.sample,
            values=np.array([value]),
            variance=Covariance.of(se, jump.df, by_cluster),
            named=interval,
            population=whom + whose_rows(rows.sample, options),
            comparison=rows.comparison,
            notes=(_bandwidth_note(sides, window, isinstance(design.cutoff, datetime)),),
            caveats=tuple(caveats),
            result=partial(
                DiscontinuityEffect,
                first_stage_f=strength,
                confidence_set=pieces,
                is_weak=is_weak,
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
            left, right = (
                LocalFit(s, pilot, self.degree, self.kernel).predict(np.zeros(1)) for s in sides
            )
            outcome, treatment = (right - left)[:, 0]
            gradient = np.array([1, -outcome / treatment if _moves(treatment, sides) else 0])
            sides = sides[0].combined(gradient), sides[1].combined(gradient)
        return choose_window(sides, self.degree, self.kernel)


def _refuse_keywords(request: Request) -> None:
    require_difference(request)
    request.refuse("categorical", why="it has no covariates")
    if request.estimand.treatment is None:
        why = "a sharp design compares the cutoff's two sides; name a treatment for a fuzzy one"
        request.refuse("treated", "control", why=why)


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


def _anderson_rubin(usual: Interval, jump: Jump, level: float) -> tuple[Interval, Pieces, str]:
    """Test each effect by the corrected jump in outcome - effect * treatment (Noack and Rothe)."""
    gradient = np.array([[1, -usual.value], [0, 1]])
    (residual, treatment), influence = (
        gradient @ jump.corrected[:, None],
        gradient @ jump.corrected_influence,
    )
    moments = Moments(usual.value, residual, treatment, influence @ influence.T)
    critical = quantile(level, jump.df) ** 2
    return weak_inference(usual, moments, critical, lambda s: two_sided(s**0.5, jump.df))


def _bandwidth_note(sides: Sides, window: Window, in_days: bool) -> str:
    below, above = window.rows(sides)
    return (
        f"The bandwidth is {number(window.bandwidth)}{' days' * in_days}, with {below:,} rows "
        f"below the cutoff and {above:,} above it. The interval allows for the fit's bias, so it "
        "is not centred on the estimate."
    )


def _thin(sides: Sides, window: Window, running: str) -> Iterator[Caveat]:
    near = window.rows(sides)
    values = min(side.distinct(rows) for side, rows in zip(sides, near, strict=True))
    if min(near) < _FEW_ROWS or values < _FEW_VALUES:
        yield Caveat(
            f"One side has only {min(near):,} rows at {values:,} distinct values of {running} "
            "within the bandwidth, so the result leans on the polynomial's shape and the interval "
            "may be too short.",
            "interval",
        )


def _flat(outcome: str) -> Caveat:
    return Caveat(
        f"{outcome} does not vary on either side within the bandwidth, so no error can be "
        "measured; if it is a rare event, the data say little about it.",
        "interval",
    )
