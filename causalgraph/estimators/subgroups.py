"""The effect within each level of the columns that `by` names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from causalgraph.data.block import Ints, Mask
from causalgraph.data.schema import Cells, refuse_gaps, survey
from causalgraph.data.source import Partition, Subgroup
from causalgraph.display.progress import progress
from causalgraph.errors import CausalGraphError, Caveat, DataError, advised
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Analysis, Fit, Request, among_eligible
from causalgraph.estimators.methods import analysis_for
from causalgraph.parallel import in_parallel

MOST_GROUPS = 100


def with_subgroups(
    request: Request, analysis: Analysis, conclude: Callable[[Request, Fit], Effect]
) -> Effect:
    """The effect with its subgroups. A level that has no estimate leaves only a caveat."""
    groupings = [_Grouping.of(request, column) for column in request.options.groupings]
    fit = analysis.fit(analysis.prepare(request), request)
    effect = conclude(request, among_eligible(fit, request))

    def within(grouping: _Grouping, level: Any) -> Effect | CausalGraphError:
        try:
            return conclude(*grouping.fit(request, fit, level))
        except CausalGraphError as error:
            return error

    for grouping in groupings:
        levels, column = grouping.levels, grouping.column
        rows = 0 if fit.sample.is_streamed else fit.n / len(levels)  # a scan has its own threads
        found = in_parallel(partial(within, grouping), levels, rows)
        groups, caveats = {}, list(effect.caveats)
        for level, each in zip(progress(levels, "Groups"), found, strict=True):
            if isinstance(each, Effect):
                groups[level], own = each, each.caveats
            else:
                own = (Caveat(advised("There is no estimate.", f" {each}")),)
            place = f"Where {request.options.label(column)} = {level}"
            caveats += [caveat.within(place) for caveat in own if caveat not in effect.caveats]
        notes = (*effect.notes, *(note for note in grouping.notes if note not in effect.notes))
        effect = _attached(replace(effect, caveats=tuple(caveats), notes=notes), column, groups)
    return effect


def _attached(whole: Effect, column: str, groups: Mapping[Any, Effect]) -> Effect:
    """The effect, and those related to it, with one more column's subgroups."""
    related = dict(whole.related)
    for name, effect in related.items():
        if isinstance(effect, Effect):
            own = {k: e for k, g in groups.items() if isinstance(e := g.related[name], Effect)}
            related[name] = _attached(effect, column, own)
    return replace(whole, subgroups={**whole.subgroups, column: groups}, related=related)


@dataclass(frozen=True, eq=False)
class _Grouping:
    """The levels of the column that `by` names, and each row's place among them."""

    column: str
    levels: tuple[Any, ...]
    codes: Ints  # by position in the data; -1 where the level is missing
    notes: list[str]  # on the rows in no group, and the cells that were changed in reading

    @staticmethod
    def of(request: Request, column: str) -> _Grouping:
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
        parts = table.sum(lambda f, _: [Cells(f[column]).mapped(code_of, -1).astype(np.int8)])
        codes, notes = np.concatenate(parts), table.info[column].notes(column)
        if blank := np.count_nonzero(codes < 0):
            notes = [f"{blank:,} rows lack {column}, and are in no group.", *notes]
        return _Grouping(column, levels, codes, notes)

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
