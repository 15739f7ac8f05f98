"""The acceptance rules, as stages that can be passed to the round."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax import ops
from specjax._round.logits import DEAD_END, NodeLogits
from specjax._sampling.noise import Noise, fork, uniform
from specjax._state.state import State
from specjax._util.indexing import take
from specjax._util.padding import pad_to
from specjax._util.records import record
from specjax.ops._tree_sampling import parse_threshold


class Rule:
    """The base class of acceptance rules. Its properties have the default rule's values.

    The methods are private to specjax, so that the public classes promise only their arguments.
    """

    @property
    def _allows_pruning(self) -> bool:
        """Whether the tokens are the same whatever the tree's size, which the batch shares."""
        return not self._by_probability

    @property
    def _verifies_chains(self) -> bool:
        return False

    @property
    def _by_probability(self) -> bool:
        """Whether the drafts decide which tokens are sampled, so requests must not share drafts."""
        return False

    def _out_of_range(self, vocab_size: int) -> jax.Array | bool:
        """bool [B], for arguments that were traced when they were validated."""
        return False

    def _validate(self, batch: int, depth: int, vocab_size: int) -> "Rule":
        """The rule with its arguments checked, for trees of at most `depth` drafts."""
        return self

    def _drafter_noise(self, state: State) -> Noise | None:
        return state.requests.noise

    def _accept(self, logits: NodeLogits) -> tuple[ops.Accepted, jax.Array]:
        """What is accepted, and its tokens as they were before any teacher forcing."""
        accepted = logits.verify_greedy(logits.target_tokens())
        return accepted, accepted.tokens


@record
class SameTokens(Rule):
    """The default: accepts a draft exactly when plain decoding would have chosen it."""


class _ByProbability(Rule):
    """A rule that keeps the distribution but not plain sampling's tokens."""

    @property
    def _by_probability(self) -> bool:
        return True

    def _drafter_noise(self, state: State) -> Noise | None:
        # New noise each round: given the last round's outcome, its noise is no longer uniform.
        noise = state.requests.noise
        return fork(noise, 2 * state.progress.rounds) if noise and self._verifies_chains else None

    def _accept(self, logits: NodeLogits) -> tuple[ops.Accepted, jax.Array]:
        state, valid = logits.state, logits.block.valid
        if logits.after_prompt or logits.noise is None:
            return super()._accept(logits)  # with no draft, every rule is the default one
        nodes = jnp.broadcast_to(jnp.arange(valid.shape[1], dtype=jnp.int32), valid.shape)
        noise = fork(logits.noise, 2 * state.progress.rounds + 1)

        def uniforms(count: int) -> jax.Array:
            return uniform(noise, nodes[:, :1], jnp.arange(count)[None, None])[:, 0]

        tokens, count, path = self._verify_tree(
            logits, jnp.exp(logits.log_probabilities(nodes)), uniforms
        )
        dead_ends = logits.processed(nodes)[1].astype(jnp.int32)
        tokens = jnp.where(take(dead_ends, path) == 1, DEAD_END, tokens)
        width = state.max_depth + 1
        count = jnp.where(valid[:, 0], count.clip(max=width), 0)
        accepted = ops.Accepted(pad_to(tokens, width), count, pad_to(path, width))
        return accepted, accepted.tokens

    def _verify_tree(
        self, logits: NodeLogits, probs: jax.Array, uniforms: Callable[[int], jax.Array]
    ) -> ops.Accepted:
        raise NotImplementedError


class _OnChains(_ByProbability):
    _verify: Any

    @property
    def _verifies_chains(self) -> bool:
        return True

    def _verify_tree(
        self, logits: NodeLogits, probs: jax.Array, uniforms: Callable[[int], jax.Array]
    ) -> ops.Accepted:
        block, drawn_from = logits.block, logits.draft_probs
        return self._verify(
            block.tokens[:, 1:],
            None if drawn_from is None else drawn_from[:, 1:],
            probs,
            uniforms=uniforms(2 * block.tokens.shape[1] - 1),
            lengths=block.valid[:, 1:].sum(1),
        )


@record
class Rejection(_OnChains):
    """Rejection sampling, as in `ops.verify_rejection`. Of a tree it takes the first children."""

    _verify = staticmethod(ops.verify_rejection)


@record
class BlockVerification(_OnChains):
    """Block verification, as in `ops.verify_block`. Of a tree it takes the first children."""

    _verify = staticmethod(ops.verify_block)


@record
class TargetOnly(_ByProbability):
    """SGLang's tree sampling, as in `ops.verify_tree_sampling`.

    `threshold_single` and `threshold_acc` are each a scalar or [B]. Below 1 they accept more, and
    *change the distribution*.
    """

    _: dataclasses.KW_ONLY
    threshold_single: Any = 1.0
    threshold_acc: Any = 1.0

    def _validate(self, batch: int, depth: int, vocab_size: int) -> Rule:
        return TargetOnly(
            **{name: parse_threshold(name, x, batch) for name, x in vars(self).items()}
        )

    def _out_of_range(self, vocab_size: int) -> jax.Array:
        both = jnp.stack([self.threshold_single, self.threshold_acc])
        return ~((both >= 0) & (both <= 1)).all(0)

    def _verify_tree(
        self, logits: NodeLogits, probs: jax.Array, uniforms: Callable[[int], jax.Array]
    ) -> ops.Accepted:
        block = logits.block
        draws = uniforms(block.tokens.shape[1] + 1)
        return ops.verify_tree_sampling(
            block.tokens, block.parents, probs, uniforms=draws, valid=block.valid, **vars(self)
        )


def parse_rule(rule: Any) -> Rule:
    if rule is None:
        return SameTokens()
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of a class in specjax.rules, got {rule!r}")
    return rule
