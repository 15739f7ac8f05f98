"""Speculation for recurrent layers, whose state cannot be rolled back by shortening a length."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from specjax._protocols import Block
from specjax._util.checks import Arguments
from specjax._util.indexing import Indices, first_true, select, take, within

State = TypeVar("State")
Step = Callable[[State, Any], tuple[State, Any]]


def scan_tree(
    step: Step[State], state: State, inputs: Any, block: Block, *, initial: State | None = None
) -> Any:
    """Each node's output `[B, T, ...]`, from its parent's state. Padding gets zeros.

    It takes one step a node and holds at most `log2(T)` states, all of which it discards: keep
    `state` and `inputs` for `scan_path`.

    Args:
        step: `(state, input) -> (state, output)` for one node of one request, as for `lax.scan`.
        state: a pytree of arrays `[B, ...]`, the committed state.
        inputs: a pytree of arrays `[B, T, ...]`.
        block: the tree.
        initial: the state where `block.start` is 0, without the axis B. By default zeros.
    """
    state, inputs, output = _validate_scan(step, state, inputs, block)
    state = _reset_new_requests(state, block.start == 0, initial)
    batch, nodes = block.valid.shape
    walk = Walk.of(block)

    def visit(i: jax.Array, carry: tuple[State, Any]) -> tuple[State, Any]:
        held, outputs = carry
        node = walk.nodes[:, i]
        after, output = jax.vmap(step)(_get(held, walk.sources[:, i]), _get(inputs, node))
        return _set(held, walk.targets[:, i], after), _set(outputs, node, output)

    held = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], states_held(nodes), 1), state)
    outputs = jax.tree.map(lambda leaf: jnp.zeros((batch, nodes, *leaf.shape), leaf.dtype), output)
    steps = 1 if nodes == 1 else block.valid.sum(1).max(initial=0)
    return jax.lax.fori_loop(0, steps, visit, (held, outputs))[1]


def scan_path(
    step: Step[State],
    state: State,
    inputs: Any,
    block: Block,
    path: Indices,
    count: Indices,
    *,
    initial: State | None = None,
) -> State:
    """The state after node `path[count - 1]`, by running the accepted nodes again.

    Give it what `scan_tree` got, with the `path` [B, A] and `count` [B] of a target's `commit`.
    Where `count` is 0 the state stays as it was.
    """
    state, inputs, _ = _validate_scan(step, state, inputs, block)
    arguments = Arguments(B=len(block.start))
    path = arguments.indices("path", path, "B A")
    count = arguments.indices("count", count, "B").clip(0, path.shape[1])
    runs = (jnp.arange(path.shape[1])[None] < count[:, None]) & within(path, block.valid.shape[1])

    def advance(j: jax.Array, state: State) -> State:
        after, _ = jax.vmap(step)(state, _get(inputs, path[:, j]))
        return _where(runs[:, j], after, state)

    state = _reset_new_requests(state, (block.start == 0) & runs.any(1), initial)
    return jax.lax.fori_loop(0, count.max(initial=0), advance, state) if path.size else state


class Walk(NamedTuple):
    """A depth-first order of a tree's nodes that needs few states at a time. All int32 [B, T].

    The child with the largest subtree comes last and overwrites its parent's state. Any other child
    needs one more buffer, but has under half of its parent's nodes. The root reads buffer 0.
    """

    nodes: jax.Array  # the node of each step, then -1
    sources: jax.Array  # the buffer that holds its parent's state
    targets: jax.Array  # the buffer for its own; -1 for a leaf, whose state nothing reads

    @classmethod
    def of(cls, block: Block) -> "Walk":
        index = jnp.arange(block.valid.shape[1], dtype=jnp.int32)

        def total(among: jax.Array, values: jax.Array) -> jax.Array:
            return jnp.where(among, values[:, None], 0).sum(2, dtype=jnp.int32)

        sizes = total(block.visible.mT, block.valid)
        order = sizes * len(index) + index[None]
        siblings = (block.parents[..., None] == block.parents[:, None]) & block.valid[:, None]
        earlier = siblings & (order[:, None] < order[..., None])
        steps = total(block.visible, 1 + total(earlier, sizes)) - 1
        buffers = total(block.visible, (earlier & block.valid[..., None]).any(1))

        due = (steps[:, None] == index[None, :, None]) & block.valid[:, None]
        nodes = first_true(due)
        sources = take(buffers, take(block.parents, nodes)).clip(0)
        return cls(nodes, sources, take(jnp.where(sizes > 1, buffers, -1), nodes))


def states_held(nodes: int) -> int:
    """How many states a `Walk` may hold. Buffer k is first used with `3 * 2**k - 1` nodes."""
    return max(1, ((nodes + 1) // 3).bit_length())


def _get(tree: Any, index: jax.Array) -> Any:
    requests = jnp.arange(len(index))
    return jax.tree.map(lambda leaf: leaf.at[requests, index].get(mode="clip"), tree)


def _set(tree: Any, index: jax.Array, values: Any) -> Any:
    def put(leaf: jax.Array, value: jax.Array) -> jax.Array:
        at = leaf.at[jnp.arange(len(index)), index]
        return at.set(value, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(put, tree, values)


def _where(requests: jax.Array, chosen: State, others: State) -> State:
    return jax.tree.map(functools.partial(select, requests), chosen, others)


def _reset_new_requests(state: State, fresh: jax.Array, initial: State | None) -> State:
    if initial is None:
        return _where(fresh, jax.tree.map(jnp.zeros_like, state), state)
    _check_same("initial", initial, _drop_axes(state, 1), jnp.shape)
    initial = jax.tree.map(lambda a, like: jnp.asarray(a, like.dtype)[None], initial, state)
    return _where(fresh, initial, state)


def _validate_scan(
    step: Step[State], state: State, inputs: Any, block: Block
) -> tuple[State, Any, Any]:
    """`state` and `inputs` as JAX arrays, and the shapes of one node's output."""
    state, inputs = jax.tree.map(jnp.asarray, (state, inputs))
    batch, nodes = block.valid.shape
    for name, tree, leading, described in (
        ("state", state, (batch,), f"B={batch}"),
        ("inputs", inputs, (batch, nodes), f"B={batch}, T={nodes}"),
    ):
        for key, leaf in jax.tree.leaves_with_path(tree):
            if leaf.shape[: len(leading)] != leading:
                raise ValueError(
                    f"{name}{jax.tree_util.keystr(key)} must have shape [{described}, ...], "
                    f"got {list(leaf.shape)}"
                )
    before = _drop_axes(state, 1)
    result = jax.eval_shape(step, before, _drop_axes(inputs, 2))
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"step must return (state, output), got {type(result).__name__}")
    _check_same("step's new state", result[0], before, lambda a: f"{a.dtype}{list(a.shape)}")
    return state, inputs, result[1]


def _drop_axes(tree: Any, axes: int) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[axes:], leaf.dtype), tree)


def _check_same(name: str, tree: Any, like: Any, describe: Callable[[Any], Any]) -> None:
    actual, wanted = jax.tree.map(describe, tree), jax.tree.map(describe, like)
    if jax.tree.flatten(actual) != jax.tree.flatten(wanted):
        raise ValueError(f"{name} must be like one request's state, {wanted}, got {actual}")
