"""Answers `openvino_peer.py`, one line of JSON for each, in a Python that has OpenVINO GenAI."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai


def decode(pipeline: Any, prompt: list[int], budget: int, drafts: int) -> dict[str, Any]:
    config = pipeline.get_generation_config()
    config.max_new_tokens, config.do_sample = budget, False
    if drafts:
        config.num_assistant_tokens, config.max_ngram_size = drafts, 3
    ids = np.array([prompt], np.int64)
    inputs = openvino_genai.TokenizedInputs(*map(openvino.Tensor, (ids, np.ones_like(ids))))
    result = pipeline.generate(inputs, config)
    metrics = result.perf_metrics
    first, whole = metrics.get_ttft().mean / 1e3, metrics.get_generate_duration().mean / 1e3
    return {"tokens": result.tokens[0], "prefill_seconds": first, "decode_seconds": whole - first}


def write_logits(folder: Path, text: list[int], file: str) -> None:
    model = openvino.compile_model(folder / "openvino_model.xml", "CPU")
    ids = np.array([text], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.int32([0])}
    np.save(file, model(inputs | {"position_ids": np.arange(len(text))[None]})["logits"][0])


def main() -> None:
    folder, threads = Path(sys.argv[1]), int(sys.argv[2])
    options = {"INFERENCE_NUM_THREADS": threads}
    plain = openvino_genai.LLMPipeline(folder, "CPU", **options)
    lookup = openvino_genai.LLMPipeline(folder, "CPU", prompt_lookup=True, **options)
    for pipeline, drafts in ((plain, 0), (lookup, 3)):
        decode(pipeline, list(range(100, 132)), 8, drafts)  # Compiles its kernels.
    for request in map(json.loads, sys.stdin):
        if "file" in request:
            write_logits(folder, **request)
            print("{}", flush=True)
        else:
            answer = decode(lookup if request["drafts"] else plain, **request)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
