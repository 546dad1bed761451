"""A kernel's exception on its way through XLA, which carries only text."""

import collections
import re

import jax

_XLA_STATUS = re.compile(
    "(UNKNOWN|INVALID_ARGUMENT|INTERNAL|FAILED_PRECONDITION|OUT_OF_RANGE|UNIMPLEMENTED|NOT_FOUND"
    "|RESOURCE_EXHAUSTED): "
)
_recent: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=8)


def remember(text: str, cause: BaseException) -> None:
    """Notes the exception behind the failure that XLA is about to be given as `text`."""
    _recent.appendleft((text.partition("\0")[0], cause))


def is_kernel_failure(error: Exception) -> bool:
    """Whether this is XLA's report of a failed run. From jit's fast path it is a ValueError."""
    kinds = ValueError, jax.errors.JaxRuntimeError
    return type(error) in kinds and _XLA_STATUS.match(str(error)) is not None


def restored(error: Exception) -> BaseException:
    """What to raise for a kernel's failure."""
    cause = next((cause for text, cause in list(_recent) if text in str(error)), None)
    if isinstance(cause, KeyboardInterrupt):
        return cause
    if type(error) is ValueError:
        error = jax.errors.JaxRuntimeError(str(error))
    error.__cause__ = cause
    return error
