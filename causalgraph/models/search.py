"""Forward selection of terms, after multivariate adaptive regression splines (Friedman 1991).

A new term is a factor of one variable times a parent: a term of the model, or a part of one. Each
round fits the model and screens every candidate from histograms of the residuals, as boosted trees
do. It then tests a shortlist exactly, adds the winners, and drops the terms that they make idle.

A term must gain more deviance than it costs, and its cost is twice the log of the number of
candidates like it (Foster and George 1994). That is about the most that the best of them gains by
chance, so what is left over is the gain to expect on new rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.models.basis import MOST_FEATURES, NUMBER, Basis, Learned
from causalgraph.models.factors import (
    LEAST_ROWS,
    AsCategory,
    Factor,
    Product,
    Products,
    Shape,
    Variable,
)
from causalgraph.models.fitted import Logistic, Response
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, fit_glms
from causalgraph.models.screening import Residuals, Screen
from causalgraph.parallel import cached_property

# Limits on the work. With many rows the screening is sharp, and a shorter list serves.
_MOST_ROUNDS, _MOST_TERMS, _MOST_PARENTS = 14, 120, 70
_SHORTLIST, _SHORTLIST_CELLS = (24, 120), 1_000_000
_DECIDED = 0.8  # distinct covariates for each distinct row, above which repeats are copies


@dataclass
class Selection:
    """What a search chose: products with their costs, and variables to treat as categories."""

    variables: Sequence[Variable]
    products: dict[Product, float] = field(default_factory=dict)
    categories: dict[str, AsCategory] = field(default_factory=dict)
    fits: list[list[Glm]] = field(default_factory=list)  # each response's, round by round

    def added_to(self, basis: Basis) -> Basis:
        """The basis with the chosen terms."""
        products = Products(self.variables, tuple(self.products))
        coded = {f"category({name})": codes for name, codes in self.categories.items()}
        return replace(
            basis,
            learned=(*basis.learned, Learned(products.names, products)),
            wide={**basis.wide, **{name: len(each.distinct) for name, each in coded.items()}},
            coders=coded,
        )

    def starts(self, basis: Basis) -> list[Floats] | None:
        """Each response's coefficients from its last fit that the basis holds, if all have one."""
        found = []
        for fits in self.fits:
            usable = [fit for fit in fits if not fit.is_separated and basis.holds(fit.basis)]
            if not usable:
                return None
            found.append(usable[-1].basis.embedded(usable[-1].coef, basis))
        return found or None


def search(
    sample: Sample,
    base: Basis,
    responses: Sequence[Response],
    variables: Sequence[Variable],
    cycles: Sequence[Variable] = (),
    most_factors: int = 4,
) -> Selection:
    """The terms that any of the responses needs beside the `base`. The sample is in memory.

    `cycles` are categories, such as a weekday, that enter whole or not at all.
    """
    chosen, rows = Selection(variables), _without_copies(sample, responses, variables)
    for response in one_against_rest(responses):
        found = _Search(rows, base, response, variables, most_factors).run(cycles)
        chosen.products |= found.products
        chosen.categories |= found.categories
        chosen.fits += found.fits
    is_whole = rows is sample and len(chosen.fits) == len(responses)
    return chosen if is_whole else replace(chosen, fits=[])


def _without_copies(
    sample: Sample, responses: Sequence[Response], variables: Sequence[Variable]
) -> Sample:
    """The sample with each row once, if its repeats are copies, as in a bootstrap resample.

    Copies would pass for evidence, and the search would learn single rows. Repeats are taken for
    copies where the covariates all but decide the rest of the row.
    """
    if any(each.distinct > _DECIDED * sample.n for each in variables):  # too few rows repeat
        return sample
    block = sample.whole("A model's search")

    def keys(columns: Iterable[Array], key: Array) -> Array:
        for column in columns:
            key = pd.util.hash_array(key ^ (column + 0.0).view(np.uint64))
        return key

    pattern = keys((block.columns[n] for n in sample.covariates), np.zeros(len(block), np.uint64))
    rest = [block.t, block.y, block.w, *[block.cluster] * sample.is_clustered]
    rest += [row for each in responses for row in np.atleast_2d(each.values(block))]
    is_first = ~pd.Index(keys(rest, pattern)).duplicated()
    if is_first.all() or len(pd.unique(pattern)) < _DECIDED * is_first.sum():
        return sample
    return sample.with_rows(block.take(is_first))


def one_against_rest(responses: Sequence[Response]) -> Iterator[Response]:
    """The responses, with one of several classes replaced by each class against the rest."""
    for response in responses:
        if response.family.predictors == 1:
            yield response
            continue
        for code in range(response.family.predictors + 1):
            yield replace(response, family=Logistic(), values=partial(_is_class, response, code))


def _is_class(response: Response, code: int, block: Block) -> Floats:
    return (response.values(block) == code).astype(float)  # type: ignore[no-any-return]


