"""Whether Numba can be used here. It is imported to find out once, not in every process."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

from jdispatch.foreign import artifacts

_OLDEST = (0, 62)
_OLDEST_LLVM = 20


@functools.cache
def llvm_problem() -> str | None:
    """Why Numba's copy of LLVM, which even cached code needs, can't be used. Imports no Numba."""
    if importlib.util.find_spec("numba") is None:
        return "Numba is not installed (the extra `jdispatch[numba]`)"
    try:
        version = importlib.import_module("llvmlite.binding").llvm_version_info
    except Exception as error:  # A broken installation may raise anything.
        return f"Numba fails to import ({type(error).__name__}: {error})"
    return _too_old("") if version[0] < _OLDEST_LLVM else None


def _too_old(version: str) -> str:
    return f"Numba {version}is too old: it must be {_OLDEST[0]}.{_OLDEST[1]} or later"


@functools.cache
def problem() -> str | None:
    """Why Numba kernels are passed over, if they are."""
    if why := llvm_problem():
        return why
    try:
        is_known = artifacts.load("numba-installations", identity()) is not None
        if is_known and "numba" not in sys.modules:
            return None
        version = importlib.import_module("numba").__version__
        is_too_old = tuple(map(int, version.split(".")[:2])) < _OLDEST
    except Exception as error:  # A broken installation may raise anything.
        return f"Numba fails to import ({type(error).__name__}: {error})"
    if is_too_old:
        return _too_old(f"{version} ")
    if not is_known:
        artifacts.store("numba-installations", identity(), version.encode())
    return None


@functools.cache
def identity() -> str:
    """A digest of the installed Numba's version, and of those of the packages that it runs on."""
    spec = importlib.util.find_spec("numba")
    assert spec is not None and spec.origin is not None
    files = Path(spec.origin), Path(spec.origin).with_name("_version.py")
    llvmlite = importlib.import_module("llvmlite")
    versions = sys.implementation.cache_tag, np.__version__, llvmlite.__version__, _OLDEST
    texts = [file.read_bytes() for file in files if file.exists()]
    return hashlib.sha256(repr((versions, texts)).encode()).hexdigest()


def is_disabled() -> bool:
    """Whether `NUMBA_DISABLE_JIT` is set."""
    config = sys.modules.get("numba.core.config")
    in_environment = os.environ.get("NUMBA_DISABLE_JIT", "0").strip() not in ("", "0")
    return in_environment or bool(getattr(config, "DISABLE_JIT", False))


def xla_log_formula() -> int | None:
    """A number for XLA's float32 logarithm, if machine code can match it bit for bit."""
    if llvm_problem():
        return None
    from jdispatch.foreign.llvm.math import xla

    return xla.formula()
