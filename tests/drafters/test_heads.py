"""A wrong tap or offset leaves the output right, so these compare the drafts with references."""

import dataclasses
import functools
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from support.toys import Toy

import specjax
from specjax import Context, Output, Pass, Setup, drafters, models
from specjax._cli import _cache
from specjax._cli._loading import load_drafter
from specjax._sampling.noise import Noise, parse_noise
from specjax._targets import chain
from specjax._util.records import record, static
from specjax.fitting._unroll import unroll_blocks, unroll_steps

pytestmark = pytest.mark.thorough

GOLDEN = Path(__file__).parent / "golden"
DEPTH, VOCAB = 4, 40
KINDS = {
    "specforge": drafters.Eagle3,
    "specforge_options": drafters.Eagle3,
    "speculators_llama": drafters.Eagle3,
    "speculators_qwen3": drafters.Eagle3,
    "dflash": drafters.DFlash,
    "dflash_options": drafters.DFlash,
    "speculators_dflash": drafters.DFlash,
    "speculators_dflash_options": drafters.DFlash,
    "qwen3_5": drafters.Mtp,
    "qwen3_5_moe": drafters.Mtp,
}
# Its config states norm_output.
OPTIONS = {"specforge_options": {"norm_output": "specforge"}}


@functools.cache
def target_for(case, implementation="ffi"):
    name = case if case.startswith("qwen3_5") else "llama"
    if case != name:
        return target_for(name, implementation)
    return models.from_pretrained(GOLDEN / name, implementation=implementation)


@jax.jit
def every_state(target, text):
    zeros = jnp.zeros(len(text), jnp.int32)
    block = chain(text[:, :-1], zeros, zeros + text.shape[1])
    block = dataclasses.replace(block, taps=tuple(range(len(target.layers) + 1)))
    return target.forward(target.init_cache(*text.shape), block)[0].features


def load(case, implementation, **tree):
    """The head, the texts, their features, and the reference's log-probabilities."""
    options = tree | OPTIONS.get(case, {})
    head = drafters.from_pretrained(GOLDEN / case, target_for(case, implementation), **options)
    expected = np.load(GOLDEN / case / "expected.npz")
    text, logits = expected["tokens"], expected["logits"]
    features = np.asarray(every_state(target_for(case), text))[:, :, head.taps]
    return head, text, features, logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def start(head):
    return jax.jit(type(head).init)(head, Setup(2, 24, VOCAB, 8, None))


def a_pass(text, features, first, count):
    """Commits every other node of a tree. The nodes between, and the padding, hold NaN."""
    step, rows = np.arange(8)[None], np.arange(2)[:, None]
    kept = step < count[:, None]
    at = np.where(kept, first[:, None] + step, 0)
    nodes = np.full((2, 16, *features.shape[2:]), np.nan, np.float32)
    nodes[:, ::2] = np.where(kept[..., None, None], features[rows, at], np.nan)
    block = specjax.Block(None, first, None, None, None, None)
    path, tokens = (np.where(kept, x, -1).astype(np.int32) for x in (2 * step, text[rows, at + 1]))
    return Pass(block, Output(None, nodes), path, count, tokens, text, prompt=False)


def observe_and_propose(head, state, seen, noise=None):
    lengths = seen.block.start + seen.count + 1
    context = Context(seen.text, lengths, lengths > 1, noise, wants_probs=noise is not None)
    return head.propose(head.observe(state, seen), context)


