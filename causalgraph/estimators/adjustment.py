"""What the methods that adjust for covariates share: their fit, their effect and their steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from causalgraph.data.block import Block, ByRow, Floats
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.chances import TARGETS, Target
from causalgraph.diagnostics.positivity import REFUSE_ABOVE
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Method, Options, Request, whose_rows
from causalgraph.estimators.scores import Task, gauge_for, require_trim
from causalgraph.inference.covariance import Covariance, sandwich
from causalgraph.inference.estimates import Estimates, FirstStage, Parts, stacked
from causalgraph.models.basis import read_terms
from causalgraph.models.fitted import Logistic, Response, Rows
from causalgraph.models.model import AnyModel, Model, fit_models, is_flexible, require_model
from causalgraph.parallel import cached_property

# A textbook method gives the numbers of other tools, while its arms are large enough for them.
NORMAL_ROWS = 50  # effective rows for a normal interval; with fewer it is Student's
_UNCORRECTED_UNITS = 10  # effective rows or clusters for HC0 or CR1; with fewer it is HC2 or CR2
PLANNED = ("backdoor", "network", "sequential", "longitudinal")  # for methods that can be iterated


@dataclass(frozen=True)
class AdjustingMethod(Method):
    """A method that adjusts for covariates. A subclass writes `fit_arms` and `describe`."""

    strategies: ClassVar[tuple[str, ...]] = ("backdoor", "network")
    streams: ClassVar[bool] = True
    takes_many_arms: ClassVar[bool] = True
    takes_doses: ClassVar[bool] = False  # then it writes `fit_doses` too
    checks: ClassVar[tuple[str, ...]] = (
        *("implications", "alternative_adjustment", "simulated_outcome", "balance", "overlap"),
        *("placebo_treatment", "random_common_cause", "subset"),
    )

    def __post_init__(self) -> None:
        for role in ("propensity", "outcome"):
            if hasattr(self, role):
                require_model(getattr(self, role), role)
        require_trim(getattr(self, "trim", None))
        for option in fields(self):
            value = getattr(self, option.name)
            if isinstance(option.default, bool) and not isinstance(value, bool | np.bool_):
                raise MethodError(f"{option.name} must be True or False, not {value!r}.")

    def fit_arms(self, sample: Sample, task: Task) -> AdjustedFit:
        """The target's mean outcome under each arm."""
        raise NotImplementedError

    def fit_doses(self, sample: Sample, task: Task) -> AdjustedFit:
        """Everyone's mean outcome under each of the task's doses, or else the mean slope."""
        raise NotImplementedError

    def score_model(self) -> AnyModel:
        """The propensity model that the method uses; None if it has none."""
        return getattr(self, "propensity", None)

    def models(self) -> list[AnyModel]:
        """Every nuisance model that the method uses."""
        return [m for m in (self.score_model(), getattr(self, "outcome", None)) if m is not None]

    @property
    def is_textbook(self) -> bool:
        """Whether the user gave every model's terms, so that other tools give the same number."""
        return bool(self.models()) and not is_flexible(*self.models())

    def describe_for(self, target: Target) -> str:
        """The methods paragraph, where it depends on the target."""
        return self.describe()

    def including(self, columns: Sequence[str]) -> Self:
        """The method with more covariates among any terms that the user listed."""
        changes = {name: model for name, model in vars(self).items() if isinstance(model, Model)}
        for column in columns:
            changes = {name: model.including(column) for name, model in changes.items()}
        terms = getattr(self, "terms", None)
        return replace(self, **changes, **({} if terms is None else {"terms": (*terms, *columns)}))

    def prepare(self, request: Request, *, every_level: bool = False) -> Sample:
        estimand, model = request.estimand, self.score_model()
        return prepare(
            request.source,
            request.options,
            estimand.treatment,
            estimand.outcome,
            estimand.adjustment,
            numbers=[model] if isinstance(model, str) else [],
            every_level=every_level,
            absorbs=self.absorbs,
            on_or_off=estimand.strategy == "network",
        )

    def fit(self, sample: Sample, request: Request) -> AdjustedFit:
        options, doses = request.options, None
        if not sample.arms:
            self.require_doses(request)
            doses = options.doses(sample.treatment)
        if not sample.arms and doses is None:
            request.refuse("scale", why="the effect of one more unit of a dose is a difference")
        fit = self.solve(sample, Task(TARGETS[options.target], options.seed, doses=doses))
        return fit.described(options)

    def solve(self, sample: Sample, task: Task) -> AdjustedFit:
        """The fit, after what all methods do about further arms and missing outcomes."""
        given = sample
        _require_outcomes(sample, task)
        if len(sample.arms) > 2 and not self.takes_many_arms:
            sample = self._two_arms(sample, task.target)
        missingness: tuple[FirstStage, ...] = ()
        if sample.has_gaps:
            sample, stage = weigh_observed(sample, self.score_model(), task.seed)
            missingness = (stage,)
        fit = self.fit_arms(sample, task) if sample.arms else self.fit_doses(sample, task)
        if fit.given is not None:  # it handed the question to another method, which has solved it
            return fit
        nuisance = {**fit.nuisance, "missingness": [stage.model for stage in missingness]}
        stages = fit.first_stages + missingness
        return replace(fit, method=self, given=given, nuisance=nuisance, first_stages=stages)

    def require_doses(self, request: Request) -> None:
        """Raise unless the method and the keywords have a meaning for a dose."""
        name = request.estimand.treatment
        levels = (
            f" If the numbers in {name!r} are codes for a few levels, list it in categorical= and "
            "name two with treated= and control=."
        )
        if not self.takes_doses:
            raise MethodError(
                f"{type(self).__name__} compares levels, and {name!r} is a dose: it holds more "
                f"than two numbers. Use DoublyRobust or Regression.{levels}"
            )
        request.refuse("target", why=f"{name!r} is a dose, whose effect is about everyone")
        if getattr(self, "trim", None):
            raise MethodError(
                f"trim is for scores of levels, and {name!r} is a dose. Leave it out.{levels}"
            )
        if isinstance(model := self.score_model(), str) or hasattr(model, "predict_proba"):
            raise MethodError(
                f"propensity={model!r} gives chances of levels, and {name!r} is a dose. Give a "
                f"model of its mean: Auto, Linear or a scikit-learn regressor.{levels}"
            )

    def _two_arms(self, sample: Sample, target: Target) -> Sample:
        if target.arm is None:
            raise MethodError(
                f"{type(self).__name__} compares two levels, and would leave the rows with "
                f"{listing(map(repr, sample.arms[2:]))} out of an effect about everyone. "
                "Use DoublyRobust or Weighting, or target='att'."
            )
        return replace(sample.where(lambda block: block.t < 2), arms=sample.arms[:2])


