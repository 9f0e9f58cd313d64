"""Install the peers apart from the project, and time them and us on the same inputs.

    python -m benchmarks.peers [--home .peers] [--only TEXT ...]

Times are CPU seconds on one thread, from a frame in memory to the result. Ours include the
interval and the overlap rule; the peers run without bootstraps.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import causalgraph as cg
from benchmarks.graphs import random_text
from benchmarks.timing import timed
from tests.simulations import blanks, fixed_effects, pathways, survival
from tests.simulations.studies import standard

HERE = Path(__file__).parent
LOGIT, LINEAR = cg.Logit(), cg.Linear()
CLASSIC = ["placebo_treatment", "random_common_cause", "subset"]
BOTH = ["dowhy", "antecedent"]
R_PEERS = ["MatchIt", "dagitty", "riskRegression", "mice", "mediation", "lmtp", "grf"]
PYTHON_PEERS = [*BOTH, "causalinference", "doubleml", "pyfixest"]
IMPORT = "import time; start = time.process_time(); {}; print(time.process_time() - start)"


def estimating(method, **keywords):
    return lambda *study: lambda: cg.estimate(*study, method, **keywords).value


def stepwise(*study):
    def job():
        fit = cg.propensity(*study, cg.Stepwise())
        return fit.se is not None and fit.loglike

    return job


def refuting(*study):
    effect = cg.estimate(*study, cg.Weighting(LOGIT))
    return lambda: cg.refute(effect, CLASSIC)["subset"].statistic


def matching(distance, **options):
    method = cg.Matching(distance, bias_correction=False, propensity=LOGIT, **options)
    return estimating(method, target="att")


def indirect(*study):
    return lambda: cg.estimate(*study).indirect.value


def effects_by_row(estimand, data):
    def job():
        effect = cg.estimate(estimand, data)
        cg.heterogeneity(effect).predict(data)
        return effect.value

    return job


def rows(count):
    return partial(standard, count, seed=7)


def firms():
    data = fixed_effects.large_study(np.random.default_rng(3))
    return fixed_effects.estimand("firm year x"), data


def mediated():
    return pathways.mediation_study(np.random.default_rng(0), "number", 10_000)[1::-1]


def periods():
    return pathways.longitudinal_study(np.random.default_rng(0), 10_000)[::-1]


def one_row_each(visits):
    wide = visits.pivot(index="id", columns="visit", values=["l", "a"])
    wide.columns = [f"{name}{visit}" for name, visit in wide.columns]
    return wide.join(visits.groupby("id")[["x", "y"]].last())


class Job(NamedTuple):
    study: Callable  # gives the estimand and the data
    ours: Callable  # takes them, and gives what is timed
    peers: list[str]
    name: str = ""  # for a peer that has several jobs
    layout: Callable = lambda data: data  # of the data for the peers


ABSORBING = estimating(
    cg.PartiallyLinear(LINEAR, LINEAR), categorical=["firm", "year"], cluster="firm"
)
JOBS = {
    "weighting, 1M": Job(rows(10**6), estimating(cg.Weighting(LOGIT)), BOTH, "weighting"),
    "weighting, 10k": Job(rows(10**4), estimating(cg.Weighting(LOGIT)), BOTH, "weighting"),
    "doubly robust, 1M": Job(
        rows(10**6), estimating(cg.DoublyRobust(LOGIT, LINEAR)), BOTH, "robust"
    ),
    "regression, 1M": Job(rows(10**6), estimating(cg.Regression(LINEAR)), BOTH, "regression"),
    "score matching on the treated, 1M": Job(rows(10**6), matching("propensity"), BOTH, "score"),
    "Mahalanobis matching on the treated, 10k": Job(
        rows(10**4), matching("mahalanobis"), BOTH, "distance"
    ),
    "greedy score matching, 100k": Job(
        rows(10**5), matching("propensity", replace=False), ["MatchIt"]
    ),
    "stratification, 100k": Job(
        rows(10**5), estimating(cg.Stratification(propensity=LOGIT)), BOTH, "strata"
    ),
    "stepwise propensity, 10k": Job(rows(10**4), stepwise, ["causalinference"]),
    "three classic checks, 100 draws each, 10k": Job(rows(10**4), refuting, ["dowhy"], "refute"),
    "the default, 300k": Job(rows(300_000), estimating(None), ["doubleml"]),
    "10,000 by 100 fixed effects, clustered, 1M": Job(firms, ABSORBING, ["pyfixest"]),
    "risk by a horizon, 3k": Job(
        lambda: (survival.ESTIMAND, survival.study("linear", 3000)),
        estimating(None, **survival.KEYWORDS),
        ["riskRegression"],
    ),
    "20 imputations, 10k": Job(
        lambda: (blanks.ESTIMAND, blanks.study("linear", 10_000, 0)),
        estimating(None, missing="impute"),
        ["mice"],
    ),
    "mediation, 10k": Job(mediated, indirect, ["mediation"]),
    "a plan over five periods, 10k": Job(periods, estimating(None), ["lmtp"], layout=one_row_each),
    "effects by row, 5k": Job(rows(5000), effects_by_row, ["grf"]),
}


def install(home):
    """The peers' Python, and their Rscript or None."""
    python, rscript = home / "python/bin/python", home / "r/bin/Rscript"
    if not python.exists():
        venv.create(home / "python", with_pip=True)
    packages = [*PYTHON_PEERS, "lightgbm", "pyarrow"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    if not rscript.exists() and (
        conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    ):
        create = [conda, "create", "-q", "-y", "-p", home / "r", "--override-channels"]
        packages = [f"r-{name.lower()}" for name in R_PEERS]
        subprocess.run([*create, "-c", "conda-forge", *packages], stdout=sys.stderr)
    if not rscript.exists():
        print("The R peers are skipped: R could not be had from conda-forge.", file=sys.stderr)
    return python, rscript if rscript.exists() else None


def run(command):
    """A peer's seconds and result, or why there are none."""
    if command[0] is None:
        return "skipped"
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    except subprocess.TimeoutExpired:
        return "over 180 s"
    if done.returncode:
        print(done.stderr[-600:], file=sys.stderr)
        return "failed"
    return json.loads(done.stdout.splitlines()[-1])


def show(name, ours, peers):
    ran = {peer: found for peer, found in peers.items() if not isinstance(found, str)}
    others = [f"{p} {found[0]:.3g}" if p in ran else f"{p} {found}" for p, found in peers.items()]
    ratio = f"{min(found[0] for found in ran.values()) / ours[0]:.1f}x" if ran else ""
    results = [f"{value:.5g}" for _, value in (ours, *ran.values()) if value is not None]
    cells = [name, f"{ours[0]:.3g}", ", ".join(others), ratio, ", ".join(results)]
    print("|", " | ".join(cells), "|", flush=True)


def import_time(python, statement):
    command = [python, "-c", IMPORT.format(statement)]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package is compiled
    return min(float(subprocess.check_output(command, env=env)) for _ in range(9)), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path(".peers"))
    parser.add_argument("--only", nargs="+", default=[""])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cg.CausalGraphWarning)
    python, rscript = install(arguments.home.resolve())

    def is_wanted(name):
        return any(text in name for text in arguments.only)

    print("| job | ours, s | peers, s | faster by | results: ours, theirs |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, job in JOBS.items():
            if not is_wanted(name):
                continue
            estimand, data = job.study()
            if job.peers[0] in R_PEERS:
                job.layout(data).to_csv(path := Path(folder, "data.csv"), index=False)
                command = [rscript, HERE / "jobs.R"]
            else:
                job.layout(data).to_parquet(path := Path(folder, "data.parquet"))
                command = [python, "-m", "benchmarks.peers.jobs"]
            found = {peer: run([*command, peer, job.name or "-", path]) for peer in job.peers}
            show(name, timed(job.ours(estimand, data)), found)
        if is_wanted(name := "read a 300-node graph, find a minimal set (its size)"):
            text = random_text(300)[0]
            (path := Path(folder, "graph.txt")).write_text(text)
            ours = timed(lambda: len(cg.identify(cg.Graph(text), adjust="minimal").adjustment))
            show(name, ours, {"dagitty": run([rscript, HERE / "jobs.R", "dagitty", "-", path])})
    if is_wanted(name := "import Graph, identify and estimate"):
        ours = import_time(sys.executable, "from causalgraph import Graph, identify, estimate")
        show(name, ours, {"dowhy": import_time(python, "from dowhy import CausalModel")})


if __name__ == "__main__":
    main()
