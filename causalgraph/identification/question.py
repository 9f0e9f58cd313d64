"""What every estimand offers, whether it rests on a graph or on a design."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from causalgraph.display.text import Printable
from causalgraph.errors import listing

if TYPE_CHECKING:
    import pandas as pd

NO_INTERFERENCE = "No interference: one unit's treatment does not change another unit's outcome."


class Question(Printable, ABC):
    """A causal question, with the assumptions under which data can answer it."""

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

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The question as plain values, fit for JSON."""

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
    return f", and only for units like those selected on {names}" * bool(names)
