"""From an exported program to a function and its parameters."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from jdispatch.errors import ArgumentError, UnsupportedError
from jdispatch.torch import trees
from jdispatch.torch.decomposition import decompose
from jdispatch.torch.inputs import Inputs
from jdispatch.torch.reading import Reader
from jdispatch.torch.state import State


class Model:
    """The `apply` that `from_exported` returns."""

    trainable: frozenset[str]
    """The names in `params` that PyTorch would train: no buffers, and nothing frozen."""

    def __init__(self, program: Any, original: Any, state: State) -> None:
        reader = Reader()
        self._graph = reader.read(program.graph_module)
        self._state, self._inputs = state, Inputs(program, original)
        self._out_spec = original.call_spec.out_spec
        self._roles = [(s.kind.name, s.target) for s in program.graph_signature.output_specs]
        self._run = jax.jit(self._flat, static_argnums=2) if reader.is_jittable else self._flat
        self.trainable = state.trainable
        self.__name__ = "apply"

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._state.complete(params)
        results = self._run(arrays, *self._inputs.bind(args, kwargs))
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

    def _flat(self, arrays: Mapping[str, Any], tensors: Sequence[Any], statics: Any) -> list[Any]:
        results = self._graph(*self._state.check(arrays), *self._inputs.check(tensors, statics))
        return [_Static(x) if isinstance(x, int | float | str) else x for x in results]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Carries a Python value out of `jit` as it is."""

    value: Any


def from_exported(program: torch.export.ExportedProgram) -> tuple[Model, dict[str, jax.Array]]:
    """Converts what `torch.export.export` returns, and gives `(apply, params)`.

    `apply(params, *args, **kwargs)` is a pure function that takes the arguments of the export and
    returns the module's output. If the module writes to its buffers, it returns `(output, updates)`
    and the next call takes `params | updates`. If it writes to its inputs, a third result has their
    new values. `params` holds the weights and buffers under their names in the `state_dict`.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"expected what `torch.export.export(module, args)` returns, not {type(program)}"
        )
    if any("GRADIENT" in spec.kind.name for spec in program.graph_signature.output_specs):
        raise UnsupportedError("the program includes its backward pass; export the forward one")
    functional = decompose(program)
    state = State(functional)
    return Model(functional, program, state), state.params(functional)
