"""Small targets whose answers NumPy can give exactly, and drafters of known quality."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax import Output, Proposal, ops
from specjax._record import record, static

PRIME = 8191


def mixed(token, position):
    return (token + 1) * (position % 89 + 3) % PRIME * (position + 7) % PRIME


@record
class Toy:
    """Its logits hash every token that a node sees, each with the position it was cached at.

    A wrong mask, position, slot or commit therefore changes the output. Whatever the round
    promises a target is checked too: a broken promise turns the logits to NaN.
    """

    table: jax.Array  # [states, V]
    max_context: int | None = static(None)
    max_block: int | None = static(None)
    chains_only: bool = static(False)
    skips_padding: bool = static(True)

    @classmethod
    def make(cls, vocab=23, states=101, seed=0, **limits):
        table = np.random.default_rng(seed).normal(size=(states, vocab)) * 2
        return cls(jnp.asarray(table, jnp.float32), **limits)

    def init_cache(self, batch, slots):
        return jnp.full((batch, slots), 77, jnp.int32)

    def forward(self, cache, block):
        nodes, (states, vocab) = block.tokens.shape[1], self.table.shape
        assert nodes <= (self.max_block or nodes)
        cache = ops.write_kv(cache, mixed(block.tokens, block.positions), block.start)
        total = jnp.where(block.mask(cache.shape[1]), cache[:, None], 0).sum(-1)
        kept = (block.start + nodes <= cache.shape[1])[:, None]
        kept &= (block.tokens >= 0) & (block.tokens < vocab)
        kept &= block.positions < (self.max_context or 1 << 30)
        if self.chains_only:
            kept &= ~block.valid | (block.parents == jnp.arange(nodes)[None] - 1)
        return Output(jnp.where(kept.all(), self.table[total % states], jnp.nan)), cache

    def commit(self, cache, block, path, count):
        return ops.commit_kv(cache, block.start, path, count)

    def logits(self, text):
        total = sum(mixed(int(token), position) for position, token in enumerate(text))
        return np.asarray(self.table)[total % len(self.table)]


@record
class Bigram:
    """Its logits are the row of the last token."""

    table: jax.Array  # [V, V]
    skips_padding = True

    def init_cache(self, batch, slots):
        return ()

    def forward(self, cache, block):
        return Output(self.table[block.tokens]), cache

    def commit(self, cache, block, path, count):
        return cache

    def logits(self, text):
        return np.asarray(self.table)[text[-1]]


def counting(vocab=12):
    """Token t is followed by t + 1."""
    return Bigram(jnp.roll(jnp.eye(vocab), 1, 1).astype(jnp.float32))


def decode(target, prompt, budget, eos=(), choose=lambda logits, text: logits.argmax()):
    """Plain decoding in NumPy, with no cache."""
    text = list(prompt)
    for _ in range(budget):
        text.append(int(choose(target.logits(text), text)))
        if text[-1] in eos:
            break
    return text[len(prompt) :]


def outputs(result):
    tokens, lengths = np.asarray(result.tokens), np.asarray(result.lengths)
    assert all((row[n:] == -1).all() for row, n in zip(tokens, lengths, strict=True))
    return [row[:n].tolist() for row, n in zip(tokens, lengths, strict=True)]


class Stateless:
    def init(self, setup):
        return None

    def observe(self, state, seen):
        return None


@record
class Fixed(Stateless):
    """Proposes the same tree every round, be it sound or not."""

    tokens: jax.Array  # [B, N]
    parents: jax.Array
    chances: jax.Array | None = None

    @classmethod
    def chain(cls, *rows):
        tokens = jnp.array([[0, *row] for row in rows], jnp.int32)
        return cls(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]) - 1, tokens.shape))

    @property
    def nodes(self):
        return self.tokens.shape[1]

    def propose(self, state, context):
        return None, Proposal(self.tokens, self.parents, self.tokens != -7, self.chances)


@record
class Scripted(Stateless):
    """Drafts from `script` [B, L], the text as it believes it will be, along the tree `parents`.

    A node that has a later sibling gets a wrong token, so the right path is never a prefix.
    """

    script: jax.Array
    parents: tuple = static((-1, 0, 1, 2))

    @classmethod
    def knowing(cls, texts, wrong=0.0, vocab=23, width=160, **shape):
        script = np.array([[*text, *[0] * (width - len(text))] for text in texts])
        slips = np.random.default_rng(1).random(script.shape) < wrong
        return cls(jnp.asarray((script + slips) % vocab, jnp.int32), **shape)

    @property
    def nodes(self):
        return len(self.parents)

    def propose(self, state, context):
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        decoy = np.array([[p in self.parents[i + 1 :] for i, p in enumerate(self.parents)]])
        at = context.lengths[:, None] - 1 + np.array([depths])
        tokens = jnp.take_along_axis(self.script, at, 1, mode="clip") ^ decoy
        parents = jnp.broadcast_to(jnp.array(self.parents), tokens.shape)
        return None, Proposal(tokens, parents, jnp.ones(tokens.shape, bool))


BUSHY = (-1, 0, 0, 1, 2, 2, 5, 5)
