"""A host-side record of rounds."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax._nn.delta_net import DeltaCache
from specjax._nn.kv_cache import KvCache
from specjax._sharding.mesh import mesh_of
from specjax._state.outputs import Info
from specjax._state.state import State
from specjax._util.checks import is_traced
from specjax.debug import _file

View = Callable[[Any], Any]


class Trace:
    """The rounds of one generation, copied to the host.

    Args:
        cache: whether to record committed KV entries too. True reads the built-in models' cache;
            for another, give a function from the cache to an array [B, layers, slots, ...].
        recurrent: a function from the cache to its recurrent state, [B, layers, ...].

    Attributes:
        text: int32 [B, L], prompt and output as of the last round, then -1.
        rounds: a dict of NumPy arrays for each round; docs/debugging.md lists the keys.
    """

    def __init__(self, *, cache: bool | View = False, recurrent: View | None = None) -> None:
        if not (isinstance(cache, bool) or callable(cache)):
            raise TypeError(f"cache must be a bool or a function, got {type(cache).__name__}")
        if not (recurrent is None or callable(recurrent)):
            raise TypeError(f"recurrent must be a function, got {type(recurrent).__name__}")
        self.text = np.zeros((0, 0), np.int32)
        self.rounds: list[_file.Round] = []
        self._cache = _built_in_kv if cache is True else cache or None
        self._recurrent = recurrent
        self._last_kv: np.ndarray | None = None

    def record(self, state: State, info: Info) -> None:
        """Adds the round that returned `state` and `info`. The state may be donated afterwards."""
        if not (isinstance(state, State) and isinstance(info, Info)):
            got = f"{type(state).__name__} and {type(info).__name__}"
            raise TypeError(f"record takes the State and the Info that a step returns, got {got}")
        if is_traced((state, info)):
            raise TypeError("record copies to the host, so it cannot be called under jit")
        fields = {
            "tree_tokens": info.tree.tokens,
            "tree_parents": info.tree.parents,
            "tree_valid": info.tree.valid,
            "tokens": info.tokens,
            "path": info.path,
            "count": info.count,
            "logits": info.logits,
            "own_token": info.own_token,
            "status": state.status,
            "lengths": state.lengths,
            "committed": state.progress.committed,
        }
        entry = {name: np.array(value, _file.FIELDS[name][0]) for name, value in fields.items()}
        text = np.array(state.text)[:, : entry["lengths"].max()].copy()
        if self.rounds and not _continues(text, self.text):
            raise ValueError("state does not continue the recorded text: use a Trace for each run")
        if self._recurrent is not None:
            entry["recurrent"] = _flatten("recurrent", self._recurrent(state.cache), len(text))
        if self._cache is not None:
            entry |= self._changed_entries(self._cache(state.cache), entry["committed"])
        built_in = self._cache is _built_in_kv and self._recurrent is None
        if built_in and (parts := _find_parts(state.cache, DeltaCache)):
            layers = np.stack([part.state.memory for part in parts], 1)
            entry["recurrent"] = _flatten("recurrent", layers, len(text))
        self.text = text
        self.rounds.append(entry)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. If that fails, whatever was at `path` stays as it was."""
        _file.write(Path(path), self.text, self.rounds)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Reads what `save` wrote, in this version of specjax or an earlier one."""
        trace = cls()
        trace.text, trace.rounds = _file.read(Path(path))
        return trace

    def _changed_entries(self, view: Any, committed: np.ndarray) -> _file.Round:
        """The KV entries committed since the last record, and older ones that changed."""
        entries = _flatten("cache", view, len(committed), int(committed.max())).swapaxes(1, 2)
        slot = np.arange(entries.shape[1])
        changed = slot < committed[:, None]
        if self._last_kv is not None:
            known = self._last_kv.shape[1]
            # As bits, so that a NaN equals itself.
            same = (entries[:, :known].view(np.int32) == self._last_kv.view(np.int32)).all((2, 3))
            changed[:, :known] &= ~same | (slot[:known] >= self.rounds[-1]["committed"][:, None])
        self._last_kv = entries
        return {"cache": entries[changed], "cache_index": np.argwhere(changed).astype(np.int32)}


def _built_in_kv(cache: Any) -> np.ndarray:
    if mesh_of(cache) is not None:
        raise ValueError("cache=True reads a cache on one device, and this one is on a mesh")
    if parts := _find_parts(cache, KvCache):
        if any(part.table is not None or part.window is not None for part in parts):
            raise ValueError("cache=True reads a dense cache, and this one has pages or a window")
        cache = np.concatenate([part.stacked() for part in parts], 1)
    shape: tuple[int, ...] = getattr(cache, "shape", ())
    if len(shape) != 6 or shape[2] != 2:
        raise ValueError(
            "cache=True reads a [B, layers, 2, kv_heads, slots, D] array, got "
            f"{list(shape) or type(cache).__name__}: give a function to [B, layers, slots, ...]"
        )
    return np.moveaxis(np.asarray(cache), 4, 2)


def _find_parts(cache: Any, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(cache, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def _flatten(name: str, view: Any, batch: int, slots: int | None = None) -> np.ndarray:
    """A float32 copy with one axis of features: [B, layers, F], or [B, layers, slots, F]."""
    array = np.asarray(view)
    axes = [f"B={batch}", "layers"] + ([] if slots is None else [f"slots>={slots}"])
    rank = len(axes)
    if array.ndim < rank or len(array) != batch or (slots and array.shape[2] < slots):
        raise ValueError(
            f"{name} must return an array [{', '.join(axes)}, ...], got {list(array.shape)}"
        )
    if slots is not None:
        array = array[:, :, :slots]
    features = int(np.prod(array.shape[rank:]))
    return np.array(array, np.float32, order="C").reshape(*array.shape[:rank], features)


def _continues(text: np.ndarray, earlier: np.ndarray) -> bool:
    text = text[:, : earlier.shape[1]]
    return text.shape == earlier.shape and bool(((text == earlier) | (earlier < 0)).all())
