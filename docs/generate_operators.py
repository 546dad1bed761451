"""Rewrites operators.md from the registry: python docs/generate_operators.py"""

import pathlib
import textwrap
from collections.abc import Iterator

import jdispatch as jd

PAGE = pathlib.Path(__file__).with_name("operators.md")

INTRODUCTION = """\
# Shipped operators

<!-- docs/generate_operators.py writes this page from the registry. -->

Call them through `jd.ops`, inside `jit` or out. Plain JAX code reaches most of them through
[`jd.accelerate`](accelerate.md).

```python
import jax
import jax.numpy as jnp

import jdispatch as jd

x = jnp.array([[3.0, 1.0, 2.0]])
assert jax.jit(jd.ops.array.sort)(x).tolist() == [[1, 2, 3]]
assert jax.grad(lambda x: jd.ops.array.median(x).sum())(x).tolist() == [[0, 0, 1]]
assert jd.ops.nn.rms_norm(x, jnp.ones(3)).shape == (1, 3)
```

`jdispatch_kernels.nn.flax_attention` is `nn.attention` in the form that Flax takes, as in
`flax.linen.MultiHeadAttention(8, attention_fn=flax_attention)`. It serves `flax.nnx` too. A call
that drops out or sows attention weights goes to Flax's own function.

| Namespace | Holds |
|---|---|
| [`array`](#array) | Sorting, selection, searching, running sums and sparse products |
| [`nn`](#nn) | Layers of neural networks |
| [`linalg`](#linalg) | Linear algebra on batches of small matrices |
| [`random`](#random) | The slow steps of `jax.random`, with the same numbers |

Each of these operators has a catch-all, which is JAX code that runs on every device. Its CPU
kernels are chosen at the sizes where they are faster. It has derivatives and a cost, and it shards
over its batch axes. [Operator speed](operator-speed.md) has the figures.

The CPU kernels of `linalg` take 16 or more float32 or float64 matrices of up to 8 rows and
columns. That limit is 6 for `eigh` and `svd`. `jd.accelerate` leaves eigenvectors and singular
vectors to LAPACK, whose signs a program could see, so call those by name. `qr` has LAPACK's signs:
a matrix in which rounding could decide one, such as a singular one, goes to LAPACK.

[Random numbers](random.md) says what the `random` operators speed up, and how exactly. An operator
that is "a step of" another is there for that one's kernel, and is not meant to be called.

A *composite* has no kernels of its own. It calls other operators, such as `sort_rows`, and
`jd.explain` shows which. Those are the ones to [pin](choosing.md). The GPU kernels `pallas` and
`cudnn` run only when pinned or tuned; see the [README](../README.md).
"""

INDEXED = {
    "aten": "PyTorch's operators, under its schemas; see [ATen](aten.md).",
    "prim": "TorchScript's built-ins.",
    "phi": "What [Paddle models](paddle.md) are mapped onto.",
}


def described(namespace: str) -> Iterator[str]:
    yield f"## `{namespace}`\n"
    for op in jd.list_operators(namespace):
        schema, _, text = op.__doc__.partition("\n\n")
        lines = textwrap.wrap(schema, 100, subsequent_indent="    ", break_on_hyphens=False)
        yield f"### `{op.name}`\n"
        yield "\n".join(["```text", *lines, "```", ""])
        yield f"{text}\n"
        kernels = ", ".join(f"`{name}`" for name in op.kernels)
        yield f"Kernels: {kernels}.\n" if op.primitive else "A composite.\n"


def indexed(namespace: str, summary: str) -> Iterator[str]:
    yield f"## `{namespace}`\n"
    yield f"{summary} `print(jd.ops.{namespace})` shows the overloads and their schemas.\n"
    names = ", ".join(f"`{name}`" for name in dir(getattr(jd.ops, namespace)))
    yield textwrap.fill(names, 100) + "\n"


def page() -> str:
    parts = [
        INTRODUCTION,
        *described("array"),
        *described("nn"),
        *described("linalg"),
        *described("random"),
    ]
    for namespace, summary in INDEXED.items():
        parts += indexed(namespace, summary)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
