"""Reading and writing DOT, dagitty text and bare edges.

One grammar is the union of DOT (https://graphviz.org/doc/info/lang.html) and of dagitty's dialect
of it (Textor and others 2016), which adds `<-`, `<->` and marks without a value.

Graphviz's rules hold. A node or an edge takes the defaults in force where it is first mentioned.
A subgraph that is opened again keeps its nodes and its defaults. In a strict graph, or with the
same `key`, an edge that is written again is the same edge, and takes the new attributes.
"""

from __future__ import annotations

import re
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise, product
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from causalgraph.errors import CausalGraphWarning, GraphError, suggestion
from causalgraph.graph.formats import MAX_NODES, Attributes, Declaration, check_limit, drawn_arrow

MAX_TOKENS = 500_000
MAX_NESTING = 50

_INSIDE_QUOTES = r'(?:[^"\\]|\\[\s\S])*+'
_QUOTED = rf'"{_INSIDE_QUOTES}"'
_HTML = reduce(lambda inner, _: rf"<(?:[^<>]|{inner})*+>", range(6), r"<[^<>]*+>")
# Beyond \w: signs such as the degree and the euro, and the marks and joiners of many scripts.
_WORD = r"[\w.\xa2-\xa9\xae-\xb7\u0300-\u1dff\u200c\u200d\u2030\u20a0-\u20cf\u2100-\u214f]++"
_NEGATIVE = r"(?<![\w.])-(?=\.?\d)"
_NAME = rf"(?:(?:{_NEGATIVE})?{_WORD}|{_QUOTED}(?:\s*+\+\s*+{_QUOTED})*+|(?!<-){_HTML})"
_VALUE = rf"(?:[-+]?{_NAME}|{_HTML})"
_PORT = rf"(?:\s*+:\s*+{_NAME}){{0,2}}+"
_LINK = r"<->|<-@|->|<-|--@|--|@->|@-@|@--|,"
_OPENING = rf"\b\s*+(?:{_NAME}\s*+)?\{{"
_SUBGRAPH = rf"(?i:subgraph){_OPENING}"
_BETWEEN = rf"(?:\s*+(?:{_LINK})\s*+|[\s;]*+)"

# A RUN is all the names and links up to the next brace, bracket or setting, over any number of
# statements. As one token, it spares the parser nearly all of its steps.
_GRAMMAR = rf"""
start: HEADER body CLOSE ";"? | body
body: (chain | _SETTING | ";")*
chain: (RUN | group) (LINK (RUN | group))* attributes?
group: OPEN body CLOSE
attributes: ("[" (ATTRIBUTE | "," | ";")* "]")+

HEADER.3: /(?i:(strict\s+)?(digraph|dag|graph|pdag|mag|pag)){_OPENING}/
_SETTING.2: /{_NAME}\s*+=\s*+{_VALUE}/
OPEN.2: /\{{|{_SUBGRAPH}/
CLOSE: "}}"
RUN: /(?![\s;]|{_LINK})(?:{_BETWEEN}(?!{_SUBGRAPH}){_NAME}{_PORT}(?!\s*+=))++/
LINK: /{_LINK}/
ATTRIBUTE: /{_NAME}(?:\s*+=\s*+{_VALUE})?/
%ignore /\s++/
"""
# Strings are matched so that no comment is found inside one, and so is a comment left open.
_STRING_OR_COMMENT = re.compile(
    rf'"{_INSIDE_QUOTES}"?|(?:=\s*+|(?=<[^-])){_HTML}'
    r"|(?P<comment>\ufeff|//.*|#.*|/\*[\s\S]*?\*/)|/\*[\s\S]*"
)
# A name in a run, and the link or the gap between statements that follows it.
_STEP = re.compile(rf"({_NAME}){_PORT}(?:\s*+({_LINK})\s*+|([\s;]*+)(?!\Z))?")
_ESCAPE = re.compile(r'\\(?:(["\\])|\n)')
_PLAIN = re.compile(r"(?!(?i:node|edge|graph|digraph|subgraph|strict|dag)\Z)[A-Za-z_][A-Za-z0-9_]*")

_KEYWORDS = ("dag", "digraph", "subgraph", "strict")
_KINDS_OF_DEFAULTS = ("node", "edge", "graph")
_HIDING = ("latent", "observed", "unobserved")

_Defaults = dict[str, Attributes]  # for each of those kinds


