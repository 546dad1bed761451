"""The scans and `linear_recurrence` agree with their definitions, and lose no accuracy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import NATIVE, assert_identical, kernels_of, precision
from checks import assert_close, assert_within

import jdispatch as jd

array = jd.ops.array
# One column, part of a vector, strips shared among tasks, and more columns than go at once.
SHAPES = [(3, 8, 1), (2, 137, 1), (2, 9, 5), (3, 70, 700), (1, 8, 1100)]
CASES = [("float32", shape) for shape in SHAPES]
# Only the CPU kernels treat one column and several apart.
KERNELS = [("default", 1), ("single_pass", 1), ("single_pass", 3)]


def whole_numbers(shape, dtype, low=-9, high=10, seed=0):
    """Sums of these are exact in any order. One in fifty floats is not an ordinary number."""
    rng = np.random.default_rng(seed)
    x = rng.integers(low, high, shape).astype(dtype)
    if x.dtype.kind == "f":
        odd = np.array([np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).smallest_subnormal], dtype)
        x = np.where(rng.random(shape) < 0.02, rng.choice(odd, shape), x)
    return x


def with_gradient(fn):
    def run(cotangent, *args):
        value, pull_back = jax.vjp(fn, *args)
        return value, *pull_back(cotangent)

    return jax.jit(run)


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype, shape", CASES + [(d, s) for d in NATIVE[1:3] for s in SHAPES[1:3]])
def test_cumsum_agrees_with_numpy_in_both_directions(dtype, shape):
    x = whole_numbers(shape, dtype)
    if x.dtype.kind == "i":
        x *= np.iinfo(dtype).max // 10  # Sums wrap around.
    with precision(dtype):
        assert kernels_of(lambda x: array.cumsum(x, 1), x) == {"single_pass"}
        actual = jax.jit(lambda x: (array.cumsum(x, 1), array.cumsum_columns(x, True)))(x)
    x = np.where(abs(x) < 1e-30, 0, x)  # Denormals count as zero.
    with np.errstate(invalid="ignore"):
        assert_equal(actual, [x.cumsum(1, dtype), x[:, ::-1].cumsum(1, dtype)[:, ::-1]])


@pytest.mark.parametrize(
    "x, axis",
    [
        (np.full((2, 20), -0.0, np.float32), 1),
        (np.full((2, 1), -0.0, np.float32), 1),
        (np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2), -3),
        (np.ones((2, 3), np.float32), None),
        (np.ones((2, 3), bool), 1),
        (np.full((2, 3), 100, np.int8), 1),
        (np.zeros((2, 0, 3), np.float32), 1),
        (np.zeros((2, 3, 0), np.float32), 1),
    ],
)
def test_cumsum_edges(x, axis):
    assert_identical(array.cumsum(x, axis), jnp.cumsum(x, axis))


@pytest.mark.parametrize("dtype, mean", [("float32", 0), ("float32", 1e4), ("float64", 1e4)])
@pytest.mark.parametrize("columns", [1, 3])
def test_long_sums_are_as_accurate_as_jnp(dtype, mean, columns):
    x = (mean + np.random.default_rng(0).standard_normal((1, 60_000, columns))).astype(dtype)
    exact = np.cumsum(x, 1, np.longdouble) if dtype == "float32" else exact_sums(x)
    with precision(dtype):
        ours, theirs = (
            np.abs(np.asarray(f(x, 1)) - exact).max() for f in (array.cumsum, jnp.cumsum)
        )
    assert ours <= theirs


def exact_sums(x):
    """Elements near 1e4 are multiples of 2**-39, so Python's integers hold their sums."""
    return ((x * 2.0**39).astype(np.int64).astype(object).cumsum(1) / 2**39).astype(np.float64)


def test_cumsum_gradient():
    x, cotangent = (whole_numbers((2, 37, 3), "float32", seed=seed) for seed in (0, 1))
    ours, theirs = (with_gradient(lambda x, f=f: f(x, 1)) for f in (array.cumsum, jnp.cumsum))
    assert_equal(ours(cotangent, x), theirs(cotangent, x))


