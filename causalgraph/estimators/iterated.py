"""Iterated regression: each step regresses the predictions of the step after it.

This is the g-formula as nested conditional means (Robins 1986; Bang and Robins 2005), which needs
no density of a covariate or mediator. Plans, mediation and the front door are a few steps each.
Every array holds one value for each unit, at its `Block.row`, and is traced, so that an estimate
made from them has its influence function.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Mask
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import calibration_caveats, chances, recalibrated
from causalgraph.diagnostics.positivity import (
    BINS,
    WARN_ABOVE,
    Overlap,
    Support,
    histogram,
    least_chance,
    separating_columns,
)
from causalgraph.errors import Caveat, MethodError, advised, listing
from causalgraph.estimators.adjustment import omitted_note
from causalgraph.estimators.aipw import weight_cap
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Options, Request, whose_rows
from causalgraph.estimators.scores import gauge_for
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates, contrast
from causalgraph.inference.traced import Traced, influences
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.basis import read_terms
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, classes
from causalgraph.models.glm import Glm
from causalgraph.models.learners import gives_chances
from causalgraph.models.model import AnyModel, Model, Plain, fit_models, in_words, is_flexible
from causalgraph.parallel import cached_property
from causalgraph.values import FrozenDict

Levels = Array | float  # of a treatment: an arm's code or a dose, for all units or for each
Columns = Mapping[str, Levels]  # values to put in place of the units' own

_UNCHANGED: Columns = FrozenDict()
_NO_CHANCE = 1e-9
_FEW_UNITS = 20  # effective ones
_MOST_REMEMBERED = 250_000  # units times columns, past which the steps' design matrices pile up


@dataclass(frozen=True)
class Models:
    """The nuisance models of every step. Without an `outcome` model the estimate is IPW."""

    outcome: AnyModel
    propensity: AnyModel
    is_weighted: bool = False  # else the propensity model only gauges positivity
    pooled: bool = False
    folds: int | None = None
    seed: int = 0
    known: tuple[str, ...] = ()  # the columns that given terms may name, in any step
    always: tuple[str, ...] = ()  # those that enter beside any given terms, such as mediators

    @staticmethod
    def of(request: Request, known: Iterable[str], always: Iterable[str]) -> Models:
        """The models of a `DoublyRobust`, `Regression` or `Weighting` method."""
        given, kind = vars(request.method), f"a {request.estimand.strategy} estimand"
        outcome, propensity = given.get("outcome"), given.get("propensity")
        if request.options.target != "ate":
            raise MethodError(
                f"target cannot be chosen for {kind}, which is about all. Leave it out."
            )
        if given.get("trim") or isinstance(propensity, str):
            raise MethodError(
                f"trim and known scores are for one propensity score, and {kind} has several. Give "
                "a model as the propensity, and no trim."
            )
        return Models(
            outcome,
            gauge_for(outcome) if propensity is None else propensity,
            is_weighted=propensity is not None,
            pooled=given.get("pooled", False),
            folds=given.get("folds"),
            seed=request.options.seed,
            known=tuple(known),
            always=tuple(always),
        )

    @property
    def is_orthogonal(self) -> bool:
        """Whether the outcome model is flexible enough for the weights to be taken as known."""
        return is_flexible(self.outcome)

    def adapted(self, role: str, sample: Sample, family: Family) -> AnyModel:
        """The "outcome" or "propensity" model, on those of its terms that a step has."""
        model = getattr(self, role)
        if isinstance(model, Plain) and model.terms is not None:
            terms = read_terms([*model.terms, *self.always], self.known)
            terms = tuple(term for term in terms if set(term) <= set(sample.covariates))
            model = replace(model, terms=["*".join(term) for term in terms])
        # A dose, or a later prediction of a risk, is a number, which a classifier cannot take.
        if type(family) is Family and (role == "propensity" or sample.is_binary):
            if isinstance(model, Logit):
                return Linear(model.terms)
            if not isinstance(model, Model) and gives_chances(model):
                return Auto()
        return model


@dataclass(frozen=True, eq=False)
class Step:
    """The units at risk of a treatment, with their history as the sample's covariates."""

    sample: Sample
    size: int  # the number of units in all
    models: Models
    stays: Mask | None = None  # which units are seen again, if not all of them
    fits: list[tuple[str, Fitted]] = field(default_factory=list)  # all so far, with their roles

    @staticmethod
    def of(
        sample: Sample, covariates: Iterable[str], models: Models, *, is_last: bool = False
    ) -> Step:
        """A step for all of a sample's rows. The last one lets those with an outcome stay."""
        stays = sample.gather(lambda block: block.r > 0) if is_last and sample.has_gaps else None
        return Step(sample.with_covariates(covariates), sample.n, models, stays)

    def regress(
        self,
        responses: Sequence[Traced],
        arms: Iterable[int],
        *,
        is_outcome: bool = False,
        models: Models | None = None,
    ) -> list[ConditionalMean]:
        """Each response's mean given the history and the treatment, among the units that stay.

        Each of the `arms` has a fit of its own, unless the model pools them. A response that is not
        the outcome itself is a later step's prediction. Fits by other `models` are not listed.
        """
        step = self if models is None else replace(self, models=models, fits=[])
        sample, models, stays, score = self.sample, step.models, self.stays, None
        shares = models.pooled or (isinstance(models.outcome, Model) and models.outcome.shares_arms)
        is_pooled = not sample.arms or (shares and bool(sample.covariates) and self._varies)
        if is_pooled:
            sample = sample.with_treatment()
        if shares and sample.arms:
            score = self.propensity.fit if self._varies else None
            sample = sample if self._varies else replace(sample, treatment="", arms=())
        is_risk = is_outcome or (isinstance(models.outcome, Logit) and not models.is_weighted)
        family = Logistic() if sample.is_binary and is_risk else Family()
        groups: list[int | None] = [None] if is_pooled else list(arms)

        def response(values: Floats, arm: int | None) -> Response:
            def rows(block: Block) -> Mask:
                in_arm = np.ones(len(block), bool) if arm is None else block.t == arm
                return in_arm if stays is None else in_arm & stays[block.row]

            name = sample.outcome if is_outcome else f"{sample.outcome}, as predicted later"
            if arm is not None and sample.arms:
                name += f", where {sample.treatment} = {sample.arms[arm]}"
            is_all = arm is None and stays is None
            return Response(name, family, lambda block: values[block.row], None if is_all else rows)

        asked = [response(each.values, arm) for each in responses for arm in groups]
        rows, fits = step._fit("outcome", sample, asked, score)
        for fit in fits:
            if isinstance(fit, Glm):
                fit.require_spare_rows("Give it fewer terms, or add rows.")
            elif not (models.is_weighted and self.sample.arms):
                way_out = ", or DoublyRobust." if self.sample.arms else "."
                raise MethodError(
                    "A cross-fitted outcome model is biased unless weights correct it, and "
                    f"{self.sample.treatment} gets none here. Use a built-in model without "
                    f"folds{way_out}"
                )
        left = iter(fits)
        return [
            ConditionalMean(each, {arm: TracedModel(rows, next(left), each) for arm in groups})
            for each in responses
        ]

    def classify(self, name: str, codes: Array, also: Sequence[str] = ()) -> TracedModel:
        """The model of some classes, given the history, the treatment and any further columns."""
        sample = self.sample.with_treatment()
        sample = sample.with_covariates([*sample.covariates, *also])
        response = Response(name, classes(max(codes.max() + 1, 2)), lambda block: codes[block.row])
        rows, (fit,) = self._fit("propensity", sample, [response])
        return TracedModel(rows, fit)

    @cached_property
    def propensity(self) -> TracedModel:
        """The propensity score; for a dose, its mean."""
        sample = self.sample
        if sample.arms and not self._varies:
            known = (sample.counts[1:, None] > 0).astype(float)
            return TracedModel(replace(self), Given(lambda block: known.repeat(len(block), axis=1)))
        family = classes(len(sample.arms)) if sample.arms else Family()
        response = Response(sample.treatment, family, lambda block: block.t)
        is_gauge = not self.models.is_weighted
        rows, (score,) = self._fit("propensity", sample, [response], on_pilot=is_gauge)
        is_learned = sample.arms and not isinstance(self.models.propensity, Model)
        if is_learned and calibration_caveats(sample, score):
            score = recalibrated(sample, score, sample.shares[:, None] / 20)
        return TracedModel(rows, score)

    def chance(self, levels: Levels) -> Traced:
        """Each unit's chance of an arm; 1 for a dose, which gets no weights."""
        if not self.sample.arms:
            return Traced(np.ones(self.size))
        return self.as_known(self.propensity.chance(levels))

    def retention(self, levels: Levels) -> Traced:
        """Each unit's chance of staying, with the treatment at these levels."""
        if self.stays is None:
            return Traced(1.0)
        return self.as_known(self._staying.chance(1, {self.sample.treatment: levels}))

    def follows(self, levels: Levels) -> Mask:
        """Which units got these arms, and stayed. Any dose counts."""
        treatment = self.spread(lambda block: block.t, np.nan)
        got: Mask = treatment == levels if self.sample.arms else ~np.isnan(treatment)
        return got if self.stays is None else got & self.stays

    def as_known(self, fitted: Traced) -> Traced:
        """Fitted values as a doubly robust estimate uses them: known, if it is orthogonal."""
        return Traced(fitted.values) if self.models.is_orthogonal else fitted

    def capped(self, weight: Traced, followers: int, earlier: Floats | float = 1.0) -> Traced:
        """A weight whose product with the `earlier` ones has AIPW's cap, if it is orthogonal."""
        if not self.models.is_orthogonal:
            return weight
        return Traced(np.minimum(weight.values, weight_cap(self.size, followers) / earlier))

    def spread(self, values: Callable[[Block], Array], absent: float = 0.0) -> Floats:
        """Each unit's values, from the blocks of those at risk."""
        found = self.visited.gather(values)
        if found.shape[-1] == self.size:
            return found
        result = np.full((*found.shape[:-1], self.size), absent)
        result[..., self.sample.gather(lambda block: block.row)] = found
        return result

    @property
    def visited(self) -> Sample:
        """The sample for one pass, which remembers design matrices only if there is room."""
        return self.sample if self._has_room else self.sample.map(Block.afresh)

    def _fit(
        self,
        role: str,
        sample: Sample,
        responses: Sequence[Response],
        score: Fitted | None = None,
        on_pilot: bool = False,
    ) -> tuple[Step, list[Fitted]]:
        """A step on the rows that the role's model has read, and its fit of each response."""
        models, rows = self.models, sample.map(Block.afresh)
        model = models.adapted(role, sample, responses[0].family)
        options: dict[str, Any] = {"folds": models.folds, "seed": models.seed, "score": score}
        fits = fit_models(model, rows.pilot if on_pilot else rows, responses, role, **options)
        self.fits.extend((role, _Listed(fit, sample)) for fit in fits)
        held = rows.rows if self._has_room else sample.rows
        return replace(self, sample=replace(self.sample, rows=held)), fits

    @property
    def _has_room(self) -> bool:
        return self.size * len(self.models.known) <= _MOST_REMEMBERED

    @property
    def _varies(self) -> bool:
        return bool(np.count_nonzero(self.sample.counts) > 1)

    @cached_property
    def _staying(self) -> TracedModel:
        assert self.stays is not None
        return self.classify("staying in the study", self.stays.astype(int))


