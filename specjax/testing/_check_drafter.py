"""Shows the faults of a drafter that a round would hide by dropping its nodes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import _targets
from specjax._drafting import check_proposal, tree_shape
from specjax._engine.generate import init, jitted_step
from specjax._protocols import Context, Drafter, Pass, Proposal, Setup, Target
from specjax._util.records import record, static
from specjax.testing._assertions import assert_valid_tree
from specjax.testing._probe import require_same_types
from specjax.testing._toys import BigramTarget

_NEW_TOKENS = 16


def check_drafter(
    drafter: Drafter, target: Target | None = None, prompts: Sequence[Sequence[int]] | None = None
) -> None:
    """Raises `AssertionError` if a few greedy rounds show a fault in `drafter`.

    No drafter changes the output, so a faulty one is merely slow. This finds state that a loop
    cannot carry, drafts that the round drops, drafts deeper than `depth`, chances that are not
    probabilities, drafts that are one token ahead, and no drafts at all.

    Args:
        target: by default one that counts from 0 to 11 and starts again. A trained head needs its
            own.
        prompts: by default two that count likewise, of which one has already repeated itself.
    """
    target = BigramTarget.counting() if target is None else target
    _targets.require_target("target", target)
    vocab_size = _targets.vocab_size(target)
    if prompts is None:
        longest = max(1, min(20, _targets.limit(target, "max_context") // 2))
        prompts = [[i % min(12, vocab_size) for i in range(length)] for length in (longest, 1)]
    try:
        _check(drafter, target, prompts, vocab_size)
    except AssertionError as error:
        raise AssertionError(f"{type(drafter).__name__} is faulty: {error}") from error.__cause__


def _check(drafter: Drafter, target: Target, prompts: Any, vocab_size: int) -> None:
    _, depth = _raise_as_assertion(tree_shape, drafter)
    recording: Any = _RecordingDrafter(drafter)
    state = init(
        target, recording, prompts, max_new_tokens=_NEW_TOKENS, eos_token_ids=(), adaptive=False
    )
    first_drafts = []  # a request, the position after its root, and the root's children
    while (running := np.asarray(state.running)).any():
        lengths = np.array(state.lengths)
        state, _ = jitted_step(target, recording, state)
        proposal = jax.tree.map(np.array, state.draft.proposal)
        proposal.valid[~running] = False
        assert_valid_tree(proposal, vocab_size=vocab_size)
        _assert_within_claims(proposal, depth)
        first = proposal.valid[:, 1:] & (proposal.parents[:, 1:] == 0)
        for row in np.flatnonzero(first.any(1)):
            first_drafts.append((row, lengths[row], proposal.tokens[row, 1:][first[row]]))
    if not first_drafts:
        raise AssertionError("it drafted nothing; give a target and prompts on which it should")
    _assert_aligned(first_drafts, np.asarray(state.text))


def _assert_within_claims(proposal: Any, depth: int) -> None:
    depths = np.zeros_like(proposal.parents)
    for row, node in np.argwhere(proposal.valid[:, 1:]) + np.array([0, 1]):
        depths[row, node] = depths[row, proposal.parents[row, node]] + 1
        place = f"node {node} of request {row}"
        if depths[row, node] > depth:
            raise AssertionError(f"{place} is deeper than the depth that it states, {depth}")
        if not 0 <= (chance := proposal.chances[row, node]) <= 1 + 1e-3:
            raise AssertionError(f"{place} has the chance {chance}, which is not from 0 to 1")


def _assert_aligned(first_drafts: list[tuple[Any, Any, Any]], text: np.ndarray) -> None:
    pairs = [(text[row, at : at + 2], tokens) for row, at, tokens in first_drafts]
    hits = [np.isin(pair, tokens) for pair, tokens in pairs if (pair >= 0).sum() == 2]
    if len(hits) > 2 and np.all(np.array(hits) == [False, True]):
        raise AssertionError(
            "the root's children are always the token after next. Node 0 is the root, which the"
            " round fills in, so the first draft is node 1"
        )


def _raise_as_assertion(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        raise AssertionError(str(error)) from error


@record
class _Record:
    state: Any
    proposal: Proposal  # the last, as the drafter made it
    vocab_size: int = static()


@record
class _RecordingDrafter:
    """A drafter that keeps its last proposal, of which a round returns only the valid nodes."""

    drafter: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.drafter, name)

    def init(self, setup: Setup) -> _Record:
        zeros = jnp.zeros((setup.batch, self.nodes), jnp.int32)
        nothing = Proposal(zeros, zeros, zeros != 0, zeros.astype(jnp.float32))
        return _Record(self.drafter.init(setup), nothing, setup.vocab_size)

    def observe(self, record: _Record, seen: Pass) -> _Record:
        state = self.drafter.observe(record.state, seen)
        _raise_as_assertion(require_same_types, "its state", "observe", record.state, state)
        return _Record(state, record.proposal, record.vocab_size)

    def propose(self, record: _Record, context: Context) -> tuple[_Record, Proposal]:
        result = self.drafter.propose(record.state, context)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise AssertionError("propose must return (state, specjax.Proposal(...))")
        _raise_as_assertion(require_same_types, "its state", "propose", record.state, result[0])
        tree = _raise_as_assertion(
            check_proposal, result[1], len(context.text), record.vocab_size, self.nodes
        )
        chances: Any = record.proposal.chances if tree.chances is None else tree.chances
        kept = Proposal(tree.tokens, tree.parents, tree.valid, chances.astype(jnp.float32))
        return _Record(result[0], kept, record.vocab_size), tree
