"""The samples that differ from PyTorch, with a reason and an error. Any other outcome fails."""

import jdispatch as jd

from .samples import Sample

_ALL = ("float32", "int64", "bool")
_DIFFERENCES = {
    ("it reads the storage around a slice, which a JAX array does not have", jd.ShapeError): [
        ("as_strided.partial_views", _ALL, (2,)),
    ],
    ("its offset counts from the start of the storage, not of the slice", AssertionError): [
        ("as_strided.partial_views", _ALL, (1,)),
    ],
    ("next to a term of 10,000, both gradients keep only three digits", AssertionError): [
        ("logcumsumexp", ["float32"], (0, 1)),
    ],
    ("near a pole PyTorch loses digits in the reflection's sine", AssertionError): [
        ("polygamma.polygamma_n_0", ["float32"], (0,)),
    ],
    ("a jax.Ref can't change its shape", jd.ShapeError): [("resize_", _ALL, (0, 2))],
    ("over one element the weight's gradient is 0; PyTorch's is rounding", AssertionError): [
        ("native_layer_norm", ["float32"], (8, 10)),
        ("nn.functional.layer_norm", ["float32"], (2,)),
    ],
}

KNOWN = {
    Sample(name, dtype, number): why
    for why, groups in _DIFFERENCES.items()
    for name, dtypes, numbers in groups
    for dtype in dtypes
    for number in numbers
}
