"""The mean outcome had everyone got each level, or each dose, of a treatment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow, in_arm
from causalgraph.data.sample import Sample
from causalgraph.diagnostics.balance import standardised_gaps
from causalgraph.diagnostics.chances import TARGETS
from causalgraph.diagnostics.positivity import Overlap, level_overlap
from causalgraph.display.plots import curve
from causalgraph.display.progress import working
from causalgraph.display.tables import BalanceTable
from causalgraph.display.text import Printable
from causalgraph.errors import (
    Caveat,
    DataError,
    Message,
    MethodError,
    OverlapError,
    listing,
    prefixed,
    suggestion,
    warn_of,
)
from causalgraph.estimators.adjustment import AdjustedFit, AdjustingMethod
from causalgraph.estimators.arms import ArmFit
from causalgraph.estimators.dose import DoseFit
from causalgraph.estimators.effect import not_eligible, remarks
from causalgraph.estimators.estimate import judge_positivity, offering_imputation
from causalgraph.estimators.imputation import each_imputation, pooled_means
from causalgraph.estimators.method import (
    Method,
    Missing,
    Options,
    Request,
    among_eligible,
    as_doses,
    require_baseline,
)
from causalgraph.estimators.methods import MethodName, method_for
from causalgraph.estimators.scores import Task
from causalgraph.identification import Estimand
from causalgraph.inference.covariance import Covariance
from causalgraph.inference.intervals import quantile, wilson
from causalgraph.values import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DOSES = 1000
_RARE = 0.01  # a share of the rows


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DoseResponse(Printable, Result):
    """Mean outcomes by level or dose, each about the same population."""

    request: Request
    fit: AdjustedFit
    covariance: Covariance
    _table: pd.DataFrame
    n: int
    n_dropped: int
    population: str
    notes: tuple[str, ...] = ()
    caveats: tuple[Caveat, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """By level or dose: `value`, its `se`, and `low` and `high`, which bound its interval."""
        return self._table.copy()

    def describe(self) -> str:
        """A methods paragraph."""
        return self.fit.describe() if isinstance(self.fit, DoseFit) else self.fit.method.describe()

    def sections(self) -> list[str | pd.DataFrame]:
        estimand, level = self.request.estimand, self.request.options.level
        key = (
            f"low and high bound a {100 * level:g}% interval for each value alone; "
            f"{self.n:,} rows used, {self.n_dropped:,} dropped."
        )
        return [
            f"The mean of {estimand.outcome} had everyone got each value of {estimand.treatment}, "
            f"for {self.population}.",
            self._table,
            Message(f"  {type(self.request.method).__name__}: {key}", f"In the table, {key}"),
            *(prefixed("  ", note) for note in (*self.caveats, *self.notes)),
        ]

    def to_dict(self) -> dict[str, Any]:
        """The result and every option behind it, as plain values that strict JSON can hold."""
        request = self.request
        found = {
            "table": self._table.reset_index(names="at").to_dict("records"),
            "level": request.options.level,
            "n": self.n,
            "n_dropped": self.n_dropped,
            "population": self.population,
            "method": request.method,
            **remarks(request, self.notes, self.caveats),
        }
        return plain(found)  # type: ignore[no-any-return]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the means with their intervals on matplotlib axes, and return them."""
        return curve(self._table, self.request.estimand.outcome, not self.fit.sample.arms, ax)

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """How far the rows behind each mean are from everyone, by level or dose and by term."""
        index, gaps = _index(self.fit), _gaps(self.fit, terms)
        columns = {name: each.set_axis(index).loc[self._table.index] for name, each in gaps.items()}
        return BalanceTable(
            pd.DataFrame({name: each.stack() for name, each in columns.items()}),
            "An SMD is the term's mean at a level or dose less its mean in all rows, over its "
            "standard deviation in all rows.",
        )

    def overlap(self) -> Overlap:
        """Each level's or dose's effective sample size, and its share of unsupported rows."""
        fit: Any = self.fit
        if isinstance(fit, DoseFit):
            return fit.overlap()
        return level_overlap(fit.sample, fit.scores[0], _index(fit), self.covariance.effective_rows)


