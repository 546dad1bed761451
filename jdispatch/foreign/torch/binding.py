"""A PyTorch function on a schema's arguments, as one of flat tensors; and what it does to them."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from jdispatch.errors import ShapeError
from jdispatch.foreign.host import is_array
from jdispatch.foreign.torch import internals
from jdispatch.foreign.torch.functions import Tensors
from jdispatch.foreign.torch.tensors import to_dtype, to_torch_attribute, to_torch_dtype
from jdispatch.schema import Schema, message, split_arguments


class Bound:
    """`function`, with the attributes among `values` in place. Each array there is only a type."""

    def __init__(self, function: Callable[..., Any], schema: Schema, values: Sequence[Any]) -> None:
        self._function, self._schema = function, schema
        declared = [str(argument.type) for argument in schema.arguments]
        values = [*map(to_torch_attribute, values, declared), *values[len(declared) :]]
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(values)
        self._places = [index for index, leaf in enumerate(self._leaves) if is_array(leaf)]
        self._types = [self._leaves[index] for index in self._places]
        self._is_flat = self._tree == jax.tree.structure([0] * len(values))
        self._is_positional = not (split_arguments(schema, values)[1] or schema.written)
        self._copied: list[int] = []
        """The tensors that the function writes to."""

    def flat(self) -> Callable[[Tensors], Tensors]:
        """From the tensors among the arguments to those among the results."""
        self._protect_arguments()
        function, run = self._function, self._run
        takes_only_tensors = len(self._places) == len(self._leaves) and self._is_flat
        is_direct = takes_only_tensors and self._is_positional and not self._copied

        def call(tensors: Tensors) -> Tensors:
            results = function(*tensors) if is_direct else run(tensors)
            return [results] if type(results) is torch.Tensor else _tensors_in(results)

        return call

    def _run(self, tensors: Tensors) -> Any:
        leaves = self._leaves.copy()
        for place, tensor in zip(self._places, tensors):
            leaves[place] = tensor
        for index in self._copied:
            leaves[self._places[index]] = tensors[index].clone()
        values = leaves if self._is_flat else self._tree.unflatten(leaves)
        if self._is_positional:
            return self._function(*values)
        args, kwargs = split_arguments(self._schema, values)
        return _with_written(self._schema, self._function(*args, **kwargs), values)

    def _protect_arguments(self) -> None:
        """Has the function work on copies of the tensors that it writes to."""
        owners = jax.tree.leaves(
            [
                jax.tree.map(lambda _, i=i: i, x)
                for i, x in enumerate(self._tree.unflatten(self._leaves))
            ]
        )
        self._copied = [i for i, p in enumerate(self._places) if owners[p] in self._schema.written]
        with contextlib.suppress(Exception):  # A write is then an error at the call.
            with internals.fake_tensors(), warnings.catch_warnings(action="ignore"):
                tensors = self._samples(torch.empty)
                self._run_if_fakes_suffice(tensors)
            self._copied += [i for i, x in enumerate(tensors) if internals.version_of(x)]

    def result_types(self) -> Any:
        """What the function returns, with a `ShapeDtypeStruct` for each tensor."""
        with warnings.catch_warnings(action="ignore"):
            try:
                with internals.fake_tensors():
                    return _types_of(self._run_if_fakes_suffice(self._samples(torch.empty)))
            except Exception as error:
                on_fakes = str(error).partition("\n")[0]
            try:
                # Should a size depend on the values, a call with another size is an error.
                return _types_of(self._run(self._samples(torch.ones)))
            except Exception as error:
                text = (
                    f"its PyTorch kernel fails on fake tensors ({on_fakes}) and on ones ({error}), "
                    "so the shapes of its results are unknown. If the arguments are right, declare "
                    "the shapes in the schema (`Float32<n>`) or use `register_shape_rule`"
                )
                raise ShapeError(message(self._schema, text)) from error

    def _run_if_fakes_suffice(self, tensors: Tensors) -> Any:
        if internals.is_extension(self._function):
            raise TypeError("a C++ extension would read their memory, and they have none")
        return self._run(tensors)

    def _samples(self, make: Callable[..., torch.Tensor]) -> Tensors:
        return [make(x.shape, dtype=to_torch_dtype(x.dtype), device="cpu") for x in self._types]


def _with_written(schema: Schema, returned: Any, values: Sequence[Any]) -> Any:
    """Adds the new value of each written argument, for a function that only writes to it."""
    count, wanted = len(schema.returns), len(schema.functional_returns)
    results = [] if returned is None else returned if type(returned) is tuple else [returned]
    if count == wanted or len(results) != count:
        return returned
    results = [*results, *(values[i] for i, result in schema.written.items() if result >= count)]
    return results[0] if wanted == 1 else tuple(results)


def _plain(results: Any) -> Any:
    """`results` in Python's own containers. PyTorch returns named tuples that JAX does not know."""
    if isinstance(results, list | tuple):
        return (list if isinstance(results, list) else tuple)(map(_plain, results))
    return results


def _tensors_in(results: Any) -> list[torch.Tensor]:
    return [x for x in jax.tree.leaves(_plain(results)) if isinstance(x, torch.Tensor)]


def _types_of(results: Any) -> Any:
    def struct(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not all(isinstance(size, int) for size in leaf.shape):
            raise ValueError("the size of a result depends on values")
        return jax.ShapeDtypeStruct(tuple(leaf.shape), to_dtype(leaf.dtype))

    return jax.tree.map(struct, _plain(results))
