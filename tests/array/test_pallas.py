"""The GPU kernels are right in Pallas's interpreter, lower for CUDA, and run only when asked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import assert_identical, awkward_rows

import jdispatch as jd

pytest.importorskip("jax.experimental.pallas.mosaic_gpu", reason="it needs absl-py in JAX 0.10")

# Public only from JAX 0.12 on.
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode

from jdispatch_kernels.array.recurrence import definition, gpu
from jdispatch_kernels.array.top_k.gpu import top_k_positions

array = jd.ops.array
MATRICES = np.random.default_rng(0).uniform(-1, 1, (3, 2, 33, 3)).astype(np.float32)
CALLS = {
    "top_k": (functools.partial(array.top_k, k=5), [awkward_rows("float32", 5000)]),
    "recurrence_columns": (array.recurrence_columns, MATRICES[:2]),
    "recurrence_columns_backward": (array.recurrence_columns_backward, MATRICES),
}


def test_top_k_in_the_interpreter():
    x = awkward_rows("float32", 4098)[[6, -12, -10]]
    x[-1, 3:] = np.uint32(2**32 - 1).view(np.float32)  # As low as the padding.
    with force_gpu_interpret_mode():
        assert_identical(top_k_positions(jnp.asarray(x), 5), jax.lax.top_k(x, 5)[1])


def test_recurrence_and_its_gradients_in_the_interpreter():
    a, b, dh = MATRICES
    h, pull_back = jax.vjp(array.recurrence_columns, a, b)
    with force_gpu_interpret_mode():
        actual = (gpu.recurrence(a, b), *definition._pallas_backward(a, h, dh))
    np.testing.assert_allclose(actual, (h, *pull_back(dh)), atol=1e-6)


@pytest.mark.parametrize("name", CALLS)
def test_lowers_for_cuda_only_when_pinned(name):
    fn, args = CALLS[name]

    def text():
        return (
            jax.jit(lambda *xs: fn(*xs)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        )

    assert "mosaic_gpu" not in text()
    with jd.use_kernel(getattr(array, name), "pallas"):
        assert "mosaic_gpu" in text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_on_a_gpu(name):
    fn, args = CALLS[name]
    expected = fn(*args)
    with jd.use_kernel(getattr(array, name), "pallas"):
        actual = fn(*args)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
