"""One implementation of an operator, and the calls that it offers to take."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jdispatch.errors import RegistrationError
from jdispatch.registry.foreign_kernel import ForeignKernel
from jdispatch.registry.origin import Origin
from jdispatch.registry.traits import Batched, Trait
from jdispatch.schema import Schema, check_signature, message

CATCH_ALL = "default"
PLATFORMS = {
    "cpu": ("cpu",),
    "gpu": ("cuda", "rocm"),
    "cuda": ("cuda",),
    "rocm": ("rocm",),
    "tpu": ("tpu",),
}
"""Each name that a kernel can register under, and the lowering platforms that it covers."""


def as_platform(platform: str | None) -> str | None:
    """The canonical spelling of a platform's name."""
    if platform is None:
        return None
    canonical = str(platform).strip().lower()
    if canonical not in PLATFORMS:
        known = ", ".join(map(repr, PLATFORMS))
        text = f"unknown platform {platform!r}; use {known}, or None for any"
        if canonical in ("numpy", "numba", "cpp"):
            text += f'. A kernel in that language takes "cpu" and `jd.{canonical}_kernel`'
        raise RegistrationError(text)
    return canonical


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    fn: Callable[..., Any] | ForeignKernel
    origin: Origin
    platform: str | None = None
    when: Callable[..., Any] | None = None
    priority: float = 0
    opt_in: bool = False

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.fn, ForeignKernel)

    @property
    def kind(self) -> str:
        return self.fn.kind if isinstance(self.fn, ForeignKernel) else "jax"

    def runs_on(self, platform: str) -> bool:
        """Whether both its registration and its kind allow this lowering platform."""
        registered = self.platform is None or platform in PLATFORMS[self.platform]
        able = self.fn.platforms if isinstance(self.fn, ForeignKernel) else None
        return registered and (able is None or platform in able)

    def check(self, schema: Schema, traits: Sequence[Trait]) -> None:
        """Raises `RegistrationError` if this kernel can never serve `schema`."""
        if self.name == CATCH_ALL and (self.platform or self.when or self.opt_in):
            text = (
                f"`{CATCH_ALL}` names the catch-all kernel, which takes every call; "
                "give a kernel with a platform, a `when` or `opt_in` another `name`"
            )
            raise RegistrationError(message(schema, text))
        if self.platform and not any(map(self.runs_on, PLATFORMS[self.platform])):
            able = " or ".join(f'"{name}"' for name in getattr(self.fn, "platforms", ()))
            text = f"a {self.kind} kernel can't run on {self.platform}; register it for {able}"
            raise RegistrationError(message(schema, text))
        if isinstance(self.fn, ForeignKernel):
            self.fn.check(schema)
            if self.fn.needs_batch and not any(isinstance(trait, Batched) for trait in traits):
                text = (
                    f"kernel `{self.name}` works row by row, which needs the trait `Batched` or "
                    "`Elementwise`; if the rows are independent, define the operator with "
                    "`traits=[jd.traits.Batched]`"
                )
                raise RegistrationError(message(schema, text))
        elif hasattr(self.fn, "py_func"):
            text = "JAX can't trace a function that Numba compiles; wrap it in `jd.numba_kernel`"
            raise RegistrationError(message(schema, text))
        else:
            check_signature(schema, self.fn, "kernel")
        if self.when is not None:
            check_signature(schema, self.when, "`when` predicate")
