"""What a report says, section by section, in the order of the STROBE statement.

Each section reads only what every effect offers, so a new kind of effect needs no change here. What
several estimates share is said once, and each kind of plot is drawn for the first that has it.
"""

from __future__ import annotations

import math
import platform
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, TypeVar

import pandas as pd

from causalgraph.display.plots import as_svg, forest
from causalgraph.display.text import capitalised, fixed
from causalgraph.errors import CausalGraphError, in_prose, listing
from causalgraph.estimators.dose_response import DoseResponse
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Options
from causalgraph.inference.intervals import WALD, Interval
from causalgraph.refutation.check import CAUTION, Verdicts
from causalgraph.refutation.sensitivity import Sensitivity
from causalgraph.reporting.parts import Figure, Part, Table, Text, printed
from causalgraph.targeting.heterogeneity import Heterogeneity
from causalgraph.targeting.policy import Policy
from causalgraph.values import plain

K = TypeVar("K", bound=Hashable)

# Those that can move a number.
_PACKAGES = ("causalgraph", "numpy", "scipy", "pandas", "pyarrow", "networkx", "scikit-learn")
_DIAGNOSTICS = ("balance", "overlap")
_STATUSES = {"failed": "Failed", "passed": "Passed", "inconclusive": "Not tested"}
_TARGETS = {
    "ate": "all",
    "att": "treated",
    "atc": "untreated",
    "ato": "overlap",
    "late": "compliers",
}
# For the methods whose own description cites nothing.
_ESTIMATORS = {
    "conditioning": "standardisation (Pearl 2009)",
    "weighting": "weighting (Lunceford and Davidian 2004; Li, Morgan and Zaslavsky 2018)",
    "regression": "g-computation (Hernán and Robins 2020)",
    "doubly_robust": "augmented inverse probability weighting (Robins, Rotnitzky and Zhao 1994)",
    "entropy_balancing": "entropy balancing (Hainmueller 2012)",
    "stratification": "stratification on the propensity score (Imbens and Rubin 2015)",
    "matching": "matching (Abadie and Imbens 2006)",
    "partially_linear": "partialling out (Robinson 1988)",
}
_INTERVALS = {"Newcombe": "Newcombe's (1998)", "Bell-McCaffrey": "Bell and McCaffrey's (2002)"}
_MISSING = {
    "drop": "Rows with missing values were left out.",
    "weight": "Rows were weighted by the inverse probability that their outcome was recorded.",
}
_BOUNDS = {
    "least_squares": "robustness values (Cinelli and Hazlett 2020)",
    "riesz": "robustness values (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022)",
}


@dataclass(frozen=True, eq=False)
class Finding:
    """An effect under its name, with whatever was done to test it."""

    name: str
    effect: Effect
    verdicts: Verdicts | None = None
    sensitivity: Sensitivity | None = None
    p_adjusted: float | None = None  # for the number of outcomes
    heterogeneity: Heterogeneity | None = None
    policy: Policy | None = None


@dataclass(frozen=True)
class Origin:
    """The study file behind a report, and the names and hashes of the files that it reads."""

    name: str
    text: str
    files: Sequence[Mapping[str, str | None]]


Findings = Sequence[Finding]


def outline(
    findings: Findings, curve: DoseResponse | None, origin: Origin | None
) -> list[tuple[str, str, list[Part]]]:
    """Each section's name, heading and parts."""
    sections = [
        ("answer", "", _answer(findings)),
        ("rows", "Rows read, left out and used", _rows(findings)),
        ("table-1", "Table 1. The groups before treatment", _table_one(findings)),
        ("estimates", "Crude and adjusted results", _estimates(findings)),
        ("curve", "Dose and response", _curve(curve)),
        ("subgroups", "Subgroups", _subgroups(findings)),
        ("benefit", "Who benefits", _who_benefits(findings)),
        ("checks", "Checks", _checks(findings)),
        ("sensitivity", "Sensitivity to hidden confounding", _sensitivity(findings)),
        ("methods", "Methods", _methods(findings, curve)),
        ("assumptions", "Assumptions", _assumptions(findings)),
        ("reproduce", "How to reproduce it", _reproduction(findings, origin)),
    ]
    return [(name, heading, list(parts)) for name, heading, parts in sections]


