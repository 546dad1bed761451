"""The FFI target of a Numba kernel: registered already, else loaded from disk, else compiled."""

import collections
import threading
from collections.abc import Mapping
from typing import Any

from jdispatch.foreign import artifacts, xla_abi
from jdispatch.foreign.numba import loader
from jdispatch.foreign.numba.layout import Layout
from jdispatch.foreign.numba.record import record
from jdispatch.registry.fingerprint import fingerprint

_names: dict[str, str] = {}
_namesakes: collections.Counter[str] = collections.Counter()
_building = threading.RLock()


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
            compiled = loader.Compiled.from_bytes(stored)
        else:
            with artifacts.compiling(
                label + f" (not kept on disk, as it uses {doubt})" * bool(doubt)
            ):
                from jdispatch.foreign.numba.compile import compile_handler

                compiled = compile_handler(kernel, layout, label)
            # Compiling may have brought in an extension of Numba, or have shown one to be in use.
            is_vouched_for = not doubt and record(function, options).digest() == digest
            if is_vouched_for and compiled.process_state is None:
                artifacts.store("numba", key, compiled.to_bytes())
        name = _new_name(fingerprint((kernel.digest(exact=False), repr(layout))))
        xla_abi.register_target(name, "cpu", execute=loader.load(compiled))
        return _names.setdefault(key, name)


def _new_name(digest: str) -> str:
    """Alike in every process, for JAX's persistent cache and for exports, but never used twice.

    A program looks its targets up by name when it is loaded, so it runs this process's code.
    """
    _namesakes[digest] += 1
    return f"jdispatch_numba_{digest[:32]}" + f"_{_namesakes[digest]}" * (_namesakes[digest] > 1)
