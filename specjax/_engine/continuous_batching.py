"""Continuous batching: each row takes the next request as soon as its own has ended."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._engine import host_grammars
from specjax._engine.admission import NewRequest, match_shapes, parse_new_request
from specjax._engine.generate import rounds_per_test, run_rounds
from specjax._engine.requests import Request
from specjax._engine.row_pool import IDS, RowPool
from specjax._engine.rows import init_rows, place
from specjax._grammar.matcher import Matcher
from specjax._protocols import Drafter, Target
from specjax._round.prefill import prefill_admitted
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

# A request is admitted only if all can then grow by so many tokens, or it would soon be preempted.
_HEADROOM = 16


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
    state = init_rows(target, drafter, rows, capacity=capacity, **options)
    return Completions(target, drafter, state, iter(requests), options.get("rule"), poll_every)


@dataclasses.dataclass(eq=False)
class _Sequence:
    """A request between its arrival and its end."""

    id: Any
    number: int  # its id in the pool
    until: Any
    parsed: NewRequest | None  # until it has a row
    matcher: Matcher | None
    cancelled: bool = False
    shown: int = 0  # tokens that `until` has seen
    stopped: bool = False


class Completions:
    """An iterator over each request's `Completion`. Get one from `generate_many`.

    It works only while it is asked for an item.
    """

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        state: State,
        requests: Iterator[Request | None],
        rule: Any,
        poll_every: int,
    ) -> None:
        self._target, self._drafter, self._state = target, drafter, state
        self._rule, self._poll_every = rule, poll_every
        self._requests: Iterator[Request | None] | None = requests
        self._failure: Exception | None = None
        self._arrived = 0
        self._pool = RowPool.create(len(state.status))
        # The pool hands out its lowest free row. On a mesh, that order must alternate devices.
        self._row_order = round_robin_order(len(state.status), mesh_of(state))
        self._running: dict[int, _Sequence] = {}  # by row
        self._waiting: _Sequence | None = None  # one that waits for pages
        self._ready: list[Completion] = []
        self._unfinished: set[_Sequence] = set()

    def __iter__(self) -> "Completions":
        return self

    def __next__(self) -> Completion:
        while not self._ready:
            if self._requests is None and not self._unfinished:
                failure, self._failure = self._failure, None
                raise failure or StopIteration
            self._run_once()
        return self._ready.pop(0)

    def cancel(self, id: Any) -> bool:
        """Ends the requests with this id that were read and have not ended; false if there is none.

        They complete as `CANCELLED`, with their tokens so far. Any thread may call it.
        """
        sequences = [sequence for sequence in self._unfinished.copy() if sequence.id == id]
        for sequence in sequences:
            sequence.cancelled = True
        return bool(sequences)

    @property
    def memory(self) -> Any:
        """What the drafter has learned, for the `memory` argument of a later call; or None."""
        return copy_tree(self._state.memory)

    def _run_once(self) -> None:
        """Fills the rows and runs rounds. What has ended goes out before more is read."""
        if self._collect():
            return
        rounds = self._poll_every
        if self._admit():
            bitmask = host_grammars.first_bitmask(self._matchers(), self._state.vocab_size)
            bitmask = None if bitmask is None else bitmask[:, None]
            self._state = prefill_admitted(self._target, self._drafter, self._state, bitmask)
            if self._collect():
                rounds = 1  # At least one, or requests that end in prefill could stall the rest.
        if any(matchers := self._matchers()):
            self._state, _ = host_grammars.step_with_matchers(
                self._target, self._drafter, self._state, matchers
            )
        elif self._running:
            group = min(rounds_per_test(), self._poll_every)
            self._state = _advance(self._target, self._drafter, self._state, rounds, group)

    def _matchers(self) -> host_grammars.Matchers:
        sequences = map(self._running.get, range(len(self._state.status)))
        return [None if sequence is None else sequence.matcher for sequence in sequences]

    def _admit(self) -> bool:
        """Admits requests into free rows, and says whether it admitted any."""
        before, rows = len(self._running), len(self._state.status)
        # Bad requests take no row, and a long run of them must not hold up those that have one.
        while len(self._running) < rows and len(self._ready) < rows:
            if (sequence := self._waiting) is None:
                if self._take_next():
                    continue
                break
            pool, place_in_order = _bind(self._pool, sequence.number)
            which = self._row_order == int(place_in_order)
            row = int(which.argmax())
            assert sequence.parsed is not None
            if self._running and _targets.is_paged(self._target):
                length = sequence.parsed.requests.prompt_lengths[0]
                self._state, granted = _has_room(self._target, self._state, which, length)
                if not _on_host(granted).all():
                    break
            state, new = match_shapes(self._state, sequence.parsed)
            self._state = place(self._target, self._drafter, state, which, new)
            self._pool, self._running[row], self._waiting, sequence.parsed = (
                pool,
                sequence,
                None,
                None,
            )
        return len(self._running) > before

    def _take_next(self) -> bool:
        """Reads a request, if there is one. A bad one completes at once."""
        if self._requests is None:
            return False
        try:
            request = next(self._requests)
        except Exception as error:  # It is raised once the requests before it have completed.
            self._requests = None
            self._failure = None if isinstance(error, StopIteration) else error
            return False
        if request is None:
            return False
        number, self._arrived = self._arrived, self._arrived + 1
        id = number if not isinstance(request, Request) or request.id is None else request.id
        try:
            parsed, matcher = self._parse(request)
        except (TypeError, ValueError) as error:
            self._ready.append(Completion(id, [], Status.INVALID_INPUT, str(error)))
        else:
            self._waiting = _Sequence(id, number % IDS, request.until, parsed, matcher)
            self._unfinished.add(self._waiting)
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

    def _collect(self) -> bool:
        """Completes the requests that have ended or must end, and says whether there were any."""
        before = len(self._ready)
        if self._waiting is not None and self._waiting.cancelled:
            self._ready.append(Completion(self._waiting.id, [], Status.CANCELLED))
            self._unfinished.remove(self._waiting)
            self._waiting = None
        running = _on_host(self._state.status) == Status.RUNNING
        ended = np.zeros_like(running)
        for row, sequence in sorted(self._running.items()):
            if running[row] and not sequence.cancelled and sequence.until is None:
                continue
            outputs = _read_row(self._state.outputs, row, mesh_of(self._state))
            completion = _completion(sequence, jax.tree.map(_on_host, outputs))
            if completion.status != Status.RUNNING:
                ended[row] = True
                self._pool = _unbind(self._pool, sequence.number)
                self._unfinished.remove(self._running.pop(row))
                self._ready.append(completion)
        if (ended & running).any():
            self._state = finish(self._state, ended)
        return len(self._ready) > before


def _completion(sequence: _Sequence, row: Outputs) -> Completion:
    """The request's output so far, up to where `until` stops it."""
    first, status = int(row.prompt_lengths), Status(int(row.status))
    tokens, error = row.text[first : row.lengths].tolist(), None
    if sequence.until is not None:
        whole = len(tokens)
        try:
            while sequence.shown < whole and not sequence.stopped:
                sequence.shown += 1
                sequence.stopped = bool(sequence.until(tokens[sequence.shown - 1]))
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


