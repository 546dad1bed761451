"""The structs of XLA's FFI (`xla/ffi/api/c_api.h`) that host kernels read, and the two answers that
every handler gives: its version, and an error.

Each class is named as in the header, less the `XLA_FFI_` prefix, and ends at the last field used.
"""

import ctypes
import functools
import re
import threading
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import jax

from jdispatch.foreign import shutdown

METADATA_EXTENSION = 1
_ERROR_CODE_UNKNOWN = 2
_HEADER: list[Any] = [("struct_size", c_size_t), ("extension_start", c_void_p)]

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)


class Api_Version(ctypes.Structure):
    _fields_ = (*_HEADER, ("major_version", c_int), ("minor_version", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_uint32))


class Extension(ctypes.Structure):
    """The base of `Metadata_Extension`; its name in the header depends on the version."""

    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class Metadata_Extension(ctypes.Structure):
    _fields_ = (("extension_base", Extension), ("metadata", POINTER(Metadata)))


class Buffer(ctypes.Structure):
    _fields_ = (
        *_HEADER, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p),
    )  # fmt: skip


class ByteSpan(ctypes.Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Array(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("size", c_size_t), ("data", c_void_p))


class Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("value", c_void_p))


class Args(ctypes.Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(ctypes.Structure):
    _fields_ = (*_HEADER, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attrs(ctypes.Structure):
    """Attributes come sorted by name."""

    _fields_ = (
        *_HEADER, ("size", c_int64), ("types", c_void_p), ("names", c_void_p),
        ("attrs", POINTER(c_void_p)),
    )  # fmt: skip


class Error_Create_Args(ctypes.Structure):
    _fields_ = (*_HEADER, ("message", c_char_p), ("errc", c_int))


class Error_Destroy_Args(ctypes.Structure):
    _fields_ = (*_HEADER, ("error", c_void_p))


class ThreadPool_Schedule_Args(ctypes.Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


class ThreadPool_NumThreads_Args(ctypes.Structure):
    _fields_ = (*_HEADER, ("ctx", c_void_p), ("num_threads", c_void_p))


class Api(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", c_void_p),
        ("_get_message", c_void_p),
        ("XLA_FFI_Error_Destroy", c_void_p),
        ("_unused", c_void_p * 8),
        ("XLA_FFI_ThreadPool_Schedule", c_void_p),
        ("XLA_FFI_ThreadPool_NumThreads", c_void_p),
    )


class CallFrame(ctypes.Structure):
    _fields_ = (
        *_HEADER, ("api", POINTER(Api)), ("ctx", c_void_p), ("stage", c_int),
        ("args", Args), ("rets", Rets), ("attrs", Attrs),
    )  # fmt: skip


def offset(struct: Any, path: str) -> int:
    """The byte offset of a field such as `"args.size"`."""
    name, _, rest = path.partition(".")
    inner = offset(dict(struct._fields_)[name], rest) if rest else 0
    return getattr(struct, name).offset + inner


@functools.cache
def api_version() -> tuple[int, int]:
    """The FFI version of the installed jaxlib."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    numbers = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(numbers["MAJOR"]), int(numbers["MINOR"])


def is_metadata_query(frame: int) -> bool:
    """Whether XLA is only asking for the handler's version."""
    start = CallFrame.from_address(frame).extension_start
    return bool(start) and Extension.from_address(start).type == METADATA_EXTENSION


def answer_metadata_query(frame: int) -> None:
    start = CallFrame.from_address(frame).extension_start
    metadata = Metadata_Extension.from_address(start).metadata.contents
    metadata.api_version = Api_Version(ctypes.sizeof(Api_Version), None, *api_version())
    metadata.traits = 0


def create_error(frame: int, message: str) -> int:
    """An error for a handler to return. The caller gets it as a `JaxRuntimeError`."""
    text = message.replace("\0", r"\0").encode(errors="backslashreplace")
    arguments = Error_Create_Args(ctypes.sizeof(Error_Create_Args), None, text, _ERROR_CODE_UNKNOWN)
    create = Handler(CallFrame.from_address(frame).api.contents.XLA_FFI_Error_Create)
    return create(ctypes.addressof(arguments))


_registered: dict[tuple[str, str], Any] = {}
_registering = threading.Lock()


def xla_platform(platform: str) -> str:
    return {"cuda": "CUDA", "rocm": "ROCM"}.get(platform, platform)


def register_target(name: str, platform: str, **handlers: Any) -> None:
    """Registers a ctypes function for each stage, such as `execute`, if the name is new.

    One name registered twice before a backend starts would break the whole backend.
    """
    with _registering:
        if (name, platform) not in _registered:
            capsules = {stage: jax.ffi.pycapsule(handler) for stage, handler in handlers.items()}
            jax.ffi.register_ffi_target(name, capsules, platform=xla_platform(platform))
            _registered[name, platform] = handlers
            if platform == "cpu":
                shutdown.wait_at_exit()


def is_registered(name: str, platform: str) -> bool:
    return (name, platform) in _registered
