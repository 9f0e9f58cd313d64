"""Carrying out a study, and recording what it found."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import causalgraph as cg
from causalgraph.data.source import Source, open_source
from causalgraph.errors import CausalGraphError, DataError, suggestion
from causalgraph.refutation.refute import default_checks
from causalgraph.reporting.findings import Finding, Origin, in_words, labels, versions
from causalgraph.reporting.page import render
from causalgraph.reporting.saving import save
from causalgraph.study.inputs import fingerprint
from causalgraph.study.keys import Table, within
from causalgraph.study.models import MODELS
from causalgraph.study.reading import DEFAULT_CHECKS, Plan, Study
from causalgraph.values import plain

# Raised when a key of results.json is removed or changes its meaning; not for a new key.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Results:
    """A study with its findings, one for each of its plans."""

    study: Study
    findings: list[Finding]
    dose_response: Any

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(each.verdicts is None or each.verdicts.passed for each in self.findings)

    def effects(self) -> list[Table]:
        """Each effect as results.json holds it."""
        return list(map(_record, self.study.plans, self.findings))


def run_and_write(study: Study, folder: Path) -> Results:
    """Run a study, and write its results.json and report.html."""
    # Hashed first, in case a file is edited during a long run. The reader names a missing one.
    files = {role: fingerprint(f) for role, f in study.files.items() if f.location.exists()}
    results = run_study(study)
    curve = results.dose_response
    record = {
        "format_version": FORMAT_VERSION,
        "title": study.title,
        **files,
        "graph": study.estimand.to_dict().get("graph"),
        "seed": study.seed,
        "effects": results.effects(),
        "dose_response": None if curve is None else curve.to_dict(),
        "versions": versions(),
    }
    origin = Origin(study.name, study.text, list(files.values()))
    page = render(results.findings, study.title, curve, origin)
    save({folder / "results.json": to_json(record), folder / "report.html": page})
    return results


def run_study(study: Study) -> Results:
    """Make every estimate, and only then check them, so that a refusal comes early."""
    source, curve = open_source(study.files["data"]), None
    if study.dose_response is not None:
        with within("dose_response"):
            estimand = cast(cg.Estimand, study.estimand)
            curve = cg.dose_response(estimand, source, **study.dose_response)
        study = replace(study, plans=[p for each in study.plans for p in _by_level(each, curve)])
    plans = study.plans
    names = labels([plan.method for plan in plans], [plan.name for plan in plans])
    places = names if len(plans) > 1 else [""]
    estimated = []
    for place, plan in zip(places, plans, strict=True):
        with within(place):
            effect = _estimate(plan, source)
            estimated.append((effect, _sensitivity(plan, effect)))
    findings = []
    for place, name, plan, (effect, measures) in zip(places, names, plans, estimated, strict=True):
        with within(place):
            findings.append(Finding(name, effect, _verdicts(plan, effect), measures))
    return Results(study, findings, curve)


def to_json(value: object) -> str:
    """Strict JSON in ASCII, which every reader and terminal takes alike."""
    return json.dumps(plain(value), indent=2, allow_nan=False) + "\n"


def _by_level(plan: Plan, curve: Any) -> list[Plan]:
    """The plan, or if it picks none of several levels, one for each against the control."""
    arms, asked = curve.fit.sample.arms, plan.keywords
    is_coded = plan.estimand.treatment in asked.get("categorical", ())
    if len(arms) < 3 or "treated" in asked or not (is_coded or isinstance(arms[0], str)):
        return [plan]
    levels = arms[: max(len(curve.table), 2)]
    control = asked.get("control", levels[0])
    return [
        replace(
            plan,
            name=f"{plan.name or in_words(plan.method.name)}: {level} against {control}",
            keywords=asked | {"treated": level, "control": control},
        )
        for level in levels
        if level != control and str(level).casefold() != str(control).casefold()
    ]


def _estimate(plan: Plan, source: Source) -> cg.Effect:
    try:
        return cg.estimate(plan.estimand, source, plan.method, **plan.keywords)
    except DataError as error:
        # A misspelt model passes for a column of known scores until the data are read.
        name = getattr(plan.method, "propensity", None)
        if isinstance(name, str) and not source.table((), [name]).columns:
            raise DataError(f"{error} Nor is it a model.{suggestion(name, MODELS)}") from None
        raise


def _sensitivity(plan: Plan, effect: cg.Effect) -> Any:
    try:
        return None if plan.sensitivity is None else cg.sensitivity(effect, **plan.sensitivity)
    except CausalGraphError as error:
        if plan.needs_sensitivity:
            raise type(error)(f"{error} To go without, set sensitivity = false.") from None
        return None


def _verdicts(plan: Plan, effect: cg.Effect) -> Any:
    if not plan.checks:
        return None
    checks = None if plan.checks == (DEFAULT_CHECKS,) else list(_checks(plan, effect))
    return cg.refute(effect, checks, seed=effect.request.options.seed)


def _checks(plan: Plan, effect: cg.Effect) -> Iterator[cg.Check]:
    """The plan's checks. One that it lists takes the place of the default one of that name."""
    listed = {check.name for check in plan.checks if not isinstance(check, str)}
    for check in plan.checks:
        if isinstance(check, str):
            yield from (each for each in default_checks(effect) if each.name not in listed)
        else:
            yield check


def _record(plan: Plan, finding: Finding) -> Table:
    # Ties are recorded by the hash of their file.
    checks = [
        {"name": check.name} | {k: v for k, v in vars(check).items() if k != "ties"}
        for check in _checks(plan, finding.effect)
    ]
    return {
        "name": finding.name,
        **finding.effect.to_dict(),
        "estimand": {k: v for k, v in plan.estimand.to_dict().items() if k != "graph"},
        "checks": checks,
        "verdicts": {} if finding.verdicts is None else finding.verdicts.to_dict(),
        "sensitivity": None if finding.sensitivity is None else finding.sensitivity.to_dict(),
    }
