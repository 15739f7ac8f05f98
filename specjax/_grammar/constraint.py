"""The automata of a batch as a round carries them: laid out in one table, and stepped through."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax._grammar.automaton import FORBIDDEN, Automaton
from specjax._protocols import Block
from specjax._util.checks import is_traced
from specjax._util.devices import on_gpu
from specjax._util.indexing import take, within
from specjax._util.padding import bucket
from specjax._util.records import on_mesh, record, static

ENDED = -2  # the state after an EOS that is allowed
LONGEST_RUN = 8  # dictated tokens that are looked ahead from one state
_MAX_BATCH_CELLS = 1 << 27

# A bound table begins with a state for unconstrained requests, and with two classes: the tokens
# that an automaton has never heard of, and the call's EOS ids.
_FREE = 0
_UNKNOWN, _EOS, _FIRST_CLASS = 0, 1, 2
_FEWEST_STATES, _FEWEST_CLASSES = 2048, 512  # enough for most schemas to share one program


@record
class Constraint:
    """The automata of a batch, in one table, and where each request stands.

    Attributes:
        states: int32 [B], after every emitted token, the pending one too. Negative once dead.
        classes: int32 [B, V].
        table: int32 [S, C]: the next state, FORBIDDEN or ENDED.
        runs: int32 [S, LONGEST_RUN]: the tokens that each state dictates, then -1.
        forces: whether every dictated token is the only one allowed, so that a graft is certain.

    Where requests are admitted one by one, `table` and `runs` have a first axis B too.
    """

    states: jax.Array
    classes: jax.Array
    table: jax.Array = on_mesh(shared_at_rank=2)
    runs: jax.Array = on_mesh(shared_at_rank=2)
    forces: bool = static()

    def node_states(self, block: Block) -> jax.Array:
        """int32 [B, T]: the state after each node's token. Padding is dead."""
        depths, kinds = block.depths, take(self.classes, block.tokens)

        def descend(depth: jax.Array, states: jax.Array) -> jax.Array:
            after = self._after(take(states, block.parents), kinds)
            return jnp.where(depths == depth, after, states)

        roots = jnp.where(block.valid & (depths == 0), self.states[:, None], FORBIDDEN)
        # A GPU would wait for the host to learn the tree's depth, so it allows for the deepest.
        levels = np.int32(depths.shape[1]) if on_gpu() else depths.max() + 1
        return jax.lax.fori_loop(np.int32(1), levels, descend, roots)

    def allowed(self, states: jax.Array) -> jax.Array:
        """bool [B, R, V]: the tokens that may follow `states` [B, R]; none after a dead one."""
        kinds = (self.table[self._at(states)] != FORBIDDEN) & (states >= 0)[..., None]
        return jax.vmap(lambda kinds, classes: kinds.at[:, classes].get(mode="clip"))(
            kinds, self.classes
        )

    def advance(self, states: jax.Array, tokens: jax.Array, moved: jax.Array) -> "Constraint":
        """After each request that `moved` has emitted a last token from a node's state; all [B]."""
        after = self._after(states, take(self.classes, tokens[:, None])[:, 0])
        return dataclasses.replace(self, states=jnp.where(moved, after, self.states))

    def run(self, states: jax.Array) -> jax.Array:
        """int32 [B, R, LONGEST_RUN]: the tokens that `states` [B, R] dictate, then -1."""
        return jnp.where((states >= 0)[..., None], self.runs[self._at(states)], -1)

    def _after(self, states: jax.Array, kinds: jax.Array) -> jax.Array:
        alive = within(states, self.table.shape[-2]) & (kinds >= 0)
        return jnp.where(alive, self.table[*self._at(states), kinds.clip(0)], FORBIDDEN)

    def _at(self, states: jax.Array) -> tuple[jax.Array, ...]:
        """The index of `states` [B, ...] in `table` and `runs`."""
        if self.table.ndim == 2:
            return (states.clip(0),)
        return jax.lax.broadcasted_iota(jnp.int32, states.shape, 0), states.clip(0)


