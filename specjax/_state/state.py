"""What one round hands to the next, and what a caller reads from it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends.dispatch import Implementation
from specjax._capabilities import memory_of
from specjax._grammar.constraint import Constraint
from specjax._protocols import Proposal
from specjax._sampling.noise import Noise
from specjax._sharding.mesh import all_gather_rows, mesh_of
from specjax._state.logprobs import Logprobs
from specjax._state.requests import Requests
from specjax._state.tree_budget import TreeBudget
from specjax._status import Status, raise_for_status
from specjax._util.checks import Arguments, numpy_for
from specjax._util.records import on_mesh, record, static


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
    pace: TreeBudget | None = on_mesh(per_device=True)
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

    @property
    def memory(self) -> Any:
        return memory_of(self.draft)

    def result(self) -> Result:
        """The output so far. It stays valid after the state is donated."""
        if (mesh := mesh_of(self)) is not None:
            unread: Any = dict.fromkeys(("cache", "draft", "pace", "noise", "constraint", "rule"))
            result = all_gather_rows(dataclasses.replace(self, **unread), mesh).result()
            return dataclasses.replace(result, memory=copy_tree(self.memory))
        counts = self.status, self.rounds, self.proposed, self.accepted_by_depth
        (status, rounds, proposed, by_depth), memory = copy_tree((counts, self.memory))
        span, logprobs = _Span.of(self), self.logprobs
        return Result(
            tokens=span.cut(self.text, -1),
            lengths=jax.device_put(span.end - span.first),
            status=status,
            rounds=rounds,
            proposed=proposed,
            accepted_by_depth=by_depth,
            drafted=span.cut(self.drafted, False),
            memory=memory,
            logprobs=None if logprobs is None else span.cut(logprobs.chosen, 0),
            top_tokens=None if logprobs is None else span.cut(logprobs.top_tokens, -1),
            top_logprobs=None if logprobs is None else span.cut(logprobs.top, -np.inf),
            own_tokens=None if self.own_text is None else span.cut(self.own_text, -1),
        )


class _Span(NamedTuple):
    """Where each request's output lies in its text."""

    first: Any  # int32 [B]
    end: Any  # int32 [B]
    width: int  # the result's, which may exceed the capacity
    xp: Any  # NumPy where the state is concrete, so that a new width compiles nothing

    @classmethod
    def of(cls, state: State) -> "_Span":
        xp, width = numpy_for(state), state.width
        if width is None:
            budgets = xp.asarray(state.requests.budgets)
            width = int(budgets.max()) if xp is np else state.text.shape[1]
        return cls(xp.asarray(state.requests.prompt_lengths), xp.asarray(state.lengths), width, xp)

    def cut(self, by_position: jax.Array, padding: float) -> jax.Array:
        """From [B, capacity, ...] to [B, width, ...]."""
        xp, (_, capacity, *rest) = self.xp, by_position.shape
        held, trailing = min(self.width, capacity), (..., *[None] * len(rest))
        position = self.first[:, None] + xp.arange(held, dtype=np.int32)[None]
        index = position.clip(0, capacity - 1)[trailing]
        values = xp.take_along_axis(xp.asarray(by_position), index, 1)
        filler = by_position.dtype.type(padding)
        values = xp.where((position < self.end[:, None])[trailing], values, filler)
        spare = [(0, 0), (0, self.width - held)] + [(0, 0)] * len(rest)
        return jax.device_put(xp.pad(values, spare, constant_values=filler))


@jax.jit
def copy_tree(arrays: Any) -> Any:
    return jax.tree.map(jnp.copy, arrays)


def require_same_drafter(drafter: Any, state: State) -> None:
    if (name := type(drafter).__name__) != state.drafter_name:
        raise TypeError(f"drafter must be the {state.drafter_name} that `init` got, got {name}")


def finish(state: State, which: Any, *, status: Status = Status.CANCELLED) -> State:
    """Ends the running requests among `which`, bool [B]. They keep the tokens that they have.

    The new state takes over the old one's buffers, so donating it ends both.

    Args:
        status: what they end with.
    """
    which = Arguments(B=len(state.status)).flags("which", which, "B")
    if Status(status) == Status.RUNNING:
        raise ValueError("status must be one that ends a request, got RUNNING")
    ended = jnp.where(which & state.running, int(status), state.status)
    return dataclasses.replace(state, status=ended)
