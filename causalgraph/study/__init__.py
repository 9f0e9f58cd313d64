"""The values in a study file: tables that are held to a signature, paths and graphs.

`file` turns them into plans, and `running` carries those out. This module loads no slow library.
"""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from causalgraph.errors import CausalGraphError, DataError, listing, suggestion
from causalgraph.graph import Graph
from causalgraph.identification import Estimand, identify
from causalgraph.io import File

T = TypeVar("T")
Table = dict[str, Any]

BACKSLASH_HINT = "In double quotes a backslash starts an escape: write paths with / instead."
# By the first word of pydantic's error types.
_KINDS = {
    "string": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "a boolean",
    "dict": "a table",
    **dict.fromkeys(["list", "tuple", "sequence"], "a [list]"),
}


class StudyError(CausalGraphError):
    """A study file that cannot be read, or asks for something that does not exist."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Begin the message of any error with the place that it concerns, if there is one."""
    try:
        yield
    except CausalGraphError as error:
        raise type(error)(f"{place}: {error}" if place else str(error)) from None


def keys_of(target: Callable[..., Any], *without: str) -> Table:
    """The keywords that a dataclass or function takes, each with its type."""
    hints = get_type_hints(target)
    parameters = inspect.signature(target).parameters.values()
    return {
        each.name: hints.get(each.name, Any)
        for each in parameters
        if each.name not in without and each.kind is not each.VAR_KEYWORD
    }


def among(table: Table, keys: Container[str]) -> Table:
    """The part of a table that has these keys."""
    return {key: value for key, value in table.items() if key in keys}


def require_keys(table: Table, keys: Table, advice: str = "") -> None:
    """Raise unless every key of the table is known, and holds a value of its type."""
    for key, value in table.items():
        if key not in keys:
            raise StudyError(
                f"The key {key!r} is not known.{suggestion(key, keys)} "
                f"The keys here are {listing(keys, 40) or 'none'}.{advice}"
            )
        _require_type(key, value, keys[key])


def built(
    target: Callable[..., T],
    table: Table,
    readers: Mapping[str, Callable[[Any], Any]] = {},
    *first: object,
) -> T:
    """`target(*first, **table)`, once the keys are right. `readers` turn values into objects."""
    keys = dict(list(keys_of(target).items())[len(first) :])
    require_keys(table, keys | dict.fromkeys(keys.keys() & readers, Any))
    parameters = inspect.signature(target).parameters
    absent = [k for k in keys if k not in table and parameters[k].default is parameters[k].empty]
    if absent:
        raise StudyError(f"It lacks {listing(map(repr, absent))}. Add {absent[0]} = ...")
    arguments = dict(table)
    for key in filter(readers.__contains__, table):
        with within(key):
            arguments[key] = readers[key](table[key])
    return target(*first, **arguments)


def named(value: object, key: str) -> tuple[str, Table]:
    """A name and its options, from `"name"` or from `{ key = "name", option = ... }`."""
    options = dict(value) if isinstance(value, dict) else {key: value}
    if not isinstance(name := options.pop(key, None), str):
        raise StudyError(
            f'Give a name in quotes, or a table such as {{ {key} = "name" }} with any options, '
            f"not {shown(value)}."
        )
    return name, options


def shown(value: object) -> str:
    """Text, a number or a list as a study file would spell it.

    >>> shown(["São", 1, True])
    '["São", 1, true]'
    """
    return json.dumps(value, ensure_ascii=False, default=str)


def _require_type(key: str, value: object, hint: Any) -> None:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    if hint is Any or type(value) in options:
        return
    from pydantic import TypeAdapter, ValidationError  # slow to load, and most commands do without

    try:
        # As JSON, a list may stand for a tuple, while strictness still keeps "2" from being 2.
        TypeAdapter(hint).validate_json(shown(value), strict=True)
    except ValidationError as error:
        kinds = (
            each.get("ctx", {}).get("expected") or _KINDS.get(each["type"].partition("_")[0])
            for each in error.errors()
        )
        wanted = " or ".join(dict.fromkeys(filter(None, kinds))) or "another value"
        raise StudyError(
            f"{key} = {shown(value)} has the wrong type, where {wanted} is needed."
        ) from None


def locate(folder: Path, path: str) -> Path:
    """A path from the study file's folder, with either kind of slash."""
    if re.search(r"[\x00-\x1f]", path):
        raise DataError(f"The path {path!r} holds a control character. {BACKSLASH_HINT}")
    return folder / os.path.expanduser(path.replace("\\", "/"))


def is_graph_text(value: str) -> bool:
    """Whether this is a graph itself, rather than the path of one."""
    return bool(re.search(r"->|<-|\{|\bgraph\s*\[\s*\w+[\s\[]|<graphml", value))


def read_graph(folder: Path, settings: Table) -> Graph:
    """The settings' graph, which is in a file or in the text itself."""
    source, marks = settings["graph"], among(settings, ["latent", "selected"])
    if is_graph_text(source):
        return Graph(source, **marks)
    return Graph.read(locate(folder, source), **marks)


def read_estimand(folder: Path, settings: Table) -> Estimand:
    """What the settings ask of their graph."""
    asked = among(settings, ["treatment", "outcome", "adjust", "strategy", "through"])
    return identify(read_graph(folder, settings), **asked)


def data_file(folder: Path, value: object) -> File:
    """The file of `"data.csv"`, or of `{ path = "data.csv", decimal = "," }`."""
    path, options = named(value, "path")
    return built(File, {"path": locate(folder, path), **options}, {"path": Path})
