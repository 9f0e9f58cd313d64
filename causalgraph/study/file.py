"""Study files: reading one into plans, and writing a first one.

Every key is checked here, before any estimate begins. Nothing that a user writes is imported or
evaluated.
"""

from __future__ import annotations

import os
import re
import textwrap
import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import causalgraph as cg
from causalgraph import models
from causalgraph.data.prepare import Reading, open_questions
from causalgraph.data.schema import Tally, survey
from causalgraph.data.source import open_source
from causalgraph.errors import listing, require_choice, suggestion
from causalgraph.estimators.method import Method, Options
from causalgraph.estimators.methods import DEFAULT_METHODS, METHOD_NAMES, method_class, method_for
from causalgraph.identification import Discontinuity, Panel, Question
from causalgraph.identification.plans import Longitudinal
from causalgraph.io import decode
from causalgraph.io.spellings import binary_words
from causalgraph.refutation.refute import check_class
from causalgraph.reporting.saving import save
from causalgraph.study import (
    BACKSLASH_HINT,
    StudyError,
    Table,
    among,
    built,
    data_file,
    is_graph_text,
    keys_of,
    locate,
    named,
    read_estimand,
    read_graph,
    require_keys,
    shown,
    within,
)
from causalgraph.values import snake_case

MOST_BYTES = 10_000_000
DEFAULT_CHECKS = "default"

_DESIGNS: dict[str, Callable[..., Question]] = {
    "discontinuity": Discontinuity,
    "panel": Panel,
    "longitudinal": Longitudinal,
}
# A backslash in double quotes, or a word processor's quote or space outside any text or comment.
_SLIP = re.compile(r"""[^#"']*("[^"\\]*\\|[\u00a0\u200b\u2018-\u201e])""")
_NAMES = str | list[str]
_LEVEL = str | float | bool
_LEVELS = _LEVEL | dict[str, _LEVEL] | list[_LEVEL | dict[str, _LEVEL]]  # of a treatment plan
_KEYWORDS = keys_of(Options, "second_cluster") | {
    **dict.fromkeys(["treated", "control"], _LEVELS),
    **dict.fromkeys(["event", "censored"], _LEVEL),
    **dict.fromkeys(["cluster", "by"], _NAMES),
    "horizon": float,
    "missing_codes": dict[str, list[_LEVEL] | _LEVEL],
    "fill": dict[str, _LEVEL],
    "where": dict[str, list[_LEVEL] | dict[str, _LEVEL] | _LEVEL],
}
_IDENTIFYING = {"adjust": _NAMES, "strategy": str, "through": _NAMES}
_GRAPH = {"graph": str, "latent": list[str], "selected": list[str]}
_OF_GRAPH = {**_GRAPH, "treatment": _NAMES, "outcome": _NAMES, **_IDENTIFYING}
# At the top of a file, these are the defaults of every estimate.
_INHERITED = {"method": str, **_KEYWORDS, "checks": bool | list[Any], "sensitivity": bool | Table}
_INHERITED |= {"heterogeneity": bool | Table}
POLICY_KEYS = {"cost": float | dict[str, float], "depth": int}
_TOP = {
    "title": str,
    "data": str | dict,
    **_OF_GRAPH,
    "design": Table,
    "network": Table,
    **_INHERITED,
    "estimate": list[Table] | Table,
    "dose_response": bool | Table,
}

MODELS = {name.lower(): getattr(models, name) for name in models.__all__}
_TREES = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")
_STEMS = dict.fromkeys(_TREES, "ensemble")
_STEMS |= {"DecisionTree": "tree", "KNeighbors": "neighbors", "MLP": "neural_network"}
_PENALISED = ("LogisticRegression", "Ridge", "Lasso", "ElasticNet")
# Each scikit-learn class that is allowed, with its module.
LEARNERS = {
    **{stem + kind: _STEMS[stem] for stem in _STEMS for kind in ("Classifier", "Regressor")},
    **{stem + tuned: "linear_model" for stem in _PENALISED for tuned in ("", "CV")},
    "LinearRegression": "linear_model",
}


@dataclass(frozen=True)
class Plan:
    """One estimate, and what is to be done with it."""

    name: str | None
    estimand: Question
    method: Method
    keywords: Table
    checks: tuple[cg.Check | str, ...]  # the only text is DEFAULT_CHECKS
    sensitivity: Table | None  # its keywords; None if it is turned off
    needs_sensitivity: bool  # asked for, rather than given where it applies
    heterogeneity: Table | None  # its keywords and its policy's, if it is asked for
    number: int  # of its [[estimate]] table, which it shares with the other outcomes


