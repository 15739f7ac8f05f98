"""Runs OpenVINO GenAI on its own int4 or int8 export of a checkpoint, with its default settings."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import llama_cpp_setup
import numpy as np

from specjax._cli._run import Run

# How many tokens each mode's prompt lookup drafts.
MODES = {"openvino": 0, "openvino-lookup-3": 3, "openvino-lookup-5": 5}
_WORKER = Path(__file__).with_name("openvino_worker.py")
# These turn off the usage statistics that OpenVINO and NNCF would send.
_ENVIRONMENT = os.environ | {"CI": "true", "NNCF_CI": "1"}


class OpenVino:
    def __init__(self, work: Path, model: str, weights: str, threads: int, budget: int) -> None:
        python = llama_cpp_setup.environment(
            work / "openvino", "openvino-genai", "optimum-intel", "nncf"
        )
        self._budget = budget
        self._folder = work / f"{llama_cpp_setup.file_stem(model)}.{weights}"
        if not self._folder.exists():
            _export(python, model, weights, self._folder)
        self._process = subprocess.Popen(
            [python, _WORKER, self._folder, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=_ENVIRONMENT,
        )
        self.measure(0, [0])  # Waits until it has loaded, so that it disturbs no other timing.

    def measure(self, drafts: int, prompt: list[int]) -> Run:
        """It does not say how many rounds it took."""
        answer = self._ask(prompt=prompt, budget=self._budget, drafts=drafts)
        status = "LENGTH" if len(answer["tokens"]) == self._budget else "EOS"
        return Run(len(prompt), rounds=0, status=status, **answer)

    def logits(self, text: list[int]) -> np.ndarray:
        """float32 [len(text), V]."""
        file = self._folder / "logits.npy"
        self._ask(text=text, file=str(file))
        return np.load(file)

    def close(self) -> None:
        self._process.communicate()

    def _ask(self, **request: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"OpenVINO ended with status {self._process.wait()}")
        return json.loads(answer)


def _export(python: Path, model: str, weights: str, folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    command = [python.with_name("optimum-cli"), "export", "openvino", "--model", model]
    command += ["--task", "text-generation-with-past", "--weight-format", weights]
    if weights == "int4":
        command += ["--group-size-fallback", "adjust"]  # 128 does not divide every width
    subprocess.run([*command, partial], check=True, env=_ENVIRONMENT)
    partial.rename(folder)