@pytest.mark.parametrize(
    ("case", "implementation"),
    [(case, "ffi") for case in KINDS] + [("specforge", "xla"), ("dflash_options", "xla")],
)
@pytest.mark.long
def test_drafts_equal_the_references_round_after_round(case, implementation, monkeypatch):
    # Under this noise the chain follows the text in `seeds`, if positions and ids are right.
    def scripted(noise, positions, tokens):
        return 1e3 * (tokens == jnp.take_along_axis(noise.seeds, positions, 1)[..., None])

    monkeypatch.setattr(Noise, "gumbel", scripted)
    head, text, features, expected = load(case, implementation, width=1, depth=DEPTH)
    assert type(head) is KINDS[case]
    sampling = parse_noise(specjax.Sampling(1.0), jax.random.key(0), 2, VOCAB).sampling
    run, state = jax.jit(lambda *arguments: observe_and_propose(*arguments)), start(head)
    for _ in range(2):
        first = np.zeros(2, np.int32)
        for count in np.array([[8, 1], [1, 5], [0, 2], [5, 0], [3, 1], [1, 8]], np.int32):
            seen = a_pass(text, features, first, count)
            state, proposal = jax.device_get(run(head, state, seen, Noise(text, sampling)))
            first = first + count
            for row, length in enumerate(first):
                assert proposal.tokens[row].tolist() == text[row, length:][: 1 + DEPTH].tolist()
                with np.errstate(divide="ignore"):
                    got = np.log(proposal.probs[row, 1:])
                np.testing.assert_allclose(got, expected[row, length - 1], atol=1e-4, rtol=0)
        # Each row goes to the other request, with nothing cleared.
        text, features, expected = text[::-1], features[::-1], expected[::-1]


@pytest.mark.long
@pytest.mark.parametrize("case", ["speculators_qwen3", "qwen3_5"])
def test_training_equals_the_reference_and_each_path_of_a_tree_equals_training(case):
    head, text, features, expected = load(case, "xla", width=3, depth=DEPTH, nodes=28)
    unroll = jax.jit(lambda *inputs: jax.nn.log_softmax(unroll_steps(*inputs, DEPTH)))
    np.testing.assert_allclose(unroll(head, features, text), expected, atol=1e-4, rtol=0)

    lengths = np.array([8, 3], np.int32)
    seen = a_pass(text, features, lengths * 0, lengths)
    _, tree = jax.device_get(jax.jit(observe_and_propose)(head, start(head), seen))
    assert tree.valid.all()
    assert (np.diff(tree.chances) <= 0).all()
    depths = set()
    for node in range(1, 28):
        paths, texts = [[], []], text.copy()
        for row, path in enumerate(paths):
            at = node
            while at > 0:
                path.insert(0, tree.tokens[row, at])
                at = tree.parents[row, at]
            texts[row, lengths[row] + 1 :][: len(path)] = path
        chains = np.asarray(unroll(head, features, texts))
        for row, path in enumerate(paths):
            total = chains[row, lengths[row] - 1, range(len(path)), path].sum()
            assert np.log(tree.chances[row, node]) == pytest.approx(total, abs=1e-4)
            depths.add(len(path))
    assert max(depths) >= 3


def test_training_on_blocks_equals_the_reference():
    head, text, features, expected = load("dflash", "xla")
    places = np.array([17, 0, 5, 6, 5], np.int32)
    unroll = jax.jit(lambda *inputs: jax.nn.log_softmax(unroll_blocks(*inputs)))
    got = unroll(head, features, text, places)
    np.testing.assert_allclose(got, expected[:, places], atol=1e-4, rtol=0)


