"""Which rows of a stored tensor each device along a mesh's "model" axis takes."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

DATA, MODEL = "data", "model"


@dataclasses.dataclass(frozen=True, eq=False)
class ShardSpec:
    """How an axis of a tensor is sharded. `heads * 64` gives their rows; `a + b` concatenates.

    Attributes:
        size: the axis's length in the checkpoint.
        picks: int [shards, local], the indices that each shard takes, in order; -1 for zeros.
    """

    size: int
    picks: np.ndarray

    @classmethod
    def whole(cls, size: "int | ShardSpec", order: Iterable[int] | None = None) -> "ShardSpec":
        """A replicated axis: every shard takes all of it, or the indices in `order`."""
        if isinstance(size, ShardSpec):
            return size
        return cls(size, np.array([np.arange(size) if order is None else list(order)], np.int32))

    @classmethod
    def evenly(cls, size: int, shards: int) -> "ShardSpec":
        """Equal contiguous shards, padded with zeros at the end."""
        picks = np.arange(size + -size % shards, dtype=np.int32).reshape(shards, -1)
        return cls(size, np.where(picks < size, picks, -1))

    @property
    def shards(self) -> int:
        return len(self.picks)

    @property
    def local(self) -> int:
        """The axis's length on each shard."""
        return self.picks.shape[1]

    def each(self, width: int, channels: Iterable[int]) -> "ShardSpec":
        """The rows `channels`, in that order, of the `width` that each head is stored in."""
        heads = self.picks[..., None]
        rows = np.where(heads < 0, -1, heads * width + np.array(list(channels), np.int32))
        return ShardSpec(self.size * width, rows.reshape(self.shards, -1))

    def __mul__(self, width: int) -> "ShardSpec":
        return self.each(width, range(width))

    def __add__(self, other: "ShardSpec") -> "ShardSpec":
        later = np.where(other.picks < 0, -1, self.size + other.picks)
        return ShardSpec(self.size + other.size, np.hstack([self.picks, later]))

    def take(self, tensor: Any, shard: int, axis: int = 0) -> Any:
        """The shard's part of an array, or of a tensor that is read when its rows are sliced."""
        picks = self.picks[shard % self.shards]
        if picks[0] >= 0 and (np.diff(picks) == 1).all():
            if len(picks) == self.size:
                return tensor
            run = slice(picks[0], picks[-1] + 1)
            return tensor[:][:, run] if axis else tensor[run]
        part = tensor[:].take(picks, axis)
        part.swapaxes(0, axis)[picks < 0] = 0
        return part


def split_heads(heads: int, kv_heads: int, shards: int) -> tuple[ShardSpec, ShardSpec]:
    """Keeps each query head on its KV head's shard. Padding heads are zero, and add nothing."""
    if shards % kv_heads == 0 and heads % shards == 0:
        repeated = np.arange(shards, dtype=np.int32)[:, None] // (shards // kv_heads)
        return ShardSpec.evenly(heads, shards), ShardSpec(kv_heads, repeated)
    groups = ShardSpec.evenly(kv_heads, shards)
    return groups * (heads // kv_heads), groups
