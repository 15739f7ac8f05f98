"""Finds the path that the target agrees with, and adds its tokens to the text."""

import dataclasses

import jax.numpy as jnp

from specjax._protocols import Block
from specjax._round import kernels
from specjax._round.append import Acceptance, append_tokens, update_constraint_and_logprobs
from specjax._round.logits import NodeLogits
from specjax._round.rules import SameTokens
from specjax._state.state import State
from specjax._util.indexing import take


def accept_and_append(logits: NodeLogits, tree: Block) -> tuple[State, Acceptance]:
    """`logits` are those of the first nodes of `tree`, which hold all its valid ones."""
    # Only the default rule is fused into a kernel. The others run operation by operation.
    fused = logits.state.implementation == "pallas" and type(logits.rule) is SameTokens
    state, acceptance = (kernels.accept_and_append if fused else _accept_and_append)(logits, tree)
    state = update_constraint_and_logprobs(logits, state, acceptance.kept)
    emitted = acceptance.kept.tokens[:, 0]
    budget = state.tree_budget and state.tree_budget.calibrate(emitted, state.running)
    return dataclasses.replace(state, tree_budget=budget), acceptance


def _accept_and_append(logits: NodeLogits, tree: Block) -> tuple[State, Acceptance]:
    accepted, own_tokens = logits.rule._accept(logits)
    state, kept = append_tokens(logits.state, accepted, own_tokens)
    state = state.with_progress(
        committed=state.progress.committed + kept.count,
        rounds=state.progress.rounds + tree.valid[:, 0],
        proposed=state.progress.proposed + tree.valid[:, 1:].sum(1, dtype=jnp.int32),
    )
    last, path = kept.count[:, None] - 1, kept.path[:, : logits.block.valid.shape[1]]
    return state, Acceptance(kept, path, take(kept.path, last), take(own_tokens, last)[:, 0])
