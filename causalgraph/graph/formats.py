"""What a graph declares, and the formats that need no grammar: pairs, networkx, GML and others.

Every format is read into a `Declaration` and written from one. The meaning of attributes and the
limits of size are here, so that they hold for them all.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from causalgraph.errors import GraphError, suggestion

if TYPE_CHECKING:
    import networkx as nx

MAX_NODES = 50_000
MAX_EDGES = 250_000
MAX_TEXT = 5_000_000

MARKS = ("exposure", "outcome", "latent", "adjusted", "selected")
_MEANINGS = {mark: mark for mark in MARKS} | {"unobserved": "latent", "observed": "latent"}
# dagitty's short forms are marks only without a value: `target="_top"` is a link in DOT.
_SHORT = {mark[0]: mark for mark in MARKS} | {
    "u": "latent",
    "source": "exposure",
    "target": "outcome",
}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# The ends of an edge, (tail, head), at which Graphviz draws a shape for each value of `dir`.
_ENDS = {"forward": (0, 1), "back": (1, 0), "both": (1, 1), "none": (0, 0)}
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_OLD_NODE = re.compile(r"(\S+)(?:\s+([EOAU\d]+)(?:\s+@(\S+))?)?")
_OLD_MARKS = {"E": "exposure", "O": "outcome", "A": "adjusted", "U": "latent"}

Attributes = Mapping[str, object]  # a bare mark, as in `[latent]`, has the value None


def check_limit(count: int, limit: int, what: str) -> None:
    """Refuse a graph that is past one of the limits."""
    if count > limit:
        raise GraphError(
            f"The graph is past the limit of {limit:,} {what}. "
            "Declare only the part that bears on the treatment and the outcome."
        )


@dataclass
class Declaration:
    """Nodes, edges, marks and positions (with y pointing down), not yet checked for cycles."""

    nodes: set[str] = field(default_factory=set)
    edges: set[tuple[str, str]] = field(default_factory=set)
    bidirected: set[tuple[str, str]] = field(default_factory=set)
    marks: dict[str, set[str]] = field(default_factory=lambda: {mark: set() for mark in MARKS})
    positions: dict[str, tuple[float, float]] = field(default_factory=dict)
    edges_written: int = 0

    def add_node(self, name: str, attributes: Attributes, y_up: bool = True) -> None:
        """Add a node, with the marks and position among its attributes. Style is passed over."""
        if not name.strip() or _UNWRITABLE.search(name):
            raise GraphError(f"{name!r} cannot name a node: it is blank or has a control code.")
        self.nodes.add(name)
        check_limit(len(self.nodes), MAX_NODES, "nodes")
        for key, value in attributes.items():
            key = str(key).lower()
            if isinstance(value, str) and not value:  # how Graphviz unsets an attribute
                continue
            if key == "pos":
                x, y = _position(name, value)
                self.positions[name] = (x, 0.0 - y if y_up else y)
            elif mark := _mark(key, bare=value is None):
                truth = True if value is None else _TRUTH.get(str(value).strip().lower())
                if truth is None:
                    raise GraphError(f"{key}={value!r} on {name!r} must be true or false.")
                if truth == (key != "observed"):
                    self.marks[mark].add(name)
                else:
                    self.marks[mark].discard(name)

    def attributes(self, name: str, y_up: bool = True) -> dict[str, object]:
        """A node's marks and position, as `add_node` takes them."""
        found: dict[str, object] = {mark: True for mark in MARKS if name in self.marks[mark]}
        if name in self.positions:
            x, y = self.positions[name]
            found["pos"] = f"{x},{0.0 - y if y_up else y}"
        return found

    def count_edges(self, count: int) -> None:
        """Count edges towards the limit, before the work of making them."""
        self.edges_written += count
        check_limit(self.edges_written, MAX_EDGES, "edges")

    def link(self, left: Collection[str], arrow: str, right: Collection[str]) -> None:
        """Join every node on the left to every node on the right."""
        self.count_edges(len(left) * len(right))
        if arrow == "->":
            self.edges.update(product(left, right))
        elif arrow == "<-":
            self.edges.update(product(right, left))
        elif arrow == "<->":
            if len(left) == 1 and left == right:
                raise GraphError(f"{min(left)!r} cannot share a hidden cause with itself.")
            self.bidirected.update((min(p), max(p)) for p in product(left, right) if p[0] != p[1])
        else:
            raise GraphError(
                f"An edge with {arrow!r} is undirected, or partly so. Write a -> b for a cause, "
                "or a <-> b for a hidden common cause."
            )


