"""`cg.heterogeneity`: how an effect varies between rows, as judged on held-out rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.roles import level_key
from causalgraph.data.sample import Sample
from causalgraph.display import plots
from causalgraph.display.progress import working
from causalgraph.display.text import Printable, number, p_is
from causalgraph.errors import (
    Caveat,
    DataError,
    MethodError,
    listing,
    require_choice,
    require_whole,
    warn_of,
)
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import answer
from causalgraph.estimators.method import Request
from causalgraph.estimators.partially_linear import PartiallyLinear
from causalgraph.identification import Estimand, adjustment_problem
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, two_sided
from causalgraph.models.basis import NUMBER, Basis, Design, whitener
from causalgraph.parallel import in_parallel
from causalgraph.targeting.columns import Column, NewRows, Region, columns_of
from causalgraph.targeting.learner import (
    FOLDS,
    LEAST_UNITS,
    Contrast,
    EffectModel,
    Learner,
    folds,
    interval,
    mean,
    members,
    scored_rows,
)
from causalgraph.targeting.policy import TRAINING_FOLDS, Evidence, Policy
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUPS = 5
_MOST_BINS = 30
_MOST_PRINTED_TERMS = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Heterogeneity(Printable, Result):
    """How an effect varies with some columns. A pickle of it holds none of the study's rows."""

    on: tuple[str, ...]
    p_value: float  # of the test that the effect is the same for all
    coefficients: pd.DataFrame  # the best linear projection of the effect on `on`
    groups: pd.DataFrame  # the effect in fifths of the held-out rows, by predicted benefit
    qini: Interval  # the area between the Qini curve and random targeting
    qini_curve: pd.DataFrame
    profiles: Mapping[str, pd.DataFrame]  # the mean predicted effect along each column
    outcome: str
    comparison: str
    population: str
    better: str
    level: float
    seed: int
    notes: tuple[str, ...]
    caveats: tuple[Caveat, ...]

    _arms: tuple[Any, ...]
    _models: Mapping[int, EffectModel]  # by arm
    _columns: Sequence[Column]
    _region: Region
    _evidence: Evidence | None

    def __reduce__(self) -> tuple[Any, ...]:
        return Result.__reduce__(replace(self, _evidence=None))

    @property
    def varies(self) -> bool:
        """Whether the test rejects an even effect, at one less the confidence level."""
        return self.p_value < 1 - self.level

    def predict(self, frame: object, treated: Any = None) -> pd.DataFrame:
        """The effect for rows like these: `value`, `se`, `low`, `high` and `supported`.

        `treated` names another level to compare with the control. A row that the study does not
        cover is not `supported`, and one with a blank or an unseen level has no numbers.
        """
        known = {level_key(self._arms[arm]): arm for arm in self._models}
        if (arm := 1 if treated is None else known.get(level_key(treated))) is None:
            levels = listing(repr(self._arms[each]) for each in self._models)
            raise MethodError(f"treated={treated!r} has no effects by row. These have: {levels}.")
        model, rows = self._models[arm], NewRows(frame, self._columns)
        with working("Predicting"):
            value, se, df = model.estimates(rows.block)
        found = _table(value, se, df, self.level)
        found.loc[rows.is_unusable] = np.nan
        is_plain = ~(rows.is_unusable | rows.is_outside)
        supported = is_plain & self._region.holds(rows.block, arm)
        caveats = rows.caveats("They have no prediction.")
        if lonely := np.count_nonzero(is_plain & ~supported):
            text = (
                f"{lonely:,} of the rows have almost no counterpart in one of the study's arms. "
                "Their effects are extrapolations, and `supported` is False."
            )
            caveats.append(Caveat(text, "positivity"))
        warn_of(caveats)
        return found.assign(supported=supported).set_axis(rows.index)

    def policy(self, cost: float | Mapping[Any, float] = 0, depth: int = 2) -> Policy:
        """A tree of at most `depth` questions that says whom to treat, and with which level.

        `cost` is that of treating one row, in the outcome's units: one number, or one by level.
        """
        if self._evidence is None:
            raise MethodError(
                "A policy is valued on the study's rows, which a pickle leaves out. Call .policy() "
                "before pickling, and pickle the policy too."
            )
        with working("Choosing a policy"):
            return self._evidence.policy(cost, depth)

    def sentence(self) -> str:
        """The finding in words."""
        effect, columns = f"effect of {self.comparison} on {self.outcome}", listing(self.on)
        if not self.varies:
            return (
                f"There is no evidence that the {effect} varies with {columns} "
                f"({p_is(self.p_value)}), for {self.population}. Nothing here says whom to treat."
            )
        least, most = map(number, self.groups["value"].iloc[[0, -1]])
        return (
            f"The {effect} varies with {columns} ({p_is(self.p_value)}), for {self.population}. "
            f"It is {least} in the fifth predicted to benefit least, and {most} in the fifth "
            "predicted to benefit most."
        )

    def describe(self) -> str:
        """How it was estimated, for a methods paragraph."""
        return (
            "Conditional average treatment effects were fitted to doubly robust pseudo-outcomes "
            "(Nie and Wager 2021; Kennedy 2023), by averaging regressions on adaptively chosen "
            "terms. The test, the groups and the Qini curve come from four folds, each judged by a "
            "model from those before it. Rules are chosen on two folds, and valued on two more."
        )

    def sections(self) -> list[str | pd.DataFrame]:
        terms = self.coefficients
        strength = (terms["value"] / terms["se"]).abs().fillna(0).to_numpy()[1:]
        strongest = np.sort(np.argsort(-strength, kind="stable")[:_MOST_PRINTED_TERMS]) + 1
        cut = f" (the {len(strongest)} clearest terms)" if len(strongest) < len(strength) else ""
        low, high = map(number, self.qini.ci)
        return [
            self.sentence(),
            *(f"  {note}" for note in (*self.caveats, *self.notes)),
            f"The effect on held-out rows, from least to most predicted benefit (a {self.better} "
            f"{self.outcome}):",
            self.groups,
            f"Area under the Qini curve: {number(self.qini.value)} ({100 * self.level:g}% CI "
            f"{low} to {high}); 0 is no better than treating at random.",
            f"The best linear summary of the effect{cut}:",
            terms.iloc[[0, *strongest]],
        ]

    def to_dict(self) -> dict[str, Any]:
        """The findings, as plain values that strict JSON can hold."""
        names = ["on", "p_value", "varies", "outcome", "comparison", "population", "better"]
        found = {
            name: getattr(self, name) for name in [*names, "level", "seed", "notes", "caveats"]
        }
        found["qini"] = {name: getattr(self.qini, name) for name in ("value", "se", "ci")}
        for name in ("groups", "coefficients"):
            found[name] = getattr(self, name).reset_index().to_dict("records")
        return plain(found)  # type: ignore[no-any-return]

    def plot(self, kind: str | None = None, ax: Axes | None = None) -> Axes:
        """Draw the "groups", the "qini" curve, or the effect along the column that `kind` names."""
        kind = "groups" if kind is None else kind
        require_choice("kind", kind, ("groups", "qini", *self.on))
        if kind == "qini":
            return plots.qini(self.qini_curve, self.outcome, ax)
        shown = self.profiles.get(kind, self.groups.rename_axis("Fifth, by predicted benefit"))
        is_number = any(each.name == kind and not each.levels for each in self._columns)
        return plots.effects_along(shown, self.outcome, is_number, ax)


