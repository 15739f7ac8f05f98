"""Runs a target on chosen trees, beside plain decoding of the same tokens."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._capabilities import TargetCapabilities
from specjax._protocols import Block, Target
from specjax.testing._findings import rule_violation

Parents = Sequence[int]  # -1 after node 0 is padding, and no node at all is an idle request
Text = tuple[int, ...]

BATCH = 3
_WIDEST = 6
_LONGEST = 24
_DEFAULT_CAPACITY = 128  # what `generate` gives a short request, and as many slots again to spare
# The error that rounding explains, as a share of the logits' spread and of their size.
_ROUNDING_32_BITS = 1e-3, 1e-6
_ROUNDING_16_BITS = 8e-2, 4e-3
_LARGEST_ERROR = 6  # of the difference between two logits, in standard deviations


class Probe:
    """A target, the sizes that keep within its limits, and its plain decoding."""

    def __init__(self, target: Target, tolerance: float | None) -> None:
        self.target = target
        with _interface(target):
            _targets.require_target("target", target)
            self.vocab_size = _targets.vocab_size(target)
            self.context = _targets.limit(target, "max_context")
            widest = min(self.context, _targets.limit(target, "max_block"))
            self.width, self.longest = min(_WIDEST, widest), min(_LONGEST, self.context - 1)
            slots = min(_DEFAULT_CAPACITY, self.context) + min(_DEFAULT_CAPACITY, widest)
            self._empty = _init_cache(target, 1, slots)
            self.empty = _init_cache(target, BATCH, self.longest + self.width)
            program = _pass.trace(target, self._empty, *_one_node((0,))).jaxpr
        self._of_spread, self._of_size = (
            _ROUNDING_16_BITS if "f16[" in str(program) else _ROUNDING_32_BITS
        )
        self._of_spread = tolerance or self._of_spread
        # A real model's caches are large, so few are kept, and the others are made again.
        self._after = functools.lru_cache(32)(self._decode)
        self.plain = functools.cache(lambda text: self._after(text)[0])

    def run(self, cache: Any, block: Block, path: Any, count: Any) -> tuple[np.ndarray, Any]:
        """The logits of a block, and the cache after its commit."""
        with _interface(self.target):
            logits, cache, granted = _pass(self.target, cache, block, path, count)
        if not np.all(granted):
            raise rule_violation(self.target, "reserve", f"it refused request {np.argmin(granted)}")
        return np.asarray(logits).astype(np.float32), cache

    def excess(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """How far apart two logits [V] are, in multiples of what rounding explains."""
        finite = np.isfinite(expected)
        if not (np.isfinite(actual[finite]).all() and (actual == expected)[~finite].all()):
            return np.inf
        actual, expected = actual[finite].astype(float), expected[finite].astype(float)
        # Some models rule tokens out with a huge negative number, which would swamp the rest.
        live = (expected > expected.max() - 1e3) | (actual > actual.max() - 1e3)
        return float((actual - expected)[live].std() / (self._rounding(expected[live]) + 1e-30))

    def is_greedy(self, text: Text, token: int) -> bool:
        """Whether `token` is plain decoding's choice after `text`, or loses only by rounding."""
        logits = self.plain(text).astype(float)
        margin = _LARGEST_ERROR * self._rounding(logits[logits > logits.max() - 1e3])
        return bool(logits[token] >= logits.max() - margin)

    def _rounding(self, logits: np.ndarray) -> float:
        return self._of_spread * logits.std() + self._of_size * np.abs(logits).mean()

    def _decode(self, text: Text) -> tuple[np.ndarray, Any]:
        cache = self._after(text[:-1])[1] if len(text) > 1 else self._empty
        logits, cache = self.run(cache, *_one_node(text))
        if not np.isfinite(logits.max()):
            seen = f"the largest logit at position {len(text) - 1} is {logits.max()}"
            raise rule_violation(self.target, "finite", seen)
        return logits[0, 0], cache


