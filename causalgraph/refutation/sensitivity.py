"""How strong a hidden confounder would have to be to overturn an effect.

The robustness values come from a bound on omitted-variable bias. The E-value is the risk ratio that
a confounder needs with both the treatment and the outcome (VanderWeele and Ding 2017). Gamma is how
unequal two matched rows' odds of treatment may be. It bounds Wilcoxon's signed-rank test of the
pairs' differences, which for a 0/1 outcome is McNemar's test (Rosenbaum 2002).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.display import CONTROL, MUTED, TREATED
from causalgraph.display.plots import axes, label
from causalgraph.display.progress import working
from causalgraph.display.text import Printable, number
from causalgraph.errors import CausalGraphError, Message, MethodError, listing, suggestion
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import conclude
from causalgraph.estimators.imputation import pooled
from causalgraph.inference.intervals import quantile
from causalgraph.models.basis import as_names
from causalgraph.refutation.bounds import (
    MULTIPLES,
    Basis,
    Bound,
    bound_of,
    holds_no_effect,
    with_collinear,
)
from causalgraph.refutation.check import offers, require_effect
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOG_RATIO_PER_DEVIATION = 0.91
_TIMES = ("once", "twice", "three times")


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Printable, Result):
    """How strong a hidden confounder would have to be.

    What does not apply is None, or NaN for a robustness value.
    """

    effect: Effect
    bound: Bound | None
    benchmark: tuple[str, ...]
    notes: tuple[str, ...]  # what each measure says and rests on
    e_value: float = np.nan
    e_value_interval: float = np.nan
    gamma: float | None = None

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
        return self.bound.table() if self.bound else None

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
        if (bounds := self.bounds) is None:
            return parts
        as_strong = [f"{times} as strong as {listing(self.benchmark)}" for times in _TIMES]
        if count := len(bounds):
            value = number(bounds["value"].iloc[-1])
            worst = f"A confounder up to {as_strong[count - 1]} could move the estimate to {value}:"
            parts += [worst, bounds]
        if count < len(MULTIPLES):
            why = f"it would explain more than all of {self._cause}"
            parts.append(f"None can be {as_strong[count]}: {why}.")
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
        weights = "the weights for " if self.basis == "riesz" else ""
        ax.set_xlabel(f"Confounder's partial R² with {weights}{label(self._cause)}")
        ax.set_ylabel(f"Confounder's partial R² with {label(self.effect.estimand.outcome)}")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return ax


@working("Bounding")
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
    # A censored outcome has no residual variance.
    has_bound = offers(effect, "fit.task", "means") and not offers(effect, "horizon")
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
        return _of_indirect_effect(effect, named)
    sample = getattr(effect.fit, "given", effect.fit.sample)
    names = with_collinear(sample, named) if named else ()
    bound = bound_of(effect, names) if has_bound else None
    notes = [_rests_on(bound, effect)] if bound else []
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
    e_value, for_interval, on_e_value = _e_values(effect, sample)
    gamma, on_gamma = _gamma(effect)
    notes += [on_e_value, *on_gamma]
    return Sensitivity(effect, bound, names, tuple(notes), e_value, for_interval, gamma)


def _of_indirect_effect(effect: Any, benchmark: tuple[str, ...]) -> Sensitivity:
    """The sensitivity of the indirect effect, as a difference."""

    def its_fit(fit: Any) -> Any:
        return getattr(fit, "whole", fit).parts(effect.estimand)["indirect effect"]

    indirect = _on_scale(effect, "difference", its_fit)
    bound = bound_of(indirect, benchmark)
    rho = np.sin(np.arctan2(abs(bound.difference), np.sqrt(bound.sigma2 * bound.nu2)))
    note = (
        f"This is about the indirect effect of {number(bound.difference)}, as a difference. The "
        "direct effect would move as far the other way, and their sum not at all. It treats the "
        "confounder's bias as that of a slope. The errors of the mediator and the outcome would "
        f"need a correlation of {rho:.2f} in size (Imai, Keele and Yamamoto 2010)."
    )
    return Sensitivity(indirect, bound, benchmark, (note,))


def _on_scale(effect: Effect, scale: str, part: Callable[[Any], Any] = lambda fit: fit) -> Effect:
    """The effect of a fit, or of a `part` of it, on another scale; pooled over any imputations."""
    found = [
        conclude(each.request.with_options(scale=scale), part(each.fit))
        for each in effect.imputed or [effect]
    ]
    return pooled(found) if effect.imputed else found[0]


def _rests_on(bound: Bound, effect: Effect) -> str:
    treatment, outcome = effect.estimand.treatment, effect.estimand.outcome
    if bound.basis == "least_squares":
        kind = "weighted least-squares" if effect.fit.sample.is_weighted else "least-squares"
        return (
            f"This rests on the {kind} "
            f"regression of {outcome} on {treatment} and the adjustment set (Cinelli and Hazlett "
            f"2020), which gives an effect of {number(bound.difference)}."
        )
    return (
        f"This rests on the reported effect of {number(effect.value)}, and on the bound of "
        "Chernozhukov and others (2022) from flexible models. A confounder's strength with "
        f"{treatment} is its share of the mean square of the weights that would balance all "
        "confounders, the Riesz representer."
    )


def _e_values(effect: Effect, sample: Sample) -> tuple[float, float, str]:
    """The E-values of the estimate and of its interval's nearer end, and a note on them."""
    is_null = holds_no_effect(effect)
    has_risks = len(effect.fit.values) > 1 and not offers(effect, "fit.doses")
    if sample.is_binary and has_risks and effect.scale != "ratio":
        with suppress(MethodError):  # a risk of 0 has no ratio
            effect = _on_scale(effect, "ratio")
    numbers = np.array([effect.value, *effect.ci])
    if effect.scale == "ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)), "the effect's own ratio of means"
    elif effect.scale == "odds_ratio":
        logs, basis = np.log(np.maximum(numbers, 1e-300)) / 2, "the root of the odds ratio"
    else:
        logs = _LOG_RATIO_PER_DEVIATION * numbers / _deviation(sample)
        basis = "an approximate risk ratio, exp(0.91 times the effect in standard deviations)"
    nearest = 0.0 if is_null else np.clip(0, logs[1], logs[2])
    ratios = np.exp(np.minimum(np.abs([logs[0], nearest]), 300))
    estimate, interval = (ratios + np.sqrt(ratios * (ratios - 1))).tolist()
    note = (
        f"The E-value is {number(estimate, 3)} ({number(interval, 3)} for the interval): a "
        "confounder would need that risk ratio with both the treatment and the outcome to explain "
        f"the effect away. It rests on {basis}."
    )
    return estimate, interval, note


