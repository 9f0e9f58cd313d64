"""The shapes of a graph's drawing, in pixels with y pointing down, as SVG or on matplotlib axes."""

from __future__ import annotations

import math
import textwrap
import unicodedata
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from causalgraph.display.axes import ACCENT, CONTROL, MUTED, TREATED, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARGIN = 10
CORNER_RADIUS = 7
FONT_SIZE = 13
LINE_HEIGHT = 16
INK = "#222222"
ARROW_INK = "#555555"


class Style(NamedTuple):
    """How the nodes of one role look."""

    fill: str
    stroke: str
    dashed: bool = False


STYLES = {
    "treatment": Style("#FBDFC8", TREATED),
    "outcome": Style("#CFE5F4", CONTROL),
    "adjusted": Style("#D3F0E6", ACCENT),
    "mediator": Style("#F4DFEB", "#CC79A7"),
    "instrument": Style("#FBF0C8", "#B88600"),
    "unmeasured": Style("#FFFFFF", MUTED, dashed=True),
    "other": Style("#FFFFFF", MUTED),
    "key": Style("none", "none"),
    "frame": Style("#F6F6F6", "#BBBBBB"),
}


@dataclass(eq=False)
class Box:
    """A rounded rectangle with centred text. Points are complex numbers, x + yj."""

    role: str
    size: complex
    centre: complex = 0j
    name: str = ""
    lines: tuple[str, ...] = ()

    @classmethod
    def labelled(cls, name: str, role: str) -> Box:
        lines = tuple(textwrap.wrap(name, 24, max_lines=4, placeholder="…"))
        size = complex(max(map(_width, lines)) + 20, LINE_HEIGHT * len(lines) + 12)
        return cls(role, size, name=name, lines=lines)

    @property
    def corner(self) -> complex:
        return self.centre - self.size / 2

    def texts(self) -> list[tuple[str, complex]]:
        """Each line, with the middle of its baseline."""
        first = FONT_SIZE * 0.35 - LINE_HEIGHT * (len(self.lines) - 1) / 2
        return [
            (line, self.centre + 1j * (first + LINE_HEIGHT * index))
            for index, line in enumerate(self.lines)
        ]

    def reach(self, offset: complex) -> float:
        """How far an offset from the centre goes, where 1 is just outside the border."""
        return max(
            abs(offset.real) / (self.size.real / 2 + 2), abs(offset.imag) / (self.size.imag / 2 + 2)
        )


class Arrow(NamedTuple):
    """Cubic Bézier pieces (a start, then three points each), with a head at the end."""

    points: list[complex]
    dashed: bool

    def head(self) -> list[complex]:
        tip = self.points[-1]
        back = (self.points[-2] - tip) / (abs(self.points[-2] - tip) or 1)
        return [tip, tip + back * (9 + 3.5j), tip + back * (9 - 3.5j)]


@dataclass
class Scene:
    """Everything to draw."""

    boxes: list[Box] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)

    def bounds(self, margin: float = 0) -> tuple[complex, complex]:
        """The top left corner, and the size."""
        points = [box.corner + step * box.size for box in self.boxes for step in (0, 1)]
        points += [point for arrow in self.arrows for point in arrow.points]
        xs, ys = [point.real for point in points], [point.imag for point in points]
        corner = complex(min(xs) - margin, min(ys) - margin)
        return corner, complex(max(xs) + margin, max(ys) + margin) - corner


def _width(line: str) -> float:
    """A generous guess, since the reader's font is unknown."""

    def ems(letter: str) -> float:
        if unicodedata.east_asian_width(letter) in "WF" or letter in "mwMW@%":
            return 1
        return 0.36 if letter in "fijlrtI .,:;'()" else 0.74 if letter.isupper() else 0.64

    return math.ceil(FONT_SIZE * sum(map(ems, line)))


def to_svg(scene: Scene) -> str:
    """One element with no ids, style sheets or links, so that several can share a page."""
    corner, size = scene.bounds(MARGIN)
    dashes = {True: ' stroke-dasharray="5 4"', False: ""}

    def xy(point: complex) -> str:
        return 'x="{:.1f}" y="{:.1f}"'.format(*_pair(point - corner))

    def listed(points: list[complex]) -> str:
        return " ".join("{:.1f},{:.1f}".format(*_pair(point - corner)) for point in points)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="Causal graph" '
        f'width="{size.real:.0f}" height="{size.imag:.0f}" '
        f'viewBox="0 0 {size.real:.0f} {size.imag:.0f}" style="max-width: 100%; height: auto" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_SIZE}" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="#FFFFFF"/>',
    ]
    for arrow in scene.arrows:
        parts.append(
            f'<path d="M{listed(arrow.points[:1])} C{listed(arrow.points[1:])}" fill="none" '
            f'stroke="{ARROW_INK}"{dashes[arrow.dashed]}/>'
            f'<polygon points="{listed(arrow.head())}" fill="{ARROW_INK}"/>'
        )
    for box in scene.boxes:
        style = STYLES[box.role]
        title = f"<title>{escape(box.name)}</title>" if box.name else ""
        texts = (f'<text {xy(at)} fill="{INK}">{escape(line)}</text>' for line, at in box.texts())
        parts.append(
            f'<g class="{box.role}">{title}<rect {xy(box.corner)} width="{box.size.real:.1f}" '
            f'height="{box.size.imag:.1f}" rx="{CORNER_RADIUS}" fill="{style.fill}" '
            f'stroke="{style.stroke}"{dashes[style.dashed]}/>{"".join(texts)}</g>'
        )
    return "\n".join([*parts, "</svg>"])


def plot(scene: Scene, ax: Axes | None) -> Axes:
    """Draw on the caller's axes, or on new ones of the scene's size."""
    from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
    from matplotlib.path import Path

    corner, size = scene.bounds(MARGIN)
    if ax is None:
        ax = axes(None)
        inches = size / max(96, size.real / 24, size.imag / 24)
        ax.figure.figure.set_size_inches(inches.real + 0.1, inches.imag + 0.1)
        ax.figure.figure.set_layout_engine("none")
        ax.set_position((0, 0, 1, 1))
    ax.set(xlim=(corner.real, (corner + size).real), ylim=((corner + size).imag, corner.imag))
    ax.set_aspect("equal")
    ax.set_axis_off()
    # Text is sized in points, so it must be scaled as the shapes are.
    points_per_pixel = (
        ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * 72 / size.real
    )
    width = min(1, points_per_pixel * 1.1)
    for arrow in scene.arrows:
        codes = [Path.MOVETO] + [Path.CURVE4] * (len(arrow.points) - 1)
        curve = Path([_pair(point) for point in arrow.points], codes)
        line = "--" if arrow.dashed else "-"
        ax.add_artist(PathPatch(curve, fill=False, ec=ARROW_INK, lw=width, ls=line))
        ax.add_artist(Polygon([_pair(point) for point in arrow.head()], fc=ARROW_INK, lw=0))
    for box in scene.boxes:
        style = STYLES[box.role]
        shape = f"round,pad=0,rounding_size={CORNER_RADIUS}"
        patch = FancyBboxPatch(_pair(box.corner), *_pair(box.size), boxstyle=shape)
        patch.set(fc=style.fill, ec=style.stroke, lw=width, ls="--" if style.dashed else "-")
        ax.add_artist(patch)
        for line, at in box.texts():
            font = FONT_SIZE * points_per_pixel
            ax.text(*_pair(at), line, ha="center", size=font, color=INK, parse_math=False)
    return ax


def _pair(point: complex) -> tuple[float, float]:
    return point.real, point.imag
