"""Has PyTorch remove a program's mutations, and expand the operators that jdispatch lacks."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_structure

import jdispatch as jd
from jdispatch.errors import UnsupportedError

aten = torch.ops.aten


def name_of(overload: Any) -> str:
    schema = overload._schema
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def counterparts(overloads: Iterable[Any]) -> dict[Any, Any]:
    """The jdispatch operator of the same name, for each overload that has one."""
    names = {overload: name_of(overload) for overload in overloads}
    namespaces = {overload.namespace for overload in names}
    ours = {op.name: op for namespace in namespaces for op in jd.list_operators(namespace)}
    return {overload: ours[name] for overload, name in names.items() if name in ours}


def decompose(program: Any) -> Any:
    """The result takes and returns the leaves of what `program` does."""
    table = torch.export.default_decompositions().materialize()
    kept = counterparts(table)
    with warnings.catch_warnings():
        # PyTorch's own copying of a program trips over a class that it has deprecated.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        try:
            return _with_detaches(_flattened(program)).run_decompositions(
                {overload: rule for overload, rule in table.items() if overload not in kept}
            )
        except (AssertionError, RuntimeError) as error:
            raise UnsupportedError(f"PyTorch can't decompose the program: {error}") from error


def _flattened(program: Any) -> Any:
    """With flat inputs and outputs. Rebuilding a class, such as a cache, would be traced too."""
    root, spec = program.module_call_graph[0], program.call_spec
    inputs, outputs = (tuple(range(part.num_leaves)) for part in (spec.in_spec, spec.out_spec))
    signature = dataclasses.replace(
        root.signature,
        in_spec=tree_structure((inputs, {})),
        out_spec=tree_structure(outputs),
        forward_arg_names=None,
    )
    program = copy.copy(program)
    program._module_call_graph = [dataclasses.replace(root, signature=signature)]
    program.example_inputs = None
    return program


def _blocks_without_gradient(root: Any) -> list[Any]:
    block = torch.ops.higher_order.wrap_with_set_grad_enabled
    return [
        getattr(module, node.args[1].target)
        for module in root.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.find_nodes(op="call_function", target=block)
        if not node.args[0]
    ]


def _with_detaches(program: Any) -> Any:
    """Spells out what `torch.no_grad()` blocks mean, which decomposing would forget."""
    if not _blocks_without_gradient(program.graph_module):
        return program
    program = copy.copy(program)
    program._graph_module = copy.deepcopy(program.graph_module)
    for block in _blocks_without_gradient(program.graph_module):
        for module in block.modules():
            for node in list(module.graph.nodes):
                if _is_in_place(node) and node.meta["val"].is_floating_point():
                    _keep_gradient(node)
            module.recompile()
        _detach_results(block.graph)
        block.recompile()
    return program


def _is_in_place(node: Any) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None or len(schema.returns) != 1 or not node.args:
        return False
    return bool(schema.arguments[0].is_write and schema.returns[0].alias_info)


def _call(beside: Any, overload: Any, *args: Any) -> Any:
    node = beside.graph.call_function(overload, args)
    node.meta.update(beside.meta)
    return node


def _keep_gradient(node: Any) -> None:
    """A write in such a block changes a tensor's value, and leaves its gradient as it was."""
    tensor, following = node.args[0], node.next
    with node.graph.inserting_before(node):
        zero = _call(node, aten.sub.Tensor, tensor, _call(node, aten.detach.default, tensor))
        is_nan = _call(node, aten.isnan.default, zero)
        zero = _call(node, aten.masked_fill.Scalar, zero, is_nan, 0)
    with node.graph.inserting_before(following):
        value = _call(node, aten.add.Tensor, _call(node, aten.detach.default, node), zero)
        _call(node, aten.copy_.default, node, value)


def _detach_results(graph: Any) -> None:
    output = graph.output_node()
    for result in output.all_input_nodes:
        source = result
        while _is_in_place(source):
            source = source.args[0]
        if source.op != "placeholder" and isinstance(result.meta.get("val"), torch.Tensor):
            with graph.inserting_before(output):
                output.replace_input_with(result, _call(result, aten.detach.default, result))
