"""Matching: its options, and its steps from the score to the matches and their balance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import ClassVar, Literal, get_args

import numpy as np

from causalgraph.data.block import Block, Floats
from causalgraph.data.sample import Sample
from causalgraph.data.source import streamed_error
from causalgraph.diagnostics.balance import balance
from causalgraph.diagnostics.chances import chances
from causalgraph.diagnostics.positivity import support_of
from causalgraph.errors import (
    Caveat,
    MethodError,
    OverlapError,
    listing,
    require_choice,
    require_whole,
    suggestion,
)
from causalgraph.estimators.adjustment import AdjustedFit, AdjustingMethod
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.matching.fit import Matched, MatchedFit, Matches, effective_size
from causalgraph.estimators.matching.neighbours import (
    Links,
    Pool,
    Space,
    covariate_space,
    logit_space,
    score_space,
)
from causalgraph.estimators.matching.pairing import full_links, greedy_pairs, optimal_pairs
from causalgraph.estimators.method import Request
from causalgraph.estimators.scores import Scored, Task, fit_score, gauge_for, score_stage, scored
from causalgraph.models import Auto
from causalgraph.models.basis import Basis, as_names, read_terms
from causalgraph.models.fitted import Fitted
from causalgraph.models.glm import Glm, fit_glms
from causalgraph.models.model import AnyModel, Model, in_words, is_flexible
from causalgraph.values import FrozenDict

Distance = Literal["mahalanobis", "scaled", "propensity", "logit"]
# A match balances nothing if it leaves this share of the groups' difference, where that is beyond
# both chance (in standard errors) and the usual limit on a standardised difference (Austin 2009).
_LEFT, _BEYOND_CHANCE, _SMD_LIMIT = 0.75, 3, 0.1


@dataclass(frozen=True)
class Matching(AdjustingMethod):
    """Each row of the target is compared with its `k` nearest rows in the other group.

    `distance` is "mahalanobis", "scaled", "propensity" or "logit". With replacement, rows that tie
    share the weight; without, matching is greedy in order of the score, or `optimal`. `full` is
    optimal full matching, which uses every row. `exact` columns must agree, and `caliper` is the
    largest distance, or `{column: largest gap}`. Rows left without a match are dropped and
    counted. `bias_correction` adjusts each match by a linear regression.

    >>> data = pd.DataFrame(
    ...     {"x": [1, 1, 1, 2, 2, 2], "t": [1, 0, 0, 1, 0, 0], "y": [5, 1, 3, 9, 4, 6]}
    ... )
    >>> estimand = cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y")
    >>> effect = cg.estimate(estimand, data, cg.Matching(), target="att")
    >>> round(effect.value, 6), effect.pairs["control"].tolist()
    (3.5, [1, 2, 4, 5])
    """

    takes_many_arms: ClassVar[bool] = False
    streams: ClassVar[bool] = False

    distance: Distance = "mahalanobis"
    k: int = 1
    replace: bool = True
    optimal: bool = False
    caliper: float | Mapping[str, float] | None = None
    exact: Sequence[str] = ()
    bias_correction: bool = True
    propensity: AnyModel = Auto()  # noqa: RUF009
    full: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("distance", self.distance, get_args(Distance))
        require_whole("k", self.k, 1)
        if self.full and self.k > 1:
            raise MethodError("full=True finds each row's number of matches itself. Leave out k.")
        if self.optimal and self.replace and not self.full:
            raise MethodError(
                "optimal=True needs replace=False: with replacement, each row's nearest match is "
                "already the best."
            )
        object.__setattr__(self, "exact", as_names(self.exact, "exact"))
        if isinstance(self.caliper, Mapping):
            as_names(self.caliper, "caliper's columns")
            object.__setattr__(self, "caliper", FrozenDict(self.caliper))
        for width in self.caliper.values() if isinstance(self.caliper, Mapping) else [self.caliper]:
            is_width = isinstance(width, Real) and not isinstance(width, bool) and float(width) >= 0
            if not is_width and self.caliper is not None:
                raise MethodError(
                    "caliper must be a number from 0 up, or such a number for each of some "
                    f"columns, as in {{'age': 2}}, not {self.caliper!r}."
                )

    def default_target(self) -> str:
        return "ate" if self._reuses else "att"

    def score_model(self) -> AnyModel:
        """The model that gives distances or the greedy order, or that the user gave for overlap."""
        is_needed = self._is_on_score or not (self._reuses or self.optimal)
        return self.propensity if is_needed or self.propensity != Matching.propensity else None

    def describe(self) -> str:
        measure = {
            "mahalanobis": "Mahalanobis distance",
            "scaled": "Euclidean distance between standardised covariates",
            "propensity": f"scores from {in_words(self.propensity)}",
            "logit": f"the standardised logit of scores from {in_words(self.propensity)}",
        }[self.distance]
        if self.full:
            text = (
                "Optimal full matching put the rows in sets of one from a group and one or more "
                "from the other,"
            )
        else:
            order = "optimally" if self.optimal else "greedily"
            how, ties = (
                ("with", ", and any that tied,") if self.replace else (f"{order} without", "")
            )
            text = "Each row of the target was matched "
            text += f"{how} replacement to {self.k} of the other group{ties}"
        text += f" by {measure}, {self._rules}." if self._rules else f" by {measure}."
        corrected = "Remaining differences were corrected by linear regression."
        return f"{text} {corrected}" if self.bias_correction else text

    def fit(self, sample: Sample, request: Request) -> AdjustedFit:
        fit = super().fit(sample, request)
        assert isinstance(fit, MatchedFit)
        if self.full or (self.replace and self.k == 1) or not (found := _imbalance(fit)):
            return fit
        way_out = (
            "Set a caliper, as in Matching('logit', replace=False, caliper=0.2), or use "
            "Matching(full=True), or Matching() with replacement and k=1."
        )
        if self.bias_correction:
            text = f"{found} The estimate rests on the regression that corrects them. {way_out}"
            return replace(fit, caveats=(*fit.caveats, Caveat(text, "bias")))
        if any(support.is_lacking for support in fit.support()):  # no other match would do better
            return fit
        raise MethodError(f"{found} Their difference is not an adjusted effect. {way_out}")

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        self._require_sense(sample, task)
        if (model := self.score_model()) is None:
            fit = replace(self._match(sample, task, None), gauge=Auto(), eligible=sample)
        else:
            found = scored(sample, model, task)
            fit = self._match(found.sample, task, _exact(found)).scored(found)
        # Calipers and exact columns narrow the target, so positivity is judged on what they leave.
        return replace(fit, eligible=None) if self._rules else fit

    def _require_sense(self, sample: Sample, task: Task) -> None:
        if sample.is_streamed:
            raise streamed_error("Matching")
        if not self._reuses and task.target.arm is None:
            raise MethodError(
                f"Matching without replacement cannot give target={task.target.name!r}: the "
                "larger group would run out of matches. Use target='att', replace=True or "
                "full=True."
            )
        for name in [*self.exact, *self._widths]:
            if name not in sample.covariates:
                raise MethodError(
                    f"exact and caliper take columns of the adjustment set "
                    f"({listing(sample.covariates, 12) or 'it is empty'}), and {name!r} is not one."
                    f"{suggestion(name, sample.covariates)} To add it, pass adjust= to identify."
                )
            if name in sample.levels and self._widths.get(name):
                raise MethodError(
                    f"{name!r} holds categories, so a caliper has no meaning. List it in exact."
                )

    def _match(self, sample: Sample, task: Task, score: Fitted | None) -> ArmFit:
        block = sample.whole("Matching")
        scores = None if score is None else sample.gather(lambda b: chances(score, b)[1])
        if scores is None or not self._is_on_score:
            space = covariate_space(sample, block, whiten=self.distance == "mahalanobis")
        else:
            space = logit_space(scores) if self.distance == "logit" else score_space(scores)
        space = space.restricted(block, self.exact, self._widths, self._reach)
        terms = read_terms(None, sample.covariates)
        is_fitted = self._is_on_score and self._reuses and isinstance(self.propensity, Model)
        matched = Matched(
            sample,
            block,
            space,
            self._matches(sample, block, task, space, scores),
            Basis.of(terms, sample).untangled(sample) if self.bias_correction else None,
            scores if self._is_on_score else None,
            tuple(dict.fromkeys([*self.exact, *self._widths])),
            is_staged=is_fitted and not sample.has_gaps,
        )
        if (count := np.count_nonzero(matched.sizes)) < 2:
            gauge = fit_score(sample.pilot, gauge_for(self.propensity), task)
            if (support := support_of(sample, gauge, task.target)).unsupported == 1:
                raise support.refusal()
            raise OverlapError(
                f"Only {count} rows have a match {self._rules}, and no error can be measured from "
                "fewer than 2. Widen the caliper, or match exactly on fewer columns."
            )
        return self._fit(matched, task, score)

    def _matches(
        self, sample: Sample, block: Block, task: Task, space: Space, scores: Floats | None
    ) -> dict[int, Matches]:
        """The matches that each arm's donors give."""
        rows = [np.flatnonzero((block.t == arm) & (block.r > 0)) for arm in (0, 1)]
        arms, weight = [arm for arm in (0, 1) if arm != task.target.arm], block.w * block.r
        ranks = cache(partial(sample.ranks, task.seed, "Matching"))
        # With nothing to tell rows apart, any choice among them would only throw data away.
        if self._reuses or space.is_point:
            pools = [Pool.of(space, each) for each in rows]
            if not self.full:
                return {a: Matches.nearest(pools[1 - a], pools[a], self.k, weight) for a in arms}
            found = full_links(space, pools[0], pools[1], ranks())
            links = [Links(found.point, found.query, found.distance), found]
            return {a: Matches(pools[1 - a], pools[a], links[a], weight) for a in arms}
        (arm,) = arms
        if self.optimal or scores is None:
            pairs = optimal_pairs(space, rows[1 - arm], rows[arm], self.k, ranks())
        else:
            donors, hardest_first = Pool.of(space, rows[arm]), scores if arm else -scores
            pairs = greedy_pairs(space, rows[1 - arm], donors, self.k, hardest_first, ranks)
        return {arm: Matches.paired(space, *pairs, weight)}

    def _fit(self, matched: Matched, task: Task, score: Fitted | None) -> ArmFit:
        sample, block, sizes = matched.sample, matched.block, matched.sizes
        # A score on given terms is taken on trust, as by every other method; but rows of equal
        # score may differ in whatever decides their weights.
        is_trusted = self._is_on_score and not (
            is_flexible(self.propensity) or sample.is_weighted or sample.has_gaps
        )
        is_lost = (sizes == 0) & (task.target.weight(block) * block.r > 0)
        lost, short = np.count_nonzero(is_lost), np.count_nonzero((sizes > 0) & (sizes < self.k))
        match = f"{'a match' if self._reuses else 'a free match'} {self._rules}".strip()
        restriction = f"those that found {match} ({lost:,} unmatched rows dropped)"
        count = np.count_nonzero(sizes)
        note = f"{short:,} of the {count:,} matched rows have fewer than {self.k} matches."

        return MatchedFit(
            sample=sample.where(lambda block: ~matched.at(is_lost, block)) if lost else sample,
            task=task,
            matched=matched,
            values=np.array([mean.value for mean in matched.means]),
            parts=matched.parts,
            has_hc2=True,
            first_stages=(score_stage(score, task.target),) if score and matched.is_staged else (),
            # Without replacement the bias does not vanish in a large sample (Sävje 2022).
            is_restricted=self._reuses and not self.bias_correction,
            debiased=partial(matched.debiased, trusts_score=is_trusted),
            weights=lambda block: matched.at(matched.weights, block),
            tables={"pairs": matched.pairs},
            restrictions=(restriction,) if lost else (),
            notes=(note,) if short else (),
        )

    @property
    def _reuses(self) -> bool:
        """Whether a donor may serve several rows."""
        return self.replace or self.full

    @property
    def _is_on_score(self) -> bool:
        return self.distance in ("propensity", "logit")

    @property
    def _widths(self) -> Mapping[str, float]:
        """The caliper of each column that has one."""
        return self.caliper if isinstance(self.caliper, Mapping) else {}

    @property
    def _reach(self) -> float:
        """The largest distance of a match."""
        return np.inf if isinstance(self.caliper, Mapping | None) else float(self.caliper)

    @property
    def _rules(self) -> str:
        """What a match must satisfy, in words; empty if any row will do."""
        rules = [f"with the same {listing(self.exact)}"] if self.exact else []
        rules += [f"within {width:g} in {name}" for name, width in self._widths.items()]
        rules += [f"within a distance of {self._reach:g}"] if self._reach < np.inf else []
        return listing(rules)


