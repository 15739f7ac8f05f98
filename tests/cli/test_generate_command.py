import re
import shutil
import sys

import pytest
from tiny_text import BOS, CONTEXT, FIRST_BYTE, byte_ids

import specjax
from specjax import models
from specjax._cli._decoder import Decoder

BUDGET = ("--max-new-tokens", 24)


def plain_text(model, prompt):
    target = models.from_pretrained(model)
    tokens = specjax.generate(target, None, [[BOS, *byte_ids(prompt)]], max_new_tokens=24).tokens
    data = bytes(t - FIRST_BYTE for t in tokens[0].tolist() if 0 <= t - FIRST_BYTE < 256)
    return data.decode(errors="replace") + "\n"


@pytest.mark.parametrize("drafter", ["recycle", "lookup", "none", "model"])
def test_every_drafter_prints_the_plain_answer(command, model, drafter):
    outcome = command(
        "generate", "hi", "--drafter", {"model": model}.get(drafter, drafter), *BUDGET
    )
    assert (outcome.status, outcome.out) == (0, plain_text(model, b"[user]hi[bot]"))
    assert re.fullmatch(r"\w+: 24 tokens, .* tokens/s, .*--max-new-tokens\n", outcome.err)


def test_raw_text_from_standard_input(command, model):
    outcome = command("generate", "-", "--raw", *BUDGET, stdin=b"\xef\xbb\xbfonce upon a\r\n")
    assert outcome.out == plain_text(model, b"once upon a")


def test_a_terminal_gets_no_control_characters(command, monkeypatch):
    controls = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
    assert controls.search(command("generate", "hi", *BUDGET).out)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = command("generate", "hi", *BUDGET).out
    assert "\\x" in shown and not controls.search(shown)


def test_compare_gives_both_speeds(command):
    lines = command("generate", "hi", "--compare", *BUDGET).err.splitlines()
    assert [line.split(":")[0] for line in lines[:2]] == ["speculative", "plain"]
    assert lines[2].endswith("x the speed of plain decoding; the outputs are identical")


def test_compare_names_the_first_difference(command, monkeypatch):
    stream = Decoder.stream

    def spoilt(self, prompt, emit):
        run = stream(self, prompt, emit)
        if self.drafter is not None:
            run.tokens[5] = FIRST_BYTE + ord("?")
        return run

    monkeypatch.setattr(Decoder, "stream", spoilt)
    err = command("generate", "hi", "--compare", *BUDGET).err
    found = re.search(r"DIFFER from token 6: .* speculative '\?' \(id 65\); logit gap (.*)", err)
    assert float(found[1]) > 0


def test_a_full_context_ends_the_answer(command):
    prompt = "x" * (CONTEXT - 4)
    outcome = command("generate", prompt, "--raw", "--drafter", "none")
    assert outcome.status == 0
    assert re.fullmatch("plain: 3 tokens, .*; the context is full\n", outcome.err)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([" "], "the prompt is empty"),
        (["-"], "the prompt is empty"),
        (["caf\udce9"], "not valid UTF-8"),
        (["x" * CONTEXT], f"the model's context holds {CONTEXT}"),
        (["hi", "--drafter", "recylce"], "--drafter must be recycle, lookup, none"),
        (["hi", "--drafter", "./no/such"], "there is no folder"),
        (["hi", "--model", "./no/such"], "there is no folder"),
        (["hi", "--max-new-tokens", "-1"], "--max-new-tokens: expected 0 to"),
        (["hi", "--compare", "--drafter", "none"], "--compare needs a drafter"),
        (["hi", "--colour"], "unrecognized arguments"),
    ],
)
def test_bad_input_is_one_line_before_any_weights_load(command, monkeypatch, words, message):
    monkeypatch.setattr(models, "from_pretrained", lambda *_: pytest.fail("loaded the weights"))
    outcome = command("generate", *words)
    assert outcome.status != 0 and not outcome.out
    assert re.fullmatch(f"specjax: error: .*{message}.*\n", outcome.err)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_truncated_file_is_named(command, model, tmp_path, name):
    damaged = shutil.copytree(model, tmp_path / "model") / name
    damaged.write_bytes(damaged.read_bytes()[:-20])
    outcome = command("generate", "hi", "--model", damaged.parent)
    assert outcome.status == 1
    assert re.fullmatch(f"specjax: error: .*{name}.*\n", outcome.err)
