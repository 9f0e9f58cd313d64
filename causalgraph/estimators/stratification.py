"""Comparison within strata, averaged over the target: exact cells, or ranges of the score.

`Conditioning` is the adjustment formula itself. `Stratification` cuts the propensity score and fits
a regression inside each stratum (Imbens and Rubin 2015); a score equal to a cut goes below it. For
both, one pass gives the sums of every stratum, from which all are solved at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from causalgraph.data.block import (
    Array,
    Block,
    Floats,
    Ints,
    Keyed,
    Mask,
    in_arm,
    is_ones,
    sums_by,
    times,
)
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import Target, chances, log_odds
from causalgraph.diagnostics.positivity import separating_columns
from causalgraph.display.tables import Captioned
from causalgraph.errors import (
    Caveat,
    MethodError,
    OverlapError,
    listing,
    require_choice,
    require_whole,
    suggestion,
)
from causalgraph.estimators.adjustment import AdjustingMethod
from causalgraph.estimators.aipw import with_outcome_models
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.scores import Task, Trim, no_overlap, score_stage, scored
from causalgraph.inference.estimates import Parts
from causalgraph.models import Auto
from causalgraph.models.basis import NUMBER, Basis, features_of, whitener
from causalgraph.models.fitted import Fitted, Given
from causalgraph.models.model import AnyModel, in_words
from causalgraph.values import FrozenDict

Bins = int | Sequence[float]

_MOST_LEVELS_WITHIN = 60
_MOST_STRATA = 2000
_LEAST_IN_ARM = 4
_ROWS_PER_COEFFICIENT = 5
# Their places among a row's values, and so in a stratum's matrix of products.
_FEATURES, _ARM, _OUTCOME = slice(-2), -2, -1
_FINE_STRATA_ROWS = 1500  # from here on, "auto" strata leave no bias that matters


@dataclass(frozen=True)
class Conditioning(AdjustingMethod):
    """The difference of means within each cell of the adjustment set, averaged over the target.

    `bins` coarsens number columns: a count of equally filled bins for all of them, or for each
    named column a count or a list of edges. A bin is closed on the left.

    >>> cg.Conditioning(bins={"age": [30, 40]}).bins["age"]
    (30.0, 40.0)
    """

    bins: int | Mapping[str, Bins] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.bins, Mapping):
            checked = {name: _checked(name, bins) for name, bins in self.bins.items()}
            object.__setattr__(self, "bins", FrozenDict(checked))
        elif self.bins is not None:
            require_whole("bins, unless it is a dict by column,", self.bins, 2)

    def describe(self) -> str:
        cells = "exact cells" if self.bins is None else "coarsened cells"
        return (
            f"Mean outcomes were compared within {cells} of the adjustment set and averaged with "
            "the cells' shares of the target. The standard error includes the sampling of those "
            "shares."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        cells = _Cells(sample.covariates, self._edges(sample))
        count, target, centre = len(sample.arms), task.target, sample.centres[sample.outcome]

        def part(block: Block) -> Keyed:
            arm = in_arm(block, count)
            weight, y = arm * (block.w * block.r), block.y - centre
            columns = [target.weight(block)[None], arm * block.w, weight, weight * y]
            columns += [weight * y * y, (weight > 0).astype(float)]
            return Keyed(cells.keys(block), np.vstack(columns))

        keys, sums = sample.sum(part).sums()
        share, index = sums[0] / sums[0].sum(), pd.Index(keys)
        held, *by_arm = sums[1:].reshape(5, count, -1)
        weight, total, squares, rows = (each[: task.arms] for each in by_arm)
        if (is_empty := (share > 0) & (rows == 0).any(axis=0)).any():
            raise _empty_cells(sample, task, cells, keys, is_empty, share, held)
        weight = np.where(rows > 0, weight, 1)
        cell_means = total / weight
        means = cell_means @ share
        # HC2: a row hides a part of its variance in its cell's mean. One that is alone there hides
        # all, and is given the variance pooled over the other cells.
        factor, hc2 = share / weight, np.sqrt(rows / np.maximum(rows - 1, 1))
        within = (squares / weight - cell_means**2) * rows
        pooled = np.sqrt(within.sum(axis=1).clip(0) / (rows - 1).clip(0).sum(axis=1).clip(1))
        chances, size = held[1:] / held.sum(axis=0), sums[0].sum()

        def place(block: Block) -> Ints:
            return block.remembered(cells, lambda: index.get_indexer(pd.Index(cells.keys(block))))

        def weights(block: Block) -> Floats:
            return in_arm(block, task.arms) * factor[:, place(block)] * (block.w * block.r)  # type: ignore[no-any-return]

        def parts(block: Block) -> Parts:
            cell, own = place(block), weights(block)
            predicted = cell_means[:, cell]
            gaps, is_alone = predicted - means[:, None], (rows[:, cell] == 1) & (own > 0)
            residual = (block.y - centre - predicted) * hc2[:, cell]
            residual = np.where(is_alone, np.copysign(pooled[:, None], gaps), residual)
            return Parts(own * residual, np.where(is_alone, 0, gaps * target.weight(block) / size))

        return ArmFit(
            sample=sample,
            task=task,
            values=means + centre,
            parts=parts,
            has_hc2=True,
            weights=lambda block: weights(block).sum(axis=0),
            score=Given(lambda block: chances[:, place(block)]),
            # Within a bin the groups can still part, which the cells' own shares would not show.
            gauge=Auto() if cells.edges else None,
        )

    def _edges(self, sample: Sample) -> dict[str, Floats]:
        numbers = [name for name in sample.covariates if name not in sample.levels]
        bins = self.bins if isinstance(self.bins, Mapping) else dict.fromkeys(numbers, self.bins)
        edges = {}
        for name, given in bins.items():
            if name not in numbers:
                raise MethodError(
                    f"bins names {name!r}, which is not a number column of the adjustment set "
                    f"({listing(numbers) or 'there is none'}).{suggestion(name, numbers)}"
                )
            if isinstance(given, Sequence):
                edges[name] = np.array(given)
            elif given is not None:
                edges[name] = _equal_bins(sample, name, given)
        return edges


def _checked(name: str, bins: Any) -> Bins:
    if isinstance(bins, Integral):
        require_whole(f"The number of bins for {name!r}", bins, 2)
        return int(bins)
    edges = np.atleast_1d(bins)
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or np.isnan(edges).any():
        raise MethodError(
            f"The bins for {name!r} must be a count or a list of edges, not {bins!r}."
        )
    return tuple(np.unique(edges).astype(float).tolist())


def _equal_bins(sample: Sample, name: str, count: int) -> Floats:
    values = sample.for_quantiles().gather(lambda block: block.columns[name])
    if len(distinct := pd.unique(values)) <= count:
        return np.sort(distinct)
    return np.unique(np.quantile(values, np.arange(1, count) / count, method="higher"))


@dataclass(frozen=True, eq=False)
class _Cells:
    columns: Sequence[str]
    edges: Mapping[str, Floats]

    def values(self, block: Block, name: str) -> Array:
        values = block.columns[name]
        return np.searchsorted(self.edges[name], values, "right") if name in self.edges else values

    def keys(self, block: Block) -> Ints:
        keys = np.zeros(len(block), np.uint64)
        for name in self.columns:
            keys = pd.util.hash_array(keys ^ (self.values(block, name) + 0.0).view(np.uint64))
        return keys

    def in_words(self, block: Block, sample: Sample, name: str) -> str:
        value = self.values(block, name)[0]
        if name in self.edges:
            low, high = [-np.inf, *self.edges[name], np.inf][value : value + 2]
            return f"{low:g} <= {name} < {high:g}"
        return f"{name} = {sample.levels[name][value] if name in sample.levels else f'{value:g}'}"


def _empty_cells(
    sample: Sample,
    task: Task,
    cells: _Cells,
    keys: Ints,
    is_empty: Mask,
    share: Floats,
    held: Floats,
) -> OverlapError:
    worst = keys[np.argmax(share * is_empty)]
    row = sample.where(lambda block: cells.keys(block) == worst).pilot.whole("Conditioning")
    example = listing([cells.in_words(row, sample, name) for name in sample.covariates], 12)
    ways = [
        f"target={name!r}"
        for name, own in [("att", 1), ("atc", 0)]
        if name != task.target.name and held[1 - own][held[own] > 0].all()
    ]
    pilot = sample.pilot.whole("Conditioning")
    values = {name: len(np.unique(cells.values(pilot, name))) for name in sample.covariates}
    finest = max(values, key=values.__getitem__)
    coarser = (
        f"bins={{{finest!r}: 5}}" if values[finest] > 5 and finest not in sample.levels else "bins="
    )
    return OverlapError(
        f"{is_empty.sum():,} of the cells, with {share @ is_empty:.0%} of the target's rows, lack "
        f"one of the groups, such as the cell {example}. The groups are separated most by "
        f"{listing(separating_columns(sample.pilot))}, and the cells are cut finest by {finest}. "
        f"Use wider cells with {coarser}, or "
        f"{' or '.join([*ways, 'a method with a model, such as DoublyRobust'])}."
    )


@dataclass(frozen=True)
class Stratification(AdjustingMethod):
    """Effects within strata of the score, averaged with the strata's shares of the target.

    `strata` is a count, "auto" (more as the sample grows) or "adaptive" (Imbens and Rubin's
    median splits). `adjust` adds a linear regression on the covariates within each stratum.

    >>> cg.Stratification(strata=5, adjust=False).name
    'stratification'
    """

    takes_many_arms: ClassVar[bool] = False

    strata: int | Literal["auto", "adaptive"] = "auto"
    adjust: bool = True
    propensity: AnyModel = Auto()  # noqa: RUF009
    trim: Trim = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.strata, str):
            require_choice("strata", self.strata, ("auto", "adaptive"))
            return
        require_whole("strata", self.strata, 1)
        if self.strata > _MOST_STRATA:
            raise MethodError(
                f"The limit is {_MOST_STRATA:,} strata. Ask for fewer, or for 'auto'."
            )

    def describe(self) -> str:
        within = (
            "by linear regression on the covariates" if self.adjust else "as differences of means"
        )
        return (
            f"Rows were stratified on scores from {in_words(self.propensity)}. Effects were "
            f"estimated within strata {within}, and averaged with their shares of the target."
        )

    def fit_arms(self, sample: Sample, task: Task) -> ArmFit:
        found = scored(sample, self.propensity, task, self.trim)
        sample, score = found.sample, found.score
        columns = sample.covariates if self.adjust else ()
        wide = [name for name in columns if len(sample.levels.get(name, ())) > _MOST_LEVELS_WITHIN]
        features = [f for name in columns if name not in wide for f in features_of((name,), sample)]
        # The arm and the outcome come last, and then copies to fill up: BLAS likes rows in fours.
        features += [((sample.treatment, 1),), ((sample.outcome, NUMBER),)]
        width = 1 + len(features)
        basis = Basis((), (*features, *features[-1:] * (-width % 4)), sample.centres)
        ranked, order = _ranked(sample.for_quantiles(), score)
        # Rows that are alike get scores that differ by rounding, and must stay together.
        cuts = self._cuts(sample, ranked, task.target)
        cuts = np.unique(cuts + 1e-9 * cuts * (1 - cuts) + 1e-15)
        cuts = _filled(cuts, ranked) if self.strata == "auto" else cuts
        strata = _Strata(score, cuts, basis, width, sample.spare_name("stratum"))
        fit = self._fit(strata.sorted(sample, ranked.y, order), task, strata)
        if not self.is_textbook:
            # Such a score balances bends that the regressions miss, which the error must credit.
            fit = replace(fit, first_stages=(score_stage(score, task.target),))
            if self.strata == "auto" and sample.n < _FINE_STRATA_ROWS:
                fit = replace(fit, debiased=with_outcome_models)
        notes = [
            f"{name} has too many levels to adjust for within strata; the score does."
            for name in wide
        ]
        return replace(fit, notes=(*fit.notes, *notes)).scored(found)

    def _cuts(self, sample: Sample, ranked: Block, target: Target) -> Floats:
        scores, weight = ranked.y, target.weight(ranked)
        if self.strata == "adaptive":
            return _adaptive_cuts(scores, ranked.t == 1, len(sample.informative) + 1)
        if self.strata != "auto":
            return _quantiles(scores, weight, np.arange(1, self.strata) / self.strata)
        # A stratum's bias grows with its width in log odds, so thin tails get more than their
        # share: spacing cuts by the cube root of the density leaves the least (as in quantisation).
        count = _growing_count(sample, target, 2 + (len(sample.informative) if self.adjust else 0))
        grid = _quantiles(scores, weight, (np.arange(8 * count) + 0.5) / (8 * count))
        length = np.append(0, np.cumsum(np.diff(log_odds(grid)).clip(0) ** (2 / 3)))
        return np.asarray(np.interp(np.arange(1, count) / count * length[-1], length, grid))

    def _fit(self, sample: Sample, task: Task, strata: _Strata) -> ArmFit:
        (products, everyone, rows), target = sample.sum(strata.sums), task.target
        whole, treated = everyone[:, 0, _FEATURES], everyone[:, _ARM, _FEATURES]
        totals = {None: whole, 0: whole - treated, 1: treated}[target.arm]
        is_kept = rows.min(axis=1) > 0
        wanted = totals[:, 0] * (totals[:, 0] > 1e-12 * whole[:, 0])  # less is rounding
        if not (size := wanted @ is_kept):
            why = f"none of the {len(is_kept):,} strata holds both, and fewer strata might"
            raise no_overlap(sample, strata.score, task, why)
        products = np.where(is_kept[:, None, None], products, np.eye(len(products[0])))
        fitted = _Regressions.of(strata, products, totals * is_kept[:, None] / size, rows)
        # With given terms and strata the error takes their shares as known, as in other tools.
        is_given = self.strata != "auto" and self.is_textbook
        has_fixed_shares = is_given and not (sample.is_weighted or sample.is_clustered)

        def parts(block: Block) -> Parts:
            residual, covariate = fitted.influences(block)
            if has_fixed_shares:
                covariate[1] = covariate[0]
            covariate *= target.weight(block) / size
            return Parts(residual, covariate)

        thin = np.count_nonzero(fitted.is_thin & is_kept)
        note = f"{thin} strata are too thin for a regression, and compare means."
        fit = ArmFit(
            sample=sample,
            task=task,
            values=fitted.means + sample.centres[sample.outcome],
            parts=parts,
            has_hc2=True,
            weights=fitted.weights,
            notes=(note,) if thin else (),
            tables={"strata": partial(fitted.table, sample)},
        )
        if not (is_lost := ~is_kept & (wanted > 0)).any():
            return fit
        rest = sample.where(lambda block: ~is_lost[strata.of(block)])
        lost = f"{listing(np.flatnonzero(is_lost) + 1)}: {sample.n - rest.n:,} rows"
        share = 1 - size / wanted.sum()
        text = f"{share:.1%} of the target is left out, in strata that lack an arm."
        return replace(
            fit,
            sample=rest,
            restrictions=(f"leaving out the strata that lack an arm ({lost})",),
            caveats=(Caveat(text, "positivity"),),
        )


def _ranked(sample: Sample, score: Fitted) -> tuple[Block, Ints]:
    """The rows in order of their scores, which take the place of the outcome; and that order."""

    def narrowed(block: Block) -> list[Block]:
        columns = {sample.treatment: block.t, sample.outcome: chances(score, block)[1]}
        return [replace(block, columns=columns, memo={})]

    block = Block.join(sample.sum(narrowed))
    order = np.argsort(block.y)
    return block.take(order), order


def _quantiles(scores: Floats, weight: Floats, shares: Floats) -> Floats:
    """Interpolated quantiles of sorted scores, in which a row of weight 2 takes twice the room."""
    place = np.arange(len(scores), dtype=float)
    if not is_ones(weight):
        scores, weight = (each.compress(weight > 0) for each in (scores, weight))
        # Tied rows share their weight, so that their order cannot matter.
        tie = np.append(0, np.cumsum(scores[1:] > scores[:-1] * (1 + 1e-12)))
        weight = (np.bincount(tie, weight) / np.bincount(tie))[tie]
        place = np.cumsum(weight) - (weight + weight[0]) / 2
    return np.asarray(np.interp(shares * place[-1], place, scores))


def _growing_count(sample: Sample, target: Target, coefficients: int) -> int:
    """More strata leave less bias; this many shrink it faster than the standard error."""
    # Unequal sampling weights leave fewer rows in effect, and each thin stratum adds its own bias.
    total, squares = sample.sum(lambda b: (b.w.sum(), b.w @ b.w)) if sample.is_weighted else (1, 0)
    smaller, evenness = sample.counts.min(), total**2 / squares / sample.n if squares else 1
    members = sample.n if target.arm is None else 2 * sample.counts[target.arm]
    most = min(members, sample.n) // (_ROWS_PER_COEFFICIENT * coefficients)
    return int(np.clip(min(round(smaller**0.42 * evenness**1.5), most), 1, _MOST_STRATA // 4))


def _filled(cuts: Floats, ranked: Block) -> Floats:
    """The cuts, less those that would leave a stratum with hardly any recorded rows of one arm."""
    ends, is_recorded = [*ranked.y.searchsorted(cuts, "right"), len(ranked)], ranked.r > 0
    by_arm = (np.flatnonzero((ranked.t == arm) & is_recorded).searchsorted(ends) for arm in (0, 1))
    *below, (controls, treated) = np.transpose([*by_arm]).tolist()
    kept, used = [], (0, 0)
    for cut, (a, b) in zip(cuts, below, strict=True):
        if min(a - used[0], b - used[1], controls - a, treated - b) >= _LEAST_IN_ARM:
            kept.append(cut)
            used = a, b
    return np.array(kept)


def _adaptive_cuts(scores: Floats, is_treated: Mask, least: int) -> Floats:
    """Halve each block while its arms differ in log odds (Imbens and Rubin 2015)."""
    odds = log_odds(scores)
    cuts: list[float] = []
    blocks = [(0, len(scores))]
    while blocks and len(cuts) < _MOST_STRATA - 1:
        start, stop = blocks.pop(0)
        median = scores[(start + stop) // 2]
        first = int(scores.searchsorted(median * (1 - 1e-12), "left"))
        after = int(scores.searchsorted(median * (1 + 1e-12), "right"))
        halves = is_treated[start:first], is_treated[first:stop]
        if min(min(half.sum(), (~half).sum()) for half in halves) < max(least, 2):
            continue
        one, other = (odds[start:stop][is_treated[start:stop] == each] for each in (True, False))
        se = np.sqrt(one.var(ddof=1) / len(one) + other.var(ddof=1) / len(other))
        if one.mean() - other.mean() > 1.96 * se and after < stop:
            cuts.append(median)
            blocks += [(start, after), (first, stop)]
    return np.array(cuts)


@dataclass(frozen=True, eq=False)
class _Strata:
    """Sums and products by stratum. They take rows in any order, and are quick on sorted ones."""

    score: Fitted
    cuts: Floats
    basis: Basis  # its first `width` features are a row's values
    width: int
    column: str  # where a sorted block keeps its rows' strata

    def of(self, block: Block) -> Ints:
        """Each row's stratum."""
        if self.column in block.columns:
            return block.columns[self.column]
        return self.cuts.searchsorted(chances(self.score, block)[1])  # type: ignore[no-any-return]

    def cells(self, block: Block) -> Ints:
        """Each row's place in a table of strata by arms."""
        return 2 * self.of(block) + block.t

    def sorted(self, sample: Sample, scores: Floats, order: Ints) -> Sample:
        """The rows in the `order` that gives these sorted scores; a stream's, block by block."""

        def by_stratum(block: Block) -> Block:
            strata = self.cuts.searchsorted(chances(self.score, block)[1]).astype(np.int16)
            return block.with_column(self.column, strata).take(np.argsort(strata, kind="stable"))

        if sample.is_streamed:
            return sample.map(by_stratum)
        block = sample.whole("Stratification")
        # Copying brings a column into the cache, which halves the time of the scattered reads.
        columns = {name: values.copy().take(order) for name, values in block.columns.items()}
        sizes = np.diff([0, *scores.searchsorted(self.cuts, "right"), len(scores)])
        columns[self.column] = np.arange(len(sizes), dtype=np.int16).repeat(sizes)
        return sample.with_rows(replace(replace(block, columns={}).take(order), columns=columns))

    def sums(self, block: Block) -> tuple[Floats, Floats, Ints]:
        """By stratum: the products over recorded rows and over all; each arm's recorded rows."""
        values, count = self._values(block), len(self.cuts) + 1

        def products(weight: Floats) -> Floats:
            scaled = values if is_ones(weight) else values * np.sqrt(weight)
            found = np.zeros((count, len(values), len(values)))
            for stratum, run in self._runs(block):
                found[stratum] += scaled[:, run] @ scaled[:, run].T
            return found[:, : self.width, : self.width]

        everyone, has_gaps = products(block.w), not is_ones(block.r)
        cells = self.cells(block)[block.r > 0 if has_gaps else slice(None)]
        rows = np.bincount(cells, minlength=2 * count).reshape(count, 2)
        return products(block.w * block.r) if has_gaps else everyone, everyone, rows

    def combined(self, block: Block, coef: Floats) -> Floats:
        """Linear combinations of each row's values, by its own stratum's rows of `coef`."""
        values, found = self._values(block), np.empty((coef.shape[1], len(block)))
        for stratum, run in self._runs(block):
            np.matmul(coef[stratum], values[: self.width, run], out=found[:, run])
        return found

    def _values(self, block: Block) -> Floats:
        return self.basis.design(block.afresh()).dense  # what holds the outcome is not remembered

    def _runs(self, block: Block) -> Iterator[tuple[int, slice]]:
        """Each run of rows that share a stratum."""
        strata = self.of(block)
        changes = np.flatnonzero(strata[1:] != strata[:-1]) + 1
        for start, stop in pairwise([0, *changes.tolist(), len(block)]):
            yield strata[start], slice(start, stop)


