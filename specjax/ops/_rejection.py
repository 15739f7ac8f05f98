"""Rejection sampling on a chain of drafts, token by token or as a block."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax._backends.dispatch import Implementation, check_implementation
from specjax._util.checks import MAX_NODES, Arguments, static_int
from specjax._util.indexing import Indices, first_true, take
from specjax._util.random import draw_residual, row_at, total_mass, uniforms_from
from specjax._util.value_checks import check_values
from specjax.ops._probs import (
    Probs,
    SparseProbs,
    align_probs,
    lookup,
    parse_probs,
    sort_by_token,
    weights,
)
from specjax.ops._verify import Accepted, first_entries


def verify_rejection(
    drafts: Indices,
    draft_probs: ArrayLike | SparseProbs | None,
    target_probs: ArrayLike | SparseProbs,
    *,
    key: jax.Array | None = None,
    uniforms: ArrayLike | None = None,
    lengths: Indices | None = None,
    budget: Indices | None = None,
    implementation: Implementation = None,
) -> Accepted:
    """Accepts each draft x while `u * q(x) < p(x)`, then draws from `max(p - q, 0)`.

    The tokens follow p if q is what the drafts were *really* drawn from, after temperature and
    top-k. Each row is divided by its sum. A row of p with a NaN or no mass gives the token -1, if
    the walk gets there. A row of q like that, or with 0 at its own draft, counts as one-hot.
    Every implementation runs the same XLA code. Leviathan et al., arXiv 2211.17192.

    Args:
        drafts: integers [B, K].
        draft_probs: q, floats [B, K, V] or `SparseProbs`. None means one-hot, which is right for
            an argmax and exact for any drafter.
        target_probs: p, floats [B, K + 1, V] or `SparseProbs`. Row i verifies draft i.
        key: a key for each request, or one for all; not one that drew the drafts.
        uniforms: in place of `key`, floats [B, 2K + 1] in [0, 1). Column i tests draft i, column
            K + i draws its replacement, and column 2K draws the token after the last draft.
        lengths: integers [B], each request's number of drafts; by default K.
        budget: integers [B], which caps the count afterwards.

    Returns:
        An `Accepted` with A = K + 1, in which node i + 1 holds draft i.
    """
    check_implementation(implementation)
    inputs = _parse_arguments(drafts, draft_probs, target_probs, key, uniforms, lengths, budget)
    return _verify(_by_token, *inputs)


def verify_block(
    drafts: Indices,
    draft_probs: ArrayLike | SparseProbs | None,
    target_probs: ArrayLike | SparseProbs,
    *,
    key: jax.Array | None = None,
    uniforms: ArrayLike | None = None,
    lengths: Indices | None = None,
    budget: Indices | None = None,
    implementation: Implementation = None,
) -> Accepted:
    """`verify_rejection`, but testing the drafts jointly. It is just as exact.

    Column i of `uniforms` tests the first i + 1 drafts together, and the longest prefix that
    passes is kept, even if a shorter one failed. Verification stops at an invalid row of p.
    The mean acceptance length is at least that of `verify_rejection`. Sun et al., arXiv 2403.10444.
    """
    check_implementation(implementation)
    inputs = _parse_arguments(drafts, draft_probs, target_probs, key, uniforms, lengths, budget)
    return _verify(_by_block, *inputs)


class _Step(NamedTuple):
    """A draft and its two distributions. The leading axes are [B, K], or [B] for one step."""

    draft: jax.Array  # -1 where there is none
    p: Probs
    q: Probs
    p_mass: jax.Array
    q_mass: jax.Array  # NaN where q counts as one-hot

    def at_draft(self) -> tuple[jax.Array, jax.Array]:
        """p(x) and q(x), which is positive."""
        p, q = (lookup(probs, self.draft[..., None])[..., 0] for probs in (self.p, self.q))
        return p / self.p_mass, jnp.where(self.q_mass > 0, q / self.q_mass, 1)

    def residual(self, scale: jax.Array) -> jax.Array:
        """max(scale * p - q, 0), for each entry of p, which lists no token twice."""
        p = weights(self.p) / self.p_mass[..., None]
        if isinstance(self.p, SparseProbs):
            tokens = self.p.tokens
        else:
            tokens = jax.lax.broadcasted_iota(jnp.int32, p.shape, p.ndim - 1)
        q_mass, one_hot = self.q_mass[..., None], tokens == self.draft[..., None]
        q = jnp.where(q_mass > 0, align_probs(self.q, self.p) / q_mass, one_hot.astype(p.dtype))
        return jnp.maximum(scale[..., None] * p - q, 0)


# Maps the steps [B, K + 1] and their uniforms to the number accepted and the residual's scale.
_Rule = Callable[[_Step, jax.Array], tuple[jax.Array, jax.Array]]


def _by_token(steps: _Step, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    p, q = steps.at_draft()
    accepted = first_true(~(uniforms * q < p))
    return accepted, jnp.ones(accepted.shape, jnp.float32)


def _by_block(steps: _Step, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
    p, q = steps.at_draft()
    # scale[i] = min(1, scale[i - 1] * p / q) from scale[0] = 1, without the loop.
    gain = jnp.where(p > 0, jnp.log(p) - jnp.log(q), -jnp.inf)
    level = jnp.roll(gain, 1, 1).at[:, 0].set(0).cumsum(1)
    scale = jnp.exp(level - jax.lax.cummax(level, 1))
    left = steps._replace(p=sort_by_token(steps.p)).residual(scale).sum(-1)
    left = jnp.where(steps.draft >= 0, left, scale)
    passes = (scale >= 1) | (jnp.roll(uniforms, 1, 1) * (left + (1 - scale)) < left)
    prefix = jnp.arange(scale.shape[1], dtype=jnp.int32)[None]
    accepted = jnp.where(passes, prefix, 0).max(1)
    return accepted, row_at(scale, accepted)


@functools.partial(jax.jit, static_argnums=0)
def _verify(
    rule: _Rule,
    drafts: jax.Array,
    q: Probs,
    p: Probs,
    uniforms: jax.Array,
    lengths: jax.Array,
    budget: jax.Array,
) -> Accepted:
    size = drafts.shape[1]
    column = jnp.arange(size + 1, dtype=jnp.int32)[None]
    lengths = lengths.clip(0, size)
    # The bonus token is one more step, whose draft is always rejected: its residual is p itself.
    drafts, q = jax.tree.map(_pad_one_step, (drafts, q))
    p_mass = total_mass(weights(p))
    drafts = jnp.where((column < lengths[:, None]) & (drafts >= 0) & (p_mass > 0), drafts, -1)
    plausible = lookup(q, drafts[..., None])[..., 0] > 0
    steps = _Step(drafts, p, q, p_mass, jnp.where(plausible, total_mass(weights(q)), jnp.nan))

    accepted, scale = rule(steps, uniforms[:, : size + 1])

    last = jax.tree.map(lambda field: row_at(field, accepted), steps)
    last = last._replace(p=sort_by_token(last.p))
    uniform = row_at(uniforms, size + jnp.where(accepted == lengths, size, accepted))
    token = draw_residual(last.residual(scale), weights(last.p), uniform)[:, None]
    if isinstance(last.p, SparseProbs):
        token = take(last.p.tokens, token)
    token = jnp.where(last.p_mass[:, None] > 0, token, -1)

    count = jnp.minimum(accepted + 1, budget.clip(0))
    return first_entries(jnp.where(column < accepted[:, None], drafts, token), count, column)


def _pad_one_step(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, int(axis == 1)) for axis in range(array.ndim)])


def _parse_arguments(
    drafts: Any, q: Any, p: Any, key: Any, uniforms: Any, lengths: Any, budget: Any
) -> tuple[Any, ...]:
    arguments = Arguments()
    drafts = arguments.indices("drafts", drafts, "B K")
    batch, size = drafts.shape
    static_int("the number of drafts", size, 0, MAX_NODES - 1)
    p = parse_probs(arguments, "target_probs", p, size + 1)
    if q is None:
        q = SparseProbs(jnp.ones((batch, size, 1), jnp.float32), drafts[..., None])
    q = parse_probs(arguments, "draft_probs", q, size)
    uniforms = uniforms_from(key, uniforms, batch, 2 * size + 1)
    everything = jnp.full(batch, size + 1, jnp.int32)
    budget = everything if budget is None else arguments.indices("budget", budget, "B")
    if lengths is None:
        return drafts, q, p, uniforms, everything, budget
    checked_lengths = arguments.indices("lengths", lengths, "B")
    check_values("lengths", lengths, 0, size)
    return drafts, q, p, uniforms, checked_lengths, budget
