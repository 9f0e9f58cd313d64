"""The result of one check, and of a run of checks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd

from causalgraph.display.axes import CONTROL, TREATED, axes, label
from causalgraph.display.text import Printable
from causalgraph.errors import MethodError, listing, require_choice, suggestion
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Status = Literal["passed", "failed", "inconclusive"]

_HEADINGS = {"failed": "Failed", "passed": "Passed", "inconclusive": "Could not be tested"}
CAUTION = (
    "Passing proves no assumption: a hidden confounder can pass every check. A check's p-value is "
    "about that check, and is no test of the effect."
)


@dataclass(frozen=True)
class Draws:
    """The estimates on changed data, and where a sound method would centre them."""

    values: tuple[float, ...]
    expected: float
    label: str


@dataclass(frozen=True, repr=False)
class Verdict(Printable, Result):
    """One check's finding. `message` is one plain sentence: what was found, and what to do.

    >>> cg.Verdict("inconclusive", "Nothing could be tested; add a column.")
    inconclusive: Nothing could be tested; add a column.
    """

    status: Status
    message: str
    statistic: float | None = None
    p_value: float | None = None
    table: pd.DataFrame | None = field(default=None, compare=False)  # the detail
    draws: Draws | None = None

    def __post_init__(self) -> None:
        require_choice("status", self.status, get_args(Status))

    def sections(self) -> list[str | pd.DataFrame]:
        return [f"{self.status}: {self.message}", *([] if self.table is None else [self.table])]

    def to_dict(self) -> dict[str, Any]:
        """The finding as plain values that strict JSON can hold."""
        names = ("status", "statistic", "p_value", "message")
        return {name: plain(getattr(self, name)) for name in names}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the distribution of `draws` on matplotlib axes, and return them."""
        if self.draws is None:
            raise MethodError(
                "This verdict has no draws to plot. Print it, or plot one that has, such as that "
                "of PlaceboTreatment."
            )
        ax = axes(ax)
        ax.hist(self.draws.values, bins="sturges", color=CONTROL, alpha=0.6)
        ax.axvline(self.draws.expected, color=TREATED, label="expected of a sound method")
        ax.set(xlabel=label(self.draws.label, 70), ylabel="Draws")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        return ax


class _NoVerdict(MethodError, KeyError):
    """Also a KeyError, which `in` and `get` rely on."""

    __str__ = Exception.__str__


class Verdicts(Printable, Result, Mapping[str, Verdict]):
    """The verdicts of one run, by the snake-case names of their checks."""

    def __init__(self, verdicts: Mapping[str, Verdict]) -> None:
        self._verdicts = dict(verdicts)

    def __getitem__(self, name: str) -> Verdict:
        if name not in self._verdicts:
            raise _NoVerdict(
                f"No check named {name!r} was run.{suggestion(name, self)} "
                f"Those that were: {listing(self, 20)}."
            )
        return self._verdicts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._verdicts)

    def __len__(self) -> int:
        return len(self._verdicts)

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.having("failed")

    def having(self, status: str) -> tuple[str, ...]:
        """The names of the checks with this status."""
        return tuple(name for name, verdict in self.items() if verdict.status == status)

    def summary(self) -> str:
        """How many checks failed, passed and could not be tested."""
        counts = (f"{len(self.having(each))} {word.lower()}" for each, word in _HEADINGS.items())
        return f"Checks: {listing(counts)}."

    def sections(self) -> list[str | pd.DataFrame]:
        groups = [
            "\n  ".join([f"{heading}:", *(f"{name}: {self[name].message}" for name in names)])
            for status, heading in _HEADINGS.items()
            if (names := self.having(status))
        ]
        return [self.summary(), *groups, CAUTION]

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each verdict by name, as plain values that strict JSON can hold."""
        return {name: verdict.to_dict() for name, verdict in self.items()}
