"""Formulas against the exact distributions of small random models with hidden nodes."""

import random
import re
from itertools import combinations, permutations, product

import networkx as nx
import numpy as np
import pytest

import causalgraph as cg
from causalgraph.identification import adjustment_problem
from causalgraph.identification.general import Probability
from tests.identification.test_brute_force import subsets

SEEDS = range(250)
NAPKIN = "w -> z -> t -> y; w <-> t; w <-> y"


class World:
    """0/1 nodes with random chances. A table has one axis for each node, hidden ones included."""

    def __init__(self, seed, selected=0, density=0.45, links=3):
        rng = random.Random(seed)
        self.names = list("abcdef")
        pairs = list(combinations(self.names, 2))
        edges = [pair for pair in pairs if rng.random() < density]
        hidden = rng.sample(pairs, rng.randint(1, links))
        self.latent = rng.sample("ac", rng.choice([0, 0, 1]))
        self.selected = ["s"] * selected
        edges += [
            (node, "s")
            for node in rng.sample(
                "ac" if seed % 2 else "abcde", selected + selected * (seed % 3 == 0)
            )
        ]
        text = [f"{a} -> {b}" for a, b in edges] + [f"{a} <-> {b}" for a, b in hidden]
        self.graph = cg.Graph("; ".join(self.names + text), self.latent, self.selected)
        self.dag = nx.DiGraph(edges + [(a + b, end) for a, b in hidden for end in (a, b)])
        self.dag.add_nodes_from(self.names)
        self.nodes = list(nx.topological_sort(self.dag))
        numbers = np.random.default_rng(seed)
        self.chance = {
            node: numbers.uniform(0.1, 0.9, [1 + self.dag.has_edge(p, node) for p in self.nodes])
            for node in self.nodes
        }

    def value(self, node):
        return np.arange(2).reshape([1 + (each == node) for each in self.nodes])

    def joint(self, **set_to):
        """The distribution among the selected, with some nodes set to values or tables."""
        table = np.ones([2] * len(self.nodes))
        for node in self.nodes:
            chance = set_to.get(node, self.chance[node])
            table = table * np.where(self.value(node), chance, 1 - chance)
        table = table * self.value("s") if self.selected else table
        return table / table.sum()

    def total(self, table, keeping=()):
        axes = tuple(at for at, node in enumerate(self.nodes) if node not in keeping)
        return table.sum(axes, keepdims=True)

    def mean(self, values, given=(), **set_to):
        joint = self.joint(**set_to)
        return self.total(joint * values, given) / self.total(joint, given)

    def at(self, table, node, level):
        return np.where(
            level, *(table.take([i], self.nodes.index(node), mode="clip") for i in (1, 0))
        )

    def evaluate(self, formula):
        result = np.ones([1] * len(self.nodes))
        for factor, power in formula:
            if isinstance(factor, Probability):
                table = self.mean(self.value(factor.node), factor.given)
                if factor.node != "f":
                    table = np.where(self.value(factor.node), table, 1 - table)
            else:
                table = self.total(self.evaluate(factor.body), set(self.nodes) - factor.over)
            result = result * table**power
        return result

    def identify(self, treatment, **options):
        try:
            return cg.identify(self.graph, treatment, "f", **options)
        except (cg.NotIdentifiable, cg.GraphError):
            return None

    def affects(self, causes, effects):
        return any(nx.has_path(self.dag, a, b) for a in causes for b in effects)

    def has_hedge(self, treatments):
        """Shpitser and Pearl's definition, by trying all pairs of nested sets."""
        measured = set(self.names) - set(self.latent)
        hidden = set(self.nodes) - measured

        def is_joined(nodes):
            part = self.dag.subgraph(nodes | hidden).copy()
            part.remove_edges_from(list(part.out_edges(nodes)))
            part = part.subgraph(nodes.union(*(nx.ancestors(part, node) for node in nodes)))
            return nx.is_weakly_connected(part)

        def reach(nodes, ends):
            part = self.dag.subgraph(nodes | hidden)
            return {n for n in nodes if any(nx.has_path(part, n, end) for end in ends)}

        joined = list(filter(is_joined, filter(None, subsets(measured))))
        relevant = reach(measured - treatments, {"f"})
        return any(
            small < large and large & treatments and reach(large, small) == large
            for small in joined
            if small <= relevant
            for large in joined
        )


