"""From a pattern, a schema or a grammar to a constraint over a model's tokens."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specjax._grammar.automaton import Automaton, NoAutomaton, after_thinking, forcing
from specjax._grammar.matcher import Grammar
from specjax.constraints import _pattern
from specjax.constraints._budget import Budget
from specjax.constraints._byte_automaton import AmbiguousLength, determinize
from specjax.constraints._expression import Expression

if TYPE_CHECKING:
    from specjax.constraints._vocabulary import Vocabulary

_EXTRA = ("llguidance", "referencing", "tokenizers")
# Of a grammar. Reading GBNF takes a time that grows with the square of its lines.
_MAX_CHARACTERS, _MAX_LINES = 1 << 18, 1 << 12


def regex(
    pattern: str, name: str | os.PathLike[str], *, force: bool = False, revision: str | None = None
) -> Automaton | Grammar:
    r"""A constraint for outputs that match `pattern` as a whole.

    It is an automaton, unless that would be too large.

    Args:
        pattern: in the syntax of Python's `re`, without lookaround, backreferences or `\b`.
            `\d`, `\w` and `\s` write only ASCII.
        name: the model's hub id, folder or GGUF file. Only its tokenizer is read.
        force: allow just one tokenization of any text that the pattern fixes, so that
            jump-forward tokens are never rejected. This can change the output.
        revision: on the hub, a branch, a tag or a commit.
    """
    _require_extra()
    from specjax.constraints import _llguidance
    from specjax.constraints._vocabulary import read_vocabulary

    expression, vocabulary = _pattern.whole_text(pattern, Budget()), read_vocabulary(name, revision)
    try:
        return _automaton(lambda budget, counted: expression, vocabulary, force)
    except NoAutomaton as why:
        text = _llguidance.regex_grammar(expression)
        return _llguidance.from_text(text, vocabulary, force, str(why))


def json_schema(
    schema: Any,
    name: str | os.PathLike[str],
    *,
    force: bool = False,
    revision: str | None = None,
    on_host: bool = False,
) -> Automaton | Grammar:
    """A constraint for JSON that is valid under `schema`, spaced as `json.dumps` spaces it.

    It is an automaton, unless the schema is recursive or too large for one. A keyword that cannot
    be enforced is refused. An output is complete only if its status is `EOS`.

    Args:
        schema: a JSON Schema of draft 4 or later, as a dict or as JSON text; or a pydantic model.
        name: as for `regex`, and so are `force` and `revision`.
        on_host: make no automaton. A server wants that, since a larger automaton than any before
            has `generate_many` compile its programs again.
    """
    _require_extra()
    from specjax.constraints import _llguidance
    from specjax.constraints._json import is_any_json, json_expression
    from specjax.constraints._schema import schema_shapes
    from specjax.constraints._vocabulary import read_vocabulary

    shapes, vocabulary = schema_shapes(schema), read_vocabulary(name, revision)

    def to_grammar(why: object) -> Grammar:
        text = f"start: {_llguidance.json_rule(shapes)}"
        return _llguidance.from_text(text, vocabulary, force, str(why))

    if on_host:
        return to_grammar("on_host is set")
    try:
        automaton = _automaton(
            lambda budget, counted: json_expression(shapes, budget, counted=counted),
            vocabulary,
            force,
        )
    except NoAutomaton as why:
        return to_grammar(why)
    if is_any_json(shapes):
        return dataclasses.replace(automaton, unbounded=to_grammar("JSON may nest to any depth"))
    return automaton


def grammar(
    text: str, name: str | os.PathLike[str], *, force: bool = False, revision: str | None = None
) -> Grammar:
    """A constraint for outputs that a context-free grammar derives. It is matched on the host.

    Args:
        text: in llama.cpp's GBNF, from `root ::=`; or in llguidance's Lark syntax, from `start:`.
        name: as for `regex`, and so are `force` and `revision`.
    """
    _require_extra()
    from specjax.constraints import _llguidance
    from specjax.constraints._vocabulary import read_vocabulary

    if not isinstance(text, str):
        raise TypeError(f"the grammar must be a str, got {type(text).__name__}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > _MAX_CHARACTERS or text.count("\n") > _MAX_LINES:
        raise ValueError(
            f"a grammar may have at most {_MAX_CHARACTERS:,} characters and {_MAX_LINES:,} lines"
        )
    return _llguidance.from_text(text, read_vocabulary(name, revision), force, "it is a grammar")


def tool_call(
    tools: Sequence[Mapping[str, Any]],
    name: str | os.PathLike[str],
    *,
    required: bool = True,
    parallel: bool = True,
    answer_schema: Any = None,
    revision: str | None = None,
) -> Grammar:
    """A constraint for calls to these tools, in the model's format, with valid arguments.

    It is matched on the host. To force one tool, give only that one here and all in the prompt.

    Args:
        tools: as for `text.generate`. Their parameters are read as `json_schema` reads a schema.
        name: as for `regex`, and so is `revision`.
        required: if false, the model may answer in text, with or without calls after it.
        parallel: whether there may be more than one call.
        answer_schema: where no call is required, the schema that an answer must fit instead.
    """
    _require_extra()
    from specjax.constraints import _llguidance
    from specjax.constraints._tool_call import tool_grammar
    from specjax.constraints._vocabulary import read_vocabulary
    from specjax.text._messages import tool_schemas

    if not (schemas := tool_schemas(tools)):
        raise ValueError("tools must hold at least one function, got none")
    if required and answer_schema is not None:
        raise ValueError("answer_schema needs required=False; a required call leaves no answer")
    vocabulary = read_vocabulary(name, revision)
    text = tool_grammar(vocabulary.tokenizer, schemas, required, parallel, answer_schema)
    return _llguidance.from_text(text, vocabulary, False, "it is a tool call")


def _automaton(
    translate: Callable[[Budget, bool], Expression], vocabulary: "Vocabulary", force: bool
) -> Automaton:
    from specjax.constraints._lift import lift

    budget = Budget()
    try:
        try:
            source = determinize(translate(budget, True), budget)
        except AmbiguousLength:
            source = determinize(translate(budget, False), budget)
    except RecursionError:
        raise NoAutomaton("it nests too deeply") from None
    automaton = lift(source, vocabulary, Budget())
    automaton = forcing(automaton) if force else automaton
    return after_thinking(automaton, vocabulary.thinking) if vocabulary.thinking else automaton


def _require_extra() -> None:
    for name in _EXTRA:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(
                f"compiling a constraint needs {name}: install specjax's [constraints] extra",
                name=name,
            )
