"""From the user's columns to a sample: survey every cell, refuse what is wrong, encode the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data.block import Ints
from causalgraph.data.encoding import Encoder, Reader
from causalgraph.data.rows import Held, Streamed
from causalgraph.data.sample import Sample
from causalgraph.data.schema import MOST_LEVELS, Cells, Tally, complete_rows, in_order, refuse_gaps
from causalgraph.data.source import Source
from causalgraph.data.table import Table
from causalgraph.data.treatment import choose_arms, yes_or_no
from causalgraph.errors import DataError

_IDENTIFIER_NAME = re.compile(
    r"(^|[\W_])(?i:id|uid|pid)$|[a-z](Id|ID)$"
    r"|^(?i:index|row_?(id|num|number)?|seqn|subject|unnamed: 0)$"
)


@dataclass(frozen=True)
class Reading:
    """The keywords of `estimate` that say how to read the data."""

    treated: Any = None
    control: Any = None
    categorical: Sequence[str] = ()
    missing: str = "error"
    weights: str | None = None
    cluster: str | None = None
    event: Any = None
    missing_codes: Mapping[str, Sequence[Any]] | None = None
    amounts: Sequence[str] = ()


def prepare(
    source: Source,
    reading: Reading,
    treatment: str | None,
    outcome: str | None,
    covariates: Sequence[str],
    *,
    carried: Sequence[str] = (),
    numbers: Sequence[str] = (),
    every_level: bool = False,
) -> Sample:
    """The sample for a study.

    `carried` columns, and `numbers` that may not be categories, ride along in each block's
    `columns` without being covariates. With `every_level`, no two arms are singled out.
    """
    columns = [*covariates, *carried, *numbers]
    roles = [treatment, outcome, reading.weights, reading.cluster]
    names = list(dict.fromkeys([*(name for name in roles if name is not None), *columns]))
    identifiers = [] if reading.cluster is None else [reading.cluster]
    unused = [name for name in reading.categorical if name not in names]
    table = source.table([*names, *unused], identifiers=identifiers)
    gappy = [outcome] if outcome and reading.missing == "weight" else []
    with_levels = {
        treatment or "",
        *reading.categorical,
        *filter(_IDENTIFIER_NAME.search, covariates),
    }
    read = _reader(table, names)
    n_given, n, tallies = survey(table, names, with_levels, gappy, read)
    refuse_gaps(tallies, names if reading.missing == "drop" else gappy, _way_out(tallies, outcome))
    if not n:
        raise DataError(
            f"None of the {n_given:,} rows of the data is complete. Check the columns {names}."
            if n_given
            else "The data have no rows. Check the file, or the filter that made the frame."
        )

    arms = None
    if treatment is not None:
        named, coded = (reading.treated, reading.control), treatment in reading.categorical
        arms = choose_arms(treatment, tallies[treatment], *named, coded=coded, every=every_level)
    levels = {
        name: found
        for name in [*covariates, *carried]
        if (found := _levels(name, tallies[name], n, name in reading.categorical))
    }
    outcome_codes = _outcome_codes(outcome, tallies[outcome]) if outcome else None
    for name in [*numbers, *([reading.weights] if reading.weights else [])]:
        require_numbers(name, tallies[name])
    means = {name: tally.total / (tally.numbers or 1) for name, tally in tallies.items()}
    encode = Encoder(
        read,
        gappy,
        treatment,
        outcome,
        reading.weights,
        reading.cluster,
        {name: {v: i for i, v in enumerate(levels.get(name, ()))} for name in columns},
        arms.code_of if arms else None,
        outcome_codes,
        means[reading.weights] if reading.weights else 1.0,
        table.is_shared,
    )
    frame = table.frame
    rows = Streamed(table, encode) if frame is None else Held.of(encode(frame, np.arange(n_given)))
    return Sample(
        rows,
        treatment or "",
        outcome or "",
        tuple(covariates),
        arms.labels if arms else (),
        levels,
        means,
        n_given,
        None if frame is None else frame.index,
        is_binary=bool(outcome_codes) or (bool(outcome) and _is_binary(rows, means[outcome or ""])),
        is_weighted=reading.weights is not None,
        is_clustered=reading.cluster is not None,
        has_gaps=any(tallies[name].missing for name in gappy),
    )


def survey(
    table: Table,
    names: Sequence[str],
    with_levels: set[str],
    gappy: Sequence[str] = (),
    read: Reader | None = None,
) -> tuple[int, int, dict[str, Tally]]:
    """The number of rows, the number complete but for `gappy` columns, and each column's tally."""
    cells_of = read or _reader(table, names)

    def part(frame: pd.DataFrame, _: Ints) -> tuple[int, int, tuple[Tally, ...]]:
        cells = cells_of(frame)
        complete = complete_rows(cells, gappy)
        tallies = tuple(cells[name].tally(complete, name in with_levels) for name in names)
        return len(frame), len(frame) if complete is None else int(complete.sum()), tallies

    n_given, n, tallies = table.sum(part) or (0, 0, (Tally(),) * len(names))
    return n_given, n, dict(zip(names, tallies, strict=True))


