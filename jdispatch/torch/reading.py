"""From PyTorch's graph to calls of jdispatch's operators."""

import collections
import dataclasses
import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

import jdispatch as jd
from jdispatch.errors import UnsupportedError
from jdispatch.torch.builtins import BUILTINS, IGNORED
from jdispatch.torch.chains import fuse
from jdispatch.torch.decomposition import counterparts, name_of
from jdispatch.torch.graph import Graph, Step, Variable
from jdispatch.torch.mutation import call_functionally, is_plain_view
from jdispatch.torch.values import to_attribute

_aten = torch.ops.aten
_FUNCTIONALIZED = torch.ops.higher_order.auto_functionalized_v2
_READ_STRIDES = _aten.as_strided.default, _aten.sym_stride.int, _aten.sym_storage_offset.default
# A schema gives their defaults as the numbers of an enumeration.
_ENUMERATIONS = "ScalarType", "Layout", "MemoryFormat"


@dataclasses.dataclass
class Reader:
    """Reads a graph and those inside it, and notes what can't run."""

    is_jittable: bool = True
    """Whether `jit` can be put around the graph without the caller's help."""
    _found: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _refusals: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def read(self, module: Any) -> Graph:
        graph = self._graph(module)
        lines = [f"  {why} ({count}x)" for why, count in sorted(self._refusals.items())]
        if lines:
            lines.insert(0, "the program has calls that can't be converted:")
        if missing := [overload for overload, ours in self._found.items() if ours is None]:
            lines.append("the program calls operators that jdispatch lacks. Define them:")
            lines += (_stub(overload._schema) for overload in missing)
        if lines:
            raise UnsupportedError("\n".join(lines))
        return graph

    def _graph(self, module: Any) -> Graph:
        def convert(tree: Any) -> Any:
            if isinstance(tree, list | tuple):
                return [convert(item) for item in tree]
            if isinstance(tree, Mapping):
                return {key: convert(item) for key, item in tree.items()}
            if not isinstance(tree, torch.fx.Node):
                return to_attribute(tree)
            if tree.op == "get_attr":
                return self._graph(operator.attrgetter(tree.target)(module))
            return Variable(tree.name)

        steps = []
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target not in IGNORED:
                kind, fn, args, kwargs = self._call(node)
                paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
                arguments = tuple(convert(args)), convert(kwargs)
                steps.append(Step(Variable(node.name), kind, fn, *arguments, "".join(paths[-1:])))
        inputs = tuple(map(convert, module.graph.find_nodes(op="placeholder")))
        return fuse(Graph(inputs, tuple(steps), convert(module.graph.output_node().args[0])))

    def _call(self, node: Any) -> tuple[str, Any, Sequence[Any], Mapping[str, Any]]:
        target = node.target
        if target is _FUNCTIONALIZED:
            overload = node.args[0]
            if not all(map(is_plain_view, node.kwargs)):
                self._refusals[f"{name_of(overload)} writes to a strided view of a tensor"] += 1
            arguments = [(a.name, a.kwarg_only, a.is_write) for a in overload._schema.arguments]
            results = len(overload._schema.returns)
            fn = functools.partial(call_functionally, self._operator(overload), arguments, results)
            return name_of(overload), fn, (), {**_defaults(overload), **node.kwargs}
        if target in BUILTINS or not isinstance(target, torch._ops.OpOverload):
            name = getattr(target, "__name__", str(target))
            if target not in BUILTINS:
                self._refusals[f"`{name}` has no counterpart"] += 1
            return name, BUILTINS.get(target), node.args, node.kwargs

        if target in _READ_STRIDES and not _is_row_major(node.args[0].meta["val"]):
            why = "reads the strides of a view, which arrays lack; use `.clone().contiguous()`"
            self._refusals[f"{name_of(target)} {why}"] += 1
        schema = target._schema
        given = {**_defaults(target), **dict(zip((a.name for a in schema.arguments), node.args))}
        given |= node.kwargs
        if node.meta.get("unbacked_bindings") and target.namespace == "aten":
            self.is_jittable = False
        if torch.Tag.nondeterministic_seeded in target.tags and given.get("dropout_p") != 0:
            self.is_jittable = False
        args = []
        for argument in schema.arguments:
            if argument.kwarg_only or argument.name not in given:
                break
            args.append(given.pop(argument.name))
        return name_of(target), self._operator(target), args, given

    def _operator(self, overload: Any) -> Any:
        if overload not in self._found:
            self._found[overload] = counterparts([overload]).get(overload)
        return self._found[overload]


def _stub(schema: Any) -> str:
    text = str(schema)
    name = schema.name.partition("::")[2]
    return f"\n@jd.op({text!r})\ndef {name}{_parameters(jd.parse_schema(text))}: ..."


def _parameters(schema: jd.Schema) -> inspect.Signature:
    """A kernel's parameters, which need no defaults."""
    return inspect.Signature(
        [inspect.Parameter(p.name, p.kind) for p in schema.signature.parameters.values()]
    )


def _defaults(overload: Any) -> dict[str, Any]:
    """PyTorch's defaults, which a jdispatch operator of the same name need not share."""
    return {
        argument.name: argument.default_value
        for argument in overload._schema.arguments
        if argument.has_default_value()
        if not any(name in str(argument.real_type) for name in _ENUMERATIONS)
    }


def _is_row_major(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and statically_known_true(tensor.storage_offset() == 0))
