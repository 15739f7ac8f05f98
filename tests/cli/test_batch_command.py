import errno
import functools
import json
import os
import re
import sys
from pathlib import Path

import pytest

import specjax
from specjax import models
from specjax._cli import _answers, _runner

pytestmark = pytest.mark.thorough

LINES = [
    {"prompt": "hi", "id": "a"},
    {"prompt": "once upon a time", "max_new_tokens": 3},
    {"turns": ["café", "ignored"], "temperature": 5, "category": "ignored"},
    {"messages": [{"role": "user", "content": "hi"}], "max_new_tokens": "9", "top_k": None},
    {"prompt": "café", "temperature": 5, "top_k": 4.0, "seed": 7},
]
BUDGET = ("--max-new-tokens", 24)


@pytest.fixture
def files(tmp_path):
    write(tmp_path / "prompts.jsonl", LINES)
    return tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl"


@pytest.fixture
def batch(command, files):
    # With one row the shapes are the same however many prompts are left.
    flags = "--prompts", files[0], "--output", files[1], "--drafter", "none", "--rows", 1
    return functools.partial(command, "generate", *flags, *BUDGET)


def write(path, lines):
    path.write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines))


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda r: r["index"])


def forbid_loading(monkeypatch):
    monkeypatch.setattr(models, "from_pretrained", lambda *_: pytest.fail("loaded the weights"))


@pytest.mark.long
def test_each_line_gets_what_its_prompt_gets_alone(command, batch, files):
    assert batch().status == 0
    answers = read(files[1])
    assert [(r["index"], r.get("id"), len(r["tokens"])) for r in answers] == [
        (0, "a", 24), (1, None, 3), (2, None, 24), (3, None, 9), (4, None, 24)
    ]  # fmt: skip
    alone = [
        ["hi"],
        ["once upon a time", "--max-new-tokens", 3],
        ["café", "--temperature", 5, "--seed", answers[2]["settings"]["seed"]],
        ["hi", "--max-new-tokens", 9],
        ["café", "--temperature", 5, "--top-k", 4, "--seed", 7],
    ]
    for answer, words in zip(answers, alone, strict=True):
        assert answer["text"] + "\n" == command("generate", *BUDGET, *words).out


def test_a_stop_string_ends_its_own_answer(batch, files):
    batch()
    whole = read(files[1])[0]["text"]
    stop = re.findall("[!-~]", whole)[1]
    files[1].unlink()
    write(files[0], [{"prompt": "hi", "stop": stop}, {"prompt": "hi"}])
    batch()
    assert [(r["text"], r["status"]) for r in read(files[1])] == [
        (whole[: whole.index(stop)], "STOP"),
        (whole, "LENGTH"),
    ]


def test_a_run_resumes_wherever_it_was_killed(batch, files, monkeypatch):
    batch()
    whole = files[1].read_bytes()
    first = whole.index(b"\n")
    cuts = [whole[:n] for n in (0, 1, 40, first, first + 1, first + 5, len(whole) - 1)]
    for left in [*cuts, whole[: first + 1] + bytes(99)]:
        files[1].write_bytes(left)
        assert batch().status == 0
        assert files[1].read_bytes() == whole
    forbid_loading(monkeypatch)
    assert batch().err == f"{files[1]} already has 5 of 5.\n"


def test_each_answer_is_on_disk_before_the_next_is_done(batch, files, monkeypatch):
    on_disk = []
    monkeypatch.setattr(os, "fsync", lambda _: on_disk.append(len(read(files[1]))))
    batch()
    assert on_disk == [1, 2, 3, 4, 5]


def test_bad_lines_are_reported_and_can_be_mended(batch, files):
    bad = {
        '{"prompt": "cut': "not JSON",
        '{"text": "a"}': 'expected a string in "prompt"',
        '{"prompt": "a", "max_new_tokens": 1.5}': '"max_new_tokens": expected a whole number',
        '{"prompt": "a", "top_p": 0}': '"top_p": expected a number above 0',
        '{"prompt": "a", "temperature": true}': '"temperature": expected a number, got true',
        '{"prompt": "a", "stop": 3}': "stop must be a string",
        '{"messages": [{"role": "user"}]}': '"messages" must be a list',
        '{"prompt": "\\ud800"}': "not valid UTF-8",
        json.dumps({"prompt": "x" * 200}): "context holds 128",
    }
    write(files[0], [LINES[0], "", *bad, LINES[1]])
    outcome = batch()
    for number, message in enumerate(bad.values(), start=3):
        assert re.search(f"prompts.jsonl, line {number}: .*{message}", outcome.err)
    assert outcome.status == 1 and "9 of 11 prompts failed" in outcome.err
    assert [r["index"] for r in read(files[1])] == [0, 10]
    write(files[0], [LINES[0], *[LINES[1]] * 11])
    assert batch().status == 0
    assert [r["index"] for r in read(files[1])] == list(range(12))


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (LINES[::-1], (), "another prompt than the one on line 1"),
        (LINES[:4], (), "prompt number 5, which is now missing"),
        (LINES, ("--max-new-tokens", 9), "line 1, max_new_tokens was 24 and is now 9"),
        (LINES, ("--seed", 1), r"line 3, seed was \d+ and is now \d+"),
        (LINES, ("--raw",), "raw was null and is now true"),
        (LINES, ("--stop", "."), "stop was null"),
    ],
)
def test_another_run_is_not_resumed(batch, files, monkeypatch, lines, flags, message):
    batch()
    files[1].write_bytes(before := files[1].read_bytes() + b'{"specjax": 1, "ind')
    write(files[0], lines)
    forbid_loading(monkeypatch)
    outcome = batch(*flags)
    assert outcome.status == 1 and re.search(f"from a different run: .*{message}", outcome.err)
    assert files[1].read_bytes() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes", "line 1: not an answer from specjax"),
        (b'\n{"prompt": "hi"}\n', "line 2: not an answer from specjax"),
        (b"\x89PNG\xff\n", "not an answer from specjax"),
        (bytes(9), "not an answer from specjax"),
        (b'{"specjax": 1}\n', "not an answer from specjax"),
        (b'{"specjax": 2}\n', "a newer specjax wrote this"),
        (b'{"specjax": 41.5, "other": 30.2}', "not an answer from specjax"),
        (b'{"specjax": 2, "index": 0}', "a newer specjax wrote this"),
        (b'{"specjax": 1, "index": 0, "prompt_digest": "", "settings": {}}', "a different run"),
    ],
)
def test_an_unrelated_file_is_left_alone(batch, files, monkeypatch, content, message):
    files[1].write_bytes(content)
    forbid_loading(monkeypatch)
    outcome = batch()
    assert outcome.status == 1 and message in outcome.err
    assert files[1].read_bytes() == content


