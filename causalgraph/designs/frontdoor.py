"""The front door: an effect traced through the mediators that carry all of it.

The mean outcome under treatment x is the average over rows, each with its own treatment t and
covariates c, of  E[ E[y | m, t, c] | x, c ].  That is an iterated regression of two steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints, in_arm
from causalgraph.data.sample import Sample
from causalgraph.designs.compliers import dose_step, refuse_weighted_gaps
from causalgraph.diagnostics.chances import TARGETS
from causalgraph.diagnostics.positivity import Support, support_of
from causalgraph.errors import DataError, OverlapError, listing
from causalgraph.estimators.iterated import Levels, Models, Step, TracedFit, renumbered
from causalgraph.estimators.method import Method, Request, whose_rows
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto, Linear, Spline
from causalgraph.models.fitted import Family, Response
from causalgraph.models.model import Model
from causalgraph.parallel import in_parallel

_NUDGE = 1e-3  # of a dose's standard deviation, to either side, for a slope
_FEWEST_ROWS = 10  # in an arm, for a model
_MOST_CODES = 5  # a number column with no more values than this is read as levels
_MOST_CELL_VALUES, _MOST_CELLS, _FEWEST_IN_CELL = 20, 500, 5
_WARN_OUTSIDE, _REFUSE_OUTSIDE = 0.05, 0.5
_JOINT, _GIVEN = "[mediators]", "[covariates]"
_FITTED_BY = {
    Linear(): "the means of exact cells",
    Auto(): "regressions on adaptively chosen terms",
    Spline(): "spline regressions",
}


@dataclass(frozen=True)
class Frontdoor(Method):
    """The front-door formula: the default for a front-door estimand.

    It uses exact cells where the mediators and covariates have few values, `Spline` regressions for
    a dose, and `Auto` regressions otherwise. The mediators' effect may differ with the treatment.

    >>> cells = pd.DataFrame({"t": [0, 0, 1, 1], "m": [0, 1, 0, 1], "y": [0, 4, 1, 5]})
    >>> data = cells.loc[cells.index.repeat([30, 10, 10, 30])]
    >>> estimand = cg.identify(cg.Graph("t -> m -> y; t <-> y"), "t", "y")
    >>> round(cg.estimate(estimand, data).value, 6)
    2.0
    """

    strategies: ClassVar[tuple[str, ...]] = ("frontdoor",)
    checks: ClassVar[tuple[str, ...]] = ("implications",)

    def describe(self) -> str:
        return (
            "The front-door formula, from exact cells where the mediators and covariates have few "
            "values, and otherwise from regressions on adaptively chosen terms, or on splines for "
            "a dose. The standard error comes from the delta method."
        )

    def fit(self, sample: Sample, request: Request) -> TracedFit:
        refuse_weighted_gaps(request)
        estimand, options, sample = (
            request.estimand,
            request.options,
            renumbered(sample, "Frontdoor"),
        )
        block, target = sample.whole("Frontdoor"), TARGETS[options.target]
        coded, model, mediators, covariates = _regressions(sample, request)
        is_exact = model == Linear()
        _require_rows(sample, 4 if is_exact else _FEWEST_ROWS + 2 * len([*mediators, *covariates]))
        # Exact cells already tell the covariates apart, so the outcome's means need nothing else.
        columns = mediators if is_exact else [*mediators, *covariates]
        coded = replace(coded, is_binary=sample.is_binary and model == Auto())
        inner, outer = (
            Step.of(coded, each, Models(model, Auto())) for each in (columns, covariates)
        )
        if not is_exact:
            _require_own_variation(inner.sample.pilot)
        supports = []
        if model == Auto():
            supports = [_outside_range(sample, n) for n in mediators if n not in coded.levels]
        if model == Auto() and covariates:
            _, score = in_parallel(lambda step: step.propensity.fit, [inner, outer], sample.n)
            support = support_of(outer.sample, score, target)
            way_out = "Keep the rows in which either treatment was possible."
            supports.append(replace(support, way_out=way_out, alternatives=None))
        if sample.arms:
            means = _means(inner, outer, (0, 1), target.weight(block))
            weights, comparison = in_arm(block, 2) * block.w, sample.comparison()
        else:
            doses, factor, comparison = _doses(request, block.t)
            low, high = _means(inner, outer, doses, block.w)
            means, weights = [(high - low) * factor], block.w[None]
        return TracedFit.of(
            means,
            sample,
            options,
            names=sample.arms,
            weights=weights,
            comparison=comparison,
            population=target.in_words(sample) + whose_rows(sample, options),
            notes=(f"Traced through {listing(estimand.mediators)}, by {_FITTED_BY[model]}.",),
            supports=supports,
            is_textbook=is_exact and not sample.is_clustered,
        )


def _means(inner: Step, outer: Step, compared: Sequence[Levels], weight: Floats) -> list[Traced]:
    """The weighted mean outcome under each treatment. For doses only their difference holds.

    The model has a dose in its products with the mediators as a straight line. So predictions at
    two doses give those at all others, but for a part that the mediators do not touch.
    """
    block, arms = inner.sample.whole("Frontdoor"), range(len(inner.sample.arms))
    shares: dict[float, Array] = {arm: block.t == arm for arm in arms}
    if not arms:
        middle, spread = block.t.mean(), block.t.std()
        shares = {middle + s * spread: (1 + s * (block.t - middle) / spread) / 2 for s in (-1, 1)}
    (outcome,) = inner.regress([Traced(block.y)], arms, is_outcome=True)
    means = outer.regress([outcome.at(level) for level in shares], (0, 1))
    parts = list(zip(means, shares.values(), strict=True))
    return [
        reduce(add, (mean.at(x) * share for mean, share in parts)).mean(weight) for x in compared
    ]


def _doses(request: Request, doses: Floats) -> tuple[Sequence[Levels], float, str]:
    """The doses to compare, the factor from their difference to the effect, and its name."""
    request.refuse("scale", "target", why="a dose has no two groups of rows to compare")
    name, options = request.estimand.treatment, request.options
    _, comparison = dose_step(name, options)
    if options.treated is None:
        nudge = _NUDGE * float(doses.std())
        return (doses - nudge, doses + nudge), 0.5 / nudge, comparison
    low, high = float(options.control), float(options.treated)
    if min(low, high) < doses.min() or max(low, high) > doses.max():
        raise OverlapError(
            f"{name} runs from {doses.min():g} to {doses.max():g}, so the data say nothing of "
            f"{comparison}. Compare doses within that range."
        )
    return (low, high), 1.0, comparison


def _regressions(sample: Sample, request: Request) -> tuple[Sample, Model, list[str], list[str]]:
    """The sample with any columns of cells, the model, and its mediators and covariates."""
    mediators, covariates = list(request.estimand.mediators), list(request.estimand.adjustment)
    block = sample.whole("Frontdoor")
    counts = {name: _count(block.columns[name]) for name in [*mediators, *covariates]}
    if all(counts[name] == 1 for name in mediators):
        raise DataError(
            f"The mediator {listing(map(repr, mediators))} has one value in every row, so it can "
            "carry no effect. Check the column, and the graph."
        )
    if not sample.arms:  # the formula for a dose needs it to be straight in every product
        return sample, Spline(), mediators, covariates
    if coded := [m for m in mediators if m in sample.levels or _is_code(sample, m, counts[m])]:
        joint = block.cells(coded)
        _require_every_arm(sample, coded, joint)
        mediators = [_JOINT, *(name for name in mediators if name not in coded)]
        sample = _with_cells(sample, _JOINT, joint)
    if all(count <= _MOST_CELL_VALUES or name in sample.levels for name, count in counts.items()):
        cells = block.cells(list(counts))
        fewest = 1 if len(coded) == len(counts) else _FEWEST_IN_CELL
        if cells.max() < _MOST_CELLS and _by_arm(sample, cells).min() >= fewest:
            sample = _with_cells(
                _with_cells(sample, _JOINT, cells), _GIVEN, block.cells(covariates)
            )
            return sample, Linear(), [_JOINT], [_GIVEN] if covariates else []
    return sample, Auto(), mediators, covariates


def _count(values: Array) -> int:
    """A column's number of distinct values, or some number past those that cells may have."""
    early = len(pd.unique(values[:1000]))
    return early if early > _MOST_CELL_VALUES else len(pd.unique(values))


