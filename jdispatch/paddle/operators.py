"""How the operators of a saved Paddle program map onto the `phi` library."""

from typing import Any

from jdispatch.errors import UnsupportedError
from jdispatch.legacy import KernelSignature, MappingContext, OpDescription, OpMapping

mapping = OpMapping(
    "phi",
    deprecated=[
        "diag", "flatten", "flatten_grad", "isinf", "isnan", "isfinite", "matmul", "matmul_grad",
        "matmul_grad_grad", "mean", "max", "reshape", "reshape_grad", "expand", "expand_grad",
        "sum",
    ],
)  # fmt: skip

_BASE_NAMES = {
    "depthwise_conv2d": "conv2d",
    "depthwise_conv2d_transpose": "conv2d_transpose",
    "elementwise_add": "add",
    "elementwise_div": "divide",
    "elementwise_mul": "multiply",
    "elementwise_sub": "subtract",
    "fill_constant": "full",
    "flatten_contiguous_range": "flatten",
    "hard_sigmoid": "hardsigmoid",
    "hard_swish": "hardswish",
    "matmul_v2": "matmul",
    "reduce_mean": "mean",
    "reduce_sum": "sum",
    "reshape2": "reshape",
    "silu": "swish",
    "squeeze2": "squeeze",
    "transpose2": "transpose",
    "unsqueeze2": "unsqueeze",
}
for _type, _name in _BASE_NAMES.items():
    mapping.register_base_name(_type, _name)

mapping.register_signature("sum", KernelSignature("add_n", "X", [], "Out"))
mapping.register_signature(
    "matmul",
    KernelSignature("matmul_raw", ["X", "Y"], ["transpose_X", "transpose_Y", "alpha"], "Out"),
)
mapping.register_signature(
    "sgd", KernelSignature("sgd", ["Param", "Grad"], "LearningRate", "ParamOut")
)

SHAPES = ("shape", "shape64")
ELEMENTWISE = ("elementwise_add", "elementwise_sub", "elementwise_mul", "elementwise_div")

