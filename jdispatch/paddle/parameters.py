"""Reads a `.pdiparams` file: tensors with no names, in the order of the program's sorted names."""

import math
import os
import pathlib
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from jdispatch.paddle.program import ModelFileError, TensorType, decode, tensor_type


def read_parameters(
    path: pathlib.Path, declared: Mapping[str, TensorType]
) -> dict[str, np.ndarray]:
    """The arrays by name, each checked against what the program declares."""
    if not declared and not path.exists():  # Paddle writes no file for a model with no weights.
        return {}
    with path.open("rb") as file:
        records, arrays = _Records(file), {}
        try:
            for name, expected in declared.items():
                arrays[name] = records.tensor(expected)
        except ModelFileError as error:
            raise ModelFileError(
                f"{path} is truncated, damaged or belongs to another model: at `{name}` "
                f"(tensor {len(arrays) + 1} of {len(declared)}), {error}"
            ) from None
    if records.left:
        raise ModelFileError(
            f"{path} belongs to another model: {records.left} bytes follow the "
            f"{len(declared)} tensors that the program declares"
        )
    return arrays


class _Records:
    """Reads fields in order, and believes no size that the file is too short for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.left = os.fstat(file.fileno()).st_size

    def tensor(self, expected: TensorType) -> np.ndarray:
        self._version()
        if self._unsigned(8):
            raise ModelFileError("a weight has sequence offsets (LoD)")
        self._version()
        found = tensor_type(decode("TensorDesc", self._bytes(self._unsigned(4))))
        if found != expected or min(found.shape, default=0) < 0:
            raise ModelFileError(f"the file has {found} where the program declares {expected}")
        data = self._bytes(math.prod(found.shape) * found.dtype.itemsize)
        if math.prod(filter(None, found.shape)) >= 2**48:  # Empty, yet too large for NumPy.
            raise ModelFileError(f"{found} is too large")
        return np.frombuffer(data, found.dtype).reshape(found.shape)

    def _version(self) -> None:
        if version := self._unsigned(4):
            raise ModelFileError(f"the format version is {version}, not 0")

    def _unsigned(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, size: int) -> bytes:
        if size > self.left:
            raise ModelFileError(f"a field needs {size} bytes and only {self.left} are left")
        self.left -= size
        return self._file.read(size)
