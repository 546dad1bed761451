"""An operator whose best kernel changes with size: tuned, against each kernel pinned."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jdispatch as jd

from .harness import Result, check_close, race, report

SIZES = (8, 512, 32768)


@jd.op("tuned::sort(Float<n> x) -> Float<n>")
def sort(x):
    return jnp.sort(x)


# Far faster for each element, but a call into Python has a price of its own.
sort.register_kernel("cpu", name="numpy", opt_in=True)(jd.numpy_kernel(lambda x: np.sort(x)))


def inputs() -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(size, np.float32)) for size in SIZES]


def count_timed() -> int:
    return sum(call.timed for call in jd.autotune(lambda xs: list(map(sort, xs)), inputs()).calls)


def run() -> Iterator[Result]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JDISPATCH_CACHE_DIR=folder),
    ):
        timed = count_timed()
        for x in inputs():
            programs = {"tuned": jax.jit(sort).lower(x).compile()}
            for name in sort.kernels:
                with jd.use_kernel(sort, name):
                    programs[name] = jax.jit(sort).lower(x).compile()
            check_close(programs["tuned"](x), np.sort(x), 0)
            rivals = {name: functools.partial(program, x) for name, program in programs.items()}
            seconds = race(rivals, rounds=41, turn=0.005)
            (call,) = (call for call in jd.explain(sort, x).calls if not call.within)
            times = ", ".join(f"{name} {time * 1e6:.1f} us" for name, time in seconds.items())
            yield Result(
                f"autotune: time against the best kernel, {x.size} elements",
                seconds["tuned"] / min(seconds[name] for name in sort.kernels),
                at_most=1.1,
                detail=f"chose {call.kernel}; {times}",
            )
        code = "from benchmarks.autotune import count_timed; print(count_timed())"
        again = int(subprocess.check_output([sys.executable, "-c", code]))
        yield Result(
            "autotune: share of calls that a second process does not time",
            1 - again / timed,
            at_least=1,
            detail=f"{timed} timed at first, then {again}",
        )


if __name__ == "__main__":
    report(run())
