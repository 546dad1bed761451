"""The parts of Paddle's `framework.proto` that an inference program uses."""

import functools
from typing import Any

# Each field is (number, type); a type in a list is repeated. Enums are read as integers and
# strings as bytes, so that values which protobuf would drop or pass on get an error of ours.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "ProgramDesc": {"blocks": (1, ["BlockDesc"])},
    "BlockDesc": {
        "idx": (1, "int32"),
        "parent_idx": (2, "int32"),
        "vars": (3, ["VarDesc"]),
        "ops": (4, ["OpDesc"]),
    },
    "VarDesc": {"name": (1, "bytes"), "type": (2, "VarType"), "persistable": (3, "bool")},
    "VarType": {"type": (1, "int32"), "lod_tensor": (3, "LoDTensorDesc")},
    "LoDTensorDesc": {"tensor": (1, "TensorDesc")},
    "TensorDesc": {"data_type": (1, "int32"), "dims": (2, ["int64"])},
    "OpDesc": {
        "inputs": (1, ["Slot"]),
        "outputs": (2, ["Slot"]),
        "type": (3, "bytes"),
        "attrs": (4, ["Attr"]),
    },
    "Slot": {"parameter": (1, "bytes"), "arguments": (2, ["bytes"])},
    "Attr": {
        "name": (1, "bytes"),
        "type": (2, "int32"),
        "i": (3, "int32"),
        "f": (4, "float"),
        "s": (5, "bytes"),
        "ints": (6, ["int32"]),
        "floats": (7, ["float"]),
        "strings": (8, ["bytes"]),
        "b": (10, "bool"),
        "bools": (11, ["bool"]),
        "block_idx": (12, "int32"),
        "l": (13, "int64"),
        "blocks_idx": (14, ["int32"]),
        "longs": (15, ["int64"]),
        "float64s": (16, ["double"]),
        "var_name": (17, "bytes"),
        "vars_name": (18, ["bytes"]),
        "float64": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, ["Scalar"]),
    },
    "Scalar": {
        "type": (1, "int32"),
        "b": (2, "bool"),
        "i": (3, "int64"),
        "r": (4, "double"),
        "c": (5, "Complex"),
    },
    "Complex": {"r": (1, "double"), "i": (2, "double")},
}

# The field of `Attr` that holds its value, by `Attr.type`.
ATTRIBUTE_FIELDS = (
    "i", "f", "s", "ints", "floats", "strings", "b", "bools", "block_idx", "l", "blocks_idx",
    "longs", "float64s", "var_name", "vars_name", "float64", "scalar", "scalars",
)  # fmt: skip


@functools.cache
def message_types() -> dict[str, Any]:
    """The message classes by name, in a pool of their own so that Paddle's can't clash."""
    try:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    except ImportError as error:
        raise ImportError(
            "Reading Paddle models needs the extra `paddle`: pip install protobuf"
        ) from error

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="framework.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = field.LABEL_REPEATED if isinstance(kind, list) else field.LABEL_OPTIONAL
            added = message.field.add(name=field_name, number=number, label=label)
            element = kind[0] if isinstance(kind, list) else kind
            if element in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, "." + element
            else:
                added.type = field.Type.Value("TYPE_" + element.upper())
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }
