"""Later requests reuse what earlier ones computed, and get the output that they get alone."""

import collections
import functools

import jax
import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from support.prefixes import CAPACITY, TESTS, load, own_draws, random_text

import specjax
from specjax import PrefixCache, Request, Sampling, Status, drafters, models
from specjax._engine import prefix_programs
from specjax._nn.cache_rows import shared_pool
from specjax._round.prefix_sharing import Forks, fork

pytestmark = pytest.mark.long

ROWS, PAGES, PAGE_SIZE, KEY = 3, 18, 4, jax.random.key(0)
DRAFTER = drafters.Lookup(4)


@functools.cache
def paged():
    return load("llama").paged(pages=PAGES, page_size=PAGE_SIZE)


@functools.cache
def alone(prompt, count, name="llama"):
    return own_draws(load(name), list(prompt), KEY, count)


def request(prompt, count, **options):
    return Request(prompt, count, eos_token_ids=(), sampling=Sampling(1.0), key=KEY, **options)


def serve(requests, target=None, drafter=DRAFTER, **options):
    options = {"rows": ROWS, "capacity": CAPACITY, "logprobs": 0, "poll_every": 1} | options
    return specjax.generate_many(target or paged(), drafter, requests, **options)


def one_by_one(prompts, count=5, name="llama", **options):
    """Each prompt's `cached_tokens`, in a call of its own."""
    cached, options = [], {"prefix_cache": PrefixCache()} | options
    for prompt in prompts:
        [done] = serve([request(prompt, count)], **options)
        assert (done.tokens, done.logprobs.tolist()) == alone(tuple(prompt), count, name)
        cached.append(done.cached_tokens)
    return cached


def next_turn(prompt, seed, name="llama"):
    return prompt + alone(tuple(prompt), 5, name)[0] + random_text(seed, 7)


def test_requests_share_with_running_and_finished_ones_by_default():
    system = random_text(0, 22)
    prompts = [[*system, 1, i] for i in range(5)]
    done = sorted(serve([request(prompt, 5) for prompt in prompts]), key=lambda c: c.id)
    assert [c.cached_tokens for c in done] == [0, 23, 23, 23, 23]
    assert [c.tokens for c in done] == [alone(tuple(prompt), 5)[0] for prompt in prompts]


def test_a_turn_pays_only_for_its_new_tokens():
    first = random_text(0, 13)
    second = next_turn(first, 1)
    # An answer's last token is pending, so it is not in the cache.
    assert one_by_one([first, second, next_turn(second, 2), first]) == [0, 17, 29, 12]


def test_the_least_recently_used_pages_go_first_and_from_the_end():
    a, b, c = ([seed, *random_text(seed, 27)] for seed in range(3))  # 7 pages each, of 18
    assert one_by_one([a, b, a, c, a, b], count=1) == [0, 0, 27, 0, 27, 12]


def test_a_page_counts_only_after_the_same_text():
    page, other = random_text(0, 4), random_text(1, 4)
    prompts = [[1] * 4 + page + [3], [2] * 4 + other + [3], [1] * 4 + other + [3]]
    assert one_by_one(prompts) == [0, 0, 4]


def test_samples_that_hit_one_token_evict_no_more_than_one_prompt_would():
    cache, (a, b) = PrefixCache(), ([1, *random_text(seed, 23)] for seed in range(2))
    for prompt in a, b, a:
        done = list(serve([request(prompt, 1)] * 2, prefix_cache=cache))
    assert [completion.cached_tokens for completion in done] == [23, 23]


def test_new_weights_empty_the_cache():
    cache, prompt = PrefixCache(), random_text(0, 13)
    assert one_by_one([prompt, prompt], prefix_cache=cache) == [0, 12]
    norm = {"model.layers.0.input_layernorm.weight": np.full(paged().config.hidden_size, 2.0)}
    [done] = serve([request(prompt, 5)], models.with_weights(paged(), norm), prefix_cache=cache)
    assert done.cached_tokens == 0
    assert done.tokens == own_draws(models.with_weights(load("llama"), norm), prompt, KEY, 5)[0]


