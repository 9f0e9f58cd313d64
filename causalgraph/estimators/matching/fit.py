"""The matched means with their influence function, and the bias that inexact matches leave."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Ints, Keyed
from causalgraph.data.sample import Sample
from causalgraph.display.tables import Captioned
from causalgraph.errors import MethodError
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.matching.distance import Pool, Space, log_odds
from causalgraph.estimators.matching.means import ArmMean, Matches
from causalgraph.inference.estimates import Parts
from causalgraph.models import Spline
from causalgraph.models.basis import Basis
from causalgraph.models.fitted import Family, Fitted, Response
from causalgraph.models.model import fit_models
from causalgraph.parallel import cached_property

_NEIGHBOURS = 2
# For each coefficient of the bias correction. With more, the error is the textbook one.
_FEW_DONORS = 6
_CLEAR = 4  # standard errors
_ENOUGH_DONORS = 2000  # for an outcome model; with fewer, the arm's unmatched rows are used too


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

    @cached_property
    def sizes(self) -> Floats:
        """How many matches each row was given."""
        return np.sum([each.sizes for each in self.matches.values()], axis=0)  # type: ignore[no-any-return]

    @cached_property
    def means(self) -> list[ArmMean]:
        """The control arm's mean and the treated arm's."""
        block = self.block
        target = (self.sizes > 0) * block.w * block.r
        return [
            ArmMean(block, target, target * (block.t == arm), self.matches.get(arm), self.basis)
            for arm in (0, 1)
        ]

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

    @cached_property
    def abadie_imbens(self) -> Parts:
        """Influences whose squares add up to the variance of Abadie and Imbens (2006).

        That is the spread of the matched differences, plus what the reuse of donors adds to it.
        """
        target, y = self.means[0].target, self.block.y
        spread, reuse = np.zeros((2, 2, len(target)))
        for arm, mean in enumerate(self.means):
            imputed = y
            if (matches := mean.matches) is not None:
                rest = y - mean.predicted
                imputed = np.where(mean.own > 0, y, mean.predicted + matches.average(rest))
                excess = mean.weights**2 - mean.own**2 - matches.usage_power(2)
                if len(reused := np.flatnonzero(excess > 1e-9 * mean.weights**2)):
                    noise = _local_deviation(rest, reused, matches, self.space)
                    reuse[arm, reused] = np.sqrt(excess[reused]) * noise
                if mean.donors_per_coefficient < _FEW_DONORS:
                    added = _correction_noise(mean)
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

    @cached_property
    def otsu_rai(self) -> Parts:
        """Each row's own influence, as clusters and a fitted score need it (Otsu and Rai 2017)."""
        parts = self._linearised(self._models if self.scores is None else self._score_models)
        if self.sample.has_gaps:  # a row's place in the target, too, depends on being recorded
            return Parts(parts.residual + parts.covariate, 0 * parts.covariate)
        return parts

    def debiased(self, fit: ArmFit, parts: Parts, *, trusts_score: bool) -> ArmFit | None:
        """The fit less the bias that spline outcome models show the inexact matches to leave.

        If the score is trusted, only a gap between the arms' scores can leave any.
        """
        influence = parts.residual[1] - parts.residual[0] + parts.covariate[1] - parts.covariate[0]
        variance = float(influence @ influence)
        if trusts_score and self._most_score_bias() ** 2 <= variance:
            return None
        models = self._score_models if trusts_score else self._models
        values, (residual, covariate) = fit.values.copy(), self._linearised(models)
        for arm, model in models.items():
            if self.sample.is_weighted:
                _require_ignorable_weights(self.block, model, variance)
            mean = self.means[arm]
            gap = (mean.implied - mean.target) / mean.target.sum()
            values[arm] -= gap @ model.predicted
            residual[arm, model.rows] -= self._through(model, gap)
        return replace(
            fit,
            values=values,
            parts=lambda block: Parts(self.at(residual, block), self.at(covariate, block)),
            first_stages=(),
        )

    def _most_score_bias(self) -> float:
        """The standardised gap between the arms' scores, times the outcome's spread."""
        assert self.scores is not None
        control, treated = (mean.weights for mean in self.means)
        gap = (treated - control) @ self.scores / treated.sum()
        return float(gap * self.block.y.std() / max(self.scores.std(), 1e-9))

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

    def _linearised(self, models: Mapping[int, _OutcomeModel]) -> Parts:
        size = self.means[0].target.sum()
        target = self.means[0].target / size
        residual, covariate = np.zeros((2, 2, len(target)))
        for arm, mean in enumerate(self.means):
            if (model := models.get(arm)) is None:
                np.multiply(target, self.block.y - mean.value, out=residual[arm])
                continue
            weights = mean.implied[model.rows] / size  # no other row has any
            share = np.broadcast_to(mean.residual_share, len(target))[model.rows]
            noise, expected = model.residual / np.sqrt(share), mean.predicted + model.predicted
            residual[arm][model.rows] = weights * (noise - weights @ noise)
            expected -= target @ expected
            np.multiply(target, expected, out=covariate[arm])
        return Parts(residual, covariate)

    def _through(self, model: _OutcomeModel, weights: Floats) -> Floats:
        """The influence of a model's rows on a weighted sum of its predictions."""
        slope = model.sample.sum(lambda b: model.fit.slope(b, self.at(weights, b)[None, None]))
        influence = model.fit.influence(slope)
        return model.used.gather(lambda block: np.ravel(influence(block)))

    @cached_property
    def _models(self) -> dict[int, _OutcomeModel]:
        return self._fit(self.sample)

    def _fit(self, sample: Sample) -> dict[int, _OutcomeModel]:
        """An outcome model on the covariates of `sample`, for each arm that gave donors."""
        models = {}
        for arm in self.matches:
            rest = self.block.y - self.means[arm].predicted
            if len(rows := np.flatnonzero(self.means[arm].weights > 0)) < _ENOUGH_DONORS:
                rows = np.flatnonzero((self.block.t == arm) & (self.block.r > 0))
            response = Response("the outcome", Family(), partial(self.at, rest))
            used = sample.with_rows(sample.whole("Matching").take(rows))
            (fit,) = fit_models(Spline(), used, [response], "outcome")
            predicted = sample.gather(fit.predict)[0]
            residual = (rest[rows] - predicted[rows]) * used.gather(fit.hc2_factor)
            models[arm] = _OutcomeModel(fit, sample, used, rows, predicted, residual)
        return models

    @cached_property
    def _score_models(self) -> dict[int, _OutcomeModel]:
        """The models on only what matches on a score agree in; all else counts as noise."""
        assert self.scores is not None
        name, odds = self.sample.spare_name("log odds"), log_odds(self.scores.clip(1e-6, 1 - 1e-6))
        unused = {*self.sample.covariates} - {*self.ruled}
        columns = {n: values for n, values in self.block.columns.items() if n not in unused}
        sample = replace(
            self.sample.with_rows(
                replace(self.block, columns={**columns, name: odds.round(9)}, memo={})
            ),
            covariates=(*self.ruled, name),
            centres={**self.sample.centres, name: float(odds.mean())},
        )
        return self._fit(sample)


