# Every target sets up what it needs. docs/contributing.md describes the variables.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
WORKERS ?= 2
ARGS ?=
QUICK_COMPILE ?= 1
CAPABILITIES ?= 8.0 8.9 9.0
CUDA ?= cuda13
OFFLINE ?=
SOURCE ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TOOLS := build/tools
LIBRARY := specjax/_backends/libspecjax.so
UV := $(TOOLS)/bin/uv
# Trust the certificates that pip does.
export UV_SYSTEM_CERTS ?= true
INSTALL := $(UV) pip install --quiet --python $(BIN)/python
# Workers, subprocesses and later runs share the programs that the tests compile.
PYTEST := JAX_COMPILATION_CACHE_DIR="$(CURDIR)/build/programs" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 \
	JAX_DISABLE_MOST_OPTIMIZATIONS=$(QUICK_COMPILE) $(BIN)/pytest
# This keeps neighbouring tests, which share programs, on one worker.
PARALLEL := -n $(WORKERS) --dist worksteal
KERNEL_TESTS ?= tests/ops tests/sglang tests/backends/test_threads.py \
	$(addprefix tests/nn/test_,block_table.py delta_net.py experts.py kv_entry.py model_kernels.py quantized.py)
WITHOUT_KERNELS := ops/test_rejection ops/test_tree_sampling sglang/test_target_only_sampling
CMAKE := PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" cmake

# Speculation pays where the answer repeats what the model has seen, as in an edit.
define DEMO_PROMPT
Add type hints to this function.

def stats(values):
    if not values:
        raise ValueError("values must not be empty")
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        median = ordered[middle]
    else:
        median = (ordered[middle - 1] + ordered[middle]) / 2
    mean = sum(values) / len(values)
    return {"min": ordered[0], "max": ordered[-1], "mean": mean, "median": median}
endef

.PHONY: setup library test test-all test-sanitized test-xgrammar test-tunix test-gpu-compile \
	test-cross test-docs test-release docs notebooks dist lint format demo clean \
	gpu-check gpu-rehearsal benchmark-tunix

setup: $(INSTALLED) library

test: setup
	$(PYTEST) $(PARALLEL) -m "not long" $(ARGS)

test-all: setup
	$(PYTEST) $(PARALLEL) $(ARGS)

# XGrammar needs PyTorch, and a transformers that holds tokenizers back, so it has a venv of its own.
test-xgrammar:
	$(PYTHON) -m venv .venv-xgrammar
	.venv-xgrammar/bin/pip install --quiet torch==2.13.0
	$(MAKE) setup VENV=.venv-xgrammar PINS="transformers==5.15.0 pydantic apache-tvm-ffi"
	.venv-xgrammar/bin/pip install --quiet --no-deps xgrammar
	.venv-xgrammar/bin/python -c "import xgrammar"
	.venv-xgrammar/bin/pytest tests/constraints/test_xgrammar.py

# tunix requires a training stack, of which its models, its sampler and LoRA need only these.
test-tunix: setup
	$(INSTALL) --no-deps --target $(VENV)/tunix google-tunix==0.1.7 jaxtyping wadler-lindig \
		qwix sentencepiece pillow
	PYTHONPATH=$(VENV)/tunix $(PYTEST) $(ARGS) tests/models/adapters/test_tunix*.py

# Its learners need the whole stack, so that has a venv of its own.
benchmark-tunix:
	$(MAKE) setup VENV=.venv-tunix PINS="google-tunix==0.1.7"
	.venv-tunix/bin/python benchmarks/tunix_grpo.py $(ARGS)

# Compiling for a GPU takes only JAX's plugin and ptxas. A process can compile for only one card.
# These tests read what ptxas prints, so they keep no compiled programs.
test-gpu-compile:
	$(MAKE) .venv-compile/.installed VENV=.venv-compile PINS="'jax>=0.11.2'"
	$(UV) pip install --quiet --python .venv-compile/bin/python nvidia-cuda-nvcc \
		jax-cuda13-plugin==$$(.venv-compile/bin/python -c "import jaxlib; print(jaxlib.__version__)")
	for capability in $(CAPABILITIES); do \
		CAPABILITY=$$capability JAX_PLATFORMS=cpu \
			.venv-compile/bin/pytest -n $(WORKERS) $(ARGS) tests/gpu || exit; \
	done

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/site

test-docs: setup docs
	$(PYTEST) $(ARGS) tests/docs

# The environment is made anew, since the notebooks must start from Colab's versions.
notebooks: $(TOOLS)/.installed
	$(PYTHON) -m venv --clear --without-pip .venv-colab
	$(UV) pip install --quiet --python .venv-colab/bin/python pip --requirement .ci/colab.txt
	JAX_DISABLE_MOST_OPTIMIZATIONS=$(QUICK_COMPILE) .venv-colab/bin/python .ci/run_notebooks.py $(ARGS) $(SOURCE)

