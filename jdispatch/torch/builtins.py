"""What a graph calls besides operators: arithmetic on sizes, assertions and control flow."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.core import max_dim, min_dim

from jdispatch.errors import ShapeError
from jdispatch.foreign.torch.internals import SIZE_FUNCTIONS
from jdispatch.torch.graph import Check, Graph
from jdispatch.torch.markers import REGRADED
from jdispatch_kernels.aten.gradients import with_gradient_of

_aten, _higher_order = torch.ops.aten, torch.ops.higher_order


def _extreme(of_numbers: Callable[..., Any], of_symbols: Callable[..., Any]) -> Callable[..., Any]:
    def pick(a: Any, b: Any) -> Any:
        is_symbolic = jax.export.is_symbolic_dim(a) or jax.export.is_symbolic_dim(b)
        return (of_symbols if is_symbolic else of_numbers)(a, b)

    return pick


def _assert(holds: Any, text: str) -> None:
    if not holds:
        raise ShapeError(text)


def _assert_value(holds: Any, text: str = "an assertion on a tensor's value failed") -> Check:
    return Check(holds.astype(bool), text)


def _assert_solved(info: Any, name: str, *, is_matrix: bool) -> Check:
    return Check(info == 0, f"{name}: the matrix is singular, or its factorization failed")


def _cond(predicate: Any, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, bool):
        return (if_true if predicate else if_false).run(*operands)
    # The operands are closed over, so that sizes among them stay Python numbers.
    branches = (lambda graph=graph: graph(*operands) for graph in (if_true, if_false))
    return jax.lax.cond(predicate.reshape(()), *branches)


def _while_loop(test: Graph, body: Graph, start: Sequence[Any], others: Sequence[Any]) -> Any:
    return jax.lax.while_loop(
        lambda carry: jnp.reshape(jax.tree.leaves(test(*carry, *others))[0], ()),
        lambda carry: tuple(body(*carry, *others)),
        tuple(start),
    )


def _scan(body: Graph, start: Sequence[Any], xs: Sequence[Any], others: Sequence[Any]) -> Any:
    def step(carry: Sequence[Any], x: Sequence[Any]) -> Any:
        results = list(body(*carry, *x, *others))
        return results[: len(carry)], results[len(carry) :]

    carry, ys = jax.lax.scan(step, list(start), list(xs))
    return *carry, *ys


_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ lshift "
    "rshift getitem"
)

BUILTINS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS.split()},
    **SIZE_FUNCTIONS,
    **{fn: fn for fn in (math.ceil, math.floor, math.trunc, math.pow, round)},
    torch.sym_float: float,
    torch.sym_int: int,
    torch.sym_not: operator.not_,
    torch.sym_sum: sum,
    torch.sym_max: _extreme(max, max_dim),
    torch.sym_min: _extreme(min, min_dim),
    torch.sym_ite: lambda condition, a, b: a if condition else b,
    _aten._assert_scalar.default: _assert,
    _aten._assert_async.default: _assert_value,
    _aten._assert_async.msg: _assert_value,
    _aten._linalg_check_errors.default: _assert_solved,
    _aten._print.default: lambda text: jax.debug.print("{}", text, ordered=True),
    REGRADED: with_gradient_of,
    _higher_order.cond: _cond,
    _higher_order.while_loop: _while_loop,
    _higher_order.scan: _scan,
    _higher_order.map_impl: lambda body, xs, others: _scan(body, (), xs, others),
}

# Hints for compilers.
IGNORED = {
    _aten._assert_tensor_metadata.default,
    _aten.sym_constrain_range.default,
    _aten.sym_constrain_range_for_size.default,
}
