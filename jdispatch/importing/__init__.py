"""What the importers of other frameworks' models share."""

from jdispatch.importing.accelerating import accelerated
from jdispatch.importing.boundary import TensorType, as_result, blaming, checked, narrowed
from jdispatch.importing.fields import Fields
from jdispatch.importing.widths import in_64_bits, is_double, is_wide

__all__ = [
    "Fields",
    "TensorType",
    "accelerated",
    "as_result",
    "blaming",
    "checked",
    "in_64_bits",
    "is_double",
    "is_wide",
    "narrowed",
]
