"""A graph's drawing, in pixels with y pointing down: its layout, as SVG or on matplotlib axes.

Nodes go at the graph's own positions, or else in layers from left to right. The layered layout is
that of Sugiyama, Tagawa and Toda (1981), with the refinements of Gansner and others (1993): give
each node a column, order the columns to avoid crossings, and level the arrows.
"""

from __future__ import annotations

import math
import textwrap
import unicodedata
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate, combinations, pairwise
from typing import TYPE_CHECKING, NamedTuple

from causalgraph.display import ACCENT, CONTROL, MUTED, TREATED
from causalgraph.graph.dag import UNNAMED, Dag

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARGIN = 10
CORNER_RADIUS = 7
FONT_SIZE = 13
LINE_HEIGHT = 16
INK = "#222222"
ARROW_INK = "#555555"
FRAMED_FROM = 7  # this many nodes with the same arrows share one frame, and one set of arrows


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

    def to_svg(self) -> str:
        """One element with no ids, style sheets or links, so that several can share a page."""
        corner, size = self.bounds(MARGIN)
        dashes = {True: ' stroke-dasharray="5 4"', False: ""}

        def xy(point: complex) -> str:
            return 'x="{:.1f}" y="{:.1f}"'.format(*_pair(point - corner))

        def listed(points: list[complex]) -> str:
            return " ".join("{:.1f},{:.1f}".format(*_pair(point - corner)) for point in points)

        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="Causal graph" '
            f'width="{size.real:.0f}" height="{size.imag:.0f}" '
            f'viewBox="0 0 {size.real:.0f} {size.imag:.0f}" style="max-width: 100%; height: auto" '
            f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_SIZE}" '
            'text-anchor="middle">',
            '<rect width="100%" height="100%" fill="#FFFFFF"/>',
        ]
        for arrow in self.arrows:
            parts.append(
                f'<path d="M{listed(arrow.points[:1])} C{listed(arrow.points[1:])}" fill="none" '
                f'stroke="{ARROW_INK}"{dashes[arrow.dashed]}/>'
                f'<polygon points="{listed(arrow.head())}" fill="{ARROW_INK}"/>'
            )
        for box in self.boxes:
            style = STYLES[box.role]
            title = f"<title>{escape(box.name)}</title>" if box.name else ""
            texts = (
                f'<text {xy(at)} fill="{INK}">{escape(line)}</text>' for line, at in box.texts()
            )
            parts.append(
                f'<g class="{box.role}">{title}<rect {xy(box.corner)} width="{box.size.real:.1f}" '
                f'height="{box.size.imag:.1f}" rx="{CORNER_RADIUS}" fill="{style.fill}" '
                f'stroke="{style.stroke}"{dashes[style.dashed]}/>{"".join(texts)}</g>'
            )
        return "\n".join([*parts, "</svg>"])

    def plot(self, ax: Axes | None) -> Axes:
        """Draw on the caller's axes, or on new ones of the scene's size."""
        from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
        from matplotlib.path import Path

        from causalgraph.display.plots import axes

        corner, size = self.bounds(MARGIN)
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
        for arrow in self.arrows:
            codes = [Path.MOVETO] + [Path.CURVE4] * (len(arrow.points) - 1)
            curve = Path([_pair(point) for point in arrow.points], codes)
            line = "--" if arrow.dashed else "-"
            ax.add_artist(PathPatch(curve, fill=False, ec=ARROW_INK, lw=width, ls=line))
            ax.add_artist(Polygon([_pair(point) for point in arrow.head()], fc=ARROW_INK, lw=0))
        for box in self.boxes:
            style = STYLES[box.role]
            shape = f"round,pad=0,rounding_size={CORNER_RADIUS}"
            patch = FancyBboxPatch(_pair(box.corner), *_pair(box.size), boxstyle=shape)
            patch.set(fc=style.fill, ec=style.stroke, lw=width, ls="--" if style.dashed else "-")
            ax.add_artist(patch)
            for line, at in box.texts():
                font = FONT_SIZE * points_per_pixel
                ax.text(*_pair(at), line, ha="center", size=font, color=INK, parse_math=False)
        return ax


def _width(line: str) -> float:
    """A generous guess, since the reader's font is unknown."""

    def ems(letter: str) -> float:
        if unicodedata.east_asian_width(letter) in "WF" or letter in "mwMW@%":
            return 1
        return 0.36 if letter in "fijlrtI .,:;'()" else 0.74 if letter.isupper() else 0.64

    return math.ceil(FONT_SIZE * sum(map(ems, line)))


