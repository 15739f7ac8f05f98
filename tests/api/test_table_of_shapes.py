"""docs/operations.md gives the shapes of every operation, for readers who do not build the site."""

import inspect
import re
from pathlib import Path

import pytest

from specjax import ops, sglang

PAGE = Path(__file__).parents[2] / "docs/operations.md"
LINKS = "retrive_index retrive_next_token retrive_next_sibling"


def rows_of(module):
    """By name, the words in the second column of the module's table."""
    table = PAGE.read_text(encoding="utf-8").partition(f"| In `{module.__name__}` |")[2]
    rows = {}
    for line in table.partition("\n\n")[0].splitlines()[2:]:
        _, names, takes, *_ = line.replace("the links", LINKS).split("|")
        rows |= {name: set(re.findall(r"\w+", takes)) for name in re.findall(r"\w+", names)}
    return rows


@pytest.mark.parametrize("module", [ops, sglang], ids=lambda module: module.__name__)
def test_the_table_has_every_operation_with_its_positional_arguments(module):
    rows = rows_of(module)
    assert set(rows) == set(module.__all__)
    for name, words in rows.items():
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        assert {each.name for each in parameters if each.kind != each.KEYWORD_ONLY} <= words, name
