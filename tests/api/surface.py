"""Describes what is public: `python tests/api/surface.py > tests/api/public.txt`.

A name is public if it is in a module's `__all__`. On a class, what is documented is public: the
fields under `Attributes:`, the methods and properties with a docstring, the members of its
protocol, and the constructor unless the docstring says "Get one from". Annotations are left out,
since each version of Python and JAX prints them differently.
"""

import argparse
import enum
import importlib
import inspect
import pkgutil
import re
from typing import Protocol

import specjax
from specjax._cli import _arguments

HEADER = """\
# What is public in specjax, as tests/api/surface.py prints it.
# After a release it may gain names and optional arguments, but nothing here changes or goes.
"""
PROTOCOLS = {specjax.Target: "init_cache", specjax.Drafter: "propose"}  # and what tells each


def modules():
    found = pkgutil.iter_modules(specjax.__path__, "specjax.")
    names = sorted(module.name for module in found if "._" not in module.name)
    return [specjax, *map(importlib.import_module, names)]


def exported(module):
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def listed(section, docstring):
    """The names in a section of a docstring, such as "Args"."""
    body = re.search(rf"^{section}:\n((?: .*\n?)+)", inspect.cleandoc(docstring or ""), re.M)
    return re.findall(r"^    (\w+):", body[1], re.M) if body else []


def has_constructor(cls):
    made_elsewhere = "Get one from" in " ".join(cls.__doc__.split())
    return not (made_elsewhere or cls in PROTOCOLS or issubclass(cls, enum.Enum))


def attributes(cls):
    return sorted({name for base in _bases(cls) for name in listed("Attributes", base.__doc__)})


def methods(cls):
    """By name, the functions behind its documented methods and properties, less a protocol's."""
    shared = {name for protocol in _protocols(cls) for name in vars(protocol)}
    if Protocol not in cls.__bases__:  # which restates an optional member in order to promise it
        shared |= {name for protocol in _protocols(cls) for name in attributes(protocol)}
    found = {}
    for name in sorted(name for name in dir(cls) if name[0] != "_" and name not in shared):
        versions = [_function(vars(base)[name]) for base in _bases(cls) if name in vars(base)]
        if any(inspect.isfunction(version) and version.__doc__ for version in versions):
            found[name] = versions[0]
    return found


def describe():
    lines = []
    for module in modules():
        lines += ["", f"[{module.__name__}]"]
        for name, value in exported(module).items():
            lines += _class(name, value) if inspect.isclass(value) else _call(name, value)
    return HEADER + "\n".join([*lines, *_command()]) + "\n"


def _protocols(cls):
    return [kind for kind, method in PROTOCOLS.items() if kind is not cls and hasattr(cls, method)]


def _bases(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("specjax.")]
    return [base for base in ours if base not in _protocols(cls)]


def _function(member):
    """What a property, a cached property or a class method wraps."""
    inner = (getattr(member, name, None) for name in ("fget", "func", "__func__"))
    return next(filter(None, inner), member)


def _class(name, cls):
    kinds = [protocol.__name__ for protocol in _protocols(cls)]
    kinds += [kind.__name__ for kind in (tuple, enum.IntEnum) if issubclass(cls, kind)]
    kinds += ["Iterator"] * hasattr(cls, "__next__")
    lines = _call("__init__", cls) if has_constructor(cls) else []
    if issubclass(cls, enum.Enum):
        lines += [f"{member.name} = {member.value}" for member in cls]
    called = {
        member: function
        for member, function in methods(cls).items()
        if callable(getattr(cls, member))
    }
    lines += sorted(f".{member}" for member in {*attributes(cls), *methods(cls)} - set(called))
    lines += [line for member, function in called.items() for line in _call(member, function)]
    title = f"class {name}({', '.join(kinds)})" if kinds else f"class {name}"
    return [title, *(f"    {line}" for line in lines)]


def _call(name, function):
    """On one line if it is short, else with a line for each parameter, for the sake of diffs."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    if len(line := f"{name}{bare}") <= 96:
        return [line]
    parts = re.split(r", (?=[*/]|[a-z_]\w*[=,)])", str(bare))
    parts[0], parts[-1] = parts[0][1:], parts[-1][:-1]
    return [f"{name}(", *(f"    {part}," for part in parts), ")"]


def _command():
    for title, parser in _parsers("specjax", _arguments.parser()):
        yield from ("", f"[$ {title}]")
        for action in parser._actions:
            words = list(action.option_strings)
            if action.nargs != 0:
                words.append(action.metavar or action.dest.upper())
                words += [f"= {action.default}"] * (action.default not in (None, []))
            yield " ".join(words) + " (required)" * action.required


def _parsers(title, parser):
    yield title, parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from ((f"{title} {name}", sub) for name, sub in action.choices.items())


if __name__ == "__main__":
    print(describe(), end="")