def stepwise(a, b):
    """The definition, along axis 1."""
    lines = (a.swapaxes(0, 1), b.swapaxes(0, 1))
    _, h = jax.lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros_like(b[:, 0]), lines)
    return h.swapaxes(0, 1)


def recurrence(a, b):
    return array.linear_recurrence(a, b, 1)


@pytest.mark.parametrize("dtype, shape", [*CASES, ("float64", SHAPES[1]), ("float64", (2, 9, 13))])
def test_recurrence_and_its_gradients_follow_the_definition(dtype, shape):
    a = whole_numbers(shape, dtype, -1, 2)
    b, cotangent = (whole_numbers(shape, dtype, seed=seed) for seed in (1, 2))
    with precision(dtype):
        ours = with_gradient(recurrence)
        assert kernels_of(ours, cotangent, a, b) == {"single_pass"}
        assert_equal(ours(cotangent, a, b), with_gradient(stepwise)(cotangent, a, b))


def test_a_complex_recurrence_has_second_derivatives():
    x = np.random.default_rng(0).uniform(-1, 1, (1, 5, 4)).astype(np.float32).view(np.complex64)

    def hessian(scan):
        return jax.jit(jax.hessian(lambda x: (scan(x, x * x) ** 2).sum(), holomorphic=True))(x)

    np.testing.assert_allclose(hessian(recurrence), hessian(stepwise), rtol=1e-4, atol=1e-5)


def test_recurrence_broadcasts_and_promotes_along_any_axis():
    b = np.arange(6, dtype=np.int32).reshape(1, 3, 2)
    np.testing.assert_array_equal(
        array.linear_recurrence(0.5, b, -2), [[[0, 1], [2, 3.5], [5, 6.75]]]
    )
    np.testing.assert_array_equal(array.linear_recurrence(2, b, 2), [[[0, 1], [2, 7], [4, 13]]])
    np.testing.assert_array_equal(array.linear_recurrence(2, b, 0), b)
    assert array.linear_recurrence(0.5, jnp.zeros((2, 0)), 1).shape == (2, 0)


def test_recurrence_refuses_bad_arguments():
    with pytest.raises(jd.ShapeError, match="don't broadcast"):
        array.linear_recurrence(jnp.zeros(3), jnp.zeros(4), 0)
    with pytest.raises(jd.ShapeError, match="`axis` is 1"):
        array.linear_recurrence(jnp.zeros(3), jnp.zeros(3), 1)


def test_a_column_sum_outgrows_its_error_term():
    x = jnp.full((6_000_000, 2), 0.1)
    assert_within(array.cumsum(x, 0)[-1], np.full(2, 6e6 * np.float64(x[0, 0])), 1e-6, 0)


def long_columns(columns):
    """Matrices of small steps, far from zero, and with infinities and NaN late in a column."""
    x = np.random.default_rng(0).standard_normal((4, 30_000, columns)).astype(np.float32)
    x[0], x[1] = 0.1, x[1] + 1e4
    x[2, 20_000], x[2, 25_000], x[3, 9_000] = np.inf, -np.inf, np.nan
    return x


@pytest.mark.parametrize("kernel, columns", [*KERNELS, ("single_pass", 17)])
def test_long_sums_and_recurrences_against_float64(kernel, columns):
    x = long_columns(columns)
    with np.errstate(invalid="ignore"):
        sums, scale = (np.cumsum(terms, 1, float) for terms in (x, abs(x)))
    with (
        jd.use_kernel(array.cumsum_columns, kernel),
        jd.use_kernel(array.recurrence_columns, kernel),
        jd.use_kernel(array.recurrence_columns_backward, kernel),
    ):
        h, _, db = with_gradient(recurrence)(x[:, ::-1], np.ones_like(x), x)
        assert_within([array.cumsum(x, 1), h, db[:, ::-1]], [sums] * 3, 1e-6, scale)


