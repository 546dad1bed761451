"""Exports a module, and records what `torch.export.export` alone would lose."""

import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jdispatch.errors import DerivativeError
from jdispatch.foreign.torch import internals
from jdispatch.foreign.torch.internals import pytree
from jdispatch.foreign.torch.tensors import to_dtype
from jdispatch.importing import in_64_bits
from jdispatch.torch.markers import FUNCTION
from jdispatch.torch.nodes import draws, is_inexact

_APPLY = torch.autograd.Function.apply.__func__.__code__
_SWITCHES = torch.inference_mode.__enter__.__code__, torch.inference_mode.__exit__.__code__


@dataclasses.dataclass(frozen=True)
class FunctionCall:
    """One call of a `torch.autograd.Function`."""

    function: Any
    arguments: Any
    """The positional and the keyword arguments, with `_Slot`s for tensors and symbolic sizes."""
    dtypes: Sequence[torch.dtype]
    """Those of the tensors."""


@dataclasses.dataclass(frozen=True)
class _Slot:
    is_size: bool
    index: int


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> tuple[Any, list[FunctionCall]]:
    """The program, in which each autograd function's results pass through `FUNCTION`."""
    watcher = _Watcher()

    # A profile function is Python's one way to see a call that goes through no hook of PyTorch's.
    def profile(frame: types.FrameType, event: str, result: Any) -> None:
        if frame.f_code is _APPLY or frame.f_code in _SWITCHES:
            watcher.see(frame, event, result)

    internals.never_compile(profile)
    earlier = sys.getprofile()
    with torch.inference_mode(False), torch.enable_grad():
        args, kwargs = _distinct((tuple(args), dict(kwargs)))
        sys.setprofile(profile)
        try:
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        finally:
            sys.setprofile(earlier)
    return program, watcher.calls


def _distinct(inputs: Any) -> Any:
    """`inputs` with no tensor twice, of which the export would read just one."""
    seen: set[int] = set()

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        is_usable = id(tensor) not in seen and not tensor.is_inference()
        seen.add(id(tensor))
        return tensor if is_usable else tensor.detach().clone()

    leaves, tree = pytree.tree_flatten(inputs)
    new = [fresh(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return inputs if all(a is b for a, b in zip(leaves, new)) else tree.unflatten(new)


class _Watcher:
    def __init__(self) -> None:
        self.calls: list[FunctionCall] = []
        self._open: tuple[types.FrameType, list[Any], list[Any]] | None = None

    def see(self, frame: types.FrameType, event: str, result: Any) -> None:
        if event not in ("call", "return") or not internals.is_recording():
            return
        if frame.f_code is not _APPLY:
            if event == "return":
                internals.record_grad_mode()
        elif event == "call":
            if self._open is None and torch.is_grad_enabled():
                self._enter(frame)
        elif self._open and self._open[0] is frame:
            self._leave(result)

    def _enter(self, frame: types.FrameType) -> None:
        function = frame.f_locals["cls"]
        if function.__module__.startswith("torch._"):  # The workings of an operator.
            return
        tensors: list[Any] = []
        sizes: list[Any] = []

        def slot(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor | torch.SymInt):
                return float(leaf) if isinstance(leaf, torch.SymFloat) else leaf
            found = sizes if isinstance(leaf, torch.SymInt) else tensors
            # A copy, since the function may write to it.
            found.append(leaf.clone() if found is tensors else leaf)
            return _Slot(found is sizes, len(found) - 1)

        arguments = pytree.tree_map(slot, (frame.f_locals["args"], frame.f_locals["kwargs"]))
        self.calls.append(FunctionCall(function, arguments, [x.dtype for x in tensors]))
        self._open = frame, tensors, sizes

    def _leave(self, result: Any) -> None:
        assert self._open is not None
        (_, inputs, sizes), self._open = self._open, None
        internals.record_grad_mode()  # A `no_grad` block in `forward` has recorded them as off.
        if outputs := _differentiable(result):
            name = f"`{self.calls[-1].function.__name__}`"
            marked = FUNCTION(outputs, inputs, sizes, name, len(self.calls) - 1)
            for output, new in zip(outputs, marked):
                internals.record_as(output, new)


def _differentiable(result: Any) -> list[torch.Tensor]:
    return list(filter(is_inexact, result if isinstance(result, tuple) else [result]))


class Backward:
    """A call's `backward` as a JAX function, which is traced and converted once for each shape."""

    def __init__(self, call: FunctionCall, convert: Callable[[Any], Any]) -> None:
        self._call, self._convert = call, convert
        self._converted = functools.cache(self._trace)

    def __call__(
        self, inputs: Sequence[Any], sizes: Sequence[int], cotangents: Sequence[Any]
    ) -> list[Any]:
        operands = [*inputs, *cotangents]
        types = tuple((x.shape, np.dtype(x.dtype).name) for x in operands)
        run = self._converted(types, tuple(sizes))
        has_doubles = any(to_dtype(dtype) == np.float64 for dtype in self._call.dtypes)
        found = iter(in_64_bits(lambda: run(*operands), has_doubles))
        return [
            next(found) if jnp.issubdtype(x.dtype, jnp.inexact) else _no_gradient(x) for x in inputs
        ]

    def _trace(self, types: Sequence[tuple[Any, str]], sizes: Sequence[int]) -> Any:
        call = self._call

        def pull(*operands: torch.Tensor) -> list[torch.Tensor]:
            inputs = [
                x.detach().requires_grad_(is_inexact(x)) for x in operands[: len(call.dtypes)]
            ]

            def fill(slot: _Slot) -> Any:
                return sizes[slot.index] if slot.is_size else inputs[slot.index].clone()

            args, kwargs = pytree.tree_map_only(_Slot, fill, call.arguments)
            outputs = _differentiable(call.function.apply(*args, **kwargs))
            pairs = [
                pair for pair in zip(outputs, operands[len(inputs) :]) if pair[0].requires_grad
            ]
            variables = list(filter(is_inexact, inputs))
            if not pairs:
                return [torch.zeros_like(x) for x in variables]
            outputs, cotangents = map(list, zip(*pairs))
            return list(torch.autograd.grad(outputs, variables, cotangents, materialize_grads=True))

        try:
            examples = tuple(torch.empty(shape, dtype=getattr(torch, d)) for shape, d in types)
            with torch.inference_mode(False), torch.enable_grad():
                traced = internals.traced(pull, *examples)
            traced.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
            if any(map(draws, traced.graph.nodes)):
                raise RuntimeError("it draws random numbers, or reads those that `forward` drew")
            traced.recompile()
            return self._convert(torch.export.export(traced, examples))
        except Exception as error:
            raise DerivativeError(
                f"the `backward` of the autograd function `{call.function.__name__}` can't be "
                f"converted: {error}"
            ) from error


def _no_gradient(x: Any) -> np.ndarray:
    return np.zeros(x.shape, jax.dtypes.float0)
