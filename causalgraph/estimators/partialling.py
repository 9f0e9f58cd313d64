"""Partialling out: what is left of some columns once the covariates are held fixed.

Each nuisance model supplies terms: those that it was given or that it chose, or else its held-out
predictions. Every column is then regressed on all of the terms, which is the double selection of
Belloni, Chernozhukov and Hansen (2014). So a slope between residuals is a least-squares
coefficient, and is right if either column's model is. Wide categories are absorbed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.data.strata import SCRAMBLE
from causalgraph.diagnostics.chances import treatment_response
from causalgraph.diagnostics.positivity import Support
from causalgraph.display.text import number
from causalgraph.errors import Caveat, DataError, OverlapError, advised, listing
from causalgraph.estimators.method import Options
from causalgraph.inference.covariance import Covariance, cluster_ways, sandwich
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.intervals import Interval, wald
from causalgraph.models import Linear, Logit, Spline
from causalgraph.models.basis import Basis, Term, read_terms
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, summarise
from causalgraph.models.fixed_effects import ByLevel, FixedEffects, crossings
from causalgraph.models.model import AnyModel, Frozen, Model, Plain, fit_models, is_flexible

Columns = Mapping[str, ByRow]  # by the names that messages use

_MOST_INDICATORS = 12  # a category with more levels is absorbed
# A model sees a wide category, and so can find its interactions, only within both limits.
_MOST_MODELLED_LEVELS, _ROWS_PER_MODELLED_LEVEL = 100, 50
_REDUNDANT = 1e-11  # a share of a term's sum of squares that is only rounding
_ONE_UNIT = 1.002  # effective clusters, when one of them has a leverage of 0.999
_GAUGE_ROWS, _LEAST_GAUGE_ROWS = 20_000, 20
_FEW_DF = 50  # with fewer, a textbook standard error is too short for a Wald interval


class Nuisance(NamedTuple):
    """A model, and the columns that it predicts from the covariates."""

    model: AnyModel
    columns: Columns
    is_binary: bool = False  # there is one column, of 0 and 1


@dataclass(frozen=True, eq=False)
class Controls:
    """What a regression holds fixed: an intercept, some terms, and the absorbed categories."""

    terms: tuple[ByRow, ...]
    absorbed: tuple[str, ...]
    given: tuple[str, ...] = ()  # the names of the terms that no model chose
    fits: Mapping[str, Fitted] = field(default_factory=dict)  # that chose terms, by their column

    def design(self, block: Block, *more: Floats) -> Floats:
        """The intercept and the terms, by rows, and then `more`."""
        return np.vstack([np.ones(len(block)), *(each(block) for each in self.terms), *more])


@dataclass(frozen=True, eq=False)
class Residuals:
    """Some columns net of the controls, by weighted least squares. Call it on a block."""

    controls: Controls
    columns: ByRow
    coef: Floats  # [column, term]
    effects: Mapping[str, Floats]  # for each absorbed category, [column, level]
    squares: Floats  # the columns' own sums of squares
    within: Floats  # their sums of products, net of the intercept and the fixed effects
    products: Floats  # and net of all controls
    rows: int  # those with an outcome, less the singletons
    rank: int  # the independent controls, less those that singletons use up
    unnested: int  # the same, less the fixed effects that are nested in the clusters
    singletons: int  # rows that are alone in a level, and so are fitted exactly

    def __call__(self, block: Block) -> Floats:
        return block.remembered(
            self, lambda: self.less_effects(block) - self.coef @ self.controls.design(block)
        )

    def less_effects(self, block: Block) -> Floats:
        """The columns less their fixed effects, with what the terms explain left in."""
        found = self.columns(block)
        for name, effects in self.effects.items():
            found = found - effects.take(block.columns[name], axis=1)
        return found

    def model_of(self, at: int, name: str) -> Fitted:
        """The nuisance model of a column: the fit that chose terms for it, or else this one."""
        return self.controls.fits.get(name) or _Projection(self, at, name)

    def small_sample_factor(self, slopes: int, sample: Sample | None = None) -> float:
        """The factor of HC1, or that of CR1 beside G / (G - 1), with so many more coefficients.

        A survey's linearised variance has none, unless wide fixed effects use up its rows.
        """
        if sample and sample.design and sample.design.strata and not self._wide:
            return 1.0
        if sample and sample.is_clustered:
            return (self.rows - 1) / (self.rows - self.unnested - slopes)
        return self.rows / (self.rows - self.rank - slopes)

    def require_spare_rows(self, slopes: int) -> None:
        """Raise if no error can be measured beside so many more coefficients."""
        if self.rows < self.rank + slopes + 2:
            wide = self.controls.absorbed[:1] if self.singletons > self.rows else ()
            raise DataError(
                f"{self.rows + self.singletons:,} rows are too few to measure an error beside "
                f"{self.rank + self.singletons + slopes:,} coefficients. Add rows, or group rare "
                "levels."
                + "".join(f" If {n!r} is a row identifier, take it out of the graph." for n in wide)
            )

    @property
    def _wide(self) -> dict[str, int]:
        levels = {name: each.shape[1] for name, each in self.effects.items()}
        return {name: count for name, count in levels.items() if count > _MOST_INDICATORS}

    def notes(self) -> tuple[str, ...]:
        """What a reader should know of the fixed effects."""
        sizes = [f"{name} ({count:,} levels)" for name, count in self._wide.items()]
        alone = f" {self.singletons:,} rows are alone in their level, and so carry no weight."
        if self.singletons == 1:
            alone = " 1 row is alone in its level, and so carries no weight."
        text = f"Fixed effects were absorbed for {listing(sizes)}.{alone * bool(self.singletons)}"
        return (text,) if sizes else ()


@dataclass(frozen=True, eq=False)
class _Projection(Fitted):
    """One column's least-squares fit on the controls."""

    left: Residuals
    at: int
    name: str

    def predict(self, block: Block) -> Floats:
        return (self.left.columns(block) - self.left(block))[[self.at]]

    def held_out(self) -> Fitted:
        """Leaving each row out, if it had the mean leverage (Craven and Wahba 1979)."""
        left, excess = self.left, self.left.small_sample_factor(0) - 1
        return Given(lambda block: self.predict(block) - excess * left(block)[self.at])

    def summary(self, sample: Sample) -> Summary:
        values = partial(_row, self.left.columns, self.at)
        response = Response(self.name, Family(), values, weight=weight_of)
        terms = ", ".join(self.left.controls.given) or "a constant"
        return summarise(self, response, terms, sample)


