"""The default model: restricted cubic splines, and the products that the data ask for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from causalgraph.data.block import Block, Mask
from causalgraph.data.sample import Sample
from causalgraph.models.basis import Basis, Jump
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Response, Rows
from causalgraph.models.glm import Glm
from causalgraph.models.model import Model, steadying
from causalgraph.models.newton import fit_glms
from causalgraph.models.selection import better_features
from causalgraph.models.shapes import KNOT_QUANTILES, Shape
from causalgraph.models.terms import read_terms

_ROWS_PER_FEATURE = 6
_LEAST_PILE = 5  # rows that the smallest group can expect at a value
_MOST_ADDED = 40
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Spline(Model):
    """A logit or linear model that follows bends and interactions.

    Each number column gets a restricted cubic spline with up to five knots, fewer in a small
    sample, and an indicator for a value that many rows share, such as zero. Squares, products
    and steps are added while they lower the BIC.

    >>> cg.DoublyRobust(outcome=cg.Spline()).outcome
    Spline()
    """

    is_flexible: ClassVar[bool] = True

    def describe(self) -> str:
        return "a regression on restricted cubic splines and products chosen by BIC"

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        pilot = sample.pilot
        block = pilot.whole("Spline")
        size = min(int(rows.sum()) for rows in _groups(responses, block))
        free = _free_to_bend(sample, responses, block)
        redundant = sum(name in sample.levels for name in sample.informative)
        basis = _main_effects(
            sample, block, free, focus, size, size / _ROWS_PER_FEATURE + redundant
        )
        fit = partial(fit_glms, pilot, pseudo_rows=steadying(sample), corrects=True)
        fits = fit(basis, responses)
        room = min(_MOST_ADDED, int(size / 3) - (basis.width - redundant))
        for _ in range(_MOST_ROUNDS):
            if room <= 0 or not (added := better_features(pilot, fits, free, room)):
                break
            room -= len(added)
            basis, starts = basis.plus(added), [basis.widened(f.coef, len(added)) for f in fits]
            fits = fit(basis, responses, None if any(f.is_separated for f in fits) else starts)
        return fits


def _main_effects(
    sample: Sample, block: Block, free: list[str], focus: Rows | None, size: int, most: float
) -> Basis:
    """Every column, with an indicator for each pile, and the knots that `most` features allow."""
    rows = slice(None) if focus is None else np.flatnonzero(focus(block))
    least = max(_LEAST_PILE / max(size, 1), 0.005)
    # A dose gets no piles or fences: its slope and its curve must stay smooth.
    shapes = {
        name: Shape(block.columns[name][rows], np.inf if name == sample.treatment else least)
        for name in free
        if name not in sample.levels
    }
    piles = [Jump(name, value, False) for name, shape in shapes.items() for value in shape.piles]
    fences = {n: f for n, each in shapes.items() if n != sample.treatment and (f := each.fences())}
    basis = Basis.of(read_terms(None, sample.informative), sample).plus(piles)
    basis = replace(basis, fences=fences)
    for count in KNOT_QUANTILES:
        knots = {n: k for n, shape in shapes.items() if len(k := shape.knots(count)) > 2}
        if (bent := replace(basis, knots=knots)).width <= most:
            return bent
    return basis


def _free_to_bend(sample: Sample, responses: Sequence[Response], block: Block) -> list[str]:
    """The columns, less those with one value in each cluster if clusters are too few for more."""
    shared = set(sample.by_cluster) - {sample.treatment}
    if shared:
        clusters = min(len(np.unique(block.cluster[rows])) for rows in _groups(responses, block))
        if clusters < _ROWS_PER_FEATURE * (1 + 4 * len(shared)):
            return [name for name in sample.informative if name not in shared]
    return list(sample.informative)


def _groups(responses: Sequence[Response], block: Block) -> Iterator[Mask]:
    """Each response's rows, class by class if it has classes: the smallest limits the model."""
    for response in responses:
        rows = np.ones(len(block), bool) if response.rows is None else response.rows(block)
        if isinstance(response.family, Logistic):
            codes = range(response.family.predictors + 1)
            yield from (rows & (response.values(block) == code) for code in codes)
        else:
            yield rows
