"""Kernels that are XLA FFI handlers already: C++ or CUDA source, or prebuilt."""

import abc
import ctypes
import os
import re
import secrets
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdispatch.base import compat
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError
from jdispatch.foreign import host, xla_abi
from jdispatch.foreign.native import build as native_build
from jdispatch.foreign.native.build import Source
from jdispatch.primitive.custom_call import CustomCall
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import ForeignKernel, KernelCall
from jdispatch.schema import Role, Schema

Stages = Mapping[str, int]
"""The address of a handler for each stage of a call: `"execute"`, and maybe others."""

_FILE_NAME = re.compile(r"[^\n]*\.(cc|cpp|cxx|c\+\+|cu)", re.IGNORECASE)
_PROCESS = secrets.token_hex(16)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_first_loaded: dict[Path, str] = {}
# XLA calls a registered handler for as long as the process runs.
_owners: list[Any] = []


@boundary
def cpp_kernel(source: str | os.PathLike, symbol: str, *, flags: Iterable[str] = ()) -> Any:
    """A CPU kernel from C++ text or a file that defines the XLA FFI handler `symbol`.

    It is compiled with `$CXX` or `c++` when it is first lowered. `flags` go to the compiler.
    """
    return CompiledKernel("cpp", "cpu", _source(native_build.CPP, source, flags), symbol)


@boundary
def cuda_kernel(source: str | os.PathLike, symbol: str, *, flags: Iterable[str] = ()) -> Any:
    """As `cpp_kernel`, for CUDA. It is compiled with `$NVCC` or `nvcc` when lowered for a GPU."""
    return CompiledKernel("cuda", "cuda", _source(native_build.CUDA, source, flags), symbol)


@boundary
def ffi_kernel(target: Any, symbol: str | None = None) -> Any:
    """A kernel from a prebuilt XLA FFI handler.

    Args:
        target: A capsule, a ctypes function, a dict of these by stage, a name registered with
            `jax.ffi.register_ffi_target`, or with `symbol` the path of a shared library.
        symbol: The handler's name in the library.
    """
    if symbol is not None:
        return _from_library(Path(target).expanduser().resolve(), symbol)
    if isinstance(target, str):
        return NamedKernel(target)
    stages = _stages(target)
    _owners.append(target)
    return PrebuiltKernel(stages, fingerprint({s: _identity(a) for s, a in stages.items()}))


class NativeKernel(ForeignKernel):
    """The handler gets the arrays in order, the attributes by name, and the results in order."""

    @abc.abstractmethod
    def stages(self, call: KernelCall) -> Stages:
        """The handler's code, built if need be."""

    def check(self, schema: Schema) -> None:
        """XLA compares the handler's binding with each call."""

    def refusal(self, call: KernelCall) -> str | None:
        try:
            _attributes(call)
        except _Unsupported as unsupported:
            return f"an FFI handler can't be given {unsupported}"
        return None

    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        results = jax.tree.leaves(call.results)
        buffers, aliases = list(operands), dict(call.aliases)
        if call.poison and call.platform == "cpu":
            host.poison(buffers, aliases, results)
        target = self._target(call, len(buffers) - len(operands) + call.ordered, int(call.ordered))
        attributes, name = _attributes(call), call.profile_name
        return CustomCall(target, results, attributes, aliases, call.ordered, name=name)(*buffers)

    def _target(self, call: KernelCall, extra_operands: int, extra_results: int) -> str:
        """The name of a target that keeps the call's extra buffers from the handler."""
        digest = fingerprint((self.fingerprint(), extra_operands, extra_results))
        name = f"jdispatch_{self.kind}_{digest[:32]}"
        if not xla_abi.is_registered(name, call.platform):
            handlers = {stage: xla_abi.Handler(at) for stage, at in self.stages(call).items()}
            if extra_operands:
                extra = extra_operands, extra_results
                handlers = {stage: _hiding(handler, *extra) for stage, handler in handlers.items()}
            xla_abi.register_target(name, call.platform, **handlers)
        return name


class CompiledKernel(NativeKernel):
    def __init__(self, kind: str, platform: str, source: Source, symbol: str) -> None:
        self.kind, self.platforms, self.source, self.symbol = kind, (platform,), source, symbol

    def fingerprint(self) -> str:
        return fingerprint((self.source.digest(), self.symbol))

    def stages(self, call: KernelCall) -> Stages:
        label = host.label(call, self.source.language.name)
        return _stages(_find(self.source.library(label), self.symbol, label))


class PrebuiltKernel(NativeKernel):
    kind, platforms = "ffi", None

    def __init__(self, stages: Stages, digest: str) -> None:
        self._stages, self._digest = stages, digest

    def fingerprint(self) -> str:
        return self._digest

    def stages(self, call: KernelCall) -> Stages:
        return self._stages


class NamedKernel(NativeKernel):
    kind, platforms = "ffi", None

    def __init__(self, name: str) -> None:
        self.name = name

    def fingerprint(self) -> str:
        return fingerprint(self.name)

    def stages(self, call: KernelCall) -> Stages:
        registered = compat.ffi_targets(xla_abi.xla_platform(call.platform))
        if self.name not in registered:
            raise RegistrationError(
                f"{host.label(call, 'FFI')} names the target {self.name!r}, which is not "
                f"registered for {call.platform}; see `jax.ffi.register_ffi_target`"
            )
        return _stages(registered[self.name])

    def _target(self, call: KernelCall, extra_operands: int, extra_results: int) -> str:
        return super()._target(call, extra_operands, extra_results) if extra_operands else self.name


