"""Bodies over long rows, and the shipped operator that computes the same, where there is one."""

import jax
import jax.numpy as jnp
from jax import lax

import jdispatch as jd


def rms_norm(x, weight):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight + bias


def softmax(x):
    return jax.nn.softmax(x)


def cross_entropy(x, labels):
    return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def cosine_similarity(x, y):
    x, y = (a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (x, y))
    return jnp.sum(x * y, -1)


ROW, ROWS = "Float<n>", "Float<*b n>"
BODIES = [
    (rms_norm, f"({ROWS} x, {ROW} weight) -> {ROWS}", jd.ops.nn.rms_norm),
    (layer_norm, f"({ROWS} x, {ROW} weight, {ROW} bias) -> {ROWS}", jd.ops.nn.layer_norm),
    (softmax, f"({ROWS} x) -> {ROWS}", None),
    (cross_entropy, f"({ROWS} x, Int<*b> labels) -> Float<*b>", jd.ops.nn.cross_entropy),
    (cosine_similarity, f"({ROWS} x, {ROWS} y) -> Float<*b>", None),
]