class Decided(Support):
    """The share of a column's variance that the covariates decide, in the place of positivity."""

    @staticmethod
    def of(share: float, sample: Sample, names: Sequence[str], way_out: str) -> Decided:
        """The support of columns that are decided so far."""
        finding = (
            f"The covariates ({listing(sample.covariates)}) decide {share:.1%} of the variance of "
            f"{listing(map(repr, names))}"
        )
        # Past the first, a model's small errors are much of what is left; past the second, all.
        return Decided(share, finding, way_out=way_out, limits=(0.95, 0.99))

    def caveat(self) -> Caveat:
        return Caveat(f"{self.finding}, so the estimate leans on the models.", "positivity")

    def refusal(self, way_out: str = "") -> OverlapError:
        return OverlapError(f"{self.finding}, so the two cannot be told apart. {self.way_out}")


def decided_by_a_logit(sample: Sample) -> float:
    """The share of the variance of a treatment of two arms that a logit explains.

    A threshold can decide a treatment exactly, and still leave residuals from lines or trees.
    """
    rows = modelled(sample).pilot.thinned(_GAUGE_ROWS)
    terms = sum(len(rows.levels.get(name, "1")) for name in rows.covariates)
    # Fewer rows than twice the terms are separated by chance (Cover 1965).
    if not terms or rows.counts.min() < 2 * terms + _LEAST_GAUGE_ROWS:
        return 0.0
    (score,) = fit_models(Logit(), rows, [treatment_response(rows)], "propensity")
    left, total = rows.sum(lambda b: (b.w @ (b.t - score.predict(b)[0]) ** 2, b.w.sum()))
    return float(1 - left / total / rows.shares.prod())


