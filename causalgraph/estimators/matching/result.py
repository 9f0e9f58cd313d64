"""A finished matching as the fit that every adjusting method gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.display.tables import Captioned
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.matching.comparison import Side, sides_of
from causalgraph.estimators.matching.matches import Matches
from causalgraph.estimators.matching.options import MatchingOptions
from causalgraph.estimators.matching.space import Space
from causalgraph.estimators.matching.variance import (
    Curve,
    Lookup,
    by_curves,
    by_neighbours,
    remaining_bias,
    require_ignorable_weights,
)
from causalgraph.estimators.scores import Task, score_stage
from causalgraph.inference.stacking import Parts
from causalgraph.models.fitted import Fitted
from causalgraph.models.fitting import is_flexible
from causalgraph.models.model import Model


@dataclass(frozen=True, eq=False)
class Matched:
    """A sample with its matches. In the draws of a check, only the means are worked out."""

    method: MatchingOptions
    sample: Sample
    block: Block  # all of its rows
    task: Task
    score: Fitted | None
    space: Space
    matches: Mapping[int, Matches]  # by the donors' arm

    @cached_property
    def sizes(self) -> Floats:
        """How many matches each row has."""
        return reduce(np.add, (each.sizes for each in self.matches.values()))

    def fit(self) -> ArmFit:
        """The means and all that goes with them, for the rows that were not left unmatched."""
        lookup, score = self._lookup, self._fitted_score
        fit = ArmFit(
            sample=self.sample,
            task=self.task,
            values=np.array([side.mean for side in self._sides]),
            parts=lambda block: Parts(*(lookup(part, block) for part in self._parts)),
            has_hc2=True,
            first_stages=() if score is None else (score_stage(score, self.task.target),),
            is_restricted=not self.method.bias_correction,
            weights=lambda block: lookup(self._weights, block),
            tables={"pairs": self._pairs},
        )
        fit = self._with_shortfalls(fit)
        # A score on given terms is taken on trust, as by every other method; but rows of equal
        # score may differ in whatever decides their weights.
        is_trusted = self.method.is_on_score and not (
            is_flexible(self.method.propensity) or self.sample.is_weighted or self.sample.has_gaps
        )
        return fit if is_trusted else replace(fit, debiased=partial(self._debiased, fit))

    def _with_shortfalls(self, fit: ArmFit) -> ArmFit:
        method, sizes = self.method, self.sizes
        is_lost = (sizes == 0) & (self.task.target.weight(self.block) * self.block.r > 0)
        if lost := np.count_nonzero(is_lost):
            match = f"a {'free ' * (not method.replace)}match {method.rules}".strip()
            fit = replace(
                fit,
                sample=self.sample.where(lambda block: ~self._lookup(is_lost, block)),
                restrictions=(f"those that found {match} ({lost:,} unmatched rows dropped)",),
            )
        if short := np.count_nonzero((sizes > 0) & (sizes < method.k)):
            count = np.count_nonzero(sizes)
            note = f"{short:,} of the {count:,} matched rows have fewer than {method.k} matches."
            fit = replace(fit, notes=(note,))
        return fit

    def _debiased(self, fit: ArmFit) -> ArmFit:
        """The fit with what inexact matches miss of each arm's spline regression put right."""
        sample, lookup, values = self.sample, self._lookup, fit.values.copy()
        residual, covariate = by_curves(self._sides, self._curves)
        for arm, curve in self._curves.items():
            if sample.is_weighted:
                variance = np.square(np.diff(np.add(*self._parts), axis=0)).sum()
                require_ignorable_weights(self.block, curve, variance)
            bias, influence = remaining_bias(self._sides[arm], curve, sample, lookup)
            values[arm] -= bias
            residual[arm, curve.rows] -= influence
        return replace(
            fit,
            values=values,
            parts=lambda block: Parts(lookup(residual, block), lookup(covariate, block)),
            first_stages=(),
        )

    @property
    def _fitted_score(self) -> Fitted | None:
        """The score, if the error must allow for its fitting (Abadie and Imbens 2016)."""
        method = self.method
        is_fitted = method.is_on_score and method.replace and isinstance(method.propensity, Model)
        return self.score if is_fitted and not self.sample.has_gaps else None

    @property
    def _needs_own_influence(self) -> bool:
        return self.sample.is_clustered or self._fitted_score is not None

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.block)

    @cached_property
    def _sides(self) -> list[Side]:
        return sides_of(
            self.sample, self.block, self.matches, corrected=self.method.bias_correction
        )

    @cached_property
    def _weights(self) -> Floats:
        return self._sides[0].weights + self._sides[1].weights

    @cached_property
    def _parts(self) -> Parts:
        if not self._needs_own_influence:
            return by_neighbours(self._sides, self.space)
        curves = self._curves_on(self._by_score()) if self.method.is_on_score else self._curves
        parts = by_curves(self._sides, curves)
        if self.sample.has_gaps:  # a row's place in the target, too, depends on being recorded
            return Parts(parts.residual + parts.covariate, 0 * parts.covariate)
        return parts

    def _by_score(self) -> Sample:
        """The sample with only what matches on a score agree in; all else counts as noise."""
        score = np.clip(self.space.coordinates[:, 0], 1e-6, 1 - 1e-6)
        columns = {name: self.block.columns[name] for name in self.method.ruled_columns}
        name = self.sample.spare_name("log odds")
        columns[name] = np.log(score / (1 - score)).round(9)
        return replace(
            self.sample.with_rows(
                replace(self.block, columns={**self.block.columns, **columns}, memo={})
            ),
            covariates=tuple(columns),
            centres={**self.sample.centres, name: float(columns[name].mean())},
        )

    @cached_property
    def _curves(self) -> dict[int, Curve]:
        return self._curves_on(self.sample)

    def _curves_on(self, sample: Sample) -> dict[int, Curve]:
        return {arm: Curve.of(self._sides[arm], arm, sample, self._lookup) for arm in self.matches}

    def _pairs(self) -> pd.DataFrame:
        listed = [each.listed() for each in self.matches.values()]
        seeker, donor, distance, share = map(np.concatenate, zip(*listed, strict=True))
        order = np.lexsort([donor, distance.round(9), seeker])
        seeker, donor = seeker[order], donor[order]
        is_treated = self.block.t[seeker] == 1
        index = self.sample.index
        labels = pd.RangeIndex(self.sample.n_given) if index is None else index.to_flat_index()
        columns = {
            "treated": labels[self.block.row[np.where(is_treated, seeker, donor)]],
            "control": labels[self.block.row[np.where(is_treated, donor, seeker)]],
            "distance": distance[order],
            "weight": share[order],
        }
        if len(listed) > 1:
            columns["match_for"] = pd.Categorical.from_codes(
                1 * is_treated, pd.Index(["control", "treated"])
            )
        caption = (
            "treated and control are labels of the data's index. weight is the match's share of "
            "the target row that it was found for."
        )
        return Captioned(pd.DataFrame(columns), caption)
