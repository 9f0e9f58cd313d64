"""The steps of matching, in order: the score, the distances, the matches, the overlap rule."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.data.table import streamed_error
from causalgraph.diagnostics.positivity import support_of
from causalgraph.diagnostics.targets import chances
from causalgraph.errors import MethodError, OverlapError, listing, suggestion
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.matching.greedy import greedy_pairs
from causalgraph.estimators.matching.matches import Matches
from causalgraph.estimators.matching.optimal import optimal_pairs
from causalgraph.estimators.matching.options import MatchingOptions
from causalgraph.estimators.matching.result import Matched
from causalgraph.estimators.matching.space import Pool, Space, covariate_space, score_space
from causalgraph.estimators.scores import Task, fit_score, gauge_for, scored
from causalgraph.models import Auto
from causalgraph.models.fitted import Fitted


@dataclass(frozen=True)
class Matching(MatchingOptions):
    """Each row of the target is compared with its `k` nearest rows in the other group.

    `distance` is "mahalanobis", "scaled" or "propensity". With replacement, rows that tie share
    the weight; without, matching is greedy in order of the score, or `optimal`. `exact` columns
    must agree, and `caliper` is the largest distance, or `{column: largest gap}`. Rows left without
    a match are dropped and counted. `bias_correction` adjusts each match by a linear regression.

    >>> data = pd.DataFrame(
    ...     {"x": [1, 1, 1, 2, 2, 2], "t": [1, 0, 0, 1, 0, 0], "y": [5, 1, 3, 9, 4, 6]}
    ... )
    >>> estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    >>> effect = cg.estimate(estimand, data, cg.Matching(), target="att")
    >>> round(effect.value, 6), effect.pairs["control"].tolist()
    (3.5, [1, 2, 4, 5])
    """

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        self._require_sense(sample, task)
        if (model := self.score_model()) is None:
            fit = replace(self._match(sample, task, None), gauge=Auto(), eligible=sample)
        else:
            found = scored(sample, model, task)
            fit = self._match(found.sample, task, found.score).scored(found)
        # Rules narrow the target, so positivity is judged on the rows that they leave.
        return replace(fit, eligible=None) if self.rules else fit

    def _require_sense(self, sample: Sample, task: Task) -> None:
        if sample.is_streamed:
            raise streamed_error("Matching")
        if not self.replace and task.target.arm is None:
            raise MethodError(
                f"Matching without replacement cannot give target={task.target.name!r}: the "
                "larger group would run out of matches. Use target='att', or replace=True."
            )
        for name in self.ruled_columns:
            if name not in sample.covariates:
                raise MethodError(
                    f"exact and caliper take columns of the adjustment set "
                    f"({listing(sample.covariates, 12) or 'it is empty'}), and {name!r} is not one."
                    f"{suggestion(name, sample.covariates)} To add it, pass adjust= to identify."
                )
            if name in sample.levels and self.widths.get(name):
                raise MethodError(
                    f"{name!r} holds categories, so a caliper has no meaning. List it in exact."
                )

    def _match(self, sample: Sample, task: Task, score: Fitted | None) -> ArmFit:
        block = sample.whole("Matching")
        scores = None if score is None else sample.gather(lambda b: chances(score, b)[1])
        space = self._space(sample, block, scores)
        matches = self._matches(sample, block, task, space, scores)
        matched = Matched(self, sample, block, task, score, space, matches)
        if (count := np.count_nonzero(matched.sizes)) < 2:
            gauge = fit_score(sample.pilot, gauge_for(self.propensity), task)
            if (support := support_of(sample, gauge, task.target)).unsupported == 1:
                raise support.refusal()
            raise OverlapError(
                f"Only {count} rows have a match {self.rules}, and no error can be measured from "
                "fewer than 2. Widen the caliper, or match exactly on fewer columns."
            )
        return matched.fit()

    def _space(self, sample: Sample, block: Block, scores: Floats | None) -> Space:
        if self.is_on_score and scores is not None:
            space = score_space(scores)
        else:
            space = covariate_space(sample, block, whiten=self.distance == "mahalanobis")
        widths = {name: width for name, width in self.widths.items() if width < np.inf}
        return space.restricted(block, self.exact, widths, self.reach)

    def _matches(
        self, sample: Sample, block: Block, task: Task, space: Space, scores: Floats | None
    ) -> dict[int, Matches]:
        """The matches that each arm's donors give."""
        rows = [np.flatnonzero((block.t == arm) & (block.r > 0)) for arm in (0, 1)]
        arms, weight = [arm for arm in (0, 1) if arm != task.target.arm], block.w * block.r
        # With nothing to tell rows apart, any choice among them would only throw data away.
        if self.replace or space.is_point:
            pools = [Pool.of(space, each) for each in rows]
            return {a: Matches.nearest(pools[1 - a], pools[a], self.k, weight) for a in arms}
        (arm,), ranks = arms, sample.ranks(task.seed, "Matching")
        if self.optimal or scores is None:
            pairs = optimal_pairs(space, rows[1 - arm], rows[arm], self.k, ranks)
        else:
            donors, hardest_first = Pool.of(space, rows[arm]), scores if arm else -scores
            pairs = greedy_pairs(space, rows[1 - arm], donors, self.k, hardest_first, ranks)
        return {arm: Matches.paired(space, *pairs, weight)}
