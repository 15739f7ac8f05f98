"""Speculative decoding for a GPT-2 written in Flax Linen, with the hub's weights.

The model and its loader know nothing of specjax: `wrap` is all that it takes. This needs the [hub]
extra, and downloads 550 MB once.

    python examples/gpt2_linen.py ["A prompt" ...]
"""

import itertools
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import specjax
from specjax import drafters, models, pictures, testing, text

NEW_TOKENS = 96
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
    def __call__(self, tokens: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        if positions is None:  # specjax passes them, since a tree's are not 0, 1, 2...
            positions = jnp.arange(tokens.shape[1])[None]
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
    return model, {"params": params}


def wrap(model: GPT2, variables: dict[str, Any]) -> specjax.Target:
    end_of_text = model.vocab_size - 1
    return models.from_linen(
        model, variables, cache=True, max_context=model.n_positions, eos_token_ids=end_of_text
    )


def main(folder: Path, prompts: Sequence[str]) -> None:
    target, tokenizer = wrap(*load(folder)), text.Tokenizer(folder)
    testing.check_target(target)
    print("check_target passed")

    # Calls with one drafter and one capacity share a program, whatever their other values.
    drafter = drafters.Recycle(16)
    capacity = max(len(tokenizer.encode(prompt)) for prompt in prompts) + NEW_TOKENS

    def generate(drafter: Any, prompt: str, temperature: float, budget: int = NEW_TOKENS) -> Any:
        began = time.perf_counter()
        result = specjax.generate(
            target,
            drafter,
            [tokenizer.encode(prompt)],
            max_new_tokens=budget,
            capacity=capacity,
            sampling=specjax.Sampling(temperature),
            key=jax.random.key(0),
        )
        result.raise_for_status()
        return result, time.perf_counter() - began

    for each in None, drafter:
        generate(each, prompts[0], 0.0, budget=2)  # compiles, so that the timings do not
    for temperature, prompt in itertools.product((0.0, 0.8), prompts):
        plain, slow = generate(None, prompt, temperature)
        result, fast = generate(drafter, prompt, temperature)
        testing.assert_same_output(result, plain)
        print(f"\n{prompt}{pictures.text(result, tokenizer)}\n")
        print(
            f"Temperature {temperature}: the same {result.lengths[0]} tokens in {result.rounds[0]}"
            f" passes and {fast:.2f} s; plain decoding took {plain.rounds[0]} and {slow:.2f} s"
            f" ({slow / fast:.2f}x)."
        )


if __name__ == "__main__":
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    downloaded = snapshot_download("openai-community/gpt2", allow_patterns=files)
    main(Path(downloaded), sys.argv[1:] or PROMPTS)
