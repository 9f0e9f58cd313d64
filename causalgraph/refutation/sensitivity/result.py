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
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import conclude
from causalgraph.models.basis import as_names
from causalgraph.refutation.check import offers
from causalgraph.refutation.refute import require_effect
from causalgraph.refutation.sensitivity.bounds import (
    MULTIPLES,
    Basis,
    Bound,
    bound_of,
    holds_no_effect,
    with_collinear,
)
from causalgraph.refutation.sensitivity.mediator import mediator_bound
from causalgraph.refutation.sensitivity.ratios import e_value, gamma
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sensitivity(Printable, Result):
    """How strong a hidden confounder would have to be.

    What does not apply is None, or NaN for a robustness value.
    """

    effect: Effect
    bound: Bound | None
    e_value: float
    e_value_interval: float
    gamma: float | None
    benchmark: tuple[str, ...]
    _bounds: pd.DataFrame | None
    notes: tuple[str, ...]  # what each measure says and rests on

    @property
    def basis(self) -> Basis | None:
        """The bound behind the robustness values: "least_squares", "riesz" or "mediator"."""
        return self.bound.basis if self.bound else None

    @property
    def robustness_value(self) -> float:
        """The strength, with both the treatment and the outcome, that explains the effect away."""
        return self.bound.robustness() if self.bound else np.nan

    @property
    def robustness_value_alpha(self) -> float:
        """The strength that takes the effect's confidence interval to no effect."""
        return self.bound.robustness_alpha() if self.bound else np.nan

    @property
    def bounds(self) -> pd.DataFrame | None:
        """What a confounder could do, by multiple of the benchmark's strength; None without one."""
        return None if self._bounds is None else self._bounds.copy()

    @property
    def _cause(self) -> str:
        estimand = self.effect.estimand
        return listing(estimand.mediators if self.basis == "mediator" else [estimand.treatment])

    def sentence(self) -> str:
        """The robustness values in words, for a reviewer."""
        if self.bound is None:
            return (
                f"A hidden confounder would need a risk ratio of {number(self.e_value, 3)} with "
                "both the treatment and the outcome to explain the effect away."
            )
        outcome, interval = self.effect.outcome_label, f"its {100 * self.effect.level:g}% interval"
        cause = self.effect.request.options.label(self._cause)
        null = "one" if self.bound.ratio else "zero"
        rest = (
            f"and {self.robustness_value_alpha:.1%} to bring {interval} to {null}"
            if not holds_no_effect(self.effect)
            else f"and {interval} holds {null} already"
        )
        return (
            f"A hidden confounder would have to explain {self.robustness_value:.1%} of the "
            f"remaining variance of both {cause} and {outcome} to bring the "
            f"{'indirect effect' if self.basis == 'mediator' else 'estimate'} to {null}, {rest}."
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
                f"estimate to {number(value)}:",
                self.bounds,
            ]
        if len(self.bounds) < len(MULTIPLES):
            parts.append(
                f"None can be {_times(len(self.bounds) + 1)} as strong as {benchmark}: it would "
                f"explain more than all of {self._cause}."
            )
        return parts

    def to_dict(self) -> dict[str, Any]:
        """The measures as plain values that strict JSON can hold."""
        names = ["robustness_value", "robustness_value_alpha", "e_value", "e_value_interval"]
        found = {name: getattr(self, name) for name in [*names, "gamma", "benchmark", "notes"]}
        bounds = None if self.bounds is None else self.bounds.reset_index().to_dict("records")
        unmoved = self.bound and self.bound.moved(0, 0)
        found |= {"basis": self.basis, "coefficient": unmoved, "bounds": bounds}
        return plain(found | {"sentence": self.sentence()})  # type: ignore[no-any-return]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw contours of the estimate by a confounder's two strengths, and return the axes."""
        if self.bound is None:
            raise MethodError("This effect has only an E-value, and no contours. Print it instead.")
        ax = axes(ax, 4.8)
        marks = [] if self.bounds is None else self.bounds.itertuples()
        points = [(f"{k}x", float(x), float(y)) for k, x, y, _ in marks]
        reach = max(2 * self.robustness_value, 0.02)
        right = min(max([reach, *(1.25 * x for _, x, _ in points)]), 1)
        top = min(max([reach, *(1.25 * y for _, _, y in points)]), 1)
        x, y = np.meshgrid(np.linspace(0, min(right, 0.99), 80), np.linspace(0, top, 80))
        moved, null = self.bound.moved(x, y), float(self.bound.ratio is not None)
        levels = np.quantile(moved, np.linspace(0.1, 0.9, 7))
        levels = np.unique(levels[np.abs(levels - null) > np.ptp(levels) / 20])
        others = ax.contour(x, y, moved, levels, colors=MUTED, linewidths=0.7, linestyles="solid")
        zero = ax.contour(x, y, moved, [null], colors=TREATED, linewidths=1.8)
        for lines in (others, zero):
            ax.clabel(lines, fmt=lambda value: number(value, 2 + int(null)), fontsize=8)
        ax.plot(*[self.robustness_value] * 2, "o", color=TREATED, label="robustness value")
        if points:
            name = f"as strong as {label(listing(self.benchmark), 30)}"
            ax.plot(*zip(*(p[1:] for p in points), strict=True), "D", color=CONTROL, label=name)
        for text, *place in points:
            ax.annotate(text, (place[0], place[1]), (6, 2), textcoords="offset points")
        estimand = self.effect.estimand
        weights = "the weights for " * (self.basis == "riesz")
        ax.set_xlabel(f"Confounder's partial R² with {weights}{label(self._cause)}")
        ax.set_ylabel(f"Confounder's partial R² with {label(estimand.outcome)}")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return ax


