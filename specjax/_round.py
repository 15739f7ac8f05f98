"""One round of speculative decoding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _screen
from specjax._ballot import Ballot
from specjax._emit import emit
from specjax._graft import SPARE_NODES, graft
from specjax._pace import tree_sizes
from specjax._proposals import checked, tapped
from specjax._protocols import Block, Context, Drafter, Pass, Proposal, Target
from specjax._sampling.processors import read_bitmask
from specjax._state import Info, State
from specjax._targets import forward, logits_at
from specjax.ops._indexing import take

_NO_TREE: Any = None  # until `verify` puts the whole tree in the info of a prefix


def step(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Info]:
    """One round, in which each running request emits at least one token.

    Compile it with `jax.jit(specjax.step, donate_argnums=2)`, which updates the cache in place.
    """
    state, proposal = propose(target, drafter, state)
    return verify(target, drafter, state, proposal)


def propose(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for a tree, and marks as valid the part that is sound and worth running."""
    _check_drafter(drafter, state)
    state, proposal = _draft(drafter, state)
    if state.grafts:
        proposal = _graft(state, proposal)
    proposal, _ = _screen.fitted(proposal, target, state)
    block = _screen.screened(state, proposal)
    if state.pace is not None:
        pace, size = state.pace.choose(target, block, proposal.chances)
        block = _screen.pruned(block, jnp.arange(block.valid.shape[1])[None] < size)
        state = dataclasses.replace(state, pace=pace)
    return state, _screen.of_block(block, proposal)


def verify(
    target: Target,
    drafter: Drafter | None,
    state: State,
    proposal: Proposal,
    *,
    bitmask: Any = None,
) -> tuple[State, Info]:
    """Runs the target on a tree, and emits what it agrees with.

    The proposal may have been edited, or made elsewhere. It is distrusted like any other. Only
    its `probs` are believed, so set them to None after an edit that looks at the tokens.

    Args:
        bitmask: int32 [B, N, ceil(V / 32)], the tokens allowed after each node, as XGrammar lays
            them out: token t is bit `t % 32` of word `t // 32`.
    """
    _check_drafter(drafter, state)
    proposal = checked(proposal, len(state.status), state.vocab_size)
    batch, nodes = proposal.tokens.shape
    if not 1 <= nodes <= state.nodes:
        raise ValueError(
            f"proposal must have from 1 to the state's {state.nodes} nodes, got {nodes}"
        )
    if bitmask is not None:
        bitmask = read_bitmask(bitmask, "B N W", state.vocab_size, B=batch, N=nodes)
    proposal, bitmask = _screen.fitted(proposal, target, state, bitmask)
    block = _screen.screened(state, proposal)
    tree = _screen.of_block(block, proposal)

    def run(size: int, state: State) -> tuple[State, Info]:
        probs, mask = jax.tree.map(lambda field: field[:, :size], (tree.probs, bitmask))
        return _run(target, drafter, state, _screen.prefix(block, size), probs, mask)

    sizes = (nodes,) if state.pace is None else tree_sizes(target, nodes)
    state, info = _at_smallest_size(sizes, block.valid, run, state)
    return state, dataclasses.replace(info, tree=tree)


def _run(
    target: Target,
    drafter: Drafter | None,
    state: State,
    block: Block,
    draft_probs: jax.Array | None,
    bitmask: jax.Array | None,
) -> tuple[State, Info]:
    block = tapped(block, drafter)
    output, cache = forward(target, state.cache, block)
    ballot = Ballot(state, block, output.logits, bitmask=bitmask, draft_probs=draft_probs)
    accepted, own_tokens = state.rule._accept(ballot)
    state, (tokens, count, path) = emit(ballot, accepted, own_tokens)
    nodes = block.valid.shape[1]
    cache = target.commit(cache, block, path[:, :nodes], count)
    seen = Pass(block, output, path[:, :nodes], count, tokens[:, :nodes], state.text, prompt=False)
    state = dataclasses.replace(
        state,
        cache=cache,
        draft=None if drafter is None else drafter.observe(state.draft, seen),
        committed=state.committed + count,
        pace=state.pace and state.pace.after(tokens[:, 0]),
        rounds=state.rounds + block.valid[:, 0],
        proposed=state.proposed + block.valid[:, 1:].sum(1, dtype=jnp.int32),
    )
    last = count[:, None] - 1
    logits = logits_at(output.logits, take(path, last))[:, 0].astype(jnp.float32)
    return state, Info(tokens, count, path, _NO_TREE, logits, take(own_tokens, last)[:, 0])


def _check_drafter(drafter: Drafter | None, state: State) -> None:
    if (name := type(drafter).__name__) != state.drafter_name:
        raise TypeError(f"drafter must be the {state.drafter_name} that `init` got, got {name}")


def _draft(drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    if drafter is None:
        root = jnp.zeros((len(state.status), 1), jnp.int32)
        return state, Proposal(root, root, root == 0)
    wanted = state.running if state.pace is None else state.running & state.pace.drafting
    noise = state.rule._drafter_noise(state)
    context = Context(state.text, state.lengths, wanted, noise, state.rule._judges_chains)
    draft, proposal = drafter.propose(state.draft, context)
    proposal = checked(proposal, len(wanted), state.vocab_size, drafter.nodes)
    proposal = dataclasses.replace(proposal, valid=proposal.valid & wanted[:, None])
    return dataclasses.replace(state, draft=draft), proposal


def _graft(state: State, proposal: Proposal) -> Proposal:
    assert state.constraint is not None
    proposal = _screen.widened(proposal, SPARE_NODES)
    return graft(state.constraint, _screen.screened(state, proposal), proposal.chances)


def _at_smallest_size(
    sizes: tuple[int, ...],
    valid: jax.Array,
    run: Callable[[int, State], tuple[State, Info]],
    state: State,
) -> tuple[State, Info]:
    """A switch, as loops that run once or not at all: XLA copies a cache around a switch."""
    if len(sizes) == 1:
        return run(sizes[0], state)
    chosen = sum(valid[:, size:].any().astype(jnp.int32) for size in sizes[:-1])
    tokens = jnp.full((len(valid), state.max_depth + 1), -1, jnp.int32)
    logits = jnp.zeros((len(valid), state.vocab_size), jnp.float32)
    outcome = state, Info(tokens, tokens[:, 0], tokens, _NO_TREE, logits, tokens[:, 0])
    for i, size in enumerate(sizes):
        _, outcome = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry, size=size: (False, run(size, carry[1][0])),  # type: ignore[misc]
            (chosen == i, outcome),
        )
    return outcome
