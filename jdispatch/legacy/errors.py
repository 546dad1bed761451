"""What goes wrong with a saved program, as opposed to a call written today."""

from jdispatch.errors import NotRegisteredError


class DeprecatedOperatorError(NotRegisteredError):
    """A legacy name now means something else, and has no mapping of its own."""
