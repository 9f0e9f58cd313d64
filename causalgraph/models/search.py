"""Forward selection of terms, after multivariate adaptive regression splines (Friedman 1991).

A new term is a factor of one variable times a parent: a term of the model, or a part of one. Each
round fits the model and screens every candidate from histograms of the residuals, as boosted trees
do. It then tests a shortlist exactly, adds the winners, and drops the terms that they make idle.

A term must gain more deviance than it costs, and its cost is twice the log of the number of
candidates like it (Foster and George 1994). That is about the most that the best of them gains by
chance, so what is left over is the gain to expect on new rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product as combinations

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints
from causalgraph.data.sample import Sample
from causalgraph.models.basis import MOST_FEATURES, Basis, Learned
from causalgraph.models.factors import (
    LEAST_ROWS,
    AsCategory,
    Factor,
    Product,
    Products,
    Shape,
    Variable,
)
from causalgraph.models.families import Logistic
from causalgraph.models.fitted import Response
from causalgraph.models.glm import Glm
from causalgraph.models.newton import PSEUDO_ROWS, REFIT_TOLERANCE, fit_glms

# Limits on the work, which held-out error is not sensitive to.
_MOST_ROUNDS, _MOST_TERMS, _MOST_PARENTS, _LONGEST_SHORTLIST = 14, 120, 70, 120
_LEAST_GAIN = 10  # of a round's terms, for another round to follow
_CUT_COST = 6  # the best of a column's cuts gains as much by chance as the best of 20 terms


@dataclass
class Selection:
    """What a search chose: products with their costs, and variables to treat as categories."""

    variables: Sequence[Variable]
    products: dict[Product, float] = field(default_factory=dict)
    categories: dict[int, AsCategory] = field(default_factory=dict)

    def added_to(self, basis: Basis) -> Basis:
        """The basis with the chosen terms."""
        products = Products(self.variables, tuple(self.products))
        coded = {f"category({each.variable.name})": each for each in self.categories.values()}
        return replace(
            basis,
            learned=(*basis.learned, Learned(products.names, products)),
            wide={**basis.wide, **{name: len(each.distinct) for name, each in coded.items()}},
            coders=coded,
        )


class Search:
    """The search for the terms of one number or 0/1 response, on top of a `base` that stays."""

    def __init__(
        self,
        sample: Sample,
        base: Basis,
        response: Response,
        variables: Sequence[Variable],
        most_factors: int = 4,
    ) -> None:
        block = sample.whole("A model's search")
        self.block = block if response.rows is None else block.take(response.rows(block))
        self.sample, self.response = sample.with_rows(self.block), replace(response, rows=None)
        self.base, self.variables, self.most_factors = base, variables, most_factors
        self.values = [variable.values(self.block) for variable in variables]
        self.chosen = Selection(variables)
        names = [variable.name for variable in variables]
        # A term with the treatment's arms needs the same term without them (see `_main_part`).
        self.arm = (
            names.index(sample.treatment) if sample.arms and sample.treatment in names else -1
        )
        self.is_by_cluster = sample.treatment in sample.by_cluster
        self._sorted: dict[int, tuple[Array, Array, Floats]] = {}

    def run(self) -> Selection:
        """Add and drop terms until none is worth its cost."""
        fit, products = self._fit(None, ()), self.chosen.products
        room = min(_MOST_TERMS, fit.rows * fit.rarest / 3 - fit.rank)
        for _ in range(_MOST_ROUNDS):
            fitted, noise = tuple(products), _Residuals.of(fit, self.sample, self.block)
            if noise.is_exact or not self.variables:
                break
            strengths = self._prune(fit, noise)
            shortlist = self._shortlist(self._parents(strengths), noise)
            gain = self._forward(fit, noise, shortlist, int(room) - len(products))
            if gain < _LEAST_GAIN and not self._add_category(fit, noise):
                break
            fit = self._fit(fit, fitted)
        return self.chosen

    def _fit(self, last: Glm | None, fitted: Sequence[Product]) -> Glm:
        basis, starts = self.chosen.added_to(self.base), None
        if last and not last.is_separated and isinstance(self.response.family, Logistic):
            at, coef = self.base.width - sum(self.base.wide.values()), last.coef[0]
            known = dict(zip(fitted, coef[at:], strict=False))
            if known.keys() <= self.chosen.products.keys():
                new = [known.get(product, 0.0) for product in self.chosen.products]
                coef = np.concatenate([coef[:at], new, coef[at + len(fitted) :]])
                starts = [np.pad(coef, (0, basis.width - len(coef)))[None]]
        options = {"pseudo_rows": PSEUDO_ROWS, "tolerance": REFIT_TOLERANCE}
        return fit_glms(self.sample, basis, [self.response], starts, **options)[0]  # type: ignore[arg-type]

    def _evaluate(self, products: Iterable[Product]) -> Floats:
        return Products(self.variables, tuple(products))(self.block)

    def _main_part(self, product: Product) -> Product:
        """A product without the arm. With it in the model, the product can only stand for a
        difference between arms, which a region that holds one arm alone cannot show."""
        return tuple(factor for factor in product if factor.variable != self.arm)

    @cached_property
    def _lines(self) -> dict[int, Product]:
        """The base's main effects as products, by their place among its features."""
        place = {variable.name: at for at, variable in enumerate(self.variables)}
        lines: dict[int, Product] = {}
        for at, (_, feature) in enumerate(self.base.layout(self.sample)):
            if len(feature) != 1 or feature[0][0] not in place or feature[0][1] < -1:
                continue
            name, code = feature[0]
            variable = self.variables[place[name]]
            cut = variable.cuts[0] if variable.shapes[0] is Shape.STEP and len(variable.cuts) else 0
            lines[at] = (
                Factor(place[name], variable.shapes[0], code if variable.is_category else cut),
            )
        return lines

    def _prune(self, fit: Glm, noise: _Residuals) -> dict[Product, float]:
        """Drop terms that have lost half their cost. Give the Wald statistic of all that stay."""
        products, start = self.chosen.products, self.base.width - sum(self.base.wide.values())
        wald = fit.coef[0] ** 2 / np.maximum(np.diag(fit.inverse), 1e-300) / noise.dispersion
        shift = len(products)
        strengths = {line: wald[at + shift * (at >= start)] for at, line in self._lines.items()}
        names, own = list(products), slice(start, start + len(products))
        coef, inverse = fit.coef[0, own], fit.inverse[own, own]
        while True:
            wald = coef**2 / np.maximum(np.diag(inverse), 1e-300) / noise.dispersion
            needed = {main for each in products if (main := self._main_part(each)) != each}
            spare = [
                round(value - products[name] / 2, 6)
                if name in products and name not in needed
                else 0
                for name, value in zip(names, wald, strict=True)
            ]
            if min(spare, default=0) >= 0:
                kept = zip(names, wald, strict=True)
                return strengths | {name: value for name, value in kept if name in products}
            del products[names[worst := int(np.argmin(spare))]]
            along = inverse[worst] / max(inverse[worst, worst], 1e-300)
            coef, inverse = coef - along * coef[worst], inverse - np.outer(along, inverse[worst])

    def _parents(self, strengths: dict[Product, float]) -> list[Product]:
        """The constant, then the strongest terms with their parts and their mirror images."""
        best: dict[Product, float] = {(): np.inf}
        for product, strength in strengths.items():
            parts = [product[:i] + product[i + 1 :] for i in range(len(product))]
            parts += [product, *((factor,) for factor in product)]
            if len(product) == 1 and product[0].shape >= Shape.STEP and self.most_factors > 2:
                parts.append((product[0]._replace(is_flipped=not product[0].is_flipped),))
            for part in parts:
                is_arm = len(part) == 1 and part[0].variable == self.arm
                if len(part) < self.most_factors:
                    best[part] = max(best.get(part, 0), np.inf if is_arm else strength)
        least = sorted(best.values())[-_MOST_PARENTS:][0] * (1 - 1e-6)
        return [part for part, strength in best.items() if strength >= least]

    @cached_property
    def _screen(self) -> _Screen:
        return _Screen(self.variables, self.values)

    def _shortlist(self, parents: list[Product], noise: _Residuals) -> dict[Product, float]:
        """The most promising candidates, with their costs."""
        screen, values = self._screen, self._evaluate(parents)
        # The arm is an expected modifier, and costs only Akaike's 2.
        extra = [2 * np.log(len(parents)) if self._main_part(p) else 2.0 * len(p) for p in parents]
        costs = screen.costs[:, None] + extra
        merit = screen.gains(values, noise) / costs
        best = np.maximum.reduceat(merit, screen.starts[:-1]).round(9)
        products = self.chosen.products
        length = min(_LONGEST_SHORTLIST, 16 + 4 * np.count_nonzero(best > 1) + 8 * len(products))
        shortlist: dict[Product, float] = {}
        for top in np.argsort(-best, axis=None, kind="stable")[:length]:
            group, at = divmod(top, len(parents))
            start, stop = screen.starts[group : group + 2]
            row = start + merit[start:stop, at].round(9).argmax()
            factor, parent = screen.factors[row], parents[at]
            if factor.shape is Shape.STEP and best[group, at] > 0.5:
                factor = self._sharpen(factor, values[at], noise)
            is_two_sided = parent and factor.shape in (Shape.LEVEL, Shape.STEP)
            for is_flipped in (False, True) if is_two_sided else (factor.is_flipped,):
                product = tuple(sorted([*parent, factor._replace(is_flipped=is_flipped)]))
                if product not in products:
                    shortlist[product] = min(costs[row, at], shortlist.get(product, np.inf))
        return dict(sorted(shortlist.items(), key=lambda item: (len(item[0]), item[0])))

    def _sharpen(self, step: Factor, parent: Floats, noise: _Residuals) -> Factor:
        """The step at the best of all the gaps between the cuts on either side of it."""
        if step.variable not in self._sorted:
            values = self.values[step.variable][order := np.argsort(self.values[step.variable])]
            gaps = np.flatnonzero(values[1:] > values[:-1])
            self._sorted[step.variable] = order, gaps, (values[gaps] + values[gaps + 1]) / 2
        order, gaps, middles = self._sorted[step.variable]
        cuts = np.concatenate([[-np.inf], self.variables[step.variable].cuts, [np.inf]])
        at = np.searchsorted(cuts, step.at)
        near = (middles > cuts[at - 1]) & (middles < cuts[at + 1])
        if np.count_nonzero(near) < 2:
            return step
        score = (parent * noise.residual)[order].cumsum()
        size = (parent * parent * noise.curvature)[order].cumsum()
        share = size[gaps[near]] / max(size[-1], 1e-300)
        gain = (score[gaps[near]] - share * score[-1]) ** 2 / (share * (1 - share) + 1e-9)
        return step._replace(at=middles[near][np.argmax(gain >= gain.max() * (1 - 1e-9))])

    def _forward(
        self, fit: Glm, noise: _Residuals, shortlist: dict[Product, float], room: int
    ) -> float:
        """Add the candidates whose robust score tests exceed their costs. Give the net gain."""
        names, costs = list(shortlist), np.array(list(shortlist.values()))
        values, design = self._evaluate(names), fit.basis.design(self.block)
        rows = np.count_nonzero(values, axis=1)
        is_apt = (rows >= LEAST_ROWS) | (rows == len(self.block))
        weighted = values * noise.curvature
        own = np.vecdot(weighted, values)
        values -= design.times(design.sums(weighted) @ fit.inverse)
        score = values @ noise.residual
        rooted = np.multiply(values, np.sqrt(noise.curvature), out=weighted)
        left, total = rooted @ rooted.T, 0.0
        excess = noise.design_effect(values, score, np.maximum(np.diag(left), 1e-100))
        for _ in range(room):
            is_new = is_apt & (np.diag(left) > 1e-7 * own)
            gain = is_new * score**2 / np.where(is_new, np.diag(left), 1) / noise.dispersion
            net = np.where(gain > costs * excess, gain - costs, 0)
            if not net.any():
                break
            best = int(np.argmax(net >= net.max() * (1 - 1e-7)))  # the first of any that tie
            for product in (names[best], self._main_part(names[best])):
                if product and not self._is_in_base(product):
                    self.chosen.products.setdefault(product, costs[best])
            total, along = total + net[best], left[best] / left[best, best]
            left, score = left - np.outer(along, left[best]), score - along * score[best]
        return total

    def _is_in_base(self, product: Product) -> bool:
        if len(product) > 1:
            return False
        unflipped = (product[0]._replace(is_flipped=False),)
        return product[0].variable in self.chosen.categories or unflipped in self._lines.values()

    def _add_category(self, fit: Glm, noise: _Residuals) -> bool:
        """Give a variable a coefficient for each value, if that beats the steps that it has.

        That is so for numbers that are only labels, such as a school's. It takes a chi-squared
        test at the level of 1% over all variables.
        """
        from scipy.special import chdtri

        products, most = self.chosen.products, min(len(self.block) / 5, MOST_FEATURES - fit.rank)
        best, winner = 0.0, -1
        for at, variable in enumerate(self.variables):
            is_free = Shape.SCORE in variable.shapes or variable.name not in self.sample.covariates
            if not is_free or at in self.chosen.categories:
                continue
            codes, distinct = pd.factorize(self.values[at])
            if 3 < len(distinct) <= most:
                steps = (p for p in products if _is_only_of(p, at) and p[-1].shape is Shape.STEP)
                saved = sum(products[step] for step in steps)
                bar = float(chdtri(len(distinct) - 1, 0.01 / len(self.variables)))
                if (gain := noise.between(codes, self.is_by_cluster) + saved - bar) > best:
                    best, winner = gain, at
        if winner < 0:
            return False
        distinct = np.unique(self.values[winner])
        self.chosen.categories[winner] = AsCategory(self.variables[winner], distinct)
        for product in [each for each in products if _is_only_of(each, winner)]:
            del products[product]
        return True


