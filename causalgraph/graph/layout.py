"""Where each node and arrow goes: at the graph's own positions, or in layers from left to right.

The layered layout is that of Sugiyama, Tagawa and Toda (1981), with the refinements of Gansner and
others (1993): give each node a column, order the columns to avoid crossings, and level the arrows.
"""

import math
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, combinations, pairwise

from causalgraph.graph.dag import UNNAMED, Dag
from causalgraph.graph.drawing import STYLES, Arrow, Box, Scene

FRAMED_FROM = 7  # this many nodes with the same arrows share one frame, and one set of arrows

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
