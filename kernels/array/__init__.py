"""The `array` namespace: sorting, selection, searching, scans and sparse products."""

from . import (  # noqa: F401
    argmax,
    counting,
    quantile,
    recurrence,
    scans,
    searchsorted,
    sorting,
    sparse,
    top_k,
    unique,
)
