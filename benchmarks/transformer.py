"""A small transformer's training step on the `nn` operators, and attention's memory."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from examples.train_transformer import (
    Config,
    Operators,
    initialize,
    nn_operators,
    sample,
    train_step,
)

from .harness import Result, check_close, race, report

TOKENS_A_STEP = 2048


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


STOCK = Operators(
    rms_norm=lambda x, w: x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w,
    layer_norm=lambda x, w, b: jax.nn.standardize(x, epsilon=1e-5) * w + b,
    attention=jax.nn.dot_product_attention,
    cross_entropy=_cross_entropy,
)


def _training_step(length: int) -> Result:
    rng, config = np.random.default_rng(0), Config(length=length)
    params, tokens = initialize(rng, config), sample(rng, TOKENS_A_STEP // length, config)
    ours, stock = (
        functools.partial(train_step, params, tokens, ops, config)
        for ops in (nn_operators(), STOCK)
    )
    check_close(ours(), stock(), 1e-3)
    seconds = race({"ours": ours, "stock": stock})
    return Result(
        f"transformer step, {len(tokens)} x {length} tokens, over stock JAX",
        seconds["stock"] / seconds["ours"],
        at_least=2,
        detail=f"{seconds['ours'] * 1e3:.1f} ms, stock {seconds['stock'] * 1e3:.1f} ms",
    )


def run() -> Iterator[Result]:
    for length in (128, 256, 512, 1024):
        yield _training_step(length)


if __name__ == "__main__":
    report(run())
