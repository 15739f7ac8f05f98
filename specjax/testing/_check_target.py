"""Tests a target against its own plain decoding.

Each check adds one requirement to those before it, so the first that fails names the fault.
"""

import jax
import numpy as np

from specjax._capabilities import TargetCapabilities
from specjax._engine.generate import generate
from specjax._protocols import Block, Target
from specjax._sharding.mesh import mesh_of
from specjax.testing._findings import rule_violation
from specjax.testing._probe import BATCH, Probe, Requests
from specjax.testing._toys import ScriptedDrafter

_CHAIN = (-1, 0, 1, 2, 3, 4)
_TREE = (-1, 0, 0, 1, 2, 2)
_TREE_WITH_GAPS = (-1, -1, 0, 0, -1, 3)
_ALL = len(_CHAIN)
_PROMPT_LENGTHS, _NEW_TOKENS = (7, 1, 4), 8


def check_target(target: Target, *, tolerance: float | None = None) -> None:
    """Raises `AssertionError`, naming the rule and the likely fix, if `target` breaks one.

    It runs chains, trees, ragged batches and reused rows of random tokens, within the limits that
    the target states, and compares their logits with those of one token at a time. Then it runs
    `generate`. So it shows that speculation gives this target's output, and not that the target is
    the model you meant.

    Args:
        tolerance: the error that counts as rounding, as a share of the logits' standard
            deviation. By default 0.001, or 0.08 if the target computes anything in 16 bits.
    """
    if not (tolerance is None or tolerance > 0):
        raise ValueError(f"tolerance must be positive, got {tolerance}")
    if mesh_of(target) is not None:
        raise ValueError("check_target runs on one device, so load the model without mesh=")
    # By default an accelerator multiplies float32 in fewer bits.
    with jax.default_matmul_precision("highest"):
        probe = Probe(target, tolerance)
        checks = [_isolation, _caching, _chains, _lengths, _trees, _reuse, _scored, _many_rounds]
        for check in checks:
            check(probe)
        _generation(probe)
    if seen := TargetCapabilities(target)._lost_mask():
        raise rule_violation(target, "window", seen)


def _isolation(probe: Probe) -> None:
    requests = Requests(probe)
    probe.plain(requests.text(0, probe.longest + 1))  # so that a NaN is reported as one
    block = requests.block([_CHAIN] * BATCH)
    row, node = np.indices(block.tokens.shape)
    _assert_independent("causal", requests, block, changed=node > 0, watched=node == 0)
    for changed in row == 0, row > 0:
        _assert_independent("rows", requests, block, changed, watched=~changed)


def _caching(probe: Probe) -> None:
    """A model whose logits depend on the previous token must also read it from the cache."""
    if probe.width < 2:
        return
    requests = Requests(probe)
    block = requests.block([_CHAIN] * BATCH)
    tokens = _alter_tokens(probe, block, np.asarray(block.depths) == 0)
    within = probe.excess(requests.peek(block)[0, 1], requests.peek(block, tokens=tokens)[0, 1])
    one, other = (probe.plain(tuple(text[0, :2].tolist())) for text in (block.tokens, tokens))
    if within > 1 and np.array_equal(one, other):
        raise rule_violation(
            probe.target, "cache", "the previous pass's token has no effect on the next"
        )


def _chains(probe: Probe) -> None:
    requests = Requests(probe)
    block = requests.block([_CHAIN] * BATCH)
    # A model may have no use for positions, so ignoring them is a fault only if a chain is wrong.
    moved = requests.peek(block, positions=np.zeros_like(block.positions))
    rule = "positions" if np.array_equal(requests.peek(block), moved) else "chain"
    for _ in range(2):
        requests.advance(rule, [_CHAIN] * BATCH, [_ALL] * BATCH)


def _lengths(probe: Probe) -> None:
    requests = Requests(probe)
    for tree, count in (_CHAIN, 2), (_CHAIN, 0), (_CHAIN[:3], 3), (_CHAIN, 0):
        requests.advance("count", [tree] * BATCH, [count] * BATCH)
    requests = Requests(probe)
    for counts in (3, 1, _ALL), (0, 4, 1), (1, 1, 1):
        requests.advance("cursor", [_CHAIN] * BATCH, counts)


