"""Prefix caching: keeps what requests have computed for later ones, from call to call too.

The pages of a shared pool stay where they are, and its `PageIndex` finds them. What a request has
outside such a pool is copied out of its row as a snapshot.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from specjax import _targets
from specjax._engine.prefix_programs import Copies, Hit, copy_row, load_hit, updated_index
from specjax._nn import cache_rows
from specjax._protocols import Drafter, Target
from specjax._round.prefix_sharing import (
    drafter_lookahead,
    row_caches,
    why_not_shared,
)
from specjax._round.rules import parse_rule
from specjax._sharding.mesh import PerDevice, local_batch, mesh_of, to_host
from specjax._state.state import State
from specjax._util.checks import is_traced, static_int
from specjax._util.padding import bucket
from specjax._util.records import copy_tree

_SMALLEST_SNAPSHOT = 64  # slots
# A cache that cannot be cut back is copied so many tokens before a prompt's end. The copy then also
# serves the same prompt again, and a chat whose template opens an answer with `<think>` and drops
# that from the next turn.
_PROMPT_TAIL = 8
_DEFAULT_SNAPSHOTS, _DEFAULT_MEMORY_SHARE = 64, 0.25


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


def default_store(target: Target, drafter: Drafter | None, rule: Any) -> "PrefixStore | None":
    """For one call of `generate_many`. Nobody asked for its snapshots, so they must stay small."""
    _targets.require_target("target", target)
    if not _targets.is_paged(target) or why_not_cached(target, drafter, rule):
        return None
    return PrefixStore(None, _DEFAULT_SNAPSHOTS, memory_share=_DEFAULT_MEMORY_SHARE)


def open_store(
    cache: Any, target: Target, drafter: Drafter | None, rule: Any
) -> "PrefixStore | None":
    """What `cache` holds for these weights."""
    if cache is None or cache is False:
        return None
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
    return cache._store if cache else None


@dataclasses.dataclass(frozen=True, eq=False)
class _Snapshot:
    text: np.ndarray  # the `length` committed tokens, and the pending one
    length: int
    replica: int  # on a mesh, the index along "data" of the devices that have it
    rewinds: bool  # whether it serves for any prefix of its text, and not only for the whole
    copies: Copies

    @functools.cached_property
    def nbytes(self) -> int:
        return _nbytes(self.copies)

    def usable(self, text: np.ndarray, most: int, lookahead: int) -> int:
        """How many of the tokens of `text` it spares, up to `most`."""
        size = min(len(text), len(self.text))
        common = int(np.append(text[:size] != self.text[:size], True).argmax())
        length = max(0, min(common - lookahead, self.length, most))
        return length if self.rewinds or length == self.length else 0

    def covers(self, other: "_Snapshot") -> bool:
        whole = self.usable(other.text, other.length, 1) == other.length
        return whole and self.replica == other.replica and self.rewinds >= other.rewinds


class PrefixStore:
    """A `PrefixCache`'s content for one set of weights.

    Args:
        memory_share: the most that snapshots take beside the newest two, over the state's caches.
    """

    def __init__(self, weights: Any, max_snapshots: int, memory_share: float = math.inf) -> None:
        leaves, self._structure = jax.tree.flatten(weights)
        self._weights = list(map(_reference, leaves))
        self._max_snapshots, self._memory_share = max_snapshots, memory_share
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
        return kv if mesh is None else PerDevice.of(kv, mesh), updated_index(state).parts

    def snapshot_points(self, state: State) -> np.ndarray:
        """int32 [B]: the length at which a waiting prompt is still to get its snapshot, or -1."""
        committed, lengths = to_host((state.progress.committed, state.requests.prompt_lengths))
        is_early = lengths > max(cache_rows.rewind_limit(row_caches(state)), _PROMPT_TAIL)
        points = np.where(is_early, lengths - _PROMPT_TAIL, lengths)
        return np.where((committed < points) & (self._max_snapshots > 0), points, -1)

    def save_prompts(self, state: State, points: np.ndarray) -> None:
        """Those whose prefill has now reached their `snapshot_points`."""
        reached = to_host(state.progress.committed) == points
        self.save_snapshots(state, np.flatnonzero(reached).tolist())

    def save_snapshots(self, state: State, rows: Collection[int]) -> None:
        caches, progress = row_caches(state), state.progress
        if not (rows and self._max_snapshots and cache_rows.needs_copies(caches)):
            return
        text, committed, resident = to_host((state.text, progress.committed, progress.resident))
        distinct = {
            (_replica(state, row), text[row, : committed[row] + 1].tobytes()): row
            for row in rows
            if committed[row] and (resident is None or resident[row])
        }
        for row in list(distinct.values())[-self._max_snapshots :]:
            length, which = int(committed[row]), np.arange(len(text)) == row
            rewinds = length <= cache_rows.rewind_limit(caches)
            own = text[row, : length + 1].copy(), length, _replica(state, row), rewinds
            new = _Snapshot(*own, Copies(None))
            kept = next((old for old in self._snapshots if old.covers(new)), None)
            slots = bucket(length, _SMALLEST_SNAPSHOT)
            kept = kept or _Snapshot(*own, copy_row(state, which, slots))
            snapshots = [*(old for old in self._snapshots if not kept.covers(old)), kept]
            totals = np.cumsum([old.nbytes for old in reversed(snapshots)])
            fitting = max(2, int((totals <= self._memory_share * _nbytes(caches)).sum()))
            self._snapshots = snapshots[-min(fitting, self._max_snapshots) :]

    def snapshot_sizes(self, state: State) -> list[int]:
        """The slots that its snapshots can have. Each size has programs of its own."""
        if not (self._max_snapshots and cache_rows.needs_copies(row_caches(state))):
            return []
        return sorted({bucket(n + 1, _SMALLEST_SNAPSHOT) for n in range(state.text.shape[1])})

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


def rewinds_fully(state: State) -> bool:
    """Whether the snapshot of a whole answer serves its prompt too."""
    return cache_rows.rewind_limit(row_caches(state)) >= state.text.shape[1]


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


def _reference(leaf: Any) -> Callable[[], Any]:
    """Weak for an array, so that old weights can be freed."""
    return weakref.ref(leaf) if isinstance(leaf, jax.Array) else lambda: leaf


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _replica(state: State, row: int) -> int:
    return row // local_batch(len(state.status), mesh_of(state))
