"""The automata of a batch as a round carries them: laid out in one table, and stepped through."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from specjax._grammar.automaton import FORBIDDEN, UNCOUNTED, Automaton
from specjax._grammar.matcher import Grammar, check_vocabulary
from specjax._grammar.thinking import Phase
from specjax._protocols import Block
from specjax._util.checks import is_traced, numpy_for
from specjax._util.devices import on_gpu
from specjax._util.indexing import take, within
from specjax._util.padding import bucket
from specjax._util.records import on_mesh, record, static

ENDED = -2  # the state after an EOS that is allowed
LONGEST_RUN = 8  # jump-forward tokens that are looked ahead from one state
_MAX_BATCH_CELLS = 1 << 27

# A bound table begins with a state for unconstrained requests, and with two classes: the tokens
# that an automaton has never heard of, and the call's EOS ids.
_FREE = 0
_UNKNOWN, _EOS, _FIRST_CLASS = 0, 1, 2
_FEWEST_STATES, _FEWEST_CLASSES = 2048, 512  # enough for most schemas to share one program
_STATE_BITS = 18  # of an entry; _MAX_BATCH_CELLS / _FEWEST_CLASSES states fit. Its cost is above.


class Cursor(NamedTuple):
    """Where texts stand in their automata. Both are int32, of one shape."""

    state: jax.Array  # negative once dead
    remaining: jax.Array  # what tokens may still cost in the current string, or UNCOUNTED

    def take(self, index: jax.Array) -> "Cursor":
        return Cursor(take(self.state, index), take(self.remaining, index))

    def where(self, which: jax.Array, others: "Cursor") -> "Cursor":
        return Cursor(*(jnp.where(which, *pair) for pair in zip(self, others, strict=True)))


@record
class Constraint:
    """The automata of a batch, in one table, and where each request stands.

    Attributes:
        states: int32 [B], after every emitted token, the pending one too.
        remaining: int32 [B]. With `states`, each request's `Cursor`.
        classes: int32 [B, V].
        table: int32 [S, C]: FORBIDDEN, ENDED, or the next state with the token's cost.
        limits: int32 [S], as in `Counter`.
        runs: int32 [S, LONGEST_RUN]: each state's jump-forward tokens, then -1.
        forces: whether each of those is the only one allowed, so that it is always accepted.

    Where requests are admitted one by one, `table`, `limits` and `runs` have a first axis B too.
    """

    states: jax.Array
    remaining: jax.Array
    classes: jax.Array
    table: jax.Array = on_mesh(shared_at_rank=2)
    limits: jax.Array = on_mesh(shared_at_rank=1)
    runs: jax.Array = on_mesh(shared_at_rank=2)
    forces: bool = static()

    @property
    def roots(self) -> Cursor:
        """[B, 1]."""
        return Cursor(self.states[:, None], self.remaining[:, None])

    def node_cursors(self, block: Block) -> Cursor:
        """[B, T]: after each node's token. Padding is dead."""
        depths, kinds = block.depths, take(self.classes, block.tokens)

        def descend(depth: jax.Array, cursors: Cursor) -> Cursor:
            return self._after(cursors.take(block.parents), kinds).where(depths == depth, cursors)

        dead = jnp.full_like(depths, FORBIDDEN)
        roots = self.roots.where(block.valid & (depths == 0), Cursor(dead, dead))
        # A GPU would wait for the host to learn the tree's depth, so it allows for the deepest.
        levels = np.int32(depths.shape[1]) if on_gpu() else depths.max() + 1
        return jax.lax.fori_loop(np.int32(1), levels, descend, roots)

    def allowed(self, cursors: Cursor) -> jax.Array:
        """bool [B, R, V]: the tokens that may follow `cursors` [B, R]; none after a dead one."""
        entries = self.table[self._at(cursors.state)]
        kinds = _fits(entries, cursors.remaining[..., None]) & (cursors.state >= 0)[..., None]
        return jax.vmap(lambda kinds, classes: kinds.at[:, classes].get(mode="clip"))(
            kinds, self.classes
        )

    def advance(self, cursors: Cursor, tokens: jax.Array, moved: jax.Array) -> "Constraint":
        """After each request that `moved` has emitted a last token from a node; all [B, 1]."""
        states, remaining = self._after(cursors, take(self.classes, tokens)).where(
            moved, self.roots
        )
        return dataclasses.replace(self, states=states[:, 0], remaining=remaining[:, 0])

    def run(self, states: jax.Array) -> jax.Array:
        """int32 [B, R, LONGEST_RUN]: the jump-forward tokens of `states` [B, R], then -1."""
        return jnp.where((states >= 0)[..., None], self.runs[self._at(states)], -1)

    def _after(self, cursors: Cursor, kinds: jax.Array) -> Cursor:
        entries = self.table[*self._at(cursors.state), kinds.clip(0)]
        alive = within(cursors.state, self.table.shape[-2]) & (kinds >= 0)
        states = jnp.where(entries < 0, entries, entries & (1 << _STATE_BITS) - 1)
        states = jnp.where(alive & _fits(entries, cursors.remaining), states, FORBIDDEN)
        limits = self.limits[self._at(states)]
        remaining = jnp.minimum(cursors.remaining, limits) - (entries >> _STATE_BITS)
        return Cursor(states, jnp.where(limits == UNCOUNTED, UNCOUNTED, remaining))

    def _at(self, states: jax.Array) -> tuple[jax.Array, ...]:
        """The index of `states` [B, ...] in `table`, `limits` and `runs`."""
        if self.table.ndim == 2:
            return (states.clip(0),)
        return jax.lax.broadcasted_iota(jnp.int32, states.shape, 0), states.clip(0)