# The wheel is built from the sdist, so a file that the sdist lacks is missed.
dist: $(TOOLS)/.installed
	$(UV) build --quiet --clear --python $(PYTHON)

test-release:
	.ci/run setup release long older_gpus cross interpreted

# The GPU needs no C++ library, and CUDA's packages are large, so they get a venv of their own.
gpu-check:
ifeq ($(OFFLINE),)
	@command -v nvidia-smi >/dev/null || \
		{ echo "There is no NVIDIA driver (nvidia-smi). On a CPU, try make gpu-rehearsal."; exit 1; }
	$(MAKE) .venv-$(CUDA)/.installed VENV=.venv-$(CUDA) PINS="'jax[$(CUDA)]'"
endif
	$(if $(OFFLINE),$(PYTHON),.venv-$(CUDA)/bin/python) benchmarks/gpu_check.py $(ARGS)

gpu-rehearsal: setup
	$(BIN)/python benchmarks/gpu_check.py --rehearse --seconds 1800 $(ARGS)

demo: export PROMPT := $(DEMO_PROMPT)
demo: setup
	$(BIN)/specjax generate --compare $(ARGS) "$$PROMPT"

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# $(call compile,FOLDER,OPTIONS,TARGETS) brings those targets in FOLDER, or the library, up to date.
define compile
	@test -f $(1)/build.ninja || $(CMAKE) -S custom_calls -B $(1) -G Ninja $(2) \
		-DPython_EXECUTABLE="$(CURDIR)/$(TOOLS)/bin/python"
	@$(CMAKE) --build $(1) --target $(or $(3),specjax)
endef

# CMake runs here and not under pip, which would rebuild every file and hide a compile error.
ifneq ($(shell command -v $(firstword $(CXX))),)
library: $(LIBRARY)

$(LIBRARY): $(shell find custom_calls) $(TOOLS)/.installed
	$(call compile,build/release,-DCMAKE_BUILD_TYPE=Release)
	@$(CMAKE) --install build/release --prefix "$(CURDIR)"
	@touch $@
else
library:
	@echo "There is no C++ compiler ($(CXX)), so the library is not built."
endif

# The sanitized library stays out of the package, since it aborts an ordinary Python.
# ASan must be loaded first, and needs libstdc++ by then to intercept jaxlib's exceptions.
# Its allocator slows XLA's compiler severalfold, so compile less and record less.
test-sanitized: $(INSTALLED) $(TOOLS)/.installed
	$(call compile,build/sanitize,-DSPECJAX_SANITIZE=ON)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
	UBSAN_OPTIONS=print_stacktrace=1 SPECJAX_LIBRARY_DIR="$(CURDIR)/build/sanitize" \
	$(PYTEST) $(PARALLEL) --capture=sys -k "not xla] and not xla-" $(ARGS) $(KERNEL_TESTS) \
		$(WITHOUT_KERNELS:%=--ignore tests/%.py) \
		tests/backends/test_library.py::test_library_is_sanitized_exactly_under_asan

# For x86-64 Linux with clang, g++-aarch64-linux-gnu and qemu-user.
CROSS := -DCMAKE_BUILD_TYPE=Release -DSPECJAX_DRIVER=ON
ARM := $(CROSS) -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64
CLANG := -DCMAKE_CXX_COMPILER=clang++
test-cross: setup
	$(call compile,build/cross/x86-clang,$(CROSS) $(CLANG),specjax driver)
	$(call compile,build/cross/arm-gcc,$(ARM) -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++,driver)
	$(call compile,build/cross/arm-clang,$(ARM) $(CLANG) -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu,driver)
	SPECJAX_LIBRARY_DIR="$(CURDIR)/build/cross/x86-clang" $(PYTEST) -k "not xla" $(ARGS) \
		tests/cross tests/nn/test_model_kernels.py

$(INSTALLED): pyproject.toml $(TOOLS)/.installed
	test -x $(BIN)/python || $(PYTHON) -m venv --without-pip $(VENV)
	$(INSTALL) --editable ".[dev]" $(PINS) \
		--config-settings wheel.cmake=false --config-settings editable.mode=inplace
	@touch $@

$(VENV)/.docs: $(INSTALLED)
	$(INSTALL) --requirement pyproject.toml --extra docs
	@touch $@

# The library is built on the headers that pyproject.toml pins, whichever jax the tests run on.
$(TOOLS)/.installed: pyproject.toml
	test -x $(TOOLS)/bin/pip || $(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet "uv>=0.11"
	$(UV) pip install --quiet --python $(TOOLS)/bin/python --no-deps cmake ninja \
		$$(grep -o 'jaxlib==[0-9.]*' $<)
	@touch $@

clean:
	rm -rf build dist $(VENV) $(LIBRARY)
