"""The mean outcome had everyone got each level, or each dose, of a treatment."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causalgraph.data.sample import Sample
from causalgraph.data.source import open_source
from causalgraph.diagnostics.overlap import Overlap
from causalgraph.diagnostics.targets import TARGETS
from causalgraph.display.plots import curve
from causalgraph.display.tables import BalanceTable
from causalgraph.display.text import Printable
from causalgraph.errors import DataError, MethodError, OverlapError, listing, suggestion
from causalgraph.estimators.arm_method import ArmMethod
from causalgraph.estimators.armfit import ArmFit, Task
from causalgraph.estimators.dose import support, tables
from causalgraph.estimators.dose.effect import as_doses
from causalgraph.estimators.dose.fit import (
    DoseFit,
    assign,
    describe,
    fit_doses,
    require_dose_method,
)
from causalgraph.estimators.estimate import warn_of
from causalgraph.estimators.inference import quantile, spreads_of
from causalgraph.estimators.methods import method_for
from causalgraph.estimators.population import whom, whose_rows
from causalgraph.estimators.request import Method, Options, Request, plain
from causalgraph.estimators.scales import wilson
from causalgraph.identification import Estimand

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_DOSES = 1000
_RARE = 0.01  # a share of the rows


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DoseResponse(Printable):
    """Mean outcomes by level or dose, each about the same population."""

    request: Request
    fit: ArmFit
    _table: pd.DataFrame
    n: int
    n_dropped: int
    population: str
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """By level or dose: `value`, its `se`, and `low` and `high`, which bound its interval."""
        return self._table.copy()

    def describe(self) -> str:
        """A methods paragraph."""
        method: Any = self.request.method
        fit = self.fit
        return describe(method, fit.doses) if isinstance(fit, DoseFit) else str(method.describe())

    def sections(self) -> list[str | pd.DataFrame]:
        estimand, level = self.request.estimand, self.request.options.level
        return [
            f"The mean of {estimand.outcome} had everyone got each value of {estimand.treatment}, "
            f"for {self.population}.",
            self._table,
            f"  {type(self.request.method).__name__}: low and high bound a {100 * level:g}% "
            f"interval for each value alone; {self.n:,} rows used, {self.n_dropped:,} dropped.",
            *(f"  {note}" for note in (*self.caveats, *self.notes)),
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
            "options": asdict(request.options),
            "notes": self.caveats + self.notes,
        }
        return plain(found)  # type: ignore[no-any-return]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the means with their intervals on matplotlib axes, and return them."""
        return curve(self._table, self.request.estimand.outcome, not self.fit.sample.arms, ax)

    def balance(self, terms: list[str] | None = None) -> BalanceTable:
        """How far the rows behind each mean are from everyone, by level or dose and by term."""
        index, gaps = _index(self.fit), tables.standardised_gaps(self.fit, terms)
        columns = {name: each.set_axis(index).loc[self._table.index] for name, each in gaps.items()}
        return BalanceTable(
            pd.DataFrame({name: each.stack() for name, each in columns.items()}),
            "An SMD is the term's mean at a level or dose less its mean in all rows, over its "
            "standard deviation in all rows.",
        )

    def overlap(self) -> Overlap:
        """Each level's or dose's effective sample size, and its share of unsupported rows."""
        if isinstance(self.fit, DoseFit):
            return tables.dose_overlap(self.fit)
        return tables.level_overlap(self.fit, _index(self.fit))


