"""D-separation: open paths, minimal separators and implied independencies.

A path is open given a set when no non-collider on it is in the set, and every collider is in the
set or has a descendant there. Two sets of nodes are d-separated when no path between them is open,
and are then conditionally independent in every distribution that the graph allows (Pearl 1988).

`bayes_ball` follows all open paths at once, in linear time, by visiting each node at most once from
each side (Shachter 1998). A minimal separator is two such searches (van der Zander, Liśkiewicz and
Textor 2019), and all of them are listed with polynomial delay (after Takata 2010).
"""

from collections.abc import Container, Iterable, Iterator, Sequence, Set

from causalgraph.graph.dag import Dag

Visit = tuple[str, bool]  # a node, and whether the path came into it along an arrow
Independence = tuple[str, str, tuple[str, ...]]  # two nodes, and the set that separates them


def bayes_ball(
    dag: Dag,
    sources: Iterable[str],
    blocking: Container[str],
    open_colliders: Container[str],
    within: Container[str] | None = None,
) -> dict[Visit, Visit | None]:
    """Every visit on a path from `sources`, nearest first, with the visit before it.

    A path stops at a non-collider in `blocking` and at a collider not in `open_colliders`. It
    follows an arrow only into nodes `within`.
    """
    parents, children = dag.parents, dag.children
    within = parents if within is None else within
    before: dict[Visit, Visit | None] = {(source, False): None for source in sorted(sources)}
    queue = list(before)
    for visit in queue:
        node, entered = visit
        passable = node not in blocking or before[visit] is None
        if node in open_colliders if entered else passable:
            for parent in parents[node]:
                if (step := (parent, False)) not in before:
                    before[step] = visit
                    queue.append(step)
        if passable:
            for child in children[node]:
                if child in within and (step := (child, True)) not in before:
                    before[step] = visit
                    queue.append(step)
    return before


def reachable(
    dag: Dag,
    sources: Iterable[str],
    blocking: Container[str],
    open_colliders: Container[str],
    within: Container[str] | None = None,
) -> set[str]:
    """The nodes that `bayes_ball` visits."""
    return {node for node, _ in bayes_ball(dag, sources, blocking, open_colliders, within)}


def d_connected(dag: Dag, sources: Iterable[str], given: Set[str]) -> set[str]:
    """The nodes that an open path joins to `sources`."""
    return reachable(dag, sources, given, given)


def open_path(dag: Dag, a: Set[str], b: Set[str], given: Set[str]) -> list[str]:
    """A shortest open path from `a` to `b`; empty if they are d-separated."""
    before = bayes_ball(dag, a, given, dag.ancestors(given), dag.ancestors({*a, *b, *given}))
    visit = next((visit for visit in before if visit[0] in b), None)
    path = []
    while visit:
        path.append(visit[0])
        visit = before[visit]
    return path[::-1]


def colliders(dag: Dag, path: Sequence[str]) -> list[str]:
    """The nodes at which two arrows of the path meet head to head."""
    return [
        node
        for left, node, right in zip(path, path[1:], path[2:], strict=False)
        if left in dag.parents[node] and right in dag.parents[node]
    ]


def minimal_separator(
    dag: Dag, near: Set[str], far: Set[str], allowed: Set[str], given: Set[str] = frozenset()
) -> set[str] | None:
    """The minimal set of `allowed` nodes that, with `given`, separates `near` from `far`.

    Of all such sets it is the closest to `near`. If there is none, the result is None.
    """
    ends = near | far
    # Only these ancestors can help, and among them every collider counts as open.
    relevant = dag.ancestors(ends | given)
    blocking = relevant.intersection(allowed).union(given) - ends
    around = reachable(dag, near, blocking, relevant, relevant)
    if not around.isdisjoint(far):
        return None
    blocking &= around | given
    return blocking and (blocking & reachable(dag, far, blocking, relevant, relevant)) - given


def minimal_separators(
    dag: Dag, near: Set[str], far: Set[str], allowed: Set[str], given: Set[str] = frozenset()
) -> Iterator[set[str]]:
    """Every minimal separator once, lazily.

    Any other than the closest to `near` lacks some first member of it. Each branch bars one
    member and insists on those before it, so no two branches share a separator.
    """
    furthest = minimal_separator(dag, far, near, allowed, given) or set()

    def branches(
        found: Set[str], usable: Set[str], kept: Set[str]
    ) -> Iterator[tuple[Set[str], Set[str]]]:
        for node in sorted(found - kept - furthest):
            yield usable - {node}, kept
            kept = kept | {node}

    stack: list[Iterator[tuple[Set[str], Set[str]]]] = [iter([(allowed, set())])]
    while stack:
        if (branch := next(stack[-1], None)) is None:
            stack.pop()
            continue
        usable, kept = branch
        found = minimal_separator(dag, near, far, usable, given)
        if found is not None and kept <= found:
            yield found
            stack.append(branches(found, usable, kept))


def independencies(
    dag: Dag, involving: Set[str], among: Set[str], minimal: bool
) -> Iterator[Independence]:
    """A separator for each pair `among` some nodes that has one, and a node of `involving`.

    Unless it must be `minimal`, it is the later node's parents (the local Markov property).
    """
    rank = {node: index for index, node in enumerate(dag.order())}
    for a in involving:
        for b in set(among).difference(dag.parents[a], dag.children[a]):
            if b not in involving or a < b:
                later, earlier = (a, b) if rank[a] > rank[b] else (b, a)
                parents = set(dag.parents[later])
                search = minimal or not parents <= among
                given = minimal_separator(dag, {later}, {earlier}, among) if search else parents
                if given is not None:
                    yield min(a, b), max(a, b), tuple(sorted(given))
