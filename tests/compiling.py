"""Runs JAX functions through the compiler, on inputs that end at a guard page."""

import ctypes
import mmap

import jax
import numpy as np
import pytest
from checks import assert_close

pytest.importorskip("numba")

from jdispatch.base.compat import without_hijax
from jdispatch.compiler.native import Native

_NO_ACCESS = 0
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array):
    """`array`, as near to an unreadable page as XLA's alignment of 64 bytes allows."""
    if not isinstance(array, np.ndarray) or not array.size:
        return array
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert _protect(memory.ctypes.data + pages, mmap.PAGESIZE, _NO_ACCESS) == 0
    start = (pages - array.nbytes) // 64 * 64
    placed = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    result = jax.device_put(placed)
    assert result.unsafe_buffer_pointer() == placed.ctypes.data
    return result


def compiled(fn, *args):
    """What `fn` gives as one native function, and that function's plan."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    native = Native.of(without_hijax(jaxpr), "a test")
    results = jax.jit(native)(*map(guarded, jax.tree.leaves(args)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results), native.plan


def by_xla(fn, *args):
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(fn).lower(*args).compile(options)(*args)


def assert_like_xla(fn, *args, tolerance=2e-5, scale=None):
    """Integers are equal, and floats close. Returns the plan."""
    (found, plan), expected = compiled(fn, *args), by_xla(fn, *args)
    paths = jax.tree.leaves_with_path(expected)
    for ours, (path, theirs) in zip(jax.tree.leaves(found), paths, strict=True):
        try:
            if theirs.dtype.kind in "fc":
                assert_close(ours, theirs, tolerance, scale)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)
        except AssertionError as error:
            error.add_note(f"in the result {jax.tree_util.keystr(path)}")
            raise
    return plan
