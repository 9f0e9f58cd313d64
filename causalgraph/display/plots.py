"""The plots of results: balance, overlap, forests, curves, panels and binned means."""

from __future__ import annotations

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from causalgraph.display import CONTROL, MUTED, TREATED
from causalgraph.errors import MethodError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Array = NDArray[Any]

_MOST_TERMS = 50
_MOST_TICKS = 5
_LEAST_FOR_A_LINE = 5
_BINS = 20
_MOST_STEPS = 600
_GUIDE: dict[str, Any] = {"color": MUTED, "linewidth": 0.8}  # a line of reference
_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
_SVG_WIDTH = 5.0  # inches: narrow, so that the lettering can still be read when a phone shrinks it
_LETTERS_PER_INCH = 14
_SVG_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "causalgraph",
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.edgecolor": "#777777",
}


def axes(ax: Axes | None, height: float = 3.6) -> Axes:
    """The caller's axes, or new ones of this height in inches."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label(text: object, width: int = 40) -> str:
    """A user's name as a label: wrapped, and never read as matplotlib's mathematics."""
    return textwrap.fill(str(text), width, max_lines=3, placeholder="…").replace("$", r"\$")


def as_svg(plot: Callable[[Axes], object], height: float = 3.0) -> str:
    """What `plot` draws on given axes, as an `<svg>` element that has the same bytes every time.

    Its text stays text, and pyplot's state is never touched.
    """
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", _SVG_STYLE]), warnings.catch_warnings():
        # The browser draws the letters, so it does not matter which of them matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_SVG_WIDTH, height), layout="constrained")
        plot(ax := figure.add_subplot())
        for axis, inches in [(ax.xaxis, _SVG_WIDTH), (ax.yaxis, height)]:
            text = axis.get_label_text().replace(r"\$", "$")
            axis.set_label_text(label(text, int(_LETTERS_PER_INCH * (inches - 1))))
        if isinstance(ax.yaxis.get_major_locator(), ticker.FixedLocator):
            figure.set_figheight(_list_height([tick.get_text() for tick in ax.get_yticklabels()]))
        figure.savefig(file := io.StringIO(), format="svg", metadata={"Date": None})
    # A page needs no prologue or metadata, and the groups' ids would recur in it.
    svg = file.getvalue()
    return re.sub(r'(?s)<metadata>.*?</metadata>|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])


def balance(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Standardised differences before and after adjustment, the worst terms on top."""
    worst = table[["smd_before", "smd_after"]].abs().max(axis=1).to_numpy()
    shown = table.iloc[np.argsort(-worst, kind="stable")[:_MOST_TERMS]]
    ax, rows = _listed(ax, shown.index)
    ax.axvspan(-0.1, 0.1, color=MUTED, alpha=0.12, linewidth=0)
    ax.axvline(0, **_GUIDE)
    ax.plot(shown["smd_before"], rows, "o", color=MUTED, fillstyle="none", label="before")
    ax.plot(shown["smd_after"], rows, "o", color=CONTROL, label="after")
    cut = f" (worst {len(shown)} of {len(table)})" if len(shown) < len(table) else ""
    ax.set_xlabel(f"Standardised difference{cut}")
    ax.legend(ncols=2, **_ABOVE)
    return ax


