"""From PyTorch's graph to calls of jdispatch's operators."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jdispatch.errors import UnsupportedError
from jdispatch.foreign.torch.internals import schema_of
from jdispatch.foreign.torch.tensors import to_dtype
from jdispatch.importing import in_64_bits
from jdispatch.torch import nodes
from jdispatch.torch.builtins import BUILTINS, IGNORED
from jdispatch.torch.decomposition import counterparts
from jdispatch.torch.fallback import Fallback
from jdispatch.torch.graph import Graph, Step, Variable
from jdispatch.torch.grouped_heads import share_heads
from jdispatch.torch.markers import FUNCTION, Functions
from jdispatch.torch.mutation import call_functionally, is_plain_view
from jdispatch.torch.nodes import name_of
from jdispatch.torch.values import to_attribute
from jdispatch_kernels.aten.random import next_key, random_key

_aten = torch.ops.aten
_FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2
_READ_STRIDES = _aten.as_strided.default, _aten.sym_stride.int, _aten.sym_storage_offset.default
_DOUBLES = torch.float64, torch.complex128
_WIDE = *_DOUBLES, torch.int64, torch.uint64
# A schema gives their defaults as the numbers of an enumeration.
_ENUMERATIONS = "ScalarType", "Layout", "MemoryFormat"


@dataclasses.dataclass
class Reader:
    """Reads a graph and those inside it, and notes what can't run."""

    functions: Functions
    needs_values: bool = False
    """Whether a size or a Python number depends on a tensor's values, which rules out `jit`."""
    draws: bool = False
    _found: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _refusals: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def read(self, program: Any) -> Graph:
        graph = self._graph(program.graph_module)
        lines = [f"  {why} ({count}x)" for why, count in sorted(self._refusals.items())]
        if lines:
            raise UnsupportedError(
                "\n".join(["the program has calls that can't be converted:", *lines])
            )
        # Tokens only keep calls with effects in order, as the steps are anyway.
        tokens = sum(spec.kind.name == "TOKEN" for spec in program.graph_signature.input_specs)
        return Graph(graph.inputs[tokens:], graph.steps, graph.outputs[tokens:])

    def _graph(self, module: Any) -> Graph:
        def convert(tree: Any) -> Any:
            if isinstance(tree, list | tuple):
                return [convert(item) for item in tree]
            if isinstance(tree, Mapping):
                return {key: convert(item) for key, item in tree.items()}
            if not isinstance(tree, torch.fx.Node):
                return to_attribute(tree)
            if tree.op == "get_attr":
                return self._graph(nodes.attribute_of(tree))
            return Variable(tree.name)

        _drop_tokens(module.graph)
        share_heads(module.graph)
        steps = []
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target not in IGNORED:
                kind, fn, args, kwargs = self._call(node)
                fn = _in_recorded_widths(node, fn)
                paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
                arguments = tuple(convert(args)), convert(kwargs)
                steps.append(Step(Variable(node.name), kind, fn, *arguments, "".join(paths[-1:])))
        inputs = tuple(map(convert, module.graph.find_nodes(op="placeholder")))
        return Graph(inputs, tuple(steps), convert(module.graph.output_node().args[0]))

    def _call(self, node: Any) -> tuple[str, Any, Sequence[Any], Mapping[str, Any]]:
        target = node.target
        if target is FUNCTION:
            return "autograd function", self.functions, node.args, {}
        if target is _FUNCTIONALIZED:
            overload = node.args[0]
            if not all(map(is_plain_view, node.kwargs)):
                self._refusals[f"{name_of(overload)} writes to a strided view of a tensor"] += 1
            arguments = [(a.name, a.kwarg_only, a.is_write) for a in schema_of(overload).arguments]
            results = len(schema_of(overload).returns)
            fn = functools.partial(
                call_functionally, self._operator(overload, node), arguments, results
            )
            return name_of(overload), fn, (), {**_defaults(overload), **node.kwargs}
        if target in BUILTINS or schema_of(target) is None:
            name = getattr(target, "__name__", str(target))
            if target not in BUILTINS:
                self._refusals[f"`{name}` has no counterpart"] += 1
            return name, BUILTINS.get(target), node.args, node.kwargs

        if target in _READ_STRIDES and not _is_row_major(node.args[0].meta["val"]):
            why = "reads the strides of a view, which arrays lack; use `.clone().contiguous()`"
            self._refusals[f"{name_of(target)} {why}"] += 1
        schema = schema_of(target)
        given = {**_defaults(target), **dict(zip((a.name for a in schema.arguments), node.args))}
        given |= node.kwargs
        if nodes.uses_default_dtype(node) and any(a.name == "dtype" for a in schema.arguments):
            given["dtype"] = node.meta["val"].dtype
        if (node.meta.get("unbacked_bindings") and target.namespace == "aten") or _has_mask(node):
            self.needs_values = True
        self.draws |= nodes.draws(node)
        args = []
        for argument in schema.arguments:
            if argument.kwarg_only or argument.name not in given:
                break
            args.append(given.pop(argument.name))
        return name_of(target), self._operator(target, node), args, given

    def _operator(self, overload: Any, node: Any) -> Any:
        """The jdispatch operator of the same name, or else PyTorch's own."""
        if overload not in self._found:
            self._found[overload] = counterparts([overload]).get(overload)
        if self._found[overload] is not None:
            return self._found[overload]
        if any(x.layout != torch.strided for x in nodes.tensors_of(node)):
            self._refusals[f"{name_of(overload)} makes a sparse tensor"] += 1
        if not (schema_of(overload).returns or schema_of(overload).is_mutable):
            self._refusals[
                f"{name_of(overload)} is called for its effect; define it with `jd.op`"
            ] += 1
        needs_values = bool(node.meta.get("unbacked_bindings"))
        self.needs_values |= needs_values
        return Fallback(overload, nodes.draws(node), needs_values)


