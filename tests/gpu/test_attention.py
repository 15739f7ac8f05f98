"""Attention's machine code, and what it reads and copies in the step of a model of real width."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu import ptx, real_width, traffic
from gpu.emulated import emulate_pallas
from gpu.offline import compile_offline
from gpu.test_step import only_on
from support.attention_cases import CASES, assert_same, random_call

from specjax._nn import attention_kernel


def copies_of_a_layer(program, model, state):
    """Launches that fill a buffer as large as a layer's keys, or its keys and values."""
    cache, config = state.cache[0], model.config
    rows, *_, slots, _ = jax.tree.leaves(cache)[0].shape
    sizes = [rows * slots] if cache.table is None else [slots, cache.table.size * cache.page_size]
    shapes = [(n, size, config.kv_heads, config.head_dim) for size in sizes for n in (1, 2, 4)]
    return [name for x in shapes for name in program.hlo.copies(jax.ShapeDtypeStruct(x, "int8"))]


# The scores of 16 nodes would be mistaken for keys, having as many entries.
@pytest.mark.parametrize(
    "nodes", [pytest.param(1, marks=only_on("8.0")), pytest.param(12, marks=only_on("9.0"))]
)
def test_xla_copies_no_layers_keys_or_values_from_a_dense_cache(nodes):
    model = real_width.model_of("Llama-3.2-1B", "xla", layers=2)
    program, state = real_width.compile_step(model, 16, nodes)
    assert not copies_of_a_layer(program, model, state)
    assert traffic.count(program.hlo, model, state, nodes).everything > 2  # it reads every slot


@pytest.mark.parametrize(
    ("name", "batch", "nodes", "most"),
    [
        pytest.param("Llama-3.2-1B", 16, 16, 1.7, marks=only_on("9.0")),
        pytest.param("Qwen3-8B", 16, 1, 1.2, marks=only_on("8.9")),
    ],
)
def test_a_round_on_pallas_moves_little_more_than_the_weights_and_the_live_cache(
    name, batch, nodes, most
):
    model = real_width.model_of(name, "pallas", layers=2)
    program, state = real_width.compile_step(model, batch, nodes)
    assert not copies_of_a_layer(program, model, state)
    assert program.hlo.launches(everyones=True).count("specjax_attention") == 2
    moved = traffic.count(program.hlo, model, state, nodes)
    assert 1 < moved.without_activations <= 1.2
    assert moved.everything <= most


@only_on("8.9")
def test_pallas_copies_no_layers_keys_or_values_from_a_pool():
    model = real_width.model_of("Llama-3.2-1B", "pallas", layers=2)
    program, state = real_width.compile_step(model, 16, 16, paged=True)
    assert not copies_of_a_layer(program, model, state)
    assert "specjax_attention" in program.hlo.kernel_names()


# For each size of head, the most rows that a program takes.
@pytest.mark.parametrize(("dim", "page_size"), [(64, 16), (128, 16), (128, 0), (256, 16)])
def test_the_kernel_does_not_spill(dim, page_size):
    batch, nodes, slots, shaped = 4, 64, 8192, jax.ShapeDtypeStruct
    cache = shaped((1 if page_size else batch, 2, 2, 8, slots, dim), jnp.bfloat16)
    table = shaped((batch, slots // page_size), jnp.int32) if page_size else None

    def attend(cache, table, *block):
        return attention_kernel.attend(cache, table, page_size, np.int32(1), *block, 0.1)

    queries, start = shaped((batch, nodes, 32, dim), jnp.float32), shaped((batch,), jnp.int32)
    behind, live = (shaped((batch, nodes), dtype) for dtype in (jnp.int32, bool))
    visible = shaped((batch, nodes, nodes), bool)
    program = compile_offline(attend, cache, table, queries, start, behind, visible, live)
    assert not any(kernel.spilled for kernel in program.kernels)


@pytest.mark.parametrize(
    "name",
    [
        "paged ring",
        pytest.param("dense ring", marks=only_on("8.0")),
        pytest.param("prefill", marks=only_on("8.9")),
    ],
)
def test_the_ptx_gives_what_xla_does(name):
    with emulate_pallas():
        assert assert_same(CASES[name], *random_call(CASES[name])).any()


@only_on("8.0")
def test_the_ptx_loads_no_more_of_the_cache_than_the_count_of_bytes_assumes(monkeypatch):
    case = CASES["dense"]._replace(starts=(10, 150), slots=512, kv_heads=1)
    (cache, *rest), loaded = random_call(case), []
    check_order = ptx._Program.check_order

    def tally(program, buffer, start, size, is_store):
        if any(id(each) == buffer and len(each) == cache.nbytes for each in program.buffers):
            loaded.append(size * len(start))
        check_order(program, buffer, start, size, is_store)

    monkeypatch.setattr(ptx._Program, "check_order", tally)
    with emulate_pallas():
        assert_same(case, cache, *rest)
    grid = attention_kernel.Grid.of(2, case.nodes * case.heads, case.dim, case.slots)
    slots = sum(loaded) / (2 * case.dim * cache.itemsize)
    assumed = sum(traffic.slots_read(start + case.nodes, grid.splits) for start in case.starts)
    assert sum(case.starts) < slots <= assumed < case.slots
