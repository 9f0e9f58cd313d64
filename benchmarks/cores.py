"""Seconds on the clock with one core and with all, on Linux: python -m benchmarks.cores [TEXT]

Each job runs in a process that may use only those cores, with no thread limits set.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from sklearn.ensemble import RandomForestClassifier

import causalgraph as cg
from tests.simulations import blanks
from tests.simulations.studies import standard


def jobs(folder):
    """By name, what makes the input and gives the job."""

    def estimating(study, *method, **keywords):
        def made():
            estimand, data = study()
            return lambda: cg.estimate(estimand, data, *method, **keywords).value

        return made

    def rows(count, covariates=12):
        return partial(standard, count, covariates)

    def stored():
        estimand, data = standard(3_000_000)
        data.to_parquet(path := Path(folder, "data.parquet"))
        return estimand, path

    def draws():
        effect = cg.estimate(*standard(20_000, 40))
        return lambda: cg.refute(effect, "subset")["subset"].statistic

    forest = RandomForestClassifier(30, min_samples_leaf=50)
    return {
        "the default, 300,000 rows": estimating(rows(300_000)),
        "the default, 5M rows": estimating(rows(5_000_000)),
        "the default, 100 covariates, 1M rows": estimating(rows(1_000_000, 100)),
        "the default, a Parquet stream of 3M rows": estimating(stored),
        "weighting with `Logit`, 5M rows": estimating(rows(5_000_000), cg.Weighting(cg.Logit())),
        "Mahalanobis matching, 50,000 rows": estimating(rows(50_000), cg.Matching(), target="att"),
        "five folds of a forest, 30,000 rows": estimating(rows(30_000), cg.Weighting(forest)),
        "20 imputations, 100,000 rows": estimating(
            lambda: (blanks.ESTIMAND, blanks.study("linear", 100_000, 0)), missing="impute"
        ),
        "100 draws of a check, 40 covariates, 20,000 rows": draws,
    }


def measure(name, folder):
    warnings.simplefilter("ignore")
    job, times = jobs(folder)[name](), []
    while len(times) < 2 or (len(times) < 5 and sum(times) < 3):
        start, result = time.perf_counter(), job()
        times.append(time.perf_counter() - start)
    print(json.dumps([min(times), result]))


def main(only=""):
    cores = sorted(os.sched_getaffinity(0))
    free = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    print(f"| job | one core, s | {len(cores)} cores, s | faster by | results differ by |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(lambda name: only in name, jobs(folder)):
            (one, first), (several, second) = (
                json.loads(
                    subprocess.check_output(
                        [sys.executable, __file__, name, folder],  # as a module it would set limits
                        env=free | {"PYTHONPATH": str(Path(__file__).parents[1])},
                        preexec_fn=partial(os.sched_setaffinity, 0, allowed),
                    )
                )
                for allowed in (cores[:1], cores)
            )
            gap = abs(first - second)
            print(f"| {name} | {one:.2g} | {several:.2g} | {one / several:.1f}x | {gap:.0g} |")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if len(sys.argv) == 3 else main(*sys.argv[1:])
