"""The model of the effect: an average of Bayesian regressions, each on terms of its own.

Forward selection finds steps, hinges and products in a pseudo-outcome. Beside them stands every
column's line, shrunk as far as the data suggest, for effects too weak to be chosen. The search is
repeated on random halves, and the fits are averaged. Their disagreement enters the variance
(Buckland, Burnham and Augustin 1997), which would otherwise take the chosen terms for the truth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np

from causalgraph.data.block import Block, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.inference.covariance import sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.models.basis import Basis, Design
from causalgraph.models.factors import as_features, variables_of
from causalgraph.models.fitted import Response
from causalgraph.models.search import Candidates, search
from causalgraph.parallel import cached_property
from causalgraph.targeting.scores import units

_HALVINGS = 5
# In standard deviations of the outcome. It only keeps a term in a region without overlap finite.
_TERM_PRIOR = 2
# The lines' prior variances to choose from, in units of the variance of the mean effect.
_LINE_PRIORS = np.geomspace(1e-2, 1e5, 80)


@dataclass(frozen=True, eq=False)
class EffectModel:
    """The effect as the mean of several linear functions of a basis. It holds no rows."""

    basis: Basis
    coefs: Floats  # [fit, feature]
    covariance: Floats  # the mean of the fits' own; empty for a model that only ranks rows
    df: float = np.inf

    def values(self, block: Block) -> Floats:
        """Each row's effect."""
        coef, parts = self.coefs.mean(axis=0, keepdims=True), block.split()
        return np.hstack([[], *(self.basis.design(part).times(coef)[0] for part in parts)])

    def estimates(self, block: Block) -> Floats:
        """Each row's effect, its standard error and its degrees of freedom."""
        designs = (self.basis.design(part.afresh()) for part in block.split())
        return np.hstack([np.empty((3, 0)), *map(self._pooled, designs)])

    def averages(self, block: Block, weights: Floats) -> Floats:
        """The same for the mean effect under each row of weights."""
        return self._pooled(Design(self.basis.design(block).sums(weights).T / weights.sum(axis=1)))

    def _pooled(self, design: Design) -> Floats:
        """Rubin's (1987) rules, which allow for how few fits show the variance between them."""
        values, count = design.times(self.coefs), len(self.coefs)
        within = design.quadratic(self.covariance).clip(1e-100)
        between = (1 + 1 / count) * values.var(axis=0, ddof=1)
        share = between / (within + between)
        df = 1 / (share**2 / (count - 1) + (1 - share) ** 2 / self.df + 1e-9)
        return np.array([values.mean(axis=0), np.sqrt(within + between), df])


