"""The step of a model of real width, compiled for a GPU from shapes alone."""

import jax
import jax.numpy as jnp
from gpu.offline import compile_offline, pretending
from support.toys import Fixed

import specjax
from specjax._checkpoint.config import Config
from specjax._nn.layer import Attention, Layer, Mlp
from specjax._nn.linear import Linear
from specjax._nn.rope import Rope
from specjax.models._decoder import Decoder

CAPACITY, LIVE = 8192, 1024
# The vocabulary, hidden size, MLP's width, layers, heads, KV heads and head size.
SHAPES = {
    "Llama-3.2-1B": (128_256, 2048, 8192, 16, 32, 8, 64),
    "Qwen3-8B": (151_936, 4096, 12_288, 36, 32, 8, 128),
}


def model_of(name, implementation, layers):
    """With fewer layers than the real model, its vocabulary shrinks in proportion."""
    vocabulary, hidden, mlp, depth, heads, kv_heads, dim = SHAPES[name]
    sizes = vocabulary * layers // depth, hidden, mlp, layers, heads, kv_heads, dim
    config = Config(*sizes, 1e-5, 2 * CAPACITY, True, Rope((1.0,) * (dim // 2)))
    norm = jax.ShapeDtypeStruct((hidden,), jnp.float32)

    def linear(inputs, outputs, gated=False):
        matrix = jax.ShapeDtypeStruct((outputs * (1 + gated), inputs), jnp.bfloat16)
        return Linear(matrix, None, inputs, outputs, gated)

    qkv, out = linear(hidden, (heads + 2 * kv_heads) * dim), linear(heads * dim, hidden)
    feed_forward = Mlp(norm, linear(hidden, mlp, True), linear(mlp, hidden), None)
    stack = [Layer(Attention(norm, qkv, None, None, out), feed_forward)] * layers
    table = linear(hidden, config.vocab_size)
    return Decoder(config, table, stack, norm, None, implementation, jnp.dtype(jnp.bfloat16))


def compile_step(model, batch, nodes, *, paged=False):
    """A greedy round over any tree of `nodes`, and the state that it is given."""
    if paged:
        model = model.paged(pages=batch * CAPACITY // 16)
    drafter = Fixed(*[jax.ShapeDtypeStruct((batch, nodes), jnp.int32)] * 2)
    options = {"capacity": CAPACITY, "adaptive": False, "implementation": model.implementation}

    def init(model, drafter):
        return specjax.init(model, drafter, [[1, 2]] * batch, max_new_tokens=9, **options)

    with pretending():
        state = jax.eval_shape(init, model, drafter)
    # Without a card XLA cannot tune its matmuls, and at this width its first guesses spill.
    program = compile_offline(specjax.step, model, drafter, state, donate=2, xla_may_spill=True)
    return program, state
