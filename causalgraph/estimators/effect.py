"""The result of every method, and a table of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow
from causalgraph.display.tables import BalanceTable, Captioned, EffectTable
from causalgraph.display.text import Printable, decimals, fixed, number, p_is
from causalgraph.errors import (
    CausalGraphError,
    Caveat,
    Message,
    MethodError,
    prefixed,
    require_choice,
)
from causalgraph.estimators.descriptive import CrudeFit, arms_table, table_one
from causalgraph.estimators.flow import blanks_of, flow_of, not_eligible
from causalgraph.estimators.method import Fit, Method, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, wald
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
    groups: Mapping[Any, Effect] = field(default_factory=FrozenDict)
    # For each column of `by`, that of the test that its groups' effects are equal.
    groups_p_values: Mapping[str, float] = field(default_factory=FrozenDict)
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
        counts_rows: bool = self.estimand.strategy != "longitudinal"
        return self.fit.n_dropped + not_eligible(self.request) * counts_rows

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What must be true for the estimate to be the effect, a sentence each."""
        at_random = (
            "Missing at random: among rows alike in all that was recorded, whether a value is "
            "missing says nothing more about it."
        )
        has_blanks = bool(self.imputed or self.fit.sample.has_gaps)
        return *self.estimand.assumptions, *[at_random] * has_blanks

    @property
    def flow(self) -> pd.DataFrame:
        """The rows read, left out for each reason, and used, with how many are `left` each time."""
        return flow_of(self.request, self.fit)

    @property
    def missing(self) -> pd.Series[int]:
        """The number of missing values in each of the study's columns, among the eligible rows."""
        return blanks_of(self.request)

    @property
    def clusters(self) -> tuple[int, ...]:
        """The number of clusters with rows in the estimate, for each column of `cluster`."""
        if self.request.options.cluster is None:
            return ()
        return self.covariance.clusters or (len(set(self.fit.sample.gather(lambda b: b.cluster))),)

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
        crude = self._crude
        if self.mean_places is None:
            raise MethodError(
                f"{type(self.method).__name__} gives one contrast, and no adjusted mean for each "
                "level. Its crude contrast is .unadjusted."
            )
        table = arms_table(self.fit, crude, self.mean_places, self.level, self._is_risk)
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
        self._require_arms()
        given = getattr(self.fit, "given", None) or self.fit.sample
        names = [name for name in given.covariates if name in self.estimand.adjustment]
        given, used = (replace(each, covariates=tuple(names)) for each in (given, self.fit.sample))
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
        se = "standard error" + " of the logarithm" * self.request.options.is_ratio
        excluded = not_eligible(self.request)
        parts: list[str | pd.DataFrame] = [
            self.sentence(),
            Message(
                f"  {type(self.method).__name__}, target {self.target}: {se} {number(self.se)}, "
                f"{p_is(self.p_value)}; {self.fit.rows_in_words()}"
                + f", {excluded:,} not eligible" * bool(excluded)
                + ".",
                "",
            ),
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

    def _balancing_weights(self) -> ByRow | None:
        return None

    @cached_property
    def _crude(self) -> Fit:
        self._require_arms()
        return CrudeFit.of(self.fit.sample)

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
        by = self.request.options.by
        keys = [(by, key) if isinstance(by, str) else key for key in self.groups]
        names = [f"{self.request.options.label(column)} = {level}" for column, level in keys]
        return dict(zip(names, self.groups.values(), strict=True))

    def _design_in_words(self) -> list[str]:
        """A line on any clusters and strata."""
        clusters, strata = self.clusters, self.covariance.strata
        counts = [f"{' by '.join(f'{count:,}' for count in clusters)} clusters"] * bool(clusters)
        counts += [f"{strata:,} {'strata' if strata > 1 else 'stratum'}"] * bool(strata)
        return [f"  The rows lie in {' in '.join(counts)}."] * bool(counts)


def remarks(request: Request, notes: Iterable[str], caveats: Iterable[Caveat]) -> dict[str, Any]:
    """The options, notes and caveats, as every result's `to_dict` ends."""
    options = request.options.as_keywords()
    return {"options": options, "notes": list(notes), "caveats": list(caveats)}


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
