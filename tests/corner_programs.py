"""Seeded chains of `jnp` calls on ties, NaNs and infinities, with results that must be exact.

Run this file with "compiler" or "accelerate" and two seeds to try all those between them.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd

SMALL = [(5,), (31,), (100,), (3, 17), (20, 9), (2, 11, 6), (37, 2, 3)]
LARGE = [(40_001,), (130, 517), (2049, 33), (7, 6001), (9, 65, 70), (600, 3, 31)]


def values(rng, shape, dtype):
    """Small whole numbers, so that every sum is exact."""
    x = rng.integers(-3 * (dtype != "uint8"), rng.choice([2, 4, 100]), shape).astype(dtype)
    if dtype == "float32":
        corners = rng.choice([np.nan, np.inf, -np.inf, -0.0], 2)
        is_odd = rng.random(shape) < rng.choice([0, 3 / x.size, 0.2])
        x[is_odd] = rng.choice(corners, is_odd.sum())
    return np.sort(x, None).reshape(shape) if rng.random() < 0.1 else x


def steps(rng, x):
    axis = int(rng.integers(x.ndim))
    n, flag = x.shape[axis], bool(rng.integers(2))
    k, whole = int(rng.integers(n)), jnp.nan_to_num(x, posinf=9, neginf=-9).astype("int32")
    rows = jnp.moveaxis(x, axis, 0)
    labels = whole.ravel()[:n] * 7 % (n + 2) - 1
    window = [min(n, 3) if a == axis else min(size, 2) for a, size in enumerate(x.shape)]

    def pool(x):
        strides = window if flag else [1] * x.ndim
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, ["SAME", "VALID"][k % 2])

    floats = x.astype("float32")
    return {
        "sort": lambda: jnp.sort(x, axis, descending=flag),
        "argsort": lambda: jnp.argsort(x, axis, descending=flag),
        "lexsort": lambda: jnp.lexsort((whole % 3, x), axis),
        "partition": lambda: jnp.partition(x * 1, k, axis),
        "top_k": lambda: lax.top_k(rows.T, min(k, 20) + 1)[flag],
        "median": lambda: jnp.median(x, axis, keepdims=True),
        "quantile": lambda: jnp.quantile(floats, 0.25, axis, method="lower", keepdims=True),
        "argmax": lambda: (jnp.argmax if flag else jnp.argmin)(x, axis, keepdims=True),
        "nanargmax": lambda: jnp.nanargmax(x, axis, keepdims=True),
        "max": lambda: (jnp.max if flag else jnp.min)(x, axis, keepdims=True),
        "gradient of max": lambda: jax.grad(lambda x: x.max(axis).sum())(floats) > 0,
        "sum": lambda: (x % 4).sum(axis, keepdims=True),
        "any": lambda: (jnp.any if flag else jnp.all)(x > 0, axis, keepdims=True),
        "cumsum": lambda: lax.cumsum(jnp.clip(x, 0, 3) * 1, axis, flag),
        "cumprod": lambda: lax.cumprod(jnp.sign(x * 1), axis, flag),
        "cummax": lambda: (lax.cummax if k % 2 else lax.cummin)(x * 1, axis, flag),
        "searchsorted": lambda: jnp.searchsorted(
            jnp.sort(x.ravel()[:n]), x, ["left", "right"][flag]
        ),
        "unique": lambda: jnp.unique(x, size=k + 1),
        "nonzero": lambda: jnp.flatnonzero(x, size=x.size // 2 + 1, fill_value=-1),
        "bincount": lambda: jnp.bincount(whole.ravel(), length=k + 1),
        "segment_sum": lambda: jax.ops.segment_sum(rows[labels[::-1]] % 4, labels, k + 1),
        "segment_max": lambda: jax.ops.segment_max(rows * 1, labels, k + 1),
        "take": lambda: jnp.take(x, labels, axis, fill_value=1),
        "pooling": lambda: pool(floats),
        "gradient of pooling": lambda: jax.grad(lambda x: pool(x).sum())(floats),
        "convolve": lambda: jnp.convolve(floats.ravel() % 4, jnp.arange(k % 9 + 1.0) - 2, "same"),
        "clip": lambda: jnp.clip(x, jnp.flip(x, axis), 2),
        "diff": lambda: jnp.diff(x, axis=axis, prepend=x.max(axis, keepdims=True)),
        "pad": lambda: jnp.pad(x, 2, ["edge", "reflect", "wrap"][k % 3]),
        "cast": lambda: x.astype(["int32", "bool", "float32"][k % 3]),
    }  # fmt: skip


def case(seed, shapes):
    """A function, its argument, and the list in which it names its steps."""
    rng, names = np.random.default_rng([seed, 2]), []
    dtype = rng.choice(["float32"] * 5 + ["int32", "int32", "uint8", "bool"])
    x = values(rng, shapes[rng.integers(len(shapes))], dtype)

    def chain(x):
        rng, results = np.random.default_rng(seed), [x]
        for _ in range(3):
            options = steps(rng, results[-1] if rng.random() < 0.4 else x)
            names.append(rng.choice(list(options)))
            results.append(options[names[-1]]())
        return results[1:]

    outer = [jax.vmap, functools.partial(jax.vmap, in_axes=-1), lambda f: lambda x: lax.map(f, x)]
    return outer[rng.integers(3)](chain) if x.ndim > 1 and seed % 2 else chain, x, names


def assert_equal(found, expected, names):
    for ours, theirs, name in zip(found, expected, names):
        np.testing.assert_array_equal(ours, theirs, f"after {names[:3]}: {name}", strict=True)


def check_compiler(seed):
    """Whether the compiler takes the program."""
    from compiling import by_xla, compiled

    from jdispatch.base.compat import without_hijax
    from jdispatch.compiler import survey

    fn, x, names = case(seed, SMALL)
    if survey.obstacle(without_hijax(jax.make_jaxpr(fn)(x)).jaxpr):
        return False
    assert_equal(compiled(fn, x)[0], by_xla(fn, x), names)
    return True


def check_accelerate(seed):
    fn, x, names = case(seed, LARGE)
    assert_equal(jd.accelerate(fn)(x), jax.jit(fn)(x), names)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[2:])):
        globals()[f"check_{sys.argv[1]}"](number)
