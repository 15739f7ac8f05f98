"""The step of a two-layer Llama, compiled for a GPU. As a script it prints the launch counts."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from gpu.offline import compile_offline, pretending
from support.random_model import write_random_model
from support.toys import Fixed

import specjax
from specjax import models


class Size(NamedTuple):
    vocabulary: int
    batch: int
    capacity: int


SIZES = {"small": Size(1000, 1, 200), "large": Size(151_669, 64, 2000)}


@functools.cache
def llama(vocabulary, implementation):
    with tempfile.TemporaryDirectory() as folder, pretending():
        write_random_model(Path(folder), 2, 2, vocabulary)
        return models.from_pretrained(folder, dtype=jnp.bfloat16, implementation=implementation)


def compile_step(implementation, size, drafter, **options):
    """The program, and the shapes of the state that it is given."""
    vocabulary, batch, capacity = SIZES[size]
    target = llama(vocabulary, implementation)
    options |= {"max_new_tokens": 9, "capacity": capacity, "implementation": implementation}

    def init(target, drafter):
        return specjax.init(target, drafter, [[1, 2]] * batch, **options)

    with pretending():
        state = jax.eval_shape(init, target, drafter)
    return compile_offline(specjax.step, target, drafter, state, donate=2), state


def any_tree(size, nodes):
    """A drafter whose trees are data, so that XLA can fold nothing, and that costs one launch."""
    index = jax.ShapeDtypeStruct((SIZES[size].batch, nodes), jnp.int32)
    return Fixed(index, index)


def main():
    sampled = {"sampling": specjax.Sampling(temperature=0.8, top_p=0.9), "key": jax.random.key(0)}
    for size, nodes in ("small", 4), ("large", 28):
        for name, options in ("greedy", {}), ("top-p", sampled):
            for implementation in ("pallas", "xla"):
                program, _ = compile_step(implementation, size, any_tree(size, nodes), **options)
                launches = program.hlo.launches()
                print(f"{size}, {name}, {implementation}: {len(launches)}", *launches, flush=True)


if __name__ == "__main__":
    main()
