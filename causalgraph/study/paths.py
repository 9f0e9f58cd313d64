"""Paths as people write them, and graphs given by their path or their text."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from causalgraph.errors import DataError
from causalgraph.graph import Graph
from causalgraph.identification import Estimand, identify

BACKSLASH_HINT = "In double quotes a backslash starts an escape: write paths with / instead."


def locate(folder: Path, path: str) -> Path:
    """A path from the study file's folder, with either kind of slash."""
    if re.search(r"[\x00-\x1f]", path):
        raise DataError(f"The path {path!r} holds a control character. {BACKSLASH_HINT}")
    return folder / os.path.expanduser(path.replace("\\", "/"))


def is_graph_text(value: str) -> bool:
    """Whether this is a graph itself, rather than the path of one."""
    return bool(re.search(r"->|<-|\{|\bgraph\s*\[\s*\w+[\s\[]|<graphml", value))


def read_graph(folder: Path, settings: Mapping[str, Any]) -> Graph:
    """The settings' graph, which is in a file or in the text itself."""
    source, marks = (
        settings["graph"],
        {key: settings.get(key, ()) for key in ("latent", "selected")},
    )
    return (
        Graph(source, **marks)
        if is_graph_text(source)
        else Graph.read(locate(folder, source), **marks)
    )


def read_estimand(folder: Path, settings: Mapping[str, Any]) -> Estimand:
    """What the settings ask of their graph."""
    asked = settings.keys() & {"treatment", "outcome", "adjust", "strategy", "through"}
    return identify(read_graph(folder, settings), **{key: settings[key] for key in asked})
