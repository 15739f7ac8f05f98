"""Prefix caching: keeps what requests have computed for later ones, from call to call too.

The pages of a shared pool stay where they are, and its `PageIndex` finds them. What a request has
outside such a pool is copied out of its row as a snapshot.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._nn import cache_rows
from specjax._protocols import Drafter, Target
from specjax._round.paging import free_pages
from specjax._round.prefix_sharing import (
    drafter_lookahead,
    load_prefix,
    observe_skipped_text,
    row_caches,
    why_not_shared,
)
from specjax._round.rules import parse_rule
from specjax._sharding.mesh import PerDevice, local_batch, mesh_of, per_shard, to_host
from specjax._state.state import State
from specjax._util.checks import INT32, is_traced, static_int
from specjax._util.control_flow import cond_in_place
from specjax._util.records import copy_tree, on_mesh, record


class PrefixCache:
    """Carries the KV cache from call to call. Pass it as `prefix_cache=`, outside `jit`.

    A prompt that starts like an earlier prompt, or like one with its answer, pays only for the
    rest. The output does not change. It empties itself when it is used with other weights.

    Args:
        max_snapshots: how many texts it keeps a copy for, of all that is not in shared pages: a
            dense KV cache, sliding windows, recurrent state, or a drafter's KV cache.
    """

    def __init__(self, *, max_snapshots: int = 16) -> None:
        self._max_snapshots = static_int("max_snapshots", max_snapshots, 0)
        self._store: PrefixStore | None = None

    def clear(self) -> None:
        """Forgets every text, and frees the memory."""
        self._store = None


def why_not_cached(target: Target, drafter: Drafter | None, rule: Any) -> str | None:
    if not _targets.has_kv_caches(target):
        return "the target is not from models.from_pretrained"
    return why_not_shared(target, drafter, parse_rule(rule))


def open_store(cache: Any, target: Target, drafter: Drafter | None, rule: Any) -> "PrefixStore":
    """What `cache` holds for these weights."""
    if not isinstance(cache, PrefixCache):
        raise TypeError(f"prefix_cache must be a specjax.PrefixCache, got {cache!r:.80}")
    _targets.require_target("target", target)
    if reason := why_not_cached(target, drafter, rule):
        raise ValueError(f"prefix_cache cannot be used: {reason}")
    # Under `jit` a new array is traced, even if every argument is a constant.
    if is_traced((target, drafter, jax.device_put(0))):
        raise TypeError("prefix_cache cannot be used under jit, since a call changes it")
    weights = target, drafter if jax.tree.leaves(drafter) else None
    if cache._store is None or not cache._store.is_for(weights):
        cache._store = PrefixStore(weights, cache._max_snapshots)
    return cache._store


def store_of(cache: PrefixCache | None) -> "PrefixStore | None":
    """The one that was just opened. A call keeps it, whatever weights the cache meets later."""
    return None if cache is None else cache._store


@record
class _Copies:
    parts: Any = on_mesh(per_device=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    text: np.ndarray  # the `length` committed tokens, and the pending one
    length: int
    replica: int  # on a mesh, the index along "data" of the devices that have it
    rewinds: bool  # whether it serves for any prefix of its text, and not only for the whole
    copies: _Copies

    def usable(self, text: np.ndarray, most: int, lookahead: int) -> int:
        """How many of the tokens of `text` it spares, up to `most`."""
        size = min(len(text), len(self.text))
        common = int(np.append(text[:size] != self.text[:size], True).argmax())
        length = max(0, min(common - lookahead, self.length, most))
        return length if self.rewinds or length == self.length else 0

    def covers(self, other: "_Snapshot") -> bool:
        whole = self.usable(other.text, other.length, 1) == other.length
        return whole and self.replica == other.replica and self.rewinds >= other.rewinds


class Hit(NamedTuple):
    """What the snapshots allow for a prompt. The pool may hold less."""

    length: int
    rewinds: bool = True
    copies: _Copies | None = None


class PrefixStore:
    """A `PrefixCache`'s content for one set of weights."""

    def __init__(self, weights: Any, max_snapshots: int) -> None:
        leaves, self._structure = jax.tree.flatten(weights)
        self._weights = [weakref.ref(leaf) for leaf in leaves]
        self._max_snapshots = max_snapshots
        self._snapshots: list[_Snapshot] = []  # least recently used first
        self._latest: tuple[State, bool] | None = None

    def is_for(self, weights: Any) -> bool:
        leaves, structure = jax.tree.flatten(weights)
        pairs = zip(self._weights, leaves, strict=False)
        return structure == self._structure and all(old() is new for old, new in pairs)  # type: ignore[operator]

    def track(self, state: State, *, ended: bool) -> None:
        """Notes a call's latest state, which the next call will `take_pool` from."""
        self._latest = state, ended

    def take_pool(self) -> Any:
        """Saves the last call's requests, and returns its shared pool, to be donated; or None."""
        latest, self._latest = self._latest, None
        # A state that was donated to a call which was then interrupted is lost.
        if latest is None or any(leaf.is_deleted() for leaf in jax.tree.leaves(latest[0].cache)):
            return None
        state, ended = latest
        self.save_snapshots(state, range(len(state.status)))
        if (pool := cache_rows.shared_pool(state.cache)) is None:
            return None
        mesh = mesh_of(state)
        kv = pool.kv if ended else copy_tree(pool.kv)  # The last call may yet go on.
        return kv if mesh is None else PerDevice.of(kv, mesh), _updated_index(state).parts

    def save_prompts(self, state: State) -> None:
        """After prefill, where the snapshot of a whole answer would not serve its prompt too."""
        if cache_rows.rewind_limit(row_caches(state)) < INT32.max:
            self.save_snapshots(state, range(len(state.status)))

    def save_snapshots(self, state: State, rows: Iterable[int]) -> None:
        caches, progress = row_caches(state), state.progress
        if not (self._max_snapshots and cache_rows.needs_copies(caches)):
            return
        text, committed, resident = to_host((state.text, progress.committed, progress.resident))
        rows = [row for row in rows if committed[row] and (resident is None or resident[row])]
        for row in rows[-self._max_snapshots :]:
            length, which = int(committed[row]), np.arange(len(text)) == row
            rewinds = length <= cache_rows.rewind_limit(caches)
            own = text[row, : length + 1].copy(), length, _replica(state, row), rewinds
            new = _Snapshot(*own, _Copies(None))
            kept = next((old for old in self._snapshots if old.covers(new)), None)
            kept = kept or _Snapshot(*own, _read_row(state, which))
            others = [old for old in self._snapshots if not kept.covers(old)]
            self._snapshots = [*others, kept][-self._max_snapshots :]

    def find(self, state: State, row: int, prompt: np.ndarray) -> Hit:
        most = len(prompt) - 1  # The last token is run for its logits.
        if not cache_rows.needs_copies(row_caches(state)):
            return Hit(most)
        own = [old for old in self._snapshots if old.replica == _replica(state, row)]
        lengths = [old.usable(prompt, most, drafter_lookahead(state)) for old in own]
        if not any(lengths):
            return Hit(0)
        best = own[int(np.argmax(lengths))]
        self._snapshots = [*(old for old in self._snapshots if old is not best), best]
        return Hit(max(lengths), best.rewinds, best.copies)


