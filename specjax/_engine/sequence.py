"""One request of `generate_many` on the host, from its arrival to its `Completion`."""

import dataclasses
from typing import Any

import numpy as np

from specjax._engine.admission import NewRequest
from specjax._grammar.matcher import Matcher
from specjax._state.outputs import Outputs
from specjax._status import Status, fault


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    """What one request produced: a row of a `Result`, unpadded. Get one from `Completions`.

    Attributes:
        id: the request's.
        tokens: new tokens, EOS included.
        status: why it ended, or in a stream `RUNNING`. A bad request has `INVALID_INPUT`.
        error: what went wrong, or None. It is set where `Result.raise_for_status` would raise.
        rounds: target passes after the prompt.
        proposed: drafts that the target ran.
        drafted: bool [L], where L is `len(tokens)`; true for an accepted draft.
        logprobs: float32 [L]. These three are None unless asked for.
        top_tokens: int32 [L, k].
        top_logprobs: float32 [L, k].
        own_tokens: int32 [L] under teacher forcing, else None.
        cached_tokens: prompt tokens that were not computed again.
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
    cached_tokens: int = 0

    @property
    def accepted(self) -> int:
        """Drafts that were emitted."""
        return int(self.drafted.sum())


@dataclasses.dataclass(eq=False)
class Sequence:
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
    partial: Completion | None = None  # for a stream, until it is handed out
    streamed: int = 0  # tokens that were in the last such


def read_completion(sequence: Sequence, row: Outputs) -> Completion:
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
    counts: Any = {
        x: int(getattr(row.progress, x)) for x in ("rounds", "proposed", "cached_tokens")
    }
    return Completion(sequence.id, tokens, status, error or fault(status), **counts, **by_token)
