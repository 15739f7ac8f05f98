"""The operations of a speculative round: arrays in, arrays out."""

from specjax.ops._kv import commit_kv, write_kv
from specjax.ops._tree import Tree, build_tree
from specjax.ops._verify import Accepted, truncate, verify_greedy

__all__ = ["Accepted", "Tree", "build_tree", "commit_kv", "truncate", "verify_greedy", "write_kv"]
