"""A program's parameters, buffers and constant tensors."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

import jdispatch as jd
from jdispatch.errors import ArgumentError, UnsupportedError
from jdispatch.importing import checked, in_64_bits, is_double, narrowed
from jdispatch.torch.nodes import is_inexact
from jdispatch.torch.values import to_array, to_type


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Where a tensor's elements lie in memory, counted in elements."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Layout":
        start = tensor.data_ptr() // tensor.element_size()
        return cls(start, tuple(tensor.shape), tensor.stride())

    @property
    def end(self) -> int:
        return self.start + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides))

    @property
    def order(self) -> list[int]:
        """The axes, from the one with the longest stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_dense(self) -> bool:
        """Whether it has each place from `start` to `end` exactly once."""
        axes = [axis for axis in self.order if self.shape[axis] > 1]
        sizes = [self.shape[axis] for axis in axes]
        return all(self.strides[a] == math.prod(sizes[i + 1 :]) for i, a in enumerate(axes))

    def holds(self, view: "_Layout") -> bool:
        return self == view or (self.is_dense and self.start <= view.start <= view.end <= self.end)

    def read(self, array: jax.Array, view: "_Layout") -> jax.Array:
        """The tensor at `view`, given the one here."""
        memory = array.transpose(self.order).ravel()[
            view.start - self.start : view.end - self.start
        ]
        if not view.is_dense:
            return jd.ops.aten.as_strided(memory, view.shape, view.strides)
        return memory.reshape([view.shape[a] for a in view.order]).transpose(np.argsort(view.order))


class State:
    """Tensors that are tied go by one name: that of the largest, trainable, first one of them."""

    def __init__(self, program: Any) -> None:
        signature = program.graph_signature
        everything = {**program.state_dict, **program.constants}
        lifted = [s for s in signature.input_specs if s.kind.name not in ("USER_INPUT", "TOKEN")]
        for spec in lifted:
            if not isinstance(everything.get(spec.target), torch.Tensor):
                raise UnsupportedError(f"`{spec.target}` is a {spec.kind.name}, not a tensor")
        self._order = [spec.target for spec in lifted]
        used = set(self._order)
        tensors = {name: tensor for name, tensor in everything.items() if name in used}
        weights = set(signature.parameters)
        trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
        self.names, self._views = _ties(tensors, weights, trained)
        self._types = {n: to_type(x) for n, x in tensors.items() if self.names[n] == n}
        self.trainable = frozenset(self.names[name] for name in weights & trained)
        # A frozen weight has a gradient for those who want to train it after all, unless that
        # would add to the gradient of one that is tied to it.
        self._stopped = {
            name
            for name, owner in self.names.items()
            if (name not in trained if owner in self.trainable else name not in weights)
        }

        written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        for name in self._views:
            if written & {name, self.names[name]}:
                raise UnsupportedError(
                    f"`{name}` is a view of `{self.names[name]}`, and the model writes to one of "
                    "them. Make one a `.clone()`, or take the view in `forward`"
                )
        floating = {name for name in used & program.state_dict.keys() if is_inexact(tensors[name])}
        self._required = {self.names[name] for name in written | floating}
        with jax.enable_x64(True):
            self._constants = self._converted(tensors, self._types.keys() - self._required)

    def params(self, program: Any) -> dict[str, jax.Array]:
        return self._converted({**program.state_dict, **program.constants}, self._required)

    def _converted(self, tensors: Mapping[str, Any], names: Any) -> dict[str, jax.Array]:
        with jax.ensure_compile_time_eval():
            return {
                name: jax.device_put(narrowed(name, to_array(name, tensors[name]), type.dtype))
                for name, type in self._types.items()
                if name in names
            }

    def complete(self, params: Any) -> dict[str, Any]:
        """`params`, and the constants that it does not replace."""
        if not isinstance(params, Mapping):
            raise ArgumentError("the first argument must be `params`, a dict of arrays")
        if missing := self._required - params.keys():
            raise ArgumentError(f"`params` is not this model's: it lacks `{min(missing)}`")
        if extra := params.keys() - self._types.keys():
            name = min(extra)
            why = f"is tied to `{self.names[name]}`" if name in self.names else "is unknown"
            raise ArgumentError(f"`params` is not this model's: `{name}` {why}")
        on_host = {name: x for name, x in params.items() if isinstance(x, np.ndarray | np.generic)}
        on_host = {name: narrowed(name, x, self._types[name].dtype) for name, x in on_host.items()}
        return {**self._constants, **params, **on_host}

    def check(self, arrays: Mapping[str, Any]) -> list[jax.Array]:
        """The graph's first inputs, from what `complete` gave."""
        values = {name: checked(name, arrays[name], type) for name, type in self._types.items()}
        return [self._read(name, values[self.names[name]]) for name in self._order]

    def _read(self, name: str, array: jax.Array) -> jax.Array:
        array = jax.lax.stop_gradient(array) if name in self._stopped else array
        if name not in self._views:
            return array
        whole, view = self._views[name]
        return in_64_bits(lambda: whole.read(array, view), is_double(array.dtype))


def _ties(
    tensors: Mapping[str, torch.Tensor], weights: set[str], trained: set[str]
) -> tuple[dict[str, str], dict[str, tuple[_Layout, _Layout]]]:
    """The name that each tensor goes by, and both layouts where it is a view of that one.

    Ties are found by address: a saved program keeps them in one storage, but not as one object.
    """
    owners: dict[Any, list[tuple[str, _Layout]]] = collections.defaultdict(list)
    names, views = {name: name for name in tensors}, {}

    def rank(name: str) -> tuple[Any, ...]:
        layout = layouts[name]
        return layout.start - layout.end, not layout.is_dense, name not in weights & trained

    layouts = {name: _Layout.of(x) for name, x in tensors.items() if _has_memory(x)}
    for name in sorted(layouts, key=rank):
        tensor, layout = tensors[name], layouts[name]
        near = owners[tensor.device, tensor.dtype, tensor.untyped_storage().data_ptr()]
        found = next((pair for pair in near if pair[1].holds(layout)), None)
        if found is None:
            near.append((name, layout))
            continue
        names[name] = found[0]
        if found[1] != layout:
            views[name] = found[1], layout
    return names, views


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_conj()
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta and tensor.numel() > 0
