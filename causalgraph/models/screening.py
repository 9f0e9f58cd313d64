"""Score tests of candidate terms: rough ones for all candidates, and robust ones for a few."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.models.factors import LEAST_ROWS, Factor, Shape, Variable
from causalgraph.models.fitted import Logistic
from causalgraph.models.glm import Glm

_CUT_COST = 6  # the best of a column's cuts gains as much by chance as the best of 20 terms


@dataclass(frozen=True, eq=False)
class Residuals:
    """A fit's weighted residuals, and the variances of tests on them."""

    residual: Floats
    curvature: Floats
    variance: Floats  # of each residual, under the model
    dispersion: float  # the mean ratio of variance to curvature
    cluster: Ints | None
    correlation: float  # between residuals in one cluster
    is_exact: bool

    @staticmethod
    def of(fit: Glm, sample: Sample, block: Block) -> Residuals:
        residual, curvature = fit.residual(block)[0], fit.curvature(block)[0]
        y, variance = fit.response.values(block), curvature * fit.weight(block)
        squares, rounding = residual @ residual, 1e-9 * np.std(y) + 1e-15 * np.abs(y).max()
        is_exact = fit.rows <= fit.rank or squares <= fit.rows * rounding**2 or not np.ptp(y)
        if not (isinstance(fit.response.family, Logistic) and ((y == 0) | (y == 1)).all()):
            variance *= squares / variance.sum() * fit.rows / max(fit.rows - fit.rank, 1)
        else:  # many coefficients inflate a logit's tests (Sur, Chen and Candes 2019)
            rows = 4 * curvature.sum() / fit.weight(block).mean()
            variance /= max(1 - fit.rank / rows, 0.5)
        cluster, correlation = pd.factorize(block.cluster)[0] if sample.is_clustered else None, 0.0
        if cluster is not None and not is_exact:
            pairs = (np.bincount(cluster, np.sqrt(variance)) ** 2).sum() - variance.sum()
            products = (np.bincount(cluster, residual) ** 2).sum() - squares
            correlation = min(max(products, 0) / max(pairs, 1e-9 * variance.sum()), 1)
        dispersion = variance.sum() / curvature.sum()
        return Residuals(residual, curvature, variance, dispersion, cluster, correlation, is_exact)

    def bar(self, values: Floats, cost: float, *, is_extrapolated: bool) -> float:
        """The gain that a candidate must pass: its cost, raised where its test is too eager.

        The test takes the HC3 variance, so that a few outlying rows cannot pass for a pattern, and
        Moulton's (1990) factor for clusters. A term that `is_extrapolated` to another arm must
        also pass Student's t on the rows that carry it.
        """
        size = float((pull := values * self.curvature) @ values)
        if (leverage := pull * values / size).max() > 0.9:
            return np.inf
        left = (self.residual - pull * (values @ self.residual) / size) * values / (1 - leverage)
        modelled = float(values**2 @ self.variance)
        variance = max(float(left @ left), modelled)
        if self.cluster is not None:
            sums = np.bincount(self.cluster, values * np.sqrt(self.variance))
            variance += self.correlation * max(float(sums @ sums) - modelled, 0)
        student = 1 + is_extrapolated * (cost + 1) / 2 * float(
            leverage @ leverage
        )  # Fisher's series
        return cost * student * max(variance / size / self.dispersion, 1)

    def between(self, codes: Ints, by_cluster: bool) -> float:
        """The chi-squared statistic of the residuals' sums within codes."""
        variance = np.maximum(*(np.bincount(codes, v) for v in (self.variance, self.residual**2)))
        if by_cluster and self.cluster is not None:
            cells, first = pd.factorize(self.cluster * (codes.max() + 1) + codes)
            sums = np.bincount(cells, np.sqrt(self.variance)) ** 2
            variance += self.correlation * np.bincount(first % (codes.max() + 1), sums)
        return float((np.bincount(codes, self.residual) ** 2 / np.maximum(variance, 1e-300)).sum())


