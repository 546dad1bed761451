"""Trains a small transformer on the `nn` operators to continue sequences that count.

The model takes its four operators as an argument, so the same code runs on stock JAX as well.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

Array = jax.Array
Params = dict[str, Any]
LEARNING_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class Operators:
    rms_norm: Callable[..., Array]
    layer_norm: Callable[..., Array]
    attention: Callable[..., Array]
    cross_entropy: Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    length: int = 256
    width: int = 128
    heads: int = 4
    layers: int = 2


def initialize(rng: np.random.Generator, config: Config) -> Params:
    width = config.width

    def matrix(rows: int, columns: int, deviation: float = 0.02) -> np.ndarray:
        return deviation * rng.standard_normal((rows, columns), np.float32)

    def norm() -> tuple[np.ndarray, np.ndarray]:
        return np.ones(width, np.float32), np.zeros(width, np.float32)

    def layer() -> Params:
        return {name: matrix(width, width) for name in ("query", "key", "value", "output")} | {
            "attention_norm": norm(),
            "mlp_norm": norm(),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width),
        }

    return jax.device_put(
        {
            "tokens": matrix(config.vocabulary, width),
            "positions": matrix(config.length, width),
            "layers": [layer() for _ in range(config.layers)],
            "final_norm": np.ones(width, np.float32),
            "classes": matrix(width, config.vocabulary),
        }
    )


def loss(params: Params, tokens: Array, ops: Operators, config: Config) -> Array:
    """The mean loss of predicting each of `tokens[batch, length + 1]` from those before it."""
    heads = len(tokens), config.length, config.heads, -1
    x = (params["tokens"][tokens[:, :-1]] + params["positions"]).reshape(-1, config.width)
    for layer in params["layers"]:
        y = ops.layer_norm(x, *layer["attention_norm"])
        q, k, v = ((y @ layer[name]).reshape(heads) for name in ("query", "key", "value"))
        x += ops.attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["output"]
        y = ops.layer_norm(x, *layer["mlp_norm"])
        x += jax.nn.relu(y @ layer["up"]) @ layer["down"]
    logits = ops.rms_norm(x, params["final_norm"]) @ params["classes"]
    return ops.cross_entropy(logits, tokens[:, 1:].ravel()).mean()


@functools.partial(jax.jit, static_argnames=("ops", "config"))
def train_step(
    params: Params, tokens: Array, ops: Operators, config: Config
) -> tuple[Params, Array]:
    """One step of gradient descent. Returns the new parameters and the loss before the step."""
    value, grads = jax.value_and_grad(loss)(params, tokens, ops, config)
    return jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, params, grads), value


def sample(rng: np.random.Generator, batch: int, config: Config) -> Array:
    """Sequences that count upwards from a random token, and wrap around."""
    starts = rng.integers(config.vocabulary, size=(batch, 1))
    return jnp.asarray((starts + np.arange(config.length + 1)) % config.vocabulary, jnp.int32)


def nn_operators() -> Operators:
    nn = jd.ops.nn
    return Operators(nn.rms_norm, nn.layer_norm, nn.attention, nn.cross_entropy)


def main() -> None:
    rng, config, ops = np.random.default_rng(0), Config(vocabulary=32, length=128), nn_operators()
    params = initialize(rng, config)
    for step in range(41):
        params, value = train_step(params, sample(rng, 4, config), ops, config)
        if step % 10 == 0:
            print(f"step {step:2}: loss {value:.3f}")
    assert value < np.log(config.vocabulary) / 4, "the model has not learned"


if __name__ == "__main__":
    main()
