"""`median` and `top_k` give JAX's results, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import CONVERTED, NATIVE, assert_identical, awkward_rows, kernels_of, precision

import jdispatch as jd

array = jd.ops.array


def value_and_gradient(fn, x):
    value, pull_back = jax.vjp(fn, x)
    return value, pull_back(1 + jnp.arange(value.size, dtype=x.dtype).reshape(value.shape))[0]


def middle_of_a_stable_sort(x):
    """`jnp.median`, which in JAX 0.12 takes any of several tied elements, such as 0.0 or -0.0."""
    x = jnp.sort(jnp.where(jnp.isnan(x).any(-1, keepdims=True), jnp.nan, x))
    return (x[:, (x.shape[1] - 1) // 2] + x[:, x.shape[1] // 2]) * 0.5


@pytest.mark.parametrize(
    "dtype, n",
    [("float32", n) for n in (1, 2, 5, 128, 1000)] + [("float64", 301)],
)
def test_median_and_its_gradient_agree_with_jnp(dtype, n):
    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        assert kernels_of(array.median, x) == {"bisection" if n >= 5 else "default"}
        run = jax.jit(value_and_gradient, static_argnums=0)
        expected, gradient = run(middle_of_a_stable_sort, x)
        np.testing.assert_array_equal(expected, jnp.median(x, -1))
        actual, actual_gradient = run(array.median, x)
    assert_identical(actual, expected, nan_bits=False)
    np.testing.assert_array_equal(actual_gradient, gradient)


@pytest.mark.parametrize("dtype, axis", [("int32", 0), ("bool", 1), ("bfloat16", -1)])
def test_median_of_other_dtypes_and_axes(dtype, axis):
    x = jnp.asarray(np.random.default_rng(0).integers(0, 50, (6, 8)).astype(jnp.dtype(dtype)))
    assert_identical(array.median(x, axis), jnp.median(x, axis))


def test_an_empty_axis_has_no_median():
    assert array.median(jnp.zeros((0, 3))).shape == (0,)
    with pytest.raises(jd.ShapeError, match="is empty"):
        array.median(jnp.zeros((3, 0)))


@pytest.mark.parametrize(
    "dtype, n, ks",
    [("float32", 37, [1, 8, 37]), ("float32", 1500, [1, 8, 9, 300, 1500])]
    + [(dtype, 333, [3, 40, 333]) for dtype in NATIVE[1:]]
    + [(dtype, 70, [5]) for dtype in CONVERTED],
)
def test_top_k_agrees_with_lax(dtype, n, ks):
    def results(top_k):
        return lambda x: [top_k(x, k) for k in ks]

    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        ours = results(array.top_k)
        assert kernels_of(ours, x) >= {"threshold" if dtype in NATIVE else "converted"}
        assert_identical(jax.jit(ours)(x), jax.jit(results(jax.lax.top_k))(x))


def test_top_k_when_the_greatest_all_fall_in_one_group():
    x = np.random.default_rng(0).standard_normal((2, 4096), np.float32)
    x[:, 5::16] += 100
    assert_identical(array.top_k(x, 8), jax.lax.top_k(x, 8))


def test_top_k_gradient():
    x = awkward_rows("float32", 37)
    ours, theirs = (
        jax.jit(functools.partial(value_and_gradient, lambda x, f=top_k: f(x, 5)[0]))(x)
        for top_k in (array.top_k, jax.lax.top_k)
    )
    assert_identical(ours, theirs)


@pytest.mark.parametrize("shape, k", [((2, 40), 0), ((0, 40), 2), ((2, 0), 0), ((2, 1), 1)])
def test_top_k_of_next_to_nothing(shape, k):
    assert_identical(array.top_k(jnp.zeros(shape), k), jax.lax.top_k(jnp.zeros(shape), k))


def test_top_k_refuses_what_has_no_answer():
    with pytest.raises(jd.ShapeError, match="`k` is 4, but a row of `x` has 3"):
        array.top_k(jnp.zeros(3), 4)
    with pytest.raises(jd.DispatchError, match="k"):
        array.top_k(jnp.zeros(3), -1)
    with pytest.raises(jd.ArgumentError, match="no order"):
        array.top_k(jnp.zeros(3, complex), 1)
