"""Lets running programs finish before Python exits.

A thread of XLA's that enters Python during finalization is stopped for good, and XLA then waits
for it for ever.
"""

import atexit
import contextlib
import ctypes
import functools
import os

import jax
import numpy as np

from jdispatch.base import compat


@functools.cache
def wait_at_exit() -> None:
    atexit.register(_wait_for_cpu)
    os.register_at_fork(after_in_child=_disown)


def _disown() -> None:
    """A forked child has none of XLA's threads, so nothing may wait for them, not even XLA."""
    atexit.unregister(_wait_for_cpu)
    for backend in compat.started_backends():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def _wait_for_cpu() -> None:
    # Programs run in order on each device, and those on several devices in an order of their own.
    devices = jax.local_devices(backend="cpu")
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "all"), jax.P())
    for place in [*devices, everywhere] if len(devices) > 1 else devices:
        with contextlib.suppress(jax.errors.JaxRuntimeError), jax.set_mesh(None):
            jax.jit(jax.lax.neg)(jax.device_put(np.int32(0), place)).block_until_ready()