def load_hit(target: Target, drafter: Drafter | None, state: State, row: int, hit: Hit) -> State:
    """Starts the request that waits in `row` after its cached prefix. It donates the state."""
    which = np.arange(len(state.status)) == row
    return _load(target, drafter, state, which, hit) if hit.length else state


def load_prompts(
    target: Target, drafter: Drafter | None, state: State, store: PrefixStore
) -> State:
    """`load_hit` for each request of a new state."""
    text, lengths, running = map(
        np.array, to_host((state.text, state.requests.prompt_lengths, state.running))
    )
    for row in np.flatnonzero(running).tolist():
        hit = store.find(state, row, text[row, : lengths[row]])
        state = load_hit(target, drafter, state, row, hit)
    return state


def cached_prefix(state: State, text: jax.Array, hit: Hit) -> tuple[Any, jax.Array]:
    """The pages that hold the usable prefix of `text` [C], if there is a pool, and its length."""
    pool = cache_rows.shared_pool(state.cache)
    if pool is None or pool.index is None or pool.table is None:
        return None, jnp.int32(hit.length)
    pages, length = pool.index.match(text, pool.table.shape[1])
    length = jnp.minimum(length, hit.length).astype(jnp.int32)
    return pages, jnp.where(hit.rewinds | (length == hit.length), length, 0)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def _load(
    target: Target, drafter: Drafter | None, state: State, which: jax.Array, hit: Hit
) -> State:
    row, before = jnp.argmax(which), state.progress.committed
    pages, length = cached_prefix(state, state.text[row], hit)
    copies = None if hit.copies is None else hit.copies.parts
    state = cond_in_place(
        (which & state.waiting).any() & (length > 0),
        lambda state: load_prefix(target, state, row, length, pages, copies),
        state,
    )
    return observe_skipped_text(target, drafter, state, before)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def index_and_free(target: Target, drafter: Drafter | None, state: State) -> State:
    """Puts every request's text in the pool's index, and frees the pages of finished requests."""
    if cache_rows.shared_pool(state.cache) is not None:
        cache = cache_rows.replace_pool(state.cache, index=_insert(state))
        state = dataclasses.replace(state, cache=cache)
    resident = jnp.where(state.running, state.progress.resident, False)
    return free_pages(target, state.with_progress(resident=resident))


@jax.jit
@per_shard()
def _updated_index(state: State) -> _Copies:
    return _Copies(_insert(state))


def _insert(state: State) -> Any:
    pool: Any = cache_rows.shared_pool(state.cache)
    committed = jnp.where(state.progress.resident, state.progress.committed, 0)  # type: ignore[arg-type]
    return pool.index.insert(pool.table, state.text, committed)


@jax.jit
@per_shard()
def _read_row(state: State, which: jax.Array) -> _Copies:
    return _Copies(cache_rows.read_row(row_caches(state), jnp.argmax(which)))


def _replica(state: State, row: int) -> int:
    return row // local_batch(len(state.status), mesh_of(state))