def _is_code(sample: Sample, mediator: str, count: int) -> bool:
    """Whether a number's few values are levels; not if it is a count that trails off in an arm."""
    if not 2 < count <= _MOST_CODES:
        return count <= 2
    rows = _by_arm(sample, sample.whole("Frontdoor").cells([mediator]))
    return not 0 < rows[rows.min(axis=1) == 0].sum() <= _WARN_OUTSIDE * sample.n


def _by_arm(sample: Sample, cells: Ints) -> Ints:
    """The number of rows by cell and arm."""
    arms, t = len(sample.arms), sample.whole("Frontdoor").t
    return np.bincount(cells * arms + t, minlength=(cells.max() + 1) * arms).reshape(-1, arms)


def _with_cells(sample: Sample, name: str, cells: Ints) -> Sample:
    rows = sample.with_rows(sample.whole("Frontdoor").with_column(name, cells))
    levels = {**sample.levels, name: tuple(range(cells.max() + 1))}
    return replace(rows, levels=levels, centres={**sample.centres, name: 0.0})


def _outside_range(sample: Sample, mediator: str) -> Support:
    """How many rows have a value of a number mediator that some arm never reaches."""
    block = sample.whole("Frontdoor")
    values = block.columns[mediator]
    arms = [values[block.t == arm] for arm in range(len(sample.arms))]
    low, high = max(each.min() for each in arms), min(each.max() for each in arms)
    share = np.average((values < low) | (values > high), weights=block.w)
    found = (
        f"{share:.0%} of the rows have a value of {mediator} outside the range that every level of "
        f"{sample.treatment} reaches"
    )
    way_out = (
        "The front door needs data in which the same values of the mediator occur under each "
        "treatment."
    )
    return Support(float(share), found, "", way_out, (_WARN_OUTSIDE, _REFUSE_OUTSIDE))


