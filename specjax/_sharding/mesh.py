"""Runs functions of the round on a mesh, each as a whole under one `shard_map`.

Inside, a device has its shard of the weights and its own requests, KV cache, drafter state and tree
budget. So the code is that for one device, and data-parallel replicas never wait for one another.
Outside, an array has one row for each request unless its field is marked with `on_mesh`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from specjax._capabilities import memory_of
from specjax._sharding.shard_spec import DATA, MODEL
from specjax._util.records import record, static

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


@record
class OnMesh:
    """A pytree whose leaves lie on a mesh as `specs` say. A device sees just its parts."""

    tree: Any
    mesh: Mesh = static()
    specs: tuple[PartitionSpec, ...] = static()

    def local(self) -> Any:
        return self.tree


@record
class PerDevice(OnMesh):
    """Each device's own version of a pytree, joined on axis 0. A new axis would cost a copy."""

    @classmethod
    def of(cls, tree: Any, mesh: Mesh) -> Any:
        tree = jax.tree.map(lambda leaf: leaf if np.ndim(leaf) else _Scalar(jnp.ravel(leaf)), tree)
        count = len(jax.tree.leaves(tree))
        return cls(tree, mesh, (_every_device(mesh),) * count) if count else tree

    def local(self) -> Any:
        def is_scalar(node: Any) -> bool:
            return isinstance(node, _Scalar)

        return jax.tree.map(lambda x: x.row[0] if is_scalar(x) else x, self.tree, is_leaf=is_scalar)

    @property
    def memory(self) -> Any:
        """Of a drafter's state."""
        return PerDevice.of(memory_of(self.tree), self.mesh)


@record
class _Scalar:
    row: jax.Array


def mesh_of(*trees: Any) -> Mesh | None:
    meshes = {node.mesh for node in jax.tree.leaves(trees, _is_on_mesh) if _is_on_mesh(node)}
    if len(meshes) > 1:
        raise ValueError(
            "target, drafter, state and memory must be on one mesh, got "
            + " and ".join(sorted(map(str, meshes)))
        )
    return next(iter(meshes), None)


def local_batch(batch: int, mesh: Mesh | None) -> int:
    """How many rows a device has, padding included."""
    return batch if mesh is None else -(-batch // mesh.shape.get(DATA, 1))


def round_robin_order(batch: int, mesh: Mesh | None) -> np.ndarray:
    """int [B]: each row's place in an order in which the devices take turns."""
    return np.argsort(np.argsort(np.arange(batch) % local_batch(batch, mesh), kind="stable"))


def per_shard(
    *, shared: tuple[str, ...] = (), static: tuple[str, ...] = (), gather: bool = False
) -> Callable[[Function], Function]:
    """Where any argument is on a mesh, has every device run the function on its part.

    Args:
        shared: arguments that have no rows, besides `target` and `drafter`; or "return".
        static: arguments that are not arrays.
        gather: whether every device is to get all rows of the result.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (mesh := mesh_of(args, kwargs)) is None:
                return function(*args, **kwargs)
            arguments = dict(signature.bind(*args, **kwargs).arguments)
            fixed = tuple((name, arguments.pop(name)) for name in static if name in arguments)
            call = _Call(function, fixed, ("target", "drafter", *shared), gather, mesh)
            return _run(call, arguments)

        return wrapper

    return decorate


def all_gather_rows(tree: T, mesh: Mesh | None) -> T:
    """Arrays with a row for each request, whole on every device."""
    return tree if mesh is None else _run(_Call(_same, (), (), True, mesh), {"tree": tree})


def all_reduce_any(flag: jax.Array) -> jax.Array:
    """Whether `flag` is true for any device's requests. It synchronizes the devices."""
    if DATA not in jax.sharding.get_abstract_mesh().manual_axes:
        return flag
    return jax.lax.psum(flag.astype(jnp.int32), DATA) > 0


def broadcast_from_rank_0(target: Any, tree: T) -> T:
    """The first version of `tree` among the devices that share the target's heads.

    They must all run the same drafts, and a drafter may not repeat itself exactly: on a GPU, chance
    decides between two writes to one place in a table.
    """
    parts = jax.tree.leaves(target, lambda node: hasattr(node, "row_parallel_axis"))
    if not any(getattr(part, "row_parallel_axis", None) for part in parts):
        return tree
    first = jax.lax.axis_index(MODEL) == 0
    sums = jax.lax.psum(jax.tree.map(lambda leaf: jnp.where(first, leaf, 0), tree), MODEL)
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), sums, tree)


def has_rows(tree: Any) -> list[bool]:
    """For each leaf, false if its field's mark says that the requests share it."""
    return [isinstance(place, _Rows) for place in _leaf_specs(tree, {"shared": False})]


def to_host(tree: Any) -> Any:
    """`jax.device_get`, also of arrays that span processes, which must then all call it."""

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated:
            return leaf
        return resharder(NamedSharding(leaf.sharding.mesh, PartitionSpec()))(leaf)  # type: ignore[attr-defined]

    return jax.device_get(jax.tree.map(whole, tree))


@functools.cache
def resharder(sharding: jax.sharding.Sharding) -> Any:
    """A program that gives an array this sharding, on the devices that it has already."""
    return jax.jit(_same, out_shardings=sharding)


