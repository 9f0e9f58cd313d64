"""Score tests of candidate terms: rough ones for all candidates, and robust ones for a few."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product as combinations

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.models.factors import LEAST_ROWS, Factor, Shape, Variable
from causalgraph.models.families import Logistic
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
        cluster, correlation = pd.factorize(block.cluster)[0] if sample.is_clustered else None, 0.0
        if cluster is not None and not is_exact:
            pairs = (np.bincount(cluster, np.sqrt(variance)) ** 2).sum() - variance.sum()
            products = (np.bincount(cluster, residual) ** 2).sum() - squares
            correlation = min(max(products, 0) / max(pairs, 1e-9 * variance.sum()), 1)
        dispersion = variance.sum() / curvature.sum()
        return Residuals(residual, curvature, variance, dispersion, cluster, correlation, is_exact)

    def design_effect(self, values: Floats, score: Floats, size: Floats) -> Floats:
        """How many times the variance of each candidate's score exceeds the model's, at least 1.

        It is the HC3 variance of the candidate's coefficient, so that a few outlying rows cannot
        pass for a pattern, and Moulton's (1990) factor for clusters.
        """
        pull = values * self.curvature
        left = self.residual - (score / size)[:, None] * pull
        pull *= values
        pull /= -size[:, None]
        left *= values
        rests_on_one_row = pull.min(axis=1) < -0.9
        left /= np.maximum(pull + 1, 0.1, out=pull)
        modelled = np.square(values, out=pull) @ self.variance
        variance = np.maximum(np.vecdot(left, left), modelled)
        if self.cluster is not None and self.correlation:
            sums = np.array([np.bincount(self.cluster, row) for row in values * self.variance**0.5])
            variance += self.correlation * np.maximum(np.vecdot(sums, sums) - modelled, 0)
        return np.where(rests_on_one_row, np.inf, np.maximum(variance / size / self.dispersion, 1))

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
        self.factors: list[Factor] = []
        middles: list[Floats] = []
        bins, tables, starts, costs, lines = [], [], [0], [], []
        for at, (variable, column) in enumerate(zip(variables, values, strict=True)):
            if variable.is_category:
                codes, middle = column, np.arange(len(variable.labels), dtype=float)
            else:
                codes, count = np.searchsorted(variable.cuts, column), len(variable.cuts) + 1
                rows = np.bincount(codes, minlength=count)
                middle = np.bincount(codes, column, count) / np.maximum(rows, 1)
            bins.append(codes + sum(map(len, middles)))
            middles.append(middle * (Shape.LINE in variable.shapes))
            first, table = len(self.factors), []
            for shape, is_flipped in combinations(variable.shapes, (False, True)):
                places = middle if shape is Shape.LEVEL else variable.cuts
                places = places if shape >= Shape.LEVEL else np.zeros(1)
                if len(places) and (shape is Shape.HINGE or not is_flipped):
                    table.append(variable.apply(shape, places[:, None], is_flipped, middle[None]))
                    self.factors += [
                        Factor(at, shape, each, is_flipped) for each in places.tolist()
                    ]
                    starts.append(len(self.factors))
                    choice = 2 * np.log(len(places))
                    costs += [choice if variable.is_category else min(choice, _CUT_COST)] * len(
                        places
                    )
            tables.append(sparse.coo_array(np.vstack([np.empty((0, len(middle))), *table])))
            lines += [first] * (len(self.factors) - first)
        self.starts = np.array(starts)  # of each run of factors that differ only in where they are
        self.costs = np.array(costs) + max(2 * np.log(len(variables)), 2)
        self._lines, self._middles = np.array(lines), np.concatenate(middles)[:, None]
        self._table = sparse.block_diag(tables, "csr")  # factors by bins
        self._squares = self._table.power(2)
        rows, count = np.array(bins, int).T.ravel(), len(values[0])
        self._bins = sparse.csc_array(
            (np.ones(len(rows)), rows, np.arange(count + 1) * len(bins)),
            shape=(len(self._middles), count),
        )

    def gains(self, parents: Floats, noise: Residuals) -> Floats:
        """Factors by parents: the score test, given the parent, or given its line as well."""
        scores, sizes = parents * noise.residual, parents * parents * noise.curvature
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
        return np.maximum(score**2 / spread, beyond) / noise.dispersion  # type: ignore[no-any-return]

    def sharpen(self, step: Factor, parent: Floats, noise: Residuals) -> Factor:
        """The step at the best of all the gaps between the cuts on either side of it."""
        if step.variable not in self._sorted:
            values = self._values[step.variable][order := np.argsort(self._values[step.variable])]
            gaps = np.flatnonzero(values[1:] > values[:-1])
            gaps = gaps[(gaps >= LEAST_ROWS - 1) & (gaps < len(values) - LEAST_ROWS)]
            self._sorted[step.variable] = order, gaps, (values[gaps] + values[gaps + 1]) / 2
        order, gaps, middles = self._sorted[step.variable]
        cuts = np.concatenate([[-np.inf], self._variables[step.variable].cuts, [np.inf]])
        at = np.searchsorted(cuts, step.at)
        near = (middles > cuts[at - 1]) & (middles < cuts[at + 1])
        if np.count_nonzero(near) < 2:
            return step
        score = (parent * noise.residual)[order].cumsum()
        size = (parent * parent * noise.curvature)[order].cumsum()
        share = size[gaps[near]] / max(size[-1], 1e-300)
        gain = (score[gaps[near]] - share * score[-1]) ** 2 / (share * (1 - share) + 1e-9)
        return step._replace(at=middles[near][np.argmax(gain >= gain.max() * (1 - 1e-9))])
