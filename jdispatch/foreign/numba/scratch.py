"""LLVM IR that frees the arrays which a kernel leaves behind: Numba leaks them when it raises.

The kernel's module gets its own definition of Numba's allocator. That links each array into a
ring, which belongs to the run of calls that the thread is making.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Set
from typing import Any

from llvmlite import ir

from jdispatch.foreign.llvm.builder import WORD, Builder, word
from jdispatch.foreign.numba.internals import MemInfo
from jdispatch.foreign.numba.loader import SCRATCH_KEY

ALLOCATE = "NRT_MemInfo_alloc_aligned"
_POINTER = ir.IntType(8).as_pointer()


class _Link(ctypes.Structure):
    """Precedes an array's elements."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("before", "after", "meminfo"))


def is_needed(functions: Set[str]) -> bool:
    """Whether a kernel that calls these allocates arrays, and can't hand one to Python to keep."""
    may_escape = {"numba_gil_ensure", "NRT_adapt_ndarray_to_python_acqref"} <= functions
    return ALLOCATE in functions and not may_escape


@contextlib.contextmanager
def freed(b: Builder) -> Iterator[None]:
    """Frees all that the code inside allocates and does not free."""
    _define_allocate(b.module)
    ring = b.local(ctypes.sizeof(_Link))
    b.fill(_Link, ring, before=ring, after=ring)
    b.call_symbol("pthread_setspecific", _key(b), ring)
    yield
    check, body, finished = (b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    link = b.get(_Link, ring, "after")
    b.cbranch(b.test(link, "!=", ring), body, finished)
    b.position_at_end(body)
    b.call_symbol("NRT_MemInfo_call_dtor", b.get(_Link, link, "meminfo"))
    b.branch(check)
    b.position_at_end(finished)


def _define_allocate(module: ir.Module) -> None:
    destroy = _define_destroy(module)
    b = Builder(module, ALLOCATE, [WORD, ir.IntType(32)], _POINTER)
    b.function.attributes.add("noinline")
    b.function.return_value.add_attribute("noalias")
    size, alignment = b.function.args[0], b.zext(b.function.args[1], WORD)
    padded = b.add(size, b.add(alignment, word(ctypes.sizeof(_Link))))
    meminfo = b.call_symbol("NRT_MemInfo_alloc", padded)
    with b.if_then(b.test(meminfo, "=="), likely=False):
        b.ret(_POINTER(None))
    last = b.add(b.get(MemInfo, meminfo, "data"), b.sub(b.sub(padded, size), word(1)))
    data = b.and_(last, b.neg(alignment))
    b.fill(MemInfo, meminfo, data=data, size=size, dtor=b.ptrtoint(destroy, WORD))
    link = b.sub(data, word(ctypes.sizeof(_Link)))
    ring = b.call_symbol("pthread_getspecific", _key(b))
    after = b.get(_Link, ring, "after")
    b.fill(_Link, link, before=ring, after=after, meminfo=meminfo)
    b.fill(_Link, ring, after=link)
    b.fill(_Link, after, before=link)
    b.ret(b.inttoptr(meminfo, _POINTER))


def _define_destroy(module: ir.Module) -> ir.Function:
    """`destroy(data, size, info)`, which Numba calls before it frees an array."""
    b = Builder(module, "destroy_scratch", [WORD] * 3)
    link = b.sub(b.function.args[0], word(ctypes.sizeof(_Link)))
    before, after = b.get(_Link, link, "before"), b.get(_Link, link, "after")
    b.fill(_Link, before, after=after)
    b.fill(_Link, after, before=before)
    b.ret(word(0))
    return b.function


def _key(b: Builder) -> Any:
    module = b.module
    return b.load(module.globals.get(SCRATCH_KEY) or ir.GlobalVariable(module, WORD, SCRATCH_KEY))