@dataclass(frozen=True, eq=False)
class _Listed(Fitted):
    """A fit as `effect.models` lists it: judged on the rows and columns of its own step."""

    fit: Fitted
    sample: Sample

    def summary(self, sample: Sample) -> Summary:
        return self.fit.summary(self.sample.map(Block.afresh))


class TracedModel:
    """A fit whose predictions are traced to its coefficients, and those to its `response`."""

    def __init__(self, step: Step, fit: Fitted, response: Traced | None = None) -> None:
        self.step, self.fit, self.coefficients = step, fit, Traced(0.0)
        if not isinstance(fit, Glm):  # cross-fitted predictions count as known
            return

        def by_response(slope: Floats) -> Floats:
            direction = slope @ fit.inverse
            return step.spread(lambda b: fit.basis.design(b).times(direction) * fit.weight(b))

        inputs = [(response, by_response)] if response else []
        self.coefficients = Traced(0.0, *inputs, own=lambda s: step.spread(fit.influence(s)))

    def predict(self, columns: Columns = _UNCHANGED) -> Traced:
        """Each unit's prediction, with other values in some columns."""
        values = self.step.spread(lambda block: self.fit.predict(_with(block, columns))[0])
        return self._traced(values, columns, lambda block: 1.0)

    def chance(self, codes: Levels, columns: Columns = _UNCHANGED) -> Traced:
        """Each unit's chance of a class; 1 if it is not at risk."""

        def of(block: Block) -> Floats:
            every = chances(self.fit, _with(block, columns))
            return np.maximum(every[_own(block, codes), np.arange(len(block))], _NO_CHANCE)

        def signs(block: Block) -> Floats:
            # The model predicts every class but the first, which has the rest.
            assert isinstance(self.fit, Glm)
            own, others = _own(block, codes), np.arange(len(self.fit.coef))[:, None] + 1
            return 1.0 * (own == others) - (own == 0)  # type: ignore[no-any-return]

        return self._traced(self.step.spread(of, 1.0), columns, signs)

    def _traced(self, values: Floats, columns: Columns, signs: Callable[[Block], Any]) -> Traced:
        def slope(derivative: Floats) -> Floats:
            return self.step.visited.sum(
                lambda b: self.fit.slope(_with(b, columns), derivative[:, None, b.row] * signs(b))
            )

        return Traced(values, (self.coefficients, slope))


