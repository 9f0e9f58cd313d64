"""A graph's nodes, edges, marks and positions, which every format is read into and written from.

The meaning of attributes and the limits of size are here, so that they hold for every format.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from itertools import product

from causalgraph.errors import GraphError, suggestion

MAX_NODES = 50_000
MAX_EDGES = 250_000
MAX_TEXT = 5_000_000
MAX_TOKENS = 500_000
MAX_NESTING = 50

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

    def add_node(self, name: str) -> None:
        if not name.strip() or _UNWRITABLE.search(name):
            raise GraphError(f"{name!r} cannot name a node: it is blank or has a control code.")
        self.nodes.add(name)
        check_limit(len(self.nodes), MAX_NODES, "nodes")

    def describe(self, name: str, attributes: Attributes, y_up: bool = True) -> None:
        """Take a node's marks and position from its attributes, and pass over mere style."""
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
        """A node's marks and position, as `describe` takes them."""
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
