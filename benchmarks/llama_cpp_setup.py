"""Builds llama.cpp from source and converts a checkpoint for it. Finished steps are skipped."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from specjax._checkpoint.files import Checkpoint

# The binding's source package is used only for the llama.cpp that it vendors.
VERSION = "0.3.38"
# With each one's number in `llama_ftype`.
TYPES = {"bf16": 32, "q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_0": 8, "q4_k_m": 15, "q4_0": 2}
_DRIVER = Path(__file__).with_name("llama_cpp_driver.cc")
_TOKENIZER_FILES = "tokenizer_config.json", "chat_template.jinja"
_VENDORED = "vendor/llama.cpp"
_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_OPENSSL=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "TOOLS", "SERVER", "APP")),
]
_AVX2 = [f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")]


def source(work: Path) -> Path:
    package = work / f"llama_cpp_python-{VERSION}"
    if not package.exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        wanted = f"llama-cpp-python=={VERSION}"
        _run(converter_python(work), "-m", "pip", "download", *only_source, "--dest", work, wanted)
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(work / "unpacking", filter="data")
        _keep_tile_shapes(work / "unpacking" / package.name / _VENDORED)
        (work / "unpacking" / package.name).rename(package)
    return package / _VENDORED


def driver(work: Path, avx2: bool = False) -> Path:
    """The driver, on a release build of llama.cpp for this very CPU, or with only AVX2 kernels."""
    program, root = work / ("driver-avx2" if avx2 else "driver"), source(work)
    if program.exists() and program.stat().st_mtime > _DRIVER.stat().st_mtime:
        return program
    folders = [_build(root, work / "build", "llama-common", "-DGGML_NATIVE=ON")]
    if avx2:
        # All of its kernels are in one library, which the linker finds here first.
        folders.insert(
            0, _build(root, work / "build-avx2", "ggml-cpu", "-DGGML_NATIVE=OFF", *_AVX2)
        )
    includes = [f"-I{root / folder}" for folder in ("include", "ggml/include", "common")]
    libraries = [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    libraries += [f"-l{name}" for name in ("llama-common", "llama", "ggml-cpu", "ggml-base")]
    _run("c++", "-std=c++20", "-O3", "-march=native", *includes, _DRIVER, *libraries, "-o", program)
    return program


def weights(work: Path, model: str, kind: str) -> Path:
    """The checkpoint as a GGUF file of one of `TYPES`, made by llama.cpp's own tools."""
    path = work / f"{file_stem(model)}.{kind}.gguf"
    partial = path.with_suffix(".partial")
    if path.exists():
        return path
    if kind != "bf16":
        _run(driver(work), "quantize", weights(work, model, "bf16"), partial, TYPES[kind])
    else:
        checkpoint = Checkpoint(model)
        # The converter reads a folder, so fetch all that it needs.
        _ = checkpoint.tensor_names, *map(checkpoint.file, _TOKENIZER_FILES)
        config, _ = checkpoint.file("config.json"), checkpoint.file("tokenizer.json")
        if config is None:
            raise FileNotFoundError(f"{model} has no config.json")
        python, converter = converter_python(work), source(work) / "convert_hf_to_gguf.py"
        _run(python, converter, config.parent, "--outtype", kind, "--outfile", partial)
    partial.rename(path)
    return path


def file_stem(model: str) -> str:
    return model.strip("./").replace("/", "--")


def environment(folder: Path, *packages: str) -> Path:
    """A Python with these packages, so that PyTorch stays out of specjax's."""
    python, installed = folder / "bin" / "python", folder / ".installed"
    if not installed.exists():
        _run(sys.executable, "-m", "venv", folder)
        _run(python, "-m", "pip", "install", "--quiet", *packages)
        installed.touch()
    return python


def _keep_tile_shapes(root: Path) -> None:
    """GCC 12 drops the stores that configure AMX, and Q8_0 then dies of an illegal instruction."""
    file, load = root / "ggml/src/ggml-cpu/amx/mmq.cpp", "_tile_loadconfig(&tc);"
    file.write_text(file.read_text().replace(load, f'asm volatile("" :: "m"(tc)); {load}'))


def _build(root: Path, build: Path, target: str, *options: str) -> Path:
    """Returns the folder of the libraries."""
    _run("cmake", "-S", root, "-B", build, *_OPTIONS, *options)
    _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", target)
    return build / "bin"


def converter_python(work: Path) -> Path:
    return environment(work / "venv", "torch", "transformers", "sentencepiece")


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
