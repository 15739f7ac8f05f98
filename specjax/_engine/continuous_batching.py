"""Continuous batching: each row takes the next request as soon as its own has ended."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._engine import host_grammars
from specjax._engine.admission import NewRequest, match_shapes, parse_new_request
from specjax._engine.generate import rounds_per_test, run_rounds
from specjax._engine.request_source import RequestSource
from specjax._engine.requests import Request
from specjax._engine.rows import init_rows, place
from specjax._engine.time_slices import time_slices
from specjax._grammar.matcher import Matcher
from specjax._protocols import Drafter, Target
from specjax._round.prefill import any_waiting, prefill_admitted
from specjax._round.stopping import tokens_left
from specjax._sharding.mesh import (
    all_gather_rows,
    all_reduce_any,
    mesh_of,
    per_shard,
    round_robin_order,
    to_host,
)
from specjax._state.outputs import Outputs
from specjax._state.state import State, finish
from specjax._status import Status, fault
from specjax._util.checks import static_int
from specjax._util.records import copy_tree
from specjax._util.signals import run_uninterrupted

# A request is admitted only if all can then grow by so many tokens, or it would soon be preempted.
_HEADROOM = 16
# How long Ctrl-C waits for the caller's `requests` or `until`. An exception would end a generator.
_CALLBACK_SECONDS = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    """What one request produced: a row of a `Result`, unpadded. Get one from `Completions`.

    Attributes:
        id: the request's.
        tokens: new tokens, EOS included.
        status: why it ended. A bad request has `INVALID_INPUT`.
        error: what went wrong, or None. It is set where `Result.raise_for_status` would raise.
        rounds: target passes after the prompt.
        proposed: drafts that the target ran.
        drafted: bool [L], where L is `len(tokens)`; true for an accepted draft.
        logprobs: float32 [L]. These three are None unless asked for.
        top_tokens: int32 [L, k].
        top_logprobs: float32 [L, k].
        own_tokens: int32 [L] under teacher forcing, else None.
    """

    id: Any
    tokens: list[int]
    status: Status
    error: str | None = None
    rounds: int = 0
    proposed: int = 0
    drafted: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    logprobs: np.ndarray | None = None
    top_tokens: np.ndarray | None = None
    top_logprobs: np.ndarray | None = None
    own_tokens: np.ndarray | None = None

    @property
    def accepted(self) -> int:
        """Drafts that were emitted."""
        return int(self.drafted.sum())


def generate_many(
    target: Target,
    drafter: Drafter | None,
    requests: Iterable[Request | None],
    *,
    capacity: int,
    rows: int = 8,
    poll_every: int = 32,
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
        options: for `init_rows`.
    """
    if isinstance(requests, str) or not isinstance(requests, Iterable):
        raise TypeError(f"requests must be an iterable of Requests, got {type(requests).__name__}")
    poll_every = static_int("poll_every", poll_every, 1)
    new_state = functools.partial(init_rows, target, drafter, rows, capacity=capacity, **options)
    return Completions(target, drafter, new_state, iter(requests), options.get("rule"), poll_every)


