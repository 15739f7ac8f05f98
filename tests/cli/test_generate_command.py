import json
import re
import shutil
import sys

import pytest
from support.tiny_text import BOS, CONTEXT, FIRST_BYTE, byte_ids

import specjax
from specjax import models
from specjax._cli._decoder import Decoder

pytestmark = pytest.mark.thorough

BUDGET = ("--max-new-tokens", 24)
SAMPLED = ("--temperature", 5)


def plain_text(model, prompt):
    target = models.from_pretrained(model)
    tokens = specjax.generate(target, None, [[BOS, *byte_ids(prompt)]], max_new_tokens=24).tokens
    data = bytes(t - FIRST_BYTE for t in tokens[0].tolist() if 0 <= t - FIRST_BYTE < 256)
    return data.decode(errors="replace") + "\n"


@pytest.mark.parametrize("drafter", ["lookup", "none", "model"])
def test_every_drafter_prints_the_plain_answer(command, model, drafter):
    outcome = command(
        "generate", "hi", "--drafter", {"model": model}.get(drafter, drafter), *BUDGET
    )
    assert (outcome.status, outcome.out) == (0, plain_text(model, b"[user]hi[bot]"))
    assert re.fullmatch(r"\w+: 24 tokens, .* tokens/s, .*--max-new-tokens\n", outcome.err)


def test_mtp_names_the_models_own_head(command):
    outcome = command("generate", "hi", "--drafter", "mtp")  # which this Llama lacks
    assert re.fullmatch("specjax: error: cannot load the head .* Qwen3.5 MTP head.*\n", outcome.err)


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


@pytest.mark.parametrize(("flags", "gap"), [((), r"; logit gap [0-9.]+"), (SAMPLED, "")])
def test_compare_names_the_first_difference(command, monkeypatch, flags, gap):
    stream = Decoder.stream

    def spoilt(self, *request):
        run = stream(self, *request)
        if self.drafter is not None:
            run.tokens[5] = FIRST_BYTE + ord("?")
        return run

    monkeypatch.setattr(Decoder, "stream", spoilt)
    err = command("generate", "hi", "--compare", *flags, *BUDGET).err
    assert re.search(rf"DIFFER from token 6: .* speculative '\?' \(id 65\){gap}$", err)


def test_the_printed_seed_repeats_the_answer(command):
    first = command("generate", "hi", *SAMPLED, *BUDGET)
    seed = int(re.match(r"Sampling with --seed (\d+)\n", first.err)[1])
    again = command("generate", "hi", *SAMPLED, *BUDGET, "--seed", seed, "--compare")
    assert again.out == first.out
    assert "--seed" not in again.err and again.err.endswith("identical\n")
    assert command("generate", "hi", *SAMPLED, *BUDGET, "--seed", seed ^ 1).out != first.out


