"""From matches to the arms' means: the bias correction, the standard error, and the bias left.

A row that is given matches is a focal row, and the rows that it is given are its donors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import BLOCK_ROWS, Array, Block, Floats, Ints, Keyed, own_products
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import log_odds
from causalgraph.display.tables import Captioned
from causalgraph.errors import MethodError
from causalgraph.estimators.aipw import with_outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.matching.neighbours import Links, Pool, Search, Space, require_room
from causalgraph.inference.estimates import Estimates, Parts
from causalgraph.models import Spline
from causalgraph.models.auto import ROWS_PER_FEATURE
from causalgraph.models.basis import Basis
from causalgraph.models.fitted import Family, Fitted, Response
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.models.model import fit_models
from causalgraph.parallel import cached_property

_NEIGHBOURS = 2
# Donors for each coefficient of the bias correction. With more than few, the error is the textbook
# one, and with ample ones none has a noticeable pull on its own residual.
_FEW_DONORS, _AMPLE_DONORS = 6, 200
_CLEAR = 4  # standard errors
_ENOUGH_DONORS = 2000  # for an outcome model; with fewer, the arm's unmatched rows are used too
_MOST_QUADRATIC_TERMS = 400  # with more, it is quicker to search for those that matter


@dataclass(frozen=True, eq=False)
class Matches:
    """Every row at a focal point is matched with every row at the donor points linked to it.

    A focal row's donors share it in proportion to their weights. Values by row, given and returned,
    are for the whole sample.
    """

    focal: Pool
    donors: Pool
    links: Links
    weight: Floats

    @staticmethod
    def nearest(focal: Pool, donors: Pool, k: int, weight: Floats) -> Matches:
        """Match with replacement."""
        links = Search(donors.space, donors.counts).nearest(focal.space, k)
        return Matches(focal, donors, links, weight)

    @staticmethod
    def paired(space: Space, row: Ints, donor: Ints, weight: Floats) -> Matches:
        """The matches that these pairs of rows make, where no donor comes twice."""
        query, rows = pd.factorize(row)
        links = Links(query, np.arange(len(donor)), space.distances(row, space, donor))
        focal, donors = (Pool.apart(space.take(each), each) for each in (rows, donor))
        return Matches(focal, donors, links, weight)

    @cached_property
    def sizes(self) -> Floats:
        """How many donors each row has."""
        return self._by_row(self.focal, self._over_donors(self.donors.counts))

    def average(self, values: Floats) -> Floats:
        """Each row's mean of its donors' values; 0 if it has none."""
        sums = self._over_donors(self.donors.total(values * self.weight))
        return self._by_row(self.focal, sums / self._mass)

    def usage(self, power: int = 1) -> Floats:
        """For each row, the sum of a power of the weights that it takes on from focal rows.

        The first power is Abadie and Imbens's K.
        """
        weight = self.weight if power == 1 else self.weight**power
        each = self.focal.total(weight) / self._mass**power
        taken = np.bincount(self.links.point, each[self.links.query], len(self.donors.counts))
        return self._by_row(self.donors, taken) * weight

    def listed(self) -> tuple[Ints, Ints, Floats, Floats]:
        """Every pair's focal row, donor, distance, and the donor's share of the focal row."""
        query, point, distance = self.links
        across = self.donors.counts[point]
        sizes = self.focal.counts[query] * across
        require_room(sizes.sum())
        link, starts = np.arange(len(sizes)).repeat(sizes), np.cumsum(sizes) - sizes
        down, along = np.divmod(np.arange(len(link)) - starts[link], across[link])
        row = self.focal.rows[self.focal.starts[query[link]] + down]
        donor = self.donors.rows[self.donors.starts[point[link]] + along]
        return row, donor, distance[link], self.weight[donor] / self._mass[query[link]]

    @cached_property
    def _mass(self) -> Floats:
        mass = self._over_donors(self.donors.total(self.weight))
        return np.where(mass > 0, mass, 1)

    def _over_donors(self, values: Floats | Ints) -> Floats:
        return np.bincount(self.links.query, values[self.links.point], len(self.focal.counts))  # type: ignore[return-value]

    def _by_row(self, pool: Pool, values: Floats | Ints) -> Floats:
        result = np.zeros(len(self.weight))
        result[pool.rows] = values[pool.point]
        return result


@dataclass(frozen=True, eq=False)
class ArmMean:
    """One arm's mean over the target: its own rows' outcomes, and its donors' for the others."""

    value: float
    own: Floats  # the weight of the arm's rows in the target, and 0 for the rest
    usage: Floats  # each row's weight as a donor
    rest: Floats  # each row's outcome, less what the bias correction predicts for it
    implied: Floats  # the weights that give the corrected mean from the outcomes as they are
    correction: Glm | None = None

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in the mean, before any correction."""
        return self.own + self.usage

    @property
    def donors_per_coefficient(self) -> float:
        """The effective number of donors for each coefficient of the bias correction."""
        return (
            effective_size(self.usage) / self.correction.basis.width if self.correction else np.inf
        )

    def residual_share(self, block: Block) -> Floats:
        """The share of each donor's variance that is left in its `rest`."""
        shares = np.ones(len(block))
        if self.correction and self.donors_per_coefficient <= _AMPLE_DONORS:
            used, inverse = np.flatnonzero(self.usage > 0), self.correction.inverse
            design, usage = self.correction.basis.design(block.take(used)), self.usage[used]
            noise = inverse @ design.gram(usage**2) @ inverse
            shares[used] += design.quadratic(noise) - 2 * usage * design.quadratic(inverse)
        return np.maximum(shares, 0.2)

    def correction_noise(self, block: Block) -> Floats:
        """What fitting the bias correction on few donors adds to the error, shared among them."""
        shares, left = self.usage**2 / (self.usage @ self.usage), self.residual_share(block)
        variance = shares @ ((self.rest - np.average(self.rest, weights=self.usage)) ** 2 / left)
        added = (self.implied**2 - self.weights**2 * left).sum()
        return np.sqrt(variance * max(added, 0) * shares)


