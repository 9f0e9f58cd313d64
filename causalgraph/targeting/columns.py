"""New rows: reading them as the study's were read, and telling whether the study covers them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Array, Block, Floats, Mask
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
from causalgraph.models.fitted import Family, Fitted
from causalgraph.models.glm import Glm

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
        values, kind = block.columns[name], frame[name].dtype.kind
        ends = float(values.min()), float(values.max())
        found.append(
            Column(
                name,
                sample.levels.get(name, ()),
                ends,
                kind if kind in "Mm" else "b" * bool(np.isin(values, ends).all()),
                table.info[name].aliases,
                (options.missing_codes or {}).get(name, ()),
                (options.fill or {}).get(name),
            )
        )
    return found


@dataclass(frozen=True, eq=False)
class NewRows:
    """A user's frame as a block. A cell that cannot be used holds a stand-in."""

    block: Block
    index: pd.Index[Any]
    unusable: dict[str, Mask]  # by column: blank, infinite, or a level that the study lacks
    outside: dict[str, Mask]  # by column: beyond the study's range

    @staticmethod
    def read(data: object, columns: Sequence[Column]) -> NewRows:
        """These columns of any data that `estimate` takes."""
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
        unusable, outside = {}, {}
        for column in columns:
            name, (low, high) = column.name, column.range
            values, margin = column.encode(Cells(frame[name])), _MARGIN * (high - low)
            unusable[name] = ~np.isfinite(values)
            values = np.where(unusable[name], low, values)
            encoded[name] = values.astype(int) if column.levels else values
            outside[name] = (values < low - margin) | (values > high + margin)
        return NewRows(Block.of(encoded, len(frame)), frame.index, unusable, outside)

    @property
    def is_unusable(self) -> Mask:
        """Which rows have a cell that cannot be used."""
        return self._any(self.unusable)

    @property
    def is_outside(self) -> Mask:
        """Which rows have a number beyond the study's range."""
        return self._any(self.outside)

    def caveats(self, fate: str) -> list[Caveat]:
        """A sentence on the rows with unusable cells, which meet this `fate`, and on far ones."""
        kinds = [
            (self.unusable, "have a blank, or a level that the study lacks, in", fate),
            (self.outside, "lie beyond the study's range of", "The answer is an extrapolation."),
        ]
        return [
            Caveat(f"{count:,} of the rows {problem} {listing(names)}. {result}", "positivity")
            for masks, problem, result in kinds
            if (count := self._any(masks).sum())
            for names in [[name for name, mask in masks.items() if mask.any()]]
        ]

    def _any(self, masks: Mapping[str, Mask]) -> Mask:
        return np.any([np.zeros(len(self.block), bool), *masks.values()], axis=0)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Region:
    """Where the study has rows of each arm, without the rows.

    It is the ellipsoid that holds the number columns (Cook 1979), less the places where an arm has
    almost no chance.
    """

    numbers: Basis
    precision: Floats
    reach: float
    score: tuple[Basis, Floats, Family]
    shares: Floats

    @staticmethod
    def of(sample: Sample, score: Fitted | None) -> Region:
        """The region of a sample, given its propensity score if that is on the same covariates."""
        if not isinstance(score, Glm):
            (score,) = Auto().fit(sample.pilot, [treatment_response(sample)])
        numbers = Basis.of([(n,) for n in sample.informative if n not in sample.levels], sample)
        root = whitener(sample.sum(lambda block: numbers.design(block).gram(np.ones(len(block)))))
        precision = root @ root.T
        reach = sample.gather(lambda block: numbers.design(block).quadratic(precision)).max()
        model = score.basis, score.coef, score.response.family
        return Region(numbers, precision, _FARTHER**2 * reach, model, sample.shares)

    def holds(self, block: Block, arm: int) -> Mask:
        """Which rows have counterparts both in the control arm and in this one."""
        (basis, coef, family), arms, found = self.score, [0, arm], [np.empty(0, bool)]
        for part in map(Block.afresh, block.split()):
            others = family.predict(basis.design(part).times(coef))
            chance = np.vstack([1 - others.sum(axis=0), others])[arms]
            is_near = self.numbers.design(part).quadratic(self.precision) <= self.reach
            found.append(is_near & (chance >= least_chance(self.shares)[arms, None]).all(axis=0))
        return np.concatenate(found)
