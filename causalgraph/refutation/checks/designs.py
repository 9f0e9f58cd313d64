"""The checks of instruments, discontinuities, panels and networks."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.edges import Ties
from causalgraph.data.sample import Sample
from causalgraph.designs.compliers import USABLE_F, treatment_amount
from causalgraph.designs.did import DiffInDiffEffect
from causalgraph.designs.discontinuity import DiscontinuityEffect
from causalgraph.designs.iv import InstrumentEffect, least_squares
from causalgraph.designs.local_polynomial import (
    FEWEST_ROWS,
    Jump,
    choose_window,
    density_jump,
    jump_at,
)
from causalgraph.designs.neighbours import Neighbours, neighbours_of, network_hac
from causalgraph.designs.network import Network
from causalgraph.designs.synthetic import FEWEST_BEFORE, SyntheticEffect
from causalgraph.display.text import number, p_is
from causalgraph.errors import DataError, listing
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import quantile, two_sided
from causalgraph.models import Auto, Linear, Spline
from causalgraph.models.fitted import Family, Response
from causalgraph.refutation.check import (
    Check,
    Evidence,
    Trial,
    Verdict,
    by_row,
    clearest,
    p_beyond,
    untested,
)

_LARGE_MOVE = 0.5  # standard errors
_PLACEBO_QUANTILES = (0.25, 0.5, 0.75)
_FEWEST_PLACEBO_ROWS = 30
_BANDWIDTH_MULTIPLES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
_FEWEST_DONORS = 5  # to tell what is unusual among them
_MOST_LEFT_OUT = 50
_NORMAL_MAD = 0.6745  # the median size of a standard normal variable
_FEWEST_TIED = 30
_LEAST_VARIATION = 5  # of an exposure's residuals: as if so many units had the unexpected one


class FirstStage(Check):
    """Fails when the instruments barely move the treatment: a robust or effective F below 10.

    >>> cg.checks.FirstStage().name
    'first_stage'
    """

    share = 0
    takes = (InstrumentEffect,)

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        strength = min(effect.first_stage_f, effect.effective_f)
        found = (
            f"The first stage of {effect.estimand.treatment} on "
            f"{listing(effect.estimand.instruments)} has an F of {number(strength, 3)}"
        )
        evidence = Evidence(effect.first_stage_f)
        if strength < USABLE_F:
            return evidence.failed(
                f"{found}, below {USABLE_F}, so the instruments are weak and the estimate leans "
                "towards the confounded one; report the interval, which allows for that, or find "
                "a stronger instrument."
            )
        if np.isinf(effect.ci[1] - effect.ci[0]):
            return evidence.inconclusive(
                f"{found}, but it rests on too few rows or clusters to bound the effect; use data "
                "in which the instruments vary more widely."
            )
        allowed = ", and the interval allows for the weakness that remains"
        return evidence.passed(
            f"{found}, above the {USABLE_F} that marks a weak instrument"
            f"{allowed if effect.is_weak else ''}; strength does not show that an instrument is "
            "valid."
        )


class OverIdentification(Check):
    """Fails when the instruments point to different effects, by Hansen's J test.

    >>> cg.checks.OverIdentification().name
    'over_identification'
    """

    takes = (InstrumentEffect,)

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        names, outcome = listing(effect.estimand.instruments), effect.estimand.outcome
        spare = len(effect.fit.moments.residual) - 1
        if not spare:
            return untested(
                f"With one instrument there is no second to compare it with, so that {names} "
                f"reaches {outcome} only through the treatment must be argued, not tested.",
            )
        statistic = effect.fit.moments.disagreement() if effect.se else 0.0
        p_value = effect.fit.tail(statistic, spare)
        evidence = Evidence(statistic, p_value)
        if p_value < trial.alpha:
            return evidence.failed(
                f"The instruments ({names}) point to different effects ({p_is(p_value)}), so one "
                f"of them reaches {outcome} by another path or they move people whose effects "
                "differ; estimate with each alone, and reconsider the graph."
            )
        if effect.effective_f < USABLE_F:
            return evidence.inconclusive(
                f"The instruments ({names}) do not disagree ({p_is(p_value)}), but are too weak "
                "for that to say much; argue for each one's validity, or find stronger ones."
            )
        return evidence.passed(
            f"The instruments ({names}) point to the same effect within chance "
            f"({p_is(p_value)}), though a flaw that they all share would not show."
        )


class StraightCovariates(Check):
    """Fails when letting the covariates bend and interact clearly moves the estimate.

    It is for `TwoStage(Linear())`, which holds them fixed along straight lines. If the instruments
    follow them in another way, part of the confounding remains. The statistic is the estimate
    with bends.

    >>> cg.checks.StraightCovariates().name
    'straight_covariates'
    """

    takes = (InstrumentEffect,)

    def applies(self, effect: Any) -> bool:
        return (
            super().applies(effect)
            and bool(effect.estimand.adjustment)
            and isinstance(effect.method.covariates, Linear)
        )

    def run(self, effect: InstrumentEffect, trial: Trial) -> Verdict:
        estimand, options, sample = effect.estimand, effect.request.options, effect.sample
        names, straight = listing(estimand.adjustment), effect.fit.estimates
        amount, _ = treatment_amount(sample, options)
        try:
            bent = least_squares(sample, estimand.instruments, amount, Auto(), options.seed)
        except DataError:
            bent = None
        if bent is None or any(support.is_lacking for support in bent.support()):
            return untested(
                f"Once {names} may bend, the instruments have no variation of their own left, so "
                "the estimate rests on straight lines alone; look for an instrument that has.",
            )
        value = float(bent.values[0])
        with_bends, without = bent.estimates.influence, straight.influence
        gaps = replace(straight, influence=lambda b: with_bends(b) - without(b))
        move, gap = value - effect.value, sandwich(gaps, by_leverage=True)
        se = max(gap.se[0], 1e-6 * effect.se, 1e-9 * abs(effect.value))  # more than rounding
        p_value = p_beyond(move, 0, se, gap.df[0])
        evidence = Evidence(value, p_value)
        found = (
            f"With bends and products of {names}, the estimate is {number(value)} against "
            f"{number(effect.value)} ({p_is(p_value)})"
        )
        if p_value < trial.alpha and abs(move) > _LARGE_MOVE * effect.se:
            return evidence.failed(
                f"{found}, so straight lines do not hold them fixed",
                "; use TwoStage() with its default model of the covariates.",
            )
        return evidence.passed(
            f"{found}, so straight lines do no clear harm, though a hidden cause still could."
        )


class Bunching(Check):
    """Fails when rows pile up on one side of the cutoff, as they do if units choose their side.

    >>> cg.checks.Bunching().name
    'bunching'
    """

    takes = (DiscontinuityEffect,)

    def run(self, effect: DiscontinuityEffect, trial: Trial) -> Verdict:
        running = effect.estimand.running
        try:
            z, df = density_jump(effect.sides)
        except DataError:
            return untested(
                f"{running} has too few rows or distinct values near the cutoff to test for "
                "bunching; argue from how it was measured that units could not choose their side.",
            )
        p_value = two_sided(z, df)
        evidence = Evidence(z, p_value)
        if p_value < trial.alpha:
            return evidence.failed(
                f"Rows bunch just {'above' if z > 0 else 'below'} the cutoff "
                f"({p_is(p_value)}), so units may have chosen their side and the sides may "
                f"differ in other ways; find out how {running} was set before trusting the "
                "effect."
            )
        return evidence.passed(
            f"The density of {running} does not jump at the cutoff beyond chance "
            f"({p_is(p_value)}), though sorting in both directions at once would not show."
        )


class PlaceboCutoffs(Check):
    """Fails when the outcome also jumps where nothing changes: at the quartiles of each side.

    >>> cg.checks.PlaceboCutoffs().name
    'placebo_cutoffs'
    """

    takes = (DiscontinuityEffect,)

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
                    size, influence = sign * jump.corrected[0], jump.corrected_influence[0]
                    if se := np.linalg.norm(influence):
                        found[sign * at] = size, se, _p_of_sum(size, influence, jump.df)
        if not found:
            return untested(
                f"Neither side has enough varied rows to try a false cutoff; plot {design.outcome} "
                f"against {design.running} and look for other jumps.",
            )
        table = pd.DataFrame(found, ["jump", "se", "p_value"]).T.sort_index()
        table.index = pd.Index([_shifted(design.cutoff, at) for at in table.index], name="cutoff")
        worst, p_value = clearest(table)
        evidence = Evidence(worst["jump"] / worst["se"], p_value, table)
        if p_value < trial.alpha:
            return evidence.failed(
                f"{design.outcome} also jumps by {number(worst['jump'])} at {design.running} = "
                f"{worst.name}, where nothing should change ({p_is(p_value)}), so the "
                "jump at the real cutoff may not be the treatment's; look for other rules or "
                "sharp bends in the plot."
            )
        return evidence.passed(
            f"{design.outcome} does not jump beyond chance at any of {len(table)} false cutoffs "
            f"({p_is(p_value)}), though another change at the real one would not show."
        )


class BandwidthSensitivity(Check):
    """Fails when a narrower bandwidth gives another answer, which shows that this one is biased.

    Wider ones are listed but not tested: they are expected to be biased.

    >>> cg.checks.BandwidthSensitivity().name
    'bandwidth_sensitivity'
    """

    takes = (DiscontinuityEffect,)

    def run(self, effect: DiscontinuityEffect, trial: Trial) -> Verdict:
        own, rows = jump_at(effect.sides, effect.window), {}
        for multiple in _BANDWIDTH_MULTIPLES:
            bandwidth, for_bias = multiple * effect.bandwidth, multiple * effect.bias_bandwidth
            window = replace(effect.window, bandwidth=bandwidth, bias_bandwidth=for_bias)
            if multiple < 1 and min(window.rows(effect.sides)) < FEWEST_ROWS:
                continue
            with suppress(DataError):  # too few points so near
                jump = own if multiple == 1 else jump_at(effect.sides, window)
                p_value = _p_of_gap(jump, own, effect.gradient) if multiple < 1 else np.nan
                rows[multiple] = bandwidth, _estimate(jump, effect), p_value
        table = pd.DataFrame(rows, ["bandwidth", "value", "p_value"]).T.rename_axis("multiple")
        if not table["p_value"].count():
            return Evidence(table=table).inconclusive(
                "Too few varied rows lie near the cutoff to try a narrower bandwidth; the effect "
                "rests on the polynomial's shape, so try another degree."
            )
        worst, p_value = clearest(table)
        evidence = Evidence(other := float(worst["value"]), p_value, table)
        if p_value < trial.alpha:
            return evidence.failed(
                f"At {worst.name:g} times the bandwidth the effect is {number(other)}, not "
                f"{number(effect.value)} ({p_is(p_value)}), so the fit misses a bend near the "
                "cutoff; give a narrower bandwidth or a higher degree."
            )
        return evidence.passed(
            f"Narrower bandwidths agree with this one within chance ({p_is(p_value)}), and from "
            f"{min(rows):g} to {max(rows):g} times it the effect runs from "
            f"{number(table['value'].min())} to {number(table['value'].max())}."
        )


def _estimate(jump: Jump, effect: DiscontinuityEffect) -> float:
    if len(jump.fitted) == 1:
        return float(effect.gradient @ jump.fitted)
    outcome, treatment = jump.fitted.tolist()
    return outcome / treatment if treatment else np.nan


def _p_of_sum(value: float, influence: Floats, df: float) -> float:
    """The p-value of a sum against 0; NaN if it has no noise to be measured by.

    A few rows next to a cutoff carry most of the variance, which fattens the far tails that a
    check relies on. Satterthwaite's degrees of freedom allow for that.
    """
    if not (se := float(np.linalg.norm(influence))):
        return np.nan
    return two_sided(value / se, min(df, 1 / ((influence / se) ** 4).sum()))


def _p_of_gap(narrow: Jump, own: Jump, gradient: Floats) -> float:
    """The p-value of the gap between two corrected jumps, which share their nearest rows."""
    influence = gradient @ own.corrected_influence
    influence[own.units.get_indexer(narrow.units)] -= gradient @ narrow.corrected_influence
    return _p_of_sum(float(gradient @ (own.corrected - narrow.corrected)), influence, narrow.df)


def _shifted(cutoff: float | datetime, by: float) -> str:
    if isinstance(cutoff, datetime):
        return (cutoff + timedelta(days=by)).isoformat(" ", "minutes").removesuffix(" 00:00")
    return f"{cutoff + by:.{4 + int(np.log10(1 + abs(cutoff / by)))}g}"


class EarlierTrends(Check):
    """The pre-trends test: a difference in differences should find no effect before treatment.

    It joins the tests of each earlier period, and of their average, by Simes's rule. Unlike a Wald
    test, that needs no covariance matrix, which few treated units could not supply. The statistic
    is the average earlier gap.

    >>> cg.checks.EarlierTrends().name
    'earlier_trends'
    """

    takes = (DiffInDiffEffect,)

    def run(self, effect: DiffInDiffEffect, trial: Trial) -> Verdict:
        if (pre_trend := effect.pre_trend) is None:
            return untested(
                "Only one period comes before the treatment, so earlier trends cannot be "
                "compared; add earlier periods if there are any.",
            )
        table = effect.events[effect.events.index < -1]
        each = np.sort(table["p_value"])
        simes = (each * len(each) / np.arange(1, len(each) + 1)).min()
        # The average gets half of the error rate: it is what finds a steady drift.
        pair = (simes, pre_trend.p_value)
        p_value = float(min(2 * min(pair), max(pair)))
        evidence = Evidence(pre_trend.value, p_value, table)
        tested = f"joint test of {len(table)} earlier period{'s' if len(table) > 1 else ''}"
        if p_value < trial.alpha:
            worst, _ = clearest(table)
            return evidence.failed(
                f"The treated and comparison units already moved apart before treatment ({tested}, "
                f"{p_is(p_value)}; the clearest gap is {number(worst['value'])}, at "
                f"period {worst.name}), so trends may not be parallel; add covariates that drive "
                "the trends, or try synthetic difference in differences."
            )
        low, high = map(number, pre_trend.ci)
        return evidence.passed(
            f"The treated and comparison units moved alike before treatment ({tested}, "
            f"{p_is(p_value)}; mean gap {low} to {high}), which supports parallel trends "
            "afterwards but cannot prove them."
        )


class FitBefore(Check):
    """Fails if the RMSPE before treatment, which is the statistic, is far above the placebos'.

    >>> cg.checks.FitBefore().name
    'fit_before'
    """

    takes = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        own, others = effect.misfit, effect.placebos["misfit"].to_numpy()
        if own <= effect.pool.rounding:
            return Evidence(own).inconclusive(
                "The synthetic control fits exactly before treatment, as it can by chance when "
                "donors outnumber periods, so the fit shows nothing; rely on the placebo in time."
            )
        if len(effect.donors) < _FEWEST_DONORS:
            return _too_few(effect, own)
        p_value = (1 + int((others >= own).sum())) / (1 + len(others))
        if own > others.max():  # ranks can go no lower, so go by how far beyond them it lies
            logs = np.log(others + effect.pool.rounding + others.mean() / 10)
            beyond = (np.log(own + others.mean() / 10) - logs.mean()) / max(logs.std(ddof=1), 1e-9)
            count = min(len(others), len(effect.donors))
            p_value = min(p_value, two_sided(beyond / np.sqrt(1 + 1 / count), count - 1) / 2)
        evidence = Evidence(own, p_value)
        found = (
            f"Before treatment the synthetic control is off by {number(own)} (root mean square), "
            f"against {number(np.median(others))} for the median placebo ({p_is(p_value)})"
        )
        if p_value < trial.alpha:
            return evidence.failed(
                f"{found}, so the donors cannot reproduce them and the later gap is no effect",
                "; add donors like them, or, if only their level differs, use SyntheticDiD.",
            )
        return evidence.passed(f"{found}, which is not unusually far.")


class PlaceboInTime(Check):
    """Fails if an effect shows when the start is moved back by a third of the earlier periods.

    Only periods before the real start are used. The statistic is that false effect.

    >>> cg.checks.PlaceboInTime().name
    'placebo_in_time'
    """

    takes = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        real = effect.pool
        if real.start.min() <= FEWEST_BEFORE:
            return untested(
                f"Moving the start back takes {FEWEST_BEFORE + 1} periods before treatment, and "
                f"there are {real.start.min()}; add earlier periods if there are any.",
            )
        back = real.start.min() // 3
        pool = replace(real, start=real.start - back, end=real.start)
        values = pool.gaps(list(pool.stand_ins(trial.seed))).value
        value, placebos = float(values[0]), values[1:]
        # A rank could seldom fall below a check's small share of the error rate, and a t test can.
        noise = max(np.hypot(placebos.std(ddof=1), placebos.mean()), pool.rounding)
        p_value = p_beyond(value, 0, noise, effect.df)
        evidence = Evidence(value, p_value)
        found = (
            f"Pretending that treatment began {back} period{'s' if back > 1 else ''} early gives a "
            f"false effect of {number(value)} ({p_is(p_value)})"
        )
        if p_value < trial.alpha:
            return evidence.failed(
                f"{found}, so the synthetic control drifts off even without treatment; look for "
                "anticipation or an earlier event, or use donors more like them."
            )
        return evidence.passed(f"{found}, no more than untreated donors show by chance.")


class LeaveOneOut(Check):
    """Fails if leaving out one donor moves the estimate by more than its own noise could.

    Each donor with weight is left out in turn, up to the 50 heaviest. The statistic is the largest
    move.

    >>> cg.checks.LeaveOneOut().name
    'leave_one_out'
    """

    takes = (SyntheticEffect,)

    def run(self, effect: SyntheticEffect, trial: Trial) -> Verdict:
        if len(effect.donors) < _FEWEST_DONORS:
            return _too_few(effect, None)
        pool, used = effect.pool, effect.donors[effect.donors > 0].iloc[:_MOST_LEFT_OUT]
        places = effect.pool_names.get_indexer(used.index).tolist()
        values = np.array([pool.without(place).gaps([]).value[0] for place in places])
        moves = values - effect.value
        table = pd.DataFrame({"weight": used, "value": values, "move": moves})
        worst = int(np.abs(moves).argmax())
        evidence = Evidence(float(moves[worst]), table=table)
        # A median, since a donor with a shock of its own also inflates the standard error.
        noise = max(effect.placebos["value"].abs().median() / _NORMAL_MAD, pool.rounding)
        limit = noise * quantile(1 - trial.alpha, len(effect.donors) - 1)
        if abs(moves[worst]) > limit:
            return evidence.failed(
                f"Leaving out the donor {used.index[worst]} moves the estimate from "
                f"{number(effect.value)} to {number(values[worst])}, more than the {number(limit)} "
                "that chance allows, so the result rests on it; check that nothing else happened "
                "to it, and report both."
            )
        return evidence.passed(
            f"Leaving out any one of the {len(used)} heaviest donors keeps the estimate between "
            f"{number(values.min())} and {number(values.max())}, so it rests on no single one."
        )


def _too_few(effect: SyntheticEffect, statistic: float | None) -> Verdict:
    return Evidence(statistic).inconclusive(
        f"With {len(effect.donors)} donors there are too few placebos to tell what is unusual; "
        f"it takes {_FEWEST_DONORS}, so add untreated units if there are any."
    )


@dataclass(frozen=True)
class Interference(Check):
    """Test the assumption that one unit's treatment leaves the outcomes of others alone.

    `ties` and `unit` are as for `Network`. Outcomes are set against the part of the neighbours'
    treatment that their covariates do not predict, so that like neighbours raise no alarm.

    >>> cg.checks.Interference([("ann", "bo"), ("bo", "cy")], "name")
    Interference(ties=<2 ties>, unit='name')
    """

    needs = ("fit.given", "fit.balancing_weights", "means")

    ties: Any
    unit: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "ties", Ties.of(self.ties))

    def run(self, effect: AdjustedEffect, trial: Trial) -> Verdict:
        if isinstance(effect.estimand, Network):
            return _untested("this effect already allows for it; read its spillover")
        if len(effect.sample.arms) > 2:
            return _untested("the treatment has more than two levels; recode it as 0 and 1")
        network = Network(effect.estimand, self.ties, self.unit)
        neighbours = neighbours_of(effect.request, network, None)
        is_tied = (neighbours.degree > 0) & (neighbours.unknown == 0)
        sample = effect.sample.where(lambda block: neighbours.of(block, is_tied) & (block.r > 0))
        table = _slopes(sample.with_treatment(), neighbours) if sample.n >= _FEWEST_TIED else None
        if table is None or table.empty:
            return _untested(
                "the covariates leave too little variation in the neighbours' treatment, or none "
                "in the outcome; see that the ties are complete"
            )
        worst, p = clearest(table)
        evidence = Evidence(z := float(worst["z"]), p, table)
        if p < trial.alpha:
            return evidence.failed(
                f"Among like units, {network.outcome} {'rises' if z > 0 else 'falls'} with "
                f"{worst.name} ({p_is(p)}), so the treatment spills over or neighbours share "
                "a hidden confounder",
                "; use cg.Network to tell the direct effect from the spillover.",
            )
        return evidence.passed(
            f"Among like units, {network.outcome} does not clearly move with the neighbours' "
            f"treatment ({p_is(p)}); a small spillover, or one along other ties, could remain."
        )


def _untested(why: str) -> Verdict:
    return untested(f"Interference was not tested, because {why}.")


def _slopes(sample: Sample, neighbours: Neighbours) -> pd.DataFrame:
    """The outcome's slope on each measure of exposure, with the covariates partialled out."""
    chance = neighbours.chance("any")
    expected = neighbours.share(neighbours.ties @ neighbours.scores)
    centred = {
        "having a treated neighbour": neighbours.exposed("any") - chance,
        "the share of neighbours treated": neighbours.share(neighbours.treated) - expected,
    }
    sample = neighbours.added(
        sample, {"[chance of exposure]": chance, "[expected share]": expected}, flexible=True
    )
    responses = [Response("the outcome", Family(), lambda block: block.y)]
    responses += [
        Response(name, Family(), lambda block, v=values: neighbours.of(block, v))  # type: ignore[misc]
        for name, values in centred.items()
    ]
    fits = Spline().fit(sample, responses)

    def residuals(block: Block) -> Floats:
        left = [fit.response.values(block) - fit.predict(block)[0] for fit in fits]
        return np.array([(1 - fits[0].leverage(block)) ** -0.5, *left])

    hc2, outcome, *exposures = sample.gather(residuals)
    rows, tests = sample.whole("Interference"), {}
    for name, exposure in zip(centred, exposures, strict=True):
        if exposure @ exposure < _LEAST_VARIATION or outcome.std() <= 1e-9 * rows.y.std():
            continue
        weight = rows.w * exposure / (rows.w @ exposure**2)
        slope = weight @ outcome
        influence = weight * (outcome - slope * exposure) * hc2
        spread = sandwich(Estimates(np.array([slope]), sample, by_row(sample, influence[None])))
        units = neighbours.places[rows.row]
        spread = network_hac(spread, neighbours.ties, units, influence, rows.cluster)
        if se := spread.se[0]:
            tests[name] = (slope, se, slope / se, two_sided(slope / se, spread.df[0]))
    return pd.DataFrame(list(tests.values()), list(tests), ["slope", "se", "z", "p_value"])
