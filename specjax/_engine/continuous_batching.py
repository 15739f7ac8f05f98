"""Continuous batching: each row takes the next request as soon as its own has ended."""

import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._engine import host_grammars
from specjax._engine.admission import NewRequest, match_shapes, parse_new_request
from specjax._engine.generate import rounds_per_test, run_rounds
from specjax._engine.polling import RowStatus, read_outputs, read_status
from specjax._engine.prefill_loop import prefill_slice
from specjax._engine.prefix_cache import PrefixCache, PrefixStore, default_store, open_store
from specjax._engine.prefix_programs import (
    Hit,
    cached_prefix,
    compile_snapshot,
    index_and_free,
    load_hit,
)
from specjax._engine.request_source import RequestSource
from specjax._engine.requests import Request
from specjax._engine.rows import empty_rows, init_rows, place
from specjax._engine.sequence import Completion, Sequence, read_completion
from specjax._engine.time_slices import time_slices, turns_per_slice
from specjax._grammar.matcher import Matcher
from specjax._nn.cache_rows import share_pages
from specjax._protocols import Drafter, Target
from specjax._round.stopping import tokens_left
from specjax._sharding.mesh import (
    all_reduce_any,
    mesh_of,
    per_shard,
    round_robin_order,
    to_host,
)
from specjax._state.state import State, finish, pause_prefills, resume_prefills
from specjax._status import Status
from specjax._util.checks import static_int
from specjax._util.padding import pad_to
from specjax._util.records import copy_tree
from specjax._util.signals import run_uninterrupted

# A request is admitted only if all can then grow by so many tokens, or it would soon be preempted.
_HEADROOM = 16
# How long Ctrl-C waits for the caller's `requests` or `until`. An exception would end a generator.
_CALLBACK_SECONDS = 0.5
_SLICES_PER_ROUND = 2  # of a prefill: one chunk, which is timed, and then as many as fit a slice


def generate_many(
    target: Target,
    drafter: Drafter | None,
    requests: Iterable[Request | None],
    *,
    capacity: int,
    rows: int = 8,
    poll_every: int = 32,
    stream: bool = False,
    prefix_cache: PrefixCache | Literal[False] | None = None,
    **options: Any,
) -> "Completions":
    """Decodes any number of requests, and gives a `Completion` for each as soon as it ends.

    Each request gets the output that `generate` gives it alone.

    Args:
        requests: is read only while a row is free, so it may be lazy or endless. An item of None
            means that there is no request yet, and lets the others run on.
        capacity: the most tokens that a request may hold, prompt and output together.
        rows: how many run at once.
        poll_every: the most rounds between two looks at `cancel`, `Request.until` and `requests`.
        stream: at each such look, also give a `RUNNING` completion, with all its tokens so far, for
            each request that has new ones. Looks then come several times a second, if rounds are
            that fast, and rounds run between the slices of a long prefill.
        prefix_cache: one to carry from call to call, or False for none. By default a paged
            built-in model has one for this call alone.
        options: for `init_rows`.
    """
    if isinstance(requests, str) or not isinstance(requests, Iterable):
        raise TypeError(f"requests must be an iterable of Requests, got {type(requests).__name__}")
    poll_every = static_int("poll_every", poll_every, 1)
    arguments = inspect.signature(init_rows).bind(
        target, drafter, rows, capacity=capacity, **options
    )
    arguments.apply_defaults()
    rule = options.get("rule")
    if prefix_cache is None:
        store = default_store(target, drafter, rule)
    else:
        store = open_store(prefix_cache, target, drafter, rule)
    new_state = functools.partial(empty_rows, **arguments.arguments, store=store)
    return Completions(target, drafter, new_state, store, iter(requests), rule, poll_every, stream)


