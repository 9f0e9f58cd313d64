"""The meaning of DOT, dagitty text and bare edges, and writing a graph in them.

Graphviz's rules hold. A node or an edge takes the defaults in force where it is first mentioned.
A subgraph that is opened again keeps its nodes and its defaults. In a strict graph, or with the
same `key`, an edge that is written again is the same edge, and takes the new attributes.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, product, takewhile

from lark import Token

from causalgraph.errors import CausalGraphWarning, GraphError, suggestion
from causalgraph.graph.declaration import (
    MAX_NODES,
    Attributes,
    Declaration,
    check_limit,
    drawn_arrow,
)
from causalgraph.graph.grammar import Chain, Group, located, parse, steps, written

_KEYWORDS = ("dag", "digraph", "subgraph", "strict")
_HIDING = ("latent", "observed", "unobserved")

_Defaults = dict[str, Attributes]  # for "node", "edge" and "graph"


def from_dot(text: str) -> Declaration:
    """The graph that a text declares."""
    return _Reader(parse(text)).read()


def to_dot(declared: Declaration) -> str:
    """DOT, with `[dir=both]` for a hidden common cause."""
    lines = _lines(declared, "{}=true", "{} -> {} [dir=both, style=dashed]", y_up=True)
    return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def to_dagitty(declared: Declaration) -> str:
    """The text that dagitty reads and writes."""
    lines = _lines(declared, "{}", "{} <-> {}", y_up=False)
    return "dag {\n" + "".join(f"{line}\n" for line in lines) + "}\n"


def _lines(declared: Declaration, mark: str, bidirected: str, y_up: bool) -> list[str]:
    lines = []
    for name in sorted(declared.nodes):
        attributes = ",".join(
            mark.format(key) if value is True else f'{key}="{value}"'
            for key, value in declared.attributes(name, y_up).items()
        )
        lines.append(f"{written(name)} [{attributes}]" if attributes else written(name))
    for form, edges in [("{} -> {}", declared.edges), (bidirected, declared.bidirected)]:
        lines += [form.format(written(a), written(b)) for a, b in sorted(edges)]
    return lines


@dataclass
class _Subgraph:
    """What a pair of braces remembers: its nodes, its own defaults and its named subgraphs."""

    nodes: set[str] = field(default_factory=set)
    defaults: _Defaults = field(default_factory=lambda: {"node": {}, "edge": {}, "graph": {}})
    named: dict[str, _Subgraph] = field(default_factory=dict)


class _Reader:
    """One pass over the statements. Attributes take effect at the end, when they are final."""

    def __init__(self, whole: Group) -> None:
        self.whole, self.declared = whole, Declaration()
        self.strict, self.kind = whole.header()
        self.nodes: dict[str, tuple[Chain, Attributes]] = {}
        self.edges: dict[tuple[str, str, object], tuple[Chain, Attributes]] = {}
        self.mentions: list[str] = []

    def read(self) -> Declaration:
        if self.whole.opening and self.kind in ("mag", "pag"):
            raise located(
                self.whole.opening,
                f"The edges of a {self.kind} are not direct causes. Begin with 'dag', and write "
                "a -> b for a cause or a <-> b for a hidden common cause.",
            )
        root = _Subgraph()
        self._group(self.whole, [root], root.defaults)
        self.declared.edges_written -= len(self.edges)  # they are about to be counted again
        try:
            for name in self.nodes:
                chain, attributes = self.nodes[name]
                self.declared.add_node(name)
                self.declared.describe(name, attributes, y_up=self.kind == "digraph")
            for (a, b, _), (chain, attributes) in self.edges.items():
                self._draw(chain, {a}, {b}, attributes)
        except GraphError as error:
            raise located(chain.first_token(), error) from None
        _check_spaced_names(self.whole, Counter(self.mentions))
        return self.declared

    def _group(self, group: Group, scopes: list[_Subgraph], outer: _Defaults) -> None:
        scope = scopes[-1]
        defaults: _Defaults = {kind: {**outer[kind], **scope.defaults[kind]} for kind in outer}
        for index, chain in enumerate(group.statements):
            if not isinstance(chain, Chain):
                continue
            if kind := self._kind_of_defaults(chain):
                for table in (defaults, scope.defaults):
                    table[kind] = {**table[kind], **(chain.attributes or {})}
                continue
            if len(chain.parts) == 1 and isinstance(chain.parts[0], Group):
                _refuse_misspelt_keyword(group, index, chain.first_token())
            self._chain(chain, scopes, defaults)

    def _kind_of_defaults(self, chain: Chain) -> str | None:
        """The keyword of `node [...]` and the like. In dagitty, `edge [latent]` is a node."""
        if chain.attributes is None or len(chain.parts) > 1 or isinstance(chain.parts[0], Group):
            return None
        word = chain.parts[0].lower()
        is_node = self.kind != "digraph" and (
            "pos" in chain.attributes or None in chain.attributes.values()
        )
        return word if word in ("node", "edge", "graph") and not is_node else None

    def _chain(self, chain: Chain, scopes: list[_Subgraph], defaults: _Defaults) -> None:
        operands: list[tuple[str, set[str]]] = []
        link = ""
        for part in chain.parts:
            if isinstance(part, Group):
                name, inner = part.name(), _Subgraph()
                inner = inner if name is None else scopes[-1].named.setdefault(name, inner)
                self._group(part, [*scopes, inner], defaults)
                operands.append((link, inner.nodes))
            elif part.type == "LINK":
                link = part.value
            else:
                for arrow, name in steps(part):
                    if name not in self.nodes:
                        self.nodes[name] = chain, defaults["node"]
                        check_limit(len(self.nodes), MAX_NODES, "nodes")
                    self.mentions.append(name)
                    operands.append((arrow or link, {name}))
                    for scope in scopes:
                        scope.nodes.add(name)
        try:
            self._join(chain, operands, defaults["edge"])
        except GraphError as error:
            raise located(chain.first_token(), error) from None

    def _join(self, chain: Chain, operands: list[tuple[str, set[str]]], usual: Attributes) -> None:
        """Make a chain's edges; a chain without any describes its nodes."""
        given = chain.attributes or {}
        lists, arrows = [[operands[0][1]]], []
        for (previous_link, _), (link, names) in pairwise(operands):
            if link == ",":
                lists[-1].append(names)
            elif len(lists) > 1 and previous_link == ",":
                raise GraphError(
                    "A comma between two arrows is ambiguous. Write 'a -> b; c -> d' for two "
                    "edges, or 'a -> {b c} -> d' for a group."
                )
            else:
                lists.append([names])
                arrows.append(link)
        sides = [first.union(*rest) if rest else first for first, *rest in lists]
        if given and not arrows:
            for name in sorted(sides[0]):
                self.nodes[name] = chain, {**self.nodes[name][1], **given}
        elif misplaced := [key for key in given if given[key] is None or key in _HIDING]:
            raise GraphError(
                f"[{misplaced[0]}] follows an edge. Marks go on a node of its own, as in "
                "'u [latent]'."
            )
        for arrow, (left, right) in zip(arrows, pairwise(sides), strict=True):
            if arrow != "->" or not (given or usual or self.strict):
                self.declared.link(left, arrow, right)
            elif self.strict or "key" in given:
                self.declared.count_edges(len(left) * len(right))
                for edge in product(sorted(left), sorted(right), [self.strict or given["key"]]):
                    self.edges[edge] = chain, {**self.edges.get(edge, (chain, usual))[1], **given}
            else:
                self._draw(chain, left, right, {**usual, **given})

    def _draw(self, chain: Chain, left: set[str], right: set[str], attributes: Attributes) -> None:
        if "invis" in str(attributes.get("style")):
            _warn(chain.first_token(), "An edge is invisible, so it is left out.")
        elif left and right:
            self.declared.link(left, drawn_arrow(attributes), right)