def numbered_units(sample: Sample, options: Options) -> tuple[Caveat, ...]:
    """A caveat for each column of clusters that given terms would hold fixed as an amount."""
    return tuple(
        Caveat(
            advised(
                f"{name} labels the clusters, but is adjusted for as an amount.",
                f" Pass categorical={[name]} for its fixed effects, or else amounts={[name]}.",
            ),
            "bias",
        )
        for name in options.clusters
        if name in sample.covariates and name not in (*sample.levels, *options.amounts)
    )


def weight_of(block: Block) -> Floats:
    """Each row's weight in the regressions: 0 if its outcome is missing."""
    return block.w * block.r


def unmodelled(sample: Sample) -> list[str]:
    """The categories that are too wide for a nuisance model, and can only be absorbed."""
    most = max(min(_MOST_MODELLED_LEVELS, sample.n / _ROWS_PER_MODELLED_LEVEL), _MOST_INDICATORS)
    return [name for name in sample.covariates if len(sample.levels.get(name, ())) > most]


def modelled(sample: Sample) -> Sample:
    """The sample with only the covariates that a nuisance model can take."""
    wide = unmodelled(sample)
    kept = tuple(name for name in sample.covariates if name not in wide)
    return replace(sample, covariates=kept) if wide else sample


def choose_controls(sample: Sample, nuisances: Sequence[Nuisance], seed: int = 0) -> Controls:
    """The terms of all the models.

    Beside fixed effects that it cannot see, a model predicts its column less a first estimate of
    them: one step of backfitting. Splines stay among the terms, since the fixed effects take up
    part of any bend and would hide it from the model.
    """
    wide, seen = unmodelled(sample), modelled(sample)
    given: list[Term] = []
    for model, *_ in nuisances:
        if isinstance(model, Plain):
            given += read_terms(model.terms, sample.covariates)
        else:
            given += [(name,) for name in sample.covariates if wide or name in sample.levels]
    controls = _of_terms(list(dict.fromkeys(given)), sample)
    fitted = [each for each in nuisances if not isinstance(each.model, Linear)]
    if not fitted or not seen.covariates:
        return controls

    columns: Columns = {name: values for each in fitted for name, values in each.columns.items()}
    if wide and is_flexible(*(each.model for each in fitted)):
        first = Nuisance(Spline(), _less_effects(sample, controls, columns))
        controls = replace(_with_model(controls, seen, first, seed), fits={})
        columns = _less_effects(sample, controls, columns)
    for each in fitted:
        if not (each.is_binary and _classifies(each.model, by_choice=not wide)):
            each = Nuisance(each.model, {name: columns[name] for name in each.columns})
        controls = _with_model(controls, seen, each, seed)
    return controls


