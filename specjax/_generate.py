"""Starting requests, and running them to their end."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _requests, _targets
from specjax._emit import end
from specjax._pace import Cost, Pace, cost_table
from specjax._prefill import chunk_width, prefill
from specjax._protocols import Drafter, Setup, Target
from specjax._requests import Requests
from specjax._round import step
from specjax._state import Result, State
from specjax._status import Status
from specjax.ops._checks import INT32, MAX_NODES, is_traced, static_int
from specjax.ops._dispatch import Implementation, check_implementation
from specjax.ops._indexing import within


def init(
    target: Target,
    drafter: Drafter | None,
    prompts: Any,
    *,
    max_new_tokens: Any,
    prompt_lengths: Any = None,
    eos_token_ids: Any = None,
    capacity: int | None = None,
    memory: Any = None,
    adaptive: bool = True,
    cost: Cost | None = None,
    implementation: Implementation = None,
) -> State:
    """Runs the prompts and emits each request's first token.

    Args:
        target: the model whose output is wanted.
        drafter: a drafter, or None for plain decoding.
        prompts: lists of token ids, or a right-padded array [B, P], which may be traced.
        max_new_tokens: an int, or one for each request. If traced, `capacity` is needed.
        prompt_lengths: [B], for an array of prompts. Entries past a length are ignored.
        eos_token_ids: any number of ids, `()` for none. By default the target's.
        capacity: the most tokens that a request may hold, prompt and output together. By default
            enough, rounded up to a power of two. The target's context bounds it.
        memory: an earlier `result.memory` from the same kind of drafter, to go on from.
        adaptive: whether to run only as much of each tree as is expected to pay.
        cost: what a pass costs, from `tune`. By default the target's or the platform's.
        implementation: for the round's own operations; a model has its own.
    """
    check_implementation(implementation)
    _targets.check_target("target", target)
    nodes = min(_drafter_nodes(drafter), _targets.limit(target, "max_block"))
    if cost is not None and not adaptive:
        raise ValueError("cost only guides the tree's size, and adaptive=False fixes that")
    vocab_size = _targets.vocab_size(target)
    prompts, lengths = _requests.read_prompts(prompts, prompt_lengths, vocab_size)
    budgets = _requests.read_budgets(max_new_tokens, len(prompts))
    if eos_token_ids is None:
        eos_token_ids = getattr(target, "eos_token_ids", None)
    eos = _requests.read_eos(() if eos_token_ids is None else eos_token_ids, vocab_size)
    context = _targets.limit(target, "max_context")
    held = _requests.choose_capacity(capacity, prompts.shape[1], lengths, budgets, context)
    max_block = max(nodes, chunk_width(target, len(prompts), held))
    if len(prompts) * (held + max_block) > INT32.max:
        raise ValueError(
            f"{len(prompts)} requests with a capacity of {held} need more slots than int32 can "
            "count; lower max_new_tokens or capacity"
        )

    state = _empty_state(
        target,
        drafter,
        Setup(len(prompts), held, vocab_size, max_block, implementation, memory),
        _requests.padded_to(prompts, held),
        Requests(lengths, budgets, eos),
        cost_table(cost, target) if adaptive and nodes > 1 else None,
        nodes,
    )
    if memory is not None and getattr(state.draft, "memory", None) is None:
        raise ValueError(f"memory was given, but the drafter {type(drafter).__name__} keeps none")
    state = prefill(target, drafter, state)
    if is_traced(state):
        width = capacity if is_traced(budgets) else int(budgets.max())
        state = dataclasses.replace(state, width=width)
    return state


def generate(target: Target, drafter: Drafter | None, prompts: Any, **options: Any) -> Result:
    """Decodes every request to its end, in one compiled loop. It takes `init`'s arguments.

    The tokens are those that plain decoding gives, whatever the drafter proposes.
    """
    return run(target, drafter, init(target, drafter, prompts, **options)).result()


# So that `help` and editors show the arguments.
generate.__signature__ = inspect.signature(init).replace(return_annotation=Result)  # type: ignore[attr-defined]


@functools.partial(jax.jit, donate_argnums=2)
def run(target: Target, drafter: Drafter | None, state: State) -> State:
    return jax.lax.while_loop(
        lambda state: state.running.any(), lambda state: step(target, drafter, state)[0], state
    )


jitted_step = jax.jit(step, donate_argnums=2)


def _drafter_nodes(drafter: Drafter | None) -> int:
    if drafter is None:
        return 1
    _targets.check_pytree("drafter", drafter, ("init", "observe", "propose"))
    return static_int("the drafter's nodes", getattr(drafter, "nodes", None), 1, MAX_NODES)


@functools.partial(jax.jit, static_argnames="nodes")
def _empty_state(
    target: Target,
    drafter: Drafter | None,
    setup: Setup,
    text: jax.Array,
    requests: Requests,
    costs: jax.Array | None,
    nodes: int,
) -> State:
    lengths = requests.prompt_lengths
    in_prompt = jnp.arange(setup.capacity)[None] < lengths[:, None]
    invalid = (
        (in_prompt & ~within(text, setup.vocab_size)).any(1)
        | ~within(lengths - 1, setup.capacity)
        | (requests.budgets < 0)
        | (requests.eos_token_ids >= setup.vocab_size).any()
    )
    lengths = jnp.where(invalid, 0, lengths)
    depth = static_int("the drafter's depth", getattr(drafter, "depth", nodes - 1), 0)
    zeros = jnp.zeros(setup.batch, jnp.int32)
    state = State(
        status=zeros + int(Status.RUNNING),
        text=jnp.where(in_prompt & ~invalid[:, None], text, -1),
        lengths=lengths,
        cache=target.init_cache(setup.batch, setup.capacity + setup.max_block),
        draft=None if drafter is None else drafter.init(setup),
        committed=zeros,
        requests=dataclasses.replace(requests, prompt_lengths=lengths),
        pace=None if costs is None else Pace.start(costs, setup.batch, nodes),
        rounds=zeros,
        proposed=zeros,
        accepted_by_depth=jnp.zeros((setup.batch, min(depth, nodes - 1)), jnp.int32),
        vocab_size=setup.vocab_size,
        nodes=nodes,
        implementation=setup.implementation,
    )
    # What came in as an argument must not go out as the same buffer: the state will be donated.
    return jax.tree.map(jnp.copy, end(state, {Status.INVALID_INPUT: invalid}))