def _refuse_misspelt_keyword(group: Group, index: int, brace: Token) -> None:
    """`digrap G { a -> b }` would otherwise pass for two nodes followed by a group."""
    before = reversed(group.statements[max(0, index - 3) : index])
    words = [each.first_token() for each in takewhile(_is_lone, before) if isinstance(each, Chain)]
    if words and brace == "{" and (group.opening is None or words[0].line == brace.line):
        word = [each for each in words if each.line == words[0].line][-1]
        if group.opening is None or suggestion(word, _KEYWORDS):
            raise located(
                word,
                f"{word.value!r} stands before a brace, but the words that open a graph are "
                f"'dag', 'digraph' and 'subgraph'.{suggestion(word, _KEYWORDS)}",
            )


def _check_spaced_names(whole: Group, mentions: Counter[str]) -> None:
    """Catch `age -> blood pressure`, which the grammar takes for `age -> blood` and a lone node.

    A space may also part two statements. So inside braces, two words are suspect only if one of
    them occurs nowhere else, and refused only if they also stand together twice.
    """
    together: Counter[tuple[str, str]] = Counter()
    suspects, groups = [], [whole]
    for group in groups:
        chains = [each for each in group.statements if isinstance(each, Chain)]
        groups += [part for chain in chains for part in chain.parts if isinstance(part, Group)]
        spaced = [
            (left, right, words)
            for left, right in pairwise(group.statements)
            if isinstance(left, Chain) and isinstance(right, Chain)
            if (words := _spaced_words(left, right))
        ]
        together.update(words for _, _, words in spaced)
        only_spaces = len(spaced) == len(chains) - 1
        for left, right, words in spaced:
            lone = _is_lone(left) + _is_lone(right)
            if lone == 1 or not (lone or only_spaces):
                suspects.append((right.first_token(), words, lone, group.opening is None))
    doubts = {}
    for token, (a, b), lone, is_bare in suspects:
        advice = f'If {a} {b} is one name, write "{a} {b}"; if two, put a ; between them.'
        inseparable = together[a, b] in (mentions[a], mentions[b])
        if lone and (is_bare or (inseparable and together[a, b] > 1)):
            raise located(token, advice)
        if inseparable:
            doubts[advice] = token
    for advice in list(doubts)[:3]:
        _warn(doubts[advice], advice)


def _spaced_words(left: Chain, right: Chain) -> tuple[str, str] | None:
    """The unquoted names that end one statement and begin the next, if only spaces part them."""
    before, after = left.parts[-1], right.parts[0]
    if isinstance(before, Group) or isinstance(after, Group) or before.end_line != after.line:
        return None
    if left.attributes is not None or re.search(r'["<>]', before[-1] + after[0]):
        return None
    is_defaults = right.attributes is not None and after.lower() in ("node", "edge", "graph")
    return None if is_defaults else (steps(before)[-1][1], steps(after)[0][1])


def _is_lone(statement: object) -> bool:
    """Whether a statement is one name and nothing else."""
    match statement:
        case Chain(parts=[Token() as run], attributes=None):
            return len(steps(run)) == 1
    return False


def _warn(token: Token, problem: str) -> None:
    warnings.warn(f"Line {token.line} of the graph: {problem}", CausalGraphWarning, stacklevel=2)