def _own(block: Block, values: Levels) -> Array:
    return values[block.row] if isinstance(values, np.ndarray) else np.full(len(block), values)


def _with(block: Block, columns: Columns) -> Block:
    for name, values in columns.items():
        block = block.with_column(name, _own(block, values))
    return block


@dataclass(frozen=True, eq=False)
class ConditionalMean:
    """The mean of a response, given a step's history and treatment."""

    response: Traced
    models: Mapping[int | None, TracedModel]  # by arm, or under None for all

    def at(self, levels: Levels, columns: Columns = _UNCHANGED) -> Traced:
        """Each unit's prediction with the treatment at these levels, and other `columns`."""
        if pooled := self.models.get(None):
            return pooled.predict({**columns, pooled.step.sample.treatment: levels})
        by_arm = ((model, levels == arm) for arm, model in self.models.items())
        parts = (model.predict(columns) * is_in for model, is_in in by_arm if np.any(is_in))
        return reduce(add, parts)

    def residual(self, predicted: Traced) -> Traced:
        """The response less a prediction, whose influence is corrected for leverage (HC2)."""
        plain = self.response - predicted
        hidden = plain.values * self._hidden_share
        return Traced(plain.values, (plain, lambda d: d), own=lambda d: d * hidden)

    @cached_property
    def _hidden_share(self) -> Floats:
        return sum(m.step.spread(m.fit.hc2_factor, 1.0) - 1 for m in self.models.values())  # type: ignore[return-value]


