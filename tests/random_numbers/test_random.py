"""Under `jd.accelerate`, `jax.random` runs on our kernels and gives the same numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from array_samples import accelerated, assert_identical, kernels_of
from checks import assert_close, normal
from jax import random

import jdispatch as jd

pytest.importorskip("numba")

KEY = random.key(7)
SHAPE = 129, 41


@pytest.fixture
def unoptimized():
    """For tests in which no last bit depends on XLA's optimizer. It is on again for the next."""
    jax.config.update("jax_disable_most_optimizations", True)


def fused(fn, *args):
    """Checks the results bit for bit, and gives the number of kernels that draw and go on."""
    fast = jax.jit(jd.accelerate(fn)).lower(*args)
    assert_identical(fast.compile()(*args), jax.jit(fn)(*args))
    return fast.as_text().count("custom_call @jdispatch_compiled")


def test_small_draws_and_many_keys(unoptimized):
    def draws(key):
        keys = random.split(key, (70, 99))
        return (
            random.bits(key, (37, 3), "uint8"),
            random.bits(key, (20_001,), "uint32"),
            random.normal(key, ()),
            random.uniform(key, (17,), "float64"),
            keys,
            jax.vmap(random.fold_in, (None, 0))(key, jnp.arange(-3, 40, dtype="int32")),
            jax.vmap(lambda key: random.bits(key, (3,), "uint32"))(keys[0]),
        )

    with jax.enable_x64():
        assert_identical(*accelerated(draws, random.PRNGKey(7), calls="threefry threefry_bits"))


def test_a_sampler_is_one_kernel():
    x, draws = (
        normal(*SHAPE),
        [
            lambda key, x: random.uniform(key, SHAPE, minval=-2.1, maxval=x[0, 0] + 9),
            lambda key, x: random.normal(key, SHAPE),
            lambda key, x: jnp.where(random.bernoulli(key, 0.9, SHAPE), x / 0.9, 0),
        ],
    )
    for draw, expected in zip(draws, jax.jit(lambda *xs: [f(*xs) for f in draws])(KEY, x)):
        compiled = jax.jit(jd.accelerate(draw)).lower(KEY, x).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < x.size
        assert_identical(compiled(KEY, x), expected)


def test_what_xla_would_regroup_is_left_to_it():
    def draws(key, x):
        return (
            random.uniform(key, SHAPE, minval=0.1, maxval=1.1),
            0.3 * random.normal(key, SHAPE) + x,
            random.bernoulli(key, 0.5, SHAPE) * x,
            random.gumbel(key, SHAPE),
        )

    assert fused(draws, KEY, normal(*SHAPE)) == 4


def test_a_sampler_s_slow_functions_are_left_to_xla():
    fused(lambda key: (random.cauchy(key, SHAPE), random.maxwell(key, (6000,))), KEY)


def test_dropout_under_grad_and_vmap():
    def loss(x, key):
        return jnp.sin(jnp.where(random.bernoulli(key, 0.7, x.shape), x / 0.7, 0)).sum()

    assert fused(jax.vmap(jax.grad(loss)), normal(1001, 5), random.split(KEY, 1001)) == 1


def test_other_generators_and_pinned_bits_are_left_alone():
    def draw(key):
        return random.uniform(key, SHAPE)

    def lowered(key):
        return jax.jit(jd.accelerate(draw)).lower(key).as_text()

    assert "@jdispatch" not in lowered(random.key(0, impl="rbg"))
    with jax.threefry_partitionable(False):
        assert "@jdispatch" not in lowered(KEY)
    with jd.use_kernel(jd.ops.random.threefry_bits, "default"):
        assert "@jdispatch" not in lowered(KEY)


def test_opcheck(unoptimized):
    keys = np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32)
    assert jd.opcheck(jd.ops.random.threefry, (keys, np.uint32([0, 1, 2, 2**32 - 2]), 19)).passed
    with pytest.raises(jd.DispatchError, match="count"):
        jd.ops.random.threefry_bits(keys, -1)


def test_permutation(unoptimized):
    def draws(key, x):
        return random.permutation(key, 70_001), random.permutation(key, x, independent=True)

    x = normal(600, 3).astype("float16")
    assert_identical(*accelerated(draws, KEY, x, calls="threefry threefry_bits shuffle"))


def test_shuffle_is_a_stable_sort_by_any_bits():
    rng, n = np.random.default_rng(0), 9001
    bits = np.uint32(
        [
            rng.integers(0, 50, n),
            np.arange(n)[::-1],
            np.full(n, 2**32 - 1),
            rng.integers(0, 9, n) << 28,
        ]
    )
    x = np.broadcast_to(np.arange(n, dtype="int32") - 5, bits.shape)
    for rows in (slice(None), 0, 2):
        found = jd.ops.random.shuffle(bits[rows], x[rows])
        np.testing.assert_array_equal(found, np.argsort(bits[rows], stable=True) - 5)


@pytest.mark.parametrize(
    "sampler, dtype", [(random.gamma, "float32"), (random.loggamma, "float64")]
)
def test_gamma(sampler, dtype):
    a = np.geomspace(0.05, 1e4, 6000, dtype=dtype).reshape(2, -1)
    a[0, :3] = np.nan, np.inf, 0
    with jax.enable_x64(dtype == "float64"):
        plain, keys = jax.jit(jax.vmap(sampler)), random.split(KEY)
        fast = jax.jit(jd.accelerate(plain)).lower(keys, a)
        assert (
            "@jdispatch_compiled" if dtype == "float32" else "@jdispatch_numba"
        ) in fast.as_text()
        fast = fast.compile()
        for shapes in (a, np.nan_to_num(a) + 1, np.ones_like(a)):
            assert_identical(fast(keys, shapes), plain(keys, shapes), nan_bits=False)


def test_gamma_has_the_derivative_of_jax(unoptimized):
    a = jnp.array([0.3, 1, 2.5, 40])
    draw = functools.partial(jd.ops.random.gamma, random.key_data(KEY))
    with jd.use_kernel(jd.ops.random.gamma, "default"):
        sample, slope = jax.jit(lambda a: jax.jvp(draw, (a,), (a,)))(a)
    assert_close(slope, jax.jit(jax.lax.random_gamma_grad)(a, sample) * a)


def test_poisson():
    rates = np.geomspace(0.01, 1e5, 20_002, dtype=np.float32).reshape(2, -1)
    rates[0, :3] = 0, -1, 10
    plain, keys = jax.jit(jax.vmap(random.poisson)), random.split(KEY)
    fast = jax.jit(jd.accelerate(plain))
    fast = fast.lower(keys, rates)
    assert "@jdispatch_numba" in fast.as_text()
    fast = fast.compile()
    for each in (rates, rates % 10, rates % 30, rates * 1e3, np.where(rates < 1, np.nan, rates)):
        assert_identical(fast(keys, each), plain(keys, each))


def test_poisson_with_one_rate():
    draw = jd.accelerate(lambda key: random.poisson(key, 30.5, (40, 50)))
    assert "lists" in kernels_of(draw, KEY)
