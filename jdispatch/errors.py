"""The errors that jdispatch raises. Each is also the built-in type that a caller would expect."""


class DispatchError(Exception):
    """Base of every jdispatch error."""


class SchemaError(DispatchError, ValueError):
    """A schema, or the annotations that stand for one, can't be understood."""


class ArgumentError(DispatchError, TypeError):
    """A call's arguments don't fit the operator's schema."""


class ShapeError(DispatchError, TypeError, ValueError):
    """An argument or a result has a shape or dtype that the schema does not allow."""


class KernelNotFoundError(DispatchError, NotImplementedError):
    """No kernel can run this call on this platform."""


class DerivativeError(DispatchError, NotImplementedError, TypeError, ValueError):
    """A derivative was asked of an operator that has no way to give it."""


class RegistrationError(DispatchError, ValueError, RuntimeError):
    """A definition, kernel or rule can't be registered."""


class NotRegisteredError(DispatchError, AttributeError, LookupError):
    """No operator, overload, class or mapping has this name."""


class UnsupportedError(DispatchError, NotImplementedError):
    """A saved program asks for something that today's operators don't do."""


class OpCheckError(DispatchError, AssertionError):
    """An operator's kernels, rules and traits disagree. `report` has every check's outcome."""

    def __init__(self, text: str, report: object = None) -> None:
        super().__init__(text)
        self.report = report


class RedefinitionWarning(UserWarning):
    """A registration replaced or dropped another that its author may still want."""
