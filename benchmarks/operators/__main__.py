"""Races the `array` and `nn` operators against stock JAX and PyTorch."""

import argparse

from ..harness import report
from . import first_call
from .case import SIZES, all_cases
from .measure import MODES, measure, modes_of
from .targets import first_call_result, result_of, summary


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="operators (sort, nn::nms) or namespaces (array); default all")
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--random-only", action="store_true", help="leave out sorted, constant and skewed data")
    add("--first-call", action="store_true", help="also time first calls in new processes")
    add("--compile", action="store_true", help="race torch.compile in every case")
    add("--autotune", action="store_true", help="tune first, so that opt-in kernels take part")
    add("--write", metavar="HARDWARE", help="regenerate docs/operator-speed.md, naming HARDWARE")
    options = parser.parse_args()

    cases = list(all_cases())
    names = {case.operator: {case.operator, *case.operator.split("::")} for case in cases}
    if unknown := set(options.names).difference(*names.values()):
        parser.error(f"no cases for {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    cases = [
        case
        for case in cases
        if (not options.names or names[case.operator].intersection(options.names))
        and case.size in options.sizes
        and (case.data == "random" or not options.random_only)
    ]

    timings = []
    for case in cases:
        for mode in (mode for mode in modes_of(case) if mode in options.modes):
            timing = measure(case, mode, compile_torch=options.compile, autotune=options.autotune)
            timings.append(timing)
            report([result_of(timing)])
    first_calls = {}
    if options.first_call or options.write:
        for case in cases:
            if case.size == "medium" and case.operator not in first_calls:
                first_calls[case.operator] = first_call.extra_seconds(case)
                report([first_call_result(case.operator, first_calls[case.operator])])
    print()
    report(summary(timings, first_calls))
    if options.write:
        from .publish import publish  # Only this needs matplotlib.

        publish(timings, first_calls, options.write)


if __name__ == "__main__":
    main()