class Requests:
    """A batch of requests, each of which follows a fixed random sequence of tokens, its script.

    In a tree the path of last children holds the script, so a commit always has to move slots.
    """

    def __init__(self, probe: Probe, scripts: Sequence[int] = range(BATCH)) -> None:
        self.probe, self.cache = probe, probe.empty
        self.scripts, self.lengths = list(scripts), [0] * BATCH

    def text(self, row: int, length: int) -> Text:
        rng = np.random.default_rng(self.scripts[row])
        return tuple(rng.integers(self.probe.vocab_size, size=_LONGEST + _WIDEST).tolist()[:length])

    def block(self, trees: Sequence[Parents]) -> Block:
        """A block of these trees in NumPy, without the nodes that exceed the target's limits."""
        shape, vocab_size = (BATCH, self.probe.width), self.probe.vocab_size
        start = np.array(self.lengths, np.int32)
        tokens, positions = np.zeros(shape, np.int32), np.broadcast_to(start[:, None], shape).copy()
        parents, valid = np.full(shape, -1, np.int32), np.zeros(shape, bool)
        visible = np.broadcast_to(np.eye(shape[1], dtype=bool), (*shape, shape[1])).copy()
        for row, tree in enumerate(trees):
            valid[row, 0] = bool(tree)
            for node, parent in enumerate(tree[: shape[1]]):
                position = positions[row, parent] + 1
                if parent >= 0 and valid[row, parent] and position < self.probe.context:
                    parents[row, node], positions[row, node] = parent, position
                    valid[row, node] = True
                    visible[row, node] |= visible[row, parent]
            line = _last_children(parents[row], valid[row])
            for node in np.flatnonzero(valid[row]).tolist():
                decoy = 0 if node in line else 1 + node % max(vocab_size - 1, 1)
                token = self.text(row, positions[row, node] + 1)[-1]
                tokens[row, node] = (token + decoy) % vocab_size
        fields: list[Any] = [tokens, start, positions, parents, valid, visible]
        return Block(*fields)

    def peek(self, block: Block, **changes: Any) -> np.ndarray:
        """The logits of a block with some fields changed. The requests stay where they are."""
        path, count = np.full(block.tokens.shape, -1, np.int32), np.zeros(BATCH, np.int32)
        return self.probe.run(self.cache, dataclasses.replace(block, **changes), path, count)[0]

    def advance(self, rule: str, trees: Sequence[Parents], counts: Sequence[int]) -> None:
        """Runs trees and keeps up to `counts` nodes. Fails `rule` if plain decoding disagrees."""
        block = self.block(trees)
        path = np.full(block.tokens.shape, -1, np.int32)
        for row, count in enumerate(counts):
            line = _last_children(block.parents[row], block.valid[row])
            line = line[: min(count, self.probe.longest - self.lengths[row])]
            path[row, : len(line)] = line
        kept = (path >= 0).sum(1, dtype=np.int32)
        logits, self.cache = self.probe.run(self.cache, block, path, kept)
        self.compare(rule, block, logits, block.valid)
        self.lengths = (block.start + kept).tolist()

    def compare(self, rule: str, block: Block, logits: np.ndarray, which: Any) -> None:
        """Fails `rule` if any node in `which`, bool [B, T], differs from plain decoding."""

        def excess(row: int, node: int) -> float:
            ancestors = block.tokens[row][block.visible[row, node]].tolist()
            text = (*self.text(row, self.lengths[row]), *ancestors)
            return self.probe.excess(logits[row, node], self.probe.plain(text))

        found = [(excess(row, node), row, node) for row, node in np.argwhere(which)]
        worst, row, node = max(found, default=(0, 0, 0))
        if worst > 1:
            how = f"differ from plain decoding's by {worst:.1f} times what rounding explains"
            raise rule_violation(
                self.probe.target,
                rule,
                f"the logits of request {row}, node {node} "
                f"{how if np.isfinite(worst) else 'are not finite'} "
                f"(start {self.lengths}, parents {block.parents[row].tolist()})",
            )


def _last_children(parents: Any, valid: Any) -> list[int]:
    line = [0] if valid[0] else []
    while line and (children := np.flatnonzero(parents == line[-1])).size:
        line.append(int(children[-1]))
    return line


def _one_node(text: Text) -> tuple[Block, np.ndarray, np.ndarray]:
    """The block that runs the last token, with its path and count."""
    token, position, zero = (np.full((1, 1), x, np.int32) for x in (text[-1], len(text) - 1, 0))
    fields: list[Any] = [token, position[0], position, zero - 1, zero == 0, zero[None] == 0]
    return Block(*fields), zero, zero[0] + 1


@contextlib.contextmanager
def _interface(target: Target) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise rule_violation(
            target, "interface", str(error).partition("\n")[0].rstrip(".")
        ) from error


@functools.partial(jax.jit, static_argnums=(1, 2))
def _init_cache(target: Target, batch: int, slots: int) -> Any:
    return target.init_cache(batch, slots)


@jax.jit
def _pass(target: Target, cache: Any, block: Block, path: jax.Array, count: jax.Array) -> Any:
    before, granted = cache, True
    # As in a round, a request owns no more pages than it needs.
    reserve = TargetCapabilities(target).reserve
    if reserve is not None:
        ends = jnp.where(block.valid, jnp.arange(block.valid.shape[1], dtype=jnp.int32) + 1, 0)
        cache, granted = reserve(cache, block.start + ends.max(1))
    output, cache = _targets.forward(target, cache, block)
    cache = target.commit(cache, block, path, count)
    if reserve is not None:
        cache, _ = reserve(cache, block.start + count)
    require_same_types("the cache", "commit", before, cache)
    return output.logits, cache, granted


def require_same_types(name: str, method: str, before: Any, after: Any) -> None:
    """Raises unless a loop could carry a value that goes in as `before` and out as `after`."""

    def types(value: Any) -> Any:
        return jax.tree.map(lambda leaf: f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}", value)

    if jax.tree.flatten(types(before)) != jax.tree.flatten(types(after)):
        was, now = (" ".join(str(types(value)).split())[:300] for value in (before, after))
        raise TypeError(f"{name} was {was}, but {method} returned {now}")
