"""The step of a two-layer Llama, compiled for a GPU. As a script it prints the launch counts."""

import functools
import runpy
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from gpu.offline import compile_offline, pretending

import specjax
from specjax import drafters, models
from specjax._generate import run


class Size(NamedTuple):
    vocabulary: int
    batch: int
    capacity: int


SIZES = {"small": Size(1000, 1, 200), "large": Size(151_669, 64, 2000)}


@functools.cache
def llama(vocabulary, implementation):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_parts.py"))
    with tempfile.TemporaryDirectory() as folder, pretending():
        script["write_random_model"](Path(folder), 2, 2, vocabulary)
        return models.from_pretrained(folder, dtype=jnp.bfloat16, implementation=implementation)


def compile_step(implementation, size, drafter, function=specjax.step, **options):
    """The program, and the shapes of the state that it is given."""
    vocabulary, batch, capacity = SIZES[size]
    target = llama(vocabulary, implementation)
    options |= {"max_new_tokens": 9, "capacity": capacity, "implementation": implementation}

    def init(target):
        return specjax.init(target, drafter, [[1, 2]] * batch, **options)

    with pretending():
        state = jax.eval_shape(init, target)
    return compile_offline(function, target, drafter, state, donate=2), state


def main():
    sampled = {"sampling": specjax.Sampling(temperature=0.8, top_p=0.9), "key": jax.random.key(0)}
    rounds = {
        "Greedy, adaptive (the default)": {},
        "Greedy, `adaptive=False`": {"adaptive": False},
        "Greedy, adaptive, stop sequences": {"stop_sequences": [[1, 2]]},
        "Greedy, adaptive, `logprobs=5`": {"logprobs": 5},
        "Sampled, adaptive": sampled,
    }
    for name, options in rounds.items():
        counts = [
            len(compile_step(kind, "small", drafters.Recycle(), **options)[0].hlo.launches())
            for kind in ("pallas", "xla")
        ]
        print("|", name, "|", " | ".join(map(str, counts)), "|", flush=True)
    for kind in ("pallas", "xla"):
        hlo = compile_step(kind, "small", drafters.Recycle(), run.__wrapped__)[0].hlo
        print(
            f"A turn of generate's loop, {kind}:", len(hlo.launches()) - len(hlo.launches(turns=0))
        )


if __name__ == "__main__":
    main()