def if_any(effect: Effect, name: str) -> Any:
    """What a property or method of an effect gives; None if its design or its data cannot."""
    try:
        return found() if callable(found := getattr(effect, name)) else found
    except CausalGraphError:
        return None


def in_words(name: str) -> str:
    """A snake-case name as a heading."""
    return name.replace("_", " ").capitalize().replace(" did", " DiD")


def versions() -> dict[str, str]:
    """The versions of Python and of the installed packages that a result depends on."""
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _answer(findings: Findings) -> Iterator[Part]:
    """The first estimate of each outcome, with every caveat and failed check."""
    for finding in _leading(findings):
        yield from (Text(each.sentence(), "lead") for each in _with_related(finding.effect))
    for text, whose in _shared(findings, lambda each: map(in_prose, each.effect.caveats)):
        yield Text(text, "failed", f"Caution{whose}.")
    for (name, text), whose in _shared(findings, partial(_verdicts, "failed")):
        yield Text(text, "failed", f"Failed check: {in_words(name).lower()}{whose}.")
    first, count = findings[0], len(findings)
    which = f"The first of {count} estimates: " * (count > 1)
    checks = first.verdicts.summary() if first.verdicts else "No checks were run on it."
    condition = "It is a causal effect only if the assumptions below hold."
    yield Text(f"{which}{first.name}. {checks} {condition}", "note")


def _rows(findings: Findings) -> Iterator[Part]:
    """The flow of rows from the data to the estimates, and the values that were missing."""
    flows = _shared(findings, lambda each: [tuple(each.effect.flow.itertuples(name=None))])
    for steps, whose in flows:
        table = pd.DataFrame(steps, columns=["Step", "Rows", "Remaining"]).set_index("Step")
        table = table.rename(index=lambda step: step[:1].upper() + step[1:])
        yield Table("flow", table, f"The flow of rows{whose}.")
    for text, whose in _shared(findings, _missing):
        yield Text(f"Missing values{whose}: {text}.", "note")


def _table_one(findings: Findings) -> Iterator[Part]:
    """The covariates by arm, for the first estimate that has any."""
    for finding in findings:
        if (table := if_any(finding.effect, "table_one")) is not None and len(table) > 1:
            shown = pd.DataFrame(table).iloc[:, 1:-2].rename(columns={"missing": "Missing"})
            shown.index = pd.Index([f"{name}, {kind}" for name, kind in table.statistic.items()])
            for when in ("before", "after"):
                if (smds := table[f"smd_{when}"]).notna().any():
                    shown[f"SMD {when}"] = ["" if pd.isna(s) else fixed(s, 2) for s in smds]
            caption = table.attrs["caption"] + _whose(finding, findings)
            yield Table("table-1", shown, caption, table)
            return


def _estimates(findings: Findings) -> Iterator[Part]:
    """The crude and the adjusted results, and what else each kind of effect shows."""
    leading = _leading(findings)
    yield from _arms(leading)
    records: list[dict[str, Any]] = []
    crude: dict[tuple[str, str], set[tuple[str, ...]]] = {}
    for finding in findings:
        effect = finding.effect
        own = if_any(effect, "unadjusted")
        shown = crude.setdefault((effect.outcome_label, effect.contrast_name), set())
        if own and effect.in_digits(own) not in shown:
            name = f"{effect.outcome_label}: unadjusted" if len(leading) > 1 else "Unadjusted"
            records.append(_record(f"{name}, for {finding.name}" if shown else name, effect, own))
            shown.add(effect.in_digits(own))
        records.append(_record(finding.name, effect) | {"p_adjusted": finding.p_adjusted})
    table = pd.DataFrame(records).set_index("estimate")
    holm = " Holm's p allows for the number of outcomes." * (len(leading) > 1)
    differ = len({each.effect.population for each in findings}) > 1
    caption = "Estimates for different populations answer different questions." * differ + holm
    yield _effects("estimates", table, caption)
    for _, alike in table.groupby(["measure", "unit", "scale"], sort=False):
        if alike["target"].count() > 1:
            rows = alike.dropna(subset="target") if holm else alike
            yield _forest("estimates", rows, "The estimates and their intervals.")
    for finding in findings:
        if finding not in leading:
            sentences = (each.sentence() for each in _with_related(finding.effect))
            yield Text(" ".join(sentences), "", f"{finding.name}.")
    yield from _particulars(findings)