def from_dot(text: str) -> Declaration:
    """The graph that a text declares, or a `GraphError` with a line and a column."""
    reader = _Reader(text)
    try:
        return reader.read()
    except GraphError as error:
        line, column = reader.place(reader.at)
        raise GraphError(
            f"Cannot read the graph at line {line}, column {column}. {error}"
        ) from None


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
        lines.append(f"{_quoted(name)} [{attributes}]" if attributes else _quoted(name))
    for form, edges in [("{} -> {}", declared.edges), (bidirected, declared.bidirected)]:
        lines += [form.format(_quoted(a), _quoted(b)) for a, b in sorted(edges)]
    return lines


def _quoted(name: str) -> str:
    """A name as it must be written to be read back."""
    if _PLAIN.fullmatch(name):
        return name
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _unquoted(word: str) -> str:
    if word[0] == '"':
        return "".join(_ESCAPE.sub(r"\1", part[1:-1]) for part in re.findall(_QUOTED, word))
    return word[1:-1] if word[0] == "<" else word


def _blank_comment(found: re.Match[str]) -> str:
    """Spaces in place of a comment, so that lines and columns keep their numbers."""
    return re.sub(".", " ", found[0]) if found["comment"] else found[0]


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr")


@dataclass(slots=True)
class _Statement:
    """Operands with links between them. An operand is a name as written, or a group in braces."""

    start: int  # its offset in the text
    gap: str  # what parts it from a name before it
    operands: list[Any]
    links: list[str]
    attributes: Attributes | None = None

    @property
    def is_lone(self) -> bool:
        """Whether it is one name and nothing else."""
        return not self.links and self.attributes is None and isinstance(self.operands[0], str)


class _Subgraph:
    """What a pair of braces remembers: its nodes, its own defaults and its named subgraphs."""

    def __init__(self) -> None:
        self.nodes: set[str] = set()
        self.defaults: _Defaults = {kind: {} for kind in _KINDS_OF_DEFAULTS}
        self.named: dict[str, _Subgraph] = {}


