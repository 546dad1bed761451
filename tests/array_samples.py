"""Seeded arrays full of the values that kernels get wrong, and exact comparison of results."""

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

NATIVE = ["float32", "int32", "float64", "int64"]
CONVERTED = ["bfloat16", "float16", "int8", "uint16", "uint32", "bool"]


def precision(dtype):
    """A context in which JAX keeps `dtype`."""
    return jax.enable_x64(jnp.dtype(dtype).itemsize == 8)


def extremes(dtype):
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return np.array([0, 1, info.min, info.min + 1, info.max - 1, info.max], dtype)
    info = jnp.finfo(dtype)
    numbers = [0, info.smallest_subnormal, info.tiny / 2, info.tiny, 1, info.max, np.inf, np.nan]
    bits = np.array(numbers, dtype).view(f"u{dtype.itemsize}")
    sign = bits.dtype.type(1 << info.bits - 1)
    if dtype != jnp.bfloat16:  # XLA moves those by way of float32, which rewrites their NaNs.
        bits = np.append(bits, sign - bits.dtype.type(1))  # The NaN with every bit set.
    return np.concatenate([bits, bits | sign]).view(dtype)


def awkward_rows(dtype, n, seed=0):
    """Rows of `n` elements: random, tied, ordered, constant, and strewn with extremes."""
    rng, dtype = np.random.default_rng([seed, n]), jnp.dtype(dtype)
    special = extremes(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        spread = rng.standard_normal((6, n)).astype(dtype)
        ordinary = special[special == special]
    else:
        spread = rng.integers(special.min(), special.max(), (6, n), dtype, endpoint=True)
        ordinary = special
    tied = rng.integers(-2, 3, (3, n)).astype(dtype)
    ordered = np.sort(spread[0])
    rows = [*spread, *tied, ordered, ordered[::-1], *(np.full(n, value) for value in special)]
    for pool in (special, ordinary):
        for share in (0.02, 0.3, 1):
            rows += [*np.where(rng.random((3, n)) < share, rng.choice(pool, (3, n)), spread[:3])]
    return np.stack(rows).astype(dtype)


def hard_rows(n):
    """Orders that defeat a pivot, a sample of the row, or the search for strays."""
    rng = np.random.default_rng(n)
    ramp, ties = np.arange(n, dtype=np.float32), awkward_rows("float32", n)
    yield from (ties[i] for i in (0, 6, 9, 10, 11, 18, -18, -15, -12))
    yield np.minimum(ramp, n - ramp)
    yield ramp % 64
    for share in (0.001, 0.04, 0.2):
        yield np.where(rng.random(n) < share, ties[-12], ramp // 3)
    for common in (0, 5, np.nan):
        yield np.where(rng.random(n) < 0.98, np.float32(common), ties[0])


def assert_identical(actual, expected, nan_bits=True):
    """Equal in dtype and in every bit, so the signs of zeros count."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not nan_bits:
            ours = np.where(np.isnan(ours) & np.isnan(theirs), theirs, ours)
        bits = f"u{ours.dtype.itemsize}"
        np.testing.assert_array_equal(ours.view(bits), theirs.view(bits))


def kernels_of(fn, *args):
    return {call.kernel for call in jd.explain(fn, *args).calls}


def accelerated(fn, *args, calls):
    """The results of `fn` with `jd.accelerate` and without. It must call just these operators."""
    fast = jax.jit(jd.accelerate(fn))
    called = {call.op.partition("::")[2] for call in jd.explain(fast, *args).calls}
    assert called == set(calls.split()), called
    return fast(*args), jax.jit(fn)(*args)
