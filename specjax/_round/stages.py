"""The stages of a round that kernels can stand in for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax._backends.dispatch import check_implementation
from specjax._protocols import Block, Proposal, Target
from specjax._round import append, kernels, tree
from specjax._round.logits import NodeLogits
from specjax._state.state import Info, State
from specjax._util.control_flow import cond_in_place

NO_TREE: Any = None  # until the round puts the whole tree in the info of a prefix

Branch = Callable[[State], tuple[State, Info]]


class Stages(NamedTuple):
    screened: Callable[[State, Proposal], Block]
    paced: Callable[[Target, State, Proposal], tuple[State, Block, jax.Array | None]]
    settle: Callable[[NodeLogits, Block], tuple[State, append.Verdict]]
    switch: Callable[[jax.Array, Sequence[Branch], State], tuple[State, Info]]


def stages(state: State) -> Stages:
    if state.implementation != "pallas":
        return Stages(tree.screened, tree.paced, append.settle, _switch_by_loops)
    check_implementation(state.implementation)
    return Stages(kernels.screened, kernels.paced, kernels.settle, _switch_unclamped)


def _switch_unclamped(
    chosen: jax.Array, branches: Sequence[Branch], state: State
) -> tuple[State, Info]:
    """`lax.switch` less its first step, a clamp of the index that would be a launch of its own."""
    traced, outcome = jax.make_jaxpr(
        lambda chosen: jax.lax.switch(chosen, branches, state), return_shape=True
    )(chosen)
    program, (first, *rest) = traced.jaxpr, traced.eqns
    if first.primitive is jax.lax.clamp_p:
        program = program.replace(invars=first.outvars, eqns=rest)
    leaves = jax.core.eval_jaxpr(program, traced.consts, chosen)
    return jax.tree.unflatten(jax.tree.structure(outcome), leaves)


def _switch_by_loops(
    chosen: jax.Array, branches: Sequence[Branch], state: State
) -> tuple[State, Info]:
    """As loops that run once or not at all: on jax 0.10, XLA copies a cache around a switch."""

    def take(branch: Branch, before: tuple[State, Info]) -> tuple[State, Info]:
        return branch(before[0])

    tokens = jnp.full((len(state.status), state.max_depth + 1), -1, jnp.int32)
    logits = jnp.zeros((len(state.status), state.vocab_size), jnp.float32)
    outcome = state, Info(tokens, tokens[:, 0], tokens, NO_TREE, logits, tokens[:, 0])
    for i, branch in enumerate(branches):
        outcome = cond_in_place(chosen == i, functools.partial(take, branch), outcome)
    return outcome
