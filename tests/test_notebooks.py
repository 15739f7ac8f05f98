"""The notebooks' install cell, and what is kept of their outputs. `make notebooks` runs them."""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WHEEL = "specjax-0.1.0-py3-none-linux_x86_64.whl"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def install_cell(path):
    cells = read(path)["cells"]
    return "".join(next(cell["source"] for cell in cells if cell["cell_type"] == "code"))


def source_for_pip():
    """Runs the install cell up to its last line, which is `%pip`."""
    code, _, pip = install_cell(NOTEBOOKS[0]).rpartition("\n")
    assert pip.startswith("%pip install") and "@ {source}" in pip
    names = {}
    exec(code, names)
    return names["source"]


@pytest.fixture(autouse=True)
def outside_a_clone(tmp_path, monkeypatch):
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("SPECJAX_SOURCE", raising=False)


@pytest.fixture
def upload(monkeypatch):
    """Colab's `files.upload`, which returns the contents of the chosen files by name."""
    colab = mock.Mock()
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    return colab.files.upload


def test_the_notebooks_have_one_install_cell():
    assert len({install_cell(path) for path in NOTEBOOKS}) == 1


@pytest.mark.parametrize(
    ("chosen", "installed"),
    [
        (WHEEL, WHEEL),
        (WHEEL.replace(".whl", " (1).whl"), WHEEL),
        ("specjax-0.1.0.tar (2).gz", "specjax-0.1.0.tar.gz"),
        ("my specjax.zip", "my specjax.zip"),
    ],
)
def test_colab_installs_what_is_uploaded(chosen, installed, upload, tmp_path):
    upload.return_value = {chosen: b"contents"}
    source = source_for_pip()
    [path] = tmp_path.glob(f"*/{installed}")
    assert source == path.as_uri() and path.read_bytes() == b"contents"
    upload.assert_called_once_with()


@pytest.mark.parametrize("chosen", [[], ["grpo.ipynb"], [WHEEL, "specjax.zip"]])
def test_colab_says_what_to_upload(chosen, upload):
    upload.return_value = dict.fromkeys(chosen, b"")
    with pytest.raises(ValueError, match="choose one"):
        source_for_pip()


def test_colab_asks_for_nothing_if_there_is_a_source(upload, monkeypatch):
    monkeypatch.setenv("SPECJAX_SOURCE", "git+file:///specjax")
    assert source_for_pip() == "git+file:///specjax"
    monkeypatch.setenv("SPECJAX_SOURCE", "missing.whl")
    with pytest.raises(FileNotFoundError, match="Set `source`"):
        source_for_pip()
    upload.assert_not_called()


def test_jupyter_installs_the_clone_that_it_is_in(monkeypatch):
    with pytest.raises(FileNotFoundError, match="Set `source`"):
        source_for_pip()
    monkeypatch.chdir(ROOT / "notebooks")
    assert source_for_pip() == ROOT.resolve().as_uri()


@pytest.fixture
def runner(monkeypatch):
    """The script, without Jupyter's packages, which only `make notebooks` installs."""
    for name in "nbformat", "nbclient":
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    spec = importlib.util.spec_from_file_location("run_notebooks", ROOT / ".ci/run_notebooks.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def executed(*outputs):
    install = [{"name": "stdout", "text": "Processing /home/me/specjax"}]
    cells = [{"cell_type": "code", "outputs": list(each)} for each in (install, outputs)]
    return {"metadata": {"kernelspec": {}, "widgets": {}}, "cells": cells}


def test_saving_keeps_only_what_a_reader_needs(runner):
    kept = [
        {"name": "stdout", "text": "sum(values) / len(values) // 2, and/or/else 50% saved"},
        {"data": {"text/html": '<svg xmlns="http://www.w3.org/2000/svg"><g/></svg>'}},
    ]
    notebook = executed(
        {"name": "stderr", "text": "/home/me/tqdm/auto.py: TqdmWarning"},
        {"name": "stdout", "text": "config.json: 100%|##########| 861/861"},
        {"data": {"application/vnd.jupyter.widget-view+json": {}}},
        *kept,
    )
    runner.save({"a.ipynb": notebook})
    assert [cell["outputs"] for cell in notebook["cells"]] == [[], kept]
    assert "widgets" not in notebook["metadata"]
    runner.nbformat.write.assert_called_once_with(notebook, runner.NOTEBOOKS / "a.ipynb")


@pytest.mark.parametrize("text", ["PosixPath('/home/me')", "from https://index.invalid/simple"])
def test_nothing_is_saved_if_an_output_has_a_path_or_a_url(text, runner):
    with pytest.raises(SystemExit, match=r"b\.ipynb printed"):
        runner.save({"a.ipynb": executed(), "b.ipynb": executed({"data": {"text/plain": text}})})
    runner.nbformat.write.assert_not_called()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_stored_outputs_are_tidy(path, runner):
    notebook = read(path)
    runner.tidy(notebook)
    assert notebook == read(path) and not runner.locations(notebook)