class _OutcomeModel(NamedTuple):
    """A spline regression on what the bias correction leaves of an arm's outcomes."""

    fit: Fitted
    sample: Sample  # every row, with its covariates
    used: Sample  # the rows that it was fitted on
    rows: Ints  # which those are
    predicted: Floats  # for every row
    residual: Floats  # for the rows that it was fitted on, corrected for their leverage


@dataclass(frozen=True, eq=False)
class Matched:
    """A sample with its matches. In the draws of a check, only the means are worked out."""

    sample: Sample
    block: Block  # all of its rows
    space: Space
    matches: Mapping[int, Matches]  # by the donors' arm
    basis: Basis | None  # of the bias correction
    scores: Floats | None  # if the distance is one between them
    ruled: tuple[str, ...]  # the columns with a caliper or an exact match
    is_staged: bool  # the error allows for the fitting of the score (Abadie and Imbens 2016)

    @cached_property
    def sizes(self) -> Floats:
        """How many matches each row was given."""
        return sum(each.sizes for each in self.matches.values())  # type: ignore[return-value]

    @cached_property
    def target(self) -> Floats:
        """Each row's weight in the target."""
        return (self.sizes > 0) * self.block.w * self.block.r

    @cached_property
    def means(self) -> list[ArmMean]:
        """The control arm's mean and the treated arm's."""
        return [self._mean(arm) for arm in (0, 1)]

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in its arm's mean."""
        return self.means[0].weights + self.means[1].weights

    @cached_property
    def at(self) -> Callable[[Array, Block], Array]:
        """What gives a block's part of values that are given for the whole sample."""
        positions = np.zeros(self.block.row.max() + 1, int)
        positions[self.block.row] = np.arange(len(self.block))
        # It leaves `self` out: a cycle through the outcome models would keep all arrays alive.
        return partial(_part_of, self.block.row, positions)

    def _mean(self, arm: int) -> ArmMean:
        """The bias correction is least squares weighted by usage (Abadie and Imbens 2011)."""
        target, y = self.target, self.block.y
        own = target * (self.block.t == arm)
        usage = self.matches[arm].usage() if arm in self.matches else np.zeros(len(y))
        weights = own + usage
        if self.basis is None or not usage.any():
            return ArmMean(weights @ y / target.sum(), own, usage, y, weights)
        rows, weight = partial(self.at, usage > 0), partial(self.at, usage)
        response = Response("the outcome", Family(), lambda block: block.y, rows, weight)
        (fit,) = fit_glms(self.sample, self.basis, [response])
        gaps = self._slope(fit, self.sample, target - weights)
        coef = np.vstack([fit.coef, gaps @ fit.inverse])
        predicted, pull = self.sample.gather(lambda block: fit.basis.design(block).times(coef))
        value = (weights @ y + (target - weights) @ predicted) / target.sum()
        return ArmMean(value, own, usage, y - predicted, weights + usage * pull, fit)

    def _slope(self, fit: Fitted, sample: Sample, weights: Floats) -> Floats:
        """The gradient of a weighted sum of a model's predictions in its coefficients."""
        return sample.sum(lambda block: fit.slope(block, self.at(weights, block)[None, None]))

    @cached_property
    def influences(self) -> Parts:
        """Every row's influence on the two means."""
        if not (self.is_staged or self.sample.is_clustered):
            return self._abadie_imbens()
        residual, covariate = self._otsu_rai(
            self._models if self.scores is None else self._score_models
        )
        if self.sample.has_gaps:  # a row's place in the target, too, depends on being recorded
            return Parts(residual + covariate, 0 * covariate)
        return Parts(residual, covariate)

    def parts(self, block: Block) -> Parts:
        """A block's share of the influences."""
        return Parts(*(self.at(part, block) for part in self.influences))

    def _abadie_imbens(self) -> Parts:
        """Influences whose squares add up to the variance of Abadie and Imbens (2006).

        That is the spread of the matched differences, plus what the reuse of donors adds to it.
        """
        target, y = self.target, self.block.y
        spread, reuse = np.zeros((2, 2, len(target)))
        for arm, mean in enumerate(self.means):
            imputed = y
            if matches := self.matches.get(arm):
                imputed = np.where(mean.own > 0, y, y - mean.rest + matches.average(mean.rest))
                excess = mean.weights**2 - mean.own**2 - matches.usage(2)
                if len(reused := np.flatnonzero(excess > 1e-9 * mean.weights**2)):
                    noise = _local_deviation(mean.rest, reused, matches.donors, self.space)
                    reuse[arm, reused] = np.sqrt(excess[reused]) * noise
                if mean.donors_per_coefficient < _FEW_DONORS:
                    added = mean.correction_noise(self.block)
                    reuse[arm] = np.copysign(np.hypot(reuse[arm], added), reuse[arm])
            spread[arm] = target * (imputed - mean.value)
        count = np.count_nonzero(target)
        spread *= np.sqrt(count / (count - 1))
        if len(self.matches) > 1:
            # A row may be both focal and a donor. Made orthogonal, its two parts add as squares.
            axes, turns = np.linalg.qr(np.vstack([spread, reuse]).T)
            lengths = np.copysign(np.linalg.norm(reuse, axis=1), np.diag(turns)[2:])
            reuse = axes.T[2:] * lengths[:, None]
        return Parts((spread + reuse) / target.sum(), np.zeros_like(spread))

    def _otsu_rai(self, models: Mapping[int, _OutcomeModel]) -> Parts:
        """Each row's own influence, as clusters and a fitted score need it (Otsu and Rai 2017)."""
        size, y = self.target.sum(), self.block.y
        target = self.target / size
        residual, covariate = np.zeros((2, 2, len(target)))
        for arm, mean in enumerate(self.means):
            if (model := models.get(arm)) is None:
                np.multiply(target, y - mean.value, out=residual[arm])
                continue
            weights = mean.implied[model.rows] / size  # no other row has any
            noise = model.residual / np.sqrt(mean.residual_share(self.block)[model.rows])
            residual[arm][model.rows] = weights * (noise - weights @ noise)
            expected = y - mean.rest + model.predicted
            expected -= target @ expected
            np.multiply(target, expected, out=covariate[arm])
        return Parts(residual, covariate)

    def debiased(self, fit: ArmFit, *, trusts_score: bool) -> ArmFit | None:
        """The fit less the bias that a model of the outcome shows the inexact matches to leave."""
        influence = sum(part[1] - part[0] for part in self.influences)
        variance = float(np.dot(influence, influence))
        if trusts_score:
            return self._debiased_on_score(fit, variance)
        for model in self._models.values() if self.sample.is_weighted else ():
            _require_ignorable_weights(self.block, model, variance)
        if not fit.is_restricted:
            return with_outcome_models(fit)
        biases = [self._rough_bias(arm) if arm in self.matches else 0 for arm in (0, 1)]
        return replace(fit, values=fit.values - biases)

    def _rough_bias(self, arm: int) -> float:
        """Enough for a caveat: the bias to second order, or else as a spline shows it."""
        points, rows = self.space.coordinates, self._modelled(arm)
        holds_covariates = self.scores is None and self.space.penalty is None
        if holds_covariates and _suits_quadratic(points, len(rows)):
            return _quadratic_sum(points, self.block.y, rows, self._gap(arm))
        return float(self._gap(arm) @ self._models[arm].predicted)

    def _debiased_on_score(self, fit: ArmFit, variance: float) -> ArmFit | None:
        """If the score is right, only a gap between the arms' scores can leave a bias."""
        assert self.scores is not None
        control, treated = (mean.weights for mean in self.means)
        gap = (treated - control) @ self.scores / treated.sum() / max(self.scores.std(), 1e-9)
        if gap**2 * self.block.y.var() <= variance:  # even if the score fixed the outcome
            return None
        values, (residual, covariate) = fit.values.copy(), self._otsu_rai(self._score_models)
        for arm, model in self._score_models.items():
            gaps = self._gap(arm)
            values[arm] -= gaps @ model.predicted
            influence = model.fit.influence(self._slope(model.fit, model.sample, gaps))
            residual[arm, model.rows] -= model.used.gather(influence).ravel()  # type: ignore[arg-type]
        return replace(
            fit,
            values=values,
            parts=lambda block: Parts(self.at(residual, block), self.at(covariate, block)),
            first_stages=(),
        )

    def _gap(self, arm: int) -> Floats:
        """Each row's share of an arm's mean, less its share of the target."""
        return (self.means[arm].implied - self.target) / float(self.target.sum())

    def pairs(self) -> pd.DataFrame:
        """Who was matched with whom."""
        listed = [each.listed() for each in self.matches.values()]
        focal, donor, distance, share = map(np.concatenate, zip(*listed, strict=True))
        order = np.lexsort([donor, distance.round(9), focal])
        focal, donor = focal[order], donor[order]
        is_treated = self.block.t[focal] == 1
        index = self.sample.index
        labels = pd.RangeIndex(self.sample.n_given) if index is None else index.to_flat_index()
        columns = {
            "treated": labels[self.block.row[np.where(is_treated, focal, donor)]],
            "control": labels[self.block.row[np.where(is_treated, donor, focal)]],
            "distance": distance[order],
            "weight": share[order],
        }
        if len(listed) > 1:
            arms = pd.Index(["control", "treated"])
            columns["match_for"] = pd.Categorical.from_codes(1 * is_treated, arms)
        caption = (
            "treated and control are labels of the data's index. weight is the match's share of "
            "the target row that it was found for."
        )
        return Captioned(pd.DataFrame(columns), caption)

    def _modelled(self, arm: int) -> Ints:
        """The rows that a model of an arm's outcome is fitted on."""
        if len(rows := np.flatnonzero(self.means[arm].weights > 0)) >= _ENOUGH_DONORS:
            return rows
        return np.flatnonzero((self.block.t == arm) & (self.block.r > 0))

    def _fit(self, sample: Sample) -> dict[int, _OutcomeModel]:
        """An outcome model on the covariates of `sample`, for each arm that gave donors."""
        models = {}
        for arm in self.matches:
            rest, rows = self.means[arm].rest, self._modelled(arm)
            response = Response("the outcome", Family(), partial(self.at, rest))
            used = sample.with_rows(sample.whole("Matching").take(rows))
            (fit,) = fit_models(Spline(), used, [response], "outcome")
            predicted = sample.gather(fit.predict)[0]
            residual = (rest[rows] - predicted[rows]) * used.gather(fit.hc2_factor)
            models[arm] = _OutcomeModel(fit, sample, used, rows, predicted, residual)
        return models

    @cached_property
    def _models(self) -> dict[int, _OutcomeModel]:
        return self._fit(self.sample)

    @cached_property
    def _score_models(self) -> dict[int, _OutcomeModel]:
        """The models on only what matches on a score agree in; all else counts as noise."""
        assert self.scores is not None
        name, odds = self.sample.spare_name("log odds"), log_odds(self.scores, 1e-6)
        unused = {*self.sample.covariates} - {*self.ruled}
        columns = {n: values for n, values in self.block.columns.items() if n not in unused}
        block = replace(self.block, columns={**columns, name: odds.round(9)}, memo={})
        sample = replace(
            self.sample.with_rows(block),
            covariates=(*self.ruled, name),
            centres={**self.sample.centres, name: float(odds.mean())},
            ranges={n: size for n, size in self.sample.ranges.items() if n not in unused},
        )
        return self._fit(sample)


