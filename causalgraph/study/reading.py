"""From a study file to a plan. Every key is checked here, before any estimate begins."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import causalgraph as cg
from causalgraph.errors import listing, require_choice
from causalgraph.estimators.method import Method, Options
from causalgraph.estimators.methods import DEFAULT_METHODS, METHOD_NAMES, method_class, method_for
from causalgraph.identification import Discontinuity, Panel, Question
from causalgraph.identification.plans import Longitudinal
from causalgraph.io import decode
from causalgraph.refutation.refute import check_class
from causalgraph.study.inputs import data_file
from causalgraph.study.keys import StudyError, Table, built, keys_of, named, require_keys, within
from causalgraph.study.models import MODEL_READERS
from causalgraph.study.paths import BACKSLASH_HINT, read_estimand, read_graph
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
_LEVEL = str | float | bool
_KEYWORDS = keys_of(Options, "second_cluster") | {"cluster": str | list[str]}
_PLAN = _LEVEL | dict[str, _LEVEL] | list[_LEVEL | dict[str, _LEVEL]]
_KEYWORDS |= {"treated": _PLAN, "control": _PLAN, "event": _LEVEL}
_KEYWORDS |= {"censored": _LEVEL, "horizon": float}
_KEYWORDS |= {"missing_codes": dict[str, list[_LEVEL] | _LEVEL]}
_KEYWORDS |= {"by": str | list[str], "fill": dict[str, _LEVEL]}
_KEYWORDS |= {"where": dict[str, list[_LEVEL] | dict[str, _LEVEL] | _LEVEL]}
_IDENTIFYING = {"adjust": str | list[str], "strategy": str, "through": str | list[str]}
_GRAPH = {"graph": str, "latent": list[str], "selected": list[str]}
_OF_GRAPH = {**_GRAPH, "treatment": str | list[str], "outcome": str | list[str], **_IDENTIFYING}
# At the top of a file, these are the defaults of every estimate.
_INHERITED = {"method": str, **_KEYWORDS, "checks": bool | list[Any], "sensitivity": bool | Table}
_INHERITED |= {"heterogeneity": bool | Table}
POLICY_KEYS = {"cost": float | dict[str, float], "depth": int}
_TOP = {
    "title": str,
    "data": str | Table,
    **_OF_GRAPH,
    "design": Table,
    "network": Table,
    **_INHERITED,
    "estimate": list[Table] | Table,
    "dose_response": bool | Table,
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
    heterogeneity: Table | None = None  # its keywords and its policy's, if it is asked for
    number: int = 1  # of its [[estimate]] table, which it shares with the other outcomes


@dataclass(frozen=True)
class Study:
    """All that a study file asks for."""

    title: str | None
    estimand: Question
    plans: list[Plan]
    files: dict[str, cg.File]  # the "data", and any ties
    seed: int
    dose_response: Table | None  # its keywords
    name: str = ""
    text: str = field(default="", repr=False)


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
        planner = _Planner(settings, folder, {"data": data_file(folder, settings["data"])})
    plans: list[Plan] = []
    estimands, outcomes = [], _by_outcome(settings)
    for outcome, own in outcomes.items():
        each = replace(planner, settings=own)
        with within(outcome and f"outcome {outcome}"):
            estimands.append(each.estimand())
        for number, table in enumerate(_estimate_tables(settings), 1):
            with within(f"estimate {number}" if "estimate" in settings else None):
                plans.append(replace(each.plan(estimands[-1], table), number=number))
    estimand = estimands[0]
    names = Counter(plan.name for plan in plans[: len(plans) // len(outcomes)] if plan.name)
    if twice := [name for name, count in names.items() if count > 1]:
        raise StudyError(f"Two estimates are named {twice[0]!r}. Rename one.")
    title, seed = settings.get("title"), settings.get("seed", Options.seed)
    curve = _curve(estimand, settings)
    return Study(title, estimand, plans, planner.files, seed, curve, name, text)


@dataclass
class _Planner:
    settings: Table
    folder: Path
    files: dict[str, cg.File]

    def estimand(self, **changes: Any) -> Question:
        settings = self.settings | changes
        if "design" in settings:
            design = settings["design"]
            has_graph = "period" in design or design.get("type") == "longitudinal"
            if extra := [k for k in _OF_GRAPH if k in settings and not (has_graph and k in _GRAPH)]:
                raise StudyError(
                    f"[design] takes the place of the graph, and names its own columns. Remove "
                    f"{listing(extra)}, or move {'it' if len(extra) == 1 else 'them'} there."
                )
            if has_graph and "graph" in settings:
                design = design | {"graph": read_graph(self.folder, settings)}
            elif has_graph:
                raise StudyError('It has no graph. Add graph = "graph.dot" at the top.')
            with within("[design]"):
                estimand = _design(design)
        elif "graph" in settings:
            estimand = read_estimand(self.folder, settings)
        else:
            raise StudyError('It has no graph. Add graph = "graph.dot", or a [design] table.')
        if "network" not in settings:
            return estimand
        with within("[network]"):
            return built(cg.Network, settings["network"], {"ties": self.ties}, estimand)

    def plan(self, estimand: Question, table: Table) -> Plan:
        # Stratification has an option called `adjust` too, which is true or false.
        changes = {k: v for k, v in _among(table, _IDENTIFYING).items() if not isinstance(v, bool)}
        require_keys(changes, _IDENTIFYING)
        estimand = self.estimand(**changes) if changes else estimand
        own = {key: value for key, value in table.items() if key not in changes}
        asked = _among(self.settings, _INHERITED) | own
        keys = {"name": str} | _IDENTIFYING | _INHERITED
        method = _method(estimand, asked.get("method"), own, keys)
        keywords = _among(asked, _KEYWORDS)
        Options(**keywords)
        if estimand.strategy not in ("sequential", "longitudinal", "general"):
            levels = dict.fromkeys(["treated", "control"], _LEVEL)
            require_keys(_among(keywords, levels), levels)
        if "target" in keywords:
            require_choice(f"{method.name}'s target", keywords["target"], method.targets)
        checks = asked.get("checks", True)
        with within("checks"):
            checks = (DEFAULT_CHECKS,) if checks is True else tuple(map(self.check, checks or ()))
        sensitivity = _switch(asked.get("sensitivity", True))
        with within("sensitivity"):
            require_keys(sensitivity or {}, {"benchmark": str | list[str]})
        varying = _switch(asked.get("heterogeneity", False))
        with within("heterogeneity"):
            require_keys(varying or {}, keys_of(cg.heterogeneity, "effect") | POLICY_KEYS)
        name, needed = own.get("name"), "sensitivity" in asked
        return Plan(name, estimand, method, keywords, checks, sensitivity, needed, varying)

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
    return {
        name: settings | (own if design is None else {"design": design | own})
        for name in names
        for own in [{"outcome": name}]
    }


def _estimate_tables(settings: Table) -> list[Table]:
    tables = settings.get("estimate") or {}
    return tables if isinstance(tables, list) else [tables]


def _design(table: Table) -> Question:
    options = dict(table)
    likeliest = max(_DESIGNS, key=lambda name: len(keys_of(_DESIGNS[name]).keys() & options))
    require_choice("type", name := options.pop("type", likeliest), tuple(_DESIGNS))
    # The design judges its own cutoff, which may be a date in several spellings.
    return built(_DESIGNS[name], options, dict.fromkeys(["cutoff", "graph"], lambda value: value))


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
    return method_for(estimand.strategy, built(kind, _among(table, options), MODEL_READERS))


def _curve(estimand: Question, settings: Table) -> Table | None:
    if (own := _switch(settings.get("dose_response", False))) is None:
        return None
    keys = keys_of(cg.dose_response, "estimand", "data") | {"method": str, "at": list[_LEVEL]}
    with within("dose_response"):
        if "duration" in settings:
            raise StudyError("It takes no duration. Give an [[estimate]] for each pair of levels.")
        method = _method(estimand, own.get("method"), own, keys)
    return _among(settings | own, keys) | {"method": method}


def _switch(value: bool | Table) -> Table | None:
    """The options of something that is `true`, `false` or a table; None if it is off."""
    return value if isinstance(value, dict) else {} if value else None


def _among(table: Table, keys: Any) -> Table:
    return {key: value for key, value in table.items() if key in keys}