def _subgroups(findings: Findings) -> Iterator[Part]:
    """One table of every estimate's groups, and a forest plot for each outcome's first."""
    tables, drawn = [], set()
    for finding in (each for each in findings if each.effect.groups):
        effect, options = finding.effect, finding.effect.request.options
        tests, records = dict(effect.groups_p_values), [_record("All", effect)]
        columns = [column for column, groups in effect.subgroups.items() for _ in groups]
        for column, (name, group) in zip(columns, effect.named_groups().items(), strict=True):
            records.append(_record(name, group) | {"p_interaction": tests.pop(column, None)})
        table = pd.DataFrame(records).set_index("estimate")
        if (kind := (effect.outcome_label, options.by)) not in drawn:
            drawn.add(kind)
            yield _forest("subgroups", table, "The effect by subgroup." + _whose(finding, findings))
        tables.append(table.rename_axis("group").assign(estimate=finding.name))
    if tables:
        key = "The p for interaction tests that the effect is the same at all of a column's levels."
        both = _effects("subgroups", table := pd.concat(tables), key)
        names = [own if name == "All" else f"\u2003{name}" for name, own in table.estimate.items()]
        yield replace(both, shown=both.shown.set_axis(names))


def _checks(findings: Findings) -> Iterator[Part]:
    """Balance, overlap and the verdicts. Their tables may hold rows, so stay out."""
    for kind in _DIAGNOSTICS:
        for finding in (each for each in findings if kind in each.effect.plot_kinds):
            found = if_any(finding.effect, kind)
            if found is not None and (kind == "overlap" or len(found)):
                caption = finding.effect.plot_kinds[kind] + _whose(finding, findings)
                legend = f" {found.legend}" if kind == "overlap" else " The band spans ±0.1."
                yield Figure(kind, as_svg(found.plot, 2.4), caption + legend)
                if kind == "overlap":
                    yield from printed([found.table], kind)
                break
    if not (checked := [each for each in findings if each.verdicts]):
        yield Text("No checks were run.")
        return
    if len(checked) > 1:
        columns = {
            each.name: {in_words(k): _STATUSES[v.status] for k, v in (each.verdicts or {}).items()}
            for each in checked
        }
        yield Table("checks", pd.DataFrame(columns).rename_axis("Check"), "Each check's verdict.")
    whose = _whose(checked[0], checked)
    yield Text(f"{CAUTION} A failed check is reported with the answer.{whose}")
    for status in ("passed", "inconclusive"):
        for name, text in _verdicts(status, checked[0]):
            yield Text(text, status, f"{in_words(name)}: {_STATUSES[status].lower()}.")


def _sensitivity(findings: Findings) -> Iterator[Part]:
    """The first estimate's measures in full, and the main ones of all."""
    measured = [(each, each.sensitivity) for each in findings if each.sensitivity]
    if not measured:
        yield Text("Sensitivity to hidden confounding was not measured.")
        return
    first, measures = measured[0]
    if len(findings) > 1:
        yield Text(first.name, "heading")
    yield from printed(measures.sections(), "bounds")
    if measures.basis:
        caption = "Where a hidden confounder would move the estimate. The thick line is no effect."
        yield Figure("sensitivity", as_svg(measures.plot, 3.2), caption)
    if len(measured) > 1:
        names = ["robustness_value", "robustness_value_alpha", "e_value", "e_value_interval"]
        table = pd.DataFrame(
            {name: {each.name: getattr(own, name) for each, own in measured} for name in names}
        ).rename_axis("estimate")
        headings = ["Robustness value", "for the interval", "E-value", "for the interval"]
        shown = table.set_axis(headings, axis=1).rename_axis("").dropna(axis=1, how="all")
        caption = "Larger values take a stronger hidden confounder to overturn."
        yield Table("sensitivity", shown, caption, table)


def _curve(curve: DoseResponse | None) -> Iterator[Part]:
    if curve is not None:
        caption = "The mean outcome if everyone got each dose or level."
        yield Figure("dose-response", as_svg(curve.plot), caption)
        yield from printed(curve.sections(), "dose-response")


