"""From one row for each unit and period to the steps of a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Floats, Ints, Mask, Roles
from causalgraph.data.panel import changing, placed, require_fixed
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.data.source import everyone
from causalgraph.data.strata import design_of
from causalgraph.designs.plans import Pair, PlanFit, Treatment, fit_plans, read_plans
from causalgraph.errors import DataError, MethodError, NotIdentifiable, listing
from causalgraph.estimators.iterated import Models, Step, renumbered
from causalgraph.estimators.method import Request
from causalgraph.identification.plans import RULES_FAIL, Longitudinal, lagged, unlagged

_NAME = "A longitudinal design"


@dataclass(frozen=True, eq=False)
class Visits:
    """The columns by period and unit. A unit's values after it has left mean nothing."""

    units: Sample  # with the last outcome, and the levels and centres of all columns
    periods: pd.Index[Any]  # those that have a treatment
    seen: Mask  # [period, unit], with a last row for whether the outcome is known
    columns: Mapping[str, Mapping[int, Array]]  # by name and period, where it is known
    baseline: tuple[str, ...]

    def history(self, design: Longitudinal, at: int) -> Sample:
        """The units seen in a period, with all that is known before its treatment."""
        sources = {name: (name, 0) for name in self.baseline}
        for name in (name for name in self.columns if name not in self.baseline):
            end = at + (name in design.before)
            known = (period for period in self.columns[name] if period < end)
            sources |= {lagged(name, at - period): (name, period) for period in known}
        covariates, units, block = tuple(sources), self.units, self.units.whole("A plan")
        sources[design.treatment] = design.treatment, at
        columns = {key: self.columns[name][period] for key, (name, period) in sources.items()}
        block = replace(block, columns={**block.columns, **columns})
        names = {key: name for key, (name, _) in sources.items()}
        return replace(
            units.with_rows(block if self.seen[at].all() else block.take(self.seen[at])),
            covariates=covariates,
            levels={key: units.levels[name] for key, name in names.items() if name in units.levels},
            centres={**units.centres, **{key: units.centres[name] for key, name in names.items()}},
            dates=tuple(key for key in covariates if names[key] in units.dates),
        )


