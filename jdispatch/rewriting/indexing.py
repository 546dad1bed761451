"""Equations in index notation, in which the order and the number of axes no longer matter.

Each axis of a value gets a label, as in `einsum`, and one of size 1 gets none. Transposes,
broadcasts and the like then only rename labels, and `vmap` only adds some.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jdispatch.rewriting.graph import Site, Value
from jdispatch.rewriting.splicing import either_p


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    size: Any


Labels = tuple[Label | None, ...]
Term = tuple[Value, Labels]

COMMUTATIVE = frozenset({"add", "mul", "max", "min", "and", "or", "xor", "eq", "ne", "dot_general"})
_ELEMENTWISE = (COMMUTATIVE - {"dot_general"}) | {
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bessel_i0e", "bessel_i1e",
    "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "cos", "cosh", "digamma",
    "div", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag",
    "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "neg",
    "nextafter", "not", "pow", "real", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt",
    "stop_gradient", "sub", "tan", "tanh",
}  # fmt: skip
_REDUCTIONS = frozenset(
    {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}
)
_UNCHANGED_BY = {"and": True, "or": False, "sub": 0}
"""The constant that makes an operation return its other operand, bit for bit."""


@dataclasses.dataclass(frozen=True)
class Node:
    """What an equation computes, for given labels of its result."""

    operands: Sequence[Term]
    params: Mapping[str, Any]
    """Those that the labels don't stand for."""
    summed: tuple[Label, ...] = ()
    """The labels that it runs over."""
    fixed: Labels = ()
    """The labels that must correspond one to one with those of the equation that it matches."""
    is_rigid: bool = False
    """Whether it has no index notation, and matches only an equation of the very same types."""


def fresh(shape: Sequence[Any]) -> Labels:
    return tuple(None if size == 1 else Label(size) for size in shape)


def kind(site: Site) -> str:
    """The primitive's name, with synonyms merged."""
    if _is_square(site):
        return "mul"
    return "add" if site.primitive == "add_any" else site.primitive


def _is_square(site: Site) -> bool:
    return site.primitive == "square" or (site.primitive == "integer_pow" and site.params["y"] == 2)


def viewed(site: Site, early: bool) -> Value | None:
    """The operand whose elements the equation only repeats or moves, if that is all it does."""
    name, operands = site.primitive, site.operands
    if name in ("transpose", "broadcast_in_dim", "copy", "pvary"):
        return operands[0]
    if name == "integer_pow" and site.params["y"] == 1:
        return operands[0]
    if name == either_p.name:
        return operands[1]
    if name == "stop_gradient":
        return None if early else operands[0]
    if name == "convert_element_type":
        return operands[0] if operands[0].dtype == site.results[0].dtype else None
    if name in ("squeeze", "reshape") or name in _REDUCTIONS:
        before, after = ([n for n in x.shape if n != 1] for x in (operands[0], site.results[0]))
        is_reordered = name == "reshape" and site.params["dimensions"]
        return operands[0] if before == after and not is_reordered else None
    if name in _UNCHANGED_BY and (name == "sub" or site.results[0].dtype == bool):
        for value, other in (operands, operands[::-1])[: 1 if name == "sub" else 2]:
            if other.number is not None and repr(other.number) == repr(
                other.dtype.type(_UNCHANGED_BY[name]).item()
            ):
                # A pattern may have an array where the program has two numbers.
                return value if value.number is None else None
    return None


def base(value: Value, labels: Labels, early: bool) -> Term:
    """The value that `value` is a view of, with its labels."""
    while (site := value.producer) and (operand := viewed(site, early)):
        if site.primitive == "transpose":
            order = list(site.params["permutation"])
            labels = tuple(labels[order.index(axis)] for axis in range(len(order)))
        elif site.primitive == "broadcast_in_dim":
            labels = _spread(operand, [labels[a] for a in site.params["broadcast_dimensions"]])
        elif site.primitive in _UNCHANGED_BY:
            labels = _spread(operand, labels)
        else:
            supply = filter(None, labels)
            labels = tuple(None if size == 1 else next(supply) for size in operand.shape)
        value = operand
    return value, labels


def _spread(operand: Value, labels: Sequence[Label | None]) -> Labels:
    return tuple(None if size == 1 else label for size, label in zip(operand.shape, labels))


