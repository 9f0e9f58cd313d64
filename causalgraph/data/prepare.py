"""From the user's columns to a sample: survey them, ask or refuse what is unclear, and encode."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causalgraph.data import sample as samples
from causalgraph.data.block import Array, Block, Ints, Roles, ones
from causalgraph.data.roles import (
    Levels,
    Question,
    about_codes,
    about_digits,
    about_dose,
    about_labels,
    as_criteria,
    choose_arms,
    eligible,
    event_codes,
    refuse_open,
)
from causalgraph.data.sample import Held, Sample, Streamed
from causalgraph.data.schema import (
    COLUMNS_IN_BLOCK,
    MOST_LEVELS,
    Reader,
    Tally,
    cells_reader,
    complete_rows,
    refuse_gaps,
    require_numbers,
    survey,
)
from causalgraph.data.source import Partition, Source, Subgroup, Table, open_source
from causalgraph.data.strata import STRATUM, SamplingDesign, cluster_keys, design_of
from causalgraph.errors import DataError, MethodError, listing
from causalgraph.io.cells import Rule
from causalgraph.parallel import in_parallel

_DAY = 86_400.0
_ENOUGH = 4  # columns of measurements, for no two rows to agree in all
_SECOND_CLUSTER = "(the second clusters)"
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
    second_cluster: str | None = None  # users give it as the second of a list in `cluster`
    survey_strata: str | None = None
    fill: Mapping[str, Any] | None = None
    where: Mapping[str, Any] | None = None
    labels: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:
            object.__setattr__(self, "labels", _checked_labels(self.labels))
        if isinstance(clusters := self.cluster, list | tuple):
            if len(clusters) > 2 or not all(isinstance(name, str) for name in clusters):
                raise MethodError(
                    "cluster must be the name of a column, or a list of two names for two-way "
                    f"clustering, not {reprlib.repr(clusters)}."
                )
            first, second, *_ = *dict.fromkeys(clusters), None, None
            object.__setattr__(self, "cluster", first)
            object.__setattr__(self, "second_cluster", second)
        for keyword in ("categorical", "amounts"):
            names = _several(getattr(self, keyword))
            if not all(isinstance(name, str) for name in names):
                raise MethodError(f"{keyword} must be a list of column names, not {names!r}.")
            object.__setattr__(self, keyword, names)
        if (given := self.missing_codes) is not None:
            is_table = isinstance(given, Mapping)
            codes = {name: _several(each) for name, each in given.items()} if is_table else {}
            if not is_table or not all(_is_level(c) for each in codes.values() for c in each):
                raise MethodError(
                    "missing_codes must list the codes by column, as in {'age': [-9, 999]}, "
                    f"not {given!r}."
                )
            object.__setattr__(self, "missing_codes", codes)
        if self.where is not None:
            object.__setattr__(self, "where", as_criteria(self.where))
        if (fill := self.fill) is not None:
            values = fill.values() if isinstance(fill, Mapping) else [None]
            if not all(_is_level(v) and not pd.isna(v) and v != "" for v in values):
                raise MethodError(
                    "fill must give one value for each column, as in {'pregnancies': 0}, "
                    f"not {reprlib.repr(fill)}."
                )
            object.__setattr__(self, "fill", dict(fill))
        if self.survey_strata is not None and self.second_cluster is not None:
            raise MethodError(
                "With survey_strata, cluster names one column: the primary sampling units, which "
                "the later stages are nested in."
            )

    @property
    def clusters(self) -> list[str]:
        """The columns of cluster labels: none, one or two."""
        return [name for name in (self.cluster, self.second_cluster) if name is not None]

    @property
    def design_columns(self) -> list[str]:
        """The columns of cluster and stratum labels."""
        return [*self.clusters, *filter(None, [self.survey_strata])]

    @property
    def groupings(self) -> tuple[str, ...]:
        """The columns whose levels are subgroups."""
        return ()

    @property
    def is_ratio(self) -> bool:
        """Whether the effect is a ratio, which depends on an outcome's zero and so on its event."""
        return False

    def label(self, name: str) -> str:
        """A column as a reader sees it."""
        return (self.labels or {}).get(name, name)

    def open(self, data: object, expected: Sequence[str] | None = None) -> Source:
        """The source for what a user passed as `data`, read as these keywords say.

        `expected` lists the other columns that will be asked for, if they are known.
        """
        if both := [name for name in self.amounts if name in self.categorical]:
            raise MethodError(f"{listing(both)} cannot be in both amounts and categorical.")
        codes, fill = self.missing_codes or {}, self.fill or {}
        kinds: dict[str, Any] = dict.fromkeys([*codes, *fill], "any")
        kinds |= dict.fromkeys(self.amounts, "amounts") | dict.fromkeys(self.categorical, "codes")
        rules = {n: Rule(kind, tuple(codes.get(n, ())), fill.get(n)) for n, kind in kinds.items()}
        where = self.where or {}
        expected = None if expected is None else [*expected, *rules, *where, *(self.labels or ())]
        return eligible(open_source(data, rules, expected), where)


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
    absorbs: bool = False,
    on_or_off: bool = False,
) -> Sample:
    """The sample for a study.

    `carried` columns, and `numbers` that may not be categories, ride along in each block's
    `columns` without being covariates. With `every_level`, no two arms are singled out. For a
    method that `absorbs` categories, a covariate may have any number of levels. A design whose
    treatment is `on_or_off` asks nothing about doses, and refuses them itself.
    """
    for keyword in ("treated", "control", "event"):
        if not _is_level(level := getattr(reading, keyword)) or callable(level):
            raise MethodError(
                f"{keyword} must be one level, not {level!r}. Merge levels in the data first."
            )
    variables = [*covariates, *carried]
    roles = [treatment, outcome, reading.weights, *reading.design_columns]
    names = list(dict.fromkeys([*(n for n in roles if n is not None), *variables, *numbers]))
    table = source.table(names, identifiers=reading.design_columns)
    gappy = [outcome] if outcome and reading.missing == "weight" else []
    with_levels = {treatment or "", *reading.categorical}
    with_levels |= {*filter(_IDENTIFIER_NAME.search, covariates)} - {*reading.amounts}
    with_levels |= {outcome or ""} if reading.event is not None or reading.is_ratio else set()
    read = cells_reader(table, names)
    n_given, n, tallies = survey(
        table, names, with_levels, gappy, read, covariates if absorbs else ()
    )
    notes = [note for name in names for note in table.info[name].notes(name)]
    questions = open_questions(table, tallies, reading, treatment, outcome, variables, every_level)
    if on_or_off:
        questions = [q.about_codes() if q.column == treatment else q for q in questions]
    refuse_open([question for question in questions if question.answers])
    allowed = names if reading.missing == "drop" else gappy
    refuse_gaps(tallies, allowed, " ".join([_way_out(tallies, outcome), *notes]))
    if not n:
        raise DataError(
            f"None of the {n_given:,} rows of the data is complete. Check the columns {names}."
            if n_given
            else "The data have no rows. Check the file, or the filter that made the frame."
        )

    levels = {name: found for name in variables if (found := _levels(name, tallies, n, reading))}
    codes = {name: {v: i for i, v in enumerate(levels.get(name, ()))} for name in variables}
    codes |= {name: {} for name in numbers}
    arms: tuple[Any, ...] = ()
    if treatment is not None:
        role = _role(treatment, table, tallies, reading)
        arms, codes[treatment] = choose_arms(role, reading.treated, reading.control, every_level)
    if outcome is not None:
        role = _role(outcome, table, tallies, reading)
        codes[outcome], note = event_codes(role, reading.event, reading.is_ratio)
        notes += [note] * bool(note)
    for name in [*numbers, *([reading.weights] if reading.weights else [])]:
        require_numbers(name, tallies[name])
    means = {name: tally.total / (tally.numbers or 1) for name, tally in tallies.items()}
    in_days = [n for n in (treatment, outcome) if n and tallies[n].kind and not codes[n]]
    means |= {name: means[name] / _DAY for name in in_days}
    if outcome and codes[outcome]:
        means[outcome] = 0.0  # a centre need only be near the values, which are now 0 and 1
    named = Roles(treatment or "", outcome or "")
    mean_weight = means[reading.weights] if reading.weights else 1.0
    is_divided = isinstance(source, Subgroup) or reading.where or reading.groupings
    has_design = reading.survey_strata or (is_divided and len(reading.clusters) == 1)
    design = design_of(source, reading.survey_strata, reading.cluster) if has_design else None
    encode = _Encoder(read, reading, named, codes, in_days, mean_weight, table.is_shared, design)
    frame = table.held
    rows = Streamed(table, encode) if frame is None else Held.of(encode(frame, np.arange(n_given)))
    units = {name: unit for name in names if (unit := table.info[name].unit)}
    varying = [name for name in covariates if name not in levels] + [*filter(None, [outcome])]
    distinctive = _distinctive(varying, tallies) if n > samples.PILOT_ROWS else ()
    ranges = {name: np.ptp(tallies[name].ends) for name in distinctive}
    ranges |= {name: ranges[name] / _DAY for name in in_days if name in ranges}
    ranges |= {outcome: 1.0} if outcome and codes[outcome] else {}
    sample = Sample(
        rows,
        *named,
        tuple(covariates),
        arms,
        levels,
        means,
        n_given,
        None if frame is None else frame.index,
        is_binary=bool(outcome and (codes[outcome] or _is_binary(tallies[outcome]))),
        is_weighted=reading.weights is not None,
        is_clustered=reading.cluster is not None,
        second_cluster=_SECOND_CLUSTER if reading.second_cluster else "",
        design=design,
        has_gaps=any(tallies[name].missing for name in gappy),
        notes=tuple(notes),
        units=units | dict.fromkeys(in_days, "days"),
        labels=reading.labels or {},
        dates=tuple(n for n in covariates if tallies[n].kind == "M" and n not in levels),
        ranges=ranges,
    )
    counts = [tallies[treatment].counts[arm] for arm in arms] if treatment and arms else [n]
    return sample.counted(counts) if sum(counts) == n and not reading.weights else sample


