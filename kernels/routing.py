"""Which modules have routes or patterns for each JAX primitive.

A module is imported when the rewriting pass first meets one of its primitives.
"""

MODULES: dict[str, list[str]] = {}


def _add(module: str, *primitives: str) -> None:
    for primitive in primitives:
        MODULES.setdefault(primitive, []).append(f"jdispatch_kernels.{module}")


# array

# nn
