"""Programs that between them give every supported operator each kind of attribute value."""

import itertools

import numpy as np

from .writer import Typed, Writer

CASES = {}
FLOAT32, INT32, INT64, BOOL = map(np.dtype, ["float32", "int32", "int64", "bool"])


def case(outputs):
    def build():
        writer = Writer()
        writer.parameter(1)  # Paddle's predictor wants a file of parameters.
        return writer.fetch(*outputs(writer))

    CASES[outputs.__name__] = build


@case
def activations(w):
    x = w.feed(value=4 * w.normal(3, 4, 5))
    for type in (
        "relu",
        "relu6",
        "sigmoid",
        "tanh",
        "swish",
        "silu",
        "hard_swish",
        "hard_sigmoid",
        "assign",
    ):
        yield w.op(type, X=x)
    yield w.op("hard_sigmoid", X=x, slope=0.4, offset=0.1)
    yield from (w.op("gelu", X=x, approximate=flag) for flag in (False, True))
    yield from (w.op("softmax", X=x, axis=axis) for axis in (-1, 0, 1))
    yield w.op("dropout", X=x, is_test=True)
    for mode in ("downgrade_in_infer", "upscale_in_train"):
        yield w.op("dropout", X=x, is_test=True, dropout_prob=0.3, dropout_implementation=mode)


@case
def elementwise(w):
    x, row, middle = w.feed(3, 3, 3), w.feed(3), w.feed(3, 1)
    whole, divisors = w.feed(value=np.int32([-7, 7, 9])), w.feed(value=np.int32([2, -2, 3]))
    for name in ("add", "sub", "mul", "div"):
        type = f"elementwise_{name}"
        yield from (w.op(type, X=x, Y=row, axis=axis) for axis in (-1, 0, 1, 2))
        yield from (w.op(type, X=middle, Y=x, axis=axis) for axis in (-1, 0))
        yield w.op(type, X=x, Y=x, axis=0)
        yield w.op(type, X=whole, Y=divisors)


@case
def scale_sum_and_cast(w):
    x, whole = w.feed(value=3 * w.normal(2, 3, 4)), w.feed(value=np.int32([-3, 0, 5]))
    for value, after in itertools.product((x, whole), (False, True)):
        yield w.op("scale", X=value, scale=2.5, bias=-1.5, bias_after_scale=after)
    yield w.op("scale", X=x, ScaleTensor=w.feed(1), scale=9.0, bias=1.0)
    yield w.op("scale", X=x, ScaleTensor=[], scale=9.0)
    yield w.op("sum", X=[x, x, w.feed(2, 3, 4)])
    for type in ("reduce_sum", "reduce_mean"):
        yield w.op(type, X=x, dim=[0, -1], keep_dim=True)
        yield w.op(type, X=x, dim=[1], reduce_all=True)
        yield w.op(type, X=x, dim=[])
    yield w.op("reduce_sum", X=x, dim=[1], in_dtype=FLOAT32, out_dtype=INT32)
    yield from (w.op("cast", X=x, in_dtype=FLOAT32, out_dtype=to) for to in (INT32, INT64, BOOL))
    yield w.op("cast", X=whole, in_dtype=INT32, out_dtype=FLOAT32)


@case
def matmul(w):
    batch, square, vector = w.feed(2, 1, 4, 4), w.feed(3, 4, 4), w.feed(4)
    for first, second in itertools.product((False, True), repeat=2):
        for x, y in ((batch, square), (vector, square), (batch, vector), (vector, vector)):
            yield w.op("matmul_v2", X=x, Y=y, trans_x=first, trans_y=second)
        yield w.op("matmul", X=square, Y=square, transpose_X=first, transpose_Y=second, alpha=0.5)
    yield w.op("matmul", X=square, Y=vector)


