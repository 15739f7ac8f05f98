"""The operations of a speculative round: arrays in, arrays out."""

from specjax.ops._expand import Beam, grow_beam, start_beam
from specjax.ops._kv import commit_kv, write_kv
from specjax.ops._tree import Tree, build_tree
from specjax.ops._verify import Accepted, truncate, verify_greedy

__all__ = [
    "Accepted",
    "Beam",
    "Tree",
    "build_tree",
    "commit_kv",
    "grow_beam",
    "start_beam",
    "truncate",
    "verify_greedy",
    "write_kv",
]
