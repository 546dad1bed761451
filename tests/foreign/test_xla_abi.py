"""The ctypes structs match the header of the installed jaxlib."""

import ctypes
import pathlib
import shutil
import subprocess

import jax
import pytest

from jdispatch.foreign import xla_abi


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_every_field_is_where_the_header_puts_it():
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    lines = [
        f'#include "{header}"',
        "using XLA_FFI_Base = decltype(XLA_FFI_Metadata_Extension::extension_base);",
        f"static_assert(XLA_FFI_Extension_Metadata == {xla_abi.METADATA_EXTENSION});",
        f"static_assert(XLA_FFI_API_MINOR == {xla_abi.api_version()[1]});",
    ]
    for name, struct in vars(xla_abi).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure):
            c_name = "XLA_FFI_Base" if name == "Extension" else f"XLA_FFI_{name}"
            for field in (field for field, _ in struct._fields_ if not field.startswith("_")):
                place = getattr(struct, field)
                lines.append(f"static_assert(offsetof({c_name}, {field}) == {place.offset});")
                lines.append(f"static_assert(sizeof({c_name}::{field}) == {place.size});")
    assert len(lines) > 100
    command = ["c++", "-std=c++17", "-fpermissive", "-fsyntax-only", "-xc++", "-"]
    run = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert run.returncode == 0, run.stderr
