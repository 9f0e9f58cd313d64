"""What every estimand offers, and the two estimands that rest on a design instead of a graph."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from causalgraph.display.text import Printable
from causalgraph.errors import MethodError, listing, require_choice
from causalgraph.graph import Graph

if TYPE_CHECKING:
    import pandas as pd

NO_INTERFERENCE = "No interference: one unit's treatment does not change another unit's outcome."


class Question(Printable, ABC):
    """A causal question, with the assumptions under which data can answer it."""

    _recorded: ClassVar[tuple[str, ...]] = ()  # the attributes that `to_dict` gives

    if TYPE_CHECKING:
        # Read-only here, so that a frozen dataclass may supply each as a field.
        @property
        def strategy(self) -> str: ...
        @property
        def treatment(self) -> str | None: ...
        @property
        def outcome(self) -> str: ...

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns that the data must have."""

    @property
    @abstractmethod
    def assumptions(self) -> tuple[str, ...]:
        """What must be true for an estimate to be the effect, a sentence each."""

    @abstractmethod
    def summary(self) -> str:
        """The question and how it is answered, in one sentence."""

    @abstractmethod
    def reasoning(self) -> list[str]:
        """The paragraphs of `explain` between the summary and the assumptions."""

    def to_dict(self) -> dict[str, Any]:
        """The question as plain values, fit for JSON."""
        names = "strategy", *self._recorded, "assumptions"
        return {name: _plain(getattr(self, name)) for name in names}

    def reach(self, target: str) -> str:
        """What follows the name of an effect's population, if the rows were selected."""
        return ""

    def explain(self) -> str:
        """The formula, why it holds and what it assumes, for a reader who knows the subject."""
        assumed = bulleted("This assumes:", self.assumptions)
        return "\n\n".join([self.summary(), *self.reasoning(), assumed])

    def sections(self) -> list[str | pd.DataFrame]:
        return [self.summary(), bulleted("This assumes:", self.assumptions)]


def bulleted(heading: str, lines: Iterable[str]) -> str:
    """A heading over a list."""
    return "\n  - ".join([heading, *lines])


def only_selected(nodes: Iterable[str]) -> str:
    """The clause that limits a population to the units selected on these nodes, if any."""
    names = listing(sorted(nodes))
    return f", and only for units like those selected on {names}" if names else ""


@dataclass(frozen=True, repr=False)
class Discontinuity(Question):
    """Treatment begins where `running` reaches `cutoff`: for all, or with a `treatment`, for some.

    The cutoff is a number, or a date if `running` holds dates. `treated_if` compares `running`
    with it: "<=" treats those at or below. By default a `treatment` column shows on which side the
    rows at the cutoff belong, and without one the rule is ">=".

    >>> cg.Discontinuity("margin", 0, "vote").columns
    ('margin', 'vote')
    >>> cg.Discontinuity("born", "1990-09-01", "pay").cutoff_in_words
    '1990-09-01'
    """

    running: str
    cutoff: float | datetime
    outcome: str = field()
    treatment: str | None = None
    treated_if: Literal[">=", ">", "<=", "<"] | None = None
    strategy: ClassVar[str] = "discontinuity"
    _recorded = "running", "cutoff", "outcome", "treatment", "treated_if"

    def __post_init__(self) -> None:
        check_columns(self.columns)
        if self.treated_if is not None:
            require_choice("treated_if", self.treated_if, (">=", ">", "<=", "<"))
        object.__setattr__(self, "cutoff", _read_cutoff(self.cutoff))

    @property
    def cutoff_in_words(self) -> str:
        """The cutoff as messages show it."""
        return _plain(self.cutoff) if isinstance(self.cutoff, datetime) else f"{self.cutoff:.15g}"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.running, self.outcome, *([] if self.treatment is None else [self.treatment])

    @property
    def assumptions(self) -> tuple[str, ...]:
        fuzzy = (
            f"Relevance: {self.treatment} jumps at the cutoff.",
            f"Monotonicity: crossing the cutoff moves {self.treatment} in one direction for all.",
        )
        return (
            f"Continuity: but for the treatment, the mean of {self.outcome} would not jump at the "
            "cutoff; nothing else changes there.",
            f"No sorting: units cannot place their {self.running} just on one side of the cutoff.",
            *(fuzzy if self.treatment else ()),
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The effect of {self.treatment or 'crossing the cutoff'} on {self.outcome} is "
            f"identified by a {'fuzzy' if self.treatment else 'sharp'} discontinuity at "
            f"{self.running} = {self.cutoff_in_words}."
        )

    def reasoning(self) -> list[str]:
        formula = f"effect = jump in E[{self.outcome} | {self.running}] at the cutoff"
        whom = "units at the cutoff"
        if self.treatment:
            formula += f" / jump in E[{self.treatment} | {self.running}]"
            whom += f" whose {self.treatment} changes on crossing it (the compliers)"
        return [
            f"Formula:\n  {formula}",
            f"Adjusting for {self.running} cannot work, since the two sides share no value of it. "
            "But units just on one side of the cutoff stand in for those just on the other.",
            f"The effect is local: it is about {whom}, and may differ further away.",
        ]


