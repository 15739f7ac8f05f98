"""Runs the steps of a plan for scoring. Each pass is a call of its own, so Python sees Ctrl-C."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._backends.dispatch import Implementation, looping_on_cpu
from specjax._engine.score_plan import Step, Trie
from specjax._protocols import Block, Target
from specjax._sampling.ranking import argmax
from specjax._sharding.mesh import mesh_of, per_shard, to_host
from specjax._sharding.shard_spec import DATA
from specjax._state.logprobs import Logprobs, logprob_entries
from specjax._util.control_flow import order_after
from specjax._util.records import on_mesh, record


class Shape(NamedTuple):
    """Of a device's blocks and cache. A copy of a cache is of all its rows, so it needs one row."""

    rows: int
    width: int
    slots: int


def replicas(target: Target) -> int:
    mesh = mesh_of(target)
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


class Scorer:
    """Fills in the scores of a trie's nodes. A root keeps the values that mean none."""

    def __init__(self, target: Target, trie: Trie, k: int, implementation: Implementation) -> None:
        self.target, self.trie, self.k, self.implementation = target, trie, k, implementation
        count = len(trie.tokens)
        self.logprobs, self.is_greedy = np.zeros(count, np.float32), np.zeros(count, bool)
        self.top_tokens = np.full((count, k), -1, np.int32)
        self.top_logprobs = np.full((count, k), -np.inf, np.float32)
        self._was_run = np.zeros(count, bool)

    def run(self, jobs: list[list[Step]], shape: Shape) -> None:
        """Deals the jobs out to the rows, which then take their steps together."""
        rows: list[list[Step]] = [[] for _ in range(shape.rows * replicas(self.target))]
        for job in sorted(jobs, key=len, reverse=True):
            min(rows, key=len).extend(job)
        new_cache = functools.partial(_init_cache, self.target, shape.rows, shape.slots)
        cache = new_cache()
        copies: dict[int, _Local] = {}
        for steps in itertools.zip_longest(*rows, fillvalue=Step([], [])):
            for copy, which in _by_copy([step.restore for step in steps]):
                cache = _overwrite(cache, copies[copy], which)
            tree = self._tree(steps, shape.width)
            cache, logits, *rest = _run_tree(self.target, cache, tree, self.implementation)
            greedy, granted = to_host(rest)
            if not granted.all():
                needed = (tree.start + tree.valid.sum(1))[~granted].max()
                raise ValueError(
                    f"a text needs at least {needed} slots, which the target's pool does not have: "
                    "give it more pages"
                )
            self._score_children(steps, logits, greedy)
            del logits  # or the next pass's would be held beside them
            for copy, which in _by_copy([step.save for step in steps]):
                copies[copy] = _overwrite(copies.get(copy) or new_cache(), cache, which)

    def _tree(self, steps: Sequence[Step], width: int) -> "_Tree":
        trie, nodes = self.trie, _padded([step.nodes for step in steps], width)
        parents = []
        for step in steps:
            index = {node: i for i, node in enumerate(step.nodes)}
            parents.append([index.get(parent, -1) for parent in trie.parents[step.nodes].tolist()])
        start = np.where(nodes[:, 0] >= 0, trie.depths[nodes[:, 0]], 0)
        path = _padded([step.path for step in steps], width)
        return _Tree(trie.tokens[nodes], _padded(parents, width), nodes >= 0, start, path)

    def _score_children(self, steps: Sequence[Step], logits: "_Local", greedy: np.ndarray) -> None:
        trie, width = self.trie, greedy.shape[1]
        parents: list[list[int]] = [[] for _ in steps]
        children: list[list[int]] = [[] for _ in steps]
        for row, step in enumerate(steps):
            for i, node in enumerate(step.nodes):
                if not self._was_run[node]:
                    self._was_run[node] = True
                    parents[row] += [i] * len(trie.children[node])
                    children[row] += trie.children[node]
        # A node may have any number of children, and a program has room for only so many.
        for first in range(0, max(map(len, children)), width):
            at, nodes = (
                _padded([row[first : first + width] for row in each], width)
                for each in (parents, children)
            )
            live = nodes >= 0
            tokens = np.where(live, trie.tokens[nodes], -1)
            found = to_host(_logprobs(logits, at, tokens, self.k, self.implementation))
            self.is_greedy[nodes[live]] = (np.take_along_axis(greedy, at, 1) == tokens)[live]
            self.logprobs[nodes[live]] = found.chosen[live]
            self.top_tokens[nodes[live]] = found.top_tokens[live]
            self.top_logprobs[nodes[live]] = found.top[live]


