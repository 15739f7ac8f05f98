"""The operations of a speculative round: arrays in, arrays out.

B is the number of requests, N a tree's nodes, root included, and A the most tokens that a round
emits. Indices go in as any integer type and come out as int32, with -1 for none. Every function
takes `implementation`: "xla", "ffi" (C++, on CPUs), "pallas" (on NVIDIA GPUs), or None, which is
"ffi" on a CPU and "xla" elsewhere.
"""

from specjax.ops._expand import Beam, grow_beam, start_beam
from specjax.ops._forcing import force_length, force_reference
from specjax.ops._kv import commit_kv, write_kv
from specjax.ops._probs import SparseProbs
from specjax.ops._rejection import verify_block, verify_rejection
from specjax.ops._slots import accepted_slots, read_slots, write_slots
from specjax.ops._tokens import pending_tokens, shift_tokens
from specjax.ops._tree import Tree, build_tree, parents_from_mask
from specjax.ops._tree_sampling import verify_tree_sampling
from specjax.ops._verify import Accepted, truncate, verify_greedy
from specjax.ops._vocabulary import direct_map, map_tokens, offset_map

__all__ = [
    "Accepted",
    "Beam",
    "SparseProbs",
    "Tree",
    "accepted_slots",
    "build_tree",
    "commit_kv",
    "direct_map",
    "force_length",
    "force_reference",
    "grow_beam",
    "map_tokens",
    "offset_map",
    "parents_from_mask",
    "pending_tokens",
    "read_slots",
    "shift_tokens",
    "start_beam",
    "truncate",
    "verify_block",
    "verify_greedy",
    "verify_rejection",
    "verify_tree_sampling",
    "write_kv",
    "write_slots",
]
