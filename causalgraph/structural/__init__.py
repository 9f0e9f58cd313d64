"""Structural models: a mechanism for every node, to sample from and to ask "what if" of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like, is_scalar

from causalgraph.data.block import Array
from causalgraph.data.schema import refuse_gaps, survey
from causalgraph.data.source import Table, open_source, present
from causalgraph.display.progress import progress, working
from causalgraph.display.text import Printable
from causalgraph.errors import (
    Caveat,
    DataError,
    GraphError,
    MethodError,
    NotIdentifiable,
    listing,
    require_choice,
    require_whole,
    warn_of,
)
from causalgraph.estimators.method import Options
from causalgraph.graph import Graph
from causalgraph.parallel import in_parallel
from causalgraph.structural.learned import latent_projection, learn, read_nodes
from causalgraph.structural.mechanisms import (
    Additive,
    Bernoulli,
    Categorical,
    Mechanism,
    Parents,
    as_mechanism,
)
from causalgraph.values import FrozenDict, Result

__all__ = ["Additive", "Bernoulli", "Categorical", "StructuralModel"]

Do = Mapping[str, Any] | None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class StructuralModel(Printable, Result):
    """A model of how every node arises, which can simulate studies and answer "what if".

    `mechanisms` gives each node a function of whole columns. Its parameters are named for the
    node's parents, and for `noise` (standard normal), `rng`, `n` or `parents` (a frame). A
    mechanism may also be a number, a scipy.stats distribution, `{level: chance}`, or an
    `Additive`, `Bernoulli` or `Categorical`.

    >>> mechanisms = {"x": lambda noise: noise, "y": lambda x, noise: 2 * x + noise}
    >>> model = cg.StructuralModel(cg.Graph("x -> y"), mechanisms)
    >>> (model.sample(2, do={"x": 1}) - model.sample(2, do={"x": 0}))["y"].round(9).tolist()
    [2.0, 2.0]
    """

    graph: Graph
    mechanisms: Mapping[str, Mechanism]

    def __init__(self, graph: Any, mechanisms: Mapping[str, Any]) -> None:
        graph = graph if isinstance(graph, Graph) else Graph(graph)
        if graph.bidirected:
            a, b = graph.bidirected[0]
            raise GraphError(
                f"{a} <-> {b} has no mechanism. Replace it with a latent node that causes both, "
                "and give that node one."
            )
        if not isinstance(mechanisms, Mapping):
            raise MethodError(
                "mechanisms must be a dict of a function for each node, not a "
                f"{type(mechanisms).__name__}. To learn them from data, use StructuralModel.fit."
            )
        graph.select(list(mechanisms))
        if lacking := [node for node in graph.nodes if node not in mechanisms]:
            raise MethodError(
                f"There is no mechanism for {listing(lacking)}. Every node needs one, even if it "
                "is only lambda noise: noise."
            )
        built = {n: as_mechanism(mechanisms[n], n, graph) for n in graph.order()}
        vars(self).update(graph=graph, mechanisms=FrozenDict(built))

    @classmethod
    def fit(
        cls,
        graph: Any,
        data: object,
        *,
        categorical: Sequence[str] = (),
        amounts: Sequence[str] = (),
        missing_codes: Mapping[str, Sequence[Any]] | None = None,
        missing: Literal["error", "drop"] = "error",
    ) -> StructuralModel:
        """Learn each node from its parents, with the `Auto` model.

        A number is a mean plus noise like the data's own, within the data's support. A category
        follows a logit. Text, columns with two values and those in `categorical` are categories.
        `amounts` and `missing_codes` are as for `estimate`.

        >>> data = pd.DataFrame({"x": np.arange(20.0), "y": 3 * np.arange(20.0)})
        >>> cg.StructuralModel.fit("x -> y", data).sample(1, do={"x": 5})["y"].round(6).item()
        15.0
        """
        graph = latent_projection(graph if isinstance(graph, Graph) else Graph(graph))
        require_choice("missing", missing, ("error", "drop"))
        reading = Options(
            categorical=categorical, amounts=amounts, missing_codes=missing_codes, missing=missing
        )
        sample = read_nodes(data, graph.nodes, reading)
        fits = in_parallel(lambda n: learn(sample, n, graph.parents(n)), graph.nodes, sample.n)
        with working("Fitting"):
            learned = progress(fits, "Mechanisms", len(graph.nodes))
            return cls(graph, dict(zip(graph.nodes, learned, strict=True)))

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What a counterfactual assumes beyond the graph. No data, even a trial's, can test it."""
        nodes: dict[str, list[str]] = {}
        for node, mechanism in self.mechanisms.items():
            if self.graph.parents(node):
                nodes.setdefault(mechanism.assumption, []).append(node)
        return (
            "Each node has noise of its own, which is independent and which `do` leaves as it was.",
            *(f"For {listing(names)}, {assumed}." for assumed, names in nodes.items()),
        )

    def sections(self) -> list[str | pd.DataFrame]:
        return [
            f"A structural model of {listing(self.mechanisms, 20)}.",
            "Beyond the graph, a counterfactual assumes the following, which no data can test.",
            *(f"  {assumption}" for assumption in self.assumptions),
        ]

    def sample(self, n: int, do: Do = None, seed: int = 0, *, latent: bool = False) -> pd.DataFrame:
        """`n` new rows, with the nodes in `do` set to a value, or to one for each row.

        The same seed gives each row the same noise under every `do`. Latent nodes are left out
        unless `latent` is true.
        """
        require_whole("n", n, 1)
        require_whole("seed", seed, 0)
        columns, caveats = self._intervention(do, pd.RangeIndex(n))
        for node, mechanism in progress(self.mechanisms.items(), "Nodes"):
            if node not in columns:
                columns[node] = mechanism.draw(self._parents(node, columns, n), _rng(seed, node))
        warn_of(caveats)
        shown = [node for node in self.mechanisms if latent or node in self.graph.measured]
        return pd.DataFrame({node: columns[node] for node in shown})

    def counterfactual(self, rows: object, do: Do, seed: int = 0) -> pd.DataFrame:
        """The rows as they would have been under `do`, each with its own noise: see `assumptions`.

        `rows` is a frame, a path, or one row as a Series or dict. Only what `do` causes can change.
        Where a row does not pin down its noise, as for a category, the result is a draw.
        """
        require_whole("seed", seed, 0)
        frame = _as_frame(rows, self.graph.nodes)
        changed, caveats = self._intervention(do, frame.index)
        present(frame.columns.tolist(), (), list(changed))  # refuses a name that is there twice
        affected = self._affected(set(changed))
        factual = self._read(frame, affected)
        order = _by_value(factual | changed, len(frame))
        for node in progress(affected, "Nodes"):
            before, after = (
                self._parents(node, each, len(frame)) for each in (factual, factual | changed)
            )
            differs = [before.columns[name] != after.columns[name] for name in before.columns]
            moved, changed[node] = order[np.any(differs, axis=0)[order]], factual[node]
            if len(moved):
                values = self.mechanisms[node].counterfactual(
                    factual[node][moved], before.take(moved), after.take(moved), _rng(seed, node, 1)
                )
                changed[node] = factual[node].astype(np.result_type(factual[node], values))
                changed[node][moved] = values
        warn_of(caveats)
        for node, values in changed.items():
            frame[node] = _typed_like(values, frame.get(node))
        return frame

    def _parents(self, node: str, columns: Mapping[str, Array], n: int) -> Parents:
        return Parents(node, {name: columns[name] for name in self.graph.parents(node)}, n)

    def _intervention(self, do: Do, index: pd.Index[Any]) -> tuple[dict[str, Array], list[Caveat]]:
        """Each row's value of the nodes in `do`, and what to warn of."""
        if not isinstance(do, Mapping | None):
            raise MethodError(f"do must be a dict such as {{'x': 1}}, not a {type(do).__name__}.")
        graph, columns, caveats = self.graph, {}, []
        graph.select(list(do or ()))
        for node, value in (do or {}).items():
            mechanism = self.mechanisms[node]
            columns[node] = mechanism.read(node, _for_each_row(node, value, index))
            if effects := graph.descendants(node):
                is_confounded = not set(graph.ancestors(node)).isdisjoint(graph.parents(effects))
                caveats += [*mechanism.caveats(node, columns[node], is_confounded)]
        return columns, caveats

    def _affected(self, held: set[str]) -> list[str]:
        """The nodes that can change when these are set, causes first."""
        affected: dict[str, None] = {}
        for node in self.mechanisms:
            parents = self.graph.parents(node)
            if node not in held and any(name in held or name in affected for name in parents):
                affected[node] = None
        # A latent node that causes nothing measured is of no concern.
        wanted = self.graph.measured.union(self.graph.ancestors(self.graph.measured))
        return [node for node in affected if node in wanted]

    def _read(self, frame: pd.DataFrame, affected: list[str]) -> dict[str, Array]:
        names = sorted({*affected, *self.graph.parents(affected)})
        if hidden := [name for name in names if name in self.graph.latent and name not in frame]:
            raise NotIdentifiable(
                f"The rows lack the latent {listing(hidden)}, without which their noise cannot be "
                "recovered. Add the column, as sample(..., latent=True) does, or compare samples "
                "with the same seed."
            )
        table = Table.of(frame, present(frame.columns.tolist(), names, ()))
        refuse_gaps(survey(table, names, set())[2], (), "Fill them in, or leave those rows out.")
        return {name: self.mechanisms[name].read(name, frame[name]) for name in names}


