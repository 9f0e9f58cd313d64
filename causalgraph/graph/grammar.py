"""One grammar for DOT, dagitty text and bare edges.

It is the union of DOT (https://graphviz.org/doc/info/lang.html) and of dagitty's dialect of it
(Textor and others 2016), which adds `<-`, `<->` and marks without a value.
"""

from __future__ import annotations

import re
from functools import cache, reduce
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput

from causalgraph.errors import GraphError
from causalgraph.graph.declaration import MAX_NESTING, MAX_TOKENS, check_limit

_INSIDE_QUOTES = r'(?:[^"\\]|\\[\s\S])*+'
_QUOTED = rf'"{_INSIDE_QUOTES}"'
_HTML = reduce(lambda inner, _: rf"<(?:[^<>]|{inner})*+>", range(6), r"<[^<>]*+>")
# Beyond \w: signs such as the degree and the euro, and the marks and joiners of many scripts.
_WORD = r"[\w.\xa2-\xa9\xae-\xb7\u0300-\u1dff\u200c\u200d\u2030\u20a0-\u20cf\u2100-\u214f]++"
_NEGATIVE = r"(?<![\w.])-(?=\.?\d)"
_NAME = rf"(?:(?:{_NEGATIVE})?{_WORD}|{_QUOTED}(?:\s*+\+\s*+{_QUOTED})*+|(?!<-){_HTML})"
_VALUE = rf"(?:[-+]?{_NAME}|{_HTML})"
_PORT = rf"(?:\s*+:\s*+{_NAME}){{0,2}}"
_LINK = r"<->|<-@|->|<-|--@|--|@->|@-@|@--|,"
_SUBGRAPH = rf"(?i:subgraph)\b\s*+(?:{_NAME}\s*+)?\{{"
_HEADER = rf"(?i:(strict\s+)?(digraph|dag|graph|pdag|mag|pag))\b\s*+(?:{_NAME}\s*+)?\{{"

# A RUN is a whole `a -> b -> c`. As one token, it spares the parser most of its steps.
_GRAMMAR = rf"""
start: HEADER body CLOSE ";"? | body
body: (chain | SETTING | SEMICOLON)*
chain: (RUN | group) (LINK (RUN | group))* attributes?
group: OPEN body CLOSE
attributes: ("[" (ATTRIBUTE | "," | ";")* "]")+

HEADER.3: /{_HEADER}/
SETTING.2: /{_NAME}\s*+=\s*+{_VALUE}/
OPEN.2: /\{{|{_SUBGRAPH}/
CLOSE: "}}"
SEMICOLON: ";"
RUN: /{_NAME}{_PORT}(?:\s*+(?:{_LINK})\s*+(?!{_SUBGRAPH}){_NAME}{_PORT})*+/
LINK: /{_LINK}/
ATTRIBUTE: /{_NAME}(?:\s*+=\s*+{_VALUE})?/
%ignore /\s++/
"""
# Strings are matched so that no comment is found inside one, and so is a comment left open.
_STRING_OR_COMMENT = re.compile(
    rf'"{_INSIDE_QUOTES}"?|(?:=\s*+|(?=<[^-])){_HTML}'
    r"|(?P<comment>\ufeff|//.*|#.*|/\*[\s\S]*?\*/)|/\*[\s\S]*"
)
_STEP = re.compile(rf"\s*+({_LINK})?\s*+({_NAME}){_PORT}")
_ATTRIBUTE = re.compile(rf"({_NAME})(?:\s*=\s*(.*))?", re.DOTALL)
_ESCAPE = re.compile(r'\\(?:(["\\])|\n)')
_KEYWORD = "(?i:node|edge|graph|digraph|subgraph|strict|dag)"
_PLAIN = re.compile(rf"(?!{_KEYWORD}\Z)[A-Za-z_][A-Za-z0-9_]*")


class Group(NamedTuple):
    """Statements in braces, or the whole text."""

    opening: Token | None
    statements: list[Chain | Token]

    def header(self) -> tuple[bool, str]:
        """Whether the whole text is `strict`, and its kind, such as "digraph"; "" if it is bare."""
        found = re.match(_HEADER, self.opening or "")
        return (bool(found[1]), found[2].lower()) if found else (False, "")

    def name(self) -> str | None:
        """The name of a subgraph, if it has one."""
        word = (self.opening or "")[len("subgraph") : -1].strip()
        return _unquoted(word) if word else None


class Chain(NamedTuple):
    """Runs and groups with links between them, and the attributes that follow, if any."""

    parts: list[Token | Group]
    attributes: dict[str, object] | None = None

    def first_token(self) -> Token:
        first = self.parts[0]
        token = first.opening if isinstance(first, Group) else first
        assert token is not None
        return token


def parse(text: str) -> Group:
    """The statements of a text, or a `GraphError` with a line and a column."""
    text = _STRING_OR_COMMENT.sub(_blank_comment, re.sub(r"\r\n?", "\n", text))
    parser = _parser().parse_interactive(text)
    unclosed: list[Token] = []
    try:
        for count, token in enumerate(parser.iter_parse(), 1):
            check_limit(count, MAX_TOKENS, "statements, attributes and signs")
            if token.type in ("OPEN", "HEADER"):
                unclosed.append(token)
                if len(unclosed) > MAX_NESTING:
                    raise located(token, f"The nesting is past the limit of {MAX_NESTING} braces.")
            elif token.type == "CLOSE" and unclosed:
                unclosed.pop()
        if unclosed:
            raise located(unclosed[-1], f"{unclosed[-1].value!r} is never closed: add a '}}'.")
        try:
            whole: Group = parser.feed_eof()  # type: ignore[no-untyped-call]
        except UnexpectedInput:
            raise located(token, f"The text ends too soon after {token[:40]!r}.") from None
    except UnexpectedInput as error:
        found = text.split("\n")[error.line - 1]
        raise located(
            error,
            f"Did not expect {found[error.column - 1 :][:30]!r}. Edges are written a -> b or "
            'a <-> b, and a name with spaces or punctuation goes in "straight double quotes".',
        ) from None
    return whole


def located(place: Token | UnexpectedInput, problem: object) -> GraphError:
    """An error that says where in the text it arose."""
    return GraphError(
        f"Cannot read the graph at line {place.line}, column {place.column}. {problem}"
    )


def steps(run: Token) -> list[tuple[str, str]]:
    """Each name of a run, after the link that leads to it; ports are dropped."""
    return [(link, _unquoted(name)) for link, name in _STEP.findall(run)]


def written(name: str) -> str:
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


class _Statements(Transformer[Token, Group]):
    def start(self, parts: list[Any]) -> Group:
        return Group(None, parts[0]) if len(parts) == 1 else self.group(parts)

    def body(self, parts: list[Any]) -> list[Any]:
        return parts

    def group(self, parts: list[Any]) -> Group:
        return Group(parts[0], parts[1])

    def chain(self, parts: list[Any]) -> Chain:
        return Chain(parts[:-1], parts[-1]) if isinstance(parts[-1], dict) else Chain(parts)

    def attributes(self, parts: list[Token]) -> dict[str, object]:
        pairs = (_ATTRIBUTE.findall(part)[0] for part in parts)
        return {_unquoted(key): _unquoted(value) if value else None for key, value in pairs}


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_Statements())
