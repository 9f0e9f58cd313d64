"""Checks of the graph: its conditional independencies, its other adjustment sets, and controls."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causalgraph.data.block import ByRow, Floats
from causalgraph.data.prepare import prepare
from causalgraph.data.sample import Sample
from causalgraph.data.schema import Cells, complete_rows
from causalgraph.display.text import number
from causalgraph.errors import (
    CausalGraphError,
    DataError,
    MethodError,
    OverlapError,
    listing,
)
from causalgraph.estimators.aipw import DoublyRobust
from causalgraph.estimators.effect import Effect
from causalgraph.estimators.estimate import answer, conclude
from causalgraph.estimators.method import Request
from causalgraph.graph import Graph
from causalgraph.graph.dag import Independence, minimal_separator
from causalgraph.identification import Estimand
from causalgraph.identification.criteria import Backdoor
from causalgraph.inference.covariance import standard_error
from causalgraph.inference.intervals import holm
from causalgraph.models import Auto
from causalgraph.models.fitted import Family, Logistic, Response
from causalgraph.models.model import fit_models
from causalgraph.refutation.check import (
    Check,
    Evidence,
    Trial,
    Verdict,
    by_row,
    default_estimator,
    fit_each,
    in_memory,
    influence_of,
    offers,
    on_rows,
    p_beyond,
    untested,
)

_MOST_LEVELS = 12  # of a category, that are tested
_LEAST_ROWS = 20
_LEAST_FREE = 0.25  # a fit that uses up more of the rows is as good as exact
# A correlation this small is what two imperfect fits leave, and no number of rows makes it count.
_NEGLIGIBLE = 0.01
_ABSOLUTE_SHARE = 0.2  # of the error rate, for links that rise and then fall
_SUGGESTIVE = 0.2  # a second link with a lower p-value bars calling the first harmless
_MOST_SETS = 4

Pair = tuple[str, str]
Names = tuple[str, ...]


class _Test(NamedTuple):
    """The test that a pair of nodes is independent."""

    given: Names
    correlation: float
    p_value: float
    n: int


Tests = dict[Pair, _Test]  # the clearest first


class Implications(Check):
    """Test each independence that the graph implies for the treatment and the outcome.

    Those of mediators and instruments count too, where the estimate uses them. It fails on a link
    that can bias the effect, and names any other. The statistic is that link's partial correlation,
    or else the clearest one, and the verdict's table lists every test.

    >>> cg.checks.Implications().name
    'implications'
    """

    share = 4.0

    def applies(self, effect: Any) -> bool:
        return hasattr(effect.estimand, "graph") and effect.estimand.strategy != "longitudinal"

    def run(self, effect: Any, trial: Trial) -> Verdict:
        estimand = _of_one_unit(effect)
        request = replace(effect.request, estimand=estimand).with_options(
            treated=None, control=None
        )
        if not (implied := _implied(request, estimand.graph.measured)):
            return untested(
                f"The graph implies no independence for {estimand.treatment} or "
                f"{estimand.outcome}, so no data can contradict it; add a measured node that "
                "should be unrelated to one of them, such as a side outcome."
            )
        given = getattr(effect.fit, "given", None)
        given = given or prepare(request.source, request.options, None, None, estimand.treatments)
        rows = in_memory(given)
        frame, block = _frame(request, rows), rows.whole("Implications")
        # What a network adds about a unit's neighbours is held fixed in every test.
        around = {name: block.columns[name] for name in rows.covariates if name not in frame}
        asked = _on_frame(request, frame.assign(**around), missing="drop")
        test = partial(_test_all, asked, rows, tuple(around))
        tests = test(_implied(request, frozenset(frame)))
        missed = [f"the pair ({a}, {b})" for a, b, _ in implied if (a, b) not in tests]
        lacking = listing(sorted(estimand.graph.measured.difference(frame)))
        why = f"the data lack {lacking}" if lacking else "a column is constant, sparse or unusable"
        gaps = f"{listing(missed, 4)} went untested, as {why}"
        if not tests:
            return untested(
                f"Nothing could be tested: {gaps}; supply those values to test the graph."
            )
        scope = on_rows(rows.n, given.n)
        if (fewest := min(each.n for each in tests.values())) < len(frame):
            scope += f" (with missing values, on as few as {fewest:,} rows)"
        if missed:
            scope += f" ({gaps})"
        if any(each.p_value < trial.alpha for each in tests.values()):
            return _judge_links(estimand, tests, test, trial.alpha, scope)
        count = f"{len(tests)} independencies" if len(tests) > 1 else "one independence"
        return _evidence(tests, next(iter(tests))).passed(
            f"The data agree with the {count} tested of those that the graph implies{scope}; a "
            "confounder that touches only the treatment and the outcome stays unseen."
        )


def _key_nodes(estimand: Estimand) -> list[str]:
    return [*estimand.treatments, estimand.outcome, *estimand.mediators, *estimand.instruments]


def _implied(request: Request, among: frozenset[Any]) -> list[Independence]:
    """The independencies that hold in these rows, whatever the rows were selected on."""
    graph, subgroup = request.estimand.graph, request.subgroup
    fixed = {*graph.marks["selected"], *(request.options.where or ()), subgroup and subgroup.column}
    fixed &= set(graph.nodes)
    return [
        (a, b, given)
        for a, b, given in graph.implications(_key_nodes(request.estimand), among & graph.measured)
        if not fixed or (fixed.isdisjoint([a, b]) and graph.separated(a, b, fixed.union(given)))
    ]


def _test_all(request: Request, rows: Sample, also: Names, implied: list[Independence]) -> Tests:
    """Each test that can be made, on its own complete rows, with Holm's correction."""

    def test_given(given: Names) -> list[tuple[Pair, _Test]]:
        fitted: dict[tuple[str, bytes], _Residuals] = {}  # shared by pairs with the same rows
        found = []
        for pair in [(a, b) for a, b, held in implied if held == given]:
            with suppress(CausalGraphError):
                sample = prepare(
                    request.source, request.options, None, None, [*pair, *given, *also]
                )
                complete = sample.whole("Implications").row.tobytes()
                for name in pair:
                    if (name, complete) not in fitted:
                        fitted[name, complete] = _residuals(sample, name, given + also)
                dependence = _dependence(sample, *(fitted[name, complete] for name in pair))
                found.append((pair, _Test(given, *dependence, sample.n)))
        return found

    sets = dict.fromkeys(given for _, _, given in implied)
    found = list(chain(*fit_each(test_given, sets, len(sets), rows, "Implications")))
    found.sort(key=lambda each: (each[1].p_value, -abs(each[1].correlation)))
    adjusted = holm([test.p_value for _, test in found])
    return {pair: test._replace(p_value=p) for (pair, test), p in zip(found, adjusted, strict=True)}