def dose_response(
    estimand: Estimand,
    data: object,
    at: Any = None,
    *,
    method: Method | MethodName | None = None,
    categorical: Sequence[str] = (),
    event: Any = None,
    amounts: Sequence[str] = (),
    missing_codes: Mapping[str, Sequence[Any]] | None = None,
    fill: Mapping[str, Any] | None = None,
    where: Mapping[str, Any] | None = None,
    missing: Missing = "error",
    imputations: int = 20,
    weights: str | None = None,
    cluster: str | Sequence[str] | None = None,
    survey_strata: str | None = None,
    level: float = 0.95,
    seed: int = 0,
) -> DoseResponse:
    """The mean outcome had everyone got each level or dose, doubly robust by default.

    `at` names the levels or doses. By default they are all levels, or those of 21 doses across the
    middle nine tenths of the data that the overlap rule allows. The keywords are `estimate`'s.

    >>> data = pd.DataFrame({"t": list("aabbcc"), "y": [1, 3, 4, 6, 7, 11]})
    >>> curve = cg.dose_response(cg.identify(cg.Graph("t -> y"), "t", "y"), data)
    >>> curve.table["value"].round(6).to_dict()
    {'a': 2.0, 'b': 5.0, 'c': 9.0}
    """
    options = Options.of(locals())
    if not isinstance(estimand, Estimand) or estimand.strategy != "backdoor":
        raise MethodError(
            "dose_response needs a backdoor estimand, from cg.identify(graph, treatment, outcome). "
            "For other designs use cg.estimate."
        )
    chosen = method_for("backdoor", method)
    if not isinstance(chosen, AdjustingMethod) or chosen.default_target() != "ate":
        raise MethodError(f"{chosen!r} gives no means for everyone. Use DoublyRobust.")
    request = Request.of(estimand, data, chosen, options)
    require_baseline(request.estimand, request.options)
    named = _named(at)
    with working("Estimating"), offering_imputation(request):
        if missing == "impute":
            rows = partial(_rows, method=chosen, named=named)
            curves = each_imputation(request, rows, lambda each, _: _curve(each, chosen, named))
        else:
            curves = [_curve(request, chosen, named)]
    result = curves[0] if len(curves) == 1 else _pooled(request, curves)
    warn_of(result.caveats)
    return result


def _pooled(request: Request, curves: list[DoseResponse]) -> DoseResponse:
    """Rubin's rules, at the levels or doses that every imputation supports."""
    first, level = curves[0], request.options.level
    shared = [at for at in first.table.index if all(at in each._table.index for each in curves)]
    if not shared:
        raise OverlapError("No dose has support in every imputation. Ask estimate for the slope.")
    df = dict(zip(_index(first.fit), first.covariance.df, strict=True))
    table = pd.concat(
        pooled_means(
            [c._table.loc[[at]] for c in curves], df[at], level, first.fit.sample.is_binary
        )
        for at in shared
    )
    note = (
        f"{len(curves)} imputations were pooled by Rubin's rules, which assumes that the values "
        "are missing at random. Balance and overlap are those of the first."
    )
    return replace(first, request=request, _table=table, notes=(*first.notes, note))


def _curve(request: Request, chosen: AdjustingMethod, named: list[Any] | None) -> DoseResponse:
    """The result on data whose blanks need no imputing."""
    options, sample = request.options, _rows(request, chosen, named)
    task = Task(TARGETS["ate"], options.seed)
    if sample.arms:
        sample = _levels_first(sample, named or [])
        task = replace(task, arms=max(len(set(named or sample.arms)), 2))
    else:
        chosen.require_doses(request)
        task = replace(task, doses=pd.unique(as_doses(named or [], sample.treatment)))
    try:
        fit = among_eligible(chosen.solve(sample, task).described(options), request)
        caveats = judge_positivity(fit)
    except OverlapError as error:
        if not sample.arms:
            raise
        raise OverlapError(
            f"Not everyone could have got each level of {sample.treatment!r}. Name those that all "
            f"could in at=, or compare two levels with cg.estimate. {error}"
        ) from None
    notes: tuple[str, ...] = ()
    if not sample.arms and named is None:  # a curve's ends are nearly always thin, and unasked for
        notes, caveats = caveats, ()
    covariance = fit.covariance_of(fit.estimates)
    table = _means_table(fit, covariance, options.level)  # of two levels, if only one was named
    return DoseResponse(
        request=request,
        fit=fit,
        covariance=covariance,
        _table=table.head(len(set(named))) if named else table,
        n=fit.n,
        n_dropped=fit.n_dropped + not_eligible(request),
        population=fit.population,
        notes=(*sample.notes, *notes, *fit.notes),
        caveats=(*caveats, *fit.caveats),
    )