def _trees(probe: Probe) -> None:
    if TargetCapabilities(probe.target).chains_only:
        return
    requests = Requests(probe)
    requests.advance("chain", [_CHAIN[:2]] * BATCH, [2] * BATCH)
    block = requests.block([_TREE] * BATCH)
    branch = np.asarray(block.visible)[..., min(1, probe.width - 1)]  # node 1 and its subtree
    _assert_independent("mask", requests, block, changed=branch, watched=~branch)
    requests.advance("positions", [_TREE] * BATCH, [_ALL] * BATCH)
    requests.advance("commit", [_CHAIN] * BATCH, [1] * BATCH)


def _reuse(probe: Probe) -> None:
    requests = Requests(probe)
    requests.advance("cursor", [_CHAIN] * BATCH, (4, 3, 2))
    for trees in ((), _CHAIN, ()), (_CHAIN, (), _CHAIN), [_CHAIN] * BATCH:
        requests.advance("idle", trees, [2] * BATCH)
    requests.scripts[:2], requests.lengths[:2] = (1, 0), (0, 0)
    for _ in range(2):
        requests.advance("fresh", [_CHAIN] * BATCH, [2] * BATCH)


def _scored(probe: Probe) -> None:
    if probe.width < 2:
        return
    requests = Requests(probe)
    block = requests.block([_CHAIN] * BATCH)
    nodes = np.array([probe.width - 1, 0, probe.width // 2], np.int32)
    logits = requests.peek(block, scored=nodes[:, None])
    logits = np.broadcast_to(logits, (BATCH, probe.width, probe.vocab_size))
    requests.compare("scored", block, logits, np.arange(probe.width) == nodes[:, None])


def _many_rounds(probe: Probe) -> None:
    requests, rng = Requests(probe), np.random.default_rng(0)
    shapes = [_CHAIN, _CHAIN[:3]]
    if not TargetCapabilities(probe.target).chains_only:
        shapes += [_TREE, _TREE_WITH_GAPS]
    while min(requests.lengths) < probe.longest:
        trees = [shapes[i] for i in rng.integers(len(shapes), size=BATCH)]
        requests.advance("long", trees, rng.integers(1, _ALL + 1, BATCH).tolist())
    requests.advance("long", [_CHAIN] * BATCH, [0] * BATCH)


def _generation(probe: Probe) -> None:
    """The real prefill and loop, with a drafter that knows most of plain decoding's tokens."""
    requests, longest = Requests(probe), max(1, probe.context // 2)
    prompts = [requests.text(row, min(n, longest)) for row, n in enumerate(_PROMPT_LENGTHS)]
    budget, texts = min(_NEW_TOKENS, probe.context - longest), prompts
    for _ in range(budget):
        texts = [(*text, int(probe.plain(text).argmax())) for text in texts]
    drafter = ScriptedDrafter.knowing(texts, 0.2, vocab_size=probe.vocab_size, parents=_TREE)
    try:
        result = generate(
            probe.target, drafter, prompts, max_new_tokens=budget, eos_token_ids=(), adaptive=False
        )
        result.raise_for_status()
    except Exception as error:
        seen = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        raise rule_violation(probe.target, "generate", seen) from error
    for row, tokens in enumerate(np.asarray(result.tokens).tolist()):
        for i, token in enumerate(tokens):
            if not probe.is_greedy((*prompts[row], *tokens[:i]), token):
                seen = f"token {i} of request {row} is not the likeliest under plain decoding"
                raise rule_violation(probe.target, "generate", seen)


def _assert_independent(
    rule: str, requests: Requests, block: Block, changed: np.ndarray, watched: np.ndarray
) -> None:
    """Other tokens at the `changed` nodes [B, T] leave the logits of the `watched` ones alone."""
    probe = requests.probe
    before = requests.peek(block)
    after = requests.peek(block, tokens=_alter_tokens(probe, block, changed))
    watched = watched & np.asarray(block.valid)
    requests.compare("chain", block, before, watched & ~np.isfinite(before.max(-1)))
    for row, node in np.argwhere(watched):
        if probe.excess(after[row, node], before[row, node]) > 1:
            seen = f"request {row}, node {node} was affected by tokens that it must not see"
            raise rule_violation(probe.target, rule, seen)


def _alter_tokens(probe: Probe, block: Block, which: np.ndarray) -> np.ndarray:
    return np.where(which & block.valid, (block.tokens + 1) % probe.vocab_size, block.tokens)
