"""Writes small programs in Paddle's format, with any attributes, for both sides to run."""

import dataclasses
import struct

import numpy as np

from jdispatch.paddle.messages import ATTRIBUTE_FIELDS, message_types
from jdispatch.paddle.program import DTYPES

CODES = {dtype: code for code, dtype in DTYPES.items()}
DENSE, FEED_LIST, FETCH_LIST = 7, 9, 10
_FIELDS = {bool: ("b", "bools"), int: ("i", "ints"), float: ("f", "floats"), str: ("s", "strings")}
_OUTPUTS = {
    "batch_norm": ["Y", "SavedMean", "SavedVariance"],
    "conv2d": ["Output"],
    "conv2d_transpose": ["Output"],
    "depthwise_conv2d": ["Output"],
    "depthwise_conv2d_transpose": ["Output"],
    "dropout": ["Out", "Mask"],
    "layer_norm": ["Y", "Mean", "Variance"],
    "stack": ["Y"],
    **{
        type: ["Out", "XShape"]
        for type in ("reshape2", "squeeze2", "unsqueeze2", "transpose2", "flatten_contiguous_range")
    },
}


@dataclasses.dataclass(frozen=True)
class Typed:
    """An attribute in a field that its Python type would not choose."""

    field: str
    value: object


class Writer:
    """Variables are their names. Keywords of `op` that start with a capital are input slots."""

    def __init__(self):
        self.program = message_types()["ProgramDesc"]()
        self.block = self.program.blocks.add(idx=0, parent_idx=-1)
        self.rng = np.random.default_rng(0)
        self.inputs, self.parameters, self.fetched = [], {}, 0
        for name, kind in (("feed", FEED_LIST), ("fetch", FETCH_LIST)):
            self.block.vars.add(name=name.encode(), persistable=True).type.type = kind

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def variable(self, dtype=np.float32, shape=(), persistable=False):
        name = f"v{len(self.block.vars)}"  # Sorted as text, v10 comes before v2.
        declared = self.block.vars.add(name=name.encode(), persistable=persistable).type
        declared.type = DENSE
        declared.lod_tensor.tensor.data_type = CODES[np.dtype(dtype)]
        declared.lod_tensor.tensor.dims.extend(shape)
        return name

    def feed(self, *shape, value=None):
        value = self.normal(*shape) if value is None else np.asarray(value)
        name = self.variable(value.dtype, [-1] * value.ndim)
        self.raw("feed", {"X": "feed"}, {"col": len(self.inputs)}, {"Out": name})
        self.inputs.append(value)
        return name

    def parameter(self, *shape, value=None):
        value = self.normal(*shape) if value is None else np.asarray(value)
        name = self.variable(value.dtype, value.shape, persistable=True)
        self.parameters[name] = value
        return name

    def ints(self, *values):
        return self.parameter(value=np.int32(values))

    def fetch(self, *names):
        for name in names:
            self.raw("fetch", {"X": name}, {"col": self.fetched}, {"Out": "fetch"})
            self.fetched += 1
        return self

    def op(self, type, **keywords):
        inputs = {key: value for key, value in keywords.items() if key[0].isupper()}
        attributes = {key: value for key, value in keywords.items() if key not in inputs}
        outputs = {slot: self.variable() for slot in _OUTPUTS.get(type, ["Out"])}
        if type == "batch_norm":
            outputs |= {"MeanOut": inputs["Mean"], "VarianceOut": inputs["Variance"]}
        self.raw(type, inputs, attributes, outputs)
        return next(iter(outputs.values()))

    def batch_norm(self, x, channels, **attributes):
        vectors = {slot: self.parameter(channels) for slot in ("Mean", "Scale", "Bias")}
        variance = self.parameter(value=np.abs(self.normal(channels)) + np.float32(0.1))
        return self.op(
            "batch_norm", X=x, Variance=variance, **vectors, **{"is_test": True, **attributes}
        )

    def raw(self, type, inputs, attributes, outputs):
        op = self.block.ops.add(type=type.encode())
        for slots, given in ((op.inputs, inputs), (op.outputs, outputs)):
            for slot, names in given.items():
                names = [names] if isinstance(names, str) else names
                slots.add(parameter=slot.encode(), arguments=[name.encode() for name in names])
        for name, value in attributes.items():
            op.attrs.add(name=name.encode(), **_attribute(value))

    def parameter_bytes(self):
        records = []
        for _, array in sorted(self.parameters.items()):
            type = message_types()["TensorDesc"](data_type=CODES[array.dtype], dims=array.shape)
            header = struct.pack("<IQIi", 0, 0, 0, type.ByteSize())
            records += [header, type.SerializeToString(), array.tobytes()]
        return b"".join(records)

    def save(self, prefix):
        prefix.with_suffix(".pdmodel").write_bytes(self.program.SerializeToString())
        if self.parameters:
            prefix.with_suffix(".pdiparams").write_bytes(self.parameter_bytes())
        return prefix


def _attribute(value):
    if isinstance(value, Typed):
        field, value = value.field, value.value
    elif isinstance(value, np.dtype):
        field, value = "i", CODES[value]
    elif isinstance(value, list):
        field = _FIELDS[type(value[0]) if value else int][1]
    else:
        field = _FIELDS[type(value)][0]
    if isinstance(value, str):
        value = value.encode()
    elif isinstance(value, list):
        value = [item.encode() if isinstance(item, str) else item for item in value]
    return {"type": ATTRIBUTE_FIELDS.index(field), field: value}
