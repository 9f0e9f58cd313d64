"""A first study file, with comments, from a graph and a look at the data."""

import os
import re
import textwrap
from pathlib import Path
from typing import Any

from causalgraph.data.prepare import Reading, open_questions
from causalgraph.data.schema import Tally, survey
from causalgraph.data.source import open_source
from causalgraph.errors import listing
from causalgraph.estimators.methods import DEFAULT_METHODS
from causalgraph.io.spellings import binary_words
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
{events}
# event = {event}

{codes}
# categorical = {categorical}

{questions}
# missing_codes = {missing_codes}
# amounts = {amounts}

{gaps}
# missing = "drop"     # use complete rows; or "impute" covariates; or "weight" for the outcome

# weights = "column"   # sampling weights
# cluster = "column"   # rows that belong together, such as a school's; or a list of two
# by = "column"        # the effect within each level of a column
# labels = {{ column = "Text" }}   # what the report calls a column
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
    "events": "The outcome's level that counts as the event. 0/1 and yes/no need no mention.",
    "questions": "Codes that stand for missing, by column; and columns whose odd values are real.",
    "codes": "Columns of numbers that are codes, not amounts.",
    "gaps": "No value is missing.",
}
_IDENTIFYING = ("latent", "selected", "strategy", "through", "adjust")
_ADJUST = '# adjust = "minimal"   # or "optimal", the default, or a list of names\n'
_CURVE = "# dose_response = true # the mean outcome at every level or dose\n"
_SENSITIVITY = """
# A measured confounder against which to judge a hidden one.
# sensitivity = {{ benchmark = {} }}
"""
_OTHERS = """\
# target = "att"       # "ate" is about everyone, "att" the treated, "atc" the untreated
# scale = "ratio"      # "difference", "ratio" or "odds_ratio"
# duration = "column"  # follow-up time, if the outcome is an event that can be censored
# horizon = 365        # the time by which its risk is taken

# [[estimate]]
# method = "weighting"
# propensity = { model = "logit" }
"""


def write_template(path: Path, settings: Table) -> list[str]:
    """Write a new study file with these settings, and say what its user must still decide."""
    estimand, file = read_estimand(Path(), settings), data_file(Path(), settings["data"])
    treatment, outcome, names = estimand.treatment, estimand.outcome, estimand.columns
    table = open_source(file).table(names)
    tallies = survey(table, names, names, gappy=names)[2]
    others = [name for name in names if name not in (treatment, outcome)]
    questions = open_questions(table, tallies, Reading(), treatment, outcome, others)
    coded: dict[str, list[object]] = {}
    for question in questions:
        if question.codes:
            coded.setdefault(question.column, []).extend(question.codes)
    levels, events = (_levels(tallies[name], coded.get(name, [])) for name in (treatment, outcome))
    labels = table.info[treatment].labels
    codes = [name for name in estimand.adjustment if _may_be_codes(tallies[name])]
    gaps = [f"{name} ({tally.missing:,})" for name, tally in tallies.items() if tally.missing]
    to_decide = {}
    if questions:
        to_decide["questions"] = "\n".join(each.for_study_file() for each in questions)
    if tallies[treatment].word and not binary_words(levels):
        to_decide["levels"] = f"The levels are {listing(levels)}: choose `treated` and `control`."
    if len(events) == 2 and set(events) != {0, 1} and not binary_words(events):
        to_decide["events"] = f"The outcome is {events[0]} or {events[1]}: choose `event`."
    if codes:
        to_decide["codes"] = f"If {listing(codes)} hold codes, not amounts, set `categorical`."
    if gaps or coded:
        where = listing(gaps) if gaps else "the rows with those codes"
        to_decide["gaps"] = f"Values are missing in {where}: choose `missing`."
    comments = {key: _comment(text) for key, text in (_COMMENTS | to_decide).items()}
    levels = [labels.get(level, level) for level in levels]
    graph, data = settings["graph"], settings["data"] | {"path": _relative(file.location, path)}
    given = [f"{key} = {shown(settings[key])}\n" for key in _IDENTIFYING if key in settings]
    is_backdoor = estimand.strategy == "backdoor"
    text = _TEMPLATE.format(
        name=shown(path.name),
        data=_inline(data) if len(data) > 1 else shown(data["path"]),
        graph=shown(graph if is_graph_text(graph) else _relative(locate(Path(), graph), path)),
        treatment=shown(estimand.treatment),
        outcome=shown(estimand.outcome),
        summary=_comment(estimand.summary()),
        identifying="".join(given) + _ADJUST * ("adjust" not in settings),
        treated=shown(levels[-1] if levels else 1),
        control=shown(levels[0] if levels else 0),
        event=shown(events[-1] if len(events) == 2 else 1),
        categorical=shown(codes),
        missing_codes=_inline(coded),
        amounts=shown(list(dict.fromkeys(each.column for each in questions if each.is_of_amounts))),
        curve=_CURVE * (is_backdoor and len(levels) != 2),
        sensitivity=_SENSITIVITY.format(shown(estimand.adjustment[0]))
        if is_backdoor and estimand.adjustment
        else "",
        method=shown(DEFAULT_METHODS[estimand.strategy]),
        others=_OTHERS * is_backdoor,
        **comments,
    )
    save({path: text}, overwrite=False)
    return list(to_decide.values())


def _levels(tally: Tally, missing: list[object]) -> list[Any]:
    """A column's levels, with the one that is plainly on last."""
    levels = [level for level in tally.ordered_levels() if level not in missing]
    levels = [int(each) if isinstance(each, float) and each % 1 == 0 else each for each in levels]
    return sorted(levels, key=words.__getitem__) if (words := binary_words(levels)) else levels


def _may_be_codes(tally: Tally) -> bool:
    is_few = 2 < len(tally.levels or ()) <= _MOST_CODES
    return is_few and not (tally.is_text or tally.has_amounts or tally.kind)


def _inline(table: Table) -> str:
    keys = (key if re.fullmatch(r"[A-Za-z_]+", key) else shown(key) for key in table)
    pairs = (f"{key} = {shown(value)}" for key, value in zip(keys, table.values(), strict=True))
    return f"{{ {', '.join(pairs)} }}" if table else "{}"


def _comment(text: str) -> str:
    lines = text.splitlines()
    return "\n".join(
        textwrap.fill(each, 96, initial_indent="# ", subsequent_indent="# ") for each in lines
    )


def _relative(path: Path, study: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), os.path.realpath(study.parent))).as_posix()
    except ValueError:  # on another Windows drive
        return path.resolve().as_posix()
