"""The Jinja that transformers gives a chat template, with limits on time and memory.

A template comes with a checkpoint, so it is untrusted code. jinja2's sandbox keeps it from Python's
internals, but lets it loop for ever.
"""

import json
import time
from collections.abc import Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes

_LONGEST_TEXT = 1 << 27  # characters; several times the longest context of any model
_LARGEST_NUMBER = 1 << 16  # bits
_DEADLINE = "_deadline"


class TemplateTimeout(ValueError):
    """The template ran out of time, as one that loops for ever does."""


class Template:
    """A compiled template.

    Attributes:
        source: its text.
        variables: the names that it reads.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        environment = _Environment()
        try:
            tree = environment.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            _insert_checks(tree)
            tree.set_environment(environment)
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from error
        except (RecursionError, SyntaxError) as error:  # Python compiles what jinja2 makes of it.
            raise ValueError(f"the chat template cannot be compiled: {error}") from None

    def render(self, variables: Mapping[str, Any], seconds: float) -> str:
        """Raises `ValueError` if the template fails, or takes more than `seconds` of CPU time."""
        pieces, length = [], 0
        deadline = {_DEADLINE: time.thread_time() + seconds}
        try:
            for piece in self._compiled.generate({**variables, **deadline}):
                pieces.append(piece)
                _check_length(length := length + len(piece))
        except TimeoutError:
            message = f"the chat template was still running after {seconds:.0f} s"
            raise TemplateTimeout(message) from None
        except Exception as error:  # A template can raise whatever Python's operators can.
            raise ValueError(f"the chat template refused the messages: {error}") from error
        return "".join(pieces)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters.update(tojson=_to_json, within_limits=_within_limits)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        """These two can fill the memory in one step, so their results are sized beforehand."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _LARGEST_NUMBER:
                raise OverflowError("it makes too large a number")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, Sized) and isinstance(count, int):
                _check_length(len(sequence) * count)
        return super().call_binop(context, operator, left, right)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _insert_checks(tree: nodes.Template) -> None:
    """Checks the limits at each turn of a loop, call of a macro and assignment."""

    def checked(value: Any) -> nodes.Filter:
        return nodes.Filter(value, "within_limits", [], [], None, None, lineno=value.lineno)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block, nodes.Assign))):
        if isinstance(node, nodes.Assign):
            node.node = checked(node.node)
        else:
            check = checked(nodes.Const(None, lineno=node.lineno))
            node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))  # type: ignore[attr-defined]


@jinja2.pass_context
def _within_limits(context: jinja2.runtime.Context, value: Any) -> Any:
    if time.thread_time() > context[_DEADLINE]:
        raise TimeoutError
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


def _check_length(length: int) -> None:
    if length > _LONGEST_TEXT:
        raise OverflowError(f"it makes a text of more than {_LONGEST_TEXT:,} characters")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # jinja2's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
