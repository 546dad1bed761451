"""Reads a `.pdmodel` file into plain data."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdispatch.errors import DispatchError, UnsupportedError
from jdispatch.importing import TensorType
from jdispatch.legacy import OpDescription
from jdispatch.paddle.messages import ATTRIBUTE_FIELDS, message_types

DTYPES: dict[int, np.dtype] = {
    code: np.dtype(dtype)
    for code, dtype in {
        0: np.bool_, 1: np.int16, 2: np.int32, 3: np.int64, 4: np.float16, 5: np.float32,
        6: np.float64, 20: np.uint8, 21: np.int8, 22: jnp.bfloat16, 23: np.complex64,
        24: np.complex128,
    }.items()
}  # fmt: skip
_DENSE_TENSOR = 7
_NEVER_SAVED = (9, 10, 15, 17)  # The feed list, the fetch list, readers and raw variables.
_DTYPE_ATTRIBUTES = ("dtype", "in_dtype", "out_dtype")
_UNCHANGED_OUTPUTS = ("MeanOut", "VarianceOut")
MAX_RANK = 32


class ModelFileError(DispatchError, ValueError):
    """A model's files are damaged, or don't belong together."""


@dataclasses.dataclass(frozen=True)
class Program:
    """An inference program: operators in order, between its inputs and its outputs."""

    inputs: Mapping[str, TensorType]
    parameters: Mapping[str, TensorType]
    ops: tuple[OpDescription, ...]
    outputs: tuple[str, ...]


def read_protobuf(path: pathlib.Path, data: bytes) -> Program:
    """Decodes and checks what the file holds."""
    try:
        return _program(_only_block(path, data))
    except ModelFileError as error:
        raise damaged(path, error) from None


def damaged(path: pathlib.Path, why: object) -> ModelFileError:
    return ModelFileError(f"{path} is truncated, damaged or no Paddle model: {why}")


def decode(message: str, data: bytes) -> Any:
    """The message of the named type that `data` holds."""
    decoded = message_types()[message]()
    from google.protobuf.message import DecodeError  # An extra, known to be there by now.

    try:
        decoded.ParseFromString(data)
    except DecodeError:
        raise ModelFileError(f"its {message} can't be decoded") from None
    return decoded


def tensor_type(description: Any) -> TensorType:
    """What a `TensorDesc` declares."""
    if not description.HasField("data_type") or description.data_type not in DTYPES:
        raise ModelFileError(f"a tensor has the unknown dtype code {description.data_type}")
    if len(description.dims) > MAX_RANK:
        raise ModelFileError(f"a tensor has {len(description.dims)} axes")
    return TensorType(DTYPES[description.data_type], tuple(description.dims))


def _only_block(path: pathlib.Path, data: bytes) -> Any:
    blocks = decode("ProgramDesc", data).blocks
    if not blocks:
        raise ModelFileError("it holds no program")
    if len(blocks) > 1:
        nesting = {
            _text(op.type)
            for op in blocks[0].ops
            if any(attr.HasField("block_idx") or attr.blocks_idx for attr in op.attrs)
        }
        raise UnsupportedError(
            f"{path} has control flow ({', '.join([*sorted(nesting), f'{len(blocks)} blocks'])}); "
            "only programs of one block are supported. Export the model without conditions or "
            "loops on tensor values"
        )
    return blocks[0]


def _program(block: Any) -> Program:
    declared = {_text(variable.name): variable for variable in block.vars}
    ops = [_description(op) for op in block.ops]
    fed, outputs = _columns(ops, "feed", "Out"), _columns(ops, "fetch", "X")
    if not outputs:
        raise ModelFileError("it fetches no output, so it was not saved for inference")
    if len(set(fed)) < len(fed):
        raise ModelFileError("it feeds an input twice")

    def declared_type(name: str) -> TensorType:
        if name not in declared or declared[name].type.type != _DENSE_TENSOR:
            raise ModelFileError(f"`{name}` is not declared as a dense tensor")
        return tensor_type(declared[name].type.lod_tensor.tensor)

    saved = [n for n, v in declared.items() if v.persistable and v.type.type not in _NEVER_SAVED]
    program = Program(
        inputs={name: declared_type(name) for name in fed},
        parameters={name: declared_type(name) for name in sorted(saved)},
        ops=tuple(op for op in ops if op.type not in ("feed", "fetch")),
        outputs=outputs,
    )
    return _with_one_writer_each(program)


def _columns(ops: list[OpDescription], kind: str, slot: str) -> tuple[str, ...]:
    """The variables that the feed or fetch operators name, in the order of their columns."""
    found = [op for op in ops if op.type == kind]
    columns = {op.attributes.get("col"): {**op.inputs, **op.outputs}.get(slot, ()) for op in found}
    names = [columns.get(column, ()) for column in range(len(found))]
    if any(len(name) != 1 for name in names):
        raise ModelFileError(f"its {kind} operators don't name one variable for each column")
    return tuple(name for (name,) in names)


def _with_one_writer_each(program: Program) -> Program:
    """Renames variables that are written again, as Paddle's in-place operators do."""
    current = {name: name for name in (*program.inputs, *program.parameters)}
    taken = set(current)

    def read(name: str, reader: str) -> str:
        if name not in current:
            raise ModelFileError(f"{reader} reads `{name}`, which nothing has written")
        return current[name]

    def write(name: str) -> str:
        fresh = name
        while fresh in taken:
            fresh += f"@{len(taken)}"
        taken.add(fresh)
        current[name] = fresh
        return fresh

    ops = []
    for op in program.ops:
        inputs = {slot: [read(n, op.type) for n in names] for slot, names in op.inputs.items()}
        # At inference, batch_norm lists its statistics as outputs and leaves them as they are.
        written = {s: names for s, names in op.outputs.items() if s not in _UNCHANGED_OUTPUTS}
        outputs = {slot: [write(name) for name in names] for slot, names in written.items()}
        ops.append(OpDescription(op.type, inputs, op.attributes, outputs))
    fetched = tuple(read(name, "fetch") for name in program.outputs)
    return dataclasses.replace(program, ops=tuple(ops), outputs=fetched)


