"""The checks of a discontinuity: sorting at the cutoff, jumps elsewhere, and the bandwidth."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.designs.discontinuity import DiscontinuityEffect
from causalgraph.designs.local_polynomial import (
    FEWEST_ROWS,
    Jump,
    choose_window,
    density_jump,
    jump_at,
)
from causalgraph.display.text import number, p_is
from causalgraph.errors import DataError
from causalgraph.estimators.effect import Effect
from causalgraph.inference.intervals import Interval, two_sided, wald
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.verdict import Verdict

_PLACEBO_QUANTILES = (0.25, 0.5, 0.75)
_FEWEST_PLACEBO_ROWS = 30
_MULTIPLES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


@dataclass(frozen=True)
class Bunching(Check):
    """Fails when rows pile up on one side of the cutoff, as they do if units choose their side.

    >>> cg.checks.Bunching().name
    'bunching'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (DiscontinuityEffect,)

    def run(self, effect: DiscontinuityEffect, trial: Trial) -> Verdict:
        running = effect.estimand.running
        try:
            z, df = density_jump(effect.sides)
        except DataError:
            return Verdict(
                "inconclusive",
                f"{running} has too few rows or distinct values near the cutoff to test for "
                "bunching; argue from how it was measured that units could not choose their side.",
            )
        if (p_value := two_sided(z, df)) < trial.alpha:
            message = (
                f"Rows bunch just {'above' if z > 0 else 'below'} the cutoff "
                f"({p_is(p_value)}), so units may have chosen their side and the sides may "
                f"differ in other ways; find out how {running} was set before trusting the "
                "effect."
            )
            return Verdict("failed", message, z, p_value)
        message = (
            f"The density of {running} does not jump at the cutoff beyond chance "
            f"({p_is(p_value)}), though sorting in both directions at once would not show."
        )
        return Verdict("passed", message, z, p_value)