def effective_size(weights: Floats) -> float:
    """How many equally weighted rows the weights are worth, after Kish."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _part_of(rows: Ints, positions: Ints, values: Array, block: Block) -> Array:
    start = positions[block.row[0]] if len(block) else 0
    if np.array_equal(rows[start : start + len(block)], block.row):
        return values[..., start : start + len(block)]
    return values.take(positions[block.row], axis=-1)


def _local_deviation(values: Floats, rows: Ints, donors: Pool, space: Space) -> Floats:
    """The standard deviation over each row and its nearest in its arm, signed as the row lies."""
    free = replace(space, calipers=(), caliper=np.inf)
    arm = Pool.of(free, donors.rows) if space.calipers else donors
    near = Matches.nearest(Pool.of(free, rows), arm, 1 + _NEIGHBOURS, np.ones(len(values)))
    values = values - values[arm.rows].mean()
    mean, square, size = (
        v[rows] for v in (near.average(values), near.average(values**2), near.sizes)
    )
    variance = np.maximum(square - mean**2, 0) * size / np.maximum(size - 1, 1)
    # A row alone in its exact group is taken to be as noisy as the others.
    variance[size < 2] = variance[size > 1].mean() if size.max() > 1 else values[arm.rows].var()
    return np.sqrt(variance) * np.where(values[rows] - mean < -1e-9 * np.sqrt(square), -1, 1)


def _suits_quadratic(points: Floats, rows: int) -> bool:
    """Whether the rows can afford all its terms, and no point is too far out for a polynomial.

    A normal sample passes 19 times in 20 or more, by the bound of Laurent and Massart (2000).
    """
    axes, rarity = points.shape[1], math.log(20 * len(points))
    if math.comb(axes + 2, 2) > min(_MOST_QUADRATIC_TERMS, rows / ROWS_PER_FEATURE):
        return False
    return bool(np.vecdot(points, points).max() <= axes + 2 * (axes * rarity) ** 0.5 + 2 * rarity)


def _quadratic_sum(points: Floats, y: Floats, rows: Ints, weights: Floats) -> float:
    """The sum, under weights that add to 0, of a quadratic in the points fitted to `y` on `rows`.

    A ridge worth one row, alike in all directions, settles the products that are redundant.
    """
    axes = points.shape[1]
    first, second = np.triu_indices(axes)
    gram = np.diag(np.append(np.full(1 + axes, 1e-6), np.where(first == second, 1, 0.5)))
    sums, y = np.zeros(len(gram)), y - y[rows].mean()
    for part in np.array_split(rows, 1 + len(rows) // BLOCK_ROWS):
        x = points.take(part, axis=0).T.copy()
        design = np.vstack([np.ones(len(part)), x, *(x[at:] * x[at] for at in range(axes))])
        gram += own_products(design)
        sums += design @ y[part]
    used = np.flatnonzero(weights)
    points, weights = points.take(used, axis=0), weights[used]
    totals = [np.zeros(1), weights @ points, (points.T * weights @ points)[first, second]]
    return float(np.concatenate(totals) @ np.linalg.solve(gram, sums))


def _require_ignorable_weights(block: Block, model: _OutcomeModel, variance: float) -> None:
    """Raise if the sampling weights say enough of the outcome, beyond the covariates, to matter.

    The residuals average 0 under the weights, and without them only if the weights say nothing.
    """
    rows = model.rows
    terms = (1 - block.w[rows] / block.w[rows].mean()) * model.residual / len(rows)
    (by_cluster,) = Keyed(block.cluster[rows], terms[None]).sums()[1]
    if terms.sum() ** 2 > max(_CLEAR**2 * by_cluster @ by_cluster, variance, 1e-20 * block.y.var()):
        raise MethodError(
            "weights cannot be used with Matching here: they predict the outcome even among rows "
            "with the same covariates, and a nearest match cannot undo that. Use DoublyRobust or "
            "Weighting."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MatchedFit(ArmFit):
    """The arms' means from a matching."""

    matched: Matched

    @cached_property
    def estimates(self) -> Estimates:
        _ = self.matched.influences  # once, before each thread of a pass asks for them
        return super().estimates

    def rows_in_words(self) -> str:
        used = np.count_nonzero(self.matched.weights)
        return f"{used:,} rows matched, {self.n - used:,} not needed, {self.n_dropped:,} dropped"
