"""Recycle's tables against a dictionary, and its network on `ffi` against `xla`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax._sampling.noise import parse_noise
from specjax._sampling.options import Sampling
from specjax.drafters import _successors as tables
from specjax.drafters._chances import Contexts, likeliest_successors

NODES, VOCAB = 5, 9
update = jax.jit(tables.update_entries, static_argnums=3)


def random_contexts(rng, batch):
    windows = rng.integers(0, 2, (batch, NODES, tables.WINDOW), np.int32)
    return windows, rng.integers(1, 4, (batch, NODES), np.int32), np.arange(batch, dtype=np.int32)


def random_pass(rng, batch):
    shape = batch, NODES, tables.SUCCESSORS
    predicted = rng.random((batch, NODES, VOCAB)).argsort()[..., : shape[2]].astype(np.int32)
    probs = -np.sort(-rng.dirichlet(np.ones(shape[2]), shape[:2])).astype(np.float32)
    probs *= rng.random((batch, NODES, 1)) < 0.8
    followed = rng.integers(-VOCAB, VOCAB, shape[:2], np.int32).clip(-1)
    keys = tables.context_keys(*random_contexts(rng, batch), learning=True)
    return keys, tables.Observations(followed, predicted, probs)


def learn_naively(known, keys, seen):
    """`known` maps a source and a key to a count and a distribution."""
    accepted = seen.followed[0] >= 0
    ranked = [*np.flatnonzero(accepted)[::-1], *np.flatnonzero(~accepted)]
    for s, source in enumerate(tables.SOURCES):
        done = set()
        for node in ranked:
            new = {seen.followed[0, node]: float(accepted[node])}
            if source.recycled:
                new = dict(zip(seen.predicted[0, node], seen.probs[0, node], strict=True))
            if (key := (s, int(keys[0, node, s]))) in done or not any(new.values()):
                continue
            done.add(key)
            count, old = known.get(key, (0, {}))
            rate = max(1 / (count + 1), source.rate)
            mixed = {t: (1 - rate) * old.get(t, 0) + rate * new.get(t, 0) for t in old | new}
            best = sorted(mixed, key=mixed.get)[-tables.SUCCESSORS :]
            known[key] = count + 1, {token: mixed[token] for token in best}


@pytest.mark.parametrize("how", ["xla", "ffi"])
def test_the_tables_hold_what_a_dictionary_would(how):
    rng, known, table = np.random.default_rng(0), {}, jnp.zeros(tables.SHAPE, jnp.int32)
    for _ in range(6):
        keys, seen = random_pass(rng, 1)
        table = update(table, keys, seen, how)
        learn_naively(known, np.array(keys), seen)
    entries, keys = jax.device_get((tables.look_up(table, keys), keys))
    for node, s in np.ndindex(keys.shape[1:]):
        count, expected = known.get((s, keys[0, node, s]), (0, {}))
        assert entries.counts[0, node, s] == count
        np.testing.assert_allclose(
            entries.probs[0, node, s][: len(expected)], sorted(expected.values())[::-1], atol=0.004
        )
        if count:
            assert expected[entries.tokens[0, node, s, 0]] > max(expected.values()) - 0.004
    assert entries.counts.max() == 6


@pytest.mark.parametrize("shape", [tables.SHAPE, (2, 1021, tables.SHAPE[2])], ids=["one", "own"])
def test_ffi_predicts_what_xla_does(shape):
    rng, table = np.random.default_rng(1), jnp.zeros(shape, jnp.int32)
    for _ in range(4):
        table = update(table, *random_pass(rng, 2), "ffi")
    noise = parse_noise(Sampling([0.0, 0.9]), jax.random.key(0), 2, VOCAB)
    contexts, live = Contexts.of(*random_contexts(rng, 2), noise), rng.random((2, NODES)) < 0.8
    xla, ffi = (
        jax.jit(likeliest_successors, static_argnums=(3, 4))(table, contexts, live, 10, how)
        for how in ("xla", "ffi")
    )
    chex.assert_trees_all_close(ffi, xla, atol=1e-5)
    assert ((ffi[1][..., 0] > 0) == live).all()
    assert (ffi[0][..., VOCAB:] == -1).all()