@dataclass(frozen=True, eq=False, kw_only=True)
class AdjustedFit(Fit):
    """Adjusted mean outcomes, whose influence function stacks that of the nuisance models."""

    task: Task
    parts: Callable[[Block], Parts]
    first_stages: tuple[FirstStage, ...] = ()
    has_hc2: bool = False  # `parts` already restores what each row hides of its own variance
    restrictions: tuple[str, ...] = ()  # on the population, each a clause such as "with ..."
    tables: Mapping[str, Callable[[], pd.DataFrame]] = field(default_factory=dict)
    subgroup: Callable[[Rows], AdjustedFit] | None = None  # averages the models over some rows
    dependence: Callable[[AdjustedFit, Floats], Covariance] | None = None  # beyond clusters
    # `solve` fills these in.
    method: AdjustingMethod = field(default_factory=AdjustingMethod)
    given: Sample = None  # type: ignore[assignment]  # the rows before any were trimmed

    def group_weights(self) -> ByRow:
        """Each row's weight in each of the values."""
        raise NotImplementedError

    @property
    def ends(self) -> Sequence[Any]:
        """The levels or doses compared, the control first; None for one more unit of a dose."""
        doses = self.task.doses
        return self.sample.arms or ((None, None) if doses is None else doses.tolist())

    def compared(self) -> str:
        """What is compared, in words."""
        sample, name = self.sample, self.sample.label(self.sample.treatment)
        if sample.arms:
            return sample.comparison()
        if self.task.doses is None:
            unit = sample.units.get(sample.treatment, "unit").removesuffix("s")
            return f"one more {unit} of {name}"
        return f"{name} = {self.ends[-1]:.12g} against {self.ends[0]:.12g}"

    def whom(self) -> str:
        """The target among the rows used, with the clauses that narrowed those."""
        used, target = self.sample, self.task.target
        return ", ".join([target.in_words(used, bool(self.restrictions)), *self.restrictions])

    @property
    def n_dropped(self) -> int:
        return self.given.n_given - self.n

    def described(self, options: Options) -> Self:
        """The fit with its comparison and population in words."""
        names = self.given.covariates
        return replace(
            self,
            comparison=self.compared(),
            population=self.whom() + whose_rows(self.given, options),
            notes=self.notes + omitted_note(self.method, names, (*names, self.given.treatment)),
        )

    @cached_property
    def estimates(self) -> Estimates:
        influence = stacked(self.sample, self.parts, self.first_stages)
        own_group = np.eye(len(self.values), dtype=bool)
        return Estimates(self.values, self.sample, influence, self.group_weights(), own_group)

    def covariance(self, gradient: Floats) -> Covariance:
        if self.dependence:
            return self.dependence(self, gradient)
        return self.covariance_of(self.estimates.led_by(0.0, gradient))

    def covariance_of(self, estimates: Estimates) -> Covariance:
        """The covariance of any functions of the values."""
        if self.sample.is_stratified:
            return sandwich(estimates)
        is_due = self.sample.is_clustered or not self.has_hc2
        if not self.method.is_textbook:
            return sandwich(estimates, corrected=is_due)
        found = sandwich(estimates, corrected=False)
        if found.effective_units.min() < _UNCORRECTED_UNITS:
            return sandwich(estimates, corrected=is_due)
        is_normal = not self.sample.is_clustered and found.effective_rows.min() >= NORMAL_ROWS
        return replace(found, df=np.full(len(found.df), np.inf)) if is_normal else found

    def within(self, rows: Rows, size: int, options: Options) -> Fit | None:
        if self.subgroup is None:
            return None
        given = replace(self.given.where(rows), n_given=size)
        _require_outcomes(given, self.task)
        _require_outcomes(self.sample.where(rows), self.task)  # after any trimming
        return replace(self.subgroup(rows), method=self.method, given=given).described(options)

    @cached_property
    def frozen(self) -> AdjustingMethod:
        """The method with what its models chose held fixed, for quick refits on similar rows."""
        chosen = {role: fits[0].frozen() for role, fits in self.nuisance.items() if fits}
        known = {role: m for role, m in chosen.items() if m and hasattr(self.method, role)}
        return replace(self.method, **known)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AdjustedEffect(Effect):
    """An effect from rows made comparable on an adjustment set."""

    fit: AdjustedFit

    @property
    def method(self) -> AdjustingMethod:
        return self.fit.method

    @property
    def target(self) -> str:
        return self.fit.task.target.name

    @property
    def sample(self) -> Sample:
        """The rows that the method was given."""
        return self.fit.given

    @property
    def treated(self) -> Any:
        """The level or dose that counts as treated; None for one more unit of a dose."""
        return self.fit.ends[1]

    @property
    def control(self) -> Any:
        """The level or dose that it is compared with."""
        return self.fit.ends[0]

    @property
    def means(self) -> dict[Any, float]:
        """The target's mean outcome under each of the two; empty for a slope."""
        values = self.fit.values.tolist()
        return dict(zip(self.fit.ends, values, strict=False)) if len(values) > 1 else {}

    def details(self) -> dict[str, Any]:
        return {"treated": self.treated, "control": self.control, "means": self.means}


