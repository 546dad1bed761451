"""`accelerate` and `route`: operators for programs that were written without them."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import Primitive

import jdispatch.rewriting  # noqa: F401
from jdispatch.base import compat
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import ArgumentError, RegistrationError
from jdispatch.primitive import carrier
from jdispatch.primitive.call import OperatorPrimitive, Settings
from jdispatch.registry import routes
from jdispatch.registry.kernel import as_platform
from jdispatch.registry.objects import is_handle
from jdispatch.registry.origin import Origin
from jdispatch.schema import describe

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")


@boundary
def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, with operators in place of its slow JAX operations and its small loops compiled.

    Arrays among the arguments are traced, as by `jax.jit`; the others reach `fn` as they are. The
    result goes inside or outside `jit`, `grad` and `vmap`.
    """
    if not callable(fn):
        raise ArgumentError(f"accelerate takes a function, not {describe(fn)}")

    def run(frame: _Frame, arrays: Sequence[Any]) -> Any:
        def body(arrays: Sequence[Any]) -> Any:
            args, kwargs = arguments = frame.fill(arrays)
            before = _nodes(arguments)
            results = fn(*args, **kwargs)
            return _Frame.split((results, _assigned(before, _nodes(arguments))))

        # JAX's errors then name `fn` and its line.
        vars(body).update(__signature__=inspect.signature(body), __wrapped__=fn)
        return carrier.carried(body, carrier.Mark(Settings.current()))(arrays)

    run.__name__ = run.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    jitted = jax.jit(run, inline=compat.inline_when_traced)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        if compat.disable_jit.value:
            return fn(*args, **kwargs)
        frame, arrays = _Frame.split((args, kwargs))
        frame, arrays = (jitted if frame.is_reusable else run)(frame, arrays)
        results, assigned = frame.fill(arrays)
        if assigned:
            holders = _nodes((args, kwargs))
            for path, value in assigned:
                setattr(holders[path.keys[:-1]], path.keys[-1].name, value)
        return results

    return accelerated


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Frame:
    """A pytree without its arrays."""

    tree: Any
    others: tuple[tuple[int, Any, Any], ...]
    """Each other leaf's index, what tells it from equal values such as 1 and 1.0, and the leaf."""

    @classmethod
    def split(cls, value: Any) -> tuple["_Frame", list[Any]]:
        leaves, tree = jax.tree.flatten(value, is_handle)
        arrays, others = [], []
        for index, leaf in enumerate(leaves):
            if _is_array(leaf):
                arrays.append(leaf)
            else:
                is_number = isinstance(leaf, float | complex | np.generic)
                others.append((index, repr(leaf) if is_number else type(leaf), leaf))
        return cls(tree, tuple(others)), arrays

    def fill(self, arrays: Sequence[Any]) -> Any:
        if not self.others:
            return self.tree.unflatten(arrays)
        others, supply = {index: leaf for index, _, leaf in self.others}, iter(arrays)
        count = self.tree.num_leaves
        return self.tree.unflatten(
            [others[i] if i in others else next(supply) for i in range(count)]
        )

    @property
    def is_reusable(self) -> bool:
        """Whether equal frames mean the same, as they don't with an object that can change."""
        return not any(_can_change(leaf) for _, _, leaf in self.others)


def _can_change(leaf: Any) -> bool:
    """Functions and classes count as fixed, as they do for `jax.jit`. Other callables don't."""
    if isinstance(leaf, types.MethodType):
        return _can_change(leaf.__self__)
    if isinstance(leaf, functools.partial):
        return any(map(_can_change, (leaf.func, *leaf.args, *leaf.keywords.values())))
    if leaf is None or (callable(leaf) and hasattr(leaf, "__name__")):
        return False
    return type(leaf).__hash__ in (None, object.__hash__)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUmM"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref)


def _nodes(tree: Any) -> dict[Any, Any]:
    """Each container and leaf of a pytree, by its path."""
    found: dict[Any, Any] = {}

    def note(path: Any, node: Any) -> bool:
        found[path] = node
        return is_handle(node)

    jax.tree.flatten_with_path(tree, note, is_leaf_takes_path=True)
    return found


def _assigned(before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple["_Path", Any]]:
    """The arrays that were assigned to attributes, which is how Flax's NNX keeps its state."""
    return [
        (_Path(path), new)
        for path, new in after.items()
        if path in before and new is not before[path] and _is_array(before[path])
        if isinstance(path[-1], jax.tree_util.GetAttrKey) and after[path[:-1]] is before[path[:-1]]
    ]


@dataclasses.dataclass(frozen=True)
class _Path:
    keys: tuple[Any, ...]


@boundary
def route(primitive: Primitive | str, platform: str | None = None) -> Callable[[F], F]:
    """A decorator that gives a JAX primitive, such as `jax.lax.sort_p`, to operators.

    In an accelerated program, `fn(*operands, **params)` stands in for each equation of the
    primitive. It returns the equation's results, or `NotImplemented` to leave it alone. If it
    declares the keyword `site`, that leads to the equation's neighbours.

    Args:
        primitive: The primitive, or its name.
        platform: "cpu", "gpu", "cuda", "rocm" or "tpu"; `None` for any.
    """
    _name_of(primitive)
    return boundary(functools.partial(add_route, primitive, as_platform(platform), None))


def add_route(primitive: Primitive | str, platform: str | None, owner: object, fn: Any) -> Any:
    name = _name_of(primitive)
    if not callable(fn):
        raise RegistrationError(f"a route of `{name}` is a function, not {describe(fn)}")
    routes.add(routes.Route(name, fn, Origin.of_caller(), platform, owner))
    return fn


def _name_of(primitive: Any) -> str:
    if isinstance(primitive, OperatorPrimitive):
        raise RegistrationError(f"{primitive} is an operator; give it a kernel in place of a route")
    if not isinstance(primitive, Primitive | str):
        raise RegistrationError(
            f"`route` takes a JAX primitive, as in `@jd.route(jax.lax.sort_p)`, not "
            f"{describe(primitive)}; `jax.make_jaxpr` shows those of a function"
        )
    return primitive.strip() if isinstance(primitive, str) else primitive.name
