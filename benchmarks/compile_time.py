"""CPU time to compile the default sampled round for a GPU, on a machine that has none.

    .venv-compile/bin/python benchmarks/compile_time.py [--batch 1 8] [--checkout FOLDER]

The model has the shape of Qwen2.5-0.5B: 24 layers and 151,936 tokens. `make test-gpu-compile` makes
the environment. `--checkout` measures another commit's code instead.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 24, 896, 4864, 14, 2, 151_936


def write_model(folder: Path) -> None:
    """Its weights are zeros, since only their shapes are compiled."""
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
    }
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (HIDDEN, HIDDEN)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (KV_HEADS * 64, HIDDEN)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (MLP, HIDDEN)),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    shapes = {"embed_tokens": (VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    zeros = {f"model.{name}.weight": np.zeros(x, jax.numpy.bfloat16) for name, x in shapes.items()}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(zeros, folder / "model.safetensors")


def cpu_seconds() -> float:
    """Of this process and its children, which include ptxas."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    arguments = parser.parse_args()
    sys.path[:0] = str(arguments.checkout), str(arguments.checkout / "tests")
    # An editable install's finder would come before that path.
    sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
    os.environ.setdefault("CAPABILITY", "9.0")
    jax.config.update("jax_platforms", "cpu")

    from gpu import offline

    import specjax
    from specjax import drafters, models

    def on_card(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=offline._on_the_card())

    def init(target: Any, batch: int) -> specjax.State:
        options = {"sampling": specjax.Sampling(0.8, top_p=0.9), "key": jax.random.key(0)}
        options |= {"max_new_tokens": 9, "capacity": 2048, "implementation": "xla"}
        return specjax.init(target, drafters.Recycle(), [[1, 2]] * batch, **options)

    with tempfile.TemporaryDirectory() as folder, offline.pretending():
        write_model(Path(folder))
        target = jax.tree.map(on_card, models.from_pretrained(folder, implementation="xla"))
        for batch in arguments.batch:
            state = jax.tree.map(on_card, jax.jit(init, static_argnums=1).eval_shape(target, batch))
            began = cpu_seconds()
            lowered = jax.jit(specjax.step, donate_argnums=2).lower(
                target, drafters.Recycle(), state
            )
            text, seconds = lowered.compile().as_text(), cpu_seconds() - began
            loops = sum("known_trip_count" not in x for x in re.findall(r" while\(.*", text))
            counts = f"{text.count(' conditional(')} conditionals, {loops} loops of unknown length"
            print(f"batch {batch}: {seconds:.1f} s of CPU, {counts}", flush=True)


if __name__ == "__main__":
    main()
