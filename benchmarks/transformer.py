"""A small transformer's training step on the `nn` operators, and attention's memory."""

import ctypes
import functools
import pathlib
import re
from collections.abc import Callable, Iterator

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


def _process_bytes(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _temporary_bytes(attention: Callable[..., jax.Array], length: int) -> int:
    """How far both passes raise the process's memory beyond their results, or XLA's count if more.

    XLA does not count what a kernel allocates for itself.
    """

    def both_passes(grad: jax.Array, *heads: jax.Array) -> tuple[jax.Array, ...]:
        result, pull_back = jax.vjp(functools.partial(attention, is_causal=True), *heads)
        return result, *pull_back(grad)

    arrays = jax.device_put(list(np.random.default_rng(0).random((4, 1, length, 8, 64), "f4")))
    compiled = jax.jit(both_passes).lower(*arrays).compile()
    jax.block_until_ready(compiled(*arrays))
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _process_bytes("VmRSS")
    results = jax.block_until_ready(compiled(*arrays))
    measured = _process_bytes("VmHWM") - before - sum(x.nbytes for x in results)
    return max(measured, compiled.memory_analysis().temp_size_in_bytes)


def _attention_memory() -> Iterator[Result]:
    ours, longer = (_temporary_bytes(nn_operators().attention, length) for length in (2048, 8192))
    stock = _temporary_bytes(STOCK.attention, 2048)
    yield Result(
        "attention's temporary memory, 8 heads x 2048, stock over ours",
        stock / ours,
        at_least=10,
        detail=f"{ours / 2**20:.1f} MiB, stock {stock / 2**20:.0f} MiB",
    )
    yield Result(
        "attention's temporary memory, at 8192 over 2048 (linear is 4)",
        longer / ours,
        at_most=5,
        detail=f"{longer / 2**20:.1f} MiB",
    )


def run() -> Iterator[Result]:
    for length in (128, 256, 512, 1024):
        yield _training_step(length)
    yield from _attention_memory()


if __name__ == "__main__":
    report(run())
