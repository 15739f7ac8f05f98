"""SGLang's whole greedy EAGLE round, on toy models that read every slot they are pointed to.

A KV slot holds one integer made from a token and its position. The target's next token is a hash
of the slots that it attends to. The draft model computes the same hash from its own cache, but
often ranks the right token second, or not at all.
"""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
from support import index_cases as cases

from specjax import sglang

B, K, D, N, L, V = 3, 2, 3, 8, 96, 97
ROWS = np.array([3, 0, 2])
PROMPTS = [[5], [8, 1, 30, 2], [60, 61]]
ROUNDS = 12


def kv(tokens, positions):
    return (tokens + 1) * (positions * positions + 3) % 1009


def choose(total):
    return total % 1013 % V


def decode_plainly(text, length):
    text = np.array(text)
    while len(text) < length:
        text = np.append(text, [choose(kv(text, np.arange(len(text))).sum())])
    return text.tolist()


def attend(cache, slots, visible):
    return jnp.where(visible, cache[slots], 0).sum(axis=-1)


def guess(total):
    offsets = jnp.array([[0, 1], [0, 1], [1, 0], [1, 0], [1, 2]])[total % 5]
    tokens = (choose(total)[..., None] + offsets) % V
    return jnp.broadcast_to(jnp.array([0.6, 0.3]), tokens.shape), tokens


def put(cache, slots, values):
    return cache.at[slots].set(values, mode="drop", wrap_negative_indices=False)


def draft(op, table, cache, lengths, first):
    """The draft model's root is committed, so `lengths` is one more than the target's."""
    branches = {"topk": K, "num_steps": D}
    slots = op.assign_draft_cache_locs_contiguous(ROWS, table, lengths, **branches).reshape(B, K, D)
    rows = op.build_draft_decode_metadata(table, ROWS, lengths, **branches).reshape(B, K, L)
    steps = [op.select_top_k_tokens(*first)]
    for s in range(D - 1):
        # Each branch takes over the history of the entry that it continues.
        history = jnp.take_along_axis(cache[slots], steps[-1].sources[..., None], axis=1)
        history = history.at[..., s].set(kv(steps[-1].tokens, lengths[:, None] + s))
        cache = put(cache, slots, history)
        total = attend(cache, rows, jnp.arange(L) <= lengths[:, None, None] + s)
        steps.append(op.select_top_k_tokens(*guess(total), steps[-1].scores))
    return op.organize_draft_results(steps, draft_token_num=N)


def eagle_round(table, cache, draft_cache, lengths, bonus, fresh, implementation):
    functions = {name: getattr(sglang, name) for name in sglang.__all__}
    op = types.SimpleNamespace(
        **{
            name: functools.partial(f, implementation=implementation)
            for name, f in functions.items()
        }
    )
    table = op.assign_req_to_token_pool(ROWS, table, lengths, lengths + 2 * N, fresh)
    committed = jnp.arange(L) < lengths[:, None]

    draft_cache = put(draft_cache, table[ROWS, lengths], kv(bonus, lengths))
    first = guess(attend(draft_cache, table[ROWS], jnp.arange(L) <= lengths[:, None]))
    parent_list, selected, drafts = draft(op, table, draft_cache, lengths + 1, first)
    candidates = jnp.concatenate([bonus[:, None], drafts], axis=1)
    mask, positions, *links = op.build_tree_kernel_efficient(
        parent_list, selected, lengths, topk=K, depth=D, draft_token_num=N, tree_mask_mode=1
    )

    slots = op.assign_extend_cache_locs(ROWS, table, lengths, lengths + N, size=B * N)
    cache = put(cache, slots, kv(candidates.ravel(), positions))
    in_tree = attend(cache, slots.reshape(B, 1, N), mask.reshape(B, N, N))
    target = choose(attend(cache, table[ROWS], committed)[:, None] + in_tree)
    predicts, path, num = op.verify_tree_greedy(candidates, *links, target, num_spec_step=D + 1)
    tokens, count = predicts[path], num + 1

    sources = op.fill_accept_out_cache_loc(path, slots)
    kept = op.assign_extend_cache_locs(ROWS, table, lengths, lengths + count, size=path.size)
    draft_cache = put(draft_cache, kept, cache[sources])
    cache = put(cache, kept, cache[sources])
    bonus = op.fill_bonus_tokens(tokens, count)
    shifted = op.rotate_input_ids(
        candidates.ravel()[path].ravel(), np.arange(B) * (D + 1), count, bonus
    )
    state = table, cache, draft_cache, lengths + count, bonus
    return state, (tokens, count, shifted.reshape(tokens.shape), path)


@cases.on_all
def test_the_round_equals_plain_decoding(implementation):
    pool = np.random.default_rng(0).permutation((ROUNDS + 1) * B * 2 * N).astype(np.int32)
    first, *later = pool.reshape(ROUNDS + 1, -1)
    table, cache = np.full((4, L), -1, np.int32), np.full(len(pool), 555, np.int32)
    lengths = np.array([len(prompt) - 1 for prompt in PROMPTS], np.int32)
    for row, prompt, slots, n in zip(ROWS, PROMPTS, first.reshape(B, -1), lengths, strict=True):
        table[row, :n] = slots[:n]
        cache[slots[:n]] = kv(np.array(prompt[:n]), np.arange(n))
    state = table, cache, cache, lengths, np.array([prompt[-1] for prompt in PROMPTS], np.int32)

    step = cases.traced(eagle_round, implementation=implementation)
    texts, paths = [list(prompt) for prompt in PROMPTS], set()
    for fresh in later:
        state, info = step(*state, fresh)
        for b, (tokens, count, shifted, path) in enumerate(zip(*jax.device_get(info), strict=True)):
            texts[b] += tokens[:count].tolist()
            paths.add(tuple(path[:count] - b * N))
            assert shifted[:count].tolist() == tokens[:count].tolist()

    assert texts == [decode_plainly(p, len(text)) for p, text in zip(PROMPTS, texts, strict=True)]
    assert {len(path) for path in paths} == {1, 2, 3, 4}
    assert len(paths) > 4
