import copy
import dataclasses
import functools
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.toys import BUSHY, Scripted, Toy, decode

import specjax
from specjax import Status, models
from specjax.debug import Trace, compare

VERSION_1 = Path(__file__).with_name("version_1.safetensors")
TARGET, PROMPTS, BUDGET = Toy.make(), [[1, 2, 3], [4, 5]], 10
TEXTS = [prompt + decode(TARGET, prompt, BUDGET) for prompt in PROMPTS]
step = jax.jit(specjax.step, donate_argnums=2)


@functools.cache
def rounds(speculative):
    """Each round's state and info, on the host."""
    drafter = Scripted.knowing(TEXTS, wrong=0.2, parents=BUSHY) if speculative else None
    state, seen = specjax.init(TARGET, drafter, PROMPTS, max_new_tokens=BUDGET), []
    while np.any(np.asarray(state.status) == Status.RUNNING):
        state, info = step(TARGET, drafter, state)
        seen.append(jax.tree.map(np.array, (state, info)))
    return seen


def as_decoder_cache(cache):
    """[B, 3 layers, 2, 2 heads, slots, 4], from the toy's one number for each slot."""
    return np.sin(cache[:, None, None, None, :, None] + np.arange(48).reshape(3, 2, 2, 1, 4))


def traced(speculative, edit=lambda i, state, info: None, **options):
    trace = Trace(**({"cache": True} | options))
    for i, (state, info) in enumerate(copy.deepcopy(rounds(speculative))):
        state = dataclasses.replace(state, cache=as_decoder_cache(state.cache))
        edit(i, state, info)
        trace.record(state, info)
    return trace


@pytest.mark.parametrize("name", ["golden/llama", "golden_hybrid/qwen3_5"])
def test_a_built_in_models_cache_is_recorded(name):
    folder = Path(__file__).parents[1] / "models" / name
    model = models.from_pretrained(folder)
    state, info = rounds(False)[0]

    def recorded(model):
        shapes, trace = jax.eval_shape(lambda: model.init_cache(2, 8)), Trace(cache=True)
        cache = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes)
        trace.record(dataclasses.replace(state, cache=cache), info)
        return {key: value.shape for key, value in trace.rounds[0].items()}

    shapes = recorded(model)
    assert shapes["cache"] == (state.progress.committed.sum(), 2, 64)
    assert shapes.get("recurrent") == ((2, 2, 4 * 6 * 10) if "hybrid" in name else None)
    with pytest.raises(ValueError, match="has pages or a window"):
        recorded(model.paged(pages=2))
    with pytest.raises(ValueError, match="is on a mesh"):
        recorded(models.from_pretrained(folder, mesh=jax.make_mesh((1,), ("data",))))


def test_a_trace_holds_the_rounds():
    trace = traced(True)
    assert [row[row >= 0].tolist() for row in trace.text] == TEXTS
    assert len(trace.rounds) < BUDGET - 1
    for entry in trace.rounds:
        for b in np.flatnonzero(entry["count"]):
            text, count = TEXTS[b][: entry["lengths"][b]], entry["count"][b]
            assert entry["tokens"][b, :count].tolist() == text[-count:]
            assert entry["tree_tokens"][b, entry["path"][b, :count]].tolist() == text[~count:-1]
            assert (entry["committed"][b], entry["own_token"][b]) == (len(text) - 1, text[-1])
            np.testing.assert_array_equal(entry["logits"][b], TARGET.logits(text[:-1]))
    stored = np.concatenate([entry["cache_index"] for entry in trace.rounds]).tolist()
    assert sorted(stored) == [[b, s] for b in (0, 1) for s in range(len(TEXTS[b]) - 1)]


def test_a_trace_outlives_a_donated_state():
    trace = Trace(cache=lambda cache: cache[:, None])
    state = specjax.init(TARGET, None, PROMPTS, max_new_tokens=BUDGET)
    for _ in range(3):
        state, info = step(TARGET, None, state)
        trace.record(state, info)
    assert [entry["committed"].tolist() for entry in trace.rounds] == [[4, 3], [5, 4], [6, 5]]
    assert compare(trace, traced(True, cache=False)) is None


def test_runs_with_different_drafters_agree():
    assert compare(traced(False), traced(True)) is None


@pytest.mark.parametrize(("factor", "cosine", "ratio"), [(1.1, 1, 1.1), (-1, -1, 1)])
def test_the_first_slot_and_layer_are_named(factor, cosine, ratio):
    def edit(i, state, info):
        state.cache[1, 1:, :, :, 5:] *= factor
        state.cache[1, 0, :, :, 6:] *= 3

    wrong = traced(True, edit)
    found = compare(traced(False), wrong)
    commits = [entry["committed"][1] > 5 for entry in wrong.rounds].index(True)
    assert (found.what, found.request, found.position, found.layer) == ("cache", 1, 5, 1)
    assert found.rounds == (3, commits)
    assert (found.cosine, found.norm_ratio) == pytest.approx((cosine, ratio))
    assert str(found).startswith("request 1 diverges in the cache of layer 1 at position 5")


def test_tolerances_are_the_callers():
    def edit(i, state, info):
        state.cache[:] *= 1.005
        info.logits[:, 0] += 0.05

    plain, close = traced(False), traced(True, edit)
    assert compare(plain, close) is None
    assert compare(plain, close, norm_tolerance=0.004).what == "cache"
    assert compare(plain, close, min_cosine=1 - 1e-7).what == "logits"


def test_an_old_row_that_is_overwritten_later_is_found():
    def edit(i, state, info):
        if i == 6:
            state.cache[0, 2, 0, 0, 1, 0] = np.nan

    found = compare(traced(False), traced(False, edit))
    assert (found.what, found.rounds, found.position, found.layer) == ("cache", (0, 6), 1, 2)


