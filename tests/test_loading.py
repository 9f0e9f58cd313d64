"""The public names load on first use, and leave the garbage collector as they found it."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("setup", ["pass", "gc.disable()", "gc.freeze()"])
def test_loading_a_name_keeps_the_collectors_state(setup):
    code = f"""
import gc, causalgraph as cg
kept = []
{setup}
def state():
    return gc.isenabled(), any(each is kept for each in gc.get_objects())
before = state()
assert cg.Graph.__name__ == "Graph" and not hasattr(cg, "absent")
assert state() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_default_estimate_loads_nothing_for_other_features():
    code = """
import sys, causalgraph as cg, pandas as pd
data = pd.DataFrame({"t": [0, 1] * 5, "y": range(10)})
print(cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), data))
others = ".subgroups", ".imputation", ".chained", ".plots", ".descriptive"
own = [name for name in sys.modules if name.startswith("causalgraph")]
assert not [name for name in own if name.endswith(others)]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
