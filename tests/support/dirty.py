"""The worst that earlier requests and rejected nodes can leave in a built-in model's cache."""

import dataclasses

import jax
import numpy as np

from specjax._nn.kv_cache import KvCache


def nan_kinds(implementation):
    """Which of keys and values can be NaN in a cache. Only `ffi` ever stores a NaN value."""
    return np.s_[:] if implementation == "ffi" else np.s_[:1]


def after_nan(cache):
    """A cache of these shapes, with NaN wherever one can be, and huge values elsewhere."""

    def fill(part):
        if not isinstance(part, KvCache):
            return np.full(part.shape, np.nan, part.dtype)
        kv = jax.tree.map(lambda array: np.full(array.shape, 1e30, array.dtype), part.kv)
        jax.tree.leaves(kv)[0][:, :, nan_kinds(part.implementation)] = np.nan
        return dataclasses.replace(part, kv=kv)

    return jax.tree.map(fill, cache, is_leaf=lambda node: isinstance(node, KvCache))