def test_logits_are_blamed_before_the_token_that_they_chose():
    def masked(i, state, info):
        info.logits[:, 0] = -np.inf

    def edit(i, state, info):
        masked(i, state, info)
        info.logits[:, 1] += 0.001 + 9 * (i >= 4)
        state.text[0, 8] += i >= 4

    found = compare(traced(False, masked), traced(False, edit))
    assert (found.what, found.request, found.rounds, found.position) == ("logits", 0, (4, 4), 7)
    assert found.layer is None


@pytest.mark.parametrize("position", range(len(TEXTS[1])))
def test_a_token_is_found_wherever_it_falls_in_a_round(position):
    wrong = traced(True)
    wrong.text[1, position] += 1
    found, token = compare(traced(False), wrong), TEXTS[1][position]
    assert (found.what, found.position, found.values) == ("token", position, (token, token + 1))
    assert found.rounds[0] == max(position - 3, 0)


def test_own_tokens_show_through_teacher_forcing():
    def edit(i, state, info):
        info.own_token[1] += i == 2

    found = compare(traced(True), traced(False, edit))
    assert (found.what, found.request, found.rounds[1], found.position) == ("own_token", 1, 2, 5)


def test_recurrent_state_is_compared():
    def edit(i, state, info):
        state.cache[0, 1, :, :, 0] *= 1 + (i >= 3)

    options = {"cache": False, "recurrent": lambda cache: cache[:, :, :, :, 0]}
    found = compare(traced(False, **options), traced(False, edit, **options))
    assert (found.what, found.rounds, found.layer, found.norm_ratio) == ("recurrent", (3, 3), 1, 2)


def test_a_run_that_ends_in_a_fault_differs_and_one_that_is_cut_short_does_not():
    plain, short = traced(False), traced(False)
    del short.rounds[3:]
    assert compare(plain, short) is None
    short.rounds[-1]["status"][1] = Status.NON_FINITE
    assert str(compare(plain, short)) == (
        "request 1 diverges in the status at position 6, in rounds 3 and 2: "
        "RUNNING against NON_FINITE"
    )


def test_misuse_is_named():
    (state, info), (later, later_info) = rounds(False)[:2]
    trace = Trace()
    with pytest.raises(ValueError, match="first must hold at least one round"):
        compare(trace, trace)
    trace.record(later, later_info)
    with pytest.raises(ValueError, match="use a Trace for each run"):
        trace.record(state, info)
    with pytest.raises(TypeError, match="got Info and State"):
        trace.record(info, state)
    with pytest.raises(TypeError, match="under jit"):
        jax.eval_shape(trace.record, state, info)
    with pytest.raises(ValueError, match="give a function"):
        Trace(cache=True).record(state, info)
    with pytest.raises(ValueError, match=r"cache must return an array \[B=2, layers, slots>=4"):
        Trace(cache=lambda cache: cache).record(state, info)
    with pytest.raises(ValueError, match="same cache shape"):
        compare(traced(False), traced(False, cache=lambda cache: cache[:, :, 0, 0]))
    with pytest.raises(ValueError, match="min_cosine"):
        compare(trace, trace, min_cosine=np.nan)


def test_saving_and_loading_loses_nothing(tmp_path):
    for trace in Trace(), traced(True, recurrent=lambda cache: cache[:, :, 0, 0, 0]):
        trace.save(tmp_path / "trace")
        loaded = Trace.load(str(tmp_path / "trace"))
        np.testing.assert_equal((loaded.text, loaded.rounds), (trace.text, trace.rounds))
    assert os.listdir(tmp_path) == ["trace"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "trace").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*trace"):
        Trace().save(path)
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["trace"]


def test_version_1_opens_for_ever():
    # Never regenerate this file: it stands for those that people have saved.
    trace = Trace.load(VERSION_1)
    assert trace.text.tolist() == [
        [1, 2, 3, 6, 15, 17, 8, 3, 12, 0, 7],
        [4, 5, 18, 1, 7, 5, 13, 8, 12, 20, 5],
    ]
    assert [entry["count"].tolist() for entry in trace.rounds] == [[4, 4], [3, 4]]
    assert trace.rounds[0]["cache"].shape[1:] == (3, 16)
    assert trace.rounds[0]["recurrent"].shape == (2, 3, 4)
    assert trace.rounds[-1]["logits"].argmax(1).tolist() == trace.text[:, -1].tolist()
    assert compare(trace, Trace.load(VERSION_1)) is None


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"version": "2"}, {}, "format version 2.* upgrade specjax"),
        ({"version": "one"}, {}, "not a specjax trace"),
        ({"format": "pt"}, {}, "not a specjax trace"),
        ({"rounds": "99"}, {}, "damaged trace: it has no int32 tensor"),
        ({}, {"0/count": np.zeros(3, np.int32)}, "damaged trace: 0/count must have shape"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused(tmp_path, metadata, tensors, message):
    with safe_open(VERSION_1, "numpy") as file:
        save_file(load_file(VERSION_1) | tensors, tmp_path / "trace", file.metadata() | metadata)
    with pytest.raises(ValueError, match=message):
        Trace.load(tmp_path / "trace")


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(tmp_path, size):
    (tmp_path / "trace").write_bytes(VERSION_1.read_bytes()[:size])
    with pytest.raises(ValueError, match="trace is truncated"):
        Trace.load(tmp_path / "trace")


def test_a_missing_file_or_package_is_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        Trace.load(tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match=r"\[hub\] extra"):
        Trace().save(tmp_path / "trace")
