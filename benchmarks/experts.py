"""A mixture of experts with the layer shapes of Qwen3-30B-A3B, random weights and a few layers.

    python benchmarks/experts.py [--layers 4]

It prints plain decoding's speed beside llama.cpp's on the same GGUF file, the cost of a pass by its
nodes beside what the tree budget assumes, and the speed with a drafter that is never right. The
vocabulary shrinks with the layers, so that the output matrix keeps its share of a pass.
"""

import argparse
import contextlib
from pathlib import Path

import gguf
import llama_cpp_accuracy as accuracy
import llama_cpp_setup
import numpy as np
from batches import Corrupted, race
from llama_cpp_compare import interleave
from llama_cpp_peer import Peer, Setting

import specjax
from specjax import drafters, models
from specjax._checkpoint.quantize import quantize_rows
from specjax._cli._decoder import Decoder
from specjax._cli._run import speed
from specjax._state.cost import cost_table
from specjax._state.cost_file import usable_cores

LAYERS, VOCABULARY, HIDDEN, HEADS, KV_HEADS, HEAD_DIM = 48, 151_936, 2048, 32, 4, 128
EXPERTS, TOP_K, WIDTH = 128, 8, 768
PROMPT_LENGTH = 64
_DISTINCT_ROWS = 2048  # of each kind of matrix; rounding billions of weights would take long


def write_model(path: Path, layers: int) -> None:
    """With the types of Q4_K_M, which has Q6_K for two matrices in half of the layers."""
    rng, vocabulary = np.random.default_rng(0), VOCABULARY * layers // LAYERS
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "qwen3moe")
    sizes = {"block_count": layers, "context_length": 4096, "vocab_size": vocabulary}
    sizes |= {"embedding_length": HIDDEN, "feed_forward_length": TOP_K * WIDTH}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
    sizes |= {"attention.key_length": HEAD_DIM, "attention.value_length": HEAD_DIM}
    sizes |= {"expert_count": EXPERTS, "expert_used_count": TOP_K}
    for key, value in (sizes | {"expert_feed_forward_length": WIDTH}).items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")

    def floats(rows: int, inputs: int, gain: float = 1) -> np.ndarray:
        return rng.standard_normal((rows, inputs), np.float32) * (gain * inputs**-0.5)

    def add(name: str, kind: str, *shape: int, gain: float = 1) -> None:
        distinct = vocabulary if shape[0] == vocabulary else _DISTINCT_ROWS
        rows = quantize_rows(floats(distinct, shape[-1], gain), kind).blocks[:]
        picks = rng.permutation(np.prod(shape[:-1])).reshape(shape[:-1]) % distinct
        writer.add_tensor(f"{name}.weight", rows[picks], raw_dtype=gguf.GGMLQuantizationType[kind])

    # Large embeddings keep the tokens' states apart, so that they choose different experts.
    add("token_embd", "Q4_K", vocabulary, HIDDEN, gain=HIDDEN**0.5)
    add("output", "Q6_K", vocabulary, HIDDEN)
    norms = {"output_norm": HIDDEN}
    for i in range(layers):
        layer, finer = f"blk.{i}.", "Q6_K" if i % 2 else "Q4_K"
        add(f"{layer}attn_q", "Q4_K", HEADS * HEAD_DIM, HIDDEN)
        add(f"{layer}attn_k", "Q4_K", KV_HEADS * HEAD_DIM, HIDDEN)
        add(f"{layer}attn_v", finer, KV_HEADS * HEAD_DIM, HIDDEN)
        add(f"{layer}attn_output", "Q4_K", HIDDEN, HEADS * HEAD_DIM)
        add(f"{layer}ffn_gate_exps", "Q4_K", EXPERTS, WIDTH, HIDDEN)
        add(f"{layer}ffn_up_exps", "Q4_K", EXPERTS, WIDTH, HIDDEN)
        add(f"{layer}ffn_down_exps", finer, EXPERTS, HIDDEN, WIDTH)
        writer.add_tensor(f"{layer}ffn_gate_inp.weight", floats(EXPERTS, HIDDEN))
        norms |= {f"{layer}{name}_norm": HIDDEN for name in ("attn", "ffn")}
        norms |= {f"{layer}attn_{name}_norm": HEAD_DIM for name in "qk"}
    for name, size in norms.items():
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=4, help="each takes 0.4 GB")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--budget", type=int, default=256, help="new tokens for each prompt")
    parser.add_argument("--work", type=Path, default=Path("build/llama.cpp"))
    arguments = parser.parse_args()
    work, budget = arguments.work.resolve(), arguments.budget
    work.mkdir(parents=True, exist_ok=True)
    if not (file := work / f"random-experts-{arguments.layers}.gguf").exists():
        write_model(file, arguments.layers)
    target, shape = models.from_pretrained(file), (arguments.prompts, PROMPT_LENGTH)
    prompts = np.random.default_rng(1).integers(target.vocab_size, size=shape).tolist()

    driver = llama_cpp_setup.driver(work)
    with contextlib.closing(Peer(driver, file, usable_cores(), PROMPT_LENGTH, budget, ())) as peer:
        theirs = peer.logits(Setting(), prompts[0])
        kl = accuracy.mean_kl(theirs, lambda text: accuracy.logits_of(target, text), prompts[:1])
        print(f"KL divergence of specjax's logits from llama.cpp's: {kl:.2g}")
        measures = {
            "llama": lambda prompt: peer.measure(Setting(), prompt),
            "llama, no flash attention": lambda prompt: peer.measure(Setting(False), prompt),
            "plain": Decoder(target, None, budget).measure,
        }
        *_, (runs, _) = interleave(measures, prompts, peer)
    for mode, own in runs.items():
        decode, prefill = speed(own)[:2]
        print(f"{mode:26}{decode:8.1f} tokens/s, prefill {prefill:.0f}")

    measured, assumed = specjax.tune(target), cost_table(None, target)
    print("nodes  measured  assumed")
    for nodes, seconds in zip(measured.nodes, measured.seconds, strict=True):
        print(f"{nodes:5}{seconds / measured.seconds[0]:10.2f}{assumed[nodes]:9.2f}")

    useless = Corrupted(drafters.Recycle(), target.vocab_size)
    plain, drafted = sum(race(target, useless, [p], max_new_tokens=budget)[0] for p in prompts)
    print(f"With a drafter that is never right: {plain / drafted:.3f}x plain decoding")


if __name__ == "__main__":
    main()
