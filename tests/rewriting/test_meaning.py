"""Seeded random programs give the same results with `accelerate` as without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_within
from jax import lax

import jdispatch as jd

SHAPE = 64, 128
KERNEL = np.random.default_rng(0).integers(-2, 3, (3, 3, 8, 8)).astype(np.float32)


def image(x):
    return x.reshape(4, 16, 16, 8)


def convolved(x):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(image(x), KERNEL, (1, 1), "SAME", dimension_numbers=layout)


def pooled(x):
    return lax.reduce_window(image(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def bits(x):
    return jax.random.bits(jax.random.fold_in(jax.random.key(0), x[0, 0].astype(int)), SHAPE) >> 28


def decayed(x):
    return lax.scan(lambda c, row: ((c := jnp.floor((c + row) / 2)), c), x[0], x)[1]


# Each keeps small whole numbers exact, so that no rounding can change a later order or tie.
EXACT = [
    jnp.sort,
    jnp.argsort,
    lambda x: lax.sort((x, -x[::-1]), num_keys=2)[1],
    lambda x: jnp.hstack(lax.top_k(x, 8)),
    lambda x: jnp.cumsum(x, 1),
    lambda x: lax.cummax(x, 1, reverse=True),
    lambda x: x.argmax(1),
    lambda x: x.argmin(0),
    lambda x: 2 * jnp.median(x, 1),
    lambda x: jnp.searchsorted(jnp.sort(x[0]), x),
    lambda x: jnp.zeros(SHAPE).at[x[:, 0].astype(int)].add(x[x[:, 1].astype(int)]),
    lambda x: jax.nn.relu(x @ x[:, ::-1].T + x[:, 0]),
    lambda x: jax.grad(lambda y: (pooled(y) ** 2).sum())(x),
    convolved,
    pooled,
    bits,
    decayed,
]
ROUNDED = [
    jax.nn.softmax,
    lambda x: jax.nn.standardize(x, algorithm="stable"),
    lambda x: x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 0.1) * x[0],
    lambda x: jnp.take_along_axis(jax.nn.log_softmax(x), x[:, :1].astype(int), 1),
    lambda x: jax.nn.softmax(x @ x.T / 512) @ x,
]
PLACES = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda x: lax.fori_loop(0, 2, lambda _, y: f(y), x),
    lambda f: lambda x: lax.cond(x[0, 0] > 0, f, lambda y: f(-y), x),
    lambda f: lambda x: jax.vmap(f, 2, 1)(jnp.stack([x, -x], 2)).max(1),
]


def closed(step):
    """`step` from small whole numbers to others, in the same shape."""
    return lambda x: (x + jnp.resize(step(x), SHAPE).astype(x.dtype)) % 13 - 6


@pytest.mark.parametrize("seed", range(5))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    order = np.random.default_rng(seed // 5).permutation(len(EXACT))
    steps = [rng.choice(PLACES)(closed(EXACT[index])) for index in order[seed % 5 :: 5]]
    x = rng.integers(-6, 7, SHAPE).astype(np.float32)

    def program(x):
        for step in steps:
            x = step(x)
        return x, jax.value_and_grad(lambda y: jnp.sin(ROUNDED[seed % 5](y)).sum())(x)

    (exact, rounded), wanted = jd.accelerate(program)(x), jax.jit(program)(x)
    np.testing.assert_array_equal(exact, wanted[0])
    assert_within(rounded, wanted[1], 1e-3, scale=(1, np.abs(wanted[1][1]).max()))
    assert any(finding.replaced for finding in jd.explain(jd.accelerate(program), x).findings)
