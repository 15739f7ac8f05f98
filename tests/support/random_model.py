"""A seeded checkpoint of any size, for the checks on a GPU."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy


def write_random_model(folder: Path, layers: int, heads: int, vocabulary: int) -> None:
    """A Llama whose attention matters to its output, so that a misplaced KV entry shows."""
    width, rng = 64 * heads, np.random.default_rng(0)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    matrices = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary, width))
    norms = ["model.norm"]
    for layer in (f"model.layers.{i}" for i in range(layers)):
        shapes |= {f"{layer}.{name}_proj": (width, width) for name in matrices}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    scale = np.float32(2 / width**0.5)
    weights = {
        name: rng.standard_normal(shape, np.float32) * scale for name, shape in shapes.items()
    }
    weights |= dict.fromkeys(norms, np.ones(width, np.float32))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{name}.weight": value for name, value in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
