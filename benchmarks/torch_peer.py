"""PyTorch in its best form on a CPU: each of its threads on a core of its own.

Left to the scheduler, two OpenMP threads often share a core and stall for milliseconds.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch

from .cores import CORES, on_first_core
from .harness import Rival


@functools.cache
def _pin_workers() -> None:
    jnp.zeros(1).block_until_ready()  # XLA's threads start first and stay unpinned.
    before = set(os.listdir("/proc/self/task"))
    torch.set_num_threads(len(CORES))
    torch.ones(1 << 22).exp().sum()
    workers = sorted(set(os.listdir("/proc/self/task")) - before)
    for number, worker in enumerate(workers):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(worker), {CORES[-1 - number % max(len(CORES) - 1, 1)]})


_pin_workers()


def pinned(call: Callable[[], Any]) -> Rival:
    """Times `call` on the core that PyTorch's workers leave free."""

    return on_first_core(call)
