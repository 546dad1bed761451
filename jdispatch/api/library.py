"""Libraries: groups of registrations in one namespace that can be undone together."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

from jdispatch.api import definitions
from jdispatch.api.acceleration import add_route
from jdispatch.api.classes import register_class
from jdispatch.api.namespaces import forget_undefined, named
from jdispatch.api.operators import Operator, entry_of
from jdispatch.base.tracebacks import boundary
from jdispatch.errors import RegistrationError
from jdispatch.registry import contexts, providers, routes
from jdispatch.registry.kernel import as_platform
from jdispatch.registry.origin import Origin
from jdispatch.schema import Schema

_KINDS = ("DEF", "FRAGMENT", "IMPL")
_defining: dict[str, "Library"] = {}
"""Each namespace's open DEF library."""


class Library:
    """Registers operators, kernels and classes in a namespace, until `close` undoes them.

    Args:
        ns: The namespace.
        kind: "DEF", of which a namespace has one; "FRAGMENT", which adds to a namespace; or
            "IMPL", which adds only kernels.
        platform: The platform of the kernels that `impl` is given none for.
    """

    @boundary
    def __init__(self, ns: str, kind: str = "DEF", platform: str | None = None) -> None:
        if not (isinstance(ns, str) and ns.isidentifier() and ns.isascii()):
            raise RegistrationError(f"a namespace is an identifier such as `mylib`, not {ns!r}")
        self.ns, self.kind, self.platform = ns, str(kind).strip().upper(), as_platform(platform)
        if self.kind not in _KINDS:
            raise RegistrationError(
                f"a library's kind is one of {', '.join(_KINDS)}, not {kind!r}; "
                'a platform comes third, as in `jd.Library(ns, "IMPL", "cpu")`'
            )
        self.origin = Origin.of_caller()
        self._closed = False
        # The undo actions by what they undo. Its identity marks the registrations as ours.
        self._owned: dict[Any, Callable[[object], None]] = {}
        if self.kind == "DEF":
            self._claim()

    def _claim(self) -> None:
        providers.load(self.ns)
        with contexts.lock:
            if first := _defining.get(self.ns):
                if not first.origin.same_place(self.origin):
                    raise RegistrationError(
                        f"the namespace `{self.ns}` already has a DEF library, made at "
                        f'{first.origin}; add to it with `jd.Library("{self.ns}", "FRAGMENT")`'
                    )
                self._owned = first._owned
            _defining[self.ns] = self

    @boundary
    def define(
        self,
        schema_or_name: str | Schema,
        fn: Any = None,
        traits: Iterable[Any] = (),
        *,
        composite: bool = False,
        preferred: bool = False,
    ) -> Operator[..., Any]:
        """Defines an operator by a schema, a schema and a function, or a name and annotations."""
        self._require_open("define operators")
        schema = definitions.schema_of(schema_or_name, fn, self.ns)
        self._require_own(schema.name)
        operator = definitions.register(
            schema, fn, self._owned, traits=traits, composite=composite, preferred=preferred
        )
        self._owned[operator] = entry_of(operator).withdraw
        return operator

    @boundary
    def impl(
        self,
        name: Any,
        fn: Any = None,
        platform: str | None = None,
        *,
        kernel_name: str | None = None,
        **options: Any,
    ) -> Any:
        """Registers a kernel for "name.overload", which may be defined later.

        `kernel_name` and `options` are as in `register_kernel`. Without `fn`, returns a decorator.
        """
        self._require_open()
        if isinstance(fn, str):
            raise RegistrationError(
                f"the platform comes after the kernel: `impl(name, fn, {fn!r})`"
            )
        if fn is None:
            return functools.partial(
                self.impl, name, platform=platform, kernel_name=kernel_name, **options
            )
        platform = as_platform(platform) or self.platform
        if self.platform not in (None, platform):
            raise RegistrationError(f"{self!r} takes kernels for {self.platform}, not {platform}")
        name = (name if isinstance(name, str) else name.name).strip().removesuffix(".default")
        name = definitions.schema_of(f"{name}() -> ()", None, self.ns).full_name
        self._require_own(name)
        operator = named(name)
        operator._add_kernel(self._owned, platform, fn, kernel_name, **options)
        self._owned[operator] = entry_of(operator).withdraw
        return fn

    @boundary
    def route(self, primitive: Any, fn: Any = None, platform: str | None = None) -> Any:
        """Registers a route, as `jd.route` does. Without `fn`, returns a decorator."""
        self._require_open()
        if fn is None:
            return functools.partial(self.route, primitive, platform=platform)
        add_route(primitive, as_platform(platform) or self.platform, self._owned, fn)
        self._owned[routes] = routes.withdraw
        return fn

    @boundary
    def class_(self, cls: type) -> type:
        """Registers `cls` as `jd.classes.ns.Name` and as the schema type `ns.Name`. Returns it."""
        self._require_open("register classes")
        registered = register_class(self.ns, cls, self._owned)
        self._owned[registered] = registered.withdraw
        return cls

    def close(self) -> None:
        """Undoes every registration, which brings back whatever they had replaced."""
        with contexts.lock:
            if self._closed:
                return
            self._closed = True
            while self._owned:
                self._owned.popitem()[1](self._owned)
            forget_undefined(self.ns)
            if self.ns in _defining and _defining[self.ns]._owned is self._owned:
                del _defining[self.ns]

    def _require_open(self, to_do: str | None = None) -> None:
        if self._closed:
            raise RegistrationError(f"{self!r} is closed; make a new `jd.Library`")
        if to_do and self.kind == "IMPL":
            raise RegistrationError(f'an IMPL library can\'t {to_do}; use a "DEF" or a "FRAGMENT"')

    def _require_own(self, name: str) -> None:
        if name.partition("::")[0] != self.ns:
            raise RegistrationError(f"`{name}` is not in this library's namespace, `{self.ns}`")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.kind} library {self.ns}, made at {self.origin}>"
