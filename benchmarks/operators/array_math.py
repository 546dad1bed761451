"""An elementwise function that XLA computes without vectors, written as plain JAX code."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from .case import Case, accelerated, normal, torch


def cases() -> Iterator[Case]:
    for size, n in (("small", 8192), ("medium", 1 << 18), ("large", 1 << 22)):
        yield accelerated(
            "array::arctan2",
            size,
            str(n),
            functools.partial(lambda n, rng: normal(rng, 2, n), n),
            jnp.arctan2,
            torch={"atan2": lambda y, x: torch.atan2(y, x)},
            numpy={"arctan2": np.arctan2},
        )
