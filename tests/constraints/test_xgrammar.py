import numpy as np
import pytest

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