# Attributes that no signature reads, with the value at which they change nothing. Paddle's oneDNN
# and quantization passes set the others.
_NEUTRAL: dict[str, Any] = {
    "fuse_activation": "",
    "head_number": 1,
    "mkldnn_data_type": "float32",
    "Scale_weights": (1.0,),
    **dict.fromkeys(["Scale_in", "Scale_in_eltwise", "Scale_out", "Scale_x", "Scale_y"], 1.0),
    **dict.fromkeys(["fuse_brelu", "fuse_relu", "fuse_with_relu", "use_quantizer"], False),
    **dict.fromkeys(["fuse_relu_before_depthwise_conv", "fuse_residual_connection"], False),
    **{f"fused_{how}_{slot}": () for how in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
}
# Older versions of Paddle apply these and 2.6 ignores them, so other values have no one meaning.
_FIXED: dict[str, dict[str, Any]] = {
    "hard_swish": {"threshold": 6.0, "scale": 6.0, "offset": 3.0},
    "relu6": {"threshold": 6.0},
    "swish": {"beta": 1.0},
}


def check_unread_attributes(op: OpDescription) -> None:
    """Refuses attributes that would change the result and that the mapping does not read."""
    for name, neutral in (_NEUTRAL | _FIXED.get(op.type, {})).items():
        if (value := op.attributes.get(name, neutral)) != neutral:
            raise UnsupportedError(f"`{name}` is {value!r}; only {neutral!r} is supported")


@mapping.register_argument_mapping(*ELEMENTWISE)
def _elementwise(context: MappingContext) -> KernelSignature:
    name = mapping.base_name(context.description.type)
    if context.attribute("axis", -1) == -1:
        signature = KernelSignature(name, ["X", "Y"], [], "Out")
    else:
        signature = KernelSignature(name, ["X", "Y"], "axis", "Out").variant("raw")
    return signature.variant("sr") if context.is_selected_rows("X") else signature


@mapping.register_argument_mapping("scale")
def _scale(context: MappingContext) -> KernelSignature:
    factor = context.first_input("ScaleTensor", otherwise="scale")
    signature = KernelSignature("scale", "X", [factor, "bias", "bias_after_scale"], "Out")
    return signature.variant("sr") if context.is_selected_rows("X") else signature


@mapping.register_argument_mapping("reduce_sum", "reduce_mean")
def _reduce(context: MappingContext) -> KernelSignature:
    name = mapping.base_name(context.description.type)
    if not context.attribute("reduce_all") and not (
        context.has_attribute("dim") or context.has_input("dim")
    ):
        raise UnsupportedError("it names no `dim`")
    axes = "" if context.attribute("reduce_all") else "dim"
    dtype = ["out_dtype"] if name == "sum" else []
    return KernelSignature(name, "X", [axes, *dtype, "keep_dim"], "Out")


@mapping.register_argument_mapping("reshape2")
def _reshape(context: MappingContext) -> KernelSignature:
    shape = context.first_input("ShapeTensor", "Shape", otherwise="shape")
    return KernelSignature("reshape", "X", shape, "Out")


@mapping.register_argument_mapping("unsqueeze2")
def _unsqueeze(context: MappingContext) -> KernelSignature:
    axes = context.first_input("AxesTensorList", "AxesTensor", otherwise="axes")
    return KernelSignature("unsqueeze", "X", axes, "Out")


@mapping.register_argument_mapping("concat")
def _concat(context: MappingContext) -> KernelSignature:
    axis = context.first_input("AxisTensor", otherwise="axis")
    return KernelSignature("concat", "X", axis, "Out")


@mapping.register_argument_mapping("slice")
def _slice(context: MappingContext) -> KernelSignature:
    starts = context.first_input("StartsTensor", "StartsTensorList", otherwise="starts")
    ends = context.first_input("EndsTensor", "EndsTensorList", otherwise="ends")
    attributes = ["axes", starts, ends, "infer_flags", "decrease_axis"]
    return KernelSignature("slice", "Input", attributes, "Out")


@mapping.register_argument_mapping("fill_constant")
def _fill_constant(context: MappingContext) -> KernelSignature:
    shape = context.first_input("ShapeTensor", "ShapeTensorList", otherwise="shape")
    saved = "str_value" if context.attribute("str_value") else "value"
    value = context.first_input("ValueTensor", otherwise=saved)
    signature = KernelSignature("full", [], [shape, value, "dtype"], "Out")
    return signature.variant("raw") if value == "str_value" else signature


@mapping.register_argument_mapping("assign_value")
def _assign_value(context: MappingContext) -> KernelSignature:
    saved = ("values", *(f"{kind}_values" for kind in ("fp32", "fp64", "int32", "int64", "bool")))
    values = next((name for name in saved if context.attribute(name)), "")
    return KernelSignature("assign_value", [], ["shape", values, "dtype"], "Out")


@mapping.register_argument_mapping("nearest_interp_v2", "bilinear_interp_v2")
def _interpolate(context: MappingContext) -> KernelSignature:
    method = context.description.type.partition("_")[0]
    if (given := context.attribute("interp_method", "bilinear")) != method:
        raise UnsupportedError(f"`interp_method` is {given!r}; only {method!r} is supported")
    size = context.first_input("SizeTensor", "OutSize", otherwise="")
    scale = "" if size == "SizeTensor" else context.first_input("Scale", otherwise="scale")
    options = ["data_layout", "align_corners", *["align_mode"] * (method == "bilinear")]
    if size or context.has_input(scale) or context.attribute(scale):
        return KernelSignature(f"interpolate_{method}", "X", [size, scale, *options], "Out")
    return KernelSignature(f"interpolate_{method}_raw", "X", ["out_h", "out_w", *options], "Out")


_TRAINING = "it is in training mode; call `eval()` on the model before saving it"


@mapping.register_argument_mapping("batch_norm")
def _batch_norm(context: MappingContext) -> KernelSignature:
    testing = context.attribute("is_test") and not context.attribute("trainable_statistics")
    if not (testing or context.attribute("use_global_stats")):
        raise UnsupportedError(_TRAINING)
    inputs = ["X", "Mean", "Variance", "Scale", "Bias"]
    return KernelSignature("batch_norm", inputs, ["epsilon", "data_layout"], "Y")


@mapping.register_argument_mapping("dropout")
def _dropout(context: MappingContext) -> KernelSignature:
    if not context.attribute("is_test"):
        raise UnsupportedError(_TRAINING)
    return KernelSignature("dropout", "X", ["dropout_prob", "dropout_implementation"], "Out")
