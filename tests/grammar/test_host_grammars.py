"""Grammars on the host, counted strings and thinking, through each way of generating."""

import json
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import tiny_text
from support.constraint_walks import PIECES, VOCAB, accepts, write_tokenizer
from support.tiny_text import EOS, byte_ids
from support.toys import BUSHY, Scripted, Toy, decode, outputs

import specjax
from specjax import Request, Status, constraints, drafters, text

OPEN, CLOSE = VOCAB, VOCAB + 1
BRACKETS = 'root ::= "(" root* ")" | "ab"'
PROMPTS = [[3, 1, 4], [7], [5, 5]]
OPTIONS = {"max_new_tokens": 40, "eos_token_ids": [EOS]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"), added=["<think>", "</think>"])


@pytest.fixture(scope="module")
def target():
    """It likes to open brackets, so that outputs are long and deep."""
    return Toy(Toy.make(VOCAB + 2, seed=1).table.at[:, byte_ids(b"(")[0]].add(2))


def begins_brackets(written):
    """Whether a text is the start of one that BRACKETS derives, and whether it is all of one."""
    flat = written.replace(b"ab", b"x")
    if not re.fullmatch(rb"([()]|ab)*a?", written):
        return False, False
    depths = np.cumsum([(byte != ord(")")) - (byte in b")x") for byte in flat])
    return (depths[:-1] > 0).all() and depths[-1] >= 0, depths[-1] == 0


def masked_decoding(target, prompt):
    def choose(logits, tokens):
        written = b"".join(PIECES[token] for token in tokens[len(prompt) :])
        if written and begins_brackets(written)[1]:
            return EOS
        allowed = [t for t in range(2, VOCAB) if begins_brackets(written + PIECES[t])[0]]
        return max(allowed, key=logits.__getitem__)

    return decode(target, prompt, OPTIONS["max_new_tokens"], [EOS], choose)


@pytest.mark.parametrize("source", [BRACKETS, '\ufeffstart: "(" start* ")"\r\n  | "ab"\r\n\r\n'])
def test_trees_under_a_grammar_give_the_tokens_of_masked_decoding(model, target, source):
    expected = [masked_decoding(target, prompt) for prompt in PROMPTS]
    texts = [prompt + new for prompt, new in zip(PROMPTS, expected, strict=True)]
    drafter, grammar = (
        Scripted.knowing(texts, 0.1, parents=BUSHY),
        constraints.grammar(source, model),
    )
    result = specjax.generate(target, drafter, PROMPTS, constraint=grammar, **OPTIONS)
    assert outputs(result) == expected
    assert result.accepted.sum() > 10


@pytest.mark.long
@pytest.mark.thorough
def test_generate_many_mixes_grammars_automata_and_free_requests(model, target):
    grammar, automaton = constraints.grammar(BRACKETS, model), constraints.regex("xyz", model)
    expected = [[*byte_ids(b"xyz"), EOS], decode(target, [7], 40, [EOS])]
    expected += [masked_decoding(target, prompt) for prompt in PROMPTS]
    requests = [Request([7], constraint=own, **OPTIONS) for own in (automaton, None)]
    requests += [Request(prompt, constraint=grammar, **OPTIONS) for prompt in PROMPTS]
    requests += [Request([7], 9, eos_token_ids=(), constraint=grammar)]
    completions = specjax.generate_many(target, drafters.Lookup(4), requests, capacity=64, rows=2)
    *good, bad = sorted(completions, key=lambda completion: completion.id)
    assert [completion.tokens for completion in good] == expected
    assert "needs eos_token_ids" in bad.error


def wishing(*wishes):
    """A target that writes a text if it may, whatever came before. Else it takes the lowest id."""
    table = np.tile(-np.arange(VOCAB + 2, dtype=np.float32), (len(wishes) + 40, 1))
    table[np.arange(len(wishes)), wishes] = 1
    return ByPosition(jnp.asarray(np.resize(table, (64, VOCAB + 2))), jnp.int32(0))


@jax.tree_util.register_pytree_node_class
class ByPosition:
    def __init__(self, table, first):
        self.table, self.first = table, first

    def tree_flatten(self):
        return (self.table, self.first), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

    def after(self, prompt):
        return ByPosition(self.table, jnp.int32(len(prompt) - 1))

    def init_cache(self, batch, slots):
        return ()

    def forward(self, cache, block):
        return specjax.Output(self.table[(block.positions - self.first).clip(0, 63)]), cache

    def commit(self, cache, block, path, count):
        return cache


def answer(model, wishes, prompt, constraint, call=text.generate):
    tokenizer = text.Tokenizer(model)
    tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)
    target = wishing(*wishes).after(tokens)
    options = OPTIONS | {"constraint": constraint, "capacity": 128}
    return call(target, drafters.Lookup(4), tokenizer, prompt, **options)


