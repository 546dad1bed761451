"""`sort`, `argsort` and `unique` give `jnp`'s results, bit for bit."""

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

import jdispatch as jd

array = jd.ops.array
# Around one vector, one block, and merges whose second half is short or missing.
LENGTHS = [4, 17, 33, 321, 4100]
CASES = [("float32", n) for n in LENGTHS] + [("int32", 321), ("float64", 7), ("float64", 700)]


def results(library, x):
    return library.sort(x), library.argsort(x), library.argsort(x, descending=True)


@pytest.mark.parametrize("dtype, n", CASES + [(dtype, 70) for dtype in CONVERTED])
def test_sort_and_argsort_agree_with_jnp(dtype, n):
    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        ours = functools.partial(results, array)
        assert kernels_of(ours, x) >= {"network" if dtype in NATIVE else "converted"}
        assert_identical(jax.jit(ours)(x), jax.jit(functools.partial(results, jnp))(x))


@pytest.mark.parametrize("n", [2, 17])
def test_many_short_rows_share_vectors(n):
    x = np.concatenate([awkward_rows("float32", n, seed) for seed in (0, 1)])
    ours = functools.partial(results, array)
    assert kernels_of(ours, x) == {"all_pairs"}
    assert_identical(jax.jit(ours)(x), jax.jit(functools.partial(results, jnp))(x))


def test_uint64_keeps_its_order():
    with precision("uint64"):
        x = jnp.asarray(awkward_rows("uint64", 20))
        assert_identical(array.sort(x), jnp.sort(x))


def test_every_length_sorts():
    """Sizes cause no compilation of the kernel, so one program tries many."""
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal((2, n), np.float32)
        for n in (16, 32, 64, *range(5, 4200, 331), 9000, 70_001)
    ]
    results = jax.jit(lambda arrays: [(array.sort(x), array.argsort(x)) for x in arrays])(arrays)
    for x, (values, order) in zip(arrays, results):
        np.testing.assert_array_equal(values, np.sort(x))
        np.testing.assert_array_equal(order, np.argsort(x, stable=True))


@pytest.mark.parametrize("name", ["sort", "argsort"])
@pytest.mark.parametrize("axis, descending", [(0, True), (-2, False), (1, True)])
def test_any_axis_in_either_direction(name, axis, descending):
    x = awkward_rows("float32", 21)
    expected = getattr(jnp, name)(x, axis, descending=descending)
    assert_identical(getattr(array, name)(x, axis, descending), expected)


def test_no_axis_flattens():
    x = awkward_rows("float32", 3)
    assert_identical(array.sort(x, None), jnp.sort(x, None))


@pytest.mark.parametrize("shape", [(3, 0), (0, 5), (2, 1)])
def test_next_to_nothing(shape):
    x = jnp.zeros(shape)
    assert_identical((array.sort(x), array.argsort(x)), (jnp.sort(x), jnp.argsort(x)))


def test_complex_numbers_go_to_xla():
    x = jnp.array([1 + 2j, 1 - 1j, -3j])
    assert_identical(array.sort(x), jnp.sort(x))


@pytest.mark.parametrize("descending", [False, True])
def test_ties_get_the_gradients_that_jnp_gives_them(descending):
    x = awkward_rows("float32", 21)
    weights = np.random.default_rng(0).standard_normal(x.shape, np.float32)

    def gradient(sort):
        return jax.jit(jax.grad(lambda x: (sort(x, descending=descending) * weights).sum()))(x)

    np.testing.assert_array_equal(gradient(array.sort), gradient(jnp.sort))


