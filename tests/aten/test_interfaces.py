"""Cost models and autocast policies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd

aten = jd.ops.aten


def array(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def flops(fn, *args):
    """The sum over the jaxpr's operators."""
    return jd.cost(fn, *args).flops


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (aten.mm, [(2, 3), (3, 5)], 2 * 2 * 3 * 5),
        (aten.matmul, [(7, 1, 2, 3), (4, 3, 5)], 2 * 28 * 2 * 3 * 5),
        (aten.baddbmm, [(5,), (4, 2, 3), (4, 3, 5)], 4 * 2 * 5 * (2 * 3 + 1)),
        (aten.linear, [(4, 2, 3), (5, 3), (5,)], 4 * 2 * 5 * (2 * 3 + 1)),
        (lambda x, w: aten.conv2d(x, w, groups=2), [(1, 4, 5, 5), (6, 2, 3, 3)], 2 * 54 * 18),
        (aten.conv_transpose1d, [(1, 4, 5), (4, 6, 3)], 2 * 20 * 18),
    ],
)
def test_flops(fn, shapes, expected):
    assert flops(fn, *(array(*shape) for shape in shapes)) == expected


def test_a_backward_convolution_costs_one_forward_for_each_gradient():
    def backward(grad, x, w):
        mask = [True, True, False]
        return aten.convolution_backward(grad, x, w, None, [1], [0], [1], False, [0], 1, mask)

    x, w = array(1, 4, 5), array(6, 4, 3)
    assert flops(backward, array(1, 6, 3), x, w) == 2 * flops(aten.conv1d, x, w)


def test_autocast_lowers_products_and_keeps_reductions_wide():
    def model(x, w):
        hidden = aten.linear(aten.conv1d(x, w), w[0])
        attended = aten.scaled_dot_product_attention(hidden, hidden, x[..., :4, :])
        return hidden, attended, aten.relu(hidden), aten.softmax(hidden, -1), aten.sum(hidden)

    with jd.autocast(jnp.bfloat16):
        results = jax.eval_shape(model, array(2, 4, 5), array(4, 4, 3))
    assert [r.dtype for r in results] == [jnp.bfloat16] * 3 + [np.float32] * 2
