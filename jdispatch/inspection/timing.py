"""Times rival programs in turns, so that a busy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

_ROUNDS = 11
_TURN = 0.004
"""Seconds that each rival runs for in a round, if one call is shorter."""
_HOPELESS = 3
"""A rival that is this many times slower than the best is not timed to the end."""
_MARGIN = 1.05


def race(rivals: Mapping[str, Callable[[], Any]]) -> dict[str, list[float]]:
    """Each rival's seconds a call, for each round that it took part in."""
    first = {name: min(_once(rival) for _ in range(2)) for name, rival in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    running = list(rivals)
    for number in range(_ROUNDS):
        for name in running:
            calls = max(1, int(_TURN / max(first[name], 1e-6)))
            times[name].append(statistics.median(_once(rivals[name]) for _ in range(calls)))
        best = {name: min(first[name], *times[name]) for name in running}
        running = [*running[1:], running[0]]
        if number:
            running = [name for name in running if best[name] <= _HOPELESS * min(best.values())]
        if len(running) == 1:
            break
    return times


def is_clearly_faster(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """By a margin in the median, and in at least three rounds of four."""
    wins = [ours < theirs for ours, theirs in zip(challenger, holder)]
    has_margin = _MARGIN * statistics.median(challenger) < statistics.median(holder)
    return has_margin and statistics.mean(wins) >= 0.75


def _once(rival: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(rival())
    return time.perf_counter() - start
