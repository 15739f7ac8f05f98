"""Checks that an installed specjax is whole, and generates text on `ffi`, or else on `xla`."""

import importlib.metadata
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import specjax

ROOT = Path(__file__).resolve().parents[1]


def check_files(implementation: str) -> None:
    """The package holds what git does, `py.typed` and data included, and the library."""
    assert specjax.__file__.startswith(sys.prefix), f"{specjax.__file__} is not the installed one"
    tracked = subprocess.check_output(["git", "ls-files", "specjax"], cwd=ROOT, text=True).split()
    expected = {*tracked, "specjax/py.typed"}
    if implementation == "ffi":
        expected.add("specjax/_backends/libspecjax.so")
    files = importlib.metadata.files("specjax")
    installed = {
        str(file)
        for file in files
        if file.suffix != ".pyc" and file.parts[0] != ".." and ".dist-info" not in file.parts[0]
    }
    assert installed == expected, f"missing {expected - installed}, extra {installed - expected}"
    assert "LICENSE" in [file.name for file in files]


def check_implementation(implementation: str) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        parents = np.array([[-1, 0, 0, 2]])
        assert specjax.ops.build_tree(parents).depths.tolist() == [[0, 1, 1, 2]]
        program = jax.jit(specjax.ops.build_tree).lower(parents).as_text()
    notices = [str(warning.message) for warning in caught if "'xla'" in str(warning.message)]
    assert ("@specjax_" in program) == (implementation == "ffi"), notices
    assert len(notices) == (implementation == "xla"), notices


def check_command(implementation: str) -> None:
    """It gives plain decoding's text with its default drafter, which reads the package's data."""
    tiny = runpy.run_path(str(ROOT / "tests" / "support" / "tiny_text.py"))
    with tempfile.TemporaryDirectory() as folder:
        tiny["write_byte_level_tokenizer"](Path(folder))
        tiny["write_model"](Path(folder))
        command = [Path(sys.prefix, "bin", "specjax"), "generate", "hi", "--model", folder]
        process = subprocess.run(
            [*command, "--max-new-tokens", "32", "--compare"], capture_output=True, text=True
        )
    assert process.returncode == 0 and process.stdout.strip(), process.stderr
    assert "speculative: 32 tokens" in process.stderr, process.stderr
    assert "the outputs are identical" in process.stderr, process.stderr
    notices = [line for line in process.stderr.splitlines() if "'xla'" in line]
    assert len(notices) == (implementation == "xla"), process.stderr


if __name__ == "__main__":
    for check in check_files, check_implementation, check_command:
        check(sys.argv[1])
    print(f"specjax generates on {sys.argv[1]} with jax {jax.__version__}")
