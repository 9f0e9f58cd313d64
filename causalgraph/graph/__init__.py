"""The causal graph: reading, writing, drawing and d-separation. It knows nothing of data.

The grammar and the drawing are imported when they are first used, as they are slow to load.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from causalgraph.errors import GraphError, listing, suggestion
from causalgraph.graph import formats
from causalgraph.graph.dag import UNNAMED, Dag, Independence, independencies, open_path
from causalgraph.graph.formats import MAX_TEXT, Declaration, check_limit

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

    from causalgraph.graph.drawing import Scene

MAX_DRAWN_NODES = 500
MAX_DRAWN_EDGES = 1_500
ROLES = ("instrument", "mediator", "adjusted", "outcome", "treatment")

_FILE_NAME = re.compile(r'[^\n{>";]*\.(dot|gv|dag|dagitty|txt|gml|graphml)', re.IGNORECASE)
# GML's `graph [` is followed by a key and a value, with no `=` between them as DOT has.
_GML = re.compile(r'(?:\s|#.*|\w++\s++(?:"[^"]*"|[\d.]+))*+graph\s*\[(?:\s|#.*)*+\w++\s*+[\["\d+-]')
_GRAPHML = re.compile(r"\s*<(?:\?xml|!|graphml)")

Names = str | Iterable[str]


@dataclass(frozen=True, init=False, repr=False)
class Graph:
    """A causal DAG, from DOT, dagitty text, bare edges, GML, pairs, networkx or pydot.

    `latent` names the unmeasured nodes, and `selected` those on which the sample was selected.
    `a <-> b` is a hidden common cause. Graphs with the same nodes, edges and marks are equal,
    wherever they are drawn.

    >>> graph = cg.Graph("{age sex} -> {quit weight}; quit -> weight")
    >>> graph.parents("quit")
    ('age', 'sex')
    >>> graph.implications()
    [('age', 'sex', ())]
    """

    nodes: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]
    bidirected: tuple[tuple[str, str], ...]
    marks: Mapping[str, tuple[str, ...]] = field(hash=False)
    positions: Mapping[str, tuple[float, float]] = field(compare=False)
    measured: frozenset[str] = field(compare=False)
    dag: Dag = field(compare=False)

    def __init__(self, source: Any, latent: Names = (), selected: Names = ()) -> None:
        declared = _declare(source)
        if not declared.nodes:
            raise GraphError("The graph is empty. Declare its edges, as in 'age -> weight'.")
        for part in ("nodes", "edges", "bidirected"):
            vars(self)[part] = tuple(sorted(getattr(declared, part)))
        vars(self).update(dag=Dag.from_edges(self.nodes, self.edges, self.bidirected))
        self.dag.order()  # refuses a cycle
        declared.marks["latent"] |= self.select(latent)
        declared.marks["selected"] |= self.select(selected)
        vars(self).update(
            marks=MappingProxyType({k: tuple(sorted(v)) for k, v in declared.marks.items()}),
            positions=MappingProxyType(declared.positions),
            measured=frozenset(declared.nodes - declared.marks["latent"]),
        )

    @classmethod
    def read(
        cls,
        path: str | PathLike[str],
        latent: Names = (),
        encoding: str | None = None,
        selected: Names = (),
    ) -> Graph:
        """The graph in a file of DOT, dagitty text, bare edges, GML or GraphML."""
        if not isinstance(path, str | PathLike):
            raise GraphError(f"Graph.read takes a path, not {path!r}. For a graph, use Graph().")
        try:
            return cls(_from_file(Path(os.path.expanduser(path)), encoding), latent, selected)
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None

    @property
    def latent(self) -> tuple[str, ...]:
        """The nodes declared unmeasured."""
        return self.marks["latent"]

    def select(self, names: Names) -> set[str]:
        """One name or several as a set, or a `GraphError` for one that is not a node."""
        several = isinstance(names, Iterable) and not isinstance(names, str)
        chosen = list(names) if several else [names]
        for name in chosen:
            if not isinstance(name, str) or name not in self.dag.parents:
                raise GraphError(
                    f"The graph has no node {name!r}."
                    + (suggestion(name, self.nodes) or f" Its nodes are {listing(self.nodes)}.")
                )
        return set(map(str, chosen))

    def parents(self, nodes: Names) -> tuple[str, ...]:
        """The direct causes of a node, or of any of several."""
        return _named(other for node in self.select(nodes) for other in self.dag.parents[node])

    def children(self, nodes: Names) -> tuple[str, ...]:
        """The direct effects of a node, or of any of several."""
        return _named(other for node in self.select(nodes) for other in self.dag.children[node])

    def ancestors(self, nodes: Names) -> tuple[str, ...]:
        """The direct and indirect causes; a node is not its own ancestor."""
        return _named(self.dag.ancestors(self.parents(nodes)))

    def descendants(self, nodes: Names) -> tuple[str, ...]:
        """The direct and indirect effects; a node is not its own descendant."""
        return _named(self.dag.descendants(self.children(nodes)))

    def order(self) -> tuple[str, ...]:
        """The nodes, with every cause before its effects."""
        return tuple(node for node in self.dag.order() if not node.startswith(UNNAMED))

    def separated(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Whether `given` blocks every path between `a` and `b` (d-separation).

        >>> cg.Graph("a -> b -> c").separated("a", "c", given="b")
        True
        """
        left, right, held = self.select(a), self.select(b), self.select(given)
        if twice := left & right | (left | right) & held:
            raise GraphError(f"Name {listing(sorted(twice))} in only one of a, b and given.")
        return not open_path(self.dag, left, right, held)

    def implications(
        self, involving: Names | None = None, among: Names | None = None, minimal: bool = True
    ) -> list[Independence]:
        """`(a, b, given)` for each pair of measured nodes that a measured set separates.

        `involving` keeps the pairs with one of these nodes, and spares the work on the rest.
        `among` uses only these nodes, as if the others were unmeasured. `minimal=False` settles
        for the parents of the later node where they are all measured, which takes no search.

        >>> cg.Graph("a -> b -> c -> d").implications(involving="d")
        [('a', 'd', ('c',)), ('b', 'd', ('c',))]
        """
        usable = self.measured if among is None else self.measured & self.select(among)
        firsts = usable if involving is None else usable & self.select(involving)
        return sorted(independencies(self.dag, firsts, usable, minimal))

    def to_dot(self) -> str:
        """The graph as DOT text."""
        from causalgraph.graph.dot import to_dot

        return to_dot(self._declaration())

    def to_dagitty(self) -> str:
        """The graph as dagitty text."""
        from causalgraph.graph.dot import to_dagitty

        return to_dagitty(self._declaration())

    def to_networkx(self) -> nx.DiGraph[str]:
        """The graph as a new DiGraph, with a latent parent in place of each `a <-> b`."""
        return formats.to_networkx(self._declaration())

    def to_svg(self, roles: Mapping[str, Names] | None = None) -> str:
        """A drawing, as an `<svg>` element that can stand alone or inside a page.

        `roles` maps "treatment", "outcome", "adjusted", "mediator" or "instrument" to nodes. The
        default is the graph's own marks.
        """
        return self._scene(roles).to_svg()

    def plot(self, ax: Axes | None = None, roles: Mapping[str, Names] | None = None) -> Axes:
        """The drawing of `to_svg`, on matplotlib axes."""
        return self._scene(roles).plot(ax)

    @property
    def drawable(self) -> bool:
        """Whether the graph is small enough to draw."""
        edges = len(self.edges) + len(self.bidirected)
        return len(self.nodes) <= MAX_DRAWN_NODES and edges <= MAX_DRAWN_EDGES

    def _scene(self, roles: Mapping[str, Names] | None = None) -> Scene:
        from causalgraph.graph.drawing import lay_out

        if not self.drawable:
            raise GraphError(
                f"A drawing is limited to {MAX_DRAWN_NODES} nodes and {MAX_DRAWN_EDGES:,} edges. "
                "Draw a part of the graph, or give to_dot() to Graphviz."
            )
        if roles is None:
            roles = {role: self.marks[role] for role in ("adjusted", "outcome")}
            roles["treatment"] = self.marks["exposure"]
        if unknown := set(roles).difference(ROLES):
            raise GraphError(f"{unknown.pop()!r} is not a role. The roles are {', '.join(ROLES)}.")
        role_of = {name: role for role in ROLES for name in self.select(roles.get(role, ()))}
        return lay_out(self.dag, role_of | dict.fromkeys(self.latent, "unmeasured"), self.positions)

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if self.drawable else None

    def _repr_html_(self) -> str | None:
        return self._repr_svg_()

    def __repr__(self) -> str:
        links = [f"{a} -> {b}" for a, b in self.edges]
        links += [f"{a} <-> {b}" for a, b in self.bidirected]
        hidden = f"; unmeasured: {listing(self.latent)}" if self.latent else ""
        return f"<Graph of {len(self.nodes)} nodes: {listing(links, 20) or 'no edges'}{hidden}>"

    def __reduce__(self) -> tuple[type[Graph], tuple[Declaration]]:
        return Graph, (self._declaration(),)

    def _declaration(self) -> Declaration:
        marks = {mark: set(names) for mark, names in self.marks.items()}
        return Declaration(
            set(self.nodes), set(self.edges), set(self.bidirected), marks, dict(self.positions)
        )


