"""Runs llama.cpp through the driver, one process for each way of loading the model."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specjax._cli._run import Run

_DRAFT_ROOM = 32


class Setting(NamedTuple):
    flash_attention: bool = True
    # Read the weights into transparent huge pages, as specjax does, instead of mapping the file.
    huge_pages: bool = True
    lookup: str = "none"  # Or "cache" or "simple": see the driver.
    ngram: int = 0
    drafts: int = 0


class Peer:
    """Decodes the current prompt under any setting.

    The prompt is run once for each kind of attention (their caches are laid out differently), and
    every decode starts from that cache.
    """

    def __init__(
        self, driver: Path, file: Path, threads: int, longest: int, budget: int, eos: Sequence[int]
    ) -> None:
        self._program, self._budget, self._eos = (driver, file), budget, eos
        self._sizes = (threads, longest + budget + _DRAFT_ROOM)
        self._folder = tempfile.TemporaryDirectory(prefix="specjax-")
        self._processes: dict[tuple[bool, bool], subprocess.Popen[str]] = {}
        self._prefills: dict[bool, tuple[list[int], float, int]] = {}

    def measure(self, setting: Setting, prompt: list[int]) -> Run:
        prefill_seconds, first = self.prefill(setting, prompt)
        seconds, rounds, *words = self._ask(
            setting,
            *("decode", self._cache_file(setting), setting.lookup, setting.ngram, setting.drafts),
            *(self._budget, len(self._eos), *self._eos, len(prompt) + 1, *prompt, first),
        )
        tokens = [int(word) for word in words]
        status = "EOS" if tokens[-1] in self._eos else "LENGTH"
        return Run(len(prompt), tokens, int(rounds), prefill_seconds, float(seconds), status)

    def prefill(self, setting: Setting, prompt: list[int]) -> tuple[float, int]:
        """The time that the prompt took and the first token."""
        kind = setting.flash_attention
        if kind not in self._prefills or self._prefills[kind][0] is not prompt:
            command = ("prefill", self._cache_file(setting), len(prompt), *prompt)
            seconds, first = self._ask(setting, *command)
            self._prefills[kind] = prompt, float(seconds), int(first)
        return self._prefills[kind][1:]

    def logits(self, setting: Setting, text: list[int]) -> np.ndarray:
        """float32 [len(text), V]."""
        (vocab_size,) = self._ask(setting, "logits", "logits", len(text), *text)
        file = Path(self._folder.name, "logits")
        return np.fromfile(file, np.float32).reshape(len(text), int(vocab_size))

    def peak_bytes(self) -> int:
        """The most memory that one of its processes has held. Needs Linux."""
        statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in self._processes.values())
        return 1024 * max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses)

    def cpu_seconds(self) -> float:
        return sum(float(self._ask(Setting(*key), "cpu")[0]) for key in self._processes)

    def close(self) -> None:
        for process in self._processes.values():
            process.communicate()
        self._folder.cleanup()

    def _cache_file(self, setting: Setting) -> str:
        return "flash.state" if setting.flash_attention else "plain.state"

    def _ask(self, setting: Setting, *words: object) -> list[str]:
        key = (setting.flash_attention, setting.huge_pages)
        if key not in self._processes:
            self._processes[key] = self._start(setting)
        process = self._processes[key]
        assert process.stdin and process.stdout
        print(*words, file=process.stdin, flush=True)
        answer = process.stdout.readline().split()
        if not answer:
            raise RuntimeError(f"llama.cpp ended with status {process.wait()}")
        return answer

    def _start(self, setting: Setting) -> subprocess.Popen[str]:
        options = (*self._sizes, int(setting.flash_attention), int(not setting.huge_pages))
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} if setting.huge_pages else {}
        return subprocess.Popen(
            [*self._program, *map(str, options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self._folder.name,
            env=os.environ | tunables,
        )
