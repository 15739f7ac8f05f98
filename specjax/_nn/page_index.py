"""Prefix caching: what each page of a pool holds, so that a later request can find it.

The index is a trie of pages. It compares the tokens themselves, so it has no hash that could
collide. A page that no block table names stays in it until the allocator takes that page.
"""

import dataclasses

import jax
import jax.numpy as jnp

from specjax._protocols import text_at
from specjax._util.indexing import take
from specjax._util.records import record


@record
class PageIndex:
    """Each array has an entry for each of the pool's P pages."""

    cached: jax.Array  # bool [P]: whether the next four describe the page's content
    tokens: jax.Array  # int32 [P, page_size], padded with -1
    depths: jax.Array  # int32 [P]: how many pages come before it in its text
    parents: jax.Array  # int32 [P]: the one just before it, or -1
    last_used: jax.Array  # int32 [P]
    eviction_order: jax.Array  # int32 [P]: the pages, in the order in which to allocate them

    @classmethod
    def empty(cls, pages: int, page_size: int) -> "PageIndex":
        zeros, tokens = jnp.zeros(pages, jnp.int32), jnp.full((pages, page_size), -1, jnp.int32)
        return cls(zeros > 0, tokens, zeros, zeros - 1, zeros, jnp.arange(pages, dtype=jnp.int32))

    def evict(self, pages: jax.Array) -> "PageIndex":
        """Forgets `pages`, which are about to be written. An entry of -1 is ignored."""
        return dataclasses.replace(self, cached=_put(self.cached, pages, False))

    def insert(self, table: jax.Array, text: jax.Array, committed: jax.Array) -> "PageIndex":
        """Records the `committed` [B] tokens of each request, as the most recently used."""
        (batch, width), page_size = table.shape, self.tokens.shape[1]
        text = jnp.where(jnp.arange(text.shape[1])[None] < committed[:, None], text, -1)
        tokens = text_at(text, committed * 0, width * page_size).reshape(batch, width, page_size)
        pages = jnp.where(tokens[..., 0] >= 0, table, -1)
        depths = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), table.shape)
        # An evicted page may come back here with another text, which its children do not continue.
        cached = self.cached & ((self.parents < 0) | self.cached[self.parents])
        cached = _put(cached, pages, True)
        last_used = _put(self.last_used, pages, self.last_used.max() + 1)
        all_depths = _put(self.depths, pages, depths)
        # Unused pages go first, and a text's last page before the ones that it needs.
        order = jnp.lexsort((jnp.where(cached, -all_depths, 0), jnp.where(cached, last_used, 0)))
        return PageIndex(
            cached,
            _put(self.tokens, pages, tokens),
            all_depths,
            _put(self.parents, pages, take(table, depths - 1)),
            last_used,
            order.astype(jnp.int32),
        )

    def match(self, text: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
        """The longest cached prefix of `text` [C]: its pages, int32 [`width`], and its length."""
        pages, page_size = self.tokens.shape
        positions = self.depths[:, None] * page_size + jnp.arange(page_size, dtype=jnp.int32)[None]
        wanted = text.at[positions].get(mode="fill", fill_value=-1)
        equal = (wanted == self.tokens) & (wanted >= 0) & self.cached[:, None]
        matched = jnp.where(equal, page_size, jnp.arange(page_size, dtype=jnp.int32)[None]).min(1)

        # A page counts if all its ancestors match in full. Each turn checks twice as many of them.
        def climb(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            reachable, ancestor = carry
            at_top = ancestor < 0
            above = jnp.where(at_top, -1, ancestor[ancestor])
            return reachable & (at_top | reachable[ancestor]), above

        reachable = (self.parents < 0) | (matched[self.parents] == page_size)
        reachable, _ = jax.lax.fori_loop(0, width.bit_length(), climb, (reachable, self.parents))
        lengths = jnp.where(reachable & (matched > 0), self.depths * page_size + matched, 0)
        # Pages that match equally far at one depth hold the same keys and values, so any will do.
        length = lengths.max()
        chosen = (lengths > 0) & ((matched == page_size) | (lengths == length))
        table = jnp.full(width, -1, jnp.int32).at[jnp.where(chosen, self.depths, width)]
        return table.max(jnp.arange(pages, dtype=jnp.int32), mode="drop"), length


def _put(values: jax.Array, pages: jax.Array, new: jax.Array | bool) -> jax.Array:
    return values.at[pages].set(new, mode="drop", wrap_negative_indices=False)