class _Residuals(NamedTuple):
    """A column's residuals on some others, scaled to a variance of 1."""

    linear: list[Floats]  # of a number, or of each of a category's commonest levels
    absolute: list[Floats]  # of the size of a number's residual
    free: float  # the residual degrees of freedom, as a share of the rows


def _residuals(sample: Sample, column: str, given: Names) -> _Residuals:
    """A column's residuals from `Auto`; a `DataError` if none are left to test."""
    block, sample = sample.whole("A test"), sample.with_covariates(given)
    values = block.columns[column]
    levels, counts = np.unique(values, return_counts=True)
    if len(block) < _LEAST_ROWS or len(levels) < 2:
        raise DataError(f"{column} is constant, or has too few rows.")
    is_number = column not in sample.levels and len(levels) > 2
    family, exact = (Family(), 1e-12) if is_number else (Logistic(), 1e-3)

    def regress(model: Any, parts: list[Floats]) -> tuple[Any, list[Floats]]:
        """The first part's fit, and the scaled residuals of the parts that leave any."""
        responses = [Response(column, family, by_row(sample, part)) for part in parts]
        fits, residuals = fit_models(model, sample, responses, "outcome"), []
        for fit, part in zip(fits, parts, strict=True):
            residual = part - sample.gather(fit.predict)[0]
            if (variance := np.average(residual**2, weights=block.w)) > exact * part.var():
                residuals.append(residual / np.sqrt(variance))
        return fits[0], residuals

    common = [1] if len(levels) == 2 else np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
    parts = [values - values.mean()] if is_number else [1.0 * (values == levels[i]) for i in common]
    fit, linear = regress(Auto(), parts)
    free = 1 - sample.gather(fit.leverage).mean()
    if not linear or free < _LEAST_FREE:
        raise DataError(f"Nothing is left of {column}.")
    absolute = regress(fit.frozen(), [np.abs(linear[0])])[1] if is_number else []
    return _Residuals(linear, absolute, free)