def _who_benefits(findings: Findings) -> Iterator[Part]:
    captions = {
        "groups": "The effect on held-out rows, by their predicted benefit.",
        "qini": "The Qini curve: what treating a share of the held-out rows gains.",
    }
    for finding in findings:
        found, policy = finding.heterogeneity, finding.policy
        if (found or policy) and len(findings) > 1:
            yield Text(finding.name, "heading")
        if found:
            yield from printed(found.sections(), "benefit")
            for kind, caption in captions.items():
                yield Figure(f"benefit-{kind}", as_svg(partial(found.plot, kind)), caption)
        if policy:
            yield from printed(policy.sections(), "policy")


def _methods(findings: Findings, curve: DoseResponse | None) -> Iterator[Part]:
    """A paragraph for the first estimate, and for each other one what differs from it."""
    first = findings[0]
    told = _sentences(first.effect)
    software = f"The analysis used causalgraph {versions().get('causalgraph', '')}".rstrip()
    yield Text(" ".join([*told, *_scrutiny(findings), f"{software}."]))
    for finding in findings[1:]:
        own = [each for each in _sentences(finding.effect) if each not in told]
        yield Text(" ".join([*own, "The rest is as above."]), "", f"{finding.name}.")
    if curve is not None:
        yield Text(curve.describe(), "", "Dose and response.")
    for text in dict.fromkeys(f.heterogeneity.describe() for f in findings if f.heterogeneity):
        yield Text(text, "", "Who benefits.")


def _assumptions(findings: Findings) -> Iterator[Part]:
    """The graph, what must hold for a causal effect, and why that is enough."""
    estimands = [each.effect.estimand for each in findings]
    drawn = {each.graph: each for each in reversed(estimands) if hasattr(each, "to_svg")}
    for estimand in reversed(drawn.values()):
        if estimand.graph.drawable:
            yield Figure("graph", estimand.to_svg(), "The assumed causal graph.")
    if labels := findings[0].effect.request.options.labels:
        key = "; ".join(f"{name} is {label}" for name, label in labels.items())
        yield Text(f"In the data, {key}.", "note")
    lines = map("".join, _shared(findings, lambda each: each.effect.assumptions))
    yield Text("\n  - ".join(["An estimate is a causal effect if these hold:", *lines]))
    yield Text("Why this identifies the effect", "heading")
    told = (text for each in estimands for text in [each.summary(), *each.reasoning()])
    yield from printed(dict.fromkeys(told), "")


def _reproduction(findings: Findings, origin: Origin | None) -> Iterator[Part]:
    """The study file or the settings, the graph as text, and the versions."""
    if origin:
        yield Text(f"Run “causalgraph run {origin.name}” with this study file:")
        yield Text(origin.text.strip(), "listing")
        for file in origin.files:
            yield Text(f"The SHA-256 of {file['name']} is {file['sha256']}.", "note")
    else:
        usual = plain(Options().as_keywords())
        for finding in findings:
            options = plain(finding.effect.request.options.as_keywords())
            chosen = {k: v for k, v in options.items() if v != usual[k] and k != "labels"}
            settings = {"method": plain(finding.effect.request.method), **chosen}
            yield Text(f"{_settings(settings)}.", "note", f"Settings of {finding.name}.")
    graphs = (each.effect.estimand.to_dict().get("graph") for each in findings)
    for text in list(filter(None, graphs))[:1]:
        yield Text("The graph, as dagitty reads it:")
        yield Text(text.strip(), "listing columns")
    made = ", ".join(f"{name} {version}" for name, version in versions().items())
    yield Text(f"Made with {made}.", "note")


def _shared(findings: Findings, said: Callable[[Finding], Iterable[K]]) -> list[tuple[K, str]]:
    """Each thing that is said of some findings, with their names in brackets unless it is all."""
    found: dict[K, dict[str, None]] = {}
    for finding in findings:
        for each in filter(None, said(finding)):
            found.setdefault(each, {})[finding.name] = None
    return [
        (each, f" ({'; '.join(names)})" * (len(names) < len(findings)))
        for each, names in found.items()
    ]


def _arms(leading: Findings) -> Iterator[Part]:
    for finding in leading:
        effect = finding.effect
        if (arms := if_any(effect, "arms")) is None:
            continue
        means = arms[["crude", "value", "low", "high"]].map(effect.mean_in_digits)
        shown = arms.filter(["n", "events"]).rename(columns={"n": "Rows", "events": "Events"})
        shown["Crude"] = means["crude"]
        shown[f"Adjusted ({100 * effect.level:g}% CI)"] = [
            f"{value} ({low} to {high})" for _, value, low, high in means.to_numpy()
        ]
        names = [f"{arms.index.name} = {level}" for level in arms.index]
        yield Table("arms", shown.set_axis(names).rename_axis(effect.measure), "", arms)


