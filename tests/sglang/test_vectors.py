"""Every case in `vectors/`, which holds what SGLang's own code gave.

A key is `<case>/in/<argument>` or `<case>/out/<argument>`. A buffer that SGLang writes appears
under both, and a scalar is a 0-d array.
"""

import collections
import functools
import inspect
from pathlib import Path

import jax
import numpy as np
import pytest
from support import index_cases as cases

from specjax import sglang

FILES = sorted(Path(__file__).with_name("vectors").glob("*.npz"))
# The static arguments that stand in for the shape of one of SGLang's buffers.
SIZES = {
    "verify_tree_greedy": ("num_spec_step", "accept_index"),
    "assign_extend_cache_locs": ("size", "out_cache_loc"),
    "fill_accept_out_cache_loc": ("size", "accept_out_cache_loc"),
    "build_tree_kernel_efficient": ("mask_size", "tree_mask"),
}


@functools.cache
def load(name):
    """For each case, the arrays, the static arguments and the expected results."""
    found = collections.defaultdict(lambda: {"in": {}, "out": {}})
    with np.load(Path(__file__).with_name("vectors") / f"{name}.npz") as file:
        for key in file:
            case, side, argument = key.split("/")
            found[case][side][argument] = file[key]
    parameters = inspect.signature(getattr(sglang, name)).parameters
    loaded = {}
    for case, sides in found.items():
        given = {key: value for key, value in sides["in"].items() if key in parameters}
        static = {key: int(value) for key, value in given.items() if value.ndim == 0}
        if name in SIZES:
            static[SIZES[name][0]] = sides["in"][SIZES[name][1]].shape[-1]
        arrays = {key: value for key, value in given.items() if key not in static}
        loaded[case] = arrays, static, sides["out"]
    return loaded


def assert_matches(result, expected, case):
    (only, *_) = expected
    for name, array in (result._asdict() if isinstance(result, tuple) else {only: result}).items():
        wanted = expected[name] if array.dtype == bool else expected[name].astype(np.int32)
        np.testing.assert_array_equal(array, wanted, f"{case}: {name}", strict=True)


def test_no_file_is_missing():
    assert len(FILES) == 11
    assert all(len(load(path.stem)) >= 25 for path in FILES)


@pytest.mark.parametrize("name", [path.stem for path in FILES])
@pytest.mark.parametrize(
    "implementation",
    [pytest.param("xla", marks=[pytest.mark.xla, pytest.mark.long]), "ffi", cases.SLOW_PALLAS],
)
@pytest.mark.thorough
def test_every_case(name, implementation):
    if (name, implementation) == ("eagle_expand", "pallas"):
        pytest.skip("it has no GPU kernel")
    function = functools.partial(getattr(sglang, name), implementation=implementation)
    for case, (arrays, static, expected) in load(name).items():
        assert_matches(cases.traced(function, **static)(**arrays), expected, case)


@pytest.mark.parametrize("name", [path.stem for path in FILES])
def test_no_case_is_refused_when_concrete(name):
    for arrays, static, _ in load(name).values():
        jax.eval_shape(functools.partial(getattr(sglang, name), **arrays, **static))


@pytest.mark.parametrize("case", ["c01_k4d1n5", "c04_k4d3n8"])
def test_expansion_a_step_at_a_time(case, implementation):
    def expand(first_p, first_index, step_p, step_index, **static):
        select = functools.partial(sglang.select_top_k_tokens, implementation=implementation)
        steps = [select(first_p, first_index)]
        for probs, tokens in zip(step_p, step_index, strict=True):
            steps.append(select(probs, tokens, steps[-1].scores))
        return steps, sglang.organize_draft_results(steps, implementation=implementation, **static)

    arrays, static, expected = load("eagle_expand")[case]
    steps, result = cases.traced(expand, **static)(**arrays)
    assert_matches(result, expected, case)
    np.testing.assert_array_equal([step.tokens for step in steps], expected["frontier_tokens"])
    np.testing.assert_array_equal([step.scores for step in steps], expected["frontier_scores"])
    for step, offered in zip(steps[1:], arrays["step_index"], strict=True):
        for b, f in np.ndindex(step.tokens.shape):
            assert np.asarray(step.tokens)[b, f] in offered[b, np.asarray(step.sources)[b, f]]
