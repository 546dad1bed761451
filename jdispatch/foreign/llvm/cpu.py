"""The CPU that machine code is made for: this one, unless Numba's variables name another."""

import functools
import os

import llvmlite.binding as llvm


@functools.cache
def name() -> str:
    """LLVM's name for it, such as `"znver5"`, or the value of `NUMBA_CPU_NAME`."""
    chosen = os.environ.get("NUMBA_CPU_NAME")
    return llvm.get_host_cpu_name() if chosen is None else chosen


@functools.cache
def features() -> str:
    """Its features as LLVM takes them, such as `"+avx2,-avx512f"`, or `NUMBA_CPU_FEATURES`."""
    if (chosen := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        return chosen
    return "" if name().lower() == "generic" else llvm.get_host_cpu_features().flatten()


def has(feature: str) -> bool:
    """Whether `features()` turns on a feature, such as `"avx512f"` or `"fma"`."""
    return f"+{feature}" in features().split(",")


def vector_bytes() -> int:
    """The size of its widest vector registers."""
    return 64 if has("avx512f") else 32 if has("avx") or has("avx2") else 16
