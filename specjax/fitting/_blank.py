"""A new head's checkpoint: read by the ordinary loader, trained, and written out again."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from specjax._checkpoint.config import Config
from specjax._checkpoint.reader import Reader
from specjax._checkpoint.weight_loaders import Matrix, Vector, parts
from specjax._nn.linear import Linear
from specjax.drafters import DFlash, Eagle3, Mtp
from specjax.drafters._pretrained import AnyHead, read_head
from specjax.drafters._source import SharedEmbeddings, Source

_OUTPUT = "lm_head.weight"
_DFLASH_LAYERS = 2


class Blank:
    """A checkpoint that makes up whatever tensor it is asked for.

    Attributes:
        head: float32, on `xla`. Its embedding and its output matrix are the target's, and stay so.
        trained: the arrays of `head` that training may change.
    """

    name, gguf = "the new head", None

    def __init__(
        self,
        kind: type,
        target: Any,
        taps: tuple[int, ...],
        depth: int,
        token_ids: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._rng, self._tensors = rng, dict[str, np.ndarray]()
        config, shared = target.config, SharedEmbeddings.of(target)
        assert shared.output is not None
        vectors = np.asarray(shared.output.columns(jax.device_put(token_ids)), np.float32)
        if kind is Eagle3:
            self._saved = _eagle3(config, taps, len(token_ids))
            self._tensors[_OUTPUT] = vectors
            self._tensors["d2t"] = token_ids.astype(np.int64) - np.arange(len(token_ids))
            self._tensors["t2d"] = np.isin(np.arange(config.vocab_size), token_ids)
            self.tensor("midlayer.hidden_norm.weight", (config.hidden_size,))  # SpecForge's prefix
            output = None
        else:
            self._saved = _dflash(config, taps, depth) if kind is DFlash else _mtp(config)
            output = Linear(jax.device_put(vectors), None, config.hidden_size, len(vectors), False)
        if kind is Mtp:
            self.tensor("mtp.fc.weight", (config.hidden_size, 2 * config.hidden_size))
        reader = Reader(self, np.float32, "xla")  # type: ignore[arg-type]
        shared = dataclasses.replace(shared, output=output)
        self.head: AnyHead = read_head(Source(reader, self._saved, shared))
        self._loaders = {
            i: loader
            for i, loader in enumerate(reader.sources(self.head).loaders)
            if loader is not None and _OUTPUT not in loader.shapes
        }
        self.trained = {i: parts(self.head)[0][i] for i in self._loaders}

    @property
    def tensor_names(self) -> frozenset[str]:
        return frozenset(self._tensors)

    def tensor(self, name: str, shape: Sequence[int]) -> np.ndarray:
        if name not in self._tensors:
            if len(shape) == 1:  # Qwen3.5 stores a norm's scale less 1
                values = np.full(shape, not name.startswith("mtp."))
            else:
                values = self._rng.normal(0, 0.5 * shape[1] ** -0.5, shape)
            self._tensors[name] = values.astype(np.float32)
        return self._tensors[name].copy()

    stored = tensor

    def save(self, trained: dict[int, Any], folder: Path) -> None:
        """Undoes what reading did: matrices that were joined, and channels that were reordered."""
        for i, loader in self._loaders.items():
            if isinstance(loader, Matrix):
                self._split_matrix(loader, "weight", trained[i].matrix)
                if loader.bias:
                    self._split_matrix(loader, "bias", trained[i].bias)
            else:
                assert isinstance(loader, Vector)  # `fit_head` makes no experts
                values = np.asarray(trained[i]) - loader.offset
                self._tensors[loader.name][loader.rows.picks[0]] = values
        safetensors.numpy.save_file(self._tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self._saved, indent=2) + "\n")

    def _split_matrix(self, loader: Matrix, kind: str, joined: jax.Array) -> None:
        ends = np.cumsum([spec.local for spec in loader.sizes])
        pieces = np.split(np.asarray(joined), ends[:-1])
        for name, spec, piece in zip(loader.names, loader.sizes, pieces, strict=True):
            self._tensors[f"{name}.{kind}"][spec.picks[0]] = piece


def with_trained(head: AnyHead, trained: dict[int, Any]) -> AnyHead:
    pieces, structure = parts(head)
    return structure.unflatten(trained.get(i, piece) for i, piece in enumerate(pieces))


def _layers(config: Config, count: int) -> dict[str, Any]:
    """The config of `count` layers as large as the target's."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": count,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_context,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }


def _eagle3(config: Config, taps: tuple[int, ...], columns: int) -> dict[str, Any]:
    return _layers(config, 1) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": columns,
        "fc_norm": True,  # a deep layer's state may be a hundred times an early one's
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]},
    }


def _dflash(config: Config, taps: tuple[int, ...], depth: int) -> dict[str, Any]:
    return _layers(config, _DFLASH_LAYERS) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "block_size": depth + 1,
        "num_target_layers": config.layers,
        "dflash_config": {
            "target_layer_ids": [tap - 1 for tap in taps],
            "mask_token_id": config.vocab_size - 1,
        },
    }


def _mtp(config: Config) -> dict[str, Any]:
    """Only what tells the format and the target. The layer's sizes are the target's."""
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "mtp_num_hidden_layers": 1,
    }
