"""A tiny language model, and NumPy versions of the sampling rules with their known mistakes."""

import numpy as np
from support.distributions import joint

BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def language(mean=(0.25, 0.5, 0.25)):
    """[3, 3, 3]: the next token's probabilities after two tokens, scattered about `mean`."""
    table = np.random.default_rng(0).dirichlet(np.multiply(mean, 60), (3, 3))
    return table.astype(np.float32)


def first_three(table):
    return joint(lambda prefix: table[(0, 0, *prefix)[-2:]], 3)


def pick(weights, uniforms):
    """Inverse-CDF draws from the rows of `weights`."""
    cumulative = weights.cumsum(-1)
    return (cumulative > uniforms[..., None] * cumulative[..., -1:]).argmax(-1)


def generate(one_round, samples=20_000):
    """Three tokens [samples, 3], by rounds: `one_round(last two tokens, rng)` gives a list."""
    rng, rows = np.random.default_rng(0), np.arange(samples)
    text, length = np.zeros((samples, 32), int), np.full(samples, 2)
    for _ in range(3):
        context = np.stack([text[rows, length - 2], text[rows, length - 1]], 1)
        tokens = np.asarray(one_round(context, rng))
        text[rows[:, None], length[:, None] + np.arange(tokens.shape[1])] = tokens
        length += (tokens >= 0).sum(1)
    return text[:, 2:5]


def chain_oracle(drafts, q, p, uniforms, lengths=None, block=False, mistake=None):
    """Tokens [B, K + 1], one step of the papers' loops at a time."""
    (batch, size), rows = drafts.shape, np.arange(len(drafts))
    lengths = np.full(batch, size) if lengths is None else lengths
    p, q = p.astype(float), np.concatenate([q, np.zeros_like(p[:, :1])], 1).astype(float)
    q[np.arange(size + 1) >= lengths[:, None]] = 0
    accepted, scale, kept_scale = np.zeros(batch, int), np.ones(batch), np.ones(batch)
    for i in range(size):
        p_x, q_x = p[rows, i, drafts[:, i]], q[rows, i, drafts[:, i]]
        if block:
            scale = np.minimum(scale * p_x / np.maximum(q_x, 1e-30), 1)
            left = np.maximum(scale[:, None] * p[:, i + 1] - q[:, i + 1], 0).sum(1)
            passes = (i < lengths) & (uniforms[:, i] * (left + 1 - scale) < left)
            kept_scale = np.where(passes, scale, kept_scale)
        else:
            passes = (i < lengths) & (accepted == i) & (uniforms[:, i] * q_x < p_x)
        accepted = np.where(passes, i + 1, accepted)

    tokens = np.concatenate([drafts, drafts[:, :1]], 1)
    p, q = p[rows, accepted], q[rows, accepted]
    column = np.where(accepted == lengths, 2 * size, size + accepted)
    if mistake == "residual subtracts q at one token":
        q = q * (np.arange(q.shape[1]) == tokens[rows, accepted, None])
    if mistake == "token-wise residual":
        kept_scale[:] = 1
    if mistake == "no residual":
        q = q * 0
    if mistake == "one uniform tests and draws":
        column = np.where(accepted == lengths, column, accepted)
    residual = np.maximum(kept_scale[:, None] * p - q, 0)
    tokens[rows, accepted] = pick(residual, uniforms[rows, column])
    return np.where(np.arange(size + 1) <= accepted[:, None], tokens, -1)


def walk_oracle(tokens, children, probs, coins, width, single=1.0, acc=1.0, scratch=None):
    """SGLang's walk for one request, `children[u]` in order: the tokens and the path."""
    path, emitted = [0], []
    scratch = np.zeros_like(probs) if scratch is None else scratch.copy()
    while len(path) < width:
        node, total = path[-1], 0.0
        for child in children[node]:
            p = probs[node, tokens[child]]
            total += p
            if p > 0 and (coins[node] < total / max(acc, 1e-9) or p >= single):
                path.append(child)
                emitted.append(int(tokens[child]))
                break
            scratch[node, tokens[child]] = p
        else:
            break
    weights = np.maximum(probs[path[-1]] - scratch[path[-1]] * (len(path) < width), 0)
    last = pick(weights, np.asarray(coins[-1])) if weights.any() else len(weights) - 1
    return [*emitted, int(last)], path


def random_trees(seed, batch, nodes, vocab):
    """Tokens, parents, probabilities with zeros among them, and uniforms [B, N + 1]."""
    rng = np.random.default_rng(seed)
    parents = (rng.random((batch, nodes)) * np.arange(nodes)).astype(int)
    parents[:, 0] = -1
    probs = rng.random((batch, nodes, vocab)) * (rng.random((batch, nodes, vocab)) < 0.7)
    probs[..., 0] += probs.sum(-1) == 0
    probs = (probs / probs.sum(-1, keepdims=True)).astype(np.float32)
    uniforms = rng.random((batch, nodes + 1), np.float32)
    return rng.integers(vocab, size=(batch, nodes)), parents, probs, uniforms


def lists(accepted):
    """The tokens of each request, having checked the padding."""
    tokens, count, path = map(np.asarray, accepted)
    assert tokens.dtype == count.dtype == path.dtype == np.int32
    past = np.arange(tokens.shape[1]) >= count[:, None]
    assert (tokens[past] == -1).all() and ((path == -1) == past).all()
    return [row[:n].tolist() for row, n in zip(tokens, count, strict=True)]