def _source(language: native_build.Language, source: Any, flags: Iterable[str]) -> Source:
    if isinstance(flags, str):
        raise RegistrationError(f"`flags` is a list of options, such as {flags.split()!r}")
    if isinstance(source, os.PathLike) or (
        isinstance(source, str) and _FILE_NAME.fullmatch(source)
    ):
        source = Path(source).expanduser().resolve()
        if not source.is_file():
            raise RegistrationError(f"there is no {language.name} source file {source}")
    elif not isinstance(source, str):
        raise RegistrationError(f"{language.name} source is text or a path, not {source!r}")
    return Source(language, source, tuple(map(os.fspath, flags)))


def _from_library(path: Path, symbol: str) -> PrebuiltKernel:
    label = f"the library {path}"
    if not path.is_file():
        raise RegistrationError(f"{label} does not exist")
    image = path.read_bytes()
    digest = fingerprint(np.frombuffer(image, np.uint8))
    # The system would hand back the old code for a library rebuilt since it was first loaded.
    if _first_loaded.setdefault(path, digest) == digest:
        library = native_build.load_file(path, label)
    else:
        library = native_build.load_image(image, label)
    return PrebuiltKernel(_stages(_find(library, symbol, label)), fingerprint((digest, symbol)))


def _find(library: ctypes.CDLL, symbol: str, label: str) -> Any:
    try:
        return library[symbol]
    except AttributeError:
        raise RegistrationError(
            f"{label} has no symbol `{symbol}`. "
            f"Define it with `XLA_FFI_DEFINE_HANDLER_SYMBOL({symbol}, ...)`"
        ) from None


def _stages(target: Any) -> Stages:
    def address(handler: Any) -> Any:
        if isinstance(handler, CFuncPtr):
            return ctypes.cast(handler, ctypes.c_void_p).value
        if type(handler).__name__ == "PyCapsule":
            return _capsule_pointer(handler, _capsule_name(handler))
        raise RegistrationError(
            "`ffi_kernel` takes a capsule, a ctypes function, a dict of these with the key "
            f'"execute", a registered name, or a library\'s path and a symbol; not {target!r}'
        )

    is_bundle = isinstance(target, Mapping) and "execute" in target
    return {s: address(h) for s, h in (target if is_bundle else {"execute": target}).items()}


class _SymbolInfo(ctypes.Structure):
    """The C library's `Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p), ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p), ("address", ctypes.c_void_p),
    )  # fmt: skip


def _identity(address: int) -> Any:
    """What tells the code at `address` from other code: if it has a file, in any process."""
    info = _SymbolInfo()
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    if not found or not os.path.isfile(info.file):
        return _PROCESS, address
    status = os.stat(info.file)
    return os.path.realpath(info.file), status.st_size, status.st_mtime_ns, address - info.base


def _hiding(handler: Callable[[int], Any], operands: int, results: int) -> Any:
    """A handler that calls `handler` without the last operands and results."""

    @xla_abi.Handler
    def shortened(address: int) -> Any:
        frame = xla_abi.CallFrame.from_address(address)
        sizes = frame.args.size, frame.rets.size
        # The stage `instantiate` may get no buffers at all.
        if not xla_abi.is_metadata_query(address) and frame.args.size:
            frame.args.size -= operands
            frame.rets.size -= results
        error = handler(address)
        frame.args.size, frame.rets.size = sizes
        return error

    return shortened


class _Unsupported(Exception):
    """Names a value that no FFI attribute can hold."""


def _attributes(call: KernelCall) -> dict[str, Any]:
    """Each argument without arrays by its name. One that is `None` is left out."""
    names = [argument.name for argument in call.schema.arguments]
    names += [f"arg{index}" for index in range(len(names), len(call.arguments))]
    roles = {argument.name: argument.role for argument in call.schema.arguments}
    attributes = {}
    for name, value in zip(names, call.arguments):
        leaves = jax.tree.leaves(value)
        if not any(map(host.is_array, leaves)) and roles.get(name) is not Role.OPERAND:
            attributes[name] = value
        elif statics := [leaf for leaf in leaves if not host.is_array(leaf)]:
            raise _Unsupported(f"the `{type(statics[0]).__name__}` among the arrays of `{name}`")
    kinds = {argument.name: str(argument.type) for argument in call.schema.arguments}
    empty = {
        name: np.empty(0, dtype)
        for word, dtype in (("float", np.float64), ("bool", np.uint8))
        for name, value in attributes.items()
        if isinstance(value, tuple | list) and not value and word in kinds.get(name, "").lower()
    }
    return _attribute(attributes) | empty


def _attribute(value: Any) -> Any:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return np.int64(value)
    if isinstance(value, float):
        return np.float64(value)
    if isinstance(value, complex):
        return np.array([value.real, value.imag])
    if isinstance(value, Mapping):
        return {str(key): _attribute(item) for key, item in value.items() if item is not None}
    if isinstance(value, tuple | list):
        items = [item if item is None else _attribute(item) for item in value]
        for kind, dtype in ((np.int64, np.int64), (np.float64, np.float64), (bool, np.uint8)):
            if all(isinstance(item, kind) for item in items):
                return np.array(items, dtype)
        return _attribute(dict(enumerate(value)))
    is_symbolic = jax.export.is_symbolic_dim(value)
    raise _Unsupported("a symbolic size" if is_symbolic else f"a `{type(value).__name__}` object")
