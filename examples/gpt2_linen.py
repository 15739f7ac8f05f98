"""Speculative decoding for a GPT-2 written in Flax Linen, with the hub's weights.

Only `wrap` and `main` know of specjax. It needs the [hub] extra, and downloads 550 MB once.

    python examples/gpt2_linen.py ["A prompt" ...]
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import specjax
from specjax import drafters, models, pictures, testing
from specjax.text import Tokenizer

PROMPTS = (
    "The history of the printing press begins",
    "def fibonacci(n):\n",
    "Q: What is the capital of France?\nA: Paris.\nQ: What is the capital of Italy?\nA:",
)


class Layer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        attention = nn.MultiHeadAttention(self.heads, name="attn")
        x += attention(nn.LayerNorm(1e-5, name="ln_1")(x), mask=mask)
        hidden = nn.Dense(4 * x.shape[-1], name="c_fc")(nn.LayerNorm(1e-5, name="ln_2")(x))
        return x + nn.Dense(x.shape[-1], name="c_proj")(nn.gelu(hidden))


class GPT2(nn.Module):
    """As one would write it for training: it has no cache."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        wte = nn.Embed(self.vocab_size, self.n_embd, name="wte")
        x = wte(tokens) + nn.Embed(self.n_positions, self.n_embd, name="wpe")(positions)
        for i in range(self.n_layer):
            x = Layer(self.n_head, name=f"h{i}")(x, nn.make_causal_mask(tokens))
        return wte.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


def load(folder: Path) -> tuple[GPT2, dict[str, Any]]:
    """The model and its variables, from a checkpoint in transformers' layout."""
    config = json.loads((folder / "config.json").read_bytes())
    model = GPT2(*(config[n] for n in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")))
    stored = load_file(folder / "model.safetensors")
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def part(name: str, weight: str) -> dict[str, Any]:
        return {weight: stored[f"{name}.weight"], "bias": stored[f"{name}.bias"]}

    def layer(h: str) -> dict[str, Any]:
        heads = model.n_head, model.n_embd // model.n_head
        kernel = stored[f"{h}.attn.c_attn.weight"].reshape(-1, 3, *heads)
        bias = stored[f"{h}.attn.c_attn.bias"].reshape(3, *heads)
        attn = {
            name: {"kernel": kernel[:, i], "bias": bias[i]}
            for i, name in enumerate(("query", "key", "value"))
        }
        attn["out"] = part(f"{h}.attn.c_proj", "kernel")
        attn["out"]["kernel"] = attn["out"]["kernel"].reshape(*heads, -1)
        norms = {name: part(f"{h}.{name}", "scale") for name in ("ln_1", "ln_2")}
        mlp = {name: part(f"{h}.mlp.{name}", "kernel") for name in ("c_fc", "c_proj")}
        return {"attn": attn, **norms, **mlp}

    params = {name: {"embedding": stored[f"{name}.weight"]} for name in ("wte", "wpe")}
    params |= {f"h{i}": layer(f"h.{i}") for i in range(model.n_layer)}
    params["ln_f"] = part("ln_f", "scale")
    return model, {"params": jax.tree.map(jnp.asarray, params)}


def wrap(model: GPT2, variables: dict[str, Any]) -> specjax.Target:
    end_of_text = model.vocab_size - 1
    return models.from_linen(
        model, variables, cache=True, max_context=model.n_positions, eos_token_ids=end_of_text
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="GPT-2 with and without speculation.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub id or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--no-check", action="store_true", help="skip check_target")
    options = parser.parse_args(arguments)

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    target, tokenizer = wrap(*load(folder)), Tokenizer(folder)
    if not options.no_check:
        testing.check_target(target)
        print("check_target passed")

    prompts = [tokenizer.encode(prompt) for prompt in options.prompts]
    settings = {"capacity": max(map(len, prompts)) + options.max_new_tokens}
    if options.temperature:
        settings |= {"sampling": specjax.Sampling(options.temperature), "key": jax.random.key(0)}

    def timed(drafter: Any, prompt: list[int], budget: int) -> tuple[specjax.Result, float]:
        began = time.perf_counter()
        result = specjax.generate(target, drafter, [prompt], max_new_tokens=budget, **settings)
        result.raise_for_status()
        return result, time.perf_counter() - began

    both = None, drafters.Recycle(options.nodes)
    for drafter in both:
        timed(drafter, prompts[0], 0)  # compiles
    for words, prompt in zip(options.prompts, prompts, strict=True):
        (plain, slow), (result, fast) = (timed(d, prompt, options.max_new_tokens) for d in both)
        testing.assert_same_output(result, plain)
        print(f"\n{words}{pictures.text(result, tokenizer)}\n")
        print(
            f"The same {result.lengths[0]} tokens in {result.rounds[0]} passes and {fast:.2f} s;"
            f" plain decoding took {plain.rounds[0]} and {slow:.2f} s ({slow / fast:.2f}x)."
        )


if __name__ == "__main__":
    main()