def node(site: Site, labels: Labels) -> Node:
    name, params, operands = kind(site), site.params, site.operands
    if _is_square(site):
        return Node([(operands[0], labels)] * 2, {})
    if name in _ELEMENTWISE:
        kept = {k: v for k, v in params.items() if k in ("y", "accuracy", "rounding_method")}
        return Node([(x, _spread(x, labels)) for x in operands], kept)
    if name in _REDUCTIONS:
        own, supply = fresh(operands[0].shape), iter(labels)
        inner = tuple(x if axis in params["axes"] else next(supply) for axis, x in enumerate(own))
        return Node([(operands[0], inner)], {}, _of(own, params["axes"]))
    if name == "dot_general":
        return _product(site, labels)
    if name == "iota":
        return Node([], {}, fixed=_of(labels, [params["dimension"]]))
    if name == "gather" and (picked := _pick(site, labels)):
        return picked
    if name == "scatter-add" and (put := _put(site, labels)):
        return put
    terms = [(x, fresh(x.shape)) for x in operands]
    fixed = tuple(filter(None, (*labels, *(label for _, own in terms for label in own))))
    return Node(terms, params, fixed=fixed, is_rigid=True)


def _of(labels: Labels, axes: Sequence[int]) -> tuple[Label, ...]:
    return tuple(filter(None, (labels[axis] for axis in axes)))


def _product(site: Site, labels: Labels) -> Node:
    contracted, batched = site.params["dimension_numbers"]
    summed = fresh([site.operands[0].shape[axis] for axis in contracted[0]])
    supply, terms = iter(labels[len(batched[0]) :]), []
    for operand, inner, outer in zip(site.operands, contracted, batched):
        known = {**dict(zip(inner, summed)), **dict(zip(outer, labels))}
        own = tuple(known[axis] if axis in known else next(supply) for axis in range(operand.ndim))
        terms.append((operand, own))
    return Node(terms, {"precision": site.params["precision"]}, tuple(filter(None, summed)))


def _pick(site: Site, labels: Labels) -> Node | None:
    """A gather of single elements along one axis, as `take` and `take_along_axis` make."""
    (x, indices), params = site.operands, site.params
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    if len(numbers.start_index_map) != 1:
        return None
    (axis,) = numbers.start_index_map
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    whole = set(range(x.ndim)) - set(numbers.operand_batching_dims) - {axis}
    if sizes[axis] != 1 or any(sizes[a] != x.shape[a] for a in whole):
        return None
    outer = [label for a, label in enumerate(labels) if a not in numbers.offset_dims]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    known = {own: outer[other] for own, other in pairs}
    kept = (a for a in range(x.ndim) if a not in dropped)
    known.update(zip(kept, (labels[a] for a in numbers.offset_dims)))
    (known[axis],) = fresh([x.shape[axis]])
    terms = [(x, tuple(map(known.get, range(x.ndim)))), (indices, (*outer, None))]
    rules = {"mode": params["mode"], "fill_value": repr(params["fill_value"])}
    return Node(terms, rules, tuple(filter(None, [known[axis]])))


def _put(site: Site, labels: Labels) -> Node | None:
    """The transpose of such a gather."""
    (x, indices, updates), numbers = site.operands, site.params["dimension_numbers"]
    if len(numbers.scatter_dims_to_operand_dims) != 1:
        return None
    (axis,) = numbers.scatter_dims_to_operand_dims
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    window = dict(zip(numbers.update_window_dims, (a for a in range(x.ndim) if a not in dropped)))
    if any(updates.shape[a] != (1 if b == axis else x.shape[b]) for a, b in window.items()):
        return None
    if any(x.shape[a] != 1 for a in numbers.inserted_window_dims if a != axis):
        return None
    batched = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    own = fresh(indices.shape[:-1])
    outer = [labels[batched[a]] if a in batched else label for a, label in enumerate(own)]
    supply = iter(outer)
    spread = [labels[window[a]] if a in window else next(supply) for a in range(updates.ndim)]
    terms = [(x, labels), (indices, (*outer, None)), (updates, _spread(updates, spread))]
    summed = _of(own, [a for a in range(len(own)) if a not in batched])
    return Node(terms, {"mode": site.params["mode"]}, summed, _of(labels, [axis]))


def is_plain(precision: Any) -> bool:
    """Whether a product's `precision` asks for nothing that a CPU would not do anyway."""
    return precision is None or (
        isinstance(precision, tuple) and all(isinstance(p, jax.lax.Precision) for p in precision)
    )
