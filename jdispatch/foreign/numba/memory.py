"""LLVM IR that stands in for the memory management of Numba's runtime, inside one kernel.

XLA owns a kernel's arguments, so a kernel that allocates nothing has no references to count. What
a kernel does allocate stays on its thread, and is linked into a ring that belongs to the run of
calls that the thread is making. The ring is emptied when the run ends: Numba leaks when it raises.
Until then a small array's block is kept for the next array, as each row tends to want the same.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Set
from typing import Any

from llvmlite import ir

from jdispatch.foreign.llvm import pages
from jdispatch.foreign.llvm.builder import WORD, Builder, word
from jdispatch.foreign.numba.internals import MemInfo
from jdispatch.foreign.numba.loader import BLOCK_ALLOCATOR, RING_KEY

COUNTERS = "NRT_incref", "NRT_decref"
_ALLOCATE_NOTHING = {
    *COUNTERS, "NRT_MemInfo_call_dtor", "NRT_MemInfo_data_fast", "NRT_Allocate", "NRT_Free",
}  # fmt: skip
_LARGEST_SPARE = 1 << 16
_POINTER, _VOID = ir.IntType(8).as_pointer(), ir.VoidType()


class _Block(ctypes.Structure):
    """Starts each allocation. The elements follow it, unless they can be resized.

    `capacity` is the size of a block that can be used again, and else zero. `spare` chains those
    that are not in use, starting from the ring's own block.
    """

    _fields_ = (
        ("meminfo", MemInfo),
        *((name, ctypes.c_int64) for name in ("before", "after", "release", "is_resizable")),
        *((name, ctypes.c_int64) for name in ("ring", "capacity", "spare")),
    )


@contextlib.contextmanager
def managed(b: Builder, runtime: ir.Module, functions: Set[str]) -> Iterator[None]:
    """Manages the memory of the code inside, which calls `functions` and no others.

    What stands in for Numba's functions is defined in `runtime`.
    """
    if all(name in _ALLOCATE_NOTHING for name in functions if name.startswith("NRT_")):
        for name in COUNTERS:
            _function(runtime, name, [_POINTER], _VOID, "alwaysinline").ret_void()
        yield
    elif {"numba_gil_ensure", "NRT_adapt_ndarray_to_python_acqref"} <= functions:
        yield  # Python may be handed an array to keep.
    else:
        _define_counters(runtime)
        _define_allocators(runtime)
        _define_resizers(runtime)
        ring = b.local(ctypes.sizeof(_Block))
        b.fill(_Block, ring, before=ring, after=ring, spare=0)
        key = b.load(_variable(b, RING_KEY))
        outer = b.call_symbol("pthread_getspecific", key)  # A callback may have started this run.
        b.call_symbol("pthread_setspecific", key, ring)
        yield
        b.call_symbol("pthread_setspecific", key, outer)
        # A list releases its items, so nothing is freed until all that can do so have.
        with _each(b, ring) as block:
            b.fill(MemInfo, block, refct=1 << 62)
        with _each(b, ring) as block:
            _release(b, block)
        with _each(b, ring) as block:
            b.call_symbol("NRT_MemInfo_call_dtor", block)


def _define_counters(module: ir.Module) -> None:
    """They need not be atomic. Numba's pruning finds them by name, so they are not inlined."""
    for name, change in zip(COUNTERS, (1, -1)):
        b = _function(module, name, [_POINTER], _VOID)
        block = b.ptrtoint(b.function.args[0], WORD)
        with b.if_then(b.test(block, "!=")):
            count = b.add(b.get(MemInfo, block, "refct"), word(change))
            b.fill(MemInfo, block, refct=count)
            if change < 0:
                with b.if_then(b.test(count, "==")):
                    _retire(b, block)
        b.ret_void()


def _retire(b: Builder, block: Any) -> None:
    ours = b.ptrtoint(_variable(b, BLOCK_ALLOCATOR), WORD)
    with (
        b.if_then(b.test(b.get(MemInfo, block, "allocator"), "==", ours)),
        b.if_then(b.test(b.get(_Block, block, "capacity"), "!=")),
    ):
        ring = b.get(_Block, block, "ring")
        b.fill(_Block, block, spare=b.get(_Block, ring, "spare"))
        b.fill(_Block, ring, spare=block)
        b.ret_void()
    b.call_symbol("NRT_MemInfo_call_dtor", block)


