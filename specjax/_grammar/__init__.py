"""Constrained decoding inside the round. `specjax.constraints` compiles the automata."""