def _part_of(rows: Ints, positions: Ints, values: Array, block: Block) -> Array:
    start = positions[block.row[0]] if len(block) else 0
    if np.array_equal(rows[start : start + len(block)], block.row):
        return values[..., start : start + len(block)]
    return values.take(positions[block.row], axis=-1)


def _correction_noise(mean: ArmMean) -> Floats:
    """What fitting the bias correction on few donors adds to the error, shared among them."""
    squares, rest = (mean.weights - mean.own) ** 2, mean.block.y - mean.predicted
    rest = rest - np.average(rest, weights=mean.weights - mean.own)
    variance = squares @ (rest**2 / mean.residual_share) / squares.sum()
    added = (mean.implied**2 - mean.weights**2 * mean.residual_share).sum()
    return np.sqrt(variance * max(added, 0) * squares / squares.sum())  # type: ignore[no-any-return]


def _local_deviation(values: Floats, rows: Ints, matches: Matches, space: Space) -> Floats:
    """The standard deviation over each row and its nearest in its arm, signed as the row lies."""
    free = replace(space, calipers=(), caliper=np.inf)
    arm = Pool.of(free, matches.donors.rows)
    near = Matches.nearest(Pool.of(free, rows), arm, 1 + _NEIGHBOURS, np.ones(len(values)))
    values = values - values[arm.rows].mean()
    mean, square, size = (
        v[rows] for v in (near.average(values), near.average(values**2), near.sizes)
    )
    variance = np.maximum(square - mean**2, 0) * size / np.maximum(size - 1, 1)
    # A row alone in its exact group is taken to be as noisy as the others.
    variance[size < 2] = variance[size > 1].mean() if size.max() > 1 else values[arm.rows].var()
    return np.sqrt(variance) * np.where(values[rows] - mean < -1e-9 * np.sqrt(square), -1, 1)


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

    def rows_in_words(self) -> str:
        used = np.count_nonzero(self.matched.weights)
        return f"{used:,} rows matched, {self.n - used:,} not needed, {self.n_dropped:,} dropped"
