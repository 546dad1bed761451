"""Training steps in Equinox and Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)


def training(make_model, loss_fn, *batch):
    optimizer = optax.adam(1e-3, eps=1e-4)
    params, static = eqx.partition(eqx.filter_jit(make_model)(jax.random.key(0)), eqx.is_array)

    def train_step(params, opt_state, *batch):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(eqx.combine(params, static), *batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(params, updates), opt_state, loss

    return train_step, (params, jax.jit(optimizer.init)(params), *batch)


class UNet(eqx.Module):
    down: list
    up: list
    merge: list
    head: eqx.nn.Conv2d

    def __init__(self, key):
        keys = iter(jax.random.split(key, 8))
        conv = lambda a, b: eqx.nn.Conv2d(a, b, 3, padding=1, key=next(keys))  # noqa: E731
        self.down = [conv(3, 16), conv(16, 32), conv(32, 64)]
        self.up = [eqx.nn.ConvTranspose2d(2 * n, n, 2, 2, key=next(keys)) for n in (32, 16)]
        self.merge = [conv(64, 32), conv(32, 16)]
        self.head = eqx.nn.Conv2d(16, 1, 1, key=next(keys))

    def __call__(self, x):
        skips = []
        for conv in self.down[:-1]:
            skips.append(x := jax.nn.silu(conv(x)))
            x = eqx.nn.MaxPool2d(2, 2)(x)
        x = jax.nn.silu(self.down[-1](x))
        for up, merge in zip(self.up, self.merge):
            x = jax.nn.silu(merge(jnp.concatenate([up(x), skips.pop()])))
        return self.head(x)


def unet():
    """Training a U-Net (Equinox)"""

    def loss_fn(model, images, masks):
        return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(images), masks).mean()

    images = rng.random((4, 3, 64, 64), np.float32)
    return training(UNet, loss_fn, images, images[:, :1].round())


class Encoder(eqx.Module):
    embed: eqx.nn.Embedding
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    head: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Embedding(1024, 128, key=keys[0])
        self.norms = [eqx.nn.LayerNorm(128), eqx.nn.LayerNorm(128)]
        self.attention = eqx.nn.MultiheadAttention(4, 128, key=keys[1])
        self.mlp = eqx.nn.MLP(128, 128, 512, 1, jax.nn.gelu, key=keys[2])
        self.head = eqx.nn.Linear(128, 1024, key=keys[3])
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, tokens, key):
        first, second = jax.random.split(key)
        x = jax.vmap(self.embed)(tokens)
        y = jax.vmap(self.norms[0])(x)
        x += self.dropout(self.attention(y, y, y), key=first)
        x += self.dropout(jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x)), key=second)
        return jax.vmap(self.head)(x)


def encoder():
    """Training an encoder with dropout (Equinox)"""

    def loss_fn(model, tokens, key):
        logits = jax.vmap(model)(tokens, jax.random.split(key, len(tokens)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    return training(Encoder, loss_fn, rng.integers(1024, size=(4, 512)), jax.random.key(1))


def mlp():
    """Training a plain MLP (Equinox)"""

    def loss_fn(model, x, y):
        return ((jax.vmap(model)(x) - y) ** 2).mean()

    x = rng.standard_normal((256, 784), np.float32)
    return training(lambda key: eqx.nn.MLP(784, 10, 512, 2, key=key), loss_fn, x, x[:, :10])
