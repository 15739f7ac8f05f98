"""A paged toy, a drafter for any row, and requests with every option, for the serving tests.

Page sizes, pool sizes and options are all data, so the tests share a few programs.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support.toys import Toy, mixed

import specjax
from specjax import Output, Proposal, Request, Sampling, constraints
from specjax._util.records import record

VOCAB, ROWS, CAPACITY, SLOTS = 23, 3, 48, 192
TOY = Toy.make(VOCAB, max_block=8)  # a narrow block, so that most prompts take several chunks


class Pages(NamedTuple):
    values: jax.Array  # [SLOTS]
    table: jax.Array  # [B, W]
    free: jax.Array  # bool [SLOTS]
    read: jax.Array  # int32 []: nodes so far


@record
class PagedToy:
    """`TOY` with a pool of pages. A page that is released is wiped, and a node that sees a slot
    with no page gets NaN. Later rows are served first, which the round must not mind.
    """

    toy: Toy
    pages: jax.Array
    page_size: jax.Array
    vocab_size, max_block, skips_padding = VOCAB, 8, True

    @classmethod
    def make(cls, slots, page_size):
        return cls(TOY, jnp.int32(slots // page_size), jnp.int32(page_size))

    def init_cache(self, batch, slots):
        table, free = jnp.full((batch, slots), -1), jnp.arange(SLOTS) < self.pages
        return Pages(jnp.full(SLOTS, 77), table, free, jnp.int32(0))

    def reserve(self, cache, slots):
        needed = jnp.arange(cache.table.shape[1])[None] * self.page_size < slots[:, None]
        surplus = jnp.where(~needed & (cache.table >= 0), cache.table, SLOTS)
        free, table = cache.free.at[surplus].set(True), jnp.where(needed, cache.table, -1)
        values = jnp.where(free[jnp.arange(SLOTS) // self.page_size], 77, cache.values)
        missing = needed & (table < 0)
        last = missing.ravel()[::-1].cumsum()[::-1].reshape(table.shape)
        granted = ~missing.any(1) | (last[:, 0] <= free.sum())
        taken = missing & granted[:, None]
        pages = (free.cumsum()[None, None] < last[..., None]).sum(-1)
        free = free.at[jnp.where(taken, pages, SLOTS)].set(False)
        return Pages(values, jnp.where(taken, pages, table), free, cache.read), granted

    def forward(self, cache, block):
        node = jnp.arange(block.tokens.shape[1])[None]
        places = jnp.where(block.valid, self._places(cache, block.start[:, None] + node), SLOTS)
        values = cache.values.at[places].set(mixed(block.tokens, block.positions))
        every = self._places(cache, jnp.indices(cache.table.shape)[1])[:, None]
        mask = block.mask(cache.table.shape[1])
        total = jnp.where(mask, values[every], 0).sum(-1)
        lost = (mask & (every == SLOTS)).any(-1, keepdims=True)
        logits = jnp.where(lost, jnp.nan, self.toy.table[total % len(self.toy.table)])
        return Output(logits), cache._replace(values=values, read=cache.read + block.valid.sum())

    def commit(self, cache, block, path, count):
        start, j = block.start[:, None], jnp.arange(path.shape[1])[None]
        moved = cache.values[self._places(cache, start + path.clip(0))]
        places = jnp.where(j < count[:, None], self._places(cache, start + j), SLOTS)
        return cache._replace(values=cache.values.at[places].set(moved))

    def _places(self, cache, slots):
        page = jnp.take_along_axis(cache.table, slots // self.page_size, 1, mode="clip")
        return jnp.where(page >= 0, page * self.page_size + slots % self.page_size, SLOTS)


def owned_pages(target, cache):
    """Each row's count, once it is certain that no page is lost or has two owners."""
    table, free = np.array(cache.table), np.flatnonzero(np.array(cache.free))
    assert sorted([*table[table >= 0], *free]) == list(range(int(target.pages)))
    return (table >= 0).sum(1)


