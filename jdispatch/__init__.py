"""An operator dispatcher for JAX: declare an operator once, give it a kernel for each device."""

import importlib as _importlib
import typing as _typing

from jdispatch.api import notebooks as _notebooks
from jdispatch.api.acceleration import accelerate, route
from jdispatch.api.classes import classes
from jdispatch.api.definitions import define, op, op_family
from jdispatch.api.library import Library
from jdispatch.api.namespaces import call, list_operators, operator_of, ops
from jdispatch.api.operators import Operator
from jdispatch.api.saving import load, save
from jdispatch.api.scopes import autocast, use_kernel
from jdispatch.compiler.kernel import compiled_kernel
from jdispatch.errors import (
    ArgumentError,
    DerivativeError,
    DispatchError,
    KernelNotFoundError,
    NotRegisteredError,
    OpCheckError,
    RedefinitionWarning,
    RegistrationError,
    SchemaError,
    ShapeError,
    UnsupportedError,
)
from jdispatch.foreign import (
    cpp_kernel,
    cuda_kernel,
    ffi_kernel,
    interpret,
    numba_helper,
    numba_kernel,
    numpy_kernel,
    torch_kernel,
)
from jdispatch.registry import interfaces, traits
from jdispatch.schema import Schema, parse_schema

if _typing.TYPE_CHECKING:
    from jdispatch.inspection.autotune import autotune
    from jdispatch.inspection.cost import cost
    from jdispatch.inspection.explain import explain
    from jdispatch.inspection.opcheck.checking import opcheck
else:

    def __getattr__(name):
        """Loads each of the inspection tools at its first use."""
        if name not in __all__:
            homes = (m for m in ("traits", "interfaces") if name in globals()[m].__all__)
            advice = "".join(f"; write `jd.{home}.{name}`" for home in homes)
            if name in dir(Operator) and not name.startswith("_"):
                advice = f"; it belongs to an operator: write `my_op.{name}`"
            if name in ("legacy", "paddle", "simd", "torch"):
                advice = f"; write `import jdispatch.{name}` first"
            raise AttributeError(f"module 'jdispatch' has no attribute {name!r}{advice}")
        return getattr(_importlib.import_module(f"jdispatch.inspection.{name}"), name)

    def __dir__():
        return [*__all__, "__version__"]


__version__ = "0.2.0"

_notebooks.install()

__all__ = [  # noqa: RUF022
    # Speeding up JAX programs
    "accelerate",
    "route",
    "save",
    "load",
    # Defining
    "op",
    "op_family",
    "define",
    "parse_schema",
    "Library",
    "Operator",
    "Schema",
    "traits",
    "interfaces",
    # Looking up and calling
    "ops",
    "classes",
    "call",
    "list_operators",
    "operator_of",
    # Kernels
    "compiled_kernel",
    "numpy_kernel",
    "numba_kernel",
    "numba_helper",
    "cpp_kernel",
    "cuda_kernel",
    "ffi_kernel",
    "interpret",
    "torch_kernel",
    # Choosing and checking
    "use_kernel",
    "explain",
    "cost",
    "autotune",
    "opcheck",
    "autocast",
    # Errors
    "DispatchError",
    "ArgumentError",
    "DerivativeError",
    "KernelNotFoundError",
    "NotRegisteredError",
    "OpCheckError",
    "RegistrationError",
    "SchemaError",
    "ShapeError",
    "UnsupportedError",
    "RedefinitionWarning",
]
