"""Time and memory for one Gated DeltaNet layer's recurrence: a pass and its commit, at batch 1.

    python benchmarks/recurrent.py

The sizes are transformers' defaults for Qwen3.5, and the inputs are random. The layer's matmuls
are left out.
"""

import functools
import time

import jax
import numpy as np

from specjax import Block
from specjax._nn.delta_net import DeltaNet, DeltaState

KEY_HEADS, HEADS, DIM, WIDTH = 16, 32, 128, 4
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
REPEATS = 15


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def one_round(
    implementation: str, net: DeltaNet, state: DeltaState, x: jax.Array, block: Block
) -> tuple[DeltaState, jax.Array]:
    """Accepts the path to the last node."""
    cache, y = net.forward(state, x, block, implementation)
    accepted = block.visible[:, -1]
    path = jax.numpy.argsort(~accepted, stable=True)
    return net.commit(*cache, block, path, accepted.sum(1), implementation), y


def main() -> None:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    weights = [normal(shape) for shape in ((CHANNELS, 1, WIDTH), HEADS, HEADS, DIM)]
    net = jax.device_put(DeltaNet(*weights, DIM, 1e-6))
    for kind, nodes in (("chain", 1), ("tree", 8), ("tree", 64), ("chain", 128)):
        node = np.arange(nodes)[None]
        block = Block.from_tree(node, node - 1 if kind == "chain" else (node - 1) // 2, [1])
        x, results = jax.device_put(normal((1, nodes, CHANNELS + HEADS * (DIM + 2)))), []
        for implementation in ("ffi", "xla"):
            state, seconds = net.init_state(1), []
            program = one_round.lower(implementation, net, state, x, block).compile()
            for _ in range(REPEATS):
                began = time.perf_counter()
                state, y = jax.block_until_ready(program(net, state, x, block))
                seconds.append(time.perf_counter() - began)
            results.append(y)
            held = program.memory_analysis().temp_size_in_bytes / state.memory.nbytes
            print(
                f"{kind:5} of {nodes:3}  {implementation}  {1e3 * np.median(seconds):7.2f} ms"
                f"  temporaries of {held:.1f} states",
                flush=True,
            )
        np.testing.assert_allclose(*results, atol=1e-3)


if __name__ == "__main__":
    main()