def _dependence(sample: Sample, a: _Residuals, b: _Residuals) -> tuple[float, float]:
    """The clearest correlation of two columns' residuals, and its p-value, corrected for the rest.

    If the columns are independent, the product of their residuals has a mean of zero, even where
    one of the two fits is wrong: the generalised covariance measure of Shah and Peters (2020).
    """
    linear = list(product(a.linear, b.linear))
    absolute = [*product(a.linear, b.absolute), *product(a.absolute, b.linear)]
    weight, free, found = sample.whole("A test").w, min(a.free, b.free), []
    weight, linear_share = weight / weight.sum(), 1 - _ABSOLUTE_SHARE if absolute else 1
    for pairs, share in [(linear, linear_share), (absolute, _ABSOLUTE_SHARE)]:
        for first, second in pairs:
            r = float(weight @ (first * second))
            se, df = standard_error(sample, by_row(sample, weight * (first * second - r)))
            # Rare levels that happen never to meet show too little variance of their own.
            se = max(se, np.sqrt(weight @ weight)) / np.sqrt(free)
            p = p_beyond(r, _NEGLIGIBLE, se, df if sample.is_clustered else sample.n * free)
            found.append((r, min(p * len(pairs) / share, 1)))
    return min(found, key=lambda each: (each[1], -abs(each[0])))


def _evidence(tests: Tests, shown: Pair) -> Evidence:
    rows = [(*pair, listing(given), *numbers) for pair, (given, *numbers) in tests.items()]
    table = pd.DataFrame(rows, columns=["a", "b", *_Test._fields])
    return Evidence(tests[shown].correlation, tests[shown].p_value, table)


def _judge_links(
    estimand: Estimand, tests: Tests, test: Callable[..., Tests], alpha: float, scope: str
) -> Verdict:
    """The verdict on broken independencies: failed if one of the links can bias the effect."""
    broken = [pair for pair, each in tests.items() if each.p_value < alpha]
    links = _direct_links(estimand, tests, broken, test)
    direct = {pair for pair, p in links.items() if p < alpha}
    meanings = {pair: _meaning(estimand, pair, tests[pair].given, direct) for pair in broken}
    # The first is a link that can bias the effect if there is one, and else a direct one.
    first = min(broken, key=lambda pair: (not meanings[pair][0], pair not in direct))
    (a, b), given, (can_bias, meaning) = first, tests[first].given, meanings[first]
    others = listing((f"({x}, {y})" for x, y in broken if (x, y) != first), 3)
    held, likewise = f" given {listing(given)}" if given else "", others and f", as are {others}"
    evidence = _evidence(tests, first)
    found = (
        f"The graph says that {a} and {b} are unrelated{held}, but they are related (partial "
        f"correlation {evidence.statistic:.2f}){likewise}{scope}"
    )
    if can_bias:
        return evidence.failed(f"{found}; {meaning}.")
    suggested = {pair for pair, p in links.items() if p < _SUGGESTIVE}
    if first in direct and _meaning(estimand, first, given, suggested)[0]:
        weak = listing(f"({x}, {y})" for x, y in sorted(suggested - direct))
        return evidence.inconclusive(
            f"{found}; alone that is harmless, but {weak} may be related too, which would point to "
            "a hidden confounder, and more rows would tell."
        )
    return evidence.passed(f"{found}; {meaning}.")


