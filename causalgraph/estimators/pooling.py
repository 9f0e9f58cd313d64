"""One effect from those of several completed data sets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.prepare import prepare
from causalgraph.data.source import Completed, as_given
from causalgraph.diagnostics.positivity import Overlap
from causalgraph.errors import CausalGraphError, Caveat, MethodError, listing
from causalgraph.estimators.descriptive import table_one
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.flow import blanks_of
from causalgraph.estimators.method import Request
from causalgraph.estimators.subgroups import with_groups
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import Interval, quantile
from causalgraph.inference.pooling import averaged, pooled_interval, pooled_means

_MUST_AGREE: dict[str, Callable[[Effect], object]] = {
    "scale": lambda effect: effect.scale,
    "target": lambda effect: effect.target,
    "level": lambda effect: effect.level,
    "question": lambda effect: effect.estimand.summary(),
    "comparison": lambda effect: f"{effect.noun} of {effect.comparison}",
    "method": lambda effect: effect.request.method.name,
    "number of rows": lambda effect: effect.n + effect.n_dropped,
    "subgroup": lambda effect: (rows := effect.request.subgroup) and (rows.column, rows.level),
    **{
        name: lambda effect, name=name: getattr(effect.request.options, name)
        for name in (
            "event",
            "duration",
            "horizon",
            "where",
            "by",
            "weights",
            "cluster",
            "survey_strata",
        )
    },
}


def pool(effects: Iterable[Effect]) -> Effect:
    """Combine by Rubin's rules the effects from data sets that were imputed elsewhere.

    They must answer one question, by one method, on one scale. Ratios are pooled as logarithms.
    The result is an effect like any other, and its `imputed` holds those that were given.

    >>> estimand = cg.identify(cg.Graph("t -> y"), "t", "y")
    >>> frames = [pd.DataFrame({"t": [0, 0, 1, 1], "y": [1, 2, 3, y]}) for y in (4, 6)]
    >>> round(cg.pool(cg.estimate(estimand, frame) for frame in frames).value, 6)
    2.5
    """
    given = list(effects) if isinstance(effects, Iterable) else []
    if len(given) < 2 or not all(isinstance(each, Effect) and not each.imputed for each in given):
        raise MethodError(
            "pool takes a list of two or more effects, each from cg.estimate on one completed data "
            "set."
        )
    for name, of in _MUST_AGREE.items():
        if others := [of(each) for each in given if of(each) != of(given[0])]:
            raise MethodError(
                f"These effects differ in their {name}: {of(given[0])!r} and {others[0]!r}. Pool "
                "only what the same call gives on each completed data set; cg.compare sets "
                "different effects side by side."
            )
    return pooled(given)


def pooled(effects: Sequence[Effect]) -> Effect:
    """The pooled effect, with its groups and related effects pooled too."""
    first, options = effects[0], effects[0].request.options
    interval = pooled_interval([each.inference for each in effects], first.level, options.is_ratio)
    related: dict[str, Effect | CausalGraphError] = {}
    for name in first.related:
        found: list[Any] = [each.related[name] for each in effects]
        refusal = next((each for each in found if not isinstance(each, Effect)), None)
        related[name] = refusal or pooled(found)
    caveats = _caveats(effects)
    keys = [key for key in first.groups if all(key in each.groups for each in effects)]
    if lost := {key for each in effects for key in each.groups}.difference(keys):
        caveats.append(
            Caveat(f"Some imputations give no estimate for {listing(sorted(map(str, lost)))}.")
        )

    own = {each.name: getattr(first, each.name) for each in fields(first)}
    own |= {
        "request": _as_asked(first.request),
        "fit": replace(first.fit, values=np.mean([each.fit.values for each in effects], axis=0)),
        "covariance": _covariance(effects, interval),
        "inference": interval,
        "related": related,
        "notes": (*first.notes, _note(effects, interval)),
        "caveats": tuple(caveats),
        "imputed": tuple(effects),
        "groups": {},
        "groups_p_values": {},
    }
    kind: Any = type(first)
    whole = _pooled_class(kind)(**own)
    groups = {key: pooled([each.groups[key] for each in effects]) for key in keys}
    for column in options.groupings if groups else ():
        is_one = isinstance(options.by, str)
        levels = groups if is_one else {key[1]: g for key, g in groups.items() if key[0] == column}
        whole = with_groups(whole, column, levels)
    return replace(whole, related=related)


def _as_asked(request: Request) -> Request:
    """The request on the data with their blanks, if they were imputed here."""
    if (source := as_given(request.source)) is request.source:
        return request
    subgroup: Any = request.subgroup and as_given(request.subgroup)
    return replace(request.with_options(missing="impute"), source=source, subgroup=subgroup)


def _caveats(effects: Sequence[Effect]) -> list[Caveat]:
    """The first effect's, and those of any other category that at least half the effects have."""
    caveats = list(effects[0].caveats)
    counts = Counter(kind for each in effects for kind in {c.category for c in each.caveats})
    for each in effects:
        known = {caveat.category for caveat in caveats}
        new = [caveat for caveat in each.caveats if caveat.category not in known]
        caveats += [caveat for caveat in new if 2 * counts[caveat.category] >= len(effects)]
    return caveats