def _is_only_of(product: Product, variable: int) -> bool:
    return all(factor.variable == variable for factor in product)


@dataclass(frozen=True, eq=False)
class _Residuals:
    """A fit's weighted residuals, and the variances of tests on them."""

    residual: Floats
    curvature: Floats
    variance: Floats  # of each residual, under the model
    dispersion: float  # the mean ratio of variance to curvature
    cluster: Ints | None
    correlation: float  # between residuals in one cluster
    is_exact: bool

    @staticmethod
    def of(fit: Glm, sample: Sample, block: Block) -> _Residuals:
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
        return _Residuals(residual, curvature, variance, dispersion, cluster, correlation, is_exact)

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
        left /= np.maximum(pull + 1, 0.01, out=pull)
        modelled = np.square(values, out=pull) @ self.variance
        variance = np.maximum(np.vecdot(left, left), modelled)
        if self.cluster is not None and self.correlation:
            sums = np.array([np.bincount(self.cluster, row) for row in values * self.variance**0.5])
            variance += self.correlation * np.maximum(np.vecdot(sums, sums) - modelled, 0)
        return np.maximum(variance / size / self.dispersion, 1)

    def between(self, codes: Ints, by_cluster: bool) -> float:
        """The chi-squared statistic of the residuals' sums within codes."""
        variance = np.maximum(*(np.bincount(codes, v) for v in (self.variance, self.residual**2)))
        if by_cluster and self.cluster is not None:
            cells, first = pd.factorize(self.cluster * (codes.max() + 1) + codes)
            sums = np.bincount(cells, np.sqrt(self.variance)) ** 2
            variance += self.correlation * np.bincount(first % (codes.max() + 1), sums)
        return float((np.bincount(codes, self.residual) ** 2 / np.maximum(variance, 1e-300)).sum())


class _Screen:
    """Every factor's rough gain under every parent, from histograms over the variables' bins."""

    def __init__(self, variables: Sequence[Variable], values: Sequence[Array]) -> None:
        from scipy import sparse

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
        places, count = np.array(bins, int).T.ravel(), len(values[0])
        self._bins = sparse.csc_array(
            (np.ones(len(places)), places, np.arange(count + 1) * len(bins)),
            shape=(len(self._middles), count),
        )

    def gains(self, parents: Floats, noise: _Residuals) -> Floats:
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
