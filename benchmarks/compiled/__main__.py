"""Races `@jd.op` alone against `jax.jit` of the same function."""

import argparse
import os
import tempfile

from benchmarks.compiled.races import long_body, long_rows, loops, points
from benchmarks.harness import report


def main() -> None:
    parts = {"loops": loops, "rows": long_rows, "points": points, "long": long_body}
    parser = argparse.ArgumentParser("python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("--part", choices=parts, help="run this part alone")
    parser.add_argument("--only", default="", help="run the programs with this in their name")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JDISPATCH_CACHE_DIR"] = empty
        for name, part in parts.items():
            if chosen.part in (None, name):
                report(part(chosen.only))


if __name__ == "__main__":
    main()
