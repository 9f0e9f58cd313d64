"""Whether a synthetic control follows the treated, predicts them, and needs no single donor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from causalgraph.designs.synthetic import FEWEST_BEFORE, SyntheticEffect
from causalgraph.display.text import number, p_is
from causalgraph.errors import advised
from causalgraph.estimators.effect import Effect
from causalgraph.inference.intervals import quantile, two_sided, wald
from causalgraph.refutation.check import Check, Trial
from causalgraph.refutation.verdict import Verdict

_FEWEST_DONORS = 5  # to tell what is unusual among them
_MOST_LEFT_OUT = 50
_NORMAL_MAD = 0.6745


@dataclass(frozen=True)
class FitBefore(Check):
    """Fails if the RMSPE before treatment, which is the statistic, is far above the placebos'.

    >>> cg.checks.FitBefore().name
    'fit_before'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        own, others = effect.misfit, effect.placebos["misfit"].to_numpy()
        if own <= effect.fit.pool.rounding:
            message = (
                "The synthetic control fits exactly before treatment, as it can by chance when "
                "donors outnumber periods, so the fit shows nothing; rely on the placebo in time."
            )
            return Verdict("inconclusive", message, own)
        if len(effect.donors) < _FEWEST_DONORS:
            return _too_few(effect, own)
        p_value = (1 + int((others >= own).sum())) / (1 + len(others))
        if own > others.max():  # ranks can go no lower, so go by how far beyond them it lies
            logs = np.log(others + effect.fit.pool.rounding + others.mean() / 10)
            beyond = (np.log(own + others.mean() / 10) - logs.mean()) / max(logs.std(ddof=1), 1e-9)
            count = min(len(others), len(effect.donors))
            p_value = min(p_value, two_sided(beyond / np.sqrt(1 + 1 / count), count - 1) / 2)
        found = (
            f"Before treatment the synthetic control is off by {number(own)} (root mean square), "
            f"against {number(np.median(others))} for the median placebo ({p_is(p_value)})"
        )
        if p_value < trial.alpha:
            message = advised(
                f"{found}, so the donors cannot reproduce them and the later gap is no effect",
                "; add donors like them, or, if only their level differs, use SyntheticDiD.",
            )
            return Verdict("failed", message, own, p_value)
        return Verdict("passed", f"{found}, which is not unusually far.", own, p_value)


@dataclass(frozen=True)
class PlaceboInTime(Check):
    """Fails if an effect shows when the start is moved back by a third of the earlier periods.

    Only periods before the real start are used. The statistic is that false effect.

    >>> cg.checks.PlaceboInTime().name
    'placebo_in_time'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        real = effect.fit.pool
        if real.start.min() <= FEWEST_BEFORE:
            return Verdict(
                "inconclusive",
                f"Moving the start back takes {FEWEST_BEFORE + 1} periods before treatment, and "
                f"there are {real.start.min()}; add earlier periods if there are any.",
            )
        back = real.start.min() // 3
        pool = replace(real, start=real.start - back, end=real.start)
        values = pool.gaps(list(pool.stand_ins(trial.seed))).value
        value, placebos = float(values[0]), values[1:]
        # A rank could seldom fall below a check's small share of the error rate, and a t test can.
        noise = max(np.hypot(placebos.std(ddof=1), placebos.mean()), pool.rounding)
        p_value = wald(value, noise, effect.level, effect.df).p_value
        found = (
            f"Pretending that treatment began {back} period{'s' * int(back > 1)} early gives a "
            f"false effect of {number(value)} ({p_is(p_value)})"
        )
        if p_value < trial.alpha:
            message = (
                f"{found}, so the synthetic control drifts off even without treatment; look for "
                "anticipation or an earlier event, or use donors more like them."
            )
            return Verdict("failed", message, value, p_value)
        message = f"{found}, no more than untreated donors show by chance."
        return Verdict("passed", message, value, p_value)


@dataclass(frozen=True)
class LeaveOneOut(Check):
    """Fails if leaving out one donor moves the estimate by more than its own noise could.

    Each donor with weight is left out in turn, up to the 50 heaviest. The statistic is the largest
    move.

    >>> cg.checks.LeaveOneOut().name
    'leave_one_out'
    """

    takes: ClassVar[tuple[type[Effect], ...]] = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        if len(effect.donors) < _FEWEST_DONORS:
            return _too_few(effect, None)
        pool, used = effect.fit.pool, effect.donors[effect.donors > 0].iloc[:_MOST_LEFT_OUT]
        places = effect.fit.weights.index.get_indexer(used.index).tolist()
        values = np.array([pool.without(place).gaps([]).value[0] for place in places])
        moves = values - effect.value
        table = pd.DataFrame({"weight": used, "value": values, "move": moves})
        worst = int(np.abs(moves).argmax())
        move = float(moves[worst])
        # A median, since a donor with a shock of its own also inflates the standard error.
        noise = max(effect.placebos["value"].abs().median() / _NORMAL_MAD, pool.rounding)
        limit = noise * quantile(1 - trial.alpha, len(effect.donors) - 1)
        if abs(move) > limit:
            message = (
                f"Leaving out the donor {used.index[worst]} moves the estimate from "
                f"{number(effect.value)} to {number(values[worst])}, more than the {number(limit)} "
                "that chance allows, so the result rests on it; check that nothing else happened "
                "to it, and report both."
            )
            return Verdict("failed", message, move, None, table)
        message = (
            f"Leaving out any one of the {len(used)} heaviest donors keeps the estimate between "
            f"{number(values.min())} and {number(values.max())}, so it rests on no single one."
        )
        return Verdict("passed", message, move, None, table)


def _too_few(effect: SyntheticEffect, statistic: float | None) -> Verdict:
    message = (
        f"With {len(effect.donors)} donors there are too few placebos to tell what is unusual; "
        f"it takes {_FEWEST_DONORS}, so add untreated units if there are any."
    )
    return Verdict("inconclusive", message, statistic)
