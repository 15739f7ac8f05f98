"""One round of speculative decoding, as the list of its stages."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from specjax._drafting import check_proposal
from specjax._protocols import Drafter, Pass, Proposal, Target
from specjax._round.accept import accept_and_append
from specjax._round.budget import apply_budget
from specjax._round.draft import add_jump_forward, draft, observe
from specjax._round.logits import NodeLogits
from specjax._round.paging import allocate_pages, free_pages
from specjax._round.run_target import block_to_run, branch_on_cpu, run_target
from specjax._round.tree import DraftTree, validate_tree
from specjax._sampling.processors import parse_bitmask
from specjax._sharding.mesh import per_shard
from specjax._state.outputs import Info
from specjax._state.state import State, require_same_drafter
from specjax._targets import logits_at


@per_shard()
def step(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Info]:
    """One round, in which each running request emits at least one token, unless it waits for pages.

    Compile it with `jax.jit(specjax.step, donate_argnums=2)`, which updates the cache in place.
    """
    state, proposal = draft(target, drafter, state)
    proposal = add_jump_forward(state, proposal)
    tree = validate_tree(target, state, proposal)
    state, tree = apply_budget(target, state, tree)
    state, tree = allocate_pages(target, state, tree)
    state, info = verify_tree(target, drafter, state, tree)
    return free_pages(target, state), info


@per_shard()
def propose(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for a tree, and marks as valid the part that is well formed and will pay."""
    state, proposal = draft(target, drafter, state)
    tree = validate_tree(target, state, add_jump_forward(state, proposal))
    state, tree = apply_budget(target, state, tree)
    return state, tree.as_proposal()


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

    The proposal may have been edited, or made elsewhere. It is validated like any other. Only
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
    tree = validate_tree(target, state, proposal, bitmask)
    state, tree = allocate_pages(target, state, tree)
    state, info = verify_tree(target, drafter, state, tree)
    return free_pages(target, state), info


@branch_on_cpu
def verify_tree(
    target: Target, drafter: Drafter | None, state: State, tree: DraftTree
) -> tuple[State, Info]:
    """Forward, accept and append, commit, observe."""
    width = tree.shapes[-1].width
    run = tree.first_nodes(width)
    block = block_to_run(drafter, state, run.block)
    output, commit = run_target(target, state.cache, block, tree.shapes)

    logits = NodeLogits(state, block, output.logits, bitmask=run.bitmask, draft_probs=run.probs)
    state, ((tokens, count, path), commit_path, last_node, own_token) = accept_and_append(
        logits, tree.block
    )

    state = dataclasses.replace(state, cache=commit(commit_path, count))

    if drafter is not None:
        seen = Pass(block, output, commit_path, count, tokens[:, :width], state.text, prompt=False)
        state = observe(drafter, state, seen)

    last_logits = logits_at(output.logits, last_node)[:, 0].astype(jnp.float32)
    last_logits = jnp.where(block.valid[:, :1], last_logits, 0)
    return state, Info(tokens, count, path, tree.as_proposal(), last_logits, own_token)
