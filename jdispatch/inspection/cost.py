"""`cost`: the FLOPs and bytes of a function, summed over its jaxpr."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from jdispatch.base import compat
from jdispatch.base.tracebacks import boundary
from jdispatch.inspection.program import Block, Node, Reader, Site, device_of, over_arrays
from jdispatch.primitive.tracing import trace_kernel
from jdispatch.registry.interfaces import Cost
from jdispatch.schema import split_arguments

_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "pvary", "name"}
_SELECTIONS = {"slice", "dynamic_slice", "gather", "get"}
_MOVES = {
    "transpose", "rev", "concatenate", "stack", "split", "unstack", "tile", "pad", "iota", "copy",
    "convert_element_type", "bitcast_convert_type", "dynamic_update_slice", "scatter", "swap",
    "device_put", "reshard", "sharding_constraint",
}  # fmt: skip


@boundary
def cost(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Cost:
    """The work of `fn(*args, **kwargs)` on one device. Runs nothing; arrays may be abstract.

    A `cond` counts as its dearest branch, and a `while_loop` as one iteration.
    """
    flat, arrays = over_arrays(fn, args, kwargs)
    reader = Reader(compat.lowering_platform(device_of(arrays)))
    return _total(reader.read(jax.make_jaxpr(flat)(*arrays)))


def site_cost(site: Site) -> Cost:
    """By the operator's cost model, or else with the FLOPs of its catch-all."""
    if site.seen is None:
        return _total(site.body or ())
    table, seen = site.call.entry.read(), site.seen
    traffic = _bytes(jax.tree.leaves((seen.arguments, seen.results)))
    if model := table.interfaces.get(Cost):
        args, kwargs = split_arguments(table.schema, seen.arguments)
        found = model(*args, **kwargs)
        if not isinstance(found, Cost):
            flops: Any = found if jax.export.is_symbolic_dim(found) else int(found)
            found = Cost(flops, traffic)
        return found * site.mapped_count
    if table.reference:
        types = tuple(ShapedArray(x.shape, x.dtype, x.weak_type) for x in site.operand_types)
        jaxpr = trace_kernel(site.unmapped, table.reference, types).jaxpr
        flops = _total(Reader(seen.platform, site.axes).read(jaxpr)).flops
        return Cost(flops, traffic) * site.mapped_count
    return Cost(_total(site.body or ()).flops, traffic * site.mapped_count)


def _total(nodes: Sequence[Node]) -> Cost:
    return sum(map(_cost, nodes), Cost())


def _cost(node: Node) -> Cost:
    if isinstance(node, Site):
        return site_cost(node)
    if isinstance(node, Block):
        return functools.reduce(_dearer, map(_total, node.branches)) * node.times
    name = node.primitive.name
    operands, results = ([var.aval for var in side] for side in (node.invars, node.outvars))
    if name in _VIEWS:
        return Cost()
    if name in _SELECTIONS:
        return Cost(0, 2 * _bytes(results))
    flops = 0 if name in _MOVES else _flops(node, _arrays(operands), _arrays(results))
    return Cost(flops, _bytes([*operands, *results]))


def _dearer(a: Cost, b: Cost) -> Cost:
    return Cost(jax.core.max_dim(a.flops, b.flops), jax.core.max_dim(a.bytes, b.bytes))


def _flops(eqn: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Two for each multiply-add of a product, and otherwise one for each element."""
    name, params = eqn.primitive.name, eqn.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in contracted)
    if name == "conv_general_dilated":
        _, *window = params["dimension_numbers"].rhs_spec
        taps = math.prod(operands[1].shape[axis] for axis in window)
        return 2 * results[0].size * taps // math.prod(params["lhs_dilation"])
    if name.startswith("reduce_window"):
        return results[0].size * math.prod(params["window_dimensions"])
    if name.startswith("scatter"):
        return operands[-1].size
    return functools.reduce(jax.core.max_dim, (x.size for x in (*operands, *results)), 0)


def _arrays(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if isinstance(x, ShapedArray | jax.ShapeDtypeStruct)]


def _bytes(values: Iterable[Any]) -> Any:
    return sum(x.size * x.dtype.itemsize for x in _arrays(values))
