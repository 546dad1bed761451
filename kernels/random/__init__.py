"""The `random` namespace: the steps of `jax.random` that XLA is slow at on a CPU."""

from . import gamma, poisson, shuffle, threefry  # noqa: F401
