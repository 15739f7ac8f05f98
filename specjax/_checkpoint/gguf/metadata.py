"""Typed access to the keys of a GGUF file, with errors that name the key."""

from typing import Any

_REQUIRED: Any = object()
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "extrapolation_factor": "yarn_ext_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}


class Metadata:
    """The keys that begin with `prefix`, such as "llama.". It records which have been read."""

    def __init__(self, values: dict[str, Any], prefix: str) -> None:
        self._values, self.prefix = values, prefix
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """`kind` is the value's type, or a union of types."""
        self._read.add(key := self.prefix + key)
        if key not in self._values:
            if default is _REQUIRED:
                raise ValueError(f"it has no {key}")
            return default
        if not isinstance(value := self._values[key], kind):
            wanted = getattr(kind, "__name__", kind)
            raise ValueError(f"{key} must be of type {wanted}, got {value!r:.60}")
        return value

    def size(self, key: str, most: int, default: Any = _REQUIRED) -> int:
        if not 1 <= (value := self.get(key, int, default)) <= most:
            raise ValueError(f"{self.prefix}{key} must be from 1 to {most} here, got {value}")
        return value

    def array(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self.get(key, list, default)
        if values and not isinstance(values[0], kind):  # an array's elements have one type
            raise ValueError(f"{self.prefix}{key} must hold {kind.__name__}, got {values[0]!r:.60}")
        return values

    def refuse_unread(self, harmless: tuple[str, ...]) -> None:
        """A key that nothing has read may change what the model computes."""
        for key, value in self._values.items():
            unread = key.startswith(self.prefix) and key not in self._read
            if unread and key.removeprefix(self.prefix) not in harmless:
                raise ValueError(f"{key!r:.80} = {value!r:.60} is not implemented")


def rope_scaling(metadata: Metadata) -> dict[str, Any] | None:
    """As in llama.cpp, a factor without a type is linear, and a factor of 0 is none."""
    kind = metadata.get("rope.scaling.type", str, "linear")
    factor = metadata.get("rope.scaling.factor", float, metadata.get("rope.scale_linear", float, 0))
    if kind == "none" or (kind == "linear" and not factor):
        return None
    stated = {name: metadata.get(f"rope.scaling.{k}", int | float, 0) for name, k in _YARN.items()}
    stated["mscale"] = 1.0 if stated["mscale_all_dim"] else 0  # the converter drops it
    truncate = metadata.get("rope.scaling.yarn_truncate", bool, True)
    rope = {"rope_type": kind, "factor": factor, "truncate": truncate}
    return rope | {key: value for key, value in stated.items() if value}
