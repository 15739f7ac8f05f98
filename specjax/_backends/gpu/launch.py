"""Runs a kernel body once for each of a number of programs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from specjax._backends.gpu import lanes, support


@dataclasses.dataclass(frozen=True)
class Padded:
    """A result whose rows the kernel sees as whole vectors, so that one store fills each."""

    shape: tuple[int, ...]
    dtype: Any = jnp.int32


def padded(array: jax.Array, fill: Any = -1) -> jax.Array:
    """Pads the last axis to whole vectors, so that one load reads it. Bool becomes int8."""
    array, size = array.astype(_vector_type(array.dtype)), array.shape[-1]
    widths = [(0, 0)] * (array.ndim - 1) + [(0, lanes.rounded(size) - size)]
    return jnp.pad(array, widths, constant_values=jnp.asarray(fill, array.dtype))


def launch(
    body: Callable[..., None], programs: int, inputs: tuple[Any, ...], outputs: tuple[Any, ...]
) -> Any:
    """Calls `body(program, *inputs, *outputs)` with a ref for each leaf, and returns the outputs.

    A ref holds one entry of -1 in place of an empty axis.

    Args:
        outputs: an array is updated in place. A `ShapeDtypeStruct` or a `Padded` starts
            uninitialised, so the programs must fill it.
    """
    leaves, structure = jax.tree.flatten(outputs)
    fresh = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
    updated = {i: leaf for i, leaf in enumerate(leaves) if i not in fresh}
    if programs == 0 or not any(math.prod(leaf.shape) for leaf in leaves):
        blank = {i: jnp.zeros(leaf.shape, leaf.dtype) for i, leaf in fresh.items()}
        return jax.tree.unflatten(structure, _in_order(updated | blank))

    def program(inputs: Any, updated: Any, fresh: Any) -> None:
        with jax.enable_x64(False):
            refs = jax.tree.unflatten(structure, _in_order(updated | fresh))
            body(jax.lax.axis_index("program"), *inputs, *refs)

    @jax.custom_batching.sequential_vmap
    def run(inputs: Any, updated: Any) -> Any:
        refs = jax.tree.map(jax.new_ref, updated)
        results = _kernel(program, programs, _name(body), jax.tree.map(_buffer_shape, fresh))
        return results(inputs, refs) | {i: jax.freeze(ref) for i, ref in refs.items()}

    results = _in_order(run(*jax.tree.map(_make_non_empty, (inputs, updated))))
    return jax.tree.unflatten(structure, map(_crop, results, leaves))


def _kernel(program: Callable[..., None], programs: int, name: str, results: Any) -> Any:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    kernel = plgpu.kernel(
        program,
        out_type=(results,),
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name,
        # Only these semantics put a barrier before and after every store.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=support.interpreter(),
    )
    return lambda *operands: kernel(*operands)[0]


def _name(body: Any) -> str:
    while isinstance(body, functools.partial):
        body = body.func
    return f"specjax_{body.__name__.strip('_<>')}"


def _in_order(leaves: dict[int, Any]) -> list[Any]:
    return [leaves[i] for i in range(len(leaves))]


def _vector_type(dtype: Any) -> Any:
    """Mosaic loads and stores bool only as scalars."""
    return jnp.int8 if jnp.dtype(dtype) == jnp.bool_ else dtype


def _make_non_empty(array: jax.Array) -> jax.Array:
    if array.size:
        return array
    return jnp.full([max(size, 1) for size in array.shape], -1, array.dtype)


def _buffer_shape(result: Padded | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = [max(size, 1) for size in result.shape]
    if not isinstance(result, Padded):
        return jax.ShapeDtypeStruct(shape, result.dtype)
    shape[-1] = lanes.rounded(shape[-1])
    return jax.ShapeDtypeStruct(shape, _vector_type(result.dtype))


def _crop(array: jax.Array, wanted: Any) -> jax.Array:
    return array[tuple(slice(size) for size in wanted.shape)].astype(wanted.dtype)