def dose_response(
    estimand: Estimand,
    data: object,
    at: Any = None,
    *,
    method: Method | str | None = None,
    categorical: Sequence[str] = (),
    event: Any = None,
    amounts: Sequence[str] = (),
    missing_codes: Mapping[str, Sequence[Any]] | None = None,
    missing: str = "error",
    weights: str | None = None,
    cluster: str | None = None,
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
    if not isinstance(estimand, Estimand) or estimand.strategy != "backdoor":
        raise MethodError(
            "dose_response needs a backdoor estimand, from cg.identify(graph, treatment, outcome). "
            "For other designs use cg.estimate."
        )
    chosen = method_for("backdoor", method)
    if not isinstance(chosen, ArmMethod) or chosen.default_target() != "ate":
        raise MethodError(f"{chosen!r} gives no means for everyone. Use DoublyRobust.")
    options = Options(
        None,
        None,
        categorical,
        missing,
        weights,
        cluster,
        event,
        missing_codes,
        amounts,
        level=level,
        seed=seed,
    )
    request = Request(estimand, open_source(data), chosen, options)
    named = _named(at)
    sample = _rows(request, chosen, named)
    fit = (_along_levels if sample.arms else _along_doses)(request, sample, named)
    result = DoseResponse(
        request=request,
        fit=fit,
        _table=_table(fit, level).iloc[: named and len(set(named))],
        n=fit.sample.n,
        n_dropped=sample.n_given - fit.sample.n,
        population=whom(fit.sample, TARGETS["ate"], fit.restrictions) + whose_rows(sample, options),
        notes=fit.notes,
        caveats=fit.caveats,
    )
    warn_of(result.caveats)
    return result


def _named(at: Any) -> list[Any] | None:
    if at is None:
        return None
    several = isinstance(at, Iterable) and not isinstance(at, str) and getattr(at, "ndim", True)
    named = list(islice(at, MOST_DOSES + 1)) if several else [at]
    if not 1 <= len(named) <= MOST_DOSES:
        raise MethodError(f"at must name from 1 to {MOST_DOSES:,} levels or doses, or be left out.")
    return named


def _rows(request: Request, method: ArmMethod, named: list[Any] | None) -> Sample:
    """A few numbers are levels, unless all are asked for and some are rare, as a count's are."""
    sample = method.sample(request, every_level=True)
    if named is not None or len(sample.arms) <= 2 or sample.counts.min() >= _RARE * sample.n:
        return sample
    are_numbers = all(isinstance(arm, Real) for arm in sample.arms)
    if are_numbers and sample.treatment not in request.options.categorical:
        return method.sample(request)
    return sample


def _along_levels(request: Request, sample: Sample, named: list[Any] | None) -> ArmFit:
    """The means of the named levels, which are put first, so that only they need overlap."""
    arms = list(sample.arms)
    for level in named or ():
        if np.ndim(level) or level not in arms:
            is_numbered = isinstance(level, Real) and all(isinstance(arm, Real) for arm in arms)
            raise (OverlapError if is_numbered else DataError)(
                f"No row has {sample.treatment} = {level!r}.{suggestion(level, arms)} Its levels "
                f"are {listing(map(repr, arms), 30)}; name some of those."
            )
    order = list(dict.fromkeys(map(arms.index, [*(named or ()), *arms])))
    codes, count = np.argsort(order), max(len(set(named or arms)), 2)
    sample = sample.map(lambda block: block.changed(t=codes[block.t]))
    sample = replace(sample, arms=tuple(arms[place] for place in order))
    method: Any = request.method
    try:
        return method.run(sample, Task(TARGETS["ate"], request.options.seed, count))  # type: ignore[no-any-return]
    except OverlapError as error:
        raise OverlapError(
            f"Not everyone could have got each level of {sample.treatment!r}. Name those that all "
            f"could in at=, or compare two levels with cg.estimate. {error}"
        ) from None


def _along_doses(request: Request, sample: Sample, named: list[Any] | None) -> DoseFit:
    method, seed, name = require_dose_method(request), request.options.seed, sample.treatment
    if named is not None:
        doses = pd.unique(as_doses(named, name))
        support.Observed(sample).require(doses)
    assignment, left_out = assign(sample, method, seed), 0
    if named is None:
        doses, left_out = support.supported_grid(sample, assignment)
    thin = support.require_support(sample, doses, support.unsupported(sample, assignment, doses))
    fit = fit_doses(sample, method, assignment, doses, seed)
    if named is not None:
        return replace(fit, caveats=thin)
    # The ends of a curve are nearly always thin, so doses that nobody asked for raise no warning.
    cut = f"{left_out} doses are left out: too many rows have almost no counterpart near them."
    return replace(fit, notes=(*thin, cut) if left_out else thin)


def _index(fit: ArmFit) -> pd.Index[Any]:
    values: Any = fit.doses if isinstance(fit, DoseFit) else list(fit.sample.arms[: len(fit.means)])
    return pd.Index(values, name=fit.sample.treatment)  # type: ignore[no-any-return]


def _table(fit: ArmFit, level: float) -> pd.DataFrame:
    spreads, values = spreads_of(fit.sample, fit.influence, tables.loads_of(fit)), fit.means
    errors = np.array([spread.se for spread in spreads])
    unseen = 0.0 if fit.unseen_variance is None else fit.unseen_variance
    widths = np.sqrt((errors * [spread.stretch for spread in spreads]) ** 2 + unseen)
    reach = np.array([quantile(level, spread.df) for spread in spreads])
    low, high = values - reach * widths, values + reach * widths
    if fit.sample.is_binary:
        values = values.clip(0, 1)
        low, high = wilson(values, widths**2, tables.effective_sizes(fit), reach)
    return pd.DataFrame({"value": values, "se": errors, "low": low, "high": high}, _index(fit))
