"""Questions about the nodes of PyTorch's graphs, and edits to them."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from jdispatch.foreign.torch.internals import pytree, schema_of


def name_of(overload: Any) -> str:
    schema = schema_of(overload)
    return f"{schema.name}.{schema.overload_name}".rstrip(".")


def is_inexact(value: Any) -> bool:
    """Whether this is a floating-point or complex tensor, or a node that computes one."""
    value = value.meta.get("val") if isinstance(value, Node) else value
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def tensors_of(*nodes: Node) -> list[torch.Tensor]:
    """The fake tensors that stood for the nodes' values in the export."""
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def arguments_of(node: Node) -> dict[str, Any]:
    """By name, the arguments that a call of an operator spells out."""
    names = (argument.name for argument in schema_of(node.target).arguments)
    return {**dict(zip(names, node.args)), **node.kwargs}


def attribute_of(node: Node) -> Any:
    """What a `get_attr` node reads."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def graphs_in(module: Any) -> Iterator[Any]:
    """`module`, then each graph that it calls, such as a branch. Each may be edited in its turn."""
    yield module
    called = dict.fromkeys(map(attribute_of, module.graph.find_nodes(op="get_attr")))
    for inner in called:
        if isinstance(inner, torch.fx.GraphModule):
            yield from graphs_in(inner)


def all_nodes(module: Any) -> Iterator[Node]:
    return (node for inner in graphs_in(module) for node in inner.graph.nodes)


def uses_default_dtype(node: Node) -> bool:
    """Whether the node makes floats with nothing to say how wide, as `ones(3)` and `ids / 2` do."""
    if schema_of(node.target) is None or node.target.namespace != "aten" or not is_inexact(node):
        return False
    has_dtype = any(isinstance(x, torch.dtype) for x in arguments_of(node).values())
    has_floats = any(map(is_inexact, tensors_of(*node.all_input_nodes)))
    return not (has_dtype or has_floats or "float_power" in name_of(node.target))


def draws(node: Node) -> bool:
    """Whether the node draws random numbers. Attention and dropout are tagged even if idle."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = {a.name: a.default_value for a in schema_of(node.target).arguments} | arguments_of(node)
    return given.get("dropout_p") != 0 and given.get("train") is not False


def insert(before: Node, like: Node | None, target: Any, *args: Any) -> Node:
    """Adds a call whose value has the type of that of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta.update(like.meta if like else {})
    return node