def _padded(rows: Sequence[list[int]], width: int) -> np.ndarray:
    return np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)


def _by_copy(copies: list[int | None]) -> Iterator[tuple[int, np.ndarray]]:
    """Each copy of the cache that a row names, and bool [B], the rows that name it."""
    for copy in sorted({copy for copy in copies if copy is not None}):
        yield copy, np.array([own == copy for own in copies])


class _Tree(NamedTuple):
    tokens: Any  # int32 [B, T]
    parents: Any  # int32 [B, T]
    valid: Any  # bool [B, T]
    start: Any  # int32 [B]
    path: Any  # int32 [B, T], the nodes to commit and then -1


@record
class _Local:
    """What stays on the device that computed it."""

    value: Any = on_mesh(per_device=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
@per_shard(static=("rows", "slots"))
def _init_cache(target: Target, rows: int, slots: int) -> _Local:
    # It will be donated, so it must not share a buffer with the target.
    return _Local(jax.tree.map(jnp.copy, target.init_cache(rows, slots)))


@functools.partial(jax.jit, donate_argnums=0)
@per_shard()
def _overwrite(old: _Local, new: _Local, which: jax.Array) -> _Local:
    """`new` on the devices whose one row is marked in `which`, and `old` on the others."""
    return jax.tree.map(functools.partial(jnp.where, which[0]), new, old)


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3)
@per_shard(static=("implementation",))
def _run_tree(
    target: Target, cache: _Local, tree: _Tree, implementation: Implementation
) -> tuple[_Local, _Local, jax.Array, jax.Array]:
    """The cache, the logits, each node's greedy token, and whether each row got its pages."""
    end = tree.start + tree.valid.sum(1, dtype=jnp.int32)
    own, granted = _targets.reserve(target, cache.value, end)
    valid = tree.valid & granted[:, None]
    block = Block.from_tree(
        tree.tokens, tree.parents, tree.start, valid, implementation=implementation
    )
    block = dataclasses.replace(block, _reads_padding=False)
    output, own = _targets.forward(target, own, block)
    path = jnp.where(granted[:, None], tree.path, -1)
    count = (path >= 0).sum(1, dtype=jnp.int32)
    own = _targets.commit(target, own, block, order_after(output.logits, path), count)
    greedy = argmax(output.logits, valid, implementation=implementation)
    return _Local(own), _Local(output.logits), greedy, granted


# A program apart from the pass, so that another `k` does not compile the model again.
@functools.partial(jax.jit, static_argnums=(3, 4))
@per_shard(static=("k", "implementation"))
def _logprobs(
    logits: _Local, nodes: jax.Array, tokens: jax.Array, k: int, implementation: Implementation
) -> Logprobs:
    """Of `tokens` [B, T] after `nodes` [B, T], both padded with -1, computed as a round does."""
    batch, width = tokens.shape
    empty = Logprobs.empty(batch, width, k, processed=False)

    def write(old: Logprobs, first: jax.Array | int, count: int) -> Logprobs:
        at, own = (jax.lax.dynamic_slice_in_dim(x, first, count, 1) for x in (nodes, tokens))
        rows = jax.nn.log_softmax(_targets.logits_at(logits.value, at).astype(jnp.float32))
        new = logprob_entries(rows, own, k, implementation)
        return old.write(jnp.full(batch, first, jnp.int32), new, implementation)

    def one_at_a_time() -> Logprobs:
        most = (tokens >= 0).sum(1, dtype=jnp.int32).max()
        return jax.lax.fori_loop(jnp.int32(0), most, lambda j, old: write(old, j, 1), empty)

    return looping_on_cpu(
        implementation, loop=one_at_a_time, at_once=lambda: write(empty, 0, width)
    )
