"""Why a request ended."""

import enum

import numpy as np
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """A request keeps the status that ended it."""

    RUNNING = 0
    EOS = 1
    """It emitted an EOS id, which is its last token."""
    STOP = 2
    """It emitted a stop sequence."""
    LENGTH = 3
    """It spent its budget."""
    CACHE_FULL = 4
    """It holds `capacity` tokens, with budget left."""
    NON_FINITE = 5
    """The target gave a NaN, or no finite logit, where a token was to be chosen."""
    INVALID_INPUT = 6
    """A traced id, length or option was out of range. It has no tokens."""
    CANCELLED = 7
    """`finish` ended it."""
    DEAD_END = 8
    """Its constraint allowed no token."""
    NO_PATH = 9
    """A forced acceptance length met a tree that was not so deep."""
    OUT_OF_PAGES = 10
    """It needs more pages than the target's whole pool has."""
    EMPTY = 11
    """The row holds no request."""


_REMEDIES = {
    Status.CACHE_FULL: "raise `capacity`, within the model's context, or lower `max_new_tokens`",
    Status.NON_FINITE: "the target gave NaN or no finite logit; check its weights and dtype",
    Status.INVALID_INPUT: "call once outside `jit` to see which value is out of range",
    Status.DEAD_END: "the constraint, with any bias and `min_new_tokens`, allowed no token",
    Status.NO_PATH: "lower the forced length, or use a drafter that always drafts so deep",
    Status.OUT_OF_PAGES: "it alone needs more than the target's whole pool; give it more pages",
}


def fault(status: Status) -> str | None:
    """What went wrong and what to do, or None for an ordinary end."""
    return f"{status.name} ({_REMEDIES[status]})" if status in _REMEDIES else None


def raise_for_status(status: ArrayLike) -> None:
    faults = [
        f"{kind.name} in rows {rows} ({remedy})"
        for kind, remedy in _REMEDIES.items()
        if (rows := np.flatnonzero(np.asarray(status) == kind).tolist())
    ]
    if faults:
        raise RuntimeError("; ".join(faults))