class _Reader:
    """One pass over the statements. Attributes take effect at the end, when they are final.

    A `GraphError` is about the offset `at`, and `from_dot` adds its line and column.
    """

    def __init__(self, text: str) -> None:
        self.text = _STRING_OR_COMMENT.sub(_blank_comment, re.sub(r"\r\n?", "\n", text))
        self.at, self.tokens, self.kind, self.strict = 0, 0, "", False
        self.declared = Declaration()
        self.nodes: dict[str, tuple[int, Attributes]] = {}
        self.edges: dict[tuple[str, str, object], tuple[int, Attributes]] = {}
        self.mentions: list[str] = []
        self.spaced: Counter[tuple[str, str]] = Counter()  # names with only spaces between them
        self.suspects: list[tuple[int, str, str, bool, bool]] = []
        self.line_starts: list[int] = []

    def read(self) -> Declaration:
        parts, root = self._parse().children, _Subgraph()
        header, body = parts[:2] if len(parts) > 1 else (None, parts[0])
        if header:
            words = re.findall(r"\w+", header.lower())
            self.at, self.strict = header.start_pos, words[0] == "strict"
            self.kind = words[1] if self.strict else words[0]
        if self.kind in ("mag", "pag"):
            raise GraphError(
                f"The edges of a {self.kind} are not direct causes. Begin with 'dag', and write "
                "a -> b for a cause or a <-> b for a hidden common cause."
            )
        self._body(body, root, root.defaults, is_bare=not header)
        for name in self.nodes:
            self.at, attributes = self.nodes[name]
            self.declared.add_node(name, attributes, y_up=self.kind == "digraph")
        self.declared.edges_written -= len(self.edges)  # they are about to be counted again
        for a, b, key in self.edges:
            self.at, attributes = self.edges[a, b, key]
            self._draw({a}, {b}, attributes)
        self._check_spaced_names()
        return self.declared

    def place(self, offset: int) -> tuple[int, int]:
        """The line and the column of an offset."""
        if not self.line_starts:
            self.line_starts = [0, *(each.end() for each in re.finditer("\n", self.text))]
        line = bisect_right(self.line_starts, offset)
        return line, offset - self.line_starts[line - 1] + 1

    def _parse(self) -> Any:
        parser, unclosed = _parser().parse_interactive(self.text), list[Token]()
        try:
            for token in parser.iter_parse():
                self._count(token.start_pos or 0)
                if token.type in ("OPEN", "HEADER"):
                    unclosed.append(token)
                    if len(unclosed) > MAX_NESTING:
                        raise GraphError(f"The nesting is past the limit of {MAX_NESTING} braces.")
                elif token.type == "CLOSE" and unclosed:
                    unclosed.pop()
        except UnexpectedInput as error:
            self.at = error.pos_in_stream or 0
            found = self.text[self.at : self.at + 30].partition("\n")[0]
            raise GraphError(
                f"Did not expect {found!r}. Edges are written a -> b or a <-> b, and a name with "
                'spaces or punctuation goes in "straight double quotes".'
            ) from None
        if unclosed:
            self.at = unclosed[-1].start_pos or 0
            raise GraphError(f"{unclosed[-1].value!r} is never closed: add a '}}'.")
        try:
            return parser.feed_eof()  # type: ignore[no-untyped-call]
        except UnexpectedInput:
            raise GraphError(f"The text ends too soon after {token[:40]!r}.") from None

    def _count(self, offset: int) -> None:
        """Count the token or statement that starts here towards the limit."""
        self.at, self.tokens = offset, self.tokens + 1
        check_limit(self.tokens, MAX_TOKENS, "statements, attributes and signs")

    def _statements(self, chain: Any) -> Iterator[_Statement]:
        """The statements of a chain, which has several where a run does."""
        first = chain.children[0]
        start = (first if isinstance(first, Token) else first.children[0]).start_pos
        statement = _Statement(start or 0, ";", [], [])
        for part in chain.children:
            if isinstance(part, Tree) and part.data == "attributes":
                statement.attributes = dict(map(_attribute, part.children))
            elif isinstance(part, Tree):
                statement.operands.append(part)
            elif part.type == "LINK":
                statement.links.append(part.value)
            else:
                for step in _STEP.finditer(self.text, part.start_pos, part.end_pos):
                    word, link, gap = step.groups()
                    statement.operands.append(word)
                    if link:
                        statement.links.append(link)
                    elif gap is not None:
                        yield statement
                        self._count(step.end())
                        statement = _Statement(self.at, gap, [], [])
        yield statement

    def _body(self, body: Any, scope: _Subgraph, outer: _Defaults, is_bare: bool = False) -> None:
        """Read the statements between a pair of braces, or those of a text that `is_bare`."""
        defaults: _Defaults = {kind: {**outer[kind], **scope.defaults[kind]} for kind in outer}
        statements = [each for chain in body.children for each in self._statements(chain)]
        for index, statement in enumerate(statements):
            first, given = statement.operands[0], statement.attributes
            if not statement.links and isinstance(first, Tree):
                self._check_keyword(statements[max(0, index - 3) : index], statement, is_bare)
            elif given is not None and self._sets_defaults(statement):
                for table in (defaults, scope.defaults):
                    table[first.lower()] = {**table[first.lower()], **given}
                continue
            self._statement(statement, scope, defaults)
        self._note_spaced_names(statements, is_bare)

    def _sets_defaults(self, statement: _Statement) -> bool:
        """Whether this is `node [...]` or the like. In dagitty, `edge [latent]` is a node."""
        if (given := statement.attributes) is None or statement.links:
            return False
        is_node = self.kind != "digraph" and ("pos" in given or None in given.values())
        return statement.operands[0].lower() in _KINDS_OF_DEFAULTS and not is_node

    def _statement(self, statement: _Statement, scope: _Subgraph, defaults: _Defaults) -> None:
        """Make a statement's edges; one without any describes its nodes."""
        sides = []
        for operand in statement.operands:
            if isinstance(operand, str):
                self.mentions.append(name := _unquoted(operand))
                if name not in self.nodes:
                    self.at = statement.start
                    self.nodes[name] = self.at, defaults["node"]
                    check_limit(len(self.nodes), MAX_NODES, "nodes")
                sides.append({name})
            else:
                sides.append(self._group(operand, scope, defaults))
        self.at, arrows, given = statement.start, statement.links, statement.attributes or {}
        if "," in arrows:
            sides, arrows = _without_commas(sides, arrows)
        if given and not arrows:
            for name in sides[0]:
                self.nodes[name] = self.at, {**self.nodes[name][1], **given}
        elif given and (misplaced := [k for k in given if given[k] is None or k in _HIDING]):
            raise GraphError(
                f"[{misplaced[0]}] follows an edge. Marks go on a node of its own, as in "
                "'u [latent]'."
            )
        usual = defaults["edge"]
        for index, arrow in enumerate(arrows):
            left, right = sides[index], sides[index + 1]
            if arrow != "->" or not (given or usual or self.strict):
                self.declared.link(left, arrow, right)
            elif self.strict or "key" in given:
                self.declared.count_edges(len(left) * len(right))
                for edge in product(sorted(left), sorted(right), [self.strict or given["key"]]):
                    self.edges[edge] = self.at, {**self.edges.get(edge, (0, usual))[1], **given}
            else:
                self._draw(left, right, {**usual, **given})

    def _group(self, group: Any, scope: _Subgraph, defaults: _Defaults) -> set[str]:
        """Read a group, and give its nodes."""
        opening, body, _ = group.children
        inner, before = _Subgraph(), len(self.mentions)
        if name := opening[len("subgraph") : -1].strip():
            inner = scope.named.setdefault(_unquoted(name), inner)
        self._body(body, inner, defaults)
        inner.nodes.update(self.mentions[before:])
        return inner.nodes

    def _draw(self, left: set[str], right: set[str], attributes: Attributes) -> None:
        if "invis" in str(attributes.get("style")):
            self._warn(self.at, "An edge is invisible, so it is left out.")
        elif left and right:
            self.declared.link(left, drawn_arrow(attributes), right)

    def _check_keyword(self, before: list[_Statement], group: _Statement, is_bare: bool) -> None:
        """Refuse `digrap G { a -> b }`, which would pass for two nodes followed by a group."""
        text, brace, word, end = self.text, group.start, "", group.start
        for each in reversed(before if text[brace] == "{" else []):
            passed = text[each.start : end]
            if not each.is_lone or re.search("[;=]", passed):
                break
            if "\n" in passed and (word or not is_bare):
                break
            word, end = each.operands[0], each.start
        if word and (is_bare or suggestion(word, _KEYWORDS)):
            self.at = end
            raise GraphError(
                f"{word!r} stands before a brace, but the words that open a graph are 'dag', "
                f"'digraph' and 'subgraph'.{suggestion(word, _KEYWORDS)}"
            )

    def _note_spaced_names(self, statements: list[_Statement], is_bare: bool) -> None:
        """Note the unquoted names that end one statement and begin the next on the same line."""
        pairs = [
            (left, right, a, b)
            for left, right in pairwise(statements)
            if "\n" not in right.gap and ";" not in right.gap
            if (a := left.operands[-1])[0] not in '"<' and (b := right.operands[0])[0] not in '"<'
            if right.attributes is None or right.links or b.lower() not in _KINDS_OF_DEFAULTS
        ]
        only_spaces = len(pairs) == len(statements) - 1
        for left, right, a, b in pairs:
            self.spaced[a, b] += 1
            if left.is_lone != right.is_lone or not (left.is_lone or only_spaces):
                self.suspects.append((right.start, a, b, left.is_lone or right.is_lone, is_bare))

    def _check_spaced_names(self) -> None:
        """Catch `age -> blood pressure`, which the grammar takes for `age -> blood` and a node.

        A space may also part two statements. So inside braces, two words are suspect only if one of
        them occurs nowhere else, and refused only if they also stand together twice.
        """
        doubts, mentions = {}, Counter(self.mentions if self.suspects else ())
        for start, a, b, has_lone, is_bare in sorted(self.suspects):
            advice = f'If {a} {b} is one name, write "{a} {b}"; if two, put a ; between them.'
            inseparable = self.spaced[a, b] in (mentions[a], mentions[b])
            if has_lone and (is_bare or (inseparable and self.spaced[a, b] > 1)):
                self.at = start
                raise GraphError(advice)
            if inseparable:
                doubts[advice] = start
        for advice in list(doubts)[:3]:
            self._warn(doubts[advice], advice)

    def _warn(self, offset: int, problem: str) -> None:
        message = f"Line {self.place(offset)[0]} of the graph: {problem}"
        warnings.warn(message, CausalGraphWarning, stacklevel=2)


def _attribute(token: Any) -> tuple[str, str | None]:
    """The key and the value of an attribute. A bare mark has no value."""
    key = next(_STEP.finditer(token))[1]
    value = token[len(key) :].lstrip().removeprefix("=").lstrip()
    return _unquoted(key), _unquoted(value) if value else None


def _without_commas(sides: list[set[str]], links: list[str]) -> tuple[list[set[str]], list[str]]:
    """The sides and arrows of a statement, with each list `a, b` as one side."""
    joined, arrows = [set(sides[0])], list[str]()
    for (previous, link), names in zip(pairwise(["", *links]), sides[1:], strict=True):
        if link == ",":
            joined[-1] |= names
        elif arrows and previous == ",":
            raise GraphError(
                "A comma between two arrows is ambiguous. Write 'a -> b; c -> d' for two edges, "
                "or 'a -> {b c} -> d' for a group."
            )
        else:
            joined.append(set(names))
            arrows.append(link)
    return joined, arrows