def _rng(seed: int, node: str, stream: int = 0) -> np.random.Generator:
    """A node's own random numbers, which no other node and no `do` can disturb."""
    return np.random.default_rng([seed, stream, *node.encode()])


def _by_value(columns: Mapping[str, Array], n: int) -> Array:
    """An order of the rows that follows their values, so that their places change no draw."""
    keys = pd.DataFrame({"": np.zeros(n)} | dict(sorted(columns.items())))
    return np.argsort(pd.util.hash_pandas_object(keys, index=False).to_numpy(), kind="stable")


def _as_frame(rows: object, nodes: Sequence[str]) -> pd.DataFrame:
    """The rows as a frame that may be written to."""
    if isinstance(rows, pd.Series):
        rows = rows.to_frame().T.infer_objects()
    elif isinstance(rows, Mapping | list):
        is_one = isinstance(rows, Mapping) and not any(map(is_list_like, rows.values()))
        try:
            rows = pd.DataFrame([rows] if is_one else rows)
        except ValueError as error:
            raise DataError(f"The rows do not form a table: {error}. Give a frame.") from error
    if not isinstance(rows, pd.DataFrame):
        rows = open_source(rows).table((), nodes).whole("A counterfactual")
    if not len(rows):
        raise DataError("There are no rows to ask about. Give at least one.")
    return rows.copy(deep=False)


def _for_each_row(node: str, value: Any, index: pd.Index[Any]) -> pd.Series[Any]:
    if isinstance(value, pd.Series) and not value.index.equals(index):
        if not value.index.is_unique:
            raise DataError(f"The Series that sets {node!r} repeats labels. Give an array instead.")
        value = value.reindex(index)
    is_column = isinstance(value, list | np.ndarray | pd.Series) and np.shape(value) == index.shape
    if not (is_column or (value is not None and is_scalar(value))):
        raise MethodError(
            f"do must set {node!r} to one value, or to one for each of the {len(index):,} rows."
        )
    column = pd.Series(value, index)
    if column.isna().any() or (column.dtype.kind == "f" and np.isinf(column).any()):
        raise DataError(f"do sets {node!r} to missing or infinite values. Give each row a value.")
    return column


def _typed_like(values: Array, column: pd.Series[Any] | None) -> Any:
    """The values, as a category if the user's column was one."""
    if column is None or not isinstance(column.dtype, pd.CategoricalDtype):
        return values
    levels = pd.unique(np.array([*column.cat.categories, *pd.unique(values)], object))
    return pd.Categorical(values, levels.tolist(), column.cat.ordered)
