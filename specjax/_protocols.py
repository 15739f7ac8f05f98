"""What the round knows of a target and of a drafter, and the records that pass between them."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from specjax import ops
from specjax._backends.dispatch import Implementation
from specjax._sampling.noise import Noise
from specjax._util.checks import Arguments
from specjax._util.indexing import Indices, take
from specjax._util.masks import slot_mask
from specjax._util.records import record, static


@record
class Block:
    """The nodes that a target runs in one pass. Get one from `Block.from_tree`.

    Attributes:
        tokens: int32 [B, T]; always ids of the target, padding too.
        start: int32 [B], the committed length. Node t is written to slot `start + t`.
        positions: int32 [B, T], `start` plus depth: siblings share a position, never a slot.
        parents: int32 [B, T], each below its own index; -1 for node 0 and for padding.
        valid: bool [B, T].
        visible: bool [B, T, T], ancestors and self. Padding sees itself, so no row is empty.
        scored: int32 [B, R] or None. If set, only these nodes' logits will be read, and a target
            may return just those, as [B, R, V]. R is below T. A target may ignore it.
        taps: static; the hidden states that the drafter wants in `Output.features`, numbered like
            transformers' `hidden_states`: 0 is the embedding, i the output of the i-th layer, and
            the last comes after the final norm.
    """

    tokens: jax.Array
    start: jax.Array
    positions: jax.Array
    parents: jax.Array
    valid: jax.Array
    visible: jax.Array
    scored: jax.Array | None = None
    taps: tuple[int, ...] = static(())
    # These two are for built-in models.
    _max_mean_nodes: int | None = static(None)  # at most B times so many nodes are valid
    _reads_padding: bool = static(True)  # whether anything reads the logits of padding

    @classmethod
    def from_tree(
        cls,
        tokens: Indices,
        parents: Indices,
        start: Indices,
        valid: ArrayLike | None = None,
        *,
        implementation: Implementation = None,
    ) -> "Block":
        """The block of a tree, from `tokens` and `parents` [B, T] and `start` [B].

        A node is dropped, with its subtree, if its parent is bad or `valid` [B, T] is false there.
        It becomes padding, with token 0.
        """
        arguments = Arguments()
        tokens = arguments.indices("tokens", tokens, "B T")
        parents = arguments.indices("parents", parents, "B T")
        start = arguments.indices("start", start, "B")
        tree = ops.build_tree(parents, valid, implementation=implementation)
        tokens, positions = jnp.where(tree.valid, tokens, 0), start[:, None] + tree.depths
        return cls(tokens, start, positions, tree.parents, tree.valid, tree.visible)

    @property
    def depths(self) -> jax.Array:
        """int32 [B, T], 0 at the root and for padding."""
        return self.positions - self.start[:, None]

    def mask(self, slots: int) -> jax.Array:
        """bool [B, T, slots]: the slots below `start`, and from there on `visible`."""
        return slot_mask(self.start, self.visible, slots)


@record
class Output:
    """What a target computed.

    Attributes:
        logits: [B, T, V].
        features: float32 [B, T, len(block.taps), H] if the block has taps: every node's hidden
            states, also where only some nodes are `scored`.
    """

    logits: jax.Array
    features: Any = None


class Target(Protocol):
    """A model, as a pytree whose leaves are its weights.

    It needs only the three methods. Every attribute is optional, and static.

    Attributes:
        eos_token_ids: the default for `generate`.
        vocab_size: the width of its logits, which saves tracing it to find out.
        max_context: every position stays below this.
        max_block: no block is wider.
        chains_only: no node has a sibling.
        skips_padding: a pass costs what its valid nodes cost, so one shape serves every tree size.
        cost: a `Cost` to assume where the caller gives none.
        reserve: a method `(cache, slots)`, if its requests share a pool of pages. It gives each
            request the pages for its first `slots` [B] slots and no others, and returns the cache
            and bool [B], whether it could. Shrinking comes first and never fails, and a request
            that is refused keeps what it had.
    """

    def init_cache(self, batch: int, slots: int) -> Any:
        """A pytree of any form, for `batch` requests. `start + T <= slots` holds in every call."""

    def forward(self, cache: Any, block: Block) -> tuple[Output, Any]:
        """Runs the block. Where `start` is 0, whatever the row held is to be ignored.

        The cache that it returns goes only to `commit`, so it may hold more than `init_cache`'s.
        """

    def commit(self, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
        """The cache with what node `path[j]` wrote in slot `start + j`, for j below `count`.

        It follows every `forward`, with that call's block and the cache that it returned.

        Args:
            path: int32 [B, A], the accepted nodes from node 0 on.
            count: int32 [B], which may be 0.
        """


@record
class Proposal:
    """A drafter's tree. Node 0 is the root, and the round fills it in.

    The round may run only a prefix, so put the likeliest nodes first.

    Attributes:
        tokens: int32 [B, N].
        parents: int32 [B, N], each below its own index.
        valid: bool [B, N].
        chances: float32 [B, N] or None: the estimated probability that each node is accepted.
        probs: float32 [B, N, V] or None: for a chain that was sampled, the distribution that each
            node's token was drawn from. Give it only where `Context.wants_probs`.
    """

    tokens: jax.Array
    parents: jax.Array
    valid: jax.Array
    chances: jax.Array | None = None
    probs: jax.Array | None = None


@record
class Setup:
    """What a drafter needs to make its state. Get one from the round, in `Drafter.init`.

    Attributes:
        batch: B.
        capacity: the most tokens that a request holds.
        vocab_size: the target's V.
        max_block: the widest block that the drafter will be shown.
        implementation: the round's, for any ops that the drafter calls.
        memory: an earlier call's `result.memory`, or None.
        isolated: whether a request's drafts must depend on that request alone, because the rule
            lets drafts decide which tokens are sampled.
    """

    batch: int = static()
    capacity: int = static()
    vocab_size: int = static()
    max_block: int = static()
    implementation: Implementation = static()
    memory: Any = None
    isolated: bool = static(False)


@record
class Context:
    """The requests, as a drafter sees them. Get one from the round, in `Drafter.propose`.

    Attributes:
        text: int32 [B, capacity], prompt and output, then -1.
        lengths: int32 [B]. The token at `lengths - 1` is pending: the root of the next tree.
        wanted: bool [B]. Where it is false no draft will be run, so none need be made.
        noise: when sampling, the noise to rank drafts under; else None.
        wants_probs: whether acceptance uses the drafts' probabilities, as rejection sampling does.
            Then `noise` is not the target's but the drafter's own, to sample with. Drafts without
            `probs` count as certain.
    """

    text: jax.Array
    lengths: jax.Array
    wanted: jax.Array
    noise: Noise | None = None
    wants_probs: bool = static(False)
    # For built-in drafters: no draft that is deeper, or less likely, will be run.
    _max_depth: jax.Array | None = None  # int32 []
    _min_chance: jax.Array | None = None  # float32 [B]

    def last(self, count: int) -> jax.Array:
        """int32 [B, count]: the newest tokens, ending with the root; -1 before the text begins."""
        return text_at(self.text, self.lengths - count, count)


@record
class Pass:
    """One target pass, after its commit. Get one from the round, in `Drafter.observe`.

    Attributes:
        block: what was run.
        output: what came out. Its logits are None in a prompt if `reads_prompt_logits` is false.
        path: int32 [B, A], the committed nodes.
        count: int32 [B], how many.
        tokens: int32 [B, A], the token that followed each: emitted, or the prompt's next.
        text: int32 [B, capacity], with those tokens in it.
        prompt: whether the block is a chunk of the prompts.
    """

    block: Block
    output: Output
    path: jax.Array
    count: jax.Array
    tokens: jax.Array
    text: jax.Array
    prompt: bool = static()


class Drafter(Protocol):
    """A source of drafts, as a pytree. Under the default rule it cannot change the output.

    It needs only `nodes` and the three methods. If its state has a `memory` attribute, that becomes
    `result.memory`.

    Attributes:
        depth: the most drafts on one path. By default `nodes - 1`.
        reads_prompt_logits: false spares the target most of the prompt's logits. By default true.
        taps: the hidden states that it wants to be shown; see `Block`. By default none.
        reset: a method `(state, rows)` that returns the state with `rows`, bool [B], cleared for
            new requests. Without it, those rows go back to what `init` gives.
    """

    @property
    def nodes(self) -> int:
        """N, the root included."""

    def init(self, setup: Setup) -> Any:
        """Its state: a pytree of arrays."""

    def observe(self, state: Any, seen: Pass) -> Any:
        """Its state after a target pass, prompt chunks included."""

    def propose(self, state: Any, context: Context) -> tuple[Any, Proposal]:
        """Its state, and a tree for each request."""


def text_at(text: jax.Array, start: jax.Array, count: int) -> jax.Array:
    """`count` tokens of each request from `start` on, with -1 outside the text."""
    return take(text, start[:, None] + jnp.arange(count, dtype=jnp.int32)[None])
