"""How `make gpu-check` shares a card among its parts, on stand-ins that need no GPU."""

import asyncio
import importlib
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.long


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def job(script):
    def make(code, **sizes):
        words = ["-c", f"import os, signal, sys, time; from gpu_jobs import *\n{code}"]
        return script("gpu_jobs").Job("a part", words, **sizes)

    return make


@pytest.fixture
def scheduler(script):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    return script("gpu_jobs").Scheduler(environment, 2, lambda: None, memory=10e9)


def test_a_crash_or_a_hang_loses_no_result(job, scheduler):
    jobs = [
        job("memory_turn(); save(x=1); os.kill(os.getpid(), signal.SIGKILL)"),
        job("save(x=2)\nwith alone(): signal.pause()"),
        job("save(x=3)", turn_bytes=8e9),
        job("print('hello'); save(x=4)"),
    ]
    asyncio.run(scheduler.run(jobs[:1]))
    scheduler.patience = 0.2
    asyncio.run(scheduler.run(jobs[1:]))
    assert [job.status for job in jobs] == ["FAILED", "HUNG", "too large for this card", "passed"]
    assert [job.rows for job in jobs] == [[{"x": 1}], [{"x": 2}], [], [{"x": 4}]]
    assert jobs[3].output == "hello\n"


def test_the_others_are_paused_while_one_times_and_are_ended_at_the_deadline(
    job, scheduler, tmp_path
):
    file = str(tmp_path / "pid")
    idle = job(f"""
print(os.getpid(), file=open({file!r} + '~', 'w'), end='', flush=True)
os.rename({file!r} + '~', {file!r}); signal.pause()""")
    timing = job(f"""
while not os.path.exists({file!r}): time.sleep(0.01)
pid = open({file!r}).read()
def wait_for(state):
    while open(f'/proc/{{pid}}/stat').read().split()[2] != state: time.sleep(0.01)
with alone(): wait_for('T')
wait_for('S')
save(pid=int(pid)); signal.pause()""")
    last = job("pass")

    async def run():
        async with asyncio.timeout(60) as deadline:
            scheduler.on_change = lambda: (
                timing.rows and not deadline.expired() and deadline.reschedule(0)
            )
            await scheduler.run([idle, timing, last])

    with pytest.raises(TimeoutError):
        asyncio.run(run())
    assert [job.status for job in (idle, timing, last)] == ["OUT OF TIME"] * 2 + ["NOT RUN"]
    with pytest.raises(ProcessLookupError):
        os.kill(timing.rows[0]["pid"], 0)


def test_a_part_that_runs_out_of_memory_gets_the_whole_card_once(job, scheduler):
    greedy = job("save(x=os.environ['XLA_CLIENT_MEM_FRACTION']); sys.exit('RESOURCE_EXHAUSTED')")
    asyncio.run(scheduler.run([greedy]))
    assert (greedy.status, greedy.rows) == ("FAILED", [{"x": "0.2850"}, {"x": "0.9500"}])


def test_the_tests_that_it_names_exist(script):
    for names in script("gpu_check").SUITES.values():
        for file, _, test in (name.partition("::") for name in names):
            assert (ROOT / file).exists()
            assert not test or f"def {test}(" in (ROOT / file).read_text()


def test_the_shapes_have_the_published_parameter_counts(script):
    shapes = script("gpu_shapes").SHAPES
    billions = [shapes[name].weight_bytes / 2e9 for name in ("Qwen3-8B", "Llama-3.2-1B")]
    assert billions == pytest.approx([8.19, 1.236], abs=0.001)
