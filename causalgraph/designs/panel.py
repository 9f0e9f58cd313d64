"""What difference in differences and the synthetic methods share: a panel and an event study."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from causalgraph.data.panel import PanelData, read_panel
from causalgraph.display import plots
from causalgraph.errors import Caveat, MethodError
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Method, Request, SolvedFit
from causalgraph.inference.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class PanelMethod(Method):
    """A method for a `Panel`. A subclass's `fit` ends in `panel_fit`."""

    strategies: ClassVar[tuple[str, ...]] = ("panel",)
    targets: ClassVar[tuple[str, ...]] = ("att",)
    has_own_variance: ClassVar[bool] = True

    def prepare(self, request: Request) -> PanelData:
        design, options = request.estimand, request.options
        why = "trends are compared as differences; for a ratio, use the outcome's logarithm"
        request.refuse("scale", why=why)
        if options.missing == "weight":
            raise MethodError(
                "missing='weight' cannot be used with a panel, which has no model of who is "
                "missing. Pass missing='drop'."
            )
        panel = read_panel(request.source, options, design.columns, design.cross_sections)
        return panel.comparable()


def panel_fit(
    panel: PanelData, interval: Interval, caveats: Iterable[Caveat], **fields: Any
) -> SolvedFit:
    """The fit of the effect on a panel's treated units, which names what was left out."""
    population = f"the treated, {panel.named(panel.is_treated)}, in the treated periods"
    if left_out := "; ".join(panel.left_out):
        population += f", leaving out {left_out}"
        caveats = Caveat(f"Left out: {left_out}."), *caveats
    return SolvedFit(
        sample=panel.sample,
        values=np.array([interval.value]),
        interval=interval,
        comparison=panel.sample.comparison(),
        population=population,
        caveats=tuple(caveats),
        **fields,
    )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PanelEffect(Effect):
    """An effect on the treated units. A subclass supplies `events`, the event study."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "events": "The effect by periods since treatment. Before it, there should be none.",
        **Effect.plot_kinds,
    }

    panel: PanelData  # the units and periods that it is about

    def details(self) -> dict[str, Any]:
        return {"events": self.events.reset_index().to_dict("records")}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "events":
            return plots.event_study(self.events, self.outcome_label, ax)
        return super()._draw(kind, ax)
