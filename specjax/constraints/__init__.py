"""Output that must match a regular expression, a JSON schema or a grammar."""

from specjax._grammar.automaton import Automaton
from specjax._grammar.matcher import Grammar
from specjax.constraints._compile import grammar, json_schema, regex, tool_call
from specjax.constraints._xgrammar import xgrammar_bitmask

__all__ = [
    "Automaton",
    "Grammar",
    "grammar",
    "json_schema",
    "regex",
    "tool_call",
    "xgrammar_bitmask",
]