class Completions:
    """An iterator over each request's `Completion`. Get one from `generate_many`.

    It works only while it is asked for an item. After Ctrl-C, iterate again to go on.
    """

    # An exception may come between any two statements. So a request moves from one stage to the
    # next in a single assignment, and whatever was left half done can be done again.

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        new_state: Callable[[], State],
        store: PrefixStore | None,
        requests: Iterator[Request | None],
        rule: Any,
        poll_every: int,
        stream: bool,
    ) -> None:
        self._target, self._drafter, self._new_state = target, drafter, new_state
        self._state, self._state_is_lost = new_state(), False
        self._store, self._rule, self._poll_every = store, rule, poll_every
        self._stream = stream
        # A stream compiles them all at its start, so that no later request stalls the others.
        self._sizes_to_compile = store.snapshot_sizes(self._state) if store and stream else []
        self._last_read: tuple[State, RowStatus] | None = None
        self._slice = set[int](), 1  # the rows that were last timed, and how many turns then fit
        self._track(ended=False)
        self._source, self._sequences = RequestSource(requests), list[Sequence]()
        # On a mesh, the order in which rows are filled must alternate devices.
        self._mesh = mesh_of(self._state)
        order = round_robin_order(len(self._state.status), self._mesh)
        self._rows: list[int] = order.argsort().tolist()

    def __iter__(self) -> "Completions":
        return self

    def __next__(self) -> Completion:
        while not (ready := self._ready):
            for sequence in self._running.values():
                if (partial := sequence.partial) is not None:
                    sequence.partial, sequence.streamed = None, len(partial.tokens)
                    return partial
            if self._source.ended and not self._sequences:
                self._leave_store()
                raise self._source.take_failure() or StopIteration
            self._run_once()
        before, completion = self._sequences, ready[0]
        try:
            self._sequences = [other for other in before if other.completion is not completion]
            if self._source.ended and not self._sequences:
                self._leave_store()
            return completion
        except BaseException:
            self._sequences = before
            raise

    def cancel(self, id: Any) -> bool:
        """Ends the requests with this id that were read and have not ended; false if there is none.

        They complete as `CANCELLED`, with their tokens so far. Any thread may call it.
        """
        sequences = [s for s in self._sequences if s.completion is None and s.id == id]
        for sequence in sequences:
            sequence.cancelled = True
        return bool(sequences)

    @property
    def memory(self) -> Any:
        """What the drafter has learned, for the `memory` argument of a later call; or None."""
        self._restart_if_lost()
        return copy_tree(self._state.memory)

    @property
    def _waiting(self) -> list[Sequence]:
        return [s for s in self._sequences if s.completion is None and s.row is None]

    @property
    def _running(self) -> dict[int, Sequence]:
        return {s.row: s for s in self._sequences if s.completion is None and s.row is not None}

    @property
    def _ready(self) -> list[Completion]:
        return [s.completion for s in self._sequences if s.completion is not None]

    @property
    def _status(self) -> RowStatus:
        """Read once for each state, since a stream needs them after every round."""
        if self._last_read is None or self._last_read[0] is not self._state:
            self._last_read = self._state, read_status(self._state, self._mesh)
        return self._last_read[1]

    @property
    def _prefilling(self) -> set[int]:
        return self._status.prefilling

    @property
    def _matchers(self) -> host_grammars.Matchers:
        sequences = map(self._running.get, range(len(self._rows)))
        return [None if sequence is None else sequence.matcher for sequence in sequences]

    def _run_once(self) -> None:
        """Fills the rows and runs rounds. What has ended goes out before more is read."""
        self._restart_if_lost()
        if self._collect():
            return
        run_uninterrupted(self._admit, _CALLBACK_SECONDS)
        rounds, paused = self._poll_every, set[int]()
        if self._prefill():
            has_news, paused = self._collect(), self._prefilling
            if has_news and not self._ready:  # First tokens go out at once.
                return
            # At least one round, or requests that end in prefill could stall the rest.
            # One that is held back may fit now, by sharing the pages of a new prompt.
            rounds = 1 if has_news or paused or self._waiting else rounds
        matchers = [None if row in paused else own for row, own in enumerate(self._matchers)]
        if any(matchers):
            self._update(host_grammars.advance, matchers)
        elif self._running.keys() - paused:
            self._decode(rounds)

    def _update(self, program: Callable[..., State], *arguments: Any) -> None:
        """Runs a program that donates the state. If that fails, neither state is left."""

        def update() -> None:
            self._state_is_lost = True
            self._state = program(self._target, self._drafter, self._state, *arguments)
            self._state_is_lost = False
            self._track(ended=False)

        run_uninterrupted(update)

    def _track(self, *, ended: bool) -> None:
        if self._store is not None:
            self._store.track(self._state, ended=ended)

    def _leave_store(self) -> None:
        """Nothing more will run, so the next call may take the state's pool without a copy."""
        self._track(ended=True)
        self._store = None

    def _save(self, rows: list[int]) -> None:
        """Puts the rows' snapshots, and every request's pages, in the prefix cache."""
        if self._store is not None:
            while self._sizes_to_compile:
                self._update(compile_snapshot, self._sizes_to_compile.pop())
            self._store.save_snapshots(self._state, rows)
            if _targets.is_paged(self._target):
                self._update(index_and_free)

    def _restart_if_lost(self) -> None:
        """Sends the running requests back to wait. Run again, they give the same tokens."""
        if self._state_is_lost:
            for sequence in self._sequences:
                sequence.row = None
            self._state, self._state_is_lost = self._new_state(), False

    def _admit(self) -> None:
        """Admits requests into free rows."""
        rows = len(self._rows)
        # Bad requests take no row, and a long run of them must not hold up those that have one.
        while len(running := self._running) < rows and len(self._ready) < rows:
            if not (waiting := self._waiting):
                if self._take_next():
                    continue
                return
            row, new = next(row for row in self._rows if row not in running), waiting[0].parsed
            assert new is not None
            hit = self._store.find(self._state, row, new.prompt) if self._store else Hit(0)
            if running and _targets.is_paged(self._target) and not self._has_room(row, new, hit):
                return
            self._update(_place, row, new, hit)
            waiting[0].row = row

    def _has_room(self, row: int, new: NewRequest, hit: Hit) -> bool:
        which, hit = np.arange(len(self._rows)) == row, hit._replace(copies=None)
        prompt = pad_to(new.prompt, self._state.text.shape[1])
        return bool(to_host(_grants(self._target, self._state, which, prompt, hit)).all())

    def _take_next(self) -> bool:
        """Reads a request, if there is one. A bad one completes at once."""
        if (arrival := self._source.peek()) is None:
            return False
        number, request = arrival
        id = number if not isinstance(request, Request) or request.id is None else request.id
        try:
            parsed, matcher = self._parse(request)
            sequence = Sequence(id, request.until, parsed, matcher)
        except (TypeError, ValueError) as error:
            refusal = Completion(id, [], Status.INVALID_INPUT, str(error))
            sequence = Sequence(id, completion=refusal)
        self._sequences, self._source.taken = [*self._sequences, sequence], number + 1
        return True

    def _parse(self, request: Request) -> tuple[NewRequest, Matcher | None]:
        grammar = None
        if isinstance(request, Request):
            if not (request.until is None or callable(request.until)):
                raise TypeError(f"until must be a function of a token, got {request.until!r:.80}")
            if request.rule is None:
                request = dataclasses.replace(request, rule=self._rule)
            if grammar := host_grammars.grammar_of(request.constraint):
                request = dataclasses.replace(request, constraint=None)
        parsed = parse_new_request(self._target, self._state, request)
        own, vocab_size = parsed.requests, self._state.vocab_size
        return parsed, host_grammars.new_matcher(
            grammar, parsed.prompt, own.eos_token_ids, vocab_size, own.rule
        )

    def _prefill(self) -> bool:
        """Runs the prompts of newly admitted requests, and says whether there were any."""
        if not self._prefilling:
            return False
        bitmask = host_grammars.first_bitmask(self._matchers, self._state.vocab_size)
        bitmask = None if bitmask is None else bitmask[:, None]
        # Where drafts decide the tokens, a round must not disturb a half-prefilled drafter.
        pauses = self._stream and not self._state.requests.rule._by_probability
        for chunks in itertools.islice(time_slices(), _SLICES_PER_ROUND if pauses else None):
            stops: Any = self._store.snapshot_points(self._state) if self._store else -1
            self._update(functools.partial(prefill_slice, admitted=True), bitmask, chunks, stops)
            if self._store:
                self._store.save_prompts(self._state, stops)
            if not self._prefilling:
                break
        self._save([])  # It shares the pages of all prompts, unfinished ones too.
        self._slice = set(), 1  # Rounds may now take longer.
        return True

    def _decode(self, rounds: int) -> None:
        """Runs up to so many rounds, until a request ends. A stream takes one slice of time."""
        group, running = min(rounds_per_test(), self._poll_every), self._status.running
        left = max(1, rounds // group)
        while left:
            timed_rows, turns = self._slice
            turns, began = min(turns, left) if timed_rows == running else 1, time.perf_counter()
            self._update(functools.partial(_advance, group=group), turns)
            if self._status.running != running:
                return
            self._slice = running, turns_per_slice(turns, time.perf_counter() - began)
            left = 0 if self._stream else left - turns

    def _collect(self) -> bool:
        """Completes the requests that have ended or must end. True if there is news to hand out."""
        before, had_rows = len(self._ready), set(self._running)
        for sequence in self._waiting:
            if sequence.cancelled:
                sequence.completion = Completion(sequence.id, [], Status.CANCELLED)
        running, _, new_tokens = self._status
        for row, sequence in self._running.items():
            is_due = sequence.until is not None or (
                self._stream and new_tokens[row] > sequence.streamed
            )
            if row not in running or sequence.cancelled or is_due:
                run_uninterrupted(functools.partial(self._poll, sequence), _CALLBACK_SECONDS)
        if ended := running - self._running.keys():
            self._state = finish(self._state, np.isin(np.arange(len(self._rows)), list(ended)))
        if freed := had_rows - set(self._running):
            self._save(sorted(freed))
        return len(self._ready) > before or any(s.partial for s in self._running.values())

    def _poll(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        completion = read_completion(sequence, read_outputs(self._state, sequence.row, self._mesh))
        if completion.status != Status.RUNNING:
            sequence.completion = completion
        elif self._stream and len(completion.tokens) > sequence.streamed:
            sequence.partial = completion


def _place(
    target: Target, drafter: Drafter | None, state: State, row: int, new: NewRequest, hit: Hit
) -> State:
    state, new = match_shapes(state, new)
    state = place(target, drafter, state, np.arange(len(state.status)) == row, new)
    return load_hit(target, drafter, state, row, hit)


@functools.partial(jax.jit, donate_argnums=2, static_argnames="group")
@per_shard(static=("group",))
def _advance(
    target: Target, drafter: Drafter | None, state: State, turns: int, group: int
) -> State:
    """Runs a `group` of rounds up to `turns` times, while no request ends."""
    state = pause_prefills(state)
    before, busy = state.running, all_reduce_any(state.running.any())

    def goes_on(carry: tuple[jax.Array, State]) -> jax.Array:
        return (carry[0] < turns) & busy & ~all_reduce_any((carry[1].running != before).any())

    def run(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        return carry[0] + 1, run_rounds(target, drafter, group, carry[1])

    return resume_prefills(jax.lax.while_loop(goes_on, run, (jnp.int32(0), state))[1])


@jax.jit
@per_shard(shared=("prompt",))
def _grants(
    target: Target, state: State, which: jax.Array, prompt: jax.Array, hit: Hit
) -> jax.Array:
    """All true if the pool could hold a new `prompt` [C] too, given the pages that it shares."""
    slots = jnp.where(state.running, state.lengths + tokens_left(state).clip(max=_HEADROOM), 0)
    slots = jnp.where(which, ((prompt >= 0).sum() + _HEADROOM).clip(max=len(prompt)), slots)
    cache = state.cache
    if state.keeps_finished:
        cache = share_pages(cache, which, *cached_prefix(state, prompt, hit))
    return _targets.reserve(target, cache, slots.astype(jnp.int32))[1]