@record
class Follower:
    """Drafts `TOY`'s next three greedy tokens, after a decoy. It never looks at `start`, so it is
    right only if it sees each token once and its row is cleared for each request.
    """

    table: jax.Array
    nodes, reads_prompt_logits = 5, False

    def init(self, setup):
        return {"total": jnp.zeros((1, setup.batch), jnp.int32), "seen": jnp.zeros(ROWS, jnp.int32)}

    def observe(self, state, seen):
        j = jnp.arange(seen.path.shape[1])[None]
        tokens = jnp.take_along_axis(seen.block.tokens, seen.path.clip(0), 1)
        new = jnp.where(j < seen.count[:, None], mixed(tokens, seen.block.start[:, None] + j), 0)
        return {
            "total": state["total"] + new.sum(1)[None],
            "seen": state["seen"] + seen.count.sum(),
        }

    def propose(self, state, context):
        total, chain = state["total"][0], [context.last(1)[:, 0]]
        for depth in range(3):
            total += mixed(chain[-1], context.lengths - 1 + depth)
            chain.append(self.table[total % len(self.table)].argmax(-1).astype(jnp.int32))
        tokens = jnp.stack([*chain[:3], chain[3] ^ 1, chain[3]], 1)
        parents = jnp.broadcast_to(jnp.array([-1, 0, 1, 2, 2]), tokens.shape)
        return state, Proposal(tokens, parents, tokens >= 0)


FOLLOWER = Follower(TOY.table)
GRAMMARS = [
    constraints.Automaton.from_transitions(
        {0: {5: 1}, 1: {6: 2}, 2: {token: 0 for token in range(first, VOCAB, 3)}}, accepting=[0]
    )
    for first in (1, 2)
]


def request(seed):
    """At most 44 tokens in all. Each option is there about half of the time."""
    random = np.random.default_rng(seed)

    def maybe(value, otherwise=None):
        return value if random.random() < 0.5 else otherwise

    sampling = Sampling(
        temperature=maybe(1.5, 0),
        top_k=maybe(6, 0),
        repetition_penalty=maybe(1.3, 1),
        frequency_penalty=maybe(0.4, 0),
        min_new_tokens=maybe(4, 0),
        logit_bias=maybe(random.normal(size=VOCAB)),
    )
    constraint = maybe(maybe(*GRAMMARS)) if seed % 2 else None
    return Request(
        random.integers(0, VOCAB, random.integers(1, 20)).tolist(),
        int(random.integers(0, 26)),
        id=seed,
        eos_token_ids=[0] if constraint else maybe([int(random.integers(VOCAB))]),
        stop_sequences=maybe([[int(random.integers(VOCAB))], [3, 4]]),
        sampling=maybe(sampling),
        key=jax.random.key(seed),
        constraint=constraint,
    )


def in_full(request):
    """`generate`'s options for a request, with none left out."""
    sampling = request.sampling or Sampling()
    if sampling.logit_bias is None:
        sampling = dataclasses.replace(sampling, logit_bias=np.zeros(VOCAB))
    return {
        "max_new_tokens": request.max_new_tokens,
        "eos_token_ids": request.eos_token_ids,
        "stop_sequences": request.stop_sequences or [],
        "sampling": sampling,
        "key": request.key,
        "constraint": [request.constraint],
    }


class Expected(NamedTuple):
    tokens: list
    status: int
    logprobs: list
    top_tokens: list


def row_of(result, row):
    length = int(np.array(result.lengths)[row])
    tokens, *scores = (
        np.array(field)[row, :length].tolist()
        for field in (result.tokens, result.logprobs, result.top_tokens)
    )
    return Expected(tokens, int(np.array(result.status)[row]), *scores)


@functools.cache
def alone(seed):
    """Plain decoding with a dense cache."""
    one = request(seed)
    options = in_full(one) | {"capacity": CAPACITY, "logprobs": 1, "graft": False}
    return row_of(specjax.generate(TOY, None, [one.prompt], **options), 0)


# As the first request, it turns constraints on before anything else is compiled.
OPENER = Request([1], 0, id="opener", eos_token_ids=[0], constraint=GRAMMARS[0])
