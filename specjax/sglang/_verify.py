"""Greedy verification over SGLang's child and sibling links."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax._backends import native
from specjax._backends.dispatch import Implementation, dispatch, looping_on_cpu
from specjax._util.checks import MAX_NODES, Arguments, is_traced, static_int
from specjax._util.indexing import Indices, follow, ints, take, within
from specjax._util.value_checks import check_values, wide_indices
from specjax.ops._tree import check_nodes
from specjax.sglang import _pallas


class Verified(NamedTuple):
    """Each request's accepted path.

    Attributes:
        predicts: [B * N], the target's token at each accepted node's flat index.
        accept_index: [B, S], those flat indices, from the root on.
        accept_token_num: [B], the accepted drafts: one less than the tokens emitted.
    """

    predicts: jax.Array
    accept_index: jax.Array
    accept_token_num: jax.Array


def verify_tree_greedy(
    candidates: Indices,
    retrive_index: Indices,
    retrive_next_token: Indices,
    retrive_next_sibling: Indices,
    target_predict: Indices,
    *,
    num_spec_step: int,
    implementation: Implementation = None,
) -> Verified:
    """Walks from the root to the first child, in link order, that holds the target's token.

    A traced link that is out of range means none. A walk stops short of a node whose traced flat
    index is out of range; if that is the root, `accept_token_num` is -1.

    Args:
        candidates: integers [B, N], the token at each node.
        retrive_index: integers [B, N], each node's flat index: a permutation of 0 to B * N - 1.
        retrive_next_token: integers [B, N], each node's first child.
        retrive_next_sibling: integers [B, N].
        target_predict: integers [B, N], the target's tokens, addressed by *flat index*.
        num_spec_step: S, the most nodes on a path, root included; normally D + 1.
    """
    arguments = Arguments()
    tree = parse_links(
        arguments, candidates, retrive_index, retrive_next_token, retrive_next_sibling
    )
    width = static_int("num_spec_step", num_spec_step, 1, MAX_NODES)
    return dispatch(
        implementation,
        *tree,
        arguments.indices("target_predict", target_predict, "B N"),
        xla=functools.partial(_verify_xla, width=width),
        ffi=functools.partial(_verify_ffi, width=width),
        pallas=functools.partial(_verify_pallas, width=width),
    )


def parse_links(
    arguments: Arguments,
    candidates: Indices,
    retrive_index: Indices,
    retrive_next_token: Indices,
    retrive_next_sibling: Indices,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """A tree in SGLang's layout, as int32 [B, N]. Invalid links raise if they are concrete."""
    tree = (
        arguments.indices("candidates", candidates, "B N"),
        arguments.indices("retrive_index", retrive_index, "B N"),
        arguments.indices("retrive_next_token", retrive_next_token, "B N"),
        arguments.indices("retrive_next_sibling", retrive_next_sibling, "B N"),
    )
    batch, nodes = tree[0].shape
    check_nodes("candidates", nodes)
    check_values("retrive_index", retrive_index, 0, batch * nodes - 1)
    check_values("retrive_next_token", retrive_next_token, -1, nodes - 1)
    check_values("retrive_next_sibling", retrive_next_sibling, -1, nodes - 1)
    if not is_traced(retrive_index):
        _check_one_to_one(wide_indices(retrive_index))
    if not is_traced(retrive_next_sibling):
        _check_lists_end(wide_indices(retrive_next_sibling))
    return tree


def _check_one_to_one(flat_index: np.ndarray) -> None:
    if (repeated := np.flatnonzero(np.bincount(flat_index.ravel()) > 1)).size:
        raise ValueError(f"retrive_index must not repeat a value, got {repeated[0]} again")


def _check_lists_end(links: np.ndarray) -> None:
    for _ in range(links.shape[1].bit_length()):
        links = np.where(links >= 0, np.take_along_axis(links, links, axis=1), -1)
    if (endless := np.flatnonzero((links >= 0).any(axis=1))).size:
        raise ValueError(
            f"retrive_next_sibling must end in -1, got a cycle in request {endless[0]}"
        )


@functools.partial(jax.jit, static_argnames="width")
def _verify_xla(
    candidates: jax.Array,
    flat_index: jax.Array,
    first_child: jax.Array,
    next_sibling: jax.Array,
    target: jax.Array,
    width: int,
) -> Verified:
    batch, nodes = candidates.shape
    every_node = jax.lax.broadcasted_iota(jnp.int32, candidates.shape, 1)
    flat_index = jnp.where(within(flat_index, target.size), flat_index, -1)
    wanted = take(target.ravel(), flat_index.ravel()).reshape(batch, nodes)

    def successors(parents: jax.Array) -> jax.Array:
        """The first child of each of `parents` [B, R] that holds the token it wants, or -1."""
        matches = candidates[:, None] == take(wanted, parents)[..., None]
        # Matches point at themselves, so that doubling carries each link to its first match.
        ahead = jnp.where(matches, every_node[:, None], next_sibling[:, None])
        for _ in range((nodes - 1).bit_length()):
            ahead = take(ahead, ahead)
        child = take(ahead, take(first_child, parents)[..., None])
        child = take(jnp.where(matches, every_node[:, None], -1), child)[..., 0]
        return jnp.where(take(flat_index, parents) >= 0, child, -1)

    def node_by_node() -> jax.Array:
        root = jnp.zeros((batch, 1), jnp.int32)
        return jax.lax.scan(lambda at, _: (successors(at), at[:, 0]), root, length=width)[1].T

    path = looping_on_cpu(
        "xla", loop=node_by_node, at_once=lambda: follow(successors(every_node), width)
    )
    return _make_result(take(flat_index, path), target)


@functools.partial(jax.jit, static_argnames="width")
def _verify_pallas(*arrays: jax.Array, width: int) -> Verified:
    # Traced flat indices may repeat, and programs that wrote `predicts` would then race.
    return _make_result(_pallas.accept_index(*arrays, width=width), arrays[-1])


def _make_result(accept_index: jax.Array, target: jax.Array) -> Verified:
    at = jnp.zeros(target.size, bool).at[accept_index]
    accepted = at.set(True, mode="drop", wrap_negative_indices=False)
    drafts = (accept_index >= 0).sum(axis=1, dtype=jnp.int32) - 1
    return Verified(jnp.where(accepted, target.ravel(), -1), accept_index, drafts)


def _verify_ffi(*arrays: jax.Array, width: int) -> Verified:
    batch, nodes = arrays[0].shape
    results = ints(batch * nodes), ints(batch, width), ints(batch)
    return Verified(*native.call("sglang_verify", results, *arrays))