@dataclass(frozen=True)
class Study:
    """All that a study file asks for."""

    title: str | None
    estimand: Question
    plans: list[Plan]
    files: dict[str, cg.File]  # the "data", and any ties
    seed: int
    dose_response: Table | None  # its keywords
    name: str
    text: str = field(repr=False)


def read_study(path: Path) -> Study:
    """The study in a TOML file."""
    with within(path):
        try:
            with path.open("rb") as file:
                raw = file.read(MOST_BYTES + 1)
            if len(raw) > MOST_BYTES:
                raise StudyError(f"A study file may hold {MOST_BYTES:,} bytes. Is this the data?")
            text = re.sub(r"\r\n?", "\n", decode(raw))
            settings = tomllib.loads(text)
        except (OSError, UnicodeError) as error:
            raise StudyError(
                f"Cannot read the file: {getattr(error, 'strerror', error)}. "
                "`causalgraph init` writes a study file."
            ) from None
        except (ValueError, RecursionError) as error:
            raise StudyError(f"This is not valid TOML: {error}.{_advice(text)}") from None
        return plan_study(settings, path.parent, path.name, text)


def plan_study(settings: Table, folder: Path, name: str = "", text: str = "") -> Study:
    """The study that these keys describe, with its paths taken from `folder`."""
    require_keys(settings, _TOP, " A method's own options belong in an [[estimate]] table.")
    _require_in_place(settings)
    if "data" not in settings:
        raise StudyError('It names no data. Add data = "file.csv" at the top.')
    with within("data"):
        files = {"data": data_file(folder, settings["data"])}
    plans, estimands = list[Plan](), list[Question]()
    for outcome, own in _by_outcome(settings).items():
        planner = _Planner(own, folder, files)
        with within(outcome and f"outcome {outcome}"):
            estimands.append(planner.estimand())
        for number, table in enumerate(_estimate_tables(settings), 1):
            with within(f"estimate {number}" if "estimate" in settings else None):
                plans.append(planner.plan(estimands[-1], table, number))
    names = Counter(table["name"] for table in _estimate_tables(settings) if table.get("name"))
    if twice := [each for each, count in names.items() if count > 1]:
        raise StudyError(f"Two estimates are named {twice[0]!r}. Rename one.")
    title, seed = settings.get("title"), settings.get("seed", Options.seed)
    curve = _curve(estimands[0], settings)
    return Study(title, estimands[0], plans, files, seed, curve, name, text)


@dataclass
class _Planner:
    """Makes the plans for one outcome, and lists the `files` that they name."""

    settings: Table
    folder: Path
    files: dict[str, cg.File]

    def estimand(self, **changes: Any) -> Question:
        settings = self.settings | changes
        if "design" in settings:
            estimand = _design(settings, self.folder)
        elif "graph" in settings:
            estimand = read_estimand(self.folder, settings)
        else:
            raise StudyError('It has no graph. Add graph = "graph.dot", or a [design] table.')
        if "network" not in settings:
            return estimand
        with within("[network]"):
            return built(cg.Network, settings["network"], {"ties": self.ties}, estimand)

    def plan(self, estimand: Question, table: Table, number: int) -> Plan:
        # Stratification has an option called `adjust` too, which is true or false.
        changes = {k: v for k, v in among(table, _IDENTIFYING).items() if not isinstance(v, bool)}
        require_keys(changes, _IDENTIFYING)
        estimand = self.estimand(**changes) if changes else estimand
        own = {key: value for key, value in table.items() if key not in changes}
        asked = among(self.settings, _INHERITED) | own
        keys = {"name": str} | _IDENTIFYING | _INHERITED
        method = _method(estimand, asked.get("method"), own, keys)
        keywords = among(asked, _KEYWORDS)
        Options(**keywords)
        if estimand.strategy not in ("sequential", "longitudinal", "general"):
            levels = dict.fromkeys(["treated", "control"], _LEVEL)
            require_keys(among(keywords, levels), levels)
        if "target" in keywords:
            require_choice(f"{method.name}'s target", keywords["target"], method.targets)
        checks = asked.get("checks", True)
        with within("checks"):
            checks = (DEFAULT_CHECKS,) if checks is True else tuple(map(self.check, checks or ()))
        sensitivity = _switch(asked.get("sensitivity", True))
        with within("sensitivity"):
            require_keys(sensitivity or {}, {"benchmark": _NAMES})
        if varying := _switch(asked.get("heterogeneity", False)):
            with within("heterogeneity"):
                require_keys(varying, keys_of(cg.heterogeneity, "effect") | POLICY_KEYS)
        name, needed = own.get("name"), "sensitivity" in asked
        return Plan(name, estimand, method, keywords, checks, sensitivity, needed, varying, number)

    def check(self, value: object) -> cg.Check | str:
        if value == DEFAULT_CHECKS:
            return DEFAULT_CHECKS
        name, options = named(value, "check")
        kind = check_class(name)
        with within(name):
            return built(kind, options, {"ties": self.ties})

    def ties(self, value: object) -> cg.File:
        file = data_file(self.folder, value)
        if file not in self.files.values():
            self.files["ties" if len(self.files) == 1 else f"ties_{len(self.files)}"] = file
        return file


