"""Subpopulations: the eligible rows, the levels of a column, and the test that these differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from causalgraph.data.block import Ints, Mask
from causalgraph.data.schema import Cells, refuse_gaps, survey
from causalgraph.data.source import Partition, Subgroup, criteria_of
from causalgraph.errors import CausalGraphError, Caveat, DataError, advised
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Fit, Request
from causalgraph.estimators.methods import analysis_for
from causalgraph.inference.intervals import WALD, equality_p_value, quantile
from causalgraph.values import FrozenDict

F = TypeVar("F", bound=Fit)

MOST_GROUPS = 100


@dataclass(frozen=True, eq=False)
class Grouping:
    """The levels of the column that `by` names, and each row's place among them."""

    column: str
    levels: tuple[Any, ...]
    codes: Ints  # by position in the data; -1 where the level is missing
    notes: list[str]  # on the cells that were changed in reading the column

    @staticmethod
    def of(request: Request, column: str) -> Grouping:
        """The checked levels of a column that was fixed before the treatment."""
        table = request.source.table([column])
        tallies = survey(table, [column], {column})[2]
        dropping = [column] if request.options.missing == "drop" else []
        refuse_gaps(
            tallies, dropping, "Fill them in, or pass missing='drop' to put them in no group."
        )
        found = tallies[column].levels
        if found is None or not 2 <= len(found) <= MOST_GROUPS:
            raise DataError(
                f"by={column!r} needs from 2 to {MOST_GROUPS} levels, and the column has "
                f"{'very many' if found is None else len(found)}. Choose another, or group its "
                "values first."
            )
        levels = tallies[column].ordered_levels()
        code_of = {level: code for code, level in enumerate(levels)}
        codes = table.sum(lambda f, _: [Cells(f[column]).mapped(code_of, -1).astype(np.int8)])
        return Grouping(
            column, levels, np.concatenate(codes or []), table.info[column].notes(column)
        )

    def fit(self, request: Request, whole: Fit, level: Any) -> tuple[Request, Fit]:
        """One level's request and fit: an average of the whole fit if it allows, else a new one."""
        column, codes, code = self.column, self.codes, self.levels.index(level)

        def keep(frame: Partition) -> Mask:
            return Cells(frame[column]).mapped({level: True}, False)

        subgroup = Subgroup(request.source, column, keep, level=level)
        request = replace(request.with_options(by=None), subgroup=subgroup)
        size = int(np.count_nonzero(codes == code))
        fit = whole.within(lambda block: codes[block.row] == code, size, request.options)
        if fit is None:
            request = replace(request, source=subgroup)
            analysis = analysis_for(request)
            fit = analysis.fit(analysis.prepare(request), request)
        if fit.comparison.lower() != whole.comparison.lower():
            raise DataError(f"The data compare {fit.comparison}, not {whole.comparison}.")
        return request, among_eligible(fit, request, f"{request.options.label(column)} = {level}")

    def attached(self, whole: Effect, found: Mapping[Any, Effect | CausalGraphError]) -> Effect:
        """The whole effect with its groups. A level that has no answer says so alone."""
        groups = {level: each for level, each in found.items() if isinstance(each, Effect)}
        caveats = list(whole.caveats)
        for level, each in found.items():
            own = (
                each.caveats
                if isinstance(each, Effect)
                else [Caveat(advised("There is no estimate.", f" {each}"))]
            )
            place = f"Where {whole.request.options.label(self.column)} = {level}"
            caveats += [caveat.within(place) for caveat in own if caveat not in whole.caveats]
        missing = np.count_nonzero(self.codes < 0)
        notes = [f"{missing:,} rows lack {self.column}, and are in no group."] if missing else []
        notes += [note for note in self.notes if note not in whole.notes]
        whole = replace(whole, caveats=tuple(caveats), notes=(*whole.notes, *notes))
        return with_groups(whole, self.column, groups)


def among_eligible(fit: F, request: Request, group: str = "") -> F:
    """The fit, with a population that names the eligibility criteria and any subgroup."""
    criteria = criteria_of(request.source)
    if not (clauses := [each.words for each in criteria] + [group] * bool(group)):
        return fit
    clause = f"where {' and '.join(clauses)}"
    if group:
        return _placed(fit, clause)
    notes = [
        f"{blank:,} rows lack {each.column}, and so count as not eligible."
        for each in criteria
        if (blank := each.counts[2])
    ]
    excluded = sum(each.counts[1] for each in criteria)
    fit = replace(fit, notes=(*fit.notes, *notes))
    return _placed(fit, f"{clause} ({excluded:,} rows were not eligible)")


def _placed(fit: F, clause: str) -> F:
    """The fit, and those related to it, with a clause on their rows."""
    related = {k: _placed(v, clause) if isinstance(v, Fit) else v for k, v in fit.related.items()}
    return replace(fit, population=f"{fit.population}, {clause}", related=related)


def with_groups(whole: Effect, column: str, groups: Mapping[Any, Effect]) -> Effect:
    """The effect, and those related to it, with one more column's groups and their test."""
    related = dict(whole.related)
    for name, effect in related.items():
        if isinstance(effect, Effect):
            own = {k: e for k, g in groups.items() if isinstance(e := g.related[name], Effect)}
            related[name] = with_groups(effect, column, own)
    tests = {column: _equality(list(groups.values()))} if len(groups) > 1 else {}
    if not isinstance(whole.request.options.by, str):
        groups = {(column, level): each for level, each in groups.items()}
    return replace(
        whole,
        groups=FrozenDict({**whole.groups, **groups}),
        groups_p_values=FrozenDict({**whole.groups_p_values, **tests}),
        related=related,
    )


def _equality(effects: list[Effect]) -> float:
    # A weak instrument's standard error is no guide, so its own interval stands in for it.
    effects = [each for each in effects if np.isfinite(each.ci).all()]
    if len(effects) < 2:
        return 1.0
    values, low, high = np.array([(each.value, *each.ci) for each in effects]).T
    if effects[0].request.options.is_ratio:
        values, low, high = np.log([values, low, high])
    errors = [
        each.se if each.interval == WALD else width / (2 * quantile(each.level, each.df))
        for each, width in zip(effects, high - low, strict=True)
    ]
    shared = [c for each in effects if (c := each.covariance.by_cluster) is not None]
    df = np.array([each.df for each in effects])
    shared *= len(shared) == len(effects)
    strata = max(1, *(each.covariance.strata for each in effects))
    return equality_p_value(values, np.array(errors), df, shared, strata)