def heterogeneity(
    effect: Effect,
    on: str | Sequence[str] | None = None,
    *,
    better: Literal["higher", "lower"] = "higher",
    seed: int = 0,
) -> Heterogeneity:
    """Who benefits: the effect by row, a test that it varies, and rules for whom to treat.

    `on` names columns that were fixed before the treatment; by default, the adjustment set.
    `better` says which way of the outcome is a benefit. `seed` deals the rows into folds.

    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"age": rng.integers(20, 80, 2000), "t": rng.integers(0, 2, 2000)})
    >>> data["y"] = 3 * data.t * (data.age > 50) + rng.normal(size=2000)
    >>> effect = cg.estimate(cg.identify(cg.Graph("{age t} -> y"), "t", "y"), data)
    >>> cg.heterogeneity(effect).policy(cost=1).rules
    ('If age is at most 50, give t = 0.', 'If age is above 50, give t = 1.')
    """
    require_choice("better", better, ("higher", "lower"))
    require_whole("seed", seed, 0)
    names, notes = _modifiers(_estimand_of(effect), on, effect.request)
    with working("Estimating effects by row"):
        found = _estimated(effect, names, notes, better, seed)
    warn_of(found.caveats)
    return found


def _estimated(
    effect: Effect, names: tuple[str, ...], notes: list[str], better: str, seed: int
) -> Heterogeneity:
    widened = _adjusted_for(effect, names)
    fit, level, sign = widened.fit, effect.level, 1 if better == "higher" else -1
    assert isinstance(fit, ArmFit)
    sample, contrasts, score = scored_rows(fit, names, seed)
    if not sample.informative:
        raise DataError(f"Every row has the same {listing(names)}. Name other columns with on=.")

    learner = Learner(sample)
    models = {each.arm: learner.fit(each.response, seed) for each in contrasts}
    held_out = [_HeldOut(learner, each, sign) for each in contrasts]
    p_values = [each.p_value() for each in held_out]
    qini, curve = held_out[0].qini(level)
    columns = columns_of(sample, widened.request)
    trained = {each.contrast: each.drafts[TRAINING_FOLDS - 1] for each in held_out}
    varies = min(p_values) * len(p_values) < 1 - level  # Bonferroni's test

    if effect.scale != "difference":
        notes.append("Effects by row are differences, although the average effect is a ratio.")
    if rare := [arm for code, arm in enumerate(sample.arms) if code and code not in models]:
        notes.append(f"No policy gives {listing(rare)}, with fewer than {LEAST_UNITS} rows.")
    is_same = set(names) == set(fit.sample.covariates)
    return Heterogeneity(
        on=names,
        p_value=p_values[0],
        coefficients=_best_linear_projection(sample, contrasts[0], level),
        groups=held_out[0].groups(level),
        qini=qini,
        qini_curve=curve,
        profiles=_profiles(sample, models[1], level),
        outcome=sample.label(sample.outcome),
        comparison=effect.comparison,
        population=_population(effect, fit, sample.n),
        better=better,
        level=level,
        seed=seed,
        notes=tuple(notes),
        caveats=tuple(each for each in widened.caveats if each not in effect.caveats),
        _arms=sample.arms,
        _models=models,
        _columns=columns,
        _region=Region(sample, score if is_same else None),
        _evidence=Evidence(sample, columns, trained, sign, level, varies),
    )