def _advice(text: str) -> str:
    """The first line that looks like a usual slip, with its invisible characters shown."""
    usual = 'A setting is key = "text", with straight quotes and plain spaces, once in a table.'
    for line in text.split("\n"):
        if _SLIP.match(line):
            return f" Look at {line[:100]!r}. " + (BACKSLASH_HINT if "\\" in line else usual)
    return f" {usual}"


def _require_in_place(settings: Table) -> None:
    """In TOML a key belongs to the table above it, which catches many a newcomer."""
    design = settings.get("design", {}).keys() - {"treatment"}
    below = design.union(settings.get("network", {}))
    for table in _estimate_tables(settings):
        has_model = table.get("method", settings.get("method")) == "partially_linear"
        below |= table.keys() - ({"treatment"} if has_model else set())
    for key in ("title", "data", "graph", "treatment", "latent", "selected", "dose_response"):
        if key in below:
            raise StudyError(f"{key} is below a [table], and so part of it. Move it to the top.")


def _by_outcome(settings: Table) -> dict[str, Table]:
    """The settings for each of several outcomes; for a single one, under an empty name."""
    design = settings.get("design")
    names = (settings if design is None else design).get("outcome")
    if not isinstance(names, list):
        return {"": settings}
    if not names or not all(isinstance(name, str) and names.count(name) == 1 for name in names):
        raise StudyError('outcome must list each column once, as in outcome = ["death", "stay"].')
    if names[1:] and settings.get("dose_response", False) is not False:
        raise StudyError("dose_response gives one curve. Name one outcome, or leave it out.")
    if design is None:
        return {name: settings | {"outcome": name} for name in names}
    return {name: settings | {"design": design | {"outcome": name}} for name in names}


def _estimate_tables(settings: Table) -> list[Table]:
    tables = settings.get("estimate") or {}
    return tables if isinstance(tables, list) else [tables]


def _design(settings: Table, folder: Path) -> Question:
    """The design of the [design] table. Only a longitudinal one has a graph, at the top."""
    options = dict(settings["design"])
    has_graph = "period" in options or options.get("type") == "longitudinal"
    if extra := [key for key in _OF_GRAPH if key in settings and not (has_graph and key in _GRAPH)]:
        raise StudyError(
            f"[design] takes the place of the graph, and names its own columns. Remove "
            f"{listing(extra)}, or move {'it' if len(extra) == 1 else 'them'} there."
        )
    if has_graph:
        if "graph" not in settings:
            raise StudyError('It has no graph. Add graph = "graph.dot" at the top.')
        options["graph"] = read_graph(folder, settings)
    with within("[design]"):
        likeliest = max(_DESIGNS, key=lambda name: len(keys_of(_DESIGNS[name]).keys() & options))
        require_choice("type", name := options.pop("type", likeliest), tuple(_DESIGNS))
        # The design judges its own cutoff, which may be a date in several spellings.
        return built(_DESIGNS[name], options, dict.fromkeys(["cutoff", "graph"], lambda v: v))


def _method(estimand: Question, name: str | None, table: Table, keys: Table) -> Method:
    """The method whose options are in the table, among these other keys."""
    kind = method_class(DEFAULT_METHODS[estimand.strategy] if name is None else name)
    options = keys_of(kind)
    for key in sorted(table.keys() - keys - options.keys()):
        if owners := [each for each in METHOD_NAMES if key in keys_of(method_class(each))]:
            raise StudyError(
                f"The key {key!r} is not known to {snake_case(kind.__name__)}, but only to "
                f'{listing(owners)}. Remove it, or set method = "{owners[0]}".'
            )
    require_keys(table, keys | dict.fromkeys(options, Any))
    return method_for(estimand.strategy, built(kind, among(table, options), MODEL_READERS))