@pytest.mark.parametrize(
    "dtype, n, size, fill",
    [("float32", 40, 4, 7), ("float32", 700, 720, None), ("int32", 90, 60, 1)],
)
def test_unique_agrees_with_jnp(dtype, n, size, fill):
    with precision(dtype):
        x = jnp.asarray(awkward_rows(dtype, n))
        ours = jax.vmap(lambda row: array.unique(row, size, fill))
        assert kernels_of(ours, x) == {"hashed"}
        expected = jax.jit(jax.vmap(lambda row: jnp.unique(row, size=size, fill_value=fill)))(x)
        assert_identical(jax.jit(ours)(x), expected)
        if n == 40:
            with jd.use_kernel(array.unique_rows, "default"):
                assert_identical(jax.jit(ours)(x), expected)


def test_unique_flattens_and_differentiates_through_first_occurrences():
    x = jnp.array([[3.0, 1.0, 3.0], [2.0, 1.0, 2.0]])
    values, pull_back = jax.vjp(jax.jit(lambda x: array.unique(x, 4, 9)), x)
    np.testing.assert_array_equal(values, [1, 2, 3, 9])
    np.testing.assert_array_equal(pull_back(jnp.arange(1.0, 5))[0], [[3, 1, 0], [2, 0, 0]])


def test_unique_of_next_to_nothing():
    np.testing.assert_array_equal(array.unique(jnp.zeros(0), 2, 5), [5, 5])
    np.testing.assert_array_equal(array.unique(jnp.ones(1), 2), [1, 1])
    assert array.unique(jnp.zeros(0), 0).shape == array.unique(jnp.ones(3), 0).shape == (0,)
    with pytest.raises(jd.ArgumentError, match="give a `fill_value`"):
        array.unique(jnp.zeros(0), 2)


def test_bad_arguments_are_named():
    with pytest.raises(jd.ShapeError, match="array::sort: `axis` is 2, but the array has 2 axes"):
        array.sort(jnp.zeros((2, 3)), 2)
    with pytest.raises(jd.ArgumentError, match="`size` is -1"):
        array.unique(jnp.zeros(3), -1)


def test_a_long_row_that_tasks_share():
    ours, theirs = (jax.jit(functools.partial(results, library)) for library in (array, jnp))
    for x in hard_rows(33_001):
        assert_identical(ours(x), theirs(x))


def test_a_long_row_of_wide_integers():
    x = awkward_rows("int64", 33_001)
    with precision("int64"):
        for row in x[[0, 6, 9, 13, 16, -3]]:
            np.testing.assert_array_equal(array.argsort(row), np.argsort(row, stable=True))


def test_keywords_of_jnp():
    x = awkward_rows("float32", 21)
    assert_identical(array.sort(x, stable=False), jnp.sort(x))
    assert_identical(array.argsort(x, stable=True, dtype="int8"), jnp.argsort(x).astype("int8"))
    with pytest.raises(jd.ArgumentError, match="int8, which can't hold the positions of 200"):
        array.argsort(jnp.zeros(200), dtype="int8")


def test_lexsort_and_partition():
    rng = np.random.default_rng(0)
    keys = [rng.integers(0, 3, (40, 2)).astype(dtype) for dtype in ("float32", "int32", "float32")]
    assert_identical(array.lexsort(keys, 0), jnp.lexsort(keys, 0))
    assert_identical(array.partition(keys[0], -7, 0), jnp.partition(keys[0], -7, 0))
    with pytest.raises(jd.ShapeError, match="one shape"):
        array.lexsort([keys[0], keys[0].T])
    with pytest.raises(jd.ShapeError, match="`kth` is 2, but the axis has 2"):
        array.partition(keys[0], 2)


def test_the_ends_of_rows():
    x = awkward_rows("float32", 21)

    def ends(x):
        return [array.ends_rows(x, least, size) for least, size in ((0, 21), (3, 20), (21, 21))]

    with jd.use_kernel(array.ends_rows, "default"):
        expected = jax.jit(lambda x: ends(x))(x)
    assert_identical(jax.jit(ends)(x), expected)
    with pytest.raises(jd.ShapeError, match="`least` is 3 and `size` is 22"):
        array.ends_rows(x, 3, 22)
