"""Times rivals in turns within one run, and prints each ratio beside its target."""

import compileall
import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Result:
    """A measured ratio, and the bound that it should keep."""

    name: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        return (self.at_least or 0.0) <= self.ratio <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        bounds = {">=": self.at_least, "<=": self.at_most}
        target = " ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound)
        verdict = ("ok" if self.met else "MISSED") if target else ""
        return f"{self.name:<62} {self.ratio:8.2f}x  {target:<8} {verdict:<6} {self.detail}"


def report(results: Any) -> None:
    """Prints each `Result` as it arrives."""
    for result in results:
        print(result, flush=True)


def check_close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Asserts that two pytrees agree, relative to the largest value of each expected array."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        theirs = np.asarray(theirs)
        scale = np.abs(theirs).max(initial=0) if theirs.dtype.kind in "fc" else 0
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=tolerance * scale)


def compile_bytecode() -> None:
    """Does for an editable install what installing a wheel does, as it did for JAX."""
    for package in ("jdispatch", "jdispatch_kernels"):
        folder = importlib.util.find_spec(package).submodule_search_locations[0]
        compileall.compile_dir(folder, quiet=2)


def race(
    rivals: Mapping[str, Callable[[], Any]], rounds: int = 7, turn: float = 0.03
) -> dict[str, float]:
    """Seconds a call for each rival: the median over `rounds` turns of about `turn` seconds.

    Every call is awaited. A rival that takes over ten turns for one call gets three rounds.
    """
    calls, slow = {}, set()
    for name, rival in rivals.items():
        jax.block_until_ready(rival())
        once = _seconds(rival, 1)
        calls[name] = max(1, int(turn / once))
        if once > 10 * turn:
            slow.add(name)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for number in range(rounds):
        for name, rival in rivals.items():
            if number < 3 or name not in slow:
                time.sleep(0.01)  # The last rival's worker threads stop spinning.
                times[name].append(_seconds(rival, calls[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _seconds(rival: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(rival())
    return (time.perf_counter() - start) / calls