def test_any_json_is_streamed_at_any_depth(model, caplog):
    deep = '{"a": [[[{"b": [[1]]}]]]}'
    constraint = constraints.json_schema({"type": "object"}, model)
    stream = answer(model, byte_ids(deep.encode() + b" and"), "hi", constraint, text.stream)
    with jax.log_compiles():
        pieces = list(stream)
    assert "XLA compilation" not in caplog.text  # The command would time it as decoding.
    assert "".join(pieces) == deep and len(pieces) > 1
    assert stream.result().status == Status.EOS


def test_any_json_is_an_automaton_under_a_jit_whose_inputs_are_constants(model, target):
    options = OPTIONS | {"constraint": constraints.json_schema({"type": "object"}, model)}
    tokens = jax.eval_shape(lambda: specjax.generate(target, None, PROMPTS, **options).tokens)
    assert tokens.shape == (3, 40)


def test_any_json_can_be_pickled_with_its_grammar(tmp_path):
    constraint = constraints.json_schema({"type": "object"}, write_tokenizer(tmp_path))
    copy = pickle.loads(pickle.dumps(constraint))
    assert accepts(copy, '{"a": 1}')
    assert accepts(copy.unbounded, '{"a": [[[1]]]}') and not accepts(copy.unbounded, "[]")


@pytest.mark.parametrize(
    ("rules", "expected"),
    [({"maxLength": 9}, "a" * 9), ({"maxLength": 9, "pattern": "^a*bc$"}, "aaaaaaabc")],
)
@pytest.mark.long
def test_the_round_counts_a_strings_characters(model, rules, expected):
    constraint = constraints.json_schema(rules, model)
    assert constraint.counter is not None
    generation = answer(model, byte_ids(b'"' + b"a" * 20), "hi", constraint)
    assert json.loads(generation.text) == expected
    assert generation.result().accepted > 0


CHAT = [{"role": "user", "content": "hi"}]
THOUGHT = [*byte_ids(b"hm"), CLOSE, *byte_ids(b"\n\nmaybe")]


@pytest.mark.parametrize(
    ("prompt", "wishes", "expected"),
    [
        (CHAT, [OPEN, *THOUGHT], "<think>hm</think>\n\nno"),
        (CHAT, byte_ids(b"yes, sure"), "yes"),
        ([{"role": "user", "content": "What is <think>?"}], byte_ids(b"hm"), "no"),
        ("[bot]<think>\n", THOUGHT, "hm</think>\n\nno"),
        ("[bot]<think></think>", [OPEN, *THOUGHT], "no"),
        ("bare text", [OPEN, *THOUGHT], "no"),
    ],
    ids=["thinks", "answers at once", "tag in a message", "opened", "turned off", "no chat"],
)
@pytest.mark.parametrize("on_host", [False, True])
def test_a_constraint_applies_to_the_answer_and_not_to_the_thinking(
    model, on_host, prompt, wishes, expected
):
    compile_it = constraints.grammar if on_host else constraints.regex
    constraint = compile_it('root ::= "yes" | "no"' if on_host else "yes|no", model)
    assert answer(model, wishes, prompt, constraint).text == expected


@pytest.mark.parametrize("force", [False, True])
def test_a_grammar_sees_the_space_that_follows_the_prompt(tmp_path, force):
    tiny_text.write_byte_fallback_tokenizer(tmp_path)
    grammar = constraints.grammar('root ::= " abé"', tmp_path, force=force)
    generation = answer(tmp_path, [259, 260, 261], "b", grammar)
    assert generation.text == " abé"
    assert generation.result().status == Status.EOS


def test_a_grammar_is_refused_where_no_host_can_match_it(model, target):
    options = OPTIONS | {"constraint": constraints.grammar(BRACKETS, model)}
    with pytest.raises(ValueError, match=r"matched on the host \(it is a grammar\)"):
        specjax.init(target, None, PROMPTS, **options)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda prompts: specjax.generate(target, None, prompts, **options))(np.int32([[1]]))
    with pytest.raises(ValueError, match="compiled for another model"):
        specjax.generate(Toy.make(), None, PROMPTS, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("root ::= missing", "missing"),
        ('root ::= "a', "line 1"),
        ("start: missing", "missing"),
        (" ", "No 'root' rule"),
        ("\n" * 5000, "4,096 lines"),
        ("a" * 300_000, "at most 262,144 characters"),
        ("root ::= " + "(" * 5000, "recursion depth"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused(model, source, message):
    with pytest.raises(ValueError, match=message):
        constraints.grammar(source, model)
