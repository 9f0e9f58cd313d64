"""Carrying out a study, and recording what it found."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import causalgraph as cg
from causalgraph.data.source import Source, open_source
from causalgraph.display.progress import progress
from causalgraph.errors import CausalGraphError, DataError, suggestion
from causalgraph.estimators.effect import adjusted_p_values
from causalgraph.estimators.method import Options
from causalgraph.io import File, reading
from causalgraph.io.formats import parquet_files
from causalgraph.refutation.refute import default_checks
from causalgraph.reporting import labels, render
from causalgraph.reporting.parts import as_files
from causalgraph.reporting.saving import encoded, save
from causalgraph.reporting.sections import Finding, Origin, if_any, in_words, versions
from causalgraph.study import Table, among, within
from causalgraph.study.file import DEFAULT_CHECKS, MODELS, POLICY_KEYS, Plan, Study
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
    """Run a study, and write its results.json, its report.html, and the report's files."""
    # Hashed first, in case a file is edited during a long run. The reader names a missing one.
    files = {role: _fingerprint(f) for role, f in study.files.items() if f.location.exists()}
    results = run_study(study)
    curve = results.dose_response
    record: Table = {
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
    page, parts = render(results.findings, study.title, curve, origin)
    texts = as_files(parts)
    record["files"] = {n: hashlib.sha256(encoded(text)).hexdigest() for n, text in texts.items()}
    texts |= {"results.json": to_json(record), "report.html": page}
    stale = [path for path in _written_earlier(folder) if path.name not in texts]
    save({folder / name: text for name, text in texts.items()})
    for path in stale:
        with suppress(OSError):
            path.unlink()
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
    outcomes = [Options(**plan.keywords).label(plan.estimand.outcome) for plan in plans]
    names = labels([plan.method for plan in plans], [plan.name for plan in plans], outcomes)
    if len({plan.estimand.outcome for plan in plans}) > 1:
        _read_at_once(plans, source)
    places = names if len(plans) > 1 else [""]
    estimated = []
    for place, name, plan in zip(places, names, plans, strict=True):
        with within(place):
            effect = _estimate(plan, source)
            found = Finding(name, effect, None, _sensitivity(plan, effect))
            estimated.append(_with_heterogeneity(plan, found))
    findings = []
    for place, plan, found in zip(places, plans, estimated, strict=True):
        with within(place):
            findings.append(replace(found, verdicts=_verdicts(plan, found.effect)))
    return Results(study, _with_holm(plans, findings), curve)


def to_json(value: object) -> str:
    """Strict JSON in ASCII, which every reader and terminal takes alike."""
    return json.dumps(plain(value), indent=2, allow_nan=False) + "\n"


def _written_earlier(folder: Path) -> list[Path]:
    """The tables and figures that an earlier run recorded here, and that nobody has changed."""
    try:
        hashes = dict(json.loads((folder / "results.json").read_bytes())["files"])
        found = (path for path in folder.iterdir() if path.name in hashes and path.is_file())
        return [path for path in found if _sha256(path) == hashes[path.name]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _fingerprint(file: File) -> Table:
    """A file's name, options and SHA-256; for a folder, the hash of its parts' names and hashes."""
    with reading(root := file.location):
        if root.is_dir():
            parts = progress(parquet_files(root), "Hashing")
            lines = "".join(f"{_sha256(p)}  {p.relative_to(root).as_posix()}\n" for p in parts)
            digest = hashlib.sha256(lines.encode()).hexdigest()
        else:
            digest = _sha256(root)
    options = among(vars(file), ["encoding", "decimal", "sheet"])
    return {"name": root.name, "sha256": digest, **options}


def _sha256(path: Path) -> str:
    digest, megabytes = hashlib.sha256(), (path.stat().st_size >> 20) + 1
    with path.open("rb") as file:
        for piece in progress(iter(lambda: file.read(1 << 20), b""), "Hashing", megabytes):
            digest.update(piece)
    return digest.hexdigest()


def _read_at_once(plans: list[Plan], source: Source) -> None:
    """Read every outcome's columns in one pass. The source keeps them."""
    options = Options(**plans[0].keywords)
    names = [name for plan in plans for name in plan.estimand.columns]
    names += filter(None, [options.weights, options.duration, *options.groupings])
    keys = options.design_columns
    options.open(source).table((), list(dict.fromkeys([*names, *keys])), keys)


def _with_holm(plans: list[Plan], findings: list[Finding]) -> list[Finding]:
    """The findings, with each p-value adjusted for the outcomes of its [[estimate]] table."""
    adjusted: dict[Finding, float] = {}
    for number in {plan.number for plan in plans}:
        family = [each for plan, each in zip(plans, findings, strict=True) if plan.number == number]
        adjusted |= zip(family, adjusted_p_values([each.effect for each in family]), strict=False)
    return [replace(each, p_adjusted=adjusted.get(each)) for each in findings]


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


def _with_heterogeneity(plan: Plan, finding: Finding) -> Finding:
    if (asked := plan.heterogeneity) is None:
        return finding
    of_policy = among(asked, POLICY_KEYS)
    own = among(asked, asked.keys() - of_policy)
    with within("heterogeneity"):
        seeded: Table = {"seed": finding.effect.request.options.seed} | own
        found = cg.heterogeneity(finding.effect, **seeded)
        policy = found.policy(**of_policy) if of_policy else None
    return replace(finding, heterogeneity=found, policy=policy)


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
    arms, crude = if_any(finding.effect, "arms"), if_any(finding.effect, "unadjusted")
    return {
        "name": finding.name,
        **finding.effect.to_dict(),
        "p_adjusted": finding.p_adjusted,
        "arms": None if arms is None else arms.reset_index(names="level").to_dict("records"),
        "unadjusted": crude and {k: getattr(crude, k) for k in ("value", "se", "ci", "p_value")},
        "estimand": {k: v for k, v in plan.estimand.to_dict().items() if k != "graph"},
        "checks": checks,
        "verdicts": {} if finding.verdicts is None else finding.verdicts.to_dict(),
        "sensitivity": None if finding.sensitivity is None else finding.sensitivity.to_dict(),
        "heterogeneity": finding.heterogeneity and finding.heterogeneity.to_dict(),
        "policy": finding.policy and finding.policy.to_dict(),
    }
