"""Executes the notebooks in this Python's environment, which their first cell installs into.

The executed copies go to build/notebooks.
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


def code_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def read_notebooks() -> dict[str, nbformat.NotebookNode]:
    notebooks = {path.name: nbformat.read(path, 4) for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    for name, notebook in notebooks.items():
        nbformat.validate(notebook)
        if any(cell.outputs or cell.execution_count for cell in code_cells(notebook)):
            sys.exit(f"{name} has stored outputs: clear them")
    # Only the first to run meets the environment untouched, so it must stand for all.
    if len({code_cells(notebook)[0].source for notebook in notebooks.values()}) != 1:
        sys.exit("the notebooks must all begin with the same code cell")
    return notebooks


def execute(name: str, notebook: nbformat.NotebookNode, versions: tuple[str, str]) -> None:
    notebook.cells.append(nbformat.v4.new_code_cell(EPILOGUE.format(versions=versions)))
    client = NotebookClient(notebook, timeout=900, coalesce_streams=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="a wheel or a git URL; by default this checkout")
    if source := parser.parse_args().source:
        os.environ["SPECJAX_SOURCE"] = source if "://" in source else os.path.abspath(source)
    versions = version("jax"), version("jaxlib")
    EXECUTED.mkdir(parents=True, exist_ok=True)
    for name, notebook in read_notebooks().items():
        began = time.perf_counter()
        execute(name, notebook, versions)
        print(f"{name} ran on jax {versions[0]} in {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
