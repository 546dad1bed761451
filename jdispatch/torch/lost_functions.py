"""Finds where an exported graph ran a `torch.autograd.Function`, whose `backward` it has lost.

All that is left of one is the Python stack that each node records.
"""

import inspect
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from jdispatch.torch.markers import FUNCTION, LOST
from jdispatch.torch.nodes import insert, is_inexact

aten = torch.ops.aten

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*\n(?: {4}(.*))?', re.MULTILINE)
_APPLY = re.compile(r"\b(_*[A-Z]\w*)\.apply\(")

_Lines = dict[tuple[str, int], str]


def mark_lost_functions(graph: Any, frozen: set[Node]) -> None:
    """Passes the results of each function through `FUNCTION`. `frozen` has no gradients."""
    lines = dict(_forward_lines(torch.autograd.Function))
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    names = {node: _function(node, lines) for node in nodes}
    for previous, node in itertools.pairwise(nodes):
        # A `no_grad` block in a function's `forward` is recorded as if it never ended.
        if node in frozen and not names[node]:
            names[node] = names[previous]
    for name, run in itertools.groupby(nodes, names.__getitem__):
        if name:
            _mark(list(run), name, frozen)


def _forward_lines(kind: Any) -> Iterator[tuple[tuple[str, int], str]]:
    """The place of each line in the `forward` of each loaded function, with the function's name."""
    for subclass in kind.__subclasses__():
        yield from _forward_lines(subclass)
        if code := getattr(inspect.unwrap(vars(subclass).get("forward", len)), "__code__", None):
            for _, _, line in code.co_lines():
                yield (code.co_filename, line), f"`{subclass.__name__}`"


def _function(node: Node, lines: _Lines) -> str:
    """What to call the function that made `node`; empty if none did."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return ""
    for file, line, _ in frames:
        if name := lines.get((file, int(line))):
            return name
    # The function's class need not be loaded, and one that returns its input leaves only a view.
    is_idle = node.target is aten.view_as.default and node.args[0] is node.args[1]
    is_view = is_idle or node.target is aten.view.default
    for _, _, source in frames if is_view else frames[:-1]:
        if applied := _APPLY.search(source):
            return f"`{applied[1]}`"
    file, line, source = frames[-1]
    if is_idle and ("view_as" not in source or "autograd_function" in file):
        return f"at {file}:{line}"
    return ""


def _mark(run: list[Node], name: str, frozen: set[Node]) -> None:
    inside, end = set(run), run[-1].next
    outputs = [node for node in run if is_inexact(node) and node.users.keys() - inside]
    read = dict.fromkeys(operand for node in run for operand in node.all_input_nodes)
    sources = [node for node in read if node not in inside and is_inexact(node)]
    if not (outputs and sources):
        return
    # Copies, since the function may write to them.
    inputs = [insert(run[0], node, aten.clone.default, node) for node in sources]
    frozen.update(copy for copy, node in zip(inputs, sources) if node in frozen)
    marked = insert(end, None, FUNCTION, outputs, inputs, [], name, LOST)
    for index, output in enumerate(outputs):
        picked = insert(end, output, operator.getitem, marked, index)
        for user in output.users.keys() - inside - {marked}:
            user.replace_input_with(output, picked)
