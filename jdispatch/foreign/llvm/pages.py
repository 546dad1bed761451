"""Hints about memory that is soon to be used."""

import mmap
from typing import Any

from llvmlite import ir

from jdispatch.foreign.llvm.math.values import Value

_WORTH_IT = 1 << 22


def advise(builder: Any, address: Any, byte_count: Any) -> None:
    """Asks Linux for huge pages for a large array: faulting in small ones can outlast a kernel."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    start, size, int32 = Value(builder, address), Value(builder, byte_count), ir.IntType(32)
    kind, module = ir.FunctionType(int32, [address.type, address.type, int32]), builder.module
    madvise = module.globals.get("madvise") or ir.Function(module, kind, "madvise")
    with builder.if_then((size >= _WORTH_IT).ir):
        first, stop = ((start + by) & -mmap.PAGESIZE for by in (mmap.PAGESIZE - 1, size))
        builder.call(madvise, [first.ir, (stop - first).ir, int32(mmap.MADV_HUGEPAGE)])


def prefetch(builder: Any, pointer: Any, locality: int) -> None:
    """Starts to fetch a cache line: a `locality` of 3 is the first cache, 2 the second."""
    int32, pointer = ir.IntType(32), builder.bitcast(pointer, ir.IntType(8).as_pointer())
    kind, name = ir.FunctionType(ir.VoidType(), [pointer.type, *[int32] * 3]), "llvm.prefetch.p0"
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    for_reading, as_data = int32(0), int32(1)
    builder.call(function, [pointer, for_reading, int32(locality), as_data])