def _imbalance(fit: MatchedFit) -> str:
    """A sentence if so many of the donors were used that nothing was balanced; else nothing."""
    matched, sample = fit.matched, fit.matched.sample
    sizes = np.array([effective_size(mean.weights) for mean in matched.means])
    if not sample.covariates or all(2 * sizes[a] < sample.counts[a] for a in matched.matches):
        return ""
    table = balance(sample, fit.sample, fit.weights, read_terms(None, sample.covariates))
    before, after = (table[f"smd_{when}"].abs() for when in ("before", "after"))
    limit = max(_SMD_LIMIT, _BEYOND_CHANCE * np.sqrt((1 / sizes).sum()))
    if not after.max() > limit or (after**2).sum() < _LEFT**2 * (before**2).sum():
        return ""
    term = str(after.idxmax())
    return (
        "The matches balance almost nothing, because they take most rows of the other group: "
        f"the standardised difference in {term} is {after[term]:.2f}, and was {before[term]:.2f}."
    )


def _exact(found: Scored) -> Fitted:
    """The score after one more step, since in a large sample its last digits decide the matches."""
    sample, score = found.sample, found.score
    if not isinstance(score, Glm) or score.corrects or sample.pilot.n == sample.n:
        return score
    (exact,) = fit_glms(sample, score.basis, [score.response], [score.coef], like=[score])
    return replace(score, coef=exact.coef)
