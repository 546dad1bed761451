"""Lets running programs finish before Python exits.

A thread of XLA's that enters Python during finalization is stopped for good, and XLA then waits
for it for ever.
"""

import atexit
import contextlib
import functools

import jax
import numpy as np


@functools.cache
def wait_at_exit() -> None:
    atexit.register(_wait_for_cpu)


def _wait_for_cpu() -> None:
    # Programs run in order on each device, and those on several devices in an order of their own.
    devices = jax.local_devices(backend="cpu")
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "all"), jax.P())
    for place in [*devices, everywhere] if len(devices) > 1 else devices:
        with contextlib.suppress(jax.errors.JaxRuntimeError), jax.set_mesh(None):
            jax.jit(jax.lax.neg)(jax.device_put(np.int32(0), place)).block_until_ready()
