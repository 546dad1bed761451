"""The FFI target of a Numba kernel: registered already, else loaded from disk, else compiled."""

import itertools
import threading
from collections.abc import Mapping
from typing import Any

from jdispatch.errors import UnsupportedError
from jdispatch.foreign import artifacts, xla_abi
from jdispatch.foreign.numba import loader
from jdispatch.foreign.numba.layout import Layout
from jdispatch.foreign.numba.record import record
from jdispatch.registry.fingerprint import fingerprint

_names: dict[str, str] = {}
_building = threading.RLock()
portable: dict[str, tuple[str, loader.Compiled]] = {}
"""The key and the code of each target that another process can load."""


def target(function: Any, options: Mapping[str, Any], layout: Layout, label: str) -> str:
    """The name of the handler that calls `function` as `layout` says."""
    kernel = record(function, options)
    digest = kernel.digest()
    key = fingerprint((digest, repr(layout), loader.toolchain()))
    with _building:
        if key in _names:
            return _names[key]
        doubt = kernel.doubt()
        if stored := None if doubt else artifacts.load("numba", key):
            compiled, is_portable = loader.Compiled.from_bytes(stored), True
        else:
            with artifacts.compiling(
                label + f" (not kept on disk, as it uses {doubt})" * bool(doubt)
            ):
                from jdispatch.foreign.numba.compile import compile_handler

                compiled = compile_handler(kernel, layout, label)
            # Compiling may have brought in an extension of Numba, or have shown one to be in use.
            is_vouched_for = not doubt and record(function, options).digest() == digest
            if is_portable := is_vouched_for and compiled.process_state is None:
                artifacts.store("numba", key, compiled.to_bytes())
        name = _new_name(fingerprint((kernel.digest(exact=False), repr(layout))))
        xla_abi.register_target(name, "cpu", execute=loader.load(compiled))
        if is_portable:
            portable[name] = key, compiled
        return _names.setdefault(key, name)


def adopt(name: str, saved: tuple[str, loader.Compiled]) -> None:
    """Registers what `portable` held in another process."""
    key, compiled = saved
    with _building:
        if not xla_abi.is_registered(name, "cpu"):
            xla_abi.register_target(name, "cpu", execute=loader.load(compiled))
            portable[name] = saved
            _names.setdefault(key, name)
        elif name not in portable or portable[name][0] != key:
            raise UnsupportedError(
                "a saved kernel has the name of another one in this process: load the file first"
            )


def _new_name(digest: str) -> str:
    """Alike in every process, for JAX's persistent cache and for exports, but never used twice.

    A program looks its targets up by name when it is loaded, so it runs this process's code.
    """
    names = (f"jdispatch_numba_{digest[:32]}" + f"_{n}" * (n > 1) for n in itertools.count(1))
    return next(name for name in names if not xla_abi.is_registered(name, "cpu"))
