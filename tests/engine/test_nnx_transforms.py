"""Targets and drafters may use NNX's transforms, which mind the trace that made a module."""

import jax.numpy as jnp
import pytest
from flax import nnx
from support.serving_cases import CAPACITY, FOLLOWER, ROWS, TOY, VOCAB, PagedToy
from support.toys import counting, decode, outputs

import specjax
from specjax import Request, drafters, models

pytestmark = pytest.mark.thorough


class Scanning(nnx.Module):
    """Another target or drafter, with an `nnx.scan` over its own weights in every method."""

    def __init__(self, inner):
        self.inner, self.steps = nnx.data(inner), nnx.Param(jnp.ones(2))

    def scan(self):
        add = nnx.scan(lambda x, own: x + own[...], in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return add(0.0, self.steps)


def scanning(inner, methods, **settings):
    def method(name):
        return lambda self, *arguments: (self.scan(), getattr(self.inner, name)(*arguments))[1]

    return type("Mine", (Scanning,), {name: method(name) for name in methods} | settings)(inner)


@pytest.mark.long
def test_every_method_of_a_target_and_a_drafter_may_scan():
    methods = "init_cache", "forward", "commit", "reserve"
    target = scanning(PagedToy.make(192, 4), methods, max_block=8, vocab_size=VOCAB)
    drafter = scanning(FOLLOWER, ("init", "observe", "propose"), nodes=5)
    options = {"rows": ROWS, "capacity": CAPACITY, "adaptive": False}
    [completion] = specjax.generate_many(target, drafter, [Request([1, 2], 9)], **options)
    assert (completion.tokens, completion.accepted) == (decode(TOY, [1, 2], 9), 6)


def test_an_adapter_and_a_draft_model_may_scan():
    def call(module, tokens):
        return module.inner.table[tokens] * module.scan()

    target = models.from_nnx(Scanning(counting()), method=call)
    draft = scanning(counting(), ("init_cache", "forward", "commit"))
    result = specjax.generate(target, drafters.DraftModel(draft), [[1]], max_new_tokens=6)
    assert outputs(result) == [[2, 3, 4, 5, 6, 7]] and result.accepted[0] > 0
