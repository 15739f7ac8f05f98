"""Fits the weights with which Recycle turns its sources' evidence into chances.

    python benchmarks/fit_recycle.py build/recycle_passes

It replays the passes that `recycle_passes.py` keeps in that folder, notes the evidence at every
accepted node beside the token that the target chose, and rewrites `specjax/drafters/_chances.json`.
Run it after changing the sources.
"""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from recycle_passes import CAPACITY, SIZES, Recording, recordings

import specjax
from specjax import drafters
from specjax.drafters._chances import Contexts, Evidence, gather_evidence, log_chances
from specjax.drafters._recycle import context_windows, learn

HIDDEN, STEPS, BATCH = 23, 8000, 128
CANDIDATES = 56  # nearly always all that there are
LIFETIMES = 2, 64  # for how many requests the tables are kept, in each replay


@functools.partial(jax.jit, donate_argnums=0)
def replay_pass(state: Any, seen: Any, noise: Any) -> tuple[Any, Evidence]:
    """The state after a pass, and the evidence from before it, at the nodes that it committed."""
    windows = context_windows(seen.block, seen.text)[:, seen.path[0]]
    contexts = Contexts.of(windows, seen.block.positions[:, seen.path[0]], state.request, noise)
    tokens, for_token, for_context = (x[0] for x in gather_evidence(state.tables.table, contexts))
    kept = jnp.argsort(tokens < 0, 1)[:, :CANDIDATES]
    tokens, for_token = (
        jnp.take_along_axis(tokens, kept, 1),
        jnp.take_along_axis(for_token, kept[:, None], 2),
    )
    return learn(state, seen, *seen.output.logits), Evidence(tokens, for_token, for_context)


def examples(requests: list[Recording], lifetime: int) -> Iterator[tuple[Any, ...]]:
    """For each round: the evidence, the tokens that were chosen, and the request's number."""
    learn_prompt = jax.jit(learn, donate_argnums=0)
    for number, (noise, passes) in enumerate(requests):
        if number % lifetime == 0:
            state = drafters.Recycle().init(specjax.Setup(1, CAPACITY, 1, 1, None))
        for seen in passes:
            if seen.prompt:
                state = learn_prompt(state, seen, *seen.output.logits)
                continue
            state, evidence = replay_pass(state, seen, noise)
            count = seen.count[0]
            on_path = Evidence(*(np.array(field)[:count] for field in evidence))
            yield on_path, seen.tokens[0, :count], np.full(count, number)


def fit(evidence: Evidence, chosen: np.ndarray, request: np.ndarray) -> dict[str, jax.Array]:
    hits = evidence.tokens == chosen[:, None]
    labels = np.concatenate([hits, ~hits.any(1, keepdims=True)], 1)
    data, rng = jax.device_put((evidence, labels)), np.random.default_rng(0)
    weights = {
        "token": rng.normal(0.2, 0.3, (evidence.for_token.shape[1], 1 + HIDDEN)),
        "context": rng.normal(0, 0.05, (evidence.for_context.shape[1], 1 + HIDDEN)),
        "bias": np.zeros(1 + HIDDEN),
        "out": rng.normal(0, 0.1, HIDDEN),
    }
    optimizer = optax.adamw(optax.linear_schedule(0.015, 0, STEPS), weight_decay=0.03)

    def loss(weights: Any, rows: Any) -> jax.Array:
        batch, labels = jax.tree.map(lambda field: field[rows][None], data)
        return -jnp.where(labels, log_chances(batch, weights), 0).sum(-1).mean()

    def update(carry: Any, rows: jax.Array) -> Any:
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights, rows), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    held_out, training = np.flatnonzero(request % 16 == 7), np.flatnonzero(request % 16 != 7)
    weights, batches = jax.tree.map(jnp.asarray, weights), rng.choice(training, (STEPS, BATCH))
    (weights, _), _ = jax.lax.scan(update, (weights, optimizer.init(weights)), batches)
    print(f"{len(chosen)} examples; loss {loss(weights, training[::8]):.3f}", end=", ")
    print(f"on held-out requests {loss(weights, held_out):.3f}")
    return weights


def main() -> None:
    models = [recordings(Path(sys.argv[1]), size) for size in SIZES]
    rounds = [x for requests in models for life in LIFETIMES for x in examples(requests, life)]
    weights = fit(*jax.tree.map(lambda *parts: np.concatenate(parts), *rounds))
    rounded = {name: np.array(values, float).round(3).tolist() for name, values in weights.items()}
    path = Path(drafters.__file__).with_name("_chances.json")
    path.write_text(json.dumps(rounded).replace("], ", "],\n") + "\n")


if __name__ == "__main__":
    main()
