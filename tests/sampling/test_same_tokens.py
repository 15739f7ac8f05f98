"""With one key, every drafter gives the tokens of plain sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import BUSHY, Bigram, Scripted, Toy, counting, decode, outputs

import specjax
from specjax import Sampling, Status, drafters

TOY = Toy.make(vocab_size=100)
PROMPTS = [[3, 1, 4], [7], [5, 5], [9, 9, 9, 9]]
MIXED = Sampling(
    temperature=[1.0, 0.0, 0.7, 3.0],
    top_k=[0, 0, 5, 80],
    top_p=[1.0, 1.0, 0.9, 0.95],
    min_p=[0.0, 0.0, 0.0, 0.01],
    repetition_penalty=[1.0, 1.5, 1.0, 1.2],
    presence_penalty=[0.0, 0.5, 0.0, 0.1],
    frequency_penalty=[0.0, 0.7, 0.0, 0.2],
)
KEY = jax.random.key(5)


def generate(drafter, sampling=MIXED, key=KEY, prompts=PROMPTS, **options):
    options |= {"max_new_tokens": 31, "sampling": sampling, "key": key, "adaptive": False}
    return specjax.generate(TOY, drafter, prompts, **options)


@pytest.fixture(scope="module")
def plain():
    return outputs(generate(None))


@pytest.mark.thorough
def test_a_tree_of_drafts(plain, implementation):
    texts = [prompt + new for prompt, new in zip(PROMPTS, plain, strict=True)]
    drafter = Scripted.knowing(texts, 0.2, vocab_size=100, parents=BUSHY)
    result = generate(drafter, implementation=implementation)
    assert outputs(result) == plain
    assert (result.accepted > 10).all()


@pytest.mark.thorough
def test_recycle(plain):
    assert outputs(generate(drafters.Recycle(8))) == plain


@pytest.mark.thorough
@pytest.mark.long
def test_a_draft_model_ranks_under_the_same_noise(plain):
    result = generate(drafters.DraftModel(TOY, depth=2))
    assert outputs(result) == plain
    assert result.rounds[0] == result.rounds[2] == 10  # the rows without penalties


def test_a_request_depends_on_its_own_key_alone(plain):
    keys = jnp.stack([jax.random.fold_in(KEY, i) for i in (3, 2, 1, 0)])
    reverse = Sampling(**{name: x[::-1] for name, x in vars(MIXED).items() if isinstance(x, list)})
    assert outputs(generate(None, reverse, keys, PROMPTS[::-1])) == plain[::-1]
    assert outputs(generate(None, key=jax.random.PRNGKey(5))) == plain
    other = outputs(generate(None, key=jax.random.key(6)))
    assert [a == b for a, b in zip(other, plain, strict=True)] == [False, True, False, False]


@pytest.mark.thorough
@pytest.mark.long
def test_x64_changes_no_token(plain):
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        drafter = drafters.DraftModel(TOY, width=2, depth=2)
        assert outputs(generate(drafter, logprobs=2, stop_sequences=[[1] * 5])) == plain


@pytest.mark.thorough
@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.long
def test_a_large_vocabulary_is_sampled_request_by_request_to_the_same_effect(processed):
    toy, keys, budgets = Toy.make(8200), jax.random.split(KEY, 4), [9, 12, 2, 7]
    each = {name: x for name, x in vars(MIXED).items() if isinstance(x, list)}
    each["logit_bias"] = np.random.default_rng(0).normal(size=(4, 8200)).astype(np.float32)
    options = {"logprobs": 2, "processed_logprobs": processed, "capacity": 32, "adaptive": False}

    def run(drafter, rows):
        sampling = Sampling(**{name: x[rows] for name, x in each.items()})
        own = {"sampling": sampling, "key": keys[rows], "max_new_tokens": budgets[rows]}
        return specjax.generate(toy, drafter, PROMPTS[rows], **own, **options)

    alone = [run(None, slice(row, row + 1)) for row in range(4)]
    texts = [prompt + outputs(own)[0] for prompt, own in zip(PROMPTS, alone, strict=True)]
    batch = run(Scripted.knowing(texts, 0.2, vocab_size=8200, parents=BUSHY), slice(4))
    assert outputs(batch) == [outputs(own)[0] for own in alone] and batch.accepted.sum() > 5
    for row, (own, budget) in enumerate(zip(alone, budgets, strict=True)):
        np.testing.assert_array_equal(batch.top_tokens[row, :budget], own.top_tokens[0])
        np.testing.assert_allclose(batch.logprobs[row, :budget], own.logprobs[0], atol=1e-6)


def test_penalties_equal_a_naive_loop(plain):
    def choose(logits, text):
        times = np.bincount(text[1:], minlength=100)
        seen = np.bincount(text, minlength=100) > 0
        logits = np.where(seen, np.where(logits > 0, logits / 1.5, logits * 1.5), logits)
        return (logits - 0.5 * (times > 0) - 0.7 * times).argmax()

    assert plain[1] == decode(TOY, [7], 31, choose=choose) != decode(TOY, [7], 31)


@pytest.mark.thorough
def test_a_node_counts_its_ancestors_and_never_its_siblings():
    constant = Bigram(jnp.tile(jnp.array([2, 1.5, 0.2]), (3, 1)))
    drafter = Scripted.knowing([[2, 0, 1, 0, 1, 2, 0]], vocab_size=3, parents=BUSHY)
    sampling = Sampling(frequency_penalty=1.0)
    result = specjax.generate(
        constant, drafter, [[2]], max_new_tokens=6, sampling=sampling, adaptive=False
    )
    assert outputs(result) == [[0, 1, 0, 1, 2, 0]]
    assert result.rounds[0] == 2


@pytest.mark.thorough
def test_min_new_tokens_and_bias():
    bias = np.zeros((4, 12))
    bias[:, 9], bias[2, 2], bias[3] = 0.5, -np.inf, -np.inf
    result = specjax.generate(
        counting(),
        Scripted.knowing([range(12)] * 4),
        [[0]] * 4,
        max_new_tokens=4,
        eos_token_ids=[3],
        sampling=Sampling(min_new_tokens=[2, 3, 0, 0], logit_bias=bias),
    )
    assert outputs(result) == [[1, 2, 3], [1, 2, 9, 10], [1, 9, 10, 11], []]
    assert result.status[3] == Status.NON_FINITE


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.thorough
def test_logprobs_equal_scoring_the_finished_text(plain, processed):
    texts = [prompt + new for prompt, new in zip(PROMPTS, plain, strict=True)]
    drafter = Scripted.knowing(texts, 0.2, vocab_size=100, parents=BUSHY)
    result = generate(
        drafter, logprobs=2, processed_logprobs=processed, eos_token_ids=[plain[2][20]]
    )
    length = int(result.lengths[2])
    for j, token in enumerate(plain[2][:length]):
        probs = np.exp(TOY.logits(texts[2][: 2 + j]).astype(float) / (0.7 if processed else 1))
        order = np.argsort(-probs)
        if processed:
            probs[order[5:]] = 0
            probs[order[np.searchsorted(probs[order].cumsum(), 0.9 * probs.sum()) + 1 :]] = 0
        probs /= probs.sum()
        np.testing.assert_allclose(np.exp(result.logprobs[2, j]), probs[token], rtol=1e-4)
        np.testing.assert_allclose(np.exp(result.top_logprobs[2, j]), probs[order[:2]], rtol=1e-4)
        assert result.top_tokens[2, j, 0] == order[0]
    assert (result.logprobs[2, length:] == 0).all()
    assert (result.top_tokens[2, length:] == -1).all()
