"""Install the peers apart from the project, and time them and us on the same inputs.

    python -m benchmarks.peers [--home .peers] [--only TEXT ...]

Times are CPU seconds on one thread, from a frame in memory to the result. Ours include the
interval and the overlap rule; the peers run without bootstraps.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import causalgraph as cg
from benchmarks.graphs import random_text
from benchmarks.timing import timed
from tests.simulations.studies import standard

HERE = Path(__file__).parent
LOGIT, LINEAR = cg.Logit(), cg.Linear()
CLASSIC = ["placebo_treatment", "random_common_cause", "subset"]
BOTH = ["dowhy", "antecedent"]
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


# Each: the peers' name for the job, the rows, our job, and the peers.
JOBS = {
    "weighting, 1M": ("weighting", 10**6, estimating(cg.Weighting(LOGIT)), BOTH),
    "weighting, 10k": ("weighting", 10**4, estimating(cg.Weighting(LOGIT)), BOTH),
    "doubly robust, 1M": ("robust", 10**6, estimating(cg.DoublyRobust(LOGIT, LINEAR)), BOTH),
    "regression, 1M": ("regression", 10**6, estimating(cg.Regression(LINEAR)), BOTH),
    "score matching on the treated, 1M": ("score", 10**6, matching("propensity"), BOTH),
    "Mahalanobis matching on the treated, 10k": ("distance", 10**4, matching("mahalanobis"), BOTH),
    "greedy score matching, 100k": (
        "greedy",
        10**5,
        matching("propensity", replace=False),
        ["MatchIt"],
    ),
    "stratification, 100k": (
        "strata",
        10**5,
        estimating(cg.Stratification(propensity=LOGIT)),
        BOTH,
    ),
    "stepwise propensity, 10k": ("stepwise", 10**4, stepwise, ["causalinference"]),
    "three classic checks, 100 draws each, 10k": ("refute", 10**4, refuting, ["dowhy"]),
}


def install(home):
    """The peers' Python, and their Rscript or None."""
    python, rscript = home / "python/bin/python", home / "r/bin/Rscript"
    if not python.exists():
        venv.create(home / "python", with_pip=True)
    packages = ["dowhy", "antecedent", "causalinference", "pyarrow"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    if not rscript.exists() and (
        conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    ):
        create = [conda, "create", "-q", "-y", "-p", home / "r", "--override-channels"]
        subprocess.run([*create, "-c", "conda-forge", "r-matchit", "r-dagitty"], stdout=sys.stderr)
    if not rscript.exists():
        print(
            "MatchIt and dagitty are skipped: R could not be had from conda-forge.", file=sys.stderr
        )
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
    return min(float(subprocess.check_output(command)) for _ in range(5)), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path(".peers"))
    parser.add_argument("--only", nargs="+", default=[""])
    arguments = parser.parse_args()
    python, rscript = install(arguments.home.resolve())

    def is_wanted(name):
        return any(text in name for text in arguments.only)

    print("| job | ours, s | peers, s | faster by | results: ours, theirs |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (job, rows, ours, peers) in JOBS.items():
            if not is_wanted(name):
                continue
            estimand, data = standard(rows, seed=7)
            if peers == ["MatchIt"]:
                data.to_csv(path := Path(folder, "data.csv"), index=False)
                found = {"MatchIt": run([rscript, HERE / "jobs.R", job, path])}
            else:
                data.to_parquet(path := Path(folder, "data.parquet"))
                found = {
                    p: run([python, "-m", "benchmarks.peers.jobs", p, job, path]) for p in peers
                }
            show(name, timed(ours(estimand, data)), found)
        if is_wanted(name := "read a 300-node graph, find a minimal set (its size)"):
            text = random_text(300)[0]
            (path := Path(folder, "graph.txt")).write_text(text)
            ours = timed(lambda: len(cg.identify(cg.Graph(text), adjust="minimal").adjustment))
            show(name, ours, {"dagitty": run([rscript, HERE / "jobs.R", "graph", path])})
    if is_wanted(name := "import Graph, identify and estimate"):
        ours = import_time(sys.executable, "from causalgraph import Graph, identify, estimate")
        show(name, ours, {"dowhy": import_time(python, "from dowhy import CausalModel")})


if __name__ == "__main__":
    main()
