"""`nn::rms_norm` and `nn::layer_norm`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within, in_float64
from row_samples import (
    assert_higher_derivatives_agree,
    assert_splits,
    floats,
    kernels_of,
)
from vision_samples import nn, pinned, with_gradients

import jdispatch as jd


def stock_rms_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def stock_layer_norm(x, weight, bias):
    x -= jnp.mean(x, -1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight + bias


norms = pytest.mark.parametrize(
    ("op", "stock", "n_vectors"),
    [(nn.rms_norm, stock_rms_norm, 1), (nn.layer_norm, stock_layer_norm, 2)],
    ids=["rms_norm", "layer_norm"],
)


def arguments(rng, shape, n_vectors, specials=0):
    """The result's gradient, the rows, and the weight and any bias."""
    rows = [floats(rng, *shape, specials=specials) for _ in range(2)]
    return *rows, *(floats(rng, shape[-1]) for _ in range(n_vectors))


@norms
@pytest.mark.parametrize("shape", [(515, 9), (300, 531), (2, 2065)])
def test_kernels_agree_with_stock_jax(op, stock, n_vectors, shape):
    ours, theirs = jax.jit(with_gradients(op)), jax.jit(with_gradients(stock))
    for seed in range(20):
        args = arguments(np.random.default_rng(seed), shape, n_vectors, specials=seed % 5)
        assert_within(ours(*args), theirs(*args))
    assert kernels_of(with_gradients(op), *args) == ["rows", "rows"]


@norms
@pytest.mark.parametrize("shape", [(2, 3, 1), (0, 8), (3, 0)])
def test_small_and_empty_arrays(op, stock, n_vectors, shape):
    args = arguments(np.random.default_rng(0), shape, n_vectors)
    assert_within(jax.jit(with_gradients(op))(*args), jax.jit(with_gradients(stock))(*args), 1e-3)


@norms
def test_rows_of_zeros_denormals_and_numbers_whose_squares_overflow(op, stock, n_vectors):
    _, x, *vectors = arguments(np.random.default_rng(0), (515, 9), n_vectors)
    x[:4] *= np.float32([[0], [1e-40], [1e-25], [1e25]])
    x[4] = 7
    ours, theirs = op(x, *vectors), jax.jit(stock)(x, *vectors)
    assert_within(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[:2]), np.signbit(theirs[:2]))


def using(kernel, op):
    backward = nn.rms_norm_backward if op is nn.rms_norm else nn.layer_norm_backward
    return pinned({op: kernel, backward: kernel}, with_gradients(op))


@norms
@pytest.mark.parametrize("kernel", ["rows", "default"])
@pytest.mark.parametrize("shape", [(3, 200_001), (50_000, 8)], ids=["long", "many"])
def test_sums_are_accurate_with_a_large_mean(op, stock, n_vectors, shape, kernel):
    grad, x, *vectors = arguments(np.random.default_rng(0), shape, n_vectors)
    args = grad + np.float32(0.1), x + np.float32(1e4), *vectors
    ours, exact = using(kernel, op), with_gradients(stock)
    assert_within(ours(*args), in_float64(exact, *args), 5e-6)
    args[1][0, 5], args[1][1, 2] = np.inf, np.nan
    assert_within(ours(*args)[:2], in_float64(exact, *args)[:2], 5e-6)


@pytest.mark.parametrize("rows", [2, 6], ids=["catch-all", "kernel"])
def test_a_row_that_barely_varies_keeps_its_digits_at_any_batch_size(rows):
    grad, x, *vectors = arguments(np.random.default_rng(0), (rows, 771), 2)
    x = np.float32(1e4 + 0.01 * x)
    x[0] = 12345.678
    actual = jax.jit(with_gradients(nn.layer_norm))(grad, x, *vectors)
    assert_within(actual, in_float64(with_gradients(stock_layer_norm), grad, x, *vectors))


def test_rows_that_are_written_past_the_cache():
    args = [
        np.tile(x, (64, 1)[: x.ndim]) for x in arguments(np.random.default_rng(0), (64, 768), 0)
    ]
    vectors = floats(np.random.default_rng(1), 2, 768)
    run = jax.jit(with_gradients(nn.layer_norm))
    whole, part = run(*args, *vectors), run(*(x[:64] for x in args), *vectors)
    for big, small in zip(whole[:2], part):
        np.testing.assert_array_equal(big, np.tile(small, (64, 1)))


def test_float64_keeps_its_digits():
    args = arguments(np.random.default_rng(0), (64, 77), 2)
    ours = pinned(
        {nn.layer_norm: "rows", nn.layer_norm_backward: "rows"}, with_gradients(nn.layer_norm)
    )
    expected = in_float64(with_gradients(stock_layer_norm), *args)
    assert_within(in_float64(ours, *args), expected, 1e-13)


@norms
@pytest.mark.parametrize("vector_dtype", [jnp.float16, jnp.float32])
def test_half_precision_is_summed_in_float32(op, stock, n_vectors, vector_dtype):
    grad, x, *vectors = arguments(np.random.default_rng(0), (64, 77), n_vectors)
    args = [(300 * x).astype(np.float16), *(v.astype(vector_dtype) for v in vectors)]
    result, *gradients = jax.jit(with_gradients(op))(grad.astype(vector_dtype), *args)
    assert [y.dtype for y in (result, *gradients)] == [vector_dtype, *(a.dtype for a in args)]
    assert_within(result, jax.jit(stock)(*(a.astype(np.float32) for a in args)), 1e-3)


def test_eps_is_used():
    x, weight = np.full((64, 64), 3, np.float32), np.ones(64, np.float32)
    np.testing.assert_allclose(nn.rms_norm(x, weight, 16), 3 / 5, rtol=1e-6)


@norms
def test_forward_mode_and_second_derivatives(op, stock, n_vectors):
    _, x, *vectors = arguments(np.random.default_rng(0), (64, 77), n_vectors)
    assert_higher_derivatives_agree(
        lambda x: op(x, x[0], *vectors[1:]), lambda x: stock(x, x[0], *vectors[1:]), x
    )


def test_splits_over_devices():
    grad, x, *vectors = arguments(np.random.default_rng(0), (256, 77), 2)
    assert_splits(with_gradients(nn.layer_norm), (grad, x), vectors)


@norms
def test_opcheck(op, stock, n_vectors):
    jd.opcheck(op, arguments(np.random.default_rng(0), (64, 77), n_vectors)[1:])
