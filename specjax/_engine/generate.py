"""Starting requests, and running them to their end."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from specjax import _targets
from specjax._backends.dispatch import Implementation
from specjax._engine import host_grammars
from specjax._engine.host_grammars import Matchers
from specjax._engine.prefill_loop import run_prefill
from specjax._engine.prefix_cache import (
    PrefixCache,
    load_prompts,
    open_store,
    rewinds_fully,
    store_of,
)
from specjax._engine.requests import (
    Request,
    choose_capacity,
    parse_eos,
    parse_prompts,
    parse_requests,
)
from specjax._engine.start import start
from specjax._engine.time_slices import time_slices
from specjax._protocols import Drafter, Target
from specjax._round.rules import Rule
from specjax._round.step import step
from specjax._sampling.options import Sampling
from specjax._sampling.processors import parse_bitmask
from specjax._sharding.mesh import per_shard, to_host
from specjax._state.cost import Cost
from specjax._state.outputs import Result
from specjax._state.state import State
from specjax._status import Status
from specjax._util.checks import is_traced
from specjax._util.control_flow import repeat
from specjax._util.devices import on_gpu
from specjax._util.padding import pad_to

# A GPU waits for the host at each test of a loop. But each round that it runs between two tests may
# turn out to be one too many, and costs as much as any other.
_GPU_ROUNDS_PER_TEST = 4


def init(
    target: Target,
    drafter: Drafter | None,
    prompts: Any,
    *,
    max_new_tokens: Any,
    prompt_lengths: Any = None,
    eos_token_ids: Any = None,
    stop_sequences: Any = None,
    capacity: int | None = None,
    sampling: Sampling | None = None,
    key: Any = None,
    logprobs: int | None = None,
    processed_logprobs: bool = False,
    constraint: Any = None,
    graft: bool | None = None,
    bitmask: Any = None,
    rule: Rule | None = None,
    memory: Any = None,
    adaptive: bool = True,
    cost: Cost | None = None,
    implementation: Implementation = None,
    logits_processor: Any = None,
    prefix_cache: PrefixCache | None = None,
) -> State:
    """Runs the prompts and emits each request's first token.

    Args:
        target: the model whose output is wanted.
        drafter: a drafter, or None for plain decoding.
        prompts: lists of token ids, or a right-padded array [B, P], which may be traced.
        max_new_tokens: an int, or one for each request. If traced, `capacity` is needed.
        prompt_lengths: [B], for an array of prompts. Entries past a length are ignored.
        eos_token_ids: any number of ids, `()` for none. By default the target's.
        stop_sequences: lists of ids for all requests, a list of such lists for each, or [B, S, L]
            padded with -1. One ends a request when it appears in the output, and is kept there.
        capacity: the most tokens that a request may hold, prompt and output together. By default
            enough, rounded up to a power of two. The target's context bounds it.
        sampling: by default greedy.
        key: one JAX key for each request, or one key, which means `fold_in(key, i)` for request i.
        logprobs: k, to get each token's log-probability and its k likeliest alternatives.
        processed_logprobs: take them from the distribution that was sampled, not the raw logits.
        constraint: from `specjax.constraints`; or a list with one, or None, for each request.
        graft: jump-forward decoding: whether text that the constraint forces is added to the
            drafts. By default it is, unless the rule accepts by probability.
        bitmask: int32 [B, ceil(V / 32)], for the first token; see `verify`. Not for `generate`.
        rule: from `specjax.rules`. By default the one that gives plain decoding's very tokens.
        memory: an earlier `result.memory` from the same kind of drafter, to go on from.
        adaptive: whether to run only as much of each tree as is expected to pay.
        cost: what a pass costs, from `tune`. By default the target's or the platform's.
        implementation: for the round's own operations; a model has its own.
        logits_processor: a pure function, or a callable pytree, from one request's float32 logits
            [V] and its `History` to new logits. It comes before constraints and the temperature.
        prefix_cache: to reuse what earlier calls computed. `init` alone cannot hand it the answers,
            and takes a paged model's pool out of it.
    """
    _targets.require_target("target", target)
    vocab_size = _targets.vocab_size(target)
    batch = Request(
        prompts,
        max_new_tokens,
        prompt_length=prompt_lengths,
        eos_token_ids=eos_token_ids,
        stop_sequences=stop_sequences,
        sampling=sampling,
        key=key,
        constraint=constraint,
        rule=rule,
    )
    prompts, requests = parse_requests(target, vocab_size, batch, batched=True)
    held = choose_capacity(
        capacity, prompts.shape[1], requests, _targets.limit(target, "max_context")
    )
    if bitmask is not None:
        bitmask = parse_bitmask(bitmask, "B W", vocab_size, B=len(prompts))[:, None]

    store = open_store(prefix_cache, target, drafter, rule)
    state = start(
        target,
        drafter,
        vocab_size,
        pad_to(prompts, held),
        requests,
        graft=graft,
        logprobs=logprobs,
        processed_logprobs=processed_logprobs,
        memory=memory,
        adaptive=adaptive,
        cost=cost,
        implementation=implementation,
        logits_processor=logits_processor,
        store=store,
    )
    if store is not None:
        state = load_prompts(target, drafter, state, store)
    saving = None if store is None or rewinds_fully(state) else store
    state = run_prefill(target, drafter, state, bitmask, store=saving)
    if is_traced(state):
        width = capacity if is_traced(requests.budgets) else int(requests.budgets.max())
        state = dataclasses.replace(state, width=width)
    return state


def init_with_matchers(
    target: Target, drafter: Drafter | None, prompts: Any, **options: Any
) -> tuple[State, Matchers | None]:
    """`init`, for a loop that can match grammars on the host. None if no request has one."""
    given = options.get("constraint")
    each = list(given) if isinstance(given, list | tuple) else [given]
    # Under `jit` a new array is traced, even if every argument is a constant.
    if not any(map(host_grammars.grammar_of, each)) or is_traced(
        (target, drafter, prompts, options, jax.device_put(0))
    ):
        return init(target, drafter, prompts, **options), None
    _targets.require_target("target", target)
    vocab_size = _targets.vocab_size(target)
    prompts, lengths = parse_prompts("prompts", prompts, options.get("prompt_lengths"), vocab_size)
    each = each if isinstance(given, list | tuple) else each * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(
            f"constraint must have one entry for each of {len(prompts)} prompts, got {len(each)}"
        )
    eos = parse_eos(options.get("eos_token_ids"), target, vocab_size)
    matchers = [
        host_grammars.new_matcher(constraint, prompt[:length], eos, vocab_size, options.get("rule"))
        for constraint, prompt, length in zip(each, prompts, lengths, strict=True)
    ]
    rest = [None if matcher else own for own, matcher in zip(each, matchers, strict=True)]
    options |= {
        "prompt_lengths": lengths,
        "constraint": rest if any(own is not None for own in rest) else None,
        "bitmask": host_grammars.first_bitmask(matchers, vocab_size),
    }
    return init(target, drafter, prompts, **options), matchers


def generate(target: Target, drafter: Drafter | None, prompts: Any, **options: Any) -> Result:
    """Decodes every request to its end. It takes `init`'s arguments.

    The tokens are those that plain decoding gives, whatever the drafter proposes. Under `jit` it is
    one compiled loop. Outside, that loop returns to Python several times a second, for Ctrl-C.
    """
    refuse_bitmask(options)
    state, matchers = init_with_matchers(target, drafter, prompts, **options)
    store = store_of(options.get("prefix_cache"))
    if matchers:
        state = host_grammars.run_with_matchers(target, drafter, state, matchers)
    else:
        state = run(target, drafter, state)
    if store is not None:
        store.track(state, ended=True)
    return state.result()


# So that `help` and editors show the arguments.
generate.__signature__ = inspect.signature(init).replace(return_annotation=Result)  # type: ignore[attr-defined]


def run(target: Target, drafter: Drafter | None, state: State) -> State:
    """Runs rounds until every request has ended, and donates the state."""
    slices = time_slices()
    while not is_traced((target, drafter, state)):
        if not (to_host(state.status) == Status.RUNNING).any():
            return state
        state = decode_loop(target, drafter, state, next(slices))
    return decode_loop(target, drafter, state)


@functools.partial(jax.jit, donate_argnums=2)
@per_shard()
def decode_loop(
    target: Target, drafter: Drafter | None, state: State, turns: int | None = None
) -> State:
    """`run` as one program, which stops after `turns` times `rounds_per_test()` rounds if given."""
    rounds = functools.partial(run_rounds, target, drafter, rounds_per_test())
    if turns is None:
        return jax.lax.while_loop(lambda state: state.running.any(), rounds, state)
    return jax.lax.while_loop(
        lambda carry: (carry[0] < turns) & carry[1].running.any(),
        lambda carry: (carry[0] + 1, rounds(carry[1])),
        (jnp.int32(0), state),
    )[1]


def rounds_per_test() -> int:
    """How many rounds a compiled loop runs between two tests of whether requests have ended."""
    return _GPU_ROUNDS_PER_TEST if on_gpu() else 1


def run_rounds(target: Target, drafter: Drafter | None, rounds: int, state: State) -> State:
    """A round changes nothing for a request that has ended."""
    return repeat(rounds, lambda state: step(target, drafter, state)[0], state)


def refuse_bitmask(options: dict[str, Any]) -> None:
    if options.get("bitmask") is not None:
        raise ValueError("a bitmask covers one round: use init, propose and verify, or constraint=")


jitted_step = jax.jit(step, donate_argnums=2)