def open_questions(
    table: Table,
    tallies: Mapping[str, Tally],
    reading: Reading,
    treatment: str | None,
    outcome: str | None,
    covariates: Sequence[str],
    every_level: bool = False,
) -> list[Question]:
    """All that the keywords leave open about whether the numbers of these columns are amounts."""
    settled = {None, *reading.categorical, *reading.amounts}
    named = [level for level in (reading.treated, reading.control) if level is not None]
    arms = _role(treatment, table, tallies, reading) if treatment else None
    if arms and len(named) == 2 and arms.are_named(named):
        settled.add(treatment)
    asked = {
        name: about_codes(name, tallies[name], table.info[name].labels, name == outcome)
        for name in [treatment, outcome, *covariates]
        if name is not None and name not in settled and not table.info[name].is_imputed
    }
    found = [*asked.values(), *(about_digits(n, tallies[n]) for n in covariates if n in asked)]
    if arms and not every_level:
        first = asked.get(arms.name)
        rest = arms.tally.extremes.without(first.codes if first else ())
        if not named and len(rest.values) == 2:
            found.append(about_labels(arms.name, rest.values.tolist(), arms.info.labels))
        elif len(named) < 2 and arms.name not in settled and arms.are_numbers:
            found.append(about_dose(arms.name, rest))
    return [question for question in found if question]


