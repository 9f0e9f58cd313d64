"""The page: its sections in order, and the template that lays them out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from html import escape
from os import PathLike
from pathlib import Path

from causalgraph.display.plots import as_svg
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.dose_response import DoseResponse
from causalgraph.estimators.effect import Effect
from causalgraph.refutation.check import Verdicts
from causalgraph.refutation.sensitivity import Sensitivity
from causalgraph.reporting import methods, results
from causalgraph.reporting.findings import Finding, Origin, gather
from causalgraph.reporting.parts import MOST_ROWS, Figure, Part, Text, printed
from causalgraph.reporting.saving import save
from causalgraph.targeting.heterogeneity import Heterogeneity
from causalgraph.targeting.policy import Policy


@dataclass(frozen=True)
class Report:
    """A page, and where it was written if it was."""

    html: str = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def report(
    effects: Effect | Iterable[Effect] | Mapping[str, Effect],
    verdicts: Verdicts | Iterable[Verdicts | None] | Mapping[str, Verdicts] | None = None,
    sensitivity: Sensitivity
    | Iterable[Sensitivity | None]
    | Mapping[str, Sensitivity]
    | None = None,
    path: str | PathLike[str] | None = None,
    *,
    title: str | None = None,
    dose_response: DoseResponse | None = None,
    heterogeneity: Heterogeneity | Iterable[Heterogeneity | None] | None = None,
    policy: Policy | Iterable[Policy | None] | None = None,
) -> Report:
    """One HTML page for a reviewer, with no scripts and no network; written to `path` if given.

    `effects` is one effect, a list, or a dict by name; the first gives the answer. `verdicts` and
    `sensitivity` belong to the first, or are lists or dicts with one for each effect. So do
    `heterogeneity` and `policy`.

    >>> data = pd.DataFrame({"t": [0, 0, 0, 1, 1, 1], "y": [1, 2, 3, 4, 5, 6]})
    >>> effect = cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data)
    >>> effect.sentence() in cg.report(effect).html
    True
    """
    if not isinstance(path, str | PathLike | None):
        raise MethodError(f"path must be the name of a file, not a {type(path).__name__}.")
    if not isinstance(dose_response, DoseResponse | None):
        raise MethodError("dose_response must be the result of cg.dose_response(estimand, data).")
    findings = gather(effects, verdicts, sensitivity, heterogeneity, policy)
    html, _ = render(findings, title, dose_response)
    if path is None:
        return Report(html, None)
    save({(path := Path(os.path.expanduser(path))): html})
    return Report(html, path)


def render(
    findings: Sequence[Finding],
    title: str | None,
    curve: DoseResponse | None,
    origin: Origin | None = None,
) -> tuple[str, list[Part]]:
    """The page's text, and the parts that it is made of."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    outline = [
        ("answer", "", results.answer(findings)),
        ("rows", "Rows read, left out and used", results.rows(findings)),
        ("table-1", "Table 1. The groups before treatment", results.table_one(findings)),
        ("estimates", "Crude and adjusted results", results.estimates(findings)),
        ("curve", "Dose and response", _curve(curve)),
        ("subgroups", "Subgroups", results.subgroups(findings)),
        ("benefit", "Who benefits", _who_benefits(findings)),
        ("checks", "Checks", results.checks(findings)),
        ("sensitivity", "Sensitivity to hidden confounding", results.sensitivity(findings)),
        ("methods", "Methods", methods.methods(findings, curve)),
        ("assumptions", "Assumptions", methods.assumptions(findings)),
        ("reproduce", "How to reproduce it", methods.reproduction(findings, origin)),
    ]
    sections = [(name, heading, list(parts)) for name, heading, parts in outline]
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    html = pages.get_template("page.html").render(
        title=title or _title(findings), sections=sections, most_rows=MOST_ROWS
    )
    return html, [part for *_, parts in sections for part in parts]


def _title(findings: Sequence[Finding]) -> str:
    effect = findings[0].effect
    causes = effect.estimand.treatment or "crossing the cutoff"
    names = map(effect.request.options.label, [causes] if isinstance(causes, str) else causes)
    outcomes = dict.fromkeys(each.effect.outcome_label for each in findings)
    return f"The effect of {listing(names)} on {listing(outcomes, 3)}"


def _curve(curve: DoseResponse | None) -> Iterator[Part]:
    if curve is not None:
        caption = "The mean outcome if everyone got each dose or level."
        yield Figure("dose-response", as_svg(curve.plot), caption)
        yield from printed(curve.sections(), "dose-response")


def _who_benefits(findings: Sequence[Finding]) -> Iterator[Part]:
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
