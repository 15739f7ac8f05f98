"""Writes golden_gguf/: golden checkpoints as llama.cpp's own converter stores them.

Run it with what that converter needs installed; the tests need none of it:

    python tests/models/make_golden_gguf.py LLAMA_CPP_SOURCE [CASE ...]

The checkpoints have no tokenizer, so the files have none.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# For each file: the checkpoint, the type of the matrices, and the converter's options.
CASES = {
    "llama_biases": ("golden/llama_biases", "ALL_F32", {"fuse_qkv": True}),
    "llama_tied_bf16": ("golden/llama_tied_bf16", "MOSTLY_BF16", {}),
    "llama3_f16": ("golden/llama3_f16", "MOSTLY_F16", {}),
    "llama3_sharded": ("golden/llama3_sharded", "ALL_F32", {"split_max_tensors": 12}),
    "mistral_vision": ("golden/mistral_vision", "ALL_F32", {}),
    "qwen2": ("golden/qwen2", "ALL_F32", {}),
    "qwen3": ("golden/qwen3", "ALL_F32", {}),
    "qwen2_yarn": ("golden/qwen2_yarn", "ALL_F32", {}),
    "smollm3": ("golden/smollm3", "ALL_F32", {}),
    "ministral3_vision": ("golden/ministral3_vision", "ALL_F32", {}),
    "gemma3_vision_bf16": ("golden/gemma3_vision_bf16", "MOSTLY_BF16", {}),
    "qwen3_5": ("golden_hybrid/qwen3_5", "ALL_F32", {}),
    "qwen3_5_vision": ("golden_hybrid/qwen3_5_vision", "MOSTLY_BF16", {}),
    "qwen3_moe": ("golden/qwen3_moe", "ALL_F32", {}),
    "granitemoe": ("golden/granitemoe", "ALL_F32", {}),
    "qwen3_5_moe": ("golden_hybrid/qwen3_5_moe", "ALL_F32", {"fuse_gate_up_exps": True}),
}


def main():
    sys.path[:0] = sys.argv[1], f"{sys.argv[1]}/gguf-py"
    import conversion
    import gguf

    out = HERE / "golden_gguf"
    for name in sys.argv[2:] or CASES:
        source, kind, options = CASES[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = shutil.copytree(HERE / source, Path(temporary, name))
            config = json.loads((folder / "config.json").read_text())
            # Gemma's converter counts the tokens.
            tokens = list(range(config.get("text_config", config)["vocab_size"]))
            layout = {"model": {"vocab": tokens}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(layout))
            converter = conversion.get_model_class(config["architectures"][0])
            converter.no_mtp = name in ("qwen3_5", "qwen3_5_moe")  # they have no MTP head
            model = converter(folder, gguf.LlamaFileType[kind], out / f"{name}.gguf", **options)
            getattr(model, "impl", model).set_vocab = lambda: None
            model.write()


if __name__ == "__main__":
    main()
