"""Loads a Numba kernel's machine code with llvmlite alone: importing Numba takes far longer."""

import ctypes
import dataclasses
import functools
import importlib
import importlib.util
import json
import os
import pickle
import sys
import sysconfig
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from jdispatch.foreign import host, xla_abi
from jdispatch.foreign.llvm import loader
from jdispatch.foreign.llvm.loader import MachineCode
from jdispatch.foreign.numba import installation
from jdispatch.foreign.numba.layout import LABEL_ATTRIBUTE

RING_KEY, BLOCK_ALLOCATOR = "jdispatch_ring_key", "jdispatch_block_allocator"
"""The variables that `memory` needs: the key of a thread's ring, and how Numba frees a block."""
# Numba's C extensions, and the prefix of the symbols that each provides.
_RUNTIME = {"numba.core.runtime._nrt_python": "NRT_", "numba._helperlib": "numba_"}
# Code that needs none of an environment's constants still checks that it has one.
_EMPTY_ENVIRONMENT = ctypes.create_string_buffer(64)
_loaded: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Compiled:
    code: MachineCode
    environments: list[str]
    """The globals that must point at a Numba environment."""
    process_state: tuple[dict[str, Any], Any] | None = None
    """If the code refers to objects of this process: the environments, and what owns the rest."""

    def to_bytes(self) -> bytes:
        return json.dumps(self.environments).encode() + b"\n" + self.code.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Compiled":
        header, _, code = data.partition(b"\n")
        return cls(MachineCode.from_bytes(code), json.loads(header))


def toolchain() -> str:
    """All that machine code depends on besides the kernel: the CPU, versions and our own code."""
    settings = sorted((name, os.environ[name]) for name in os.environ if name.startswith("NUMBA_"))
    generators = loader.toolchain("foreign/numba/*.py", "simd/**/*.py")
    return repr((generators, installation.identity(), settings))


def load(compiled: Compiled) -> Any:
    """Maps the code into the process for good, and returns its handler."""
    _provide(compiled.code.imports)
    pointers = {}
    for name in compiled.environments:
        own = compiled.process_state[0][name] if compiled.process_state else None
        pointers[name] = ctypes.addressof(_EMPTY_ENVIRONMENT) if own is None else id(own)
    _loaded.append(compiled.process_state)
    return loader.load(compiled.code, pointers)


def _provide(symbols: list[str]) -> None:
    """Makes the symbols of Numba's runtime known to LLVM."""
    for module, prefix in _RUNTIME.items():
        if any(name.startswith(prefix) for name in loader.missing(symbols)):
            for name, address in _extension(module).c_helpers.items():
                llvm.add_symbol(prefix + name, address)
    if loader.missing(symbols):
        importlib.import_module("jdispatch.foreign.numba.internals").load_symbols()


@functools.cache
def _extension(name: str) -> Any:
    """One of Numba's C extensions, without the package around it."""
    if name in sys.modules:
        return sys.modules[name]
    package: Any = importlib.util.find_spec("numba")
    file = Path(package.origin).parents[1].joinpath(*name.split("."))
    spec: Any = importlib.util.spec_from_file_location(
        name, f"{file}{sysconfig.get_config_var('EXT_SUFFIX')}"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.pop(name, None)  # A later `import numba` must attach it to its package.
    return module


class _ExceptionInfo(ctypes.Structure):
    """Numba's `excinfo_t`."""

    _fields_ = (
        ("pickled", ctypes.c_void_p),
        ("pickled_size", ctypes.c_int32),
        ("values", ctypes.c_void_p),
        ("box_values", ctypes.c_void_p),
        ("value_count", ctypes.c_int32),
    )


def _exception(address: int | None) -> str:
    """Words what the kernel raised."""
    if not address:
        return "RuntimeError: the kernel failed with an exception that Numba does not describe"
    info = _ExceptionInfo.from_address(address)
    # The place is left out: the same machine code serves the function wherever it stands.
    kind, arguments, _ = pickle.loads(ctypes.string_at(info.pickled, info.pickled_size))
    if info.value_count:
        box = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(info.box_values)
        values = iter(box(info.values))
        is_gap = [type(argument).__module__.startswith("llvmlite") for argument in arguments]
        arguments = [next(values) if gap else static for static, gap in zip(arguments, is_gap)]
        free = _extension("numba.core.runtime._nrt_python").c_helpers["Free"]
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(free)(address)
    return f"{(kind or RuntimeError).__name__}: {', '.join(map(str, arguments))}"


def _report_exception(frame: int, raised: int | None) -> int:
    attributes = xla_abi.CallFrame.from_address(frame).attrs.attrs
    span = xla_abi.ByteSpan.from_address(attributes[LABEL_ATTRIBUTE])
    label = ctypes.string_at(span.ptr, span.len).decode()
    try:
        text = _exception(raised)
    except BaseException as error:  # Whatever escaped from here would be read as success.
        text = f"an exception that can't be read ({error!r})"
    return xla_abi.create_error(frame, host.failure(label, text))


_libc, _ring_key = ctypes.CDLL(None), ctypes.pointer(ctypes.c_uint64())
_libc.pthread_key_create(_ring_key, None)
loader.provide(RING_KEY, _ring_key)
# Numba's `NRT_ExternalAllocator`, of which only `free` is called.
loader.provide(
    BLOCK_ALLOCATOR, (ctypes.c_void_p * 4)(0, 0, ctypes.cast(_libc.free, ctypes.c_void_p))
)
loader.provide(
    "jdispatch_report_exception", ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(_report_exception)
)
