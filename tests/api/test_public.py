"""Whatever is public stays for good, so it is pinned, and none of it is public by accident."""

import dataclasses
import difflib
import inspect
import re
import tomllib
import typing
from pathlib import Path

import pytest
from api import surface

import specjax
from specjax import models
from specjax.models._decoder import Decoder
from specjax.models._sharded import Sharded

PINNED = Path(__file__).with_name("public.txt")
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in surface.modules()
    for name, value in surface.exported(module).items()
}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if name not in CLASSES} | {
    f"{name}.{member}": function
    for name, cls in CLASSES.items()
    for member, function in surface.methods(cls).items()
}
CONSTRUCTORS = {name: cls for name, cls in CLASSES.items() if surface.has_constructor(cls)}


def test_what_is_public_is_what_was_pinned():
    pinned, now = PINNED.read_text().splitlines(), surface.describe().splitlines()
    if diff := "\n".join(difflib.unified_diff(pinned, now, "pinned", "now", lineterm="")):
        advice = "If you mean to add this, run: python tests/api/surface.py > tests/api/public.txt"
        pytest.fail(f"{diff}\n\n{advice}", pytrace=False)


def test_everything_public_has_a_docstring():
    # For want of one, a dataclass or a NamedTuple makes its own from its name and its fields.
    docstrings = {name: value.__doc__ for name, value in PUBLIC.items()}
    docstrings |= {module.__name__: module.__doc__ for module in surface.modules()}
    assert not [name for name, text in docstrings.items() if not text or re.match(r"\w+\(", text)]


def test_documented_arguments_exist():
    assert not [
        f"{name}({argument}=)"
        for name, value in (FUNCTIONS | CONSTRUCTORS).items()
        for argument in surface.listed("Args", value.__doc__)
        if argument not in inspect.signature(value).parameters
    ]


def test_documented_attributes_exist():
    def fields(cls):
        declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        assigned = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())
        return {*dir(cls), *(field.name for field in declared), *assigned}

    assert not [
        f"{name}.{attribute}"
        for name, cls in CLASSES.items()
        for attribute in surface.attributes(cls)
        if cls not in surface.PROTOCOLS and attribute not in fields(cls)
    ]


def test_no_constructor_takes_an_undocumented_field():
    assert not [
        f"{name}({argument}=)"
        for name, cls in CONSTRUCTORS.items()
        for argument in inspect.signature(cls).parameters
        if not re.search(rf"`{argument}\b|\b{argument}:", cls.__doc__)
    ]


def test_what_is_returned_is_of_a_public_type():
    def classes(hint):
        inner = [cls for part in typing.get_args(hint) for cls in classes(part)]
        return [hint] if inspect.isclass(hint) else inner

    assert not [
        f"{name} -> {cls.__name__}"
        for name, function in FUNCTIONS.items()
        for cls in classes(typing.get_type_hints(function).get("return"))
        if cls.__module__.startswith("specjax.") and cls not in CLASSES.values()
    ]


def test_the_built_in_models_are_what_model_describes():
    assert not [name for name in surface.methods(models.Model) if not hasattr(Decoder, name)]
    parameters = [inspect.signature(cls.paged).parameters for cls in (Decoder, Sharded)]
    assert parameters == [inspect.signature(models.Model.paged).parameters] * 2


def test_every_public_module_loads_on_first_use():
    for module in surface.modules()[1:]:
        assert specjax.__getattr__(module.__name__.removeprefix("specjax.")) is module


def test_the_version_is_the_distributions():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert specjax.__version__ == project["version"]
