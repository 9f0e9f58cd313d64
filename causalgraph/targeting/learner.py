"""From an effect's nuisance models to pseudo-outcomes, and from those to a model of the effect.

A pseudo-outcome is a noisy number whose conditional mean is the row's effect. AIPW scores (Robins,
Rotnitzky and Zhao 1994) give averages over any set of rows. Effects are learned from the
R-learner's residuals (Nie and Wager 2021), which are steadier where overlap is thin. Those would
tilt an average over a confounder towards its overlap, so if `on` leaves one out, effects are
learned from the AIPW scores, as in the DR-learner (Kennedy 2023).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import chances
from causalgraph.errors import DataError
from causalgraph.estimators.aipw import DoublyRobust, largest_weight, outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import fit_score, inverse_weights
from causalgraph.inference.covariance import sandwich, standard_error
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, wald
from causalgraph.models import Auto
from causalgraph.models.basis import Basis, Design
from causalgraph.models.factors import Product, as_features, variables_of
from causalgraph.models.fitted import Family, Fitted, Response
from causalgraph.models.search import Candidates, search
from causalgraph.parallel import in_parallel

FOLDS = 4
LEAST_UNITS = 20  # rows in an arm, or clusters: five for each fold
_HALVINGS = 5
# In standard deviations of the outcome. It only keeps a term in a region without overlap finite.
_TERM_PRIOR = 2
# The lines' prior variances to choose from, in units of the variance of the mean effect.
_LINE_PRIORS = np.geomspace(1e-2, 1e5, 80)

_UNIT, _MEMBER = "(the unit)", "(the share in the target)"


@dataclass(frozen=True)
class Contrast:
    """One arm against the control, which reads its pseudo-outcomes from a scored block."""

    arm: int

    def column(self, part: str) -> str:
        """The name under which a block holds the "score", "response" or "precision"."""
        return f"(the {part} of arm {self.arm})"

    def score(self, block: Block) -> Floats:
        """The weighted AIPW scores. Their sum over that of `members` is the rows' mean effect."""
        return block.w * block.columns[self.column("score")]

    @property
    def response(self) -> Response:
        """What a model of the effect is fitted to."""
        values, precision = self.column("response"), self.column("precision")
        return Response(
            "the effect",
            Family(),
            lambda block: block.columns[values],
            lambda block: block.columns[precision] > 0,
            lambda block: block.w * block.columns[precision],
        )


def members(block: Block) -> Floats:
    """Each row's weight in the effect's target population."""
    return block.w * block.columns[_MEMBER]


def units(block: Block) -> Ints:
    """The number of each row's cluster, or of the row itself, in a random order."""
    return block.columns[_UNIT]


def folds(block: Block) -> Ints:
    """Each row's fold, which it shares with its cluster."""
    return units(block) % FOLDS


def scored_rows(fit: ArmFit, on: Sequence[str], seed: int) -> tuple[Sample, list[Contrast], Fitted]:
    """The fit's rows with their pseudo-outcomes, the contrasts with enough rows, and the score.

    The rows are shuffled by their values, so that nothing later depends on the order of the data.
    """
    sample, target = fit.eligible or fit.sample, fit.task.target
    order = np.argsort(sample.ranks(seed, "cg.heterogeneity"))
    block = sample.whole("cg.heterogeneity").take(order)
    unit, recorded = pd.factorize(block.cluster)[0], np.bincount(block.t, block.r > 0, 2)
    if min(*recorded[:2], unit.max() + 1) < LEAST_UNITS:
        needed, found = "", ""
        if sample.is_clustered:
            needed, found = f" and {LEAST_UNITS} clusters", f", in {unit.max() + 1:,} clusters"
        raise DataError(
            f"Judging who benefits on held-out rows takes {LEAST_UNITS} rows in each arm{needed}, "
            f"and there are {recorded[1]:,.0f} and {recorded[0]:,.0f}{found}. Compare a few "
            "subgroups with cg.estimate(by=...) instead."
        )
    contrasts = [Contrast(a) for a in range(1, len(recorded)) if recorded[a] >= LEAST_UNITS]
    score = fit.score or fit_score(sample, Auto(), fit.task)
    method = fit.method if isinstance(fit.method, DoublyRobust) else DoublyRobust()
    arms = contrasts[-1].arm + 1
    outcomes = outcome_models(fit, sample, arms, method.outcome, folds=method.folds, score=score)
    most, has_all = largest_weight(sample, fit.task), set(sample.informative) <= set(on)

    def pseudo_outcomes(block: Block) -> Block:
        chance, means = chances(score, block), np.vstack([m.predict(block) for m in outcomes])
        weight = block.r * np.minimum(inverse_weights(score, target, block), most)
        member, tilt = target.weight(block, score) / block.w, target.tilt(chance)
        columns = {**block.columns, _MEMBER: member}
        for each in contrasts:
            is_treated, is_control = block.t == each.arm, block.t == 0
            modelled = means[each.arm] - means[0]
            residual = block.y - np.where(is_treated, means[each.arm], means[0])
            correction = (1.0 * is_treated - is_control) * weight * residual
            if has_all:
                share = chance[each.arm] / (chance[each.arm] + chance[0])
                surprise = is_treated - share.clip(1e-4, 1 - 1e-4)
                response = modelled + residual / surprise
                precision = surprise**2 * block.r * (is_treated | is_control)
            else:
                response, precision = modelled + correction / tilt, tilt
            columns[each.column("score")] = member * modelled + correction
            columns[each.column("response")] = response
            columns[each.column("precision")] = precision
        return replace(block, columns=columns, memo={})

    scored = Block.join(list(in_parallel(pseudo_outcomes, block.split(), len(block))))
    rows = replace(sample, covariates=tuple(on)).with_rows(scored.with_column(_UNIT, unit))
    return rows, contrasts, score


