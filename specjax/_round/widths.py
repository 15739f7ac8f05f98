"""Runs a tree at the smallest of the compiled widths that holds its valid nodes.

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

from specjax import _targets
from specjax._protocols import Block, Drafter, Output, Target
from specjax._round.tree import DraftTree, narrow_block
from specjax._state.outputs import Info
from specjax._state.state import State
from specjax._util.control_flow import switch_in_place
from specjax._util.devices import on_cpu

Verify = Callable[[Target, Drafter | None, State, DraftTree], tuple[State, Info]]
Commit = Callable[[jax.Array, jax.Array], Any]  # from `path` and `count` to the cache


def branch_on_cpu(verify: Verify) -> Verify:
    """On a CPU, gives `verify` a tree of one width. Elsewhere `run_target` makes the choice."""

    @wraps(verify)
    def branching(
        target: Target, drafter: Drafter | None, state: State, tree: DraftTree
    ) -> tuple[State, Info]:
        if len(tree.widths) == 1 or not on_cpu():
            return verify(target, drafter, state, tree)

        def run(width: int, carry: tuple[State, Info]) -> tuple[State, Info]:
            return verify(target, drafter, carry[0], dataclasses.replace(tree, widths=(width,)))

        tokens = jnp.full((len(state.status), state.max_depth + 1), -1, jnp.int32)
        logits = jnp.zeros((len(state.status), state.vocab_size), jnp.float32)
        blank = Info(tokens, tokens[:, 0], tokens, tree.as_proposal(), logits, tokens[:, 0])
        branches = [partial(run, width) for width in tree.widths]
        index = _smallest_that_holds(tree.block, tree.widths)
        return switch_in_place(index, branches, (state, blank))

    return branching


def run_target(
    target: Target, cache: Any, block: Block, widths: tuple[int, ...]
) -> tuple[Output, Commit]:
    """The pass's output, as wide as `block`, and the function that commits that pass."""

    def run(width: int, cache: Any) -> tuple[Output, Any]:
        with jax.named_scope("target"):
            return _targets.forward(target, cache, narrow_block(block, width))

    def commit(width: int, cache: Any, path: jax.Array, count: jax.Array) -> Any:
        return _targets.commit(target, cache, narrow_block(block, width), path[:, :width], count)

    if len(widths) == 1:
        output, cache = run(widths[0], cache)
        return output, partial(commit, widths[0], cache)

    # What `forward` leaves for `commit` may depend on the width, but all branches must return one
    # type. So each returns the arrays of all. Those that agree, like the KV cache, are shared.
    shapes = {width: jax.eval_shape(partial(run, width), cache) for width in widths}
    arrays = {key: leaf for _, own in shapes.values() for key, leaf in _by_key(own).items()}

    def run_branch(width: int, cache: Any) -> tuple[Output, dict[str, jax.Array]]:
        output, cache = run(width, cache)
        unused = {key: jax.lax.empty(leaf.shape, leaf.dtype) for key, leaf in arrays.items()}
        return _pad_output(output, shapes[widths[-1]][0]), unused | _by_key(cache)

    def commit_branch(width: int, held: dict[str, jax.Array], *accepted: jax.Array) -> Any:
        own = shapes[width][1]
        cache = jax.tree.unflatten(jax.tree.structure(own), [held[key] for key in _by_key(own)])
        return commit(width, cache, *accepted)

    index = _smallest_that_holds(block, widths)
    output, held = jax.lax.switch(index, [partial(run_branch, w) for w in widths], cache)
    return output, partial(jax.lax.switch, index, [partial(commit_branch, w) for w in widths], held)


def _smallest_that_holds(block: Block, widths: tuple[int, ...]) -> jax.Array:
    """int32 []: an index into `widths`."""
    node = jnp.arange(block.valid.shape[1])[None]
    needs = sum((node >= width).astype(jnp.int32) for width in widths[:-1])
    return jnp.where(block.valid, needs, 0).max()


def _by_key(cache: Any) -> dict[str, Any]:
    """The leaves in order, under keys that tell their place and type."""
    leaves = enumerate(jax.tree.leaves(cache))
    return {f"{i} {jnp.result_type(leaf)}{jnp.shape(leaf)}": leaf for i, leaf in leaves}


def _pad_output(output: Output, widest: Output) -> Output:
    def pad(leaf: jax.Array, like: jax.Array) -> jax.Array:
        spare = [(0, b - a, 0) for a, b in zip(leaf.shape, like.shape, strict=True)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), spare)

    return jax.tree.map(pad, output, widest)
