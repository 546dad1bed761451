"""Works out with NumPy the values that depend on no input, such as a scale or a causal mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_LARGEST = 1 << 24
"""No value of more elements is worked out."""

# Only what NumPy and XLA compute to the same bits.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which.astype(np.intp), cases),
    **dict.fromkeys(("convert_element_type", "copy", "pvary", "stop_gradient"), lambda x: x),
}
FOLDABLE = frozenset({*_ELEMENTWISE, "broadcast_in_dim", "iota", "reshape", "squeeze", "transpose"})


def folded(eqn: Any, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The result of an equation, or `None`. Like the operands, it may have yet to be broadcast."""
    name, params, aval = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    kinds = [x.dtype.kind for x in operands]
    if not all(isinstance(size, int) for size in aval.shape) or "c" in (*kinds, aval.dtype.kind):
        return None
    if name in _ELEMENTWISE:
        is_inexact = any(kind in "fV" for kind in kinds)
        # XLA has rules of its own for these.
        if (name == "div" and not is_inexact) or (is_inexact and aval.dtype.kind in "iu"):
            return None
        if math.prod(np.broadcast_shapes(*(x.shape for x in operands))) > _LARGEST:
            return None
        with np.errstate(all="ignore"):
            return np.asarray(_ELEMENTWISE[name](*operands)).astype(aval.dtype)
    if name == "iota":
        axis = params["dimension"]
        if aval.shape[axis] > _LARGEST:
            return None
        return _placed(np.arange(aval.shape[axis]).astype(aval.dtype), [axis], aval.ndim)
    (x,), before = operands, eqn.invars[0].aval.shape
    if x.size == 1:
        return x.reshape(())
    if name == "transpose":
        return x.transpose(params["permutation"])
    if name == "broadcast_in_dim":
        return _placed(x, params["broadcast_dimensions"], aval.ndim)
    if params.get("dimensions") and name == "reshape":
        return None
    if [n for n in before if n != 1] == [n for n in aval.shape if n != 1]:
        sizes = (size for size, whole in zip(x.shape, before) if whole != 1)
        return x.reshape([1 if whole == 1 else next(sizes) for whole in aval.shape])
    return np.broadcast_to(x, before).reshape(aval.shape) if aval.size <= _LARGEST else None


def _placed(x: np.ndarray, axes: Sequence[int], rank: int) -> np.ndarray:
    sizes = dict(zip(axes, x.shape))
    return x.transpose(np.argsort(axes)).reshape([sizes.get(axis, 1) for axis in range(rank)])
