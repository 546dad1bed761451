"""JAX functions as PyTorch functions."""

import dataclasses
import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jdispatch.errors import ArgumentError
from jdispatch.foreign.torch import internals
from jdispatch.foreign.torch.internals import pytree
from jdispatch.foreign.torch.tensors import to_dtype, to_torch_dtype
from jdispatch.importing import is_double, narrowed
from jdispatch.schema import is_key
from jdispatch.torch.nodes import is_inexact

Tensors = Sequence[torch.Tensor]
_MOST_PROGRAMS = 512

# PyTorch's graphs hold no Python objects, so they name these. A key is never used twice, because
# `torch.compile` keeps graphs on disk.
_functions: "weakref.WeakValueDictionary[str, _Function]" = weakref.WeakValueDictionary()
_programs: "weakref.WeakValueDictionary[str, _Program]" = weakref.WeakValueDictionary()


def to_torch(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a PyTorch function of an operator or of any function that `jax.jit` can trace.

    Tensors among the arguments, at any depth, reach `fn` as JAX arrays on the same memory. Other
    arguments reach it as they are, and `fn` is traced once for each of their values. The result
    works with autograd, `torch.func`, `torch.vmap` and `torch.compile`.
    """
    if not callable(fn):
        raise ArgumentError(f"`to_torch` takes an operator or a JAX function, not {fn!r}")
    function = _Function(fn)

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _call_by_key(function.key, args, kwargs)
        return function(args, kwargs)

    run.__name__ = run.__qualname__ = getattr(fn, "__name__", "to_torch")
    run.__doc__ = fn.__doc__
    return run


@internals.traced_without_dynamo
def _call_by_key(key: str, args: Any, kwargs: Any) -> Any:
    return _functions[key](args, kwargs)


class _Function:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn, self.key = fn, uuid.uuid4().hex
        self._program = functools.lru_cache(_MOST_PROGRAMS)(self._new_program)
        _functions[self.key] = self

    def __call__(self, args: Any, kwargs: Any) -> Any:
        leaves, tree = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        others = tuple(None if isinstance(x, torch.Tensor) else _Static.of(x) for x in leaves)
        types = tuple((tuple(map(int, x.shape)), x.dtype) for x in tensors)
        program, results = self._program(tree, others, types)
        return results.unflatten(_apply(program, tensors))

    def _new_program(self, tree: Any, others: Sequence[Any], types: Any) -> tuple["_Program", Any]:
        found = []

        def flat(*arrays: Any) -> list[Any]:
            supply = iter(arrays)
            args, kwargs = tree.unflatten([next(supply) if x is None else x.value for x in others])
            results, structure = jax.tree.flatten(self._fn(*args, **kwargs))
            found.append(structure)
            return results

        # Doubles are never narrowed. With none among the tensors, JAX's own flag holds.
        x64 = jax.enable_x64.value or any(is_double(to_dtype(dtype)) for _, dtype in types)
        program = _Program(flat, x64)
        program.result_types(types)
        return program, found[0]


@dataclasses.dataclass(frozen=True)
class _Static:
    """An argument that is no tensor. 1, 1.0 and True differ, and so do 0.0 and -0.0."""

    value: Any
    spelling: Any

    @classmethod
    def of(cls, value: Any) -> "_Static":
        if isinstance(value, torch.SymInt | torch.SymFloat):
            value = int(value) if isinstance(value, torch.SymInt) else float(value)
        if type(value).__hash__ is None:
            raise ArgumentError(
                f"an argument of type `{type(value).__name__}` is no tensor and can't be hashed. "
                "Pass a tensor, or have the JAX function close over it"
            )
        value = to_dtype(value) if isinstance(value, torch.dtype) else value
        return cls(value, repr(value) if isinstance(value, float | complex) else type(value))


class _Program:
    """A JAX function of flat arrays, and those that are derived from it."""

    def __init__(self, fn: Callable[..., Sequence[Any]], x64: bool) -> None:
        self._fn, self._x64, self.key = jax.jit(fn), x64, uuid.uuid4().hex
        self._derived: dict[Any, Any] = {}
        _programs[self.key] = self

    def run(self, tensors: Tensors) -> list[torch.Tensor]:
        with jax.enable_x64(self._x64):
            # PyTorch may write to the tensors as soon as this returns.
            results = jax.block_until_ready(self._fn(*map(_to_jax, tensors)))
        taken = {tensor.data_ptr() for tensor in tensors}
        converted = []
        for result in map(torch.from_dlpack, results):
            converted.append(result.clone() if result.data_ptr() in taken else result)
            taken.add(result.data_ptr())
        return converted

    def result_types(self, types: Sequence[tuple[Any, torch.dtype]]) -> Sequence[Any]:
        with jax.enable_x64(self._x64):
            return self._fn.eval_shape(*(_struct(*type) for type in types))

    def _derive(self, key: Any, fn: Callable[..., Sequence[Any]]) -> "_Program":
        if key not in self._derived:
            self._derived[key] = _Program(fn, self._x64)
        return self._derived[key]

    def mapped(self, axes: tuple[int | None, ...]) -> "_Program":
        return self._derive(("vmap", axes), lambda *arrays: jax.vmap(self._fn, axes)(*arrays))

    def _restricted(self, point: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
        """From the operands at `moving` to the floating-point results, with all results beside."""

        def run(*values: Any) -> Any:
            results = self._fn(*(dict(enumerate(point)) | dict(zip(moving, values))).values())
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)], results

        return run

    def _vjp(self, point: Sequence[Any], moving: Sequence[int]) -> tuple[Any, Any]:
        variables = (point[index] for index in moving)
        return jax.vjp(self._restricted(point, moving), *variables, has_aux=True)[1:]

    def pushing(self, moving: tuple[int, ...]) -> "_Program":
        """From the operands and the tangents at `moving` to the floating results' tangents."""

        def push(*values: Any) -> Sequence[Any]:
            point, tangents = values[: -len(moving)], values[-len(moving) :]
            variables = tuple(point[index] for index in moving)
            return jax.jvp(self._restricted(point, moving), variables, tangents, has_aux=True)[1]

        return self._derive(("jvp", moving), push)

    def pulling(self, moving: tuple[int, ...], count: int) -> "_Program":
        """From the `count` operands and the floating results' cotangents to the gradients."""
        return self._derive(
            ("vjp", moving), lambda *xs: _pull(self._vjp(xs[:count], moving)[0], xs[count:])
        )

    def split(self, moving: tuple[int, ...], tensors: Tensors) -> "tuple[_Program, _Program, int]":
        """This program with what its VJP needs as further results, the VJP, and the number of true
        results. The VJP takes the operands, the further results and the cotangents."""
        types = tuple((tuple(map(int, x.shape)), x.dtype) for x in tensors)
        key = "split", moving, types
        if key not in self._derived:
            self._derived[key] = self._split(moving, types)
        return self._derived[key]

    def _split(self, moving: tuple[int, ...], types: Any) -> "tuple[_Program, _Program, int]":
        layout: list[Any] = []

        def forward(*point: Any) -> list[Any]:
            pull, results = self._vjp(point, moving)
            leaves, tree = jax.tree.flatten(pull)
            # A result that the VJP reads is saved apart, so that the caller may write to it.
            values, places = list(point), {id(value): place for place, value in enumerate(point)}
            for leaf in leaves:
                if isinstance(leaf, jax.core.Tracer) and id(leaf) not in places:
                    places[id(leaf)] = len(values)
                    values.append(jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf)
            layout[:] = tree, [_reader(leaf, places.get(id(leaf))) for leaf in leaves], len(values)
            return [*results, *values[len(point) :]]

        def backward(*values: Any) -> Sequence[Any]:
            tree, readers, count = layout
            return _pull(tree.unflatten([read(values) for read in readers]), values[count:])

        programs = _Program(forward, self._x64), _Program(backward, self._x64)
        programs[0].result_types(types)
        return *programs, len(self.result_types(types))


def _reader(leaf: Any, place: int | None) -> Callable[[Sequence[Any]], Any]:
    """Gets back a value that a VJP saved: a constant, or the one at `place`."""
    if place is None:
        return lambda values: leaf
    dtype = leaf.dtype
    if is_key(dtype):
        return lambda values: jax.random.wrap_key_data(values[place], dtype=dtype)
    return lambda values: values[place]


def _pull(pull: Callable[..., Any], cotangents: Sequence[Any]) -> list[Any]:
    """PyTorch's complex gradients are JAX's, conjugated."""
    return [gradient.conj() for gradient in pull([c.conj() for c in cotangents])]


def _struct(shape: Sequence[int], dtype: torch.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(to_dtype(dtype)))


def _to_jax(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.float32 and tensor.is_cpu and jax.default_backend() == "cpu":
        # `jit` takes NumPy's memory as it does DLPack's, in a fraction of the time.
        return tensor.numpy(force=True)
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.dtype in (torch.int64, torch.uint64) and not jax.enable_x64.value:
        array = narrowed("a tensor", tensor.numpy(force=True), to_dtype(tensor.dtype))
        tensor = torch.from_numpy(array).to(tensor.device)
    return jax.dlpack.from_dlpack(tensor)


_library = torch.library.Library("jdispatch", "FRAGMENT")
_library.define("run(Tensor[] tensors, str program) -> Tensor[]")
_library.impl("run", lambda tensors, key: _programs[key].run(tensors), "CompositeExplicitAutograd")


@torch.library.register_fake("jdispatch::run", lib=_library)
def _(tensors: Tensors, key: str) -> list[torch.Tensor]:
    types = _programs[key].result_types([(tuple(map(int, x.shape)), x.dtype) for x in tensors])
    device = tensors[0].device if tensors else "cpu"
    return [torch.empty(y.shape, dtype=to_torch_dtype(y.dtype), device=device) for y in types]


def _apply(program: _Program, tensors: Tensors) -> Sequence[torch.Tensor]:
    moving = tuple(index for index, tensor in enumerate(tensors) if tensor.requires_grad)
    is_recorded = bool(moving) and torch.is_grad_enabled()
    if internals.is_transforming() or (not is_recorded and internals.is_in_forward_mode()):
        return _Call.apply(program, None, *tensors)
    if not is_recorded:
        return _Call.forward(program, None, *tensors)
    split = program.split(moving, tensors)
    return _Call.apply(program, split, *tensors)[: split[2]]


class _Call(torch.autograd.Function):
    """With `split`, the first derivative reads what the forward pass saved."""

    @staticmethod
    def forward(program: _Program, split: Any, *tensors: torch.Tensor) -> Any:
        key = (split[0] if split else program).key
        return tuple(torch.ops.jdispatch.run.default(list(tensors), key))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Tensors) -> None:
        ctx.program, ctx.split, *tensors = inputs
        count = ctx.split[2] if ctx.split else len(outputs)
        ctx.floats = {
            i: (y.shape, y.dtype, y.device) for i, y in enumerate(outputs[:count]) if is_inexact(y)
        }
        ctx.counts = len(tensors), len(outputs)
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in ctx.floats))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *outputs[count:])
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        count, saved = ctx.counts[0], ctx.saved_tensors
        moving = tuple(i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        cotangents = [
            torch.zeros(shape, dtype=dtype, device=device) if given[i] is None else given[i]
            for i, (shape, dtype, device) in ctx.floats.items()
        ]
        if ctx.split and not torch.is_grad_enabled():
            found = _apply(ctx.split[1], [*saved, *cotangents])
        else:
            found = _apply(ctx.program.pulling(moving, count), [*saved[:count], *cotangents])
        gradients = dict(zip(moving, found))
        return None, None, *(gradients.get(index) for index in range(count))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> tuple[Any, ...]:
        given = {i: t for i, t in enumerate(tangents) if t is not None and is_inexact(t)}
        program = ctx.program.pushing(tuple(given))
        pushed = dict(zip(ctx.floats, _apply(program, [*ctx.saved_tensors, *given.values()])))
        return tuple(pushed.get(index) for index in range(ctx.counts[1]))

    @staticmethod
    def vmap(info: Any, axes: Any, program: _Program, split: None, *tensors: torch.Tensor) -> Any:
        results = tuple(_apply(program.mapped(tuple(axes[2:])), tensors))
        return results, (0,) * len(results)
