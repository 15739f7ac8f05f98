"""The target's logits at each node of a tree, and the tokens that it would choose there."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._backends.dispatch import looping_on_cpu
from specjax._protocols import Block
from specjax._sampling.draw import draw, log_probabilities
from specjax._sampling.processors import process, unpack_bitmask
from specjax._sampling.ranking import argmax
from specjax._sampling.user_processor import apply_processor
from specjax._state.state import State
from specjax._targets import logits_at
from specjax._util.control_flow import map_rows
from specjax._util.indexing import first_true, slice_row, take

# Error codes, in place of a token where none could be chosen.
NON_FINITE, DEAD_END, NO_PATH = -1, -2, -3

_LARGE_VOCABULARY = 8192  # below this, a loop over requests costs a CPU more than it saves

T = TypeVar("T")


class NodeLogits:
    """The target's logits [B, T, V] for a block, and all else that decides what is emitted."""

    def __init__(
        self,
        state: State,
        block: Block,
        logits: jax.Array,
        *,
        bitmask: jax.Array | None = None,
        draft_probs: jax.Array | None = None,
        after_prompt: bool = False,
    ) -> None:
        self.state, self.block, self.raw = state, block, logits
        self.bitmask, self.draft_probs, self.after_prompt = bitmask, draft_probs, after_prompt
        self.noise, self.constraint = state.requests.noise, state.requests.constraint
        self.rule, self.processor = state.requests.rule, state.logits_processor
        self.text, self.prompt_lengths = state.text, state.requests.prompt_lengths
        self.eos_token_ids = jnp.atleast_2d(state.requests.eos_token_ids)
        if self.constraint is not None:
            self.cursors = self.constraint.node_cursors(block)

    @property
    def has_only_sampling_options(self) -> bool:
        return self.constraint is None and self.bitmask is None and self.processor is None

    def map_requests(self, function: Callable[..., T], nodes: jax.Array, *rows: Any, blank: T) -> T:
        """`function(self, nodes, *rows)`, for `nodes` [B, 1], where a node of -1 may give `blank`.

        It takes the requests one by one, so that a CPU does not read the vocabulary for idle rows,
        nor sample for all in the way that one needs.
        """
        # A user's processor sees the whole batch, and a slice of a constraint would copy its table.
        needs_batch = self.processor is not None or self.constraint is not None
        if needs_batch or len(nodes) == 1 or self.raw.shape[-1] < _LARGE_VOCABULARY:
            return function(self, nodes, *rows)

        def one(row: jax.Array) -> T:
            own = copy.copy(self)
            names = "block", "raw", "bitmask", "noise", "text", "prompt_lengths", "eos_token_ids"
            vars(own).update(slice_row({name: vars(self)[name] for name in names}, row))
            return function(own, *slice_row((nodes, *rows), row))

        return map_rows(one, nodes[:, 0] >= 0, blank)

    def processed(self, nodes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """float32 [B, R, V]: the logits at `nodes` [B, R] after all processors and masks.

        And bool [B, R], the dead ends: where the masks or the user's processor took every token.
        """
        block, nodes = self.block, nodes.clip(0)
        logits = logits_at(self.raw, nodes).astype(jnp.float32)
        ancestors = jnp.take_along_axis(block.visible, nodes[..., None], 1, mode="clip")
        path = jnp.where(ancestors, block.tokens[:, None], -1)
        text = {"text": self.text, "prompt_lengths": self.prompt_lengths}
        if self.noise is not None:
            sampling, eos = self.noise.sampling, self.eos_token_ids
            logits = process(logits, sampling, **text, drafts=path[..., 1:], eos_token_ids=eos)
        if self.has_only_sampling_options:
            return logits, jnp.zeros(nodes.shape, bool)
        masked, masks = logits, []
        if self.processor is not None:
            masked = apply_processor(
                self.processor, logits, **text, path=path, positions=block.positions
            )
        if self.constraint is not None:
            masks.append(self.constraint.allowed(self.cursors.take(nodes)))
        if self.bitmask is not None:
            masks.append(unpack_bitmask(logits_at(self.bitmask, nodes), logits.shape[-1]))
        for allowed in masks:
            masked = jnp.where(allowed | jnp.isnan(masked), masked, -jnp.inf)
        return masked, (masked == -jnp.inf).all(-1) & (logits != -jnp.inf).any(-1)

    def log_probabilities(self, nodes: jax.Array) -> jax.Array:
        """float32 [B, R, V]: the distribution that a token after each of `nodes` follows."""
        sampling = None if self.noise is None else self.noise.sampling
        return log_probabilities(self.processed(nodes)[0], sampling)

    def tokens_after(self, nodes: jax.Array) -> jax.Array:
        """int32 [B, R]: plain decoding's choice after each of `nodes`. A node of -1 is skipped."""
        implementation = self.state.implementation
        logits, dead_end = self.processed(nodes)
        if self.noise is None:
            token = argmax(logits, nodes >= 0, implementation=implementation)
        else:
            positions = take(self.block.positions, nodes) + 1
            token = draw(logits, self.noise, positions, nodes >= 0, implementation)
        return jnp.where(dead_end, DEAD_END, token)

    def verify_greedy(self, tokens: jax.Array, forced: jax.Array | None = None) -> ops.Accepted:
        """Greedy verification against the target's `tokens` [B, T].

        Or, if `forced` [B, T] marks the nodes of a path, that path, whatever the target chose.
        """
        block, state = self.block, self.state
        return ops.verify_greedy(
            block.tokens,
            block.parents,
            tokens,
            valid=block.valid if forced is None else forced,
            forced=forced,
            max_depth=state.max_depth,
            implementation=state.implementation,
        )

    def target_tokens(self) -> jax.Array:
        """int32 [B, T]: `tokens_after` each node on the accepted path, and maybe others."""
        if self.noise is None and self.has_only_sampling_options:
            return argmax(self.raw, self.block.valid, implementation=self.state.implementation)
        return looping_on_cpu(
            self.state.implementation, loop=self._along_the_path, at_once=self._at_every_node
        )

    def _at_every_node(self) -> jax.Array:
        valid = self.block.valid
        nodes = jnp.where(valid, jnp.arange(valid.shape[1], dtype=jnp.int32)[None], -1)
        return jnp.where(valid, self.tokens_after(nodes), NON_FINITE)

    def _along_the_path(self) -> jax.Array:
        block = self.block
        node_ids = jnp.arange(block.valid.shape[1], dtype=jnp.int32)[None]

        def descend(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            node, chosen = carry[0][:, None], carry[1]
            token = self.map_requests(NodeLogits.tokens_after, node, blank=jnp.full_like(node, -1))
            child = first_true((block.parents == node) & (node >= 0) & (block.tokens == token))
            return child, jnp.where(node_ids == node, token, chosen)

        start = block.valid[:, 0].astype(jnp.int32) - 1, jnp.full_like(block.tokens, NON_FINITE)
        return jax.lax.while_loop(lambda carry: (carry[0] >= 0).any(), descend, start)[1]
