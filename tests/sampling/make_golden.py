"""Writes what transformers' processors make of some logits. Needs PyTorch and transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers as hf

VOCAB, ROWS = 200, 48
rng = np.random.default_rng(0)
logits = (rng.normal(size=(ROWS, VOCAB)) * rng.choice([1, 3], (ROWS, 1))).astype(np.float32)
prompts = rng.integers(0, VOCAB, (ROWS, 30))
bias = np.where(rng.random((ROWS, VOCAB)) < 0.05, 2.0, 0.0).astype(np.float32)
options = {
    "temperature": rng.choice([0.5, 0.7, 1.0, 1.6], ROWS),
    "top_k": rng.choice([0, 0, 1, 10, 64, 120, 500], ROWS),
    "top_p": rng.choice([1.0, 0.3, 0.9, 0.97], ROWS),
    "min_p": rng.choice([0.0, 0.0, 0.002, 0.1], ROWS),
    "repetition_penalty": rng.choice([1.0, 0.8, 1.4], ROWS),
    "min_new_tokens": rng.choice([0, 1], ROWS),
}
EOS = [3, 4]

probs = []
for row in range(ROWS):
    option = {name: values[row].item() for name, values in options.items()}
    biased = [[[token], 2.0] for token in np.flatnonzero(bias[row]).tolist() if token]
    bias[row, 0] = 0  # transformers takes no bias for token 0
    processors = hf.LogitsProcessorList(
        [
            hf.SequenceBiasLogitsProcessor(biased),
            hf.RepetitionPenaltyLogitsProcessor(option["repetition_penalty"]),
            hf.MinNewTokensLengthLogitsProcessor(30, option["min_new_tokens"], EOS),
            hf.TemperatureLogitsWarper(option["temperature"]),
            hf.TopKLogitsWarper(option["top_k"] or VOCAB),
            hf.TopPLogitsWarper(option["top_p"]),
            hf.MinPLogitsWarper(option["min_p"]),
        ]
    )
    scores = processors(torch.tensor(prompts[row, None]), torch.tensor(logits[row, None]))
    probs.append(scores.softmax(-1)[0].numpy())

arrays = {"logits": logits, "prompts": prompts, "logit_bias": bias, "eos": EOS, "probs": probs}
np.savez_compressed(Path(__file__).with_name("processors.npz"), **arrays, **options)
