"""Binds a call's arguments to a program's inputs, and checks what the export assumed of them."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jdispatch.errors import ArgumentError, ShapeError
from jdispatch.foreign.torch.internals import pytree, size_guards
from jdispatch.importing import TensorType, checked, narrowed
from jdispatch.schema import describe
from jdispatch.torch import trees
from jdispatch.torch.values import to_array, to_type

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float, complex


@dataclasses.dataclass(frozen=True)
class _Input:
    path: str
    type: TensorType | None
    """None for a Python value."""
    is_fixed: bool
    value: Any = None

    def convert(self, value: Any) -> Any:
        if self.type is None:
            return self._static(value)
        if isinstance(value, torch.Tensor):
            value = to_array(self.path, value)
        if not isinstance(value, _ARRAYS):
            raise ArgumentError(f"`{self.path}` must be {self.type}, but is {describe(value)}")
        return narrowed(self.path, value, self.type.dtype)

    def _static(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise ArgumentError(
                f"`{self.path}` was exported as a Python value, so it can't be traced. Name it in "
                "`jax.jit`'s `static_argnames`" + ", or leave it out" * self.is_fixed
            )
        if not self.is_fixed and not isinstance(value, int | np.integer):
            raise ArgumentError(f"`{self.path}` must be an int, but is {describe(value)}")
        if self.is_fixed and not (np.ndim(value) == 0 and _equal(value, self.value)):
            raise ArgumentError(
                f"`{self.path}` is {describe(value)}, but the export fixed it at {self.value!r}"
            )
        return self.value if self.is_fixed else int(value)


def _equal(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


@dataclasses.dataclass(frozen=True)
class _Sized:
    """As much of a tensor as a guard reads."""

    shape: tuple[int, ...]

    def size(self) -> tuple[int, ...]:
        return self.shape


class Inputs:
    """The inputs of `program`, which was decomposed from `original`."""

    def __init__(self, program: Any, original: Any) -> None:
        nodes = _user_placeholders(program)
        spec = original.call_spec.in_spec
        args, kwargs = trees.build(spec, itertools.count())
        names = original.module_call_graph[0].signature.forward_arg_names
        names = names or [*(f"arg_{i}" for i in range(len(args))), *kwargs]
        self._templates = dict(zip(names, [*args, *kwargs.values()]))

        examples = original.example_inputs or spec.unflatten(range(len(nodes)))
        named = dict(zip(names, [*examples[0], *(examples[1][name] for name in kwargs)]))
        found = pytree.tree_leaves_with_path(named)
        paths = [path for path, _ in found]
        self._inputs = [
            _declared(f"{path[0].key}{pytree.keystr(path[1:])}", node.meta["val"])
            for path, node in zip(paths, nodes, strict=True)
        ]
        self.paths = {node.name: input.path for node, input in zip(nodes, self._inputs)}
        """The path of each input, by its name in the graph."""
        self._signature = self._signature_of(len(args))
        self._twins = [
            (i, j)
            for i, j in itertools.combinations(range(len(nodes)), 2)
            if self._inputs[i].type and found[i][1] is found[j][1]
            if bool(nodes[i].users) != bool(nodes[j].users)
        ]
        self._guards = size_guards(program, original, nodes, paths, self._signature)

    def _signature_of(self, positional: int) -> inspect.Signature:
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(name, kinds[index >= positional])
                for index, name in enumerate(self._templates)
            ]
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        """The tensors, and the Python values. Each has None in the places of the other."""
        try:
            given = self._signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise self._misuse(str(error)) from None
        tensors: list[Any] = [None] * len(self._inputs)
        statics = [input.value for input in self._inputs]
        for name, template in self._templates.items():
            if name in given:
                for index, value in trees.match(template, given[name], name):
                    input = self._inputs[index]
                    (tensors if input.type else statics)[index] = input.convert(value)
            elif not all(self._inputs[index].is_fixed for index in jax.tree.leaves(template)):
                raise self._misuse(f"`{name}` is missing")
        for i, j in self._twins:
            if _differ(tensors[i], tensors[j]):
                raise ArgumentError(
                    f"`{self._inputs[i].path}` and `{self._inputs[j].path}` differ, but the export "
                    "got one tensor for both and reads just one. Convert with `from_module`"
                )
        return tensors, tuple(statics)

    def _misuse(self, why: str) -> ArgumentError:
        listed = f"params, {str(self._signature)[1:-1]}".removesuffix(", ")
        return ArgumentError(f"{why}: the model is called as apply({listed})")

    def check(self, tensors: Sequence[Any], statics: Sequence[Any]) -> list[Any]:
        """The graph's inputs, from what `bind` gave."""
        values = [
            checked(input.path, tensor, input.type) if input.type else static
            for input, tensor, static in zip(self._inputs, tensors, statics)
        ]
        try:
            self._guards(*(_Sized(v.shape) if i.type else v for i, v in zip(self._inputs, values)))
        except AssertionError as error:
            found = ", ".join(f"`{i.path}` is {describe(v)}" for i, v in zip(self._inputs, values))
            condition = str(error).removeprefix("Guard failed: ")
            raise ShapeError(f"the export assumed {condition}, but {found}") from None
        return values


def _user_placeholders(program: Any) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def _differ(a: Any, b: Any) -> bool:
    is_known = a is not b and not any(isinstance(x, jax.core.Tracer) for x in (a, b))
    return is_known and not np.array_equal(a, b, equal_nan=True)


def _declared(path: str, example: Any) -> _Input:
    if isinstance(example, torch.Tensor):
        return _Input(path, to_type(example), False)
    if isinstance(example, torch.SymInt):
        return _Input(path, None, False)
    return _Input(path, None, True, example)
