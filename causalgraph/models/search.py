"""Forward selection of terms, after multivariate adaptive regression splines (Friedman 1991).

A new term is a factor of one variable times a parent: a term of the model, or a part of one. Each
round fits the model and screens every candidate from histograms of the residuals, as boosted trees
do. It then tests a shortlist exactly, adds the winners, and drops the terms that they make idle.

A term must gain more deviance than it costs, and its cost is twice the log of the number of
candidates like it (Foster and George 1994). That is about the most that the best of them gains by
chance, so what is left over is the gain to expect on new rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Mask, total
from causalgraph.data.sample import Sample
from causalgraph.display.progress import working
from causalgraph.models.basis import MOST_FEATURES, NUMBER, Basis
from causalgraph.models.factors import (
    LEAST_ROWS,
    AsCategory,
    Factor,
    Product,
    Shape,
    Variable,
    as_features,
    evaluate,
)
from causalgraph.models.fitted import Logistic, Response
from causalgraph.models.glm import PSEUDO_ROWS, REFIT_TOLERANCE, Glm, fit_glms
from causalgraph.parallel import cached_property, in_parallel

T = TypeVar("T")

# Limits on the work. With many rows the screening is sharp, and a shorter list serves.
_MOST_ROUNDS, _MOST_TERMS, _MOST_PARENTS = 14, 120, 70
_SHORTLIST, _SHORTLIST_CELLS = (24, 120), 1_000_000
_STRIP_ROWS = 5000  # that are screened at a time; a power of two would clash in the cache
_CUT_COST = 6  # the best of a column's cuts gains as much by chance as the best of 20 terms
_DECIDED = 0.8  # distinct covariates for each distinct row, above which repeats are copies


class Candidates:
    """What a search may choose from: products of up to `most_factors` factors of the variables.

    `cycles` are categories, such as a weekday, that enter whole or not at all.
    """

    def __init__(
        self, variables: Sequence[Variable], cycles: Sequence[Variable] = (), most_factors: int = 4
    ) -> None:
        self.variables, self.cycles, self.most_factors = variables, cycles, most_factors
        self._arm = next((at for at, each in enumerate(variables) if each.is_arm), None)

    def without_arm(self, product: Product) -> Product:
        """The product's factors of covariates."""
        return tuple([factor for factor in product if factor.variable != self._arm])

    @cached_property
    def table(self) -> _Table:
        """The factors of all variables, which every search among these candidates screens."""
        return _Table(self.variables)


@dataclass
class Selection:
    """What a search chose: products with their costs, and variables to treat as categories."""

    candidates: Candidates
    products: dict[Product, float] = field(default_factory=dict)
    categories: dict[str, AsCategory] = field(default_factory=dict)
    fits: list[list[Glm]] = field(default_factory=list)  # each response's, round by round

    def added_to(self, basis: Basis) -> Basis:
        """The basis with the chosen terms."""
        if not (self.products or self.categories):
            return basis
        coded = {f"category({name})": codes for name, codes in self.categories.items()}
        return replace(
            basis,
            learned=(*basis.learned, as_features(self.candidates.variables, tuple(self.products))),
            wide={**basis.wide, **{name: len(each.distinct) for name, each in coded.items()}},
            coders=coded,
        )

    def starts(self, basis: Basis) -> list[Floats] | None:
        """Each response's coefficients from its last fit that the basis holds, if all have one."""
        found = []
        for fits in self.fits:
            usable = (fit for fit in fits[::-1] if not fit.is_separated and basis.holds(fit.basis))
            if (last := next(usable, None)) is None:
                return None
            found.append(last.basis.embedded(last.coef, basis))
        return found or None