@dataclasses.dataclass(eq=False)
class _Sequence:
    """A request from its arrival until it is handed out. It waits, has a row, or has completed."""

    id: Any
    until: Any = None
    parsed: NewRequest | None = None
    matcher: Matcher | None = None
    row: int | None = None
    completion: Completion | None = None
    cancelled: bool = False
    shown: int = 0  # tokens that `until` has seen
    stopped: bool = False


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
        requests: Iterator[Request | None],
        rule: Any,
        poll_every: int,
    ) -> None:
        self._target, self._drafter, self._new_state = target, drafter, new_state
        self._state, self._state_is_lost = new_state(), False
        self._rule, self._poll_every = rule, poll_every
        self._source, self._sequences = RequestSource(requests), list[_Sequence]()
        # On a mesh, the order in which rows are filled must alternate devices.
        order = round_robin_order(len(self._state.status), mesh_of(self._state))
        self._rows: list[int] = order.argsort().tolist()

    def __iter__(self) -> "Completions":
        return self

    def __next__(self) -> Completion:
        while not (ready := self._ready):
            if self._source.ended and not self._sequences:
                raise self._source.take_failure() or StopIteration
            self._run_once()
        before, completion = self._sequences, ready[0]
        try:
            self._sequences = [other for other in before if other.completion is not completion]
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
    def _waiting(self) -> list[_Sequence]:
        return [s for s in self._sequences if s.completion is None and s.row is None]

    @property
    def _running(self) -> dict[int, _Sequence]:
        return {s.row: s for s in self._sequences if s.completion is None and s.row is not None}

    @property
    def _ready(self) -> list[Completion]:
        return [s.completion for s in self._sequences if s.completion is not None]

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
        # At least one round, or requests that end in prefill could stall the rest.
        rounds = 1 if self._prefill() and self._collect() else self._poll_every
        if any(matchers := self._matchers):
            self._update(_step_with_matchers, matchers)
        elif self._running:
            self._decode(rounds)

    def _update(self, program: Callable[..., State], *arguments: Any) -> None:
        """Runs a program that donates the state. If that fails, neither state is left."""

        def update() -> None:
            self._state_is_lost = True
            self._state = program(self._target, self._drafter, self._state, *arguments)
            self._state_is_lost = False

        run_uninterrupted(update)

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
            which = np.arange(rows) == row
            assert new is not None
            if running and _targets.is_paged(self._target) and not self._has_room(which, new):
                return
            self._update(_place, which, new)
            waiting[0].row = row

    def _has_room(self, which: np.ndarray, new: NewRequest) -> bool:
        granted = None

        def reserve(target: Target, _: Drafter | None, state: State) -> State:
            nonlocal granted
            state, granted = _reserve_headroom(target, state, which, new.requests.prompt_lengths[0])
            return state

        self._update(reserve)
        return bool(_on_host(granted).all())

    def _take_next(self) -> bool:
        """Reads a request, if there is one. A bad one completes at once."""
        if (arrival := self._source.peek()) is None:
            return False
        number, request = arrival
        id = number if not isinstance(request, Request) or request.id is None else request.id
        try:
            parsed, matcher = self._parse(request)
            sequence = _Sequence(id, request.until, parsed, matcher)
        except (TypeError, ValueError) as error:
            refusal = Completion(id, [], Status.INVALID_INPUT, str(error))
            sequence = _Sequence(id, completion=refusal)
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
        prompt = parsed.text[0, : own.prompt_lengths[0]]
        return parsed, host_grammars.new_matcher(
            grammar, prompt, own.eos_token_ids, vocab_size, own.rule
        )

    def _prefill(self) -> bool:
        """Runs the prompts of newly admitted requests, and says whether there were any."""
        slices, ran = time_slices(), False
        while any_waiting(self._state):
            bitmask = host_grammars.first_bitmask(self._matchers, self._state.vocab_size)
            bitmask = None if bitmask is None else bitmask[:, None]
            self._update(prefill_admitted, bitmask, next(slices))
            ran = True
        return ran

    def _decode(self, rounds: int) -> None:
        """Runs up to so many rounds, and stops once a request has ended."""
        group, slices = min(rounds_per_test(), self._poll_every), time_slices()
        left, before = max(1, rounds // group), _on_host(self._state.status)
        while left and np.array_equal(_on_host(self._state.status), before):
            turns = min(next(slices), left)
            self._update(functools.partial(_advance, group=group), turns)
            left -= turns

    def _collect(self) -> bool:
        """Completes the requests that have ended or must end, and says whether there were any."""
        before = len(self._ready)
        for sequence in self._waiting:
            if sequence.cancelled:
                sequence.completion = Completion(sequence.id, [], Status.CANCELLED)
        running = _on_host(self._state.status) == Status.RUNNING
        for row, sequence in self._running.items():
            if not running[row] or sequence.cancelled or sequence.until is not None:
                run_uninterrupted(functools.partial(self._poll, sequence), _CALLBACK_SECONDS)
        ended = running & ~np.isin(np.arange(len(running)), list(self._running))
        if ended.any():
            self._state = finish(self._state, ended)
        return len(self._ready) > before

    def _poll(self, sequence: _Sequence) -> None:
        outputs = _read_row(self._state.outputs, sequence.row, mesh_of(self._state))
        completion = _completion(sequence, jax.tree.map(_on_host, outputs))
        if completion.status != Status.RUNNING:
            sequence.completion = completion


def _completion(sequence: _Sequence, row: Outputs) -> Completion:
    """The request's output so far, up to where `until` stops it."""
    first, status = int(row.prompt_lengths), Status(int(row.status))
    tokens, error = row.text[first : row.lengths].tolist(), None
    if sequence.until is not None:
        whole = len(tokens)
        try:
            while sequence.shown < whole and not sequence.stopped:
                stopped = bool(sequence.until(tokens[sequence.shown]))
                sequence.shown, sequence.stopped = sequence.shown + 1, stopped
        except Exception as raised:  # The caller's code: its fault is this request's alone.
            status, error = Status.INVALID_INPUT, f"until raised {raised!r}"
        tokens = tokens[: sequence.shown]
        if sequence.stopped and not (status == Status.EOS and len(tokens) == whole):
            status = Status.STOP
    if status == Status.RUNNING and sequence.cancelled:
        status = Status.CANCELLED
    fields, span = row.by_position(), slice(first, first + len(tokens))
    by_token: Any = {name: x[span].copy() for name, (x, _) in fields.items() if name != "tokens"}
    counts = int(row.progress.rounds), int(row.progress.proposed)
    return Completion(sequence.id, tokens, status, error or fault(status), *counts, **by_token)


def _on_host(array: Any) -> np.ndarray:
    return np.array(to_host(array))  # a copy: a view would keep the state from being donated


def _step_with_matchers(
    target: Target, drafter: Drafter | None, state: State, matchers: host_grammars.Matchers
) -> State:
    return host_grammars.step_with_matchers(target, drafter, state, matchers)[0]


def _place(
    target: Target, drafter: Drafter | None, state: State, which: np.ndarray, new: NewRequest
) -> State:
    state, new = match_shapes(state, new)
    return place(target, drafter, state, which, new)


@functools.partial(jax.jit, static_argnums=2)
def _read_row(outputs: Outputs, row: int, mesh: Any) -> Outputs:
    return jax.tree.map(lambda rows: rows[row], all_gather_rows(outputs, mesh))


@functools.partial(jax.jit, donate_argnums=2, static_argnames="group")
@per_shard(static=("group",))
def _advance(
    target: Target, drafter: Drafter | None, state: State, turns: int, group: int
) -> State:
    """Runs a `group` of rounds up to `turns` times, while no request ends."""
    before, busy = state.running, all_reduce_any(state.running.any())

    def goes_on(carry: tuple[jax.Array, State]) -> jax.Array:
        return (carry[0] < turns) & busy & ~all_reduce_any((carry[1].running != before).any())

    def run(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        return carry[0] + 1, run_rounds(target, drafter, group, carry[1])

    return jax.lax.while_loop(goes_on, run, (jnp.int32(0), state))[1]


@functools.partial(jax.jit, donate_argnums=1)
@per_shard()
def _reserve_headroom(
    target: Target, state: State, which: jax.Array, length: jax.Array
) -> tuple[State, jax.Array]:
    """All true if the pool holds a new prompt too. The next round releases what this takes."""
    slots = jnp.where(state.running, state.lengths + tokens_left(state).clip(max=_HEADROOM), 0)
    slots = jnp.where(which, (length + _HEADROOM).clip(max=state.text.shape[1]), slots)
    cache, granted = _targets.reserve(target, state.cache, slots)
    return dataclasses.replace(state, cache=cache), granted