def _fits(entries: jax.Array, remaining: jax.Array) -> jax.Array:
    return (entries != FORBIDDEN) & (entries >> _STATE_BITS <= remaining)


def bind(
    constraint: Automaton | Sequence[Automaton | None],
    batch: int,
    vocab_size: int,
    eos_token_ids: ArrayLike,
    prompts: tuple[Any, Any] | None = None,
) -> Constraint:
    """Lays out one automaton, or one or None for each request, in host arrays of bucketed shape.

    `eos_token_ids` is int32 [E], padded with -1. `prompts` are the tokens [B, P] and their lengths,
    which tell whether a request starts with thinking.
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
    limits = np.full(height, UNCOUNTED, np.int32)
    states, remaining = np.full(batch, _FREE, np.int32), np.full(batch, UNCOUNTED, np.int32)
    classes = np.full((batch, vocab_size), _UNKNOWN, np.int32)

    start = _FREE + 1
    for automaton in distinct:
        own, requests = automaton.table, [a is automaton for a in automata]
        rows = slice(start, start + len(own))
        entries = own + start
        if automaton.counter is not None:
            entries |= automaton.counter.costs.astype(np.int32) << _STATE_BITS
            limits[rows] = automaton.counter.limits
        table[rows, _FIRST_CLASS:][:, : own.shape[1]] = np.where(own >= 0, entries, FORBIDDEN)
        table[rows, _EOS] = np.where(automaton.accepting, ENDED, FORBIDDEN)
        runs[rows] = _runs(automaton, eos)
        first = start + _first_states(automaton, prompts)
        states = numpy_for((first, states)).where(np.array(requests), first, states)
        classes[requests] = _classes(automaton, vocab_size, eos)
        start += len(own)
    forces = bool(distinct) and all(automaton.forces for automaton in distinct)
    return Constraint(states, remaining, classes, table, limits, runs, forces)  # type: ignore[arg-type]


def _first_states(automaton: Automaton, prompts: tuple[Any, Any] | None) -> Any:
    if automaton.thinking is None or prompts is None:
        return np.int32(0)
    phases = automaton.thinking.phases_after(*prompts)
    return (phases > 0) * (len(automaton.table) - len(Phase) + phases)


def _for_each_request(constraint: Any, batch: int) -> list[Automaton | None]:
    for item in constraint if isinstance(constraint, list | tuple) else [constraint]:
        if isinstance(item, Grammar):
            raise ValueError(
                f"this constraint is matched on the host ({item.why}), so it needs generate, "
                "generate_many, text.generate or text.stream, outside jit"
            )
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
            check_vocabulary(vocab_size + beyond[0], vocab_size)
    classes = np.full(vocab_size, _UNKNOWN, np.int32)
    classes[: len(automaton.classes)] = _FIRST_CLASS + automaton.classes[:vocab_size]
    classes[eos] = _EOS
    return classes


def _runs(automaton: Automaton, eos: np.ndarray) -> np.ndarray:
    # An EOS id is never text, whatever the automaton took it for.
    first = np.where(np.isin(automaton.jump_tokens, eos), -1, automaton.jump_tokens)
    states, runs = np.arange(len(first)), []
    for _ in range(LONGEST_RUN):
        tokens = np.where(states >= 0, first[states], -1)
        states = np.where(tokens >= 0, automaton.table[states, automaton.classes[tokens]], -1)
        runs.append(tokens)
    return np.stack(runs, 1)