def search(
    sample: Sample, base: Basis, responses: Sequence[Response], candidates: Candidates
) -> Selection:
    """The terms that any of the responses needs beside the `base`. The sample is in memory."""
    chosen, rows = Selection(candidates), _without_copies(sample, responses, candidates.variables)

    def terms_for(response: Response) -> Selection:
        return _Search(rows, base, response, candidates).run()

    with working("Choosing terms"):
        for found in in_parallel(terms_for, one_against_rest(responses), rows.n):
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
    rest = [block.t, block.y, block.w, *([block.cluster] if sample.is_clustered else [])]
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
        self, sample: Sample, base: Basis, response: Response, candidates: Candidates
    ) -> None:
        self.block = sample.whole("A model's search")
        if response.rows is not None and not (takes_part := response.rows(self.block)).all():
            self.block = self.block.take(takes_part)
            sample = sample.with_rows(self.block)
        self.sample, self.base, self.response = sample, base, replace(response, rows=None)
        self.candidates, self.variables = candidates, candidates.variables
        self.without_arm = candidates.without_arm
        self.chosen = Selection(candidates, fits=[[]])

    def run(self) -> Selection:
        """Add and drop terms until none is worth its cost."""
        if not len(self.block):
            return self.chosen
        fit, products = self._fit(), self.chosen.products
        if all(each.distinct == 1 for each in self.variables):
            return self.chosen
        events = fit.rows * fit.rarest
        room = int(min(_MOST_TERMS, events / 3 - fit.rank))
        least = max(10, events / 2000)  # that a round must gain for another to follow
        numbers = [each for each in self.variables if Shape.SCORE in each.shapes]
        for turn in range(_MOST_ROUNDS):
            if (residuals := _Residuals(fit, self.sample, self._clusters)).is_exact:
                break
            strengths = self._prune(residuals)
            if not self._add_category(residuals, self.candidates.cycles):
                shortlist = self._shortlist(self._parents(strengths), residuals)
                gain = self._forward(residuals, shortlist, room - len(products))
                # Smooth terms get the first try, lest every bent column become a category.
                is_due = gain < least or turn == _MOST_ROUNDS // 2
                if not (is_due and self._add_category(residuals, numbers)) and gain < least:
                    break
            del residuals  # with its design matrix, before the next is built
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

    @cached_property
    def _clusters(self) -> Ints | None:
        return pd.factorize(self.block.cluster)[0] if self.sample.is_clustered else None

    @cached_property
    def _screen(self) -> _Screen:
        return _Screen(self.candidates, self.block)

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

    def _prune(self, residuals: _Residuals) -> dict[Product, float]:
        """Drop terms that have lost half their cost. Give the Wald statistic of all that stay."""
        fit = residuals.fit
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
        most_factors = self.candidates.most_factors
        for product, strength in strengths.items():
            if len(product) > 1:
                parts = [product[:i] + product[i + 1 :] for i in range(len(product))]
                parts += [product, *((factor,) for factor in product)]
            elif product[0].shape >= Shape.STEP and most_factors > 2:
                parts = [product, (product[0].flipped(),)]
            else:
                parts = [product]
            for part in parts:
                if len(part) < most_factors:
                    is_arm = len(part) == 1 and self.variables[part[0].variable].is_arm
                    best[part] = max(best.get(part, 0), np.inf if is_arm else strength)
        least = sorted(best.values())[-_MOST_PARENTS:][0] * (1 - 1e-6)
        return [part for part, strength in best.items() if strength >= least]

    def _shortlist(self, parents: list[Product], residuals: _Residuals) -> dict[Product, float]:
        """The most promising candidates, with their costs."""
        table, products = self.candidates.table, self.chosen.products
        # The arm is an expected modifier, and costs only Akaike's 2.
        choice = 2 * np.log(len(parents))
        costs = table.costs[:, None] + [
            choice if self.without_arm(parent) else 2.0 * len(parent) for parent in parents
        ]
        gains = table.gains(*self._screen.histograms(parents, residuals))
        merits = np.maximum.reduceat(gains, table.starts[:-1]) / residuals.dispersion / costs
        longest = int(np.clip(_SHORTLIST_CELLS / len(self.block), *_SHORTLIST))
        length = min(longest, 16 + 4 * np.count_nonzero(merits > 1) + 8 * len(products))
        shortlist: dict[Product, float] = {}
        for top in np.argsort(-merits.round(9), axis=None, kind="stable")[:length].tolist():
            run, at = divmod(top, len(parents))
            factor, parent = table.best_of(run, gains[:, at]), parents[at]
            if factor.shape is Shape.STEP and merits[run, at] > 0.5:
                factor = self._screen.sharpen(factor, parent, residuals)
            is_two_sided = parent and factor.shape in (Shape.LEVEL, Shape.STEP)
            for side in (factor, factor.flipped()) if is_two_sided else (factor,):
                if (product := tuple(sorted([*parent, side]))) not in products:
                    shortlist[product] = min(costs[run, at], shortlist.get(product, np.inf))
        return dict(sorted(shortlist.items(), key=lambda item: (len(item[0]), item[0])))

    def _forward(self, residuals: _Residuals, shortlist: dict[Product, float], room: int) -> float:
        """Add the candidates whose robust score tests exceed their costs. Give the net gain."""
        names, costs = list(shortlist), np.array(list(shortlist.values()))
        values, least, score, left = residuals.score_tests(partial(evaluate, self.variables, names))
        bars, gained = np.zeros(len(names)), 0.0  # a bar is worked out only for a likely winner
        while room > 0:
            is_new = left.diagonal() > least
            gain = is_new * score**2 / np.where(is_new, left.diagonal(), 1) / residuals.dispersion
            net = np.where(gain > np.maximum(costs, bars), gain - costs, 0)
            if not net.any():
                break
            best = _first_best(net, 1e-7)
            main = self.without_arm(names[best])
            if not bars[best]:
                own = np.concatenate([part[best] for part in values])
                bars[best] = residuals.bar(own, costs[best], is_extrapolated=main != names[best])
                continue
            room -= 1
            for product in (names[best], main):
                if product and not self._is_in_base(product):
                    self.chosen.products.setdefault(product, costs[best])
            gained, along = gained + net[best], left[best] / left[best, best]
            left, score = left - along[:, None] * left[best], score - along * score[best]
        return gained

    def _is_in_base(self, product: Product) -> bool:
        if len(product) > 1:
            return False
        unflipped = (product[0]._replace(is_flipped=False),)
        return (
            self.variables[product[0].variable].name in self.chosen.categories
            or unflipped in self._lines.values()
        )

    def _add_category(self, residuals: _Residuals, variables: Sequence[Variable]) -> bool:
        """Give a variable a coefficient for each value, if that beats the steps that it has.

        That is so for numbers that are only labels, such as a school's. It takes a chi-squared
        test at the level of 1% over all the variables.
        """
        from scipy.special import chdtri

        products, best, winner = self.chosen.products, 0.0, None
        most = min(len(self.block) / 5, MOST_FEATURES - residuals.fit.rank)
        is_by_cluster = self.sample.treatment in self.sample.by_cluster
        for variable in variables:
            if variable.name in self.chosen.categories or variable.distinct > most:
                continue
            codes, distinct = pd.factorize(variable.values(self.block))
            if len(distinct) > 3:
                steps = [each for each in self._terms_of(variable) if each[-1].shape is Shape.STEP]
                gain = residuals.between(codes, is_by_cluster) + sum(products[s] for s in steps)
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