def _pair(point: complex) -> tuple[float, float]:
    return point.real, point.imag


Positions = Mapping[str, tuple[float, float]]
Links = dict[Box, list[Box]]  # to a box's neighbours in the next column, or in the one before


def lay_out(dag: Dag, role_of: Mapping[str, str], positions: Positions) -> Scene:
    """The graph's drawing, with a key to its colours."""
    names = [name for name in dag.parents if not name.startswith(UNNAMED)]
    boxes = {name: Box.labelled(name, role_of.get(name, "other")) for name in names}
    placed = len(set(positions.values())) == len(boxes) > 1
    scene = _at_positions(dag, boxes, positions) if placed else _in_layers(dag, boxes)
    corner, size = scene.bounds()
    cursor = corner + 1j * (size.imag + 36)
    for role in STYLES:
        if role in role_of.values():
            size = Box.labelled(role, role).size - 12
            scene.boxes.append(Box(role, 14 + 14j, cursor + 7))
            scene.boxes.append(Box("key", size, cursor + 16 + size.real / 2, lines=(role,)))
            cursor += size.real + 28
    return scene


def _at_positions(dag: Dag, boxes: dict[str, Box], positions: Positions) -> Scene:
    """Keep the drawing's shape, enlarged until no boxes touch."""
    points = {name: complex(*positions[name]) for name in boxes}
    span = max(abs(a - b) for a, b in combinations(points.values(), 2))
    needed = max(
        1 / Box("", boxes[a].size + boxes[b].size + 64 + 48j).reach(points[a] - points[b])
        for a, b in combinations(boxes, 2)
    )
    scale = min(max(needed, 480 / span), 4000 / span)
    for name, box in boxes.items():
        box.centre = (points[name] - points[min(boxes)]) * scale
    scene = Scene(list(boxes.values()))
    for name, box in boxes.items():
        for child in dag.children[name]:
            scene.arrows.append(Arrow(_arc(box, boxes[child], scene.boxes, bend=0), dashed=False))
    for a, b in (ends for name, ends in dag.children.items() if name not in boxes):
        start, near, far, end = _arc(boxes[a], boxes[b], scene.boxes, bend=0.3)
        # Two halves, each from the middle to one end, so that both ends have a head.
        middle, along = (start + 3 * near + 3 * far + end) / 8, (far + end - start - near) / 8
        scene.arrows.append(Arrow([middle, middle + along, (far + end) / 2, end], dashed=True))
        scene.arrows.append(Arrow([middle, middle - along, (near + start) / 2, start], dashed=True))
    return scene


