"""Fitted heads prove the wiring: only with the right taps and offsets are their drafts accepted."""

import dataclasses
import itertools
import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support.serving_checks import serve
from support.toys import Toy, outputs

import specjax
from specjax import drafters, fitting, models
from specjax._util.records import record

pytestmark = pytest.mark.thorough

VOCAB, HIDDEN, HEAD_DIM, BUDGET = 10, 32, 16, 56
KINDS = drafters.Eagle3, drafters.Mtp, drafters.DFlash
OPTIONS = {"length": 24, "batch": 4, "learning_rate": 0.01, "sampling": specjax.Sampling(1.0)}
RANDOM = np.random.default_rng(0)
PROMPTS = RANDOM.integers(VOCAB, size=(128, 8)).tolist()
UNSEEN = [RANDOM.integers(VOCAB, size=1 + row).tolist() for row in range(8)]
TEMPERATURES = [0.0, 1.0] * 4


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A random Llama whose attention looks one token back, so the last two tokens decide."""
    random, folder = np.random.default_rng(3), tmp_path_factory.mktemp("target")
    angles = 10000.0 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)

    def matrix(rows=HIDDEN, gain=1.0):
        return random.normal(0, gain * HIDDEN**-0.5, (rows, HIDDEN))

    def turned(by):
        return np.tile(np.concatenate([np.cos(by * angles), np.sin(by * angles)]), 2) * 8

    layer = {f"self_attn.{name}_proj.weight": matrix(gain=name in "vo") for name in "qkvo"}
    biases = turned(0), turned(1), np.zeros(HIDDEN), np.zeros(HIDDEN)
    layer |= {f"self_attn.{n}_proj.bias": bias for n, bias in zip("qkvo", biases, strict=True)}
    layer |= {f"mlp.{name}_proj.weight": matrix(gain=1.5) for name in ("gate", "up", "down")}
    layer |= {f"{name}_layernorm.weight": np.ones(HIDDEN) for name in ("input", "post_attention")}
    tensors = {f"model.layers.0.{name}": value for name, value in layer.items()} | {
        "model.embed_tokens.weight": matrix(VOCAB, HIDDEN**0.5),
        "model.norm.weight": np.ones(HIDDEN),
        "lm_head.weight": matrix(VOCAB, 6),
    }
    tensors = {name: value.astype(np.float32) for name, value in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": HIDDEN // HEAD_DIM,
        "attention_bias": True,
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return models.from_pretrained(folder)


@record
class Chosen:
    """Drafts with one of its heads, so that one program serves all.

    Where `late`, each node comes with the features of the one before it.
    """

    heads: drafters.Merge
    index: jax.Array
    late: jax.Array

    nodes, depth, reads_prompt_logits = 7, 3, False

    @property
    def taps(self):
        return self.heads.taps

    def init(self, setup):
        return self.heads.init(setup), jnp.zeros((setup.batch, 1, len(self.taps), HIDDEN))

    def reset(self, state, rows):
        return self.heads.reset(state[0], rows), state[1]

    def observe(self, state, seen):
        heads, before = state
        features = jnp.concatenate([before, seen.output.features], 1)

        def at(nodes):
            return jnp.take_along_axis(features, nodes[..., None, None] + 1, 1)

        shown = jnp.where(self.late, at(seen.block.parents), seen.output.features)
        seen = dataclasses.replace(seen, output=specjax.Output(None, shown))
        return self.heads.observe(heads, seen), at(seen.path.max(1, keepdims=True))

    def propose(self, state, context):
        pairs = zip(self.heads.drafters, state[0].parts, strict=True)
        parts, trees = zip(*(head.propose(part, context) for head, part in pairs), strict=True)
        tree = jax.tree.map(lambda *fields: jnp.stack(fields)[self.index], *trees)
        return (dataclasses.replace(state[0], parts=parts), state[1]), tree


def decode(target, drafter):
    sampled = {"sampling": specjax.Sampling(TEMPERATURES), "key": jax.random.key(1)}
    return specjax.generate(
        target, drafter, UNSEEN, max_new_tokens=BUDGET, adaptive=False, **sampled
    )


def tokens_a_round(rounds):
    """Of the greedy requests, and of the sampled ones."""
    return 4 * (BUDGET - 1) / np.asarray(rounds).reshape(4, 2).sum(0)


# One test, since fitting is most of the cost and two workers would each pay it.
@pytest.mark.long
def test_fitted_heads_draft_well_but_not_from_shifted_states(target, tmp_path):
    def fit(kind):
        folder = tmp_path / kind.__name__
        return fitting.fit_head(kind, target, PROMPTS, folder, steps=300, **OPTIONS)

    heads = drafters.Merge(*(fit(kind).with_tree(width=2) for kind in KINDS))
    plain = outputs(decode(target, None))
    for index, kind in enumerate(KINDS):
        assert type(heads.drafters[index]) is kind
        in_step, shifted = (Chosen(heads, np.int32(index), np.bool_(late)) for late in (0, 1))
        right, late = decode(target, in_step), decode(target, shifted)
        assert outputs(right) == outputs(late) == plain, kind
        assert right.rounds.sum() + late.rounds.sum() > 200
        assert (tokens_a_round(right.rounds) > 2.3).all(), kind
        assert (tokens_a_round(late.rounds) < 0.85 * tokens_a_round(right.rounds)).all(), kind
        check_pages_and_reused_rows(target, in_step, plain, right)
    check_the_time_limit(target, tmp_path / "timed")


def check_pages_and_reused_rows(target, drafter, plain, dense):
    """Three rows share too few pages, so requests also wait and are preempted."""
    requests = [
        specjax.Request(
            prompt,
            BUDGET,
            sampling=specjax.Sampling(TEMPERATURES[i]),
            key=jax.random.fold_in(jax.random.key(1), i)[None],
        )
        for i, prompt in enumerate(UNSEEN)
    ]
    paged = target.paged(pages=14, page_size=8)
    ended, set_aside, _ = serve(paged, drafter, requests, capacity=64, rows=3, adaptive=False)
    assert set_aside
    assert [completion.tokens for completion in ended] == plain
    # Short of pages, a round runs a smaller tree.
    rounds = tokens_a_round([completion.rounds for completion in ended])
    assert (rounds > 0.9 * tokens_a_round(dense.rounds)).all()


def check_the_time_limit(target, folder):
    began, endless = time.monotonic(), itertools.cycle(PROMPTS)
    fitting.fit_head(drafters.Eagle3, target, endless, folder, seconds=1.0, **OPTIONS)
    assert 1 <= time.monotonic() - began < 60
    saved = (folder / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="would be overwritten"):
        fitting.fit_head(drafters.Eagle3, target, PROMPTS, folder, steps=1, **OPTIONS)
    assert (folder / "model.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kind": "eagle3"}, TypeError, "kind must be the class"),
        ({"target": Toy(np.zeros((2, 2)))}, TypeError, "models.from_pretrained, got Toy"),
        ({"steps": None}, ValueError, "give steps=, seconds= or both"),
        ({"seconds": 0}, ValueError, "seconds must be positive"),
        ({"prompts": []}, ValueError, "at least one prompt"),
        ({"prompts": [[1] * 24]}, ValueError, "shorter than length=24, got 24"),
        ({"taps": [0, 1, 1]}, ValueError, "from 1 to the target's 1 layers"),
        ({"taps": [1]}, ValueError, "reads 3 taps, got 1"),
        ({"kind": drafters.Mtp, "taps": [1]}, ValueError, "takes no taps"),
        ({"draft_vocab_size": 11}, ValueError, "from 1 to 10, got 11"),
        ({"kind": drafters.DFlash, "draft_vocab_size": 5}, ValueError, "only Eagle3"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(changes, error, message, target, tmp_path):
    arguments = {"kind": drafters.Eagle3, "target": target, "prompts": PROMPTS, "steps": 1}
    with pytest.raises(error, match=message):
        fitting.fit_head(**arguments | OPTIONS | changes, folder=tmp_path)
    assert not list(tmp_path.iterdir())