def test_a_call_that_was_left_unfinished_gives_its_prompt_and_can_go_on():
    cache, prompt = PrefixCache(), random_text(0, 13)
    left = serve([request([1], 1), request(prompt, 20)], prefix_cache=cache)
    next(left)
    assert one_by_one([prompt], prefix_cache=cache) == [12]
    assert next(left).tokens == alone(tuple(prompt), 20)[0]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "head"), [("gemma3", None), ("qwen3_5", "mtp")])
def test_windows_recurrent_layers_and_heads_reuse_a_turn_or_most_of_a_prompt(name, head):
    first, target = random_text(0, 40), load(name).paged(pages=64, page_size=PAGE_SIZE)
    # As where a template drops the `<think>` that opened the last answer.
    rewritten = first[:-4] + random_text(2, 9)
    prompts = [first, next_turn(first, 1, name), rewritten, first, first[:30]]
    cached = one_by_one(prompts, name=name, target=target, drafter=head and load(head))
    assert cached == [0, 44, 32, 32, 0]


@pytest.mark.thorough
def test_generate_too_copies_a_recurrent_state_before_the_end_of_the_prompt():
    first, cache, cached = random_text(0, 40), PrefixCache(), []
    options = {"max_new_tokens": 5, "eos_token_ids": (), "sampling": Sampling(1.0), "key": KEY}
    options |= {"capacity": CAPACITY, "prefix_cache": cache}
    for prompt in first, first[:-4] + random_text(2, 9):
        result = specjax.generate(load("qwen3_5"), None, [prompt] * 2, **options)
        assert result.tokens[0].tolist() == alone(tuple(prompt), 5, "qwen3_5")[0]
        cached.append(int(result.cached_tokens[0]))
    assert cached == [0, 32]


@pytest.mark.thorough
def test_the_snapshots_that_nobody_asked_for_stay_small():
    target = load("gemma3").paged(pages=64, page_size=PAGE_SIZE)
    completions = serve([request([i, 1, 2], 2) for i in range(20)], target, None)
    store = completions._store
    assert len(list(completions)) == 20
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(completions._state.cache))
    assert 0 < sum(snapshot.nbytes for snapshot in store._snapshots) < size


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen3_moe", "ministral3_vision"])
def test_experts_and_scaled_queries_give_the_same_bits_after_a_cached_prefix(name):
    first, target = random_text(0, 13), load(name).paged(pages=PAGES, page_size=PAGE_SIZE)
    assert one_by_one([first, next_turn(first, 1, name)], name=name, target=target) == [0, 17]


@pytest.mark.thorough
def test_generate_carries_a_dense_cache_to_a_larger_capacity():
    cache, prompt, cached = PrefixCache(), random_text(0, 13), []
    options = {"max_new_tokens": 5, "eos_token_ids": (), "sampling": Sampling(1.0), "logprobs": 0}
    for capacity in 32, CAPACITY, CAPACITY:
        result = specjax.generate(
            load("llama"),
            None,
            [prompt],
            key=KEY,
            capacity=capacity,
            prefix_cache=cache,
            **options,
        )
        assert (result.tokens[0].tolist(), result.logprobs[0].tolist()) == alone(tuple(prompt), 5)
        prompt, cached = next_turn(prompt, 1), [*cached, int(result.cached_tokens[0])]
    assert cached == [0, 17, 29]


SEEN = collections.Counter()


