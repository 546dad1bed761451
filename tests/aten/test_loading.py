"""The namespaces load at first touch, whole, and without PyTorch."""

import subprocess
import sys

SCRIPT = """
import sys
from concurrent.futures import ThreadPoolExecutor
import jdispatch as jd

assert "jdispatch_kernels.aten" not in sys.modules
with ThreadPoolExecutor(4) as pool:
    seen = set(pool.map(lambda _: len(list(jd.ops.aten)), range(4)))
assert seen == {len(list(jd.ops.aten))} and min(seen) > 193, seen
assert not {"numba", "jdispatch_kernels.nn", "jdispatch_kernels.array"} & set(sys.modules)

import numpy as np
assert jd.ops.prim.T(jd.ops.aten.relu(np.eye(2, 3))).shape == (3, 2)
assert "torch" not in sys.modules
"""


def test_first_touch_from_several_threads():
    subprocess.run([sys.executable, "-W", "error", "-c", SCRIPT], check=True, timeout=600)
