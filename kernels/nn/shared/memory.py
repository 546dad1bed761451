"""Hints about memory for Numba kernels that wait on it. Importing this module imports Numba."""

import mmap

import numpy as np
from numba import types

import jdispatch as jd
from jdispatch.simd import lanes, prefetch

_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_PAGE = mmap.PAGESIZE
_WORTH_HUGE_PAGES = 1 << 22
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@jd.numba_helper(inline=True)
def read_ahead(array: np.ndarray, position: int, vectors: int) -> int:
    """Fetches memory in order, which strided loads don't teach the processor to do."""
    for _ in range(vectors):
        prefetch(array, position)
        position += lanes(array)
    return position


@jd.numba_helper
def use_huge_pages(out: np.ndarray) -> None:
    """Asks Linux for huge pages, as NumPy does: faulting in small ones can outlast the kernel."""
    if _HUGE_PAGES and out.nbytes >= _WORTH_HUGE_PAGES:
        start = np.int64(out.ctypes.data)
        skipped = -start % _PAGE
        _madvise(start + skipped, (out.nbytes - skipped) // _PAGE * _PAGE, _HUGE_PAGES)