class Screen:
    """Every factor's rough gain under every parent, from histograms over the variables' bins."""

    def __init__(self, variables: Sequence[Variable], values: Sequence[Array]) -> None:
        from scipy import sparse

        self._variables, self._values = variables, values
        self._sorted: dict[int, tuple[Array, Array, Floats]] = {}
        codes, middles = zip(*map(_binned, variables, values), strict=True)
        self.factors: list[Factor] = []
        tables, starts, costs, lines = [], [0], [], []
        for at, (variable, middle) in enumerate(zip(variables, middles, strict=True)):
            first, table = len(self.factors), [np.empty((0, len(middle)))]
            for shape, is_flipped, places in _runs(variable):
                table.append(variable.apply(shape, places[:, None], is_flipped, middle[None]))
                self.factors += [Factor(at, shape, each, is_flipped) for each in places.tolist()]
                starts.append(len(self.factors))
                cost = min(2 * np.log(len(places)), np.inf if variable.is_category else _CUT_COST)
                costs += [cost] * len(places)
            tables.append(sparse.coo_array(np.vstack(table)))
            lines += [first] * (len(self.factors) - first)
        self.starts = np.array(starts)  # of each run of factors that differ only in where they are
        self.costs = np.array(costs) + max(2 * np.log(len(variables)), 2)
        self._lines = np.array(lines)  # the place of each factor's variable's first factor
        straight = (m * (Shape.LINE in v.shapes) for v, m in zip(variables, middles, strict=True))
        self._middles = np.concatenate(list(straight))[:, None]
        self._table = sparse.block_diag(tables, "csr")  # factors by bins
        self._squares = self._table.power(2)
        offsets = np.cumsum([0, *map(len, middles)])
        bins, rows = (
            np.array(np.array(codes).T + offsets[:-1], int, order="C").ravel(),
            len(values[0]),
        )
        self._bins: Any = sparse.csc_array(  # bins by rows
            (np.ones(len(bins)), bins, np.arange(rows + 1) * len(codes)), shape=(offsets[-1], rows)
        )

    def gains(self, parents: Floats, residuals: Residuals) -> Floats:
        """Factors by parents: the score test, given the parent, or given its line as well."""
        scores, sizes = parents * residuals.residual, parents * parents * residuals.curvature
        score, size = self._bins @ scores.T, self._bins @ sizes.T
        total = np.maximum(sizes.sum(axis=1), 1e-100)
        sums, squares, line = self._table @ size, self._squares @ size, self._lines
        score = self._table @ score - sums * (scores.sum(axis=1) / total)
        # The margin keeps factors that are nearly constant or straight from dividing by nothing.
        spread = 1.001 * squares - sums * sums / total + 1e-9 * total
        crossed = self._table @ (size * self._middles)
        crossed -= (crossed != 0) * sums * sums[line] / total
        slope = crossed / spread[line]
        beyond = (score - slope * score[line]) ** 2 / np.maximum(spread - slope * crossed, 1e-100)
        return np.maximum(score**2 / spread, beyond) / residuals.dispersion  # type: ignore[no-any-return]

    def sharpen(self, step: Factor, parent: Floats, residuals: Residuals) -> Factor:
        """The step at the best of all the gaps between the cuts on either side of it."""
        variable = self._variables[step.variable]
        if variable.distinct <= len(variable.cuts) + 1:
            return step
        if step.variable not in self._sorted:
            values = self._values[step.variable][order := np.argsort(self._values[step.variable])]
            gaps = np.flatnonzero(values[1:] > values[:-1])
            gaps = gaps[(gaps >= LEAST_ROWS - 1) & (gaps < len(values) - LEAST_ROWS)]
            self._sorted[step.variable] = order, gaps, (values[gaps] + values[gaps + 1]) / 2
        order, gaps, middles = self._sorted[step.variable]
        cuts = np.concatenate([[-np.inf], variable.cuts, [np.inf]])
        at = np.searchsorted(cuts, step.at)
        near = (middles > cuts[at - 1]) & (middles < cuts[at + 1])
        if np.count_nonzero(near) < 2:
            return step
        score = (parent * residuals.residual)[order].cumsum()
        size = (parent * parent * residuals.curvature)[order].cumsum()
        share = size[gaps[near]] / max(size[-1], 1e-300)
        gain = (score[gaps[near]] - share * score[-1]) ** 2 / (share * (1 - share) + 1e-9)
        return step._replace(at=middles[near][np.argmax(gain >= gain.max() * (1 - 1e-9))])


def _binned(variable: Variable, values: Array) -> tuple[Array, Floats]:
    """Each row's bin, and each bin's mean value."""
    if variable.is_category:
        return values, np.arange(len(variable.labels), dtype=float)
    codes, count = np.searchsorted(variable.cuts, values), len(variable.cuts) + 1
    rows = np.bincount(codes, minlength=count)
    return codes, np.bincount(codes, values, count) / np.maximum(rows, 1)


def _runs(variable: Variable) -> Iterator[tuple[Shape, bool, Floats]]:
    """A variable's shapes, each with its places. The two sides of a step are screened as one."""
    for shape in variable.shapes:
        if shape is Shape.LEVEL:
            yield shape, False, np.arange(len(variable.labels), dtype=float)
        elif shape < Shape.LEVEL:
            yield shape, False, np.zeros(1)
        elif len(variable.cuts):
            yield shape, False, variable.cuts
            if shape is Shape.HINGE:
                yield shape, True, variable.cuts