def _first_best(values: Floats, rounding: float = 1e-9) -> int:
    """The place of the largest value, or of the first of any that tie."""
    return int((values >= values.max() * (1 - rounding)).argmax())


def _add_up(function: Callable[..., T], pieces: Iterable[tuple[Any, ...]], rows: int) -> T:
    """The sum of a function over pieces of so many rows in all, on several threads."""
    result = total(in_parallel(lambda piece: function(*piece), pieces, rows))
    assert result is not None
    return result


class _Residuals:
    """A fit's weighted residuals, and the score tests of further terms on them."""

    def __init__(self, fit: Glm, sample: Sample, cluster: Ints | None) -> None:
        def rows_of(block: Block) -> list[tuple[Block, Floats]]:
            own = fit.residual(block), fit.curvature(block), fit.response.values(block)
            return [(block, np.vstack([*own, fit.weight(block)]))]

        self.fit, self._cluster = fit, cluster
        self._pieces = sample.sum(rows_of)  # the blocks are kept for their design matrices
        residual, curvature, y, weight = np.hstack([rows for _, rows in self._pieces])
        squares, rounding = residual @ residual, 1e-9 * np.std(y) + 1e-15 * np.abs(y).max()
        self.is_exact = fit.rows <= fit.rank or squares <= fit.rows * rounding**2 or not np.ptp(y)
        variance = curvature * weight  # of each residual, under the model
        if isinstance(fit.response.family, Logistic) and ((y == 0) | (y == 1)).all():
            # Many coefficients inflate a logit's tests (Sur, Chen and Candes 2019).
            variance /= max(1 - fit.rank / (4 * curvature.sum() / weight.mean()), 0.5)
        else:
            variance *= squares / variance.sum() * fit.rows / max(fit.rows - fit.rank, 1)
        self.residual, self.curvature, self._variance = residual, curvature, variance
        self.dispersion = variance.sum() / curvature.sum()
        self._correlation = 0.0  # between residuals in one cluster
        if cluster is not None and not self.is_exact:
            pairs = (np.bincount(cluster, np.sqrt(variance)) ** 2).sum() - variance.sum()
            products = (np.bincount(cluster, residual) ** 2).sum() - squares
            self._correlation = min(max(products, 0) / max(pairs, 1e-9 * variance.sum()), 1)

    def score_tests(
        self, terms: Callable[[Block], Floats]
    ) -> tuple[list[Floats], Floats, Floats, Floats]:
        """The score tests of some terms, once the model's features are projected out of them.

        It gives what is left of the terms, block by block; the least information that each needs
        to count as new; their scores; and their information matrix.
        """
        fit, count = self.fit, len(self.residual)

        def crossed(block: Block, rows: Floats) -> tuple[list[Floats], Ints, Floats, Floats]:
            weighted = (values := terms(block)) * rows[1]
            carriers = np.array([np.count_nonzero(each) for each in values != 0])
            sums = fit.basis.design(block).sums(weighted)
            return [values], carriers, np.vecdot(weighted, values), sums

        values, carriers, own, sums = _add_up(crossed, self._pieces, count)
        slopes = sums @ fit.inverse

        def projected(piece: tuple[Block, Floats], values: Floats) -> tuple[Floats, Floats]:
            block, (residual, curvature, *_) = piece
            values -= (spare := fit.basis.design(block).times(slopes))
            rooted = np.multiply(values, np.sqrt(curvature), out=spare)
            return np.dot(values, residual), np.dot(rooted, rooted.T)

        score, information = _add_up(projected, zip(self._pieces, values, strict=True), count)
        is_apt = (carriers >= LEAST_ROWS) | (carriers == count)
        return values, np.where(is_apt, 1e-7 * own, np.inf), score, information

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
        modelled = float(values**2 @ self._variance)
        variance = max(float(left @ left), modelled)
        if self._cluster is not None:
            sums = np.bincount(self._cluster, values * np.sqrt(self._variance))
            variance += self._correlation * max(float(sums @ sums) - modelled, 0)
        # Student's t, by Fisher's series.
        student = 1 + (cost + 1) / 2 * float(leverage @ leverage) if is_extrapolated else 1
        return cost * student * max(variance / size / self.dispersion, 1)

    def between(self, codes: Ints, by_cluster: bool) -> float:
        """The chi-squared statistic of the residuals' sums within codes."""
        variance = np.maximum(*(np.bincount(codes, v) for v in (self._variance, self.residual**2)))
        if by_cluster and self._cluster is not None:
            cells, first = pd.factorize(self._cluster * (codes.max() + 1) + codes)
            sums = np.bincount(cells, np.sqrt(self._variance)) ** 2
            variance += self._correlation * np.bincount(first % (codes.max() + 1), sums)
        return float((np.bincount(codes, self.residual) ** 2 / np.maximum(variance, 1e-300)).sum())


