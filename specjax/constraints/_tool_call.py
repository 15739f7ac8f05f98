"""A grammar, in llguidance's Lark syntax, for tool calls as a model's family writes them."""

import json
from collections.abc import Mapping
from typing import Any

from specjax.constraints import _llguidance
from specjax.constraints._json import json_text
from specjax.constraints._schema import schema_shapes
from specjax.constraints._shapes import Anything, Location, Object, Shapes, String, Values
from specjax.text import _tool_formats as formats
from specjax.text._tokenizer import Tokenizer

_CALL_ID = "[A-Za-z0-9]{9}"  # Mistral's models may write one. It is not kept.
_END_OF_VALUE = "\n</parameter>\n"


def tool_grammar(
    tokenizer: Tokenizer,
    schemas: Mapping[str, Any],
    required: bool,
    parallel: bool,
    answer_schema: Any,
) -> str:
    writer = _Writer(tokenizer)
    form = writer.form
    call = writer.rule(" | ".join(writer.call(name, schema) for name, schema in schemas.items()))
    opening = writer.marker(form.opening)
    is_list = form is formats.MISTRAL_LIST
    between = '", "' if is_list else f'"\\n" {opening}' if form.closing else opening
    # Llama's template takes one call a turn.
    rest = f"{call} ({between} {call})*" if parallel and form is not formats.LLAMA else call
    rest = f'(" [" | "[") {rest} "]"' if is_list else rest

    if required:
        start = f"{opening} {rest}"
    elif answer_schema is not None:
        start = f"{opening} {rest} | {writer.json(schema_shapes(answer_schema))}"
    elif form.must_come_first:
        text = writer.terminal(rf"/(?s:.+)/ & ~/\s*{_llguidance.regex_of(form.opening)}(?s:.*)/")
        start = f"{text}? | {opening} {rest}"
    else:
        text = writer.terminal(f"/(?s:.+)/ & {_without(form.opening)}")
        if tokenizer._added.get(form.opening) in tokenizer._special:
            lead = f"{text}? {opening}"
        else:  # The lexer never goes back, so text and an opening in text are one lexeme.
            lead = writer.terminal(f"{text}? {_literal(form.opening)}")
        start = f"{text}? | {lead} {rest}"
    return "\n".join([f"start: {start}", *writer.definitions])


class _Writer:
    """Its methods give a piece of a rule, and add the definitions that the piece refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.form, self._tokenizer = tokenizer._tool_format(), tokenizer
        self.definitions: list[str] = []

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, shapes: Shapes) -> str:
        return self.rule(_llguidance.json_rule(shapes))

    def marker(self, text: str) -> str:
        """Its own token where there is one, since the model has never seen it spelt out."""
        token = self._tokenizer._added.get(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def call(self, name: str, schema: Any) -> str:
        """What follows the format's opening."""
        try:
            shapes = _argument_shapes(schema)
            is_xml = self.form is formats.QWEN_XML
            arguments = self._xml_arguments(shapes) if is_xml else self.json(shapes)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the parameters of {name}: {error}") from None
        named, closing = f'"name": {json_text(name)}, ', self.marker(self.form.closing)
        match self.form:
            case formats.HERMES:
                head = _literal(f'\n{{{named}"arguments": ')
                return f'{head} {arguments} "}}\\n" {closing}'
            case formats.QWEN_XML:
                head = _literal(f"\n<function={name}>\n")
                return f'{head} {arguments} "</function>\\n" {closing}'
            case formats.MISTRAL_LIST:
                head = _literal(f'{{{named}"arguments": ')
                return f'{head} {arguments} /(, "id": "{_CALL_ID}")?\\}}/'
            case formats.MISTRAL:
                call_id = f"({self.marker('[CALL_ID]')} /{_CALL_ID}/)?"
                return f"{_literal(name)} {call_id} {self.marker('[ARGS]')} {arguments}"
        return " ".join([_literal(f'{named}"parameters": '), arguments, '"}"'])

    def _xml_arguments(self, shapes: Shapes) -> str:
        choices = []
        for of in next(iter(shapes.values())):
            if not isinstance(of, Object):
                raise ValueError("in this model's format, they cannot be an 'enum' or a 'const'")
            if of.least > len(of.required) or (of.most is not None and of.most < len(of.members)):
                raise ValueError("in this model's format, their number cannot be bounded")
            members = [
                f"({self._xml_member(name, location, shapes)}){'' if name in of.required else '?'}"
                for name, location in of.members.items()
            ]
            choices.append(" ".join(members) or '""')
        return self.rule(" | ".join(choices))

    def _xml_member(self, name: str, location: Location, shapes: Shapes) -> str:
        """A string is written bare, and any other value as JSON."""
        if ">" in name or "\n" in name or not name:
            raise ValueError(f"in this model's format, none can be named {name!r}")
        bare, others, end = [], [], _literal(_END_OF_VALUE)
        for shape in shapes[location]:
            match shape:
                case Anything():
                    bare.append("/(?s:.*)/")
                case String(patterns, least, most):
                    length = f"/(?s:.){{{least},{'' if most is None else most}}}/"
                    each = (f"/{_llguidance.regex_of(pattern)}/" for pattern in patterns)
                    bare.append(" & ".join([length, *each]))
                case Values(values):
                    texts = (v if isinstance(v, str) else json_text(v) for v in values)
                    bare += (f"/{_llguidance.regex_of(text)}/" for text in texts)
                case _:
                    others.append(shape)
        choices = []
        if bare:
            value = " | ".join(f"({choice})" for choice in bare)
            choices.append(self.terminal(f"(({value}) & {_without(_END_OF_VALUE.strip())}) {end}"))
        if others:
            choices.append(f"{self.rule(_llguidance.json_rule(shapes, others))} {end}")
        opening = _literal(f"<parameter={name}>\n")
        return f"{opening} ({' | '.join(choices)})"

    def _define(self, kind: str, body: str) -> str:
        name = f"{kind}_{len(self.definitions)}"
        self.definitions.append(f"{name}: {body}")
        return name


def _argument_shapes(schema: Any) -> Shapes:
    if not isinstance(schema, Mapping):
        raise ValueError(f"they must be a JSON schema, got {schema!r:.60}")
    # As in OpenAI's API, a function that describes no parameters takes none.
    shapes = schema_shapes({"type": "object", **(schema or {"properties": {}})})
    for shape in next(iter(shapes.values())):
        values = shape.values if isinstance(shape, Values) else [None]
        if not (isinstance(shape, Object) or all(isinstance(value, dict) for value in values)):
            raise ValueError("their schema must be that of an object")
    return shapes


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _without(text: str) -> str:
    return f"~/(?s:.*){_llguidance.regex_of(text)}(?s:.*)/"
