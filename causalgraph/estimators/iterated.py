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

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Mask, Roles
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import calibration_caveats, chances, recalibrated
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.method import Fit
from causalgraph.inference.estimates import Estimates
from causalgraph.inference.traced import Traced
from causalgraph.models import Auto, Linear, Logit
from causalgraph.models.basis import read_terms
from causalgraph.models.fitted import Family, Fitted, Given, Logistic, Response, Summary, classes
from causalgraph.models.glm import Glm
from causalgraph.models.learners import gives_chances
from causalgraph.models.model import AnyModel, Model, Plain, fit_models, is_flexible
from causalgraph.parallel import cached_property
from causalgraph.values import FrozenDict

Columns = Mapping[str, Array]
Levels = Array | float  # of a treatment: an arm's code or a dose, for all units or for each

_NO_CHANCE = 1e-9
_UNCHANGED: Columns = FrozenDict()


@dataclass(frozen=True)
class Models:
    """The nuisance models of every step. Without an `outcome` model the estimate is IPW."""

    outcome: AnyModel
    propensity: AnyModel = None
    is_weighted: bool = False  # else the propensity model only gauges positivity
    pooled: bool = False
    folds: int | None = None
    seed: int = 0
    known: tuple[str, ...] = ()  # the columns that given terms may name, in any step
    always: tuple[str, ...] = ()  # those that enter beside any given terms, such as mediators
    fitted: dict[str, list[Fitted]] = field(default_factory=dict)  # all the fits so far, by role

    @property
    def is_orthogonal(self) -> bool:
        """Whether the outcome model is flexible enough for the weights to be taken as known."""
        return is_flexible(self.outcome)

    def fit(
        self, role: str, sample: Sample, responses: Sequence[Response], score: Fitted | None = None
    ) -> list[Fitted]:
        """Fit the "outcome" or "propensity" model, on those of its terms that a step has."""
        model, is_number = getattr(self, role), type(responses[0].family) is Family
        if isinstance(model, Plain) and model.terms is not None:
            terms = read_terms([*model.terms, *self.always], self.known)
            terms = tuple(term for term in terms if set(term) <= set(sample.covariates))
            model = replace(model, terms=["*".join(term) for term in terms])
        if is_number and (role == "propensity" or sample.is_binary):
            # A chance's prediction is a number, which a model of classes cannot take.
            model = Linear(model.terms) if isinstance(model, Logit) else model
            model = Auto() if not isinstance(model, Model) and gives_chances(model) else model
        rows = sample.map(Block.afresh)  # so that its design matrices do not outlive the fit
        fits = fit_models(
            model, rows, responses, role, folds=self.folds, seed=self.seed, score=score
        )
        self.fitted.setdefault(role, []).extend(_OnRows(fit, sample) for fit in fits)
        return fits

    def unmodelled(self, covariates: Iterable[str]) -> tuple[str, ...]:
        """A note if given terms leave a covariate out."""
        models = [self.outcome, self.propensity if self.is_weighted else None]
        given = [getattr(model, "terms", None) for model in models if model is not None]
        used = {name for terms in given for term in read_terms(terms, self.known) for name in term}
        absent = listing(name for name in covariates if name not in {*used, *self.always})
        return (
            f"No given term holds {absent}, which the graph says must be adjusted for.",
        ) * bool(absent)


@dataclass(frozen=True, eq=False)
class _OnRows(Fitted):
    """A fit as `effect.models` lists it: judged on the rows and columns of its own step."""

    fit: Fitted
    sample: Sample

    def summary(self, sample: Sample) -> Summary:
        return self.fit.summary(self.sample.map(Block.afresh))


