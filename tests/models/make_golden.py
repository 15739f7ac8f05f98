"""Writes the tiny random checkpoints in golden/, with what transformers computes for them.

Run it with PyTorch and transformers 5 installed; the tests need neither:

    python tests/models/make_golden.py [CASE ...]

Each folder gets an expected.npz with `tokens` [2, T], float32 `logits` [2, T, V] and
`rope_frequencies` [head_dim / 2]. Gemma's also has `window_frequencies`, and `hidden_states`
[2, T, layers + 1, H].
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

GOLDEN = Path(__file__).parent / "golden"
LENGTH = 40
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@dataclasses.dataclass
class Case:
    family: str
    options: dict
    dtype: torch.dtype = torch.float32
    sharded: bool = False
    version: int = 5
    """The release of transformers whose config layout the checkpoint has."""
    vision: tuple[str, dict] | None = None
    """The model type and the options that put a vision tower beside the text model."""


def sizes(vocab, hidden, intermediate, heads, kv_heads, layers=2):
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "max_position_embeddings": 256,
    }


def llama3_rope(theta):
    # A short original context puts frequencies in all three bands within LENGTH positions.
    return {
        "rope_type": "llama3",
        "rope_theta": theta,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 48,
    }


def plain_rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


def yarn(theta, **options):
    # Of 8 pairs of channels, some are kept, some blended and some slowed.
    rope = {"rope_type": "yarn", "rope_theta": theta, "factor": 8.0, "beta_fast": 2.0}
    return rope | {"original_max_position_embeddings": 32, "beta_slow": 0.25} | options


def windowed(window, *sliding):
    """The context is long enough to go around a window's ring several times."""
    options = {"sliding_window": window, "max_position_embeddings": 1024}
    types = ["sliding_attention" if slides else "full_attention" for slides in sliding]
    return options | {"layer_types": types} if types else options


def gemma(full, sliding):
    return {
        "head_dim": 12,
        "query_pre_attn_scalar": 7,
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
    }


LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 3.0}
TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
MINISTRAL3_ROPE = {
    "factor": 128.0,
    "original_max_position_embeddings": 8,
    "beta_fast": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.25,
}
TIED = {"tie_word_embeddings": True}
CASES = {
    "llama": Case("llama", sizes(64, 32, 64, 4, 4)),
    "llama_tied_bf16": Case(
        "llama",
        sizes(101, 60, 75, 6, 2, layers=3)
        | TIED
        | {"rms_norm_eps": 1e-2, "rope_parameters": plain_rope(100000.0)},
        dtype=torch.bfloat16,
        version=4,
    ),
    "llama_biases": Case(
        "llama",
        sizes(67, 36, 50, 3, 1) | {"attention_bias": True, "mlp_bias": True, "head_dim": 10},
    ),
    "llama3_sharded": Case(
        "llama",
        sizes(83, 32, 45, 2, 1) | {"rope_parameters": llama3_rope(500.0), "eos_token_id": [5, 7]},
        sharded=True,
    ),
    "llama3_f16": Case(
        "llama",
        sizes(50, 24, 33, 2, 1) | TIED | {"head_dim": 32, "rope_parameters": llama3_rope(500000.0)},
        dtype=torch.float16,
        version=4,
    ),
    "qwen2": Case(
        "qwen2",
        sizes(77, 40, 55, 4, 2) | {"rope_parameters": plain_rope(1000000.0), "eos_token_id": 3},
        version=4,
    ),
    "qwen3": Case("qwen3", sizes(71, 28, 47, 4, 2) | TIED | {"head_dim": 16}),
    "qwen3_bias_bf16": Case(
        "qwen3",
        sizes(65, 33, 65, 2, 1) | {"head_dim": 64, "attention_bias": True},
        dtype=torch.bfloat16,
        sharded=True,
    ),
    "qwen2_window": Case(
        "qwen2",
        sizes(40, 16, 21, 2, 1)
        | windowed(3)
        | {"use_sliding_window": True, "max_window_layers": 1},
        version=4,
    ),
    "mistral": Case("mistral", sizes(48, 24, 31, 4, 2) | windowed(5), version=4),
    "mistral_vision": Case(
        "mistral",
        sizes(40, 16, 21, 2, 1, layers=1) | {"sliding_window": None},
        vision=(
            "mistral3",
            {"vision_config": TOWER | {"head_dim": 8}, "tie_word_embeddings": False},
        ),
    ),
    "qwen2_yarn": Case(
        "qwen2",
        sizes(40, 16, 21, 2, 1, layers=1)
        | {"head_dim": 16, "rope_parameters": yarn(100.0, truncate=False, attention_factor=1.4)},
        version=4,
    ),
    "smollm3": Case(
        "smollm3",
        sizes(40, 16, 21, 2, 1, layers=4)
        | {"head_dim": 16, "rope_parameters": yarn(1000.0, factor=32.0)}
        | {
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "max_position_embeddings": 1024,
        },
    ),
    "ministral3_vision": Case(
        "ministral3",
        sizes(40, 16, 21, 2, 1)
        | {"head_dim": 16, "max_position_embeddings": 1024}
        | {"rope_parameters": yarn(1000.0, **MINISTRAL3_ROPE)},
        vision=("mistral3", {"vision_config": TOWER | {"head_dim": 8}}),
    ),
    "qwen3_moe": Case(
        "qwen3_moe",
        sizes(40, 32, 21, 2, 1)
        | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 10}
        | {"norm_topk_prob": True, "max_position_embeddings": 1024},
    ),
    "qwen3_moe_options": Case(
        "qwen3_moe",
        sizes(40, 10, 21, 1, 1, layers=4)
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 35}
        | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 9},
        dtype=torch.bfloat16,
        version=4,
    ),
    "granitemoe": Case(
        "granitemoe",
        sizes(40, 16, 9, 2, 1)
        | TIED
        | {"num_local_experts": 5, "embedding_multiplier": 3.0, "attention_multiplier": 0.25}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.5, "max_position_embeddings": 1024},
        version=4,
    ),
    "gemma3": Case(
        "gemma3_text",
        sizes(48, 20, 27, 4, 2, layers=3)
        | windowed(6, True, False, True)
        | gemma(plain_rope(5000.0), plain_rope(50.0)),
    ),
    "gemma3_vision_bf16": Case(
        "gemma3_text",
        sizes(40, 18, 21, 2, 1) | windowed(9, True, False) | gemma(LINEAR_ROPE, plain_rope(50.0)),
        dtype=torch.bfloat16,
        version=4,
        vision=("gemma3", {"vision_config": TOWER, "mm_tokens_per_image": 4}),
    ),
}


