"""A step of decoding: the write into a cache, and attention over it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

pytest.importorskip("numba")
nn = jd.ops.nn


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def kernels(fn, *args):
    return {(call.op, call.kernel) for call in jd.explain(fn, *args).calls}


@pytest.mark.parametrize(
    ("shape", "axis", "mode", "is_routed"),
    [
        ((2, 3, 200, 20), 2, "drop", True),
        ((200, 5, 2, 10), 0, "drop", True),
        ((2, 3, 200, 20), 2, "clip", False),
        ((100, 200), 1, "drop", False),
    ],
)
def test_a_write_into_a_cache_copies_nothing(shape, axis, mode, is_routed):
    cache, positions = normal(shape, jnp.bfloat16), np.int32([7, -2, 200, -201, 1])
    rows = normal((*shape[:axis], 5, *shape[axis + 1 :]), jnp.bfloat16, 1)

    def write(cache, positions, rows):
        return cache.at[(*[slice(None)] * axis, positions)].set(rows, mode=mode)

    fast = jax.jit(jd.accelerate(write), donate_argnums=0).lower(cache, positions, rows).compile()
    assert ("write_cache" in fast.as_text()) == is_routed
    assert not is_routed or fast.memory_analysis().temp_size_in_bytes < cache.nbytes / 4
    expected = jax.jit(write)(cache, positions, rows)
    np.testing.assert_array_equal(fast(jnp.array(cache), positions, rows), expected)


def test_write_cache_passes_opcheck():
    cache = jax.new_ref(jnp.asarray(normal((2, 5, 3), np.float32)))
    arguments = cache, np.int32([4, -1, 1, 5]), normal((2, 4, 3), np.float32, 1)
    jd.opcheck(nn.write_cache, (*arguments, -2))
    with pytest.raises(jd.ShapeError, match=r"`rows` must be float32\[2, 5, 4\]"):
        nn.write_cache(*arguments, 2)


@pytest.mark.parametrize(("t", "kernel"), [(2, "few_queries"), (20, "strips")])
def test_attention_in_bfloat16_is_rounded_once(t, kernel):
    sizes = (2, t, 6, 24), (2, 131, 3, 24), (2, 131, 3, 24)
    arrays = [normal(shape, jnp.bfloat16, seed) for seed, shape in enumerate(sizes)]
    mask = normal((2, 1, t, 131), np.float32) > 0
    assert ("nn::attention", kernel) in kernels(nn.attention, *arrays, None, mask)
    found = nn.attention(*arrays, None, mask)
    expected = jax.jit(jax.nn.dot_product_attention)(*map(np.float32, arrays), None, mask)
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(found), expected, rtol=2**-8, atol=1e-6)
