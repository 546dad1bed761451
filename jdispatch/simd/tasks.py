"""When a kernel is worth calling, and how its work is split into tasks."""

from collections.abc import Callable
from typing import Any

from jdispatch.foreign import numba_helper

# A task of fewer simple steps than this is over before another thread has woken up.
GRAIN = 1 << 16
# Fixed, not the number of cores: sums over tasks then round alike on every machine.
MAX_TASKS = 32


def at_least(elements: int) -> Callable[..., bool]:
    """A `when` that leaves a first argument of fewer `elements` to XLA, which can fuse it."""

    def when(first: Any, *others: Any, **attributes: Any) -> bool:
        return bool(first.size >= elements)

    return when


def task_count(work: int, pieces: int, grain: int = GRAIN) -> int:
    """How many tasks to make of `work` steps that fall into at most `pieces` independent pieces."""
    # A power of two, which leaves none of 2, 4 or 8 threads waiting for one task more.
    worthwhile = 1 << int(max(1, min(work // grain, MAX_TASKS))).bit_length() - 1
    return max(1, min(pieces, worthwhile))


@numba_helper
def share(task: int, n_tasks: int, count: int) -> tuple[int, int]:
    """The start and the stop of one task's even share of `range(count)`."""
    return count * task // n_tasks, count * (task + 1) // n_tasks
