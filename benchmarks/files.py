"""Peak memory in reading a million-row CSV, on Linux: python -m benchmarks.files"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from causalgraph.data.prepare import Reading, prepare
from causalgraph.data.source import open_source

ROWS = 1_000_000
STUDIES = ["x0", "x0 x1 x2 x3 x4 x5 x6 x7", "x0 city age day", "x0 x1 gappy"]


def megabytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def measure(folder, covariates):
    def read(name):
        prepare(open_source(Path(folder, name)), Reading(missing="drop"), "t", "y", covariates)

    read("small.csv")  # loads the libraries
    before = megabytes("VmRSS")
    read("large.csv")
    needed = 8e-6 * ROWS * (len(covariates) + 2)
    peak = megabytes("VmHWM") - before
    print(f"{' '.join(covariates):24} needs {needed:.0f} MB, peak {peak:.0f} MB")


def main():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.normal(size=ROWS).round(6) for name in STUDIES[1].split()})
    data = data.assign(
        t=rng.integers(2, size=ROWS),
        y=rng.normal(size=ROWS),
        city=rng.choice(["São Paulo", "Málaga", "Oslo"], ROWS),
        age=rng.integers(18, 90, ROWS),
        day=pd.Timestamp("2020") + pd.to_timedelta(rng.integers(900, size=ROWS), "D"),
        gappy=data["x2"].mask(rng.random(ROWS) < 0.05),
    )
    with tempfile.TemporaryDirectory() as folder:
        data[:2000].to_csv(Path(folder, "small.csv"), index=False, na_rep="NA")
        data.to_csv(Path(folder, "large.csv"), index=False, na_rep="NA")
        for study in STUDIES:
            subprocess.run([sys.executable, "-m", "benchmarks.files", folder, study], check=True)


if __name__ == "__main__":
    measure(sys.argv[1], sys.argv[2].split()) if sys.argv[1:] else main()
