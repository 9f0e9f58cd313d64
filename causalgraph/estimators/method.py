"""What every method is, and the request that it answers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from causalgraph.data.prepare import prepare
from causalgraph.data.source import Source, Subgroup
from causalgraph.errors import MethodError
from causalgraph.estimators.fit import Fit
from causalgraph.estimators.options import Options
from causalgraph.values import snake_case


class Analysis(Protocol):
    """The two steps of the pipeline that differ between methods.

    A method is its own analysis. One that a design wraps, as a network does, is not.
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
