"""From a pattern or a schema to an automaton over a model's tokens."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from specjax._grammar.automaton import Automaton, forcing
from specjax.constraints import _pattern
from specjax.constraints._byte_automaton import determinize

_EXTRA = ("outlines_core", "jsonschema", "tokenizers")


def regex(
    pattern: str, name: str | os.PathLike[str], *, force: bool = False, revision: str | None = None
) -> Automaton:
    r"""An automaton for outputs that match `pattern` as a whole.

    Args:
        pattern: in the syntax of Python's `re`, without lookaround, backreferences or `\b`.
            `\d`, `\w` and `\s` write only ASCII.
        name: the model's hub id or folder. Only its tokenizer is read.
        force: allow just one tokenization of any text that the pattern fixes, so that
            jump-forward tokens are never rejected. This can change the output.
        revision: on the hub, a branch, a tag or a commit.
    """
    _require_extra()
    return _compile(_pattern.whole_text(pattern), name, revision, force)


def json_schema(
    schema: Mapping[str, Any] | str,
    name: str | os.PathLike[str],
    *,
    force: bool = False,
    revision: str | None = None,
) -> Automaton:
    """An automaton for JSON that is valid under `schema`, spaced as `json.dumps` spaces it.

    A keyword that it cannot enforce is refused. An output is complete only if its status is `EOS`.

    Args:
        schema: a JSON Schema (draft 2020-12), as a dict or as JSON text.
        name: the model's hub id or folder. Only its tokenizer is read.
        force: as for `regex`.
        revision: likewise.
    """
    _require_extra()
    from specjax.constraints._schema import schema_pattern

    return _compile(schema_pattern(schema), name, revision, force)


def _compile(
    pattern: str, name: str | os.PathLike[str], revision: str | None, force: bool
) -> Automaton:
    from specjax.constraints._lift import lift
    from specjax.constraints._vocabulary import read_vocabulary

    vocabulary = read_vocabulary(name, revision)
    automaton = lift(determinize(pattern), vocabulary)
    return forcing(automaton) if force else automaton


def _require_extra() -> None:
    for name in _EXTRA:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"compiling a constraint needs {name}: install specjax's [constraints] extra",
                name=name,
            )
