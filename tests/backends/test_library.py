import ctypes
import json
import subprocess
import sys

import pytest

from specjax._backends import native

# The package loads its names on first use, so ask for them all.
IMPORT = """
import json, sys
from specjax import *
from jax._src import xla_bridge
print(json.dumps({"modules": list(sys.modules), "started": xla_bridge.backends_are_initialized()}))
"""


@pytest.fixture(scope="module")
def after_import():
    process = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_library_loaded():
    # When the C++ does not compile, pip installs a pure wheel and reports success.
    assert native.why_missing() is None


def test_library_is_sanitized_exactly_under_asan():
    # A library's handle finds the symbols of what it links to, and not those of a preloaded one.
    assert hasattr(native.library(), "__asan_init") == hasattr(ctypes.CDLL(None), "__asan_init")


def test_import_loads_nothing_heavy_or_optional(after_import):
    packages = {"flax", "pallas", "huggingface_hub", "safetensors", "tokenizers", "jinja2", "rich"}
    assert not [name for name in after_import["modules"] if packages & set(name.split("."))]


def test_import_starts_no_backend(after_import):
    assert not after_import["started"]


@pytest.mark.long
def test_models_and_drafters_import_without_the_extras():
    extras = "gguf", "huggingface_hub", "jinja2", "llguidance", "safetensors", "tokenizers"
    code = f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
    code += "import specjax.drafters, specjax.models, specjax.testing"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
