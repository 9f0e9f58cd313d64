"""Multiple imputation: complete the covariates, estimate on each data set, and pool the results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from causalgraph.data.block import Floats, Ints
from causalgraph.data.prepare import prepare
from causalgraph.data.schema import Cells, in_order
from causalgraph.data.source import Completed, as_given
from causalgraph.diagnostics.positivity import Overlap
from causalgraph.display.progress import progress, working
from causalgraph.errors import CausalGraphError, Caveat, DataError, MethodError, listing
from causalgraph.estimators.descriptive import table_one
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Analysis, Fit, Request
from causalgraph.estimators.methods import analysis_for
from causalgraph.identification import Estimand
from causalgraph.inference.intervals import WALD, Interval, quantile, two_sided, wald
from causalgraph.models.chained import Variable, imputations
from causalgraph.models.model import Model
from causalgraph.parallel import in_parallel

_MOST_AUXILIARY = 20
_MUST_AGREE = ("event", "duration", "horizon", "where", "by", "weights", "cluster", "survey_strata")


class _Fitted(Protocol):
    @property
    def fit(self) -> Fit: ...


R = TypeVar("R", bound=_Fitted)


def imputed_effect(request: Request, answer: Callable[[Request, Analysis], Effect]) -> Effect:
    """The pooled effect, from the `answer` on each completed data set."""

    def estimate(each: Request, first: Effect | None) -> Effect:
        return answer(each, (first and _frozen(first)) or analysis_for(each))

    effects = each_imputation(request, lambda each: analysis_for(each).prepare(each), estimate)
    return pooled(effects) if len(effects) > 1 else effects[0]


def each_imputation(
    request: Request, check: Callable[[Request], object], analyse: Callable[[Request, R | None], R]
) -> list[R]:
    """The result on each completed data set; or just one, if no covariate has a blank.

    `check` reads the rows as the method will, so that its refusals come before the slow part.
    `analyse` is given the first result, once there is one.
    """

    def result(first: R | None, each: Request) -> R:
        found = analyse(each, first)
        found.fit.sample.rows.sum(lambda block: block.memo.clear())  # or memory would pile up
        return found

    requests = _completed(request, check)
    first = result(None, next(requests))
    # Imputing while other threads estimate is no quicker: they would all wait for Python's lock.
    rest = list(progress(requests, "Imputing", request.options.imputations - 1))
    found = in_parallel(partial(result, first), rest, first.fit.n)
    return [first, *progress(found, "Imputations", len(rest))]


def can_impute(request: Request, blank: Sequence[str]) -> bool:
    """Whether `missing="impute"` would deal with blanks in these columns."""
    if not isinstance(request.estimand, Estimand):
        return False
    covariates, weighted = _imputable(request)
    is_allowed = {*blank} & {*covariates} and {*blank} <= {*covariates, *weighted}
    return bool(is_allowed) and request.source.table(blank).held is not None


def _imputable(request: Request) -> tuple[list[str], list[str]]:
    """The columns whose blanks are imputed, and any outcome whose blanks are weighted for."""
    estimand, options = request.estimand, request.options
    fixed = {*estimand.treatments, estimand.outcome, *estimand.instruments}
    covariates = sorted({*estimand.columns, *options.groupings} - fixed)
    return covariates, [] if options.duration else [estimand.outcome]


def _completed(request: Request, check: Callable[[Request], object]) -> Iterator[Request]:
    """The request on each completed data set."""
    estimand, options = request.estimand, request.options
    if not isinstance(estimand, Estimand):
        raise MethodError(
            f"missing='impute' has no model for the rows of a {estimand.strategy} design, which "
            "are not alike and independent. Pass missing='drop', or impute the data yourself and "
            "combine the effects with cg.pool."
        )
    covariates = _imputable(request)[0]
    roles = [*estimand.columns, options.duration, options.weights, *options.design_columns]
    names = list(dict.fromkeys([*filter(None, roles), *covariates]))
    auxiliary = _auxiliary(estimand, covariates, names)
    frame = request.source.table(names, auxiliary, options.design_columns).frame
    if frame is None:
        raise MethodError(
            "missing='impute' needs all rows at once, and these data are read a part at a time. "
            "Load the study's columns into a pandas frame, or pass missing='drop'."
        )
    weights = Cells(frame[options.weights]).numbers() if options.weights else np.ones(len(frame))
    is_blank = frame[names].isna() & (weights != 0)[:, None]  # the other rows are left out anyway
    gappy = [name for name in names if is_blank[name].any()]
    _require_imputable(request, is_blank[gappy].sum().to_dict())
    request = request.with_options(missing="weight" if estimand.outcome in gappy else "error")
    # Any values will do for `prepare`, and for rows with no weight.
    rough = {
        name: frame[name].where(
            is_blank[name] & (name not in covariates), frame[name].ffill().bfill()
        )
        for name in names
        if frame[name].hasnans
    }
    gappy = [name for name in gappy if name in covariates]
    if empty := [name for name in gappy if rough[name].hasnans]:
        raise DataError(f"Every value of {listing(empty)} is missing. Check the column.")
    unimputed = replace(request, source=Completed(request.source, rough))
    if not gappy:
        yield unimputed if rough else request
        return
    check(unimputed)
    # Every data set shares one copy of the other columns.
    shared = {name: frame[name].copy() for name in names if name not in options.design_columns}
    blanks = tuple(f"{options.label(name)} ({is_blank[name].sum():,} blank)" for name in gappy)
    rows = np.flatnonzero(weights != 0)
    for donors in _donors(request, frame.iloc[rows], gappy):
        columns = shared | rough
        for name in gappy:
            taken = np.arange(len(frame))
            taken[rows] = rows[donors[name]]
            columns[name] = rough[name].iloc[taken].set_axis(frame.index)
        yield replace(request, source=Completed(request.source, columns, blanks))


def _frozen(first: Effect) -> Any:
    """The analysis with the terms that were chosen, if they can serve other imputations too.

    Held-out predictions cannot, since they belong to the values that they were made from.
    """
    method: Any = first.request.method
    if first.estimand.strategy != "backdoor" or not hasattr(type(first.fit), "frozen"):
        return None
    is_built_in = all(isinstance(model, Model) for model in method.models())
    if method.is_textbook or not is_built_in or getattr(method, "folds", None):
        return None
    return first.fit.frozen  # type: ignore[attr-defined]


def _auxiliary(estimand: Estimand, covariates: list[str], taken: list[str]) -> list[str]:
    """Other measured nodes that tell of the covariates: their Markov blanket in the graph."""
    dag = estimand.graph.dag
    known = [name for name in covariates if name in dag.parents]
    family = {*known, *(child for name in known for child in dag.children[name])}
    blanket = family.union(*(dag.parents[name] for name in family)) & estimand.graph.measured
    return sorted(blanket.difference(taken))[:_MOST_AUXILIARY]


def _require_imputable(request: Request, blanks: Mapping[Any, int]) -> None:
    outcome, duration = request.estimand.outcome, request.options.duration
    allowed = set().union(*_imputable(request))
    if refused := [f"{name} ({count:,})" for name, count in blanks.items() if name not in allowed]:
        is_fate = duration and {outcome, duration} & blanks.keys()
        raise DataError(
            f"There are missing values in {listing(refused)}, and only covariates are imputed. "
            "Take those rows out of the data, say what a blank stands for with fill=, or pass "
            "missing='drop' to use the complete rows."
            + (" A row whose fate is unknown is censored when it was last seen." if is_fate else "")
        )


def _donors(request: Request, frame: pd.DataFrame, gappy: list[str]) -> Iterator[dict[str, Ints]]:
    """For each imputation and column with blanks, the row whose value each row takes."""
    estimand, options = request.estimand, request.options
    labels = list(filter(None, [options.survey_strata, options.cluster]))
    coded = {*options.categorical, *labels}
    variables = {name: _variable(frame[name], name in coded) for name in sorted(frame.columns)}
    cluster = frame.groupby(labels, observed=True).ngroup().to_numpy() if options.cluster else None
    if options.cluster not in estimand.columns:
        variables.pop(options.cluster or "", None)
    # The draws follow this order, and so not that of the rows.
    keys = [each.values for each in variables.values()]
    order = np.lexsort([*([_variable(frame[labels[-1]], True).values] if labels else []), *keys])
    outcome, duration = variables.pop(estimand.outcome), variables.pop(options.duration or "", None)
    draws = imputations(
        variables, gappy, estimand.treatments[0], outcome, duration, cluster, order, options.seed
    )
    return islice(draws, options.imputations)


def _variable(column: pd.Series[Any], is_coded: bool) -> Variable:
    cells = Cells(column)
    if not (cells.is_text or is_coded):
        return Variable(np.where(np.isfinite(numbers := cells.numbers()), numbers, np.nan))
    levels = in_order({*cells.coded()[1]})
    return Variable(
        cells.mapped({level: float(at) for at, level in enumerate(levels)}, np.nan), True
    )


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
    first, *others = map(_question, given)
    for name, own in first.items():
        if different := [each[name] for each in others if each[name] != own]:
            raise MethodError(
                f"These effects differ in their {name}: {own!r} and {different[0]!r}. Pool only "
                "what the same call gives on each completed data set; cg.compare sets different "
                "effects side by side."
            )
    with working("Pooling"):
        return pooled(given)


def _question(effect: Effect) -> dict[str, object]:
    """All that effects must share to be pooled."""
    request = effect.request
    return {
        "scale": effect.scale,
        "target": effect.target,
        "level": effect.level,
        "question": effect.estimand.summary(),
        "comparison": f"{effect.noun} of {effect.comparison}",
        "method": request.method.name,
        "number of rows": effect.n + effect.n_dropped,
        "subgroup": request.subgroup and (request.subgroup.column, request.subgroup.level),
        **{name: getattr(request.options, name) for name in _MUST_AGREE},
    }


def pooled(effects: Sequence[Effect]) -> Effect:
    """The pooled effect, with its groups and related effects pooled too."""
    first, options = effects[0], effects[0].request.options
    interval = pooled_interval([each.inference for each in effects], first.level, options.is_ratio)
    related: dict[str, Effect | CausalGraphError] = {}
    for name in first.related:
        found: list[Any] = [each.related[name] for each in effects]
        refusal = next((each for each in found if not isinstance(each, Effect)), None)
        related[name] = refusal or pooled(found)
    subgroups = {
        column: {
            level: pooled([each.subgroups[column][level] for each in effects])
            for level in groups
            if all(level in each.subgroups[column] for each in effects)
        }
        for column, groups in first.subgroups.items()
    }
    shared = [each.covariance.by_cluster for each in effects]
    covariance = replace(
        first.covariance,
        matrix=np.array([[interval.se**2]]),
        df=np.array([interval.df]),
        by_cluster=None if shared[0] is None else pd.concat(shared, axis=1).mean(axis=1),
    )
    own = {each.name: getattr(first, each.name) for each in fields(first)}
    own |= {
        "request": _as_asked(first.request),
        "fit": replace(first.fit, values=np.mean([each.fit.values for each in effects], axis=0)),
        "covariance": covariance,
        "inference": interval,
        "related": related,
        "subgroups": subgroups,
        "notes": (*first.notes, _note(effects, interval)),
        "caveats": _caveats(effects),
        "imputed": tuple(effects),
    }
    kind: Any = type(first)
    return _pooled_class(kind)(**own)


def pooled_interval(intervals: Sequence[Interval], level: float, is_ratio: bool) -> Interval:
    """One interval from several: Wald's, unless some are of a named kind. Ratios pool as logs."""
    numbers = np.array([(each.value, *each.ci) for each in intervals])
    with np.errstate(divide="ignore"):
        numbers = np.log(numbers) if is_ratio else numbers
    errors, own = np.array([(each.se, each.df) for each in intervals]).T
    value, se, df, (low, high) = _rubin(numbers, errors, own.mean(), level)
    found = wald(float(value), float(se), level, float(df))
    if kinds := [each.kind for each in intervals if each.kind != WALD]:
        reach = found.value - low if value > 0 else high - found.value
        p_value = two_sided(quantile(level, found.df) * found.value / max(reach, 1e-300), found.df)
        ci = float(low), float(high)
        found = replace(found, ci=ci, p_value=p_value, kind=f"pooled {kinds[0]}")
    return found.exp() if is_ratio else found


