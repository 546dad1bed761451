import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch import paddle
from jdispatch.legacy import OpDescription, SelectedRows

VALUES = np.arange(1, 16, dtype=np.float32).reshape(5, 3)
ROWS = [3, 0, 3, -1, 4]  # One is repeated, and two are out of range.
DENSE = np.float32([VALUES[1], [0, 0, 0], [0, 0, 0], VALUES[0] + VALUES[2]])


@pytest.fixture
def sparse():
    return SelectedRows(ROWS, VALUES, 4)


def run(type, attributes, output="Out", **inputs):
    """Through Paddle's mapping, which picks the variant."""
    description = OpDescription(type, {slot: slot for slot in inputs}, attributes, {output: "y"})
    return jax.jit(lambda inputs: paddle.mapping.run(description, inputs)["y"])(inputs)


def test_repeated_rows_add_up_and_rows_out_of_range_count_for_nothing(sparse):
    np.testing.assert_array_equal(sparse.to_dense(), DENSE)
    np.testing.assert_array_equal(sparse.add_to(DENSE), 2 * DENSE)


def test_it_is_a_registered_class_and_a_pytree(sparse):
    made = jd.classes.phi.SelectedRows(jnp.array(ROWS), VALUES, 4)
    assert isinstance(made, SelectedRows)
    assert jax.jit(lambda x: x)(made).height == 4
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), sparse)
    np.testing.assert_array_equal(jax.vmap(SelectedRows.to_dense)(stacked), [DENSE, DENSE])


@pytest.mark.parametrize(
    ("rows", "values", "height", "text"),
    [
        ([0.0], [1.0], 2, "vector of integers"),
        ([[0]], [1.0], 2, "vector of integers"),
        ([0, 1], [1.0], 2, "each of the 2 rows"),
        ([0], [1.0], -2, "negative"),
    ],
)
def test_the_parts_must_fit(rows, values, height, text):
    with pytest.raises(jd.ShapeError, match=text):
        SelectedRows(rows, values, height)


@pytest.mark.parametrize(("after", "added"), [(True, 5), (False, 10)])
def test_scale_biases_each_selected_row_once(sparse, after, added):
    result = run("scale", {"scale": 2.0, "bias": 5.0, "bias_after_scale": after}, X=sparse)
    np.testing.assert_array_equal(result.to_dense(), 2 * DENSE + added * (DENSE != 0))


def test_scale_takes_its_factor_from_a_tensor(sparse):
    result = run("scale", {"scale": 2.0}, X=sparse, ScaleTensor=jnp.array([3.0]))
    np.testing.assert_array_equal(result.to_dense(), 3 * DENSE)


@pytest.mark.parametrize(
    ("shape", "axis", "aligned"),
    [((1,), -1, (1,)), ((3,), -1, (3,)), ((4, 3), -1, (4, 3)), ((4,), 0, (4, 1))],
)
def test_multiply_agrees_with_the_dense_product(sparse, shape, axis, aligned):
    y = np.arange(2, 2 + np.prod(shape), dtype=np.float32).reshape(shape)
    result = run("elementwise_mul", {"axis": axis}, X=sparse, Y=y)
    np.testing.assert_array_equal(result.to_dense(), DENSE * y.reshape(aligned))


def test_shapes_that_do_not_fit_are_refused(sparse):
    with pytest.raises(jd.ShapeError, match="does not broadcast"):
        jd.ops.phi.multiply_sr(sparse, VALUES)
    with pytest.raises(jd.ShapeError, match=r"\[4, 3\] array to one of shape \[5, 3\]"):
        jd.ops.phi.sgd_sr(VALUES, 0.1, sparse)


def test_sgd_gives_the_same_with_either_kind_of_gradient(sparse):
    for gradient in (sparse, DENSE):
        inputs = {"Param": jnp.ones((4, 3)), "LearningRate": jnp.array([0.5]), "Grad": gradient}
        np.testing.assert_array_equal(run("sgd", {}, "ParamOut", **inputs), 1 - DENSE / 2)


def test_sgd_is_differentiable():
    def total(values):
        return jd.ops.phi.sgd_sr(DENSE, 0.5, SelectedRows(ROWS, values, 4)).sum()

    np.testing.assert_array_equal(jax.grad(total)(VALUES)[:, 0], [-0.5, -0.5, -0.5, 0, 0])


def test_sgd_updates_a_donated_table_without_a_copy():
    table = jax.ShapeDtypeStruct((100_000, 3), jnp.float32)
    step = jax.jit(lambda table, grad: jd.ops.phi.sgd_sr(table, 0.1, grad), donate_argnums=0)
    memory = step.lower(table, SelectedRows(ROWS, VALUES, 100_000)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 100_000 * 3 * 4
    assert memory.temp_size_in_bytes < 10_000


def test_the_example_learns(capsys):
    path = pathlib.Path(__file__).parents[2] / "examples/sparse_embedding.py"
    runpy.run_path(str(path), run_name="__main__")
    _, first, _, last, *_ = capsys.readouterr().out.split()
    assert float(last) < float(first) / 100
