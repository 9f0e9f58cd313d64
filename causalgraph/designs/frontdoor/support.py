"""Whether the data can fill the front-door formula, and with which regressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Ints
from causalgraph.data.sample import Sample
from causalgraph.designs.frontdoor.formula import Plan
from causalgraph.diagnostics.positivity import (
    Support,
    support_of,
)
from causalgraph.errors import DataError, OverlapError, listing
from causalgraph.estimators.scores import Task, fit_score
from causalgraph.models import Auto, Linear, Spline
from causalgraph.models.fitted import Family, Response

_MOST_CODES = 5  # a number column with no more values than this is read as levels
_MOST_CELL_VALUES = 20
_MOST_CELLS = 500
_FEWEST_IN_CELL = 5
_WARN_OUTSIDE = 0.05
_REFUSE_OUTSIDE = 0.5
_JOINT = "[mediators]"
_GIVEN = "[covariates]"


def choose_plan(sample: Sample, mediators: Sequence[str], covariates: Sequence[str]) -> Plan:
    """Exact cells where the data fill them, and splines where they do not."""
    block = sample.whole("Frontdoor")
    counts = {name: _count(block.columns[name]) for name in [*mediators, *covariates]}
    if all(counts[name] == 1 for name in mediators):
        raise DataError(
            f"The mediator {listing(map(repr, mediators))} has one value in every row, so it can "
            "carry no effect. Check the column, and the graph."
        )
    if not sample.arms:  # the formula for a dose needs it to be straight in every product
        return Plan(sample, Spline(), tuple(mediators), tuple(covariates))
    smooth = Plan(sample, Auto(), tuple(mediators), tuple(covariates))
    coded = [m for m in mediators if m in sample.levels or _is_code(sample, block, m, counts[m])]
    if coded:
        joint = block.cells(coded)
        _require_every_arm(sample, block, coded, joint)
        numbers = (name for name in mediators if name not in coded)
        smooth = Plan(_with(sample, _JOINT, joint), Auto(), (_JOINT, *numbers), tuple(covariates))
    if any(count > _MOST_CELL_VALUES and n not in sample.levels for n, count in counts.items()):
        return smooth
    cells = block.cells(list(counts))
    fewest = 1 if len(coded) == len(counts) else _FEWEST_IN_CELL
    if cells.max() >= _MOST_CELLS or _by_arm(sample, block, cells).min() < fewest:
        return smooth
    # The cells already tell the covariates apart, so the outcome's means need nothing else.
    sample = _with(_with(sample, _JOINT, cells), _GIVEN, block.cells(covariates))
    return Plan(sample, Linear(), (_JOINT,), (_GIVEN,) if covariates else (), is_exact=True)


def _is_code(sample: Sample, block: Block, mediator: str, count: int) -> bool:
    """Whether a number's few values are levels; not if it is a count that trails off in an arm."""
    if count > _MOST_CODES:
        return False
    rows = _by_arm(sample, block, block.cells([mediator]))
    return count <= 2 or not 0 < rows[rows.min(axis=1) == 0].sum() <= _WARN_OUTSIDE * sample.n


def supports(plan: Plan, task: Task) -> list[Support]:
    """How far the regressions have to guess: for each number mediator, and on the covariates."""
    if plan.is_exact or not plan.sample.arms:
        return []
    numbers = [name for name in plan.mediators if name not in plan.sample.levels]
    found = [_outside_range(plan.sample, name) for name in numbers]
    if plan.covariates:
        sample = replace(plan.sample, covariates=plan.covariates)
        support = support_of(sample, fit_score(sample.pilot, Auto(), task), task.target)
        way_out = "Keep the rows in which either treatment was possible."
        found.append(replace(support, way_out=way_out, alternatives=None))
    return found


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


def require_own_variation(plan: Plan) -> None:
    """Raise if the mediators and covariates together give the treatment away."""
    sample = plan.sample.pilot
    treatment = Response(sample.treatment, Family(), lambda block: block.t.astype(float))
    before, after = (
        Linear().fit(replace(sample, covariates=columns), [treatment])[0].loss
        for columns in ((), (*plan.mediators, *plan.covariates))
    )
    if after <= 1e-8 * before:
        raise OverlapError(
            f"The mediators and covariates decide {sample.treatment} exactly, so their effect "
            "cannot be told from its own. The front door needs mediators that vary by themselves."
        )


def _require_every_arm(sample: Sample, block: Block, names: Sequence[str], cells: Ints) -> None:
    lacking = np.argwhere(_by_arm(sample, block, cells) == 0)
    if not len(lacking):
        return
    cell, arm = lacking[0]
    rows = np.flatnonzero(cells == cell)

    def level(name: str) -> str:
        value = block.columns[name][rows[0]]
        return f"{name} = {sample.levels[name][value] if name in sample.levels else f'{value:g}'}"

    raise OverlapError(
        f"None of the {len(rows):,} rows with {listing(map(level, names))} has "
        f"{sample.treatment} = {sample.arms[arm]}, and the front-door formula needs the outcome at "
        "every level of the mediators under every treatment. Merge that level with a similar one, "
        "or add rows."
    )


def _count(values: Array) -> int:
    """A column's number of distinct values, or some number past those that cells may have."""
    early = len(pd.unique(values[:1000]))
    return early if early > _MOST_CELL_VALUES else len(pd.unique(values))


def _by_arm(sample: Sample, block: Block, cells: Ints) -> Ints:
    arms = len(sample.arms)
    return np.bincount(cells * arms + block.t, minlength=(cells.max() + 1) * arms).reshape(-1, arms)


def _with(sample: Sample, name: str, cells: Ints) -> Sample:
    rows = sample.with_rows(sample.whole("Frontdoor").with_column(name, cells))
    levels = {**sample.levels, name: tuple(range(cells.max() + 1))}
    return replace(rows, levels=levels, centres={**sample.centres, name: 0.0})