def _covariance(effects: Sequence[Effect], interval: Interval) -> Covariance:
    first, shared = effects[0].covariance, [each.covariance.by_cluster for each in effects]
    matrix = np.mean([each.covariance.matrix for each in effects], axis=0)
    matrix[0, 0] = interval.se**2
    by_cluster = None if first.by_cluster is None else pd.concat(shared, axis=1).mean(axis=1)
    return replace(first, matrix=matrix[:1, :1], df=np.array([interval.df]), by_cluster=by_cluster)


def _note(effects: Sequence[Effect], interval: Interval) -> str:
    within = np.mean([each.se**2 for each in effects])
    share = max(1 - within / interval.se**2, 0) if interval.se else 0
    return (
        f"{len(effects)} imputations{_of_what(effects[0])} were pooled, which assumes that the "
        f"values are missing at random. The blanks account for {share:.0%} of the variance."
        # Von Hippel's (2020) rule keeps the standard error's own noise to 5%.
        + f" About {1 + 200 * share**2:.0f} imputations would make the interval repeatable."
        * bool(1 + 200 * share**2 > 1.5 * len(effects))
    )


def _of_what(effect: Effect) -> str:
    source: Any = effect.request.source
    while not isinstance(source, Completed | None):
        source = getattr(source, "source", None)
    return f" of {listing(source.blanks, 12)}" if source and source.blanks else ""


class _Pooled:
    """What takes the place of an effect's own attributes once it is pooled."""

    imputed: tuple[Any, ...]
    level: float
    request: Request

    def describe(self) -> str:
        first, options = self.imputed[0], self.request.options
        how = f"Estimates from {len(self.imputed)} completed data sets were"
        if options.missing == "impute":
            outcome = "the event and the cumulative hazard" if options.duration else "the outcome"
            how = (
                f"Missing values{_of_what(first)} were imputed {len(self.imputed)} times by "
                "chained equations, within treatment groups where their size allowed, from the "
                f"other covariates and {outcome}: predictive mean matching for numbers and "
                "logistic regression for categories, made compatible with a spline model of the "
                "outcome (Bartlett and others 2015)."
                + " Missing outcomes were weighted for." * first.fit.sample.has_gaps
                + " The estimates were"
            )
        return (
            f"{first.describe()} {how} pooled by Rubin's rules{' as logarithms' * options.is_ratio}"
            ", with Barnard and Rubin's degrees of freedom, assuming values missing at random."
        )

    @property
    def arms(self) -> pd.DataFrame:
        first = self.imputed[0]
        are_risks = first.fit.sample.is_binary and first.scale != "rmst"
        return pooled_means([each.arms for each in self.imputed], first.df, self.level, are_risks)

    @property
    def _curves(self) -> pd.DataFrame:
        tables = [each.curves.set_index(["arm", "time"]) for each in self.imputed]
        # Trimming can leave each data set its own times, between which a curve is level.
        steps = pd.concat(tables).index.unique().to_frame(index=False)
        steps = steps.iloc[np.lexsort([steps["time"], pd.factorize(steps["arm"])[0]])]
        tables = [each.reindex(pd.MultiIndex.from_frame(steps)).ffill() for each in tables]
        reach = 2 * quantile(self.level)
        tables = [
            each.assign(value=each.risk, se=(each.high - each.low) / reach) for each in tables
        ]
        table = pooled_means(tables, np.inf, self.level, True).reset_index()
        return table[["time", "arm", "risk", "low", "high"]]

    @property
    def unadjusted(self) -> Interval:
        intervals = [each.unadjusted for each in self.imputed]
        if len({each.value for each in intervals}) == 1:
            return intervals[0]  # type: ignore[no-any-return]
        return pooled_interval(intervals, self.level, self.request.options.is_ratio)

    def table_one(self) -> pd.DataFrame:
        table = averaged([each.table_one() for each in self.imputed])
        request, blanks = self.request, blanks_of(self.request)
        treatment, options = (
            self.imputed[0].fit.sample.treatment,
            replace(request.options, missing="drop"),
        )
        if treatment != request.estimand.treatment:  # the groups are an instrument's
            options = replace(options, treated=None, control=None)
        # A description of the data shows no drawn value.
        for name in blanks.index[blanks > 0].intersection(request.estimand.adjustment):
            seen = prepare(request.subgroup or request.source, options, treatment, None, [name])
            own = table_one(seen, seen, None, blanks).iloc[1:, :-2]
            for column, found in zip(table.columns, own, strict=False):
                table.loc[own.index, column] = own[found]
        table.attrs["caption"] += " SMDs are averaged over the imputations."
        return table

    @property
    def weights(self) -> pd.Series[float] | None:
        weights = [each.weights for each in self.imputed]
        return None if weights[0] is None else 0 * weights[0] + np.mean(weights, axis=0)

    def balance(self, terms: list[str] | None = None) -> pd.DataFrame:
        return averaged([each.balance(terms) for each in self.imputed])

    def overlap(self) -> Overlap:
        found = [each.overlap() for each in self.imputed]
        worst: Overlap = max(found, key=lambda each: each.unsupported)
        legend = f"In the worst of {len(found)} imputations: {worst.legend}"
        return replace(worst, legend=legend)


@cache
def _pooled_class(kind: type[Effect]) -> type[Effect]:
    """A subclass of a design's effect, with pooled versions of only those details that it has."""
    members = {
        name: member
        for name, member in vars(_Pooled).items()
        if not name.startswith("__") and hasattr(kind, name)
        if name not in ("balance", "overlap") or getattr(kind, name) is not getattr(Effect, name)
    }
    return type(kind.__name__, (kind,), members)
