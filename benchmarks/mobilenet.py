"""A small MobileNet's training step on the `nn` operators, beside the same model in stock JAX."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jdispatch as jd

from .harness import Result, check_close, race, report
from .operators.nn_vision import shifted_depthwise, stock_depthwise, stock_max_pool

BATCH, SIDE, CLASSES = 16, 96, 10
# The stem's channels, then those after each depthwise-separable block, and the blocks' strides.
CHANNELS = 32, 64, 128, 128, 256, 256
STRIDES = 1, 2, 1, 2, 1


class Layers(NamedTuple):
    depthwise: Callable[[jax.Array, jax.Array, int], jax.Array]
    max_pool: Callable[[jax.Array], jax.Array]


OURS = Layers(
    lambda x, w, stride: jd.ops.nn.depthwise_conv2d(x, w, stride=stride, padding=1),
    lambda x: jd.ops.nn.max_pool2d(x, 3, stride=2, padding=1),
)
STOCK = {
    "stock JAX": Layers(stock_depthwise, stock_max_pool),
    "JAX with shifted slices": Layers(shifted_depthwise, stock_max_pool),
}


def initialize(rng: np.random.Generator) -> dict[str, Any]:
    def layer(inputs: int, *shape: int) -> dict[str, np.ndarray]:
        weight = rng.standard_normal(shape, np.float32) * (2 / inputs) ** 0.5
        ones = np.ones(shape[-1], np.float32)
        return {"weight": weight, "scale": ones, "shift": 0 * ones}

    return {
        "stem": layer(27, 3, 3, 3, CHANNELS[0]),
        "blocks": [(layer(9, 3, 3, a), layer(a, a, b)) for a, b in itertools.pairwise(CHANNELS)],
        "head": layer(CHANNELS[-1], CHANNELS[-1], CLASSES)["weight"],
    }


def _activate(x: jax.Array, layer: dict[str, jax.Array]) -> jax.Array:
    """Batch normalization and ReLU6."""
    return jax.nn.relu6(jax.nn.standardize(x, (0, 1, 2)) * layer["scale"] + layer["shift"])


def loss(params: dict[str, Any], images: jax.Array, labels: jax.Array, layers: Layers) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    stem = params["stem"]
    x = lax.conv_general_dilated(images, stem["weight"], (2, 2), "SAME", dimension_numbers=layout)
    x = layers.max_pool(_activate(x, stem))
    for (spatial, pointwise), stride in zip(params["blocks"], STRIDES):
        x = _activate(layers.depthwise(x, spatial["weight"], stride), spatial)
        x = _activate(x @ pointwise["weight"], pointwise)
    logits = x.mean((1, 2)) @ params["head"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


@functools.partial(jax.jit, static_argnames="layers")
def train_step(params: Any, images: jax.Array, labels: jax.Array, layers: Layers) -> Any:
    """One step of gradient descent: the loss, the gradients and the new parameters."""
    value, grads = jax.value_and_grad(loss)(params, images, labels, layers)
    return value, grads, jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


def run() -> Iterator[Result]:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((BATCH, SIDE, SIDE, 3), np.float32)
    arguments = jax.device_put((initialize(rng), images, rng.integers(0, CLASSES, BATCH)))
    rivals = {
        name: functools.partial(train_step, *arguments, layers)
        for name, layers in ({"ours": OURS} | STOCK).items()
    }

    def loss_and_gradient(name: str) -> tuple[jax.Array, jax.Array]:
        value, grads, _ = rivals[name]()
        return value, jnp.concatenate([grad.ravel() for grad in jax.tree.leaves(grads)])

    for name in STOCK:
        # A rounding error that moves a value across a ReLU's corner changes a gradient this much.
        check_close(loss_and_gradient("ours"), loss_and_gradient(name), 1e-2)
    seconds = race(rivals)
    for name in STOCK:
        yield Result(
            f"MobileNet step, {BATCH} images of {SIDE} x {SIDE}, over {name}",
            seconds[name] / seconds["ours"],
            at_least=2 if name == "stock JAX" else None,
            detail=f"{seconds['ours'] * 1e3:.1f} ms against {seconds[name] * 1e3:.1f} ms",
        )


if __name__ == "__main__":
    report(run())
