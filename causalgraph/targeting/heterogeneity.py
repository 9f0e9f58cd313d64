"""`cg.heterogeneity`: from an effect to how it varies between rows, and the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from causalgraph.data.roles import level_key
from causalgraph.display import plots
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
from causalgraph.inference.intervals import Interval
from causalgraph.targeting.columns import Column, NewRows, Region, columns_of
from causalgraph.targeting.evaluation import HeldOut, best_linear_projection, profiles, table
from causalgraph.targeting.learner import EffectModel, Learner
from causalgraph.targeting.policy import TRAINING_FOLDS, Evidence, Policy
from causalgraph.targeting.scores import LEAST_UNITS, scored_rows
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
        model, rows = self._models[arm], NewRows.read(frame, self._columns)
        value, se, df = model.estimates(rows.block)
        found = table(value, se, df, self.level)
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
        cut = f" (the {len(strongest)} clearest terms)" * (len(strongest) < len(strength))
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
    estimand = _estimand_of(effect)
    names, notes = _modifiers(estimand, on, effect.request)
    widened = _adjusted_for(effect, names)
    fit, level, sign = widened.fit, effect.level, 1 if better == "higher" else -1
    assert isinstance(fit, ArmFit)
    sample, contrasts, score = scored_rows(fit, names, seed)
    if not sample.informative:
        raise DataError(f"Every row has the same {listing(names)}. Name other columns with on=.")

    learner = Learner(sample)
    models = {each.arm: learner.fit(each.response, seed) for each in contrasts}
    held_out = [HeldOut.of(learner, each, sign) for each in contrasts]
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
    found = Heterogeneity(
        on=names,
        p_value=p_values[0],
        coefficients=best_linear_projection(sample, contrasts[0], level),
        groups=held_out[0].groups(level),
        qini=qini,
        qini_curve=curve,
        profiles=profiles(sample, models[1], level),
        outcome=sample.label(estimand.outcome),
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
        _region=Region.of(sample, score if is_same else None),
        _evidence=Evidence(sample, columns, trained, sign, level, varies),
    )
    warn_of(found.caveats)
    return found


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
    return names, [note] * bool(unknown)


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