@pytest.mark.parametrize(("treatments", "selected"), [("d", 0), ("bd", 0), ("d", 1)])
def test_a_general_formula_is_the_interventional_mean(treatments, selected):
    found = 0
    for seed in SEEDS:
        world = World(seed, selected, links=6)
        estimand = world.identify(list(treatments), strategy="general")
        if not selected and seed < 60:
            assert bool(estimand) != world.has_hedge(set(treatments)), world.graph
        if not estimand or (selected and world.affects(treatments, "s")):
            continue
        assert set(estimand.columns) <= world.graph.measured
        assert estimand.problem() is None
        for levels in product((0, 1), repeat=len(treatments)):
            table, plan = (
                world.evaluate(estimand.expression),
                dict(zip(treatments, levels, strict=True)),
            )
            for node, level in plan.items():
                table = world.at(table, node, level)
            assert np.allclose(table, world.mean(world.value("f"), **plan)), estimand.formula
        found += not estimand.is_null
    assert found > 20


@pytest.mark.parametrize("selected", [0, 1])
@pytest.mark.parametrize("adjust", ["optimal", "minimal"])
def test_a_plans_iterated_mean_is_the_interventional_mean(selected, adjust):
    static = dynamic = 0
    for seed in SEEDS:
        world = World(seed, selected)
        if not (estimand := world.identify(["b", "e"], strategy="backdoor", adjust=adjust)):
            continue
        assert estimand.problem() is None
        plans = [(estimand, {"b": 1, "e": 0})]
        try:
            ruled = estimand.with_rules({"b": set(), "e": {"d"}})
            plans.append((ruled, {"b": 1, "e": world.value("d")}))
        except (cg.NotIdentifiable, cg.MethodError):
            pass
        for each, plan in plans:
            table, order = world.value("f"), list(each.histories)
            for step, node in reversed(list(enumerate(order))):
                table = world.mean(table, {*each.histories[node], *order[: step + 1]})
                table = world.at(table, node, plan[node])
            assert np.allclose(world.mean(table), world.mean(world.value("f"), **plan)), world.graph
        static, dynamic = static + 1, dynamic + len(plans) - 1
    assert static >= dynamic > 20


def test_no_histories_serve_where_a_plan_is_refused():
    def serves(world, order, sets):
        for step, node in enumerate(order):
            cut = world.dag.copy()
            cut.remove_edges_from([*cut.out_edges(node), *cut.in_edges(order[step + 1 :])])
            held = set(order[:step]).union(*sets[: step + 1])
            if world.affects(order[step:], held) or not nx.is_d_separator(cut, node, "f", held):
                return False
        return True

    for world in map(World, SEEDS[:80]):
        options = product(subsets(set("acd") - set(world.latent)), repeat=2)
        exists = any(serves(world, *each) for each in product(permutations("be"), options))
        assert exists == bool(world.identify(["b", "e"], strategy="backdoor")), world.graph


@pytest.mark.parametrize("selected", [0, 1])
@pytest.mark.parametrize("through", ["e", "de"])
def test_the_mediation_formula_is_the_counterfactual_mean(selected, through):
    kinds = []
    for seed in SEEDS:
        world = World(seed, selected, density=0.65, links=2)
        if not (estimand := world.identify("b", through=list(through))):
            continue
        x, y = estimand.adjustment, world.value("f")
        outcome = world.mean(y, {"b", *x, *through, *estimand.confounders})
        # Given all that the treatment leaves alone, the two worlds' other noise is independent.
        shared = set(world.nodes) - nx.descendants(world.dag, "b") - {"b", "s"}
        if estimand.confounders:
            shared = set(x)
        formula = truth = 0
        for levels in product((0, 1), repeat=len(through)):
            plan, table, is_there = dict(zip(through, levels, strict=True)), outcome, 1
            for node, level in plan.items():
                table, is_there = (
                    world.at(table, node, level),
                    is_there * (world.value(node) == level),
                )
            chance = world.at(world.mean(is_there, {"b", *x}), "b", 0)
            formula += chance * world.at(world.mean(table, {"b", *x}), "b", 1)
            truth += world.mean(is_there, shared, b=0) * world.mean(y, shared, b=1, **plan)
        assert np.allclose(world.mean(formula), world.mean(truth)), world.graph
        kinds.append(estimand.mediation)
    assert len(kinds) > 5
    assert selected or set(kinds) == {"natural", "interventional"}