def drawn_arrow(attributes: Attributes) -> str:
    """The arrow that Graphviz draws for `a -> b` with these attributes: ->, <- or <->."""
    if "dir" not in attributes and "arrowhead" not in attributes:
        return "->"
    direction, *shapes = (
        str(attributes.get(key, "")).strip('"') or default
        for key, default in [("dir", "forward"), ("arrowtail", "normal"), ("arrowhead", "normal")]
    )
    if direction not in _ENDS or any(s != "none" == s.lower() for s in shapes):
        raise GraphError(
            f"Graphviz ignores an arrow written dir={direction}, arrowtail={shapes[0]}, "
            f"arrowhead={shapes[1]}. Write them in lower case, with dir as forward, back or both."
        )
    tail, head = (
        drawn and shape.replace("none", "")
        for drawn, shape in zip(_ENDS[direction], shapes, strict=True)
    )
    if not (tail or head):
        raise GraphError(
            "An edge with no arrowhead is undirected. Write a -> b for a cause, "
            "or a -> b [dir=both] for a hidden common cause."
        )
    # A circle at one end is a partial ancestral graph's "unknown", and not an arrowhead.
    if tail and head and (other := re.search("dot|tee|box|diamond", f"{tail} {head}")):
        raise GraphError(
            f"An edge with dir=both and a {other[0]} at one end is ambiguous. Set that end to "
            "none for a cause, or to normal for a hidden common cause."
        )
    return "<->" if tail and head else "->" if head else "<-"


def _position(name: str, position: object) -> tuple[float, float]:
    parts = position.strip('"!').split(",") if isinstance(position, str) else position
    try:
        x, y, *_ = map(float, parts)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        x = y = math.nan
    if not math.isfinite(x + y):
        raise GraphError(f'The position of {name!r} must be two numbers, as in pos="1,2".')
    return x, y


@lru_cache(maxsize=256)
def _mark(key: str, bare: bool) -> str | None:
    """The mark that an attribute sets. A misspelt one is refused, lest a hidden node be missed."""
    if key in _MEANINGS:
        return _MEANINGS[key]
    if bare and key in _SHORT:
        return _SHORT[key]
    if bare or get_close_matches(key, ["latent", "observed", "unobserved"], cutoff=0.8):
        raise GraphError(
            f"{key!r} is not a mark; the marks are {', '.join(MARKS)}.{suggestion(key, _MEANINGS)}"
        )
    return None


def to_networkx(declared: Declaration) -> nx.DiGraph[str]:
    """A DiGraph in which each `a <-> b` is a latent parent, so that its algorithms are right."""
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from((name, declared.attributes(name)) for name in sorted(declared.nodes))
    graph.add_edges_from(sorted(declared.edges))
    for a, b in sorted(declared.bidirected):
        cause = f"{a} <-> {b}"
        while cause in graph:
            cause += "'"
        graph.add_node(cause, latent=True, bidirected=True)
        graph.add_edges_from([(cause, a), (cause, b)])
    return graph


