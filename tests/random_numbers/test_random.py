"""Under `jd.accelerate`, `jax.random` runs on our kernels and gives the same numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import accelerated, assert_identical, kernels_of
from checks import assert_close
from jax import random

import jdispatch as jd


def test_samplers():
    def draws(key):
        return (
            [random.bits(key, (37, 3), dtype) for dtype in ("uint8", "uint16", "uint32")],
            random.uniform(key, (20_001,), minval=-2),
            random.normal(key, ()),
            random.normal(key, (3, 50)),
            random.bernoulli(key, 0.9, (5, 16)),
        )

    assert_identical(*accelerated(draws, random.key(7), calls="threefry_bits"))


def test_many_keys_and_wide_numbers():
    def draws(key):
        keys = random.split(key, (70, 99))
        folded = jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(-3, 40, dtype="int32"))
        short = jax.vmap(lambda key: random.bits(key, (3,), "uint32"))(keys[0])
        return keys, folded, short, random.uniform(key, (17,), "float64")

    with jax.enable_x64():
        assert_identical(*accelerated(draws, random.PRNGKey(7), calls="threefry threefry_bits"))


def test_permutation():
    calls = "threefry threefry_bits argsort_rows"
    results = accelerated(lambda key: random.permutation(key, 5000), random.key(0), calls=calls)
    assert_identical(*results)


def test_other_generators_are_left_alone():
    def draw(key):
        return random.bits(random.split(key)[1], (99,))

    assert_identical(*accelerated(draw, random.key(0, impl="rbg"), calls=""))
    with jax.threefry_partitionable(False):
        assert_identical(*accelerated(draw, random.key(0), calls=""))


def test_opcheck():
    keys = np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32)
    assert jd.opcheck(jd.ops.random.threefry_bits, (keys, 19)).passed
    assert jd.opcheck(jd.ops.random.threefry, (keys, np.uint32([0, 1, 2, 2**32 - 2]), 19)).passed
    with pytest.raises(jd.DispatchError, match="count"):
        jd.ops.random.threefry_bits(keys, -1)


@pytest.mark.parametrize("sampler", [random.gamma, random.loggamma])
def test_gamma(sampler):
    a = np.geomspace(0.05, 1e4, 6000, dtype=np.float32).reshape(2, -1)
    draws = jax.vmap(sampler)
    fast = jax.jit(jd.accelerate(draws))
    keys = random.split(random.key(3))
    assert "batches" in kernels_of(fast, keys, a)
    for shapes in (a, a + 1, np.ones_like(a)):
        assert_identical(fast(keys, shapes), draws(keys, shapes))


def test_gamma_has_the_derivative_of_jax():
    a, key = jnp.array([0.3, 1, 2.5, 40]), random.key(0)
    data = random.key_data(random.split(key, 4))
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda a, draw=draw: draw(a).sum()))(a)
        for draw in (lambda a: jd.ops.random.gamma(data, a), lambda a: random.gamma(key, a))
    )
    assert_close(ours, theirs)


def test_poisson():
    rates = np.geomspace(0.1, 500, 20_000, dtype=np.float32)
    fast = jax.jit(jd.accelerate(random.poisson)).lower(random.key(1), rates)
    assert "jdispatch_numba" in fast.as_text()
    assert_identical(fast.compile()(random.key(1), rates), random.poisson(random.key(1), rates))
