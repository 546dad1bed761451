"""A program's parameters, buffers and constant tensors."""

from collections.abc import Mapping
from typing import Any

import jax
import torch

from jdispatch.errors import ArgumentError, UnsupportedError
from jdispatch.importing import checked
from jdispatch.torch.values import to_array, to_type


class State:
    """Tensors that are tied go by the first of their names."""

    def __init__(self, program: Any) -> None:
        signature = program.graph_signature
        tensors = {**program.state_dict, **program.constants}
        lifted = [spec for spec in signature.input_specs if spec.kind.name != "USER_INPUT"]
        for spec in lifted:
            if not isinstance(tensors.get(spec.target), torch.Tensor):
                raise UnsupportedError(f"`{spec.target}` is a {spec.kind.name}, not a tensor")
        used = {spec.target for spec in lifted}
        first: dict[Any, str] = {}
        self.names = {
            name: first.setdefault(_identity(tensor), name)
            for name, tensor in tensors.items()
            if name in used
        }
        self._order = [self.names[spec.target] for spec in lifted]
        self._types = {name: to_type(tensors[name]) for name in first.values()}
        self._weights = {self.names[name] for name in signature.parameters}
        self.trainable = frozenset(name for name in self._weights if tensors[name].requires_grad)

        written = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
        saved = (name for name in program.state_dict if name in used)
        floating = {name for name in saved if _is_inexact(tensors[name])}
        self._required = {self.names[name] for name in written | floating}
        self._constants = self._converted(tensors, self._types.keys() - self._required)

    def params(self, program: Any) -> dict[str, jax.Array]:
        return self._converted({**program.state_dict, **program.constants}, self._required)

    def _converted(self, tensors: Mapping[str, Any], names: Any) -> dict[str, jax.Array]:
        with jax.ensure_compile_time_eval():
            return {n: jax.device_put(to_array(n, tensors[n])) for n in self._types if n in names}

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
        return {**self._constants, **params}

    def check(self, arrays: Mapping[str, Any]) -> list[jax.Array]:
        """The graph's first inputs, from what `complete` gave."""
        values = {name: checked(name, arrays[name], type) for name, type in self._types.items()}
        values |= jax.lax.stop_gradient({n: v for n, v in values.items() if n not in self._weights})
        return [values[name] for name in self._order]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _identity(tensor: torch.Tensor) -> Any:
    """Saving and loading a program keeps tied weights in one storage, but not as one object."""
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    is_weight = isinstance(tensor, torch.nn.Parameter)
    return is_weight, tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
