import re

import pytest


@pytest.mark.long
def test_a_later_run_needs_fewer_rounds(command, tmp_path):
    words = "generate", "hi", "--max-new-tokens", 24, "--drafter", "recycle"
    command(*words)
    assert not list(tmp_path.rglob("*.*"))
    first, second = (command(*words, "--memory", tmp_path / "m", "--compare") for _ in range(2))
    assert (first.status, second.status, second.out) == (0, 0, first.out)
    before, after = (float(re.search(r"([\d.]+) a round", run.err)[1]) for run in (first, second))
    assert after > 1.5 * before


@pytest.mark.long
@pytest.mark.thorough
def test_a_file_of_prompts_adds_to_it(command, tmp_path):
    memory, prompts, sizes = tmp_path / "m", tmp_path / "prompts.jsonl", []
    for prompt in ("one", "two"):
        prompts.write_text(f'{{"prompt": "{prompt}"}}\n')
        files = "--prompts", prompts, "--output", tmp_path / prompt, "--memory", memory
        assert not command("generate", *files, "--max-new-tokens", 9, "--drafter", "recycle").status
        sizes.append(memory.stat().st_size)
    assert sizes[1] > sizes[0]


@pytest.mark.parametrize(
    ("name", "drafter", "message"),
    [
        ("notes", "recycle", "not a safetensors file"),
        ("absent/m", "recycle", "cannot write to the folder"),
        ("notes/m", "recycle", "cannot write to the folder"),
        (".", "recycle", "Is a directory"),
        ("m", "lookup", "--memory is for --drafter recycle"),
    ],
)
def test_a_bad_use_fails_before_any_answer(command, tmp_path, name, drafter, message):
    (tmp_path / "notes").write_text("mine")
    outcome = command("generate", "hi", "--drafter", drafter, "--memory", tmp_path / name)
    assert (outcome.status, outcome.out) == (1, "")
    assert message in outcome.err
    assert (tmp_path / "notes").read_text() == "mine"
