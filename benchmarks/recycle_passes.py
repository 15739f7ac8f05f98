"""Records what a model's passes show `Recycle`, so that its tables can be replayed with no model.

    python benchmarks/recycle_passes.py build/recycle_passes

The prompts are those of `recycle_prompts.txt`, which a language model wrote for this purpose and
which shares nothing with any benchmark, and follow-ups that quote the model's own answers.
"""

import dataclasses
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import specjax
from specjax import drafters, models, text
from specjax._sampling.noise import Noise
from specjax._util.records import record, static
from specjax.drafters._recycle import top_predictions

SIZES = "135M", "360M"
NODES, NEW_TOKENS, CAPACITY = 8, 96, 1024
SAMPLINGS = (0.0, 1.0), (0.0, 1.0), (0.0, 1.0), (0.0, 1.0), (0.7, 0.9), (1.0, 0.95)
SAMPLES = 3  # of some sampled prompts, as in an RL rollout
FOLLOW_UPS = (
    "Summarize: {0} {1} {2}",
    "{0}\n\n{1}\n\n{2}\n\nUsing these passages, answer: {question}",
    "{2}\n\nRewrite this in simpler words.",
    "{0}\n\n{2}\n\nWhat are the main points of the second passage?",
    "Here is a draft answer to the question '{question}':\n{2}\n\nCriticize it, and improve it.",
)


class Recording(NamedTuple):
    """One request. In each `Pass`, `top_predictions` stands in for the logits."""

    noise: Noise
    passes: list[specjax.Pass]


@record
class Recorder(drafters.Recycle):
    keep: Any = static(None)

    def observe(self, state: Any, seen: specjax.Pass) -> Any:
        predictions = top_predictions(seen.output.logits, seen.block.valid, state.implementation)
        output = dataclasses.replace(seen.output, logits=predictions)
        jax.debug.callback(self.keep, dataclasses.replace(seen, output=output), ordered=True)
        return super().observe(state, seen)


def record_requests(size: str, recorder: type[Recorder] = Recorder) -> Iterator[Recording]:
    name, random = (
        f"HuggingFaceTB/SmolLM2-{size}-Instruct",
        np.random.default_rng(SIZES.index(size)),
    )
    target, tokenizer = models.from_pretrained(name, quantize="q8_0"), text.Tokenizer(name)
    passes: list[specjax.Pass] = []
    drafter = recorder(NODES, lambda seen: passes.append(jax.tree.map(np.array, seen)))
    memory, answers = None, []

    def answer(prompt: str) -> Iterator[Recording]:
        nonlocal memory
        temperature, top_p = SAMPLINGS[random.integers(len(SAMPLINGS))]
        for _ in range(SAMPLES if temperature and random.random() < 0.3 else 1):
            state = specjax.init(
                target,
                drafter,
                [tokenizer.encode_chat([{"role": "user", "content": prompt}])],
                max_new_tokens=NEW_TOKENS,
                capacity=CAPACITY,
                sampling=specjax.Sampling(temperature, top_p=top_p),
                key=jax.random.key(random.integers(1 << 30)),
                adaptive=False,
                memory=memory,
            )
            while state.running.any():
                state, _ = step(target, drafter, state)
            result = state.result()
            jax.effects_barrier()
            yield Recording(jax.device_get(state.requests.noise), passes.copy())
            passes.clear()
            memory = result.memory
        answers.append(tokenizer.decode(result.tokens[0, : result.lengths[0]].tolist()))

    step = jax.jit(specjax.step, donate_argnums=2)
    lines = Path(__file__).with_name("recycle_prompts.txt").read_text().splitlines()
    for i, question in enumerate(random.permutation(lines).tolist()):
        yield from answer(question)
        if i % 3 == 2:
            follow_up = FOLLOW_UPS[i // 3 % len(FOLLOW_UPS)]
            earlier = [answers[j] for j in random.integers(len(answers), size=2)]
            yield from answer(follow_up.format(*earlier, answers[-1], question=question))


def recordings(folder: Path, size: str) -> list[Recording]:
    """Made on first use, and then kept in `folder`."""
    path = folder / f"{size}.pickle"
    if not path.exists():
        made = [tuple(recording) for recording in record_requests(size)]
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(made))
    return [Recording(*fields) for fields in pickle.loads(path.read_bytes())]


if __name__ == "__main__":
    for size in SIZES:
        print(size, len(recordings(Path(sys.argv[1]), size)), "requests")
