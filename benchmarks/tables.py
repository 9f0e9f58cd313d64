"""What the benchmarks share: Markdown tables, a row beside a peer, and a choice of parts."""

import sys
import warnings
from importlib.util import find_spec

import numpy as np

from benchmarks.timing import timed

BESIDE_PEERS = ["job", "ours, s", "peers, s", "faster by"]


def table(header, rows):
    """Print a Markdown table, each row as soon as it is ready."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def covered(intervals, truth):
    """The share of intervals that hold the truth, in words."""
    return f"{np.mean([low <= truth <= high for low, high in intervals]):.1%}"


def beside_peers(name, ours, peers, require_agreement=None):
    """Our time, that of each peer by its package's name, and the ratio to the fastest of them."""
    own, effect = timed(ours, 1)
    times, absent = {}, []
    for package, job in peers.items():
        if find_spec(package) is None:
            absent.append(f"skipped: pip install {package}")
            continue
        times[package], found = timed(job, 1)
        if require_agreement:
            require_agreement(effect, found)
    theirs = [f"{package} {taken:.2g}" for package, taken in times.items()]
    ratio = f"{min(times.values()) / own:.1f}x" if times else ""
    return name, f"{own:.2g}", ", ".join(theirs + absent), ratio


def main(*parts):
    """Run the parts named on the command line, or all."""
    warnings.simplefilter("ignore")
    named = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or named:
        named[name]()
