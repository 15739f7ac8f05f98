"""Pictures say what happened, and token text stays text."""

import dataclasses
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from support.toys import Fixed, counting

import specjax
from specjax import Proposal, ops, pictures

# After the token 1 the target wants 2, 3, 4: nodes 2 and 4, then one of its own.
DRAFTER = Fixed(np.array([[0, 7, 2, 8, 3, 9]] * 2), np.array([[-1, 0, 0, 1, 2, 4]] * 2))
HOSTILE = '<img src=x onerror="a()">&\x1b[2J\x9b\r\x00\u202e\ud800\ufffe'


@pytest.fixture(scope="module")
def rounds():
    options = {"max_new_tokens": [6, 3], "adaptive": False}
    state, infos = specjax.init(counting(), DRAFTER, [[0], [0]], **options), []
    while state.running.any():
        state, info = jax.jit(specjax.step)(counting(), DRAFTER, state)
        infos.append(info)
    return infos, state.result()


def texts(picture, tag):
    return [node.text for node in ElementTree.fromstring(picture.html).iter(tag)]


def test_a_round_shows_its_path_and_its_bonus_token(rounds):
    picture = pictures.tree(rounds[0][0])
    assert str(picture).splitlines() == [
        "1  (root)",
        "├─ 7",
        "│  └─ 8",
        "└─ 2  (accepted)",
        "   └─ 3  (accepted)",
        "      ├─ 9",
        "      └─ 4  (bonus)",
    ]
    assert sorted(texts(picture, "text")) == list("1234789")
    assert "2 of 5 drafts accepted" in picture._repr_html_()


def test_a_round_that_ends_on_a_draft_has_no_bonus(rounds):
    last = str(pictures.tree(rounds[0][0], request=1)).splitlines()[-1]
    # Within this budget the token 3 cannot be a draft, so it is the target's.
    assert last == "   └─ 3  (bonus)"
    cut = dataclasses.replace(rounds[0][0], path=np.array([[0, 2, -1]] * 2))
    assert "3  (accepted)" in str(pictures.tree(cut))
    assert "bonus" not in str(pictures.tree(cut))
    assert str(pictures.tree(rounds[0][-1], request=1)) == "request 1 has no tree"


def test_what_the_operations_accept_is_drawn_like_a_round(rounds):
    info = rounds[0][0]
    tree = info.tree
    accepted = ops.verify_greedy(tree.tokens, tree.parents, tree.tokens + 1, valid=tree.valid)
    assert pictures.tree(tree, accepted=accepted) == pictures.tree(info)
    for path in [0, 4], [0, 6], [2, 4]:
        with pytest.raises(ValueError, match="accepted must come from this tree"):
            pictures.tree(tree, accepted=accepted._replace(path=np.array([path] * 2)))
    with pytest.raises(TypeError, match="accepted must be specjax's Accepted, got tuple"):
        pictures.tree(tree, accepted=(accepted, False))


def test_a_result_says_where_each_token_came_from(rounds):
    result = rounds[1]
    assert result.drafted.astype(int).tolist() == [[0, 1, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0]]
    assert result.drafted.sum(1).tolist() == result.accepted.tolist()
    assert str(pictures.text(result)) == "1⟦ 2 3⟧ 4 5 6"


def test_a_character_that_spans_tokens_stays_whole(rounds):
    def decode(tokens):
        return bytes("-é€!".encode()[token] for token in tokens).decode(errors="replace")

    assert str(pictures.text(rounds[1], decode)) == "⟦é⟧€!"
    assert str(pictures.tree(Proposal([[6, 1]], [[-1, 0]], [[True] * 2]), decode)).endswith("#1")


def test_acceptance_is_a_share_of_all_rounds(rounds):
    lines = str(pictures.acceptance(rounds[1], rounds[1])).splitlines()
    assert [line.split()[2] for line in lines] == ["50%", "25%", "0%"]


def test_the_mask_of_a_proposal_is_that_of_its_block(rounds):
    tree = rounds[0][0].tree
    block = specjax.Block.from_tree(tree.tokens, tree.parents, [0, 0], tree.valid)
    assert str(pictures.mask(block)) == str(pictures.mask(tree))
    assert str(pictures.mask(tree)).splitlines()[4] == "4 3 ■ · ■ · ■ ·"


@pytest.mark.parametrize("hostile", [HOSTILE, *HOSTILE[-12:], "</text><script>"], ids=ascii)
def test_token_text_stays_text(rounds, hostile):
    def decode(tokens):
        return hostile * len(tokens)

    info, result = rounds[0][0], rounds[1]
    for draw, source in (pictures.tree, info), (pictures.mask, info), (pictures.text, result):
        picture = draw(source, decode)
        tags = {node.tag for node in ElementTree.fromstring(picture.html).iter()}
        assert tags <= {"div", "pre", "span", "svg", "path", "rect", "text"}
        assert (picture.html + picture.text.replace("\n", "")).isprintable()


def test_the_longest_chain_and_a_broken_tree_can_be_drawn():
    nodes = np.arange(1024)[None]
    assert str(pictures.tree(Proposal(nodes, nodes - 1, nodes >= 0))).endswith(" └─ 1023")
    cyclic = Proposal([[5, 6, 7, 8]], [[0, 2, 1, 0]], [[True] * 4])
    assert str(pictures.tree(cyclic)) == "5  (root)\n└─ 8"


def test_bad_arguments_are_named(rounds):
    with pytest.raises(ValueError, match="request must be from 0 to 1, got 2"):
        pictures.text(rounds[1], request=2)
    with pytest.raises(TypeError, match=r"must be specjax's Info or .* got Result"):
        pictures.tree(rounds[1])
    with pytest.raises(TypeError, match="tokenizer must have a decode method"):
        pictures.text(rounds[1], "gpt2")
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(pictures.acceptance)(rounds[1])
