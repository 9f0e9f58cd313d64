"""A first study file, with comments, from a graph and a look at the data."""

import os
import textwrap
from pathlib import Path

import pandas as pd

from causalgraph.data.treatment import yes_or_no
from causalgraph.errors import listing
from causalgraph.estimators.methods import DEFAULT_METHODS
from causalgraph.io import read_table
from causalgraph.reporting.saving import save
from causalgraph.study.inputs import data_file
from causalgraph.study.keys import Table, shown
from causalgraph.study.paths import is_graph_text, locate, read_estimand

_MOST_CODES = 12
_TEMPLATE = """\
# Run this study with: causalgraph run {name} --out out
# A line that begins with # is a comment: remove the # to use a setting.
# Paths are relative to this file.

# title = "A question for the report's heading"
data = {data}
graph = {graph}
treatment = {treatment}
outcome = {outcome}

{summary}
{identifying}
{levels}
# treated = {treated}
# control = {control}
{curve}
{codes}
# categorical = {categorical}

{gaps}
# missing = "drop"     # use complete rows; or "weight", if only the outcome has gaps

# weights = "column"   # sampling weights
# cluster = "column"   # rows that belong together, such as a school's
# by = "column"        # the effect within each level of a column
level = 0.95
seed = 0

# The checks that suit the design run by default. Add to them, or turn them off with false.
# checks = ["default", {{ check = "negative_control", column = "an_unaffected_outcome" }}]
{sensitivity}
# Each [[estimate]] is one more estimate. The first gives the report's answer.
[[estimate]]
method = {method}
{others}"""
_COMMENTS = {
    "levels": "The two levels compared. Numbers and yes/no need no mention.",
    "codes": "Columns of numbers that are codes, not amounts.",
    "gaps": "No value is missing.",
}
_IDENTIFYING = ("latent", "strategy", "adjust")
_ADJUST = '# adjust = "minimal"   # or "optimal", the default, or a list of names\n'
_CURVE = "# dose_response = true # the mean outcome at every level or dose\n"
_SENSITIVITY = """
# A measured confounder against which to judge a hidden one.
# sensitivity = {{ benchmark = {} }}
"""
_OTHERS = """\
# target = "att"       # "ate" is about everyone, "att" the treated, "atc" the untreated
# scale = "ratio"      # "difference", "ratio" or "odds_ratio"

# [[estimate]]
# method = "weighting"
# propensity = { model = "logit" }
"""


def write_template(path: Path, settings: Table) -> list[str]:
    """Write a new study file with these settings, and say what its user must still decide."""
    estimand, file = read_estimand(Path(), settings), data_file(Path(), settings["data"])
    frame = read_table(file, estimand.columns)
    gaps = [f"{name} ({count:,})" for name, count in frame.isna().sum().items() if count]
    codes = [name for name in estimand.adjustment if _may_be_codes(frame[name])]
    levels = frame[estimand.treatment].dropna().drop_duplicates().sort_values().tolist()
    to_decide = {}
    if is_on := yes_or_no(levels):
        levels.sort(key=is_on.__getitem__)
    elif any(isinstance(level, str) for level in levels):
        to_decide["levels"] = f"The levels are {listing(levels)}: choose `treated` and `control`."
    if codes:
        to_decide["codes"] = f"If {listing(codes)} hold codes, not amounts, set `categorical`."
    if gaps:
        to_decide["gaps"] = f"Values are missing in {listing(gaps)}: choose `missing`."
    comments = {key: _comment(text) for key, text in (_COMMENTS | to_decide).items()}
    graph, data = settings["graph"], settings["data"] | {"path": _relative(file.location, path)}
    keys = ", ".join(f"{key} = {shown(value)}" for key, value in data.items())
    given = [f"{key} = {shown(settings[key])}\n" for key in _IDENTIFYING if key in settings]
    is_backdoor = estimand.strategy == "backdoor"
    text = _TEMPLATE.format(
        name=shown(path.name),
        data=f"{{ {keys} }}" if len(data) > 1 else shown(data["path"]),
        graph=shown(graph if is_graph_text(graph) else _relative(locate(Path(), graph), path)),
        treatment=shown(estimand.treatment),
        outcome=shown(estimand.outcome),
        summary=_comment(estimand.summary()),
        identifying="".join(given) + _ADJUST * ("adjust" not in settings),
        treated=shown(levels[-1] if levels else 1),
        control=shown(levels[0] if levels else 0),
        categorical=shown(codes),
        curve=_CURVE * (is_backdoor and len(levels) > 2),
        sensitivity=_SENSITIVITY.format(shown(estimand.adjustment[0]))
        if is_backdoor and estimand.adjustment
        else "",
        method=shown(DEFAULT_METHODS[estimand.strategy]),
        others=_OTHERS * is_backdoor,
        **comments,
    )
    save({path: text}, overwrite=False)
    return list(to_decide.values())


def _may_be_codes(column: "pd.Series[float]") -> bool:
    values = pd.Series(column.dropna().unique())
    is_few_numbers = column.dtype.kind in "iuf" and 2 < len(values) <= _MOST_CODES
    return is_few_numbers and bool((values == values.round()).all())


def _comment(text: str) -> str:
    return textwrap.fill(text, 96, initial_indent="# ", subsequent_indent="# ")


def _relative(path: Path, study: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), os.path.realpath(study.parent))).as_posix()
    except ValueError:  # on another Windows drive
        return path.resolve().as_posix()
