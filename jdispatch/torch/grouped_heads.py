"""Lets attention share keys and values among heads, where a graph has copied them for each."""

from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
_RESHAPES = aten.reshape.default, aten.view.default, aten._unsafe_view.default


def share_heads(graph: Any) -> None:
    """The copies of a long cache cost more than the attention that reads them."""
    attention = aten.scaled_dot_product_attention.default
    for node in graph.find_nodes(op="call_function", target=attention):
        query, *copies = node.args[:3]
        shared = [_before_repeating(copy, query) for copy in copies]
        if len(shared) == 2 and all(shared):
            node.args = query, *shared, *node.args[3:]
            node.kwargs = {**node.kwargs, "enable_gqa": True}


def _before_repeating(node: Node, query: Node) -> Node | None:
    """`x`, if `node` is `x[:, :, None].expand(b, h, copies, n, d).reshape(b, h * copies, n, d)`."""
    source, shapes = node, [_shape(node)]
    for targets in (_RESHAPES, (aten.expand.default,), (aten.unsqueeze.default,)):
        if source.target not in targets:
            return None
        source = source.args[0]
        while source.target in (aten.clone.default, aten.slice.Tensor, aten.alias.default):
            if _shape(source) != _shape(source.args[0]):
                break
            source = source.args[0]
        shapes.append(_shape(source))
    if list(map(len, shapes)) != [4, 5, 5, 4] or len(_shape(query)) != 4:
        return None
    merged, expanded, spaced, (batch, heads, *rest) = shapes
    is_repeated = spaced == [batch, heads, "1", *rest] == [*expanded[:2], "1", *expanded[3:]]
    return source if is_repeated and merged == [batch, _shape(query)[1], *rest] else None


def _shape(node: Node) -> list[str]:
    """As text, since comparing symbolic sizes would make the export assume the outcome."""
    return list(map(str, node.meta["val"].shape))