@dataclass(frozen=True)
class PlaceboCutoffs(Check):
    """Fails when the outcome also jumps where nothing changes: at the quartiles of each side.

    >>> cg.checks.PlaceboCutoffs().name
    'placebo_cutoffs'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (DiscontinuityEffect,)

    def run(self, effect: DiscontinuityEffect, trial: Trial) -> Verdict:
        design, window, found = effect.estimand, effect.window, {}
        for whole, sign in zip(effect.sides, (-1, 1), strict=True):
            side = replace(whole, values=whole.values[:1])
            for share in _PLACEBO_QUANTILES:
                at = float(side.distance[int(share * len(side))])
                halves = side.split(at)
                if min(map(len, halves)) < _FEWEST_PLACEBO_ROWS:
                    continue
                with suppress(DataError):  # too few points there
                    own = choose_window(halves, window.degree, window.kernel, FEWEST_ROWS)
                    jump = jump_at(halves, own)
                    if test := _test(
                        sign * jump.corrected[0], jump.corrected_influence[0], jump.df
                    ):
                        found[sign * at] = test
        if not found:
            return Verdict(
                "inconclusive",
                f"Neither side has enough varied rows to try a false cutoff; plot {design.outcome} "
                f"against {design.running} and look for other jumps.",
            )
        table = pd.DataFrame(
            [(each.value, each.se, each.p_value) for _, each in sorted(found.items())],
            pd.Index([_shifted(design.cutoff, at) for at in sorted(found)], name="cutoff"),
            ["jump", "se", "p_value"],
        )
        worst = int(table["p_value"].argmin())
        size, se, least = table.iloc[worst]
        p_value = min(1.0, len(table) * least)
        if p_value < trial.alpha:
            message = (
                f"{design.outcome} also jumps by {number(size)} at {design.running} = "
                f"{table.index[worst]}, where nothing should change ({p_is(p_value)}), so the "
                "jump at the real cutoff may not be the treatment's; look for other rules or "
                "sharp bends in the plot."
            )
            return Verdict("failed", message, size / se, p_value, table)
        message = (
            f"{design.outcome} does not jump beyond chance at any of {len(table)} false cutoffs "
            f"({p_is(p_value)}), though another change at the real one would not show."
        )
        return Verdict("passed", message, size / se, p_value, table)


@dataclass(frozen=True)
class BandwidthSensitivity(Check):
    """Fails when a narrower bandwidth gives another answer, which shows that this one is biased.

    Wider ones are listed but not tested: they are expected to be biased.

    >>> cg.checks.BandwidthSensitivity().name
    'bandwidth_sensitivity'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (DiscontinuityEffect,)

    def run(self, effect: DiscontinuityEffect, trial: Trial) -> Verdict:
        jumps = {}
        for multiple in _MULTIPLES:
            window = replace(
                effect.window,
                bandwidth=multiple * effect.bandwidth,
                bias_bandwidth=multiple * effect.bias_bandwidth,
            )
            if multiple < 1 and min(window.rows(effect.sides)) < FEWEST_ROWS:
                continue
            with suppress(DataError):  # too few points so near
                jumps[multiple] = jump_at(effect.sides, window)
        own = jumps[1.0]
        gaps = {m: _gap(jump, own, effect.gradient) for m, jump in jumps.items() if m < 1}
        tests = {multiple: gap.p_value for multiple, gap in gaps.items() if gap}
        table = pd.DataFrame(
            [
                (m * effect.bandwidth, _estimate(jump, effect), tests.get(m))
                for m, jump in jumps.items()
            ],
            pd.Index(list(jumps), name="multiple"),
            ["bandwidth", "value", "p_value"],
            dtype=float,
        )
        if not tests:
            return Verdict(
                "inconclusive",
                "Too few varied rows lie near the cutoff to try a narrower bandwidth; the effect "
                "rests on the polynomial's shape, so try another degree.",
                table=table,
            )
        worst = min(tests, key=tests.__getitem__)
        p_value, other = min(1.0, len(tests) * tests[worst]), _estimate(jumps[worst], effect)
        if p_value < trial.alpha:
            message = (
                f"At {worst:g} times the bandwidth the effect is {number(other)}, not "
                f"{number(effect.value)} ({p_is(p_value)}), so the fit misses a bend near the "
                "cutoff; give a narrower bandwidth or a higher degree."
            )
            return Verdict("failed", message, other, p_value, table)
        message = (
            f"Narrower bandwidths agree with this one within chance ({p_is(p_value)}), and from "
            f"{min(jumps):g} to {max(jumps):g} times it the effect runs from "
            f"{number(table['value'].min())} to {number(table['value'].max())}."
        )
        return Verdict("passed", message, other, p_value, table)


def _estimate(jump: Jump, effect: DiscontinuityEffect) -> float:
    if len(jump.fitted) == 1:
        return float(effect.gradient @ jump.fitted)
    outcome, treatment = jump.fitted.tolist()
    return outcome / treatment if treatment else np.nan


def _gap(narrow: Jump, own: Jump, gradient: Floats) -> Interval | None:
    """The gap between two corrected jumps, which share their nearest rows."""
    influence = gradient @ own.corrected_influence
    influence[own.units.get_indexer(narrow.units)] -= gradient @ narrow.corrected_influence
    return _test(float(gradient @ (own.corrected - narrow.corrected)), influence, narrow.df)


def _test(value: float, influence: Floats, df: float) -> Interval | None:
    """Test a sum against 0; None if it has next to no noise to be measured by.

    A few rows next to a cutoff carry most of the variance, which fattens the far tails that a
    check relies on. Satterthwaite's degrees of freedom allow for that.
    """
    if not (se := float(np.linalg.norm(influence))):
        return None
    carriers = 1 / float(((influence / se) ** 4).sum())
    return wald(value, se, 0.95, min(df, carriers))


def _shifted(cutoff: float | datetime, by: float) -> str:
    if isinstance(cutoff, datetime):
        return (cutoff + timedelta(days=by)).isoformat(" ", "minutes").removesuffix(" 00:00")
    return f"{cutoff + by:.{4 + int(np.log10(1 + abs(cutoff / by)))}g}"