def _arc(source: Box, target: Box, boxes: list[Box], bend: float) -> list[complex]:
    """A curve from border to border, bent further if that keeps it clear of other boxes."""
    chord = target.centre - source.centre
    middle = source.centre + chord / 2
    nearby = [
        box
        for box in boxes
        if abs(box.centre - middle) < abs(chord) / 2 and box is not source and box is not target
    ]

    def curve(bend: float) -> list[complex]:
        pull = middle - 1j * bend * chord
        start, end = (
            box.centre + (pull - box.centre) / (box.reach(pull - box.centre) or 1)
            for box in (source, target)
        )
        return [start, (start + 2 * pull) / 3, (end + 2 * pull) / 3, end]

    for a, b, c, d in map(curve, (bend, bend + 0.2, -bend - 0.2, bend + 0.4, -bend - 0.4)):
        samples = (
            (1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t**3 * d
            for t in (step / 20 for step in range(1, 20))
        )
        if all(box.reach(point - box.centre) > 1.1 for point in samples for box in nearby):
            return [a, b, c, d]
    return curve(bend)


def _in_layers(dag: Dag, boxes: dict[str, Box]) -> Scene:
    """The layered layout. A hidden common cause is a point, with a dashed arrow to each effect."""
    twins = defaultdict(list)
    for name in dag.parents:
        twins[tuple(dag.parents[name]), tuple(dag.children[name]), name in boxes].append(name)
    units: list[list[str]] = []
    for names in twins.values():
        units += [names] if len(names) >= FRAMED_FROM else [[name] for name in names]
    members = {names[0]: [boxes[name] for name in names if name in boxes] for names in units}
    outlines = {name: _outline(group) for name, group in members.items()}
    edges = [(a, b) for a in members for b in dag.children[a] if b in members]
    merged = Dag.from_edges(members, edges, ())
    rank = _ranks(merged)

    scene, top = Scene(), 0.0
    for component in sorted(merged.components(), key=len, reverse=True):
        columns, before, after = _columns(merged, component, rank, outlines)
        columns = _uncrossed(columns, before, after)
        top = _arrange(columns, before, after, top) + (28 if len(component) > 1 else 14)
        scene.arrows += _routes(columns, before, after)
    for name, outline in outlines.items():
        if outline.role == "frame":
            scene.boxes.append(outline)
            for box in members[name]:
                box.centre += outline.corner
        scene.boxes += members[name]
    return scene


def _outline(members: list[Box]) -> Box:
    """What arrows attach to: a node's own box, a frame around several, or a hidden point."""
    if len(members) < 2:
        return members[0] if members else Box("hidden", 0j)
    cell = complex(max(b.size.real for b in members), max(b.size.imag for b in members)) + 6 + 6j
    across = max(1, round(math.sqrt(len(members) * cell.imag / cell.real)))
    down = math.ceil(len(members) / across)
    for number, box in enumerate(members):
        column, row = divmod(number, down)
        box.size = cell - 6 - 6j
        box.centre = complex(cell.real * column, cell.imag * row) + cell / 2 + 5 + 5j
    return Box("frame", complex(cell.real * (column + 1), cell.imag * down) + 10 + 10j)


def _ranks(dag: Dag) -> dict[str, int]:
    """Each node's column: after its causes, and later still if that makes the arrows shorter."""
    rank: dict[str, int] = {}
    for node in dag.order():
        rank[node] = 1 + max((rank[parent] for parent in dag.parents[node]), default=-1)
    for node in reversed(rank):
        if len(dag.children[node]) >= max(1, len(dag.parents[node])):
            rank[node] = min(rank[child] for child in dag.children[node]) - 1
    return rank


def _columns(
    dag: Dag, nodes: list[str], rank: dict[str, int], boxes: dict[str, Box]
) -> tuple[list[list[Box]], Links, Links]:
    """The boxes by column, with a bend wherever an arrow passes one, and their links."""
    columns: Mapping[int, list[Box]] = defaultdict(list)
    before: Links = defaultdict(list)
    after: Links = defaultdict(list)
    for node in nodes:
        columns[rank[node]].append(boxes[node])
        for child in dag.children[node]:
            bends = {number: Box("bend", 0j) for number in range(rank[node] + 1, rank[child])}
            for number, bend in bends.items():
                columns[number].append(bend)
            for a, b in pairwise([boxes[node], *bends.values(), boxes[child]]):
                after[a].append(b)
                before[b].append(a)
    return [columns[number] for number in sorted(columns)], before, after


def _sweeps(columns: list[list[Box]]) -> int:
    """How many times to pass over the columns and back: fewer for a vast drawing."""
    return max(1, min(8, 100_000 // sum(map(len, columns))))


def _uncrossed(columns: list[list[Box]], before: Links, after: Links) -> list[list[Box]]:
    """The order with the fewest crossings that sweeps of the barycentre method find."""
    place = {box: row for column in columns for row, box in enumerate(column)}

    def barycentre(box: Box, links: Links) -> float:
        return sum(place[each] for each in links[box]) / len(links[box])

    def crossings(boxes: list[Box], links: Links) -> int:
        count, ends = 0, list[int]()
        for box in boxes:
            for end in sorted(place[each] for each in links[box]):
                count += len(ends) - bisect_right(ends, end)
                insort(ends, end)
        return count

    def transpose(column: list[Box]) -> None:
        for row in range(len(column) - 1):
            a, b = column[row : row + 2]
            loss = sum(
                (place[x] > place[y]) - (place[x] < place[y])
                for links in (before, after)
                for x in links[a]
                for y in links[b]
            )
            if loss >= 0:
                column[row : row + 2], place[a], place[b] = (b, a), row + 1, row

    orders = []
    for links, step in [(before, 1), (after, -1)] * _sweeps(columns):
        for column in columns[::step]:
            movers = sorted(
                (barycentre(box, links), place[box], box) for box in column if links[box]
            )
            column[:] = [movers.pop(0)[2] if links[box] else box for box in column]
            place.update((box, row) for row, box in enumerate(column))
        for column in columns * (3 if len(place) < 1_000 else 0):
            transpose(column)
        count = sum(crossings(column, after) for column in columns)
        orders.append((count, [list(column) for column in columns]))
    return min(orders, key=lambda order: order[0])[1]


def _arrange(columns: list[list[Box]], before: Links, after: Links, top: float) -> float:
    """Set the columns side by side, with boxes level with their neighbours; give the bottom."""
    y = {box: 0.0 for column in columns for box in column}
    for column in (columns + columns[::-1]) * _sweeps(columns):
        neighbours = [before[box] + after[box] or [box] for box in column]
        wanted = [sum(y[each] for each in near) / len(near) for near in neighbours]
        y.update(zip(column, _spread(column, wanted), strict=True))
    y = _straightened(columns, after, y)
    left, shift = 0.0, top - min(y[box] - box.size.imag / 2 for box in y)
    for column in columns:
        width = max(box.size.real for box in column)
        for box in column:
            box.centre = complex(left + width / 2, y[box] + shift)
        left += width + min(56 + 3 * len(column), 160)
    return max(box.centre.imag + box.size.imag / 2 for box in y)


def _spread(column: list[Box], wanted: list[float]) -> list[float]:
    """The heights nearest to those wanted at which no boxes overlap (pool adjacent violators)."""
    offsets = list(accumulate((_gap(a, b) for a, b in pairwise(column)), initial=0.0))
    pools: list[tuple[float, int]] = []
    for height, offset in zip(wanted, offsets, strict=True):
        total, count = height - offset, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            more, others = pools.pop()
            total, count = total + more, count + others
        pools.append((total, count))
    starts = (total / count for total, count in pools for _ in range(count))
    return [start + offset for start, offset in zip(starts, offsets, strict=True)]


def _straightened(columns: list[list[Box]], after: Links, y: dict[Box, float]) -> dict[Box, float]:
    """Heights at which long arrows run level: the mean of pushing boxes down and of pushing up."""
    level: Links = defaultdict(list)
    for column in columns:
        lowest = -math.inf
        for a, b in ((bend, after[bend][0]) for bend in column if bend.role == "bend"):
            if b.role == "bend" and y[b] > lowest:  # links that cross cannot both be level
                level[a].append(b)
                level[b].append(a)
                lowest = y[b]
    pushed = {sign: {box: sign * height for box, height in y.items()} for sign in (1, -1)}
    for sign, depth in pushed.items():
        for column in (columns + columns[::-1]) * _sweeps(columns):
            above = None
            for box in column[::sign]:
                least = depth[above] + _gap(above, box) if above else depth[box]
                depth[box] = max(depth[box], least, *(depth[each] for each in level[box]))
                above = box
    return {box: (pushed[1][box] - pushed[-1][box]) / 2 for box in y}


def _gap(a: Box, b: Box) -> float:
    return (a.size.imag + b.size.imag) / 2 + (12 if a.role == b.role == "bend" else 20)


def _routes(columns: list[list[Box]], before: Links, after: Links) -> list[Arrow]:
    """Join links between neighbouring columns into arrows, with their heads spread apart."""
    half_width = {}
    for column in columns:
        half_width.update(dict.fromkeys(column, max(box.size.real for box in column) / 2))
    arrows = []
    for source, target in ((a, b) for a in half_width if a.role != "bend" for b in after[a]):
        points, box = [source.centre + source.size.real / 2], source
        while True:
            rivals = sorted(before[target], key=lambda rival: rival.centre.imag)
            pitch = min(9, target.size.imag * 0.8 / len(rivals))
            level = target.centre + 1j * pitch * (rivals.index(box) - (len(rivals) - 1) / 2)
            # Curves stay in the gap between columns, where no box can be in their way.
            leave, enter = box.centre + half_width[box], level - half_width[target] - 8
            pull = (enter - leave).real / 2
            if box.role == "hidden":
                points = [leave + 12, complex(leave.real + 12, enter.imag), enter - pull, enter]
            else:
                points += [leave] * 3 + [leave + pull, enter - pull, enter]
            if target.role != "bend":
                break
            box, target = target, after[target][0]
        points += [enter, enter, level - target.size.real / 2 - 1]
        arrows.append(Arrow(points, dashed=source.role == "hidden"))
    return arrows
