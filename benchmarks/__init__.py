"""Simulations and timings. Run each as `python -m benchmarks.NAME`. Only `cores` uses threads."""

import os

# Set before numpy loads, and inherited by the peers' processes.
for name in (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "NUMBA_NUM_THREADS",
):
    os.environ[name] = "1"
