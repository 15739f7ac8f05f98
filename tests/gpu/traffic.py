"""The bytes that a compiled round reads and writes. As a script it prints the manual's table."""

import math
import re
from typing import NamedTuple

import jax
from gpu import real_width

from specjax._nn.attention_kernel import TILE

_READS_A_PART = {"gather", "slice", "dynamic-slice"}
_UPDATES = {"scatter": 2, "dynamic-update-slice": 1}  # and which operand is the update


class Traffic(NamedTuple):
    """Each is a multiple of the weights plus the live cache."""

    without_activations: float
    everything: float


def slots_read(live, splits):
    """By one group of rows: whole tiles, and in each split one more, which it loads ahead."""
    return (-(-live // TILE) + splits) * TILE


def count(hlo, model, state, nodes):
    """For a round with no loops or branches, in which each request has `LIVE` tokens."""
    config, (cache, *_) = model.config, state.cache
    slots = {jax.tree.leaves(cache)[0].shape[4]}
    if cache.table is not None:
        slots.add(cache.table.shape[1] * cache.page_size)
    layers = len(model.layers)
    # One slot of each request, in one layer.
    slot = len(state.lengths) * 2 * config.kv_heads * config.head_dim * model.cache_dtype.itemsize
    body = hlo.computations[hlo.entry]
    named = {each.name: each for each in body}

    def is_cache(shape):
        return any(kind == "bf16" and slots & set(dims) for kind, dims in _arrays(shape))

    def is_activation(each):
        while each.opcode in ("bitcast", "get-tuple-element"):
            each = named[each.operands[0]]
        has_slots = any(slots & set(dims) for _, dims in _arrays(each.shape))
        return not (each.name.startswith("target_") or has_slots or "attention" in each.label)

    moves = []  # (bytes, the instruction that made the buffer)
    for each in hlo.launched():
        assert each.name in named, "the count does not follow loops or branches"
        operands = [named[name] for name in each.operands]
        reads, written = [_bytes(x.shape) for x in operands], _bytes(each.shape)
        if each.opcode == "fusion":
            reads, written = _fusion_bytes(hlo.computations[each.calls[0]], written)
        elif each.label == "specjax_attention":
            _, (_, _, splits, groups, _, _) = _arrays(each.shape)[0]
            reads[0] = slot * groups * slots_read(real_width.LIVE + nodes, splits)
            assert is_cache(operands[0].shape)
        elif each.label == "specjax_commit_kv":  # every node goes to a scratch buffer and back
            written = 2 * layers * nodes * slot
            reads = [written if is_cache(x.shape) else _bytes(x.shape) for x in operands]
        moves += [*zip(reads, operands, strict=True), (written, each)]

    weights = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))
    needed = weights + layers * real_width.LIVE * slot
    return Traffic(
        sum(size for size, buffer in moves if not is_activation(buffer)) / needed,
        sum(size for size, _ in moves) / needed,
    )


def _fusion_bytes(body, result):
    """What a fusion reads of each operand, and what it writes."""
    named = {each.name: each for each in body}

    def read(source):
        total = 0
        for user in (each for each in body if source.name in each.operands):
            is_first = user.operands[0] == source.name
            if user.opcode == "bitcast":
                total += read(user)
            elif user.opcode in _READS_A_PART and is_first:
                total += _bytes(user.shape)
            elif not (user.opcode in _UPDATES and is_first):
                total += _bytes(source.shape)
        return min(total, _bytes(source.shape)) if source is not body[-1] else _bytes(source.shape)

    for each in body:
        if each.opcode in _UPDATES and _bytes(each.shape) == result:
            result = _bytes(named[each.operands[_UPDATES[each.opcode]]].shape)
    parameters = {int(x.text.partition(")")[0]): x for x in body if x.opcode == "parameter"}
    return [read(parameters[i]) for i in range(len(parameters))], result


def _arrays(shape):
    found = re.findall(r"(\w+)\[([\d,]*)\]", shape)
    return [(kind, [int(size) for size in dims.split(",") if size]) for kind, dims in found]


def _bytes(shape):
    def bits(kind):
        return 8 if kind == "pred" else int(re.search(r"\d+", kind)[0])

    return sum(math.prod(dims) * bits(kind) // 8 for kind, dims in _arrays(shape))


def main():
    for name, implementation, batch, nodes in [
        ("Llama-3.2-1B", "xla", 16, 1),
        ("Llama-3.2-1B", "pallas", 16, 1),
        ("Llama-3.2-1B", "pallas", 1, 16),
        ("Llama-3.2-1B", "pallas", 16, 16),
    ]:
        model = real_width.model_of(name, implementation, layers=2)
        program, state = real_width.compile_step(model, batch, nodes)
        figures = (f"{ratio:.2f}" for ratio in count(program.hlo, model, state, nodes))
        print(name, implementation, batch, nodes, *figures, flush=True)


if __name__ == "__main__":
    main()