def partial_out(sample: Sample, controls: Controls, columns: ByRow, count: int) -> Residuals:
    """Regress `count` columns, which should be roughly centred, on the controls."""
    sizes = {name: len(sample.levels[name]) for name in controls.absorbed}

    def part(block: Block) -> tuple[Any, ...]:
        design, weight = controls.design(block, columns(block)), weight_of(block)
        weighted = design * weight
        by_level = tuple(ByLevel(block.columns[n], weighted, size) for n, size in sizes.items())
        return weighted @ design.T, by_level, crossings(block, sizes, weight)

    gram, by_level, crossed = sample.sum(part)
    sums = {name: each.sums() for name, each in zip(sizes, by_level, strict=True)}
    fixed = FixedEffects(
        {name: each[0] for name, each in sums.items()},
        {pair: each.matrix() for pair, each in zip(combinations(sizes, 2), crossed, strict=True)},
    )
    effects = fixed.solve(sums, np.diag(gram)) if sizes else {}
    within = gram - sum(sums[name] @ effects[name].T for name in sizes)
    total = gram - np.outer(gram[0], gram[0]) / gram[0, 0]

    terms, own = slice(None, -count), slice(-count, None)
    axes = orthonormal(within[terms, terms], np.diag(gram)[terms])
    along = within[own, terms] @ axes
    coef = along @ axes.T
    return Residuals(
        controls,
        columns,
        coef,
        {name: each[own] - coef @ each[terms] for name, each in effects.items()},
        np.diag(gram)[own],
        (within if sizes else total)[own, own],
        within[own, own] - along @ along.T,
        *_counts(sample, fixed, axes.shape[1]),
    )


def orthonormal(products: Floats, squares: Floats) -> Floats:
    """Orthonormal combinations of some residuals, from their sums of products.

    Those that are only rounding, beside the original sums of `squares`, are left out.
    """
    scale = np.divide(1, np.sqrt(np.abs(squares)), np.zeros(len(squares)), where=squares > 0)
    shares, vectors = np.linalg.eigh(products * np.outer(scale, scale))
    kept = shares > _REDUNDANT
    return scale[:, None] * vectors[:, kept] / np.sqrt(shares[kept])  # type: ignore[no-any-return]


def slope_covariance(estimates: Estimates, factor: float, *, corrected: bool = False) -> Covariance:
    """HC1 or CR1, or if `corrected` HC2 or CR2, of estimates whose weights are their leverages."""
    found = sandwich(estimates, corrected=corrected, by_leverage=True)
    if found.clusters and found.effective_units[0] < _ONE_UNIT:
        raise DataError(
            "All the variation that the estimate rests on lies in a single cluster, so its error "
            "cannot be measured. Cluster at a finer level, or add clusters."
        )
    # Rows that the controls use up take their share of the degrees of freedom with them.
    is_by_row = not (found.clusters or found.strata)
    df = np.maximum((found.df + 1) / factor - 1, 1) if is_by_row else found.df
    return replace(found, matrix=found.matrix * factor, df=df)


def for_few_units(usual: Interval, estimates: Estimates, factor: float, level: float) -> Interval:
    """Bell and McCaffrey's interval, where a textbook standard error rests on few units."""
    if usual.df >= _FEW_DF or not usual.se:
        return usual
    found = slope_covariance(estimates, factor, corrected=True)
    if found.se[0] < 1.005 * usual.se:
        return usual
    wider = wald(usual.value, found.se[0], level, found.df[0])
    units = "clusters" if estimates.sample.is_clustered else "rows"
    note = (
        f"Few {units} carry the estimate, so the interval is Bell and McCaffrey's, from a "
        f"bias-reduced standard error of {number(wider.se)}."
    )
    return replace(usual.bounded_by(wider, "Bell-McCaffrey"), notes=(note,))


def _of_terms(terms: Sequence[Term], sample: Sample) -> Controls:
    sizes = {t[0]: len(sample.levels[t[0]]) for t in terms if len(t) == 1 and t[0] in sample.levels}
    # Clusters' own fixed effects are found among the widest, however few their levels.
    absorbed = tuple(
        name
        for place, name in enumerate(sorted(sizes, key=lambda name: -sizes[name]))
        if sizes[name] > _MOST_INDICATORS or (sample.is_clustered and place < 2)
    )
    dense = [term for term in terms if len(term) > 1 or term[0] not in absorbed]
    features = partial(_features, Basis.of(dense, sample).untangled(sample))
    return Controls((features,), absorbed, tuple("*".join(term) for term in terms))


def _features(basis: Basis, block: Block) -> Floats:
    return basis.design(block).dense[1:]  # its wide categories are absorbed


