"""Checks of the sampling kernels, which the interpreter and the PTX emulator both run."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from support.toys import Bigram, Scripted, outputs

import specjax
from specjax import Sampling
from specjax._sampling.draw import draw
from specjax._sampling.noise import parse_noise
from specjax._sampling.ranking import top_k

# Temperature, top-k, top-p and min-p, for a request each.
OPTIONS = [
    (2.0, 0, 0.3, 0),
    (3.0, 7, 0.6, 0),
    (0.0, 5, 0.5, 0),
    (4.0, 0, 1, 0.6),
    (1.0, 0, 1, 0),
    (50.0, 1100, 0.7, 0),
    (50.0, 1100, 1, 0),
    (9.0, 2, 1, 0),
    (5.0, 10**6, 1e-30, 0),
    (1e-30, 0, 0.9, 1),
]


def rough_logits(rng, *shape):
    """With many ties. The first five rows have values that are not finite."""
    logits = np.round(rng.normal(0, 2, shape) * 4).astype(np.float32) / 4
    rows = logits.reshape(-1, shape[-1])
    rows[0, -1], rows[1, [1, -2]], rows[2, 3:], rows[3:5] = np.nan, np.inf, -np.inf, -np.inf
    rows[4, 2] = np.inf
    return logits


def assert_top_k_is_a_stable_sort(vocab, k):
    logits, live = rough_logits(np.random.default_rng(0), 8, vocab), np.arange(8) != 6
    logits[5] = np.where(logits[5] > 0, -0.0, logits[5])
    plain = np.where(np.isnan(logits), -np.inf, logits)
    order = np.argsort(-plain, 1, stable=True)[:, :k]
    values, ids = jax.jit(functools.partial(top_k, k=k, implementation="pallas"))(logits, live=live)
    np.testing.assert_array_equal(ids, np.where(live[:, None], order, -1))
    best = np.take_along_axis(plain, order, 1)
    np.testing.assert_array_equal(values, np.where(live[:, None], best, -np.inf))


def draw_by_sorting(logits, gumbel, temperature, k, p, min_p):
    if np.isnan(logits).any() or not np.isfinite(logits).any():
        return -1
    order = np.argsort(-logits, stable=True)[: k or None]
    if temperature == 0:
        return order[0]
    top = logits[order].astype(float)
    with np.errstate(invalid="ignore"):
        scaled = np.where(top == top[0], 0, (top - top[0]) / temperature)
    weights = np.exp(scaled)
    kept = (weights.cumsum() - weights < p * weights.sum()) & (weights >= min_p)
    return order[np.where(kept, scaled + gumbel[order], -np.inf).argmax()]


def assert_draws_as_sorting_and_xla_do(vocab, requests, rows, seed=0):
    rng, options = np.random.default_rng(seed), OPTIONS[:requests]
    logits = rough_logits(rng, rows, requests, vocab).swapaxes(0, 1)
    noise = parse_noise(
        Sampling(*zip(*options, strict=True)), jax.random.key(seed), requests, vocab
    )
    positions, live = (
        rng.integers(999, size=(requests, rows), dtype="i"),
        np.ones((requests, rows), bool),
    )
    live[-1, 0] = False
    gumbel = np.asarray(jax.jit(noise.gumbel)(positions, np.arange(vocab)[None, None]))
    expected = [
        [draw_by_sorting(logits[b, r], gumbel[b, r], *options[b]) for r in range(rows)]
        for b in range(requests)
    ]
    for implementation in "xla", "pallas":
        tokens = jax.jit(draw, static_argnums=4)(logits, noise, positions, live, implementation)
        np.testing.assert_array_equal(tokens, np.where(live, expected, -1), implementation)


def assert_rounds_process_logits_as_xla_does(vocab, new_tokens):
    """A few tokens are far likelier than the rest, so that each processor changes the text."""
    rng, prompts, eos = np.random.default_rng(0), [[3, 1, 4], [2], [0, 5], [1]], vocab - 1
    table, bias = rng.normal(-9, 1, (vocab, vocab)).astype("f"), np.zeros((4, vocab))
    table[:, :6] = rng.normal(1, 0.5, (vocab, 6))
    bias[2, eos], bias[3, :3] = 30, -np.inf
    sampling = Sampling(
        temperature=[0.3, 0, 1, 1],
        top_p=[0.9, 1, 1, 0.8],
        repetition_penalty=[4, 1, 1, 1],
        frequency_penalty=[0, 0.6, 0, 0],
        presence_penalty=[0, 0, 0, 2],
        min_new_tokens=[0, 0, 3, 0],
        logit_bias=bias,
    )
    options = {"sampling": sampling, "key": jax.random.key(0), "eos_token_ids": [eos]}
    options |= {"max_new_tokens": new_tokens, "adaptive": False, "implementation": "xla"}
    target, step = Bigram(jnp.asarray(table)), jax.jit(specjax.step)
    script = functools.partial(Scripted.knowing, vocab_size=vocab, parents=(-1, 0, 0, 2))

    def finish(drafter, advance):
        state = specjax.init(target, drafter, prompts, **options)
        while state.running.any():
            state = advance(target, drafter, state)[0]
        return state.result()

    def compared(target, drafter, state):
        fused = step(target, drafter, dataclasses.replace(state, implementation="pallas"))
        expected = step(target, drafter, state)
        chex.assert_trees_all_equal(*map(jax.tree.leaves, (fused, expected)))
        return expected

    new = outputs(finish(script(prompts), step))
    result = finish(script([a + b for a, b in zip(prompts, new, strict=True)]), compared)
    assert outputs(result) == new
    assert new[2][3:] == [eos]
    assert (result.accepted > 1).all()
