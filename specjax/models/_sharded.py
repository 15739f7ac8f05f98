"""A built-in model on a mesh."""

from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from specjax._capabilities import TargetCapabilities
from specjax._protocols import Block, Output
from specjax._sharding.mesh import OnMesh, PerDevice, local_batch, per_shard
from specjax._sharding.shard_spec import DATA
from specjax._util.checks import static_int
from specjax._util.records import record


@record
class Sharded(OnMesh):
    """A `Target` with the attributes of the model in `tree`.

    The round takes that model out and runs it on each device. The methods here are for loops that
    call a target themselves, and give every device the whole batch's logits.
    """

    @classmethod
    def of(cls, model: Any, mesh: Mesh) -> "Sharded":
        specs = (getattr(leaf.sharding, "spec", PartitionSpec()) for leaf in jax.tree.leaves(model))
        return cls(model, mesh, tuple(specs))

    def __getattr__(self, name: str) -> Any:
        if name == "tree" or (name.startswith("_") and name not in TargetCapabilities.declared()):
            raise AttributeError(name)
        return getattr(self.tree, name)

    def init_cache(self, batch: int, slots: int) -> Any:
        return _init_cache(self, self.mesh, local_batch(batch, self.mesh), slots)

    def forward(self, cache: Any, block: Block) -> tuple[Output, Any]:
        return _forward(self, self.mesh, cache, block)

    def commit(self, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
        return _commit(self, self.mesh, cache, block, path, count)

    @property
    def reserve(self) -> Any:
        if TargetCapabilities(self.tree).reserve is None:
            return None
        return lambda cache, slots: _reserve(self, self.mesh, cache, jax.numpy.asarray(slots))

    def paged(self, *, pages: int, page_size: int = 16) -> "Sharded":
        """Devices along "data" share out the pages, rounded up; each serves its own requests."""
        each = -(-static_int("pages", pages, 1) // self.mesh.shape.get(DATA, 1))
        return Sharded(self.tree.paged(pages=each, page_size=page_size), self.mesh, self.specs)


@per_shard(static=("mesh", "batch", "slots"))
def _init_cache(target: Any, mesh: Mesh, batch: int, slots: int) -> Any:
    return PerDevice.of(target.init_cache(batch, slots), mesh)


@per_shard(static=("mesh",), gather=True)
def _forward(target: Any, mesh: Mesh, cache: Any, block: Block) -> tuple[Output, Any]:
    output, cache = target.forward(cache, block)
    return output, PerDevice.of(cache, mesh)


@per_shard(static=("mesh",))
def _commit(
    target: Any, mesh: Mesh, cache: Any, block: Block, path: jax.Array, count: jax.Array
) -> Any:
    return PerDevice.of(target.commit(cache, block, path, count), mesh)


@per_shard(static=("mesh",), gather=True)
def _reserve(target: Any, mesh: Mesh, cache: Any, slots: jax.Array) -> tuple[Any, jax.Array]:
    cache, granted = target.reserve(cache, slots)
    return PerDevice.of(cache, mesh), granted
