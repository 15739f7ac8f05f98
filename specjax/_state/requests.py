"""The per-request parts of a state. Every leaf has the request's row on axis 0, unless noted."""

from typing import Any

import jax

from specjax._grammar.constraint import Constraint
from specjax._sampling.noise import Noise
from specjax._state.logprobs import Logprobs
from specjax._util.records import on_mesh, record


@record
class Requests:
    """What requests bring with them. Admitting one writes its row of each leaf."""

    prompt_lengths: jax.Array  # int32 [B]
    budgets: jax.Array  # int32 [B], `max_new_tokens`
    # int32 [E], or [B, E] where requests are admitted; padded with -1
    eos_token_ids: jax.Array = on_mesh(shared_at_rank=1)
    stop_sequences: jax.Array | None  # int32 [B, S, L], padded with -1
    noise: Noise | None  # with the sampling options; None if there are none
    constraint: Constraint | None
    rule: Any  # one of `specjax.rules`


@record
class Progress:
    """What requests have accumulated. A new request's row is zero in each leaf."""

    committed: jax.Array  # int32 [B], the cache's slots in use
    cached_tokens: jax.Array  # int32 [B], the prompt's tokens that it did not have to run
    resident: jax.Array | None  # bool [B], for a paged target: false while it is preempted
    rounds: jax.Array  # int32 [B]; these three are as in `Result`
    proposed: jax.Array
    accepted_by_depth: jax.Array
    drafted: jax.Array  # bool [B, capacity], by position in the text
    own_text: jax.Array | None  # int32 [B, capacity], under teacher forcing
    logprobs: Logprobs | None
