"""Where a round's drafts come from: the drafter, and a constraint's jump-forward tokens."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from specjax._drafting import check_proposal
from specjax._grammar.jump_forward import SPARE_NODES, jump_forward
from specjax._protocols import Context, Drafter, Pass, Proposal, Target
from specjax._round.stopping import tokens_left
from specjax._round.tree import build_block
from specjax._sharding.mesh import broadcast_from_rank_0
from specjax._state.state import State, require_same_drafter
from specjax._util.control_flow import cond_in_place
from specjax._util.records import rebuild


def draft(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for a tree. Plain decoding's is the root alone."""
    require_same_drafter(drafter, state)
    rule, budget = state.requests.rule, state.tree_budget
    if drafter is None or (budget is not None and not budget.runs_drafts):
        zeros = jnp.zeros((len(state.status), 1 if drafter is None else drafter.nodes), jnp.int32)
        return state, Proposal(zeros, zeros, zeros != 0)
    wanted = state.running if budget is None else state.running & budget.wants_drafts
    noise = rule._drafter_noise(state)
    context = Context(state.text, state.lengths, wanted, noise, rule._verifies_chains)
    if budget is not None:
        values = budget.token_values(state.running, tokens_left(state))
        depth, chance = budget.max_depth(state.running), budget.min_chance(state.running, values)
        context = dataclasses.replace(context, _max_depth=depth, _min_chance=chance)
    with jax.named_scope("drafter"):
        drafter_state, proposal = rebuild(drafter).propose(state.draft, context)
        proposal = check_proposal(proposal, len(wanted), state.vocab_size, drafter.nodes)
        proposal = dataclasses.replace(proposal, valid=proposal.valid & wanted[:, None])
    return dataclasses.replace(state, draft=drafter_state), broadcast_from_rank_0(target, proposal)


def observe(drafter: Drafter, state: State, seen: Pass) -> State:
    """Shows the drafter a pass, without the requests for which the budget has dropped it."""

    def update(drafter_state: Any) -> Any:
        with jax.named_scope("drafter"):
            return rebuild(drafter).observe(drafter_state, seen)

    budget = state.tree_budget
    if budget is not None and budget.drafting is not None and not budget.runs_drafts:
        return state
    if budget is None or not budget.may_drop:
        return dataclasses.replace(state, draft=update(state.draft))
    seen = dataclasses.replace(seen, count=jnp.where(budget.dropped, 0, seen.count))
    return dataclasses.replace(state, draft=cond_in_place(seen.count.any(), update, state.draft))


def add_jump_forward(state: State, proposal: Proposal) -> Proposal:
    """Adds the tokens that the constraint leaves no choice of, and drops drafts that it forbids."""
    if not state.jumps_forward:
        return proposal
    assert state.requests.constraint is not None

    def pad(field: jax.Array) -> jax.Array:
        return jnp.pad(field, [(0, 0), (0, SPARE_NODES)] + [(0, 0)] * (field.ndim - 2))

    proposal = jax.tree.map(pad, proposal)
    return jump_forward(state.requests.constraint, build_block(state, proposal), proposal.chances)
