import jax
import numpy as np
import pytest
from support.toys import BUSHY, Scripted, Toy, decode, outputs

import specjax
from specjax import Proposal
from specjax.constraints import xgrammar_bitmask

xgrammar = pytest.importorskip("xgrammar")

# The tokens that matter straddle a word of the bitmask, and one is its sign bit.
PIECES = [*(f"x{i}" for i in range(30)), "(", ")", "()", "</s>"]
OPEN, CLOSE, PAIR, EOS = range(30, 34)
VOCAB = 40


def matcher(*emitted):
    info = xgrammar.TokenizerInfo(PIECES, vocab_size=VOCAB, stop_token_ids=[EOS])
    grammar = xgrammar.GrammarCompiler(info).compile_grammar('root ::= "(" root* ")"')
    result = xgrammar.GrammarMatcher(grammar)
    assert all(result.accept_token(token) for token in emitted)
    return result


def allowed(bitmask):
    bits = np.unpackbits(bitmask.view(np.uint8), axis=-1, bitorder="little")[..., :VOCAB]
    return [np.flatnonzero(row).tolist() for row in bits]


def test_each_node_gets_the_mask_after_its_own_path():
    tokens = np.int32([[OPEN, CLOSE, OPEN, EOS, CLOSE, EOS, OPEN, CLOSE, -1, PAIR, PAIR]] * 3)
    parents = np.int32([[-1, 0, 0, 1, 2, 2, 3, 4, 0, 0, 10]] * 3)
    proposal = Proposal(tokens, parents, tokens != PAIR)
    matchers = [matcher(OPEN), None, matcher(PAIR, EOS)]
    inside = [OPEN, CLOSE, PAIR]
    for _ in range(2):  # The second walk shows that the first was rolled back.
        bitmask = xgrammar_bitmask(matchers, proposal, VOCAB)
        assert (bitmask.shape, bitmask.dtype) == ((3, 11, 2), np.int32)
        assert allowed(bitmask[0]) == [inside, [EOS], inside, [], inside, [], [], [EOS], [], [], []]
        assert allowed(bitmask[1]) == [list(range(VOCAB))] * 11
        assert allowed(bitmask[2]) == [[]] * 11


def test_a_wrong_number_of_matchers_is_refused():
    nodes = np.zeros((2, 1), np.int32)
    with pytest.raises(ValueError, match="each of 2 requests, got 1"):
        xgrammar_bitmask([None], Proposal(nodes, nodes, nodes == 0), VOCAB)


def test_a_loop_around_the_round_equals_masked_plain_decoding():
    target, prompts = Toy.make(vocab_size=VOCAB), [[1, 2], [3], [4], [5, 6]]
    opened = [OPEN] * 3  # so that the output cannot end at once

    def masked(prompt):
        def choose(logits, text):
            bitmask = np.zeros((1, 2), np.int32)
            matcher(*opened, *text[len(prompt) :]).fill_next_token_bitmask(bitmask)
            return max(allowed(bitmask)[0], key=logits.__getitem__)

        return decode(target, prompt, 20, [EOS], choose)

    expected = [masked(prompt) for prompt in prompts]
    texts = [prompt + new for prompt, new in zip(prompts, expected, strict=True)]
    drafter = Scripted.knowing(texts, 0.2, vocab_size=VOCAB, parents=BUSHY)
    matchers, first = [matcher(*opened) for _ in prompts], np.zeros((len(prompts), 2), np.int32)
    for request, each in enumerate(matchers):
        each.fill_next_token_bitmask(first, request)
    options = {"max_new_tokens": 20, "eos_token_ids": [EOS], "adaptive": False}
    state = specjax.init(target, drafter, prompts, bitmask=first, **options)
    emitted, propose, verify = (
        state.result().tokens,
        jax.jit(specjax.propose),
        jax.jit(specjax.verify),
    )
    while (state.status == specjax.Status.RUNNING).any():
        for each, tokens in zip(matchers, np.asarray(emitted), strict=True):
            assert all(each.accept_token(int(token)) for token in tokens[tokens >= 0])
        state, proposal = propose(target, drafter, state)
        bitmask = xgrammar_bitmask(matchers, proposal, VOCAB)
        state, info = verify(target, drafter, state, proposal, bitmask=bitmask)
        emitted = info.tokens
    assert outputs(state.result()) == expected
    assert state.result().accepted.sum() > 5
