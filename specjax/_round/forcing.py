"""Rules that wrap another, for timing a round and for debugging one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import ops
from specjax._protocols import text_at
from specjax._round.logits import NO_PATH, NodeLogits
from specjax._round.rules import Rule, parse_rule
from specjax._round.stopping import tokens_left
from specjax._sampling.noise import Noise
from specjax._state.state import State
from specjax._util.checks import Arguments, check_range, integers, static_int
from specjax._util.indexing import first_true
from specjax._util.padding import bucket, pad_to
from specjax._util.records import record, static


class _Wrapper(Rule):
    rule: Any

    @property
    def _verifies_chains(self) -> bool:
        return self.rule._verifies_chains

    @property
    def _by_probability(self) -> bool:
        return parse_rule(self.rule)._by_probability

    def _out_of_range(self, vocab_size: int) -> jax.Array | bool:
        return self.rule._out_of_range(vocab_size)

    def _drafter_noise(self, state: State) -> Noise | None:
        return self.rule._drafter_noise(state)

    def _validate_inner(self, batch: int, depth: int, vocab_size: int) -> Rule:
        if isinstance(self.rule, _Wrapper):
            names = type(self).__name__, type(self.rule).__name__
            raise ValueError("{} cannot be combined with {}".format(*names))
        return parse_rule(self.rule)._validate(batch, depth, vocab_size)


@record
class ForcedLength(_Wrapper):
    """Emits `length - 1` drafts unchecked, then one real token. The text is not the model's.

    It is for timing a round at a chosen acceptance, so `rule` still runs. A tree that is not deep
    enough ends its request with `NO_PATH`.
    """

    length: int = static()
    rule: Any = None

    @property
    def _allows_pruning(self) -> bool:
        return False

    def _validate(self, batch: int, depth: int, vocab_size: int) -> Rule:
        static_int("the forced length, for this drafter,", self.length, 1, depth + 1)
        return dataclasses.replace(self, rule=self._validate_inner(batch, depth, vocab_size))

    def _accept(self, logits: NodeLogits) -> tuple[ops.Accepted, jax.Array]:
        if logits.constraint is not None or logits.bitmask is not None:
            raise ValueError("ForcedLength cannot be combined with a constraint or a bitmask")
        real, own = self.rule._accept(logits)
        if logits.after_prompt:
            return real, own
        block, length = logits.block, tokens_left(logits.state).clip(max=self.length)
        end = first_true(block.valid & (block.depths == length[:, None] - 1))
        # The rule's result is read, so that the compiler cannot leave its cost out.
        read = jnp.where(real.tokens.max(1) > NO_PATH, end, -1)
        token = jnp.where(end >= 0, logits.tokens_after(read[:, None])[:, 0], NO_PATH)
        on_path = block.valid & block.visible[jnp.arange(len(end)), end.clip(0)]
        tokens = jnp.broadcast_to(token[:, None], on_path.shape)
        accepted = logits.verify_greedy(tokens, forced=on_path)
        return accepted, accepted.tokens


@record
class TeacherForcing(_Wrapper):
    """Keeps the output equal to `reference`: a token that differs is replaced and ends its round.

    `reference` is a list of new tokens for each request, or [B, L] padded with -1. Past its end a
    request runs free. `result.own_tokens` holds what it would have emitted at each place, under
    `rule`.
    """

    reference: Any
    rule: Any = None

    def _out_of_range(self, vocab_size: int) -> jax.Array:
        outside = (self.reference < -1) | (self.reference >= vocab_size)
        return outside.any(1) | super()._out_of_range(vocab_size)

    def _validate(self, batch: int, depth: int, vocab_size: int) -> Rule:
        reference = self.reference
        if not isinstance(reference, jax.Array | np.ndarray):
            rows = [
                integers(Arguments(), f"reference[{i}]", row, "L")
                for i, row in enumerate(reference)
            ]
            reference = [pad_to(row, max(map(len, rows))) for row in rows]
        reference = integers(Arguments(B=batch), "reference", reference, "B L")
        check_range("reference", reference, -1, vocab_size - 1, "-1 or an id, so ")
        reference = pad_to(reference, bucket(reference.shape[1], 128))
        return TeacherForcing(reference, self._validate_inner(batch, depth, vocab_size))

    def _accept(self, logits: NodeLogits) -> tuple[ops.Accepted, jax.Array]:
        state, (accepted, own) = logits.state, self.rule._accept(logits)
        expected = text_at(
            self.reference, state.lengths - state.requests.prompt_lengths, own.shape[1]
        )
        return ops.force_reference(accepted, expected)[0], own
