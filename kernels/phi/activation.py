"""Activations, and dropout as it acts at inference."""

from jax import Array

from ._common import aten, axis_index, composite, one_of


@composite("relu(Tensor x) -> Tensor")
def relu(x: Array) -> Array:
    return aten.relu(x)


@composite("relu6(Tensor x) -> Tensor")
def relu6(x: Array) -> Array:
    return aten.hardtanh(x, 0, 6)


@composite("sigmoid(Tensor x) -> Tensor")
def sigmoid(x: Array) -> Array:
    return aten.sigmoid(x)


@composite("tanh(Tensor x) -> Tensor")
def tanh(x: Array) -> Array:
    return aten.tanh(x)


@composite("swish(Tensor x) -> Tensor")
def swish(x: Array) -> Array:
    return aten.silu(x)


@composite("gelu(Tensor x, bool approximate=False) -> Tensor")
def gelu(x: Array, approximate: bool) -> Array:
    return aten.gelu(x, approximate="tanh" if approximate else "none")


@composite("hardsigmoid(Tensor x, float slope=0.2, float offset=0.5) -> Tensor")
def hardsigmoid(x: Array, slope: float, offset: float) -> Array:
    """`slope * x + offset`, clipped to [0, 1]."""
    return aten.hardtanh(aten.add(aten.mul(x, slope), offset), 0, 1)


@composite("hardswish(Tensor x) -> Tensor")
def hardswish(x: Array) -> Array:
    return aten.mul(x, hardsigmoid(x, 1 / 6, 0.5))


@composite("softmax(Tensor x, int axis=-1) -> Tensor")
def softmax(x: Array, axis: int) -> Array:
    return aten.softmax(x, axis_index("axis", axis, x.ndim))


@composite('dropout(Tensor x, Scalar p=0.5, str mode="downgrade_in_infer") -> Tensor')
def dropout(x: Array, p: float | Array, mode: str) -> Array:
    """Dropout at inference: nothing is dropped."""
    one_of("dropout_implementation", mode, "downgrade_in_infer", "upscale_in_train")
    return x if mode == "upscale_in_train" else aten.mul(x, 1 - p)