def require_graph(graph: object) -> None:
    """Raise unless this is a `Graph`, rather than the source of one."""
    if not isinstance(graph, Graph):
        raise GraphError(f"Expected a Graph, not a {type(graph).__name__}: use cg.Graph(source).")


def _declare(source: Any) -> Declaration:
    """What any source of `Graph` declares."""
    if isinstance(source, Declaration):
        return source
    if isinstance(source, Graph):
        return source._declaration()
    if isinstance(source, PathLike) or (isinstance(source, str) and _FILE_NAME.fullmatch(source)):
        raise GraphError(f"{str(source)!r} looks like a file's name. Use Graph.read for a file.")
    if isinstance(source, str):
        return _from_text(source.removeprefix("\ufeff"))
    if _is_instance(source, "networkx", "Graph"):
        return formats.from_networkx(source)
    if _is_instance(source, "pydot", "Graph"):
        return _from_text(source.to_string())
    if isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        return formats.from_pairs(source)
    raise GraphError(
        f"A graph cannot be made from a {type(source).__name__}. Give DOT or dagitty text, a list "
        "of (cause, effect) pairs, a networkx.DiGraph or a pydot.Dot."
    )


def _from_file(path: Path, encoding: str | None) -> Declaration:
    from causalgraph.io import decode

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT + 1)
        check_limit(len(raw), MAX_TEXT, "bytes in a file")
        text = decode(raw, encoding)
    except (OSError, ValueError) as error:
        raise GraphError(
            f"Cannot read the file: {getattr(error, 'strerror', error)}. "
            "Give the path of a graph saved as UTF-8 text."
        ) from None
    return _from_text(text, path.suffix.lower())


def _from_text(text: str, suffix: str = "") -> Declaration:
    from causalgraph.graph.dot import from_dot

    check_limit(len(text), MAX_TEXT, "characters of text")
    if suffix == ".gml" or _GML.match(text):
        return formats.from_markup(text, "GML")
    if suffix == ".graphml" or _GRAPHML.match(text):
        return formats.from_markup(text, "GraphML")
    return formats.from_old_dagitty(text) or from_dot(text)


def _is_instance(source: object, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its library, so there is no need to."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))


def _named(nodes: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({node for node in nodes if not node.startswith(UNNAMED)}))
