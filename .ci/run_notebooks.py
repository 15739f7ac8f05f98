"""Executes the notebooks in this Python's environment, which their first cell installs into.

The executed copies go to build/notebooks, and with --save also replace those in notebooks/.
"""

import argparse
import os
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS, EXECUTED = ROOT / "notebooks", ROOT / "build" / "notebooks"

# Runs in the notebook's kernel, after its last cell.
EPILOGUE = """
import sys, jax, jaxlib, specjax
assert specjax.__file__.startswith(sys.prefix), f"imported {{specjax.__file__}}"
assert (jax.__version__, jaxlib.__version__) == {versions}, "the notebook changed jax or jaxlib"
"""
# An absolute path, or any URL but an XML namespace.
LOCATION = re.compile(r"(?<![\w<./])/[\w.-]+/[\w./-]*|\w+://(?!www\.w3\.org/)[\w./:-]*")


def code_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def read_notebooks() -> dict[str, nbformat.NotebookNode]:
    notebooks = {path.name: nbformat.read(path, 4) for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    for notebook in notebooks.values():
        nbformat.validate(notebook)
        # After a failure, the cells that never ran must not show an earlier run's outputs.
        for cell in code_cells(notebook):
            cell.outputs, cell.execution_count = [], None
    # Only the first to run meets the environment untouched, so it must stand for all.
    if len({code_cells(notebook)[0].source for notebook in notebooks.values()}) != 1:
        sys.exit("the notebooks must all begin with the same code cell")
    return notebooks


def execute(name: str, notebook: nbformat.NotebookNode, versions: tuple[str, str]) -> None:
    notebook.cells.append(nbformat.v4.new_code_cell(EPILOGUE.format(versions=versions)))
    client = NotebookClient(notebook, timeout=900, coalesce_streams=True, record_timing=False)
    try:
        client.execute(cwd=NOTEBOOKS)
    finally:
        notebook.cells.pop()
        nbformat.write(notebook, EXECUTED / name)
        # A failure of `%pip` raises nothing, so its words may be the only sign of the cause.
        print(*complaints(notebook), sep="", end="")
    if complaints(notebook):
        sys.exit(f"{name} printed a warning or an error")


def complaints(notebook: nbformat.NotebookNode) -> list[str]:
    """Whatever pip called an error, and any Python warning but tqdm's about missing widgets."""
    texts = (output.get("text", "") for cell in code_cells(notebook) for output in cell.outputs)
    return [text for text in texts if re.search(r"ERROR: |(?<!Tqdm)Warning: ", text)]


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drops what a reader has no use for: pip's output, stderr, progress bars, kernel details."""
    notebook["metadata"] = {
        "kernelspec": notebook["metadata"]["kernelspec"],
        "language_info": {"name": "python"},
    }
    install, *cells = code_cells(notebook)
    install["outputs"] = []
    for cell in cells:
        cell["outputs"] = [output for output in cell["outputs"] if not is_noise(output)]


def is_noise(output: nbformat.NotebookNode) -> bool:
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    is_tqdm = re.search(r"\d+%\|.*\|", "".join(output.get("text", "")))
    return bool(output.get("name") == "stderr" or is_widget or is_tqdm)


def locations(notebook: nbformat.NotebookNode) -> list[str]:
    """The paths and URLs in the outputs, which would tell of the machine that ran them."""
    outputs = [output for cell in code_cells(notebook) for output in cell["outputs"]]
    texts = [output.get("text", "") for output in outputs]
    for data in (output.get("data", {}) for output in outputs):
        texts += [text for kind, text in data.items() if kind.startswith("text/")]
    return [found for text in texts for found in LOCATION.findall("".join(text))]


def save(notebooks: dict[str, nbformat.NotebookNode]) -> None:
    for name, notebook in notebooks.items():
        tidy(notebook)
        if found := locations(notebook):
            sys.exit(f"{name} printed {found[0]}, so no notebook was saved")
    for name, notebook in notebooks.items():
        nbformat.write(notebook, NOTEBOOKS / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="a wheel, archive or git URL, or this checkout")
    parser.add_argument("--save", action="store_true", help="keep the outputs in notebooks/")
    arguments = parser.parse_args()
    if arguments.save:
        # The outputs hold timings, which must be those of code compiled as a user's is.
        os.environ.pop("JAX_DISABLE_MOST_OPTIMIZATIONS", None)
    if source := arguments.source:
        os.environ["SPECJAX_SOURCE"] = source if "://" in source else os.path.abspath(source)
    versions = version("jax"), version("jaxlib")
    EXECUTED.mkdir(parents=True, exist_ok=True)
    notebooks = read_notebooks()
    for name, notebook in notebooks.items():
        began = time.perf_counter()
        execute(name, notebook, versions)
        print(f"{name} ran on jax {versions[0]} in {time.perf_counter() - began:.0f} s", flush=True)
    if arguments.save:
        save(notebooks)


if __name__ == "__main__":
    main()