def pooled_means(
    tables: Sequence[pd.DataFrame], own: float, level: float, are_risks: bool
) -> pd.DataFrame:
    """One table of `value`, `se`, `low` and `high` from several, each on `own` df."""
    numbers = np.array([each[["se", "value", "low", "high"]].T for each in tables], float)
    _, se, _, ends = _rubin(numbers[:, 1:], numbers[:, 0], own, level)
    table = _averaged(tables)
    table["se"], (table["low"], table["high"]) = se, ends.clip(0, 1) if are_risks else ends
    return table


def _rubin(numbers: Floats, errors: Floats, own: float, level: float) -> tuple[Floats, ...]:
    """Rubin's (1987) value and standard error, Barnard and Rubin's (1999) df, and an interval.

    `numbers` holds each imputation's value and two ends, on `own` df. The interval is the mean of
    these, whatever their shape, widened as much as Wald's would be.

    >>> numbers = np.array([[1.0, -1, 3], [2, 0, 4], [3, 1, 5]])
    >>> np.round(_rubin(numbers, np.ones(3), 50, 0.95)[:3], 3).tolist()
    [2.0, 1.528, 4.722]
    """
    count, values = len(numbers), numbers[:, 0]
    between = (1 + 1 / count) * values.var(axis=0, ddof=1)
    total = (errors**2).mean(axis=0) + between
    se, share = np.sqrt(total), between / np.maximum(total, 1e-300)
    observed = own * (1 - 2 / (own + 3)) * np.maximum(1 - share, 1e-9)
    with np.errstate(divide="ignore"):
        df = 1 / (share**2 / (count - 1) + 1 / observed)
    extra = stdtrit(df, (1 + level) / 2) * se - quantile(level, own) * errors.mean(axis=0)
    ends = numbers[:, 1:].mean(axis=0) + np.multiply.outer([-1, 1], np.maximum(extra, 0))
    return values.mean(axis=0), se, df, ends


