"""Partialling out: the residuals of some columns on the covariates, and slopes between them.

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
from typing import NamedTuple

import numpy as np

from causalgraph.data.block import Block, ByRow, Floats, combinations_of, times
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
from causalgraph.models.basis import Basis, Design, Term, read_terms
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, summarise
from causalgraph.models.fixed_effects import FixedEffects, Tally, reciprocal
from causalgraph.models.model import AnyModel, Frozen, Model, Plain, fit_models, is_flexible
from causalgraph.parallel import cached_property

Columns = Mapping[str, ByRow]  # by the names that messages use

TREATMENT, OUTCOME = "the treatment", "the outcome"
_MOST_INDICATORS = 12  # a category with more levels is absorbed
# A model sees a wide category, and so can find its interactions, only within both limits.
_MOST_MODELLED_LEVELS, _ROWS_PER_MODELLED_LEVEL = 100, 50
_REDUNDANT = 1e-11  # a share of a sum of squares that is only rounding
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

    given: Basis  # the intercept, and the terms that no model chose
    absorbed: tuple[str, ...]
    description: str  # of both of those
    chosen: tuple[ByRow, ...] = ()
    fits: Mapping[str, Fitted] = field(default_factory=dict)  # that chose terms, by their column

    def design(self, block: Block, *more: Floats) -> Floats:
        """The intercept and the terms, by rows, and then `more`."""
        rows = [self.given.design(block).dense, *(each(block) for each in self.chosen), *more]
        return np.vstack(rows) if rows[1:] else rows[0]


def choose_controls(sample: Sample, nuisances: Sequence[Nuisance], seed: int = 0) -> Controls:
    """The terms of all the models.

    Beside fixed effects that it cannot see, a model predicts its column less a first estimate of
    them: one step of backfitting. Splines stay among the terms, since the fixed effects take up
    part of any bend and would hide it from the model.
    """
    wide = unmodelled(sample)
    given: list[Term] = []
    for model, *_ in nuisances:
        if isinstance(model, Plain):
            given += read_terms(model.terms, sample.covariates)
        else:
            given += [(name,) for name in sample.covariates if wide or name in sample.levels]
    controls = _given_controls(list(dict.fromkeys(given)), sample)
    fitted = [each for each in nuisances if not isinstance(each.model, Linear)]
    if not fitted or len(wide) == len(sample.covariates):
        return controls

    columns: Columns = {name: values for each in fitted for name, values in each.columns.items()}
    if wide and is_flexible(*(each.model for each in fitted)):
        first = Nuisance(Spline(), _less_effects(sample, controls, columns))
        controls = replace(_with_model(controls, sample, first, seed), fits={})
        columns = _less_effects(sample, controls, columns)
    for each in fitted:
        if not (each.is_binary and _classifies(each.model, by_choice=not wide)):
            each = Nuisance(each.model, {name: columns[name] for name in each.columns})
        controls = _with_model(controls, sample, each, seed)
    return controls


def unmodelled(sample: Sample) -> list[str]:
    """The categories that are too wide for a nuisance model, and can only be absorbed."""
    sizes = {name: len(sample.levels.get(name, ())) for name in sample.covariates}
    return [
        name
        for name, size in sizes.items()
        if size > _MOST_INDICATORS
        and size > min(_MOST_MODELLED_LEVELS, sample.n / _ROWS_PER_MODELLED_LEVEL)
    ]


def modelled(sample: Sample) -> Sample:
    """The sample with only the covariates that a nuisance model can take."""
    wide = unmodelled(sample)
    return sample.with_covariates(n for n in sample.covariates if n not in wide) if wide else sample


def _given_controls(terms: Sequence[Term], sample: Sample) -> Controls:
    sizes = {t[0]: len(sample.levels[t[0]]) for t in terms if len(t) == 1 and t[0] in sample.levels}
    # Clusters' own fixed effects are found among the widest, however few their levels.
    absorbed = tuple(
        name
        for place, name in enumerate(sorted(sizes, key=lambda name: -sizes[name]))
        if sizes[name] > _MOST_INDICATORS or (sample.is_clustered and place < 2)
    )
    basis = Basis.of([term for term in terms if len(term) > 1 or term[0] not in absorbed], sample)
    if sum(term[0] not in sample.levels for term in terms) > 1:  # or no two can be twins
        basis = basis.untangled(sample)
    return Controls(basis, absorbed, ", ".join(map("*".join, terms)) or "a constant")


def _with_model(controls: Controls, sample: Sample, nuisance: Nuisance, seed: int) -> Controls:
    """The controls with the terms that a model chooses, and its chances if it predicts classes."""
    model, columns, is_binary = nuisance
    # To choose terms, the pilot is enough. A logit on given terms has only its chances to offer.
    rows = sample.pilot if isinstance(model, Model) and not isinstance(model, Plain) else sample
    if unmodelled(sample):
        rows = rows.with_covariates(modelled(sample).covariates)
    if isinstance(model, Plain) and model.terms is not None:
        terms = zip(model.terms, read_terms(model.terms, sample.covariates), strict=True)
        model = replace(model, terms=[text for text, t in terms if {*t} <= {*rows.covariates}])
    family = Logistic() if is_binary else Family()
    recorded = (lambda block: block.r > 0) if sample.has_gaps else None
    responses = [Response(name, family, each, recorded, _weight) for name, each in columns.items()]
    fits = fit_models(model, rows, responses, "", seed=seed)
    chosen: list[ByRow] = [fits[0].predict] if is_binary else []
    if not isinstance(model, Plain):
        basis = fits[0].frozen().basis  # whose wide categories are absorbed
        chosen.insert(0, lambda block: basis.design(block).dense[1:])
    by_column = dict(zip(columns, fits, strict=True))
    return replace(
        controls, chosen=(*controls.chosen, *chosen), fits={**controls.fits, **by_column}
    )


def _less_effects(sample: Sample, controls: Controls, columns: Columns) -> Columns:
    """Each column less its fixed effects in a regression on the controls."""

    def stacked(block: Block) -> Floats:
        return np.array([each(block) for each in columns.values()])

    left = partial_out(sample, controls, stacked, len(columns)).less_effects
    return {name: partial(_row, left, at) for at, name in enumerate(columns)}


def _classifies(model: AnyModel, *, by_choice: bool) -> bool:
    """Whether a model is to treat a 0/1 column as classes: some must, and some only may."""
    model = model.source if isinstance(model, Frozen) else model
    if isinstance(model, Model):
        return by_choice or isinstance(model, Logit)
    return hasattr(model, "predict_proba")


def _row(values: ByRow, at: int, block: Block) -> Floats:
    return values(block)[at]  # type: ignore[no-any-return]


def _weight(block: Block) -> Floats:
    return times(block.w, block.r)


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
    nested: int  # how many of those are fixed effects that are nested in the clusters
    singletons: int  # rows that are alone in a level, and so are fitted exactly

    def __call__(self, block: Block) -> Floats:
        def compute() -> Floats:
            explained = combinations_of(self.coef, self.controls.design(block))
            return self.less_effects(block) - explained

        return block.remembered(self, compute)

    def less_effects(self, block: Block) -> Floats:
        """The columns less their fixed effects, with what the terms explain left in."""
        found = self.columns(block)
        for name, effects in self.effects.items():
            found = found - effects.take(block.columns[name], axis=1)
        return found

    def small_sample_factor(self, slopes: int, sample: Sample | None = None) -> float:
        """The factor of HC1, or that of CR1 beside G / (G - 1), with so many more coefficients.

        A survey's linearised variance has none, unless wide fixed effects use up its rows.
        """
        if sample and sample.is_stratified and not self.notes():
            return 1.0
        if sample and sample.is_clustered:
            return (self.rows - 1) / (self.rows - self.rank + self.nested - slopes)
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

    def notes(self) -> tuple[str, ...]:
        """What a reader should know of any wide fixed effects."""
        levels = {name: each.shape[1] for name, each in self.effects.items()}
        wide = [f"{name} ({n:,} levels)" for name, n in levels.items() if n > _MOST_INDICATORS]
        text = f"Fixed effects were absorbed for {listing(wide)}."
        if self.singletons == 1:
            text += " 1 row is alone in its level, and so carries no weight."
        elif self.singletons:
            text += f" {self.singletons:,} rows are alone in their level, and so carry no weight."
        return (text,) if wide else ()


def partial_out(sample: Sample, controls: Controls, columns: ByRow, count: int) -> Residuals:
    """Regress `count` columns, which should be roughly centred, on the controls, in one pass."""
    sizes = {name: len(sample.levels[name]) for name in controls.absorbed}
    pairs, given = list(combinations(sizes, 2)), sample.n_given
    ways = cluster_ways(sample) if sizes else []

    def part(block: Block) -> tuple[Floats, Floats, tuple[Tally, ...], tuple[Tally, ...]]:
        design, weight = controls.design(block, columns(block)), _weight(block)
        # A mark of 1 counts rows, and a number drawn for each cluster shows what is nested in it.
        used, codes = block.r > 0, block.columns
        marks = np.array([used, *(way(block) * SCRAMBLE * used for way in ways)], float)
        gram, by_level = Design(design).gram(weight), []
        if sizes:
            values = np.vstack([times(design, weight), marks]).T.copy()
            by_level = [Tally.by_level(codes[name], values, size) for name, size in sizes.items()]
        by_pair = (
            Tally.by_pair(codes[a], codes[b], weight, (sizes[a], sizes[b]), given) for a, b in pairs
        )
        return gram, np.vecdot(marks, marks), tuple(by_level), tuple(by_pair)

    gram, mark_squares, by_level, by_pair = sample.sum(part)
    squares, sums, marks = np.diag(gram), {}, {}
    for name, tally in zip(sizes, by_level, strict=True):
        sums[name], marks[name] = np.hsplit(tally.table(), [len(gram)])
    shared = {pair: tally.table() for pair, tally in zip(pairs, by_pair, strict=True)}
    fixed = FixedEffects({name: each[:, 0] for name, each in sums.items()}, shared)
    effects = fixed.solve(sums, squares)
    within = gram - sum(sums[name].T @ effects[name] for name in sizes)
    centred = within if sizes else gram - np.outer(gram[0], gram[0]) / gram[0, 0]

    terms, own = slice(None, -count), slice(-count, None)
    axes = _orthonormal(within[terms, terms], squares[terms])
    along = within[own, terms] @ axes
    coef = along @ axes.T
    singletons, rank, nested = _count_effects(sample, fixed, marks, mark_squares)
    return Residuals(
        controls,
        columns,
        coef,
        effects={name: each.T[own] - coef @ each.T[terms] for name, each in effects.items()},
        squares=squares[own],
        within=centred[own, own],
        products=within[own, own] - along @ along.T,
        rows=int(mark_squares[0]) - singletons,
        rank=axes.shape[1] + rank,
        nested=nested,
        singletons=singletons,
    )


def _count_effects(
    sample: Sample, fixed: FixedEffects, marks: Mapping[str, Floats], squares: Floats
) -> tuple[int, int, int]:
    """The singletons, the other independent fixed effects, and those nested in the clusters."""

    def is_nested(sums: Floats) -> bool:
        between = reciprocal(sums[:, 0]) @ sums[:, 1:] ** 2
        return bool((between > squares[1:] * (1 - _REDUNDANT)).any())

    def singletons(names: Sequence[str]) -> int:
        alone = {name: is_alone for name in names if (is_alone := marks[name][:, 0] == 1).any()}
        if len(alone) < 2:
            return sum(int(each.sum()) for each in alone.values())

        def part(block: Block) -> int:  # a row may be alone in several
            in_any = np.any([each[block.columns[name]] for name, each in alone.items()], axis=0)
            return int(np.count_nonzero(in_any & (block.r > 0)))

        return sample.sum(part)

    nested, count = [name for name in marks if is_nested(marks[name])], singletons(list(marks))
    return count, fixed.rank(marks) - count, max(fixed.rank(nested) - singletons(nested) - 1, 0)


def _orthonormal(products: Floats, squares: Floats) -> Floats:
    """Orthonormal combinations of some residuals, from their sums of products.

    Those that are only rounding, beside the original sums of `squares`, are left out.
    """
    scale = np.sqrt(reciprocal(squares))
    shares, vectors = np.linalg.eigh(products * np.outer(scale, scale))
    kept = shares > _REDUNDANT
    return scale[:, None] * vectors[:, kept] / np.sqrt(shares[kept])  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Slope:
    """Two-stage least squares on the residuals of the treatment, the outcome and any instruments.

    Without instruments the treatment is its own, which gives the partially linear model.
    """

    residuals: Residuals

    @cached_property
    def instruments(self) -> Floats:
        """Orthonormal instruments, each a combination of the columns: [column, instrument]."""
        products, squares = self.residuals.products, self.residuals.squares
        own = slice(2, None) if len(squares) > 2 else slice(1)
        return np.eye(len(squares))[:, own] @ _orthonormal(products[own, own], squares[own])

    @cached_property
    def stages(self) -> Floats:
        """The first stage and the reduced form: the treatment's and the outcome's coefficients."""
        return self.residuals.products[:2] @ self.instruments

    @cached_property
    def prediction(self) -> Floats:
        """The combination of the columns by which the first stage predicts the treatment."""
        return self.instruments @ self.stages[0]  # type: ignore[no-any-return]

    @property
    def explained(self) -> float:
        """That prediction's sum of squares."""
        return float(self.stages[0] @ self.stages[0])

    @property
    def value(self) -> float:
        """The slope."""
        return float(self.stages[0] @ self.stages[1] / self.explained)

    @property
    def decided(self) -> float:
        """The share of the prediction's variance, net of fixed effects, that the terms explain."""
        return float(
            1 - self.explained / (self.prediction @ self.residuals.within @ self.prediction)
        )

    def predicted(self, block: Block) -> Floats:
        """Each row's treatment as the first stage predicts it, net of the controls."""
        return combinations_of(self.prediction[None], self.residuals(block))

    def influence(self, block: Block) -> Floats:
        """Each row's influence on the slope."""
        t, y, *_ = self.residuals(block)
        return times(self.predicted(block) * (y - self.value * t), _weight(block)) / self.explained

    def leverage(self, block: Block) -> Floats:
        """Each row's leverage on the slope, on any scale."""
        return times(self.predicted(block) ** 2, _weight(block))

    def models(self) -> dict[str, list[Fitted]]:
        """The treatment's and the outcome's nuisance models: those that chose terms, if any did."""
        left, fits = self.residuals, self.residuals.controls.fits
        return {
            "treatment": [fits.get(TREATMENT) or _Projection(left, 0, TREATMENT)],
            "outcome": [fits.get(OUTCOME) or _Projection(left, 1, OUTCOME)],
        }

    def covariance(self, estimates: Estimates, *, corrected: bool = False) -> Covariance:
        """HC1 or CR1, or if `corrected` HC2 or CR2, of estimates that `leverage` weighs."""
        found = sandwich(estimates, corrected=corrected, by_leverage=True)
        if found.clusters and found.effective_units[0] < _ONE_UNIT:
            raise DataError(
                "All the variation that the estimate rests on lies in a single cluster, so its "
                "error cannot be measured. Cluster at a finer level, or add clusters."
            )
        factor = self.residuals.small_sample_factor(1, estimates.sample)
        # Rows that the controls use up take their share of the degrees of freedom with them.
        is_by_row = not (found.clusters or found.strata)
        df = np.maximum((found.df + 1) / factor - 1, 1) if is_by_row else found.df
        return replace(found, matrix=found.matrix * factor, df=df)

    def for_few_units(self, usual: Interval, estimates: Estimates, level: float) -> Interval:
        """Bell and McCaffrey's interval, where a textbook standard error rests on few units."""
        if usual.df >= _FEW_DF or not usual.se:
            return usual
        found = self.covariance(estimates, corrected=True)
        if found.se[0] < 1.005 * usual.se:
            return usual
        wider = wald(usual.value, found.se[0], level, found.df[0])
        units = "clusters" if estimates.sample.is_clustered else "rows"
        note = (
            f"Few {units} carry the estimate, so the interval is Bell and McCaffrey's, from a "
            f"bias-reduced standard error of {number(wider.se)}."
        )
        return replace(usual.bounded_by(wider, "Bell-McCaffrey"), notes=(note,))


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
        response = Response(self.name, Family(), values, weight=_weight)
        return summarise(self, response, self.left.controls.description, sample)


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
