"""Checks that an installed specjax runs on the given implementation: `ffi`, or else `xla`."""

import sys
import warnings

import jax
import numpy as np

expected = sys.argv[1]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from specjax import ops

    parents = np.array([[-1, 0, 0, 2]])
    tree = ops.build_tree(parents)
    accepted = ops.verify_greedy(np.array([[5, 6, 7, 8]]), parents, np.array([[7, 1, 8, 9]]))
    program = jax.jit(ops.build_tree).lower(parents).as_text()
notices = [str(warning.message) for warning in caught if "'xla'" in str(warning.message)]

assert ops.__file__.startswith(sys.prefix), f"imported {ops.__file__}, not the installed package"
assert tree.depths.tolist() == [[0, 1, 1, 2]], tree
assert accepted.tokens[0, :3].tolist() == [7, 8, 9], accepted
assert ("@specjax_" in program) == (expected == "ffi"), f"it does not run on {expected}: {notices}"
assert len(notices) == (expected == "xla"), notices
print(f"specjax runs on {expected} with jax {jax.__version__}", *notices, sep="\n")
