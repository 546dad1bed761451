"""The GPU kernels are right in Pallas's interpreter, lower for CUDA, and run only when asked."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import assert_identical, awkward_rows

import jdispatch as jd

pytest.importorskip("jax.experimental.pallas.mosaic_gpu", reason="it needs absl-py in JAX 0.10")

# Public only from JAX 0.12 on.
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode
from jax.experimental.mosaic.gpu import core as mosaic

from jdispatch_kernels.array.recurrence import definition, gpu
from jdispatch_kernels.array.top_k.gpu import top_k_positions
from jdispatch_kernels.nn.cross_entropy.gpu import summarize

array = jd.ops.array
MATRICES = np.random.default_rng(0).uniform(-1, 1, (3, 2, 33, 65)).astype(np.float32)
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


@pytest.mark.parametrize("shape", [(3, 4, 1), (2, 2, 256)], ids=["few columns", "whole blocks"])
def test_other_layouts_of_a_recurrence_in_the_interpreter(shape):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(np.float32)
    expected = b.copy()
    for t in range(1, shape[1]):
        expected[:, t] += a[:, t] * expected[:, t - 1]
    with force_gpu_interpret_mode():
        np.testing.assert_allclose(gpu.recurrence(a, b), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "shape", "blocks"),
    [
        (lambda x: top_k_positions(x, 2), (70_000, 128), 70_000),
        (summarize, (70_000, 128), 70_000),
        (lambda x: gpu.recurrence(x, x), (70_000, 2, 128), 70_000),
        (lambda x: gpu.recurrence(x, x), (70_000, 2, 1), 547),
        (lambda x: gpu.recurrence(x, x), (70_000, 1), 1),
    ],
    ids=["top_k", "cross_entropy", "matrices", "last axis", "one sequence"],
)
def test_blocks_lie_along_cudas_long_axis_with_little_padding(kernel, shape, blocks, monkeypatch):
    launches, lower = [], mosaic._lower_as_gpu_kernel

    def noting(body, grid, *args, in_shapes, **kwargs):
        launches.append((grid, math.prod(in_shapes[0].shape)))
        return lower(body, grid, *args, in_shapes=in_shapes, **kwargs)

    monkeypatch.setattr(mosaic, "_lower_as_gpu_kernel", noting)
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    jax.jit(kernel).trace(x).lower(lowering_platforms=("cuda",))
    [(grid, size)] = launches
    assert grid == (blocks, 1, 1)
    assert size < 1.01 * x.size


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
