"""Compiles for an NVIDIA GPU on a machine that has none, and reports what came out."""

import contextlib
import functools
import os
import re
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
from gpu.hlo import Module
from jax.experimental import topologies

from specjax._backends.gpu import support

# One for each process: Mosaic keeps the first that it assembles for.
CAPABILITY = os.environ.get("CAPABILITY", "8.0")
_NUMBERS = tuple(map(int, CAPABILITY.split(".")))

# Only the compute capability decides the machine code. The rest is a plausible card.
_CARD = """
gpu_device_info {
  cuda_compute_capability { major: %d minor: %d }
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 98304 shared_memory_per_core: 98304
  core_count: 64 fpus_per_core: 128 clock_rate_ghz: 1.5
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 1000000000000 l2_cache_size: 33554432 device_memory_size: 85899345920
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA"
device_description_str: "NVIDIA generic"
"""
_DUMPS = "MOSAIC_GPU_DUMP_PTXAS", "MOSAIC_GPU_DUMP_PTX", "MOSAIC_GPU_DUMP_HOST_LLVM"
_ASSEMBLED = re.compile(
    r"Compiling entry function '(\w+?)_mosaic_gpu_kernel\w*' for 'sm_(\d+)(\d)a?'"
    r".*?(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


class Kernel(NamedTuple):
    """What ptxas said as it turned a Pallas kernel into machine code."""

    name: str
    capability: str
    registers: int
    spilled: int  # bytes of a thread's stack frame or spill stores, whichever is more
    dump: str  # the PTX and the host's code, of this and any kernel compiled with it


class Program(NamedTuple):
    kernels: list[Kernel]
    hlo: Module
    memory: object  # `memory_analysis()`


# Mosaic assembles a kernel once in a process, however many programs call it.
_assembled: list[Kernel] = []


def compile_offline(function, *arguments, donate=(), xla_may_spill=False):
    """Takes arrays or `ShapeDtypeStruct`s. XLA itself raises if one of its own kernels spills.

    A fault in LLVM aborts the process, so `make` runs these tests in pytest-xdist's workers.
    """
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_on_the_card()), arguments
    )
    with pretending(), _ptxas_log():
        lowered = jax.jit(function, donate_argnums=donate).lower(*shapes)
        options = {"xla_gpu_fail_ptx_compilation_on_register_spilling": not xla_may_spill}
        compiled = lowered.compile(options)
    hlo = Module(compiled.as_text())
    names = hlo.kernel_names()
    kernels = [k for k in _assembled if k.capability == CAPABILITY and k.name in names]
    assert {k.name for k in kernels} == names, f"not all of {names} were assembled for {CAPABILITY}"
    return Program(kernels, hlo, compiled.memory_analysis())


@contextlib.contextmanager
def pretending():
    """Makes specjax and Mosaic trace what they would on a machine with such a GPU."""
    from jax.experimental.mosaic.gpu import FragmentedArray, utils

    select = FragmentedArray.select

    def checked_select(flags, if_true, if_false):
        # The interpreter cannot show this fault, which makes every later comparison unsigned.
        result = select(flags, if_true, if_false)
        assert result.is_signed == if_true.is_signed, "use lanes.where, which keeps the sign"
        return result

    with (
        support.compiling_only(),
        mock.patch.object(utils, "_infer_arch", lambda: _NUMBERS),
        mock.patch.object(FragmentedArray, "select", checked_select),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
    ):
        yield


@functools.cache
def _on_the_card():
    card = _CARD % _NUMBERS
    devices = topologies.get_topology_desc("", "cuda", target_config=card, topology="1x1x1").devices
    return jax.sharding.make_single_device_sharding(devices[0])


@contextlib.contextmanager
def _ptxas_log():
    """Mosaic's C++ prints the log to standard output."""
    with tempfile.TemporaryFile("w+") as log:
        output = os.dup(1)
        try:
            os.dup2(log.fileno(), 1)
            with mock.patch.dict(os.environ, dict.fromkeys(_DUMPS, "1")):
                yield
        finally:
            os.dup2(output, 1)
            os.close(output)
            log.seek(0)
            dump = log.read()
            for name, major, minor, frame, stores, registers in _ASSEMBLED.findall(dump):
                spilled = max(int(frame), int(stores))
                _assembled.append(Kernel(name, f"{major}.{minor}", int(registers), spilled, dump))
