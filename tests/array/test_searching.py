"""`searchsorted`, `bincount` and `nonzero` give `jnp`'s results, whatever the elements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import NATIVE, assert_identical, awkward_rows, kernels_of, precision
from checks import assert_within

import jdispatch as jd

array = jd.ops.array


def both_sides(library):
    return lambda table, values: [library.searchsorted(table, values, s) for s in ("left", "right")]


@pytest.mark.parametrize(
    "dtype, n",
    [("float32", n) for n in (2, 256, 4200)]
    + [(dtype, 130) for dtype in ("int32", "float64", "uint32")],
)
def test_searchsorted_agrees_with_jnp(dtype, n):
    ours, theirs = jax.jit(both_sides(array)), jax.jit(both_sides(jnp))
    with precision(dtype):
        tables = np.asarray(jnp.sort(awkward_rows(dtype, n)))
        values = awkward_rows(dtype, n)[:, :40]
        expected = "vector_tree" if dtype in NATIVE else "converted"
        assert expected in kernels_of(array.searchsorted, tables[0], values)
        for table in tables:
            assert_identical(ours(table, values), theirs(table, values))


def test_a_few_values_in_a_long_table():
    ours, theirs = jax.jit(both_sides(array)), jax.jit(both_sides(jnp))
    values = awkward_rows("float32", 1)
    for table in np.asarray(jnp.sort(awkward_rows("float32", 5000))):
        assert_identical(ours(table, values), theirs(table, values))


def test_values_that_rise_are_merged_with_the_table():
    ours, theirs = jax.jit(both_sides(array)), jax.jit(both_sides(jnp))
    rows = np.asarray(jnp.sort(awkward_rows("float32", 1500)))
    for table in rows[[0, 6, 11, -15, -12, -3]]:
        assert_identical(ours(table, rows), theirs(table, rows))


@pytest.mark.parametrize("count", [1, 300])
def test_an_unsorted_table_gives_positions_within_it(count):
    values = awkward_rows("float32", count)
    for table in awkward_rows("float32", 4096):
        positions = np.asarray(array.searchsorted(table, values))
        assert positions.min() >= 0 and positions.max() <= table.size


@pytest.mark.parametrize(
    "table, values",
    [
        (np.arange(5, dtype=np.int32), np.float32([[1.5, 2]])),
        (np.zeros(0, np.float32), np.float32([[1, 2]])),
        (np.float32([1, 2]), np.zeros((0, 2), np.float32)),
        (np.float32([1, 2]), 2),
    ],
    ids=["promoted", "no table", "no values", "a number"],
)
def test_searchsorted_edges(table, values):
    expected = [np.asarray(found, np.int32) for found in both_sides(np)(table, values)]
    assert_identical(jax.jit(both_sides(array))(table, values), expected)


def test_searchsorted_refuses_bad_arguments():
    with pytest.raises(jd.ArgumentError, match="`side` is 'Left'"):
        array.searchsorted(jnp.zeros(2), jnp.zeros(2), "Left")
    with pytest.raises(jd.ShapeError, match="sorted"):
        array.searchsorted(jnp.zeros((2, 2)), jnp.zeros(2))


def bins(dtype, n):
    small = np.random.default_rng(0).integers(-3, 14, (4, n)).astype(dtype)
    return np.concatenate([small, awkward_rows(dtype, n)])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "int16", "bool"])
def test_bincount_clips_negatives_and_drops_the_rest(dtype):
    with precision(dtype):
        x = bins(dtype, 50)
        kernel = "default" if dtype in ("int16", "bool") else "counted"
        assert kernels_of(lambda x: array.bincount(x, 10), x) == {kernel}
        expected = jax.jit(jax.vmap(lambda x: jnp.bincount(x, length=10)))(x)
        assert_identical(array.bincount(x, 10), expected)


def test_rows_that_tasks_share_are_counted_once():
    x = np.random.default_rng(0).integers(0, 7, (3, 150_001), np.int32)
    np.testing.assert_array_equal(array.bincount(x, 7), [np.bincount(row) for row in x])


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_bincount_sums_weights_in_order(dtype):
    with precision(dtype):
        weights = jnp.asarray(awkward_rows(dtype, 50))
        x = np.random.default_rng(0).integers(-3, 14, weights.shape, np.int32)
        expected = jax.jit(jax.vmap(lambda x, w: jnp.bincount(x, w, length=10)))(x, weights)
        actual = array.bincount(x, 10, weights)
    assert_identical(actual, expected, nan_bits=False)


def test_bincount_gradient_reaches_the_counted_weights():
    x, scale = jnp.array([[2, -1, 0, 3, 2]]), jnp.array([1.0, 2.0, 4.0])
    gradient = jax.grad(lambda w: (array.bincount(x, 3, w) * scale).sum())(jnp.ones((1, 5)))
    np.testing.assert_array_equal(gradient, [[4, 1, 1, 0, 4]])


def test_bincount_edges():
    np.testing.assert_array_equal(array.bincount(jnp.zeros(0, int), 2), [0, 0])
    assert array.bincount(jnp.zeros(3, int), 0).shape == (0,)
    with pytest.raises(jd.ArgumentError, match="must hold integers"):
        array.bincount(jnp.zeros(3), 2)
    with pytest.raises(jd.ShapeError, match="weights"):
        array.bincount(jnp.zeros(3, int), 2, jnp.ones(4))


@pytest.mark.parametrize("kernel", ["weighed", "default"])
def test_long_sums_of_weights_keep_their_digits(kernel):
    x = np.zeros((1, 1_000_003), np.int32)
    x[0, :4] = 1, 2, 2, 3
    weights = np.full(x.shape, 1000.1, np.float32)
    weights[0, :4] = np.inf, np.inf, -np.inf, np.nan
    with jd.use_kernel(array.bincount, kernel):
        assert_within(array.bincount(x, 5, weights)[0], np.bincount(x[0], weights[0], 5), 5e-6, 0)


@pytest.mark.parametrize("size, fill", [(3, None), (4500, None), (9000, -1)])
def test_nonzero_agrees_with_numpy(size, fill):
    x = np.random.default_rng(0).choice(np.float32([0, -0.0, 2, np.nan]), (7, 11, 131))
    assert kernels_of(lambda x: array.nonzero(x, size), x) == {"packed"}
    found = np.array(np.nonzero(x), np.int32)[:, :size]
    expected = [*np.pad(found, ((0, 0), (0, size - len(found[0]))), constant_values=fill or 0)]
    assert_identical(array.nonzero(x, size, fill), expected)


@pytest.mark.parametrize("size", [1000, 60_000, 200_000])
def test_nonzero_of_a_row_that_tasks_share(size):
    x = np.random.default_rng(0).random(300_007) < np.linspace(-0.2, 1.1, 300_007)
    found = np.flatnonzero(x)[:size]
    np.testing.assert_array_equal(array.nonzero(x, size)[0], np.pad(found, (0, size - len(found))))


@pytest.mark.parametrize("test", ["gt", "ne"])
def test_rows_are_compared_with_their_own_bounds(test):
    x = awkward_rows("float32", 150)
    bounds = x[:, 3]
    with jd.use_kernel(array.passing_rows, "default"):
        expected = array.passing_rows(x, bounds, test, 90)
    assert_identical(array.passing_rows(x, bounds, test, 90), expected)


def test_nonzero_edges():
    assert [index.tolist() for index in array.nonzero(jnp.zeros((2, 0)), 2)] == [[0, 0]] * 2
    with pytest.raises(jd.ShapeError, match="no axes"):
        array.nonzero(1.0, 2)
    with pytest.raises(jd.ArgumentError, match="`size` is -1"):
        array.nonzero(jnp.ones(2), -1)
    with pytest.raises(jd.ArgumentError, match="`test` is '<'"):
        array.passing_rows(jnp.ones(2), 0.0, "<", 1)
