"""Writes small GGUF files with the gguf package."""

import json

import gguf
import numpy as np

from specjax._nn.formats.blocks import QuantizedRows


def write(path, metadata, tensors, **options):
    """`tensors` are arrays or `QuantizedRows`. A key whose value is None is left out."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedRows):
            kind, tensor = gguf.GGMLQuantizationType[tensor.type], tensor.blocks
        elif tensor.dtype.name == "bfloat16":
            kind, tensor = gguf.GGMLQuantizationType.BF16, tensor.view(np.uint8)
        else:
            kind = None
        writer.add_tensor(name, tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama(width, vocabulary, matrix, context=128):
    """One layer with two heads. `matrix(name, rows)` makes each matrix, of `width` inputs."""
    sizes = {"block_count": 1, "embedding_length": width, "feed_forward_length": width}
    sizes |= {"context_length": context, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-6}
    metadata = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}
    inner = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    tensors = {name: matrix(name, vocabulary) for name in ("token_embd", "output")}
    tensors |= {f"blk.0.{name}": matrix(name, width) for name in inner}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = np.ones(width, np.float32)
    return metadata, {f"{name}.weight": tensor for name, tensor in tensors.items()}


def byte_level_metadata(folder, pre="gpt-2"):
    """What llama.cpp's converter keeps of the BPE tokenizer in `folder`."""
    layout = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids = layout["model"]["vocab"]
    special = {added["content"] for added in layout["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    merges = [m if isinstance(m, str) else " ".join(m) for m in layout["model"]["merges"]]
    kinds = [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    values = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": list(map(int, kinds))}
    values |= {f"{name}_token_id": ids[config[f"{name}_token"]] for name in ("bos", "eos")}
    values |= {"merges": merges or None, "add_bos_token": "<s>" in str(layout["post_processor"])}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": config["chat_template"]}
