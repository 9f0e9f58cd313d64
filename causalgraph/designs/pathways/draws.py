"""The distribution of some columns given the treatment and the covariates, as weighted draws.

Columns with few combinations of values take each one, with its modelled chance. Others take the
values of the rows whose predicted means are nearest, as in predictive mean matching (Little 1988).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Array, Floats, Ints
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.iterated import Columns, Step
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto
from causalgraph.models.model import Model

_MOST_CELLS = 8
_DONORS = 10  # as Morris, White and Royston (2014) advise


@dataclass(frozen=True, eq=False)
class Draws:
    """Values of some columns for every row, each set with its chance."""

    each: Sequence[tuple[Columns, Floats | float]]

    @staticmethod
    def by_arm(step: Step, names: Sequence[str]) -> list[Draws]:
        """The draws under the control and under the treatment."""
        block = step.sample.whole("Mediation")

        def of(rows: Ints) -> dict[str, Array]:
            return {name: block.columns[name][rows] for name in names}

        if (cells := _cells(step, names)) is None:
            return [Draws([(of(r), 1 / len(rows)) for r in rows]) for rows in _donors(step, names)]
        _, examples = np.unique(cells, return_index=True)
        model, treatment = (
            step.classify(listing(names), cells, len(examples)),
            step.sample.treatment,
        )
        return [
            Draws(
                [
                    (
                        of(np.full(step.size, row)),
                        model.chance(cell, {treatment: np.full(step.size, arm)}).values,
                    )
                    for cell, row in enumerate(examples)
                ]
            )
            for arm in (0, 1)
        ]


def dependence(step: Step, first: Sequence[str], second: Sequence[str]) -> Traced:
    """The weights that make two sets of columns independent; 1 unless either has few values."""
    for own, other in ((first, second), (second, first)):
        if (cells := _cells(step, own)) is not None:
            apart, given = (
                step.classify(listing(own), cells, cells.max() + 1, also) for also in ((), other)
            )
            return step.as_known(apart.chance(cells) / given.chance(cells))
    if not isinstance(step.models.outcome, Model) or step.models.folds:
        raise MethodError(
            f"{listing([*first, *second])} take too many values for the weights that a "
            "cross-fitted outcome model needs. Use a built-in one, without folds."
        )
    return Traced(1.0)


def _cells(step: Step, names: Sequence[str]) -> Ints | None:
    """A code for each combination of the columns' values, if there are few."""
    cells = step.sample.whole("Mediation").cells(names)
    return cells if 0 < cells.max() < _MOST_CELLS else None


def _donors(step: Step, names: Sequence[str]) -> list[Ints]:
    """For each arm, and for every row, the arm's rows whose predicted values are nearest."""
    from scipy.spatial import KDTree

    sample, block = step.sample, step.sample.whole("Mediation")
    values: list[Array] = []
    for name in names:
        column, count = block.columns[name], len(sample.levels.get(name, ()))
        values += [1.0 * (column == code) for code in range(1, count)] if count else [column]
    values = [(each - each.mean()) / each.std() for each in values if np.ptp(each)] or [block.w]
    models = replace(step.models, outcome=Auto(), folds=None, fitted={})
    plain = replace(step, sample=replace(sample, is_binary=False), models=models)
    means = plain.regress([Traced(each) for each in values], (0, 1))
    ties = 1e-6 * sample.ranks(models.seed, "Mediation") / step.size  # are broken at random
    found = []
    for arm in (0, 1):
        points = np.array([*(mean.at(arm).values for mean in means), ties]).T
        pool = np.flatnonzero(block.t == arm)
        nearest = pool[KDTree(points[pool]).query(points, min(_DONORS + 1, len(pool)))[1]].T
        # A row must not draw its own values, which go with the rest of it.
        found.append(np.where(nearest[:-1] == block.row, nearest[-1], nearest[:-1]))
    return found
