"""Fits the weights with which Recycle turns its sources' evidence into chances.

    python benchmarks/fit_recycle.py

It decodes `recycle_prompts.txt`, which a language model wrote for this purpose and which shares
nothing with any benchmark, notes the evidence at every accepted node beside the token that the
target chose, and rewrites `specjax/drafters/_chances.json`. Run it after changing the sources.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import specjax
from specjax import drafters, models
from specjax._checkpoint.files import Checkpoint
from specjax._util.records import record
from specjax.drafters._chances import Evidence, gather_evidence, log_chances
from specjax.drafters._recycle import context_windows
from specjax.drafters._successors import WINDOW, Entries, look_up
from specjax.text._tokenizer import Tokenizer

HERE = Path(__file__).parent
# Model size, temperature, top-p.
RUNS = [("360M", 0.0, 1.0), ("135M", 0.0, 1.0), ("360M", 0.7, 0.9), ("135M", 1.0, 0.95)]
HIDDEN, STEPS, BATCH = 12, 2000, 256


class RecorderState(NamedTuple):
    inner: Any
    entries: Entries

    @property
    def memory(self) -> Any:
        return self.inner.memory


@record
class Recorder(drafters.Recycle):
    """Records the table entries of the last pass's nodes, from before that pass updated them."""

    def init(self, setup: specjax.Setup) -> Any:
        state, zeros = super().init(setup), jnp.zeros((setup.batch, self.nodes, WINDOW), jnp.int32)
        return RecorderState(
            state, look_up(state.memory.table, zeros, zeros[..., 0], state.request)
        )

    def observe(self, state: Any, seen: specjax.Pass) -> Any:
        inner, entries = state
        if not seen.prompt:
            windows = context_windows(seen.block, seen.text)
            entries = look_up(inner.memory.table, windows, seen.block.positions, inner.request)
        return RecorderState(super().observe(inner, seen), entries)

    def propose(self, state: Any, context: specjax.Context) -> Any:
        return state, super().propose(state.inner, context)[1]


def recording_step(target: specjax.Target, drafter: Recorder, state: specjax.State) -> Any:
    after, info = specjax.step(target, drafter, state)
    depths = specjax.ops.build_tree(info.tree.parents).depths
    evidence = gather_evidence(
        after.draft.entries, state.requests.noise, state.progress.committed[:, None] + depths, None
    )
    return after, (evidence, info.path, info.tokens, info.count)


def collect(size: str, temperature: float, top_p: float) -> list[tuple[Evidence, np.ndarray]]:
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    target, drafter, tokenizer = (
        models.from_pretrained(name),
        Recorder(14),
        Tokenizer(Checkpoint(name)),
    )
    step = jax.jit(recording_step, donate_argnums=2)
    prompts = (HERE / "recycle_prompts.txt").read_text().splitlines()
    examples, memory = [], None
    for i in np.random.default_rng(0).permutation(len(prompts)):
        state = specjax.init(
            target,
            drafter,
            [tokenizer.encode_chat([{"role": "user", "content": prompts[i]}])],
            max_new_tokens=128,
            capacity=512,
            sampling=specjax.Sampling(temperature, top_p=top_p),
            key=jax.random.key(i),
            adaptive=False,
            memory=memory if i % 3 else None,  # so that it sees empty tables too
        )
        while state.running.any():
            state, seen = step(target, drafter, state)
            evidence, path, tokens, (count,) = jax.device_get(seen)
            on_path = Evidence(*(field[0, path[0, :count]] for field in evidence))
            examples.append((on_path, tokens[0, :count]))
        memory = state.result().memory if memory is None or i % 3 else memory
    return examples


def fit(evidence: Evidence, chosen: np.ndarray) -> dict[str, jax.Array]:
    hits = evidence.tokens == chosen[:, None]
    labels = jnp.asarray(np.concatenate([hits, ~hits.any(1, keepdims=True)], 1))
    evidence, rng = jax.tree.map(jnp.asarray, evidence), np.random.default_rng(0)
    weights = {
        "token": rng.normal(0.2, 0.3, (evidence.for_token.shape[1], 1 + HIDDEN)),
        "context": rng.normal(0, 0.05, (evidence.for_context.shape[1], 1 + HIDDEN)),
        "bias": np.zeros(1 + HIDDEN),
        "out": rng.normal(0, 0.1, HIDDEN),
    }
    optimizer = optax.adamw(optax.linear_schedule(0.03, 0, STEPS), weight_decay=0.03)

    def loss(weights: Any, rows: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda field: field[rows][None], evidence)
        return -jnp.where(labels[rows], log_chances(batch, weights)[0], 0).sum(-1).mean()

    def update(carry: Any, rows: jax.Array) -> Any:
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights, rows), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    order, weights = rng.permutation(len(chosen)), jax.tree.map(jnp.asarray, weights)
    held_out, training = np.split(order, [len(order) // 10])
    batches = rng.choice(training, (STEPS, BATCH))
    (weights, _), _ = jax.lax.scan(update, (weights, optimizer.init(weights)), batches)
    print(f"{len(chosen)} tokens; loss {loss(weights, training):.3f}", end=", ")
    print(f"held out {loss(weights, held_out):.3f}")
    return weights


def main() -> None:
    examples = [example for run in RUNS for example in collect(*run)]
    weights = fit(*jax.tree.map(lambda *parts: np.concatenate(parts), *examples))
    rounded = {name: np.array(values, float).round(3).tolist() for name, values in weights.items()}
    path = HERE.parent / "specjax" / "drafters" / "_chances.json"
    path.write_text(json.dumps(rounded).replace("], ", "],\n") + "\n")


if __name__ == "__main__":
    main()
