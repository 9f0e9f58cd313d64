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