def test_an_effect_said_to_be_about_everyone_is_so():
    said = 0
    for seed in SEEDS:
        world, whole = World(seed, 1, density=0.3), World(seed, 1, density=0.3)
        whole.selected = []
        estimand = world.identify("d", strategy="backdoor")
        if estimand and estimand.is_about_everyone:
            y, said = world.value("f"), said + 1
            formula = world.mean(world.at(world.mean(y, {"d", *estimand.adjustment}), "d", 1))
            assert np.allclose(formula, whole.mean(y, d=1))
    assert said > 10


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("t -> y", "E[y | t]"),
        ("z -> t -> m -> y; x -> {t y}", "sum over x of P(x) E[y | t, x]"),
        ("t -> m -> y <-> t", "sum over m of P(m | t) sum over t' of P(t') E[y | m, t']"),
        ("t <-> y", "E[y]"),
    ],
)
def test_formulas_are_the_textbook_ones(text, formula):
    estimand = cg.identify(cg.Graph(text), "t", "y", strategy="general")
    assert estimand.formula == f"E[y | do(t)] = {formula}"


def test_the_general_strategy_comes_last_and_an_instrument_mentions_it():
    assert 'strategy="general" would serve' in cg.identify(cg.Graph(NAPKIN), "t", "y").explain()
    assert "general" not in cg.identify(cg.Graph("z -> t -> y <-> t"), "t", "y").explain()
    graph = cg.Graph("t -> a -> b -> y; t <-> b; a <-> y")
    assert cg.identify(graph, "t", "y").strategy == "general"
    with pytest.raises(cg.NotIdentifiable, match=r"No formula exists: m and t form a hedge"):
        cg.identify(cg.Graph("t -> m -> y; t <-> m"), "t", "y")


def test_deep_formulas_and_long_plans_stay_polynomial():
    depth = 12
    chain = " -> ".join(f"w{i} -> z{i}" for i in range(depth))
    links = "; ".join(f"w{i} <-> t; w{i} <-> y" for i in range(depth))
    estimand = cg.identify(cg.Graph(f"{chain} -> t -> y; {links}"), "t", "y", strategy="general")
    assert len(estimand.formula) < 20_000
    steps = "; ".join(f"a{i} -> l{i + 1} -> a{i + 1}; u -> l{i + 1}" for i in range(100))
    graph = cg.Graph(f"{steps}; {{u a100}} -> y", latent="u")
    assert len(cg.identify(graph, [f"a{i}" for i in range(101)], "y").histories["a100"]) == 100


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t -> {m y}; m -> y <-> m", {"through": "m"}, "m <-> y stays open"),
        ("t -> m -> y <-> t", {"through": "m"}, "t <-> y stays open"),
        ("t -> m -> z -> n -> y; z -> y", {"through": ["m", "n"]}, "after adding z to through"),
        ("t -> m -> y; x -> {m y}", {"through": "m", "adjust": []}, "after leaving out adjust"),
        ("t -> m -> y; m -> s; s [selected]", {"through": "m"}, "selected on s"),
        ("t -> m -> y <-> m", {"treatment": ["t", "m"]}, "m <-> y stays open.* hedge"),
    ],
)
def test_a_refusal_shows_the_path(text, options, message):
    with pytest.raises(cg.NotIdentifiable, match=message):
        cg.identify(cg.Graph(text), **{"treatment": "t", "outcome": "y", **options})


def test_a_subgroup_must_be_fixed_before_the_treatments():
    graph = cg.Graph("t -> {m y}; m -> y; sex -> y; m <-> c <-> y")
    for estimand in cg.identify(graph, "t", "y", through="m"), cg.identify(graph, ["t", "m"], "y"):
        assert adjustment_problem(estimand, ["sex"]) is None
        assert "m <-> c <-> y" in adjustment_problem(estimand, ["c"])
        assert "effect of one" in adjustment_problem(estimand, ["m"])


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("l -> a -> y; a <-> y", cg.NotIdentifiable, "<-> y stays open"),
        ('u [latent]; "u[-1]" -> a -> y; u -> y', cg.NotIdentifiable, "stays open"),
        ('a -> y -> "l[-1]"', cg.GraphError, "back in time"),
        ("a -> {y s}; s [selected]", cg.NotIdentifiable, "selected on s"),
        ("b -> y", cg.GraphError, re.escape("no node 'a'")),
    ],
)
def test_longitudinal_refusals(text, error, message):
    with pytest.raises(error, match=message):
        cg.Longitudinal(cg.Graph(text), "id", "visit", "a", "y")
