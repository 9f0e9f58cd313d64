"""The smooth model: restricted cubic splines, and the products that the data ask for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from causalgraph.data.block import Block, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.models.basis import NUMBER, Basis, read_terms
from causalgraph.models.factors import Factor, Shape, Variable, variables_of
from causalgraph.models.fitted import Logistic, Response, Rows
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.models.model import Model, pilot_pseudo_rows
from causalgraph.models.search import search

# Harrell's quantiles (Regression Modeling Strategies), by the number of knots.
_KNOT_QUANTILES = {
    5: (0.05, 0.275, 0.5, 0.725, 0.95),
    4: (0.05, 0.35, 0.65, 0.95),
    3: (0.1, 0.5, 0.9),
}
ROWS_PER_FEATURE = 6  # of the scarcest class; 5 to 9 suffice (Vittinghoff and McCulloch 2007)


@dataclass(frozen=True)
class Spline(Model):
    """A smooth logit or linear model, which follows bends and interactions.

    Each number column gets a restricted cubic spline with up to five knots, fewer in a small
    sample. Squares and products of two columns are chosen as by `Auto`.

    >>> cg.DoublyRobust(outcome=cg.Spline()).outcome
    Spline()
    """

    is_flexible: ClassVar[bool] = True

    def describe(self) -> str:
        return "a regression on restricted cubic splines and the products that the data ask for"

    def draft(self, sample: Sample, responses: Sequence[Response], focus: Rows | None) -> list[Glm]:
        pilot = sample.pilot
        block = pilot.whole("Spline")
        basis = main_effects(sample, responses, focus)
        free = _free_to_bend(sample, responses, block)
        variables = [
            replace(each, shapes=each.shapes[:1]) for each in variables_of(sample, block, free)
        ]
        chosen = search(pilot, basis, responses, variables, most_factors=2)
        products = (
            tuple(sorted(_as_column(factor, variables[factor.variable]) for factor in product))
            for product in chosen.products
            if len(product) == 2
        )
        basis = basis.plus(list(dict.fromkeys(products)))
        starts, pseudo_rows = chosen.starts(basis), pilot_pseudo_rows(sample)
        return fit_glms(pilot, basis, responses, starts, pseudo_rows=pseudo_rows, corrects=True)


def _as_column(factor: Factor, variable: Variable) -> tuple[str, int]:
    """The column or level that, beside the main effects, is the same as the factor."""
    code = int(factor.at) if factor.shape is Shape.LEVEL else 1 if variable.labels else NUMBER
    return variable.name, code


def main_effects(
    sample: Sample,
    responses: Sequence[Response],
    focus: Rows | None,
    most_bends: float = np.inf,
) -> Basis:
    """Every covariate, with as many knots as the scarcest class or group of rows can afford."""
    block = sample.pilot.whole("Spline")
    basis = Basis.of(read_terms(None, sample.informative), sample).untangled(sample)
    size = min(int(rows.sum()) for rows in groups_of(responses, block))
    redundant = sum(name in sample.levels for name in sample.informative)
    most = min(size / ROWS_PER_FEATURE + redundant, basis.width + most_bends)
    free = set(_free_to_bend(sample, responses, block)) - {*sample.levels, *basis.twins}
    rows = slice(None) if focus is None else np.flatnonzero(focus(block))
    ordered = {
        n: np.sort(block.columns[n][rows]) for n in sample.informative if n in free and most_bends
    }
    for count in _KNOT_QUANTILES:
        knots = {n: k for n, values in ordered.items() if len(k := _knots(values, count)) > 2}
        if (bent := replace(basis, knots=knots)).width <= most:
            return bent
    return basis


def _knots(ordered: Floats, count: int) -> Floats:
    """Up to `count` knots among sorted values; fewer than 3 allow no bend."""
    distinct: Floats = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if len(distinct) <= count:
        return distinct

    def quantiles(values: Floats, count: int) -> Floats:
        places = np.array(_KNOT_QUANTILES[count]) * (len(values) - 1)
        return np.asarray(np.interp(places, np.arange(len(values)), values))

    if len(knots := np.unique(quantiles(ordered, count))) < count:
        # Common values, such as zero earnings, have swallowed some of the quantiles.
        knots = np.unique(np.append(knots[[0, -1]], quantiles(distinct, count)[1:-1]))
    return knots


def _free_to_bend(sample: Sample, responses: Sequence[Response], block: Block) -> list[str]:
    """The columns, less those with one value in each cluster if clusters are too few for more."""
    shared = set(sample.by_cluster) - {sample.treatment}
    if shared:
        clusters = min(len(np.unique(block.cluster[rows])) for rows in groups_of(responses, block))
        if clusters < ROWS_PER_FEATURE * (1 + 4 * len(shared)):
            return [name for name in sample.informative if name not in shared]
    return list(sample.informative)


def groups_of(responses: Sequence[Response], block: Block) -> Iterator[Mask]:
    """Each response's rows, class by class if it has classes: the smallest limits the model."""
    for response in responses:
        rows = np.ones(len(block), bool) if response.rows is None else response.rows(block)
        if isinstance(response.family, Logistic):
            codes = range(response.family.predictors + 1)
            yield from (rows & (response.values(block) == code) for code in codes)
        else:
            yield rows
