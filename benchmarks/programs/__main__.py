"""Races `jax.jit(jd.accelerate(f))` against `jax.jit(f)` on whole programs.

python -m benchmarks.programs [NAME ...] [--explain] [--skip-compile-times]
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import jdispatch as jd

from ..harness import check_close, duration, race, table

LIBRARIES = {
    "flax": ("cnn", "mobilenet", "transformer"),
    "equinox": ("unet", "encoder", "mlp"),
    "numpyro": ("nuts",),
    "blackjax": ("hmc",),
    "diffrax": ("ode_fit",),
    "jax": (
        *("tokens", "particle_filter", "kalman_filter"),
        *("graph_network", "image_filters", "neighbours"),
    ),
}


def programs(names: Sequence[str]) -> Iterator[Any]:
    for library, offered in LIBRARIES.items():
        if wanted := [name for name in offered if name in names or not names]:
            try:
                module = importlib.import_module(f".with_{library}", __package__)
            except (ImportError, AttributeError) as error:
                print(f"skipped {', '.join(wanted)}: {library} does not import ({error})")
            else:
                yield from (getattr(module, name) for name in wanted)


def compiled(fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, float]:
    """`fn` compiled, and the seconds that tracing and compiling took."""
    jax.clear_caches()
    start = time.perf_counter()
    return jax.jit(fn).lower(*args).compile(), time.perf_counter() - start


def measure(program: Any, options: argparse.Namespace) -> tuple[dict[str, float], float]:
    """The seconds of a call for each rival, and the ratio of their compile times."""
    fn, args = program()
    args = jax.device_put(args)
    if options.explain:
        print(jd.explain(jd.accelerate(fn), *args))
    if not options.skip_compile_times:
        jax.jit(jd.accelerate(fn)).lower(*args)  # Builds the kernels, or loads them.
    (ours, our_seconds), (stock, seconds) = compiled(jd.accelerate(fn), args), compiled(fn, args)
    compared = getattr(program, "compared", lambda results: results)
    check_close(compared(ours(*args)), compared(stock(*args)), 5e-3)
    rivals = {"ours": lambda: ours(*args), "stock": lambda: stock(*args)}
    return race(rivals, is_warm=True), our_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(sum(LIBRARIES.values(), ())))
    parser.add_argument("--explain", action="store_true", help="show what is replaced")
    parser.add_argument("--skip-compile-times", action="store_true")
    options = parser.parse_args()
    rows, gains, costs = [], [], []
    for program in programs(options.names):
        times, cost = measure(program, options)
        gains.append(times["stock"] / times["ours"])
        costs.append(cost)
        figures = duration(times["stock"]), duration(times["ours"]), f"{gains[-1]:.2f}x"
        rows.append([program.__doc__, *figures, f"{cost:.2f}x"])
        print(*rows[-1][: 4 if options.skip_compile_times else 5], sep="  ", flush=True)
    means = (f"{statistics.geometric_mean(ratios):.2f}x" for ratios in (gains, costs))
    rows.append(["Geometric mean", "", "", *means])
    header = [f"Program, JAX {jax.__version__}", "`jax.jit`", "Accelerated", "Gain", "Compile time"]
    width = 4 if options.skip_compile_times else 5
    print("\n" + table(header[:width], [row[:width] for row in rows]))


if __name__ == "__main__":
    main()
