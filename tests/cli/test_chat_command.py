import os
import pty
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
from support.tiny_text import write_byte_level_tokenizer

from specjax import models, text
from specjax._cli import _chat, _terminal

pytestmark = pytest.mark.long

STATISTICS = re.compile(r"(\d+) tokens?.*; prompt (\d+), (\d+) cached; context \d+ of 128(.*)")


def user(content):
    return {"role": "user", "content": content}


def test_each_turn_is_answered_as_the_library_would_from_a_cached_history(command, model):
    flags = "--max-new-tokens", 6, "--system", "Be brief"
    outcome = command("chat", *flags, stdin=b"one\\\ntwo\n\nthree\n/clear\nfour\n/exit\nfive\n")
    target, tokenizer = models.from_pretrained(model), text.Tokenizer(model)

    def answer(*chat):
        chat = [{"role": "system", "content": "Be brief"}, *chat]
        return text.generate(target, None, tokenizer, chat, max_new_tokens=6).reply

    first = answer(user("one\ntwo"))
    answers = first, answer(user("one\ntwo"), first.message, user("three")), answer(user("four"))
    assert (outcome.status, outcome.out) == (0, "".join(f"{a.content}\n" for a in answers))
    turns = STATISTICS.findall(outcome.err)
    assert "tokens/s" in outcome.err and turns[0][3] == "; stopped at --max-new-tokens"
    # This template starts an answer with [bot], and writes an earlier one after [assistant].
    assert int(turns[1][2]) >= int(turns[0][1]) - len("[bot]")


def test_it_says_when_the_context_is_full(command):
    outcome = command("chat", stdin=b"a\nb\n/clear\n" + b"c" * 114 + b"\n")
    lines = [line for line in outcome.err.splitlines() if line.startswith("The context is full")]
    assert len(lines) == 3 and "with this message it would hold" in lines[1]
    assert [int(turn[0]) for turn in STATISTICS.findall(outcome.err)] == [115, 2]


def test_ctrl_c_ends_the_answer_and_not_the_conversation(command, monkeypatch, ctrl_c):
    write, pieces = _terminal.write, []

    def interrupt_the_second_piece(piece, *styles):
        write(piece, *styles)
        pieces.append(piece)
        if len(pieces) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(_terminal, "write", interrupt_the_second_piece)
    outcome = command("chat", "--max-new-tokens", 40, stdin=b"a\nb\n")
    first, second = STATISTICS.findall(outcome.err)
    assert (outcome.status, first[3], second[0]) == (0, "; interrupted", "40")
    assert int(first[0]) < 40


def test_the_checkpoints_sampling_is_the_default(command, model, tmp_path):
    for file in model.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 1.5}')

    def chat(*flags):
        return command("chat", "--model", tmp_path, "--max-new-tokens", 20, *flags, stdin=b"a\n")

    sampled = chat("--seed", 1)
    assert "Sampling with temperature 1.5, top_k 50" in sampled.err
    assert chat("--seed", 1).out == sampled.out != chat("--temperature", 0).out


def test_what_cannot_work_is_refused(command, tmp_path):
    assert "needs a terminal" in command("chat", "--show-drafts").err
    write_byte_level_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "config.json").write_text("{}")
    assert "has no chat template" in command("chat", "--model", tmp_path).err


def test_a_python_without_readline_will_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "readline", None)
    monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
    _chat._enable_line_editing()


@pytest.mark.thorough
def test_on_a_terminal_lines_are_edited_and_only_drafts_bring_escapes(model, tmp_path):
    screen, terminal = pty.openpty()
    words = ["chat", "--model", model, "--drafter", "lookup", "--show-drafts"]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TERM": "dumb"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = subprocess.Popen([sys.executable, "-m", "specjax", *words], env=variables, **streams)
    os.close(terminal)

    def read_until(ending, shown=b""):
        while not re.search(ending, shown, re.S):
            shown += os.read(screen, 4096)
        return shown.decode()

    try:
        read_until(rb"\n[^\n]*> $")
        os.write(screen, b"ab\x01\x04\n")  # To the line's start, and delete: "b" is left.
        shown = read_until(rb"context is full.*> $")
        os.write(screen, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(screen)
    assert "prompt 13," in shown
    assert set(re.findall(r"\x1b\[\d+m", shown)) == {"\x1b[32m", "\x1b[0m"}
