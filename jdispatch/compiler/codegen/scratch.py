"""Memory for the arrays that a function works on, reused as soon as nothing can read it."""

import math
import weakref
from typing import Any

import numpy as np

from jdispatch.compiler.codegen.arrays import BYTE, Buffer, Memory, Shape, stored_type
from jdispatch.compiler.codegen.code import Code
from jdispatch.foreign.llvm.builder import WORD

ALIGNMENT = 64


class Scratch:
    """Hands out parts of one block at `start`. Its `size` is known once the function is built."""

    def __init__(self, code: Code, start: Any) -> None:
        self.code, self.start, self.size = code, start, 0
        self._taken: weakref.WeakKeyDictionary[Buffer, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )

    def allocate(self, shape: Shape, dtype: np.dtype, varies: bool) -> Memory:
        code = self.code
        if math.prod(shape) <= code.small:
            # LLVM turns these back into registers wherever it knows every index.
            return Memory.on_stack(code, shape, dtype, varies)
        size = math.prod(shape) * dtype.itemsize * (code.lanes if varies else 1)
        # An odd number of cache lines keeps equal arrays out of each other's cache sets.
        size, offset = (-(-size // ALIGNMENT) | 1) * ALIGNMENT, 0
        for start, stop in sorted(self._taken.values()):
            if offset + size <= start:
                break
            offset = stop
        buffer = Buffer()
        self._taken[buffer], self.size = (offset, offset + size), max(self.size, offset + size)
        place = code.gep(code.bitcast(self.start, BYTE.as_pointer()), [WORD(offset)])
        pointer = code.bitcast(place, stored_type(dtype).as_pointer())
        return Memory.dense(code, shape, dtype, varies, pointer, buffer)
