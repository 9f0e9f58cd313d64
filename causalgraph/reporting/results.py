"""The results of a report, in the order of the STROBE statement.

Each part reads only what every effect offers, so a new kind of effect needs no change here. What
several estimates share is said once, and each kind of plot is drawn for the first that has it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from causalgraph.display import plots
from causalgraph.display.plots import as_svg
from causalgraph.display.text import capitalised, fixed
from causalgraph.errors import in_prose
from causalgraph.estimators.effect import Effect
from causalgraph.inference.intervals import Interval
from causalgraph.refutation.check import CAUTION
from causalgraph.reporting.findings import Finding, if_any, in_words
from causalgraph.reporting.parts import Figure, Part, Table, Text, printed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

K = TypeVar("K", bound=Hashable)
Findings = Sequence[Finding]

_DIAGNOSTICS = ("balance", "overlap")
_STATUSES = {"failed": "Failed", "passed": "Passed", "inconclusive": "Not tested"}
_TARGETS = {
    "ate": "all",
    "att": "treated",
    "atc": "untreated",
    "ato": "overlap",
    "late": "compliers",
}
_NUMBERS = ["value", "se", "low", "high", "p_value"]


def answer(findings: Findings) -> Iterator[Part]:
    """The first estimate of each outcome, with every caveat and failed check."""
    for finding in _leading(findings):
        yield from (Text(each.sentence(), "lead") for each in _with_related(finding.effect))
    for text, whose in shared(findings, lambda each: map(in_prose, each.effect.caveats)):
        yield Text(text, "failed", f"Caution{whose}.")
    for (name, text), whose in shared(findings, partial(_verdicts, "failed")):
        yield Text(text, "failed", f"Failed check: {in_words(name).lower()}{whose}.")
    first, count = findings[0], len(findings)
    which = f"The first of {count} estimates: " * (count > 1)
    checks = first.verdicts.summary() if first.verdicts else "No checks were run on it."
    condition = "It is a causal effect only if the assumptions below hold."
    yield Text(f"{which}{first.name}. {checks} {condition}", "note")


def rows(findings: Findings) -> Iterator[Part]:
    """The flow of rows from the data to the estimates, and the values that were missing."""
    flows = shared(findings, lambda each: [tuple(each.effect.flow.itertuples(name=None))])
    for steps, whose in flows:
        table = pd.DataFrame(steps, columns=["Step", "Rows", "Remaining"]).set_index("Step")
        table = table.rename(index=lambda step: step[:1].upper() + step[1:])
        yield Table("flow", table, f"The flow of rows{whose}.")
    for text, whose in shared(findings, _missing):
        yield Text(f"Missing values{whose}: {text}.", "note")


def table_one(findings: Findings) -> Iterator[Part]:
    """The covariates by arm, for the first estimate that has any."""
    for finding in findings:
        if (table := if_any(finding.effect.table_one)) is not None and len(table) > 1:
            shown = pd.DataFrame(table).iloc[:, 1:-2].rename(columns={"missing": "Missing"})
            shown.index = pd.Index([f"{name}, {kind}" for name, kind in table.statistic.items()])
            for when in ("before", "after"):
                if (smds := table[f"smd_{when}"]).notna().any():
                    shown[f"SMD {when}"] = ["" if pd.isna(s) else fixed(s, 2) for s in smds]
            caption = table.attrs["caption"] + _whose(finding, findings)
            yield Table("table-1", shown, caption, table)
            return


def estimates(findings: Findings) -> Iterator[Part]:
    """The crude and the adjusted results, and what else each kind of effect shows."""
    leading = _leading(findings)
    yield from _arms(leading)
    records: list[dict[str, Any]] = []
    crude: dict[tuple[str, str], set[tuple[str, ...]]] = {}
    for finding in findings:
        effect = finding.effect
        plain = if_any(partial(getattr, effect, "unadjusted"))
        shown = crude.setdefault((effect.outcome_label, effect.contrast_name), set())
        if plain and effect.in_digits(plain) not in shown:
            name = f"{effect.outcome_label}: unadjusted" if len(leading) > 1 else "Unadjusted"
            records.append(_record(name + f", for {finding.name}" * bool(shown), effect, plain))
            shown.add(effect.in_digits(plain))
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


def subgroups(findings: Findings) -> Iterator[Part]:
    """One table of every estimate's groups, and a forest plot for each outcome's first."""
    tables, drawn = [], set()
    for finding in (each for each in findings if each.effect.groups):
        effect, options = finding.effect, finding.effect.request.options
        tests, records = dict(effect.groups_p_values), [_record("All", effect)]
        for key, (name, group) in zip(effect.groups, effect.named_groups().items(), strict=True):
            column = options.by if isinstance(options.by, str) else key[0]
            records.append(_record(name, group) | {"p_interaction": tests.pop(column, None)})
        table = pd.DataFrame(records).set_index("estimate")
        if (kind := (effect.outcome_label, options.by)) not in drawn:
            drawn.add(kind)
            yield _forest("subgroups", table, "The effect by subgroup." + _whose(finding, findings))
        tables.append(table.rename_axis("group").assign(estimate=finding.name))
    if tables:
        caption = (
            "The p for interaction tests that the effect is the same at all of a column's levels."
        )
        both = _effects("subgroups", table := pd.concat(tables), caption)
        names = [own if name == "All" else f"\u2003{name}" for name, own in table.estimate.items()]
        yield replace(both, shown=both.shown.set_axis(names))


def checks(findings: Findings) -> Iterator[Part]:
    """Balance, overlap and the verdicts. Their tables may hold rows, so stay out."""
    for kind in _DIAGNOSTICS:
        for finding in (each for each in findings if kind in each.effect.plot_kinds):
            found = if_any(getattr(finding.effect, kind))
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
    yield Text(
        f"{CAUTION} A failed check is reported with the answer.{_whose(checked[0], checked)}"
    )
    for status in ("passed", "inconclusive"):
        for name, text in _verdicts(status, checked[0]):
            yield Text(text, status, f"{in_words(name)}: {_STATUSES[status].lower()}.")


def sensitivity(findings: Findings) -> Iterator[Part]:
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


def shared(findings: Findings, said: Callable[[Finding], Iterable[K]]) -> list[tuple[K, str]]:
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
        if (arms := if_any(partial(getattr, effect, "arms"))) is None:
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
        effect, whose = finding.effect, _whose(finding, findings)
        every = _with_related(effect)
        told = {each.sentence() for each in every} | {in_prose(c) for c in effect.caveats}
        alone = replace(effect, subgroups={})
        parts = list(printed(alone.sections(), "details"))
        remarks[finding.name] = [
            p.text for p in parts if isinstance(p, Text) and p.text not in told
        ]
        if (kind := (type(effect).__name__, effect.outcome_label)) in drawn:
            continue
        drawn.add(kind)
        for place, part in enumerate(parts):
            if isinstance(part, Table):
                title = parts[place - 1]
                is_title = isinstance(title, Text) and title.text.endswith(":")
                caption = title.text[:-1] + "." if isinstance(title, Text) and is_title else ""
                yield replace(part, caption=caption + whose)
        for name, caption in effect.plot_kinds.items():
            if name not in _DIAGNOSTICS and (name != "effect" or len(every) > 1):
                yield Figure(name, as_svg(partial(alone.plot, kind=name)), caption + whose)
    for text, whose in shared(findings, lambda each: remarks[each.name]):
        if not text.endswith(":"):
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
        **dict(zip(_NUMBERS, numbers, strict=True)),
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

    def draw(ax: Axes) -> None:
        plots.forest(table, ax).set_xlabel(capitalised(measure) + f" ({unit})" * bool(unit))

    return Figure(name, as_svg(draw), caption)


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