class _Search:
    """The search for the terms of one number or 0/1 response.

    A term with the arm brings in the same term without it. It then stands for a difference between
    the arms, which a region that holds one arm alone cannot show.
    """

    def __init__(
        self,
        sample: Sample,
        base: Basis,
        response: Response,
        variables: Sequence[Variable],
        most_factors: int,
    ) -> None:
        block = sample.whole("A model's search")
        self.block = block if response.rows is None else block.take(response.rows(block))
        self.sample, self.response = sample.with_rows(self.block), replace(response, rows=None)
        self.base, self.variables, self.most_factors = base, variables, most_factors
        self.chosen = Selection(variables, fits=[[]])
        self.without_arm = Products(variables, ()).without_arm
        self.is_by_cluster = sample.treatment in sample.by_cluster

    def run(self, cycles: Sequence[Variable]) -> Selection:
        """Add and drop terms until none is worth its cost."""
        if not len(self.block):
            return self.chosen
        fit, products = self._fit(), self.chosen.products
        room = int(min(_MOST_TERMS, fit.rows * fit.rarest / 3 - fit.rank))
        least = max(
            10, fit.rows * fit.rarest / 2000
        )  # that a round must gain for another to follow
        numbers = [each for each in self.variables if Shape.SCORE in each.shapes]
        for turn in range(
            _MOST_ROUNDS if any(each.distinct != 1 for each in self.variables) else 0
        ):
            if (residuals := Residuals.of(fit, self.sample, self.block)).is_exact:
                break
            strengths = self._prune(fit, residuals)
            if not self._add_category(fit, residuals, cycles):
                shortlist = self._shortlist(self._parents(strengths), residuals)
                gain = self._forward(fit, residuals, shortlist, room - len(products))
                # Smooth terms get the first try, lest every bent column become a category.
                is_due = gain < least or turn == _MOST_ROUNDS // 2
                if not (is_due and self._add_category(fit, residuals, numbers)) and gain < least:
                    break
            fit = self._fit()
        return self.chosen

    def _fit(self) -> Glm:
        basis = self.chosen.added_to(self.base)
        (fit,) = fit_glms(
            self.sample,
            basis,
            [self.response],
            self.chosen.starts(basis),
            pseudo_rows=PSEUDO_ROWS,
            tolerance=REFIT_TOLERANCE,
        )
        self.chosen.fits[0].append(fit)
        return fit

    def _evaluate(self, products: Iterable[Product]) -> Floats:
        return Products(self.variables, tuple(products))(self.block)

    @cached_property
    def _lines(self) -> dict[int, Product]:
        """The base's main effects as products, by their place among its features."""
        place = {variable.name: at for at, variable in enumerate(self.variables)}
        lines: dict[int, Product] = {}
        for at, (_, feature) in enumerate(self.base.layout(self.sample)):
            if len(feature) != 1 or feature[0][0] not in place or feature[0][1] < NUMBER:
                continue
            name, code = feature[0]
            variable = self.variables[place[name]]
            cut = variable.cuts[0] if variable.shapes[0] is Shape.STEP and len(variable.cuts) else 0
            lines[at] = (
                Factor(place[name], variable.shapes[0], code if variable.is_category else cut),
            )
        return lines

    def _prune(self, fit: Glm, residuals: Residuals) -> dict[Product, float]:
        """Drop terms that have lost half their cost. Give the Wald statistic of all that stay."""
        products, start = self.chosen.products, self.base.width - sum(self.base.wide.values())
        wald = fit.coef[0] ** 2 / np.maximum(np.diag(fit.inverse), 1e-100) / residuals.dispersion
        shift = len(products)
        strengths = {line: wald[at + shift * (at >= start)] for at, line in self._lines.items()}
        names, own = list(products), slice(start, start + len(products))
        coef, inverse = fit.coef[0, own], fit.inverse[own, own]
        while True:
            wald = coef**2 / np.maximum(np.diag(inverse), 1e-100) / residuals.dispersion
            needed = {main for each in products if (main := self.without_arm(each)) != each}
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
            along = inverse[worst] / max(inverse[worst, worst], 1e-100)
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
                is_arm = len(part) == 1 and not self.without_arm(part)
                if len(part) < self.most_factors:
                    best[part] = max(best.get(part, 0), np.inf if is_arm else strength)
        least = sorted(best.values())[-_MOST_PARENTS:][0] * (1 - 1e-6)
        return [part for part, strength in best.items() if strength >= least]

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self.variables, [each.values(self.block) for each in self.variables])

    def _shortlist(self, parents: list[Product], residuals: Residuals) -> dict[Product, float]:
        """The most promising candidates, with their costs."""
        screen, values = self._screen, self._evaluate(parents)
        # The arm is an expected modifier, and costs only Akaike's 2.
        extra = [2 * np.log(len(parents)) if self.without_arm(p) else 2.0 * len(p) for p in parents]
        costs = screen.costs[:, None] + extra
        merit = screen.gains(values, residuals) / costs
        best = np.maximum.reduceat(merit, screen.starts[:-1]).round(9)
        products = self.chosen.products
        longest = int(np.clip(_SHORTLIST_CELLS / len(self.block), *_SHORTLIST))
        length = min(longest, 16 + 4 * np.count_nonzero(best > 1) + 8 * len(products))
        shortlist: dict[Product, float] = {}
        for top in np.argsort(-best, axis=None, kind="stable")[:length]:
            group, at = divmod(top, len(parents))
            start, stop = screen.starts[group : group + 2]
            row = start + merit[start:stop, at].round(9).argmax()
            factor, parent = screen.factors[row], parents[at]
            if factor.shape is Shape.STEP and best[group, at] > 0.5:
                factor = screen.sharpen(factor, values[at], residuals)
            is_two_sided = parent and factor.shape in (Shape.LEVEL, Shape.STEP)
            for is_flipped in (False, True) if is_two_sided else (factor.is_flipped,):
                product = tuple(sorted([*parent, factor._replace(is_flipped=is_flipped)]))
                if product not in products:
                    shortlist[product] = min(costs[row, at], shortlist.get(product, np.inf))
        return dict(sorted(shortlist.items(), key=lambda item: (len(item[0]), item[0])))

    def _forward(
        self, fit: Glm, residuals: Residuals, shortlist: dict[Product, float], room: int
    ) -> float:
        """Add the candidates whose robust score tests exceed their costs. Give the net gain."""
        names, costs = list(shortlist), np.array(list(shortlist.values()))
        values, design = self._evaluate(names), fit.basis.design(self.block)
        rows = np.count_nonzero(values, axis=1)
        is_apt = (rows >= LEAST_ROWS) | (rows == len(self.block))
        weighted = values * residuals.curvature
        own = np.vecdot(weighted, values)
        values -= design.times(design.sums(weighted) @ fit.inverse)
        score = values @ residuals.residual
        rooted = np.multiply(values, np.sqrt(residuals.curvature), out=weighted)
        left, total = rooted @ rooted.T, 0.0
        bars = np.zeros(len(names))  # worked out only for a candidate that is about to win
        while room > 0:
            is_new = is_apt & (np.diag(left) > 1e-7 * own)
            gain = is_new * score**2 / np.where(is_new, np.diag(left), 1) / residuals.dispersion
            net = np.where(gain > np.maximum(costs, bars), gain - costs, 0)
            if not net.any():
                break
            best = int(np.argmax(net >= net.max() * (1 - 1e-7)))  # the first of any that tie
            if not bars[best]:
                has_arm = self.without_arm(names[best]) != names[best]
                bars[best] = residuals.bar(values[best], costs[best], is_extrapolated=has_arm)
                continue
            room -= 1
            for product in (names[best], self.without_arm(names[best])):
                if product and not self._is_in_base(product):
                    self.chosen.products.setdefault(product, costs[best])
            total, along = total + net[best], left[best] / left[best, best]
            left, score = left - np.outer(along, left[best]), score - along * score[best]
        return total

    def _is_in_base(self, product: Product) -> bool:
        if len(product) > 1:
            return False
        unflipped = (product[0]._replace(is_flipped=False),)
        return (
            self.variables[product[0].variable].name in self.chosen.categories
            or unflipped in self._lines.values()
        )

    def _add_category(self, fit: Glm, residuals: Residuals, variables: Sequence[Variable]) -> bool:
        """Give a variable a coefficient for each value, if that beats the steps that it has.

        That is so for numbers that are only labels, such as a school's. It takes a chi-squared
        test at the level of 1% over all the variables.
        """
        from scipy.special import chdtri

        products, most = self.chosen.products, min(len(self.block) / 5, MOST_FEATURES - fit.rank)
        best, winner = 0.0, None
        for variable in variables:
            if variable.name in self.chosen.categories or variable.distinct > most:
                continue
            codes, distinct = pd.factorize(variable.values(self.block))
            if len(distinct) > 3:
                steps = (each for each in self._terms_of(variable) if each[-1].shape is Shape.STEP)
                gain = residuals.between(codes, self.is_by_cluster) + sum(
                    map(products.__getitem__, steps)
                )
                gain -= float(chdtri(len(distinct) - 1, 0.01 / len(variables)))
                if gain > best:
                    best, winner = gain, AsCategory(variable, np.sort(distinct))
        if winner:
            self.chosen.categories[winner.variable.name] = winner
            for product in self._terms_of(winner.variable):
                del products[product]
        return winner is not None

    def _terms_of(self, variable: Variable) -> list[Product]:
        """The chosen products that have no other variable."""
        return [
            product
            for product in self.chosen.products
            if all(self.variables[factor.variable] is variable for factor in product)
        ]
