"""Kernels that are PyTorch functions. PyTorch gives their shapes, derivatives and maps."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError, ShapeError
from jdispatch.foreign import host
from jdispatch.primitive.tracing import unpack
from jdispatch.registry.fingerprint import fingerprint
from jdispatch.registry.foreign_kernel import KernelCall, SelfDescribingKernel
from jdispatch.schema import Schema, check_signature, message


@boundary
def torch_kernel(fn: Callable[..., Any]) -> "TorchKernel":
    """Makes a CPU kernel of a PyTorch function, module, `torch.ops` operator or C++ extension.

    It takes the schema's arguments, with tensors on XLA's own memory that are valid only during
    the call. If nothing else gives the results' shapes or a derivative, PyTorch does.
    """
    host.check_function("torch_kernel", fn)
    if not callable(fn):
        raise RegistrationError(f"`torch_kernel` takes a function, not {fn!r}")
    return TorchKernel(fn)


class TorchKernel(SelfDescribingKernel):
    kind = "torch"

    def __init__(self, function: Callable[..., Any], may_be_constant: bool = False) -> None:
        from jdispatch.foreign.torch import binding, functions, primitive  # They import PyTorch.

        self._bind, self._plain, self._primitive = binding.Bound, functions.Plain, primitive
        self.function, self.may_be_constant = function, may_be_constant
        self.live_options = (may_be_constant,)
        self._compiled: list[Any] = []

    def check(self, schema: Schema) -> None:
        if inspect.isfunction(self.function):
            check_signature(schema, self.function, "kernel")

    def fingerprint(self) -> str:
        is_python = isinstance(self.function, types.FunctionType)
        return fingerprint(("torch", self.function if is_python else repr(self.function)))

    def refusal(self, call: KernelCall) -> str | None:
        if call.ordered:
            return "a PyTorch kernel may run again for a derivative, so it can have no side effect"
        return None if _has_known_sizes(call.arguments) else "PyTorch can't take symbolic sizes"

    def result_types(self, schema: Schema, values: Sequence[Any]) -> tuple[Any, ...]:
        if not _has_known_sizes(values):
            text = (
                "its kernel is a PyTorch function, which can't be exported or take symbolic sizes"
            )
            raise ShapeError(message(schema, text))
        found = self._bind(self.function, schema, values).result_types()
        return unpack(schema, found, "the PyTorch kernel")

    def emit(self, call: KernelCall, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return self._primitive.call(self._flat(call), operands, _arrays(call.results))

    def push(
        self, call: KernelCall, operands: Sequence[jax.Array], tangents: Mapping[int, jax.Array]
    ) -> Sequence[jax.Array]:
        results = _arrays(call.results)
        return self._primitive.push(self._flat(call), operands, dict(tangents), results)

    def _flat(self, call: KernelCall) -> Any:
        bound = self._bind(self.function, call.schema, call.arguments).flat()
        names = call.schema.full_name, call.kernel_name
        return self._plain(*names, bound, self.may_be_constant, self._compiled)


def _arrays(tree: Any) -> list[jax.ShapeDtypeStruct]:
    return list(filter(host.is_array, jax.tree.leaves(tree)))


def _has_known_sizes(values: Sequence[Any]) -> bool:
    sizes = (n for x in jax.tree.leaves(values) for n in (x.shape if host.is_array(x) else [x]))
    return not any(map(jax.export.is_symbolic_dim, sizes))