class LongitudinalAnalysis:
    """A plan over the periods of a longitudinal design."""

    def prepare(self, request: Request) -> Visits:
        """The checked rows, arranged by period and unit."""
        design, options = request.estimand, replace(request.options, treated=None, control=None)
        outcome, drops = design.outcome, options.missing == "drop"
        frame, row, who, periods, labels = _read(request)
        constant = {n for n in [*design.covariates, outcome] if not changing(frame[n], who).size}
        if options.survey_strata:  # a survey samples units, and its design is that of all rows
            options = replace(options, cluster=options.cluster or design.unit)
            design_of(request.source, options.survey_strata, options.cluster)
        steps = len(periods) - (not design.is_immediate)
        if steps < 1:
            raise DataError(
                f"The data hold one {design.period}, and the outcome needs a later one."
            )
        baseline = _baseline(design, constant, len(periods))
        frame = frame.assign(**{n: frame[n].array.take(row[0, who]) for n in baseline})
        source = request.source.with_rows
        plain = replace(
            options, weights=None, cluster=None, second_cluster=None, survey_strata=None
        )

        # The outcome is read from all rows, since any of them may leave it blank.
        outcomes = prepare(source(frame), replace(plain, missing="weight"), None, outcome, ())
        block = outcomes.whole(_NAME)
        y, has_y = (np.append(each, 0)[row] for each in (block.y, block.r))
        is_recorded = (has_y > 0) | (row < 0)
        earlier = _earlier_outcomes(design, is_recorded[:-1], outcome in constant)
        needed = [*earlier] if options.missing == "weight" else [*earlier, -1]
        blank: Any = ~is_recorded[needed].all(axis=0)
        if blank.any() and not drops:
            raise DataError(
                f"{blank.sum():,} units, such as {design.unit} = {labels[blank][0]}, lack "
                f"{outcome} in the last {design.period}, or in one that later treatments depend "
                "on. Pass missing='drop' to leave them out, or missing='weight' to count a blank "
                "last outcome as dropout."
            )

        # The other columns are read up to the last step, and a unit with a blank there is lost.
        wanted = row[:steps, ~blank][row[:steps, ~blank] >= 0]
        variables = [design.treatment, *design.covariates]
        long = prepare(source(frame.iloc[wanted]), plain, None, None, variables)
        block, place = long.whole(_NAME), np.full(len(frame) + 1, -1)
        place[wanted[block.row]] = np.arange(len(block))
        kept = np.flatnonzero(((place[row[:steps]] >= 0) == (row[:steps] >= 0)).all(axis=0))

        # A unit's first row gives its weight and its cluster.
        firsts = source(frame.iloc[row[0, kept]])
        units = prepare(firsts, options, None, None, (), carried=[design.treatment])
        kept = kept[units.gather(lambda block: block.row)]
        at, y, has_y = place[row[:steps, kept]], y[:, kept], has_y[-1, kept]
        if not has_y.any():
            raise DataError(
                f"No complete unit has {outcome} in the last {design.period}. Add some."
            )

        columns = {
            name: dict(enumerate(block.columns[name][at[: 1 if name in baseline else steps]]))
            for name in variables
        }
        columns[outcome] = {period: y[period] for period in earlier}
        units = replace(_with_outcome(units, long, outcomes, y[-1], has_y), n_given=len(labels))
        return Visits(units, periods[:steps], np.vstack([at >= 0, has_y > 0]), columns, baseline)

    def fit(self, visits: Visits, request: Request) -> PlanFit:
        """The two plans' mean outcomes, had no unit dropped out."""
        design, options, count = request.estimand, request.options, len(visits.periods)
        pairs, name = _plans(request, count), design.treatment
        histories = [visits.history(design, at) for at in range(count)]
        known = list(dict.fromkeys(each for history in histories for each in history.covariates))
        _require_readable(design, pairs, known)
        treatments = [lagged(name, lag) for lag in range(1, count)]
        models = Models.of(request, [*known, name], [*treatments, name])
        treatment, decisions = Treatment.read(request, name, pairs), []
        for at, (history, pair) in enumerate(zip(histories, pairs, strict=True)):
            seen, stays = visits.seen[at : at + 2]
            step = Step(history, visits.units.n, models, None if (seen == stays).all() else stays)
            label = f"{design.period} {visits.periods[at]}"
            decisions.append(treatment.decided(label, step, pair, treatments[0] if at else None))
        control, treated = (
            f"{words[0]}, in every {design.period}" if len(set(words)) == 1 else "; ".join(words)
            for words in zip(*(each.words for each in decisions), strict=True)
        )
        fit = fit_plans(visits.units, decisions, f"({treated}) against ({control})", request)
        population = f"all {fit.n:,} units"
        if lost := np.count_nonzero(~visits.seen[-1]):
            population += f", had the {lost:,} that dropped out stayed"
        if fit.n_dropped:
            population += f", among those with complete data ({fit.n_dropped:,} left out)"
        if options.weights:
            population += f", weighted by {options.weights}"
        return replace(fit, noun="units", population=population)


def _read(request: Request) -> tuple[pd.DataFrame, Ints, Ints, pd.Index[Any], pd.Index[Any]]:
    """The frame, its rows by period and unit, each row's unit, and the periods and units."""
    design, options, drops = request.estimand, request.options, request.options.missing == "drop"
    fixed = list(filter(None, [options.weights, *options.design_columns, *options.groupings]))
    names = list(dict.fromkeys([*design.columns, *fixed, *options.categorical]))
    table = request.source.table(names, identifiers=[design.unit, *options.design_columns])
    # Rows chosen by what changes would pass for dropout, and might be chosen by the treatment.
    for name in options.where or ():
        if name != design.period:
            whole = everyone(request.source).table([design.unit, name], identifiers=[design.unit])
            labelled = whole.whole(_NAME).dropna(subset=design.unit)
            codes, labels = pd.factorize(labelled[design.unit])
            require_fixed(labelled[name], codes, pd.Index(labels, name=design.unit))
    frame, places, periods, units, _ = placed(table.whole(_NAME), design.unit, design.period, drops)
    if frame.empty:
        raise DataError("The data have no rows. Check the file, or the filter that made the frame.")
    row, who = _grid(places, periods, units), places % len(units)
    for name in fixed:
        require_fixed(frame[name], who, units)
    return frame, row, who, periods, units