@case
def reshaping(w):
    x = w.feed(2, 1, 3, 4, 1)
    yield from (w.op("reshape2", X=x, shape=s) for s in ([0, -1], [4, 0, 0, 2], [-1], [0, 0, 12]))
    yield w.op("reshape2", X=x, Shape=w.ints(0, 12), ShapeTensor=[], shape=[24])
    yield w.op("reshape2", X=x, Shape=w.ints(24), ShapeTensor=[w.ints(6), w.ints(-1)], shape=[3, 8])
    for start, stop in ((0, -1), (1, 3), (2, 2), (-3, -2)):
        yield w.op("flatten_contiguous_range", X=x, start_axis=start, stop_axis=stop)
    yield from (w.op("squeeze2", X=x, axes=axes) for axes in ([], [1], [-1, 2]))
    small = w.feed(2, 3)
    yield from (w.op("unsqueeze2", X=small, axes=axes) for axes in ([0], [-1, 1], [2, 0]))
    yield w.op("unsqueeze2", X=small, AxesTensor=w.ints(1), axes=[0])
    yield w.op("transpose2", X=x, axis=[3, 0, 4, 2, 1])
    yield from (w.op("concat", X=[x, x, x], axis=axis) for axis in (0, 2, -1))
    yield w.op("stack", X=[small, small], axis=-1)
    yield w.op("assign_value", shape=[2, 1], dtype=FLOAT32, fp32_values=[1.5, -2.0])
    yield w.op("concat", X=[x, x], AxisTensor=w.ints(3), axis=0)


@case
def slicing(w):
    x = w.feed(4, 5, 6)
    for axes, starts, ends in (([0], [1], [3]), ([2, 0], [-4, -100], [2**31 - 1, -1])):
        yield w.op("slice", Input=x, axes=axes, starts=starts, ends=ends)
    yield w.op("slice", Input=x, axes=[0, 1], starts=[1, 2], ends=[2, 3], decrease_axis=[1])
    yield w.op("slice", Input=w.feed(3), axes=[0], starts=[1], ends=[2], decrease_axis=[0])
    unknown = {"Input": x, "axes": [1], "starts": [-1], "ends": [-1], "infer_flags": [-1]}
    yield w.op("slice", StartsTensor=w.ints(1), EndsTensorList=[w.ints(4)], **unknown)
    yield w.op("slice", StartsTensorList=[w.ints(2)], EndsTensor=w.ints(-1), **unknown)
    yield w.op("slice", StartsTensor=w.ints(-1), EndsTensor=w.ints(0), decrease_axis=[1], **unknown)


@case
def constants_and_shape_arithmetic(w):
    x = w.feed(2, 3, 4)
    size = w.op("shape", Input=x)
    yield size

    def full(shape=(), **keywords):
        return w.op("fill_constant", shape=Typed("longs", list(shape)), **keywords)

    yield full([2, 3], value=1.5, dtype=FLOAT32)
    yield full([1], value=16777216.0, str_value="16777217", dtype=INT32)
    yield full([2], value=1.0, str_value="1.0", dtype=BOOL)
    yield full([], value=3.0, str_value="3.0", dtype=INT64)
    yield full([2], str_value="-inf", dtype=FLOAT32)
    yield full([2], ValueTensor=w.feed(1), value=7.0, dtype=FLOAT32)
    yield full([9], ShapeTensor=size, value=2.0)
    first, second = (w.op("slice", Input=size, axes=[0], starts=[i], ends=[i + 1]) for i in (0, 1))
    product = w.op("elementwise_mul", X=first, Y=second)
    yield full([9], ShapeTensorList=[product, first], value=2.0)
    doubled = w.op("cast", X=w.op("scale", X=product, scale=2.0), in_dtype=INT32, out_dtype=INT32)
    both = w.op("concat", X=[doubled, full([1], value=-1.0, dtype=INT32)])
    yield w.op("reshape2", X=x, Shape=both)


