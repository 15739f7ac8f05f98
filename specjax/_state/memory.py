"""Keeps a drafter's memory small while it lies unused in a result."""

import dataclasses
from typing import Any

import jax
import numpy as np

from specjax._util.checks import INT32, is_traced
from specjax._util.records import copy_tree

_SMALLEST_TABLE = 1 << 18  # entries


@dataclasses.dataclass(frozen=True)
class _SparseTable:
    """The nonzero entries of an array of integers, on the host."""

    indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, ...]
    sharding: jax.sharding.Sharding | None  # None if the array was not committed to its devices

    def dense(self) -> jax.Array:
        table = np.zeros(self.shape, self.values.dtype)
        table.reshape(-1)[self.indices] = self.values
        return jax.device_put(table, self.sharding)


def snapshot(memory: Any) -> Any:
    """A copy for a `MemoryField`, in which large tables that are mostly empty are sparse."""
    if is_traced(memory):
        return copy_tree(memory)
    leaves, structure = jax.tree.flatten(memory)
    tables = [_sparse(leaf) for leaf in leaves]
    copies = copy_tree([None if table else x for table, x in zip(tables, leaves, strict=True)])
    return jax.tree.unflatten(
        structure, [table or copy for table, copy in zip(tables, copies, strict=True)]
    )


def _sparse(array: Any) -> _SparseTable | None:
    if not (isinstance(array, jax.Array) and array.is_fully_addressable):
        return None
    if not (
        jax.dtypes.issubdtype(array.dtype, np.integer)
        and _SMALLEST_TABLE <= array.size <= INT32.max
    ):
        return None
    flat = np.asarray(array).reshape(-1)
    if np.count_nonzero(used := flat != 0) > flat.size // 8:
        return None
    indices = np.flatnonzero(used).astype(np.int32)
    sharding = array.sharding if array.committed else None
    return _SparseTable(indices, flat[indices], array.shape, sharding)


class MemoryField:
    """A dataclass field with no default, which takes a `snapshot` and reads as the memory."""

    def __set__(self, owner: object, memory: Any) -> None:
        vars(owner)["_memory"] = memory

    def __get__(self, owner: object, _: type) -> Any:
        if owner is None:
            raise AttributeError("memory")
        memory = vars(owner)["_memory"]
        if not any(isinstance(leaf, _SparseTable) for leaf in jax.tree.leaves(memory)):
            return memory
        return jax.tree.map(lambda x: x.dense() if isinstance(x, _SparseTable) else x, memory)
