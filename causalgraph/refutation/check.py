"""What all checks share: their verdicts, their base class, and the rows that they work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from inspect import getattr_static
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, get_args

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.sample import Sample
from causalgraph.display import CONTROL, TREATED
from causalgraph.display.plots import axes, label
from causalgraph.display.progress import progress
from causalgraph.display.text import Printable
from causalgraph.errors import MethodError, advised, listing, require_choice, suggestion
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit
from causalgraph.estimators.scores import Task
from causalgraph.inference.intervals import two_sided
from causalgraph.models.fitted import Fitted
from causalgraph.parallel import in_parallel
from causalgraph.values import FrozenDict, Result, plain, snake_case

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")
Status = Literal["passed", "failed", "inconclusive"]

MOST_ROWS = 48_000  # design matrices are kept between fits up to about this size
_LEAST_IN_ARM = 200
_MOST_FOR_A_RARE_ARM = 400_000
_USUAL_COVARIATES = 12  # the width for which `in_parallel` sets its threshold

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


@dataclass(frozen=True, eq=False)
class Evidence:
    """A check's numbers, which become a verdict once they are judged and put in words."""

    statistic: float | None = None
    p_value: float | None = None
    table: pd.DataFrame | None = None
    draws: Draws | None = None

    def passed(self, message: str) -> Verdict:
        return Verdict("passed", message, **vars(self))

    def failed(self, message: str, advice: str = "") -> Verdict:
        """The verdict, with any `advice` that names code, which a report leaves out."""
        return Verdict("failed", advised(message, advice), **vars(self))

    def inconclusive(self, message: str) -> Verdict:
        return Verdict("inconclusive", message, **vars(self))


def untested(message: str, advice: str = "") -> Verdict:
    """The verdict of a check that has nothing to test."""
    return Verdict("inconclusive", advised(message, advice))


class _NoVerdict(MethodError, KeyError):
    """Also a KeyError, which `in` and `get` rely on."""

    __str__ = Exception.__str__


class Verdicts(Printable, Result, FrozenDict[Verdict]):
    """The verdicts of one run, by the snake-case names of their checks."""

    def __getitem__(self, name: str) -> Verdict:
        if name not in self._items:
            raise _NoVerdict(
                f"No check named {name!r} was run.{suggestion(name, self)} "
                f"Those that were: {listing(self, 20)}."
            )
        return self._items[name]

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


@dataclass(frozen=True)
class Trial:
    """The seed and the significance level that `refute` gives to one check."""

    seed: int
    alpha: float  # this check's share of the run's error rate: it fails when p < alpha


@dataclass(frozen=True)
class Check:
    """A way to try to break an effect. A subclass with options is a frozen dataclass of them.

    >>> class Enough(cg.Check):
    ...     def run(self, effect, trial):
    ...         return cg.Verdict("passed" if effect.n >= 500 else "failed", f"{effect.n} rows.")
    >>> Enough().name
    'enough'
    """

    # `refute` refuses an effect that lacks one of `needs`, or is of none of the classes in `takes`.
    needs: ClassVar[tuple[str, ...]] = ()  # attributes, such as "overlap" or "fit.frozen"
    takes: ClassVar[tuple[type[Effect], ...]] = (Effect,)
    share: ClassVar[float] = 1.0  # its weight when the run's error rate is divided

    @property
    def name(self) -> str:
        """The snake-case name, by which its verdict is found."""
        return snake_case(type(self).__name__)

    def applies(self, effect: Any) -> bool:
        """Whether the check has a meaning for this effect."""
        return isinstance(effect, self.takes) and offers(effect, *self.needs)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        """Test the effect. With nothing to test, the verdict is inconclusive, never passed."""
        raise NotImplementedError


def offers(effect: Effect, *needs: str) -> bool:
    """Whether an effect, or its fit, has these attributes beyond what the base class has."""

    def has(need: str) -> bool:
        name = need.removeprefix("fit.")
        owner, base = (effect, Effect) if name == need else (effect.fit, Fit)
        return getattr_static(owner, name, None) is not getattr_static(base, name, None)

    return all(map(has, needs))


