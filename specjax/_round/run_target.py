"""Runs a tree in the smallest of the compiled shapes that holds its valid nodes.

A CPU branches around the whole verification, because sampling over padding would cost it time. An
accelerator branches around the target's pass and its commit only, so that sampling and bookkeeping
are compiled once.
"""

import dataclasses
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._drafting import ignores_padding, request_taps
from specjax._protocols import Block, Drafter, Output, Target
from specjax._round.rules import SameTokens
from specjax._round.tree import DraftTree, narrow_block
from specjax._state.outputs import Info
from specjax._state.pass_shapes import PassShape
from specjax._state.state import State
from specjax._util.control_flow import switch_in_place
from specjax._util.devices import on_cpu

Verify = Callable[[Target, Drafter | None, State, DraftTree], tuple[State, Info]]
Commit = Callable[[jax.Array, jax.Array], Any]  # from `path` and `count` to the cache


def branch_on_cpu(verify: Verify) -> Verify:
    """On a CPU, gives `verify` a tree of one shape. Elsewhere `run_target` makes the choice."""

    @wraps(verify)
    def branching(
        target: Target, drafter: Drafter | None, state: State, tree: DraftTree
    ) -> tuple[State, Info]:
        if len(tree.shapes) == 1 or not on_cpu():
            return verify(target, drafter, state, tree)

        def run(shape: PassShape, carry: tuple[State, Info]) -> tuple[State, Info]:
            return verify(target, drafter, carry[0], dataclasses.replace(tree, shapes=(shape,)))

        tokens = jnp.full((len(state.status), state.max_depth + 1), -1, jnp.int32)
        logits = jnp.zeros((len(state.status), state.vocab_size), jnp.float32)
        blank = Info(tokens, tokens[:, 0], tokens, tree.as_proposal(), logits, tokens[:, 0])
        branches = [partial(run, shape) for shape in tree.shapes]
        index = _smallest_that_holds(tree.block, tree.shapes)
        return switch_in_place(index, branches, (state, blank))

    return branching


def block_to_run(drafter: Drafter | None, state: State, block: Block) -> Block:
    """The block, asking the target for the hidden states and the logits that will be read."""
    unread = (
        (drafter is None or ignores_padding(drafter))
        and type(state.requests.rule) is SameTokens
        and not (state.progress.logprobs and state.progress.logprobs.processed)
    )
    return dataclasses.replace(request_taps(block, drafter), _reads_padding=not unread)


def run_target(
    target: Target, cache: Any, block: Block, shapes: tuple[PassShape, ...]
) -> tuple[Output, Commit]:
    """The pass's output, as wide as `block`, and the function that commits that pass."""

    def block_of(shape: PassShape) -> Block:
        return dataclasses.replace(narrow_block(block, shape.width), _max_mean_nodes=shape.mean)

    def run(shape: PassShape, cache: Any) -> tuple[Output, Any]:
        with jax.named_scope("target"):
            return _targets.forward(target, cache, block_of(shape))

    def commit(shape: PassShape, cache: Any, path: jax.Array, count: jax.Array) -> Any:
        return _targets.commit(target, cache, block_of(shape), path[:, : shape.width], count)

    if len(shapes) == 1:
        output, cache = run(shapes[0], cache)
        return output, partial(commit, shapes[0], cache)

    # What `forward` leaves for `commit` may depend on the width, but all branches must return one
    # type. So each returns the arrays of all. Those that agree, like the KV cache, are shared.
    types = {shape: jax.eval_shape(partial(run, shape), cache) for shape in shapes}
    arrays = {key: leaf for _, own in types.values() for key, leaf in _by_key(own).items()}

    def run_branch(shape: PassShape, cache: Any) -> tuple[Output, dict[str, jax.Array]]:
        output, cache = run(shape, cache)
        unused = {key: jax.lax.empty(leaf.shape, leaf.dtype) for key, leaf in arrays.items()}
        return _pad_output(output, types[shapes[-1]][0]), unused | _by_key(cache)

    def commit_branch(shape: PassShape, held: dict[str, jax.Array], *accepted: jax.Array) -> Any:
        own = types[shape][1]
        cache = jax.tree.unflatten(jax.tree.structure(own), [held[key] for key in _by_key(own)])
        return commit(shape, cache, *accepted)

    index = _smallest_that_holds(block, shapes)
    output, held = jax.lax.switch(index, [partial(run_branch, s) for s in shapes], cache)
    return output, partial(jax.lax.switch, index, [partial(commit_branch, s) for s in shapes], held)


def _smallest_that_holds(block: Block, shapes: tuple[PassShape, ...]) -> jax.Array:
    """int32 []: an index into `shapes`."""
    width = jnp.where(block.valid, jnp.arange(block.valid.shape[1])[None] + 1, 0).max()
    widths, means = np.array(shapes[:-1], np.int32).T
    too_small = (width > widths) | (block.valid.sum() > len(block.valid) * means)
    return too_small.sum(dtype=jnp.int32)


def _by_key(cache: Any) -> dict[str, Any]:
    """The leaves in order, under keys that tell their place and type."""
    leaves = enumerate(jax.tree.leaves(cache))
    return {f"{i} {jnp.result_type(leaf)}{jnp.shape(leaf)}": leaf for i, leaf in leaves}


def _pad_output(output: Output, widest: Output) -> Output:
    def pad(leaf: jax.Array, like: jax.Array) -> jax.Array:
        spare = [(0, b - a, 0) for a, b in zip(leaf.shape, like.shape, strict=True)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), spare)

    return jax.tree.map(pad, output, widest)