@dataclass(frozen=True, eq=False)
class Step:
    """The units at risk of a treatment, with their history as the sample's covariates."""

    sample: Sample
    size: int  # the number of units in all
    models: Models
    stays: Mask | None = None  # which units are seen again, if not all of them

    @staticmethod
    def of(
        sample: Sample, covariates: Iterable[str], models: Models, *, is_last: bool = False
    ) -> Step:
        """A step for all of a sample's rows. The last one lets those with an outcome stay."""
        stays = sample.gather(lambda block: block.r > 0) if is_last and sample.has_gaps else None
        return Step(replace(sample, covariates=tuple(covariates)), sample.n, models, stays)

    def spread(self, values: Callable[[Block], Array | float], absent: float = 0.0) -> Floats:
        """Each unit's value, from the blocks of those at risk."""
        result = np.full(self.size, absent)
        for rows, found in self.sample.sum(lambda block: [(block.row, values(block.afresh()))]):
            result[rows] = found
        return result

    @property
    def treatment(self) -> Floats:
        """Each unit's arm or dose; NaN if it is not at risk."""
        return self.spread(lambda block: block.t, np.nan)

    def regress(
        self, responses: Sequence[Traced], arms: Iterable[int], is_outcome: bool = False
    ) -> list[Conditional]:
        """Each response's mean given the history and the treatment, among the units that stay.

        Each of the `arms` has a fit of its own, unless the model pools them. A response that is not
        the outcome itself is a later step's prediction.
        """
        sample, models, stays = self.sample, self.models, self.stays
        model, score = models.outcome, None
        shares = models.pooled or (isinstance(model, Model) and model.shares_arms)
        is_pooled = not sample.arms or (shares and bool(sample.covariates) and self._varies)
        if is_pooled:
            sample = sample.with_treatment()
            models = replace(models, always=(*models.always, sample.treatment))
        if shares and sample.arms:
            score = self.score if self._varies and models.propensity is not None else None
            sample = sample if self._varies else replace(sample, treatment="", arms=())
        is_chance = sample.is_binary and (
            is_outcome or (isinstance(model, Logit) and not models.is_weighted)
        )
        groups: list[int | None] = [None] if is_pooled else list(arms)

        def response(values: Floats, arm: int | None) -> Response:
            def rows(block: Block) -> Mask:
                in_arm = np.ones(len(block), bool) if arm is None else block.t == arm
                return in_arm if stays is None else in_arm & stays[block.row]

            name = sample.outcome if is_outcome else f"{sample.outcome}, as predicted later"
            if arm is not None and sample.arms:
                name += f", where {sample.treatment} = {sample.arms[arm]}"
            family = Logistic() if is_chance else Family()
            is_all = arm is None and stays is None
            return Response(name, family, lambda block: values[block.row], None if is_all else rows)

        asked = [response(each.values, arm) for each in responses for arm in groups]
        fits = models.fit("outcome", sample, asked, score)
        for fit in fits:
            if isinstance(fit, Glm):
                fit.require_spare_rows("Give it fewer terms, or add rows.")
            elif not (models.is_weighted and self.sample.arms):
                raise MethodError(
                    "A cross-fitted outcome model is biased unless weights correct it, and "
                    f"{self.sample.treatment} gets none here. Use a built-in model without folds"
                    + ", or DoublyRobust."
                    * bool(self.sample.arms)
                )
        each_fit = iter(fits)
        return [
            Conditional(self, each, {arm: Traceable(self, next(each_fit), each) for arm in groups})
            for each in responses
        ]

    def classify(self, name: str, codes: Array, count: int, also: Sequence[str] = ()) -> Traceable:
        """The chances of some classes, given the history, the treatment and any further columns."""
        sample = self.sample.with_treatment()
        sample = replace(sample, covariates=(*sample.covariates, *also))
        response = Response(name, classes(count), lambda block: codes[block.row])
        models = replace(self.models, always=(*self.models.always, sample.treatment))
        return Traceable(self, models.fit("propensity", sample, [response])[0])

    @cached_property
    def score(self) -> Fitted:
        """The propensity score; for a dose, its mean."""
        sample = self.sample
        if sample.arms and not self._varies:
            known = (sample.counts[1:, None] > 0).astype(float)
            return Given(lambda block: known.repeat(len(block), axis=1))
        family = classes(len(sample.arms)) if sample.arms else Family()
        response = Response(sample.treatment, family, lambda block: block.t)
        (score,) = self.models.fit("propensity", sample, [response])
        is_learned = sample.arms and not isinstance(self.models.propensity, Model)
        if is_learned and calibration_caveats(sample, score):
            return recalibrated(sample, score, sample.shares[:, None] / 20)
        return score

    def chance(self, levels: Levels) -> Traced:
        """Each unit's chance of an arm."""
        return self.as_known(self._propensity.chance(levels))

    def retention(self, levels: Levels) -> Traced:
        """Each unit's chance of staying, with the treatment at these levels."""
        if self.stays is None:
            return Traced(1.0)
        return self.as_known(self._staying.chance(1, {self.sample.treatment: self._each(levels)}))

    def follows(self, levels: Levels) -> Mask:
        """Which units got these arms, and stayed. Any dose counts."""
        got = self.treatment == levels if self.sample.arms else ~np.isnan(self.treatment)
        return got if self.stays is None else got & self.stays

    def as_known(self, fitted: Traced) -> Traced:
        """Fitted values as a doubly robust estimate uses them: known, if it is orthogonal."""
        return Traced(fitted.values) if self.models.is_orthogonal else fitted

    def _each(self, levels: Levels) -> Array:
        return np.broadcast_to(np.asarray(levels, int if self.sample.arms else float), self.size)

    @property
    def _varies(self) -> bool:
        return bool(np.count_nonzero(self.sample.counts) > 1)

    @cached_property
    def _propensity(self) -> Traceable:
        return Traceable(self, self.score)

    @cached_property
    def _staying(self) -> Traceable:
        assert self.stays is not None
        return self.classify("staying in the study", self.stays.astype(int), 2)