def require_effect(effect: object) -> None:
    """Raise unless this came from `estimate`."""
    if not isinstance(effect, Effect):
        raise MethodError(
            "The first argument must be an effect, from cg.estimate(estimand, data), not a "
            f"{type(effect).__name__}."
        )


def p_beyond(gap: float, margin: float, se: float, df: float = np.inf) -> float:
    """The p-value of the hypothesis that a true gap lies within `margin` of zero.

    >>> round(p_beyond(1.96, 0, 1), 2), p_beyond(0.5, 1, 0), p_beyond(2, 1, 0)
    (0.05, 1.0, 0.0)
    """
    gap = abs(gap)
    if not se:
        return float(gap <= margin)
    near, far = (two_sided((gap + sign * margin) / se, df) / 2 for sign in (-1, 1))
    return far + (near if gap > margin else 1 - near)


def clearest(tests: pd.DataFrame) -> tuple[pd.Series[Any], float]:
    """The test with the least `p_value`, and that p-value with Bonferroni's correction."""
    test = tests.iloc[int(tests["p_value"].argmin())]
    return test, min(1.0, float(test["p_value"] * tests["p_value"].count()))


def in_memory(sample: Sample, most: int = MOST_ROWS) -> Sample:
    """At most about so many of the rows, or more where a rare arm needs them."""
    for_rarest = _LEAST_IN_ARM * sample.n // max(sample.counts[:2].min(), 1)
    return sample.thinned(max(most, min(for_rarest, _MOST_FOR_A_RARE_ARM))).held()


def on_rows(used: int, given: int) -> str:
    """A clause, with its leading space, which says that only part of the rows was used."""
    return f" (on {used:,} of the {given:,} rows)" if used < given else ""


def fit_each(
    fit: Callable[[Any], T],
    items: Iterable[Any],
    count: int,
    sample: Sample,
    label: str,
    effort: float = 1,
) -> list[T]:
    """Independent fits on rows like the sample's, with a progress bar, on threads if they gain.

    `effort` is the work for each row, against that of the default estimator.
    """
    rows = effort * sample.n * max(1, len(sample.covariates) / _USUAL_COVARIATES)
    return list(progress(in_parallel(fit, items, rows), label, count))


def treated_clusters(sample: Sample) -> int:
    """How many clusters there are, if each has one treatment for all its rows; otherwise 0."""
    if not sample.is_clustered:
        return 0
    block = sample.pilot.whole("A check")
    count, shared = block.shared_by_clusters({sample.treatment: block.t})
    return count if shared else 0


def by_row(sample: Sample, values: Floats) -> ByRow:
    """One value for each of the sample's rows, as a function of a block; 0 for any other row."""
    placed = np.zeros((*values.shape[:-1], sample.n_given))
    placed[..., sample.gather(lambda block: block.row)] = values
    return lambda block: placed.take(block.row, axis=-1)


def influence_of(fit: Fit, scale: str) -> ByRow:
    """Each row's influence on a fit's effect, or on its logarithm."""
    gradient, influence = fit.contrast(scale)[1], fit.estimates.influence
    return lambda block: gradient @ influence(block)


def default_estimator(effect: Any) -> DoublyRobust:
    """The default estimator, with any of its models that the effect has already chosen."""
    default, own = DoublyRobust(), effect.method
    roles = ("propensity", "outcome")
    shared = [role for role in roles if getattr(own, role, None) == getattr(default, role)]
    return replace(default, **{role: getattr(effect.fit.frozen, role) for role in shared})


def fit_as_weighted(method: DoublyRobust, sample: Sample, task: Task) -> Any:
    """The method's fit on another fit's rows, which are already weighted for missing outcomes."""
    return method.fit_arms(sample, task) if sample.arms else method.fit_doses(sample, task)


def at_own_treatment(models: Sequence[Fitted], block: Block) -> Floats:
    """Each row's prediction from `outcome_models`; its outcome itself, if it is in a third arm."""
    predicted: list[Floats] = [model.predict(block)[0] for model in models]
    if len(models) == 1:
        return predicted[0]
    return np.select([block.t == 0, block.t == 1], predicted, block.y)
