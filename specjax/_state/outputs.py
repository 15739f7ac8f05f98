"""What a caller reads from a state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._protocols import Proposal
from specjax._state.memory import MemoryField, snapshot
from specjax._state.requests import Progress
from specjax._status import raise_for_status
from specjax._util.checks import numpy_for
from specjax._util.records import copy_tree, record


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
        cached_tokens: int32 [B], prompt tokens that were not computed again.
    """

    tokens: jax.Array
    lengths: jax.Array
    status: jax.Array
    rounds: jax.Array
    proposed: jax.Array
    accepted_by_depth: jax.Array
    drafted: jax.Array
    memory: Any = MemoryField()
    logprobs: jax.Array | None = None
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    own_tokens: jax.Array | None = None
    cached_tokens: jax.Array | None = None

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


class Outputs(NamedTuple):
    """All of a state that a `Result` or a `Completion` is made from."""

    status: jax.Array
    text: jax.Array
    lengths: jax.Array
    prompt_lengths: jax.Array
    budgets: jax.Array
    progress: Progress

    def by_position(self) -> dict[str, tuple[jax.Array, float]]:
        """`Result`'s fields with an entry for each token, as [B, capacity, ...], and their fill."""
        fields = {"tokens": (self.text, -1.0), "drafted": (self.progress.drafted, 0.0)}
        if self.progress.own_text is not None:
            fields["own_tokens"] = self.progress.own_text, -1
        if (logprobs := self.progress.logprobs) is not None:
            fields["logprobs"] = logprobs.chosen, 0
            fields["top_tokens"] = logprobs.top_tokens, -1
            fields["top_logprobs"] = logprobs.top, -np.inf
        return fields

    def result(self, width: int | None, memory: Any) -> Result:
        # NumPy where the state is concrete, so that a new width compiles nothing.
        xp, capacity, progress = numpy_for(self), self.text.shape[1], self.progress
        first, end = xp.asarray(self.prompt_lengths), xp.asarray(self.lengths)
        if width is None:
            width = int(np.max(np.asarray(self.budgets))) if xp is np else capacity
        position = first[:, None] + xp.arange(min(width, capacity), dtype=np.int32)[None]

        def cut(field: jax.Array, fill: Any) -> jax.Array:
            trailing, fill = (..., *[None] * (field.ndim - 2)), field.dtype.type(fill)
            index = position.clip(0, capacity - 1)[trailing]
            values = xp.take_along_axis(xp.asarray(field), index, 1)
            values = xp.where((position < end[:, None])[trailing], values, fill)
            spare = [(0, 0), (0, width - position.shape[1])] + [(0, 0)] * (field.ndim - 2)
            return jax.device_put(xp.pad(values, spare, constant_values=fill))

        names = "rounds", "proposed", "accepted_by_depth", "cached_tokens"
        counts = {name: getattr(progress, name) for name in names}
        return Result(
            lengths=jax.device_put(end - first),
            memory=snapshot(memory),
            **copy_tree(counts | {"status": self.status}),
            **{name: cut(*field) for name, field in self.by_position().items()},
        )
