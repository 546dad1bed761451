import contextlib

import pytest

import jdispatch as jd


@pytest.fixture(autouse=True, scope="module")
def catch_all_kernels():
    """Saves compiling the tuned kernels, which their own tests hold to the catch-alls.

    `python -m tests.aten.conformance` does run them.
    """
    with contextlib.ExitStack() as pins:
        for op in (*jd.ops.array, *jd.ops.linalg, *jd.ops.nn, *jd.ops.random):
            if "default" in op.kernels and op.primitive:
                pins.enter_context(jd.use_kernel(op, "default"))
        yield
