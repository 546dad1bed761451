"""How the registry scales: with many operators, and with many redefinitions of one."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

import jdispatch as jd
from benchmarks.harness import Result, check_close, race, report_and_tabulate

X = jnp.arange(8.0)
MANY, REDEFINITIONS = 10_000, 1_000


def define(name: str, by: float = 2.0) -> Any:
    schema = f"registry::{name}(Float<*b n> x, Float<n> w, *, int k=1) -> Float<*b n>"
    return jd.op(schema, [jd.traits.Batched])(lambda x, w, *, k: x * w * by)


def _look_up_and_call() -> dict[str, float]:
    """Seconds for each, over those of a JAX call that is timed in turns with them."""

    def repeated(action: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [action() for _ in range(200)][-1]

    actions = {
        "look-up": lambda: jd.ops["registry::op5"].name,
        "call": lambda: jd.ops.registry.op5(X, X),
        "jax": lambda: X * X,
    }
    seconds = race({name: repeated(action) for name, action in actions.items()}, rounds=15)
    return {name: seconds[name] / seconds["jax"] for name in ("look-up", "call")}


def many_operators() -> Iterator[Result]:
    times = []
    for number in range(MANY):
        if number == 10:
            few = _look_up_and_call()
        start = time.perf_counter()
        define(f"op{number}")
        times.append(time.perf_counter() - start)
    yield Result("Defining an operator, milliseconds", statistics.mean(times[1:]) * 1e3, at_most=1)
    for name, seconds in _look_up_and_call().items():
        title = f"A {name} among {MANY:,} operators, against one among ten"
        yield Result(title, seconds / few[name], at_most=1.1)


def redefinitions() -> Iterator[Result]:
    def redefine(count: int) -> int:
        for number in range(count):
            op = define("again", float(number))
            if number % 10 == 0:
                check_close(op(X, X), X * X * number)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = redefine(20), redefine(REDEFINITIONS)
    tracemalloc.stop()
    name = f"Python memory kept by {REDEFINITIONS:,} redefinitions, MB"
    yield Result(name, max(after - before, 0) / 1e6, at_most=1, detail="every tenth is called")


def run() -> Iterator[Result]:
    yield from redefinitions()
    yield from many_operators()


if __name__ == "__main__":
    report_and_tabulate(run())
