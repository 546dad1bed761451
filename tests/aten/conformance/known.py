"""The samples that differ from PyTorch, each with its reason. One that stops differing fails."""

from .samples import Sample

_ALL = ("float32", "int64", "bool")
_DIFFERENCES = {
    "it reads the storage around a slice, which a JAX array does not have": [
        ("as_strided.partial_views", _ALL, (1, 2)),
    ],
    "a jax.Ref can't change its shape": [("resize_", _ALL, (0, 2))],
    "over one element the weight's gradient is 0; PyTorch gives a rounding error": [
        ("native_layer_norm", ["float32"], (8, 10)),
        ("nn.functional.layer_norm", ["float32"], (2,)),
    ],
}

KNOWN = {
    Sample(name, dtype, number): reason
    for reason, groups in _DIFFERENCES.items()
    for name, dtypes, numbers in groups
    for dtype in dtypes
    for number in numbers
}
