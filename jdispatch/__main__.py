"""`python -m jdispatch`: what works on this machine, and the operators that are installed."""

import argparse
import functools
import importlib
import importlib.metadata
import platform
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jdispatch as jd
from jdispatch.base import compat
from jdispatch.base.cache_dir import cache_dir
from jdispatch.base.display import Sheet

_HANDLER = """
#include "xla/ffi/api/ffi.h"
using namespace xla::ffi;
Error Nothing(AnyBuffer, Result<AnyBuffer>) { return Error::Success(); }
XLA_FFI_DEFINE_HANDLER_SYMBOL(Probe, Nothing, Ffi::Bind().Arg<AnyBuffer>().Ret<AnyBuffer>());
"""
# For each kind, the platform that it needs and a way to make a trivial kernel.
_PROBES: dict[str, tuple[str | None, Callable[[], Any]]] = {
    "jax": (None, lambda: jax.numpy.negative),
    "compiled": ("cpu", lambda: jd.compiled_kernel(jax.numpy.negative)),
    "numpy": ("cpu", lambda: jd.numpy_kernel(lambda x: -x)),
    "numba": ("cpu", lambda: jd.numba_kernel(lambda x, out: None)),
    "cpp": ("cpu", functools.partial(jd.cpp_kernel, _HANDLER, "Probe", flags=["-O0"])),
    "cuda": ("cuda", functools.partial(jd.cuda_kernel, _HANDLER, "Probe")),
}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> list[Any]:
    return list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))


def _try(needs: str | None, make: Callable[[], Any]) -> tuple[str, str]:
    """Whether a kernel of this kind runs, and if not, why."""
    able = [device for device in _devices() if needs in (None, compat.lowering_platform(device))]
    if not able:
        return "no", f"JAX has no {needs} device"
    with jd.Library("probe", "FRAGMENT") as library:
        try:
            op = library.define("run(Float32<n> x) -> Float32<n>")
            library.impl(op, make())
            op(jax.device_put(np.zeros(1, np.float32), able[0])).block_until_ready()
        except (jd.DispatchError, jax.errors.JaxRuntimeError, ImportError) as error:
            lines = str(error).splitlines()
            refusals = [line for line in lines if line.startswith("  `default`")]
            return "no", (refusals or lines)[0].partition(": ")[2] or lines[0]
    return "yes", ""


def _info() -> None:
    versions = [("jdispatch", jd.__version__), ("python", platform.python_version())]
    versions += [(name, _version(name)) for name in ("jax", "jaxlib", "numpy", "numba", "torch")]
    print(Sheet("versions", ("package", "version"), versions).text())
    devices = [(device, device.device_kind) for device in _devices()]
    print(Sheet("devices", ("device", "kind"), devices).text(), flush=True)
    kinds = [(kind, *_try(*probe)) for kind, probe in _PROBES.items()]
    print(Sheet("kernel kinds", ("kind", "works", "why"), kinds).text())
    print(f"cache: {cache_dir()}\nnamespaces: {', '.join(jd.ops)}")


def _parser() -> argparse.ArgumentParser:
    text = "Shows what works on this machine, and the operators that are installed."
    parser = argparse.ArgumentParser("python -m jdispatch", description=text)
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="versions, devices and working kernel kinds (the default)")
    listing = commands.add_parser("list", help="the operators of some namespaces, or of all")
    listing.add_argument("names", nargs="*", metavar="NAMESPACE")
    showing = commands.add_parser("show", help="an operator's schema, kernels, rules and traits")
    showing.add_argument("names", nargs="+", metavar="NAME", help="such as array::sort")
    for command in (listing, showing):
        text = "first import a module that defines operators"
        command.add_argument(
            "--import", dest="modules", action="append", metavar="MODULE", help=text
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if options.command in (None, "info"):
        return _info()
    try:
        for module in options.modules or ():
            importlib.import_module(module)
        if options.command == "list":
            found = [getattr(jd.ops, name) for name in options.names or jd.ops]
        else:
            groups = [jd.ops[name] for name in options.names]
            found = [op for g in groups for op in getattr(g, "overloads", {"": g}).values()]
    except (jd.NotRegisteredError, ModuleNotFoundError) as error:
        sys.exit(f"jdispatch: {error}")
    print(*found, sep="\n\n")


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    main()
