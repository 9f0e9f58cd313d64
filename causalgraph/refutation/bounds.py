"""Bounds on omitted-variable bias.

A confounder that explains the shares `r2_outcome` of the outcome's residual variance σ², and
`r2_treatment` of the second moment of the effect's Riesz representer, ν², biases it by at most

    sqrt(σ² ν² * r2_outcome * r2_treatment / (1 - r2_treatment))

(Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022). For a least-squares coefficient, ν² is
one over the treatment's residual variance, the shares are partial R², and the bound is that of
Cinelli and Hazlett (2020).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import chances
from causalgraph.diagnostics.positivity import least_chance
from causalgraph.errors import DataError, MethodError
from causalgraph.estimators.aipw import DoublyRobust, outcome_models
from causalgraph.estimators.iterated import Step
from causalgraph.estimators.partialling import (
    Nuisance,
    Residuals,
    Slope,
    choose_controls,
    partial_out,
)
from causalgraph.inference.covariance import sandwich, standard_error
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import quantile
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto, Linear
from causalgraph.models.basis import read_terms
from causalgraph.models.model import Plain, is_flexible
from causalgraph.refutation.check import (
    at_own_treatment,
    default_estimator,
    fit_as_weighted,
    offers,
)

Basis = Literal["least_squares", "riesz", "mediator"]

MULTIPLES = (1, 2, 3)
# In standard errors. A bias of a half leaves a 95% interval covering 92% (Cochran 1977).
_SMALL_GAP = 0.5
_EXACT = 1e-10  # a share of a sum of squares that is only rounding


@dataclass(frozen=True, eq=False)
class Bound:
    """How far a confounder of a given strength can move an effect, taken as a difference."""

    basis: Basis
    difference: float
    sigma2: float
    nu2: float
    margin: float = np.inf  # from the difference to its interval's end on the side of zero
    noise: float = 0.0  # the like margin of sqrt(sigma2 * nu2)
    correlation: float = 0.0  # between the estimates of that root and of the difference's size
    # For a ratio: its scale, its two means, and the axes of their bias for a unit of bias.
    ratio: tuple[str, Floats, Floats] | None = None
    benchmark: tuple[float, float] | None = None  # its partial R² with the treatment and outcome

    def robustness(self) -> float:
        """The strength, with both the treatment and the outcome, that takes the effect to zero."""
        return _robustness_value(abs(self.difference) / np.sqrt(self.sigma2 * self.nu2))

    def robustness_alpha(self) -> float:
        """The strength that takes the confidence interval to zero."""
        unit = np.sqrt(self.sigma2 * self.nu2)
        size, margin, noise = np.array([abs(self.difference), self.margin, self.noise]) / unit
        if size <= margin:
            return 0.0
        if self.basis == "least_squares" and size * margin > 1:
            return float((size**2 - margin**2) / (1 + size**2))
        # The least k at which size - k equals its own margin, which is the root of a quadratic.
        a, b, c = 1 - noise**2, size - self.correlation * margin * noise, size**2 - margin**2
        return _robustness_value(c / (b + np.sqrt(max(b**2 - a * c, 0))))

    def moved(self, r2_treatment: Any, r2_outcome: Any) -> Any:
        """The effect, on its own scale, if such a confounder works towards no effect."""
        bias = np.sqrt(self.sigma2 * self.nu2 * r2_outcome * r2_treatment / (1 - r2_treatment))
        if self.ratio is None:
            return self.difference - np.copysign(bias, self.difference)
        # The two means move within an ellipse, so the ratio is most extreme on its rim.
        (scale, means, axes), angles = self.ratio, np.radians(np.arange(0, 360, 2))
        rim = np.multiply.outer(bias, axes @ [np.cos(angles), np.sin(angles)])
        pair = np.maximum(means[:, None] + rim, 1e-9 * means.max())
        if scale == "odds_ratio":
            pair = pair / np.maximum(1 - pair, 1e-9)
        ratios = pair[..., 1, :] / pair[..., 0, :]
        return ratios.min(axis=-1) if self.difference > 0 else ratios.max(axis=-1)

    def benchmarked(self, short: Bound, long: Bound | None = None) -> Bound:
        """The bound with the strength of the covariates that `short` lacks and `long` has."""
        long = long or self
        shares = max(1 - short.nu2 / long.nu2, 0), max(1 - long.sigma2 / short.sigma2, 0)
        return replace(self, benchmark=shares)

    def table(self) -> pd.DataFrame | None:
        """What confounders some times as strong as the benchmark could do; None without one.

        A multiple that would explain more than all of the treatment cannot exist, and has no row.
        """
        if self.benchmark is None:
            return None
        d, y = self.benchmark
        k = np.array([each for each in MULTIPLES if each * d < 1 - d], dtype=int)
        m = k * d**2 / ((1 - k * d) * (1 - d))
        r2_treatment = k * d / (1 - d)
        r2_outcome = np.minimum((np.sqrt(k) + np.sqrt(m)) ** 2 / (1 - m) * y / (1 - y), 1)
        value = self.moved(r2_treatment, r2_outcome)
        columns = {"r2_treatment": r2_treatment, "r2_outcome": r2_outcome, "value": value}
        return pd.DataFrame(columns, pd.Index(k, name="multiple"))


def bound_of(effect: Any, benchmark: Sequence[str]) -> Bound:
    """The bound that is about this effect, with the strength of any benchmark."""
    if effect.estimand.strategy == "mediation":
        return _of_mediators(effect, benchmark)
    is_partial = offers(effect, "fit.residuals")
    is_own_regression = is_partial and _is_linear(effect.method)
    may_regress = effect.scale == "difference" and not (is_own_regression or effect.imputed)
    if may_regress and (bound := _of_least_squares(effect, benchmark)):
        return bound
    return _of_partially_linear(effect, benchmark) if is_partial else _of_aipw(effect, benchmark)


def _of_least_squares(effect: Any, benchmark: Sequence[str]) -> Bound | None:
    """The bound of a regression coefficient, if the effect is linear or the coefficient is near."""
    fit, is_linear = effect.fit, _is_linear(effect.method)
    sample, given = (fit.sample, effect.method.outcome.terms) if is_linear else (fit.given, ())
    terms = _terms_without(given or (), [sample.treatment], sample)
    bound = _of_residuals(fit.task, sample, _regression(sample, terms), effect.level)
    agrees = _agrees(bound, effect)
    is_near = agrees and abs(bound.difference - effect.value) <= _SMALL_GAP * effect.se
    if not (bound.difference * effect.value > 0 and (is_linear or is_near)):
        return None
    bound = bound if agrees else _with_own_margin(bound, effect)
    if not benchmark:
        return bound
    short = _regression(_without(sample, benchmark), _terms_without(terms, benchmark, sample))
    return bound.benchmarked(_of_residuals(fit.task, sample, short))


def _of_partially_linear(effect: Any, benchmark: Sequence[str]) -> Bound:
    """The bound of an effect that is itself a slope between residuals."""
    fit, method = effect.fit, effect.method
    bound = _of_residuals(fit.task, fit.sample, fit.residuals, effect.level)
    if effect.imputed or not _is_linear(method):
        bound = _with_own_margin(replace(bound, basis="riesz", difference=effect.value), effect)
    elif not _agrees(bound, effect):
        bound = _with_own_margin(bound, effect)
    if not benchmark:
        return bound
    fewer = {
        role: replace(model, terms=_terms_without(model.terms, benchmark, fit.sample))
        for role, model in vars(method).items()
        if isinstance(model, Plain) and model.terms
    }
    short = replace(method, **fewer).solve(_without(fit.given, benchmark), fit.task)
    return bound.benchmarked(_of_residuals(fit.task, short.sample, short.residuals))


def _of_aipw(effect: Any, benchmark: Sequence[str]) -> Bound:
    """The bound from flexible nuisance models, on the rows that the effect is about."""
    fit, method, sample = effect.fit, effect.method, effect.fit.sample
    if isinstance(method, DoublyRobust) and all(map(is_flexible, method.models())):
        method, robust = replace(method, trim=None), fit
    else:
        method, robust = (
            DoublyRobust(),
            fit_as_weighted(default_estimator(effect), sample, fit.task),
        )
    bound = _with_own_margin(_of_representer(robust, effect), effect)
    if not benchmark:
        return bound
    # Both models must come from the same rows, and a curve's smoothing must not pass for strength.
    task, long = replace(fit.task, doses=None), bound
    if effect.request.subgroup or fit.task.doses is not None:
        long = _of_representer(fit_as_weighted(method, sample, task))
    short = _of_representer(fit_as_weighted(method, _without(sample, benchmark), task))
    return bound.benchmarked(short, long)


def _of_mediators(effect: Any, benchmark: Sequence[str]) -> Bound:
    """The bound on an indirect effect, for a confounder of the mediators and the outcome.

    That biases the mediators' slopes in the outcome model, and the indirect effect with them, by as
    much as the treatment moves the mediators. The bound is for that sum of slopes, in treated rows.
    """
    fit, estimand = effect.fit.whole, effect.estimand
    block, sample = fit.sample.whole("Sensitivity"), replace(fit.sample, is_binary=False)
    mediators = []
    for name in estimand.mediators:
        values, count = block.columns[name], len(sample.levels.get(name, ()))
        mediators += [1.0 * (values == code) for code in range(1, count)] if count else [values]
    outcome = fit.models.outcome if isinstance(fit.models.outcome, Linear) else Auto()
    models = replace(fit.models, propensity=Auto(), outcome=outcome, folds=None)
    weight = block.w * (block.r > 0) * (block.t == 1 if sample.arms else 1)

    def regressed(responses: Sequence[Any], covariates: Sequence[str]) -> Any:
        step = Step.of(sample, covariates, models, is_last=True)
        return step.regress([Traced(each) for each in responses], (0, 1))

    def covariance(fits: Sequence[Any]) -> Any:
        left = np.array([(each.response - each.at(block.t)).values for each in fits])
        return left * weight @ left.T / weight.sum()

    control, treated = fit.levels
    moved = (e.at(treated) - e.at(control) for e in regressed(mediators, estimand.adjustment))
    shift = np.array([np.average(each.values, weights=block.w) for each in moved])

    def bound_without(columns: Sequence[str]) -> Bound:
        held = [n for n in (*estimand.adjustment, *estimand.confounders) if n not in columns]
        sigma2 = covariance(regressed([block.y], [*held, *estimand.mediators])).item()
        nu2 = shift @ np.linalg.pinv(covariance(regressed(mediators, held))) @ shift
        if min(sigma2, nu2) <= 0:
            raise MethodError("Nothing is left of the outcome or the mediators to be confounded.")
        return Bound("mediator", effect.value, sigma2, nu2, effect.ci[1] - effect.value)

    bound = bound_without(())
    return bound.benchmarked(bound_without(benchmark)) if benchmark else bound


def holds_no_effect(effect: Any) -> bool:
    """Whether the effect's confidence interval includes no effect."""
    return bool(effect.ci[0] <= effect.request.options.is_ratio <= effect.ci[1])


