"""The host reads the test of each loop of unknown length, while the GPU idles. A round has none."""

import math
from pathlib import Path

import jax
import jax.numpy as jnp
from gpu.offline import compile_offline, pretending
from gpu.test_step import only_on

import specjax
from specjax import drafters, models

GOLDEN = Path(__file__).parents[1] / "drafters" / "golden"


def default_sampled_round(name, pages=None):
    """The compiled module, once it is certain that it updates the largest cache in place."""
    sampling, drafter = specjax.Sampling(0.8, top_p=0.9), drafters.Recycle()

    def init(target):
        options = {"max_new_tokens": 9, "capacity": 1000, "implementation": "xla"}
        key = jax.random.key(0)
        return specjax.init(target, drafter, [[1, 2]], sampling=sampling, key=key, **options)

    with pretending():
        target = models.from_pretrained(GOLDEN / name, dtype="bfloat16", implementation="xla")
        target = target.paged(pages=pages) if pages else target
        state = jax.eval_shape(init, target)
    hlo = compile_offline(specjax.step, target, drafter, state, donate=2, xla_may_spill=True).hlo
    assert not hlo.copies(max(jax.tree.leaves(state.cache), key=lambda x: math.prod(x.shape)))
    return hlo


@only_on("9.0")
def test_only_loops_of_unknown_length_are_found():
    def loops(x, n):
        with jax.named_scope("fixed"):
            x = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), x)
        with jax.named_scope("rare"):
            x = jax.lax.cond(n > 9, lambda: jax.lax.fori_loop(0, n, lambda _, x: x * x, x), x.copy)
        return jax.lax.fori_loop(0, n, lambda _, x: jnp.cos(x), x)

    hlo = compile_offline(loops, jnp.ones(4), jnp.int32(3)).hlo
    assert len(hlo.waits("while")) == 2
    assert hlo.waits("while", unless_in="rare") == ["jit(loops)/while"]


@only_on("9.0")
def test_the_default_sampled_round():
    assert not default_sampled_round("llama").waits("while")


@only_on("8.0")
def test_qwen3_5_with_pages_has_loops_only_behind_one_conditional():
    hlo = default_sampled_round("qwen3_5", pages=501)
    assert not hlo.waits("while", unless_in="pages")
    assert sum("/pages/" in x for x in hlo.waits("conditional", unless_in="pages")) == 1
