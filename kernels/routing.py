"""Which modules have routes or patterns for each JAX primitive.

A module is imported when the rewriting pass first meets one of its primitives. An entry such as
"exp+reduce_max" waits for a program that has both.
"""

MODULES: dict[str, list[str]] = {}


def _add(module: str, *primitives: str) -> None:
    for primitive in primitives:
        MODULES.setdefault(primitive, []).append(f"jdispatch_kernels.{module}")


# array

# nn

# The patterns of nn
_add("nn.attention.patterns", "dot_general+exp+reduce_max")
_add("nn.cross_entropy.patterns", "exp+log+reduce_max+gather", "exp+log+reduce_max+iota")
_add("nn.normalization.patterns", "reduce_sum+div+rsqrt", "reduce_sum+div+sqrt")
_add("nn.fused.patterns", "dot_general", "conv_general_dilated")
