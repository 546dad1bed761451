"""Runs a convolution or a linear layer, and what folds into it, as one fused operator of `nn`.

Images go in and out through transposes to channels-last, which XLA cancels where two meet.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

import jdispatch as jd
from jdispatch.api.operators import entry_of
from jdispatch.importing.epilogue import ACTIVATIONS, IDENTITY, Activation, Epilogue
from jdispatch.primitive.autodiff.linear_map import jvp_where_perturbed
from jdispatch.primitive.avals import is_sharded
from jdispatch.primitive.tracing import equations
from jdispatch.torch.graph import Graph, Step, Variable, fill

Values = Mapping[Variable, Any]

_BATCH_NORM = "aten::_native_batch_norm_legit_no_training"
_ADD, _ARITHMETIC = "aten::add.Tensor", ("aten::add.Tensor", "aten::sub.Tensor", "aten::mul.Tensor")
_COPIES = "aten::clone", "aten::alias"
_ACTIVATIONS = "aten::relu", "aten::hardswish", "aten::hardtanh"
HEADS = "aten::linear", "aten::addmm", "aten::conv2d", "aten::convolution"
LINKS = _BATCH_NORM, "getitem", "aten::view", *_ARITHMETIC, *_COPIES, *_ACTIVATIONS
# A product of fewer multiplications does not repay compiling the kernels.
_LEAST_WORK = 1 << 19


def run_chain(chain: Graph, *arguments: Any) -> Any:
    """Derivatives are those of the steps as they stand, which keep what the fused one drops."""
    given = dict(zip(chain.inputs, arguments))
    arrays = {name: value for name, value in given.items() if isinstance(value, jax.Array)}
    every_result = dataclasses.replace(chain, outputs=[step.result for step in chain.steps])

    def with_arrays(values: Sequence[Any]) -> dict[Variable, Any]:
        return given | dict(zip(arrays, values))

    jaxpr, found = jax.make_jaxpr(
        lambda *values: every_result(*with_arrays(values).values()), return_shape=True
    )(*arrays.values())
    types = given | dict(zip(every_result.outputs, found))
    if not _may_fuse(jaxpr) or not isinstance(found[-1], jax.ShapeDtypeStruct):
        return chain(*arguments)
    if not _Product.start(chain.steps, types, types):
        return chain(*arguments)

    @jax.custom_jvp
    def fused(*values: Any) -> jax.Array:
        return _run(chain, with_arrays(values), types)

    @functools.partial(fused.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [None if isinstance(t, SymbolicZero) else t for t in tangents]
        results, slopes = jvp_where_perturbed(jaxpr_as_fun(jaxpr), primals, moving)
        return results[-1], slopes[-1]

    return fused(*arrays.values())


def _may_fuse(jaxpr: Any) -> bool:
    """All must be whole float32 arrays of known size, and no operator may have a user's kernel."""
    for aval in (*jaxpr.in_avals, *jaxpr.out_avals):
        is_known = all(isinstance(size, int) for size in aval.shape)
        if aval.dtype != jnp.float32 or is_sharded(aval) or not is_known:
            return False
    for eqn in equations(jaxpr.jaxpr):
        if op := jd.operator_of(eqn.primitive):
            table = entry_of(op).current()
            if [kernel.fn for kernel in table.kernels.values()] != [table.definition.body]:
                return False
    return True


def _run(chain: Graph, values: dict[Variable, Any], types: Values) -> jax.Array:
    product = _Product.start(chain.steps, values, types)
    assert product is not None
    rest = list(chain.steps[[step.result for step in chain.steps].index(product.result) + 1 :])
    while rest:
        taken = 2 if rest[0].kind == _BATCH_NORM else 1
        if not (longer := product.followed_by(rest[:taken], values, types)):
            break
        product = dataclasses.replace(longer, result=rest[taken - 1].result)
        del rest[:taken]
    values[product.result] = product.run(types[product.result].shape)
    for step in rest:
        values[step.result] = step.run(values)
    return values[chain.outputs]


