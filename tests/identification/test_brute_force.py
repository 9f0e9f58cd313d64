"""Every graph algorithm against its definition, by trying all subsets of small random graphs."""

import random
from itertools import chain, combinations

import networkx as nx
import numpy as np
import pytest

import causalgraph as cg
from causalgraph.identification import adjustment_problem

SEEDS = range(300)
with_selection = pytest.mark.parametrize("selected", [0, 1, 2])


def subsets(names):
    names = sorted(names)
    return map(set, chain.from_iterable(combinations(names, k) for k in range(len(names) + 1)))


class Case:
    def __init__(self, seed, direct=True, selected=0):
        rng = random.Random(seed)
        names = rng.sample("abcdefg", 7)
        pairs = list(combinations(names, 2))
        self.t, self.y = names[rng.randint(1, 3)], names[rng.randint(5, 6)]
        if direct and rng.random() < 0.1:
            self.t, self.y = self.y, self.t
        density = rng.uniform(0.2, 0.55)
        edges = [p for p in pairs if rng.random() < density and (direct or p != (self.t, self.y))]
        links = rng.sample(pairs, rng.randint(0, 3))
        others = sorted(set(names) - {self.t, self.y})
        latent = rng.sample(others, rng.choice([0, 0, 1, 2]))
        text = names + [f"{a} -> {b}" for a, b in edges] + [f"{a} <-> {b}" for a, b in links]
        self.selected = set(rng.sample(others, selected))
        self.graph = cg.Graph("; ".join(text), latent, self.selected)
        self.dag = nx.DiGraph(edges + [(f"{a}~{b}", end) for a, b in links for end in (a, b)])
        self.dag.add_nodes_from(names)
        self.others = set(others) - set(latent)
        self.affected = nx.descendants(self.dag, self.t)
        self.causal = self.affected & (nx.ancestors(self.dag, self.y) | {self.y})
        self.forbidden = self.causal.union(*(nx.descendants(self.dag, n) for n in self.causal))
        self.backdoor = self.dag.copy()
        self.backdoor.remove_edges_from((self.t, node) for node in self.causal)

    def identify(self, **options):
        try:
            return cg.identify(self.graph, self.t, self.y, **options)
        except cg.NotIdentifiable:
            return None

    def cut(self, causes):
        dag = self.dag.copy()
        dag.remove_edges_from(list(self.dag.out_edges(causes)))
        return dag

    def adjusts(self, held):
        held = held | self.selected
        return not held & self.forbidden and nx.is_d_separator(self.backdoor, self.t, self.y, held)

    def is_frontdoor(self, mediators, held):
        cut, held = self.cut(mediators), held | self.selected
        return (
            not held & self.affected
            and not held & mediators
            and not nx.has_path(cut, self.t, self.y)
            and nx.is_d_separator(self.cut([self.t]), self.t, mediators, held)
            and nx.is_d_separator(cut, mediators, self.y, held | {self.t})
        )

    def instruments(self, held):
        held = held | self.selected
        return {
            node
            for node in self.others - self.affected - held
            if not held & (self.affected | self.forbidden)
            and nx.is_d_separator(self.backdoor, node, self.y, held)
            and not nx.is_d_separator(self.dag, node, self.t, held)
        }


def test_separation_and_implications():
    for case in map(Case, SEEDS[:30]):
        measured = case.others | {case.t, case.y}
        separable = set()
        for a, b in combinations(sorted(measured), 2):
            for held in list(subsets(measured - {a, b})):
                truth = nx.is_d_separator(case.dag, a, b, held)
                assert case.graph.separated(a, b, held) == truth
                if truth:
                    separable.add((a, b))
        implied = case.graph.implications()
        assert [(a, b) for a, b, _ in implied] == sorted(separable)
        for a, b, held in implied:
            assert set(held) <= measured
            assert nx.is_minimal_d_separator(case.dag, a, b, set(held))
        for a, b, held in case.graph.implications(minimal=False):
            assert set(held) <= measured
            assert nx.is_d_separator(case.dag, a, b, set(held))
        assert case.graph.implications(case.t) == [each for each in implied if case.t in each[:2]]


@with_selection
def test_adjustment(selected):
    for case in (Case(seed, selected=selected) for seed in SEEDS):
        valid = [held for held in subsets(case.others) if case.adjusts(held)]
        minimal = [tuple(sorted(a)) for a in valid if not any(b < a for b in valid)]
        assert sorted(cg.adjustment_sets(case.graph, case.t, case.y)) == sorted(minimal)
        for held in subsets(case.others):
            assert bool(case.identify(adjust=held)) == (held in valid)
        best = case.identify(strategy="backdoor")
        least = case.identify(strategy="backdoor", adjust="minimal")
        assert bool(best) == bool(least) == bool(valid)
        if valid:
            assert set(best.adjustment) in valid
            assert least.adjustment in minimal
            assert all(node in best.explain() for node in case.graph.nodes)


def test_a_set_that_is_always_the_most_precise_is_the_optimal_one():
    compared = 0
    for seed in SEEDS:
        case, rng = Case(seed), np.random.default_rng(seed)
        best = case.identify(strategy="backdoor")
        if not best or not case.causal:
            continue
        index = {name: i for i, name in enumerate(case.dag)}
        arrows = nx.to_numpy_array(case.dag)
        weights = arrows * rng.normal(size=(200, *arrows.shape)) * rng.uniform(0.2, 2, (200, 1, 1))
        total = np.linalg.inv(np.eye(len(index)) - weights)
        covariance = total.mT @ total

        def variance(held, case=case, index=index, covariance=covariance):
            def residual(node, given):
                rows = [index[each] for each in (node, *given)]
                return 1 / np.linalg.inv(covariance[:, rows][:, :, rows])[:, 0, 0]

            return residual(case.y, {case.t, *held}) / residual(case.t, held)

        ours = variance(best.adjustment)
        for held in filter(case.adjusts, subsets(case.others)):
            ratio = variance(held) / ours
            assert ratio.min() > 0.999 or ratio.max() > 1.001, (case.graph, held)
            if not case.graph.latent and not case.graph.bidirected:
                assert ratio.min() > 0.999
            compared += 1
    assert compared > len(SEEDS)


@with_selection
def test_frontdoor(selected):
    found = 0
    for case in (Case(seed, direct=False, selected=selected) for seed in SEEDS):
        if estimand := case.identify(strategy="frontdoor"):
            found += 1
            mediators, held = set(estimand.mediators), set(estimand.adjustment)
            assert mediators <= case.others
            assert held <= case.others - case.affected
            assert case.is_frontdoor(mediators, held)
            for extra in case.others - case.affected:
                fine = adjustment_problem(estimand, [extra]) is None
                assert fine == case.is_frontdoor(mediators, held | {extra})
        elif case.causal:
            for mediators in filter(None, subsets(case.others)):
                for held in subsets(case.others - case.affected - mediators):
                    assert not case.is_frontdoor(mediators, held)
    assert found > 10 - 4 * selected


@with_selection
def test_instruments(selected):
    found = 0
    for case in (Case(seed, selected=selected) for seed in SEEDS):
        if estimand := case.identify(strategy="instrument"):
            found += 1
            held = set(estimand.adjustment)
            assert held <= case.others - case.affected
            assert set(estimand.instruments) == case.instruments(held)
            assert nx.is_d_separator(
                case.backdoor, set(estimand.instruments), case.y, held | case.selected
            )
        else:
            assert not any(map(case.instruments, subsets(case.others - case.affected)))
    assert found > 10 - 4 * selected
