"""The user's data, as a `Source` of tables whose columns are normalised once and then kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import pandas as pd

from causalgraph.data.block import Ints, Mask
from causalgraph.errors import DataError, MethodError, listing, suggestion
from causalgraph.io.cells import ColumnInfo, Rule, Stored, normalise
from causalgraph.parallel import cached_property

if TYPE_CHECKING:
    from causalgraph.data.stores import Store

T = TypeVar("T")
Names = Sequence[str]


@dataclass(frozen=True, eq=False)
class Partition:
    """Some rows in memory. A frame would take longer to put its columns in and to give them out."""

    series: Mapping[str, pd.Series[Any]]

    def __getitem__(self, name: str) -> pd.Series[Any]:
        return self.series[name]

    def __len__(self) -> int:
        return len(self.index)

    @property
    def index(self) -> pd.Index[Any]:
        """The labels of the rows."""
        return next(iter(self.series.values())).index if self.series else pd.RangeIndex(0)

    def frame(self) -> pd.DataFrame:
        """The rows as a frame."""
        # Arrays spare pandas the aligning of equal indexes, which is slow for a small frame.
        arrays = {name: v if v.dtype == object else v.array for name, v in self.series.items()}
        return pd.DataFrame(arrays, self.index, copy=False)

    def where(self, kept: Mask) -> Partition:
        """The marked rows."""
        return Partition({str(name): each for name, each in self.frame()[kept].items()})


Keep = Callable[[Partition], Mask]
Scan = Callable[[Callable[[Partition, int], Any]], Any]  # adds up `part(partition, key)`


@dataclass(frozen=True, eq=False)
class Table:
    """Normalised columns, whose `rows` are one partition in memory or the scan of a stream."""

    rows: Partition | Scan
    info: Mapping[str, ColumnInfo]
    is_shared: bool = False  # a column may be a view of an array that its owner goes on writing to
    # By its key, a partition's first position, once a pass has counted. None if keys are positions.
    starts: dict[int, int] | None = None

    @staticmethod
    def of(frame: pd.DataFrame, columns: Names) -> Table:
        """The table of some columns of a frame in memory, as they are."""
        return Table(Partition({n: frame[n] for n in columns}), {n: ColumnInfo() for n in columns})

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(self.info)

    @property
    def held(self) -> Partition | None:
        """All the rows, unless they are streamed."""
        return self.rows if isinstance(self.rows, Partition) else None

    @cached_property
    def frame(self) -> pd.DataFrame | None:
        """All the rows as a frame, unless they are streamed."""
        return None if self.held is None else self.held.frame()

    def total(self, part: Callable[[Partition], T]) -> T:
        """Add up `part(partition)` over the partitions."""
        if isinstance(self.rows, Partition):
            return part(self.rows)
        result, sizes = self.rows(lambda rows, key: (part(rows), [(key, len(rows))]))
        if self.starts is not None:
            starts = accumulate((size for _, size in sizes), initial=0)
            self.starts.update(zip(dict(sizes), starts, strict=False))
        return cast(T, result)

    def sum(self, part: Callable[[Partition, Ints], T]) -> T:
        """Add up `part(partition, positions)`. On a stream, an earlier `total` may save a pass."""
        if isinstance(self.rows, Partition):
            return part(self.rows, np.arange(len(self.rows)))
        if self.starts == {}:
            self.total(len)
        starts = self.starts or {}
        result = self.rows(lambda rows, at: part(rows, starts.get(at, at) + np.arange(len(rows))))
        return cast(T, result)

    def where(self, keep: Keep) -> Table:
        """The table of the rows that `keep` marks, with their positions counted afresh."""
        if isinstance(scan := self.rows, Partition):
            return Table(scan.where(keep(scan)), self.info)

        def kept(part: Callable[[Partition, int], Any]) -> Any:
            return scan(lambda rows, key: part(rows.where(keep(rows)), key))

        return Table(kept, self.info, starts={})

    def fetch(self, positions: Ints) -> pd.DataFrame:
        """The rows at some ascending positions, in memory."""
        return pd.concat(self.sum(lambda rows, at: [rows.frame()[np.isin(at, positions)]]))

    def whole(self, needed_by: str) -> pd.DataFrame:
        """All rows at once, for work that cannot be done by partition."""
        if self.frame is None:
            raise streamed_error(needed_by)
        return self.frame[list(self.columns)]


def streamed_error(needed_by: str) -> MethodError:
    """The refusal for work that needs all rows at once, on data that are streamed."""
    return MethodError(
        f"{needed_by} needs all rows at once, and these data are read a part at a time. "
        "DoublyRobust, Weighting, Regression, Stratification, EntropyBalancing, Conditioning, "
        "PartiallyLinear and TwoStage work on them with the built-in models; or load the data, or "
        "a sample of them, into a pandas frame."
    )


def present(header: Sequence[Any], columns: Names, optional: Names) -> list[str]:
    """The wanted columns and the optional ones that exist; an error if one is absent or twice."""
    known = set(header)
    if absent := [name for name in columns if name not in known]:
        others = [name for name in header if name not in columns]
        hints = "".join(suggestion(name, others) for name in absent[:3])
        raise DataError(
            f"The data have no column {listing(map(repr, absent))}.{hints} Their columns are "
            f"{listing(header, 12) or 'none'}. Correct the name; a node that was not measured "
            "must be declared latent in the graph."
        )
    chosen = [name for name in dict.fromkeys([*columns, *optional]) if name in known]
    if len(known) < len(header) and (twice := [n for n in chosen if header.count(n) > 1]):
        raise DataError(f"The data have several columns named {listing(twice)}. Keep one of each.")
    return chosen


class Source:
    """Data that give the same columns whenever they are asked, during an estimate or after."""

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        """These columns and the optional ones that exist, normalised.

        `identifiers` keep their spelling, and `local` times stay on their own clock.
        """
        raise NotImplementedError

    def narrowed(self, columns: Names) -> Source:
        """A source that holds only those of the named columns that exist."""
        raise NotImplementedError

    @property
    def origin(self) -> Data:
        """The user's data, before any rows were chosen or blanks imputed."""
        return self.source.origin if isinstance(self, Subgroup | Completed) else cast(Data, self)

    def with_rows(self, frame: pd.DataFrame) -> Source:
        """A source for a frame made from this one's tables, which keeps their notes and labels."""
        data = self.origin
        known = data.store.normalised if isinstance(data.store, _Frame) else {}
        read = {name: found[1] for (name, _), found in data.cache.items() if found}
        return Data(_Frame(frame, {**known, **read}), designs=data.designs)


