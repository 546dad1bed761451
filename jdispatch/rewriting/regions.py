"""Finds the stretches of a program that are worth compiling, and replaces them by native code."""

from jax.extend.core import ClosedJaxpr

from jdispatch.rewriting.scope import Scope


def outline(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """One level of a program with its regions compiled; `jaxpr` itself if it has none."""
    return jaxpr