def _particulars(findings: Findings) -> Iterator[Part]:
    """The plots, tables and remarks of each kind of effect."""
    drawn, remarks = set(), {}
    for finding in findings:
        effect, whose = replace(finding.effect, subgroups={}), _whose(finding, findings)
        every = _with_related(effect)
        told = {each.sentence() for each in every} | {in_prose(c) for c in effect.caveats}
        parts = list(printed(effect.sections(), "details"))
        texts = [part.text if isinstance(part, Text) else "" for part in parts]
        remarks[finding] = [text for text in texts if text not in told and not text.endswith(":")]
        if (kind := (type(effect).__name__, effect.outcome_label)) in drawn:
            continue
        drawn.add(kind)
        for before, part in zip(["", *texts], parts, strict=False):
            if isinstance(part, Table):
                title = before[:-1] + "." if before.endswith(":") else ""
                yield replace(part, caption=title + whose)
        for name, caption in effect.plot_kinds.items():
            if name not in _DIAGNOSTICS and (name != "effect" or len(every) > 1):
                yield Figure(name, as_svg(partial(effect.plot, kind=name)), caption + whose)
    for text, whose in _shared(findings, remarks.__getitem__):
        yield Text(text + whose, "note")


def _record(name: str, effect: Effect, interval: Interval | None = None) -> dict[str, Any]:
    found = interval or effect.inference
    value, low, high = effect.in_digits(found)
    numbers = found.value, found.se, *found.ci, found.p_value
    return {
        "estimate": name,
        "outcome": effect.outcome_label,
        "comparison": effect.comparison,
        "measure": effect.contrast_name,
        **dict(zip(["value", "se", "low", "high", "p_value"], numbers, strict=True)),
        "level": effect.level,
        "n": effect.n,
        "target": None if interval else effect.target,
        "scale": effect.scale,
        "unit": effect.shown_unit,
        "words": f"{value} ({low} to {high})",
    }


def _effects(name: str, table: pd.DataFrame, caption: str) -> Table:
    """Records as a reader sees them. What they all share goes in the heading."""
    shown = pd.DataFrame(index=table.index.rename(""))
    heading, levels = "Effect", {f"{100 * level:g}% " for level in table["level"]}
    if table["measure"].nunique() == 1:
        heading = capitalised(table["measure"].iloc[0])
    else:
        shown["Measure"] = table["measure"].to_numpy()
    if len(levels) > 1:
        shown["Level"] = [f"{100 * level:g}%" for level in table["level"]]
    if table["target"].nunique() > 1:
        shown["Target"] = [_TARGETS.get(name, name) for name in table["target"]]
    shown["Rows"] = table["n"].to_numpy()
    shown[f"{heading} ({min(levels) * (len(levels) == 1)}CI)"] = table["words"].to_numpy()
    tests = {"p_value": "p", "p_adjusted": "Holm's p", "p_interaction": "p for interaction"}
    data = table.drop(columns=["words", "unit"]).dropna(axis=1, how="all")
    for column in (each for each in tests if each in data):
        shown[tests[column]] = [_p(value) for value in table[column]]
    return Table(name, shown, caption, data)


def _forest(name: str, table: pd.DataFrame, caption: str) -> Figure:
    measure, unit = table["measure"].iloc[0], table["unit"].iloc[0]
    table = table.copy()
    table[["value", "low", "high"]] *= 100 if unit == "points" else 1
    axis = capitalised(measure) + (f" ({unit})" if unit else "")
    return Figure(name, as_svg(lambda ax: forest(table, ax).set_xlabel(axis)), caption)


def _p(value: float) -> str:
    return "" if pd.isna(value) else "<0.001" if value < 0.001 else f"{value:.{2 + (value < 0.1)}f}"


def _leading(findings: Findings) -> list[Finding]:
    """The first finding for each outcome."""
    first: dict[str, Finding] = {}
    for each in findings:
        first.setdefault(each.effect.estimand.outcome, each)
    return list(first.values())


