"""Times a peer whose worker threads are pinned to every core but the first."""

import os
from collections.abc import Callable
from typing import Any

from .harness import Rival, seconds_a_call

CORES = sorted(os.sched_getaffinity(0))


def on_first_core(call: Callable[[], Any]) -> Rival:
    def seconds(calls: int) -> float:
        os.sched_setaffinity(0, CORES[:1])
        try:
            return seconds_a_call(call, calls)
        finally:
            os.sched_setaffinity(0, CORES)

    return Rival(call, seconds)