def _deviation(sample: Sample) -> float:
    total, size = sample.sum(lambda block: ((block.w * block.r) @ block.y, block.w @ block.r))
    squares = sample.sum(lambda block: (block.w * block.r) @ (block.y - total / size) ** 2)
    return float(np.sqrt(squares / size))


def _gamma(effect: Any) -> tuple[float | None, list[str]]:
    """Gamma if the effect has pairs, and what there is to say of it."""
    if "pairs" not in getattr(effect.fit, "tables", ()) or effect.request.options.duration:
        return None, []
    if effect.imputed:
        return None, ["There is no gamma: each imputation has its own pairs."]
    if effect.sample.is_clustered or effect.sample.is_weighted or effect.sample.has_gaps:
        return None, ["There is no gamma: its test needs independent pairs of equal weight."]
    try:
        differences, matches = _differences(effect)
    except CausalGraphError as error:
        return None, [Message(f"There is no gamma. {error}", "")]
    is_positive = effect.value >= (effect.scale != "difference")
    value = largest_gamma(differences if is_positive else -differences, effect.level)
    meaning = (
        "the pairs would still show an effect if one row's odds of treatment were up to that many "
        "times its match's"
        if value > 1
        else "the pairs show no clear effect even without a hidden confounder"
    )
    chosen = ", the closest matches that share no row" if len(differences) < matches else ""
    return value, [
        f"Rosenbaum's gamma is {number(value, 3)}: {meaning}. It rests on a one-sided signed-rank "
        f"test at {100 * (1 - effect.level):.3g}% of the uncorrected differences in "
        f"{len(differences):,} pairs{chosen}."
    ]


def largest_gamma(differences: Floats, level: float) -> float:
    """The gamma at which the evidence of positive differences stops being significant.

    >>> round(largest_gamma(np.array([1.0] * 80 + [-1.0] * 20), 0.95), 2)
    2.66
    """
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0
    sizes = np.abs(differences)
    ranks = pd.Series((sizes / sizes.max()).round(12)).rank().to_numpy()
    share = ranks[differences > 0].sum() / ranks.sum()
    # The least chance of a positive sign that leaves this share within reach: a Wilson limit.
    c = quantile(abs(2 * level - 1)) ** 2 * (ranks @ ranks) / ranks.sum() ** 2
    chance = (share + c / 2 - np.sqrt(c * share * (1 - share) + c**2 / 4)) / (1 + c)
    return float(max(chance / max(1 - chance, 1e-15), 1))


def _differences(effect: Any) -> tuple[Floats, int]:
    """Treated less control in pairs that share no row, and the number of all matches."""
    sample, fit, index = effect.sample, effect.fit, effect.sample.index
    if index is None or not index.is_unique:  # then labels cannot tell which rows are meant
        index = pd.RangeIndex(sample.n_given)
        fit = effect.method.solve(replace(sample, index=index), effect.fit.task)
    pairs, block = fit.tables["pairs"](), sample.whole("Gamma")
    labels = index.to_flat_index()[block.row]
    treated, control = (
        labels.get_indexer(pd.Index(pairs[arm], tupleize_cols=False))
        for arm in ("treated", "control")
    )
    ranks = sample.ranks(effect.fit.task.seed, "Gamma")
    order = np.lexsort([ranks[control], ranks[treated], pairs["distance"].to_numpy().round(9)])
    kept = order[_disjoint(treated[order], control[order], len(block))]
    return block.y[treated[kept]] - block.y[control[kept]], len(pairs)


def _disjoint(first: Ints, second: Ints, rows: int) -> list[int]:
    used, kept = bytearray(rows), []
    for at, (a, b) in enumerate(zip(first.tolist(), second.tolist(), strict=True)):
        if not (used[a] or used[b]):
            used[a] = used[b] = True
            kept.append(at)
    return kept