def _drop_tokens(graph: Any) -> None:
    """Turns each call that takes and returns a token into a plain one."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, target, *args = node.args
        is_single = len(schema_of(target).returns) == 1
        node.target, node.args = target, tuple(args)
        node.meta["val"] = node.meta["val"][1] if is_single else node.meta["val"][1:]
        for pick in list(node.users):
            if pick.args[1] and not is_single:
                pick.args = node, pick.args[1] - 1
            else:
                pick.replace_all_uses_with(node if pick.args[1] else token)
                graph.erase_node(pick)


def _in_recorded_widths(node: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, made to compute in the dtypes that the export recorded, whatever JAX's flag says."""
    if node.target is operator.getitem:
        return fn
    bodies = (nodes.attribute_of(each) for each in node.all_input_nodes if each.op == "get_attr")
    inner = [each for body in bodies for each in nodes.all_nodes(body)]
    dtypes = {tensor.dtype for tensor in nodes.tensors_of(node, *node.all_input_nodes, *inner)}
    if nodes.uses_default_dtype(node) and node.meta["val"].dtype.to_real() != torch.float32:
        fn = functools.partial(_promoted, fn, to_dtype(node.meta["val"].dtype))
    if dtypes.isdisjoint(_WIDE):
        return fn
    if nodes.draws(node):
        return functools.partial(_drawing_in_64_bits, fn)
    # Sizes that depend on values need the caller's own trace.
    is_traceable = not (node.meta.get("unbacked_bindings") or _has_mask(node))
    gives_floats = any(map(nodes.is_inexact, nodes.tensors_of(node)))
    has_doubles = is_traceable and gives_floats and not dtypes.isdisjoint(_DOUBLES)
    return lambda *args, **kwargs: in_64_bits(lambda: fn(*args, **kwargs), has_doubles)


def _drawing_in_64_bits(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """JAX needs its flag to lower such a draw too, so that gets a trace and a key of its own."""
    key = next_key()

    def draw() -> Any:
        with random_key(key):
            return fn(*args, **kwargs)

    return in_64_bits(draw, True)


def _promoted(fn: Callable[..., Any], dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` on floats of the export's default dtype, where it would choose float32."""
    return fn(*(x.astype(dtype) if isinstance(x, jax.Array) else x for x in args), **kwargs)


def _has_mask(node: Any) -> bool:
    """Whether it writes through a mask and another index, for which the mask must be known."""
    if node.target is not _aten.index_put.default:
        return False
    indices = nodes.tensors_of(*filter(None, node.args[1]))
    return len(indices) > 1 and any(x.dtype in (torch.bool, torch.uint8) for x in indices)


def _defaults(overload: Any) -> dict[str, Any]:
    """PyTorch's defaults, which a jdispatch operator of the same name need not share."""
    return {
        argument.name: argument.default_value
        for argument in schema_of(overload).arguments
        if argument.has_default_value()
        if not any(name in str(argument.real_type) for name in _ENUMERATIONS)
    }


def _is_row_major(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and statically_known_true(tensor.storage_offset() == 0))
