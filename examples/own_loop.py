"""Speculative decoding in a loop of your own, with `specjax.ops` alone.

The target is one random attention layer. The drafter guesses from the last token only, so it is
right some of the time. The output is what plain decoding gives.

    python examples/own_loop.py
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops

VOCABULARY, WIDTH, SLOTS, EOS = 32, 16, 64, 7
# Two guesses after the root, two after the better of them, and one more below that.
PARENTS, RANKS, DEPTH = (-1, 0, 0, 1, 1, 3), (0, 0, 1, 0, 1, 0), 3


class Weights(NamedTuple):
    tokens: jax.Array  # [VOCABULARY, WIDTH]
    positions: jax.Array  # [SLOTS, WIDTH]
    head: jax.Array  # [WIDTH, VOCABULARY]


class State(NamedTuple):
    cache: jax.Array  # [B, SLOTS, WIDTH]
    length: jax.Array  # [B], the committed slots
    pending: jax.Array  # [B], emitted, but not yet seen by the target
    budget: jax.Array  # [B], 0 once a request has ended
    text: jax.Array  # [B, SLOTS], what has been emitted
    rounds: jax.Array


def forward(
    weights: Weights, cache: jax.Array, start: jax.Array, tokens: jax.Array, tree: ops.Tree
) -> tuple[jax.Array, jax.Array]:
    """The target's choice after each node, and the cache with node t in slot `start + t`."""
    hidden = weights.tokens[tokens] + weights.positions[start[:, None] + tree.depths]
    cache = ops.write_kv(cache, hidden, start)
    committed = (jnp.arange(SLOTS) < start[:, None, None]).repeat(tokens.shape[1], axis=1)
    mask = ops.write_kv(committed, tree.visible, start, axis=2)
    attention = jax.nn.softmax(hidden @ cache.mT / WIDTH, where=mask)
    return ((hidden + attention @ cache) @ weights.head).argmax(axis=-1), cache


def draft(weights: Weights, pending: jax.Array) -> jax.Array:
    guesses = jax.lax.top_k(weights.tokens @ weights.head, 2)[1]
    nodes = [pending]
    for parent, rank in zip(PARENTS[1:], RANKS[1:], strict=True):
        nodes.append(guesses[nodes[parent], rank])
    return jnp.stack(nodes, axis=1)


@jax.jit
def decode(weights: Weights, first: jax.Array, budget: jax.Array) -> State:
    batch = len(first)
    tree = ops.build_tree([PARENTS] * batch)

    def step(state: State) -> State:
        tokens = draft(weights, state.pending)
        chosen, cache = forward(weights, state.cache, state.length, tokens, tree)
        accepted = ops.verify_greedy(tokens, tree.parents, chosen, max_depth=DEPTH)
        (emitted, count, path), hit_eos = ops.truncate(accepted, state.budget, [EOS])
        return State(
            cache=ops.commit_kv(cache, state.length, path, count),
            length=state.length + count,
            pending=jnp.where(count > 0, ops.pending_tokens(emitted, count), state.pending),
            budget=jnp.where(hit_eos, 0, state.budget - count),
            text=ops.write_kv(state.text, emitted, state.length),
            rounds=state.rounds + 1,
        )

    cache = jnp.zeros((batch, SLOTS, WIDTH), weights.tokens.dtype)
    text = jnp.full((batch, SLOTS), -1, jnp.int32)
    state = State(cache, jnp.zeros_like(first), first, budget, text, jnp.int32(0))
    return jax.lax.while_loop(lambda state: (state.budget > 0).any(), step, state)


def decode_plainly(weights: Weights, first: int, budget: int) -> list[int]:
    """The same model a token at a time, in NumPy and without a cache."""
    tokens, positions, head = map(np.asarray, weights)
    text = [first]
    while len(text) <= budget and EOS not in text[1:]:
        hidden = tokens[text] + positions[: len(text)]
        attention = np.exp(hidden @ hidden[-1] / WIDTH)
        text.append(int(((hidden[-1] + attention / attention.sum() @ hidden) @ head).argmax()))
    return text[1:]


def main() -> None:
    normal = np.random.default_rng(3).standard_normal
    weights = Weights(
        jnp.asarray(normal((VOCABULARY, WIDTH))),
        jnp.asarray(normal((SLOTS, WIDTH)) * 0.6),
        jnp.asarray(normal((WIDTH, VOCABULARY))),
    )
    first, budget = [1, 2, 3, 4], [40, 40, 25, 3]
    state = decode(weights, jnp.array(first, jnp.int32), jnp.array(budget, jnp.int32))
    for b, row in enumerate(state.text.tolist()):
        text = [token for token in row if token >= 0]
        assert text == decode_plainly(weights, first[b], budget[b])
        print(*text)
    print(f"Equal to plain decoding: {max(state.length)} tokens in {state.rounds} passes")


if __name__ == "__main__":
    main()
