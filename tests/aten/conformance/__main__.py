"""Run PyTorch's samples against `jd.ops.aten` and print the counts."""

import argparse
import collections
import re
import sys

import jax

from .calls import check
from .known import KNOWN
from .samples import DTYPES, GROUPS, samples

COLUMNS = ("Samples", "Pass", "Known differences", "Fail")


def outcome(sample, calls):
    try:
        for call in calls:
            check(call)
    except Exception as error:  # Whatever goes wrong counts against this sample alone.
        if sample in KNOWN and isinstance(error, KNOWN[sample][1]):
            return "Known differences"
        lines = [line for line in str(error).splitlines() if line.strip()][:6]
        print(
            f"{sample}: {type(error).__name__}",
            *lines,
            *getattr(error, "__notes__", ()),
            sep="\n    ",
        )
        return "Fail"
    if sample in KNOWN:
        print(f"{sample} passes, but is listed as a known difference")
        return "Fail"
    return "Pass"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.aten.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only op_db entries that match it")
    parser.add_argument("--limit", type=int, help="at most this many samples an entry and dtype")
    options = parser.parse_args()
    groups = [group for group in GROUPS if re.search(options.pattern, group[0])]
    if not groups:
        parser.error(f"no op_db entry of ours matches {options.pattern!r}")

    jax.config.update("jax_enable_x64", True)
    counts = collections.Counter()
    for name, dtype in groups:
        for sample in samples(name, dtype, options.limit):
            if calls := sample.calls():
                counts.update(
                    (row, column)
                    for column in ("Samples", outcome(sample, calls))
                    for row in (dtype, "all")
                )
            else:
                counts["elsewhere"] += 1
        jax.clear_caches()
        sys.stdout.flush()

    print("\n| dtype |", " | ".join(COLUMNS), "|\n|---|---:|---:|---:|---:|")
    for row in (*DTYPES, "all"):
        print(f"| {row} |", " | ".join(f"{counts[row, column]:,}" for column in COLUMNS), "|")
    print(
        f"\n{counts['all', 'Pass'] / max(counts['all', 'Samples'], 1):.2%} pass, from "
        f"{len({name for name, _ in groups})} op_db entries. Not counted: {counts['elsewhere']} "
        "samples that call no overload of ours."
    )
    return 1 if counts["all", "Fail"] else 0


if __name__ == "__main__":
    sys.exit(main())
