"""Greedy and sampled requests, and what each gives alone on one device with a dense cache."""

from pathlib import Path

import jax
import numpy as np
from support.toys import outputs

import specjax
from specjax import models

GOLDEN = Path(__file__).parents[1] / "models" / "golden"
FOLDER = GOLDEN / "qwen2"
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [7], [2, 7, 1, 8, 2, 8], [5, 5, 5]]
BUDGETS = np.array([20, 7, 13, 24])
TEMPERATURES = np.array([0, 0.8, 0, 0.3])
CAPACITY = 32


def options(rows):
    return {
        "max_new_tokens": BUDGETS[rows],
        "sampling": specjax.Sampling(temperature=TEMPERATURES[rows]),
        "key": jax.random.split(jax.random.key(0), len(PROMPTS))[rows],
        "eos_token_ids": [11, 12],
    }


def alone(row):
    target, own = models.from_pretrained(FOLDER), options(slice(row, row + 1))
    return outputs(specjax.generate(target, None, [PROMPTS[row]], **own, capacity=CAPACITY))[0]