def edited(case, folder, tensors=None, **changes):
    shutil.copytree(GOLDEN / case, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    weights = safetensors.numpy.load_file(folder / "model.safetensors") | (tensors or {})
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("specforge", {"hidden_size": 32}, "hidden size is 32, but this target's is 16"),
        ("specforge_options", {"target_hidden_size": 8}, "size is 8, but this target's is 16"),
        ("specforge", {"vocab_size": 50}, "vocabulary is 50, but this target's is 40"),
        ("dflash", {"hidden_size": 32}, "hidden size is 32, but this target's is 16"),
        ("dflash", {"vocab_size": 50}, "vocabulary is 50, but this target's is 40"),
        ("dflash", {"num_target_layers": 36}, "layers is 36, but this target's is 8"),
        ("qwen3_5", {"hidden_size": 32}, "hidden size is 32, but this target's is 16"),
        ("qwen3_5", {"vocab_size": 50}, "vocabulary is 50, but this target's is 40"),
        ("specforge", {"eagle_config": {EAGLE_TAPS: [1, 4, 8]}}, r"\(2, 5, 9\), .* 0 to 8"),
        ("speculators_llama", {EAGLE_TAPS: [1, 4]}, r"shape \(48,\), .* \(32,\)"),
        ("speculators_llama", {EAGLE_TAPS: "2,4,5"}, "must be a list of integers"),
        ("specforge", {"tensors": {"d2t": np.full(25, 20)}}, "40 ids, got 40 for draft id 20"),
        ("specforge", {"tensors": {"d2t": -np.arange(25)}}, "two share one"),
        ("specforge", {"tensors": {"d2t": np.zeros(25, np.float16)}}, "d2t must hold int32"),
        ("specforge", {"tensors": {"d2t": None}}, "no tensor 'd2t'"),
        ("specforge", {"tensors": {"lm_head.weight": None}}, "no lm_head.weight"),
        ("dflash", {"tensors": {"selector.weight": np.ones(2)}}, "not account for: selector"),
        ("dflash", {"dflash_config": {"mask_token_id": 40}}, "vocabulary's 40, got 40"),
        ("speculators_dflash", {"aux_hidden_state_layer_ids": None}, "names no taps: give"),
        ("speculators_dflash", {"mask_token_id": None}, "mask_token_id must be"),
        ("qwen3_5", {"tensors": {"mtp.fc.weight": None}}, "no MTP head"),
        ("speculators_llama", {"speculators_model_type": "peagle"}, "'peagle' is not implemented"),
        ("llama", {}, "DraftModel"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(case, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        drafters.from_pretrained(edited(case, tmp_path, **changes), target_for(case))


def assert_same_head(folder, case):
    got, wanted = (drafters.from_pretrained(at, target_for(case)) for at in (folder, GOLDEN / case))
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    chex.assert_trees_all_equal(got, wanted)


def test_other_layouts_of_a_config_give_the_same_head(tmp_path):
    assert_same_head(edited("dflash", tmp_path / "a", num_target_layers=None), "dflash")
    folder = edited("qwen3_5", tmp_path / "b")
    text = json.loads((folder / "config.json").read_text())
    beside_vision = json.dumps({"model_type": "qwen3_5", "text_config": text}, indent=1)
    (folder / "config.json").write_text(beside_vision, "utf-8-sig", newline="\r\n")
    assert_same_head(folder, "qwen3_5")


def renamed(case, folder, rename, **changes):
    stored = safetensors.numpy.load_file(GOLDEN / case / "model.safetensors")
    tensors = dict.fromkeys(stored) | {rename(name): each for name, each in stored.items()}
    return edited(case, folder, tensors, **changes)


def as_nemo_names_it(name):
    name = name.replace("midlayer.", "layers.0.")
    return name if name in ("lm_head.weight", "d2t", "t2d") else f"model.{name}"


def test_a_flat_config_may_keep_its_targets_layers_and_experts(tmp_path):
    copied = {"num_hidden_layers": 40, "layer_types": ["full_attention"] * 40, "num_experts": 128}
    assert_same_head(edited("specforge", tmp_path, **copied), "specforge")


def test_tensors_may_lie_under_model_and_d2t_may_be_int32(tmp_path):
    assert_same_head(renamed("specforge", tmp_path / "a", as_nemo_names_it), "specforge")
    offsets = safetensors.numpy.load_file(GOLDEN / "specforge" / "model.safetensors")["d2t"]
    narrow = edited("specforge", tmp_path / "b", {"d2t": offsets.astype(np.int32)})
    assert_same_head(narrow, "specforge")


@pytest.mark.parametrize("norm_output", [False, True])
def test_norm_output_in_a_flat_config_means_what_it_does_to_vllm(norm_output, tmp_path):
    """speculators means the same by it, and its heads are tested against their reference."""
    case, target = "speculators_llama", target_for("llama")
    nested = edited(case, tmp_path / "nested", norm_output=norm_output)
    wanted = drafters.from_pretrained(nested, target)
    assert (wanted.stack.state_norm is not None) == norm_output

    def flat(rename, architecture, **options):
        folder = renamed(case, tmp_path / "flat", rename)
        config = json.loads((nested / "config.json").read_text())
        del config["speculators_model_type"], config["speculators_config"]
        config |= config.pop("transformer_layer_config") | {"architectures": [architecture]}
        (folder / "config.json").write_text(json.dumps(config))
        return drafters.from_pretrained(folder, target, **options)

    def as_specforge_names_it(name):
        return name.replace("layers.0.", "midlayer.")

    for head in (
        flat(as_nemo_names_it, "LlamaEagle3DraftModel"),
        flat(str, "LlamaForCausalLMEagle3"),
        flat(as_specforge_names_it, "Eagle3LlamaForCausalLM"),
        flat(as_specforge_names_it, "LlamaForCausalLMEagle3", norm_output="vllm"),
    ):
        assert jax.tree.structure(head) == jax.tree.structure(wanted)
        chex.assert_trees_all_equal(head, wanted)
    with pytest.warns(UserWarning, match="has two meanings") as caught:
        head = flat(as_specforge_names_it, "LlamaForCausalLMEagle3")
    assert caught[0].filename == __file__
    assert (head.stack.state_norm, head.stack.output_norm is not None) == (None, norm_output)
    with pytest.raises(ValueError, match="norm_output= is for EAGLE-3 heads"):
        drafters.from_pretrained(GOLDEN / "dflash", target, norm_output="vllm")


@pytest.fixture
def pickled(tmp_path):
    shutil.copy(GOLDEN / "specforge" / "config.json", tmp_path)
    return shutil.copy(GOLDEN / "specforge.bin", tmp_path / "pytorch_model.bin")


def test_pytorchs_file_is_read_unless_there_are_safetensors(pickled):
    assert_same_head(pickled.parent, "specforge")
    pickled.write_bytes(pickled.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is not a whole.*download it again"):
        assert_same_head(pickled.parent, "specforge")
    assert_same_head(edited("specforge", pickled.parent), "specforge")


class Printing:
    def __reduce__(self):
        return print, ("it ran",)


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("data.pkl", lambda _: pickle.dumps(Printing()), r"it would call builtins\.print"),
        ("data.pkl", lambda _: pickle.dumps({"epoch": 3}), "'epoch' is not a tensor"),
        # The strides of `fc.weight`, from (48, 1) to (1, 16).
        ("data.pkl", lambda b: b.replace(b"K0K\x01\x86", b"K\x01K\x10\x86"), "'fc.weight' is not"),
        ("data/0", lambda held: held[:-1], "is not stored whole, row after row"),
    ],
)
def test_a_pytorch_file_that_holds_anything_else_is_refused(
    member, change, message, pickled, capsys
):
    with zipfile.ZipFile(GOLDEN / "specforge.bin") as old, zipfile.ZipFile(pickled, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    with pytest.raises(ValueError, match=message):
        drafters.from_pretrained(pickled.parent, target_for("llama"))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "bad", [{"width": 0}, {"depth": 2.5}, {"nodes": 1025}, {"taps": "1,2"}, {"norm_output": True}]
)
def test_bad_arguments_are_refused_before_anything_is_read(bad, tmp_path):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(bad))} must"):
        drafters.from_pretrained(tmp_path, target_for("llama"), **bad)


