"""Routes for `qr`, and for eigenvalues and singular values alone.

Eigenvectors and singular vectors would not have LAPACK's signs.
"""

from typing import Any

import jax
import jax.numpy as jnp

import jdispatch as jd

from .definition import eigh, qr, svd

Array = jax.Array


def _is_plain(a: Array, subset_by_index: Any, algorithm: Any) -> bool:
    is_default = algorithm is None or algorithm.name == "DEFAULT"
    return (
        a.ndim > 2 and a.dtype in ("float32", "float64") and subset_by_index is None and is_default
    )


@jd.route("qr", platform="cpu")
def _(a: Array, *, pivoting: bool, full_matrices: bool, site: Any, **_: Any) -> Any:
    is_larger = full_matrices and a.shape[-2] > a.shape[-1]
    if pivoting or is_larger or site.may_be_split or not _is_plain(a, None, None):
        return NotImplemented
    return qr(a)


@jd.route("eigh", platform="cpu")
def _(a: Array, *, lower: bool, subset_by_index: Any, algorithm: Any, site: Any, **_: Any) -> Any:
    vectors, values = site.results
    if vectors.is_used or not _is_plain(a, subset_by_index, algorithm):
        return NotImplemented
    return {values: eigh(jnp.where(jnp.tri(a.shape[-1], dtype=bool) == lower, a, a.mT))[0]}


@jd.route("svd", platform="cpu")
def _(a: Array, *, compute_uv: bool, subset_by_index: Any, algorithm: Any, **_: Any) -> Any:
    if compute_uv or not _is_plain(a, subset_by_index, algorithm):
        return NotImplemented
    return [svd(a)[1]]
