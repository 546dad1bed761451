"""Operators that jdispatch lacks, as operators of the namespace `torch` that PyTorch runs."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

import jdispatch as jd
from jdispatch.foreign.torch.internals import FakeTensor, pytree, schema_of
from jdispatch.foreign.torch.kernels import TorchKernel
from jdispatch.foreign.torch.tensors import as_array, as_tensor, to_dtype, to_torch_attribute
from jdispatch.torch.nodes import name_of

_seeding = threading.RLock()


class _Hole:
    """Stands for a tensor."""

    def __repr__(self) -> str:
        return "tensor"


_HOLE = _Hole()


@dataclasses.dataclass
class _Call:
    """A call but for its tensors."""

    overload: Any
    arguments: dict[str, Any]
    is_random: bool
    """If so, the last tensor is a seed."""
    result_types: list[jax.ShapeDtypeStruct] | None = None
    """Known beforehand only if they depend on values."""
    results: Any = None
    """How the results nest, as the last run found."""

    def __str__(self) -> str:
        text = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return text + "".join(f" -> {x.dtype}{list(x.shape)}" for x in self.result_types or ())

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = _filled(self.arguments, tensors)
        written = [a.name for a in schema_of(self.overload).arguments if a.is_write]
        given |= {n: pytree.tree_map_only(torch.Tensor, torch.clone, given[n]) for n in written}
        with _seeded(tensors[-1]) if self.is_random else contextlib.nullcontext():
            results = self.overload(**given)
        if written:
            count = len(schema_of(self.overload).returns)
            results = [*([results] if count == 1 else results or ()), *(given[n] for n in written)]
            results = results[0] if len(results) == 1 else results
        self.results, found = _with_holes(results, torch.Tensor)
        return found


def _with_holes(tree: Any, kind: Any) -> tuple[Any, list[Any]]:
    found = [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, kind)]
    return pytree.tree_map_only(kind, lambda _: _HOLE, tree), found


def _filled(tree: Any, values: Sequence[Any]) -> Any:
    supply = iter(values)
    return pytree.tree_map_only(_Hole, lambda _: next(supply), tree)


@contextlib.contextmanager
def _seeded(seed: torch.Tensor) -> Iterator[None]:
    """A derivative runs the operator again, and must get the same draws."""
    if isinstance(seed, FakeTensor):
        yield
        return
    with _seeding, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


@functools.cache
def _operator(overload: Any) -> tuple[Any, dict[str, _Call]]:
    """The operator, and the calls that its attribute `arguments` names."""
    calls: dict[str, _Call] = {}
    # PyTorch's own operators record no gradient only where there is none.
    kernel = TorchKernel(
        lambda tensors, arguments: calls[arguments].run(tensors), overload.namespace == "aten"
    )
    name = name_of(overload)
    op = jd.define(f"torch::{name.replace('::', '_')}(Tensor[] tensors, str arguments) -> Tensor[]")
    op.register_kernel("cpu", name=name)(kernel)

    @op.register_shape_rule
    def _(tensors: Sequence[Any], arguments: str) -> Any:
        known = calls[arguments].result_types
        return kernel.result_types(op.schema, [tensors, arguments])[0] if known is None else known

    return op, calls


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Calls `overload` on JAX arrays. It returns the new value of each written argument too."""

    overload: Any
    is_random: bool
    needs_values: bool
    """Whether the sizes of its results, or its Python results, depend on values."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        declared = {a.name: str(a.real_type) for a in schema_of(self.overload).arguments}
        given = {**dict(zip(declared, args)), **kwargs}
        given = {name: to_torch_attribute(value, declared[name]) for name, value in given.items()}
        arguments, arrays = _with_holes(given, (jax.Array, np.ndarray))
        if self.is_random:
            arrays.append(jd.ops.aten.randint(2**31 - 1, []))
        call = _Call(self.overload, arguments, self.is_random)
        if self.needs_values:
            found = call.run([as_tensor(self._values(array)) for array in arrays])
            if not any(isinstance(array, jax.core.Tracer) for array in arrays):
                return _filled(call.results, [jax.numpy.array(as_array(x)) for x in found])
            call.result_types = [jax.ShapeDtypeStruct(x.shape, to_dtype(x.dtype)) for x in found]
        op, calls = _operator(self.overload)
        call = calls.setdefault(str(call), call)
        results = op(arrays, str(call))
        return _filled(call.results, results)

    def _values(self, array: Any) -> np.ndarray:
        array = jax.lax.stop_gradient(array)  # Values are known under an eager `grad`.
        if isinstance(array, jax.core.Tracer):
            raise jd.ArgumentError(
                f"{name_of(self.overload)}: the size of a result depends on values, and values are "
                "unknown under `jit`, `vmap`, `scan` and the like. Call the model outside them"
            )
        return np.asarray(array)
