import json
import time

import jax
import pytest

import specjax
from specjax import drafters, models
from specjax._cli import _decoder

pytestmark = pytest.mark.thorough


@pytest.fixture
def bench(command, tmp_path):
    def bench(prompts, *flags):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        return command("bench", path, "--max-new-tokens", 24, *flags)

    return bench


def test_the_table_has_each_category_and_a_total(bench):
    outcome = bench([{"prompt": "hi", "category": "chat"}, {"turns": ["yo"], "category": "qa"}])
    rows = [line.split() for line in outcome.out.splitlines()[3:] if line[0] != "-"]
    assert [(row[0], row[-1]) for row in rows] == [("chat", "1/1"), ("qa", "1/1"), ("total", "2/2")]


@pytest.mark.long
def test_tables_are_carried_unless_fresh_and_never_warmed_by_the_prompt_itself(bench):
    twice = [{"prompt": "hi", "category": name} for name in ("first", "second")]
    recycle = "--drafter", "recycle", "--fixed", "--nodes", 4

    def tokens_per_round(*flags):
        categories = json.loads(bench(twice, *recycle, "--json", *flags).out)["categories"]
        return [summary["speculative"]["tokens_per_round"] for summary in categories.values()]

    first, second = tokens_per_round()  # This one compiles.
    assert second > first
    assert tokens_per_round("--fresh") == [first, first]


def test_sampling_is_also_timed_against_greedy_in_turns(bench, monkeypatch):
    calls, measure = [], _decoder.Decoder.measure

    def spy(self, prompt, seed):
        calls.append(("sampled" if self.sampling else "greedy", seed))
        return measure(self, prompt, seed)

    monkeypatch.setattr(_decoder.Decoder, "measure", spy)
    flags = "--temperature", 5, "--top-p", 0.9, "--seed", 7, "--drafter", "none", "--json"
    record = json.loads(bench([{"prompt": "hi"}] * 2, *flags).out)
    assert calls[:3] == [("sampled", 7), ("sampled", 7), ("greedy", 7)]
    assert calls[3:] == [("sampled", 8), ("greedy", 8), ("sampled", 8)]
    assert (record["total"]["identical"], record["setup"]["top_p"]) == (2, 0.9)
    assert record["total"]["plain_to_greedy"] > 0
    assert list(record) == ["version", "setup", "total", "categories", "differences"]
    assert record["version"] == 1


def test_a_seed_needs_a_temperature(bench):
    assert "--seed needs a --temperature" in bench([{"prompt": "hi"}], "--seed", 1).err


def test_a_prompt_that_is_too_long_is_reported_by_line(bench):
    outcome = bench([{"prompt": "hi"}, {"prompt": "x" * 200}])
    assert outcome.status == 1
    assert "line 2: the prompt has 212 tokens" in outcome.err


def test_compilation_is_not_timed(model, monkeypatch):
    init = specjax.init

    @jax.jit
    def slow_to_compile():
        time.sleep(1)

    def slow_init(*arguments, **options):
        slow_to_compile()
        return init(*arguments, **options)

    monkeypatch.setattr(specjax, "init", slow_init)
    run = _decoder.Decoder(models.from_pretrained(model), drafters.Lookup(), 24).measure([5] * 14)
    assert run.prefill_seconds + run.decode_seconds < 0.5
