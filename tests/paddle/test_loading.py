"""`paddle.load` on small programs written here: what it returns, and what it refuses."""

import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdispatch as jd
from jdispatch import paddle
from jdispatch.legacy import DeprecatedOperatorError, OpDescription, UnsupportedError

from .cases import CASES
from .writer import Typed, Writer


@pytest.fixture
def w():
    return Writer()


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def network(w):
    """A convolution with a bias, a batch norm and an activation; then a reshape by its own size."""
    y = w.op("conv2d", Input=w.feed(2, 3, 5, 5), Filter=w.parameter(4, 3, 3, 3), paddings=[1, 1])
    y = w.op("elementwise_add", X=y, Y=w.parameter(4), axis=1)
    y = w.op("elementwise_mul", X=w.op("hard_swish", X=w.batch_norm(y, 4)), Y=w.parameter(1))
    batch = w.op("slice", Input=w.op("shape", Input=y), axes=[0], starts=[0], ends=[1])
    return w.fetch(w.op("reshape2", X=y, ShapeTensor=[batch, w.ints(-1)]))


def network_in_jax(names, params, x):
    filter, bias, mean, scale, shift, variance, gain = (params[name] for name in names)

    def channels(vector):
        return vector[:, None, None]

    y = jax.lax.conv(x, filter, (1, 1), "SAME") + channels(bias) - channels(mean)
    y = y * channels(scale / jnp.sqrt(variance + 1e-5)) + channels(shift)
    return (jax.nn.hard_swish(y) * gain).reshape(len(x), -1)


def assert_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def test_values_and_gradients_pass_through_the_folding(network, prefix):
    apply, params = paddle.load(network.save(prefix))
    *names, size = network.parameters
    assert params.keys() == set(names) and size not in params

    def loss_of(model):
        return jax.jit(jax.value_and_grad(lambda *a: (model(*a) ** 2).sum(), (0, 1)))

    expected = loss_of(lambda *a: network_in_jax(names, *a))(params, *network.inputs)
    assert_close(loss_of(apply)(params, *network.inputs), expected)


@pytest.mark.parametrize("name", ["convolution", "mul.Tensor", "hardtanh"])
def test_a_users_kernel_is_not_fused_away(network, prefix, name):
    apply, params = paddle.load(network.save(prefix))
    assert apply(params, *network.inputs).any()

    def zeros(x, other, *rest):
        is_convolution = name == "convolution"
        shape = (2, 4, 5, 5) if is_convolution else jnp.broadcast_shapes(x.shape, other.shape)
        return jnp.full(shape, np.nan if is_convolution else 0.0, x.dtype)

    with jd.Library("aten", "IMPL", "cpu") as library:
        library.impl(name, zeros)
        assert not np.nan_to_num(apply(params, *network.inputs)).any()


def test_vmap_over_inputs_and_parameters(network, prefix):
    apply, params = paddle.load(network.save(prefix))
    (x,) = network.inputs
    doubled = jax.tree.map(lambda p: 2 * p, params)
    both = jax.tree.map(lambda *p: jnp.stack(p), params, doubled)
    assert_close(jax.vmap(apply, (None, 0))(params, np.stack([-x, x]))[1], apply(params, x))
    assert_close(jax.vmap(apply, (0, None))(both, x)[1], apply(doubled, x))


@pytest.mark.parametrize("name", CASES)
def test_every_case_traces_without_paddle(name, prefix):
    writer = CASES[name]()
    apply, params = paddle.load(writer.save(prefix))
    assert len(jax.eval_shape(apply, params, *writer.inputs)) == writer.fetched


def test_inputs_and_outputs_go_by_their_columns(w, prefix):
    first, second = w.feed(value=np.float32([5])), w.feed(value=np.float32([3]))
    w.fetch(w.op("elementwise_sub", X=first, Y=second), first)
    for op in w.block.ops:
        for column in op.attrs:
            column.i = 1 - column.i
    apply, params = paddle.load(w.save(prefix))
    assert params == {} and not prefix.with_suffix(".pdiparams").exists()
    np.testing.assert_array_equal(apply(params, *w.inputs), [[3], [-2]])


def test_a_tensor_may_stand_for_an_attribute(w, prefix):
    w.fetch(w.op("squeeze2", X=w.feed(1, 2, 1), axes=Typed("var_name", w.ints(2))))
    apply, params = paddle.load(w.save(prefix))
    assert apply(params, *w.inputs).shape == (1, 2)


