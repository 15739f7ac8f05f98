"""A model's GGUF file, or the parts of a split one, on this machine or on the hub."""

import re
from pathlib import Path
from typing import Any

from specjax._checkpoint.gguf import tokenizer
from specjax._checkpoint.gguf.header import read_header
from specjax._checkpoint.gguf.metadata import Metadata, rope_scaling
from specjax._checkpoint.hub import Repository

# How llama.cpp's gguf-split names the parts. Only the first has the metadata.
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_NOT_MODELS = "mmproj", "mtp-"  # a vision tower or a draft head, published beside a model
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


class GgufFile:
    """`path` is the file, or any part of a split one."""

    def __init__(self, path: Path) -> None:
        paths = [path.with_name(name) for name in _parts(path.name)]
        for part in (path, *paths):
            if not part.is_file():
                whole = "" if part == path else f", which belongs with {path.name}"
                raise FileNotFoundError(f"there is no file {part}{whole}")
        self.path, headers = paths[0], [read_header(part) for part in paths]
        self.tensors = {name: each for header in headers for name, each in header.tensors.items()}
        self._values = values = headers[0].metadata
        if (stated := values.get("split.count") or 1) != len(paths):
            raise ValueError(
                f"{self.path} is one of {stated} parts, which must be in one folder and keep"
                " names that end like -00001-of-00002.gguf"
            )
        if values.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise ValueError(f"the parts of {self.path} do not belong together")

    def metadata(self, prefix: str) -> Metadata:
        return Metadata(self._values, prefix)

    @property
    def architecture(self) -> str:
        return str(self._values.get("general.architecture"))

    def json(self, filename: str) -> dict[str, Any] | None:
        """What a folder's file of that name would hold. `model.py` has the whole config."""
        try:
            match filename:
                case "config.json":
                    context = self._values.get(f"{self.architecture}.context_length")
                    return {
                        "model_type": self.architecture,
                        "max_position_embeddings": context,
                        "rope_scaling": rope_scaling(self.metadata(f"{self.architecture}.")),
                    }
                case "generation_config.json":
                    eos = {"eos_token_id": tokenizer.eos_token_ids(self.metadata("tokenizer."))}
                    return eos | _sampling(self.metadata("general.sampling."))
                case "tokenizer.json":
                    return tokenizer.tokenizer_json(self.metadata("tokenizer.ggml."))
                case "tokenizer_config.json":
                    return tokenizer.tokenizer_config(self.metadata("tokenizer."))
        except ValueError as error:
            raise ValueError(f"cannot load {self.path}: {error}") from None
        return None


def _sampling(metadata: Metadata) -> dict[str, Any]:
    """The converter copies these from generation_config.json, but not `do_sample`."""
    keys = _SAMPLING | {key: key for key in ("top_k", "top_p", "min_p")}
    values = {name: metadata.get(key, int | float, None) for name, key in keys.items()}
    return values | {"do_sample": any(values[key] for key in ("temperature", "top_k", "top_p"))}


def download(repository: Repository, name: str, tag: str) -> Path:
    """The file that `tag` names, with all its parts. The hub is not asked about a cached one."""
    found = _matching(repository.cached_files(), tag)
    if not found:
        files = repository.files()
        if not (found := _matching(files, tag)):
            models = ", ".join(_first_parts(files)) or "no GGUF file"
            raise FileNotFoundError(f"there is no {name}: the repository has {models}")
    if found[1:]:
        raise ValueError(f"{name} could be {' or '.join(found)}: put one of these after the colon")
    return [repository.fetch(part) for part in _parts(found[0])][0]  # noqa: RUF015 (fetches all)


def _matching(files: set[str], tag: str) -> list[str]:
    """`tag` is a file's name, or the quantization that the name ends with, in either case."""
    if tag in files:
        return [tag]
    ending = re.compile(rf"(.*[-._/])?{re.escape(tag)}(-00001-of-\d{{5}})?\.gguf", re.IGNORECASE)
    return [file for file in _first_parts(files) if ending.fullmatch(file)]


def _first_parts(files: set[str]) -> list[str]:
    models = (file for file in files if file.endswith(".gguf"))
    return sorted({_parts(f)[0] for f in models if not Path(f).name.startswith(_NOT_MODELS)})


def _parts(filename: str) -> list[str]:
    match = _PART.fullmatch(filename)
    if match is None or not int(match[3]):
        return [filename]
    return [f"{match[1]}-{i + 1:05}-of-{match[3]}.gguf" for i in range(int(match[3]))]
