"""Times ways of decoding that the command has no flag for, each beside its own plain decoding.

    python benchmarks/recycle_variants.py PROMPTS.jsonl corrupted avx2 warm

They take turns prompt by prompt, and every output is compared with its baseline's.
"""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import jax

import specjax
from specjax import drafters, models
from specjax._backends import cpu
from specjax._cli import _arguments, _inputs, _prompts
from specjax._cli._decoder import Decoder
from specjax._cli._run import Run, ratio, speed
from specjax._util.records import record

BUDGET = 128


@record
class Corrupted(drafters.Recycle):
    """Does all of Recycle's work and claims its chances, but proposes other tokens."""

    def propose(self, state: Any, context: specjax.Context) -> Any:
        state, proposal = super().propose(state, context)
        return state, dataclasses.replace(proposal, tokens=(proposal.tokens + 20_011) % 49_152)


def decoders(target: Any, variant: str) -> tuple[Decoder, Decoder]:
    """The baseline, and the variant."""
    plain = Decoder(target, None, BUDGET)
    if variant == "corrupted":
        return plain, Decoder(target, Corrupted(), BUDGET)
    if variant == "avx2":
        return plain, Decoder(target, drafters.Recycle(), BUDGET)
    cold = Decoder(target, drafters.Recycle(16), BUDGET, adaptive=False)
    began = time.perf_counter()
    memory = jax.block_until_ready(cold.drafter.warm_up(target))
    print(f"The warm start took {time.perf_counter() - began:.0f} s.")
    return cold, dataclasses.replace(cold, _memory=memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("variants", nargs="+", choices=["corrupted", "avx2", "warm"])
    parser.add_argument("--model", default=_arguments.DEFAULT_MODEL)
    arguments = parser.parse_args()
    encode = _inputs.PromptEncoder(arguments.model)
    prompts = [encode(prompt.text) for prompt in _prompts.read_prompts(arguments.prompts)]

    for variant in arguments.variants:
        runs: tuple[list[Run], list[Run]] = [], []
        with cpu.forced("avx2" if variant == "avx2" else cpu.instruction_set()):
            pair = decoders(models.from_pretrained(arguments.model), variant)
            for i, prompt in enumerate(prompts):
                for side in (i % 2, 1 - i % 2):
                    runs[side].append(pair[side].measure(prompt))
        baseline, own = map(speed, runs)
        same = sum(a.tokens == b.tokens for a, b in zip(*runs, strict=True))
        print(
            f"{variant}: {own.decode_tokens_per_second:.1f} against "
            f"{baseline.decode_tokens_per_second:.1f} tokens/s, "
            f"{ratio(own.decode_tokens_per_second, baseline.decode_tokens_per_second):.2f}x; "
            f"{own.tokens_per_round:.3f} against {baseline.tokens_per_round:.3f} tokens a round; "
            f"{same} of {len(prompts)} identical"
        )


if __name__ == "__main__":
    main()