def _averaged(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The first table itself, changed to hold the mean of all in each column of fractions."""
    table = tables[0]
    for name in table.select_dtypes(float):
        table[name] = pd.concat([each[name] for each in tables], axis=1).mean(axis=1)
    return table


def _as_asked(request: Request) -> Request:
    """The request on the data with their blanks, if they were imputed here."""
    if (source := as_given(request.source)) is request.source:
        return request
    subgroup: Any = request.subgroup and as_given(request.subgroup)
    return replace(request.with_options(missing="impute"), source=source, subgroup=subgroup)


def _caveats(effects: Sequence[Effect]) -> tuple[Caveat, ...]:
    """The first effect's, and those of any other category that at least half the effects have."""
    caveats = list(effects[0].caveats)
    counts = Counter(kind for each in effects for kind in {c.category for c in each.caveats})
    for each in effects:
        known = {caveat.category for caveat in caveats}
        new = [caveat for caveat in each.caveats if caveat.category not in known]
        caveats += [caveat for caveat in new if 2 * counts[caveat.category] >= len(effects)]
    found = Counter(str(key) for each in effects for key in each.groups)
    if lost := sorted(key for key, count in found.items() if count < len(effects)):
        caveats.append(Caveat(f"Some imputations give no estimate for {listing(lost)}."))
    return tuple(caveats)


def _note(effects: Sequence[Effect], interval: Interval) -> str:
    within = np.mean([each.se**2 for each in effects])
    share = max(1 - within / interval.se**2, 0) if interval.se else 0
    note = (
        f"{len(effects)} imputations{_of_what(effects[0])} were pooled, which assumes that the "
        f"values are missing at random. The blanks account for {share:.0%} of the variance."
    )
    # Von Hippel's (2020) rule keeps the standard error's own noise to 5%.
    if (due := 1 + 200 * share**2) > 1.5 * len(effects):
        note += f" About {due:.0f} imputations would make the interval repeatable."
    return note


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
    missing: pd.Series[int]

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
                + (" Missing outcomes were weighted for." if first.fit.sample.has_gaps else "")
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
        table = _averaged([each.table_one() for each in self.imputed])
        request, blanks = self.request, self.missing
        treatment = self.imputed[0].fit.sample.treatment
        options = replace(request.options, missing="drop")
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
        return _averaged([each.balance(terms) for each in self.imputed])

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