def _define_allocators(module: ir.Module) -> None:
    b = _function(module, "destroy_block", [WORD] * 3, WORD)
    destroy, (data, _, block) = b.function, b.function.args
    _release(b, block)
    with b.if_then(b.test(b.get(_Block, block, "is_resizable"), "!=")):
        b.call_symbol("free", data)
    before, after = b.get(_Block, block, "before"), b.get(_Block, block, "after")
    b.fill(_Block, before, after=after)
    b.fill(_Block, after, before=before)
    b.ret(word(0))

    b = _function(module, "new_block", [WORD] * 4, WORD)
    new, (size, alignment, release, is_resizable) = b.function, b.function.args
    header, is_apart = b.add(alignment, word(ctypes.sizeof(_Block))), b.test(is_resizable, "!=")
    with b.if_then(b.test(size, "<"), likely=False):
        b.ret(word(0))
    total = b.select(is_apart, header, b.add(header, size))
    is_plain = b.test(b.or_(release, is_resizable), "==")
    capacity = b.select(b.and_(is_plain, b.test(size, "<=", _LARGEST_SPARE)), total, word(0))

    def start(block: Any) -> None:
        data = b.and_(b.add(block, b.sub(header, word(1))), b.neg(alignment))
        b.fill(MemInfo, block, refct=1, data=data, size=size)

    ring = b.call_symbol("pthread_getspecific", b.load(_variable(b, RING_KEY)))
    spare = b.get(_Block, ring, "spare")
    with b.if_then(b.and_(b.test(spare, "!="), b.test(capacity, "!="))):
        b.fill(_Block, ring, spare=b.get(_Block, spare, "spare"))
        with b.if_then(b.test(b.get(_Block, spare, "capacity"), ">=", capacity)):
            start(spare)
            b.ret(spare)
        b.call_symbol("NRT_MemInfo_call_dtor", spare)
    block = b.call_symbol("malloc", total)
    with b.if_then(b.test(block, "=="), likely=False):
        b.ret(word(0))
    pages.advise(b, block, total)
    start(block)
    with b.if_then(is_apart):
        b.fill(MemInfo, block, data=b.call_symbol("malloc", size))
        with b.if_then(b.test(b.get(MemInfo, block, "data"), "=="), likely=False):
            b.call_symbol("free", block)
            b.ret(word(0))
    dtor, allocator = b.ptrtoint(destroy, WORD), b.ptrtoint(_variable(b, BLOCK_ALLOCATOR), WORD)
    b.fill(MemInfo, block, dtor=dtor, info=block, allocator=allocator)
    b.fill(_Block, block, ring=ring, capacity=capacity)
    after = b.get(_Block, ring, "after")
    b.fill(_Block, block, before=ring, after=after, release=release, is_resizable=is_resizable)
    b.fill(_Block, ring, after=block)
    b.fill(_Block, after, before=block)
    b.ret(block)

    seconds = {"": [], "_aligned": [ir.IntType(32)], "_dtor": [_POINTER]}
    for name in ("alloc", "alloc_aligned", "alloc_dtor", "new_varsize", "new_varsize_dtor"):
        suffix = name.removeprefix("alloc").removeprefix("new_varsize")
        b = _function(module, f"NRT_MemInfo_{name}", [WORD, *seconds[suffix]], _POINTER)
        b.function.return_value.add_attribute("noalias")
        size, last = b.function.args[0], b.function.args[-1]
        alignment = b.zext(last, WORD) if suffix == "_aligned" else word(16)
        release = b.ptrtoint(last, WORD) if suffix == "_dtor" else word(0)
        block = b.call(new, [size, alignment, release, word(int("varsize" in name))])
        b.ret(b.inttoptr(block, _POINTER))


def _define_resizers(module: ir.Module) -> None:
    """Numba's own take only the blocks that it made."""
    for name in ("alloc", "realloc"):
        b = _function(module, f"NRT_MemInfo_varsize_{name}", [_POINTER, WORD], _POINTER)
        block, size = b.ptrtoint(b.function.args[0], WORD), b.function.args[1]
        old = b.get(MemInfo, block, "data") if name == "realloc" else word(0)
        data = b.call_symbol("realloc", old, b.select(b.test(size, "=="), word(1), size))
        with b.if_then(b.test(data, "!=")):
            b.fill(MemInfo, block, data=data, size=size)
        b.ret(b.inttoptr(data, _POINTER))
    b = _function(module, "NRT_MemInfo_varsize_free", [_POINTER] * 2, _VOID)
    block, data = (b.ptrtoint(argument, WORD) for argument in b.function.args)
    b.call_symbol("free", data)
    with b.if_then(b.test(data, "==", b.get(MemInfo, block, "data"))):
        b.fill(MemInfo, block, data=0)
    b.ret_void()


def _release(b: Builder, block: Any) -> None:
    """Has a container drop its references to its items, once."""
    release = b.get(_Block, block, "release")
    with b.if_then(b.test(release, "!=")):
        b.fill(_Block, block, release=0)
        b.call_address(release, b.get(MemInfo, block, "data"), b.get(MemInfo, block, "size"), 0)


@contextlib.contextmanager
def _each(b: Builder, ring: Any) -> Iterator[Any]:
    """A loop over the ring's blocks. Its body may free the current one."""
    cursor, (check, body, finished) = b.at(b.local()), (b.append_basic_block() for _ in range(3))
    b.store(b.get(_Block, ring, "after"), cursor)
    b.branch(check)
    b.position_at_end(check)
    block = b.load(cursor)
    b.cbranch(b.test(block, "!=", ring), body, finished)
    b.position_at_end(body)
    b.store(b.get(_Block, block, "after"), cursor)
    yield block
    b.branch(check)
    b.position_at_end(finished)


def _function(
    module: ir.Module, name: str, parameters: list[Any], result: Any, inlining: str = "noinline"
) -> Builder:
    b = Builder(module, name, parameters, result)
    b.function.attributes.add(inlining)
    return b


def _variable(b: Builder, name: str) -> Any:
    return b.module.globals.get(name) or ir.GlobalVariable(b.module, WORD, name)
