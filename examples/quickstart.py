"""Trains a small character model whose recurrence is an operator.

It then times the recurrence three ways: in plain JAX, under the decorator alone, which compiles its
body, and with kernels written in Numba.

Usage: python examples/quickstart.py [TEXT_FILE]
"""

import argparse
import pathlib
import timeit
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

BATCH, LENGTH, WIDTH, STEPS = 16, 128, 128, 300


def scan_time(step, *arrays, reverse=False):
    """`lax.scan` along the second-last axis, from a carry of zeros."""
    steps = [jnp.moveaxis(x, -2, 0) for x in arrays]
    _, results = jax.lax.scan(step, jnp.zeros_like(steps[0][0]), steps, reverse=reverse)
    return jnp.moveaxis(results, 0, -2)


def in_jax(a, x):
    """h[t] = a[t] * h[t - 1] + x[t], from zero."""
    return scan_time(lambda h, now: (now[0] * h + now[1],) * 2, a, x)


SIGNATURE = "(Float<*b t d> a, Float<*b t d> x) -> Float<*b t d>"

# This is all that it takes: on a CPU, the body and its gradient become native code.
compiled = jd.op(f"quickstart::compiled{SIGNATURE}", [jd.traits.Batched])(in_jax)

# The same operator again, to be given kernels and a gradient by hand.
recurrence = jd.op(f"quickstart::recurrence{SIGNATURE}", [jd.traits.Batched])(in_jax)


@recurrence.register_kernel("cpu", name="numba")
@jd.numba_kernel(per_row=True, zeroed=False, boundscheck=False)
def _(a, x, h):
    for t in range(h.shape[0]):
        for d in range(h.shape[1]):
            h[t, d] = a[t, d] * h[t - 1, d] + x[t, d] if t else x[t, d]


@jd.op(
    "quickstart::recurrence_backward(Float<*b t d> a, Float<*b t d> h, Float<*b t d> dh)"
    " -> (Float<*b t d> da, Float<*b t d> dx)",
    traits=[jd.traits.Batched],
)
def recurrence_backward(a, h, dh):
    """The same recurrence, run from the end."""

    def step(later, now):
        total = later + now[1]
        return now[0] * total, total

    dx = scan_time(step, a, dh, reverse=True)
    return dx * jnp.roll(h, 1, -2).at[..., 0, :].set(0), dx


@recurrence_backward.register_kernel("cpu", name="numba")
@jd.numba_kernel(per_row=True, zeroed=False, boundscheck=False)
def _(a, h, dh, da, dx):
    last = h.shape[0] - 1
    for t in range(last, -1, -1):
        for d in range(h.shape[1]):
            dx[t, d] = dh[t, d] + a[t + 1, d] * dx[t + 1, d] if t < last else dh[t, d]
        for d in range(h.shape[1]):
            da[t, d] = dx[t, d] * h[t - 1, d] if t else 0


@recurrence.register_vjp
def _(dh, h, a, x):
    return recurrence_backward(a, h, dh)


def loss(params, tokens):
    """The cross-entropy of each next character, under one gated recurrent layer."""
    gate = jax.nn.sigmoid(params["gate"])
    h = recurrence(gate[tokens[:, :-1]], ((1 - gate) * params["value"])[tokens[:, :-1]])
    log_p = jax.nn.log_softmax(jax.nn.relu(h @ params["hidden"]) @ params["out"])
    return -jnp.take_along_axis(log_p, tokens[:, 1:, None], -1).mean()


@jax.jit
def train_step(params, squares, tokens):
    """One step of RMSProp."""
    value, grads = jax.value_and_grad(loss)(params, tokens)
    squares = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g * g, squares, grads)
    params = jax.tree.map(lambda p, g, s: p - 0.01 * g / (s**0.5 + 1e-8), params, grads, squares)
    return params, squares, value


def milliseconds(fn, *args):
    def call():
        return jax.block_until_ready(fn(*args))

    call()
    return min(timeit.repeat(call, number=10, repeat=5)) * 100


def train(text):
    alphabet, tokens = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
    rng = np.random.default_rng(0)
    params = {
        "gate": rng.standard_normal((len(alphabet), WIDTH), np.float32),
        "value": rng.standard_normal((len(alphabet), WIDTH), np.float32),
        "hidden": rng.standard_normal((WIDTH, WIDTH), np.float32) * WIDTH**-0.5,
        "out": np.zeros((WIDTH, len(alphabet)), np.float32),
    }
    squares = jax.tree.map(np.zeros_like, params)
    print(f"Training on {len(text):,} bytes of text")
    for step in range(STEPS + 1):
        batch = windows[rng.integers(len(windows), size=BATCH)]
        params, squares, value = train_step(params, squares, batch)
        if step % 50 == 0:
            print(f"  step {step:3}  loss {value:.3f}")
    for call in jd.explain(train_step, params, squares, batch).calls:
        print(f"{call.op} ran the kernel `{call.kernel}`")


def race():
    a, x, dh = jax.random.uniform(jax.random.key(0), (3, BATCH, LENGTH, WIDTH))
    print("The recurrence and its gradient take")
    for title, fn in (
        ("plain JAX", in_jax),
        ("the decorator alone", compiled),
        ("Numba", recurrence),
    ):

        def both_passes(a, x, dh, fn=fn):
            h, pull_back = jax.vjp(fn, a, x)
            return h, pull_back(dh)

        print(f"  {milliseconds(jax.jit(both_passes), a, x, dh):5.2f} ms with {title}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text_file", nargs="?", type=pathlib.Path, help="default: Python's help")
    path = parser.parse_args().text_file
    try:
        text = path.read_bytes() if path else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= LENGTH:
        parser.error(f"{path} has {len(text)} bytes; training needs more than {LENGTH}")
    train(text)
    race()


if __name__ == "__main__":
    main()
