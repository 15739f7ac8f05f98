"""Has the target generate texts, and keeps the hidden states that it computes on the way."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from specjax import ops
from specjax._engine.generate import init, run
from specjax._protocols import Context, Pass, Proposal, Setup
from specjax._sampling.options import Sampling
from specjax._util.records import record, static

_BATCH = 16


class Texts(NamedTuple):
    tokens: Any  # int32 [N, T + 1]
    states: Any  # bfloat16 [N, T, taps, H], at every token but the last


@record
class _Recorder:
    """A drafter that drafts nothing, so that every pass is a chain and is committed whole."""

    taps: tuple[int, ...] = static()
    hidden_size: int = static()

    nodes = 1
    reads_prompt_logits = False

    def init(self, setup: Setup) -> jax.Array:
        slots = setup.capacity + setup.max_block
        return jnp.zeros((setup.batch, slots, len(self.taps), self.hidden_size), jnp.float32)

    def observe(self, state: jax.Array, seen: Pass) -> jax.Array:
        return ops.write_kv(state, seen.output.features, seen.block.start)

    def propose(self, state: jax.Array, context: Context) -> tuple[jax.Array, Proposal]:
        root = context.last(1)
        return state, Proposal(root, root * 0 - 1, root >= 0)


def generate_texts(
    target: Any,
    prompts: Iterable[Sequence[int]],
    *,
    length: int,
    taps: tuple[int, ...],
    sampling: Sampling,
    key: jax.Array,
    deadline: float,
) -> Texts:
    """Continues each prompt to `length` tokens, past any EOS, in batches until `deadline`."""
    recorder, prompts = _Recorder(taps, target.config.hidden_size), iter(prompts)
    batches: list[Texts] = []
    while group := list(itertools.islice(prompts, _BATCH)):
        began = time.monotonic()
        if (longest := max(map(len, group))) >= length:
            raise ValueError(f"prompts must be shorter than length={length}, got {longest} tokens")
        idle = [group[0]] * (_BATCH - len(group))  # so that the last batch compiles nothing
        state = init(
            *(target, recorder, group + idle),
            max_new_tokens=[length - len(prompt) for prompt in group] + [0] * len(idle),
            eos_token_ids=(),
            capacity=length,
            sampling=sampling,
            key=jax.random.fold_in(key, len(batches)),
        )
        state = run(target, recorder, state)
        state.result().raise_for_status()
        states = np.asarray(state.draft)[: len(group), : length - 1].astype(ml_dtypes.bfloat16)
        batches.append(Texts(np.asarray(state.text)[: len(group)], states))
        if 2 * time.monotonic() - began > deadline:
            break
    if not batches:
        raise ValueError("prompts must hold at least one prompt")
    return Texts(*map(np.concatenate, zip(*batches, strict=True)))