@dataclass(frozen=True, eq=False)
class Data(Source):
    """A store of columns, with the rules that the user gave for some of them."""

    store: _Frame | Store
    rules: Mapping[str, Rule] = field(default_factory=dict)
    # By name and rule, a column or a stream's recoding of it; None if the column is absent.
    cache: dict[tuple[str, Rule], tuple[Any, ColumnInfo] | None] = field(default_factory=dict)
    designs: dict[object, Any] = field(default_factory=dict)  # the cache of `strata.design_of`

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        # Columns with a rule must exist, so that a misspelt name cannot pass unnoticed.
        required, store = list(dict.fromkeys([*columns, *self.rules])), self.store
        if (header := store.header) is not None:
            known = present(header, required, optional)
            optional = [name for name in optional if name in known]
        rules = dict.fromkeys([*required, *optional], Rule()) | dict(self.rules)
        rules |= {name: rules[name]._replace(kind="local") for name in local}
        rules |= {n: rules[n]._replace(kind="identifiers") for n in identifiers if n in rules}
        unread = {
            name: rule
            for name, rule in rules.items()
            if not self.cache.get((name, rule))
            and (name in required or (name, rule) not in self.cache)
        }
        if unread:
            read = store.read(unread, required, optional)
            self.cache.update({(name, rule): read.get(name) for name, rule in unread.items()})
        found = {n: each for n in [*columns, *optional] if (each := self.cache[n, rules[n]])}
        values = {name: each[0] for name, each in found.items()}
        info = {name: each[1] for name, each in found.items()}
        if (scan := store.scan(list(found))) is None:
            return Table(Partition(values), info, store.is_shared)

        def recoded(stored: Mapping[str, Stored]) -> Partition:
            return Partition({name: recode(stored[name]) for name, recode in values.items()})

        return Table(
            lambda part: scan(lambda stored, key: part(recoded(stored), key)),
            info,
            starts=None if store.is_counted else {},
        )

    def narrowed(self, columns: Names) -> Source:
        rules = {name: rule for name, rule in self.rules.items() if name in columns}
        cache = {key: read for key, read in self.cache.items() if key[0] in columns}
        return Data(self.store.narrowed(columns), rules, cache, self.designs)