@pytest.mark.parametrize("narrow", [("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)])
def test_sampling_from_one_token_is_greedy(command, model, narrow):
    outcome = command("generate", "hi", *SAMPLED, *narrow, *BUDGET)
    assert outcome.out == plain_text(model, b"[user]hi[bot]")


def test_the_earliest_stop_string_ends_the_answer(command, model):
    whole = plain_text(model, b"[user]hi[bot]")
    *_, early, late = dict.fromkeys(re.findall("[!-~]", whole))
    outcome = command("generate", "hi", f"--stop={early}", f"--stop={late}", "--compare", *BUDGET)
    assert outcome.out == whole[: whole.index(early)] + "\n"
    assert outcome.err.count("stopped at --stop") == 2 and outcome.err.endswith("identical\n")


def test_a_schema_is_read_however_it_was_saved(command, tmp_path):
    path = tmp_path / "schema.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n"enum": ["yes", "no"]\r\n}\r\n')
    outcome = command("generate", "hi", "--json-schema", path, "--drafter", "none", *BUDGET)
    assert json.loads(outcome.out) in ("yes", "no")
    assert "unfinished" not in outcome.err


def test_a_grammar_is_read_however_it_was_saved(command, tmp_path):
    path = tmp_path / "digits.gbnf"
    path.write_bytes(b'\xef\xbb\xbfroot ::= "(" digit ")"\r\n\r\ndigit ::= [0-9]\r\n')
    outcome = command("generate", "hi", "--grammar", path, "--drafter", "none", *BUDGET)
    assert re.fullmatch(r"\(\d\)\n", outcome.out)


def test_a_constrained_answer_that_is_cut_short_says_so(command):
    outcome = command("generate", "hi", "--regex", "[0-9]{25}", "--drafter", "none", *BUDGET)
    assert re.fullmatch(r"\d{24}\n", outcome.out)
    assert outcome.err.endswith("the output is unfinished, and may not satisfy --regex\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"type": }', ", line 2: not JSON"),
        ("[]", " must hold"),
        ('{"type": "frog"}', ": .*frog"),
    ],
)
def test_a_bad_schema_is_named(command, tmp_path, content, message):
    (tmp_path / "schema.json").write_text(content)
    outcome = command("generate", "hi", "--json-schema", tmp_path / "schema.json")
    assert re.fullmatch(f"specjax: error: .*schema.json{message}.*\n", outcome.err)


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
        (["hi", "--drafter", "recylce"], "--drafter must be recycle, lookup, mtp, none"),
        (["hi", "--drafter", "./no/such"], "there is no folder"),
        (["hi", "--model", "./no/such"], "there is no folder"),
        (["hi", "--max-new-tokens", "-1"], "--max-new-tokens: expected 0 to"),
        (["hi", "--compare", "--drafter", "none"], "--compare needs a drafter"),
        (["hi", "--temperature", "nan"], "--temperature: expected a finite number"),
        (["hi", "--temperature", "-1"], "--temperature: expected a finite number"),
        (["hi", *SAMPLED, "--top-p", "0"], "--top-p: expected a number above 0"),
        (["hi", "--top-k", "5"], "--top-k needs a --temperature"),
        (["hi", "--top-p", "0.5", "--temperature", "0"], "--top-p needs a --temperature"),
        (["hi", "--seed", "0"], "--seed needs a --temperature"),
        (["hi", "--min-p", "0.1"], "--min-p needs a --temperature"),
        (["hi", "--revision", "v2"], "a revision is for a model on the hub"),
        (["hi", "--raw", "--system", "s"], "system needs a chat template"),
        (["hi", "--chat-template-kwargs", "x=1"], "expected a JSON object"),
        (["hi", "--stop", ""], "must not be empty"),
        (["hi", "--regex", "("], "--regex: "),
        (["hi", "--regex", "a", "--json-schema", "b"], "not allowed with argument --regex"),
        (["hi", "--json-schema", "no/such.json"], "cannot read no/such.json"),
        (["hi", "--colour"], "unrecognized arguments"),
    ],
)
def test_bad_input_is_one_line_before_any_weights_load(command, monkeypatch, words, message):
    monkeypatch.setattr(models, "from_pretrained", lambda *_: pytest.fail("loaded the weights"))
    outcome = command("generate", *words)
    assert outcome.status != 0 and not outcome.out
    assert re.fullmatch(f"specjax: error: .*{message}.*\n", outcome.err)


def test_a_prompt_too_long_for_a_model_with_a_vision_tower_is_refused(command, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = {"model_type": "gemma3", "text_config": {"max_position_embeddings": 8}}
    (folder / "config.json").write_text(json.dumps(config))
    assert "the model's context holds 8" in command("generate", "hi", "--model", folder).err


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_truncated_file_is_named(command, model, tmp_path, name):
    damaged = shutil.copytree(model, tmp_path / "model") / name
    damaged.write_bytes(damaged.read_bytes()[:-20])
    outcome = command("generate", "hi", "--model", damaged.parent)
    assert outcome.status == 1
    assert re.fullmatch(f"specjax: error: .*{name}.*\n", outcome.err)


def test_a_conversation_is_continued_under_a_system_message(command, model, tmp_path):
    (path := tmp_path / "chat.json").write_text('[{"role": "assistant", "content": "So"}]')
    flags = "--system", "s", "--continue-final-message"
    outcome = command("generate", "--messages", path, *flags, *BUDGET)
    assert outcome.out == plain_text(model, b"[system]s[assistant]So")


def test_a_model_that_is_refused_gets_only_the_refusal(command, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "config.json").write_text('{"model_type": "frog"}')
    (folder / "tokenizer_config.json").write_text("{}")
    outcome = command("generate", "hi", "--model", folder, *SAMPLED)
    assert re.fullmatch("specjax: error: .*frog.*\n", outcome.err)


def test_the_dtype_reaches_the_model(command, monkeypatch):
    def refuse(name, dtype, **options):
        raise ValueError(dtype)

    monkeypatch.setattr(models, "from_pretrained", refuse)
    assert command("generate", "hi", "--dtype", "bfloat16").err == "specjax: error: bfloat16\n"