def bind(
    constraint: Automaton | Sequence[Automaton | None],
    batch: int,
    vocab_size: int,
    eos_token_ids: ArrayLike,
) -> Constraint:
    """Lays out one automaton, or one or None for each request, in host arrays of bucketed shape.

    `eos_token_ids` is int32 [E], padded with -1.
    """
    automata = _for_each_request(constraint, batch)
    distinct = [automaton for automaton in dict.fromkeys(automata) if automaton is not None]
    if is_traced(eos_token_ids):
        raise TypeError("with a constraint, eos_token_ids must be concrete, not traced")
    eos = np.asarray(eos_token_ids)
    eos = eos[eos >= 0]
    if distinct and not len(eos):
        raise ValueError("a constraint needs eos_token_ids to end the output with, got none")

    height = bucket(1 + sum(len(automaton.table) for automaton in distinct), _FEWEST_STATES)
    widest = max((automaton.table.shape[1] for automaton in distinct), default=0)
    width = bucket(_FIRST_CLASS + widest, _FEWEST_CLASSES)
    if height * width > _MAX_BATCH_CELLS:
        raise ValueError(
            f"these {len(distinct)} automata together need {height * width:,} table entries, past "
            f"the limit of {_MAX_BATCH_CELLS:,} for one call"
        )
    table = np.full((height, width), FORBIDDEN, np.int32)
    table[_FREE] = _FREE
    runs = np.full((height, LONGEST_RUN), -1, np.int32)
    states = np.full(batch, _FREE, np.int32)
    classes = np.full((batch, vocab_size), _UNKNOWN, np.int32)

    start = _FREE + 1
    for automaton in distinct:
        own, requests = automaton.table, [a is automaton for a in automata]
        rows = slice(start, start + len(own))
        table[rows, _FIRST_CLASS:][:, : own.shape[1]] = np.where(own >= 0, own + start, FORBIDDEN)
        table[rows, _EOS] = np.where(automaton.accepting, ENDED, FORBIDDEN)
        runs[rows] = _runs(automaton, eos)
        states[requests] = start
        classes[requests] = _classes(automaton, vocab_size, eos)
        start += len(own)
    forces = bool(distinct) and all(automaton.forces for automaton in distinct)
    return Constraint(states, classes, table, runs, forces)  # type: ignore[arg-type]


def _for_each_request(constraint: Any, batch: int) -> list[Automaton | None]:
    if isinstance(constraint, Automaton):
        return [constraint] * batch
    wanted = "an automaton from specjax.constraints"
    if not isinstance(constraint, list | tuple):
        raise TypeError(
            f"constraint must be {wanted}, or a list of them, got {type(constraint).__name__}"
        )
    for i, item in enumerate(constraint):
        if not isinstance(item, Automaton | None):
            raise TypeError(f"constraint[{i}] must be None or {wanted}, got {type(item).__name__}")
    if len(constraint) != batch:
        raise ValueError(
            f"constraint must have one entry for each of {batch} prompts, got {len(constraint)}"
        )
    return list(constraint)


def _classes(automaton: Automaton, vocab_size: int, eos: np.ndarray) -> np.ndarray:
    """int32 [V]: the class of each of the target's tokens, in a bound table."""
    if len(automaton.classes) > vocab_size:
        (used,) = np.nonzero(automaton.table.max(0) >= 0)
        (beyond,) = np.nonzero(np.isin(automaton.classes[vocab_size:], used))
        if len(beyond):
            raise ValueError(
                f"constraint allows token {vocab_size + beyond[0]}, but the target has only "
                f"{vocab_size} tokens; was it compiled for another model?"
            )
    classes = np.full(vocab_size, _UNKNOWN, np.int32)
    classes[: len(automaton.classes)] = _FIRST_CLASS + automaton.classes[:vocab_size]
    classes[eos] = _EOS
    return classes


def _runs(automaton: Automaton, eos: np.ndarray) -> np.ndarray:
    # An EOS id is never text, whatever the automaton took it for.
    dictates = np.where(np.isin(automaton.dictates, eos), -1, automaton.dictates)
    states, runs = np.arange(len(dictates)), []
    for _ in range(LONGEST_RUN):
        tokens = np.where(states >= 0, dictates[states], -1)
        states = np.where(tokens >= 0, automaton.table[states, automaton.classes[tokens]], -1)
        runs.append(tokens)
    return np.stack(runs, 1)