def _distinctive(names: Sequence[str], tallies: Mapping[str, Tally]) -> Sequence[str]:
    """Enough number columns to tell the rows apart, chosen by neither name nor units."""

    def lopsidedness(name: str) -> float:
        (low, high), mean = tallies[name].ends, tallies[name].total / tallies[name].numbers
        return abs((mean - low) / (high - low) - 0.5)

    varying = [name for name in names if tallies[name].ends[0] < tallies[name].ends[1]]
    untied = [name for name in varying if tallies[name].extremes.is_untied]
    return sorted(untied, key=lopsidedness)[:_ENOUGH] if len(untied) > _ENOUGH else varying


def _role(name: str, table: Table, tallies: Mapping[str, Tally], reading: Reading) -> Levels:
    said = name in reading.categorical, name in reading.amounts
    return Levels(name, tallies[name], table.info[name], *said)


def _way_out(tallies: Mapping[str, Tally], outcome: str | None) -> str:
    if [name for name, tally in tallies.items() if tally.missing] == [outcome]:
        return (
            "Pass missing='drop' to use the complete rows, or missing='weight' to let them stand "
            "for the rows like them."
        )
    return (
        "Fill them in, say what a blank stands for with fill=, or pass missing='drop' to use the "
        "complete rows."
    )


