"""Texts that share prefixes, and their scores in NumPy."""

import numpy as np


def branching_texts(rng, count, longest, vocab_size):
    """Each continues a prefix of an earlier one, so forks nest, and some texts repeat."""
    texts = [rng.integers(vocab_size, size=longest).tolist()]
    while len(texts) < count:
        stem = texts[rng.integers(len(texts))]
        stem = stem[: rng.integers(len(stem) + 1) * (rng.random() < 0.8)]
        more = rng.integers(vocab_size, size=rng.integers(rng.choice([3, 12, longest]))).tolist()
        texts.append((stem + more)[:longest] or [0])
    return [texts[i] for i in rng.permutation(count)]


def assert_scores(scores, texts, logits_of, atol=1e-5):
    """`logits_of(text)` is [len(text) - 1, V]: the logits after each of its proper prefixes."""
    assert scores.lengths.tolist() == [len(text) for text in texts]
    assert scores.logprobs.shape == scores.is_greedy.shape == (len(texts), max(scores.lengths))
    for row, text in enumerate(texts):
        scored = np.isin(np.arange(scores.logprobs.shape[1]), range(1, len(text)))
        assert not scores.logprobs[row, ~scored].any() and not scores.is_greedy[row, ~scored].any()
        if len(text) == 1:
            continue
        logits = np.array(logits_of(text), np.float64)
        logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        expected = logprobs[np.arange(len(logits)), text[1:]]
        np.testing.assert_allclose(scores.logprobs[row, scored], expected, atol=atol, rtol=0)
        np.testing.assert_array_equal(scores.is_greedy[row, scored], logits.argmax(1) == text[1:])
        if scores.top_tokens is not None:
            best = np.argsort(-logits, 1, kind="stable")[:, : scores.top_tokens.shape[2]]
            top = np.take_along_axis(logprobs, best, 1)
            np.testing.assert_array_equal(scores.top_tokens[row, scored], best)
            np.testing.assert_allclose(scores.top_logprobs[row, scored], top, atol=atol, rtol=0)
            assert (scores.top_tokens[row, ~scored] == -1).all()
            assert (scores.top_logprobs[row, ~scored] == -np.inf).all()
