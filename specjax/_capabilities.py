"""Every optional member of a target or a drafter, with its default.

Read one through these views, as in `TargetCapabilities(target).skips_padding`, and not with
`getattr`. A wrapper must forward them all. `Target` and `Drafter` document the public ones.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Capability(Generic[T]):
    """An optional member. One that is `static` sets shapes, so it may not be a pytree's leaf."""

    def __init__(self, default: T, *, static: bool = False) -> None:
        self.default, self.static = default, static

    def __set_name__(self, view: type, name: str) -> None:
        self.name = name

    def __get__(self, view: "Capabilities", _: type) -> T:
        return getattr(view.owner, self.name, self.default)


class Capabilities:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @classmethod
    def declared(cls) -> dict[str, Capability[Any]]:
        return {name: value for name, value in vars(cls).items() if isinstance(value, Capability)}

    @classmethod
    def static_names(cls) -> tuple[str, ...]:
        return tuple(name for name, capability in cls.declared().items() if capability.static)


class TargetCapabilities(Capabilities):
    eos_token_ids = Capability[Any](None)
    vocab_size = Capability[int | None](None, static=True)
    max_context = Capability[int | None](None, static=True)
    max_block = Capability[int | None](None, static=True)
    chains_only = Capability(False, static=True)
    skips_padding = Capability(False, static=True)
    cost = Capability[Any](None)
    # For a mixture of experts, the `cost` if more nodes read no more weights, as in a drafter.
    _dense_cost = Capability[Any](None)
    # What each slot of context past `COSTED_CONTEXT` adds to `cost`, as shares of a pass of one
    # node: for a request, and for each of its nodes.
    _context_cost = Capability[tuple[float, float] | None](None)
    reserve = Capability[Callable[..., Any] | None](None)
    # Whether a pass's cost follows `Block._max_mean_nodes`, however wide the block is.
    _packs_nodes = Capability(False)
    # Whether it is known to compute every node's logits, whatever `Block.scored` asks for.
    _ignores_scored = Capability(False)
    # Whether one request's part of the cache can be run as a batch of one. Each of the cache's
    # arrays must then have the requests on axis 0, or be shared: a scalar, or of size 1 there.
    _separable_rows = Capability(False)
    # Whether its cache is made of `KvCache`s and `DeltaCache`s, which a `PrefixCache` can keep.
    _has_kv_caches = Capability(False)

    # What a draft head shares with its target, or checks itself against.
    embedding = Capability[Any](None)  # [V, H]
    head = Capability[Any](None)  # [V, H], the output matrix; without it, the embedding
    layers = Capability[Any](None)  # the layers, or their number
    config = Capability[Any](None)  # a built-in model's architecture
    mesh = Capability[Any](None)

    # For `models.with_weights`: how a built-in model's arrays are made from named tensors.
    sources = Capability[Any](None)

    # For `score`: a method that returns a built-in model with a dense cache.
    _without_pages = Capability[Callable[[], Any] | None](None)

    # For `check_target`: what to call an adapter, and whether it lost the model's own mask.
    _reported_as = Capability[str | None](None)
    _lost_mask = Capability[Callable[[], str | None]](lambda: None)


class DrafterCapabilities(Capabilities):
    depth = Capability[int | None](None, static=True)
    reads_prompt_logits = Capability(True, static=True)
    taps = Capability[tuple[int, ...]]((), static=True)
    reset = Capability[Callable[..., Any] | None](None)
    # Whether it still drafts, only less well, if it is not shown the prompt's logits.
    _can_spare_prompt_logits = Capability(False)
    # Whether it never reads the logits of padding, which a target can then leave unwritten.
    _ignores_padding = Capability(False)
    # What it costs in time, if that is known: a `DrafterCost`.
    _cost = Capability[Any](None)
    # As for a target's cache: whether `observe` takes one request's part of its state.
    _separable_rows = Capability(False)
    # Whether it can start a request after a cached prefix, of which it is shown no pass. The
    # `KvCache`s and `DeltaCache`s in its state are then copied from the request that computed it.
    _skips_prefixes = Capability(False)
    # Like `observe`, for the chunks of such a prefix. They have no logits and no features.
    _observe_text = Capability[Callable[..., Any] | None](None)


def memory_of(drafter_state: Any) -> Any:
    """The one optional member of a drafter's state: what it has learned, for `result.memory`."""
    return getattr(drafter_state, "memory", None)
