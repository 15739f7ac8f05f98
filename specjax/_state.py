"""What one round hands to the next, and what a caller reads from it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax._constraint import Constraint
from specjax._logprobs import Logprobs
from specjax._mesh import gathered, mesh_of
from specjax._pace import Pace
from specjax._protocols import Proposal
from specjax._record import on_mesh, record, static
from specjax._requests import Requests
from specjax._sampling.noise import Noise
from specjax._status import Status, raise_for_status
from specjax.ops._checks import Arguments, is_traced
from specjax.ops._dispatch import Implementation


@record
class Result:
    """What a generation produced. Get one from `generate` or `State.result`.

    Attributes:
        tokens: int32 [B, max_new_tokens]: new tokens, EOS included, then -1.
        lengths: int32 [B], how many.
        status: int32 [B], a `Status`.
        rounds: int32 [B], target passes after the prompt.
        proposed: int32 [B], drafts that the target ran.
        accepted_by_depth: int32 [B, A - 1], drafts that were emitted; column 0 is depth 1.
        drafted: bool, like `tokens`: true for an accepted draft, false for the target's own token.
        memory: what the drafter has learned, for the `memory` argument of a later call; or None.
        logprobs: float32, like `tokens`, then 0. These three are None unless asked for.
        top_tokens: int32 [B, max_new_tokens, k], the likeliest tokens; -1 where there are none.
        top_logprobs: float32 [B, max_new_tokens, k].
        own_tokens: under teacher forcing, like `tokens`: what the request itself chose there.
    """

    tokens: jax.Array
    lengths: jax.Array
    status: jax.Array
    rounds: jax.Array
    proposed: jax.Array
    accepted_by_depth: jax.Array
    drafted: jax.Array
    memory: Any
    logprobs: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    own_tokens: jax.Array | None = None

    @property
    def accepted(self) -> jax.Array:
        """int32 [B], drafts that were emitted."""
        return self.accepted_by_depth.sum(-1, dtype=jnp.int32)

    def raise_for_status(self) -> None:
        """Raises `RuntimeError`, naming the rows, if any request ended in a fault."""
        raise_for_status(self.status)


@record
class Info:
    """What one round did. Get one from `step` or `verify`.

    Attributes:
        tokens: int32 [B, A], the emitted tokens, then -1.
        count: int32 [B], how many.
        path: int32 [B, A], the node that predicted each, then -1.
        tree: the `Proposal` that the target ran, with dropped nodes invalid.
        logits: float32 [B, V], the raw logits that chose the last token.
        own_token: int32 [B], the last token before any teacher forcing; -1 if none was emitted.
    """

    tokens: jax.Array
    count: jax.Array
    path: jax.Array
    tree: Proposal
    logits: jax.Array
    own_token: jax.Array


@record
class State:
    """Requests between rounds. Get one from `init` or `init_rows`.

    It shares no buffer with their arguments, so it is safe to donate.

    Attributes:
        status: int32 [B], a `Status`.
        text: int32 [B, capacity], prompt and output, then -1.
        lengths: int32 [B], the tokens in `text`. The last is pending: not yet in the cache.
        cache: the target's. On a mesh it is opaque.
    """

    status: jax.Array = on_mesh(padding=int(Status.EMPTY))
    text: jax.Array
    lengths: jax.Array
    cache: Any = on_mesh(per_device=True)
    draft: Any = on_mesh(per_device=True)  # the drafter's state
    committed: jax.Array  # int32 [B], the cache's slots in use
    resident: jax.Array | None  # bool [B], for a paged target: whether its pages hold those slots
    requests: Requests
    noise: Noise | None  # with the sampling options; None if there are none
    constraint: Constraint | None
    rule: Any  # one of `specjax.rules`
    own_text: jax.Array | None  # like `text`, under teacher forcing
    logprobs: Logprobs | None
    pace: Pace | None = on_mesh(per_device=True)
    rounds: jax.Array
    proposed: jax.Array
    accepted_by_depth: jax.Array
    drafted: jax.Array  # bool, like `text`
    vocab_size: int = static()
    nodes: int = static()  # the most that a round runs
    drafter_name: str = static()
    grafts: bool = static()  # whether what the constraint dictates is drafted
    implementation: Implementation = static()
    # The result's width, for a state that was made under `jit` and so cannot read its budgets.
    width: int | None = static(None)

    @property
    def running(self) -> jax.Array:
        """bool [B]: the requests that have not ended."""
        return self.status == int(Status.RUNNING)

    @property
    def max_depth(self) -> int:
        return self.accepted_by_depth.shape[-1]

    def result(self) -> Result:
        """The output so far. It stays valid after the state is donated."""
        if (mesh := mesh_of(self)) is not None:
            unread: Any = dict.fromkeys(("cache", "draft", "pace", "noise", "constraint", "rule"))
            result = gathered(dataclasses.replace(self, **unread), mesh).result()
            return dataclasses.replace(result, memory=copied(getattr(self.draft, "memory", None)))
        budgets = self.requests.budgets
        # On the host, a new width compiles nothing.
        traced = is_traced(self)
        xp: Any = jnp if traced else np
        if self.width is not None:
            width = self.width
        else:
            width = self.text.shape[1] if traced else int(np.asarray(budgets).max())
        first, end = xp.asarray(self.requests.prompt_lengths), xp.asarray(self.lengths)
        position = first[:, None] + xp.arange(min(width, self.text.shape[1]), dtype=np.int32)[None]

        def output(by_position: jax.Array, padding: float) -> jax.Array:
            index = position.reshape(position.shape + (1,) * (by_position.ndim - 2))
            values = xp.take_along_axis(
                xp.asarray(by_position), index.clip(0, self.text.shape[1] - 1), 1
            )
            emitted = index < end.reshape((-1,) + (1,) * (by_position.ndim - 1))
            filler = by_position.dtype.type(padding)
            spare = [(0, 0), (0, width - position.shape[1])] + [(0, 0)] * (by_position.ndim - 2)
            return jax.device_put(
                xp.pad(xp.where(emitted, values, filler), spare, constant_values=filler)
            )

        counts = self.status, self.rounds, self.proposed, self.accepted_by_depth
        copies, memory = copied((counts, getattr(self.draft, "memory", None)))
        tokens, drafted = output(self.text, -1), output(self.drafted, False)
        result = Result(tokens, jax.device_put(end - first), *(*copies, drafted, memory))
        if self.own_text is not None:
            result = dataclasses.replace(result, own_tokens=output(self.own_text, -1))
        if self.logprobs is None:
            return result
        return dataclasses.replace(
            result,
            logprobs=output(self.logprobs.chosen, 0),
            top_tokens=output(self.logprobs.top_tokens, -1),
            top_logprobs=output(self.logprobs.top, -np.inf),
        )


@jax.jit
def copied(arrays: Any) -> Any:
    return jax.tree.map(jnp.copy, arrays)


def check_drafter(drafter: Any, state: State) -> None:
    if (name := type(drafter).__name__) != state.drafter_name:
        raise TypeError(f"drafter must be the {state.drafter_name} that `init` got, got {name}")


def finish(state: State, which: Any, *, status: Status = Status.CANCELLED) -> State:
    """Ends the running requests among `which`, bool [B]. They keep the tokens that they have.

    The new state takes over the old one's buffers, so donating it ends both.
    """
    which = Arguments(B=len(state.status)).flags("which", which, "B")
    if Status(status) == Status.RUNNING:
        raise ValueError("status must be one that ends a request, got RUNNING")
    ended = jnp.where(which & state.running, int(status), state.status)
    return dataclasses.replace(state, status=ended)
