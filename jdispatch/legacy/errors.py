"""What goes wrong with a saved program, as opposed to a call written today."""

from jdispatch.errors import DispatchError, NotRegisteredError


class UnsupportedError(DispatchError, NotImplementedError):
    """A saved program asks for something that today's operators don't do."""


class DeprecatedOperatorError(NotRegisteredError):
    """A legacy name now means something else, and has no mapping of its own."""
