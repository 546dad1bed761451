"""Which modules have routes or patterns for each JAX primitive.

A module is imported when the rewriting pass first meets one of its primitives. An entry such as
"exp+reduce_max" waits for a program that has both. Of two routes, the one listed later is tried
first.
"""

MODULES: dict[str, list[str]] = {}


def _add(module: str, *primitives: str) -> None:
    for primitive in primitives:
        MODULES.setdefault(primitive, []).append(f"jdispatch_kernels.{module}")


# array
_add("array.argmax.routes", "argmax", "argmin")
_add("array.counting.routes", "scatter-add")
_add("array.scans.routes", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_add("array.sorting.routes", "sort")
_add("array.sparse.routes", "scatter-add", "bcoo_dot_general", "bcoo_dot_general_sampled")
_add("array.sparse.routes", "gather")
_add("array.top_k.routes", "top_k")
_add("array.counting.patterns", "cumsum+scatter-add+rem")
_add("array.quantile.patterns", "sort+floor", "sort+ceil")
_add("array.searchsorted.patterns", "scan+convert_element_type")
_add("array.unique.patterns", "sort+cumsum+scatter-add")

# linalg
_add("linalg.orthogonal.routes", "qr", "eigh", "svd")
_add("linalg.products.routes", "dot_general")

# random
_add("random.gamma.routes", "random_gamma")
_add("random.poisson.routes", "random_poisson", "while+sqrt+log+ne")
_add("random.shuffle.routes", "sort")
_add("random.threefry.routes", "random_bits", "random_split", "random_fold_in")

# nn
_add("nn.attention.routes", "scatter")
_add("nn.convolution.routes", "conv_general_dilated")
_add("nn.pooling.routes", "reduce_window_max", "reduce_window_min")
_add("nn.pooling.routes", "select_and_scatter_add", "select_and_gather_add")

# The patterns of nn
_add("nn.attention.patterns", "dot_general+exp+reduce_max")
_add("nn.cross_entropy.patterns", "exp+log+reduce_max+gather", "exp+log+reduce_max+iota")
_add("nn.normalization.patterns", "reduce_sum+div+rsqrt", "reduce_sum+div+sqrt")
_add("nn.fused.patterns", "dot_general", "conv_general_dilated")
