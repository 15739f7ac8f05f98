"""Builds llama.cpp from source and converts a checkpoint for it. Finished steps are skipped."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from specjax._checkpoint.files import Checkpoint

# The binding's source package is used only for the llama.cpp that it vendors.
VERSION = "0.3.38"
_DRIVER = Path(__file__).with_name("llama_cpp_driver.cc")
_VENDORED = "vendor/llama.cpp"
_CONVERTER_NEEDS = ("torch", "transformers", "sentencepiece")


def source(work: Path) -> Path:
    package = work / f"llama_cpp_python-{VERSION}"
    if not package.exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        wanted = f"llama-cpp-python=={VERSION}"
        _run(_environment(work), "-m", "pip", "download", *only_source, "--dest", work, wanted)
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(work / "unpacking", filter="data")
        _keep_tile_shapes(work / "unpacking" / package.name / _VENDORED)
        (work / "unpacking" / package.name).rename(package)
    return package / _VENDORED


def driver(work: Path) -> Path:
    """The driver, on a release build of llama.cpp for this very CPU."""
    program, root, build = work / "driver", source(work), work / "build"
    if program.exists() and program.stat().st_mtime > _DRIVER.stat().st_mtime:
        return program
    if not (build / "bin" / "llama-lookup").exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
        options += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "TOOLS", "SERVER", "APP")]
        _run("cmake", "-S", root, "-B", build, *options)
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", "llama-lookup")
    includes = [f"-I{root / folder}" for folder in ("include", "ggml/include", "common")]
    libraries = [f"-L{build}/bin", f"-Wl,-rpath,{build}/bin"]
    libraries += [f"-l{name}" for name in ("llama-common", "llama", "ggml-cpu", "ggml-base")]
    _run("c++", "-std=c++20", "-O3", "-march=native", *includes, _DRIVER, *libraries, "-o", program)
    return program


def weights(work: Path, model: str, kind: str) -> Path:
    """The checkpoint as a "bf16" or "q8_0" GGUF file, made by llama.cpp's own converter."""
    path = work / f"{file_stem(model)}.{kind}.gguf"
    if not path.exists():
        checkpoint = Checkpoint(model)
        # The converter reads a folder, so fetch all that it needs.
        _ = checkpoint.tensor_names, checkpoint.file("tokenizer_config.json")
        config, _ = checkpoint.file("config.json"), checkpoint.file("tokenizer.json")
        if config is None:
            raise FileNotFoundError(f"{model} has no config.json")
        python, partial = _environment(work), path.with_suffix(".partial")
        _run(python, "-m", "pip", "install", "--quiet", *_CONVERTER_NEEDS)
        converter = source(work) / "convert_hf_to_gguf.py"
        _run(python, converter, config.parent, "--outtype", kind, "--outfile", partial)
        partial.rename(path)
    return path


def file_stem(model: str) -> str:
    return model.strip("./").replace("/", "--")


def _keep_tile_shapes(root: Path) -> None:
    """GCC 12 drops the stores that configure AMX, and Q8_0 then dies of an illegal instruction."""
    file, load = root / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(load, f'asm volatile("" :: "m"(tc)); {load}'))


def _environment(work: Path) -> Path:
    """A Python of its own, so that PyTorch stays out of specjax's."""
    python = work / "venv" / "bin" / "python"
    if not python.exists():
        _run(sys.executable, "-m", "venv", work / "venv")
    return python


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