def _on_host(array: jax.Array) -> np.ndarray:
    return np.array(to_host(array))  # a copy: a view would keep the state from being donated


_bind, _unbind = jax.jit(RowPool.bind), jax.jit(RowPool.unbind)


@functools.partial(jax.jit, static_argnums=2)
def _read_row(outputs: Outputs, row: int, mesh: Any) -> Outputs:
    return jax.tree.map(lambda rows: rows[row], all_gather_rows(outputs, mesh))


@functools.partial(jax.jit, donate_argnums=2, static_argnames="group")
@per_shard(static=("group",))
def _advance(
    target: Target, drafter: Drafter | None, state: State, rounds: int, group: int
) -> State:
    """Runs a `group` of rounds, and more while no request ends and they fit within `rounds`."""
    before, busy = state.running, all_reduce_any(state.running.any())

    def goes_on(carry: tuple[jax.Array, State]) -> jax.Array:
        fits = carry[0] + group <= jnp.maximum(rounds, group)
        return fits & busy & ~all_reduce_any((carry[1].running != before).any())

    def run(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        return carry[0] + group, run_rounds(target, drafter, group, carry[1])

    return jax.lax.while_loop(goes_on, run, (jnp.int32(0), state))[1]


@functools.partial(jax.jit, donate_argnums=1)
@per_shard()
def _has_room(
    target: Target, state: State, which: jax.Array, length: jax.Array
) -> tuple[State, jax.Array]:
    """All true if the pool holds a new prompt too. The next round releases what this takes."""
    slots = jnp.where(state.running, state.lengths + tokens_left(state).clip(max=_HEADROOM), 0)
    slots = jnp.where(which, (length + _HEADROOM).clip(max=state.text.shape[1]), slots)
    cache, granted = _targets.reserve(target, state.cache, slots)
    return dataclasses.replace(state, cache=cache), granted