@pytest.mark.parametrize("kernel, columns", KERNELS)
def test_long_log_sums_against_float64(kernel, columns):
    x = long_columns(columns)
    x[3, :5], x[2, :2] = -np.inf, [[0], [-20]]
    with np.errstate(invalid="ignore"):
        exact = np.logaddexp.accumulate(x.astype(float), 1)
    with jd.use_kernel(array.cumlogsumexp_columns, kernel):
        actual = array.cumlogsumexp(x, 1)
    assert_within(actual, exact, 2e-6, 1)
    assert_within(actual[2, 1], exact[2, 1], 1e-5, 0)


@pytest.mark.parametrize("shape", [(9, 37, 1), (2, 9, 21)])
def test_log_sums_in_both_directions_with_infinities(shape):
    x = 30 * whole_numbers(shape, "float32")
    with np.errstate(invalid="ignore"):
        down, up = (np.logaddexp.accumulate(y.astype(float), 1) for y in (x, x[:, ::-1]))
    actual = [array.cumlogsumexp_columns(x, reverse) for reverse in (False, True)]
    assert_within(actual, [down, up[:, ::-1]], 1e-6, 1)


@pytest.mark.parametrize("kernel, columns", KERNELS)
def test_long_products_against_float64(kernel, columns):
    x = 1 + np.random.default_rng(0).standard_normal((4, 30_000, columns), np.float32) / 100
    x[1, 99], x[2, 99], x[2, 999], x[3, 99] = 0, -np.inf, 0, np.nan
    with np.errstate(invalid="ignore"), jd.use_kernel(array.cumprod_columns, kernel):
        assert_within(array.cumprod(x, 1), np.cumprod(x, 1, float), 3e-5, 0)


@pytest.mark.parametrize(
    "name, dtype", [("cummax", "float32"), ("cummin", "int64"), ("cumprod", "float32")]
)
def test_running_extremes_and_products_agree_with_numpy(name, dtype):
    def ours(arrays):
        return [getattr(array, name)(x, 1, reverse=r) for x in arrays for r in (False, True)]

    scan = {"cummax": np.maximum, "cummin": np.minimum, "cumprod": np.multiply}[name].accumulate

    arrays = [whole_numbers(shape, dtype, -1, 2) for shape in (*SHAPES[1:3], SHAPES[4])]
    arrays = arrays if name == "cumprod" else [*arrays, whole_numbers((3, 37, 1), dtype, -99, 99)]
    with precision(dtype):
        assert kernels_of(ours, arrays) == {"single_pass"}
        flushed = [np.where(abs(x) < 1e-30, 0, x) for x in arrays]
        with np.errstate(invalid="ignore"):
            expected = [scan(x[:, ::by], 1)[:, ::by] for x in flushed for by in (1, -1)]
        for actual, wanted in zip(jax.jit(ours)(arrays), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 0, 1e-37)  # Denormals count as zero.


SCANS = {
    "cumprod": (array.cumprod, lambda x: jax.lax.scan(lambda p, x: (p * x,) * 2, 1.0, x)[1]),
    "cumlogsumexp": (
        functools.partial(array.cumlogsumexp, reverse=True),
        lambda x: jnp.log(jnp.exp(x) @ np.tri(9, dtype=x.dtype)),
    ),
}


@pytest.mark.parametrize("name", SCANS)
def test_second_derivatives_of_scans(name):
    x = np.float32([0.5, 1.5, 1.5, 0, -1, 2, 0.25, 1, -0.5])

    def derivatives(scan):
        gradient = jax.grad(lambda x: (scan(x) ** 2).sum())
        return jax.jit(jax.jacfwd(lambda x: (gradient(x),) * 2, has_aux=True))(x)

    assert_close(*map(derivatives, SCANS[name]), 2e-5)


def test_a_scan_takes_a_dtype():
    x = np.full(9, 100, np.int8)
    assert_identical(array.cumsum(x, dtype="int32"), jnp.cumsum(x, dtype="int32"))
    assert array.cummax(np.array([False, True, False])).tolist() == [False, True, True]