def test_the_tree_and_the_taps_can_be_chosen():
    target = target_for("llama")
    head = drafters.from_pretrained(GOLDEN / "specforge", target, depth=2, taps=[0, 1, 8])
    assert (head.taps, head.width, head.depth, head.nodes) == ((0, 1, 8), 4, 2, 9)
    assert head.with_tree(width=1).nodes == 3
    with pytest.raises(ValueError, match="below the head's block size, 5, got 5"):
        drafters.from_pretrained(GOLDEN / "dflash", target, depth=5)
    assert drafters.from_pretrained(GOLDEN / "speculators_dflash_options", target).depth == 4
    with pytest.raises(ValueError, match="at most the head's block size, 4, got 5"):
        drafters.from_pretrained(GOLDEN / "speculators_dflash_options", target, depth=5)
    with pytest.raises(ValueError, match="reads 3 taps, but 2 were given"):
        drafters.from_pretrained(GOLDEN / "specforge_options", target, taps=[1, 2])


def test_the_command_line_tells_a_head_from_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "keep_compiled_programs", lambda: None)

    def kind(name, case):
        return type(load_drafter(str(name), target_for(case), str(GOLDEN / case), 4))

    stored = safetensors.numpy.load_file(GOLDEN / "qwen3_5" / "model.safetensors")
    alone = edited("qwen3_5", tmp_path, {n: None for n in stored if not n.startswith("mtp.")})
    assert kind("mtp", "qwen3_5") is kind(alone, "qwen3_5") is drafters.Mtp
    assert kind(GOLDEN / "qwen3_5", "qwen3_5") is drafters.DraftModel
    assert kind(GOLDEN / "llama", "llama") is drafters.DraftModel
    assert kind(GOLDEN / "dflash", "llama") is drafters.DFlash