class _Table:
    """Every factor's value in each bin of its variable, which turns histograms into score tests."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        from scipy import sparse

        self.offsets = np.cumsum([0, *(len(each.middles) for each in variables)])  # of the bins
        self._runs: list[tuple[int, Shape, Floats, bool]] = []
        self.starts = [0]  # the first factor of each run
        costs, lines, entries = [], [], []
        for at, variable in enumerate(variables):
            first, values = self.starts[-1], [np.empty((0, len(variable.middles)), bool)]
            for shape, places, is_flipped in variable.runs():
                values.append(variable.apply(shape, places[:, None], is_flipped, variable.middles))
                self._runs.append((at, shape, places, is_flipped))
                self.starts.append(self.starts[-1] + len(places))
                cost = 2 * np.log(len(places))
                costs.append(cost if variable.is_category else min(cost, _CUT_COST))
            rows, bins = (table := np.vstack(values)).nonzero()
            entries.append((table[rows, bins], first + rows, self.offsets[at] + bins))
            lines.append(np.full(len(table), first))
        self.costs = np.array(costs) + max(2 * np.log(len(variables)), 2)
        self._lines = np.concatenate(lines)  # the first factor of each factor's variable
        straight = np.concatenate([v.middles * (Shape.LINE in v.shapes) for v in variables])
        cells, rows, bins = map(np.concatenate, zip(*entries, strict=True))
        ends = np.searchsorted(rows, np.arange(self.starts[-1] + 1))
        self._values, self._squares, self._by_line = (
            sparse.csr_array((each, bins, ends), (len(ends) - 1, len(straight)), float)
            for each in (cells, cells * cells, cells * straight[bins])
        )

    def gains(self, scores: Floats, sizes: Floats) -> Floats:
        """Factors by parents: the score test, given the parent, or given its line as well."""
        one_variable, line = slice(self.offsets[1]), self._lines
        size = np.maximum(sizes[one_variable].sum(axis=0), 1e-100)
        sums = self._values @ sizes
        means = sums / size
        score = self._values @ scores - means * scores[one_variable].sum(axis=0)
        # The margin keeps factors that are nearly constant or straight from dividing by nothing.
        spread = 1.001 * (self._squares @ sizes) - sums * means + 1e-9 * size
        crossed = self._by_line @ sizes
        crossed -= (crossed != 0) * sums * means[line]
        slope = crossed / spread[line]
        beyond = (score - slope * score[line]) ** 2 / np.maximum(spread - slope * crossed, 1e-100)
        return np.maximum(score**2 / spread, beyond)  # type: ignore[no-any-return]

    def best_of(self, run: int, gains: Floats) -> Factor:
        """The factor of a run that has the largest of these gains."""
        variable, shape, places, is_flipped = self._runs[run]
        start = self.starts[run]
        best = _first_best(gains[start : start + len(places)]) if len(places) > 1 else 0
        return Factor(variable, shape, float(places[best]), is_flipped)


class _Screen:
    """Some rows, sorted into the bins of every variable."""

    def __init__(self, candidates: Candidates, block: Block) -> None:
        from scipy import sparse

        self._variables, self._block = candidates.variables, block
        self._windows: dict[Factor, tuple[Mask, Ints, Ints, Floats]] = {}
        offsets, width = candidates.table.offsets.astype(np.int32), len(self._variables)
        ones = np.ones(min(len(block), _STRIP_ROWS) * width)

        def strip(rows: slice) -> tuple[slice, Any]:
            part = block.take(rows)
            codes = np.array([each.bins(part) for each in self._variables])
            bins = np.add(codes.T, offsets[:-1], dtype=np.int32, order="C").ravel()
            ends = np.arange(0, len(bins) + 1, width, dtype=np.int32)
            return rows, sparse.csc_array((ones[: len(bins)], bins, ends), (offsets[-1], len(part)))

        edges = pairwise(range(0, len(block) + _STRIP_ROWS, _STRIP_ROWS))
        self._strips = list(in_parallel(strip, (slice(*each) for each in edges), len(block)))

    def histograms(self, parents: list[Product], residuals: _Residuals) -> tuple[Floats, Floats]:
        """Bins by parents: the sums of each parent's scores, and of its information."""

        def sums(rows: slice, bins: Any) -> tuple[Floats, Floats]:
            values = evaluate(self._variables, parents, self._block.take(rows))
            scores = bins @ (values * residuals.residual[rows]).T
            values *= values
            values *= residuals.curvature[rows]
            return scores, bins @ values.T

        return _add_up(sums, self._strips, len(self._block))

    def sharpen(self, step: Factor, parent: Product, residuals: _Residuals) -> Factor:
        """The step at the best of all the gaps between the cuts on either side of it."""
        variable = self._variables[step.variable]
        if variable.distinct <= len(variable.cuts) + 1:
            return step
        if step not in self._windows:
            self._windows[step] = self._window(variable, step.at)
        is_below, rows, gaps, middles = self._windows[step]
        if len(gaps) < 2:
            return step
        (values,) = evaluate(self._variables, [parent], self._block)
        scores, sizes = values * residuals.residual, values * values * residuals.curvature
        score, size = (each @ is_below + each[rows].cumsum()[gaps] for each in (scores, sizes))
        share = size / max(sizes.sum(), 1e-300)
        gain = (score - share * scores.sum()) ** 2 / (share * (1 - share) + 1e-9)
        return Factor(step.variable, Shape.STEP, float(middles[_first_best(gain)]))

    def _window(self, variable: Variable, cut: float) -> tuple[Mask, Ints, Ints, Floats]:
        """The rows below the two bins at a cut; those in them, sorted; their gaps, and middles."""
        cuts = np.concatenate([[-np.inf], variable.cuts, [np.inf]])
        values, at = variable.values(self._block), cuts.searchsorted(cut)
        is_below = values <= cuts[at - 1]
        rows = np.flatnonzero(~is_below & (values <= cuts[at + 1]))
        inside = values[rows := rows[values[rows].argsort()]]
        gaps = np.flatnonzero(inside[1:] > inside[:-1])
        count = np.count_nonzero(is_below) + gaps + 1
        gaps = gaps[(count >= LEAST_ROWS) & (count <= len(values) - LEAST_ROWS)]
        return is_below, rows, gaps, (inside[gaps] + inside[gaps + 1]) / 2
