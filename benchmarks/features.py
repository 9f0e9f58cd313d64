"""Time every feature, in CPU seconds on one thread: the three tables of docs/speed.md.

python -m benchmarks.features [--only TEXT] [--small]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow.csv
from sklearn.linear_model import LogisticRegression

import causalgraph as cg
from benchmarks.graphs import random_text
from benchmarks.tables import table
from benchmarks.timing import timed
from tests.simulations import (
    blanks,
    discontinuity,
    fixed_effects,
    instruments,
    networks,
    panels,
    pathways,
    survival,
    targeting,
)
from tests.simulations.structural import TRUE
from tests.simulations.studies import estimand_for, standard

MILLION = 1_000_000
LOGIT = cg.Logit()


def rng():
    return np.random.default_rng(3)


# A study takes a size, and gives an estimand and its data.


@cache
def usual(rows):
    estimand, data = standard(rows, seed=3)
    return estimand, data.assign(w=1 + data.index % 3, cluster=data.index // 10)


def changed(change):
    return lambda rows: (usual(rows)[0], change(usual(rows)[1]))


def with_levels(count):
    return changed(lambda data: data.assign(x0=(data.index % count).astype(str)))


def three_columns(rows):
    return estimand_for(["x3", "x7", "x11"]), usual(rows)[1]


def wide(rows):
    return standard(rows, 100)


def dosed(rows):
    estimand, data = usual(rows)
    dose = 0.4 * (data["x0"] - data["x1"]) + np.random.default_rng(1).normal(size=rows)
    return estimand, data.assign(t=dose, y=data["y"] + dose)


def three_levels(rows):
    estimand, data = dosed(rows)
    return estimand, data.assign(t=np.digitize(data["t"], [-0.5, 0.5]))


def simulated(draw, *arguments):
    """A study from a simulation that takes a generator, and gives its data and then an estimand."""

    def study(size):
        data, estimand, *_ = draw(rng(), *arguments, size)
        return estimand, data

    return study


def instrumented(rows):
    data, estimand = instruments.instrument_study(rng(), rows, rows / 10, count=2, covariates=12)
    return estimand, data


def firms(rows):
    data = fixed_effects.large_study(rng(), rows, firms=rows // 100)
    return fixed_effects.estimand("firm year x"), data


def staggered(units):
    return panels.DESIGN, panels.parallel(0, units // 2, units // 2, 12, (3, 5, 7, 9))


def donor_pool(donors):
    return panels.DESIGN, panels.factors(0, donors=donors)


def tied(units):
    data, ties = networks.study("hubs", units, 0, degree=20, rate=0.08)
    return cg.Network(networks.ESTIMAND, ties, "id"), data


def followed(rows):
    return survival.ESTIMAND, survival.study("crossing", rows)


def with_blanks(rows):
    return blanks.ESTIMAND, blanks.study("linear", rows, 0)


def varying(rows):
    return targeting.ESTIMAND, targeting.study("wave", rows)


# A job takes a size, and gives the call that is timed.


def estimating(method=None, study=usual, **keywords):
    return lambda size: partial(cg.estimate, *study(size), method, **keywords)


def after_estimating(call, study=usual):
    return lambda size: partial(call, cg.estimate(*study(size)))


def matching(**options):
    return estimating(cg.Matching(**options), target="att")


def every_mean(study):
    return lambda rows: partial(cg.dose_response, *study(rows))


def fitting_mechanisms(rows):
    return partial(cg.StructuralModel.fit, TRUE.graph, TRUE.sample(rows))


def counterfactuals(rows):
    return partial(fitting_mechanisms(rows)().counterfactual, TRUE.sample(rows), {"t": 1})


def identifying(nodes):
    text, *_ = random_text(nodes)
    return lambda: cg.identify(cg.Graph(text))


def every_strategy(nodes):
    text, treatment, outcome = random_text(nodes)
    confounded = cg.Graph(f"{text[:-1]} {treatment} <-> {outcome} }}")

    def attempt():
        with suppress(cg.NotIdentifiable):
            cg.identify(confounded)

    return attempt


def implications(nodes):
    text, *ends = random_text(nodes)
    return partial(cg.Graph(text).implications, ends)


def command(*arguments):
    """The command line, in a folder that holds the usual study as a CSV file and a study file."""
    env = os.environ | {"PYTHONPATH": str(Path(cg.__file__).parents[1])}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package is compiled
    words = [sys.executable, "-m", "causalgraph", *arguments]
    run = partial(subprocess.run, words, env=env, check=True, capture_output=True)
    return lambda rows: partial(run, cwd=study_folder(rows).name)


@cache
def study_folder(rows):
    folder, (estimand, data) = tempfile.TemporaryDirectory(), standard(rows, seed=3)
    as_table = pyarrow.Table.from_pandas(data.round(6))  # pandas is slow to write a CSV file
    pyarrow.csv.write_csv(as_table, Path(folder.name, "data.csv"))
    Path(folder.name, "graph.dot").write_text(estimand.graph.to_dot())
    Path(folder.name, "study.toml").write_text(
        'data = "data.csv"\ngraph = "graph.dot"\ntreatment = "t"\noutcome = "y"\n'
    )
    return folder


ADJUSTING = {
    "`DoublyRobust()`, the default": estimating(),
    "`Weighting()`": estimating("weighting"),
    "`Regression()`": estimating("regression"),
    "`Stratification()`": estimating("stratification"),
    '`Stratification("adaptive")`': estimating(cg.Stratification("adaptive")),
    "`EntropyBalancing()`": estimating("entropy_balancing"),
    "`Conditioning()`, three columns": estimating(cg.Conditioning(), three_columns),
    '`Weighting(Logit(), trim="optimal")`': estimating(cg.Weighting(LOGIT, "optimal")),
    "`Weighting(Stepwise())`": estimating(cg.Weighting(cg.Stepwise())),
    "`Weighting(LogisticRegression())`": estimating(cg.Weighting(LogisticRegression())),
    "default, weights and clusters of 10": estimating(weights="w", cluster="cluster"),
    "default, `by=` two groups": estimating(by="x3"),
    'default, `missing="weight"`': estimating(
        study=changed(lambda d: d.assign(y=d["y"].mask(d.index % 10 == 0))), missing="weight"
    ),
    "default, 0/1 outcome as a ratio": estimating(
        study=changed(lambda d: d.assign(y=d["y"] > 2)), scale="ratio"
    ),
    "default, heavy ties": estimating(study=changed(lambda d: d.round())),
    "default, a category of 500 levels": estimating(study=with_levels(500), target="att"),
    "default, 1% treated": estimating(study=lambda rows: standard(rows, 12, 0.01), target="att"),
    "`.balance()` and `.overlap()`": after_estimating(lambda e: (e.balance(), e.overlap())),
    "`refute`, the default suite": after_estimating(cg.refute),
    "`sensitivity`": after_estimating(cg.sensitivity),
}
SCORE = {"distance": "propensity", "propensity": LOGIT}
ABSORBING = {"categorical": ["firm", "year"], "cluster": "firm"}
# Each has its job, a small size and a large one.
OTHERS = {
    "score matching, by `Logit`": (matching(**SCORE), 10_000, MILLION),
    "score matching, greedy": (matching(**SCORE, replace=False), 10_000, MILLION),
    "score matching, optimal": (matching(**SCORE, replace=False, optimal=True), 10_000, 30_000),
    "score matching, full": (matching(**SCORE, full=True), 10_000, MILLION),
    "Mahalanobis matching": (matching(), 10_000, 100_000),
    "Mahalanobis matching, greedy": (matching(replace=False), 10_000, 100_000),
    "Mahalanobis matching, optimal": (matching(replace=False, optimal=True), 2000, 10_000),
    "Mahalanobis matching, full": (matching(full=True), 2000, 10_000),
    "`TwoStage()`, 2 instruments": (estimating(study=instrumented), 3000, MILLION),
    "`Frontdoor()`, a number mediator": (
        estimating(study=simulated(instruments.frontdoor_study, "number, bent covariate")),
        3000,
        100_000,
    ),
    "a general formula": (estimating(study=simulated(pathways.napkin_study)), 3000, MILLION),
    "`PartiallyLinear()`, firms of 100 rows by 100 years": (
        estimating(cg.PartiallyLinear(), firms, **ABSORBING),
        10_000,
        MILLION,
    ),
    "the means of three levels": (every_mean(three_levels), 1000, 100_000),
    "one more unit of a dose": (estimating(study=dosed), 1000, 100_000),
    "a dose-response curve": (every_mean(dosed), 1000, 100_000),
    "a discontinuity": (estimating(study=simulated(discontinuity.study)), 1000, MILLION),
    "`DiffInDiff()`, units over 12 periods": (estimating(study=staggered), 500, 100_000),
    "`SyntheticControl()`, donors over 28 periods": (
        estimating(cg.SyntheticControl(), donor_pool),
        40,
        1000,
    ),
    "`SyntheticDiD()`, donors over 28 periods": (
        estimating(cg.SyntheticDiD(), donor_pool),
        40,
        1000,
    ),
    "a network, units with a mean degree of 20": (estimating(study=tied), 10_000, 100_000),
    "the risk by a horizon": (estimating(study=followed, **survival.KEYWORDS), 3000, MILLION),
    "20 imputations with their estimates": (
        estimating(study=with_blanks, missing="impute"),
        1000,
        30_000,
    ),
    "mediation": (estimating(study=simulated(pathways.mediation_study, "number")), 2000, 100_000),
    "a plan, units over 5 periods": (
        estimating(study=simulated(pathways.longitudinal_study)),
        2000,
        100_000,
    ),
    "`heterogeneity` and a policy": (
        after_estimating(lambda effect: cg.heterogeneity(effect).policy(1), varying),
        2000,
        100_000,
    ),
    "`StructuralModel.fit`, 6 nodes": (fitting_mechanisms, 1000, MILLION),
    "its counterfactuals": (counterfactuals, 1000, MILLION),
    "read a graph of so many nodes, and identify": (identifying, 300, 10_000),
    "try every strategy on that graph": (every_strategy, 300, 10_000),
    "the implications of that graph for two nodes": (implications, 100, 1000),
    "`report`": (after_estimating(cg.report), 1000, MILLION),
    "`causalgraph estimate` on a CSV file": (
        command("estimate", "graph.dot", "data.csv", "-t", "t", "-y", "y"),
        1000,
        MILLION,
    ),
    "`causalgraph run`, with checks and the report": (command("run", "study.toml"), 1000, MILLION),
}
WIDE = {
    "the default, 100 covariates": (estimating(study=wide), MILLION),
    "the default, a category of 2,000 levels": (estimating(study=with_levels(2000)), 100_000),
    "`refute`, 100 covariates": (after_estimating(cg.refute, wide), 10_000),
}


def clock():
    """The CPU seconds of this process, and of the commands that it has run."""
    spent = os.times()
    return time.process_time() + spent.children_user + spent.children_system


def seconds(job, size):
    """A job's least time of at least two runs, in words."""
    try:
        taken, _ = timed(job(size), 0.3, clock=clock)
    except (cg.OverlapError, cg.DataError):
        return "refused"
    return np.format_float_positional(taken, 2, fractional=False, trim="-")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the jobs whose names hold this")
    parser.add_argument("--small", action="store_true", help="skip the largest size of each job")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)

    def chosen(jobs):
        return ((name, each) for name, each in jobs.items() if arguments.only in name)

    def largest(job, size):
        return "" if arguments.small else seconds(job, size)

    table(
        ["job", "200 rows", "10,000", "1,000,000"],
        (
            [name, seconds(job, 200), seconds(job, 10_000), largest(job, MILLION)]
            for name, job in chosen(ADJUSTING)
        ),
    )
    table(
        ["job", "small", "s", "large", "s"],
        (
            [name, f"{small:,}", seconds(job, small), f"{large:,}", largest(job, large)]
            for name, (job, small, large) in chosen(OTHERS)
        ),
    )
    table(
        ["job", "rows", "s"],
        ([name, f"{rows:,}", largest(job, rows)] for name, (job, rows) in chosen(WIDE)),
    )


if __name__ == "__main__":
    main()
