"""Writes the tiny random Qwen3.5 checkpoints in golden_hybrid/, with what transformers computes.

Run it with PyTorch and transformers 5.15 installed; the tests need neither:

    python tests/models/make_golden_hybrid.py [CASE ...]

Each folder gets an expected.npz with `tokens` [2, T], `logits` [2, T, V] and the first tokens'
`hidden_states` [2, 8, layers + 1, H]. Its `tree_tokens` [2, N] and `tree_parents` [N] continue
those texts, and `tree_logits` [2, N, V] come from running each node's path as a text of its own.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from make_golden import EAGER, plain_rope, randomize, sizes, yarn
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer

GOLDEN = Path(__file__).parent / "golden_hybrid"
LENGTH = 72  # transformers runs the recurrence in chunks of 64
PARENTS = (-1, 0, 0, 1, 1, 2, 3, 2, 4, 5, 7, 6)  # its walk holds three states at once
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
TOWER |= {"out_hidden_size": 16, "num_position_embeddings": 4}


def delta(key_heads, value_heads, key_dim, value_dim, width):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": width,
        "max_position_embeddings": 1024,
    }


def randomize_hybrid(module):
    randomize(module)
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            # The slowest head remembers hundreds of tokens, so that a stale state shows.
            weight.copy_(torch.linspace(-5, 0, len(weight)))
        elif "conv1d" in name:
            weight.normal_(std=0.6)
        elif "norm" in name and "linear_attn" not in name:
            weight -= 1  # these multiply by 1 + weight


def write_text(folder):
    config = transformers.Qwen3_5TextConfig(
        **sizes(47, 24, 29, 4, 2, layers=4) | delta(2, 4, 6, 10, 4),
        layer_types=["linear_attention", "full_attention"] * 2,
        head_dim=16,
        attention_bias=True,
        rms_norm_eps=1e-3,
        rope_parameters=plain_rope(100.0),
    )
    model = transformers.Qwen3_5ForCausalLM(config)
    randomize_hybrid(model)
    model.save_pretrained(folder)
    return transformers.Qwen3_5ForCausalLM


def write_with_vision(folder):
    """Laid out like the published checkpoints, with a multi-token prediction head."""
    rope = {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1], "mrope_interleaved": True}
    text = sizes(40, 16, 21, 2, 1) | delta(1, 2, 20, 72, 3)
    text |= {"head_dim": 12, "rope_parameters": plain_rope(500.0) | rope, "eos_token_id": 3}
    text |= {"full_attention_interval": 2, "mtp_num_hidden_layers": 1, "tie_word_embeddings": True}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=TOWER, tie_word_embeddings=True
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    randomize_hybrid(model)
    model.to(torch.bfloat16).save_pretrained(folder)

    # transformers ignores the head, so it is put together from the layer and the norms it has.
    head = torch.nn.Module()
    head.layers = torch.nn.ModuleList([Qwen3_5DecoderLayer(config.text_config, 1)])
    head.fc = torch.nn.Linear(32, 16, bias=False)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head.add_module(name, type(head.layers[0].input_layernorm)(16))
    randomize_hybrid(head)
    path = folder / "model.safetensors"
    tensors = load_file(path) | head.to(torch.bfloat16).state_dict(prefix="mtp.")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})

    saved = json.loads((folder / "config.json").read_text())
    del saved["text_config"]["layer_types"]
    saved["text_config"]["full_attention_interval"] = 2
    (folder / "config.json").write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n")
    return transformers.Qwen3_5ForConditionalGeneration


def write_with_experts(folder):
    """Like the published checkpoints: beside a vision tower, with the experts in two tensors."""
    text = sizes(40, 16, 21, 2, 1) | delta(1, 2, 6, 8, 3)
    del text["intermediate_size"]
    text |= {"num_experts": 6, "num_experts_per_tok": 2, "head_dim": 16}
    text |= {"moe_intermediate_size": 11, "shared_expert_intermediate_size": 13}
    rope = yarn(100.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], factor=32.0)
    text |= {"full_attention_interval": 2, "rope_parameters": rope}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=TOWER)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    randomize_hybrid(model)
    model.save_pretrained(folder, save_original_format=False)
    return transformers.Qwen3_5MoeForConditionalGeneration


def write_expected(folder, model_class):
    # The expectation comes from the files, so that it covers how transformers reads them.
    model = model_class.from_pretrained(folder, dtype=torch.float32, **EAGER)
    vocab_size = model.config.get_text_config().vocab_size
    tokens = torch.randint(1, vocab_size, (2, LENGTH + len(PARENTS)))  # a test poisons token 0
    output = model(tokens[:, :LENGTH], output_hidden_states=True)
    paths = {-1: list(range(LENGTH))}
    for node, parent in enumerate(PARENTS):
        paths[node] = [*paths[parent], LENGTH + node]
    tree_logits = [model(tokens[:, paths[node]]).logits[:, -1] for node in range(len(PARENTS))]
    expected = {
        "tokens": tokens[:, :LENGTH].int(),
        "logits": output.logits,
        "hidden_states": torch.stack(output.hidden_states, 2)[:, :8],
        "tree_tokens": tokens[:, LENGTH:].int(),
        "tree_parents": torch.tensor(PARENTS).int(),
        "tree_logits": torch.stack(tree_logits, 1),
    }
    np.savez(folder / "expected.npz", **{name: array.numpy() for name, array in expected.items()})


CASES = {
    "qwen3_5": write_text,
    "qwen3_5_vision": write_with_vision,
    "qwen3_5_moe": write_with_experts,
}


def main():
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        shutil.rmtree(GOLDEN / name, ignore_errors=True)
        write_expected(GOLDEN / name, CASES[name](GOLDEN / name))


if __name__ == "__main__":
    main()
