"""What the panel methods share: reading the request, and an effect with an event study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from causalgraph.data.block import Floats, Ints
from causalgraph.data.panel import PanelData, read_panel
from causalgraph.display import plots
from causalgraph.errors import Caveat, MethodError
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.method import Method, Request
from causalgraph.inference.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class PanelMethod(Method):
    """A method for a `Panel`."""

    strategies: ClassVar[tuple[str, ...]] = ("panel",)
    targets: ClassVar[tuple[str, ...]] = ("att",)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PanelEffect(Effect):
    """An effect on the treated units. `events` has it by whole periods since treatment."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "events": "The effect by periods since treatment. Before it, there should be none.",
        **Effect.plot_kinds,
    }

    _events: pd.DataFrame

    @property
    def events(self) -> pd.DataFrame:
        """`value`, `se`, `low`, `high`, `p_value` and `units`, by periods since treatment."""
        return self._events.copy()

    def details(self) -> dict[str, Any]:
        return {"events": self.events.reset_index().to_dict("records")}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "events":
            return plots.event_study(self.events, self.estimand.outcome, ax)
        return super()._draw(kind, ax)


def panel_of(request: Request) -> PanelData:
    """The request's panel, once the keywords that no panel method takes are refused."""
    options = request.options
    request.refuse(
        "scale", why="trends are compared as differences; for a ratio, use the outcome's logarithm"
    )
    if options.missing == "weight":
        raise MethodError(
            "missing='weight' cannot be used with a panel, which has no model of who is missing. "
            "Pass missing='drop'."
        )
    by = [] if options.by is None else [options.by]
    return read_panel(request.source, options, request.estimand.columns, by)


def account(
    panel: PanelData, rows: int, notes: Sequence[str], caveats: Sequence[Caveat]
) -> dict[str, Any]:
    """The fields of a fit that say whom it is about, and what was left out."""
    sample, left_out = panel.sample, "; ".join(panel.left_out)
    population = f"the treated, {panel.named(panel.is_treated)}, in the treated periods"
    if left_out:
        population += f", leaving out {left_out}"
        caveats = [Caveat(f"Left out: {left_out}."), *caveats]
    if panel.is_uneven:
        notes = [*notes, "The times are unevenly spaced; events count periods, not elapsed time."]
    return {
        "sample": sample,
        "rows": rows,
        "population": population,
        "comparison": f"{sample.treatment} = {sample.arms[1]} against {sample.arms[0]}",
        "notes": tuple(notes),
        "caveats": tuple(caveats),
    }


def event_table(lags: Ints, found: Sequence[Interval], units: Floats | Ints) -> pd.DataFrame:
    """One row for each distance from the start, with how many treated units are behind it."""
    rows = np.array([(each.value, each.se, *each.ci, each.p_value) for each in found])
    columns = ["value", "se", "low", "high", "p_value"]
    table = pd.DataFrame(rows, pd.Index(lags, name="since"), columns)
    return table.assign(units=units.astype(int))