def interval(rows: Sample, value: float, influence: Floats, level: float) -> Interval:
    """The interval of an estimate to which each of the rows, in their order, adds its influence."""
    rows = rows.with_rows(rows.whole("").with_column("(influence)", influence))
    se, df = standard_error(rows, lambda block: block.columns["(influence)"])
    return wald(value, se, level, df)


def mean(rows: Sample, totals: Floats, weights: Floats, level: float) -> Interval:
    """The sum of the rows' `totals` over the sum of their `weights`."""
    if not (size := weights.sum()):
        return Interval(np.nan, np.nan, (np.nan, np.nan), np.nan)
    value = totals.sum() / size
    return interval(rows, value, (totals - value * weights) / size, level)


def by_piece(values: Callable[[Block], Array], block: Block) -> Array:
    """The values of a block of any length, worked out in cache-sized pieces."""
    pieces = block.split() if len(block) else [block]
    return np.concatenate(list(in_parallel(values, pieces, len(block))), axis=-1)


@dataclass(frozen=True, eq=False)
class EffectModel:
    """The effect as the mean of several linear functions of a basis. It holds no rows."""

    basis: Basis
    coefs: Floats  # [fit, feature]
    covariance: Floats  # the mean of the fits' own; empty for a model that only ranks rows
    df: float = np.inf

    def values(self, block: Block) -> Floats:
        """Each row's effect."""
        coef = self.coefs.mean(axis=0, keepdims=True)
        return by_piece(lambda part: self.basis.design(part).times(coef)[0], block)

    def estimates(self, block: Block) -> Floats:
        """Each row's effect, its standard error and its degrees of freedom."""
        return by_piece(lambda part: self.pooled(self.basis.design(part)), block)

    def pooled(self, design: Design) -> Floats:
        """The same at any points, by Rubin's (1987) rules, which allow for the few fits."""
        values, count = design.times(self.coefs), len(self.coefs)
        within = design.quadratic(self.covariance).clip(1e-100)
        between = (1 + 1 / count) * values.var(axis=0, ddof=1)
        share = between / (within + between)
        df = 1 / (share**2 / (count - 1) + (1 - share) ** 2 / self.df + 1e-9)
        return np.array([values.mean(axis=0), np.sqrt(within + between), df])


class Learner:
    """Fits the effect as an average of Bayesian regressions, each on terms of its own.

    Forward selection finds steps, hinges and products. Beside them stands every column's line,
    shrunk as far as the data suggest, for effects too weak to be chosen. The search is repeated on
    random halves. The fits' disagreement enters the variance (Buckland, Burnham and Augustin 1997),
    which would otherwise take the chosen terms for the truth.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample, block = sample, sample.pilot.whole("")
        variables = variables_of(sample, block, sample.informative)
        # A number with as many values as rows is never made a category, which nothing would shrink.
        self._candidates = Candidates([replace(each, distinct=len(block)) for each in variables])
        # A search from a constant spends nothing on idle columns. One from the lines can find a
        # product of two columns that do nothing alone.
        self._lines = Basis.of([(name,) for name in sample.informative], sample)
        self._bases = Basis.of([], sample), self._lines

    def draft(self, rows: Sample, response: Response) -> EffectModel:
        """A model from some rows and no halves, which ranks rows and has no intervals."""
        return self._average(rows, response, halves=())[0]

    def fit(self, response: Response, seed: int) -> EffectModel:
        """The model from all rows, with its sandwich covariance."""
        rows = self.sample
        model, fits = self._average(rows, response, self._halves(seed))
        coef = model.coefs.mean(axis=0, keepdims=True)

        def influence(block: Block) -> Floats:
            design = model.basis.design(block)
            levels = (codes == np.arange(p.stop - p.start)[:, None] for p, codes in design.wide)
            features = np.vstack([design.dense, *levels])
            features *= response.weight_in_fit(block) * (
                response.values(block) - design.times(coef)
            )
            return features

        noise = sandwich(Estimates(coef[0], rows, influence))
        own = [inverse @ (noise.matrix + np.diag(prior)) @ inverse for inverse, prior in fits]
        df = noise.df[0] if rows.is_clustered else np.inf
        return replace(model, covariance=np.mean(own, axis=0), df=df)

    def _halves(self, seed: int) -> Iterator[Sample]:
        pilot, generator = self.sample.pilot, np.random.default_rng(seed)
        block = pilot.whole("")
        for _ in range(_HALVINGS):
            side = generator.permutation(units(block).max() + 1)[units(block)] % 2
            yield from (pilot.with_rows(block.take(side == each)) for each in (0, 1))

    def _average(
        self, rows: Sample, response: Response, halves: Iterable[Sample]
    ) -> tuple[EffectModel, list[tuple[Floats, Floats]]]:
        """A fit on the rows for the terms of each search, and what `_Ridge.solve` says of each."""

        def terms(job: tuple[Sample, Basis]) -> Iterable[Product]:
            return search(*job, [response], self._candidates).products

        jobs = zip(chain([rows.pilot] * 2, halves), cycle(self._bases))
        chosen = list(in_parallel(terms, jobs, rows.n))
        union, variables = list(dict.fromkeys(chain(*chosen))), self._candidates.variables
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