@case
def norms(w):
    for shape in ((4, 3), (2, 3, 5), (2, 3, 4, 3), (2, 3, 2, 2, 3)):
        yield w.batch_norm(w.feed(*shape), 3, epsilon=5e-4)
    x = w.feed(2, 4, 5, 3)
    yield w.batch_norm(x, 3, data_layout="NHWC")
    yield w.batch_norm(x, 4, is_test=False, use_global_stats=True)
    yield w.op("layer_norm", X=x, begin_norm_axis=3, Scale=w.parameter(3), Bias=w.parameter(3))
    yield w.op("layer_norm", X=x, begin_norm_axis=2, Scale=w.parameter(15), epsilon=1e-3)
    yield w.op("layer_norm", X=x, Bias=w.parameter(60))


@case
def convolution(w):
    x, filter = w.feed(2, 4, 9, 8), w.parameter(6, 4, 3, 2)
    for attributes in (
        {},
        {"strides": [2, 3], "paddings": [1, 2], "dilations": [2, 1]},
        {"paddings": [0, 2, 3, 1]},
        {"padding_algorithm": "SAME", "strides": [2, 1], "dilations": [2, 2], "paddings": [5, 5]},
        {"padding_algorithm": "VALID", "paddings": [5, 5], "dilations": [1, 2]},
    ):
        yield w.op("conv2d", Input=x, Filter=filter, **attributes)
    yield w.op("conv2d", Input=w.feed(2, 9, 8, 4), Filter=filter, data_format="NHWC")
    yield w.op("conv2d", Input=x, Filter=w.parameter(6, 2, 3, 3), groups=2)
    for channels in (4, 8):
        filter = w.parameter(channels, 1, 3, 3)
        yield w.op("depthwise_conv2d", Input=x, Filter=filter, groups=4, paddings=[1, 1])


@case
def transposed_convolution(w):
    x, filter = w.feed(2, 4, 5, 3), w.parameter(4, 3, 3, 2)
    for attributes in (
        {"strides": [3, 2]},
        {"strides": [2, 3], "paddings": [1, 0], "dilations": [2, 1], "groups": 2},
        {"strides": [2, 2], "paddings": [0, 2, 1, 0], "output_padding": [1, 0]},
        {"strides": [2, 3], "output_size": [12, 10]},
        {"strides": [2, 2], "padding_algorithm": "SAME", "dilations": [2, 2]},
        {"padding_algorithm": "VALID", "paddings": [1, 1]},
    ):
        yield w.op("conv2d_transpose", Input=x, Filter=filter, **attributes)
    yield w.op("conv2d_transpose", Input=w.feed(2, 5, 3, 4), Filter=filter, data_format="NHWC")
    yield w.op("depthwise_conv2d_transpose", Input=x, Filter=w.parameter(4, 1, 2, 2), groups=4)


@case
def pooling(w):
    x = w.feed(2, 3, 7, 10)
    windows = {"ksize": [3, 2], "strides": [2, 3]}
    for type in ("max", "avg"):
        for attributes in (
            windows,
            {**windows, "paddings": [1, 1]},
            {"ksize": [3, 4], "strides": [3, 4], "paddings": [0, 1], "ceil_mode": True},
            {**windows, "paddings": [1, 0], "ceil_mode": True},
            {**windows, "paddings": [0, 2, 1, 0]},
            {"ksize": [4, 3], "strides": [2, 2], "padding_algorithm": "SAME"},
            {**windows, "paddings": [1, 1], "padding_algorithm": "VALID"},
            {**windows, "paddings": [1, 1], "global_pooling": True},
        ):
            yield w.op("pool2d", X=x, pooling_type=type, **attributes)
        yield w.op("pool2d", X=x, pooling_type=type, data_format="NHWC", **windows)
    for size in ([3, 4], [1, 1], [9, 5]):
        yield w.op("pool2d", X=x, pooling_type="avg", ksize=size, adaptive=True, paddings=[1, 1])
    for paddings, ceil_mode in itertools.product(([1, 1], [2, 1, 0, 1]), (False, True)):
        attributes = {"paddings": paddings, "ceil_mode": ceil_mode, "exclusive": False}
        yield w.op("pool2d", X=x, pooling_type="avg", ksize=[3, 3], strides=[2, 2], **attributes)


