"""Allocates the state of requests that have not been prefilled yet."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from specjax import _targets
from specjax._backends.dispatch import Implementation, check_implementation
from specjax._capabilities import TargetCapabilities
from specjax._drafting import tree_shape
from specjax._engine import stop_sequences
from specjax._engine.prefix_cache import PrefixStore
from specjax._grammar.jump_forward import SPARE_NODES
from specjax._nn import cache_rows
from specjax._nn.page_index import PageIndex
from specjax._protocols import Drafter, Setup, Target
from specjax._round.forcing import TeacherForcing
from specjax._round.prefill import widest_chunk
from specjax._round.rules import Rule, parse_rule
from specjax._round.stopping import finish_requests
from specjax._sampling import options
from specjax._sampling.user_processor import parse_processor
from specjax._sharding.mesh import local_batch, mesh_of, per_shard
from specjax._state.cost import Cost, cost_table
from specjax._state.logprobs import Logprobs, parse_logprobs
from specjax._state.pass_shapes import PassShape, compiled_shapes
from specjax._state.requests import Progress, Requests
from specjax._state.state import State
from specjax._state.tree_budget import TreeBudget
from specjax._status import Status
from specjax._util.checks import MAX_NODES
from specjax._util.indexing import within


class _Layout(NamedTuple):
    """The static options that shape a state."""

    nodes: int
    depth: int
    logprobs: int | None
    processed_logprobs: bool
    jumps_forward: bool
    shapes: tuple[PassShape, ...] | None  # those that a tree budget chooses among, if there is one
    refilled: bool
    caches_prefixes: bool


def start(
    target: Target,
    drafter: Drafter | None,
    vocab_size: int,
    text: Any,
    requests: Requests,
    *,
    graft: bool | None = None,
    logprobs: int | None,
    processed_logprobs: bool,
    memory: Any,
    adaptive: bool,
    cost: Cost | None,
    implementation: Implementation,
    logits_processor: Any,
    refilled: bool = False,
    store: PrefixStore | None = None,
) -> State:
    """Checks the options that all requests share, sizes the round, and allocates its state."""
    check_implementation(implementation)
    rule, logprobs = (
        parse_rule(requests.rule),
        parse_logprobs(logprobs, processed_logprobs, vocab_size),
    )
    costs = _parse_costs(target, rule, adaptive, cost)
    if rule._by_probability and requests.noise is None:
        raise ValueError(
            f"the rule {type(rule).__name__} accepts by probability, so it needs sampling= and key="
        )
    jumps_forward = _parse_jump_forward(graft, rule) and requests.constraint is not None
    nodes, depth = _largest_tree(target, drafter, jumps_forward)
    batch, capacity = text.shape
    requests = dataclasses.replace(requests, rule=rule._validate(batch, depth, vocab_size))
    batch = local_batch(batch, mesh_of(target, drafter, memory))
    shapes = _adaptive_shapes(target, costs, batch, nodes)
    layout = _Layout(
        nodes, depth, logprobs, processed_logprobs, jumps_forward, shapes, refilled, bool(store)
    )
    shape = batch, capacity, nodes, vocab_size
    setup = setup_for(target, drafter, *shape, rule, implementation, memory)
    processor, pool = parse_processor(logits_processor), store and store.take_pool()
    state = _allocate(target, drafter, setup, text, requests, costs, processor, pool, layout)
    if memory is not None and state.memory is None:
        raise ValueError(
            f"memory was given, but the drafter {type(drafter).__name__} keeps none here"
        )
    return state


def setup_for(
    target: Target,
    drafter: Drafter | None,
    batch: int,
    capacity: int,
    nodes: int,
    vocab_size: int,
    rule: Rule,
    implementation: Implementation,
    memory: Any = None,
) -> Setup:
    isolated = rule._by_probability
    max_block = max(nodes, widest_chunk(target, drafter, batch, capacity, isolated))
    return Setup(batch, capacity, vocab_size, max_block, implementation, memory, isolated)


def _parse_costs(target: Target, rule: Rule, adaptive: bool, cost: Cost | None) -> Any:
    """The table that sizes the trees, or None if their size is fixed."""
    if adaptive and rule._allows_pruning:
        return cost_table(cost, target)
    if cost is not None:
        raise ValueError("cost only guides the tree's size, which adaptive=False or the rule fixes")
    return None


def _adaptive_shapes(
    target: Target, costs: Any, batch: int, nodes: int
) -> tuple[PassShape, ...] | None:
    """None where every round runs the whole tree, because a smaller one would save nothing."""
    if costs is None or nodes == 1:
        return None
    shapes = compiled_shapes(target, costs, batch, nodes)
    whole = shapes == (PassShape(nodes, nodes),) and not TargetCapabilities(target).skips_padding
    return None if whole else shapes


def _parse_jump_forward(graft: bool | None, rule: Rule) -> bool:
    if graft and rule._by_probability:
        # Jump-forward changes the tree, and with it the tokens that rejection sampling draws.
        raise ValueError(f"graft=True cannot be combined with the rule {type(rule).__name__}")
    return not rule._by_probability if graft is None else bool(graft)


def _largest_tree(target: Target, drafter: Drafter | None, jumps_forward: bool) -> tuple[int, int]:
    """The most nodes that a round runs, and the most drafts on one path."""
    nodes, depth = (1, 0) if drafter is None else tree_shape(drafter)
    spare = SPARE_NODES if jumps_forward else 0
    if nodes + spare > MAX_NODES:
        raise ValueError(
            f"the drafter's {nodes} nodes and {spare} for jump-forward tokens are more than "
            f"{MAX_NODES}: use fewer nodes, or graft=False"
        )
    nodes = min(nodes + spare, _targets.limit(target, "max_block"))
    return nodes, min(depth + spare, nodes - 1)


@functools.partial(jax.jit, static_argnames="layout", donate_argnames="pool")
@per_shard(shared=("setup", "costs", "processor"), static=("layout",))
def _allocate(
    target: Target,
    drafter: Drafter | None,
    setup: Setup,
    text: jax.Array,
    requests: Requests,
    costs: jax.Array | None,
    processor: Any,
    pool: Any,
    layout: _Layout,
) -> State:
    (batch, capacity), zeros, k = text.shape, jnp.zeros(len(text), jnp.int32), layout.logprobs
    text, requests, invalid = validate_prompts(text, requests, setup.vocab_size)
    logprobs = None if k is None else Logprobs.empty(batch, capacity, k, layout.processed_logprobs)
    progress = Progress(
        committed=zeros,
        cached_tokens=zeros,
        resident=jnp.zeros(batch, bool) if _targets.is_paged(target) else None,
        rounds=zeros,
        proposed=zeros,
        accepted_by_depth=jnp.zeros((batch, layout.depth), jnp.int32),
        drafted=jnp.zeros(text.shape, bool),
        own_text=jnp.zeros_like(text) if isinstance(requests.rule, TeacherForcing) else None,
        logprobs=logprobs,
    )
    budget = None
    if costs is not None and layout.shapes is not None:
        budget = TreeBudget.start(target, drafter, costs, batch, layout.nodes, layout.shapes)
        budget = dataclasses.replace(budget, refilled=layout.refilled)
        budget = budget.drop_unprofitable(requests.budgets > 0)
    state = State(
        status=zeros + int(Status.RUNNING),
        text=text,
        lengths=requests.prompt_lengths,
        cache=target.init_cache(batch, capacity + setup.max_block),
        draft=None if drafter is None else drafter.init(setup),
        requests=requests,
        progress=progress,
        tree_budget=budget,
        logits_processor=processor,
        vocab_size=setup.vocab_size,
        nodes=layout.nodes,
        jumps_forward=layout.jumps_forward,
        drafter_name=type(drafter).__name__,
        implementation=setup.implementation,
        keeps_finished=layout.caches_prefixes,
    )
    # The state will be donated, so it must not share a buffer with the caller's arguments.
    state = jax.tree.map(jnp.copy, finish_requests(state, {Status.INVALID_INPUT: invalid}))
    return _with_indexed_pool(state, pool) if layout.caches_prefixes else state


def _with_indexed_pool(state: State, pool: Any) -> State:
    """`pool` is an earlier call's, from `take_pool`, or None."""
    if (own := cache_rows.shared_pool(state.cache)) is None:
        return state
    kv, index = pool or (own.kv, PageIndex.empty(own.pages, own.page_size))
    return dataclasses.replace(
        state, cache=cache_rows.replace_pool(state.cache, kv=kv, index=index)
    )


