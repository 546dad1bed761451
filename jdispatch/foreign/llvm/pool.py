"""LLVM IR that runs a call's chunks on XLA's thread pool.

The calling thread takes chunks too and waits only for those that have started, so a busy pool
can't hang it. Whether to wake other threads is decided by how long the same call took last time:
sizes say little about work, and the results are the same either way.
"""

import ctypes
import time
from typing import Any

from llvmlite import ir

from jdispatch.foreign import xla_abi
from jdispatch.foreign.llvm.builder import WORD, Builder, word

_WORTH_THREADS_NS = 30_000
_REMEMBERED_CALLS = 251


class _Job(ctypes.Structure):
    """On the heap, because a helper may start after the call has returned."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("frame", "chunks", "next", "done", "error", "owners")
    )


def run_chunks(b: Builder, run_chunk: ir.Function, frame: Any, chunks: Any, site: Any) -> Any:
    """Emits `run_chunk(frame, chunk)` for each chunk, and gives the first error.

    `site` is an address that tells this call from the kernel's other calls.
    """
    drain = _define_drain(b.module, run_chunk)
    history = ir.GlobalVariable(b.module, ir.ArrayType(WORD, _REMEMBERED_CALLS), "history")
    history.initializer = history.value_type(None)
    slot = b.at(b.ptrtoint(history, WORD), WORD, b.urem(site, word(_REMEMBERED_CALLS)))

    job = b.call_symbol("malloc", ctypes.sizeof(_Job))
    b.fill(_Job, job, frame=frame, chunks=chunks, next=0, done=0, error=0, owners=1)
    last_ns = b.load_atomic(slot, "monotonic", 8)
    with b.if_then(b.or_(b.test(last_ns, "=="), b.test(last_ns, ">", _WORTH_THREADS_NS))):
        _schedule(b, _define_helper(b.module, drain), frame, job, chunks)

    start = _nanoseconds(b)
    taken = b.call(drain, [job])
    with b.if_then(b.test(taken, ">")):
        whole_ns = b.udiv(b.mul(b.sub(_nanoseconds(b), start), chunks), taken)
        b.store_atomic(b.add(whole_ns, word(1)), slot, "monotonic", 8)

    wait, pause, finished = (b.append_basic_block() for _ in range(3))
    b.branch(wait)
    b.position_at_end(wait)
    done = b.load_atomic(b.field(_Job, job, "done"), "acquire", 8)
    b.cbranch(b.test(done, "<", chunks), pause, finished)
    b.position_at_end(pause)
    b.call_symbol("sched_yield")
    b.branch(wait)
    b.position_at_end(finished)
    error = b.get(_Job, job, "error")
    _release(b, job)
    return error


def _schedule(b: Builder, helper: ir.Function, frame: Any, job: Any, chunks: Any) -> None:
    context = b.get(xla_abi.CallFrame, frame, "ctx")
    threads = b.local()
    b.store(word(1), b.at(threads))
    _discard(b, frame, b.call_xla(frame, "ThreadPool_NumThreads", ctx=context, num_threads=threads))
    wanted = b.select(b.test(b.item(threads), "<", chunks), b.item(threads), chunks)

    before, check, body, finished = b.block, *(b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    working = b.phi(WORD)
    working.add_incoming(word(1), before)
    b.cbranch(b.test(working, "<", wanted), body, finished)
    b.position_at_end(body)
    _add(b, job, "owners", 1)
    task = b.ptrtoint(helper, WORD)
    error = b.call_xla(frame, "ThreadPool_Schedule", ctx=context, task=task, data=job)
    with b.if_then(b.test(error, "!=")):
        _add(b, job, "owners", -1)
        _discard(b, frame, error)
    working.add_incoming(b.add(working, word(1)), b.block)
    b.branch(check)
    b.position_at_end(finished)


def _define_drain(module: ir.Module, run_chunk: ir.Function) -> ir.Function:
    """`drain(job)` runs chunks until none is left, and returns how many it took."""
    b = Builder(module, "drain", [WORD])
    b.function.attributes.add("noinline")
    [job] = b.function.args
    before, check, body, finished = b.block, *(b.append_basic_block() for _ in range(3))
    b.branch(check)
    b.position_at_end(check)
    taken = b.phi(WORD)
    taken.add_incoming(word(0), before)
    chunk = _add(b, job, "next", 1)
    b.cbranch(b.test(chunk, "<", b.get(_Job, job, "chunks")), body, finished)

    b.position_at_end(body)
    first_error = b.field(_Job, job, "error")
    with b.if_then(b.test(b.load_atomic(first_error, "monotonic", 8), "==")):
        frame = b.get(_Job, job, "frame")
        error = b.call(run_chunk, [frame, chunk])
        with b.if_then(b.test(error, "!=")):
            is_first = b.extract_value(b.cmpxchg(first_error, word(0), error, "monotonic"), 1)
            _discard(b, frame, b.select(is_first, word(0), error))
    _add(b, job, "done", 1)
    taken.add_incoming(b.add(taken, word(1)), b.block)
    b.branch(check)
    b.position_at_end(finished)
    b.ret(taken)
    return b.function


def _define_helper(module: ir.Module, drain: ir.Function) -> ir.Function:
    b = Builder(module, "helper", [WORD])
    b.call(drain, b.function.args)
    _release(b, *b.function.args)
    b.ret(word(0))
    return b.function


def _add(b: Builder, job: Any, field: str, amount: int) -> Any:
    """Adds atomically and gives the old value."""
    return b.atomic_rmw("add", b.field(_Job, job, field), word(amount), "acq_rel")


def _release(b: Builder, job: Any) -> None:
    with b.if_then(b.test(_add(b, job, "owners", -1), "==", 1)):
        b.call_symbol("free", job)


def _discard(b: Builder, frame: Any, error: Any) -> None:
    with b.if_then(b.test(error, "!=")):
        b.call_xla(frame, "Error_Destroy", error=error)


def _nanoseconds(b: Builder) -> Any:
    timespec = b.local(16)
    b.call_symbol("clock_gettime", time.CLOCK_MONOTONIC, timespec)
    return b.add(b.mul(b.item(timespec, 0), word(10**9)), b.item(timespec, 1))
