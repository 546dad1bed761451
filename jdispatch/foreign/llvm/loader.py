"""Machine code as an object file, and how it gets into the process."""

import ctypes
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from jdispatch.foreign import xla_abi
from jdispatch.foreign.llvm import cpu

# XLA may call a handler for as long as the process runs.
_loaded: list[Any] = []


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """An object file that defines `handler`."""

    object_file: bytes
    imports: list[str]
    """The symbols that it takes from the process."""

    @classmethod
    def of(cls, module: Any) -> "MachineCode":
        """The code of a parsed and optimized module."""
        values = [*module.functions, *module.global_variables]
        imports = [v.name for v in values if v.is_declaration and not v.name.startswith("llvm.")]
        return cls(target_machine().emit_object(module), imports)

    def to_bytes(self) -> bytes:
        return json.dumps(self.imports).encode() + b"\n" + self.object_file

    @classmethod
    def from_bytes(cls, data: bytes) -> "MachineCode":
        header, _, object_file = data.partition(b"\n")
        return cls(object_file, json.loads(header))


@functools.cache
def toolchain(*sources: str) -> str:
    """What machine code depends on besides its own source: the CPU, LLVM, XLA and our generators.

    `sources` are patterns such as `"compiler/**/*.py"`, for more generators than those here.
    """
    package = Path(__file__).parents[2]
    patterns = ("foreign/llvm/**/*.py", "foreign/xla_abi.py", *sources)
    files = [file for pattern in patterns for file in sorted(package.glob(pattern))]
    return repr((
        llvm.get_process_triple(), cpu.name(), cpu.features(), llvmlite.__version__,
        llvm.llvm_version_info, xla_abi.api_version(),
        hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest(),
    ))  # fmt: skip


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM's tuning for Intel would leave half of each 512-bit register unused.
    features = cpu.features() + ",-prefer-256-bit" * cpu.has("avx512f")
    target = llvm.Target.from_triple(llvm.get_process_triple())
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu.name(), features, opt=3, reloc=reloc, jit=True)


def provide(name: str, pointer: Any) -> None:
    """Gives this name in machine code to a ctypes function, or to what a pointer points at."""
    _loaded.append(pointer)
    llvm.add_symbol(name, ctypes.cast(pointer, ctypes.c_void_p).value)


def missing(symbols: list[str]) -> list[str]:
    """Those that LLVM can't find in this process."""
    _search_the_process()
    return [name for name in symbols if not llvm.address_of_symbol(name)]


def load(code: MachineCode, pointers: Mapping[str, int] | None = None) -> Any:
    """Maps the code into the process for good, and returns its handler.

    `pointers` has an address to store in each of the named global variables.
    """
    if absent := missing(code.imports):  # LLVM would abort the process.
        raise LookupError(f"no library in this process defines {', '.join(absent)}")
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    for name, address in (pointers or {}).items():
        ctypes.c_void_p.from_address(engine.get_global_value_address(name)).value = address
    _loaded.append(engine)
    return xla_abi.Handler(engine.get_function_address("handler"))


def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


@functools.cache
def _search_the_process() -> None:
    _engine()  # LLVM looks among the process's own symbols once an engine has been made.
    provide("jdispatch_answer_metadata_query", xla_abi.Handler(xla_abi.answer_metadata_query))
