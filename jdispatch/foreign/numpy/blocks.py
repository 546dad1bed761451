"""The threads on which a `per_block` kernel runs."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable


@functools.cache
def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(thread_count(), "jdispatch")


def in_parallel(run: Callable[[int], None], count: int) -> None:
    """Runs each block once. The caller takes blocks too, so a busy pool can't hang it."""
    blocks = iter(range(count))

    def drain() -> None:
        for block in blocks:
            run(block)

    helpers = []
    with contextlib.suppress(RuntimeError):  # The pool takes no work once Python is exiting.
        for _ in range(min(count, thread_count()) - 1):
            helpers.append(_pool().submit(drain))
    try:
        drain()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        errors = [helper.exception() for helper in started]
    for error in filter(None, errors):
        raise error
