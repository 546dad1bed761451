"""The main ways in which `aten` follows PyTorch and not JAX, checked without PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jdispatch as jd

aten = jd.ops.aten
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def dtype_of(fn, *args):
    return jax.eval_shape(fn, *args).dtype


def test_a_tensor_with_no_axes_promotes_only_across_categories():
    half, ints = jnp.ones(2, jnp.float16), jnp.ones(2, jnp.int8)
    assert dtype_of(aten.add, half, jnp.float32(1)) == jnp.float16
    assert dtype_of(aten.add, half, jnp.ones(1, jnp.float32)) == jnp.float32
    assert dtype_of(aten.add, ints, jnp.int32(1)) == jnp.int8
    assert dtype_of(aten.add, ints, jnp.float16(1)) == jnp.float16
    assert dtype_of(jax.vmap(aten.add, (None, 0)), half, jnp.ones(3)) == jnp.float16


@pytest.mark.parametrize(("x64", "index_type"), [(False, np.int32), (True, np.int64)])
def test_integers_follow_x64_and_floats_default_to_float32(x64, index_type):
    ints = np.int8([1, 2])
    with jax.enable_x64(x64):
        for fn in (aten.sum, aten.argmax, aten.argsort, lambda _: aten.arange(3)):
            assert dtype_of(fn, ints) == index_type
        for fn in (aten.sin, lambda x: aten.mul(x, 0.5), lambda _: aten.full([2], 0.5)):
            assert dtype_of(fn, ints) == np.float32
        assert dtype_of(lambda x: aten._to_copy(x, dtype=np.int64), ints) == index_type


def test_rounding_of_divisions():
    a = np.int32([7, -7])
    assert aten.div(a, 2).tolist() == [3.5, -3.5]
    assert aten.div(a, 2, rounding_mode="trunc").tolist() == [3, -3]
    assert aten.div(a, 2, rounding_mode="floor").tolist() == [3, -4]
    assert (aten.fmod(a, 2).tolist(), aten.remainder(a, 2).tolist()) == ([1, -1], [1, 1])


def test_gradients_at_kinks_and_ties():
    def gradient(fn, *values):
        return jax.grad(lambda x: fn(x).sum())(jnp.float32(values)).tolist()

    assert gradient(aten.abs, -1, 0, 1) == [-1, 0, 1]
    assert gradient(aten.relu, -1, 0, 1) == [0, 0, 1]
    assert gradient(lambda x: aten.clamp(x, 0, 1), -1, 0, 1, 2) == [0, 1, 1, 0]
    assert gradient(aten.amax, 2, 2, 1) == [0.5, 0.5, 0]
    assert gradient(lambda x: aten.max(x, 0).values, 2, 2, 1) == [1, 0, 0]


def test_calls_that_fit_two_overloads():
    assert aten.var(X, [1]).tolist() == aten.var(X, 1).tolist() == [1, 1]
    assert aten.var(X) == aten.var(X, True) == 3.5
    assert aten.var(X, False) == pytest.approx(35 / 12)
    assert aten.any(X).shape == () and aten.any(X, []).shape == (2, 3)
    assert aten.arange(1, 4).tolist() == [1, 2, 3]
    assert [part.shape for part in aten.split(X, 2, 1)] == [(2, 2), (2, 1)]


def test_a_small_network_against_numpy():
    rng = np.random.default_rng(0)
    image, kernel, weight = (
        rng.standard_normal(s, "f") for s in [(2, 3, 5, 5), (4, 3, 2, 2), (3, 16)]
    )

    def logits(image):
        hidden = aten.max_pool2d(aten.relu(aten.conv2d(image, kernel)), 2)
        return aten.linear(aten.layer_norm(aten.reshape(hidden, [-1]), [16]), weight)

    loss = jax.jit(lambda x: aten.cross_entropy_loss(jax.vmap(logits)(x), np.int32([2, -100])))

    patches = np.lib.stride_tricks.sliding_window_view(image[0], (2, 2), (1, 2))
    hidden = np.einsum("chwij,ocij->ohw", patches, kernel).clip(0).reshape(4, 2, 2, 2, 2)
    hidden = hidden.max((2, 4)).ravel()
    scores = weight @ ((hidden - hidden.mean()) / np.sqrt(hidden.var() + 1e-5))
    np.testing.assert_allclose(loss(image), np.log(np.exp(scores).sum()) - scores[2], 1e-4)
    gradient = jax.grad(loss)(image)
    assert gradient[0].any() and not gradient[1].any()


def test_a_query_that_sees_no_key_gives_zeros():
    mask = np.array([[False, True], [False, False]])
    for given in (mask, np.where(mask, 0, -np.inf)):
        out, pull_back = jax.vjp(
            lambda x, m=given: aten.scaled_dot_product_attention(x, x, x, m), X
        )
        assert out.tolist() == [[3, 4, 5], [0, 0, 0]]
        assert pull_back(jnp.ones_like(out))[0].tolist() == [[0, 0, 0], [1, 1, 1]]


def test_sorting_is_stable_with_nan_largest():
    x = np.float32([1, np.nan, 1, -2])
    assert aten.sort(x, descending=True).indices.tolist() == [1, 0, 2, 3]
    assert aten.topk(-x, 2).indices.tolist() == [1, 3]


@pytest.mark.parametrize("fn", [aten.amax, aten.amin, lambda x: aten.linalg_vector_norm(x, np.inf)])
def test_the_extreme_of_a_long_row_keeps_nan_and_infinity(fn):
    x = np.full(100_000, np.inf, np.float32)
    assert fn(x) == np.inf and np.isinf(fn(-x))
    x[77] = np.nan
    assert np.isnan(fn(x))


def test_vmap_of_an_operator_with_attributes():
    stacked = np.stack([X, -X])
    np.testing.assert_array_equal(jax.vmap(lambda x: aten.permute(x, [1, 0]))(stacked), stacked.mT)


def test_an_index_out_of_range_reads_nan_and_writes_nothing():
    index = np.int32([1, 3, -1])
    np.testing.assert_array_equal(aten.index_select(X[0], 0, index), [1, np.nan, np.nan])
    np.testing.assert_array_equal(aten.index(X[0], [index]), [1, np.nan, 2])
    assert aten.scatter(X[0], 0, index, 9).tolist() == [0, 9, 2]


@pytest.mark.parametrize(
    "update",
    [
        lambda *stats: aten._native_batch_norm_legit(X, None, None, *stats, True, 0.5, 0.0)[0],
        lambda *stats: aten.batch_norm(X, None, None, *stats, True, 0.5, 0.0, False),
    ],
)
def test_batch_norm_updates_refs(update):
    mean, variance = jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.ones(3))
    np.testing.assert_allclose(update(mean, variance), [[-1] * 3, [1] * 3], 1e-6)
    assert (mean[...].tolist(), variance[...].tolist()) == ([0.75, 1.25, 1.75], [2.75] * 3)


def test_shapes_that_depend_on_values_work_eagerly_and_say_why_under_jit():
    assert aten.nonzero(X[0]).tolist() == [[1], [2]]
    assert aten._local_scalar_dense(X[1, 1]) == 4
    assert jax.grad(lambda x: aten.index(x, [x > 0]).sum())(X[0]).tolist() == [0, 1, 1]
    for fn in (aten.nonzero, aten._local_scalar_dense, lambda x: aten.index(x, [x > 0]),
               lambda x: aten.arange(x[0, 0])):  # fmt: skip
        with pytest.raises(jd.ArgumentError, match="values are unknown under `jit`"):
            jax.jit(fn)(X)


def test_writing_through_a_mask_works_under_jit():
    zeroed = jax.jit(lambda x: aten.index_put(x, [x[:, 0] > 1], jnp.zeros(())))(X)
    assert zeroed.tolist() == [[0, 1, 2], [0, 0, 0]]
    put = jax.jit(lambda x, values: aten.index_put(x, [None, x[0] != 1], values))
    assert put(X, jnp.array([7.0, 8])).tolist() == [[7, 1, 8], [7, 4, 8]]
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not select 3 places"):
        put(X, jnp.ones(3)).block_until_ready()


def test_storage_is_the_row_major_elements():
    assert aten.as_strided(X, [2, 2], [1, 2], 1).tolist() == [[1, 3], [2, 4]]
    assert (aten.sym_stride(X.T, 0), aten.sym_storage_offset(X[1])) == (2, 0)
    with pytest.raises(jd.ShapeError, match="no storage beyond"):
        aten.as_strided(X[0], [4], [1])
    with pytest.raises(jd.ShapeError, match="keeps its shape"):
        aten.resize_(jax.new_ref(jnp.ones(3)), [1])


def test_symbolic_sizes():
    def model(x):
        positions = aten.arange(aten.sym_size(x, 0))
        x = aten.add(aten.slice(x, 0, 0, 2**63 - 1), aten.unsqueeze(positions, 1))
        return aten.mean(aten.view(aten.cat([x, aten.expand(x, [-1, -1])]), [-1]))

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), jnp.float32)
    assert export.export(jax.jit(model))(spec).call(X) == 3


@pytest.mark.parametrize(
    ("name", "args", "words"),
    [
        ("sum", (X, [2]), "dimension 2 is out of range"),
        ("permute", (X, [0, 0]), "more than once"),
        ("view", (X, [4, -1]), "can't take the shape"),
        ("expand", (X, [2, 4]), "can't be expanded"),
        ("select", (X, 1, 3), "index 3 is out of range"),
        ("mm", (X, X), "can't be multiplied"),
        ("mm", (X, X.T.astype(np.float16)), "must have one dtype"),
        ("mean", (np.int32([1]),), "must be floating-point"),
        ("sub", (X > 0, X > 1), "subtraction"),
        ("amax", (X[:0], [0]), "empty dimension"),
        ("gather", (X, 0, X), "must be integer"),
        ("max_pool2d", (X[None], 2, 1, 2), "more than half"),
        ("conv1d", (X, X[None, :1]), "does not fit the channels"),
        ("reflection_pad1d", (X, [3, 0]), "narrower"),
        ("layer_norm", (X, [2]), "does not end in"),
        ("pow", (np.int32([2]), -1), "negative integer powers"),
        ("arange", (0, 5, -1), "never lead"),
    ],
)
def test_bad_arguments_are_refused(name, args, words):
    with pytest.raises(jd.DispatchError, match=words) as caught:
        jd.call(f"aten::{name}", args)
    assert str(caught.value).startswith("aten::")


def test_an_operator_takes_a_users_kernel():
    with jd.Library("aten", "IMPL", "cpu") as library:
        library.impl("mm", lambda a, b: jnp.full((2, 2), 7, a.dtype))
        assert aten.mm(X, X.T).tolist() == [[7, 7], [7, 7]]
    assert aten.mm(X, X.T).tolist() == [[5, 14], [14, 50]]