@record
class Tapped:
    """A target of a user's own, whose hidden state i is full of i."""

    toy: Toy
    hidden_size: int = static(16)
    head: np.ndarray | None = None

    def init_cache(self, batch, slots):
        return self.toy.init_cache(batch, slots)

    def forward(self, cache, block):
        output, cache = self.toy.forward(cache, block)
        shape = *block.tokens.shape, len(block.taps), self.hidden_size
        features = jnp.broadcast_to(jnp.array(block.taps, jnp.float32)[:, None], shape)
        return Output(output.logits, features), cache

    def commit(self, *arguments):
        return self.toy.commit(*arguments)


def trace(target, drafter):
    prompts = np.ones((1, 2), np.int32)
    return jax.eval_shape(lambda: specjax.init(target, drafter, prompts, max_new_tokens=3))


def test_a_target_that_states_no_sizes_is_checked_when_the_head_first_runs():
    toy = Toy.make(VOCAB)
    with pytest.raises(ValueError, match="names no taps"):
        drafters.from_pretrained(GOLDEN / "speculators_llama", Tapped(toy))
    with pytest.raises(ValueError, match=r"no embed_tokens\.weight"):
        drafters.from_pretrained(GOLDEN / "dflash", Tapped(toy))
    head = drafters.from_pretrained(
        GOLDEN / "specforge_options", Tapped(toy), norm_output="specforge"
    )
    chex.assert_shape(trace(Tapped(toy), head).draft.anchor, (1, 12))
    with pytest.raises(TypeError, match=r"states \(1, 4, 7\), but ToyTarget returns no features"):
        trace(toy, head)
    with pytest.raises(ValueError, match="hidden size is 16, but this target's is 9"):
        trace(Tapped(toy, 9), head)
    with pytest.raises(ValueError, match="vocabulary is 40, but this target's is 23"):
        trace(Tapped(Toy.make(23)), head)


def test_a_target_may_share_its_output_matrix_alone(tmp_path):
    def sharing(rows):
        return Tapped(Toy.make(VOCAB), head=np.ones((rows, 16), np.float32))

    folder = edited("speculators_qwen3", tmp_path, {"lm_head.weight": None})
    head = drafters.from_pretrained(folder, sharing(VOCAB))
    state = trace(sharing(VOCAB), head)
    assert jax.eval_shape(specjax.step, sharing(VOCAB), head, state)[1].tokens.shape == (1, 6)
    with pytest.raises(ValueError, match="has 48 rows for a vocabulary of 40"):
        drafters.from_pretrained(folder, sharing(48))


@pytest.mark.long
@pytest.mark.parametrize("case", ["specforge", "dflash_options", "qwen3_5"])
def test_a_round_traces_with_x64_and_no_rank_promotion(case):
    target = target_for(case)
    head = drafters.from_pretrained(GOLDEN / case, target, width=2)
    sampled = {"sampling": specjax.Sampling(1.0), "key": jax.random.key(0)}
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        result = jax.eval_shape(
            lambda: specjax.generate(target, head, [[1, 2]], max_new_tokens=3, **sampled)
        )
    chex.assert_type(result.tokens, jnp.int32)


@record
class Peek:
    """Its state is the features of the last pass's root."""

    taps: tuple = static()
    nodes = 2

    def init(self, setup):
        return jnp.zeros(len(self.taps), jnp.float32)

    def observe(self, state, seen):
        return seen.output.features[0, 0, :, 0]

    def propose(self, state, context):
        return state, specjax.Proposal(*[context.last(2)] * 2, context.last(2) < 0)


def test_each_drafter_of_a_merge_is_shown_its_own_taps():
    merge = drafters.Merge(Peek((5, 2)), drafters.Lookup(2), Peek((3, 5, 5)))
    state = specjax.init(Tapped(Toy.make()), merge, [[1]], max_new_tokens=1, adaptive=False)
    first, _, last = state.draft.parts
    assert (first.tolist(), last.tolist()) == ([5, 2], [3, 5, 5])
