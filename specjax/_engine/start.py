"""Lays out the state of requests that have not begun."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _targets
from specjax._backends.dispatch import Implementation, check_implementation
from specjax._drafting import tree_shape
from specjax._grammar.constraint import Constraint
from specjax._grammar.jump_forward import SPARE_NODES
from specjax._protocols import Drafter, Setup, Target
from specjax._round.append import finish_requests
from specjax._round.forcing import TeacherForcing
from specjax._round.rules import Rule, parse_rule
from specjax._sampling import options
from specjax._sampling.noise import Noise
from specjax._sharding.mesh import local_batch, mesh_of, per_shard
from specjax._state import stop_sequences
from specjax._state.logprobs import Logprobs, parse_logprobs
from specjax._state.requests import Requests
from specjax._state.state import State
from specjax._state.tree_budget import Cost, TreeBudget, cost_table
from specjax._status import Status
from specjax._util.checks import MAX_NODES
from specjax._util.indexing import within
from specjax._util.records import record, static


@record
class Choices:
    """How tokens are chosen and reported, checked."""

    noise: Noise | None
    constraint: Constraint | None
    rule: Rule
    logprobs: int | None = static()
    processed_logprobs: bool = static()
    grafts: bool = static()


def start(
    target: Target,
    drafter: Drafter | None,
    vocab_size: int,
    text: Any,
    requests: Requests,
    noise: Noise | None,
    *,
    constraint: Constraint | None = None,
    graft: bool | None = None,
    rule: Rule | None,
    logprobs: int | None,
    processed_logprobs: bool,
    memory: Any,
    adaptive: bool,
    cost: Cost | None,
    implementation: Implementation,
) -> State:
    """Checks the options that all requests share, sizes the round, and allocates its state."""
    check_implementation(implementation)
    rule, logprobs = parse_rule(rule), parse_logprobs(logprobs, processed_logprobs, vocab_size)
    costs = _read_costs(target, rule, adaptive, cost)
    if rule._by_probability and noise is None:
        raise ValueError(
            f"the rule {type(rule).__name__} judges samples, so it needs sampling= and key="
        )
    grafts = _read_graft(graft, rule) and constraint is not None
    nodes, depth = _largest_tree(target, drafter, grafts)
    batch, capacity = text.shape
    rule = rule._bind(batch, depth, vocab_size)
    choices = Choices(noise, constraint, rule, logprobs, processed_logprobs, grafts)
    batch = local_batch(batch, mesh_of(target, drafter, memory))
    setup = setup_for(target, batch, capacity, nodes, vocab_size, rule, implementation, memory)
    costs = costs if nodes > 1 else None
    state = _allocate(target, drafter, setup, text, requests, choices, costs, nodes, depth)
    if memory is not None and state.memory is None:
        raise ValueError(
            f"memory was given, but the drafter {type(drafter).__name__} keeps none here"
        )
    return state


def setup_for(
    target: Target,
    batch: int,
    capacity: int,
    nodes: int,
    vocab_size: int,
    rule: Rule,
    implementation: Implementation,
    memory: Any = None,
) -> Setup:
    isolated = rule._by_probability
    max_block = max(nodes, _targets.chunk_width(target, batch, capacity, isolated))
    return Setup(batch, capacity, vocab_size, max_block, implementation, memory, isolated)


def _read_costs(target: Target, rule: Rule, adaptive: bool, cost: Cost | None) -> Any:
    """The table that sizes the trees, or None if their size is fixed."""
    if adaptive and rule._adapts:
        return cost_table(cost, target)
    if cost is not None:
        raise ValueError("cost only guides the tree's size, which adaptive=False or the rule fixes")
    return None


def _read_graft(graft: bool | None, rule: Rule) -> bool:
    if graft and rule._by_probability:
        # A graft widens every request's tree, and under such a rule the tree decides the tokens.
        raise ValueError(f"graft=True cannot be combined with the rule {type(rule).__name__}")
    return not rule._by_probability if graft is None else bool(graft)


def _largest_tree(target: Target, drafter: Drafter | None, grafts: bool) -> tuple[int, int]:
    """The most nodes that a round runs, and the most drafts on one path."""
    nodes, depth = (1, 0) if drafter is None else tree_shape(drafter)
    spare = SPARE_NODES if grafts else 0
    if nodes + spare > MAX_NODES:
        raise ValueError(
            f"the drafter's {nodes} nodes and {spare} for grafts are more than {MAX_NODES}"
        )
    nodes = min(nodes + spare, _targets.limit(target, "max_block"))
    return nodes, min(depth + spare, nodes - 1)


@functools.partial(jax.jit, static_argnames=("nodes", "depth"))
@per_shard(shared=("setup", "costs"), static=("nodes", "depth"))
def _allocate(
    target: Target,
    drafter: Drafter | None,
    setup: Setup,
    text: jax.Array,
    requests: Requests,
    choices: Choices,
    costs: jax.Array | None,
    nodes: int,
    depth: int,
) -> State:
    batch, capacity = text.shape
    text, requests, invalid = begun(text, requests, choices.noise, choices.rule, setup.vocab_size)
    zeros, k = jnp.zeros(batch, jnp.int32), choices.logprobs
    state = State(
        status=zeros + int(Status.RUNNING),
        text=text,
        lengths=requests.prompt_lengths,
        cache=target.init_cache(batch, capacity + setup.max_block),
        draft=None if drafter is None else drafter.init(setup),
        committed=zeros,
        resident=jnp.zeros(batch, bool) if _targets.is_paged(target) else None,
        requests=requests,
        noise=choices.noise,
        constraint=choices.constraint,
        rule=choices.rule,
        own_text=jnp.full_like(text, -1) if isinstance(choices.rule, TeacherForcing) else None,
        logprobs=None
        if k is None
        else Logprobs.empty(batch, capacity, k, choices.processed_logprobs),
        pace=None if costs is None else TreeBudget.start(target, costs, batch, nodes),
        rounds=zeros,
        proposed=zeros,
        accepted_by_depth=jnp.zeros((batch, depth), jnp.int32),
        drafted=jnp.zeros(text.shape, bool),
        vocab_size=setup.vocab_size,
        nodes=nodes,
        grafts=choices.grafts,
        drafter_name=type(drafter).__name__,
        implementation=setup.implementation,
    )
    # What came in as an argument must not go out as the same buffer: the state will be donated.
    return jax.tree.map(jnp.copy, finish_requests(state, {Status.INVALID_INPUT: invalid}))


def begun(
    text: jax.Array, requests: Requests, noise: Noise | None, rule: Rule, vocab_size: int
) -> tuple[jax.Array, Requests, jax.Array]:
    """The prompts alone, and bool [B]: the invalid requests, which are left with none."""
    in_prompt = jnp.arange(text.shape[1])[None] < requests.prompt_lengths[:, None]
    invalid = _invalid(jnp.where(in_prompt, text, 0), requests, noise, vocab_size)
    invalid |= rule._out_of_range(vocab_size)
    lengths = jnp.where(invalid, 0, requests.prompt_lengths)
    text = jnp.where(in_prompt & ~invalid[:, None], text, -1)
    return text, dataclasses.replace(requests, prompt_lengths=lengths), invalid


def _invalid(
    prompts: jax.Array, requests: Requests, noise: Noise | None, vocab_size: int
) -> jax.Array:
    """bool [B]: what would have raised, had it been concrete."""
    invalid = (
        ~within(prompts, vocab_size).all(1)
        | ~within(requests.prompt_lengths - 1, prompts.shape[1])
        | (requests.budgets < 0)
        | (requests.eos_token_ids >= vocab_size).any(-1)
    )
    if requests.stop_sequences is not None:
        invalid |= stop_sequences.out_of_range(requests.stop_sequences, vocab_size)
    return invalid if noise is None else invalid | options.out_of_range(noise.sampling)