def sensitivity(effect: Effect, benchmark: str | Sequence[str] | None = None) -> Sensitivity:
    """How strong a hidden confounder would have to be to overturn an adjusted effect.

    `benchmark` is a column of the adjustment set, or several taken together: `bounds` then says
    what a confounder one, two or three times as strong could do. With mediation, the confounder is
    one of the mediators and the outcome, and the effect is the indirect one.

    >>> data = pd.DataFrame({"t": [0, 1] * 50, "y": [0, 1, 1, 1, 0, 0, 0, 1, 1, 1] * 10})
    >>> effect = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data, scale="ratio")
    >>> round(effect.value, 2), round(cg.sensitivity(effect).e_value, 2)
    (2.0, 3.41)
    """
    require_effect(effect)
    estimand = effect.estimand
    is_mediated = estimand.strategy == "mediation"
    is_adjusted = offers(effect, "fit.given") or offers(effect, "means", "overlap")
    if not (is_mediated or is_adjusted) or estimand.strategy == "network":
        raise MethodError(
            "Sensitivity is about confounders left out of an adjustment set between independent "
            f"rows, so it does not apply to {estimand.strategy} effects. The checks of cg.refute "
            "test their design."
        )
    named = () if benchmark is None else as_names(benchmark, "benchmark")
    has_bound = offers(effect, "fit.task", "means")
    has_bound &= not offers(effect, "horizon")  # a censored outcome has no residual variance
    if named and not (has_bound or is_mediated):
        raise MethodError(
            "This effect has only an E-value, which takes no benchmark. Leave it out."
        )
    for name in named:
        if name not in estimand.adjustment:
            raise MethodError(
                f"The benchmark {name!r} is not in the adjustment set "
                f"({listing(estimand.adjustment, 12) or 'it is empty'})."
                f"{suggestion(name, estimand.adjustment)} Name a column that was adjusted for."
            )
    if is_mediated:
        return _of_mediators(effect, named)
    sample = getattr(effect.fit, "given", effect.fit.sample)
    names = with_collinear(sample, named) if named else ()
    bound, table = bound_of(effect, names) if has_bound else (None, None)
    e, (largest, on_gamma) = e_value(effect, sample), gamma(effect)
    notes = [] if bound is None else [_rests_on(bound, effect)]
    if bound and effect.imputed:
        notes.append(
            "The effect and its interval are pooled, and the remaining variances come from the "
            "first imputation."
        )
    if added := names[len(named) :]:
        notes.append(
            f"The benchmark includes {listing(added)}, since beside them {listing(named)} would "
            "repeat what is already known."
        )
    notes.append(
        f"The E-value is {number(e.estimate, 3)} ({number(e.interval, 3)} for the interval): a "
        "confounder would need that risk ratio with both the treatment and the outcome to explain "
        f"the effect away. It rests on {e.basis}."
    )
    return Sensitivity(
        effect=effect,
        bound=bound,
        e_value=e.estimate,
        e_value_interval=e.interval,
        gamma=largest,
        benchmark=names,
        _bounds=table,
        notes=(*notes, *on_gamma),
    )


def _of_mediators(effect: Any, benchmark: tuple[str, ...]) -> Sensitivity:
    """The sensitivity of the indirect effect, as a difference."""
    parts = getattr(effect.fit, "whole", effect.fit).parts(effect.estimand)
    indirect = conclude(effect.request.with_options(scale="difference"), parts["indirect effect"])
    bound, table = mediator_bound(indirect, benchmark)
    rho = np.sin(np.arctan2(abs(bound.difference), np.sqrt(bound.sigma2 * bound.nu2)))
    note = (
        f"This is about the indirect effect of {number(bound.difference)}, as a difference. The "
        "direct effect would move as far the other way, and their sum not at all. It treats the "
        "confounder's bias as that of a slope. The errors of the mediator and the outcome would "
        f"need a correlation of {rho:.2f} in size (Imai, Keele and Yamamoto 2010)."
    )
    return Sensitivity(
        effect=indirect,
        bound=bound,
        e_value=np.nan,
        e_value_interval=np.nan,
        gamma=None,
        benchmark=benchmark,
        _bounds=table,
        notes=(note,),
    )


def _rests_on(bound: Bound, effect: Effect) -> str:
    treatment, outcome = effect.estimand.treatment, effect.estimand.outcome
    if bound.basis == "least_squares":
        return (
            f"This rests on the {'weighted ' * effect.fit.sample.is_weighted}least-squares "
            f"regression of {outcome} on {treatment} and the adjustment set (Cinelli and Hazlett "
            f"2020), which gives an effect of {number(bound.difference)}."
        )
    return (
        f"This rests on the reported effect of {number(effect.value)}, and on the bound of "
        "Chernozhukov and others (2022) from flexible models. A confounder's strength with "
        f"{treatment} is its share of the mean square of the weights that would balance all "
        "confounders, the Riesz representer."
    )


def _times(multiple: int) -> str:
    return ("once", "twice", "three times")[multiple - 1]