def from_old_dagitty(text: str) -> Declaration | None:
    """The format of dagitty 1 and 2, or None if the text is not in it.

    Each node has a line, such as `x E @0,1`. After an empty line come each node's children, or an
    adjacency matrix. Names are percent-encoded, and a list writes `a <-> b` as an edge each way.
    """
    if re.search(r'->|<-|--|[{\[;"#]|/[/*]', text):
        return None
    lines = [line.strip() for line in text.strip().splitlines()] + [""]
    gap = lines.index("")
    nodes = [node.groups("") for node in map(_OLD_NODE.fullmatch, lines[:gap]) if node]
    rows = [line.split() for line in lines[gap:] if line]
    if not any(status for _, status, _ in nodes) and all(len(row) == 1 for row in rows):
        return None
    declared, names = Declaration(), [unquote(name) for name, _, _ in nodes]
    for name, (_, status, position) in zip(names, nodes, strict=True):
        marks = {mark: None for letter, mark in _OLD_MARKS.items() if letter in status}
        declared.add_node(name, {**marks, "pos": position}, y_up=False)
    if [len(row) for row in rows] == [gap] * gap and all({*row} <= {"0", "1"} for row in rows):
        cells = (zip(names, row, strict=False) for row in rows)
        pairs = {(a, b) for a, row in zip(names, cells, strict=False) for b, x in row if x == "1"}
    else:
        pairs = {(unquote(a), unquote(b)) for a, *row in rows for b in row if b[0] != "@"}
    unknown = {name for pair in pairs for name in pair} - declared.nodes
    if odd := [line for line in lines[:gap] if not _OLD_NODE.fullmatch(line)] or sorted(unknown):
        raise GraphError(
            f"The text has no arrows, and in dagitty's old format {odd[0]!r} is not a declared "
            "node. Write edges as a -> b, or a space in a name of that format as %20."
        )
    for a, b in pairs:
        declared.link([a], "<->" if (b, a) in pairs else "->", [b])
    return declared


def _name(node: object) -> str:
    if not isinstance(node, str | Integral):
        raise GraphError(f"{node!r} cannot name a node. Use the column's name, as text.")
    return str(node)


def from_pairs(pairs: Iterable[Any]) -> Declaration:
    """The graph of some (cause, effect) pairs."""
    declared = Declaration()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise GraphError(f"Each edge must be a (cause, effect) pair, and {pair!r} is not.")
        cause, effect = map(_name, pair)
        declared.add_node(cause, {})
        declared.add_node(effect, {})
        declared.link([cause], "->", [effect])
    return declared


def from_networkx(graph: nx.DiGraph[Any]) -> Declaration:
    """The graph of a DiGraph, in which a node marked `bidirected` stands for a `<->`."""
    if not graph.is_directed():
        raise GraphError(
            "The graph is undirected. Give a networkx.DiGraph, GML with `directed 1`, or GraphML "
            'with edgedefault="directed".'
        )
    declared = Declaration()
    stand_ins = {node for node in graph if graph.nodes[node].get("bidirected")}
    for node, attributes in graph.nodes(data=True):
        if node not in stand_ins:
            if _name(node) in declared.nodes:
                raise GraphError(f"Two nodes are both named {_name(node)!r}. Rename one.")
            known = {key: value for key, value in attributes.items() if value is not None}
            declared.add_node(_name(node), known)
    for node in stand_ins:
        if graph.in_degree(node) or not stand_ins.isdisjoint(graph[node]):
            raise GraphError(f"{node!r} is marked bidirected, so it cannot have a cause.")
        ends = [_name(end) for end in graph[node]]
        declared.link(ends, "<->", ends)
    for cause, effect, attributes in graph.edges(data=True):
        if cause not in stand_ins:
            declared.link([_name(cause)], drawn_arrow(attributes), [_name(effect)])
    return declared


def from_markup(text: str, kind: str) -> Declaration:
    """The graph of a text whose `kind` is GML or GraphML."""
    import networkx as nx

    check_limit(len(re.findall(r"<node\b|\bnode\s*\[", text)), MAX_NODES, "nodes")
    try:
        graph: Any = nx.parse_gml(text, label="id") if kind == "GML" else nx.parse_graphml(text)
    except Exception as error:  # networkx lets a damaged file raise nearly anything
        raise GraphError(f"The text is not valid {kind}: {error}.") from None
    # Most tools number the nodes, and keep their names in an attribute.
    if kind == "GML" or all(re.fullmatch(r"n?\d+", str(node)) for node in graph):
        names = {
            node: str(data.get("label", data.get("name", node)))
            for node, data in graph.nodes(data=True)
        }
        if len(set(names.values())) < len(names):
            raise GraphError("Two nodes have the same label. Give each node its column's name.")
        graph = nx.relabel_nodes(graph, names)
    return from_networkx(graph)