@dataclass(frozen=True, repr=False)
class Panel(Question):
    """Units followed over time, in some of which `treatment` comes on and stays on.

    In repeated cross-sections a unit is a group, such as a state, with different rows in each
    period. Data in which most unit-periods have several rows are read so, unless `cross_sections`
    says otherwise.

    >>> cg.Panel("state", "year", "law", "sales", covariates=["income"]).columns
    ('state', 'year', 'law', 'sales', 'income')
    """

    unit: str
    time: str
    treatment: str = field()
    outcome: str = field()
    covariates: Sequence[str] = ()
    cross_sections: bool | None = None
    strategy: ClassVar[str] = "panel"
    _recorded = "unit", "time", "treatment", "outcome", "covariates", "cross_sections"

    def __post_init__(self) -> None:
        given: object = self.covariates
        several = isinstance(given, Iterable) and not isinstance(given, str)
        object.__setattr__(self, "covariates", tuple(self.covariates) if several else (given,))
        check_columns(self.columns)
        if self.cross_sections not in (None, True, False):
            raise MethodError(f"cross_sections is True or False, not {self.cross_sections!r}.")

    @property
    def columns(self) -> tuple[str, ...]:
        return self.unit, self.time, self.treatment, self.outcome, *self.covariates

    @property
    def assumptions(self) -> tuple[str, ...]:
        alike = f" alike in {listing(self.covariates)}" if self.covariates else ""
        return (
            f"Parallel trends: without {self.treatment}, {self.outcome} would have moved in the "
            f"treated units as it did in comparison units{alike} (with synthetic weights, as in "
            "their weighted average).",
            f"No anticipation: {self.treatment} has no effect before it begins.",
            "No reversal: a unit that is treated stays treated.",
            NO_INTERFERENCE,
        )

    def summary(self) -> str:
        return (
            f"The effect of {self.treatment} on {self.outcome} is identified by a panel that "
            f"follows each {self.unit} over {self.time}."
        )

    def reasoning(self) -> list[str]:
        return [
            f"Formula:\n  effect = change in {self.outcome} among the treated since before "
            "treatment - change among comparison units over the same time",
            "Treated units may differ from the others in hidden ways that no adjustment could "
            "remove. Comparing changes removes those differences that stay the same over time.",
            "The effect is about the treated units, in the periods in which they were treated.",
        ]


def _read_cutoff(cutoff: object) -> float | datetime:
    if isinstance(cutoff, Real) and not isinstance(cutoff, bool) and math.isfinite(cutoff):
        return float(cutoff)
    try:
        return datetime.fromisoformat(str(cutoff))
    except ValueError:
        raise MethodError(
            f"The cutoff must be a finite number, or a date such as '2020-03-01', and {cutoff!r} "
            "is not."
        ) from None


def check_columns(names: Sequence[object]) -> None:
    """Raise unless each role of a design has a column of its own."""
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise MethodError(f"A design takes the names of columns, and {name!r} is not one.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise MethodError(f"The column {repeated[0]!r} has two roles in the design. Give it one.")


def _plain(value: object) -> Any:
    if isinstance(value, Graph):
        return value.to_dagitty()
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(value) if isinstance(value, tuple) else value
