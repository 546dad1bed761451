"""Functions that run as NumPy code from Python, and as a few instructions in compiled code."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class _Intrinsic:
    """Its compiled form is the function of the same name and module in `jdispatch.simd.native`."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, python_form: Callable[..., Any]) -> None:
        functools.update_wrapper(self, python_form)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<function jdispatch.simd.{self.__name__}>"

    def __reduce__(self) -> str:
        return self.__name__

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when it meets the function, and not before is Numba imported."""
        native = importlib.import_module("jdispatch.simd.native")
        return native.function_type(self.__module__.rpartition(".")[2], self.__name__)


def intrinsic(python_form: Function) -> Function:
    return cast(Function, _Intrinsic(python_form))