def _reader(table: Table, names: Sequence[str]) -> Reader:
    """What gives a partition's cells. A frame in memory is read only once."""

    def read(frame: pd.DataFrame) -> dict[str, Cells]:
        return {name: Cells(frame[name]) for name in names}

    if table.frame is None:
        return read
    cells = read(table.frame)
    return lambda _: cells


def require_numbers(name: str, tally: Tally, way_out: str = "") -> None:
    """Raise if a cell of the column is text that spells no number."""
    if tally.word:
        cell, row = tally.word
        raise DataError(
            f"The column {name!r} should hold numbers, but row {row} has {cell!r}. "
            f"Correct such cells, or leave them empty and pass missing='drop'.{way_out}"
        )


def _way_out(tallies: Mapping[str, Tally], outcome: str | None) -> str:
    if [name for name, tally in tallies.items() if tally.missing] == [outcome]:
        return (
            "Pass missing='drop' to use the complete rows, or missing='weight' to let them stand "
            "for the rows like them."
        )
    return "Fill them in, or pass missing='drop' to use the complete rows."


def _levels(name: str, tally: Tally, n: int, coded: bool) -> tuple[Any, ...]:
    """The levels of a category column; none for a number column."""
    declared = coded or tally.is_category
    if tally.is_text and not declared and tally.numbers >= 0.8 * n:
        require_numbers(name, tally, " If they are codes, list the column in categorical=.")
    is_category = declared or (tally.is_text and (bool(tally.word) or not tally.has_amounts))
    count = MOST_LEVELS + 1 if tally.levels is None else len(tally.levels)
    crowded = count > MOST_LEVELS or count > max(20, 0.6 * n)
    # A number column has levels here only if its name is that of an identifier.
    is_numbering = not tally.is_text and not tally.has_amounts and count in (n, MOST_LEVELS + 1)
    if crowded and (is_category or is_numbering):
        many = f"over {MOST_LEVELS:,}" if tally.levels is None else f"{count:,}"
        raise DataError(
            f"The column {name!r} has {many} different values in {n:,} rows, so it looks like a "
            "row identifier, which cannot be adjusted for. Take it out of the graph, or group its "
            "levels; if it is a quantity, store it as numbers under a name that says so."
        )
    return in_order(tally.levels or ()) if is_category else ()


def _outcome_codes(name: str, tally: Tally) -> dict[Any, float] | None:
    codes = yes_or_no(tally.levels) if tally.word and tally.levels else None
    if codes is None:
        require_numbers(name, tally, " An outcome with two levels is coded 0 and 1, or no and yes.")
        if not tally.numbers:
            raise DataError(f"Every value of the outcome {name!r} is missing. Check the column.")
    return codes


def _is_binary(rows: Held | Streamed, mean: float) -> bool:
    return 0 <= mean <= 1 and not rows.sum(lambda b: np.count_nonzero(b.y * (1 - b.y)))