def test_version_1_is_still_read(batch, files, model, monkeypatch):
    stored = (Path(__file__).parent / "answers_version_1.jsonl").read_text()
    files[1].write_text(stored.replace('"MODEL"', json.dumps(str(model.resolve()))))
    forbid_loading(monkeypatch)
    assert batch().status == 0


def test_two_runs_do_not_share_a_file(batch, files):
    with _answers.open_answers(files[1], {}):
        assert "another run is writing" in batch().err


def test_a_terminal_gets_a_progress_bar(batch, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "5/5" in batch().err


def test_flags_that_do_not_go_together(command, batch, files, monkeypatch):
    forbid_loading(monkeypatch)
    for outcome, message in [
        (command("generate"), "one of the arguments PROMPT --prompts --messages is required"),
        (command("generate", "--prompts", files[0]), "--prompts needs --output"),
        (command("generate", "hi", "--rows", 2), "--rows goes with --prompts"),
        (batch("hi"), "not allowed with"),
        (batch("--compare"), "--compare is for a single prompt"),
        (batch("--output", files[0].parent), "not a regular file"),
        (batch("--output", files[0].parent / "no/such"), "cannot write"),
    ]:
        assert outcome.status != 0 and re.fullmatch(f"specjax: error: .*{message}.*\n", outcome.err)


def test_an_absurd_budget_costs_only_its_own_line(batch, files):
    write(files[0], [LINES[0], {"prompt": "hi", "max_new_tokens": 999999999}, LINES[1]])
    outcome = batch()
    assert outcome.status == 1 and "line 2: a budget of 999999999 tokens" in outcome.err
    assert [r["index"] for r in read(files[1])] == [0, 2]


def test_a_line_that_does_not_fit_in_memory_costs_only_itself(batch, files, monkeypatch):
    generate_many = specjax.generate_many

    def with_little_memory(*arguments, capacity, **options):
        if capacity > 128:
            raise MemoryError
        return generate_many(*arguments, capacity=capacity, **options)

    monkeypatch.setattr(specjax, "generate_many", with_little_memory)
    monkeypatch.setattr(_runner.Runner, "_capacity", lambda _, job: 10**6 if job.id else 128)
    write(files[0], LINES[:2])
    outcome = batch()
    assert outcome.status == 1 and "line 1: out of memory" in outcome.err
    assert [r["index"] for r in read(files[1])] == [1]


@pytest.mark.long
def test_each_line_may_have_its_own_schema(batch, files):
    def line(schema):
        return {"prompt": "hi", "response_format": {"type": "json_object", "schema": schema}}

    write(files[0], [line({"const": 12}), line({"type": "frog"}), {"prompt": "hi", "colour": 1}])
    outcome = batch()
    assert re.search('line 2: "response_format": .*frog', outcome.err)
    assert 'ignoring "colour"' in outcome.err
    constrained, free = read(files[1])
    assert (constrained["text"], constrained["status"], len(free["tokens"])) == ("12", "EOS", 24)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["id,prompt", *(f"{i},hi" for i in range(5000))], "looks like CSV"),
        (["Why is the sky blue?"] * 50, "is not JSON Lines"),
        (["{", ' "prompt": "hi"', "}"] * 50, "no whole JSON object on any line"),
        ([{"question": "hi"}] * 50, 'line 1 and 49 more: expected a string in "prompt"'),
    ],
    ids=["CSV", "text", "indented", "other fields"],
)
def test_a_file_of_another_kind_gets_one_message(batch, files, lines, message):
    write(files[0], lines)
    assert re.fullmatch(f"specjax: error: .*{message}.*\n", batch().err)


def test_a_full_disk_names_the_file_and_the_run_resumes(batch, files, monkeypatch):
    batch()
    whole, write_some = files[1].read_bytes(), os.write
    files[1].unlink()
    room = whole.index(b"\n") + 20

    def write_to_a_small_disk(descriptor, data):
        if not (left := room - files[1].stat().st_size):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_some(descriptor, data[:left])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_a_small_disk)
        outcome = batch()
    assert re.fullmatch(r"specjax: error: .*answers.jsonl: No space.*to resume\n", outcome.err)
    assert batch().status == 0 and files[1].read_bytes() == whole
