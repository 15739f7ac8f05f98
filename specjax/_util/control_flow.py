"""Control flow that keeps a KV cache in place, and that does not make a GPU wait for the host."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from specjax._util.devices import on_cpu, on_gpu
from specjax._util.indexing import first_true

T = TypeVar("T")

_FIRST_JAX_WITHOUT_COPIES = (0, 12, 1)


def while_or_repeat(
    needed: Callable[[T], jax.Array], update: Callable[[T], T], carry: T, *, gpu_turns: int
) -> T:
    """A `while_loop`, except that a GPU takes exactly `gpu_turns` turns and tests nothing.

    So `update` must be harmless when it is no longer `needed`.
    """
    if on_gpu():
        return repeat(gpu_turns, update, carry)
    return jax.lax.while_loop(needed, update, carry)


def repeat(turns: int, update: Callable[[T], T], carry: T) -> T:
    if turns == 1:
        return update(carry)
    return jax.lax.fori_loop(0, turns, lambda _, carry: update(carry), carry)


def map_rows(function: Callable[[jax.Array], T], wanted: jax.Array, blank: T) -> T:
    """`blank` [B, ...], with `function(row)` [1, ...] in each row that is `wanted`, bool [B]."""
    rows = jnp.arange(len(wanted), dtype=jnp.int32)

    def write(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        row, results = carry
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
        return first_true(wanted & (rows > row)), jax.tree.map(put, results, function(row))

    return jax.lax.while_loop(lambda carry: carry[0] >= 0, write, (first_true(wanted), blank))[1]


def cond_in_place(needed: jax.Array, update: Callable[[T], T], carry: T) -> T:
    """`update(carry)` if it is `needed`, and else `carry`."""
    if not _copies_caches():
        return jax.lax.cond(needed, update, lambda same: same, carry)
    # A loop that runs once or not at all.
    done = jnp.zeros_like(needed)
    return jax.lax.while_loop(lambda c: c[0], lambda c: (done, update(c[1])), (needed, carry))[1]


def switch_in_place(index: jax.Array, branches: Sequence[Callable[[T], T]], carry: T) -> T:
    if not _copies_caches():
        return jax.lax.switch(index, branches, carry)
    for i, branch in enumerate(branches):
        carry = cond_in_place(index == i, branch, carry)
    return carry


def order_after(logits: jax.Array, path: jax.Array) -> jax.Array:
    """A `path` that was known beforehand, made to depend on its pass's `logits` [B, R, V].

    XLA orders by data alone, and copies a cache whose commit could run before attention has read
    it.
    """
    if not on_cpu():
        return jax.lax.optimization_barrier((logits, path))[1]
    # A CPU drops a barrier too early. The path's padding means nothing, so the logits can set it.
    return jnp.where(path >= 0, path, -1 - jnp.isnan(logits[:, :1, 0]).astype(jnp.int32))


def _copies_caches() -> bool:
    """On a CPU, jax 0.10 copies a cache around a `cond`."""
    return on_cpu() and jax.__version_info__ < _FIRST_JAX_WITHOUT_COPIES
