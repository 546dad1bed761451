"""Runs the operators that saved programs name on the operators of today."""

from jdispatch.errors import UnsupportedError
from jdispatch.legacy.description import KernelSignature, MappingContext, OpDescription
from jdispatch.legacy.errors import DeprecatedOperatorError
from jdispatch.legacy.mapping import OpMapping
from jdispatch.legacy.selected_rows import SelectedRows

__all__ = [
    "DeprecatedOperatorError",
    "KernelSignature",
    "MappingContext",
    "OpDescription",
    "OpMapping",
    "SelectedRows",
    "UnsupportedError",
]
