"""Instructions for intrinsics that an operator defines for itself."""

from typing import Any

from llvmlite import ir

from jdispatch.foreign.llvm.math.values import Value, suffix
from jdispatch.foreign.numba.internals import cgutils
from jdispatch.simd.native.base import INT32, Vector, call, first_lanes_mask
from jdispatch.simd.native.base import indices as emit_indices

__all__ = ["Vector", "emit_indices"]


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return Value(builder, a).intrinsic("fmuladd", Value(builder, b), Value(builder, c)).ir


def emit_load_first(builder: Any, address: Any, count: Any, rest: Any) -> Any:
    mask = first_lanes_mask(Value(builder, count), rest.type.count).ir
    name = f"llvm.masked.load.{suffix(rest.type)}.p0"
    return call(builder, name, rest.type, address, INT32(1), mask, rest)


def emit_store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    mask = first_lanes_mask(Value(builder, count), value.type.count).ir
    name = f"llvm.masked.store.{suffix(value.type)}.p0"
    with builder.if_else((Value(builder, count) >= value.type.count).ir) as (whole, part):
        with whole:
            builder.store(value, address, align=1)
        with part:
            call(builder, name, ir.VoidType(), value, address, INT32(1), mask)


def emit_prefetch(builder: Any, address: Any, into_first_cache: bool = True) -> None:
    options = INT32(0), INT32(2 + into_first_cache), INT32(1)
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)
