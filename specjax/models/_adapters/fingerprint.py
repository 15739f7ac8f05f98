"""Tells whether two functions compute the same thing, so that wrapping again reuses a program."""

import collections
import dataclasses
import dis
import functools
import hashlib
import itertools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_LOADS_A_NAME = re.compile("LOAD_.*(GLOBALS?|NAME|DEREF)")
_LOAD_A_PART = "LOAD_ATTR", "LOAD_METHOD"
_DEEPEST_OBJECT = 3  # Beyond it, objects such as a logger would lead to much of the process.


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


def _fingerprint(value: Any, within: tuple[int, ...], objects: int = 0) -> Any:
    if id(value) in within:
        return "itself", within.index(id(value))
    if (parts := _parts(value)) is not None:
        return type(value), *(_fingerprint(part, (*within, id(value)), objects) for part in parts)
    if objects < _DEEPEST_OBJECT and (attributes := _attributes(value)):
        return _Identity(value), _fingerprint(attributes, (*within, id(value)), objects + 1)
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


def _parts(value: Any) -> list[Any] | None:
    """What `value` is made of, or None if it is compared as a whole."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType):  # such as a dict's `get`
        return [value.__qualname__, value.__self__]
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()]
    if isinstance(value, set):
        return [frozenset(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        # Compare a library's function by identity. A notebook's may use a redefined global.
        if "<" not in value.__qualname__ and value.__module__ != "__main__":
            return None
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _free_variables(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, dict):  # whose keys a pytree would have to sort
        return [*value, *value.values()]
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, dict))
    return None if len(leaves) == 1 and leaves[0] is value else [structure, *leaves]


def _attributes(value: Any) -> dict[str, Any]:
    """The data of a mutable object or a class, with that of its base classes."""
    mutable = type(value).__hash__ in (None, object.__hash__, type.__hash__)
    if not mutable or isinstance(value, types.ModuleType | types.FunctionType | jax.Array):
        return {}
    owners = value.__mro__ if isinstance(value, type) else (value, *type(value).__mro__)
    found = dict(collections.ChainMap(*(dict(getattr(x, "__dict__", {})) for x in owners)))
    for name, member in found.items():
        if isinstance(member, types.MemberDescriptorType):  # from `__slots__`
            found[name] = getattr(value, name, None)
    return {name: member for name, member in found.items() if not name.startswith("__")}


def _free_variables(function: types.FunctionType) -> dict[str, Any]:
    """What `function` reads from outside itself.

    Of `state.apply_fn` that is the attribute alone, since a training state holds the weights too.
    """
    scope = collections.ChainMap(dict(_closure(function)), function.__globals__)
    steps, named = list(_instructions(function.__code__)), {}
    for i, step in enumerate(steps):
        if _LOADS_A_NAME.fullmatch(step.opname) and step.argval in scope:
            name, value = step.argval, scope[step.argval]
            if steps[i + 1].opname == "COPY" and steps[i + 2].opname == "LOAD_ATTR":
                value = _Identity(value)  # `calls.count += 1`, which is there for its side effect
            for then in itertools.takewhile(lambda x: x.opname in _LOAD_A_PART, steps[i + 1 :]):
                if isinstance(value, jax.Array | np.ndarray):  # whose `.T` is a new one each time
                    break
                try:
                    name, value = f"{name}.{then.argval}", getattr(value, then.argval)
                except Exception:  # The function may never get here, or will raise it itself.
                    break
            named[name] = value
    return named


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # a variable that is assigned later
            yield name, _Identity(cell)
