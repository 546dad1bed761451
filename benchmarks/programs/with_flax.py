"""Training steps in Flax and Optax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.flatten_util import ravel_pytree

rng = np.random.default_rng(0)


def train_step(state, inputs, labels, key):
    def loss_fn(params):
        logits = state.apply_fn({"params": params}, inputs, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def training(model, inputs, labels):
    key = jax.random.key(0)
    params = jax.jit(model.init)(key, inputs)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3, eps=1e-4))
    return train_step, (state, inputs, labels, key)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))
        return nn.Dense(10)(x)


def cnn():
    """Training a CNN (Flax)"""
    return training(CNN(), rng.random((64, 28, 28, 1), np.float32), rng.integers(10, size=64))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu6(nn.Conv(32, (3, 3), 2)(x))
        for features, stride in ((64, 1), (128, 2)):
            width = x.shape[-1]
            x = nn.relu6(nn.Conv(width, (3, 3), stride, feature_group_count=width)(x))
            x = nn.relu6(nn.Conv(features, (1, 1))(x))
        return nn.Dense(10)(x.mean((1, 2)))


def mobilenet():
    """Training a MobileNet (Flax)"""
    return training(MobileNet(), rng.random((16, 64, 64, 3), np.float32), rng.integers(10, size=16))


class Transformer(nn.Module):
    vocabulary: int = 2048
    width: int = 128

    @nn.compact
    def __call__(self, tokens):
        mask = nn.make_causal_mask(tokens)
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1]))
        for _ in range(2):
            y = nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dropout(0.1, deterministic=False)(y)
            y = nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
            x += nn.Dropout(0.1, deterministic=False)(y)
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


def transformer():
    """Training a transformer with dropout (Flax)"""
    tokens = rng.integers(2048, size=(4, 257))
    return training(Transformer(), tokens[:, :-1], tokens[:, 1:])


# The keys' bias has the gradient 0, so on its own it is all rounding.
transformer.compared = lambda results: (ravel_pytree(results[0].opt_state[0].mu)[0], results[1])
