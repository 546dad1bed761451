"""Random operators draw from an explicit context, and never repeat silently."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jdispatch as jd
from jdispatch_kernels.aten import random_key

aten = jd.ops.aten
N = 4000


def two_draws(key):
    with random_key(key):
        return jnp.stack([aten.rand([3]), aten.rand([3])])


def test_draws_differ_and_a_key_reproduces_them():
    first = two_draws(jax.random.key(0))
    assert len(np.unique(jnp.stack([first, two_draws(jax.random.key(1))]))) == 12
    np.testing.assert_array_equal(jax.jit(two_draws)(jax.random.key(0)), first)
    np.testing.assert_array_equal(two_draws(jax.random.PRNGKey(0)), first)


def test_a_context_opened_inside_a_loop_or_vmap():
    keys = jax.random.split(jax.random.key(0), 4)
    mapped = jax.vmap(two_draws)(keys)
    assert len(np.unique(mapped)) == 24
    np.testing.assert_array_equal(lax.map(two_draws, keys), mapped)


def test_an_inner_context_leaves_the_outer_one_in_place():
    with random_key(jax.random.key(0)):
        first = aten.rand([3])
        two_draws(jax.random.key(1))
        np.testing.assert_array_equal([first, aten.rand([3])], two_draws(jax.random.key(0)))


def noisy(x):
    return x + aten.randn([])


@pytest.mark.parametrize(
    "run",
    [
        jax.jit(noisy),
        jax.grad(jax.jit(noisy)),
        jax.jit(jax.grad(noisy)),
        jax.grad(jax.checkpoint(noisy)),
        lambda x: lax.scan(lambda c, _: (noisy(c), None), x, length=2),
        lambda x: lax.while_loop(lambda c: c < 0, noisy, x),
        lambda x: jax.vmap(noisy)(jnp.stack([x, x])),
    ],
    ids=["jit", "grad-jit", "jit-grad", "checkpoint", "scan", "while_loop", "vmap"],
)
def test_a_draw_that_would_repeat_is_an_error(run):
    with random_key(jax.random.key(0)), pytest.raises(jd.ArgumentError, match=r"open .* inside"):
        run(jnp.float32(1))


def test_grad_may_be_entered_after_the_context():
    @jax.jit
    def step(key, x):
        with random_key(key):
            return jax.value_and_grad(lambda x: aten.dropout(x, 0.5, True).sum())(x)

    total, gradient = step(jax.random.key(0), jnp.ones(64))
    assert set(gradient.tolist()) == {0, 2} and total == gradient.sum()


def test_a_draw_needs_a_context_in_its_own_thread():
    with random_key(jax.random.key(0)), ThreadPoolExecutor(1) as pool:
        error = pool.submit(aten.rand, [2]).exception()
    assert isinstance(error, jd.ArgumentError) and "with random_key(key)" in str(error)


@pytest.mark.parametrize("key", [0, None, [0, 1], np.zeros((2, 2), np.uint32), np.zeros(2)])
def test_a_seed_is_not_a_key(key):
    with pytest.raises(jd.ArgumentError, match=r"jax\.random\.key"), random_key(key):
        pass


def test_distributions():
    with random_key(jax.random.key(0)):
        uniform, normal, order = aten.rand([N]), aten.randn_like(jnp.ones(N)), aten.randperm(50)
        dropped, kept = aten.native_dropout(jnp.ones(N), 0.2, None)
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.02
    assert abs(normal.mean()) < 0.06 and abs(normal.std() - 1) < 0.05
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    assert abs(kept.mean() - 0.8) < 0.03
    np.testing.assert_allclose(dropped, kept / 0.8)


def test_dropout_that_draws_nothing_needs_no_key():
    x = jnp.arange(3.0)
    assert aten.dropout(x, 0.5, False).tolist() == aten.dropout(x, 0.0, True).tolist() == [0, 1, 2]


def test_attention_dropout_acts_on_the_weights():
    query, value = jnp.zeros((200, 2)), jnp.eye(4)
    mask = jnp.arange(200)[:, None] > 0
    with random_key(jax.random.key(0)):
        weights = aten.scaled_dot_product_attention(query, query[:4], value, mask, 0.5)
    assert not weights[0].any() and set(weights.ravel().tolist()) == {0, 0.5}
    assert abs(weights.mean() - 0.25) < 0.03


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: aten.bernoulli.p(x, 0.1), 0.1, 0.3),
        (lambda x: aten.bernoulli(x + 0.8), 0.8, 0.4),
        (lambda x: aten.uniform(x, -1.0, 2.0), 0.5, 0.75**0.5),
        (lambda x: aten.normal_functional(x, 3.0, 0.5), 3.0, 0.5),
        (lambda x: aten.exponential(x, 4.0), 0.25, 0.25),
        (lambda x: aten.randint(2, 4, x.shape) + aten.randint(1, x.shape), 2.5, 0.5),
    ],
)
def test_draws_in_the_shape_of_a_tensor(draw, mean, deviation):
    with random_key(jax.random.key(0)):
        x = draw(jnp.zeros(N))
    np.testing.assert_allclose([x.mean(), x.std()], [mean, deviation], atol=0.03)