@dataclass(frozen=True, eq=False)
class Learner:
    """What fits models of the effect on a sample's covariates, from all of its rows or some."""

    sample: Sample

    def draft(self, rows: Sample, response: Response) -> EffectModel:
        """A model from some rows and no halves, which ranks rows and has no intervals."""
        return self._average(rows, response, [rows.pilot] * 2)[0]

    def fit(self, response: Response, seed: int) -> EffectModel:
        """The model from all rows, with its sandwich covariance."""
        rows = self.sample
        model, fits = self._average(rows, response, [*[rows.pilot] * 2, *self._halves(seed)])

        def influence(block: Block) -> Floats:
            residual = response.values(block) - model.values(block)
            features = model.basis.design(block).times(np.eye(model.basis.width))
            return features * (response.weight_in_fit(block) * residual)

        noise = sandwich(Estimates(model.coefs[0], rows, influence))
        own = [inverse @ (noise.matrix + np.diag(prior)) @ inverse for inverse, prior in fits]
        df = noise.df[0] if rows.is_clustered else np.inf
        return replace(model, covariance=np.mean(own, axis=0), df=df)

    @cached_property
    def _candidates(self) -> Candidates:
        block = self.sample.pilot.whole("")
        found = variables_of(self.sample, block, self.sample.informative)
        # A number with as many values as rows is never made a category, which nothing would shrink.
        return Candidates([replace(each, distinct=len(block)) for each in found])

    @cached_property
    def _lines(self) -> Basis:
        return Basis.of([(name,) for name in self.sample.informative], self.sample)

    def _halves(self, seed: int) -> Iterator[Sample]:
        pilot, generator = self.sample.pilot, np.random.default_rng(seed)
        block = pilot.whole("")
        for _ in range(_HALVINGS):
            side = generator.permutation(units(block).max() + 1)[units(block)] % 2
            yield from (pilot.with_rows(block.take(side == each)) for each in (0, 1))

    def _average(
        self, rows: Sample, response: Response, searched: list[Sample]
    ) -> tuple[EffectModel, list[tuple[Floats, Floats]]]:
        """A fit on the rows for the terms of each search, and what `_Ridge.solve` says of each."""
        # A search from a constant spends nothing on idle columns. One from the lines can find a
        # product of two columns that do nothing alone.
        bases = cycle([Basis.of([], rows), self._lines])
        chosen = [
            search(each, next(bases), [response], self._candidates).products for each in searched
        ]
        union = list(dict.fromkeys(product for each in chosen for product in each))
        variables = self._candidates.variables
        basis = replace(self._lines, learned=(as_features(variables, union),))
        places = 1 + len(basis.features) + np.arange(len(union))
        # A line's prior is per standard deviation of its column, and a level's per unit.
        spread = {each.name: abs(each.scale) for each in variables if not each.labels}
        scale = np.array([1 / spread.get(f[0][0], 1) if f else 1 for _, f in basis.layout(rows)])
        scale[places] = 1

        def moments(block: Block) -> tuple[Floats, Floats, float, int]:
            design, y = basis.design(block), response.values(block)
            weight = response.weight_in_fit(block)
            sums = design.sums((weight * y)[None])[0]
            return design.gram(weight), sums, weight @ y**2, int(np.count_nonzero(weight))

        gram, sums, squares, count = rows.sum(moments)
        gram, sums = gram * np.outer(scale, scale), sums * scale
        is_line = ~np.isin(np.arange(basis.width), [0, *places])
        problem = _Ridge(gram, sums, squares, count, is_line, self.sample.outcome_variance)
        fits = [problem.solve([0, *places[[union.index(p) for p in each]]]) for each in chosen]
        coefs = np.array([inverse @ sums for inverse, _ in fits]) * scale
        unscaled = [(inverse * np.outer(scale, scale), prior / scale**2) for inverse, prior in fits]
        return EffectModel(basis, coefs, np.empty((0, 0))), unscaled


@dataclass(frozen=True, eq=False)
class _Ridge:
    """The weighted sums of a regression, from which any set of its terms can be fitted."""

    gram: Floats
    sums: Floats
    squares: float
    count: int
    is_line: Mask
    outcome_variance: float

    def solve(self, terms: list[int]) -> tuple[Floats, Floats]:
        """The inverse of the penalised Gram matrix, and the prior's counterpart of the noise.

        The model holds the `terms`, the intercept first, and every line. The lines' prior variance
        is its posterior median, under a flat prior on its root (Gelman 2006).
        """
        gram, lines, total = self.gram, np.flatnonzero(self.is_line), max(self.gram[0, 0], 1e-100)
        least = 1e-12 * (self.squares + total * self.outcome_variance) + 1e-100  # of rounding
        spread = max(self.squares - self.sums[0] ** 2 / total, least) / max(self.count, 1)
        penalty = np.zeros(len(gram))
        penalty[terms] = spread / (_TERM_PRIOR**2 * self.outcome_variance + 1e-100)
        penalty[0] = 1e-12 * total

        own = np.linalg.inv(gram[np.ix_(terms, terms)] + np.diag(penalty[terms]))
        crossed, sums = gram[lines][:, terms], self.sums[terms]
        sizes, axes = np.linalg.eigh(gram[np.ix_(lines, lines)] - crossed @ own @ crossed.T)
        scores = (self.sums[lines] - crossed @ own @ sums) @ axes
        priors, spare = _LINE_PRIORS / total, max(self.count - len(terms), 1)
        growth = 1 + np.outer(priors, sizes.clip(0))
        left = self.squares - sums @ own @ sums - priors * (scores**2 / growth).sum(axis=1)
        left = left.clip(least)
        density = (np.log(priors) - np.log(growth).sum(axis=1) - spare * np.log(left)) / 2
        mass = np.exp(density - density.max()).cumsum()
        median = np.searchsorted(mass, mass[-1] / 2)
        penalty[lines] = 1 / priors[median]

        kept = np.append(terms, lines)
        used, inverse = np.ix_(kept, kept), np.zeros_like(gram)
        inverse[used] = np.linalg.inv((gram + np.diag(penalty))[used])
        return inverse, penalty * left[median] / spare
