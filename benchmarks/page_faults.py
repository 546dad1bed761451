"""What mapping fresh results costs: a race in a usual process, and in one that keeps its memory."""

import functools
import json
import os
import subprocess
import sys
from typing import Any

import jax
import numpy as np

import jdispatch as jd

from .harness import check_close, duration, race, table

KEEP = "glibc.malloc.trim_threshold=4000000000:glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1"
ROWS = 2048, 4096, 7168, 16384


def _stock(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def _with_gradient(fn: Any, x: jax.Array, weight: jax.Array, cotangent: jax.Array) -> Any:
    result, pull_back = jax.vjp(fn, x, weight, weight)
    return result, pull_back(cotangent)


def _times(rows: int) -> list[float]:
    x, cotangent = jax.device_put(np.random.default_rng(0).standard_normal((2, rows, 1024), "f"))
    rivals = {
        name: functools.partial(jax.jit(functools.partial(_with_gradient, fn)), x, x[0], cotangent)
        for name, fn in (("ours", jd.ops.nn.layer_norm), ("stock", _stock))
    }
    check_close(*(rival() for rival in rivals.values()))
    return list(race(rivals).values())


def main() -> None:
    command = [sys.executable, "-m", __spec__.name, "--race"]
    usual, kept = (
        json.loads(subprocess.check_output(command, env={**os.environ, "GLIBC_TUNABLES": setting}))
        for setting in ("", KEEP)
    )
    header = ["Each array", "`nn::layer_norm`", "With memory kept", "Stock JAX", "With memory kept"]
    rows = (
        [f"{count // 256} MiB", *(duration(times[side]) for side in (0, 1) for times in both)]
        for count, *both in zip(ROWS, usual, kept)
    )
    print(table(header, rows))


if __name__ == "__main__":
    print(json.dumps(list(map(_times, ROWS)))) if "--race" in sys.argv else main()