def _with_related(effect: Effect) -> list[Effect]:
    return [effect, *(each for each in effect.related.values() if isinstance(each, Effect))]


def _verdicts(status: str, finding: Finding) -> list[tuple[str, str]]:
    verdicts = (finding.verdicts or {}).items()
    return [(name, in_prose(each.message)) for name, each in verdicts if each.status == status]


def _missing(finding: Finding) -> list[str]:
    counts, label = finding.effect.missing, finding.effect.request.options.label
    return ["; ".join(f"{label(str(name))}, {n:,}" for name, n in counts.items() if n)]


def _whose(finding: Finding, findings: Findings) -> str:
    return f" Shown for: {finding.name}." * (len(findings) > 1)


def _sentences(effect: Effect) -> list[str]:
    estimand, options = effect.estimand, effect.request.options
    label = options.label
    found = [
        f"We estimated the {effect.noun} of {effect.comparison} on {effect.outcome_label}, for "
        f"{effect.population}.",
        f"The measure of effect is the {effect.contrast_name}.",
    ]
    if estimand.strategy != "backdoor":
        found.append(estimand.summary())
    elif names := [label(name) for name in estimand.adjustment]:
        found.append(
            f"We adjusted for {listing(names, 60)}, which {'meet' if names[1:] else 'meets'} the "
            "backdoor criterion in the assumed causal graph (Pearl 2009)."
        )
    if estimator := _ESTIMATORS.get(effect.method.name):
        found.append(f"The estimator was {estimator}.")
    found.append(effect.describe())
    if options.missing in _MISSING and effect.missing.any():
        found.append(_MISSING[options.missing])
    if coded := [label(name) for name in options.categorical if name in estimand.columns]:
        found.append(f"The codes of {listing(coded, 60)} were taken as categories.")
    if options.weights:
        found.append(f"Sampling weights came from {label(options.weights)}.")
    design = [f"clustering by {label(name)}" for name in options.clusters]
    if options.survey_strata:
        design.append(f"the strata of {label(options.survey_strata)}")
    if design:
        found.append(f"Standard errors allow for {listing(design)}.")
    found.append(_interval(effect))
    if effect.groups_p_values:
        columns = listing(map(label, effect.groups_p_values), 60)
        found.append(f"The effect was also estimated by {columns}, with a test of interaction.")
    return found


def _interval(effect: Effect) -> str:
    kind = _INTERVALS.get(effect.interval, f"the {effect.interval} interval")
    if effect.interval == WALD:
        is_normal = effect.df >= 1000  # the same to two decimals
        kind = "Wald's" + f", on {effect.df:.0f} degrees of freedom" * (not is_normal)
    scale = ", on the log scale" * effect.request.options.is_ratio
    return f"The {100 * effect.level:g}% confidence interval is {kind}{scale}."


def _scrutiny(findings: Findings) -> Iterator[str]:
    first = findings[0]
    if first.p_adjusted is not None:
        yield "P-values were adjusted for the number of outcomes by Holm's (1979) method."
    if first.verdicts:
        for status in ("failed", "passed"):
            if names := [in_words(name).lower() for name in first.verdicts.having(status)]:
                yield f"These checks {status}: {listing(names, 60)}."
    if measures := first.sensitivity:
        used = [_BOUNDS.get(measures.basis or "", "robustness values")] * bool(measures.basis)
        used += ["the E-value (VanderWeele and Ding 2017)"] * math.isfinite(measures.e_value)
        yield f"Sensitivity to unmeasured confounding was measured by {listing(used)}."


def _settings(value: Any) -> str:
    """Plain values as a phrase.

    >>> _settings({"method": {"name": "doubly_robust", "trim": 0.1, "folds": None}, "by": ["a"]})
    'method: doubly robust (trim: 0.1); by: a'
    """
    if isinstance(value, list):
        return ", ".join(map(_settings, value)) or "none"
    if not isinstance(value, Mapping):
        return ("yes" if value else "no") if isinstance(value, bool) else str(value)
    given = {key: each for key, each in value.items() if each is not None}
    name = given.pop("name") if isinstance(given.get("name"), str) else ""
    text = "; ".join(f"{key}: {_settings(each)}" for key, each in given.items())
    return name.replace("_", " ") + f" ({text})" * bool(text) if name else text
