import io
import sys
from typing import NamedTuple

import pytest
from support.tiny_text import write_byte_level_tokenizer, write_model

from specjax._cli import _cache, main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_byte_level_tokenizer(folder)
    write_model(folder)
    return folder


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Runs a subcommand on the tiny model in this process, so that compiled programs are shared."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # It changes JAX's settings for good, so it is tested in a process of its own.
    monkeypatch.setattr(_cache, "keep_compiled_programs", lambda: None)

    def command(name, *words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        # Recycle, the default, is the slowest to compile. A later flag wins.
        drafter = [] if name == "tune" else ["--drafter", "lookup"]
        try:
            status = main([name, "--model", str(model), *drafter, *map(str, words)])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return command
