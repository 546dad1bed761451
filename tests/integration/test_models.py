"""Operators inside Flax NNX and Equinox models train as their `jnp` references do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal

import jdispatch as jd

optax = pytest.importorskip("optax")
X = normal(16, 4)
Y = jnp.sin(X @ normal(4, 2, seed=1))
STEPS = 20


def reference(x, weight, *, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight


@pytest.fixture
def calls():
    """The shape that each run of the host kernel saw."""
    return []


@pytest.fixture
def norm(ns, calls):
    schema = f"{ns}::norm(Float<*b n> x, Float<n> weight, *, float eps=1e-6) -> Float<*b n>"
    op = jd.define(schema, [jd.traits.Batched])

    @op.register_kernel("cpu")
    @jd.numpy_kernel
    def _(x, weight, *, eps):
        calls.append(x.shape)
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight

    op.register_vjp(lambda grad, output, x, weight, *, eps: jax.vjp(reference, x, weight)[1](grad))
    return op


def check_training(train, norm, calls):
    losses, weights = train(norm)
    assert_close((losses, weights), train(reference), 1e-4)
    assert losses[-1] < losses[0] / 2
    assert calls == [(16, 8)] * STEPS


@pytest.fixture
def nnx():
    # Flax uses JAX's private modules, so it may fail to import beside the newest JAX.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_flax_nnx(nnx, norm, calls):
    class Model(nnx.Module):
        def __init__(self, norm, rngs):
            self.norm, self.weight = norm, nnx.Param(jnp.ones(8))
            self.first, self.last = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

        def __call__(self, x):
            weight = self.weight[...] if self.norm is reference else self.weight
            return self.last(jnp.tanh(self.norm(self.first(x), weight)))

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(X) - Y) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    def train(norm):
        model = nnx.clone(Model(norm, nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
        losses = np.array([step(model, optimizer) for _ in range(STEPS)])
        return losses, jax.tree.leaves(nnx.state(model))

    check_training(train, norm, calls)


def test_a_flax_parameter_is_read_at_each_eager_call(nnx, norm):
    weight = nnx.Param(jnp.ones(4))
    for keywords in ({}, {"eps": 0.5}):
        for value in (2.0, 3.0):
            weight[...] = jnp.full(4, value)
            assert_close(norm(X, weight, **keywords), reference(X, value, **keywords))


@pytest.mark.parametrize("by_name", [False, True])
def test_equinox(ns, norm, calls, by_name, tmp_path):
    eqx = pytest.importorskip("equinox")
    optimizer = optax.adam(0.03)

    class Model(eqx.Module):
        norm: object
        weight: jax.Array
        first: eqx.nn.Linear
        last: eqx.nn.Linear

        def __call__(self, x):
            return self.last(jnp.tanh(self.norm(self.first(x), self.weight)))

    @eqx.filter_jit
    def step(model, state):
        loss_of = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(X) - Y) ** 2))
        loss, gradients = loss_of(model)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(model, updates), state, loss

    def train(norm):
        keys = jax.random.split(jax.random.key(0))
        layers = eqx.nn.Linear(4, 8, key=keys[0]), eqx.nn.Linear(8, 2, key=keys[1])
        model = fresh = Model(norm, jnp.ones(8), *layers)
        state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
        for _ in range(STEPS):
            model, state, loss = step(model, state)
            losses.append(loss)
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
        model = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", fresh)
        assert norm.__name__ in repr(model)
        return np.array(losses), jax.tree.leaves(eqx.filter(model, eqx.is_array))

    check_training(train, getattr(jd.ops, ns).norm if by_name else norm, calls)