def _same(tree: T) -> T:
    return tree


class _Call(NamedTuple):
    function: Callable[..., Any]
    fixed: tuple[tuple[str, Any], ...]
    shared: tuple[str, ...]
    gather: bool
    mesh: Mesh


class _Rows(NamedTuple):
    """The spec of an array with a row for each request. `padding` fills the rows that are added."""

    padding: int


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, arguments: dict[str, Any]) -> Any:
    mesh, (leaves, structure) = call.mesh, jax.tree.flatten(arguments)
    places = [
        place
        for name in sorted(arguments)
        for place in _leaf_specs(arguments[name], {"shared": name in call.shared})
    ]
    batch, shards = _batch(leaves, places), mesh.shape.get(DATA, 1)
    # JAX cannot shard rows unevenly. Those of such a batch are padded here, and whole outside.
    uneven = batch % shards != 0
    gathers = uneven or (call.gather and shards > 1)
    rows_in = PartitionSpec() if uneven or shards == 1 else PartitionSpec(DATA)
    rows_out = PartitionSpec() if gathers else rows_in
    in_specs = [rows_in if isinstance(place, _Rows) else place for place in places]
    out_specs = [PartitionSpec(), rows_out, _every_device(mesh)]
    out_structure: Any = None

    def on_device(*leaves: jax.Array) -> list[dict[int, jax.Array]]:
        nonlocal out_structure
        if uneven:
            leaves = tuple(_local_rows(*pair, mesh) for pair in zip(leaves, places, strict=True))
        local = jax.tree.map(_local, jax.tree.unflatten(structure, leaves), is_leaf=_is_on_mesh)
        output = _wrap_per_device(call.function(**local, **dict(call.fixed)), mesh)
        # `shard_map` needs `out_specs` before the result is traced, so group its leaves by spec.
        outputs, out_structure = jax.tree.flatten(output)
        groups: list[dict[int, jax.Array]] = [{} for _ in out_specs]
        _, with_rows, _ = groups
        for i, place in enumerate(_leaf_specs(output, {"shared": "return" in call.shared})):
            if not isinstance(place, _Rows):
                groups[out_specs.index(place)][i] = outputs[i]
            elif gathers:
                with_rows[i] = jax.lax.all_gather(outputs[i], DATA, tiled=True)[:batch]
            else:
                with_rows[i] = outputs[i]
        return groups

    if all(kind == AxisType.Explicit for kind in mesh.axis_types):
        leaves = jax.reshard(leaves, [NamedSharding(mesh, spec) for spec in in_specs])
    groups = jax.shard_map(
        on_device, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
    )(*leaves)
    by_index = {i: leaf for group in groups for i, leaf in group.items()}
    return out_structure.unflatten([by_index[i] for i in range(len(by_index))])


def _leaf_specs(node: Any, marks: Any) -> Iterator[PartitionSpec | _Rows]:
    """How each leaf is sharded. `marks` are the `on_mesh` marks of the fields above it."""
    if _is_on_mesh(node):
        yield from node.specs
    elif not jax.tree_util.all_leaves([node]):
        for child, own in _children(node)[0]:
            yield from _leaf_specs(child, {**marks, **own})
    elif marks["shared"] or np.ndim(node) in (0, marks.get("shared_at_rank")):
        yield PartitionSpec()
    else:
        yield _Rows(marks.get("padding", 0))


def _wrap_per_device(node: Any, mesh: Mesh) -> Any:
    """Wraps in `PerDevice` each field that is marked with `on_mesh(per_device=True)`."""
    if _is_on_mesh(node) or jax.tree_util.all_leaves([node]):
        return node
    children, structure = _children(node)
    return structure.unflatten(
        PerDevice.of(child, mesh) if marks.get("per_device") else _wrap_per_device(child, mesh)
        for child, marks in children
    )


def _children(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Each with the metadata of its field, if `node` is a record."""
    children, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    marks: dict[str, Any] = {field.name: field.metadata for field in fields}
    pairs = [(child, marks.get(getattr(key, "name", ""), {})) for (key,), child in children]
    return pairs, structure


def _batch(leaves: list[Any], places: list[PartitionSpec | _Rows]) -> int:
    pairs = zip(leaves, places, strict=True)
    sizes = {len(leaf) for leaf, place in pairs if isinstance(place, _Rows)}
    if len(sizes) > 1:
        raise ValueError(f"all arrays must have a row for each request, got {sorted(sizes)} rows")
    return next(iter(sizes), 0)


def _local_rows(leaf: jax.Array, place: PartitionSpec | _Rows, mesh: Mesh) -> jax.Array:
    if not isinstance(place, _Rows):
        return leaf
    count = local_batch(len(leaf), mesh)
    rows = jax.lax.axis_index(DATA) * count + jnp.arange(count, dtype=jnp.int32)
    return leaf.at[rows].get(mode="fill", fill_value=place.padding)


def _every_device(mesh: Mesh) -> PartitionSpec:
    # JAX puts Explicit axes first, and would move the caches about to get any other order.
    return PartitionSpec((*mesh.explicit_axes, *mesh.auto_axes))


def _is_on_mesh(node: Any) -> bool:
    return isinstance(node, OnMesh)


def _local(node: Any) -> Any:
    return node.local() if _is_on_mesh(node) else node
