"""`median`, `quantile`, `top_k` and `argmax` give JAX's results, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import (
    CONVERTED,
    NATIVE,
    assert_identical,
    awkward_rows,
    hard_rows,
    kernels_of,
    precision,
)
from checks import assert_close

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
    [("float32", n) for n in (1, 2, 5, 1000)] + [("float64", 301)],
)
def test_median_and_its_gradient_agree_with_jnp(dtype, n):
    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        assert kernels_of(array.median, x) == (
            {"bisection", "selection"} if n >= 5 else {"default"}
        )
        run = jax.jit(value_and_gradient, static_argnums=0)
        expected, gradient = run(middle_of_a_stable_sort, x)
        if n in (2, 5):
            np.testing.assert_array_equal(expected, jnp.median(x, -1))
        actual, actual_gradient = run(array.median, x)
    assert_identical(actual, expected, nan_bits=False)
    np.testing.assert_array_equal(actual_gradient, gradient)


@pytest.mark.parametrize("n, count", [(200, 8), (5000, 8), (5000, 9), (66_000, 5)])
def test_ranks_are_found_in_rows_that_mislead_a_sample(n, count):
    x = np.nan_to_num(np.stack([*hard_rows(n)]), nan=7, posinf=np.inf, neginf=-np.inf)
    ranks = np.int32([0, n - 1, n // 2, n // 2 + 1, n // 97, n // 3, n // 3, n - 40, 1][:count])
    order = np.argsort(np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x), stable=True)[:, ranks]
    expected = np.take_along_axis(x, order, 1), order.astype(np.int32)
    assert_identical(array.ranked_rows(x, ranks), expected)


@pytest.mark.parametrize("n", [2, 17])
def test_ranks_of_many_short_rows(n):
    x = np.concatenate([awkward_rows("float32", n, seed) for seed in (0, 1)])
    ranks = np.int32([-1, 0, n // 2, n])
    assert kernels_of(array.ranked_rows, x, ranks) == {"all_pairs"}
    with jd.use_kernel(array.ranked_rows, "default"):
        expected = array.ranked_rows(x, ranks)
    assert_identical(array.ranked_rows(x, ranks), expected)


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
    + [(dtype, 333, [3, 40, 333]) for dtype in ("int32", "float64")]
    + [(dtype, 70, [5]) for dtype in CONVERTED[::2]],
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


def test_keywords_of_jnp():
    x = np.random.default_rng(0).standard_normal((40, 3, 2), np.float32)

    def results(x, median, top_k):
        kept = [median(x, axis, keepdims=True) for axis in (None, 0, (2, 0))]
        return kept, top_k(x, 2, axis=0)

    run = jax.jit(results, static_argnums=(1, 2))
    assert_identical(run(x, array.median, array.top_k), run(x, jnp.median, jax.lax.top_k))
    with pytest.raises(jd.ArgumentError, match="repeats an axis"):
        array.median(x, (0, -3))


def test_quantile_and_its_gradient_agree_with_jnp():
    x = np.random.default_rng(0).standard_normal((700, 4), np.float32) + np.float32([0, 0, 1e4, 0])
    x[5, 1], x[:50, 3] = np.nan, np.inf
    q = np.float32([0, 0.25, 0.9, 0.5005])

    @functools.partial(jax.jit, static_argnums=0)
    def results(quantile, x):
        others = [
            quantile(x, q, 0, method=method)
            for method in ("lower", "higher", "midpoint", "nearest")
        ]
        return *value_and_gradient(lambda x: quantile(x, q, 0), x), others

    (value, gradient, others), expected = results(array.quantile, x), results(jnp.quantile, x)
    assert_close((value, others), expected[::2], 1e-6)
    assert_close(gradient[:, 0], expected[1][:, 0], 1e-6)


def test_many_quantiles_and_bad_ones():
    x, q = np.arange(101, dtype=np.int32)[::-1], np.linspace(0, 1, 51, dtype=np.float32)
    np.testing.assert_allclose(array.quantile(x, q), 100 * q, atol=1e-4)
    assert array.quantile(x, 0.25, keepdims=True).tolist() == [25]
    with pytest.raises(jd.ArgumentError, match="`method` is 'cubic'"):
        array.quantile(x, 0.5, method="cubic")
    with pytest.raises(jd.ShapeError, match="`q` has shape"):
        array.quantile(x, q[None])


@pytest.mark.parametrize(
    "dtype, n", [("float32", 25), ("float32", 1100), ("int64", 300), ("bfloat16", 70)]
)
def test_argmax_and_argmin_agree_with_jnp(dtype, n):
    def results(library, x):
        return [
            f(y, axis) for f in (library.argmax, library.argmin) for y, axis in ((x, 1), (x.T, 0))
        ]

    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        ours = functools.partial(results, array)
        assert "vectors" in kernels_of(ours, x)
        assert_identical(jax.jit(ours)(x), jax.jit(functools.partial(results, jnp))(x))


def test_argmax_edges():
    x = jnp.array([[1, 5], [7, 7]])
    assert array.argmax(x, None, keepdims=True).tolist() == [[2]]
    assert array.argmin(x, keepdims=True).tolist() == [[0], [0]]
    with pytest.raises(jd.ShapeError, match="is empty"):
        array.argmax(jnp.zeros((2, 0)))
