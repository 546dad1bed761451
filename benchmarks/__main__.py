"""Runs the benchmarks, each in a process of its own, and prints each ratio beside its target."""

import argparse
import pathlib
import pkgutil
import subprocess
import sys

_SUPPORT = {"__main__", "cores", "harness", "onnx_peer", "torch_peer"}


def main() -> None:
    folder = str(pathlib.Path(__file__).parent)
    known = [m.name for m in pkgutil.iter_modules([folder]) if m.name not in _SUPPORT]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}; default all")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"\nThese did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