def _named(at: Any) -> list[Any] | None:
    if at is None:
        return None
    several = isinstance(at, Iterable) and not isinstance(at, str) and getattr(at, "ndim", True)
    named = list(islice(at, MOST_DOSES + 1)) if several else [at]
    if not 1 <= len(named) <= MOST_DOSES:
        raise MethodError(f"at must name from 1 to {MOST_DOSES:,} levels or doses, or be left out.")
    return named


def _rows(request: Request, method: AdjustingMethod, named: list[Any] | None) -> Sample:
    """The sample. A few numbers are levels, unless all are asked for and some are rare."""
    sample = method.prepare(request, every_level=True)
    if named is not None or len(sample.arms) <= 2 or sample.counts.min() >= _RARE * sample.n:
        return sample
    are_numbers = all(isinstance(arm, Real) for arm in sample.arms)
    if are_numbers and sample.treatment not in request.options.categorical:
        amounts = (*request.options.amounts, sample.treatment)  # a count, which is a dose
        return method.prepare(request.with_options(amounts=amounts))
    return sample


def _levels_first(sample: Sample, named: list[Any]) -> Sample:
    """The sample with the named levels as its first arms, so that only they need positivity."""
    arms = list(sample.arms)
    for level in named:
        if np.ndim(level) or level not in arms:
            is_numbered = isinstance(level, Real) and all(isinstance(arm, Real) for arm in arms)
            raise (OverlapError if is_numbered else DataError)(
                f"No row has {sample.treatment} = {level!r}.{suggestion(level, arms)} Its levels "
                f"are {listing(map(repr, arms), 30)}; name some of those."
            )
    order = list(dict.fromkeys(map(arms.index, [*named, *arms])))
    codes = np.argsort(order)
    sample = sample.map(lambda block: block.changed(t=codes[block.t]))
    return replace(sample, arms=tuple(arms[place] for place in order))


def _index(fit: AdjustedFit) -> pd.Index[Any]:
    values: Any = list(fit.sample.arms[: len(fit.values)]) or fit.task.doses
    return pd.Index(values, name=fit.sample.treatment)  # type: ignore[no-any-return]


def _gaps(fit: AdjustedFit, terms: list[str] | None) -> dict[str, pd.DataFrame]:
    if isinstance(fit, DoseFit):
        return fit.gaps(terms)
    assert isinstance(fit, ArmFit)
    count, weights = len(fit.values), fit.balancing_weights()

    def by_arm(weights: ByRow) -> ByRow:
        totals = fit.sample.sum(lambda block: in_arm(block, count) @ weights(block))
        return lambda block: in_arm(block, count) * weights(block) / totals[:, None]

    return standardised_gaps(fit.sample, by_arm(lambda b: b.w), weights and by_arm(weights), terms)


def _means_table(fit: AdjustedFit, covariance: Covariance, level: float) -> pd.DataFrame:
    values, errors = fit.values, covariance.se
    reach = np.array([quantile(level, df) for df in covariance.df])
    low, high = values - reach * errors, values + reach * errors
    if fit.sample.is_binary:
        values = values.clip(0, 1)
        low, high = wilson(values, errors**2, covariance.effective_rows, reach)
    return pd.DataFrame({"value": values, "se": errors, "low": low, "high": high}, _index(fit))