class Traceable:
    """A fit whose predictions are traced to its coefficients, and those to its `response`."""

    def __init__(self, step: Step, fit: Fitted, response: Traced | None = None) -> None:
        self.step, self.fit = step, fit

        def own(slope: Floats) -> Floats:
            influence = fit.influence(slope)
            return step.spread(lambda block: np.ravel(influence(block)))

        def by_response(slope: Floats) -> Floats:
            assert isinstance(fit, Glm)
            direction = slope @ fit.inverse
            return step.spread(lambda b: fit.basis.design(b).times(direction)[0] * fit.weight(b))

        inputs = [(response, by_response)] if response and isinstance(fit, Glm) else []
        self.coefficients = Traced(0.0, *inputs, own=own)

    def predict(self, columns: Columns) -> Traced:
        """Each unit's prediction, with other values in some columns."""
        values = self.step.spread(lambda block: self.fit.predict(_with(block, columns))[0])
        return self._traced(values, columns, lambda block: np.ones((1, 1)))

    def chance(self, codes: Levels, columns: Columns = _UNCHANGED) -> Traced:
        """Each unit's chance of a class; 1 if it is not at risk."""
        each = np.broadcast_to(np.asarray(codes, int), self.step.size)

        def of(block: Block) -> Floats:
            found = chances(self.fit, _with(block, columns))[each[block.row], np.arange(len(block))]
            return np.maximum(found, _NO_CHANCE)  # type: ignore[no-any-return]

        def signs(block: Block) -> Floats:
            # The model predicts every class but the first, which has the rest.
            assert isinstance(self.fit, Glm)
            own, others = each[block.row], np.arange(len(self.fit.coef))[:, None] + 1
            return 1.0 * (own == others) - (own == 0)  # type: ignore[no-any-return]

        return self._traced(self.step.spread(of, 1.0), columns, signs)

    def _traced(self, values: Floats, columns: Columns, signs: Callable[[Block], Floats]) -> Traced:
        def slope(derivative: Floats) -> Floats:
            return self.step.sample.sum(
                lambda b: self.fit.slope(_with(b, columns), (derivative[b.row] * signs(b))[None])
            )

        return Traced(values, *[(self.coefficients, slope)] * isinstance(self.fit, Glm))


@dataclass(frozen=True, eq=False)
class Conditional:
    """The mean of a response, given a step's history and treatment."""

    step: Step
    response: Traced
    fits: Mapping[int | None, Traceable]  # by arm, or under None for all

    def at(self, levels: Levels, columns: Columns = _UNCHANGED) -> Traced:
        """Each unit's prediction with the treatment at these levels, and other `columns`."""
        each = self.step._each(levels)
        if None in self.fits:
            return self.fits[None].predict({**columns, self.step.sample.treatment: each})
        used = [(fit, is_in) for arm, fit in self.fits.items() if (is_in := each == arm).any()]
        return reduce(add, (fit.predict(columns) * is_in for fit, is_in in used))  # type: ignore[no-any-return]

    def residual(self, predicted: Traced) -> Traced:
        """The response less a prediction, whose influence is corrected for leverage (HC2)."""
        plain = self.response - predicted

        def hidden(derivative: Floats) -> Floats:
            fits = [each.fit for each in self.fits.values()]
            extra = self.step.spread(lambda block: sum(fit.hc2_factor(block) - 1 for fit in fits))
            return derivative * plain.values * extra

        return Traced(plain.values, (plain, lambda derivative: derivative), own=hidden)


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedFit(Fit):
    """Traced estimates, on a sample whose rows are numbered from 0."""

    influence: Floats  # [estimate, unit]
    weights: Floats  # [group, unit], which tell how many units the estimates rest on
    groups: Mask | None = None  # [estimate, group]

    @property
    def estimates(self) -> Estimates:
        influence, weights = self.influence, self.weights
        by_row = (lambda block: influence[:, block.row]), (lambda block: weights[:, block.row])
        return Estimates(self.values, self.sample, *by_row, self.groups)


def solved(estimates: Sequence[Traced], size: int) -> tuple[Floats, Floats]:
    """The values of some estimates, and each unit's influence on them."""
    influence = [np.broadcast_to(each.influence(), size) for each in estimates]
    return np.array([each.values.item() for each in estimates]), np.array(influence)


def renumbered(sample: Sample, needed_by: str) -> Sample:
    """The sample in memory, with its rows numbered from 0 as units."""
    block = sample.whole(needed_by)
    return replace(sample.with_rows(replace(block, row=np.arange(len(block)))), index=None)


def with_treatment(sample: Sample, name: str, arms: tuple[object, ...], values: Array) -> Sample:
    """The sample with a column of arms' codes, or of doses, as its treatment."""
    block = sample.whole("A plan").with_column(name, values)
    rows = sample.with_rows(replace(block, roles=Roles(name, sample.outcome)))
    levels = {key: labels for key, labels in sample.levels.items() if key != name}
    return replace(rows, treatment=name, arms=arms, levels=levels)


def _with(block: Block, columns: Columns) -> Block:
    changed = {name: values[block.row] for name, values in columns.items()}
    return replace(block, columns={**block.columns, **changed}, memo={})
