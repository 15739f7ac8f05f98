"""Small targets whose answers NumPy can give exactly, and drafters of known quality."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax._protocols import Block, Context, Output, Pass, Proposal, Setup
from specjax._util.records import record, static

PRIME = 8191


def mixed(token: Any, position: Any) -> Any:
    return (token + 1) * (position % 89 + 3) % PRIME * (position + 7) % PRIME


@record
class ToyTarget:
    """Its logits hash every token that a node sees, each with the position it was cached at.

    A wrong mask, position, slot or commit therefore changes the output. Whatever a round promises
    a target is checked too: a broken promise turns the logits to NaN. Get one from `make`.
    """

    table: jax.Array  # [states, V]
    max_context: int | None = static(None)
    max_block: int | None = static(None)
    chains_only: bool = static(False)
    skips_padding: bool = static(True)

    @classmethod
    def make(
        cls, vocab_size: int = 23, *, states: int = 101, seed: int = 0, **limits: Any
    ) -> "ToyTarget":
        """With `vocab_size` random logits, drawn under `seed`, for each of `states` hashes.

        Args:
            limits: any of `max_context`, `max_block`, `chains_only` and `skips_padding`, which it
                then states; see `Target`.
        """
        table = np.random.default_rng(seed).normal(size=(states, vocab_size)) * 2
        return cls(jnp.asarray(table, jnp.float32), **limits)

    def init_cache(self, batch: int, slots: int) -> jax.Array:
        return jnp.full((batch, slots), 77, jnp.int32)

    def forward(self, cache: jax.Array, block: Block) -> tuple[Output, jax.Array]:
        nodes, (states, vocab_size) = block.tokens.shape[1], self.table.shape
        assert nodes <= (self.max_block or nodes)
        cache = ops.write_kv(cache, mixed(block.tokens, block.positions), block.start)
        total = jnp.where(block.mask(cache.shape[1]), cache[:, None], 0).sum(-1)
        kept = (block.start + nodes <= cache.shape[1])[:, None]
        kept &= (block.tokens >= 0) & (block.tokens < vocab_size)
        kept &= block.positions < (self.max_context or 1 << 30)
        if self.chains_only:
            kept &= ~block.valid | (block.parents == jnp.arange(nodes)[None] - 1)
        return Output(jnp.where(kept.all(), self.table[total % states], jnp.nan)), cache

    def commit(
        self, cache: jax.Array, block: Block, path: jax.Array, count: jax.Array
    ) -> jax.Array:
        return ops.commit_kv(cache, block.start, path, count)

    def logits(self, text: Sequence[int]) -> np.ndarray:
        """[V] after `text`, in NumPy and with no cache."""
        total = sum(mixed(int(token), position) for position, token in enumerate(text))
        return np.asarray(self.table)[total % len(self.table)]


@record
class BigramTarget:
    """Its logits are the row of `table` [V, V] for the last token."""

    table: jax.Array
    skips_padding = True

    @classmethod
    def counting(cls, vocab_size: int = 12) -> "BigramTarget":
        """Token t is followed by t + 1, and the last by 0."""
        return cls(jnp.asarray(np.roll(np.eye(vocab_size, dtype=np.float32), 1, 1)))

    def init_cache(self, batch: int, slots: int) -> tuple[()]:
        return ()

    def forward(self, cache: Any, block: Block) -> tuple[Output, Any]:
        return Output(self.table[block.tokens]), cache

    def commit(self, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
        return cache

    def logits(self, text: Sequence[int]) -> np.ndarray:
        """[V] after `text`, in NumPy."""
        return np.asarray(self.table)[text[-1]]


class Stateless:
    def init(self, setup: Setup) -> None:
        return None

    def observe(self, state: None, seen: Pass) -> None:
        return None


@record
class FixedDrafter(Stateless):
    """Proposes the tree `tokens` and `parents` [B, N] every round, valid or not.

    `valid` and `chances` are as in `Proposal`. By default every node is valid.
    """

    tokens: jax.Array
    parents: jax.Array
    _: dataclasses.KW_ONLY
    valid: jax.Array | None = None
    chances: jax.Array | None = None

    @classmethod
    def chain(cls, *drafts: Sequence[int]) -> "FixedDrafter":
        """From the drafts of each request, without the root."""
        tokens = jnp.array([[0, *row] for row in drafts], jnp.int32)
        return cls(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]) - 1, tokens.shape))

    @property
    def nodes(self) -> int:
        return self.tokens.shape[1]

    def propose(self, state: None, context: Context) -> tuple[None, Proposal]:
        valid = jnp.ones(self.tokens.shape, bool) if self.valid is None else self.valid
        return None, Proposal(self.tokens, self.parents, valid, self.chances)


@record
class ScriptedDrafter(Stateless):
    """Drafts the texts that it expects, along a fixed tree. Get one from `knowing`.

    A node that has a later sibling gets a wrong token, so a commit has to move slots.
    """

    script: jax.Array  # [B, L], prompt and output
    parents: tuple[int, ...] = static((-1, 0, 1, 2))

    @classmethod
    def knowing(
        cls,
        texts: Sequence[Sequence[int]],
        wrong: float = 0.0,
        *,
        vocab_size: int | None = None,
        capacity: int = 160,
        parents: tuple[int, ...] = (-1, 0, 1, 2),
    ) -> "ScriptedDrafter":
        """From each request's whole text, of which the share `wrong` becomes the next id.

        Args:
            texts: for each request, its prompt and output.
            vocab_size: where ids wrap around. By default after the largest in `texts`.
            capacity: drafters whose texts are no longer than this share a program.
            parents: the tree, as in a row of `Proposal.parents`.
        """
        capacity = max(capacity, *map(len, texts))
        script = np.array([[*text, *[0] * (capacity - len(text))] for text in texts])
        errors = np.random.default_rng(1).random(script.shape) < wrong
        script = (script + errors) % (vocab_size or max(2, script.max() + 1))
        return cls(jnp.asarray(script, jnp.int32), parents)

    @property
    def nodes(self) -> int:
        return len(self.parents)

    def propose(self, state: None, context: Context) -> tuple[None, Proposal]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        decoy = np.array([[p in self.parents[i + 1 :] for i, p in enumerate(self.parents)]])
        at = context.lengths[:, None] - 1 + np.array([depths])
        tokens = jnp.take_along_axis(self.script, at, 1, mode="clip") ^ decoy
        parents = jnp.broadcast_to(jnp.array(self.parents), tokens.shape)
        return None, Proposal(tokens, parents, jnp.ones(tokens.shape, bool))