def _estimand_of(effect: Effect) -> Estimand:
    """The effect's estimand, if effects by row have a meaning for it."""
    if not isinstance(effect, Effect):
        raise MethodError(
            "heterogeneity takes the effect that cg.estimate returns, not a "
            f"{type(effect).__name__}."
        )
    if effect.imputed:
        raise MethodError(
            "Effects by row need one complete data set, and this effect pools several. Estimate "
            "with missing='drop', or say with fill= what a blank stands for."
        )
    estimand, options = effect.estimand, effect.request.options
    if estimand.strategy != "backdoor":
        why = f"need a backdoor estimand, and this one's strategy is {estimand.strategy!r}"
    elif options.duration is not None:
        why = "are not offered for the time to an event"
    elif not effect.fit.sample.arms:
        why = f"compare levels, and {estimand.treatment!r} is a dose"
    elif options.second_cluster:
        why = "are judged on held-out clusters, and no split keeps two kinds of cluster whole"
    elif not (isinstance(effect.fit, ArmFit) or isinstance(effect.method, PartiallyLinear)):
        why = f"need each arm's adjusted mean, which {type(effect.method).__name__} does not give"
    else:
        return estimand  # type: ignore[no-any-return]
    raise MethodError(
        f"Effects by row {why}. Compare subgroups instead: pass by= to cg.estimate, or estimate "
        "on each subgroup's rows."
    )


def _modifiers(estimand: Estimand, on: Any, request: Request) -> tuple[tuple[str, ...], list[str]]:
    """The columns that the effect may vary with, as the graph allows, and notes on them."""
    given = estimand.adjustment if on is None else [on] if isinstance(on, str) else on
    names = tuple(dict.fromkeys(given)) if np.iterable(given) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise MethodError(
            "on= must name the columns that the effect may vary with, such as on=['age']"
            + (": the adjustment set is empty." if on is None else f", not {on!r}.")
        )
    graph, treatment = estimand.graph, estimand.treatment
    chosen_by = [
        *(request.options.where or ()),
        *([request.subgroup.column] if request.subgroup else []),
    ]
    why = adjustment_problem(estimand, [*names, *chosen_by])
    if later := [name for name in names if name in graph.dag.descendants([treatment])]:
        why = why or f"{later[0]} is an effect of {treatment}, so it is not known before treating."
    if why:
        raise MethodError(
            f"on= would bias the effects: {why} Name columns that were fixed before the treatment."
        )
    unknown = [name for name in names if name not in graph.nodes]
    note = f"The graph lacks {listing(unknown)}, so it cannot vouch that {treatment} came later."
    return names, [note] if unknown else []