@case
def interpolation(w):
    x = w.feed(2, 3, 7, 10)
    for corners in (False, True):
        for keywords in (
            {"scale": [2.0, 3.0]},
            {"scale": [1.7, 0.55], "out_h": 3, "out_w": 3},
            {"scale": [1.05, 1.05]},
            {"out_h": 1, "out_w": 23, "scale": Typed("floats", [])},
            {"OutSize": w.ints(9, 4), "out_h": 3, "out_w": 3},
            {"SizeTensor": [w.ints(21), w.ints(5)], "out_h": 3, "out_w": 3},
            {"out_h": 6, "out_w": 5, "data_layout": "NHWC"},
            {"Scale": w.op("fill_constant", shape=Typed("longs", [1]), value=1.5)},
        ):
            yield w.op(
                "nearest_interp_v2", X=x, interp_method="nearest", align_corners=corners, **keywords
            )
    for keywords in (
        {"scale": [1.7, 0.55]},
        {"scale": [2.0, 0.55], "align_corners": False},
        {"scale": [1.7, 0.55], "align_corners": False, "align_mode": 0},
        {"out_h": 1, "out_w": 23, "align_corners": False, "align_mode": 0},
        {"OutSize": w.ints(9, 4), "data_layout": "NHWC"},
    ):
        yield w.op("bilinear_interp_v2", X=x, **keywords)


@case
def chains_after_a_convolution(w):
    """What may be folded into a convolution or stay channels-last, and what may not."""
    x, filter = w.feed(2, 4, 4, 4), w.parameter(4, 4, 3, 3)

    def conv():
        return w.op("conv2d", Input=x, Filter=filter, paddings=[1, 1])

    y = w.op("elementwise_add", X=conv(), Y=w.parameter(4), axis=1)
    y = w.op("elementwise_mul", X=w.parameter(1), Y=w.batch_norm(y, 4))
    y = w.op("elementwise_sub", X=w.parameter(1, 4, 1, 1), Y=w.op("hard_swish", X=y))
    y = w.op("dropout", X=w.op("scale", X=y, scale=0.5, bias=2.0), is_test=True)
    yield w.op("relu", X=w.op("elementwise_div", X=y, Y=w.parameter(4, 1, 1)))
    yield w.op("relu6", X=conv())
    yield w.op(
        "elementwise_div", X=w.parameter(1), Y=w.op("scale", X=w.op("relu", X=conv()), bias=1.0)
    )
    yield w.op("elementwise_div", X=w.parameter(1), Y=w.op("scale", X=conv(), bias=99.0))
    yield from (w.op("elementwise_add", X=conv(), Y=w.parameter(4), axis=a) for a in (-1, 2))
    yield w.op("elementwise_add", X=conv(), Y=w.parameter(2), axis=0)
    yield w.op("elementwise_add", X=conv(), Y=w.parameter(3, 1, 4, 1, 1))
    yield w.batch_norm(conv(), 4, data_layout="NHWC")
    shared = conv()
    yield shared
    yield w.op("relu", X=shared)
    yield w.op("elementwise_mul", X=(y := conv()), Y=y)
    yield w.op("elementwise_add", X=conv(), Y=conv())
    yield from (w.op("concat", X=[shared, x], axis=axis) for axis in (0, 1, -2, 3))
    yield w.op("softmax", X=shared, axis=1)
    yield w.op("conv2d", Input=shared, Filter=shared)
    yield w.op("conv2d", Input=shared, Filter=filter, data_format="NHWC")
    y = w.op("conv2d_transpose", Input=shared, Filter=w.parameter(4, 3, 2, 3), strides=[2, 3])
    y = w.op("relu", X=w.batch_norm(y, 3))
    for window in ([3, 2], [2, 1]):
        y = w.op("conv2d_transpose", Input=y, Filter=w.parameter(3, 3, *window), strides=window)
    yield y
    w.raw("relu", {"X": (y := conv())}, {}, {"Out": y})  # In place.
    yield y
