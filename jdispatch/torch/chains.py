"""Finds each convolution or linear layer, and the steps after it that may fold into it."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

from jdispatch.torch.fusion import HEADS, LINKS, run_chain
from jdispatch.torch.graph import Graph, Step, Variable, variables


def fuse(graph: Graph) -> Graph:
    """`graph`, with one step in place of each chain. It stands where the chain's last did."""
    readers: dict[Variable, list[Step | None]] = collections.defaultdict(list)
    for step in graph.steps:
        for variable in step.operands:
            readers[variable].append(step)
    for variable in variables(graph.outputs):
        readers[variable].append(None)
    writers = {step.result: step for step in graph.steps}
    replaced: dict[Variable, Step | None] = {}
    for head in (step for step in graph.steps if step.kind in HEADS):
        chain = [head]
        while len(found := readers[chain[-1].result]) == 1:
            if not found[0] or found[0].kind not in LINKS or found[0].result in replaced:
                break
            chain.append(found[0])
        replaced |= dict.fromkeys(step.result for step in chain)
        replaced[chain[-1].result] = _as_step(_transposition(head, writers), chain)
    steps = (replaced.get(step.result, step) for step in graph.steps)
    return dataclasses.replace(graph, steps=tuple(filter(None, steps)))


def _transposition(head: Step, writers: Mapping[Variable, Step]) -> Step | None:
    """The step that transposes the weight of an `addmm`, as in a decomposed `linear`."""
    source = writers.get(head.args[2]) if head.kind == "aten::addmm" else None
    if source and (source.kind, source.args[1:]) in [("aten::t", ()), ("aten::permute", ([1, 0],))]:
        return source
    return None


def _as_step(transposition: Step | None, chain: list[Step]) -> Step:
    steps = (*filter(None, [transposition]), *chain)
    inner = {step.result for step in steps}
    inputs = tuple(dict.fromkeys(v for step in steps for v in step.operands if v not in inner))
    graph = Graph(inputs, steps, chain[-1].result)
    return Step(chain[-1].result, "", functools.partial(run_chain, graph), inputs)
