"""Finding the first place at which two traces differ."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from specjax._status import Status
from specjax.debug._trace import Trace


@dataclasses.dataclass(frozen=True)
class Divergence:
    """Where two runs diverge. `str` of it is a sentence. Get one from `compare`.

    Attributes:
        what: "token", "own_token", "cache", "recurrent", "logits" or "status".
        request: the row.
        rounds: the round of each trace, from 0, in which the difference was first seen.
        position: in the text, prompt included: of the token that differs, or that was the input
            to the KV cache entry, state or logits that do.
        layer: the lowest that differs, for "cache" and "recurrent".
        cosine: between the two vectors; NaN if only one is finite, or only one is zero.
        norm_ratio: the second vector's norm over the first's.
        values: the two tokens or statuses, where it is those that differ.
    """

    what: str
    request: int
    rounds: tuple[int, int]
    position: int
    layer: int | None = None
    cosine: float | None = None
    norm_ratio: float | None = None
    values: tuple[int, int] | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f" of layer {self.layer}"
        if self.values is None:
            detail = f"cosine {self.cosine:.6f}, norm ratio {self.norm_ratio:.6f}"
        else:
            names = (Status(x).name if self.what == "status" else str(x) for x in self.values)
            detail = " against ".join(names)
        return (
            f"request {self.request} diverges in the {self.what.replace('_', ' ')}{layer} at "
            f"position {self.position}, in rounds {self.rounds[0]} and {self.rounds[1]}: {detail}"
        )


def compare(
    first: Trace, second: Trace, *, min_cosine: float = 0.999, norm_tolerance: float = 0.01
) -> Divergence | None:
    """The earliest difference between two runs of the same requests, or None.

    Rounds are paired by committed length, so the drafters may differ. Tokens and KV entries are
    compared as far as both runs got; logits and recurrent state only at lengths at which both
    ended a round. What only one trace recorded is not compared. Two vectors differ if their
    cosine is below `min_cosine`, or the longer exceeds the shorter by more than `norm_tolerance`.
    """
    if not -1 <= min_cosine <= 1:
        raise ValueError(f"min_cosine must be from -1 to 1, got {min_cosine}")
    if not norm_tolerance >= 0:
        raise ValueError(f"norm_tolerance must be at least 0, got {norm_tolerance}")
    a, b = _sizes("first", first), _sizes("second", second)
    for name in a:
        if a[name] != b.get(name, a[name]):
            raise ValueError(f"the traces must have the same {name}, got {a[name]} and {b[name]}")
    found = (
        _Pair(_Run(first, request), _Run(second, request), min_cosine, norm_tolerance).earliest()
        for request in range(len(first.text))
    )
    return min(filter(None, found), key=lambda divergence: divergence.rounds, default=None)


def _sizes(name: str, trace: Trace) -> dict[str, object]:
    if not isinstance(trace, Trace):
        raise TypeError(f"{name} must be a Trace, got {type(trace).__name__}")
    if not trace.rounds:
        raise ValueError(f"{name} must hold at least one round, got none")
    entry = trace.rounds[0]
    shapes = {f"{k} shape": entry[k].shape[1:] for k in ("cache", "recurrent") if k in entry}
    return {"batch size": len(trace.text), "vocabulary size": entry["logits"].shape[1], **shapes}


class _Run:
    """One request of one trace."""

    def __init__(self, trace: Trace, request: int) -> None:
        self.rounds, self.request = trace.rounds, request
        self.committed, self.lengths, count, own, status = (
            np.array([entry[name][request] for entry in trace.rounds])
            for name in ("committed", "lengths", "count", "own_token", "status")
        )
        self.status = int(status[-1])
        self.last_round = int((status == status[-1]).argmax()) if self.status else len(status) - 1
        self.round_ending_at = {int(self.committed[i]): int(i) for i in np.flatnonzero(count)}
        self.text = trace.text[request, : self.lengths[-1]]
        self.own_text = self.text.copy()
        self.own_text[self.lengths[own >= 0] - 1] = own[own >= 0]
        self.entries: dict[int, tuple[int, np.ndarray]] = {}  # by slot: the round, and [layers, F]
        self._replayed = 0

    def replay(self, last: int) -> set[int]:
        """Brings `entries` up to round `last`, and returns the slots that changed."""
        entries = {}
        for i, entry in enumerate(self.rounds[self._replayed : last + 1], self._replayed):
            if "cache" in entry:
                for j in np.flatnonzero(entry["cache_index"][:, 0] == self.request):
                    entries[int(entry["cache_index"][j, 1])] = i, entry["cache"][j]
        self._replayed = last + 1
        self.entries |= entries
        return set(entries)

    def round_emitting(self, position: int) -> int:
        return int(np.searchsorted(self.lengths, position, side="right"))


@dataclasses.dataclass
class _Pair:
    a: _Run
    b: _Run
    min_cosine: float
    norm_tolerance: float

    def earliest(self) -> Divergence | None:
        found = next(filter(None, self._differences()), [])
        return min(found, key=lambda divergence: divergence.position, default=None)

    def _differences(self) -> Iterator[list[Divergence]]:
        """The differences up to each pair of rounds that end at the same length, then the rest.

        Each list has causes before effects, so `min` reports the cause if their positions tie.
        """
        a, b = self.a, self.b
        for length in sorted(a.round_ending_at.keys() & b.round_ending_at.keys()):
            i, j = a.round_ending_at[length], b.round_ending_at[length]
            yield [*self._tokens(length + 1), *self._cache(i, j), *self._last(i, j, length)]
        end = min(len(a.text), len(b.text))
        yield [*self._tokens(end), *self._cache(len(a.rounds), len(b.rounds)), *self._ending(end)]

    def _tokens(self, end: int) -> Iterator[Divergence]:
        a, b = self.a, self.b
        for what, x, y in ("token", a.text, b.text), ("own_token", a.own_text, b.own_text):
            if (differs := x[:end] != y[:end]).any():
                at = int(differs.argmax())
                rounds = a.round_emitting(at), b.round_emitting(at)
                yield Divergence(what, a.request, rounds, at, values=(int(x[at]), int(y[at])))

    def _cache(self, i: int, j: int) -> Iterator[Divergence]:
        a, b = self.a, self.b
        for slot in a.replay(i) | b.replay(j):
            if slot in a.entries and slot in b.entries:
                (round_a, x), (round_b, y) = a.entries[slot], b.entries[slot]
                yield from self._vectors("cache", (round_a, round_b), slot, x, y)

    def _last(self, i: int, j: int, length: int) -> Iterator[Divergence]:
        """Compares the recurrent state and the logits at the end of a pair of rounds."""
        one, other, request = self.a.rounds[i], self.b.rounds[j], self.a.request
        for what in "recurrent", "logits":
            if what in one and what in other:
                x, y = np.atleast_2d(one[what][request], other[what][request])
                yield from self._vectors(what, (i, j), length - 1, x, y)

    def _ending(self, end: int) -> Iterator[Divergence]:
        """A run may be cut short by its budget or by its caller, but for no other reason."""
        a, b = self.a, self.b
        cut_short = Status.RUNNING, Status.LENGTH, Status.CANCELLED
        for ended, other in (a, b), (b, a):
            if ended.status not in cut_short and len(other.text) > len(ended.text):
                i, j = (r.last_round if r is ended else r.round_emitting(end) for r in (a, b))
                x, y = (int(r.status if r is ended else Status.RUNNING) for r in (a, b))
                yield Divergence("status", a.request, (i, j), end, values=(x, y))

    def _vectors(
        self, what: str, rounds: tuple[int, int], position: int, x: np.ndarray, y: np.ndarray
    ) -> Iterator[Divergence]:
        """The lowest layer of `x` and `y` [layers, F] that differs, if any."""
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        # Both runs may mask the same logits with -inf, which says nothing about the others.
        x, y = (np.where(same & ~np.isfinite(v), 0, v).astype(np.float64) for v in (x, y))
        with np.errstate(all="ignore"):
            norm_x, norm_y = np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1)
            cosine, ratio = (x * y).sum(1) / (norm_x * norm_y), norm_y / norm_x
            close = np.maximum(ratio, 1 / ratio) <= 1 + self.norm_tolerance
        agrees = same.all(1) | (close & (cosine >= self.min_cosine))
        if not agrees.all():
            i = int(agrees.argmin())
            layer = None if what == "logits" else i
            measures = float(cosine[i]), float(ratio[i])
            yield Divergence(what, self.a.request, rounds, position, layer, *measures)
