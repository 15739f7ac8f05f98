"""SGLang's speculative-decoding operations, under its names and in its layouts.

They are pure functions: what SGLang writes into a buffer is returned, as int32, with -1 (true in a
mask) where SGLang writes nothing. Arguments after `*` are static. An index that SGLang leaves
undefined raises if it is concrete; if it is traced, its write is dropped or its read gives -1.

B is the number of requests, K `topk`, D `depth` or `num_steps`, and N `draft_token_num`, which
counts the root. The spelling `retrive` is SGLang's.
"""

from specjax.sglang._expand import (
    DraftStep,
    Expansion,
    eagle_expand,
    organize_draft_results,
    select_top_k_tokens,
)
from specjax.sglang._sampling import tree_speculative_sampling_target_only
from specjax.sglang._slots import (
    assign_draft_cache_locs_contiguous,
    assign_extend_cache_locs,
    assign_req_to_token_pool,
    build_draft_decode_metadata,
)
from specjax.sglang._tokens import fill_accept_out_cache_loc, fill_bonus_tokens, rotate_input_ids
from specjax.sglang._tree import (
    BuiltTree,
    TreeIndices,
    build_tree_kernel_efficient,
    reconstruct_indices_from_tree_mask,
)
from specjax.sglang._verify import Verified, verify_tree_greedy

__all__ = [
    "BuiltTree",
    "DraftStep",
    "Expansion",
    "TreeIndices",
    "Verified",
    "assign_draft_cache_locs_contiguous",
    "assign_extend_cache_locs",
    "assign_req_to_token_pool",
    "build_draft_decode_metadata",
    "build_tree_kernel_efficient",
    "eagle_expand",
    "fill_accept_out_cache_loc",
    "fill_bonus_tokens",
    "organize_draft_results",
    "reconstruct_indices_from_tree_mask",
    "rotate_input_ids",
    "select_top_k_tokens",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy",
]