def renumbered(sample: Sample, needed_by: str) -> Sample:
    """The sample in memory, with its rows numbered from 0 as units."""
    block = sample.whole(needed_by)
    return replace(sample.with_rows(replace(block, row=np.arange(len(block)))), index=None)


@dataclass(frozen=True, eq=False)
class Reweighting:
    """One step's weights: `after` makes the followers stand for those that `before` weighs."""

    label: tuple[str, Any]  # the plan, and the step
    sample: Sample  # the units at risk, with the covariates to balance
    before: Floats
    after: Floats
    chances: Floats  # a histogram of the chances to follow
    unsupported: float  # the share that could hardly have followed

    @staticmethod
    def of(
        label: tuple[str, Any],
        step: Step,
        levels: Levels,
        chance: Floats,
        before: Floats,
        after: Floats,
        usual: float | None = None,
    ) -> Reweighting:
        """The weights of a step, with the share of the units before it that lack positivity.

        A chance counts as too small beside the `usual` one, by default their mean.
        """
        share, sample, score = before / before.sum(), step.sample, step.propensity
        least = least_chance(np.array(usual or share @ chance))
        if not sample.arms:  # a dose is supported while some unit lay as far from its own mean
            mean = score.predict().values
            seen, asked = step.spread(lambda block: block.t, np.nan) - mean, levels - mean
            lacking = share @ ((asked < np.nanmin(seen)) | (asked > np.nanmax(seen)))
        elif (lacking := share @ (chance < least)) > WARN_ABOVE and isinstance(score.fit, Glm):
            # Overfitting must not pass for a lack of overlap.
            held_out = recalibrated(sample.pilot, score.fit.held_out(), floor=1e-6)
            again = TracedModel(score.step, held_out).chance(levels) * step.retention(levels)
            lacking = min(lacking, share @ (again.values < least))
        return Reweighting(label, sample, before, after, histogram(chance, share, 0, 1), lacking)

    @property
    def followers(self) -> int:
        """How many units have a weight."""
        return int(np.count_nonzero(self.after))

    @property
    def effective_size(self) -> float:
        """How many equally weighted units the followers are worth."""
        return float(self.after.sum() ** 2 / (self.after @ self.after))

    def cause(self) -> str:
        """A sentence that names the columns which decide this step's treatment."""
        pilot = self.sample.pilot
        columns = listing(separating_columns(pilot)) if pilot.arms else ""
        return f"There, {pilot.treatment} depends most on {columns}." if columns else ""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TracedEffect(Effect):
    """An effect that compares two of several counterfactual means."""

    fit: TracedFit

    @property
    def has_arms(self) -> bool:  # type: ignore[override]
        return bool(self.fit.sample.treatment)

    @property
    def mean_places(self) -> tuple[int, int] | None:  # type: ignore[override]
        return self.fit.pair if self.has_arms else None

    @property
    def means(self) -> dict[Any, float]:
        """The mean outcomes: by level, by plan, or for mediation E[Y(a, M(b))] by (a, b)."""
        return dict(zip(self.fit.names, self.fit.values.tolist(), strict=False))

    def details(self) -> dict[str, Any]:
        return {"means": self.means}


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedFit(Fit):
    """Traced means, on a sample whose rows are numbered from 0."""

    result: Any = TracedEffect

    influence: Floats  # [mean, unit]
    weights: Floats  # [group, unit], which tell how many units the means rest on
    groups: Mask | None = None  # [mean, group]
    names: Sequence[Any] = ()  # of the means
    pair: tuple[int, int] = (0, 1)  # the places of those that the effect compares
    supports: Sequence[Support] = ()
    is_textbook: bool = False  # then the sandwich has no small-sample correction

    @classmethod
    def of(cls, means: Sequence[Traced], sample: Sample, options: Options, **own: Any) -> Self:
        """The fit of some means, by default about all rows. Its other fields are in `own`."""
        own.setdefault("population", f"all {sample.n:,} rows{whose_rows(sample, options)}")
        values = np.array([each.values.item() for each in means])
        influence = np.broadcast_to(influences(means), (len(means), sample.n))
        return cls(sample=sample, values=values, influence=influence, **own)

    @property
    def estimates(self) -> Estimates:
        influence, weights = self.influence, self.weights
        by_row = (lambda block: influence[:, block.row]), (lambda block: weights[:, block.row])
        return Estimates(self.values, self.sample, *by_row, self.groups)

    def support(self) -> Sequence[Support]:
        return self.supports

    def covariance(self, gradient: Floats) -> Covariance:
        return sandwich(self.estimates.led_by(0.0, gradient), corrected=not self.is_textbook)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedFit(TracedFit):
    """An iterated regression with the weights of its steps, and a group for each arm or plan."""

    models: Models
    steps: Sequence[Reweighting]
    estimator: str  # completes "The estimate is ..."

    def contrast(self, scale: str) -> tuple[float, Floats]:
        pair, is_binary = list(self.pair), self.sample.is_binary
        if is_binary and scale != "difference":
            y = self.sample.gather(lambda block: block.y)
            needed = [y, 1 - y] if scale == "odds_ratio" else [y]
            if not (self.weights @ np.transpose(needed)).all():
                raise MethodError(
                    f"scale={scale!r} has no meaning here: all who had one of the treatments or "
                    f"plans have the same {self.sample.outcome}. Use scale='difference'."
                )
        value, gradient = contrast(self.values[pair], scale, is_binary)
        return value, gradient @ np.eye(len(self.values))[pair]

    def finished(self, request: Request, steps: Iterable[Step], needed: Iterable[str]) -> Self:
        """The fit with the steps' models, and any remarks on its weights and `needed` columns."""
        models, caveats, weights = self.models, self.caveats, self.weights
        fewest = min(self.steps, key=lambda step: step.effective_size)
        if fewest.effective_size < min(_FEW_UNITS, self.n / 5):
            text = (
                f"The weights for {fewest.label[0]} are worth {fewest.effective_size:.0f} units at "
                f"{fewest.label[1]}, so the estimate is unstable."
            )
            caveats += (Caveat(advised(text, " See .overlap()."), "weights"),)
        fits = [each for step in steps for each in step.fits]
        roles = ["propensity", "outcome"] if models.is_weighted else ["outcome"]
        nuisance = {role: [fit for own, fit in fits if own == role] for role in roles}
        if not models.is_weighted:
            weights = self.sample.gather(lambda block: block.w) * (weights > 0)
        needed = [name for name in needed if name not in models.always]
        notes = self.notes + omitted_note(request.method, needed, models.known)
        return replace(self, weights=weights, nuisance=nuisance, notes=notes, caveats=caveats)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class WeightedEffect(TracedEffect):
    """An effect from an iterated regression whose steps have weights."""

    checks: ClassVar[tuple[str, ...]] = ("implications", "overlap", "step_balance")

    fit: WeightedFit

    def describe(self) -> str:
        models = self.fit.models
        parts = [f"The estimate is {self.fit.estimator}."]
        if models.outcome is not None:
            parts.append(f"Outcomes were predicted by {in_words(models.outcome)}.")
        if models.is_weighted:
            parts.append(f"The weights came from {in_words(models.propensity)}.")
        return " ".join([*parts, "The standard error comes from the influence function."])

    def overlap(self) -> Overlap:
        """At each step, the followers, their effective number, and the unsupported share."""
        steps = self.fit.steps
        columns = {
            "reached": [np.count_nonzero(step.before) for step in steps],
            "followed": [step.followers for step in steps],
            "effective_size": [step.effective_size for step in steps],
            "unsupported": [step.unsupported for step in steps],
        }
        table = pd.DataFrame(columns, ["{}, at {}".format(*step.label) for step in steps])
        chances = pd.DataFrame([step.chances for step in steps], [step.label[0] for step in steps])
        shares = chances.groupby(level=0, sort=False).mean().T
        shares.index = pd.Index(np.arange(BINS) / BINS, name="Chance to follow a step")
        legend = (
            "reached counts the units that followed all earlier steps. A unit is unsupported when "
            "its chance to follow is below the lesser of 0.01 and a twentieth of the mean chance."
        )
        return Overlap(table, max(each.unsupported for each in self.fit.supports), shares, legend)