@dataclasses.dataclass(frozen=True)
class _Product:
    """A product with what has been folded into it so far, which together give `result`."""

    result: Variable
    x: Any
    weight: Any
    channels: int
    transposed: bool = True
    geometry: tuple[Any, ...] | None = None
    """A convolution's strides, paddings, dilations and groups."""
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    residual: Any = None

    @classmethod
    def start(cls, steps: Sequence[Step], values: Values, types: Values) -> "_Product | None":
        is_turned = steps[0].kind not in HEADS
        head = steps[is_turned]
        args, shape = head.args, types[head.result].shape
        options: dict[str, Any] = {}
        if head.kind == "aten::addmm":
            if fill(head.kwargs, types) != {"beta": 1, "alpha": 1}:
                return None
            args = args[1], steps[0].args[0] if is_turned else args[2], args[0]
            options["transposed"] = is_turned
        x, weight, bias = fill(args[:3], values)
        if head.kind in ("aten::conv2d", "aten::convolution"):
            *sizes, groups = fill(args[3:], values)
            if (x.ndim, weight.ndim) != (4, 4) or (head.kind == "aten::convolution" and sizes[3]):
                return None
            strides, (down, across), dilations = ((each[0], each[-1]) for each in sizes[:3])
            options["geometry"] = strides, (down, down, across, across), dilations, groups
        elif weight.ndim != 2:
            return None
        channels = shape[1 if "geometry" in options else -1]
        if not channels or math.prod(shape) // channels * weight.size < _LEAST_WORK:
            return None
        product = cls(head.result, x, weight, channels, **options)
        if bias is None:
            return product
        return product._then(lambda y: y + bias) if bias.shape == (channels,) else None

    def _then(self, step: Callable[[jax.Array], jax.Array]) -> "_Product":
        epilogue = self.epilogue
        if self.residual is not None:  # It is added between the two affine maps.
            epilogue = epilogue.activated(IDENTITY) or epilogue
        return dataclasses.replace(self, epilogue=epilogue.then(step))

    @property
    def _is_pointwise(self) -> bool:
        if self.geometry is None:
            return True
        _, paddings, _, groups = self.geometry
        return self.weight.shape[2:] == (1, 1) and groups == 1 and not any(paddings)

    def followed_by(self, steps: list[Step], values: Values, types: Values) -> "_Product | None":
        """This and then a step, or a batch norm and the pick of its output; or None."""
        step, shape = steps[0], types[self.result].shape
        after = getattr(types[steps[-1].result], "shape", None)
        if step.kind == "aten::view":
            return self if self.geometry is None and after and after[-1] == shape[-1] else None
        if after != shape:
            return None
        if step.kind in _COPIES:
            return self
        if step.kind in _ACTIVATIONS:
            activation = _activation(step)
            epilogue = activation and self.epilogue.activated(activation)
            return dataclasses.replace(self, epilogue=epilogue) if epilogue else None

        axis = 1 if self.geometry else len(shape) - 1
        per_channel = tuple(n if a == axis else 1 for a, n in enumerate(shape))
        if step.kind == _BATCH_NORM:
            is_affine = axis == 1 and step.args[0] == self.result and steps[-1].args[1] == 0
        elif self.result in step.args[:2]:
            other = fill(step.args[step.args[0] == self.result], values)
            is_affine = jnp.broadcast_shapes(jnp.shape(other), per_channel) == per_channel
            is_sum = step.kind == _ADD and step.kwargs == {"alpha": 1} and jnp.shape(other) == shape
            is_free = self.residual is None and self.epilogue.activation is None
            if is_sum and not is_affine and is_free and self._is_pointwise:
                return dataclasses.replace(self, residual=other)
        else:
            return None

        def affine(y: jax.Array) -> jax.Array:
            result = step.run({**values, self.result: y.reshape(per_channel)})
            return (result[0] if step.kind == _BATCH_NORM else result).ravel()

        return self._then(affine) if is_affine else None

    def run(self, shape: tuple[int, ...]) -> jax.Array:
        affine, activation = self.epilogue.folded((self.channels,))
        if self.geometry is None:
            return self._linear(self.x, self.weight, affine, self.residual, activation).reshape(
                shape
            )
        x = jnp.moveaxis(self.x, 1, -1)
        residual = None if self.residual is None else jnp.moveaxis(self.residual, 1, -1)
        if self._is_pointwise:
            down, across = self.geometry[0]
            x = jax.lax.slice(x, (0,) * 4, x.shape, (1, down, across, 1))
            y = self._linear(x, self.weight.squeeze((2, 3)), affine, residual, activation)
        else:
            y = jd.ops.nn.fused_conv2d(x, self.weight, affine, *self.geometry, *activation)
        return jnp.moveaxis(y, -1, 1)

    def _linear(self, x: Any, weight: Any, affine: Any, residual: Any, activation: Any) -> Any:
        if residual is not None:
            residual = residual.reshape(*x.shape[:-1], self.channels)
        return jd.ops.nn.fused_linear(x, weight, affine, residual, self.transposed, *activation)


def _activation(step: Step) -> Activation | None:
    if step.kind != "aten::hardtanh":
        return ACTIVATIONS[step.kind.removeprefix("aten::")]
    _, low, high = step.args
    is_known = isinstance(low, int | float) and isinstance(high, int | float)
    return ((float(low), float(high)), False) if is_known and low <= high else None