def _require_rows(sample: Sample, needed: int) -> None:
    if (rows := sample.counts.min()) < needed:
        arm = sample.counts.argmin()
        where = f"have {sample.treatment} = {sample.arms[arm]}" if sample.arms else "are there"
        raise DataError(
            f"Only {rows} usable rows {where}, and the front door's regressions take {needed} to "
            "measure an error. Add rows."
        )


def _require_own_variation(sample: Sample) -> None:
    """Raise if the sample's mediators and covariates together give the treatment away."""
    treatment = Response(sample.treatment, Family(), lambda block: block.t.astype(float))
    before, after = (model.fit(sample, [treatment])[0].loss for model in (Linear([]), Linear()))
    if after <= 1e-8 * before:
        raise OverlapError(
            f"The mediators and covariates decide {sample.treatment} exactly, so their effect "
            "cannot be told from its own. The front door needs mediators that vary by themselves."
        )


def _require_every_arm(sample: Sample, names: Sequence[str], cells: Ints) -> None:
    if not len(lacking := np.argwhere(_by_arm(sample, cells) == 0)):
        return
    cell, arm = lacking[0]
    rows = np.flatnonzero(cells == cell)

    def level(name: str) -> str:
        value = sample.whole("Frontdoor").columns[name][rows[0]]
        return f"{name} = {sample.levels[name][value] if name in sample.levels else f'{value:g}'}"

    raise OverlapError(
        f"None of the {len(rows):,} rows with {listing(map(level, names))} has "
        f"{sample.treatment} = {sample.arms[arm]}, and the front-door formula needs the outcome at "
        "every level of the mediators under every treatment. Merge that level with a similar one, "
        "or add rows."
    )
