"""The effect at a cutoff, and its picture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from causalgraph.data.block import Floats
from causalgraph.designs.compliers import ComplierEffect
from causalgraph.designs.discontinuity.bandwidth import Window
from causalgraph.designs.discontinuity.sides import LocalFit, Sides
from causalgraph.display import plots
from causalgraph.estimators.effect import Effect

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BANDWIDTHS_SHOWN = 2.5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DiscontinuityEffect(ComplierEffect):
    """The effect at the cutoff. `ci` allows for the fit's bias, so is not centred on `value`."""

    plot_kinds: ClassVar[Mapping[str, str]] = {
        "discontinuity": "Mean outcomes near the cutoff, with the fit on each side.",
        **Effect.plot_kinds,
    }

    window: Window
    sides: Sides
    gradient: Floats  # of the effect, by the jumps in the outcome and any treatment
    baseline: float  # which the sides' outcomes are measured from

    @property
    def bandwidth(self) -> float:
        """How far from the cutoff rows have weight; in days, for dates."""
        return self.window.bandwidth

    @property
    def bias_bandwidth(self) -> float:
        """The same for the fit that measures the bias."""
        return self.window.bias_bandwidth

    @property
    def n_near(self) -> tuple[int, int]:
        """The rows within the bandwidth: below the cutoff, and above it."""
        return self.window.rows(self.sides)

    def details(self) -> dict[str, Any]:
        names = ("bandwidth", "bias_bandwidth", "n_near")
        return super().details() | {name: getattr(self, name) for name in names}

    def _draw(self, kind: str, ax: Axes | None) -> Axes:
        if kind == "effect":
            return super()._draw(kind, ax)
        window, design = self.window, self.estimand
        origin, name = design.cutoff, self.request.options.label(design.running)
        if isinstance(origin, datetime):
            origin, name = 0.0, f"{name}, in days from {design.cutoff_in_words}"
        means, fits = [], []
        for side, sign in zip(self.sides, (-1, 1), strict=True):
            shown = side.up_to(_BANDWIDTHS_SHOWN * self.bandwidth)
            x, y = plots.bin_means(shown.distance, shown.values[0], shown.weight)
            means.append((origin + sign * x, y + self.baseline))
            x = np.linspace(0, min(self.bandwidth, side.distance[-1]))
            y = LocalFit(side, self.bandwidth, window.degree, window.kernel).predict(x)[0]
            fits.append((origin + sign * x, y + self.baseline))
        return plots.discontinuity(means, fits, (name, self.outcome_label), ax)
