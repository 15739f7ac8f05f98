"""Constrained decoding: automata inside the round, and grammars on the host.

`specjax.constraints` compiles both.
"""
