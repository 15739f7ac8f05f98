"""A head's checkpoint beside the target that it is to serve, and what the head takes from each."""

import dataclasses
from collections.abc import Callable, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets, ops
from specjax._backends.dispatch import Implementation
from specjax._capabilities import TargetCapabilities
from specjax._checkpoint.config import Config
from specjax._checkpoint.families import FAMILIES, parse
from specjax._checkpoint.families.experts import WITHOUT_EXPERTS
from specjax._checkpoint.reader import Reader
from specjax._nn.linear import Linear
from specjax._protocols import Target
from specjax._util.checks import INT32, static_int
from specjax.drafters._head import check_target_size


@dataclasses.dataclass(frozen=True)
class SharedEmbeddings:
    """What a head shares with its target, and the sizes it is checked against. None if unstated."""

    vocab_size: int
    layers: int | None
    embedding: Linear | None
    output: Linear | None  # its embedding, if it has no other
    config: Config | None  # a built-in model's

    @classmethod
    def of(cls, target: Target) -> "SharedEmbeddings":
        _targets.require_target("target", target)
        stated = TargetCapabilities(target)
        embedding, head = _as_linear(stated.embedding), _as_linear(stated.head)
        layers = stated.layers
        if not isinstance(layers, int):
            layers = len(layers) if isinstance(layers, Sized) else None
        config = stated.config if isinstance(stated.config, Config) else None
        return cls(_targets.vocab_size(target), layers, embedding, head or embedding, config)

    @property
    def matrix(self) -> Linear | None:
        """Either matrix, for the hidden size, dtype and implementation that they have in common."""
        return self.embedding or self.output

    @property
    def dtype(self) -> Any:
        """None if the head's own checkpoint is to decide."""
        return None if self.matrix is None else self.matrix.dtype

    @property
    def implementation(self) -> Implementation:
        if self.matrix is None:
            return None
        return "ffi" if self.matrix.packed else "xla"


@dataclasses.dataclass(frozen=True)
class Source:
    """`saved` is the checkpoint's config.json, and what is `given_` overrules it."""

    reader: Reader
    saved: dict[str, Any]
    target: SharedEmbeddings
    given_taps: tuple[int, ...] | None = None
    given_norm_output: str | None = None

    def has(self, tensor: str) -> bool:
        return tensor in self.reader.checkpoint.tensor_names

    def locate(self, module: str) -> str:
        """Its stored name. Some trainers put all but the output matrix under "model."."""
        names = self.reader.checkpoint.tensor_names
        nested = any(name.startswith(f"model.{module}.") for name in names)
        return f"model.{module}" if nested else module

    def config(self, values: dict[str, Any], family: str) -> Config:
        """Of the head's layers. In every family, `layer_types` alone says which have a window."""
        plain = dict.fromkeys(("architectures", "layer_types", "sliding_window"))
        # A head's config is often a copy of its target's, but its layers never have experts.
        plain |= WITHOUT_EXPERTS
        config = parse(values | plain | {"model_type": family}, {})
        if values.get("layer_types") is None:
            return config
        known = {"num_hidden_layers": config.layers, "max_position_embeddings": INT32.max}
        sliding = FAMILIES["qwen3"].windows(values | known)
        return dataclasses.replace(config, windows=sliding)

    def check_sizes(self, *, hidden_size: int, vocab_size: int, layers: int | None = None) -> None:
        """What the target does not state is checked when the head first runs."""
        if self.target.matrix is not None:
            check_target_size("hidden size", hidden_size, self.target.matrix.inputs)
        check_target_size("vocabulary", vocab_size, self.target.vocab_size)
        if layers is not None and self.target.layers is not None:
            check_target_size("number of layers", layers, self.target.layers)

    def taps(
        self,
        stated: tuple[int, ...] | None,
        default: Callable[[int], tuple[int, ...]] | None = None,
    ) -> tuple[int, ...]:
        """`default` is given the target's number of layers."""
        taps, layers = stated, self.target.layers
        if self.given_taps is not None:
            taps = self.given_taps
            if stated is not None and len(taps) != len(stated):
                raise ValueError(f"the head reads {len(stated)} taps, but {len(taps)} were given")
        if taps is None:
            if default is None:
                raise ValueError("it names no taps: give taps=")
            if layers is None:
                raise ValueError("it names no taps, and the target states no `layers`: give taps=")
            taps = default(layers)
        if layers is not None and not all(0 <= tap <= layers for tap in taps):
            raise ValueError(
                f"the head reads the hidden states {taps}, but this target's go from 0 to {layers}"
            )
        return taps

    def matrix(self, name: str, config: Config, size: int, shared: Linear | None) -> Linear:
        """The head's own embedding or output matrix, of `size` tokens, or else the target's."""
        if self.has(f"{self.locate(name)}.weight"):
            return self.reader.matrix("", [self.locate(name)], config.hidden_size, size)
        return validate_shared(name, config, shared if size == config.vocab_size else None)

    def token_ids(self, columns: int, vocab_size: int) -> jax.Array | None:
        """The target's id for each of the head's `columns` logits; None if they agree."""
        name = "model.d2t" if self.has("model.d2t") else "d2t"
        if columns == vocab_size and not self.has(name):
            return None
        offsets = self.reader.tensor(name, columns)
        if not np.issubdtype(offsets.dtype, np.integer):
            raise ValueError(f"d2t must hold int32 or int64 offsets, got {offsets.dtype}")
        ids = np.asarray(ops.direct_map(offsets, vocab_size))
        if len(np.unique(ids)) < columns:
            raise ValueError("d2t must map each draft id to a token of its own, but two share one")
        return jax.device_put(ids)


def validate_shared(name: str, config: Config, shared: Linear | None) -> Linear:
    if shared is None:
        raise ValueError(f"it has no {name}.weight of its own, and the target has none to share")
    check_target_size("hidden size", config.hidden_size, shared.inputs)
    if shared.outputs != config.vocab_size:
        raise ValueError(
            f"it has no {name}.weight of its own, and the target's has {shared.outputs} rows"
            f" for a vocabulary of {config.vocab_size}"
        )
    return shared


def parse_taps(taps: Any) -> tuple[int, ...]:
    if not isinstance(taps, list | tuple) or not taps:
        raise TypeError(f"taps must be a list or tuple of one or more integers, got {taps!r}")
    return tuple(static_int("each of taps", tap, 0) for tap in taps)


def parse_layer_ids(values: dict[str, Any], key: str, first: int) -> tuple[int, ...] | None:
    """The taps under `key`, in a format whose number 0 is the tap `first`."""
    numbers = values.get(key)
    if numbers is None:
        return None
    if not (isinstance(numbers, list) and numbers and all(type(n) is int for n in numbers)):
        raise ValueError(f"{key} must be a list of integers, got {numbers!r}")
    return tuple(number + first for number in numbers)


def _as_linear(value: Any) -> Linear | None:
    """A built-in model's, or any target's array [V, H]."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 2:
        return Linear(jnp.asarray(value), None, value.shape[1], value.shape[0], False)
    return value if isinstance(value, Linear) else None
