"""Tells whether two functions compute the same thing, so that wrapping again reuses a program."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax


class Function:
    """A callable for a static field, which equals any other made the same way.

    To `jit`, a lambda that is evaluated twice is two functions, as is the `apply` of two equal
    Linen modules. Here they are one if their code is, and all the values that it names.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._key = function, _fingerprint(function, ())
        self._hash = hash(self._key)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return getattr(self._function, "__qualname__", type(self._function).__name__)


class _Identity:
    """Keeps its value alive, so that no other can take its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _fingerprint(value: Any, within: tuple[int, ...]) -> Any:
    if id(value) in within:
        return "itself", within.index(id(value))
    if (parts := _parts(value)) is not None:
        return type(value), *(_fingerprint(part, (*within, id(value))) for part in parts)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if it stands for itself."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        # A library's function stays as it is; a notebook's may name one that has been redefined.
        if "<" not in value.__qualname__ and value.__module__ != "__main__":
            return None
        names = sorted(value.__globals__.keys() & set(_names(value.__code__)))
        used = [*_closure(value), *(value.__globals__[name] for name in names)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *names, *used]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, dict):  # whose keys a pytree would have to sort
        return [*value, *value.values()]
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, dict))
    return None if len(leaves) == 1 and leaves[0] is value else [structure, *leaves]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _closure(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that is assigned later
            yield _Identity(cell)
