"""Output that must match a regular expression, a JSON schema or an XGrammar grammar."""

from specjax._grammar.automaton import Automaton
from specjax.constraints._compile import json_schema, regex
from specjax.constraints._xgrammar import xgrammar_bitmask

__all__ = ["Automaton", "json_schema", "regex", "xgrammar_bitmask"]