def _adjusted_for(effect: Effect, names: Sequence[str]) -> Effect:
    """The effect with a fit of each arm's mean whose nuisance models hold all of these columns.

    A column outside the adjustment set may well drive the treatment, and scores that ignore it are
    then biased within its values, although right on average.
    """
    request, estimand = effect.request, effect.estimand
    extra = [name for name in names if name not in estimand.adjustment]
    if isinstance(effect.fit, ArmFit) and not extra:
        return effect
    method, request = request.method, request.with_options(by=None)
    if isinstance(method, PartiallyLinear):
        method, request = DoublyRobust(), request.with_options(target="ato")
    wider = replace(
        request,
        estimand=replace(estimand, adjustment=(*estimand.adjustment, *extra)),
        source=request.subgroup or request.source,
        method=method.including(extra),  # type: ignore[attr-defined]
    )
    return answer(wider)


def _population(effect: Effect, fit: ArmFit, count: int) -> str:
    """Whom averages over so many of the fit's rows are about; some may have gone unmatched."""
    if count == effect.n and fit.task.target.name == effect.target:
        return effect.population
    return fit.task.target.in_words(fit.eligible or fit.sample, is_narrowed=True)


class _HeldOut:
    """The rows after the first fold, each with the benefit that the folds before it predict.

    In ordinary cross-validation every pair of folds meets twice, once in each role, which under an
    even effect makes standard errors too small (Wager 2024). `sign` is -1 if lower is better.
    """

    def __init__(self, learner: Learner, contrast: Contrast, sign: int) -> None:
        sample, whole = learner.sample, learner.sample.whole("")
        fold, self.contrast, self.sign = folds(whole), contrast, sign

        def draft(count: int) -> EffectModel:
            return learner.draft(sample.with_rows(whole.take(fold < count)), contrast.response)

        self.drafts = [draft(count) for count in range(1, FOLDS)]
        self.block = block = whole.take(fold > 0)
        self.rows, fold, weight = sample.with_rows(block), fold[fold > 0], members(block)
        self._effects = np.empty(len(block))
        self._folds = [np.flatnonzero(fold == each) for each in range(1, FOLDS)]
        self._percentiles = np.empty(len(block))  # of benefit, in the fold; ties fall at random
        for at, model in zip(self._folds, self.drafts, strict=True):
            self._effects[at] = values = model.values(block.take(at))
            ranked = at[np.argsort(np.float32(sign * (values - values[0])), kind="stable")]
            own = weight[ranked]
            self._percentiles[ranked] = (own.cumsum() - own / 2) / (own.sum() + 1e-300)

    def p_value(self) -> float:
        """The one-sided test that effects rise with their predictions.

        It is the calibration test of Chernozhukov, Demirer, Duflo and Fernández-Val (2018).
        """
        block, response = self.block, self.contrast.response
        y, weight = response.values(block), response.weight_in_fit(block) + 1e-300
        terms, rounding = np.zeros(len(block)), 1e-14 * self.rows.outcome_variance
        for at in self._folds:
            x, left = (v[at] - np.average(v[at], weights=weight[at]) for v in (self._effects, y))
            if (variance := np.average(x**2, weights=weight[at])) > rounding:
                terms[at] = weight[at] * x * left / np.sqrt(variance)
        influence = terms - block.w * terms.sum() / block.w.sum()
        found = interval(self.rows, terms.sum(), influence, 0.95)
        if not found.se:
            return 1.0
        tail = two_sided(found.value / found.se, found.df) / 2
        return tail if found.value > 0 else 1 - tail

    def groups(self, level: float) -> pd.DataFrame:
        """The mean effect in each fifth of the rows, from the least to the most benefit."""
        score, weight = self.contrast.score(self.block), members(self.block)
        group = np.minimum((self._percentiles * _GROUPS).astype(int), _GROUPS - 1)
        chosen = (group == each for each in range(_GROUPS))
        found = [mean(self.rows, score * rows, weight * rows, level) for rows in chosen]
        return pd.DataFrame(
            [(each.value, each.se, *each.ci) for each in found],
            pd.RangeIndex(1, _GROUPS + 1, name="group"),
            ["value", "se", "low", "high"],
        )

    def qini(self, level: float) -> tuple[Interval, pd.DataFrame]:
        """The area between the Qini curve and random targeting, and both curves.

        It is the rank-weighted average treatment effect of Yadlowsky and others (2025).
        """
        block, place = self.block, self._percentiles
        weight = members(block) / members(block).sum()
        gain = self.sign * self.contrast.score(block) / members(block).sum()
        order, excess = np.argsort(-place, kind="stable"), gain - weight * gain.sum()
        area, height = float((place - 0.5) @ excess), np.empty(len(block))
        height[order] = excess[order].cumsum()
        # A row also moves the others' ranks, by the height of the curve where it stands.
        influence = (place - 0.5) * excess + weight * (height - 2 * area)
        shares = pd.Index(np.linspace(0, 1, 101), name="share")
        treated, gained = (np.append(0, each[order].cumsum()) for each in (weight, gain))
        curves = {"targeted": np.interp(shares, treated, gained), "random": shares * gain.sum()}
        return interval(self.rows, area, influence, level), pd.DataFrame(curves, shares)