def validate_prompts(
    text: jax.Array, requests: Requests, vocab_size: int
) -> tuple[jax.Array, Requests, jax.Array]:
    """The text with nothing after the prompts, and bool [B]: the invalid requests, now empty."""
    in_prompt = jnp.arange(text.shape[1])[None] < requests.prompt_lengths[:, None]
    invalid = _invalid(jnp.where(in_prompt, text, 0), requests, vocab_size)
    lengths = jnp.where(invalid, 0, requests.prompt_lengths)
    text = jnp.where(in_prompt & ~invalid[:, None], text, -1)
    return text, dataclasses.replace(requests, prompt_lengths=lengths), invalid


def _invalid(prompts: jax.Array, requests: Requests, vocab_size: int) -> jax.Array:
    """bool [B]: the requests with a bad value that could not raise, because it was traced."""
    invalid = (
        ~within(prompts, vocab_size).all(1)
        | ~within(requests.prompt_lengths - 1, prompts.shape[1])
        | (requests.budgets < 0)
        | (requests.eos_token_ids >= vocab_size).any(-1)
        | requests.rule._out_of_range(vocab_size)
    )
    if requests.stop_sequences is not None:
        invalid |= stop_sequences.out_of_range(requests.stop_sequences, vocab_size)
    noise = requests.noise
    return invalid if noise is None else invalid | options.out_of_range(noise.sampling)
