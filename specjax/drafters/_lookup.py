"""Prompt lookup (n-gram) drafting: copies what followed an earlier match of the text's suffix."""

import jax.numpy as jnp
import numpy as np

from specjax._protocols import Context, Pass, Proposal, Setup
from specjax._util.checks import MAX_NODES, static_int
from specjax._util.indexing import take
from specjax._util.records import record, static

_LONGEST_MATCH = 12


@record
class Lookup:
    """Drafts a chain from the longest, then latest, earlier match of the request's own suffix.

    It needs no model and keeps no state. It helps where the output repeats the input.

    Attributes:
        nodes: the chain's length, the root included.
    """

    nodes: int = static(12)
    reads_prompt_logits = False
    _ignores_padding = True
    _separable_rows = True
    _skips_prefixes = True

    def __post_init__(self) -> None:
        static_int("nodes", self.nodes, 1, MAX_NODES)

    def init(self, setup: Setup) -> None:
        return None

    def observe(self, state: None, seen: Pass) -> None:
        return None

    def propose(self, state: None, context: Context) -> tuple[None, Proposal]:
        text, root = context.text, context.lengths[:, None] - 1
        position = jnp.arange(text.shape[1], dtype=jnp.int32)[None]
        suffix = context.last(_LONGEST_MATCH)
        padded = jnp.pad(text, ((0, 0), (_LONGEST_MATCH - 1, 0)), constant_values=-2)
        alive, matched = position < root, jnp.zeros_like(text)
        for i in reversed(range(_LONGEST_MATCH)):
            alive &= padded[:, i : i + text.shape[1]] == suffix[:, i, None]
            matched += alive
        longest = matched.max(1, keepdims=True)
        source = jnp.where(matched == longest, position, -1).max(1, keepdims=True)

        # If the copy reaches the root it starts over, which continues a periodic text.
        node = np.arange(self.nodes, dtype=np.int32)[None]
        period = (root - source).clip(1)
        tokens = take(text, source + 1 + (node - 1) % period)
        # Estimate that a match of m tokens extends by one more with probability m / (m + 2).
        m = longest.astype(jnp.float32)
        chances = m * (m + 1) / ((m + node) * (m + node + 1)).clip(1)
        parents, valid = jnp.broadcast_arrays(node - 1, longest > 0)
        return None, Proposal(tokens, parents, valid, chances)
