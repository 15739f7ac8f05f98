"""Bad input raises where it is concrete, and sets a status where it is traced."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.toys import Fixed, Toy, counting, outputs

import specjax
from specjax import Sampling, Status, drafters, rules

COUNTING = counting()
KEY = {"key": jax.random.key(0)}
ANY = specjax.constraints.Automaton.from_transitions({0: {1: 0}}, [0])


class NodesAsData(NamedTuple):
    nodes: int = 4
    init = observe = propose = print


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[1, 12]]}, r"prompts\[0\]\[1\] must be an id .* 0 to 11, got 12"),
        ({"prompts": [[-1]]}, "got -1"),
        ({"prompts": np.array([[2**32 + 1]])}, "must be an id"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must have shape \[P\]"),
        ({"prompts": "hello"}, "lists of token ids, got str"),
        ({"prompts": [[1.5]]}, "must hold integers, got float64"),
        ({"prompts": np.ones(3, int)}, r"shape \[B, P\], got \[3\]"),
        ({"prompts": np.ones((1, 3), int), "prompt_lengths": [4]}, "from 1 to 3, got 4"),
        ({"prompts": [[1] * 5], "capacity": 4}, "5 tokens, more than the capacity of 4"),
        ({"prompts": [[1] * 5], "target": Toy.make(max_context=4)}, "the model's context of 4"),
        ({"max_new_tokens": -1}, "max_new_tokens must be from 0"),
        ({"max_new_tokens": [1, 2]}, r"max_new_tokens must have shape \[B=1\]"),
        ({"max_new_tokens": 2**63 - 1, "capacity": 9}, "past the limit of 268,435,456"),
        ({"capacity": 2**31 - 1}, "more slots than int32"),
        ({"rule": rules.Rejection()}, "needs sampling="),
        ({"rule": rules.Rejection(), "sampling": Sampling(), "graft": True}, "cannot be combined"),
        (
            {"rule": rules.ForcedLength(1), "constraint": ANY, "eos_token_ids": [0]},
            "cannot be combined",
        ),
        (
            {
                "rule": rules.Rejection(),
                "sampling": Sampling(),
                "drafter": drafters.DraftModel(COUNTING, width=2),
            },
            "width must be 1",
        ),
        ({"drafter": NodesAsData()}, "NodesAsData.nodes must be static"),
        ({"stop_sequences": [[[1], []]]}, r"stop_sequences\[0\]\[1\] is empty"),
        ({"eos_token_ids": [12]}, r"eos_token_ids\[0\] must be an id"),
        ({"stop_sequences": [[1], []]}, r"stop_sequences\[1\] is empty"),
        ({"stop_sequences": [[[1, -1, 2]]]}, "-1 only after"),
        ({"stop_sequences": ["stop"]}, "must hold integers"),
        ({"sampling": Sampling(0.5)}, "needs a key"),
        ({"sampling": Sampling(-1.0), **KEY}, "temperature must be .* got -1"),
        ({"sampling": Sampling(np.nan), **KEY}, "temperature must be .* got nan"),
        ({"sampling": Sampling(top_p=0)}, "top_p must be above 0"),
        ({"sampling": Sampling(top_k=1.5)}, "top_k must hold integers"),
        ({"sampling": Sampling(logit_bias=np.zeros(5))}, r"logit_bias must have shape \[V=12\]"),
        ({"sampling": Sampling(1.0), "key": 7}, "must be a JAX key"),
        ({"logprobs": 13}, "logprobs must be from 0 to 12"),
        ({"processed_logprobs": True}, "needs logprobs"),
        ({"rule": "block"}, "specjax.rules"),
        ({"rule": rules.ForcedLength(2)}, "forced length"),
        ({"rule": rules.ForcedLength(1, rules.TeacherForcing([[1]]))}, "cannot be combined"),
        ({"cost": specjax.Cost([1], [1])}, "two or more"),
        ({"cost": specjax.Cost([1, 2], [1, 2]), "adaptive": False}, "adaptive=False"),
        ({"memory": np.zeros(1)}, "keeps none"),
        ({"drafter": drafters.Lookup}, "must be an instance"),
        ({"drafter": Fixed.chain([1], [1])}, r"proposal.tokens must have shape \[B=1, N=2\]"),
        ({"target": object()}, "lacks init_cache"),
        ({"implementation": "cuda"}, "implementation must be"),
    ],
)
def test_concrete_faults_raise(arguments, message):
    arguments = {
        "target": COUNTING,
        "drafter": None,
        "prompts": [[1]],
        "max_new_tokens": 3,
    } | arguments
    with pytest.raises((ValueError, TypeError), match=message):
        specjax.generate(**arguments)


def test_a_tree_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="nodes must be from 1 to 1024"):
        drafters.Recycle(1025)


def test_traced_faults_end_their_own_request_only():
    @jax.jit
    def generate(prompts, lengths, budgets, top_p):
        return specjax.generate(
            COUNTING,
            drafters.Lookup(3),
            prompts,
            prompt_lengths=lengths,
            max_new_tokens=budgets,
            capacity=8,
            sampling=Sampling(top_p=top_p),
        )

    prompts = jnp.array([[4, 99], [12, 0], [1, 1], [1, 1], [1, 1], [1, 1]])
    lengths, budgets = jnp.array([1, 1, 0, 3, 1, 1]), jnp.array([3, 3, 3, 3, -1, 3])
    result = generate(prompts, lengths, budgets, jnp.array([1, 1, 1, 1, 1, jnp.nan]))
    assert outputs(result) == [[5, 6, 7], [], [], [], [], []]
    assert result.status.tolist() == [Status.LENGTH] + [Status.INVALID_INPUT] * 5
    assert result.tokens.shape == (6, 8)


def test_under_jit_a_static_budget_is_the_width_and_a_traced_one_needs_capacity():
    def generate(prompts, budget=3):
        return specjax.generate(COUNTING, None, prompts, max_new_tokens=budget).tokens

    assert jax.jit(generate)(jnp.array([[1, 2]])).tolist() == [[3, 4, 5]]
    with pytest.raises(ValueError, match="needs capacity"):
        jax.jit(generate)(jnp.array([[1, 2]]), 3)


def test_step_refuses_another_kind_of_drafter():
    state = specjax.init(COUNTING, None, [[1]], max_new_tokens=3)
    with pytest.raises(TypeError, match="must be the NoneType that `init` got, got Lookup"):
        specjax.step(COUNTING, drafters.Lookup(), state)
