"""The part of `gpu_check.py` that times transformers' `generate` on a model of the same shape."""

import argparse
import contextlib
import time

import gpu_jobs
import torch
import transformers
from gpu_shapes import REAL, REHEARSAL, SHAPES

WARM_UP = 8  # tokens, within which `torch.compile` compiles and records its CUDA graphs
# On a GPU, a static cache makes `generate` compile the decoding step, in "reduce-overhead" mode.
MODES = {"eager": {}, "static cache, compiled": {"cache_implementation": "static"}}


class Stopwatch(transformers.StoppingCriteria):
    """Times the `steps` tokens after the warm-up, and stops nothing."""

    def __init__(self, steps: int) -> None:
        self.steps, self.tokens, self.readings = steps, 0, [time.perf_counter()]
        self.alone = contextlib.ExitStack()

    def __call__(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self.tokens += 1
        if self.tokens in (WARM_UP, WARM_UP + self.steps):
            input_ids[0, -1].item()  # waits for the device
            if self.tokens == WARM_UP:
                self.alone.enter_context(gpu_jobs.alone())
            self.readings.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("batch", type=int)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    shape, sizes = SHAPES[arguments.model], REHEARSAL if arguments.rehearse else REAL
    steps = sizes.repeats * sizes.rounds

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**shape.config)
    with torch.device("cpu" if arguments.rehearse else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = torch.randint(shape.vocab_size, (arguments.batch, sizes.live))
    for mode, options in MODES.items():
        watch = Stopwatch(steps)
        with watch.alone:
            model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=WARM_UP + steps,
                do_sample=False,
                stopping_criteria=transformers.StoppingCriteriaList([watch]),
                **options,
            )
        began, warm, ended = watch.readings
        gpu_jobs.save(
            mode=mode,
            seconds=(ended - warm) / steps,
            warm_up_seconds=warm - began,
            versions=f"transformers {transformers.__version__}, torch {torch.__version__}",
        )


if __name__ == "__main__":
    main()