def overlap(histogram: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Each arm's share of rows by score; the index holds the left edges of equal bins."""
    ax = axes(ax)
    edges = np.append(histogram.index, 2 * histogram.index[-1] - histogram.index[-2])
    for place, (arm, shares) in enumerate(histogram.items()):
        colour = (CONTROL, TREATED)[place] if place < 2 else None
        name = " " + label(arm, 50)  # a legend leaves out a label that starts with an underscore
        ax.stairs(shares, edges, fill=place < 2, alpha=0.55, color=colour, label=name)
    ax.set(xlabel=label(histogram.index.name, 55), ylabel="Share of rows")
    are_short = sum(len(str(arm)) + 6 for arm in histogram) < 50
    columns = histogram.shape[1] if are_short else 1
    ax.legend(ncols=columns, **_ABOVE)
    return ax


def forest(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Estimates with their intervals, one under the other."""
    scales = list(table["scale"].unique())
    if len(scales) > 1:
        raise MethodError(f"Effects on the scales {scales} cannot share an axis. Plot each apart.")
    ax, rows = _listed(ax, table.index)
    ax.axvline(int(is_ratio := scales[0].endswith("ratio")), **_GUIDE)
    if is_ratio:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(
            lambda x, _: f"{x:g}" if np.ptp(np.log10(ax.get_xlim())) < 1 else ""
        )
    # An unbounded interval runs to the edge of the plot.
    ends = table[["low", "high", "value"]].to_numpy(float)
    reach = 2 * np.abs(ends[np.isfinite(ends)]).max()
    ax.hlines(rows, *ends[:, :2].clip(-reach, reach).T, color=CONTROL, linewidth=2)
    ax.plot(table["value"], rows, "o", color=CONTROL)
    ax.set_xlabel(f"Effect ({scales[0].replace('_', ' ')})")
    return ax


def _list_height(labels: list[str]) -> float:
    """The inches that a plot needs for one row beside each of these labels."""
    return 1.0 + float(_row_heights(labels).sum())


def _row_heights(labels: list[str]) -> NDArray[np.float64]:
    return np.array([0.23 + 0.16 * text.count("\n") for text in labels])


def _listed(ax: Axes | None, names: pd.Index[str]) -> tuple[Axes, NDArray[np.float64]]:
    labels = [label(name, 28) for name in names]
    heights = _row_heights(labels)
    rows = heights.cumsum() - heights / 2
    ax = axes(ax, _list_height(labels))
    ax.set_yticks(rows, labels)
    ax.set_ylim(heights.sum() + 0.03, -0.03)
    return ax, rows


def curve(table: pd.DataFrame, outcome: str, is_dose: bool, ax: Axes | None = None) -> Axes:
    """Each `value` from `low` to `high`: a line in a band for many doses, and else points."""
    ax = axes(ax)
    table = table.sort_index() if is_dose else table
    places = table.index.to_list() if is_dose else list(range(len(table)))
    if is_dose and len(table) >= _LEAST_FOR_A_LINE:
        ax.fill_between(places, table["low"], table["high"], color=CONTROL, alpha=0.2, linewidth=0)
        ax.plot(places, table["value"], color=CONTROL)
    else:
        ax.vlines(places, table["low"], table["high"], color=CONTROL, linewidth=2)
        ax.plot(places, table["value"], "o", color=CONTROL)
        ax.margins(x=0.15)
    if not is_dose:
        names = [label(level, 16) for level in table.index]
        ax.set_xticks(places, names, rotation=90 * (len(table) > 6))
    ax.set(xlabel=label(table.index.name, 70), ylabel=label(f"Mean {outcome} if everyone got it"))
    return ax


def effects_along(table: pd.DataFrame, outcome: str, is_number: bool, ax: Axes | None) -> Axes:
    """The effect by the levels or values of a column."""
    ax = curve(table, outcome, is_number, ax)
    ax.axhline(0, **_GUIDE)
    ax.set_ylabel(label(f"Effect on {outcome}"))
    return ax


def qini(curves: pd.DataFrame, outcome: str, ax: Axes | None = None) -> Axes:
    """The gain by the share of rows that is treated, `targeted` and at `random`."""
    ax = axes(ax)
    ax.plot(curves["targeted"], color=TREATED, label="most predicted benefit first")
    ax.plot(curves["random"], color=MUTED, linestyle="--", label="at random")
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.set(xlabel="Share of rows treated", ylabel=label(f"Gain in {outcome} per row"))
    ax.legend(frameon=False)
    return ax


def risk_curves(
    table: pd.DataFrame, treatment: str, names: tuple[str, str], ax: Axes | None = None
) -> Axes:
    """Each `arm`'s `risk` by `time` as steps, in a band from `low` to `high`; the control first."""
    ax = axes(ax)
    arms = table.groupby("arm", sort=False)
    for (arm, own), colour in zip(arms, (CONTROL, TREATED), strict=True):
        shown = own.iloc[np.unique(np.linspace(0, len(own) - 1, _MOST_STEPS).round().astype(int))]
        time, risk, low, high = shown[["time", "risk", "low", "high"]].to_numpy().T
        ax.fill_between(time, low, high, step="post", color=colour, alpha=0.2, linewidth=0)
        ax.step(time, risk, where="post", color=colour, label=" " + label(f"{treatment} = {arm}"))
    ax.yaxis.set_major_formatter(lambda risk, _: f"{100 * risk:.6g}%")
    ax.set(xlabel=label(names[0], 70), ylabel=label(names[1]), xlim=(0, None), ylim=(0, None))
    ax.legend(loc="upper left", frameon=False, reverse=True)
    return ax


def event_study(events: pd.DataFrame, outcome: str, ax: Axes | None = None) -> Axes:
    """Each `value` with its interval, and any simultaneous band, by periods since treatment."""
    ax = axes(ax)
    if "band_low" in events:
        band = events["band_low"], events["band_high"]
        name = "band for all periods at once"
        ax.vlines(events.index, *band, label=name, color=MUTED, alpha=0.3, linewidth=5)
        ax.legend(**_ABOVE)
    if np.isinf(events["low"]).any():
        ax.set_title("The intervals are unbounded, and not drawn", fontsize="medium")
    ax.axhline(0, **_GUIDE)
    ax.axvline(-0.5, linestyle=":", **_GUIDE)
    is_after = events.index >= 0
    for part, colour in ((events[~is_after], CONTROL), (events[is_after], TREATED)):
        bounded = part[np.isfinite(part["low"])]
        ax.vlines(bounded.index, bounded["low"], bounded["high"], color=colour)
        ax.plot(part.index, part["value"], "o", color=colour, markersize=4)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Periods since treatment", ylabel=label(f"Effect on {outcome}"))
    return ax


def paths(table: pd.DataFrame, start: int, outcome: str, ax: Axes | None = None) -> Axes:
    """The `treated` and `synthetic` outcomes; `start` is the position of the first treated row."""
    ax, x = _timeline(ax, table.index, start)
    ax.plot(x, table["treated"], color=TREATED, label="treated")
    ax.plot(x, table["synthetic"], color=CONTROL, linestyle="--", label="synthetic")
    ax.set_ylabel(label(outcome))
    ax.legend(frameon=False)
    return ax


def placebo_gaps(
    gap: pd.Series[float], placebos: pd.DataFrame, start: int, outcome: str, ax: Axes | None = None
) -> Axes:
    """The treated units' gap over those of the placebos, which have a column each."""
    ax, x = _timeline(ax, gap.index, start)
    ax.axhline(0, **_GUIDE)
    lines = ax.plot(x, placebos.to_numpy(), color=MUTED, alpha=0.3, linewidth=0.7)
    (own,) = ax.plot(x, gap.to_numpy(), color=TREATED, linewidth=2)
    ax.set_ylabel(label(f"Gap in {outcome}"))
    ax.legend([own, lines[0]], ["treated", "placebos"], frameon=False)
    return ax


def _timeline(ax: Axes | None, times: pd.Index[Any], start: int) -> tuple[Axes, Any]:
    """Axes with the start marked, and where each time lies on them."""
    ax = axes(ax)
    if times.dtype.kind in "iuf":
        x = times.to_numpy(float)
        ax.locator_params(axis="x", integer=times.dtype.kind != "f")
    else:
        x, step = np.arange(len(times)), -(-len(times) // _MOST_TICKS)
        ax.set_xticks(x[::step], [label(time, 12) for time in times.astype(str)[::step]])
    ax.axvline(x[start - 1 : start + 1].mean(), linestyle=":", **_GUIDE)
    ax.set_xlabel(label(times.name))
    return ax, x


def bin_means(x: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """The mean x and y in up to 20 bins of about equal size. Equal values share a bin.

    >>> bin_means(np.array([0, 0, 1]), np.array([1, 3, 5]), np.ones(3))
    (array([0., 1.]), array([2., 5.]))
    """
    edges = np.unique(x)
    if len(edges) > _BINS:
        edges = np.quantile(x, np.arange(_BINS) / _BINS)
    bins = np.searchsorted(edges, x, side="right")
    total, xs, ys = (np.bincount(bins, weight * values) for values in (1, x, y))
    return xs[total > 0] / total[total > 0], ys[total > 0] / total[total > 0]


def stage(x: Array, y: Array, weight: Array, names: tuple[str, str], ax: Axes | None) -> Axes:
    """Binned means of two centred columns, with their least-squares line."""
    ax = axes(ax)
    xs, ys = bin_means(x, y, weight)
    slope = (weight * x) @ y / (weight @ x**2)
    ax.axhline(0, **_GUIDE)
    ax.plot(xs[[0, -1]], slope * xs[[0, -1]], color=TREATED)
    ax.plot(xs, ys, "o", color=CONTROL)
    ax.set(xlabel=label(names[0], 70), ylabel=label(names[1]))
    return ax


def discontinuity(
    means: Sequence[tuple[Array, Array]],
    fits: Sequence[tuple[Array, Array]],
    names: tuple[str, str],
    ax: Axes | None,
) -> Axes:
    """Each side's binned means and fitted curve, the left first. Curves start at the cutoff."""
    ax = axes(ax)
    for points, curve, colour in zip(means, fits, (CONTROL, TREATED), strict=True):
        ax.plot(*points, "o", color=colour, alpha=0.6, markersize=4)
        ax.plot(*curve, color=colour, linewidth=2)
    ax.axvline(fits[0][0][0], linestyle="--", **_GUIDE)
    ax.set(xlabel=label(names[0], 70), ylabel=label(names[1]))
    return ax
