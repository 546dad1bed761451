"""Batches of small matrices."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from .case import Case, accelerated, normal, torch

_BATCHES = {"small": (256, 3), "medium": (20_000, 3), "large": (10_000, 6)}


def _matrices(count: int, n: int, arity: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The first is symmetric, with eigenvalues well apart, so that its vectors are distinct."""
    a = normal(rng, count, n, n) / 10
    diagonal = np.diag(np.arange(2, 2 + 2 * n, 2, dtype=np.float32))
    return [a + a.mT + diagonal, normal(rng, count, n, n)][:arity]


def _in_torch(name: str, **options: Any) -> Any:
    def form(*tensors: Any) -> Any:
        result = getattr(torch.linalg, name)(*tensors, **options)
        return tuple(result) if isinstance(result, tuple) else result

    return {name: form}


def _magnitudes(fn: Any) -> Any:
    """Libraries differ in the signs of the vectors."""
    return lambda a: [abs(x) for x in fn(a)]


_PLAIN = {
    "matmul": (jnp.matmul, 2, _in_torch("matmul")),
    # The square makes the backward solve wait. Two of LAPACK's at once can deadlock JAX 0.10.
    "solve": (
        lambda a, b: jnp.linalg.solve(a, b) ** 2, 2,
        {"solve": lambda a, b: torch.linalg.solve(a, b) ** 2},
    ),
    "inv": (jnp.linalg.inv, 1, _in_torch("inv")),
    "det": (jnp.linalg.det, 1, _in_torch("det")),
    "cholesky": (jnp.linalg.cholesky, 1, _in_torch("cholesky")),
    "qr": (lambda a: tuple(jnp.linalg.qr(a)), 1, _in_torch("qr")),
    "triangular_solve": (
        jax.scipy.linalg.solve_triangular, 2, _in_torch("solve_triangular", upper=True)
    ),
}  # fmt: skip
# `accelerate` leaves these to LAPACK, whose signs a program could see, so they are called by name.
_BY_NAME = {"eigh": {}, "svd": {"full_matrices": False}}


def cases() -> Iterator[Case]:
    for size, (count, n) in _BATCHES.items():
        shape = f"{count} x {n} x {n}"
        for name, (plain, arity, peers) in _PLAIN.items():
            arguments = functools.partial(_matrices, count, n, arity)
            gradient = (0, 1) if name == "solve" else ()
            yield accelerated(
                f"linalg::{name}", size, shape, arguments, plain, torch=peers, gradient=gradient
            )
        for name, options in _BY_NAME.items():
            yield Case(
                f"linalg::{name}",
                size,
                shape,
                functools.partial(_matrices, count, n, 1),
                ours=_magnitudes(getattr(jd.ops.linalg, name)),
                stock={name: _magnitudes(functools.partial(getattr(jnp.linalg, name), **options))},
                torch=_in_torch(name, **options),
                compared=lambda leaves: [abs(x) for x in leaves],
                tolerance=1e-3,
                target=2,
            )