def _best_linear_projection(sample: Sample, contrast: Contrast, level: float) -> pd.DataFrame:
    """The regression of the AIPW scores on the covariates (Semenova and Chernozhukov 2021).

    Each category's first level is the reference, and a term that others determine is NaN.
    """
    features = [
        ((name, code),)
        for name in sample.informative
        for code in (range(1, len(sample.levels[name])) if name in sample.levels else [NUMBER])
    ]
    basis = replace(Basis.of([], sample), features=tuple(features))

    def moments(block: Block) -> tuple[Floats, Floats]:
        design = basis.design(block)
        return design.gram(members(block)), design.sums(contrast.score(block)[None])[0]

    gram, sums = sample.sum(moments)
    inverse = (root := whitener(gram)) @ root.T
    coef, uncentre = inverse @ sums, np.eye(len(gram))
    uncentre[0, 1:] = [-sample.centres[n] if code == NUMBER else 0 for ((n, code),) in features]

    def influence(block: Block) -> Floats:
        design, weight = basis.design(block), members(block)
        residual = contrast.score(block) - weight * design.times(coef[None])[0]
        leverage = np.minimum(weight * design.quadratic(inverse), 0.8)
        return design.times(uncentre @ inverse) * residual / np.sqrt(1 - leverage)  # type: ignore[no-any-return]

    found = sandwich(Estimates(coef, sample, influence))
    result = _table(uncentre @ coef, found.se, found.df, level)
    result.loc[np.diag(inverse @ gram) < 1 - 1e-6] = np.nan
    return result.set_axis(pd.Index([name for name, _ in basis.layout(sample)], name="term"))


def _profiles(sample: Sample, model: EffectModel, level: float) -> dict[str, pd.DataFrame]:
    """For each covariate, the mean predicted effect by its commonest levels or in its deciles."""
    block = sample.pilot.whole("")
    block = block.take(members(block) > 0)
    design, weight = model.basis.design(block), members(block)

    def profile(name: str) -> pd.DataFrame:
        values = block.columns[name]
        if name in sample.levels:
            codes = values
        elif len(distinct := np.unique(values)) > 10:
            codes = np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values)
        else:
            codes = np.searchsorted(distinct, values)
        counts = np.bincount(codes)
        shown = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_BINS, (counts > 0).sum())])
        weights = (codes == shown[:, None]) * weight
        weights /= weights.sum(axis=1, keepdims=True)
        if name in sample.levels:
            index = pd.Index([sample.levels[name][code] for code in shown])
        else:
            index = pd.Index(weights @ values)
            index = pd.to_datetime(index, unit="s") if name in sample.dates else index
        value, se, df = model.pooled(Design(design.sums(weights).T))
        return _table(value, se, df, level).set_axis(index.rename(sample.label(name)))

    names = sample.covariates
    return dict(zip(names, in_parallel(profile, names, len(block)), strict=True))


def _table(values: Floats, errors: Floats, df: Floats, level: float) -> pd.DataFrame:
    """Estimates with their Wald intervals."""
    from scipy.special import stdtrit

    reach = errors * stdtrit(df, (1 + level) / 2)
    return pd.DataFrame(
        {"value": values, "se": errors, "low": values - reach, "high": values + reach}
    )
