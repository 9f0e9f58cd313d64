"""The result of every method, and several of them side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from causalgraph.display.tables import BalanceTable, Captioned, EffectTable
from causalgraph.display.text import Printable, number, p_is
from causalgraph.errors import CausalGraphError, Caveat, MethodError, require_choice
from causalgraph.estimators.fit import Fit
from causalgraph.estimators.flow import blanks_of, flow_of, not_eligible
from causalgraph.estimators.method import Method, Request
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval
from causalgraph.values import FrozenDict, Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from causalgraph.diagnostics.positivity import Overlap
    from causalgraph.estimators.propensity import Propensity

_SCALE_WORDS = {"difference": "", "ratio": "a ratio of ", "odds_ratio": "an odds ratio of "}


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
        def arms(self) -> pd.DataFrame: ...
        @property
        def unadjusted(self) -> Interval: ...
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
        return self.fit.n_dropped + not_eligible(self.request)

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

    def sentence(self) -> str:
        """The answer in words, with its interval and population."""
        return (
            f"The {self.noun} of {self.comparison} on {self.estimand.outcome} is "
            f"{_SCALE_WORDS[self.scale]}{number(self.value)}{self._unit} ({100 * self.level:g}% "
            f"interval {number(self.ci[0])} to {number(self.ci[1])}), for {self.population}."
        )

    def describe(self) -> str:
        """How it was estimated, for a methods paragraph."""
        return self.method.describe()

    def sections(self) -> list[str | pd.DataFrame]:
        se = "standard error" + " of the logarithm" * self.request.options.is_ratio
        excluded = not_eligible(self.request)
        parts: list[str | pd.DataFrame] = [
            self.sentence(),
            f"  {type(self.method).__name__}, target {self.target}: {se} {number(self.se)}, "
            f"{p_is(self.p_value)}; {self.fit.rows_in_words()}"
            + f", {excluded:,} not eligible" * bool(excluded)
            + ".",
            *self._design_in_words(),
            *(f"  {note}" for note in (*self.caveats, *self.notes)),
        ]
        if self.groups:
            table = pd.DataFrame(effect_table(self._named_groups()))
            parts.append(table[["value", "se", "low", "high", "p_value", "n"]])
        for column, p in self.groups_p_values.items():
            which = f", by {column}" * (self.groups_p_value is None)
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
        found |= remarks(self.request, self.notes, self.caveats)
        if self.groups:
            is_one = isinstance(self.request.options.by, str)
            named = self.groups if is_one else self._named_groups()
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
        rows = {"all" if self.groups else self.method.name: self, **self._named_groups()}
        return effect_table(rows).plot(ax)

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """The groups' balance on each term, before and after adjustment."""
        raise self._lacks("balance")

    def overlap(self) -> Overlap:
        """How far the groups' scores overlap."""
        raise self._lacks("overlap")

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

    def _named_groups(self) -> dict[str, Effect]:
        by = self.request.options.by
        keys = [(by, key) if isinstance(by, str) else key for key in self.groups]
        names = [f"{column} = {level}" for column, level in keys]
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
        f"{e.comparison} on {e.estimand.outcome}"
        + (f" by {e.horizon:g}" if e.request.options.duration else "")
        for e in effects.values()
    ]
    table = pd.DataFrame(rows, list(effects), columns)
    if len(set(questions)) > 1:
        table["effect_of"] = questions
    return EffectTable(table, caption)


def compare(effects: Iterable[Effect] | Mapping[Any, Effect]) -> EffectTable:
    """One frame of several effects, labelled by method or by the keys of a dict.

    Its `.plot()` is a forest plot.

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
    if isinstance(effects, Mapping):
        return effect_table(effects)
    seen: Counter[str] = Counter()
    labelled = {}
    for effect in listed:
        seen[name := effect.method.name] += 1
        labelled[name if seen[name] == 1 else f"{name} ({seen[name]})"] = effect
    return effect_table(labelled)
