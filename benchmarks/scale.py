"""Time and peak memory of the default estimator by size, and the passes and bytes that it takes.

python -m benchmarks.scale [--most 20000000]

Each size runs in a process of its own, on Parquet files in a temporary folder (2 GB at 20M rows).
"""

import argparse
import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

import causalgraph as cg
from causalgraph.data import stores
from tests.simulations.studies import standard

ESTIMAND = standard(10)[0]
PART_ROWS = 1_000_000


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1000


def measure(kind, folder):
    """In a fresh process: the seconds, and the peak memory in all and above the loaded frame."""
    cg.estimate(*standard(200))
    data = pd.read_parquet(folder) if kind == "frame" else folder
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before, start = psutil.Process().memory_info().rss / 1e6, time.process_time()
    cg.estimate(ESTIMAND, data)
    print(json.dumps([time.process_time() - start, peak_megabytes(), peak_megabytes() - before]))


def traffic(folder):
    """The bytes that each pass over a Dask frame sends to a partition, and brings back in all."""
    import cloudpickle
    import dask.dataframe as dd

    passes, plain = [], stores._dask_total

    def counted(partitions, part):
        result = plain(partitions, part)
        passes.append((len(cloudpickle.dumps(part)), len(pickle.dumps(result))))
        return result

    stores._dask_total = counted
    cg.estimate(ESTIMAND, dd.read_parquet(folder))
    sent, back = zip(*passes, strict=True)
    print(f"\nOn Dask: {len(passes)} passes.")
    print(f"Bytes sent with each task: {list(sent)}\nBytes brought back: {list(back)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=20_000_000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    print("| rows | columns, MB | frame: s | frame: MB more | Parquet: s | Parquet: peak MB |")
    print("|---|---|---|---|---|---|")
    for rows in (10_000, 100_000, 1_000_000, 5_000_000, 20_000_000):
        if rows > arguments.most:
            break
        with tempfile.TemporaryDirectory() as folder:
            for i in range(max(1, rows // PART_ROWS)):
                standard(min(rows, PART_ROWS), seed=i)[1].to_parquet(Path(folder, f"{i}.parquet"))
            command = [sys.executable, "-m", "benchmarks.scale", "--measure"]
            held, read = (
                json.loads(subprocess.check_output([*command, kind, folder]))
                for kind in ("frame", "path")
            )
            cells = [f"{held[0]:.2g}", f"{held[2]:,.0f}", f"{read[0]:.2g}", f"{read[1]:,.0f}"]
            print(f"| {rows:,} | {rows * 14 * 8 / 1e6:,.0f} | {' | '.join(cells)} |", flush=True)
            if rows == 5_000_000:
                traffic(folder)
    return None


if __name__ == "__main__":
    main()
