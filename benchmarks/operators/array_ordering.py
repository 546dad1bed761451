"""Sorting and selection."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from .case import Case, normal, torch

_ROWS = {"tiny": (8,), "small": (64, 256), "medium": (256, 1024), "large": (1 << 20,)}
# Short rows, where the cost of starting each one shows.
_SHORT_ROWS = (8192, 9)
_AWKWARD = {
    "sorted": np.sort,
    "constant": np.ones_like,
    # Half are zeros of either sign, and the rest span many magnitudes.
    "skewed": lambda x: x**9 * (np.abs(x) > 0.67),
}


def label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def with_awkward_data(case: Case) -> Iterator[Case]:
    """The case, and at medium size its variants with other data in the first argument."""
    yield case
    if case.size == "medium":
        yield from (_with_data(case, data) for data in _AWKWARD)


def _with_data(case: Case, data: str) -> Case:
    def arguments(rng: np.random.Generator) -> list[np.ndarray]:
        first, *others = case.arguments(rng)
        return [_AWKWARD[data](first), *others]

    return dataclasses.replace(case, data=data, arguments=arguments)


def _one_array(shape: tuple[int, ...]) -> dict:
    return {"shape": label(shape), "arguments": lambda rng: [normal(rng, *shape)]}


def _sort(size: str, shape: tuple[int, ...]) -> Case:
    return Case(
        "array::sort",
        size,
        **_one_array(shape),
        ours=jd.ops.array.sort,
        stock={"sort": jnp.sort},
        # PyTorch always computes the order too, which only its gradient needs.
        torch={"sort": lambda x: x.sort(stable=True).values},
        numpy={"sort": np.sort},
        gradient=(0,),
    )


def _argsort(size: str, shape: tuple[int, ...]) -> Case:
    return Case(
        "array::argsort",
        size,
        **_one_array(shape),
        ours=jd.ops.array.argsort,
        stock={"argsort": jnp.argsort},
        torch={"argsort": lambda x: x.argsort(stable=True)},
        numpy={"argsort": functools.partial(np.argsort, stable=True)},
    )


def _median(size: str, shape: tuple[int, ...]) -> Case:
    # PyTorch's median is the lower middle element, so it gives the same result on odd rows alone.
    shape = (*shape[:-1], shape[-1] | 1)
    return Case(
        "array::median",
        size,
        **_one_array(shape),
        ours=jd.ops.array.median,
        stock={"median": functools.partial(jnp.median, axis=-1)},
        torch={"median": lambda x: x.median() if x.ndim == 1 else x.median(-1).values},
        numpy={"partition": lambda x: np.partition(x, shape[-1] // 2)[..., shape[-1] // 2]},
        gradient=(0,),
    )


def _numpy_top_k(k: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    indices = np.argpartition(x, -k)[..., -k:]
    values = np.take_along_axis(x, indices, -1)
    order = np.argsort(-values)
    return np.take_along_axis(values, order, -1), np.take_along_axis(indices, order, -1)


def _top_k(size: str, shape: tuple[int, ...], k: int) -> Case:
    def distinct(rng: np.random.Generator) -> list[np.ndarray]:
        """PyTorch orders ties as it likes."""
        rows = np.broadcast_to(np.linspace(-4, 4, shape[-1], dtype=np.float32), shape)
        return [rng.permuted(rows, axis=-1)]

    return Case(
        "array::top_k",
        size,
        f"{k} of {label(shape)}",
        distinct,
        ours=lambda x: list(jd.ops.array.top_k(x, k)),
        stock={"top_k": lambda x: jax.lax.top_k(x, k)},
        torch={"topk": lambda x: tuple(x.topk(k))},
        numpy={"argpartition": functools.partial(_numpy_top_k, k)},
        gradient=(0,),
    )


def _unique(size: str, n: int, distinct: int) -> Case:
    return Case(
        "array::unique",
        size,
        f"{distinct} among {n}",
        lambda rng: [rng.choice(normal(rng, distinct), n)],
        ours=lambda x: jd.ops.array.unique(x, distinct),
        stock={"unique": functools.partial(jnp.unique, size=distinct)},
        torch={"unique": lambda x: torch.unique(x)},
        numpy={"unique": np.unique},
    )


def cases() -> Iterator[Case]:
    for make in (_sort, _argsort, _median):
        for size, shape in _ROWS.items():
            yield from with_awkward_data(make(size, shape))
        yield _with_data(make("medium", _SHORT_ROWS), "sorted")
    for size, shape, k in (
        ("tiny", (8,), 2),
        ("small", (64, 256), 8),
        ("medium", (1024, 1024), 8),
        ("large", (64, 50257), 50),
    ):
        yield from with_awkward_data(_top_k(size, shape, k))
    yield _with_data(_top_k("medium", _SHORT_ROWS, 2), "constant")
    for size, n, distinct in (
        ("tiny", 8, 4),
        ("small", 1 << 14, 100),
        ("medium", 1 << 17, 10_000),
        ("large", 1 << 20, 100_000),
    ):
        yield from with_awkward_data(_unique(size, n, distinct))