def _curve(estimand: Question, settings: Table) -> Table | None:
    if (own := _switch(settings.get("dose_response", False))) is None:
        return None
    keys = keys_of(cg.dose_response, "estimand", "data") | {"method": str, "at": list[_LEVEL]}
    with within("dose_response"):
        if "duration" in settings:
            raise StudyError("It takes no duration. Give an [[estimate]] for each pair of levels.")
        method = _method(estimand, own.get("method"), own, keys)
    return among(settings | own, keys) | {"method": method}


def _switch(value: bool | Table) -> Table | None:
    """The options of something that is `true`, `false` or a table; None if it is off."""
    return value if isinstance(value, dict) else {} if value else None


def read_model(value: object) -> Any:
    """The model of `"logit"`, or of `{ model = "logit", terms = [...] }`.

    >>> read_model({"model": "stepwise", "basic": ["age"]})
    Stepwise(basic=('age',), linear=1.0, quadratic=2.71)
    """
    name, options = named(value, "model")
    if name.lower() in MODELS:
        return built(MODELS[name.lower()], options)
    if name not in LEARNERS:
        raise StudyError(
            f"The model {name!r} is not known.{suggestion(name, [*MODELS, *LEARNERS])} The "
            f"models are {', '.join(MODELS)}, and scikit-learn's {listing(LEARNERS, 40)}."
        )
    try:
        module = import_module(f"sklearn.{LEARNERS[name]}")
    except ImportError:
        raise StudyError(f"{name} needs scikit-learn: pip install scikit-learn") from None
    return built(getattr(module, name), options)


def read_propensity(value: object) -> Any:
    """A model; or, if the text names none, the name of a column of known scores."""
    is_column = isinstance(value, str) and value.lower() not in MODELS and value not in LEARNERS
    return value if is_column else read_model(value)


MODEL_READERS = {"propensity": read_propensity, "outcome": read_model}
MODEL_READERS |= {"treatment": read_model, "covariates": read_model}

# The first study file, which `causalgraph init` writes.

_MOST_CODES = 12  # a column of whole numbers with more values than this is not suspected of codes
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
{identifying}{adjust}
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
    levels = _levels_of(tallies[treatment], coded.get(treatment, []))
    events = _levels_of(tallies[outcome], coded.get(outcome, []))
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
    levels = [table.info[treatment].labels.get(level, level) for level in levels]
    graph, data = settings["graph"], settings["data"] | {"path": _relative(file.location, path)}
    values = {
        "name": path.name,
        "data": data if len(data) > 1 else data["path"],
        "graph": graph if is_graph_text(graph) else _relative(locate(Path(), graph), path),
        "treatment": treatment,
        "outcome": outcome,
        "treated": levels[-1] if levels else 1,
        "control": levels[0] if levels else 0,
        "event": events[-1] if len(events) == 2 else 1,
        "categorical": codes,
        "missing_codes": coded,
        "amounts": list(dict.fromkeys(each.column for each in questions if each.is_of_amounts)),
        "method": DEFAULT_METHODS[estimand.strategy],
    }
    given = among(settings, ["latent", "selected", *_IDENTIFYING])
    is_backdoor = estimand.strategy == "backdoor"
    benchmarks = estimand.adjustment[:1] if is_backdoor else ()
    text = _TEMPLATE.format(
        summary=_comment(estimand.summary()),
        identifying="".join(f"{key} = {shown(value)}\n" for key, value in given.items()),
        adjust="" if "adjust" in given else _ADJUST,
        curve=_CURVE if is_backdoor and len(levels) != 2 else "",
        sensitivity="".join(_SENSITIVITY.format(shown(name)) for name in benchmarks),
        others=_OTHERS if is_backdoor else "",
        **{key: _as_toml(value) for key, value in values.items()},
        **{key: _comment(text) for key, text in (_COMMENTS | to_decide).items()},
    )
    save({path: text}, overwrite=False)
    return list(to_decide.values())


def _levels_of(tally: Tally, missing: list[object]) -> list[Any]:
    """A column's levels, with the one that is plainly on last."""
    levels = [level for level in tally.ordered_levels() if level not in missing]
    levels = [int(each) if isinstance(each, float) and each % 1 == 0 else each for each in levels]
    return sorted(levels, key=words.__getitem__) if (words := binary_words(levels)) else levels


def _may_be_codes(tally: Tally) -> bool:
    is_few = 2 < len(tally.levels or ()) <= _MOST_CODES
    return is_few and not (tally.is_text or tally.has_amounts or tally.kind)


def _as_toml(value: Any) -> str:
    if not (value and isinstance(value, dict)):
        return shown(value)
    keys = {key: key if re.fullmatch(r"[A-Za-z_]+", key) else shown(key) for key in value}
    return "{ " + ", ".join(f"{keys[key]} = {shown(value[key])}" for key in value) + " }"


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
