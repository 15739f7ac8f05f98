"""A target's logits after a given text."""

from collections.abc import Sequence

import jax
import numpy as np

from specjax._engine.generate import init
from specjax._protocols import Target
from specjax._state.state import State
from specjax._targets import chain, forward, reserve


def logits_after(target: Target, tokens: Sequence[int]) -> np.ndarray:
    """float32 [V], from a pass of one node, as in plain decoding."""
    if len(tokens) == 1:
        state = init(target, None, [tokens], max_new_tokens=0)
    else:
        # With budget left it keeps its pages, and with no EOS nothing else ends it.
        state = init(target, None, [tokens[:-1]], max_new_tokens=2, eos_token_ids=())
    return np.asarray(_logits(target, state, np.array([tokens[-1:]], np.int32)), np.float32)


@jax.jit
def _logits(target: Target, state: State, token: jax.Array) -> jax.Array:
    block = chain(token, state.progress.committed, state.progress.committed * 0 + 1)
    cache, _ = reserve(target, state.cache, state.progress.committed + 1)
    return forward(target, cache, block)[0].logits[0, 0]