def _with_outcome(
    units: Sample, long: Sample, outcomes: Sample, y: Floats, has_y: Floats
) -> Sample:
    """The units with their last outcome, and what was learnt of the columns in all periods."""
    name, units = outcomes.outcome, renumbered(units, _NAME)
    block = units.whole(_NAME).with_column(name, y)
    return replace(
        units.with_rows(replace(block, r=has_y, roles=Roles("", name))),
        outcome=name,
        levels=long.levels,
        dates=long.dates,
        is_binary=outcomes.is_binary,
        centres={**long.centres, name: float(y @ has_y / has_y.sum())},
        notes=tuple(dict.fromkeys([*units.notes, *long.notes, *outcomes.notes])),
        units=outcomes.units,
    )


def _grid(places: Ints, periods: pd.Index[Any], units: pd.Index[Any]) -> Ints:
    """The row of each period and unit, or -1 once the unit has left."""
    counts = np.bincount(places, minlength=len(periods) * len(units)).reshape(len(periods), -1)
    resumes = np.vstack([(counts[:-1] == 0) & (counts[1:] > 0), np.zeros(len(units), bool)])
    faults = {
        "several rows for {}. Keep one row for each": counts > 1,
        "no row for {}, but has a later one. Fill in the gap, or leave out the rows after it, "
        "which counts as dropout. If units start at different times, number each one's periods "
        "from its own start": resumes,
    }
    for text, is_faulty in faults.items():
        if is_faulty.any():
            period, unit = np.argwhere(is_faulty)[0]
            when = f"{periods.name} = {periods[period]}"
            raise DataError(f"{units.name} = {units[unit]} has {text.format(when)}.")
    row = np.full(counts.size, -1)
    row[places] = np.arange(len(places))
    return row.reshape(counts.shape)


def _baseline(design: Longitudinal, constant: set[str], periods: int) -> tuple[str, ...]:
    """The covariates that never change within a unit, and so were there from the start."""
    names = constant.intersection(design.covariates)
    if periods > 1 and (late := names & design.affected):
        raise DataError(
            f"{min(late)} never changes within a unit, but the graph says that {design.treatment} "
            "affects it. Give each period's own value, or correct the graph."
        )
    return tuple(sorted(names - design.affected))


def _earlier_outcomes(design: Longitudinal, is_recorded: Mask, is_constant: bool) -> Sequence[int]:
    """The periods whose outcomes are adjusted for: all if they confound, else the complete ones."""
    if not design.problem(sees_outcomes=False):
        # One that never changes is the last outcome, repeated in each row.
        return [] if is_constant else np.flatnonzero(is_recorded.all(axis=1)).tolist()
    if is_constant and len(is_recorded):
        raise DataError(
            f"The graph says that {design.treatment} depends on earlier values of "
            f"{design.outcome}, but no unit has two different ones. Give each period's own value."
        )
    return range(len(is_recorded))


def _plans(request: Request, steps: int) -> list[Pair]:
    """The plans' items. They may have one for a last period whose treatment comes too late."""
    options = request.options
    lengths = [len(p) for p in (options.treated, options.control) if isinstance(p, list | tuple)]
    has_spare = max(lengths, default=0) > steps and not request.estimand.is_immediate
    return read_plans(options, steps + has_spare)[:steps]


def _require_readable(design: Longitudinal, pairs: Sequence[Pair], known: Sequence[str]) -> None:
    """Raise unless the rules read what is known in time, and their effect is identified."""
    items = [item for pair in pairs for item in pair]
    reads = {item["when"] for item in items if isinstance(item, Mapping)}
    if unknown := reads.difference(known):
        latest = listing(sorted(known, key=lambda name: unlagged(name)[::-1]))
        raise MethodError(
            f"A rule reads {min(unknown)}, which is not known before a period's "
            f"{design.treatment}. It can read {latest or 'nothing'}."
        )
    reads.update(known if any(map(callable, items)) else ())
    if reads and (problem := design.problem({unlagged(name)[0] for name in reads})):
        raise NotIdentifiable(f"{RULES_FAIL} {problem}")