def with_collinear(sample: Sample, benchmark: Sequence[str]) -> tuple[str, ...]:
    """The benchmark with the columns that determine it, such as the rest of a set of dummies.

    Beside those it would explain nothing, however strong the thing that it stands for.
    """
    pilot, rest = sample.pilot, [name for name in sample.covariates if name not in benchmark]

    def is_determined(name: str, by: list[str]) -> bool:
        # A category is determined if an arbitrary function of its levels is.
        scores = np.random.default_rng(0).normal(size=len(pilot.levels.get(name, ())))
        centre = pilot.centres[name]

        def values(block: Block) -> Floats:
            column = block.columns[name][None]
            return scores[column] if len(scores) else column - centre

        left = _partialled(pilot.with_covariates(by), [], values, 1)
        return bool(left.products[0, 0] < _EXACT * left.squares[0])

    def needed(name: str, held: list[str], others: list[str]) -> list[str]:
        """The fewest `others` that determine a column beside the `held` ones, found by halving."""
        if is_determined(name, held):
            return []
        if len(others) == 1:
            return others
        first, second = others[: len(others) // 2], others[len(others) // 2 :]
        first = needed(name, held + second, first)
        return first + needed(name, held + first, second)

    for name in benchmark:
        while is_determined(name, rest) and (found := needed(name, [], rest)):
            rest = [each for each in rest if each not in found]
    return (*benchmark, *(n for n in sample.covariates if n not in rest and n not in benchmark))


def _robustness_value(k: float) -> float:
    """The share r at which r / sqrt(1 - r) is k."""
    return float(2 * k / (k + np.sqrt(k**2 + 4)))


def _agrees(bound: Bound, effect: Any) -> bool:
    """Whether the bound's interval gives the same verdict on no effect as the effect's own."""
    return bool(abs(bound.difference) <= bound.margin) == holds_no_effect(effect)


def _with_own_margin(bound: Bound, effect: Any) -> Bound:
    """The bound with an interval that reaches as near to no effect as the effect's own does."""
    if holds_no_effect(effect):
        return replace(bound, margin=np.inf)
    numbers = np.array([effect.value, *effect.ci])
    if effect.request.options.is_ratio:
        numbers = np.log(np.maximum(numbers, 1e-300))
    value, *ends = numbers
    return replace(bound, margin=abs(bound.difference) * (1 - min(ends, key=abs) / value))


def _without(sample: Sample, columns: Sequence[str]) -> Sample:
    return sample.with_covariates(name for name in sample.covariates if name not in columns)


def _require_residual(left: float, whole: float, sample: Sample) -> None:
    if not left > 1e-13 * whole:
        raise DataError(
            f"A regression fits the outcome {sample.outcome!r} exactly, so it leaves nothing for a "
            "confounder to explain. Sensitivity needs more rows, or an outcome that varies beyond "
            "the treatment and the covariates."
        )


def _is_linear(method: Any) -> bool:
    return isinstance(getattr(method, "outcome", None), Linear) and method.is_textbook


def _terms_without(terms: Sequence[str], columns: Sequence[str], sample: Sample) -> list[str]:
    known = (*sample.covariates, sample.treatment)
    return [text for text in terms if set(columns).isdisjoint(read_terms([text], known)[0])]


def _partialled(sample: Sample, terms: Sequence[str], columns: ByRow, count: int) -> Residuals:
    controls = choose_controls(sample, [Nuisance(Linear([*sample.covariates, *terms]), {})])
    return partial_out(sample, controls, columns, count)


def _regression(sample: Sample, terms: Sequence[str]) -> Residuals:
    """The residuals of the treatment and the outcome, on each covariate and any further terms."""
    is_dose = not sample.arms
    if len(sample.arms) > 2:
        others = sample.spare_name("other arms")
        sample = sample.with_column(others, lambda block: block.t * (block.t > 1), sample.arms)
    t_centre, y_centre = sample.centres[sample.treatment], sample.centres[sample.outcome]

    def columns(block: Block) -> Floats:
        return np.array([block.t - t_centre if is_dose else block.t == 1, block.y - y_centre])

    return _partialled(sample, terms, columns, 2)


def _of_residuals(task: Any, sample: Sample, left: Residuals, level: float | None = None) -> Bound:
    """The bound of the slope between residuals; with a `level`, that of its textbook interval."""
    (tt, ty), (_, yy) = left.products
    df = left.rows - left.rank - 1
    _require_residual((tt * yy - ty**2) * (df > 1), tt * left.squares[1], sample)
    slope, unexplained = ty / tt, yy - ty**2 / tt
    step = 1.0 if task.doses is None else np.diff(task.doses)[0]
    bound = Bound("least_squares", float(step * slope), unexplained, step**2 / tt)
    if level is None:
        return bound
    se, se_df = np.sqrt(unexplained / df / tt), df - 1.0
    if sample.is_clustered or sample.is_weighted or sample.has_gaps:
        se, se_df = standard_error(sample, Slope(left).influence)
    # The confounder would use up one more degree of freedom.
    return replace(bound, margin=quantile(level, se_df) * abs(step) * se * np.sqrt(df / (df - 1)))


class _Representer(NamedTuple):
    """A block's part in the second moment of a Riesz representer, before it is normalised."""

    sums: tuple[Floats, float, float]  # products of the values' representers; target; all weight
    moment: Floats  # each row's term of the effect's second moment
    size: Floats  # and of the target's size


def _of_representer(fit: Any, effect: Any = None) -> Bound:
    """σ² and ν² from an AIPW fit; with an `effect`, also their noise and its values."""
    if hasattr(fit, "residuals"):  # a heaped dose has a partially linear slope
        bound = replace(_of_residuals(fit.task, fit.sample, fit.residuals), basis="riesz")
        return replace(bound, difference=effect.value) if effect else bound
    sample, models = fit.sample, outcome_models(fit, fit.sample)
    signs = np.array([-1.0, 1.0] if len(fit.values) > 1 else [1.0])
    representer = _for_arms(fit) if sample.arms else _for_doses(fit, signs)

    def outcome(block: Block) -> Floats:
        leverage = np.max([model.leverage(block) for model in models], axis=0)
        squares = (block.y - at_own_treatment(models, block)) ** 2 / (1 - leverage)
        return np.array([squares, np.ones(len(block))]) * (block.w * block.r)

    (squares, recorded), (gram, size, total) = sample.sum(
        lambda block: (outcome(block).sum(axis=1), representer(block).sums)
    )
    _require_residual(squares / recorded, sample.outcome_variance, sample)
    moment = signs @ gram @ signs
    bound = Bound("riesz", 0.0, squares / recorded, moment * total / size**2)
    if effect is None:
        return bound
    means, own = effect.fit.values[: len(signs)], fit.estimates.influence

    def influence(block: Block) -> Floats:
        """On the difference, and on the logarithm of sqrt(sigma2 * nu2)."""
        (row_squares, weight), row = outcome(block), representer(block)
        of_sigma2 = row_squares / squares - weight / recorded
        of_nu2 = row.moment / moment + block.w / total - 2 * row.size / size
        return np.array([signs @ own(block)[: len(signs)], (of_sigma2 + of_nu2) / 2])

    covariance = sandwich(Estimates(np.zeros(2), sample, influence))
    difference, se = float(signs @ means), covariance.se
    ratio = None
    if effect.request.options.is_ratio:
        # The mean of an arm that is itself the target is observed, and so has no bias.
        is_biased = np.arange(2) != fit.task.target.arm
        gram = gram * np.outer(is_biased, is_biased)
        values, vectors = np.linalg.eigh(gram / (signs @ gram @ signs))
        ratio = effect.scale, means, vectors * np.sqrt(np.maximum(values, 0))
    return replace(
        bound,
        difference=difference,
        noise=quantile(effect.level, effect.df) * se[1] * np.sqrt(bound.sigma2 * bound.nu2),
        correlation=np.sign(difference) * covariance.matrix[0, 1] / se.prod(),
        ratio=ratio,
    )


def _for_arms(fit: Any) -> Callable[[Block], _Representer]:
    """The representers of the arms' means: the target's inverse-probability weights."""
    target, score, least = fit.task.target, fit.score, least_chance(fit.sample.shares)[:2, None]

    def of(block: Block) -> _Representer:
        chance = np.maximum(chances(score, block)[:2], least)
        tilt = block.w * target.tilt(chance)
        # The squared weight's mean given the covariates, which a few rows cannot dominate.
        squares = tilt * target.tilt(chance) / chance
        # A row's treatment moves the logarithm of each chance by so much.
        surprise = in_arm(block, 2) / chance - 1
        of_tilt = surprise[list(target.tilted)].sum(axis=0)
        moment = (squares * (1 + 2 * of_tilt - surprise)).sum(axis=0)
        sums = np.diag(squares.sum(axis=1)), tilt.sum(), block.w.sum()
        return _Representer(sums, moment, tilt * (1 + of_tilt))

    return of


def _for_doses(fit: Any, signs: Floats) -> Callable[[Block], _Representer]:
    """The representers of a dose's estimates: the weights of the residuals in their correction."""
    weights, total = fit.weights, fit.sample.sum(lambda block: block.w.sum())

    def of(block: Block) -> _Representer:
        scaled = total * weights(block) / np.sqrt(np.maximum(block.w * block.r, 1e-300))
        sums = scaled @ scaled.T, block.w.sum(), block.w.sum()
        return _Representer(sums, (signs @ scaled) ** 2, block.w)

    return of
