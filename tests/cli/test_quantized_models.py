import json

import numpy as np
import pytest
from support import tiny_gguf
from support.quantized import random_rows
from support.tiny_text import VOCABULARY

from specjax import models
from specjax._cli import _costs


def write(path, model, kind):
    rng = np.random.default_rng(0)
    metadata, tensors = tiny_gguf.llama(
        32, VOCABULARY, lambda name, rows: random_rows(rng, kind, rows, 32)[0]
    )
    return tiny_gguf.write(path, metadata | tiny_gguf.byte_level_metadata(model), tensors)


@pytest.mark.long
def test_one_file_is_the_model_the_draft_model_and_the_constraints_vocabulary(
    command, model, tmp_path
):
    file = write(tmp_path / "a.gguf", model, "Q4_0")
    flags = "--model", file, "--drafter", file, "--regex", "[ab]{12}", "--compare"
    status, out, err = command("generate", "hi", *flags)
    assert status == 0 and len(out) == 13 and set(out) <= set("ab\n")
    assert "identical" in err


def test_a_truncated_file_gets_one_line(command, model, tmp_path):
    file = write(tmp_path / "a.gguf", model, "Q4_0")
    file.write_bytes(file.read_bytes()[:-100])
    status, _, err = command("generate", "hi", "--model", file)
    assert status == 1 and err.count("\n") == 1 and "truncated" in err


@pytest.mark.long
@pytest.mark.thorough
def test_answers_are_not_resumed_under_another_quantization(command, tmp_path):
    prompts, answers = tmp_path / "prompts.jsonl", tmp_path / "answers.jsonl"
    prompts.write_text('{"prompt": "hi"}\n')
    flags = "--prompts", prompts, "--output", answers, "--max-new-tokens", 3, "--drafter", "none"
    assert command("generate", *flags, "--quantize", "Q8_0").status == 0
    assert command("generate", *flags, "--quantize", "q8_0").status == 0
    assert command("generate", *flags).status == 1


def test_costs_are_kept_apart(model, tmp_path):
    def key(name, quantize=None):
        return _costs.setup(str(name), models.from_pretrained(name, quantize=quantize))

    keys = [key(model, quantize) for quantize in (None, "q8_0", "q4_0")]
    files = ("a.gguf", "Q4_0"), ("b.gguf", "Q4_0"), ("b.gguf", "Q8_0")
    keys += [key(write(tmp_path / name, model, kind)) for name, kind in files]
    assert len({json.dumps(each) for each in keys}) == 6
    # Version 1 files are found by a hash of exactly these.
    assert keys[0].keys() == {"model", "dtype", "device", "instruction_set", "cores"}
