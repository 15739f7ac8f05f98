"""What the families with a mixture of experts have in common."""

from specjax._checkpoint.config import Config, ExpertsConfig
from specjax._checkpoint.config.fields import Values, size
from specjax._checkpoint.gguf.metadata import Metadata
from specjax._checkpoint.gguf.tensor import GgufTensors, split_fused
from specjax._checkpoint.reader import Reader
from specjax._nn.experts import Experts
from specjax._sharding.shard_spec import MODEL

# Added to a config, it leaves what the family's dense relative would accept.
WITHOUT_EXPERTS = dict.fromkeys(("num_experts", "num_local_experts"))
_GATE_UP = "gate_proj", "up_proj"


def parse_experts(values: Values, width_key: str, *, normalize: bool) -> ExpertsConfig:
    # transformers 5 saves some families' `num_experts` under the other name.
    key = "num_experts" if values.get("num_local_experts") is None else "num_local_experts"
    count, top_k = size(values, key), size(values, "num_experts_per_tok")
    if top_k > count:
        raise ValueError(f"num_experts_per_tok={top_k} must be at most {key}={count}")
    return ExpertsConfig(count, top_k, size(values, width_key), normalize)


def read_experts(reader: Reader, config: Config, prefix: str) -> Experts:
    sizes, hidden = config.experts, config.hidden_size
    assert sizes is not None
    module, width, shared = f"{prefix}{sizes.module}.", sizes.width, None
    gates = {sizes.router: sizes.count}
    if sizes.shared_width is not None:
        own, wide = f"{module}shared_expert.", reader.split(sizes.shared_width)
        gate_up = reader.matrix(own, _GATE_UP, hidden, wide, wide, gated=True)
        shared = gate_up, reader.matrix(own, ["down_proj"], wide, hidden)
        gates["shared_expert_gate"] = 1
    gate_up_stack, down_stack = sizes.stacks
    return Experts(
        norm=reader.scale(prefix + config.mlp_norm, hidden, config.norm_offset),
        # A small error in the router's logits sends a token to another expert.
        router=reader.matrix(module, list(gates), hidden, *gates.values(), quantize=False),
        gate_up=reader.experts(module, _GATE_UP, gate_up_stack, sizes.count, hidden, width),
        down=reader.experts(module, ["down_proj"], down_stack, sizes.count, width, hidden),
        shared=shared,
        top_k=sizes.top_k,
        normalize=sizes.normalize,
        axis=MODEL if reader.shards > 1 else None,
    )


def gguf_expert_names(module: str = "mlp", router: str = "gate") -> dict[str, str]:
    """Entries for a family's `gguf_names`."""
    names = {"ffn_gate_inp": router, "ffn_gate_inp_shexp": "shared_expert_gate"}
    names |= {
        f"ffn_{part}_exps": f"experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")
    }
    names |= {f"ffn_{part}_shexp": f"shared_expert.{part}_proj" for part in ("gate", "up", "down")}
    return {stored: f"{module}.{name}" for stored, name in names.items()}


def gguf_expert_counts(metadata: Metadata) -> Values:
    count = metadata.get("expert_count", int)
    return {
        "num_local_experts": count,
        "num_experts_per_tok": metadata.size("expert_used_count", count),
    }


def unstack_experts(tensors: GgufTensors, values: Values, width_key: str) -> GgufTensors:
    """A GGUF file stacks the experts' matrices in one tensor. This gives each expert its own."""
    sizes, result = parse_experts(values, width_key, normalize=True), {}
    for name, tensor in tensors.items():
        module, found, projection = name.partition(".experts.")
        if found:
            for i, matrix in enumerate(tensor.unstack(sizes.count)):
                result[f"{module}.experts.{i}.{projection}"] = matrix
        elif name.endswith(".shared_expert_gate.weight"):  # the converter drops its axis of 1
            result[name] = tensor.map(lambda weights: weights.reshape(1, -1))
        else:
            result[name] = tensor
    return split_fused(result, "gate_up_proj", gate_proj=sizes.width, up_proj=sizes.width)
