"""The measures of sensitivity together: in numbers, in a sentence and as contours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.display.axes import CONTROL, MUTED, TREATED, axes, label
from causalgraph.display.text import Printable, number
from causalgraph.errors import MethodError, listing, suggestion
from causalgraph.estimators.adjustment import AdjustedEffect
from causalgraph.estimators.dose.effect import DoseEffect
from causalgraph.estimators.effect import Effect
from causalgraph.models.terms import as_names
from causalgraph.refutation.refute import require_effect
from causalgraph.refutation.sensitivity.e_value import e_value
from causalgraph.refutation.sensitivity.omitted import MULTIPLES, LeastSquares
from causalgraph.refutation.sensitivity.rosenbaum import gamma
from causalgraph.values import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sensitivity(Printable):
    """How strong a hidden confounder would have to be. What does not apply is None."""

    effect: Effect
    regression: LeastSquares
    robustness_value: float  # the partial R² with both that takes the coefficient to zero
    robustness_value_alpha: float  # and that takes its interval to zero
    e_value: float
    e_value_interval: float
    gamma: float | None
    benchmark: tuple[str, ...]
    _bounds: pd.DataFrame | None
    notes: tuple[str, ...]  # what each measure says and rests on

    @property
    def bounds(self) -> pd.DataFrame | None:
        """What a confounder could do, by multiple of the benchmark's strength; None without one."""
        return None if self._bounds is None else self._bounds.copy()

    def sentence(self) -> str:
        """The robustness values in words, for a reviewer."""
        estimand, interval = self.effect.estimand, f"its {100 * self.effect.level:g}% interval"
        rest = (
            f"and {self.robustness_value_alpha:.1%} to bring {interval} to zero"
            if self.robustness_value_alpha
            else f"and {interval} holds zero already"
        )
        return (
            f"A hidden confounder would have to explain {self.robustness_value:.1%} of the "
            f"remaining variance of both {estimand.treatment} and {estimand.outcome} to bring the "
            f"estimate to zero, {rest}."
        )

    def sections(self) -> list[str | pd.DataFrame]:
        parts: list[str | pd.DataFrame] = [self.sentence(), *self.notes]
        if self.bounds is None:
            return parts
        benchmark = listing(self.benchmark)
        if len(self.bounds):
            k, value = self.bounds.index[-1], self.bounds["value"].iloc[-1]
            parts += [
                f"A confounder up to {_times(k)} as strong as {benchmark} could move the "
                f"coefficient to {number(value)}:",
                self.bounds,
            ]
        if len(self.bounds) < len(MULTIPLES):
            parts.append(
                f"None can be {_times(len(self.bounds) + 1)} as strong as {benchmark}: it would "
                "explain more than all of the treatment."
            )
        return parts

    def to_dict(self) -> dict[str, Any]:
        """The measures as plain values that strict JSON can hold."""
        names = ["robustness_value", "robustness_value_alpha", "e_value", "e_value_interval"]
        found = {name: getattr(self, name) for name in [*names, "gamma", "benchmark", "notes"]}
        bounds = None if self.bounds is None else self.bounds.reset_index().to_dict("records")
        found |= {"coefficient": self.regression.coefficient, "bounds": bounds}
        return plain(found | {"sentence": self.sentence()})  # type: ignore[no-any-return]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw contours of the coefficient by a confounder's two strengths, and return the axes."""
        ax = axes(ax, 4.8)
        marks = [] if self.bounds is None else self.bounds.itertuples()
        points = [(f"{k}x", float(x), float(y)) for k, x, y, _ in marks]
        reach = max(2 * self.robustness_value, 0.02)
        right = min(max([reach, *(1.25 * x for _, x, _ in points)]), 1)
        top = min(max([reach, *(1.25 * y for _, _, y in points)]), 1)
        x, y = np.meshgrid(np.linspace(0, min(right, 0.99), 150), np.linspace(0, top, 150))
        moved = self.regression.moved(x, y)
        levels = np.quantile(moved, np.linspace(0.1, 0.9, 7))
        levels = np.unique(levels[np.abs(levels) > np.ptp(levels) / 20])
        others = ax.contour(x, y, moved, levels, colors=MUTED, linewidths=0.7, linestyles="solid")
        zero = ax.contour(x, y, moved, [0], colors=TREATED, linewidths=1.8)
        for lines in (others, zero):
            ax.clabel(lines, fmt=lambda value: number(value, 2), fontsize=8)
        ax.plot(*[self.robustness_value] * 2, "o", color=TREATED, label="robustness value")
        if points:
            name = f"as strong as {label(listing(self.benchmark), 30)}"
            ax.plot(*zip(*(p[1:] for p in points), strict=True), "D", color=CONTROL, label=name)
        for text, *place in points:
            ax.annotate(text, (place[0], place[1]), (6, 2), textcoords="offset points")
        estimand = self.effect.estimand
        ax.set_xlabel(f"Confounder's partial R² with {label(estimand.treatment)}")
        ax.set_ylabel(f"Confounder's partial R² with {label(estimand.outcome)}")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return ax


