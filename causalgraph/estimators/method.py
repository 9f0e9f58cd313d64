"""What every method is: the options and the request that it answers, and the fit that it gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from numbers import Real
from typing import Any, ClassVar, Literal, Protocol, TypeVar, get_args

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats
from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.sample import Sample
from causalgraph.data.source import Source, Subgroup, criteria_of
from causalgraph.diagnostics.positivity import Support
from causalgraph.errors import (
    CausalGraphError,
    Caveat,
    DataError,
    MethodError,
    require_choice,
    require_whole,
)
from causalgraph.identification import Estimand, adjustment_problem
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates, contrast
from causalgraph.inference.intervals import Interval, newcombe, wald
from causalgraph.models.fitted import Fitted, Rows
from causalgraph.values import snake_case

TargetName = Literal["ate", "att", "atc", "ato", "weighted", "late", "local"]
Scale = Literal["difference", "ratio", "odds_ratio", "rmst", "hazard_ratio"]
Missing = Literal["error", "drop", "weight", "impute"]
F = TypeVar("F", bound="Fit")

MOST_IMPUTATIONS = 1000


@dataclass(frozen=True)
class Options(Reading):
    """How to read the data, and what to estimate from them."""

    target: str = "ate"
    scale: str = "difference"
    by: str | Sequence[str] | None = None
    level: float = 0.95
    seed: int = 0
    duration: str | None = None
    horizon: float | timedelta | None = None
    censored: Any = None
    imputations: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("scale", self.scale, get_args(Scale))
        require_choice("missing", self.missing, get_args(Missing))
        require_whole("seed", self.seed, 0)
        require_whole("imputations", self.imputations, 2)
        if self.imputations > MOST_IMPUTATIONS:
            raise MethodError(f"imputations can be at most {MOST_IMPUTATIONS:,}.")
        if not (isinstance(self.level, Real) and 0 < self.level < 1):
            raise MethodError(f"level must lie between 0 and 1, as 0.95 does, not {self.level!r}.")
        if isinstance(self.by, list | tuple) and all(isinstance(each, str) for each in self.by):
            object.__setattr__(self, "by", tuple(dict.fromkeys(self.by)) or None)
        for name in ("weights", "cluster", "survey_strata", "by", "duration"):
            column = getattr(self, name)
            is_list = name == "by" and isinstance(column, tuple)
            if not all(isinstance(each, str | None) for each in (column if is_list else [column])):
                raise MethodError(
                    f"{name} must be the name of a column, not a {type(column).__name__}. "
                    "Put the values in the data first."
                )
        self._require_horizon()

    def _require_horizon(self) -> None:
        if self.duration is None:
            given = [name for name in ("horizon", "censored") if getattr(self, name) is not None]
            if given := given + ["scale"] * (self.scale in ("rmst", "hazard_ratio")):
                raise MethodError(
                    f"{given[0]}={getattr(self, given[0])!r} is for the time to an event. Name the "
                    "column of follow-up time with duration=."
                )
            return
        if isinstance(self.horizon, np.timedelta64):  # which would pass for a whole number
            object.__setattr__(self, "horizon", pd.Timedelta(self.horizon))
        time = self.horizon.total_seconds() if isinstance(self.horizon, timedelta) else self.horizon
        if isinstance(time, bool) or not (isinstance(time, Real) and 0 < float(time) < np.inf):
            raise MethodError(
                "duration= needs horizon=, the time by which the risk is taken: a number above 0 "
                f"in the unit of {self.duration!r}, not {self.horizon!r}."
            )

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Options:
        """The options among a public function's arguments."""
        return cls(
            **{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        )

    def as_keywords(self) -> dict[str, Any]:
        """The options as `estimate` takes them."""
        keywords = {each.name: getattr(self, each.name) for each in fields(self)}
        if keywords.pop("second_cluster"):
            keywords["cluster"] = self.clusters
        return keywords

    def doses(self, name: str) -> Floats | None:
        """The control and the treated dose of a treatment; None for one more unit of it."""
        if self.treated is None and self.control is None:
            return None
        if self.treated is None or self.control is None:
            raise DataError(
                f"{name!r} holds more than two numbers, so naming one is not enough. Name both "
                "treated= and control=; or neither, for the effect of one more unit."
            )
        doses = as_doses([self.control, self.treated], name)
        if doses[0] == doses[1]:
            raise DataError(f"treated= and control= are both {self.treated!r}. Name two doses.")
        return doses

    @property
    def groupings(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else tuple(self.by or ())

    @property
    def is_ratio(self) -> bool:
        """Whether the effect is a ratio, whose interval is built on the log scale."""
        return self.scale.endswith("ratio")


def as_doses(values: list[Any], name: str) -> Floats:
    """Doses that the user named, as numbers."""
    for value in values:
        if isinstance(value, bool) or not (isinstance(value, Real) and np.isfinite(float(value))):
            raise DataError(f"{name!r} is a dose, and {value!r} is not a finite number. Name one.")
    return np.array(values, float)


class Analysis(Protocol):
    """The two steps of the pipeline that differ between methods.

    A method is its own analysis. One that a design wraps, as a network does, is not.
    Either sets `has_own_variance` if the covariance of its fit is not that of `sandwich`.
    """

    def prepare(self, request: Request) -> Any:
        """The checked rows: a `Sample`, unless the design arranges them in its own way."""

    def fit(self, sample: Any, request: Request) -> Fit:
        """The estimates. This neither warns nor judges positivity."""


@dataclass(frozen=True)
class Method:
    """A way to estimate: a frozen dataclass of its options, which declares what it supports."""

    strategies: ClassVar[tuple[str, ...]] = ("backdoor",)  # of the estimands that it takes
    targets: ClassVar[tuple[str, ...]] = ("ate", "att", "atc")  # the first is its default
    streams: ClassVar[bool] = False  # it works on data that are read a part at a time
    absorbs: ClassVar[bool] = False  # it takes categories of any number of levels
    has_own_variance: ClassVar[bool] = False  # so it refuses two-way clusters and survey strata
    checks: ClassVar[tuple[str, ...]] = ()  # the names of those that `refute` runs by default

    @property
    def name(self) -> str:
        """The snake-case name."""
        return snake_case(type(self).__name__)

    def default_target(self) -> str:
        """The target when none is asked for."""
        return self.targets[0]

    def describe(self) -> str:
        """A sentence or two for a methods paragraph."""
        raise NotImplementedError

    def prepare(self, request: Request) -> Any:
        """The checked rows, with the estimand's other columns as covariates."""
        estimand = request.estimand
        columns = [*estimand.mediators, *estimand.adjustment, *estimand.instruments]
        return prepare(
            request.source,
            request.options,
            estimand.treatment,
            estimand.outcome,
            columns,
            absorbs=self.absorbs,
        )

    def fit(self, sample: Any, request: Request) -> Fit:
        """The estimates. This neither warns nor judges positivity."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Request:
    """One call of `estimate`. A check changes a part of it and asks again."""

    estimand: Any
    source: Source
    method: Method
    options: Options
    subgroup: Subgroup | None = None  # the level of `by` that the answer is about

    @staticmethod
    def of(estimand: Any, data: object, method: Method, options: Options) -> Request:
        """The request on what a user passed as `data`."""
        source = options.open(data, _named_columns(estimand, method, options))
        return Request(estimand, source, method, options)

    def with_options(self, **changes: Any) -> Request:
        """The request with some keywords changed."""
        return replace(self, options=replace(self.options, **changes))

    def refuse(self, *keywords: str, why: str) -> None:
        """Raise if one of these keywords, which mean nothing for this method, was given."""
        for keyword in keywords:
            if (value := getattr(self.options, keyword)) != getattr(Options, keyword):
                raise MethodError(
                    f"{keyword}={value!r} cannot be used with {type(self.method).__name__}: "
                    f"{why}. Leave it out."
                )

    def __getstate__(self) -> dict[str, Any]:
        # A pickle travels, so it holds no column of the user's that the study does not name.
        names = _named_columns(self.estimand, self.method, self.options)
        subgroup = self.subgroup and self.subgroup.narrowed(names)
        names += [self.subgroup.column] if self.subgroup else []
        return vars(self) | {"source": self.source.narrowed(names), "subgroup": subgroup}


def _named_columns(estimand: Any, method: Method, options: Options) -> list[str]:
    """Every name in a study that may be a column's."""
    graph = getattr(estimand, "graph", None)
    given = [*vars(options).values(), *vars(method).values()]
    names = [*estimand.columns, *(graph.nodes if graph else ()), *options.categorical]
    return [*names, *options.groupings, *(each for each in given if isinstance(each, str))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """A method's estimates, such as the arms' means, and the means to judge them.

    Only `values` is worked out at once, because the draws of a check ask for nothing else. A
    subclass supplies `estimates`, or else a `covariance` of its own.
    """

    sample: Sample  # the rows used
    values: Floats
    result: Any = None  # the subclass of `Effect` that shows it, with any fields of its own bound
    comparison: str = ""  # completes "The effect of ...", as "quit = 1 against 0" does
    population: str = ""  # completes "The effect is about ..."
    scale: str | None = None  # of a related fit that has its own, as a proportion does
    notes: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    nuisance: Mapping[str, Sequence[Fitted]] = field(default_factory=dict)  # by the method's field
    # Further effects from the same data, such as a spillover, or why one cannot be had.
    related: Mapping[str, Fit | CausalGraphError] = field(default_factory=dict)

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self.sample.n

    @property
    def n_dropped(self) -> int:
        """The number of the user's rows that were not."""
        return self.sample.n_given - self.n

    def rows_in_words(self) -> str:
        """How many rows the estimate rests on, as the printout says it."""
        return f"{self.n:,} rows used, {self.n_dropped:,} dropped"

    @property
    def estimates(self) -> Estimates:
        """The values with their influence function."""
        raise NotImplementedError

    def support(self) -> Sequence[Support]:
        """The evidence on positivity."""
        return ()

    def within(self, rows: Rows, size: int, options: Options) -> Fit | None:
        """The same models averaged over a subgroup of `size` rows; None if it needs its own."""
        return None

    def contrast(self, scale: str) -> tuple[float, Floats]:
        """The effect, or a ratio's logarithm, and its gradient by the values."""
        if len(self.values) == 1:
            return float(self.values[0]), np.ones(1)
        return contrast(self.values, scale, self.sample.is_binary)

    def covariance(self, gradient: Floats) -> Covariance:
        """The covariance of the effect with this gradient, followed by the values that it uses."""
        return sandwich(self.estimates.led_by(0.0, gradient))

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        """Wald's interval, or the named one that takes its place, with any caveats about it."""
        return interval


@dataclass(frozen=True, eq=False, kw_only=True)
class SolvedFit(Fit):
    """One estimate from a design that has its own arithmetic for the variance."""

    interval: Interval
    by_cluster: pd.Series[float] | None = None  # each cluster's influence, if subgroups share them
    supports: tuple[Support, ...] = ()
    rows: int | None = None  # how many were used, if not all of the sample's

    @property
    def n(self) -> int:
        return self.sample.n if self.rows is None else self.rows

    def support(self) -> Sequence[Support]:
        return self.supports

    def covariance(self, gradient: Floats) -> Covariance:
        return Covariance.of(self.interval.se, self.interval.df, self.by_cluster)

    def refine(self, interval: Interval, covariance: Covariance, options: Options) -> Interval:
        return self.interval


def whose_rows(sample: Sample, options: Options) -> str:
    """What follows a population's name if rows were dropped or weighted."""
    text = ""
    if dropped := sample.n_given - sample.n:
        lacking = "complete data and a weight above 0" if sample.is_weighted else "complete data"
        text += f", among those with {lacking} ({dropped:,} rows dropped)"
    return f"{text}, weighted by {options.weights}" if sample.is_weighted else text


def among_eligible(fit: F, request: Request, group: str | None = None) -> F:
    """The fit, with a population that names the eligibility criteria and any subgroup."""
    criteria = criteria_of(request.source)
    clauses = [each.words for each in criteria]
    if group:
        return _restricted(fit, f"where {' and '.join([*clauses, group])}")
    if not criteria:
        return fit
    notes = [
        f"{blank:,} rows lack {each.column}, and so count as not eligible."
        for each in criteria
        if (blank := each.counts[2])
    ]
    excluded = sum(each.counts[1] for each in criteria)
    clause = f"where {' and '.join(clauses)} ({excluded:,} rows were not eligible)"
    return _restricted(replace(fit, notes=(*fit.notes, *notes)), clause)


def _restricted(fit: F, clause: str) -> F:
    """The fit, and those related to it, with a clause on their rows."""
    related = {
        name: _restricted(each, clause) if isinstance(each, Fit) else each
        for name, each in fit.related.items()
    }
    return replace(fit, population=f"{fit.population}, {clause}", related=related)


def require_baseline(estimand: Any, options: Options) -> None:
    """Raise if choosing rows by the columns of `where` or `by` would bias the effect."""
    estimand = getattr(estimand, "estimand", estimand)  # a network's, of one unit
    chosen = list(options.where or ())
    roles = {*getattr(estimand, "treatments", [estimand.treatment]), estimand.outcome}

    def problem(columns: list[str]) -> str | None:
        is_graphical = columns and isinstance(estimand, Estimand)
        # A negative control need not be in the graph.
        is_known = is_graphical and estimand.outcome in estimand.graph.nodes
        return adjustment_problem(estimand, columns) if is_known else None

    if named := [column for column in chosen if column in roles]:
        raise MethodError(
            f"where= names {named[0]!r}, the treatment or the outcome, and rows chosen by those "
            "would bias the effect. To compare two of several levels, pass treated= and control=."
        )
    if why := problem(chosen):
        raise MethodError(
            f"where= would bias the effect: {why} Choose rows by something that was fixed before "
            "the treatment."
        )
    for column in options.groupings:
        if column in roles:
            raise MethodError(
                f"by={column!r} is the treatment or the outcome. Name another column."
            )
        if why := problem([*chosen, column]):
            raise MethodError(
                f"by={column!r} would bias the effects within its levels: {why} "
                "Group by something that was fixed before the treatment."
            )


def for_few_events(fit: Fit, usual: Interval, covariance: Covariance, options: Options) -> Interval:
    """The interval of a difference between a fit's first two values, if they are risks."""
    if not fit.sample.is_binary or options.is_ratio:
        return usual
    if not (fit.sample.is_clustered or covariance.strata):  # a risk implies its own variance
        usual = wald(usual.value, usual.se, options.level)
    arms, sizes = covariance.matrix[1:, 1:], covariance.effective_rows[:2]
    return newcombe(usual, fit.values[:2], arms, sizes, options.level)
