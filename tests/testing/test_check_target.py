"""`check_target` passes valid targets, and names the fault of each broken one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Output, ops
from specjax._util.records import record
from specjax.testing import BigramTarget, ToyTarget, check_target

pytestmark = pytest.mark.thorough

WEIGHTS = np.random.default_rng(0).normal(size=(2, 256, 16)).astype(np.float32)
TOY = ToyTarget.make()


class Attention:
    """One head. Each broken target below changes one step."""

    def init_cache(self, batch, slots):
        return jnp.zeros((batch, slots, 16), self.weights.dtype)

    def embed(self, block):
        return self.weights[0, block.tokens] + self.weights[1, block.positions]

    def write(self, cache, x, block):
        return ops.write_kv(cache, x, block.start)

    def mask(self, block, slots):
        return block.mask(slots)

    def forward(self, cache, block):
        x = self.embed(block)
        cache = self.write(cache, x, block)
        weights = jax.nn.softmax(x @ cache.mT / 16, where=self.mask(block, cache.shape[1]))
        return Output(weights @ cache @ self.weights[0].T), cache

    def commit(self, cache, block, path, count):
        return ops.commit_kv(cache, block.start, path, count)


def variant(base, weights, steps):
    # Not a `record`: `jit` can take one dataclass for another that has the same fields.
    kind = type("Mine", (base,), {"__init__": lambda self, w: setattr(self, "weights", w), **steps})
    jax.tree_util.register_pytree_node(kind, lambda x: ([x.weights], None), lambda _, w: kind(*w))
    return kind(weights)


def attention(dtype=np.float32, **steps):
    return variant(Attention, WEIGHTS.astype(dtype), steps)


def causal_mask(self, block, slots):
    return jnp.arange(slots) <= (block.start[:, None] + jnp.arange(block.valid.shape[1]))[..., None]


def by_slot(self, block):
    slots = block.start[:, None] + jnp.arange(block.valid.shape[1])
    return Attention.embed(self, replace(block, positions=slots))


def from_zero(self, block):
    nodes = jnp.arange(block.valid.shape[1])[None]
    return Attention.embed(self, replace(block, positions=nodes))


def one_cursor(self, cache, x, block):
    return jax.lax.dynamic_update_slice_in_dim(cache, x, block.start[0], 1)


def moves_nothing(self, cache, block, path, count):
    return cache


def leaking(self, block):
    x = Attention.embed(self, block)
    return (x + x.mean(0)) / 2


def forgetting(self, cache, block):
    return Attention.forward(self, cache, block)[0], cache


def last_node_only(self, cache, block):
    output, cache = Attention.forward(self, cache, block)
    return (output if block.scored is None else Output(output.logits[:, -1:])), cache


def clearing_idle_rows(self, cache, block, path, count):
    cache = Attention.commit(self, cache, block, path, count)
    return jnp.where(block.valid[:, :1, None], cache, 0)


def short_table(self, block):
    return Attention.embed(self, block) + jnp.take(self.weights[1, :8], block.positions, 0)


def dropout(self, block):
    x = Attention.embed(self, block)
    return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)


def narrow_blocks_only(self, block):
    assert block.tokens.shape[1] <= 16
    return Attention.embed(self, block)


def wrong_in_wide_blocks(self, block):
    return Attention.embed(self, block) * (1 if block.tokens.shape[1] <= 16 else -1)


BROKEN = [
    ("causal", {"mask": lambda self, block, slots: jnp.ones((1, 1, slots), bool)}),
    ("mask", {"mask": causal_mask}),
    ("positions", {"embed": by_slot}),
    ("positions", {"embed": from_zero}),
    ("cursor", {"write": one_cursor}),
    ("commit", {"commit": moves_nothing}),
    ("rows", {"embed": leaking}),
    ("cache", {"forward": forgetting}),
    ("scored", {"forward": last_node_only}),
    ("idle", {"commit": clearing_idle_rows}),
    ("finite", {"embed": short_table}),
    ("chain", {"embed": dropout}),
    ("long", {"init_cache": lambda self, batch, slots: jnp.zeros((batch, slots * 3 // 4, 16))}),
    ("generate", {"embed": narrow_blocks_only}),
    ("generate", {"embed": wrong_in_wide_blocks}),
    ("interface", {"commit": lambda self, cache, *_: cache.astype(jnp.float16)}),
    ("interface", {"forward": lambda self, cache, block: (self.embed(block), cache)}),
    ("interface", {"commit": None}),
]


@pytest.mark.parametrize(("rule", "steps"), BROKEN, ids=[rule for rule, _ in BROKEN])
def test_a_broken_rule_is_named(rule, steps):
    with pytest.raises(AssertionError, match=f'^Mine breaks the rule "{rule}": .*\nSeen.*\nLikely'):
        check_target(attention(**steps))


def test_bfloat16_passes_and_still_shows_a_fault():
    check_target(target := attention(jnp.bfloat16))
    with pytest.raises(AssertionError, match='"commit"'):
        check_target(attention(jnp.bfloat16, commit=moves_nothing))
    with pytest.raises(ValueError, match="tolerance must be positive"):
        check_target(target, tolerance=0)


def test_what_is_a_fault_in_a_tree_is_none_in_a_chain():
    check_target(attention(mask=causal_mask, embed=by_slot, commit=moves_nothing, chains_only=True))


@pytest.mark.parametrize(
    "limits", [{}, {"max_context": 5, "max_block": 3}, {"max_block": 1}, {"max_context": 1}]
)
def test_it_keeps_within_stated_limits(limits):
    check_target(replace(TOY, **limits))  # which gives NaN past them


def test_tokens_that_are_ruled_out_are_no_fault():
    table = WEIGHTS[0, :16].copy()
    table[:, :2] = -np.inf, np.finfo(np.float32).min
    check_target(BigramTarget(table))


class Recurrent:
    """s <- s / 2 + x. Between forward and commit its cache holds the state after every node."""

    chains_only, max_block = True, 6

    def init_cache(self, batch, slots):
        return jnp.zeros((batch, 16))

    def first(self, state, block):
        return jnp.where(block.start[:, None] == 0, 0, state)

    def forward(self, cache, block):
        states = [self.first(cache, block)]
        for tokens in block.tokens.T:
            states.append(states[-1] / 2 + self.weights[tokens])
        states = jnp.stack(states, 1)
        return Output(states[:, 1:] @ self.weights.T), states

    def commit(self, cache, block, path, count):
        return cache[jnp.arange(len(count)), count]


def recurrent(**steps):
    return variant(Recurrent, WEIGHTS[0], steps)


def test_recurrent_state():
    check_target(recurrent())
    with pytest.raises(AssertionError, match=r'(?s)"fresh".*old row'):
        check_target(recurrent(first=lambda self, state, block: state))
    with pytest.raises(AssertionError, match='"count"'):
        check_target(recurrent(commit=lambda self, cache, *_: cache[:, -1]))


@record
class Paged:
    """Loses whatever is in a slot that is not reserved, and reserves `pool` slots at most."""

    toy: ToyTarget
    pool: int

    def init_cache(self, batch, slots):
        return self.toy.init_cache(batch, slots), jnp.zeros(batch, jnp.int32)

    def reserve(self, cache, slots):
        rows = jnp.where(jnp.arange(cache[0].shape[1]) < slots[:, None], cache[0], 5)
        return (rows, slots), slots <= self.pool

    def forward(self, cache, block):
        output, rows = self.toy.forward(cache[0], block)
        owned = block.start[:, None] + jnp.arange(block.valid.shape[1]) < cache[1][:, None]
        return Output(jnp.where(owned[..., None], output.logits, jnp.nan)), (rows, cache[1])

    def commit(self, cache, block, path, count):
        return self.toy.commit(cache[0], block, path, count), cache[1]


def test_it_reserves_slots_before_each_pass():
    check_target(Paged(TOY, 32))
    with pytest.raises(AssertionError, match='"reserve"'):
        check_target(Paged(TOY, 9))
