"""One round of speculative decoding."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax._drafting import check_proposal, request_taps
from specjax._grammar.jump_forward import SPARE_NODES, jump_forward
from specjax._protocols import Block, Context, Drafter, Pass, Proposal, Target
from specjax._round import paging
from specjax._round import tree as _screen
from specjax._round.logits import NodeLogits
from specjax._round.stages import NO_TREE, stages
from specjax._sampling.processors import parse_bitmask
from specjax._sharding.mesh import broadcast_from_rank_0, per_shard
from specjax._state.state import Info, State, require_same_drafter
from specjax._state.tree_budget import tree_sizes
from specjax._targets import forward, logits_at


@per_shard()
def step(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Info]:
    """One round, in which each running request emits at least one token, unless it waits for pages.

    Compile it with `jax.jit(specjax.step, donate_argnums=2)`, which updates the cache in place.
    """
    state, proposal = _draft(target, drafter, state)
    state, block, size = stages(state).paced(target, state, proposal)
    return _run_tree(target, drafter, state, proposal, block, size)


@per_shard()
def propose(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for a tree, and marks as valid the part that is sound and worth running."""
    state, proposal = _draft(target, drafter, state)
    state, block, _ = stages(state).paced(target, state, proposal)
    return state, _screen.of_block(block, proposal)


@per_shard()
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
    require_same_drafter(drafter, state)
    proposal = check_proposal(proposal, len(state.status), state.vocab_size)
    batch, nodes = proposal.tokens.shape
    if not 1 <= nodes <= state.nodes:
        raise ValueError(
            f"proposal must have from 1 to the state's {state.nodes} nodes, got {nodes}"
        )
    if bitmask is not None:
        bitmask = parse_bitmask(bitmask, "B N W", state.vocab_size, B=batch, N=nodes)
    proposal, bitmask = _screen.fitted(proposal, target, state, bitmask)
    block = stages(state).screened(state, proposal)
    size = _screen.smallest_size(target, state, block)
    return _run_tree(target, drafter, state, proposal, block, size, bitmask)


def _run_tree(
    target: Target,
    drafter: Drafter | None,
    state: State,
    proposal: Proposal,
    tree: Block,
    size: jax.Array | None,
    bitmask: jax.Array | None = None,
) -> tuple[State, Info]:
    """Runs a screened tree: all of it, or the prefix that `size` picks among `tree_sizes`."""
    state, tree = paging.fit(target, state, tree)

    def run(nodes: int, state: State) -> tuple[State, Info]:
        probs, mask = jax.tree.map(lambda field: field[:, :nodes], (proposal.probs, bitmask))
        return _run(target, drafter, state, tree, nodes, probs, mask)

    batch, nodes = tree.valid.shape
    if size is None:
        state, info = run(nodes, state)
    else:
        branches = [functools.partial(run, held) for held in tree_sizes(target, batch, nodes)]
        with jax.named_scope("switch"):
            state, info = stages(state).switch(size, branches, state)
    state = paging.give_back(target, state)
    return state, dataclasses.replace(info, tree=_screen.of_block(tree, proposal))


def _run(
    target: Target,
    drafter: Drafter | None,
    state: State,
    tree: Block,
    nodes: int,
    draft_probs: jax.Array | None,
    bitmask: jax.Array | None,
) -> tuple[State, Info]:
    block = request_taps(_screen.prefix(tree, nodes), drafter)
    with jax.named_scope("target"):
        output, cache = forward(target, state.cache, block)
    ballot = NodeLogits(state, block, output.logits, bitmask=bitmask, draft_probs=draft_probs)
    state, verdict = stages(state).settle(ballot, tree)
    (tokens, count, path), committed = verdict.kept, verdict.committed
    cache = target.commit(cache, block, committed, count)
    seen = Pass(block, output, committed, count, tokens[:, :nodes], state.text, prompt=False)
    with jax.named_scope("drafter"):
        draft = None if drafter is None else drafter.observe(state.draft, seen)
    state = dataclasses.replace(state, cache=cache, draft=draft)
    logits = logits_at(output.logits, verdict.last_node)[:, 0].astype(jnp.float32)
    return state, Info(tokens, count, path, NO_TREE, logits, verdict.own_token)


def _draft(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    require_same_drafter(drafter, state)
    state, proposal = _ask(drafter, state)
    proposal = broadcast_from_rank_0(target, proposal)
    if state.grafts:
        proposal = _graft(state, proposal)
    return state, _screen.fitted(proposal, target, state)[0]


def _ask(drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    if drafter is None:
        root = jnp.zeros((len(state.status), 1), jnp.int32)
        return state, Proposal(root, root, root == 0)
    wanted = state.running if state.pace is None else state.running & state.pace.drafting
    noise = state.rule._drafter_noise(state)
    context = Context(state.text, state.lengths, wanted, noise, state.rule._judges_chains)
    with jax.named_scope("drafter"):
        draft, proposal = drafter.propose(state.draft, context)
        proposal = check_proposal(proposal, len(wanted), state.vocab_size, drafter.nodes)
        proposal = dataclasses.replace(proposal, valid=proposal.valid & wanted[:, None])
    return dataclasses.replace(state, draft=draft), proposal


def _graft(state: State, proposal: Proposal) -> Proposal:
    assert state.constraint is not None
    proposal = _screen.widened(proposal, SPARE_NODES)
    return jump_forward(state.constraint, stages(state).screened(state, proposal), proposal.chances)
