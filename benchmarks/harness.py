"""Times rivals in turns within one run, and prints each ratio beside its target."""

import compileall
import dataclasses
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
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


def report_and_tabulate(results: Iterable[Result]) -> None:
    """As `report`, and then prints the ratios as a table for the manual."""
    rows = []
    for result in results:
        report([result])
        rows.append([result.name, f"{result.ratio:.2f}"])
    print("\n" + table(["What", f"JAX {jax.__version__}"], rows))


def check_close(actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    """Asserts that two pytrees agree, relative to the largest value of each expected array."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        scale = np.abs(theirs).max(initial=0) if theirs.dtype.kind in "fc" else 0
        if (
            scale
            and ours.shape == theirs.shape
            and np.abs(ours - theirs).max() <= tolerance * scale < np.inf
        ):
            continue  # NumPy's own check takes longer than many a race.
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def compile_bytecode() -> None:
    """Does for an editable install what installing a wheel does, as it did for JAX."""
    for package in ("jdispatch", "jdispatch_kernels"):
        folder = importlib.util.find_spec(package).submodule_search_locations[0]
        compileall.compile_dir(folder, quiet=2)


@dataclasses.dataclass(frozen=True)
class Rival:
    """A rival that times itself, to keep its preparations out of the time."""

    call: Callable[[], Any]
    seconds: Callable[[int], float]
    """Makes so many calls, and gives the time of one."""

    def __call__(self) -> Any:
        return self.call()


def seconds_a_call(call: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def awaited(call: Callable[[], Any]) -> Rival:
    """The call of one jitted function, whose results are all ready when the first one is.

    `jax.block_until_ready` would add microseconds that a peer outside JAX is spared.
    """

    def call_and_wait() -> None:
        result = call()
        while isinstance(result, tuple | list):
            result = result[0]
        result.block_until_ready()

    return Rival(call, functools.partial(seconds_a_call, call_and_wait))


def race(
    rivals: Mapping[str, Callable[[], Any]],
    rounds: int = 7,
    turn: float = 0.03,
    *,
    pause: float = 0.01,
    is_warm: bool = False,
    least_rounds: int = 3,
) -> dict[str, float]:
    """Seconds a call for each rival: the median over `rounds` turns of about `turn` seconds.

    JAX's results are awaited. Each turn follows a `pause`, in which the last rival's threads stop
    spinning. A slow rival gets the rounds that fit in 25 turns, but at least `least_rounds`. Unless
    the rivals are warm, each is called once beforehand.
    """
    timers = {name: _timer(rival) for name, rival in rivals.items()}
    first = {}
    for name, timer in timers.items():
        if not is_warm:
            timer(1)
        first[name] = timer(1)
    times = {name: [once] if once > turn else [] for name, once in first.items()}
    for _ in range(rounds):
        for name, timer in timers.items():
            if len(times[name]) < max(least_rounds, int(25 * turn / first[name])):
                time.sleep(pause)
                times[name].append(timer(max(1, int(turn / first[name]))))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _timer(rival: Callable[[], Any]) -> Callable[[int], float]:
    if isinstance(rival, Rival):
        return rival.seconds
    return functools.partial(seconds_a_call, lambda: jax.block_until_ready(rival()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table in Markdown."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"
