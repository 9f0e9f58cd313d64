"""New rows: reading them as the study's were read, and telling whether the study covers them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from causalgraph.data.block import Array, Block, Floats, Mask, ones
from causalgraph.data.prepare import Reading
from causalgraph.data.roles import level_key
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, require_numbers
from causalgraph.diagnostics.chances import treatment_response
from causalgraph.diagnostics.positivity import least_chance
from causalgraph.errors import Caveat, listing
from causalgraph.estimators.method import Request
from causalgraph.models import Auto
from causalgraph.models.basis import Basis, whitener
from causalgraph.models.fitted import Fitted
from causalgraph.models.glm import Glm
from causalgraph.targeting.learner import by_piece

# So that new rows from the study's own population are seldom flagged.
_MARGIN = 0.1  # of a column's range
_FARTHER = 1.5  # times the largest Mahalanobis distance


@dataclass(frozen=True)
class Column:
    """One of the study's columns: its levels or its range, and how its cells were read."""

    name: str
    levels: tuple[Any, ...]
    range: tuple[float, float]
    kind: str  # "M" for dates and "m" for durations, in seconds; "b" for two numbers
    aliases: Mapping[Any, Any]  # from a code, label or spelling to its value
    missing_codes: Sequence[Any]
    fill: Any

    def encode(self, cells: Cells) -> Floats:
        """The cells as numbers or codes, with NaN for a blank or an unseen level."""
        if not (self.levels or cells.is_text):
            return cells.numbers()
        known: dict[Any, Any] = {level: code for code, level in enumerate(self.levels)}
        aliases = {
            alias: known.get(value) if self.levels else value
            for alias, value in self.aliases.items()
        }
        known = {alias: value for alias, value in aliases.items() if value is not None} | known
        loose = {level_key(alias): value for alias, value in known.items()}
        found = {v: known.get(v, loose.get(level_key(v), np.nan)) for v in cells.coded()[1]}
        values = cells.mapped(found, np.nan).astype(float)
        if self.levels:
            return values
        require_numbers(self.name, cells.tally(np.isnan(values), with_levels=False))
        return np.where(np.isnan(values), cells.numbers(), values)


def columns_of(sample: Sample, request: Request) -> list[Column]:
    """The sample's covariates."""
    options, block = request.options, sample.whole("")
    table = request.source.table(sample.covariates)
    frame, found = table.whole(""), []
    for name in sample.covariates:
        values, kind = block.columns[name], str(frame[name].dtype.kind)
        ends = float(values.min()), float(values.max())
        if kind not in "Mm":
            kind = "b" if np.isin(values, ends).all() else ""
        levels, aliases = sample.levels.get(name, ()), table.info[name].aliases
        missing_codes = (options.missing_codes or {}).get(name, ())
        fill = (options.fill or {}).get(name)
        found.append(Column(name, levels, ends, kind, aliases, missing_codes, fill))
    return found


class NewRows:
    """Some columns of any data that `estimate` takes, as a block. Unusable cells hold stand-ins."""

    def __init__(self, data: object, columns: Sequence[Column]) -> None:
        reading = Reading(
            categorical=[each.name for each in columns if each.levels],
            amounts=[each.name for each in columns if not each.levels],
            missing_codes={each.name: each.missing_codes for each in columns},
            fill={each.name: each.fill for each in columns if each.fill is not None},
        )
        # Where only their case tells levels apart, a rare one must not pass for a slip.
        exact = [c.name for c in columns if len({*map(level_key, c.levels)}) < len(c.levels)]
        table = reading.open(data, expected=()).table(
            [each.name for each in columns], identifiers=exact
        )
        frame = table.whole("A prediction")
        encoded: dict[str, Array] = {}
        self._unusable: dict[str, Mask] = {}  # blank, infinite, or a level that the study lacks
        self._outside: dict[str, Mask] = {}  # beyond the study's range
        for column in columns:
            name, (low, high) = column.name, column.range
            values, margin = column.encode(Cells(frame[name])), _MARGIN * (high - low)
            self._unusable[name] = ~np.isfinite(values)
            values = np.where(self._unusable[name], low, values)
            encoded[name] = values.astype(int) if column.levels else values
            self._outside[name] = (values < low - margin) | (values > high + margin)
        self.block, self.index = Block.of(encoded, len(frame)), frame.index
        self.is_unusable: Mask = np.logical_or.reduce(list(self._unusable.values()))
        self.is_outside: Mask = np.logical_or.reduce(list(self._outside.values()))

    def caveats(self, fate: str) -> list[Caveat]:
        """A sentence on the rows with unusable cells, which meet this `fate`, and on far ones."""
        found = []
        if count := self.is_unusable.sum():
            names = listing(name for name, rows in self._unusable.items() if rows.any())
            problem = f"have a blank, or a level that the study lacks, in {names}"
            found.append(f"{count:,} of the rows {problem}. {fate}")
        if count := self.is_outside.sum():
            names = listing(name for name, rows in self._outside.items() if rows.any())
            problem = f"lie beyond the study's range of {names}"
            found.append(f"{count:,} of the rows {problem}. The answer is an extrapolation.")
        return [Caveat(text, "positivity") for text in found]


class Region:
    """Where the study has rows of each arm, without the rows.

    It is the ellipsoid that holds the number columns (Cook 1979), less the places where an arm has
    almost no chance.
    """

    def __init__(self, sample: Sample, score: Fitted | None) -> None:
        """The region of a sample, given its propensity score if that is on the same covariates."""
        if not isinstance(score, Glm):
            (score,) = Auto().fit(sample.pilot, [treatment_response(sample)])
        self._score = score.basis, score.coef, score.response.family
        self._least = least_chance(sample.shares)
        numbers = Basis.of([(n,) for n in sample.informative if n not in sample.levels], sample)
        root = whitener(sample.sum(lambda block: numbers.design(block).gram(ones(len(block)))))
        self._numbers, self._precision = numbers, root @ root.T
        self._reach = _FARTHER**2 * sample.gather(self._squared_distance).max()

    def _squared_distance(self, block: Block) -> Floats:
        return self._numbers.design(block).quadratic(self._precision)

    def holds(self, block: Block, arm: int) -> Mask:
        """Which rows have counterparts both in the control arm and in this one."""
        basis, coef, family = self._score

        def is_inside(part: Block) -> Mask:
            others = family.predict(basis.design(part).times(coef))
            is_likely = np.vstack([1 - others.sum(axis=0), others]) >= self._least[:, None]
            return is_likely[0] & is_likely[arm] & (self._squared_distance(part) <= self._reach)  # type: ignore[no-any-return]

        return by_piece(is_inside, block)
