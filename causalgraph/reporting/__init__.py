"""The report: one self-contained HTML page."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

from causalgraph.display.progress import working
from causalgraph.display.text import numbered
from causalgraph.errors import MethodError, listing
from causalgraph.estimators.dose_response import DoseResponse
from causalgraph.estimators.effect import Effect, adjusted_p_values
from causalgraph.estimators.method import Method
from causalgraph.refutation.check import Verdicts
from causalgraph.refutation.sensitivity import Sensitivity
from causalgraph.reporting.parts import MOST_ROWS, Part
from causalgraph.reporting.saving import save
from causalgraph.reporting.sections import Finding, Origin, in_words, outline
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
    keys = list(effects) if isinstance(effects, Mapping) else None
    listed = _one_each(effects, Effect, keys, "effects")
    if not listed or None in listed:
        raise MethodError("report needs an effect from cg.estimate, or a list or dict of them.")
    outcomes = None if keys else [each.outcome_label for each in listed]
    given = [*map(str, keys)] if keys else [None] * len(listed)
    adjusted: Sequence[float | None] = adjusted_p_values(listed) or (None,) * len(listed)
    findings = map(
        Finding,
        labels([each.method for each in listed], given, outcomes),
        listed,
        _one_each(verdicts, Verdicts, keys, "verdicts", len(listed)),
        _one_each(sensitivity, Sensitivity, keys, "sensitivity", len(listed)),
        adjusted,
        _one_each(heterogeneity, Heterogeneity, keys, "heterogeneity", len(listed)),
        _one_each(policy, Policy, keys, "policy", len(listed)),
    )
    html, _ = render(list(findings), title, dose_response)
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

    with working("Writing the report"):
        sections = outline(findings, curve, origin)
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


def labels(
    methods: Sequence[Method], given: Sequence[str | None], outcomes: Sequence[str] | None = None
) -> list[str]:
    """The given names, or else the methods'; one that recurs is numbered.

    Several outcomes go before them, or stand alone if the names are all the same.

    >>> labels([cg.DoublyRobust()] * 3, [None, "Main", None])
    ['Doubly robust', 'Main', 'Doubly robust (2)']
    """
    names = [name or in_words(m.name) for m, name in zip(methods, given, strict=True)]
    if outcomes and len(set(outcomes)) > 1:
        both = [f"{outcome}: {name}" for outcome, name in zip(outcomes, names, strict=True)]
        return numbered(both if len(set(names)) > 1 else outcomes)
    return numbered(names)


def _title(findings: Sequence[Finding]) -> str:
    effect = findings[0].effect
    causes = effect.estimand.treatment or "crossing the cutoff"
    names = map(effect.request.options.label, [causes] if isinstance(causes, str) else causes)
    outcomes = dict.fromkeys(each.effect.outcome_label for each in findings)
    return f"The effect of {listing(names)} on {listing(outcomes, 3)}"


def _one_each(
    given: object, kind: type, names: list[Any] | None, argument: str, count: int | None = None
) -> list[Any]:
    """A value or None for each effect, from a list, a dict by name, or the first effect's alone."""
    if given is None or isinstance(given, kind):
        return [given, *[None] * ((count or 1) - 1)]
    if isinstance(given, Mapping) and names is not None and set(given) <= set(names):
        given = [given.get(name) for name in names]
    values = list(given) if isinstance(given, Iterable) else [given]
    if count not in (None, len(values)) or not all(isinstance(v, kind | None) for v in values):
        raise MethodError(
            f"{argument} must be one {kind.__name__} object, or a list or dict with one for each "
            "effect. A file's name is given as path=, and a curve as dose_response=."
        )
    return values
