"""The compiled forms of `jdispatch.simd`'s functions. Importing this package imports Numba.

Each is written as `numba.extending.intrinsic` takes it: it gets the arguments' types, and returns
a signature and a function that emits the instructions.
"""

import functools
import importlib
from typing import Any

from numba.extending import intrinsic

from jdispatch.foreign.numba.internals import registry
from jdispatch.simd.native import operators

# A compilation is under way, and has already looked for new operators.
operators.register()
registry.cpu_target.typing_context.refresh()
registry.cpu_target.target_context.refresh()


@functools.cache
def function_type(module: str, name: str) -> Any:
    function = intrinsic(getattr(importlib.import_module(f"{__name__}.{module}"), name))
    registry.cpu_target.typing_context.refresh()
    return registry.cpu_target.typing_context.resolve_value_type(function)