def _description(op: Any) -> OpDescription:
    inputs, attributes = _slots(op.inputs), {}
    for attribute in op.attrs:
        name = _text(attribute.name)
        if name.startswith("op_"):  # Bookkeeping, such as the Python stack at export.
            continue
        if attribute.type not in range(len(ATTRIBUTE_FIELDS)):
            raise ModelFileError(f"attribute `{name}` has the unknown type code {attribute.type}")
        field = ATTRIBUTE_FIELDS[attribute.type]
        value = _value(getattr(attribute, field))
        if field in ("var_name", "vars_name"):  # A tensor stands for the attribute.
            inputs[name] = value
        elif name in _DTYPE_ATTRIBUTES and field == "i":
            attributes[name] = DTYPES.get(value, None if value == -1 else value)
        else:
            attributes[name] = value
    return OpDescription(_text(op.type), inputs, attributes, _slots(op.outputs))


def _slots(slots: Any) -> dict[str, Any]:
    return {_text(slot.parameter): _value(slot.arguments) for slot in slots}


def _value(field: Any) -> Any:
    if isinstance(field, int | float):
        return field
    if isinstance(field, bytes):
        return _text(field)
    if isinstance(field, message_types()["Scalar"]):
        values = {1: field.b, 2: field.i, 3: field.r, 4: complex(field.c.r, field.c.i)}
        if field.type not in values:
            raise ModelFileError(f"a scalar has the unknown type code {field.type}")
        return values[field.type]
    return tuple(map(_value, field))


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ModelFileError(f"the name {data[:40]!r} is not UTF-8") from None
