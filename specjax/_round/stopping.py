"""Stop conditions: `max_new_tokens`, the capacity, EOS, stop sequences and faults.

`kernels/accept.py` applies the same ones under `pallas`.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax._protocols import text_at
from specjax._round.logits import DEAD_END, NO_PATH, NON_FINITE
from specjax._state.state import State
from specjax._status import Status
from specjax._util.indexing import first_true, take
from specjax.ops._verify import first_entries

FinishReasons = dict[Status, jax.Array]  # bool [B] for each, in order of precedence


def tokens_left(state: State) -> jax.Array:
    """int32 [B]: how many more tokens each request may emit."""
    return jnp.minimum(_budget_left(state), state.text.shape[1] - state.lengths)


def truncate_at_stop(state: State, accepted: ops.Accepted) -> tuple[ops.Accepted, FinishReasons]:
    """The accepted tokens up to the first that finishes each request, and why it does."""
    requests, most = state.requests, tokens_left(state)
    stop = jnp.full_like(most, -1)
    if requests.stop_sequences is not None:
        stop = _first_stop(requests.stop_sequences, state, accepted.tokens)
        most = jnp.where(stop >= 0, jnp.minimum(most, stop + 1), most)
    eos = requests.eos_token_ids
    if eos.ndim == 1:
        kept, hit_eos = ops.truncate(accepted, most, eos, implementation=state.implementation)
    else:  # each request has ids of its own
        is_eos = (accepted.tokens[..., None] == eos[:, None]).any(-1) & (accepted.tokens >= 0)
        first, count = first_true(is_eos), jnp.minimum(accepted.count, most).clip(0)
        hit_eos = (first >= 0) & (first < count)
        kept = first_entries(accepted.tokens, jnp.where(hit_eos, first + 1, count), accepted.path)
    last = jnp.where(kept.count > 0, take(kept.tokens, kept.count[:, None] - 1)[:, 0], 0)
    reasons = finish_reasons(last, hit_eos, (stop >= 0) & (kept.count == stop + 1))
    # An error code in place of a token gives the reason, and is not emitted.
    return first_entries(kept.tokens, kept.count - (last < 0), kept.path), reasons


def finish_reasons(last: jax.Array, hit_eos: jax.Array, hit_stop: jax.Array) -> FinishReasons:
    """From the `last` token that was kept, or the error code in its place."""
    return {
        Status.NON_FINITE: last == NON_FINITE,
        Status.DEAD_END: last == DEAD_END,
        Status.NO_PATH: last == NO_PATH,
        Status.EOS: hit_eos,
        Status.STOP: hit_stop,
    }


def finish_requests(state: State, reasons: FinishReasons) -> State:
    """Finishes running requests for the first of `reasons` that holds, or with no tokens left."""
    reasons = reasons | {
        Status.LENGTH: _budget_left(state) <= 0,
        Status.CACHE_FULL: state.lengths >= state.text.shape[1],
    }
    status = state.status
    for reason, holds in reasons.items():
        status = jnp.where(holds & (status == int(Status.RUNNING)), int(reason), status)
    return dataclasses.replace(state, status=status)


def _budget_left(state: State) -> jax.Array:
    return state.requests.budgets - (state.lengths - state.requests.prompt_lengths)


def _first_stop(stops: jax.Array, state: State, tokens: jax.Array) -> jax.Array:
    """The first of the new `tokens` [B, A] to complete a stop sequence in the output, or -1."""
    longest, count = stops.shape[2], tokens.shape[1]
    back, start = jnp.arange(longest, dtype=jnp.int32), state.lengths - longest
    in_output = start[:, None] + back[None] >= state.requests.prompt_lengths[:, None]
    recent = jnp.where(in_output, text_at(state.text, start, longest), -1)
    recent = jnp.concatenate([recent, tokens], 1)
    # windows[b, j, i] and reverse[b, s, i] are both i tokens back from an end.
    windows = recent[:, longest + np.arange(count)[:, None] - np.arange(longest)]
    last = (stops >= 0).sum(-1, keepdims=True, dtype=jnp.int32) - 1
    reverse = take(stops, last - back[None, None])
    agree = (windows[:, :, None] == reverse[:, None]) | (reverse[:, None] < 0)
    return first_true((agree.all(-1) & (stops[:, None, :, 0] >= 0)).any(-1))