@dataclass(frozen=True, eq=False)
class _Regressions:
    """Each stratum's regression, by way of the arm's and the outcome's residuals."""

    strata: _Strata
    rows: Ints  # [stratum, arm]
    shares: Floats  # of the target
    effects: Floats
    is_thin: Mask  # too thin for a regression, so it compares plain means
    means: Floats  # of the target under each arm, about the centre
    factors: Floats  # [stratum, arm]: what weights the arm up to the stratum's share
    leverage: Floats  # [stratum, arm]: about that of a row of weight 1
    # [stratum, 5, value]: what gives a row's residual, its pull on each of the two means, and its
    # prediction for each less that mean.
    coef: Floats

    @staticmethod
    def of(strata: _Strata, products: Floats, totals: Floats, rows: Ints) -> _Regressions:
        """The solution, where `totals` are each stratum's part of the target's mean features."""
        arm, outcome = products[:, _ARM, _FEATURES], products[:, _OUTCOME, _FEATURES]
        axes, shares = whitener(products[:, _FEATURES, _FEATURES]), totals[:, 0]
        slopes = axes.any(axis=1).sum(axis=1) - 1
        explained = (arm[:, None] @ axes)[:, 0] ** 2
        plain = products[:, _ARM, _ARM] - explained[:, 0]
        spread = plain - explained[:, 1:].sum(axis=1)  # the arm's sum of squares, given the rest
        is_thin = (slopes > 0) & ((rows.sum(axis=1) <= slopes + 2) | (spread < 1e-8 * plain))
        axes[is_thin, :, 1:], slopes[is_thin], spread[is_thin] = 0, 0, plain[is_thin]
        solved = np.stack([outcome, arm, totals], axis=1) @ axes @ axes.mT
        of_outcome, of_arm, pull = np.pad(solved, [(0, 0), (0, 0), (0, 2)]).swapaxes(0, 1)
        one, t, y = np.eye(len(products[0]))[[0, _ARM, _OUTCOME]]
        on_effect = (t - of_arm) / spread[:, None]
        effects = np.vecdot(on_effect, products[:, _OUTCOME])
        control = of_outcome - effects[:, None] * of_arm
        means = np.vdot(totals, control[:, _FEATURES]) + np.array([0, shares @ effects])
        on_control = pull - np.vecdot(totals, of_arm[:, _FEATURES])[:, None] * on_effect
        coef = [
            y - control - np.outer(effects, t),
            on_control,
            on_control + shares[:, None] * on_effect,
            control - means[0] * one,
            control + np.outer(effects - means[1], one),
        ]
        whole, treated = products[:, :1, 0], products[:, :1, _ARM]
        by_arm = 1 / np.maximum(np.hstack([whole - treated, treated]), 1e-300)
        leverage = by_arm + (1 - np.minimum(by_arm, 1)) * slopes[:, None] / whole
        factors = shares[:, None] * by_arm
        return _Regressions(
            strata, rows, shares, effects, is_thin, means, factors, leverage, np.stack(coef, axis=1)
        )

    def weights(self, block: Block) -> Floats:
        """Each row's weight in its arm."""
        return times(self.factors.take(self.strata.cells(block)), times(block.w, block.r))

    def influences(self, block: Block) -> tuple[Floats, Floats]:
        """Each row's influence on the means through its outcome, and its centred predictions."""
        found, weight = self.strata.combined(block, self.coef), times(block.w, block.r)
        hat = times(self.leverage.take(self.strata.cells(block)), weight).clip(0, 0.8)
        found[1:3] *= times(found[0], weight) / np.sqrt(1 - hat)
        return found[1:3], found[3:]

    def table(self, sample: Sample) -> pd.DataFrame:
        """Each stratum's scores, rows and effect."""
        shares, edges = self.shares, [0, *self.strata.cuts, 1]

        def part(block: Block) -> Floats:
            squares = np.diff(self.influences(block)[0], axis=0) ** 2
            return sums_by(self.strata.of(block), squares, len(shares))

        columns = {
            "score_from": edges[:-1],
            "score_to": edges[1:],
            "n_treated": self.rows[:, 1],
            "n_control": self.rows[:, 0],
            "share": shares,
            "value": np.where(self.rows.all(axis=1), self.effects, np.nan),
            "se": np.sqrt(sample.sum(part)[0]) / np.where(shares > 0, shares, np.nan),
        }
        frame = pd.DataFrame(columns, pd.RangeIndex(1, len(shares) + 1, name="stratum"))
        caption = (
            "share is of the target. value is a difference; a stratum without one lacks an arm."
        )
        return Captioned(frame.iloc[np.flatnonzero(self.rows.any(axis=1))], caption)