class Caching(stateful.RuleBasedStateMachine):
    """Requests that start alike arrive, run and are cancelled, in a pool that is too small."""

    def __init__(self):
        super().__init__()
        self.queue, self.open, self.texts = [], {}, [random_text(seed, 24) for seed in range(2)]
        source = iter(lambda: self.queue.pop(0) if self.queue else None, "never")
        self.completions, self.shared, self.cached = serve(source), {}, np.zeros(PAGES, bool)
        update = self.completions._update

        def checked(*arguments):
            update(*arguments)
            self.check_pages()

        self.completions._update = checked

    @stateful.rule(
        text=st.integers(0, 99), cut=st.integers(0, 36), tail=st.integers(0, 3), long=st.booleans()
    )
    def submit(self, text, cut, tail, long):
        prompt = self.texts[text % len(self.texts)][: 40 - cut] + [tail] * tail
        id = len(self.texts)
        self.open[id] = alone(tuple(prompt), 28 if long else 5)
        self.texts.append(prompt + self.open[id][0])
        self.queue.append(request(prompt, len(self.open[id][0]), id=id))

    @stateful.rule(turns=st.integers(1, 12))
    def run(self, turns=1):
        for _ in range(turns):
            self.completions._run_once()
            while self.completions._ready:
                done = next(self.completions)
                tokens, logprobs = self.open.pop(done.id)
                size = len(done.tokens) if done.status == Status.CANCELLED else len(tokens)
                assert (done.tokens, done.logprobs.tolist() if size else []) == (
                    tokens[:size],
                    logprobs[:size],
                )
                SEEN["cancelled"] += done.status == Status.CANCELLED

    @stateful.precondition(lambda self: len(self.open) > 2)
    @stateful.rule()
    def cancel(self):
        self.completions.cancel(min(self.open))

    def check_pages(self):
        state = self.completions._state
        pool = shared_pool(state.cache)
        table, kv, cached = np.array(pool.table), np.array(pool.kv), np.array(pool.index.cached)
        resident, running = np.array(state.progress.resident), np.array(state.running)
        slots = np.maximum(
            state.progress.committed.tolist(), state.requests.prompt_lengths.tolist()
        )
        assert ((table >= 0).sum(1) == -(-slots * resident // PAGE_SIZE)).all()
        assert sorted(np.array(pool.index.eviction_order)) == list(range(PAGES))
        owners = np.bincount(table[table >= 0], minlength=PAGES)
        shared = {
            page: kv[..., page * PAGE_SIZE : (page + 1) * PAGE_SIZE, :].tobytes()
            for page in np.flatnonzero(owners > 1)
        }
        assert all(self.shared.get(page, content) == content for page, content in shared.items())
        SEEN["shared"] += len(shared)
        SEEN["evicted"] += (self.cached & ~cached).any()
        SEEN["preempted"] += (running & ~resident & (np.array(state.progress.committed) > 0)).any()
        self.shared, self.cached = shared, cached

    def teardown(self):
        while self.open:
            self.run()
        assert (np.array(shared_pool(self.completions._state.cache).table) < 0).all()


def test_sharing_eviction_preemption_and_cancelling_in_any_order():
    options = {"deadline": None, "derandomize": True, "database": None}
    stateful.run_state_machine_as_test(
        Caching, settings=settings(max_examples=20, stateful_step_count=25, **options)
    )
    assert all(SEEN[event] for event in ("shared", "evicted", "preempted", "cancelled"))


@pytest.mark.parametrize("pages", [None, 4096])
def test_loading_a_prefix_copies_no_more_than_a_row(pages):
    model = models.from_pretrained(TESTS / "models/golden/llama_tied_bf16", max_context=2048)
    model = model if pages is None else model.paged(pages=pages)
    state = specjax.generate_many(model, None, [], rows=32, capacity=2048)._state
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state.cache))
    zeros = np.zeros(32, np.int32)
    programs = [fork.lower(model, None, state, Forks(zeros, zeros, zeros))]
    if pages is None:
        hit = prefix_programs.Hit(1, True, prefix_programs.copy_row(state, zeros > 0, 2048))
    else:
        hit = prefix_programs.Hit(1)
        programs.append(prefix_programs.index_and_free.lower(model, None, state))
    programs.append(prefix_programs._load.lower(model, None, state, zeros > 0, hit))
    for program in programs:
        memory = program.compile().memory_analysis()
        assert memory.alias_size_in_bytes >= size
        assert memory.temp_size_in_bytes < size / 3