def sensitivity(effect: Effect, benchmark: str | Sequence[str] | None = None) -> Sensitivity:
    """How strong a hidden confounder would have to be to overturn an adjusted effect.

    `benchmark` is a column of the adjustment set, or several taken together: `bounds` then says
    what a confounder one, two or three times as strong could do.

    >>> data = pd.DataFrame({"t": [0, 1] * 50, "y": [0, 1, 1, 1, 0, 0, 0, 1, 1, 1] * 10})
    >>> effect = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data, scale="ratio")
    >>> round(effect.value, 2), round(cg.sensitivity(effect).e_value, 2)
    (2.0, 3.41)
    """
    require_effect(effect)
    estimand = effect.estimand
    if estimand.strategy != "backdoor" or not isinstance(effect, AdjustedEffect | DoseEffect):
        raise MethodError(
            "Sensitivity is about confounders left out of an adjustment set between independent "
            f"rows, so it does not apply to {estimand.strategy} effects. The checks of cg.refute "
            "test their design."
        )
    names = () if benchmark is None else as_names(benchmark, "benchmark")
    for name in names:
        if name not in estimand.adjustment:
            raise MethodError(
                f"The benchmark {name!r} is not in the adjustment set "
                f"({listing(estimand.adjustment, 12) or 'it is empty'})."
                f"{suggestion(name, estimand.adjustment)} Name a column that was adjusted for."
            )
    sample = effect.sample
    regression = LeastSquares.of(sample, estimand.adjustment)
    others = [name for name in estimand.adjustment if name not in names]
    e = e_value(effect, sample)
    largest, on_gamma = gamma(effect)
    error = "robust" if sample.is_clustered or sample.is_weighted else "classical"
    notes = [
        f"This rests on one {'weighted ' * sample.is_weighted}linear least-squares regression of "
        f"{estimand.outcome} on {estimand.treatment} and the adjustment set, whatever the effect's "
        f"method, target and trimming: its coefficient is {number(regression.coefficient)}, with "
        f"a {'cluster-' * sample.is_clustered}{error} standard error of {number(regression.se)}.",
        f"The E-value is {number(e.estimate, 3)} ({number(e.interval, 3)} for the interval): a "
        "confounder would need that risk ratio with both the treatment and the outcome to explain "
        f"the effect away. It rests on {e.basis}.",
    ]
    if sample.arms and regression.coefficient * (effect.value - (effect.scale != "difference")) < 0:
        notes.insert(1, "That coefficient points against the effect, so it is a poor guide here.")
    return Sensitivity(
        effect=effect,
        regression=regression,
        robustness_value=regression.robustness(),
        robustness_value_alpha=regression.robustness(effect.level),
        e_value=e.estimate,
        e_value_interval=e.interval,
        gamma=largest,
        benchmark=names,
        _bounds=regression.bounds(LeastSquares.of(sample, others)) if names else None,
        notes=(*notes, *on_gamma),
    )


def _times(multiple: int) -> str:
    return ("once", "twice", "three times")[multiple - 1]
