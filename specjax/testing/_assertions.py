"""Assertions about trees and outputs. They run on the host, so not under `jit`."""

import itertools
from collections.abc import Sequence

import numpy as np

from specjax._protocols import Block, Proposal
from specjax._state.outputs import Result
from specjax._status import Status
from specjax._util.checks import INT32, Arguments, is_traced

Tokens = Sequence[Sequence[int]]


def assert_valid_tree(tree: Proposal | Block, *, vocab_size: int | None = None) -> None:
    """Raises `AssertionError` if a round would drop a draft that `tree` marks as valid.

    Node 0 is not looked at, since the round fills it in. With `vocab_size`, ids must be below it.
    """
    if not isinstance(tree, Proposal | Block):
        raise TypeError(f"tree must be a Proposal or a Block, got {type(tree).__name__}")
    if is_traced(tree):
        raise TypeError("assert_valid_tree reads values, so it cannot be called under jit")
    arguments = Arguments()
    tokens = np.asarray(arguments.narrowed("tree.tokens", tree.tokens, "B N"))
    parents = np.asarray(arguments.narrowed("tree.parents", tree.parents, "B N"))
    valid = np.asarray(arguments.flags("tree.valid", tree.valid, "B N"))
    for row, node in np.argwhere(valid[:, 1:]) + np.array([0, 1]):
        token, parent = tokens[row, node], parents[row, node]
        if not 0 <= parent < node:
            fault = f"its parent must be from 0 to {node - 1}, got {parent}"
        elif parent > 0 and not valid[row, parent]:
            fault = f"its parent, node {parent}, is not"
        elif not 0 <= token < (vocab_size or INT32.max):
            fault = f"its token, {token}, is not in the vocabulary"
        else:
            continue
        raise AssertionError(f"node {node} of request {row} is marked valid, but {fault}")


def assert_same_output(actual: Result | Tokens, expected: Result | Tokens) -> None:
    """Raises `AssertionError` at the first token that differs, naming its request and place.

    Each is a `Result` or lists of ids. Two results must also end in the same statuses.
    """
    got, wanted = _outputs(actual), _outputs(expected)
    if len(got) != len(wanted):
        raise AssertionError(f"expected {len(wanted)} requests, got {len(got)}")
    for row, pair in enumerate(zip(got, wanted, strict=True)):
        for offset, (one, other) in enumerate(itertools.zip_longest(*pair, fillvalue="the end")):
            if one != other:
                raise AssertionError(
                    f"request {row} differs after {offset} tokens: expected {other}, got {one}"
                )
    if isinstance(actual, Result) and isinstance(expected, Result):
        for row in np.flatnonzero(
            np.asarray(actual.status) != np.asarray(expected.status)
        ).tolist():
            one, other = (Status(int(result.status[row])).name for result in (actual, expected))
            raise AssertionError(f"request {row} differs in status: expected {other}, got {one}")


def _outputs(output: Result | Tokens) -> list[list[int]]:
    rows = np.asarray(output.tokens) if isinstance(output, Result) else output
    return [[int(token) for token in row if token != -1] for row in rows]