def test_the_model_may_be_named_by_either_file_or_its_folder(network, prefix):
    network.save(prefix)
    for path in (f"{prefix}.pdmodel", f"{prefix}.pdiparams", prefix.parent, str(prefix)):
        assert len(paddle.load(path)[1]) == 7
    network.save(prefix.with_name("other"))
    with pytest.raises(FileNotFoundError, match=r"has model\.pdmodel, other\.pdmodel"):
        paddle.load(prefix.parent)
    with pytest.raises(FileNotFoundError, match=r"v1\.2\.pdmodel"):
        paddle.load(prefix.with_name("v1.2"))


def test_loading_imports_neither_paddle_nor_numba(network, prefix):
    code = (
        f"import sys, jdispatch.paddle as p; p.load({str(network.save(prefix))!r}); "
        "assert not {'paddle', 'numba', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wrong_arguments_are_named(network, prefix):
    apply, params = paddle.load(network.save(prefix))
    (x,) = network.inputs
    with pytest.raises(jd.ArgumentError, match=r"apply\(params, v2: float32\[\?,\?,\?,\?\]\)"):
        apply(x)
    with pytest.raises(jd.ArgumentError, match="differ in `extra`"):
        apply({**params, "extra": x}, x)
    for wrong in (x[0], x.astype(np.uint8)):
        with pytest.raises(jd.ShapeError, match=r"`v2` is .* but the model declares float32"):
            apply(params, wrong)
    with pytest.raises(jd.DispatchError, match=r"Paddle's conv2d\(v2, v3\)"):
        apply(params, x[:, :2])


def test_a_shape_may_not_depend_on_the_values_of_an_input(w, prefix):
    w.fetch(w.op("reshape2", X=w.feed(4), Shape=w.feed(value=np.int32([2, 2]))))
    apply, params = paddle.load(w.save(prefix))
    with pytest.raises(jd.ArgumentError, match="known while tracing"):
        apply(params, *w.inputs)


def test_shape_arithmetic_of_a_huge_size_is_not_computed(w, prefix):
    sizes = w.op("fill_constant", shape=[2**20, 2**20], value=1.0, dtype=np.dtype(np.int32))
    apply, params = paddle.load(w.fetch(w.op("reshape2", X=w.feed(1), Shape=sizes)).save(prefix))
    with pytest.raises(jd.ShapeError, match="at most 4096"):
        apply(params, *w.inputs)


def test_all_that_is_unsupported_is_listed_in_one_error(w, prefix):
    x = w.feed(1, 1, 1, 1)
    for type in ("lstm", "lstm", "mean", "dropout"):
        w.op(type, X=x)
    w.batch_norm(x, 1, is_test=False)
    w.op("conv2d", Input=x, Filter=x, fuse_activation="relu")
    w.op("conv2d", Input=x, Filter=x, Bias=x)
    w.op("swish", X=x, beta=2.0)
    w.op("nearest_interp_v2", X=x, interp_method="bicubic")
    w.raw("layer_norm", {"X": x}, {}, {"Y": "y", "Mean": "mean"})
    with pytest.raises(UnsupportedError) as caught:
        paddle.load(w.fetch("mean").save(prefix))
    for line in (
        "lstm (2x): no operator",
        "mean (1x): `mean` is a deprecated name",
        "dropout (1x): it is in training mode",
        "batch_norm (1x): it is in training mode",
        "conv2d (1x): `fuse_activation` is 'relu'",
        "conv2d (1x): `conv2d` has the input `Bias`",
        "swish (1x): `beta` is 2.0",
        "nearest_interp_v2 (1x): `interp_method` is 'bicubic'",
        "layer_norm (1x): its output `Mean` is used",
    ):
        assert line in str(caught.value)


@pytest.mark.parametrize("type", sorted(paddle.mapping.deprecated - {"matmul", "sum"}))
def test_deprecated_names_are_refused(type):
    with pytest.raises(DeprecatedOperatorError):
        paddle.mapping.signature(OpDescription(type, {"X": "x"}, {}, {"Out": "y"}))


@pytest.mark.parametrize(
    ("type", "attributes", "text"),
    [
        ("pool2d", {"ksize": [2, 2], "pooling_type": "lp"}, "one of max, avg"),
        ("pool2d", {"ksize": [9, 2], "pooling_type": "max"}, "exceeds images"),
        ("pool2d", {"ksize": [2], "pooling_type": "max"}, "two positive integers"),
        ("pool2d", {"ksize": [2, 2], "pooling_type": "max", "data_format": "NCDHW"}, "one of NCHW"),
        ("pool2d", {"ksize": [2, 2], "pooling_type": "max", "paddings": [1]}, "2 or 4 integers"),
        ("pool2d", {"ksize": [2, 2], "pooling_type": "max", "adaptive": True}, "adaptive max"),
        ("reshape2", {"shape": [-1, 5]}, "can't reshape"),
        ("reshape2", {"shape": [-1, -1]}, "can't reshape"),
        ("softmax", {"axis": 4}, "only 4 axes"),
        ("nearest_interp_v2", {"interp_method": "nearest"}, "two positive integers"),
        ("dropout", {"is_test": True, "dropout_implementation": "both"}, "one of downgrade"),
    ],
)
def test_an_attribute_with_no_meaning_is_refused(w, prefix, type, attributes, text):
    apply, params = paddle.load(
        w.fetch(w.op(type, X=w.feed(1, 2, 4, 4), **attributes)).save(prefix)
    )
    with pytest.raises(jd.DispatchError, match=text):
        apply(params, *w.inputs)


def test_control_flow_is_refused(network, prefix):
    network.raw("while", {}, {"sub_block": Typed("block_idx", 1)}, {})
    network.program.blocks.add(idx=1, parent_idx=0)
    with pytest.raises(UnsupportedError, match=r"control flow \(while, 2 blocks\)"):
        paddle.load(network.save(prefix))


@pytest.mark.parametrize("suffix", [".pdmodel", ".pdiparams"])
def test_a_file_cut_anywhere_is_refused(network, prefix, suffix):
    path = network.save(prefix).with_suffix(suffix)
    whole = path.read_bytes()
    for size in range(0, len(whole), 13):
        path.write_bytes(whole[:size])
        with pytest.raises(paddle.ModelFileError, match=f"model\\{suffix} is truncated"):
            paddle.load(prefix)


def test_parameters_of_another_model_are_refused(network, prefix):
    path = network.save(prefix).with_suffix(".pdiparams")
    path.write_bytes(network.parameter_bytes() + b"more")
    with pytest.raises(paddle.ModelFileError, match="4 bytes follow the 8 tensors"):
        paddle.load(prefix)
    network.parameters["v3"] = network.normal(3, 4, 3, 3)
    path.write_bytes(network.parameter_bytes())
    with pytest.raises(paddle.ModelFileError, match=r"`v3`.* \S+\[3,4,3,3\] where .*\[4,3,3,3\]"):
        paddle.load(prefix)


def test_a_size_larger_than_the_file_allocates_nothing(w, prefix):
    name = w.variable(shape=[2**50], persistable=True)
    path = w.fetch(name).save(prefix).with_suffix(".pdiparams")
    declared = w.block.vars[-1].type.lod_tensor.tensor.SerializeToString()
    for size, needed in ((len(declared), 2**52), (2**32 - 1, 2**32 - 1)):
        path.write_bytes(struct.pack("<IQII", 0, 0, 0, size) + declared)
        with pytest.raises(paddle.ModelFileError, match=f"needs {needed} bytes and only"):
            paddle.load(prefix)


def test_64_bit_intermediates_do_not_wrap(w, prefix):
    ids, x = w.feed(value=np.int64([50256, 2**30])), w.feed(value=np.float32([1, 2]))
    small = w.op("cast", X=ids, out_dtype=np.dtype(np.int32))
    total = w.op("reduce_sum", X=w.op("concat", X=[small] * 4), dim=[0])
    cube = w.op("elementwise_mul", X=ids, Y=total)
    double = w.op("scale", X=w.op("cast", X=x, out_dtype=np.dtype(np.float64)), bias=2.0**40)
    w.fetch(w.op("elementwise_div", X=cube, Y=total), w.op("scale", X=double, bias=-(2.0**40)))
    apply, params = paddle.load(w.save(prefix))
    ids, x = w.inputs
    assert [y.tolist() for y in apply(params, ids, x)] == [[50256, 2**30], [1, 2]]
    assert jax.grad(lambda x: apply(params, ids, x)[1][1] ** 2)(x).tolist() == [0, 4]
    with pytest.raises(UnsupportedError, match="beyond int32"):
        apply(params, 2 * ids, x)


def test_64_bit_parameters_are_narrowed_only_without_loss(w, prefix):
    w.fetch(w.parameter(value=np.int64([2**40])))
    with pytest.raises(UnsupportedError, match="jax_enable_x64"):
        paddle.load(w.save(prefix))
    with jax.enable_x64():
        apply, params = paddle.load(prefix)
        assert apply(params) == 2**40