def randomize(model):
    """Freshly made norms are 1, biases 0 and attention is flat, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif weight.ndim == 1:
            weight.normal_(std=0.3)
        else:
            weight.normal_(std=weight.shape[-1 if "experts" in name else 1] ** -0.5)


def rewrite_as_version_4(path):
    whole = json.loads(path.read_text())
    whole["torch_dtype"] = whole.pop("dtype")
    whole["transformers_version"] = "4.43.0"
    config = whole.get("text_config", whole)
    rope, layer_types = config.pop("rope_parameters"), config.pop("layer_types", None)
    if "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = layer_types.index("full_attention") + 1
        config.pop("_sliding_window_pattern", None)
        rope = rope["full_attention"]
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if layer_types and config["sliding_window"] is None:
        config["sliding_window"] = 8  # Qwen2's own configs name a window and switch it off.
    if config.get("head_dim") == config["hidden_size"] // config["num_attention_heads"]:
        del config["head_dim"]
    path.write_text(json.dumps(whole, indent=2, sort_keys=True) + "\n")


def write(folder, case):
    config = text = transformers.AutoConfig.for_model(case.family, **case.options)
    auto = transformers.AutoModelForCausalLM
    if case.vision:
        wrapper, options = case.vision
        config = transformers.AutoConfig.for_model(wrapper, text_config=text, **options)
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config)
    randomize(model)
    model.to(case.dtype).save_pretrained(folder, max_shard_size="40KB" if case.sharded else "1GB")
    if case.version == 4:
        rewrite_as_version_4(folder / "config.json")

    # The expectation comes from the files, so that it covers how transformers reads them.
    model = auto.from_pretrained(folder, dtype=torch.float32, **EAGER)
    # Mistral's token for an image is 10.
    tokens = torch.randint(11 if case.vision else 0, text.vocab_size, (2, LENGTH))
    output = model(tokens, output_hidden_states=True)
    rotary = getattr(model.model, "language_model", model.model).rotary_emb
    expected = {"tokens": tokens.int(), "logits": output.logits}
    if case.family == "gemma3_text":
        expected["rope_frequencies"] = rotary.full_attention_inv_freq
        expected["window_frequencies"] = rotary.sliding_attention_inv_freq
        expected["hidden_states"] = torch.stack(output.hidden_states, 2)
    else:
        expected["rope_frequencies"] = rotary.inv_freq
    np.savez(folder / "expected.npz", **{name: array.numpy() for name, array in expected.items()})


def main():
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        write(GOLDEN / name, CASES[name])


if __name__ == "__main__":
    main()
