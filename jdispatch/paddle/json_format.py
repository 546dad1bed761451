"""Reads a `.json` file of Paddle 3 into the same plain data as a `.pdmodel` file.

Paddle 3 renamed operators and passes their inputs by position. Each is given its old name and
slots again, so that one mapping serves both formats.
"""

import dataclasses
import json
import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdispatch.api.namespaces import ops
from jdispatch.errors import UnsupportedError
from jdispatch.importing import TensorType
from jdispatch.legacy import OpDescription
from jdispatch.paddle.program import DTYPES, MAX_RANK, ModelFileError, Program, damaged

_VERSIONS = range(1, 5)
_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}
_ELEMENTS = {
    "bool": np.bool_, "i8": np.int8, "ui8": np.uint8, "i16": np.int16, "i32": np.int32,
    "i64": np.int64, "f16": np.float16, "bf16": jnp.bfloat16, "f32": np.float32, "f64": np.float64,
    "c64": np.complex64, "c128": np.complex128,
}  # fmt: skip
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
_MISSHAPEN = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


@dataclasses.dataclass(frozen=True)
class _Old:
    """How Paddle 2 spelled an operator. A slot in lower case is an attribute, given as a tensor."""

    type: str
    inputs: str = "X"
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Those that it named otherwise."""
    output: str = "Out"


_REDUCING = {"keepdim": "keep_dim", "axis": "dim", "dtype": "out_dtype"}
_RESIZING = "X OutSize SizeTensor Scale", {"data_format": "data_layout"}
_OLD = {
    "add": _Old("elementwise_add", "X Y"),
    "add_n": _Old("sum"),
    "assign_value": _Old("assign_value", "-"),
    "batch_norm": _Old("batch_norm", "X Mean Variance Scale Bias", _RESIZING[1], "Y"),
    "bilinear_interp": _Old("bilinear_interp_v2", *_RESIZING),
    "cast": _Old("cast", "X", {"dtype": "out_dtype"}),
    "concat": _Old("concat", "X axis"),
    "conv2d": _Old("conv2d", "Input Filter", output="Output"),
    "conv2d_transpose": _Old("conv2d_transpose", "Input Filter output_size", output="Output"),
    "depthwise_conv2d": _Old("conv2d", "Input Filter", output="Output"),
    "depthwise_conv2d_transpose": _Old(
        "conv2d_transpose", "Input Filter output_size", {}, "Output"
    ),
    "divide": _Old("elementwise_div", "X Y"),
    "dropout": _Old(
        "dropout", "X - dropout_prob", {"mode": "dropout_implementation", "p": "dropout_prob"}
    ),
    "flatten": _Old("flatten_contiguous_range"),
    "full": _Old("fill_constant"),
    "full_int_array": _Old("assign_value", attributes={"value": "values"}),
    "full_with_tensor": _Old("fill_constant", "value shape"),
    "hardsigmoid": _Old("hard_sigmoid"),
    "hardswish": _Old("hard_swish"),
    "layer_norm": _Old("layer_norm", "X Scale Bias", output="Y"),
    "matmul": _Old("matmul_v2", "X Y", {"transpose_x": "trans_x", "transpose_y": "trans_y"}),
    "mean": _Old("reduce_mean", "X dim", _REDUCING),
    "multiply": _Old("elementwise_mul", "X Y"),
    "nearest_interp": _Old("nearest_interp_v2", *_RESIZING),
    "pool2d": _Old("pool2d", "X ksize"),
    "reshape": _Old("reshape2", "X shape"),
    "scale": _Old("scale", "X scale"),
    "shape": _Old("shape", "Input"),
    "shape64": _Old("shape64", "Input"),
    "slice": _Old("slice", "Input starts ends"),
    "squeeze": _Old("squeeze2", "X axes"),
    "stack": _Old("stack", output="Y"),
    "subtract": _Old("elementwise_sub", "X Y"),
    "sum": _Old("reduce_sum", "X dim", _REDUCING),
    "transpose": _Old("transpose2", "X", {"perm": "axis"}),
    "unsqueeze": _Old("unsqueeze2", "X axes"),
}
_LISTS = {"axes", "dim", "ends", "ksize", "output_size", "shape", "starts"}


def read_json(path: pathlib.Path, data: bytes) -> Program:
    """Decodes and checks what the file holds."""
    try:
        return _Reader().program(_only_block(path, json.loads(data)))
    except ModelFileError as error:
        raise damaged(path, error) from None
    except UnsupportedError:
        raise
    except _MISSHAPEN as error:
        raise damaged(path, f"it is not laid out as a program ({error!r:.200})") from None


def _only_block(path: pathlib.Path, file: Any) -> Sequence[Any]:
    if file["base_code"]["magic"] != "pir":
        raise ModelFileError("it holds no program")
    if (version := file["base_code"]["version"]) not in _VERSIONS:
        raise UnsupportedError(
            f"{path} has version {version!r:.20} of Paddle's JSON format; versions "
            f"{_VERSIONS[0]} to {_VERSIONS[-1]} are supported. Save the model with Paddle 3.3"
        )
    [region] = file["program"]["regions"]
    [block] = region["blocks"]
    if nesting := sorted({_type(op) for op in block["ops"] if op.get("regions")}):
        raise UnsupportedError(
            f"{path} has control flow ({', '.join(nesting)}); only programs of one block are "
            "supported. Export the model without conditions or loops on tensor values"
        )
    return block["ops"]


class _Reader:
    def __init__(self) -> None:
        self._values: dict[int, tuple[str, ...]] = {0: ()}
        """The variables that each value stands for. Value 0 is an input that is left out."""
        self._numbers: dict[str, Sequence[Any]] = {}
        """The constants that may stand for an attribute."""
        self._declared: dict[str, TensorType] = {}
        self._parameters: set[str] = set()
        self._columns: dict[str, dict[int, str]] = {"feed": {}, "fetch": {}}
        self._ops: list[OpDescription] = []

    def program(self, saved: Sequence[Any]) -> Program:
        for op in saved:
            self._read(op)
        fed, outputs = ([found[i] for i in range(len(found))] for found in self._columns.values())
        if not outputs:
            raise ModelFileError("it fetches no output, so it was not saved for inference")
        read = {name for op in self._ops for slot in op.inputs.values() for name in slot}
        idle = self._numbers.keys() - read - set(outputs)
        return Program(
            inputs={name: self._declared[name] for name in fed},
            parameters={name: self._declared[name] for name in sorted(self._parameters)},
            ops=tuple(op for op in self._ops if idle.isdisjoint(op.outputs.get("Out", ()))),
            outputs=tuple(outputs),
        )

    def _read(self, op: Any) -> None:
        if op["#"] == "p":
            self._parameters.add(self._declare(op["A"][3], op["O"]))
            return
        type, attributes = _type(op), _attributes(op["A"])
        inputs = [self._variables(value["%"], type) for value in op["I"]]
        if type == "combine":
            self._define(op["O"][0], *(name for (name,) in inputs))
        elif type == "fetch":
            self._in_column("fetch", attributes["col"], *inputs[0])
        elif type not in ("data", "feed"):
            self._ops.append(self._description(type, inputs, attributes, op["O"]))
        elif _attributes(op.get("OA", ())).get("persistable") == (True,):
            self._parameters.add(self._declare(attributes["name"], *op["O"]))
        else:
            column = attributes.get("col", len(self._columns["feed"]))
            self._in_column("feed", column, self._declare(attributes["name"], *op["O"]))

    def _variables(self, value: int, reader: str) -> tuple[str, ...]:
        if value not in self._values:
            raise ModelFileError(f"{reader} reads value {value}, which nothing has written")
        return self._values[value]

    def _define(self, result: Any, *names: str) -> None:
        if result["%"] in self._values:
            raise ModelFileError(f"value {result['%']} is written twice")
        self._values[result["%"]] = names

    def _declare(self, name: str, result: Any) -> str:
        if name in self._declared or name.startswith("%"):
            raise ModelFileError(f"the name `{name}` is taken")
        self._declared[name] = _tensor_type(name, result["TT"])
        self._define(result, name)
        return name

    def _in_column(self, kind: str, column: int, name: str) -> None:
        if column in self._columns[kind]:
            raise ModelFileError(f"two {kind} operators have column {column}")
        self._columns[kind][column] = name

    def _description(
        self, type: str, inputs: Sequence[Any], saved: dict[str, Any], results: Sequence[Any]
    ) -> OpDescription:
        old = _OLD.get(type) or _as_defined(type, len(inputs))
        attributes = {old.attributes.get(name, name): value for name, value in saved.items()}
        slots = {}
        if len(inputs) > len(old.inputs.split()):
            raise ModelFileError(f"{type} has {len(inputs)} inputs")
        for slot, names in zip(old.inputs.split(), inputs):
            if names and slot.islower() and all(name in self._numbers for name in names):
                numbers = tuple(number for name in names for number in self._numbers[name])
                [attributes[slot]] = [numbers] if slot in _LISTS else numbers
            elif slot != "-":
                slots[slot] = names
        names = [f"%{int(result['%'])}" for result in results]
        for result, name in zip(results, names):
            self._define(result, name)
        if type == "full_int_array":
            attributes["shape"] = (len(attributes["values"]),)
            self._numbers[names[0]] = attributes["values"]
        elif type == "full" and attributes["shape"] in ((), (1,)):
            is_integer = attributes["dtype"].kind in "iu" and math.isfinite(attributes["value"])
            self._numbers[names[0]] = [
                int(attributes["value"]) if is_integer else attributes["value"]
            ]
        outputs = {f"result {i}" if i else old.output: name for i, name in enumerate(names)}
        return OpDescription(old.type, slots, attributes, outputs)


def _as_defined(type: str, count: int) -> _Old:
    """An operator that kept its name takes its inputs as the one of `phi` takes its arguments."""
    known = ops[f"phi::{type}.default"].schema.arguments if type in dir(ops.phi) else ()
    slots = [argument.name.capitalize() for argument in known] or ["X"]
    return _Old(type, " ".join([*slots, *(f"X{index}" for index in range(len(slots), count))]))


def _type(op: Any) -> str:
    """Without its dialect, and without the `_` of one that reuses its input's memory."""
    return op["#"].partition(".")[2].removesuffix("_")


def _attributes(saved: Sequence[Any]) -> dict[str, Any]:
    return {str(attribute["N"]): _value(attribute["AT"]) for attribute in saved}


def _value(saved: Any) -> Any:
    kind = saved["#"].partition(".")[2]
    if "VD" in saved:
        return _NOT_FINITE[saved["VD"]]
    if kind == "a_array":
        return tuple(map(_value, saved["D"]))
    if kind == "a_dtype":
        return None if saved["D"].startswith("Undefined") else _DTYPES[saved["D"]]
    value = saved["D"][-1] if kind == "a_scalar" else saved.get("D")
    return tuple(value) if isinstance(value, list) else value


def _tensor_type(name: str, saved: Any) -> TensorType:
    if saved["#"] != "0.t_dtensor":
        raise ModelFileError(f"`{name}` is not declared as a dense tensor")
    element, shape, *_ = saved["D"]
    if len(shape) > MAX_RANK or any(type(size) is not int for size in shape):
        raise ModelFileError(f"the shape of `{name}` is not up to {MAX_RANK} integers")
    return TensorType(np.dtype(_ELEMENTS[element["#"].removeprefix("0.t_")]), tuple(shape))
