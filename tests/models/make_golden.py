"""Writes the tiny random checkpoints in golden/, with what transformers computes for them.

Run it with PyTorch and transformers 5 installed; the tests need neither:

    python tests/models/make_golden.py

Each folder gets an expected.npz with `tokens` [2, T], float32 `logits` [2, T, V] and
`rope_frequencies` [head_dim / 2].
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

GOLDEN = Path(__file__).parent / "golden"
LENGTH = 40


@dataclasses.dataclass
class Case:
    family: str
    options: dict
    dtype: torch.dtype = torch.float32
    sharded: bool = False
    version: int = 5
    """The release of transformers whose config layout the checkpoint has."""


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
}


def randomize(model):
    """Freshly made norms are 1, biases 0 and attention is flat, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            weight.normal_(std=0.3)
        else:
            weight.normal_(std=weight.shape[1] ** -0.5)


def rewrite_as_version_4(path):
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config["transformers_version"] = "4.43.0"
    if config.pop("layer_types", None):
        config["sliding_window"] = 8  # Qwen2's own configs name a window and switch it off.
    if config.get("head_dim") == config["hidden_size"] // config["num_attention_heads"]:
        del config["head_dim"]
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def write(folder, case):
    config = transformers.AutoConfig.for_model(case.family, **case.options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(case.dtype).save_pretrained(folder, max_shard_size="40KB" if case.sharded else "1GB")
    if case.version == 4:
        rewrite_as_version_4(folder / "config.json")

    # The expectation comes from the files, so that it covers how transformers reads them.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.randint(config.vocab_size, (2, LENGTH))
    np.savez(
        folder / "expected.npz",
        tokens=tokens.numpy().astype(np.int32),
        logits=model(tokens).logits.numpy(),
        rope_frequencies=model.model.rotary_emb.inv_freq.numpy(),
    )


def main():
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        torch.manual_seed(0)
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        write(GOLDEN / name, case)


if __name__ == "__main__":
    main()
