"""Rounds under constraints that are matched on the host: propose, make the masks, verify."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from specjax._grammar.automaton import Automaton
from specjax._grammar.matcher import Grammar, Matcher
from specjax._protocols import Drafter, Proposal, Target
from specjax._round.forcing import ForcedLength
from specjax._round.step import propose, verify
from specjax._sharding.mesh import to_host
from specjax._state.outputs import Info
from specjax._state.state import State, pause_prefills, resume_prefills
from specjax._status import Status

Matchers = Sequence[Matcher | None]  # one for each row


@functools.partial(jax.jit, donate_argnums=2)
def _propose(target: Target, drafter: Drafter | None, state: State) -> tuple[State, Proposal]:
    state, proposal = propose(target, drafter, pause_prefills(state))
    return resume_prefills(state), proposal


@functools.partial(jax.jit, donate_argnums=2)
def _verify(
    target: Target, drafter: Drafter | None, state: State, proposal: Proposal, bitmask: Any
) -> tuple[State, Info]:
    state, info = verify(target, drafter, pause_prefills(state), proposal, bitmask=bitmask)
    return resume_prefills(state), info


def grammar_of(constraint: Any) -> Grammar | None:
    """What to match on the host in place of one request's constraint, if anything."""
    if isinstance(constraint, Automaton):
        return constraint.unbounded
    return constraint if isinstance(constraint, Grammar) else None


def new_matcher(
    constraint: Any, prompt: Any, eos: Any, vocab_size: int, rule: Any
) -> Matcher | None:
    """None for a constraint that runs on the device."""
    if (grammar := grammar_of(constraint)) is None:
        return None
    if isinstance(rule, ForcedLength):
        raise ValueError("ForcedLength cannot be combined with a constraint")
    return Matcher(grammar, np.asarray(prompt), np.asarray(eos), vocab_size)


def first_bitmask(matchers: Matchers, vocab_size: int) -> np.ndarray | None:
    """int32 [B, W]: what each request's output may begin with. None if there is no matcher."""
    if not any(matchers):
        return None
    free = _allow_all((), vocab_size)
    return np.stack([free if matcher is None else matcher.first_mask for matcher in matchers])


def compile_round(target: Target, drafter: Drafter | None, state: State) -> None:
    """Compiles the two programs of `step_with_matchers` ahead of its first call."""
    _propose.lower(target, drafter, state).compile()
    _, proposal = jax.eval_shape(_propose, target, drafter, state)
    bitmask = _allow_all(proposal.tokens.shape, state.vocab_size)
    _verify.lower(target, drafter, state, proposal, bitmask=bitmask).compile()


def _allow_all(shape: tuple[int, ...], vocab_size: int) -> np.ndarray:
    return np.full((*shape, -(-vocab_size // 32)), -1, np.int32)


def step_with_matchers(
    target: Target, drafter: Drafter | None, state: State, matchers: Matchers
) -> tuple[State, Info]:
    """`step`, which donates the state and waits for the host between drafting and verifying."""
    state, proposal = _propose(target, drafter, state)
    status, text, starts, ends = to_host(
        (state.status, state.text, state.requests.prompt_lengths, state.lengths)
    )
    tokens, parents, valid = map(
        np.array, to_host((proposal.tokens, proposal.parents, proposal.valid))
    )
    parents[~valid] = -1
    outputs = {
        row: text[row, starts[row] : ends[row]].tolist()
        for row, matcher in enumerate(matchers)
        if matcher is not None and status[row] == Status.RUNNING
    }
    del status, text, starts, ends  # They may be views, which would keep the state from donation.

    bitmask = _allow_all(tokens.shape, state.vocab_size)
    for row, matcher in enumerate(matchers):
        if matcher is not None and row in outputs:
            bitmask[row] = 0
            tree = tokens[row].tolist(), parents[row].tolist()
            allowed = matcher.fill_tree(outputs[row], *tree, bitmask[row])
            valid[row] &= np.isin(np.arange(valid.shape[1]), allowed)
    # A forbidden draft is not worth running, unless the rule's distribution depends on it.
    if not state.requests.rule._by_probability:
        proposal = dataclasses.replace(proposal, valid=valid)  # type: ignore[arg-type]
    return _verify(target, drafter, state, proposal, bitmask=bitmask)


def advance(target: Target, drafter: Drafter | None, state: State, matchers: Matchers) -> State:
    return step_with_matchers(target, drafter, state, matchers)[0]


def run_with_matchers(
    target: Target, drafter: Drafter | None, state: State, matchers: Matchers
) -> State:
    while (to_host(state.status) == Status.RUNNING).any():
        state = advance(target, drafter, state, matchers)
    return state