def _require_outcomes(sample: Sample, task: Task) -> None:
    count = len(sample.arms)
    recorded = (
        sample.sum(lambda block: np.bincount(block.t[block.r > 0], minlength=count))
        if sample.has_gaps and count
        else sample.counts
    )
    for arm, rows in zip(sample.arms[: task.arms], recorded, strict=False):
        if rows < 2:
            raise DataError(
                f"Only {rows} usable rows have {sample.treatment} = {arm}, and no error can be "
                "measured from fewer than 2. Add rows, or merge the level with another."
            )


def omitted_note(method: Any, needed: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    """A note if given terms leave out a `needed` column: users take them for extra terms."""
    given = [getattr(each, "terms", None) for each in method.models() or [method]]
    used = {name for terms in given for term in read_terms(terms, known) for name in term}
    absent = [name for name in needed if name not in used]
    note = f"No given term holds {listing(absent)}, which the graph says must be adjusted for."
    return (note,) if absent else ()


_LEAST_CHANCE = 0.01


def weigh_observed(sample: Sample, model: AnyModel, seed: int) -> tuple[Sample, FirstStage]:
    """The sample with `r` as one over the chance that the outcome is recorded, and that model.

    It has the terms of the propensity `model`, if there is one, and the treatment.
    """
    if not sample.arms or model is None or isinstance(model, str):
        model = gauge_for(model)  # a dose's model predicts a number, so only its terms carry over
    model = model.including(sample.treatment) if isinstance(model, Model) else model
    wider = sample.with_treatment()
    response = Response(
        "whether the outcome is recorded", Logistic(), lambda block: 1.0 * (block.r > 0)
    )
    (fit,) = fit_models(model, wider, [response], "propensity", seed=seed)

    def chance(block: Block) -> Floats:
        return np.maximum(fit.predict(block)[0], 1e-9)  # type: ignore[no-any-return]

    def derivative(block: Block, parts: Parts) -> Floats:
        return -parts.residual[:, None] / chance(block)

    def lacking(block: Block) -> tuple[Any, Any]:
        is_low = chance(block) < _LEAST_CHANCE
        return is_low.sum(), np.count_nonzero((chance(block) <= 1e-9) & (block.r > 0))

    unsupported, impossible = wider.sum(lacking)
    if impossible or unsupported > REFUSE_ABOVE * sample.n:
        raise DataError(
            f"The outcome {sample.outcome!r} is almost never recorded for rows like "
            f"{unsupported / sample.n:.0%} of the data, so no weights can make up for them. "
            "Leave such rows out, or pass missing='drop', and report the narrower population."
        )
    weighed = wider.map(lambda block: block.changed(r=(block.r > 0) / chance(block)))
    return replace(weighed, covariates=sample.covariates), FirstStage(fit, derivative)
