"""Stable rows of any pytree, found by request id."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax._util.checks import INT32, Arguments, check_range, integers, static_int
from specjax._util.indexing import first_true, select, within
from specjax._util.records import record

IDS = INT32.max  # a wider id saturates to this one, so it is no request's


@record
class RowPool:
    """Binds request ids to rows. Get one from `create`.

    Every method is pure, and works under `jit`. An id is an integer from 0 to 2**31 - 2. Any other
    raises, or is never bound if it is traced.

    Attributes:
        ids: int32 [R], each row's request, or -1.
        written: bool [R], whether the row was set since it was bound.
        data: a pytree of arrays [R, ...].
    """

    ids: jax.Array
    written: jax.Array
    data: Any

    @classmethod
    def create(cls, rows: int, like: Any = None) -> "RowPool":
        """Free rows, each with the shapes and dtypes of the pytree `like`."""
        rows = static_int("rows", rows, 1)
        data = jax.tree.map(lambda x: jnp.zeros((rows, *np.shape(x)), jnp.result_type(x)), like)
        return cls(jnp.full(rows, -1, jnp.int32), jnp.zeros(rows, bool), data)

    def bind(self, id: Any) -> tuple["RowPool", jax.Array]:
        """The id's row. A new id takes the lowest free row, cleared; with none free it gets -1."""
        id = _read("id", id, "")
        bound = self._rows(id)
        new = jnp.where((bound < 0) & within(id, IDS), first_true(self.ids < 0), -1)
        pool = RowPool(
            _put(self.ids, new, id),
            _put(self.written, new, False),
            jax.tree.map(lambda rows: _put(rows, new, jnp.zeros((), rows.dtype)), self.data),
        )
        return pool, jnp.maximum(bound, new)

    def unbind(self, id: Any) -> "RowPool":
        """Frees the id's row, if it has one."""
        row = self.row(id)
        return dataclasses.replace(
            self, ids=_put(self.ids, row, -1), written=_put(self.written, row, False)
        )

    def row(self, id: Any) -> jax.Array:
        """int32 []: the id's row, or -1."""
        return self._rows(_read("id", id, ""))

    def set(self, id: Any, value: Any) -> tuple["RowPool", jax.Array]:
        """Writes one row's pytree. The flag is false, and nothing is written, for an unbound id."""
        row, structure = self.row(id), cast(Any, jax.tree.structure(self.data))
        if jax.tree.structure(value) != structure:
            raise TypeError(f"value must be a {structure}, got {jax.tree.structure(value)}")

        def write(path: Any, rows: jax.Array, leaf: Any) -> jax.Array:
            name, leaf = f"value{jax.tree_util.keystr(path)}", jnp.asarray(leaf)
            Arguments().shape(name, leaf.shape, " ".join(map(str, rows.shape[1:])))
            if jnp.issubdtype(leaf.dtype, jnp.inexact) > jnp.issubdtype(rows.dtype, jnp.inexact):
                raise TypeError(f"{name} must fit the pool's {rows.dtype}, got {leaf.dtype}")
            return _put(rows, row, leaf.astype(rows.dtype))

        data = jax.tree.map_with_path(write, self.data, value)
        return RowPool(self.ids, _put(self.written, row, True), data), row >= 0

    def has(self, id: Any) -> jax.Array:
        """bool []: whether the id is bound and its row has been written."""
        return self._has(self.row(id))

    def get(self, id: Any) -> tuple[Any, jax.Array]:
        """The id's pytree, and `has(id)`. Where that is false it reads as zeros."""
        return self._gather(self.row(id))

    def get_many(self, ids: Any) -> tuple[Any, jax.Array]:
        """`get` for `ids` [N], stacked on a first axis."""
        return self._gather(self._rows(_read("ids", ids, "N")))

    def _rows(self, ids: jax.Array) -> jax.Array:
        same = jnp.expand_dims(self.ids, range(ids.ndim)) == ids[..., None]
        return jnp.where(ids >= 0, first_true(same), -1)

    def _has(self, rows: jax.Array) -> jax.Array:
        return (rows >= 0) & self.written[rows.clip(0)]

    def _gather(self, rows: jax.Array) -> tuple[Any, jax.Array]:
        found = self._has(rows)

        def read(leaf: jax.Array) -> jax.Array:
            values = leaf[rows.clip(0)]
            return select(found, values, jnp.zeros_like(values))

        return jax.tree.map(read, self.data), found


def _read(name: str, ids: Any, shape: str) -> jax.Array:
    ids = integers(Arguments(), name, ids, shape)
    check_range(name, ids, 0, IDS - 1)
    return jnp.asarray(ids, np.int32)


def _put(rows: jax.Array, row: jax.Array, value: Any) -> jax.Array:
    return rows.at[row].set(value, mode="drop", wrap_negative_indices=False)
