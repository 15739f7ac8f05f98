"""One round of speculative decoding."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from specjax import _screen, ops
from specjax._emit import accept, emit
from specjax._pace import tree_sizes
from specjax._protocols import Block, Context, Drafter, Pass, Proposal, Target
from specjax._state import Info, State
from specjax._targets import forward

T = TypeVar("T")


def step(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Info]:
    """One round, in which each running request emits at least one token.

    Compile it with `jax.jit(specjax.step, donate_argnums=2)`, which updates the cache in place.
    """
    state, proposal = propose(target, drafter, state)
    return verify(target, drafter, state, proposal)


def propose(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for a tree, and marks as valid the part that is sound and worth running."""
    batch, pace, draft = len(state.status), state.pace, state.draft
    if drafter is None:
        root = jnp.zeros((batch, 1), jnp.int32)
        proposal = Proposal(root, root, root == 0)
    else:
        wanted = state.running if pace is None else state.running & pace.drafting
        draft, proposal = drafter.propose(draft, Context(state.text, state.lengths, wanted))
        proposal = _screen.checked(proposal, batch, drafter.nodes)
        proposal = dataclasses.replace(proposal, valid=proposal.valid & wanted[:, None])
    proposal = _screen.fitted(proposal, target, state.nodes)
    block = _screen.screened(state, proposal)
    if pace is not None:
        pace, size = pace.choose(target, block, proposal.chances)
        block = _screen.pruned(block, jnp.arange(block.valid.shape[1])[None] < size)
    proposal = Proposal(block.tokens, block.parents, block.valid, proposal.chances)
    return dataclasses.replace(state, draft=draft, pace=pace), proposal


def verify(
    target: Target, drafter: Drafter | None, state: State, proposal: Proposal
) -> tuple[State, Info]:
    """Runs the target on a tree, and emits what it agrees with.

    The proposal may have been edited, or made elsewhere. It is distrusted like any other.
    """
    proposal = _screen.checked(proposal, len(state.status))
    if proposal.tokens.shape[1] > state.nodes:
        raise ValueError(
            f"proposal must have at most the {state.nodes} nodes that the state has room for, "
            f"got {proposal.tokens.shape[1]}"
        )
    proposal = _screen.fitted(proposal, target, proposal.tokens.shape[1])
    block = _screen.screened(state, proposal)

    nodes = block.valid.shape[1]
    sizes = (nodes,) if state.pace is None else tree_sizes(target, nodes)
    too_small = sum(block.valid[:, size:].any().astype(jnp.int32) for size in sizes[:-1])
    passes = [functools.partial(_run, target, drafter, _screen.prefix(block, n)) for n in sizes]
    state, accepted = _switch(too_small, passes, state)

    tree = Proposal(block.tokens, block.parents, block.valid, proposal.chances)
    return state, Info(*accepted, tree)


def _run(
    target: Target, drafter: Drafter | None, block: Block, state: State
) -> tuple[State, ops.Accepted]:
    output, cache = forward(target, state.cache, block)
    accepted = accept(state, block, output.logits)
    state, accepted = emit(state, accepted)
    path, tokens = (field[:, : block.valid.shape[1]] for field in (accepted.path, accepted.tokens))
    cache = target.commit(cache, block, path, accepted.count)
    seen = Pass(block, output, path, accepted.count, tokens, state.text, prompt=False)
    return dataclasses.replace(
        state,
        cache=cache,
        draft=None if drafter is None else drafter.observe(state.draft, seen),
        committed=state.committed + accepted.count,
        pace=None if state.pace is None else state.pace.after(accepted.tokens[:, 0]),
        rounds=state.rounds + block.valid[:, 0],
        proposed=state.proposed + block.valid[:, 1:].sum(1, dtype=jnp.int32),
    ), accepted


def _switch(
    index: jax.Array | int,
    branches: Sequence[Callable[[State], tuple[State, ops.Accepted]]],
    state: State,
) -> tuple[State, ops.Accepted]:
    """`lax.switch`, as loops that run once or not at all: XLA copies a cache around a switch."""
    if len(branches) == 1:
        return branches[0](state)
    batch, drafts = state.accepted_by_depth.shape
    nothing = jnp.full((batch, drafts + 1), -1, jnp.int32)
    outcome = state, ops.Accepted(nothing, jnp.zeros(batch, jnp.int32), nothing)
    for i, branch in enumerate(branches):
        _, outcome = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry, branch=branch: (False, branch(carry[1][0])),  # type: ignore[misc]
            (index == i, outcome),
        )
    return outcome
