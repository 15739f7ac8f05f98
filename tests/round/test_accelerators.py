"""`xla` as a TPU or a GPU gets it: it exports, and has no loop over requests, nodes or tokens."""

import dataclasses
import functools
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import index_cases as cases
from support.accelerator import tracing_for
from support.kernel_cases import kernel_cases
from support.toys import BUSHY, Scripted, Toy, outputs

import specjax
from specjax import Sampling, drafters, models, ops, rules, sglang
from specjax.constraints import Automaton

TOY = Toy.make()
PROMPTS = [[3, 1, 4], [7], [5, 5]]
SAMPLED = {"sampling": Sampling(temperature=[1.0, 0.0, 0.7], top_k=[0, 0, 5]), "key": 5}
GOLDEN = Path(__file__).parents[1] / "models" / "golden"


def for_tpu(function, *arguments):
    """The StableHLO that `jax.export` makes."""
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    return jax.export.export(flat, platforms=["tpu"])(*leaves).mlir_module()


def loops(module):
    """The function of specjax in which each loop of a program was written."""
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", module, re.MULTILINE))

    def innermost(place):
        named = re.match(r'"([\w.<>]+)"\((#loc\d*)\)', places[place])
        if named and re.match(r'"[^"]*\.py":', places[named[2]]):
            return named[1].split(".")[-1]
        return innermost(re.search(r"#loc\d*", places[place])[0])

    ends = r"^( *)[^\n]*stablehlo\.while\b.*?^\1\} loc\((#loc\d*)\)"
    found = re.findall(f"(?={ends})", module, re.MULTILINE | re.DOTALL)
    assert len(found) == module.count("stablehlo.while")
    return {innermost(place) for _, place in found}


def step_for_tpu(target, drafter, key=None, **options):
    def init(target, drafter):
        keys = {} if key is None else {"key": jax.random.key(key)}
        return specjax.init(target, drafter, PROMPTS, max_new_tokens=9, **keys, **options)

    with tracing_for("tpu"):
        return for_tpu(specjax.step, target, drafter, jax.eval_shape(init, target, drafter))


def test_a_loop_is_found_and_named():
    def count_up(x):
        return jax.lax.map(lambda row: jax.lax.fori_loop(0, row, lambda i, n: n + i, 0), x)

    assert loops(for_tpu(count_up, jnp.arange(3))) == {"count_up", "<lambda>"}


def test_the_step_of_a_real_model_exports_for_tpu():
    target = models.from_pretrained(GOLDEN / "qwen3_bias_bf16", implementation="xla")
    module = step_for_tpu(target, drafters.Lookup(4))
    assert not loops(module)
    assert "bf16" in module
    assert not re.search("specjax_|callback", " ".join(re.findall(r"custom_call @\w+", module)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("drafter", "options", "allowed"),
    [
        (
            drafters.Merge(drafters.Lookup(4), drafters.Lookup(3)),
            SAMPLED | {"logprobs": 2, "stop_sequences": [[1, 2]]},
            set(),
        ),
        (drafters.Lookup(4), SAMPLED | {"rule": rules.BlockVerification()}, set()),
        (drafters.Lookup(4), SAMPLED | {"rule": rules.TargetOnly()}, set()),
        # A level of a tree, or of an automaton's states, needs the level before it.
        (drafters.Recycle(6), {}, {"while_or_repeat"}),
        (drafters.DraftModel(TOY, width=2), {}, {"while_or_repeat", "feed_text"}),
        (
            drafters.Lookup(4),
            {"constraint": Automaton.from_transitions({0: {1: 0}}, [0]), "eos_token_ids": [2]},
            {"node_cursors"},
        ),
    ],
    ids=["sampled", "chain rule", "tree rule", "Recycle", "DraftModel", "constrained"],
)
def test_a_round_has_only_the_loops_that_it_cannot_do_without(drafter, options, allowed):
    assert loops(step_for_tpu(TOY, drafter, **options)) == allowed


def test_no_operation_has_a_loop():
    calls = kernel_cases("small").values()

    def everything(arrays, tokens, probs):
        beam = ops.start_beam(tokens[:, 0, 0], nodes=5, width=2)
        return (
            [call.function(*own) for call, own in zip(calls, arrays, strict=True)],
            ops.grow_beam(beam, tokens, probs),
            ops.verify_rejection(tokens[:, 0, 1:], None, probs, key=jax.random.key(0)),
        )

    arrays = [jax.tree.map(jnp.asarray, call.arrays) for call in calls]
    assert not loops(for_tpu(everything, arrays, np.ones((3, 2, 2), "i"), np.ones((3, 2, 2), "f")))


_as_accelerator = jax.make_user_context(False)


@pytest.fixture
def at_once(monkeypatch):
    """Calls a function with the code that an accelerator would run, and traces it anew for that."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch, _as_accelerator(True):
            patch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
            return function(*arguments, **options)

    return call


@pytest.mark.thorough
@pytest.mark.long
def test_drawing_and_scoring_at_every_node_changes_no_result(at_once):
    def generate(drafter):
        options = SAMPLED | {"key": jax.random.key(5), "logprobs": 2, "adaptive": False}
        return specjax.generate(TOY, drafter, PROMPTS, max_new_tokens=[30, 9, 20], **options)

    plain = outputs(generate(Scripted.knowing(PROMPTS, parents=BUSHY)))
    texts = [prompt + new for prompt, new in zip(PROMPTS, plain, strict=True)]
    drafter = Scripted.knowing(texts, 0.2, parents=BUSHY)
    result = at_once(generate, drafter)
    assert outputs(result) == plain
    assert (result.accepted > 2).all()
    chex.assert_trees_all_close(*map(dataclasses.astuple, (result, generate(drafter))), atol=1e-6)


def test_sglang_verifies_every_node_at_once_to_the_same_result(at_once):
    verify = functools.partial(cases.traced, sglang.verify_tree_greedy, num_spec_step=4)
    everywhere, native = verify(implementation="xla"), verify(implementation="ffi")
    for seed in range(60):
        draw = functools.partial(cases.indices, np.random.default_rng(seed))
        links = draw(0, 3, 4, 6), draw(0, 25, 4, 6), *draw(-1, 7, 2, 4, 6), draw(0, 3, 4, 6)
        chex.assert_trees_all_equal(at_once(everywhere, *links), native(*links))
