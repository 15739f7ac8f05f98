"""The sampled token after each node, in one kernel that applies the logits processors as it reads.

So no processed copy of the logits is written. `_sampling/processors.py` defines the processors.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes
from specjax._backends.gpu.lanes import LANES, Ref
from specjax._backends.gpu.launch import launch, padded
from specjax._protocols import Block
from specjax._round.kernels.refs import fields
from specjax._sampling.draw_kernel import draw_token
from specjax._sampling.noise import Noise
from specjax._sampling.top_k_kernel import Row, load_logits
from specjax._state.state import State
from specjax._util.indexing import ints


def sample_tokens(state: State, noise: Noise, tree: Block, logits: jax.Array) -> jax.Array:
    """int32 [B, T], with a program for each node that was run. `tree` may have more nodes."""
    batch, nodes, vocab_size = logits.shape

    def sample_tokens(program: jax.Array, refs: Ref, noise: Ref, chosen: Ref) -> None:
        b, node = lanes.divide(program, nodes)

        def sample() -> jax.Array:
            load = functools.partial(_load_processed, refs, noise.sampling, b, node)
            row = Row(refs["logits"].shape[2], load)
            return draw_token(row, noise, b, refs["positions"][b, node] + 1)

        chosen[b, node] = jax.lax.cond(refs["valid"][b, node], sample, lambda: jnp.int32(-1))

    if vocab_size < LANES:
        logits, bias = padded(logits, -jnp.inf), jax.tree.map(padded, noise.sampling.logit_bias)
        noise = Noise(noise.seeds, dataclasses.replace(noise.sampling, logit_bias=bias))
    refs = {"logits": logits, "counts": _count_tokens(state, logits.shape[2])}
    refs |= fields(tree, "tokens", "parents", "positions", "valid")
    refs |= fields(state.requests, "prompt_lengths", "eos_token_ids")
    return launch(sample_tokens, batch * nodes, (refs, noise), (ints(batch, nodes),))[0]


def _count_tokens(state: State, vocab_size: int) -> jax.Array:
    """int32 [B, 2, V]: how often each token is in the prompt, and how often in the output."""
    request, position = jnp.indices(state.text.shape, jnp.int32, sparse=True)
    part = (position >= state.requests.prompt_lengths[:, None]).astype(jnp.int32)
    counts = jnp.zeros((len(state.text), 2, vocab_size), jnp.int32)
    return counts.at[request, part, state.text].add(1, mode="drop", wrap_negative_indices=False)


def _load_processed(
    refs: Ref, options: Any, b: jax.Array, node: jax.Array, start: jax.Array, size: int
) -> jax.Array:
    """`size` of a node's logits from id `start`, after the bias, the penalties and the EOS ban."""
    logits, ids = load_logits(refs["logits"].at[b, node], start, size), lanes.iota(size) + start
    if options.logit_bias is not None:
        logits += lanes.load_window(options.logit_bias.at[b], start, size)
    repetition, presence = options.repetition_penalty[b], options.presence_penalty[b]
    frequency = options.frequency_penalty[b]

    def count_draft(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        ancestor, times = carry
        times = lanes.where(ids == refs["tokens"][b, ancestor], times + 1, times)
        return refs["parents"][b, ancestor], times

    def apply_penalties() -> jax.Array:
        in_prompt, times = (lanes.load_window(refs["counts"].at[b, i], start, size) for i in (0, 1))
        # The root is in the text, and so is counted already.
        _, times = jax.lax.while_loop(lambda carry: carry[0] > 0, count_draft, (node, times))
        penalized = lanes.where(logits > 0, logits / repetition, logits * repetition)
        penalized = lanes.where(in_prompt + times > 0, penalized, logits)
        penalized -= frequency * times.astype(jnp.float32)
        return lanes.where(times > 0, penalized - presence, penalized)

    any_penalty = (repetition != 1) | (presence != 0) | (frequency != 0)
    processed = jax.lax.cond(any_penalty, apply_penalties, lambda: logits)

    eos = refs["eos_token_ids"].at[b] if refs["eos_token_ids"].ndim == 2 else refs["eos_token_ids"]
    emitted = refs["positions"][b, node] + 1 - refs["prompt_lengths"][b]
    banned = lanes.where(emitted < options.min_new_tokens[b], jnp.int32(eos.shape[0]), 0)
    return lanes.loop(banned, lambda i, x: lanes.where(ids == eos[i], -jnp.inf, x), processed)
