"""What one round hands to the next, and what a caller reads from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._pace import Pace
from specjax._protocols import record, static
from specjax._requests import Requests, padded_to
from specjax._status import Status, raise_for_status
from specjax.ops._checks import Arguments, is_traced
from specjax.ops._dispatch import Implementation


@record
class Result:
    """What a generation produced.

    Attributes:
        tokens: int32 [B, max_new_tokens]: new tokens, EOS included, then -1.
        lengths: int32 [B], how many.
        status: int32 [B], a `Status`.
        rounds: int32 [B], target passes after the prompt.
        proposed: int32 [B], drafts that the target ran.
        accepted_by_depth: int32 [B, A - 1], drafts that were emitted; column 0 is depth 1.
        memory: what the drafter has learned, for the `memory` argument of a later call; or None.
    """

    tokens: jax.Array
    lengths: jax.Array
    status: jax.Array
    rounds: jax.Array
    proposed: jax.Array
    accepted_by_depth: jax.Array
    memory: Any

    @property
    def accepted(self) -> jax.Array:
        """int32 [B], drafts that were emitted."""
        return self.accepted_by_depth.sum(-1, dtype=jnp.int32)

    def raise_for_status(self) -> None:
        """Raises `RuntimeError`, naming the rows, if any request ended in a fault."""
        raise_for_status(self.status)


@record
class Info:
    """What one round did.

    Attributes:
        tokens: int32 [B, A], the emitted tokens, then -1.
        count: int32 [B], how many.
        path: int32 [B, A], the node that predicted each, then -1.
        tree: the `Proposal` that the target ran, with dropped nodes invalid.
    """

    tokens: jax.Array
    count: jax.Array
    path: jax.Array
    tree: Any


@record
class State:
    """Requests between rounds. It shares no buffer with anything, so it is safe to donate.

    Only these fields are public:

    Attributes:
        status: int32 [B], a `Status`.
        text: int32 [B, capacity], prompt and output, then -1.
        lengths: int32 [B], the tokens in `text`. The last is pending: not yet in the cache.
        cache: the target's.
        draft: the drafter's state.
    """

    status: jax.Array
    text: jax.Array
    lengths: jax.Array
    cache: Any
    draft: Any
    committed: jax.Array  # int32 [B]: slots of the cache in use
    requests: Requests
    pace: Pace | None
    rounds: jax.Array
    proposed: jax.Array
    accepted_by_depth: jax.Array
    vocab_size: int = static()
    nodes: int = static()
    implementation: Implementation = static()
    # The result's width, for a state that was made under `jit` and so cannot read its budgets.
    width: int | None = static(None)

    @property
    def running(self) -> jax.Array:
        """bool [B]."""
        return self.status == int(Status.RUNNING)

    def result(self) -> Result:
        """The output so far. It stays valid after the state is donated."""
        budgets = self.requests.budgets
        # On the host, a new width compiles nothing.
        traced = is_traced(self)
        xp: Any = jnp if traced else np
        if self.width is not None:
            width = self.width
        else:
            width = self.text.shape[1] if traced else int(np.asarray(budgets).max())
        text, first, end = map(xp.asarray, (self.text, self.requests.prompt_lengths, self.lengths))
        index = first[..., None] + xp.arange(min(width, text.shape[-1]), dtype=np.int32)
        tokens = xp.take_along_axis(text, index.clip(0, text.shape[-1] - 1), -1)
        tokens = padded_to(xp.where(index < end[..., None], tokens, -1), width)
        counts = self.status, self.rounds, self.proposed, self.accepted_by_depth
        *counts, memory = _copied((*counts, getattr(self.draft, "memory", None)))
        return Result(jax.device_put(tokens), jax.device_put(end - first), *counts, memory)


@jax.jit
def _copied(arrays: Any) -> Any:
    return jax.tree.map(jnp.copy, arrays)


def finish(state: State, which: Any, status: Status = Status.CANCELLED) -> State:
    """Ends the running requests among `which`, bool [B]. They keep the tokens that they have."""
    which = Arguments(B=len(state.status)).flags("which", which, "B")
    if Status(status) == Status.RUNNING:
        raise ValueError("status must be one that ends a request, got RUNNING")
    ended = jnp.where(which & state.running, int(status), state.status)
    return dataclasses.replace(state, status=ended)
