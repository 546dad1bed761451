"""From an exported program to a function and its parameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from jdispatch.errors import ArgumentError, UnsupportedError
from jdispatch.importing import as_result
from jdispatch.torch import exporting, trees
from jdispatch.torch.decomposition import decompose
from jdispatch.torch.gradients import with_explicit_gradients
from jdispatch.torch.inputs import Inputs
from jdispatch.torch.markers import Functions
from jdispatch.torch.reading import Reader
from jdispatch.torch.state import State
from jdispatch_kernels.aten.random import next_key


class Model:
    """The `apply` that `from_module` and `from_exported` return."""

    trainable: frozenset[str]
    """The names in `params` that PyTorch would train: no buffers, and nothing frozen."""

    def __init__(self, program: Any, original: Any, state: State, functions: Functions) -> None:
        reader = Reader(functions)
        self._graph = reader.read(program)
        self._state, self._inputs = state, Inputs(program, original)
        self._out_spec = original.call_spec.out_spec
        specs = program.graph_signature.output_specs
        self._roles = [(spec.kind.name, spec.target) for spec in specs if spec.kind.name != "TOKEN"]
        self._needs_values, self._draws = reader.needs_values, reader.draws
        self._run = self._flat if reader.needs_values else jax.jit(self._flat, static_argnums=3)
        self.trainable = state.trainable
        self.__name__ = "apply"

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._state.complete(params)
        results = self._run(
            next_key() if self._draws else None, arrays, *self._inputs.bind(args, kwargs)
        )
        outputs, updates, written = [], {}, {}
        for (kind, target), value in zip(self._roles, results):
            value = value.value if isinstance(value, _Static) else value
            if kind == "USER_OUTPUT":
                outputs.append(value)
            elif kind == "USER_INPUT_MUTATION":
                written[self._inputs.paths[target]] = value
            else:
                updates[self._state.names[target]] = jax.lax.stop_gradient(value)
        output = trees.build(self._out_spec, iter(outputs))
        if written:
            return output, updates, written
        return (output, updates) if updates else output

    def _flat(
        self, key: Any, arrays: Mapping[str, Any], tensors: Sequence[Any], statics: Any
    ) -> list[Any]:
        inputs = *self._state.check(arrays), *self._inputs.check(tensors, statics)
        results = (
            self._graph.run(*inputs, key=key)
            if self._needs_values
            else self._graph(*inputs, key=key)
        )
        return jax.tree.map(
            lambda x: _Static(x) if isinstance(x, int | float | str) else _leaving(x), results
        )


def _leaving(value: Any) -> Any:
    return value if jax.export.is_symbolic_dim(value) else as_result(value)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Carries a Python value out of `jit` as it is."""

    value: Any


def from_module(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> tuple[Model, dict[str, jax.Array]]:
    """Exports `model` for the example arguments, converts it, and gives `(apply, params)`.

    `apply(params, *args, **kwargs)` is a pure function that returns the module's output. If the
    module writes to its buffers, it returns `(output, updates)` and the next call takes
    `params | updates`. If it writes to its inputs, a third result has their new values, in order.
    `params` holds the weights and buffers under their names in the `state_dict`.

    Args:
        dynamic_shapes: The sizes that may change between calls, as in `torch.export.export`.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"`model` must be a `torch.nn.Module`, not {type(model)}")
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"`args` must be a tuple such as `(x,)`, not {type(args)}")
    program, calls = exporting.export(model, args, kwargs or {}, dynamic_shapes)
    backwards = [exporting.Backward(call, _as_function) for call in calls]
    return _convert(with_explicit_gradients(program, True), program, Functions(backwards))


def from_exported(program: torch.export.ExportedProgram) -> tuple[Model, dict[str, jax.Array]]:
    """As `from_module`, for a program that `torch.export.export` has made already."""
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"expected what `torch.export.export(module, args)` returns, not {type(program)}"
        )
    if any("GRADIENT" in spec.kind.name for spec in program.graph_signature.output_specs):
        raise UnsupportedError("the program includes its backward pass; export the forward one")
    return _convert(with_explicit_gradients(program, False), program, Functions())


def _convert(program: Any, original: Any, functions: Functions) -> tuple[Model, dict[str, Any]]:
    functional = decompose(program)
    state = State(functional)
    return Model(functional, original, state, functions), state.params(functional)


def _as_function(program: Any) -> Callable[..., Any]:
    apply, params = _convert(program, program, Functions())
    return functools.partial(apply, params)