def _levels(name: str, tallies: Mapping[str, Tally], n: int, reading: Reading) -> tuple[Any, ...]:
    """The levels of a category column; none for a number column."""
    tally = tallies[name]
    if name in reading.amounts:
        require_numbers(name, tally)
        return ()
    declared = name in reading.categorical or tally.is_category
    if tally.is_text and not declared and tally.numbers >= 0.8 * n:
        require_numbers(name, tally, " If they are codes, list the column in categorical=.")
    is_category = declared or (tally.is_text and (bool(tally.word) or not tally.has_amounts))
    count = MOST_LEVELS + 1 if tally.levels is None else len(tally.levels)
    is_absorbed = is_category and tally.most > MOST_LEVELS
    crowded = count > max(20, n - 1 if is_absorbed else min(0.6 * n, MOST_LEVELS))
    # A number column has levels here only if its name is that of an identifier.
    is_numbering = (
        not tally.is_text and not tally.has_amounts and (count == n or count > MOST_LEVELS)
    )
    if crowded and (is_category or is_numbering):
        many = f"over {MOST_LEVELS:,}" if tally.levels is None else f"{count:,}"
        raise DataError(
            f"The column {name!r} has {many} different values in {n:,} rows, so it looks like a "
            "row identifier, which cannot be adjusted for. Take it out of the graph, or group its "
            "levels; if it is a quantity, list it in amounts=."
            + " If rows share its levels, as a firm's years do, list it in categorical= and use "
            "PartiallyLinear or TwoStage, which absorb any number of fixed effects." * (count != n)
        )
    return tally.ordered_levels() if is_category else ()


def _is_binary(tally: Tally) -> bool:
    return set(tally.extremes.values) <= {0, 1}


def _checked_labels(labels: object) -> dict[str, str]:
    texts = [*labels, *labels.values()] if isinstance(labels, Mapping) else [None]
    if not isinstance(labels, Mapping) or not all(isinstance(t, str) and t.strip() for t in texts):
        raise MethodError(
            "labels must give text for each column, as in {'wt': 'Weight (kg)'}, "
            f"not {reprlib.repr(labels)}."
        )
    if len(set(labels.values())) < len(labels):
        raise MethodError("Two columns have the same text in labels. Make them differ.")
    return dict(labels)


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _is_level(level: object) -> bool:
    return isinstance(level, Hashable) and not np.ndim(level)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class _Encoder:
    """Turns a partition into a block, with the codes that the survey settled."""

    read: Reader
    reading: Reading
    roles: Roles
    codes: Mapping[str, Mapping[Any, float]]  # for each column of the block; empty for numbers
    in_days: Sequence[str]
    mean_weight: float
    copies: bool
    design: SamplingDesign | None

    def __call__(self, frame: Partition, rows: Ints) -> Block:
        cells, outcome, weights = self.read(frame), self.roles.outcome, self.reading.weights
        gappy = [outcome] if outcome and self.reading.missing == "weight" else []
        keep = complete_rows(cells, gappy)

        if weights:
            w = cells[weights].numbers()
            if (w < 0).any() or self.mean_weight <= 0:
                raise DataError(
                    f"The weights in {weights!r} are negative, or all zero. A sampling weight is "
                    "the number of people that a row stands for; correct them."
                )
            keep = w > 0 if keep is None else keep & (w > 0)
        kept = slice(None) if keep is None or keep.all() else keep

        def values(name: str) -> Array:
            if self.codes[name]:
                return cells[name].mapped(self.codes[name], np.nan if name == outcome else 0)[kept]
            numbers = cells[name].numbers()[kept]
            if name in self.in_days:
                return numbers / _DAY
            is_view = self.copies and isinstance(kept, slice)
            return numbers.copy() if is_view else np.ascontiguousarray(numbers)

        arrays = in_parallel(values, self.codes, len(frame) / COLUMNS_IN_BLOCK)
        columns, rows = dict(zip(self.codes, arrays, strict=True)), rows[kept]
        w, r = w[kept] / self.mean_weight if weights else ones(len(rows)), ones(len(rows))
        if gappy:
            columns[outcome], r = np.nan_to_num(columns[outcome]), 1.0 - np.isnan(columns[outcome])
        cluster = cluster_keys(cells[self.reading.cluster])[kept] if self.reading.cluster else rows
        if self.design and self.design.strata:
            columns[STRATUM], cluster = self.design.place(cells, kept, cluster)
        if self.reading.second_cluster:
            columns[_SECOND_CLUSTER] = cluster_keys(cells[self.reading.second_cluster])[kept]
        return Block(columns, w, r, cluster, rows, self.roles)
