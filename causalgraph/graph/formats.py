"""Reading each source of a graph: text, files, pairs, networkx, pydot, GML and GraphML."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from causalgraph.errors import GraphError
from causalgraph.graph.declaration import MAX_NODES, MAX_TEXT, Declaration, check_limit, drawn_arrow
from causalgraph.graph.dot import from_dot

if TYPE_CHECKING:
    import networkx as nx

_FILE_NAME = re.compile(r'[^\n{>";]*\.(dot|gv|dag|dagitty|txt|gml|graphml)', re.IGNORECASE)
# GML's `graph [` is followed by a key and a value, with no `=` between them as DOT has.
_GML = re.compile(r'(?:\s|#.*|\w++\s++(?:"[^"]*"|[\d.]+))*+graph\s*\[(?:\s|#.*)*+\w++\s*+[\["\d+-]')
_GRAPHML = re.compile(r"\s*<(?:\?xml|!|graphml)")
_OLD_NODE = re.compile(r"(\S+)(?:\s+([EOAU\d]+)(?:\s+@(\S+))?)?")
_OLD_MARKS = {"E": "exposure", "O": "outcome", "A": "adjusted", "U": "latent"}


def declare(source: Any) -> Declaration:
    """What any source of `Graph` declares."""
    if isinstance(source, Declaration):
        return source
    if isinstance(source, PathLike) or (isinstance(source, str) and _FILE_NAME.fullmatch(source)):
        raise GraphError(f"{str(source)!r} looks like a file's name. Use Graph.read for a file.")
    if isinstance(source, str):
        return _from_text(source.removeprefix("\ufeff"))
    if _is_instance(source, "networkx", "Graph"):
        return _from_networkx(source)
    if _is_instance(source, "pydot", "Graph"):
        return _from_text(source.to_string())
    if isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        return _from_pairs(source)
    raise GraphError(
        f"A graph cannot be made from a {type(source).__name__}. Give DOT or dagitty text, a list "
        "of (cause, effect) pairs, a networkx.DiGraph or a pydot.Dot."
    )


def from_file(path: Path, encoding: str | None) -> Declaration:
    """What a file declares."""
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


def _from_text(text: str, suffix: str = "") -> Declaration:
    check_limit(len(text), MAX_TEXT, "characters of text")
    if suffix == ".gml" or _GML.match(text):
        return _from_networkx(_parse_markup(text, "GML"))
    if suffix == ".graphml" or _GRAPHML.match(text):
        return _from_networkx(_parse_markup(text, "GraphML"))
    return _from_old_dagitty(text) or from_dot(text)


def _from_old_dagitty(text: str) -> Declaration | None:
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
        declared.add_node(name)
        marks = {mark: None for letter, mark in _OLD_MARKS.items() if letter in status}
        declared.describe(name, {**marks, "pos": position}, y_up=False)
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


def _is_instance(source: object, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its library, so there is no need to."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))


def _name(node: object) -> str:
    if not isinstance(node, str | Integral):
        raise GraphError(f"{node!r} cannot name a node. Use the column's name, as text.")
    return str(node)


def _from_pairs(pairs: Iterable[Any]) -> Declaration:
    declared = Declaration()
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise GraphError(f"Each edge must be a (cause, effect) pair, and {pair!r} is not.")
        cause, effect = map(_name, pair)
        declared.add_node(cause)
        declared.add_node(effect)
        declared.link([cause], "->", [effect])
    return declared


def _from_networkx(graph: nx.DiGraph[Any]) -> Declaration:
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
            declared.add_node(_name(node))
            known = {key: value for key, value in attributes.items() if value is not None}
            declared.describe(_name(node), known)
    for node in stand_ins:
        if graph.in_degree(node) or not stand_ins.isdisjoint(graph[node]):
            raise GraphError(f"{node!r} is marked bidirected, so it cannot have a cause.")
        ends = [_name(end) for end in graph[node]]
        declared.link(ends, "<->", ends)
    for cause, effect, attributes in graph.edges(data=True):
        if cause not in stand_ins:
            declared.link([_name(cause)], drawn_arrow(attributes), [_name(effect)])
    return declared


def _parse_markup(text: str, kind: str) -> Any:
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
        return nx.relabel_nodes(graph, names)
    return graph
