import contextlib

import pytest

import jdispatch as jd


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch").default_generator.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def few_tuned_kernels():
    """Saves compiling kernels that their own tests hold to the catch-alls. The fused ones stay."""
    with contextlib.ExitStack() as pins:
        for op in (*jd.ops.array, *jd.ops.linalg, *jd.ops.nn, *jd.ops.random):
            if "default" in op.kernels and op.primitive and "fused" not in op.name:
                pins.enter_context(jd.use_kernel(op, "default"))
        yield
