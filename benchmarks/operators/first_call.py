"""What an operator's first call costs in a new process, once the caches on disk are warm."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from ..harness import compile_bytecode
from .case import Case, all_cases, arrays_of


def extra_seconds(case: Case) -> float:
    """How much longer than stock JAX's it takes, importing jdispatch and the library included."""
    compile_bytecode()
    command = [sys.executable, "-m", __name__, case.operator, case.size]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _main(operator: str, size: str) -> None:
    def load() -> None:
        import jdispatch as jd

        namespace, name = operator.split("::")
        getattr(getattr(jd.ops, namespace), name, None)

    jax.jit(lambda x: x + 1)(1.0).block_until_ready()  # Both sides need the backend.
    loading = _seconds(load)
    case = next(c for c in all_cases() if (c.operator, c.size) == (operator, size))
    operands = jax.device_put(arrays_of(case))
    ours, stock = (
        _seconds(lambda form=form: jax.block_until_ready(jax.jit(form)(*operands)))
        for form in (case.ours, next(iter(case.stock.values())))
    )
    print(json.dumps(loading + ours - stock))


if __name__ == "__main__":
    _main(*sys.argv[1:])