@dataclass(frozen=True, eq=False)
class _Frame:
    """The store of a pandas frame. The other kinds of `Store` are loaded only if they are used."""

    data: pd.DataFrame
    normalised: Mapping[str, ColumnInfo] = field(default_factory=dict)  # columns that already are
    is_shared = is_counted = True

    @property
    def header(self) -> list[Any]:
        return self.data.columns.tolist()

    def read(self, rules: Mapping[str, Rule], *_: Names) -> dict[str, tuple[Any, ColumnInfo]]:
        return {
            name: (self.data[name], self.normalised[name])
            if name in self.normalised
            else normalise(name, Stored(self.data[name]), rule)
            for name, rule in rules.items()
        }

    def scan(self, names: Names) -> None:
        return None

    def narrowed(self, columns: Names) -> _Frame:
        normalised = {name: info for name, info in self.normalised.items() if name in columns}
        return _Frame(self.data.loc[:, self.data.columns.isin(columns)], normalised)


@dataclass(frozen=True, eq=False)
class Subgroup(Source):
    """The rows of a source that `keep` marks, from their values in one column."""

    source: Source
    column: str
    keep: Keep
    words: str = ""  # of an eligibility criterion, such as "age is at least 40"
    counts: Sequence[int] = ()  # the rows that meet it, that do not, and of those that are blank
    level: Any = None  # of a subgroup of `by`

    @cached_property
    def _kept(self) -> Mask | None:
        """The rows, if they are in memory. The column may be asked for later in another role."""
        rows = self.source.table([self.column]).held
        return None if rows is None else self.keep(rows)

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        if (kept := self._kept) is not None and len(columns):
            return self.source.table(columns, optional, identifiers, local).where(lambda _: kept)
        columns = [*columns, self.column]
        return self.source.table(columns, optional, identifiers, local).where(self.keep)

    def narrowed(self, columns: Names) -> Source:
        return replace(self, source=self.source.narrowed([*columns, self.column]))


@dataclass(frozen=True, eq=False)
class Completed(Source):
    """A source in memory with some columns replaced: one imputation of their blanks."""

    source: Source
    columns: Mapping[str, pd.Series[Any]]  # none of them a view of the user's data
    blanks: tuple[str, ...] = ()  # in words, such as "income (62 blanks)"

    def table(
        self, columns: Names, optional: Names = (), identifiers: Names = (), local: Names = ()
    ) -> Table:
        table = self.source.table(columns, optional, identifiers, local)
        assert table.held is not None
        series = {name: self.columns.get(name, table.held[name]) for name in table.columns}
        is_shared = table.is_shared and not {*series} <= {*self.columns, *identifiers}
        drawn = self.columns.keys() & table.columns if self.blanks else ()
        info = {**table.info, **{n: replace(table.info[n], is_imputed=True) for n in drawn}}
        return replace(table, rows=Partition(series), info=info, is_shared=is_shared)

    def narrowed(self, columns: Names) -> Source:
        return replace(self, source=self.source.narrowed(columns))


def open_source(
    data: object, rules: Mapping[str, Rule] | None = None, expected: Names | None = None
) -> Source:
    """The source for what a user passed as `data`, with what the user says of some columns.

    A query fetches only the `expected` columns, if they are given, until others are asked for.
    """
    if isinstance(data, Subgroup):
        return replace(data, source=open_source(data.source, rules))
    if isinstance(data, Data):
        return data if rules is None else replace(data, rules=rules, designs={})
    if not isinstance(data, pd.DataFrame):
        from causalgraph.data.stores import open_store

        return Data(open_store(data, expected), rules or {})
    # pandas copies on write, so this costs nothing and no later edit reaches it.
    frame = data.copy(deep=False)
    if frame.columns.dtype.kind in "iu":  # a graph's names are text
        frame.columns = frame.columns.astype(str)
    for name in data.index.names:
        if name and name not in frame.columns:
            frame[name] = data.index.get_level_values(name)  # type: ignore[arg-type]
    return Data(_Frame(frame), rules or {})


def everyone(source: Source) -> Source:
    """The source before any rows were chosen from it."""
    return everyone(source.source) if isinstance(source, Subgroup) else source


def as_given(source: Source) -> Source:
    """The source with its blanks, as it was before any imputation."""
    if isinstance(source, Subgroup) and (inner := as_given(source.source)) is not source.source:
        return replace(source, source=inner)
    return source.source if isinstance(source, Completed) else source


def criteria_of(source: Source) -> list[Subgroup]:
    """The eligibility criteria that a source applies, in their order."""
    earlier = criteria_of(source.source) if isinstance(source, Subgroup | Completed) else []
    return [*earlier, source] if isinstance(source, Subgroup) and source.words else earlier
