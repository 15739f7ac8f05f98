"""What shows only in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.thorough

WITH_CACHE = (
    "import jax; from specjax._cli import _cache; _cache.keep_compiled_programs();"
    " jax.jit(lambda x: x + 1)(1)"
)


@pytest.fixture
def start(tmp_path):
    def start(*words, stdout=subprocess.PIPE, **variables):
        environment = {k: v for k, v in os.environ.items() if "_CACHE_" not in k}
        return subprocess.Popen(
            [sys.executable, *map(str, words)],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)} | variables,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.mark.parametrize("words", [["--help"], ["generate", "x" * 200]], ids=["help", "bad input"])
def test_quick_answers_import_no_jax(start, model, words):
    out, err = start("-X", "importtime", "-m", "specjax", *words, "--model", model).communicate()
    assert "usage: specjax" in out or "the prompt has" in err
    assert "jax" not in [line.split("|")[-1].strip() for line in err.splitlines()]


@pytest.mark.long
def test_a_closed_pipe_ends_it_quietly(start, model):
    reader, writer = os.pipe()
    os.close(reader)
    words = ("generate", "hi", "--model", model, "--drafter", "none")
    process = start("-m", "specjax", *words, stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 141)


def test_ctrl_c_ends_it_quietly(start):
    # A shell's background jobs inherit an ignored Ctrl-C, so undo that first.
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        " import specjax.__main__"
    )
    process = start("-c", program, "generate", "-")
    # More than a pipe holds, so this returns only once the command is reading.
    process.stdin.write("x" * 2**21)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", -signal.SIGINT)


@pytest.mark.long
def test_compiled_programs_are_kept(start, tmp_path):
    start("-c", WITH_CACHE).communicate()
    files = list((tmp_path / "specjax" / "programs").iterdir())
    assert files
    # One that a kill cut short is replaced, with no warning.
    for file in files:
        file.write_bytes(file.read_bytes()[:20])
    assert start("-c", WITH_CACHE).communicate()[1] == ""
    assert all(file.stat().st_size > 20 for file in files)


def test_the_users_own_cache_is_respected(start, tmp_path):
    process = start("-c", WITH_CACHE, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "own"))
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert not (tmp_path / "specjax").exists()


@pytest.mark.long
def test_an_unwritable_cache_folder_is_no_failure(start, tmp_path):
    (tmp_path / "specjax").touch()
    process = start("-c", WITH_CACHE)
    assert (process.communicate()[1], process.returncode) == ("", 0)
