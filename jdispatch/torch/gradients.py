"""Spells out in an exported graph where gradients stop, which decomposing it would forget.

Decomposing replaces writes by new values and treats `detach` as one more view. So afterwards a
`no_grad` block is gone, and a write through a detached tensor has cut the gradient of the other.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from jdispatch.foreign.torch import internals
from jdispatch.foreign.torch.internals import pytree, schema_of
from jdispatch.torch.lost_functions import mark_lost_functions
from jdispatch.torch.markers import REGRADED
from jdispatch.torch.nodes import (
    all_nodes,
    arguments_of,
    attribute_of,
    graphs_in,
    insert,
    is_inexact,
)

aten = torch.ops.aten
_GRAD_BLOCK = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST_BLOCK = torch.ops.higher_order.wrap_with_autocast


def with_explicit_gradients(program: Any, has_functions: bool) -> Any:
    """With `has_functions`, the top graph has its autograd functions marked already."""
    program = internals.with_own_graph(program)
    inferred = [node.meta["val"].is_inference() for node in _computed(program.graph_module)]
    for module in graphs_in(program.graph_module):
        frozen = _inline_blocks(module.graph)
        if not all(inferred):  # Or the export itself ran in inference mode.
            frozen |= {node for node in _computed(module) if node.meta["val"].is_inference()}
        if not (has_functions and module is program.graph_module):
            mark_lost_functions(module.graph, frozen)
        _detach_results(module.graph, frozen)
        _keep_gradients_of_written(module.graph, frozen)
        module.recompile()
    return program


def _computed(module: Any) -> Iterator[Node]:
    """The nodes that compute new floats."""
    for node in all_nodes(module):
        schema = schema_of(node.target)
        if schema and is_inexact(node) and not schema.returns[0].alias_info:
            yield node


def _inline_blocks(graph: Any) -> set[Node]:
    """Puts the contents of each `with` block in its place. Returns those without gradients."""
    frozen: set[Node] = set()
    pending = list(graph.nodes)
    while pending:
        block = pending.pop()
        if block.target not in (_GRAD_BLOCK, _AUTOCAST_BLOCK):
            continue
        count = 1 if block.target is _GRAD_BLOCK else 4
        settings, (body, *operands) = block.args[:count], block.args[count:]
        if block.target is _AUTOCAST_BLOCK:
            opened = insert(block, None, internals.enter_autocast, *settings)
            insert(block.next, None, internals.exit_autocast, opened)
        inner = attribute_of(body).graph
        copies = dict(zip(inner.find_nodes(op="placeholder"), operands))
        with graph.inserting_before(block):
            results = graph.graph_copy(inner, copies)
        added = [copy for node, copy in copies.items() if node.op != "placeholder"]
        for node in added:
            if node.op == "get_attr":
                node.target = f"{body.target}.{node.target}"
        if not settings[0] if block.target is _GRAD_BLOCK else block in frozen:
            frozen.update(added)
        pending += added
        if isinstance(results, Node):
            block.replace_all_uses_with(results)
        for pick in list(block.users):
            pick.replace_all_uses_with(results[pick.args[1]])
            graph.erase_node(pick)
        graph.erase_node(block)
        if not body.users:
            graph.erase_node(body)
    return frozen


def _detach_results(graph: Any, frozen: set[Node]) -> None:
    """Detaches what `detach_` is called on, and each frozen node's value where it is next used."""
    detached: dict[Node, Node] = {}
    same: dict[Node, Node] = {}
    for node in list(graph.nodes):
        for operand in node.all_input_nodes:
            value = same.get(operand, operand)
            while value in detached:
                value = detached[value]
            if value in frozen and node not in frozen and is_inexact(value):
                detached[value] = value = insert(node, value, aten.detach.default, value)
            node.replace_input_with(operand, value)
        if node.target is aten.detach_.default:
            node.target, detached[node.args[0]] = aten.detach.default, node
        elif node in frozen and (found := _source(node)) and found[1]:
            # The export names the result of an idle `x.float()` wherever the code goes on with `x`.
            same[node] = found[0]


def _source(node: Node) -> tuple[Node, bool] | None:
    """The node whose memory this one's value lies in, and whether it is the very same tensor."""
    if node.target is operator.getitem:
        found = _source(node.args[0])
        return found and (found[0], False)
    schema = schema_of(node.target)
    if schema is None or len(schema.returns) != 1:
        return None
    if schema.is_mutable:
        written = _written(node)
        return (written[0], True) if written and schema.returns[0].alias_info else None
    first = node.args[0] if node.args else None
    if not isinstance(first, Node) or not is_inexact(first):
        return None
    if not internals.is_composite(node.target):
        return (first, False) if schema.returns[0].alias_info else None
    value, given = node.meta.get("val"), first.meta["val"]
    if not schema.returns[0].alias_info and str(getattr(value, "shape", "")) != str(given.shape):
        return None
    # Whether a composite copies depends on its arguments, so it is asked.
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    with given.fake_mode, torch.no_grad():
        results = pytree.tree_leaves(node.target(*args, **kwargs))
    if any(internals.storage_of(x) == internals.storage_of(given) for x in results):
        return first, results[0] is given and isinstance(value, torch.Tensor)
    return None


def _root(node: Node) -> Node:
    """The tensor that `node` is a view of, with the gradient that it has."""
    while node.target is not aten.detach.default and (found := _source(node)):
        node = found[0]
    return node


def _written(node: Node) -> list[Node]:
    schema = schema_of(node.target)
    if schema is None or not schema.is_mutable:
        return []
    given = arguments_of(node)
    values = pytree.tree_leaves([given.get(a.name) for a in schema.arguments if a.is_write])
    return [value for value in values if isinstance(value, Node)]


def _keep_gradients_of_written(graph: Any, frozen: set[Node]) -> None:
    """A write changes a tensor's value but not its gradient if it is frozen, or made through a
    tensor that `detach` links to it. Such linked tensors get memory of their own."""
    links: list[Node] = []
    roots: dict[Node, Node] = {}
    parted: dict[Node, None] = {}

    def share(root: Node, before: Node, came_by: Node | None) -> None:
        for link in links:
            if link not in roots:
                roots[link] = _root(link.args[0])
            if link is not came_by and root in (link, roots[link]):
                old, new = (link.args[0], link) if root is link else (link, link.args[0])
                _rewrite(before, old, new, old)
                parted[link] = None
                share(roots[link] if root is link else link, before, link)

    for node in list(graph.nodes):
        if node.target is aten.detach.default and is_inexact(node):
            links.append(node)
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            continue
        following = node.next
        for tensor in filter(is_inexact, _written(node)):
            root = _root(tensor)
            if node in frozen and root not in frozen:
                _rewrite(
                    following, tensor, tensor, insert(node, tensor, aten.clone.default, tensor)
                )
            share(root, following, None)
    for link in parted:
        link.args = (insert(link, link, aten.detach.default, link.args[0]),)
        link.target = aten.clone.default


def _rewrite(before: Node, tensor: Node, value: Node, like: Node) -> None:
    """Gives `tensor` the value of `value` and the gradient of `like`."""
    insert(
        before, tensor, aten.copy_.default, tensor, insert(before, tensor, REGRADED, value, like)
    )
