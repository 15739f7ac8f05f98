"""The rules that `check_target` tests, each with its likely fix."""

from specjax._capabilities import TargetCapabilities

_RULES = {
    "interface": (
        "a target is a pytree of weights with init_cache, forward and commit",
        "see the error above and any note under it. In a target of your own, forward returns"
        " (specjax.Output(logits), cache), and commit a cache with the structure, shapes and dtypes"
        " of init_cache's",
    ),
    "finite": (
        "plain decoding gives logits with no NaN",
        "if the model has a table of positions, state its length as max_context, since Flax's"
        " Embed gives NaN past its end. Otherwise check the weights, and start the cache at zero",
    ),
    "causal": (
        "a node does not see the nodes after it",
        "the mask is ignored. Attend under block.mask(slots), which is boolean, as is the mask that"
        " with_cache passes. A model with no cache must be causal",
    ),
    "rows": (
        "requests do not affect each other",
        "rows leak. Look for a reshape, a sum or a batch norm across axis 0, or an index of row 0",
    ),
    "cache": (
        "a pass sees what earlier passes committed",
        "return the cache that forward wrote to, write with ops.write_kv(cache, rows, block.start),"
        " and attend over the whole cache under block.mask(slots). A model that mixes tokens"
        " outside attention needs state of its own",
    ),
    "positions": (
        "a node stands at block.positions, which siblings share",
        "positions are ignored. Use block.positions, which an adapter passes after the tokens, in"
        " place of every arange(T) or slot's index, rotary embeddings included",
    ),
    "chain": (
        "several tokens in one pass get the logits that they get one at a time",
        "write node t to slot block.start + t, attend under block.mask(slots), and turn dropout"
        " off. Nothing may depend on T, on the batch's size or on the number of slots",
    ),
    "count": (
        "only the first `count` nodes of the path are kept, and count may be 0",
        "the target moves on by T, or keeps rejected nodes or padding. Take the length from"
        " block.start and not from a cursor in the cache, and advance recurrent state in commit",
    ),
    "cursor": (
        "each request has a length of its own",
        "there is one cursor for the whole batch. Write each row at its own block.start, as"
        " ops.write_kv does; dynamic_update_slice takes one offset for all rows",
    ),
    "mask": (
        "a node sees its ancestors, and no other node of the block",
        "the tree's mask is ignored in favour of a causal one. Attend under block.mask(slots), or"
        " state chains_only = True",
    ),
    "commit": (
        "after commit, slot start + j holds what node path[j] wrote",
        "commit moves nothing, or not everything. Return ops.commit_kv(cache, block.start, path,"
        " count) for every array of the cache, with axis= the axis of the slots, and"
        " batch_axis= that of the requests",
    ),
    "idle": (
        "a request with no valid node keeps its cache",
        "where count is 0, leave the row's state and the slots below block.start as they are",
    ),
    "fresh": (
        "where start is 0 the request is new",
        "an old row's contents survive. Where block.start == 0, reset any state or length that the"
        " cache holds",
    ),
    "scored": (
        "logits [B, R, V] are those of the nodes in block.scored",
        "gather the hidden states at block.scored for each row, or ignore it and return all T",
    ),
    "long": (
        "the cache stays right through many rounds, up to start + T == slots",
        "allocate all the slots that init_cache is asked for. A ring or a window must keep the"
        " rows that rejected nodes would overwrite, and must count in positions, not slots",
    ),
    "generate": (
        "specjax.generate runs, and gives plain decoding's tokens",
        "prefill runs blocks of a hundred nodes or more, mostly padding, so state max_block if they"
        " must be narrower. The methods run inside lax.while_loop, and must change nothing outside",
    ),
    "reserve": (
        "reserve grants a few short requests their slots",
        "give the pool room for 3 requests of 32 slots; if it has that, pages leak",
    ),
    "window": (
        "the cache's causal mask stands for the model's own",
        "the model must pass a causal mask, or is_causal=True. For a sliding window, use"
        " models.with_cache(attention_fn, window=...). Any other causal mask needs cache=False"
        " or a target of your own",
    ),
}


def rule_violation(target: object, rule: str, seen: str) -> AssertionError:
    statement, fix = _RULES[rule]
    name = TargetCapabilities(target)._reported_as or type(target).__name__
    return AssertionError(
        f'{name} breaks the rule "{rule}": {statement}.\nSeen: {seen}.\nLikely fix: {fix}.'
    )
