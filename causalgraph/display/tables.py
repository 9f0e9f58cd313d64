"""Frames that say what they hold, and can draw themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from causalgraph.display.text import Printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Captioned(Printable, pd.DataFrame):
    """A pandas frame that prints with a caption. What is derived from it is a plain frame."""

    def __init__(self, table: pd.DataFrame, caption: str) -> None:
        pd.DataFrame.__init__(self, table)  # type: ignore[call-arg]
        self.attrs["caption"] = caption

    def sections(self) -> list[str | pd.DataFrame]:
        body = pd.DataFrame(self) if len(self) else "The table has no rows."
        return [body, self.attrs["caption"]]


class BalanceTable(Captioned):
    """Balance by term, before and after adjustment."""

    def plot(self, ax: Axes | None = None, **_: Any) -> Axes:  # type: ignore[override]
        """Draw the standardised differences."""
        from causalgraph.display import plots

        return plots.balance(self, ax)


class EffectTable(Captioned):
    """Several effects, with the columns `value`, `low`, `high` and `scale`."""

    def plot(self, ax: Axes | None = None, **_: Any) -> Axes:  # type: ignore[override]
        """Draw a forest plot."""
        from causalgraph.display import plots

        return plots.forest(self, ax)
