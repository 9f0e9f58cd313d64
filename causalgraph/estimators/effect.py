"""The result of every method, and the comparison of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Tally, survey
from causalgraph.data.source import criteria_of
from causalgraph.display.tables import BalanceTable, Captioned, EffectTable
from causalgraph.display.text import Printable, decimals, fixed, number, numbered, p_is
from causalgraph.errors import (
    CausalGraphError,
    Caveat,
    Message,
    MethodError,
    prefixed,
    require_choice,
)
from causalgraph.estimators.method import Fit, Method, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import WALD, Interval, equality_p_value, holm, quantile, wald
from causalgraph.parallel import cached_property
from causalgraph.values import FrozenDict, Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from causalgraph.diagnostics.positivity import Overlap
    from causalgraph.estimators.propensity import Propensity

_SCALE_WORDS = {"ratio": "a ratio of ", "odds_ratio": "an odds ratio of "}
_CONTRASTS = {"odds_ratio": "odds ratio", "hazard_ratio": "hazard ratio", "ratio": "ratio"}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Effect(Printable, Result):
    """An estimate with its confidence interval and its population. Each design adds details.

    >>> data = pd.DataFrame({"t": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 4, 5, 6]})
    >>> effect = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data)
    >>> round(effect.value, 6), effect.target, effect.n
    (3.0, 'ate', 6)
    """

    # What `plot` can draw, the default first, each with its caption in a report.
    plot_kinds: ClassVar[Mapping[str, str]] = {"effect": "The estimate and its interval."}
    noun: ClassVar[str] = "effect"  # what the sentence calls it, such as "direct effect"
    has_arms: ClassVar[bool] = False  # the rows of two levels can be set side by side
    # Where the fit's values hold the adjusted means of the control and the treated, if they do.
    mean_places: ClassVar[tuple[int, int] | None] = None

    request: Request
    fit: Fit
    covariance: Covariance
    inference: Interval
    notes: tuple[str, ...] = ()  # what a reader should know of this result
    caveats: tuple[Caveat, ...] = ()  # the same, and also raised as warnings
    related: Mapping[str, Effect | CausalGraphError] = field(default_factory=dict)
    subgroups: Mapping[str, Mapping[Any, Effect]] = field(default_factory=dict)  # by column, level
    imputed: tuple[Effect, ...] = ()  # if it is pooled, the effect in each completed data set

    if TYPE_CHECKING:  # what the effects of particular designs add, for editors and type checkers

        @property
        def treated(self) -> Any: ...
        @property
        def control(self) -> Any: ...
        @property
        def means(self) -> Mapping[Any, float]: ...
        @property
        def weights(self) -> pd.Series[float] | None: ...
        @property
        def effective_size(self) -> dict[Any, float]: ...
        @property
        def propensity(self) -> Propensity | None: ...
        @property
        def pairs(self) -> pd.DataFrame | None: ...
        @property
        def strata(self) -> pd.DataFrame | None: ...
        @property
        def horizon(self) -> float: ...
        @property
        def curves(self) -> pd.DataFrame: ...
        @property
        def first_stage_f(self) -> float | None: ...
        @property
        def effective_f(self) -> float: ...
        @property
        def confidence_set(self) -> tuple[tuple[float, float], ...]: ...
        @property
        def is_weak(self) -> bool: ...
        @property
        def bandwidth(self) -> float: ...
        @property
        def bias_bandwidth(self) -> float: ...
        @property
        def n_near(self) -> tuple[int, int]: ...
        @property
        def events(self) -> pd.DataFrame: ...
        @property
        def cohorts(self) -> pd.DataFrame: ...
        @property
        def donors(self) -> pd.Series[float]: ...
        @property
        def paths(self) -> pd.DataFrame: ...
        @property
        def placebos(self) -> pd.DataFrame: ...
        @property
        def misfit(self) -> float: ...
        @property
        def rmspe_ratio(self) -> float: ...
        @property
        def has_spillover(self) -> bool: ...
        @property
        def spillover(self) -> Effect: ...
        @property
        def direct(self) -> Effect: ...
        @property
        def indirect(self) -> Effect: ...
        @property
        def proportion(self) -> Effect: ...
        @property
        def followers(self) -> pd.DataFrame: ...

    @property
    def value(self) -> float:
        """The estimate."""
        return self.inference.value

    @property
    def se(self) -> float:
        """The standard error; of the logarithm, for a ratio."""
        return self.inference.se

    @property
    def ci(self) -> tuple[float, float]:
        """The confidence interval."""
        return self.inference.ci

    @property
    def p_value(self) -> float:
        """The p-value of no effect, which agrees with the interval."""
        return self.inference.p_value

    @property
    def df(self) -> float:
        """The interval's degrees of freedom; infinite for a normal one."""
        return self.inference.df

    @property
    def interval(self) -> str:
        """The kind of interval: "Wald" for `value ± t(df) * se`, or the name of another."""
        return self.inference.kind

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self.fit.n

    @property
    def n_dropped(self) -> int:
        """The number of rows left out, for any of the reasons in `flow`."""
        counts_units = self.estimand.strategy == "longitudinal"
        return self.fit.n_dropped + (0 if counts_units else not_eligible(self.request))

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What must be true for the estimate to be the effect, a sentence each."""
        at_random = (
            "Missing at random: among rows alike in all that was recorded, whether a value is "
            "missing says nothing more about it."
        )
        own = tuple(self.estimand.assumptions)
        return (*own, at_random) if self.imputed or self.fit.sample.has_gaps else own

    @property
    def flow(self) -> pd.DataFrame:
        """The rows read, left out for each reason, and used, with how many are `left` each time."""
        request, fit, given = self.request, self.fit, self._given
        criteria = [] if request.subgroup else criteria_of(request.source)
        lost = {f"not eligible (needs: {each.words})": each.counts[1] for each in criteria}
        if criteria and (repeats := criteria[-1].counts[0] - fit.n - fit.n_dropped):
            lost["further rows of a unit"] = repeats
        unusable = incomplete = min(given.n_given - given.n, fit.n_dropped)
        if unusable and given.is_weighted:
            is_dropping = request.options.missing == "drop"
            incomplete = min(given.n_given - _tallies(request)[0], unusable) * is_dropping
        is_restricted = getattr(fit, "restrictions", ())
        rest = "trimmed or unmatched" if is_restricted else "not used by the method"
        dropped = {"with missing values": incomplete, "with a weight of 0": unusable - incomplete}
        dropped[rest] = fit.n_dropped - unusable
        lost |= {step: rows for step, rows in dropped.items() if rows}
        left = fit.n + sum(lost.values()) - np.cumsum([0, *lost.values(), 0])
        rows = pd.Series({"read": left[0], **lost, "used": fit.n}).rename_axis("step")
        return pd.DataFrame({"rows": rows, "left": left})

    @property
    def missing(self) -> pd.Series[int]:
        """The number of missing values in each of the study's columns, among the eligible rows."""
        tallies = _tallies(self.request)[1]
        return pd.Series({name: each.missing for name, each in tallies.items()}, name="missing")

    @property
    def clusters(self) -> tuple[int, ...]:
        """The number of clusters with rows in the estimate, for each column of `cluster`."""
        if self.request.options.cluster is None:
            return ()
        return self.covariance.clusters or (len(set(self.fit.sample.gather(lambda b: b.cluster))),)

    @property
    def groups(self) -> Mapping[Any, Effect]:
        """The effect by level of `by`; by column and level, if `by` is a list."""
        is_one = isinstance(self.request.options.by, str)
        found = {(level if is_one else (column, level)): e for column, level, e in self._groups()}
        return FrozenDict(found)

    @cached_property
    def groups_p_values(self) -> Mapping[str, float]:
        """For each column of `by`, the p-value of the test that its groups' effects are equal."""
        tested = {column: each for column, each in self.subgroups.items() if len(each) > 1}
        return FrozenDict({column: _equality(each.values()) for column, each in tested.items()})

    @property
    def groups_p_value(self) -> float | None:
        """The p-value of the test that the groups' effects are equal, if `by` is one column."""
        columns = self.request.options.groupings
        return self.groups_p_values.get(columns[0]) if len(columns) == 1 else None

    @property
    def population(self) -> str:
        """Whom the effect is about, in words."""
        return self.fit.population + str(self.estimand.reach(self.target))

    @property
    def comparison(self) -> str:
        """What is compared, in words such as "quit = 1 against 0"."""
        return self.fit.comparison

    @property
    def models(self) -> pd.DataFrame:
        """Each nuisance model's terms, and its error on held-out rows beside that of the mean."""
        fits = [(role, fit) for role, each in self.fit.nuisance.items() for fit in each]
        rows = {(role, *fit.summary(self.fit.sample)): None for role, fit in fits}
        columns = ["model", "response", "terms", "metric", "error", "baseline"]
        return Captioned(
            pd.DataFrame(list(rows), columns=columns).set_index("model"),
            "error is on held-out rows, and baseline is that of predicting the mean for all.",
        )

    @property
    def estimand(self) -> Any:
        """What was estimated."""
        return self.request.estimand

    @property
    def method(self) -> Method:
        """The method, with its options."""
        return self.request.method

    @property
    def target(self) -> str:
        """The short name of the population, such as "att"."""
        return self.request.options.target

    @property
    def scale(self) -> str:
        """The kind of `value`: "difference", "ratio", "odds_ratio", "rmst" or "hazard_ratio"."""
        return self.request.options.scale

    @property
    def level(self) -> float:
        """The interval's confidence level."""
        return self.request.options.level

    @property
    def outcome_label(self) -> str:
        """The outcome as a reader sees it."""
        return self.request.options.label(self.estimand.outcome)

    @property
    def arms(self) -> pd.DataFrame:
        """For the control and the treated: rows, events, and the crude and the adjusted mean."""
        from causalgraph.estimators.descriptive import arms_table

        self._require_arms()
        if self.mean_places is None:
            raise MethodError(
                f"{type(self.method).__name__} gives one contrast, and no adjusted mean for each "
                "level. Its crude contrast is .unadjusted."
            )
        table = arms_table(self.fit, self._crude, self._mean_errors(), self.level, self._is_risk)
        table[["low", "high"]] = table[["low", "high"]].clip(*self._mean_bounds)
        return Captioned(table, f"{self.measure}, before (crude) and after (value) adjustment.")

    @property
    def unadjusted(self) -> Interval:
        """The crude contrast on the same rows and scale, with any weights and clusters."""
        fit, options = self._crude, self.request.options
        value, gradient = fit.contrast(self.scale)
        spread = fit.covariance(gradient)
        found = fit.refine(wald(value, spread.se[0], self.level, spread.df[0]), spread, options)
        return found.exp() if options.is_ratio else found

    def table_one(self) -> pd.DataFrame:
        """The covariates by level, their missing values, and their balance before and after."""
        from causalgraph.estimators.descriptive import table_one

        self._require_arms()
        names = [name for name in self._given.covariates if name in self.estimand.adjustment]
        given, used = (each.with_covariates(names) for each in (self._given, self.fit.sample))
        return table_one(given, used, self._balancing_weights(), self.missing)

    @property
    def contrast_name(self) -> str:
        """The kind of `value` in words, such as "risk difference"."""
        name = _CONTRASTS.get(self.scale, "difference")
        return f"risk {name}" if self._is_risk and " " not in name else name

    @property
    def shown_unit(self) -> str:
        """The unit of the effect in a sentence, if it has one: "points" for a risk difference."""
        return "points" if self._is_risk and self.scale == "difference" else self._unit.strip()

    def in_digits(self, interval: Interval | None = None) -> tuple[str, str, str]:
        """The estimate with its unit, and its interval's ends, in digits that suit the interval.

        `interval` is another on the same scale, such as `unadjusted`.
        """
        interval, is_ratio = interval or self.inference, self.request.options.is_ratio
        factor, unit = 100 if self._is_risk and not is_ratio else 1, f" {self.shown_unit}".rstrip()
        value, low, high = (factor * each for each in (interval.value, *interval.ci))
        width = high - low if 0 < high - low < math.inf else abs(value) / 10
        places = decimals(min(width, low) if is_ratio else width, 2 if is_ratio else factor // 100)
        return fixed(value, places) + unit, fixed(low, places), fixed(high, places)

    def mean_in_digits(self, mean: float) -> str:
        """A mean outcome, as a percentage if it is a risk, in digits that suit the interval."""
        values = self.fit.values[list(self.mean_places or ())]
        size = np.abs(values).max(initial=0) or abs(mean)
        if self._is_risk:
            return fixed(100 * mean, decimals(100 * size, 1)) + "%"
        width = (self.ci[1] - self.ci[0]) * (size / self.value if "ratio" in self.scale else 1)
        return fixed(mean, decimals(width if 0 < width < math.inf else size / 10))

    def sentence(self) -> str:
        """The answer in words, with its interval and population."""
        value, low, high = self.in_digits()
        interval = f"({100 * self.level:g}% CI {low} to {high})"
        if self.mean_places is None or self.noun != "effect" or not self.fit.sample.arms:
            return (
                f"The {self.noun} of {self.comparison} on {self.outcome_label} is "
                f"{_SCALE_WORDS.get(self.scale, '')}{value} {interval}, for {self.population}."
            )
        control, treated = map(self.mean_in_digits, self.fit.values[list(self.mean_places)])
        contrast = f"{'an' if self.scale == 'odds_ratio' else 'a'} {self.contrast_name}"
        return (
            f"{self.measure}: {treated} against {control}, {contrast} of {value} {interval}, "
            f"comparing {self.comparison} in {self.population}."
        )

    def describe(self) -> str:
        """How it was estimated, for a methods paragraph."""
        return self.method.describe()

    def sections(self) -> list[str | pd.DataFrame]:
        se = "standard error" + (" of the logarithm" if self.request.options.is_ratio else "")
        rows = self.fit.rows_in_words()
        if excluded := not_eligible(self.request):
            rows += f", {excluded:,} not eligible"
        method = f"{type(self.method).__name__}, target {self.target}"
        parts: list[str | pd.DataFrame] = [
            self.sentence(),
            Message(f"  {method}: {se} {number(self.se)}, {p_is(self.p_value)}; {rows}.", ""),
            *self._design_in_words(),
            *(prefixed("  ", note) for note in (*self.caveats, *self.notes)),
        ]
        if self.groups:
            table = pd.DataFrame(effect_table(self.named_groups()))
            parts.append(table[["value", "se", "low", "high", "p_value", "n"]])
        for column, p in self.groups_p_values.items():
            which = f", by {self.request.options.label(column)}" * (self.groups_p_value is None)
            parts.append(f"Test that the groups' effects are equal{which}: {p_is(p)}.")
        return parts

    def details(self) -> dict[str, Any]:
        """What this kind of effect adds to `to_dict`."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """The result and every option behind it, as plain values that strict JSON can hold."""
        names = ["value", "se", "ci", "p_value", "level", "target", "scale", "n", "n_dropped"]
        names += ["df", "interval", "population", "comparison", "method"]
        found = {name: getattr(self, name) for name in names} | self.details()
        found |= {"flow": self.flow["rows"].to_dict(), "clusters": self.clusters}
        if self.imputed:
            found["imputed"] = [{"value": each.value, "se": each.se} for each in self.imputed]
            found["assumptions"] = self.assumptions
        found |= remarks(self.request, self.notes, self.caveats)
        if self.groups:
            is_one = isinstance(self.request.options.by, str)
            named = {key if is_one else "{} = {}".format(*key): e for key, e in self.groups.items()}
            found["groups"] = {name: effect.to_dict() for name, effect in named.items()}
            found |= {name: getattr(self, name) for name in ("groups_p_value", "groups_p_values")}
        return plain(found)  # type: ignore[no-any-return]

    def plot(self, ax: Axes | None = None, kind: str | None = None) -> Axes:
        """Draw one of `plot_kinds` on matplotlib axes, and return them."""
        kind = next(iter(self.plot_kinds)) if kind is None else kind
        require_choice("kind", kind, tuple(self.plot_kinds))
        return self._draw(kind, ax)

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind in ("balance", "overlap"):
            return self.balance().plot(ax) if kind == "balance" else self.overlap().plot(ax)
        rows = {"all" if self.groups else self.method.name: self, **self.named_groups()}
        return effect_table(rows).plot(ax)

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """The groups' balance on each term, before and after adjustment."""
        raise self._lacks("balance")

    def overlap(self) -> Overlap:
        """How far the groups' scores overlap."""
        raise self._lacks("overlap")

    def _require_arms(self) -> None:
        if not (self.has_arms and self.fit.sample.arms):
            raise MethodError(
                f"The {self.noun} of {self.comparison} is no comparison of two groups of rows, so "
                "it has no arms, crude contrast or Table 1. Print it, or plot it."
            )

    def _mean_errors(self) -> Iterator[tuple[int, Covariance, int]]:
        """For each arm's mean: its place in the fit, a covariance, and its place in that."""
        fit, used = self.fit, np.flatnonzero(self.fit.contrast(self.scale)[1]).tolist()
        for place in self.mean_places or ():
            # A network's dependence is measured for one estimate at a time.
            if place in used and not getattr(fit, "dependence", None):
                yield place, self.covariance, 1 + used.index(place)
            else:
                yield place, fit.covariance(np.eye(len(fit.values))[place]), 0

    def _balancing_weights(self) -> ByRow | None:
        return None

    @cached_property
    def _crude(self) -> Fit:
        from causalgraph.estimators.descriptive import CrudeFit

        self._require_arms()
        return CrudeFit.of(self.fit.sample)

    @property
    def _given(self) -> Sample:
        """The rows before any trimming or matching."""
        return getattr(self.fit, "given", None) or self.fit.sample

    @property
    def _mean_bounds(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @property
    def _is_risk(self) -> bool:
        """Whether the means behind the effect are chances of an event."""
        return self.has_arms and self.fit.sample.is_binary and self.scale != "rmst"

    @property
    def measure(self) -> str:
        """What the means are of, to start a sentence."""
        name, event = self.outcome_label, self.request.options.event
        is_labelled = name != self.estimand.outcome
        if not self._is_risk:
            return f"{name}, on average" if is_labelled else f"Mean {name}"
        name += "" if event is None or (is_labelled and event == 1) else f" = {event}"
        return name if is_labelled else f"Risk of {name}"

    @property
    def _unit(self) -> str:
        unit = self.fit.sample.units.get(self.estimand.outcome)
        return f" {unit}" if unit and self.scale == "difference" else ""

    def _related(self, name: str) -> Effect:
        if isinstance(found := self.related[name], CausalGraphError):
            raise type(found)(*found.args)
        return found

    def _lacks(self, what: str) -> MethodError:
        return MethodError(
            f"This effect compares no adjusted groups, so it has no {what} table. "
            "cg.refute(effect) runs the checks that suit it."
        )

    def named_groups(self) -> dict[str, Effect]:
        """The `groups` by names such as "sex = 1"."""
        label = self.request.options.label
        return {f"{label(column)} = {level}": each for column, level, each in self._groups()}

    def _groups(self) -> list[tuple[str, Any, Effect]]:
        return [(column, *item) for column, each in self.subgroups.items() for item in each.items()]

    def _design_in_words(self) -> list[str]:
        """A line on any clusters and strata."""
        clusters, strata = self.clusters, self.covariance.strata
        counts = [f"{' by '.join(f'{count:,}' for count in clusters)} clusters"] * bool(clusters)
        counts += [f"{strata:,} {'strata' if strata > 1 else 'stratum'}"] * bool(strata)
        return [f"  The rows lie in {' in '.join(counts)}."] * bool(counts)


def not_eligible(request: Request) -> int:
    """How many rows `where` left out. A subgroup counts only its own rows."""
    return 0 if request.subgroup else sum(each.counts[1] for each in criteria_of(request.source))


def _tallies(request: Request) -> tuple[int, dict[str, Tally]]:
    """The number of complete rows, and the tally of each of the study's columns."""
    options = request.options
    named = [*request.estimand.columns, options.duration, options.weights, *options.design_columns]
    names = list(dict.fromkeys(filter(None, named)))
    table = (request.subgroup or request.source).table(names, identifiers=options.design_columns)
    return survey(table, names, ())[1:]


def remarks(request: Request, notes: Iterable[str], caveats: Iterable[Caveat]) -> dict[str, Any]:
    """The options, notes and caveats, as every result's `to_dict` ends."""
    options = request.options.as_keywords()
    return {"options": options, "notes": list(notes), "caveats": list(caveats)}


def compare(effects: Iterable[Effect] | Mapping[Any, Effect]) -> EffectTable:
    """One frame of several effects, labelled by what differs between them or by a dict's keys.

    Its `.plot()` is a forest plot. If each is of another outcome, `p_adjusted` is Holm's p-value.

    >>> data = pd.DataFrame({"t": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 4, 5, 6]})
    >>> estimand = cg.identify(cg.Graph("t -> y"), "t", "y")
    >>> table = cg.compare([cg.estimate(estimand, data, m) for m in ("weighting", "regression")])
    >>> table["value"].round(6).to_dict()
    {'weighting': 3.0, 'regression': 3.0}
    """
    given = effects.values() if isinstance(effects, Mapping) else effects
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(each, Effect) for each in listed):
        raise MethodError("compare takes a list or dict of the effects that estimate returns.")
    if not isinstance(effects, Mapping):
        effects = dict(zip(numbered(_labels(listed)), listed, strict=True))
    table = effect_table(effects)
    if adjusted := adjusted_p_values(listed):
        table.insert(5, "p_adjusted", adjusted)
        table.attrs["caption"] += " p_adjusted allows for the number of outcomes (Holm)."
    return table


def effect_table(effects: Mapping[Any, Effect]) -> EffectTable:
    """One row for each effect."""
    rows = [
        (e.value, e.se, *e.ci, e.p_value, e.target, e.scale, e.n, e.n_dropped)
        for e in effects.values()
    ]
    columns = ["value", "se", "low", "high", "p_value", "target", "scale", "n", "n_dropped"]
    levels = " or ".join(dict.fromkeys(f"{100 * each.level:g}%" for each in effects.values()))
    caption = f"low and high bound the {levels} interval."
    if any(each.request.options.is_ratio for each in effects.values()):
        caption += " A ratio's se is that of its logarithm."
    if len({(each.target, each.n) for each in effects.values()}) > 1:
        caption += " The rows are not all about the same population: see each effect's .population."
    questions = [
        f"{e.comparison} on {e.outcome_label}"
        + (f" by {e.horizon:g}" if e.request.options.duration else "")
        for e in effects.values()
    ]
    table = pd.DataFrame(rows, list(effects), columns)
    if len(set(questions)) > 1:
        table["effect_of"] = questions
    return EffectTable(table, caption)


def adjusted_p_values(effects: Sequence[Effect]) -> list[float]:
    """Holm's p-values, if the effects are of several outcomes, one each; else none."""
    is_family = 1 < len(effects) == len({each.estimand.outcome for each in effects})
    return holm([each.p_value for each in effects]) if is_family else []


def _labels(effects: Sequence[Effect]) -> list[str]:
    """What tells each effect from the others, or else its method."""
    facets = [_facets(each) for each in effects]
    differing = [key for key in facets[0] if len({each[key] for each in facets}) > 1]
    if all(each.request.options.target == each.request.method.default_target() for each in effects):
        differing = [key for key in differing if key != "target"]  # it came with the method
    return [", ".join(filter(None, map(each.get, differing))) or each["method"] for each in facets]


def _facets(effect: Effect) -> dict[str, str]:
    """What may tell an effect from others, each in a few words; nothing for an absent option."""
    options = effect.request.options
    named = {
        "outcome": effect.outcome_label,
        "method": effect.method.name,
        "part": effect.noun,
        "treatment": options.label(str(effect.estimand.treatment)),
        "target": options.target,
        "scale": effect.scale,
    }
    rest = {
        key: "" if value is None or value == () else f"{key}={value}"
        for key, value in options.as_keywords().items()
        if key not in (*named, "labels", "by")
    }
    return named | rest


def _equality(groups: Iterable[Effect]) -> float:
    """The p-value of the test that these effects are equal."""
    # A weak instrument's standard error is no guide, so its own interval stands in for it.
    effects = [each for each in groups if np.isfinite(each.ci).all()]
    if len(effects) < 2:
        return 1.0
    values, low, high = np.array([(each.value, *each.ci) for each in effects]).T
    if effects[0].request.options.is_ratio:
        values, low, high = np.log([values, low, high])
    errors = [
        each.se if each.interval == WALD else width / (2 * quantile(each.level, each.df))
        for each, width in zip(effects, high - low, strict=True)
    ]
    shared = [c for each in effects if (c := each.covariance.by_cluster) is not None]
    df = np.array([each.df for each in effects])
    shared *= len(shared) == len(effects)
    strata = max(1, *(each.covariance.strata for each in effects))
    return equality_p_value(values, np.array(errors), df, shared, strata)
