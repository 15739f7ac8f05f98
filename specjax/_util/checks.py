"""Argument checks whose messages name the argument, what was expected and what was given."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_NODES = 1024
INT32 = np.iinfo(np.int32)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def static_int(name: str, value: Any, low: int, high: int = INT32.max) -> int:
    """`value` as a Python int from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return int(value)


class Arguments:
    """Checks the arrays of one call, remembering the size of each named axis.

    A shape is written like "B N": a letter is bound by its first use, and a number is literal.
    """

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes

    def indices(self, name: str, value: Any, shape: str) -> jax.Array:
        """An integer array as int32. Values that do not fit saturate; they never wrap."""
        return jnp.asarray(self.narrowed(name, value, shape))

    def narrowed(self, name: str, value: Any, shape: str) -> Any:
        """Like `indices`, but a NumPy input stays in NumPy and is not copied to a device."""
        array = self._check_array(name, value, shape, jnp.integer, "integers")
        if array.dtype != np.int32:
            limits = np.iinfo(array.dtype)
            array = array.clip(max(limits.min, INT32.min), min(limits.max, INT32.max))
        return array.astype(np.int32)

    def flags(self, name: str, value: Any, shape: str) -> jax.Array:
        return jnp.asarray(self._check_array(name, value, shape, jnp.bool_, "booleans"))

    def floats(self, name: str, value: Any, shape: str) -> jax.Array:
        return jnp.asarray(self._check_array(name, value, shape, jnp.floating, "floats"))

    def shape(self, name: str, actual: tuple[int, ...], shape: str) -> None:
        axes = shape.split()
        wanted = [int(axis) if axis.isdigit() else self.sizes.get(axis) for axis in axes]
        described = ", ".join(
            axis if size is None or axis.isdigit() else f"{axis}={size}"
            for axis, size in zip(axes, wanted, strict=True)
        )
        if len(actual) != len(axes) or any(
            size != (int(axis) if axis.isdigit() else self.sizes.setdefault(axis, size))
            for axis, size in zip(axes, actual, strict=True)
        ):
            raise ValueError(f"{name} must have shape [{described}], got {list(actual)}")

    def _check_array(self, name: str, value: Any, shape: str, kind: Any, words: str) -> Any:
        if isinstance(value, jax.Array | np.ndarray):
            array = value
        else:
            try:
                array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
            except ValueError as error:
                raise ValueError(f"{name} must be a rectangular array of {words}") from error
            if array.size == 0:  # an empty list has no dtype of its own
                array = array.astype({jnp.integer: np.int32, jnp.bool_: bool}.get(kind, np.float32))
        if not jnp.issubdtype(array.dtype, kind):
            raise TypeError(f"{name} must hold {words}, got {array.dtype}")
        self.shape(name, array.shape, shape)
        return array


def integers(arguments: Arguments, name: str, value: Any, shape: str) -> Any:
    """Checked int32. Concrete values stay concrete, even under the caller's `jit`."""
    if isinstance(value, jax.Array) and not is_traced(value):
        value = np.asarray(value)
    return arguments.narrowed(name, value, shape)


def check_range(name: str, values: Any, low: int, high: int, what: str = "") -> None:
    """Raises for a concrete value out of range. A traced one becomes `INVALID_INPUT` later."""
    if not is_traced(values) and (bad := (values < low) | (values > high)).any():
        where = np.unravel_index(np.argmax(bad), bad.shape)
        index = "".join(f"[{i}]" for i in where)
        raise ValueError(f"{name}{index} must be {what}from {low} to {high}, got {values[where]}")


def numpy_for(value: Any) -> Any:
    return jnp if is_traced(value) else np
