"""Searching, counting and scans."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from .array_ordering import label, with_awkward_data
from .case import Case, normal, torch


def _searchsorted(size: str, n: int, count: int) -> Case:
    methods = ("scan", "scan_unrolled", *(("compare_all",) if n <= 256 else ()))
    return Case(
        "array::searchsorted",
        size,
        f"{count} in {n}",
        lambda rng: [normal(rng, count), np.sort(normal(rng, n))],
        ours=lambda values, table: jd.ops.array.searchsorted(table, values),
        stock={
            method: lambda values, table, how=method: jnp.searchsorted(table, values, method=how)
            for method in methods
        },
        torch={
            "searchsorted": lambda values, table: torch.searchsorted(table, values, out_int32=True)
        },
        numpy={"searchsorted": lambda values, table: table.searchsorted(values)},
    )


def _bincount(size: str, n: int, length: int) -> Iterator[Case]:
    case = Case(
        "array::bincount",
        size,
        f"{n} in {length} bins",
        lambda rng: [rng.integers(0, length, n, np.int32)],
        ours=lambda x: jd.ops.array.bincount(x, length),
        stock={"bincount": functools.partial(jnp.bincount, length=length)},
        torch={"bincount": lambda x: x.bincount(minlength=length)},
        numpy={"bincount": functools.partial(np.bincount, minlength=length)},
        to_numpy=lambda x: (x.astype(np.intp),),
    )
    yield case
    if size == "medium":
        for data, make in {
            "sorted": lambda rng: np.arange(n) * length // n,
            "constant": lambda rng: np.ones(n),
            "skewed": lambda rng: rng.zipf(1.5, n).clip(max=2 * length),
        }.items():
            yield dataclasses.replace(
                case, data=data, arguments=lambda rng, make=make: [make(rng).astype(np.int32)]
            )


def _cumsum(size: str, shape: tuple[int, ...], axis: int) -> Case:
    return Case(
        "array::cumsum",
        size,
        f"{label(shape)}, axis {axis}",
        lambda rng: [normal(rng, *shape)],
        ours=lambda x: jd.ops.array.cumsum(x, axis),
        stock={"cumsum": functools.partial(jnp.cumsum, axis=axis)},
        torch={"cumsum": lambda x: x.cumsum(axis)},
        numpy={"cumsum": lambda x: x.cumsum(axis)},
        gradient=(0,),
    )


def _scanned(a: jax.Array, b: jax.Array) -> jax.Array:
    lines = (a.swapaxes(0, 1), b.swapaxes(0, 1))
    _, h = jax.lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros_like(b[:, 0]), lines)
    return h.swapaxes(0, 1)


def _associative(a: jax.Array, b: jax.Array) -> jax.Array:
    def compose(first: Any, second: Any) -> Any:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return jax.lax.associative_scan(compose, (a, b), axis=1)[1]


def _looped(a: Any, b: Any) -> Any:
    lines = [torch.zeros_like(b[:, 0])]
    for factor, term in zip(a.unbind(1), b.unbind(1)):
        lines.append(torch.addcmul(term, factor, lines[-1]))
    return torch.stack(lines[1:], 1)


def _recurrence(size: str, shape: tuple[int, ...]) -> Case:
    return Case(
        "array::linear_recurrence",
        size,
        f"{label(shape)}, axis 1",
        lambda rng: [rng.random(shape, np.float32), normal(rng, *shape)],
        ours=lambda a, b: jd.ops.array.linear_recurrence(a, b, 1),
        stock={"scan": _scanned, "associative": _associative},
        torch={"loop": _looped},
        gradient=(0, 1),
    )


def cases() -> Iterator[Case]:
    for size, n, count in (
        ("tiny", 8, 8),
        ("small", 100, 1 << 14),
        ("medium", 1000, 1 << 18),
        ("large", 1 << 20, 1 << 20),
    ):
        yield from with_awkward_data(_searchsorted(size, n, count))
    for size, n, length in (
        ("tiny", 8, 4),
        ("small", 1 << 14, 100),
        ("medium", 1 << 20, 256),
        ("large", 1 << 22, 100_000),
    ):
        yield from _bincount(size, n, length)
    for size, shape, axis in (
        ("tiny", (8,), 0),
        ("small", (64, 256), 1),
        ("medium", (1024, 1024), 1),
        ("large", (8, 2048, 256), 1),
    ):
        yield _cumsum(size, shape, axis)
    for size, shape in (
        ("tiny", (1, 8, 1)),
        ("small", (4, 128, 32)),
        ("medium", (8, 512, 128)),
        ("large", (8, 2048, 256)),
    ):
        yield _recurrence(size, shape)