def _less_effects(sample: Sample, controls: Controls, columns: Columns) -> Columns:
    """Each column less its fixed effects in a regression on the controls."""

    def stacked(block: Block) -> Floats:
        return np.array([each(block) for each in columns.values()])

    left = partial_out(sample, controls, stacked, len(columns)).less_effects
    return {name: partial(_row, left, at) for at, name in enumerate(columns)}


def _row(values: ByRow, at: int, block: Block) -> Floats:
    return values(block)[at]  # type: ignore[no-any-return]


def _classifies(model: AnyModel, *, by_choice: bool) -> bool:
    """Whether a model is to treat a 0/1 column as classes: some must, and some only may."""
    model = model.source if isinstance(model, Frozen) else model
    if isinstance(model, Model):
        return by_choice or isinstance(model, Logit)
    return hasattr(model, "predict_proba")


def _with_model(controls: Controls, sample: Sample, nuisance: Nuisance, seed: int) -> Controls:
    model, columns, is_binary = nuisance
    if isinstance(model, Plain) and model.terms is not None:
        known = (*sample.covariates, *sample.levels)
        terms = zip(model.terms, read_terms(model.terms, known), strict=True)
        model = replace(model, terms=[text for text, t in terms if {*t} <= {*sample.covariates}])
    family = Logistic() if is_binary else Family()
    rows = (lambda block: block.r > 0) if sample.has_gaps else None
    responses = [Response(name, family, each, rows, weight_of) for name, each in columns.items()]
    # A built-in model only chooses terms here, for which the pilot is enough.
    fits = fit_models(
        model, sample.pilot if isinstance(model, Model) else sample, responses, "", seed=seed
    )
    chosen = [partial(_features, fits[0].frozen().basis)] * (not isinstance(model, Plain))
    return replace(
        controls,
        terms=(*controls.terms, *chosen, *(fit.predict for fit in fits if is_binary)),
        fits={**controls.fits, **dict(zip(columns, fits, strict=True))},
    )


def _counts(sample: Sample, fixed: FixedEffects, terms: int) -> tuple[int, int, int, int]:
    """The `rows`, `rank`, `unnested` and `singletons` of residuals."""
    sizes = {name: len(each) for name, each in fixed.weights.items()}
    if not (sizes or sample.has_gaps):
        return sample.n, terms, terms, 0
    ways = cluster_ways(sample)

    def part(block: Block) -> tuple[Any, ...]:
        # A category is nested in the clusters if a number drawn for each never varies in a level.
        values = np.array([block.r, *(way(block) * SCRAMBLE for way in ways)], float) * block.r
        by_level = tuple(ByLevel(block.columns[n], values, size) for n, size in sizes.items())
        return np.vecdot(values, values), by_level

    recorded = sample
    if sample.has_gaps:
        recorded = sample.map(lambda block: block.changed(r=1.0 * (block.r > 0)))
    squares, by_level = recorded.sum(part)
    nested: list[str] = []
    is_alone: dict[str, Mask] = {}
    for name, each in zip(sizes, by_level, strict=True):
        sums = each.sums()
        between = (sums[1:] ** 2 / np.maximum(sums[0], 1)).sum(axis=1)
        nested += [name] * bool((between > squares[1:] * (1 - 1e-11)).any())
        is_alone |= {name: sums[0] == 1} if (sums[0] == 1).any() else {}

    def alone(names: Sequence[str]) -> int:
        marks = {name: is_alone[name] for name in names if name in is_alone}
        if len(marks) < 2:
            return sum(int(each.sum()) for each in marks.values())
        return int(
            recorded.sum(lambda b: np.any([m[b.columns[n]] for n, m in marks.items()], 0) @ b.r)
        )

    singletons = alone(list(sizes))
    rank = terms + fixed.rank(sizes) - singletons
    in_clusters = max(fixed.rank(nested) - alone(nested) - 1, 0)
    return int(squares[0]) - singletons, rank, rank - in_clusters, singletons
