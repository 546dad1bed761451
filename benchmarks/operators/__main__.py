"""Races the shipped operators against stock JAX, PyTorch, NumPy and SciPy."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import jax

from jdispatch.base.cache_dir import cache_dir

from ..harness import report
from . import first_call, torch_process
from .case import SIZES, Case, all_cases
from .measure import MODES, measure, modes_of
from .targets import first_call_result, result_of, summary


def _parse() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="operators (sort, nn::nms) or namespaces (array); default all")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--random-only", action="store_true", help="leave out sorted, constant and skewed data")
    add("--first-call", action="store_true", help="time every operator's first call too")
    add("--torch-python", default=sys.executable, metavar="PATH", help="the Python with PyTorch")
    add("--compile", action="store_true", help="race torch.compile in every case")
    add("--autotune", action="store_true", help="tune first, so that opt-in kernels take part")
    add("--write", action="store_true", help="put the results in docs/operator-speed.md")
    options = parser.parse_args()
    if options.write and (options.sizes, options.modes, options.random_only) != (
        SIZES,
        MODES,
        False,
    ):
        parser.error("--write needs all the races of each operator that it writes")

    cases = list(all_cases())
    names = {case.operator: {case.operator, *case.operator.split("::")} for case in cases}
    if unknown := set(options.names).difference(*names.values()):
        parser.error(f"no cases for {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    return options, [
        case
        for case in cases
        if (not options.names or names[case.operator].intersection(options.names))
        and case.size in options.sizes
        and (case.data == "random" or not options.random_only)
    ]


def _first_calls(cases: Sequence[Case], of_each_operator: bool) -> dict[str, float]:
    """Of each operator, or else of the first in each namespace."""
    chosen: dict[str, Case] = {}
    for case in (case for case in cases if case.size == "medium" and case.stock):
        chosen.setdefault(case.operator if of_each_operator else case.operator.split("::")[0], case)
    return {case.operator: first_call.extra_seconds(case) for case in chosen.values()}


def main() -> None:
    options, cases = _parse()
    # Compiling stock JAX's forms takes longer than racing them.
    jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "benchmarks"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    timings, failed = [], set()
    with torch_process.started(options.torch_python, options.compile) as (version, torch_rivals):
        print(f"JAX {jax.__version__}, " + (f"PyTorch {version}" if version else "no PyTorch"))
        for case in cases:
            for mode in (mode for mode in modes_of(case) if mode in options.modes):
                try:
                    timings.append(measure(case, mode, torch_rivals, autotune=options.autotune))
                    report([result_of(timings[-1])])
                except Exception:  # The other operators' races are still worth having.
                    traceback.print_exc(limit=-3)
                    failed.add(case.operator)
    timings = [timing for timing in timings if timing.operator not in failed]
    cases = [case for case in cases if case.operator not in failed]
    print()
    report(summary(timings))
    wanted = options.first_call or options.write
    first_calls = _first_calls(cases, options.first_call) if wanted else {}
    report(map(first_call_result, first_calls, first_calls.values()))
    if options.write:
        from .publish import publish  # Only this needs matplotlib.

        publish(timings, first_calls, version, is_whole=not options.names)
    if failed:
        sys.exit(f"These failed and are left out: {', '.join(sorted(failed))}")


if __name__ == "__main__":
    main()