def _direct_links(
    estimand: Estimand, tests: Tests, broken: list[Pair], test: Callable[..., Tests]
) -> dict[Pair, float]:
    """The p-value of each link with the adjustment set and the treatment held fixed.

    The other pairs of a node with a broken one are tested again as well. They are few, so a second
    link that would reveal a hidden confounder pays a small correction for their number.
    """
    suspects, wider = set(chain(*broken)).difference(_key_nodes(estimand)), []
    for pair, (given, *_) in tests.items():
        if pair in broken or suspects.intersection(pair):
            adjusted = {*given, *estimand.adjustment}.difference(pair)
            options = [adjusted.union(estimand.treatments).difference(pair), adjusted, {*given}]
            held = next(each for each in options if estimand.graph.separated(*pair, each))
            wider.append((*pair, tuple(sorted(held))))
    again = test(wider)
    links = {pair: each.p_value for pair, each in again.items()}
    for pair in broken:  # a link that keeps half of its strength is direct
        if pair not in again or abs(again[pair].correlation) >= abs(tests[pair].correlation) / 2:
            links[pair] = 0.0
    return links


def _meaning(estimand: Estimand, pair: Pair, given: Names, direct: set[Pair]) -> tuple[bool, str]:
    """Whether a link that the graph lacks can bias the effect, and a clause that explains it.

    It may be an edge, a hidden common cause, or a hidden confounder that opens a collider. It can
    bias the effect if, with one of those in the graph, the same formula no longer identifies it.
    """
    graph, ends, (a, b) = estimand.graph, (estimand.treatments[0], estimand.outcome), pair
    node = b if a in _key_nodes(estimand) else a
    if pair not in direct:
        held = [name for name in (*estimand.adjustment, ends[0]) if name not in (*pair, *given)]
        return False, (
            f"the link goes once {listing(held)} {'are' if len(held) > 1 else 'is'} held fixed, so "
            f"the estimate is not affected, but add the missing edge of {node} to the graph"
        )
    # The arrow follows the graph's order; failing that, it points to the treatment or the
    # outcome from a cause of the outcome, and away from them otherwise.
    upstream = graph.ancestors(estimand.outcome)
    cause, result = sorted(pair, key=lambda each: 1 if each in ends else 2 * (each not in upstream))
    if cause in graph.descendants(result):
        cause, result = result, cause
    repairs = {
        f"the edge {cause} -> {result}": _repaired(graph, edge=(cause, result)),
        f"a hidden cause ({a} <-> {b})": _repaired(graph, confounded=pair),
    }
    # Once the treatment is held fixed, its causes are linked with whatever else moves it.
    confounded = _repaired(graph, confounded=ends)
    if {a, b} != set(ends) and not confounded.separated(a, b, given):
        repairs["a hidden confounder ({} <-> {})".format(*ends)] = confounded
    explains = f"{_any_of(list(repairs))} would explain it"
    if harmful := [name for name, each in repairs.items() if estimand.in_graph(each).problem()]:
        which = "in any case" if harmful == list(repairs) else f"if it is {_any_of(harmful)}"
        return True, (
            f"{explains}, and the estimate is affected {which}, so correct the graph and rerun"
        )
    linked = sorted({each for link in direct if node in link for each in link})
    if estimand.in_graph(_repaired(graph, confounded=linked)).problem():
        return True, (
            f"{explains}, but one hidden cause of {listing(linked)} would explain all such links, "
            "and then the estimate is affected, so find and measure it"
        )
    unless = ""
    if node in estimand.adjustment:
        unless = f" unless {estimand.treatment} affects {node}"
    elif spared := listing(end for end in ends if end not in linked):
        unless = f" unless that cause also acts on {spared}"
    return False, f"{explains}, and the estimate is not affected{unless}, but add it to the graph"


