"""From a legacy operator's name to one of today's operators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from jdispatch.api.namespaces import ops
from jdispatch.api.operators import Operator
from jdispatch.errors import ArgumentError, NotRegisteredError, RegistrationError, UnsupportedError
from jdispatch.legacy.binding import bind_arguments, check_fit, derive_signature, name_results
from jdispatch.legacy.description import KernelSignature, MappingContext, OpDescription
from jdispatch.legacy.errors import DeprecatedOperatorError
from jdispatch.registry import contexts
from jdispatch.registry.origin import Origin
from jdispatch.registry.traits import as_names

ArgumentMapping = Callable[[MappingContext], KernelSignature]
F = TypeVar("F", bound=ArgumentMapping)

_BASE_NAME, _SIGNATURE, _FUNCTION = "base name", "default signature", "argument mapping"


class OpMapping:
    """How one framework's old operators map onto the operators of `namespace`.

    `deprecated` are old names that now mean something else. They never reach the operator of the
    same name by accident: they run only through a signature or an argument mapping of their own.
    A signature may name an operator of another namespace as `ns::name`.
    """

    def __init__(self, namespace: str, deprecated: Iterable[str] = ()) -> None:
        self.namespace = namespace
        self.deprecated = frozenset(as_names(deprecated))
        self._entries: dict[tuple[str, str], tuple[Any, Origin]] = {}
        self._used: set[str] = set()

    def __repr__(self) -> str:
        types = {type for _, type in self._entries}
        return f"<OpMapping of {len(types)} legacy operators onto {self.namespace}>"

    def register_base_name(self, type: str, name: str) -> None:
        """Says that the legacy operator `type` is now called `name`."""
        if type in self.deprecated:
            raise RegistrationError(
                f"`{type}` is a deprecated name, for which base names are never looked up: "
                "register a signature or an argument mapping for it"
            )
        self._register(_BASE_NAME, [type], name, str)

    def register_signature(self, type: str, signature: KernelSignature) -> None:
        """Sets the signature that serves `type` where it has no argument mapping."""
        self._register(_SIGNATURE, [type], signature, KernelSignature)

    def register_argument_mapping(self, type: str, *more: str) -> Callable[[F], F]:
        """Decorator for `fn(context)`, which returns the signature for one description."""
        if not isinstance(type, str):
            raise RegistrationError(
                'name the legacy operator, as in @mapping.register_argument_mapping("reshape2")'
            )

        def register(fn: F) -> F:
            self._register(_FUNCTION, [type, *more], fn, Callable)
            return fn

        return register

    def base_name(self, type: str) -> str:
        """Today's name for a legacy operator. An unmapped name is its own."""
        if type in self.deprecated:
            raise DeprecatedOperatorError(
                f"`{type}` is a deprecated name: in a saved program it does not mean what "
                f"{self.namespace}::{type} would. It runs only through a signature or an "
                "argument mapping registered for it"
            )
        return self._entry(_BASE_NAME, type) or type

    def signature(
        self, description: OpDescription, variables: Mapping[str, Any] | None = None
    ) -> KernelSignature:
        """The signature that `run` would use, checked. Without `variables`, inputs are dense."""
        return self._resolve(description, variables or {})[0]

    def run(self, description: OpDescription, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Calls today's operator on `variables`; returns the output variables that it computes."""
        signature, operator = self._resolve(description, variables)
        results = operator(**bind_arguments(signature, operator.schema, description, variables))
        return name_results(signature, operator.schema, description, results)

    def _resolve(
        self, description: OpDescription, variables: Mapping[str, Any]
    ) -> tuple[KernelSignature, Operator[..., Any]]:
        self._used.add(description.type)
        context = MappingContext(description, variables)
        signature = (self._entry(_FUNCTION, description.type) or self._default_signature)(context)
        if not isinstance(signature, KernelSignature):
            raise ArgumentError(
                f"the argument mapping of `{description.type}` returned {signature!r}, "
                "not a KernelSignature"
            )
        operator = self._operator(signature.name, description.type)
        check_fit(signature, operator.schema, description)
        return signature, operator

    def _default_signature(self, context: MappingContext) -> KernelSignature:
        description = context.description
        signature = self._entry(_SIGNATURE, description.type)
        if signature is None:
            name = self.base_name(description.type)
            schema = self._operator(name, description.type).schema
            signature = derive_signature(name, schema, description)
        if unread := description.inputs.keys() - {*signature.inputs, *signature.attributes}:
            raise UnsupportedError(
                f"`{description.type}` has the input `{min(unread)}`, which `{signature.name}` "
                f"would ignore: it reads {', '.join(signature.inputs) or 'no input'}"
            )
        sparse = any(map(context.is_selected_rows, signature.inputs))
        return signature.variant("sr") if sparse else signature

    def _operator(self, name: str, type: str) -> Operator[..., Any]:
        name = name if "::" in name else f"{self.namespace}::{name}"
        try:
            return ops[name if name.partition(".")[2] else f"{name}.default"]
        except NotRegisteredError as error:
            raise NotRegisteredError(
                f"the legacy operator `{type}` maps to {name}, which does not exist: "
                "define it, or register a base name, a signature or an argument mapping"
            ) from error

    def _entry(self, kind: str, type: str) -> Any:
        return self._entries.get((kind, type), (None,))[0]

    def _register(self, kind: str, types: list[str], value: Any, expected: Any) -> None:
        if not isinstance(value, expected):
            raise RegistrationError(
                f"the {kind} of `{types[0]}` must be a {expected.__name__}, not {value!r}"
            )
        origin = Origin.of_caller()
        with contexts.lock:
            for type in types:
                entry = self._entries.get((kind, type))
                if entry and not _runs_again(value, origin, *entry):
                    # An origin passes over jdispatch's own lines, to the import that ran them.
                    is_ours = entry[1].module.startswith("importlib.")
                    place = "by jdispatch" if is_ours else f"at {entry[1]}"
                    raise RegistrationError(
                        f"the {kind} of `{type}` is already registered, {place}"
                    )
            self._entries.update({(kind, type): (value, origin) for type in types})
        if not self._used.isdisjoint(types):
            contexts.invalidate_traces()


def _runs_again(value: Any, origin: Origin, earlier: Any, earlier_origin: Origin) -> bool:
    # A loop that gives one name two values is in the same place twice, but no reload or rerun.
    edited_or_equal = origin.code is not earlier_origin.code or callable(value) or value == earlier
    return origin.same_place(earlier_origin) and edited_or_equal
