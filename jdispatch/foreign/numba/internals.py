"""All that jdispatch takes from `numba.core`, which Numba may change in any release."""

from numba.core import cgutils, registry
from numba.core.typing import templates

__all__ = ["cgutils", "registry", "templates"]