def _repaired(graph: Graph, edge: Pair | None = None, confounded: Sequence[str] = ()) -> Graph:
    """The graph with one more edge, or with a hidden cause of some nodes."""
    network = graph.to_networkx()
    hidden = _spare_name("hidden", network)
    network.add_edges_from([edge] if edge else [(hidden, node) for node in confounded])
    return Graph(network, latent=[] if edge else [hidden])


def _any_of(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class AlternativeAdjustment(Check):
    """Compare the default estimator's answers from up to four other valid sets with this one's.

    The estimates share their rows, and the test allows for their correlation. The statistic is the
    clearest gap.

    >>> cg.checks.AlternativeAdjustment().name
    'alternative_adjustment'
    """

    needs = ("fit.task",)

    def run(self, effect: Any, trial: Trial) -> Verdict:
        if effect.estimand.strategy == "network":
            return untested(
                "The graph is of one unit, and cannot say which other sets would also block the "
                "paths through its neighbours; run this check on the effect without the network."
            )
        if not _other_sets(effect.estimand, effect.estimand.graph.measured):
            return untested(
                "The graph offers no other adjustment set to compare with; a second way to block "
                "its backdoor paths would give one."
            )
        sample = in_memory(effect.fit.sample)
        gaps = _compare_sets(effect, sample)
        table = pd.DataFrame.from_dict({k: gap for k, gap in gaps.items() if gap}, orient="index")
        if table.empty:
            return untested(
                "The graph's other adjustment sets have columns that are absent, unusable or "
                "without overlap, so none was compared; add those columns to test them."
            )
        scope = on_rows(sample.n, effect.fit.sample.n)
        if skipped := [f"{{{label}}}" for label, gap in gaps.items() if not gap]:
            scope += f" ({listing(skipped)} could not be estimated)"
        table["p_value"] = np.minimum(table["p_value"] * len(table), 1)
        worst = table.iloc[int(table["p_value"].argmin())]
        p, own = float(worst["p_value"]), number(worst["own"])
        evidence = Evidence(float(worst["gap"]), p, table.rename_axis("adjusting for"))
        found = (
            f"adjusting for {worst.name} gives {number(worst['value'])} where the study's own set "
            f"gives {own}"
        )
        if own != number(effect.value):
            found += f" (both doubly robust; the reported estimate is {number(effect.value)})"
        if p < trial.alpha:
            return evidence.failed(
                f"Two sets that the graph calls valid disagree beyond chance{scope}: {found}; the "
                "graph is wrong about at least one of them, so look for an edge that it lacks."
            )
        return evidence.passed(
            f"{len(table)} other valid {'sets agree' if len(table) > 1 else 'set agrees'} within "
            f"chance{scope}: {found}; a confounder that all of them lack stays unseen."
        )


def _other_sets(estimand: Estimand, usable: frozenset[Any]) -> list[Names]:
    """The minimal sets at both ends, the most precise set, and then further minimal ones."""
    backdoor = Backdoor(estimand.graph, estimand.treatment, estimand.outcome)
    backdoor.allowed &= usable
    nearest = backdoor.minimal(near_treatment=True)
    found = [nearest, backdoor.optimal(), *islice(backdoor.all_minimal(), _MOST_SETS + 1)]
    sets = dict.fromkeys(tuple(sorted(each)) for each in found if each is not None)
    return [each for each in sets if each != estimand.adjustment][:_MOST_SETS]


def _compare_sets(effect: Any, sample: Sample) -> dict[str, dict[str, float] | None]:
    """Each other set against the study's own, on the rows that have both; None where that fails.

    The rows are those that the effect is about, so that no set trims or tilts them in its own way.
    """
    frame, own = _frame(effect.request, sample), effect.estimand.adjustment
    request = replace(effect.request, method=DoublyRobust())
    is_reusable = effect.method == request.method and sample.n == effect.fit.sample.n
    if effect.target not in request.method.targets:
        request = request.with_options(target="ate")
    elif effect.target == "ato" and (score := getattr(effect.fit, "score", None)):
        weight, target = _spare_name("weight", frame), effect.fit.task.target
        frame[weight] = sample.gather(lambda block: target.weight(block, score))
        request, is_reusable = request.with_options(target="ate", weights=weight), False

    def estimate(job: tuple[Names, Names]) -> tuple[Effect, ByRow] | None:
        """A set's effect where some columns are complete, with each of those rows' influence."""
        adjustment, incomplete = job
        if is_reusable and job == (own, ()):
            in_frame = sample.gather(influence_of(effect.fit, effect.scale))
            return effect, lambda block: in_frame[block.row]
        complete = complete_rows({name: Cells(frame[name]) for name in incomplete})
        asked = _on_frame(request, frame if complete is None else frame[complete])
        try:
            found = answer(replace(asked, estimand=replace(asked.estimand, adjustment=adjustment)))
        except CausalGraphError:
            return None
        used, influence = found.fit.sample, influence_of(found.fit, found.scale)
        return found, by_row(used, used.gather(influence))

    incomplete = {
        other: tuple(
            name for name in other if complete_rows({name: Cells(frame[name])}) is not None
        )
        for other in _other_sets(effect.estimand, frozenset(frame))
    }
    jobs = dict.fromkeys([*incomplete.items(), *((own, each) for each in incomplete.values())])
    estimates = fit_each(estimate, jobs, len(jobs), sample, "Adjustment sets")
    found = dict(zip(jobs, estimates, strict=True))
    pairs = {other: (found[own, each], found[other, each]) for other, each in incomplete.items()}
    return {listing(k, 100) or "nothing": a and b and _gap(*a, *b) for k, (a, b) in pairs.items()}


def _gap(own: Effect, on_own: ByRow, other: Effect, on_other: ByRow) -> dict[str, float]:
    """Hausman's contrast of two estimates from the same rows, by each row's influence on them."""
    chance, df = standard_error(other.fit.sample, lambda block: on_other(block) - on_own(block))
    is_ratio = own.request.options.is_ratio
    gap = np.log(other.value / own.value) if is_ratio else other.value - own.value
    # The gap between nearly equal estimates is mostly of second order, which influences leave out.
    se = np.hypot(chance, own.se / 5 + 1e-9 * abs(own.value))
    p = p_beyond(gap, 0, se, df)
    return {"value": other.value, "own": own.value, "gap": gap, "se": se, "p_value": p, "n": own.n}


@dataclass(frozen=True)
class NegativeControl(Check):
    """Estimate the effect on a `column` that the treatment cannot move, and expect none.

    The best column shares the outcome's hidden causes. The statistic is the apparent effect.

    >>> cg.checks.NegativeControl("weight_before").name
    'negative_control'
    """

    share = 4.0

    column: str

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise MethodError(
                f"column must be the name of a column, not a {type(self.column).__name__}. "
                "Put the values in the data first."
            )

    def run(self, effect: Any, trial: Trial) -> Verdict:
        column, estimand = self.column, _of_one_unit(effect)
        if column in (estimand.treatment, estimand.outcome):
            raise MethodError(
                f"The negative control {column!r} is the treatment or the outcome. Name a column "
                "that the treatment cannot affect."
            )
        is_node = isinstance(estimand, Estimand) and column in estimand.graph.nodes
        if is_node and (estimand := _blocking(estimand, column)) is None:
            return untested(
                f"The graph itself links {column} with the treatment, so an apparent effect "
                "on it would show nothing; name another column."
            )
        if column in estimand.columns:
            return untested(
                f"The estimate already holds {column} fixed, so it can show no effect; name a "
                "column that the study does not use."
            )
        estimand = replace(estimand, outcome=column)
        if effect.estimand.strategy == "network":
            control = _control_effect(effect, replace(effect.estimand, estimand=estimand))
            if effect.sample.treatment != control.sample.treatment:
                control = control.spillover
        else:
            control = _control_effect(effect, estimand)
        evidence = Evidence(control.value, control.p_value)
        found = (
            f"The treatment cannot affect {column}, and its apparent effect on it is "
            f"{number(control.value)} ({100 * control.level:g}% interval {number(control.ci[0])} "
            f"to {number(control.ci[1])}){on_rows(control.n, effect.n)}"
        )
        if control.p_value < trial.alpha:
            return evidence.failed(
                f"{found}, too far from zero for chance; something unadjusted parts the groups, "
                "so find and measure it before trusting the estimate."
            )
        return evidence.passed(
            f"{found}, within chance of zero; a confounder that leaves it alone stays unseen."
        )


def _blocking(estimand: Estimand, column: str) -> Estimand | None:
    """The estimand with the graph's own paths to the column blocked too; None if none can be."""
    graph, treatment, held = estimand.graph, estimand.treatment, set(estimand.adjustment)
    if column in (affected := graph.descendants(treatment)):
        raise MethodError(
            f"The graph says that {treatment} affects {column}, so it is no negative control. "
            "Name a column that the treatment cannot affect."
        )
    is_blocked = column in held or graph.separated(treatment, column, held)
    if is_blocked or estimand.strategy != "backdoor":
        return estimand
    allowed = graph.measured - {*affected, estimand.outcome}
    more = minimal_separator(graph.dag, {column}, {treatment}, allowed)
    if more is None or not graph.separated(treatment, column, held | more):
        return None
    return replace(estimand, adjustment=tuple(sorted(held | more)))


def _control_effect(effect: Any, estimand: Any) -> Any:
    """The default estimator's answer, unless only the effect's own method can keep its rows."""
    unset = dict.fromkeys(["by", "event", "duration", "horizon", "censored"])
    request = effect.request.with_options(scale="difference", missing="drop", **unset)
    request = replace(request, estimand=estimand, source=request.subgroup or request.source)
    method = DoublyRobust(trim=getattr(effect.method, "trim", None))
    is_adjusted = offers(effect, "fit.frozen", "fit.restrictions")
    if (
        is_adjusted
        and effect.target in method.targets
        and (method.trim or not effect.fit.restrictions)
    ):
        asked = replace(request, method=method)
        is_alike = estimand.adjustment == effect.estimand.adjustment and not request.subgroup
        with suppress(OverlapError):
            if estimand.strategy != "backdoor" or effect.n_dropped or not is_alike:
                return answer(asked)
            sample = method.prepare(asked)
            if sample.n == effect.n:  # the same rows have the same propensity model
                method = replace(method, propensity=default_estimator(effect).propensity)
            return conclude(asked, method.fit(sample, asked))
    return answer(request)


def _of_one_unit(effect: Effect) -> Any:
    """The effect's estimand; on a network, the one of a single unit that it holds."""
    return getattr(effect.estimand, "estimand", effect.estimand)


def _frame(request: Request, sample: Sample) -> pd.DataFrame:
    """The sample's rows of the study's own columns, and of the other nodes that hold values."""
    options, estimand = request.options, request.estimand
    named = [*estimand.columns, options.duration, options.weights, *options.design_columns]
    needed = list(dict.fromkeys(filter(None, named)))
    table = request.source.table(needed, sorted(estimand.graph.measured), options.design_columns)
    positions, order = np.unique(sample.gather(lambda block: block.row), return_inverse=True)
    return table.fetch(positions).take(order).dropna(axis=1, how="all")


def _on_frame(request: Request, frame: pd.DataFrame, **options: Any) -> Request:
    """The request on such a frame, with some options changed."""
    categorical = tuple(name for name in request.options.categorical if name in frame)
    changed = replace(request.options, categorical=categorical, by=None, **options)
    return replace(request, source=request.source.with_rows(frame), options=changed)


def _spare_name(name: str, taken: Container[Any]) -> str:
    """A name for a derived column or node that is none of the user's."""
    return _spare_name(f"{name}'", taken) if name in taken else name
